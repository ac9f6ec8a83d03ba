"""perflab's copy of a module, with a part in place of each `forward` that is worth one."""

import threading
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from perflab.network.linking import Store
from perflab.torch.admission import Budget
from perflab.torch.calls import Call, Refused, mapped
from perflab.torch.parts import Part
from perflab.torch.passes import Ready
from perflab.torch.snapshots import HOOKS, snapshot, tensors_of, unshared
from perflab.torch.tensors import copied, is_dense

# Inside a module that torch must run, only children that hold one of these are worth a pass of their own.
_WORTH_A_PASS = torch.nn.modules.conv._ConvNd, torch.nn.Linear, torch.jit.ScriptModule
# Each level of modules that cannot be captured takes two calls to find that out.
_MAX_REHEARSALS = 16


class Visit(NamedTuple):
    """A part that a call reaches, with its pass and the tensors given to that, or else the reason that it has none."""

    part: Part
    found: Ready | str
    tensors: list[Any]


class Model:
    """Nobody else can get at the copy until it `is_lent`. Till then only its own code, which has made `own_runs`, can
    change it, and a repeated pass need not look for changes. A state dict lends no more than the weights' memory.

    A model that keeps its `visits` is a rehearsal: it captures every call at once.
    """

    def __init__(self, module: Any, progress: bool, store: Store | None = None) -> None:
        self.module, self.progress = snapshot(module), progress
        self.store: Store = WeakValueDictionary() if store is None else store
        self.budget, self.capturing = Budget(), threading.RLock()
        self.is_lent, self.weights_are_lent, self.own_runs = False, False, 0
        self.visits: list[Visit] | None = None
        self.is_settled = True
        owned = [*unshared(self.module, module), *tensors_of(self.module)]
        # Held, so that no other object gets one of their ids.
        self._owned, self.private = owned, frozenset(map(id, owned))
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

    def note_visit(self, part: Part, found: Ready | str, call: Call | None = None) -> None:
        if self.visits is not None:
            self.visits.append(Visit(part, found, found.inputs(call) if call and isinstance(found, Ready) else []))

    def visits_of(self, args: Any, kwargs: Any) -> list[Visit]:
        """What this call comes to once it has been repeated. Only running it shows that, which is done on copies."""
        root = self.parts[""]
        try:
            call = Call(args, kwargs)
            if not root.nested and (ready := root.passes.get(call.kind)) and root.is_current(ready, call):
                return [Visit(root, ready, ready.inputs(call))]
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
    return copied(tensor) if is_dense(tensor) else tensor.clone()


def _is_worth_a_part(module: Any) -> bool:
    """A `ModuleList` is never called. A scripted module does not say what its layers are."""
    if isinstance(module, torch.jit.ScriptModule):
        return module._c._has_method("forward")
    is_called = type(module).forward is not torch.nn.Module.forward
    return is_called and any(isinstance(each, _WORTH_A_PASS) for each in module.modules())
