"""optimize: a whole module, run by perflab."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.utils import _pytree as pytree

from perflab.core.errors import InputError
from perflab.dispatch.rates import cpu_rates
from perflab.network.plan import ModelPlan, Step
from perflab.network.runner import Pass
from perflab.runtime.state import get_num_threads, own_calibration
from perflab.torch.parts import Captured, Part
from perflab.torch.snapshots import HOOKS, snapshot

# Inside a module that torch must run, only children that hold one of these are worth a pass of their own.
_WORTH_A_PASS = torch.nn.modules.conv._ConvNd, torch.nn.Linear


def optimize(module: Any, *, progress: bool = True) -> "Optimized":
    """A module that returns what `module` does, for inference on the CPU. `module` is copied, and left as it was.

    Each new kind of call is captured, planned and compiled on first sight, with `progress` on standard error.
    What perflab cannot run, torch runs: `perflab.explain(optimized, x)` lists the steps, with the reasons.
    """
    if isinstance(module, Optimized):
        return module
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    for path, each in module.named_modules():
        if each.training:
            raise InputError(f"{f'module.{path}' if path else 'module'} is in training mode; call module.eval() first")
        if any(map(torch.nn.parameter.is_lazy, each.parameters(recurse=False))):
            raise InputError(f"{f'module.{path}' if path else 'module'} has no weights yet; call the module once first")
    return Optimized(module, progress)


class Optimized(torch.nn.Module):
    """Its copy of the module is not a child, so nothing that walks a module's weights can reach and change them."""

    # While one thread exports, torch patches this for every module in the process.
    __call__ = torch.nn.Module.__call__

    def __init__(self, module: Any, progress: bool) -> None:
        super().__init__()
        with torch.inference_mode(False):
            own = snapshot(module)
        for parameter in own.parameters():
            parameter.requires_grad_(False)
        self.training, self._progress, self._has_hooks = False, progress, any(getattr(own, each) for each in HOOKS)
        store: Any = WeakValueDictionary()
        self._parts = {
            path: Part(each, path, bool(path) or self._has_hooks, store, progress)
            for path, each in own.named_modules()
            if not path or any(isinstance(inner, _WORTH_A_PASS) for inner in each.modules())
        }
        for part in self._parts.values():
            vars(part.module)["forward"] = part

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        root = self._parts[""]
        return (root.module if self._has_hooks else root)(*args, **kwargs)

    def train(self, mode: bool = True) -> "Optimized":
        if mode:
            raise InputError("an optimized module is for inference; train the original, and optimize it again")
        return self

    def extra_repr(self) -> str:
        return self._parts[""].title

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """Plans and packed weights suit one machine, so a pickle leaves them behind."""
        return Optimized, (snapshot(self._parts[""].module, share_tensors=True), self._progress)

    def __perflab_plan__(self, *args: Any, **kwargs: Any) -> ModelPlan:
        steps, passes = list[Step](), set[Pass]()
        for part, found, _ in self._visits(args, kwargs):
            if isinstance(found, str):
                steps.append(Step(part.title, None, found, fused=("forward",)))
            else:
                steps += found.planned.steps
                passes.add(found.planned)
        _, rates = cpu_rates(own_calibration(), get_num_threads())
        arena_bytes = sum(planned.arena_bytes for planned in passes)
        return ModelPlan(self._parts[""].title, get_num_threads(), rates, tuple(steps), arena_bytes)

    def timed_runners(self, *args: Any, **kwargs: Any) -> list[Callable[[], list[tuple[list[Step], float]]]]:
        """For each pass that this call makes, a function that repeats it and gives its steps with their seconds."""
        runners: list[Any] = []
        for part, found, tensors in self._visits(args, kwargs):
            if not isinstance(found, str):
                part.build(found.planned)
                runners.append(partial(found.planned.timed_runner(), tensors))
        return runners

    def _visits(self, args: Any, kwargs: Any) -> list[tuple[Part, Captured | str, Sequence[Any]]]:
        """The parts that a call reaches, with what each finds.

        Where a module's own code runs, only running it shows which children it calls. That is done on copies.
        """
        root, visits = self._parts[""], []
        if not self._has_hooks and isinstance((whole := root.find(args, kwargs))[0], Captured):
            return [(root, *whole)]

        def visit(part: Part, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            found, tensors = part.find(args, kwargs)
            visits.append((part, found, tensors))
            return forward(*args, **kwargs) if isinstance(found, str) else part.run(found, tensors)

        twin = snapshot(root.module)
        for path, part in self._parts.items():
            each = twin.get_submodule(path)
            vars(each)["forward"] = partial(visit, part, each.forward)
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        with torch.random.fork_rng(devices=[]):
            twin(*args, **kwargs)
        return visits
