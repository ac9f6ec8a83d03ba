"""optimize: a whole module, run by perflab."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from perflab.backends.cpu.pool import working_threads
from perflab.core.errors import InputError
from perflab.dispatch.rates import cpu_rates
from perflab.network.plan import ModelPlan, Step
from perflab.network.runner import Pass
from perflab.runtime.state import get_num_threads, own_calibration
from perflab.torch.known import known_in_torch
from perflab.torch.model import Model
from perflab.torch.snapshots import snapshot, tensors_of

# What torch keeps of a module's children and weights. Whoever asks for these gets the copy's.
_TABLES = (
    "_modules",
    "_parameters",
    "_buffers",
    "_non_persistent_buffers_set",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def optimize(module: Any, *, progress: bool = True) -> "Optimized":
    """A module that returns what `module` does, for inference on the CPU.

    The first call runs the module's own code, and plans and compiles a pass. What perflab cannot run, torch runs:
    `perflab.explain(fast, x)` lists the steps, with the reasons.

    Args:
        module: A `torch.nn.Module` in evaluation mode, or an exported program. It is copied, and left as it was.
        progress: Whether compiling shows its progress on standard error.

    Example:
        fast = perflab.torch.optimize(model.eval())
        y = fast(x)
    """
    if isinstance(module, Optimized):
        return module
    if isinstance(module, torch.export.ExportedProgram):
        module = module.module()
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    _check_ready(module, "module")
    return Optimized(module, progress)


def _check_ready(module: Any, name: str) -> None:
    # An exported graph has its mode built in, and replaces `eval` with an error. A frozen one has no mode.
    if "eval" in vars(module) or isinstance(module, torch.export.UnflattenedModule):
        return
    if getattr(module, "training", False):
        raise InputError(f"{name} is in training mode; call module.eval() first")
    if any(map(torch.nn.parameter.is_lazy, module.parameters(recurse=False))):
        raise InputError(f"{name} has no weights yet; call the module once first")
    for path, child in module.named_children():
        _check_ready(child, f"{name}.{path}")


class Optimized(torch.nn.Module):
    """Its children, weights and other attributes are those of its copy of the module."""

    def __init__(self, module: Any, progress: bool) -> None:
        super().__init__()
        model = Model(module, progress)
        for parameter in model.module.parameters():
            parameter.requires_grad_(False)
        self.__dict__.update(training=False, _perflab_model=model)
        for name in _TABLES:
            del self.__dict__[name]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._perflab_model.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_perflab_model" not in vars(self):
            raise AttributeError(name)
        value = getattr(self._perflab_model.module, name)
        if type(value) not in known_in_torch().immutable_types:
            self._perflab_model.lend()
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self._perflab_model.lend(), name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            object.__delattr__(self, name)
        else:
            delattr(self._perflab_model.lend(), name)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        model = self._perflab_model
        state = model.module.state_dict(*args, **kwargs)
        model.weights_are_lent = True
        # With `keep_vars` it holds the parameters themselves.
        model.is_lent |= not model.private.isdisjoint(map(id, state.values()))
        return state

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        model = self._perflab_model
        try:
            return model.module.load_state_dict(*args, **kwargs)
        finally:
            model.own_runs += 1
            # With `assign` it has taken the caller's tensors.
            model.is_lent |= not model.private.issuperset(map(id, tensors_of(model.module)))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """This is what a parent's `load_state_dict` calls."""
        self._perflab_model.lend()._load_from_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> "Optimized":
        """This is what `to` and `double` call."""
        self._perflab_model.lend()._apply(*args, **kwargs)
        return self

    def train(self, mode: bool = True) -> "Optimized":
        if mode:
            raise InputError("an optimized module is for inference; train the original, and optimize it again")
        if self._perflab_model.is_lent and "eval" not in vars(self._perflab_model.module):
            self._perflab_model.module.eval()
        return self

    def __repr__(self) -> str:
        return f"Optimized({self._perflab_model.parts[''].title})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Plans and packed weights suit one machine, so a pickle leaves them behind."""
        model, own = self._perflab_model, {name: each for name, each in vars(self).items() if name != "_perflab_model"}
        return Optimized, (snapshot(model.module, share_tensors=True), model.progress), own

    def __setstate__(self, own: dict[str, Any]) -> None:
        """Its own hooks, which the copy does not have."""
        self.__dict__.update(own)

    def __perflab_plan__(self, *args: Any, **kwargs: Any) -> ModelPlan:
        steps, passes = list[Step](), set[Pass]()
        for title, found, _ in self._perflab_model.visits_of(args, kwargs):
            if isinstance(found, str):
                steps.append(Step(title, None, found, fused=("forward",)))
            else:
                steps += found.planned.steps
                passes.add(found.planned)
        _, rates = cpu_rates(own_calibration(), working_threads())
        arena_bytes = sum(planned.arena_bytes for planned in passes)
        return ModelPlan(self._perflab_model.parts[""].title, get_num_threads(), rates, tuple(steps), arena_bytes)

    def timed_runners(self, *args: Any, **kwargs: Any) -> list[Callable[[], list[tuple[list[Step], float]]]]:
        """For each pass that this call makes, a function that repeats it and gives its steps with their seconds."""
        visits = self._perflab_model.visits_of(args, kwargs)
        return [
            partial(found.planned.timed_runner(), tensors) for _, found, tensors in visits if not isinstance(found, str)
        ]
