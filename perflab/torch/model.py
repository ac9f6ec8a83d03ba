"""perflab's copy of a module, with a part in place of each `forward` that is worth one."""

from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import torch

from perflab.network.linking import Store
from perflab.torch.calls import Call, Refused, mapped
from perflab.torch.parts import Part
from perflab.torch.snapshots import HOOKS, snapshot, tensors_of, unshared
from perflab.torch.state import ModelState, Visit
from perflab.torch.tensors import copied, dressed, holds_its_values

# Inside a module that torch must run, only children that hold one of these are worth a pass of their own.
_WORTH_A_PASS = torch.nn.modules.conv._ConvNd, torch.nn.Linear, torch.jit.ScriptModule
# Each level of modules that cannot be captured takes two calls to find that out.
_MAX_REHEARSALS = 16


class Model(ModelState):
    def __init__(self, module: Any, progress: bool, store: Store | None = None) -> None:
        self.module = snapshot(module)
        owned = [*unshared(self.module, module), *tensors_of(self.module)]
        super().__init__(owned, progress, WeakValueDictionary() if store is None else store)
        has_hooks = any(getattr(self.module, each) for each in HOOKS)
        is_wrapped = has_hooks or type(self.module).__call__ is not torch.nn.Module.__call__
        self.parts = {
            path: Part(self, each, path, nested=bool(path) or is_wrapped)
            for path, each in self.module.named_modules()
            if not path or _is_worth_a_part(each)
        }
        for part in self.parts.values():
            vars(part.module)["forward"] = part

    def lend(self) -> Any:
        self.is_lent = True
        return self.module

    def visits_of(self, args: Any, kwargs: Any) -> list[Visit]:
        """What this call comes to once it has been repeated. Only running it shows that, which is done on copies."""
        root = self.parts[""]
        try:
            call = Call(args, kwargs)
            if not root.nested and (ready := root.passes.get(call.kind)) and root.is_current(ready, call):
                return [Visit(root.title, ready, ready.inputs(call))]
        except Refused:
            pass
        twin, generator_state = Model(self.module, self.progress, self.store), torch.get_rng_state()
        for path, part in twin.parts.items():
            known = self.parts[path].refusals if path in self.parts else {}
            part.refusals = {kind: replace(refusal) for kind, refusal in list(known.items())}
        visits = twin.visits = []
        for _ in range(_MAX_REHEARSALS):
            visits.clear()
            twin.is_settled = True
            args_copy, kwargs_copy = mapped(_copy_of, (args, kwargs))
            twin.module(*args_copy, **kwargs_copy)
            if twin.is_settled:
                break
        # A pass draws no random numbers, and putting the state back would repeat those of other threads.
        if any(isinstance(visit.found, str) for visit in visits):
            torch.set_rng_state(generator_state)
        return visits


def _copy_of(tensor: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        if not holds_its_values(tensor):
            return tensor.clone()
        return dressed(copied(tensor), type(tensor), dict(vars(tensor))).requires_grad_(tensor.requires_grad)


def _is_worth_a_part(module: Any) -> bool:
    """A `ModuleList` is never called. A scripted module does not say what its layers are."""
    if isinstance(module, torch.jit.ScriptModule):
        return module._c._has_method("forward")
    is_called = type(module).forward is not torch.nn.Module.forward
    return is_called and any(isinstance(each, _WORTH_A_PASS) for each in module.modules())
