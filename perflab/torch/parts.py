"""What stands in for one module's `forward`: a pass for each kind of call, or else the module's own code.

Its own code calls its children, which have parts too. So a module that cannot be captured whole still has its
children run by perflab.
"""

import copy
import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from perflab.runtime.state import State, get_num_threads
from perflab.torch.admission import Admission
from perflab.torch.calls import Call, Refused
from perflab.torch.capture import Capture, capture, observe, verify
from perflab.torch.passes import Ready
from perflab.torch.reach import Transparent
from perflab.torch.state import ModelState

# Each holds its buffers. The one that was planned first goes first.
MAX_PASSES, MAX_REFUSALS = 32, 1024
# A refused kind waits for this many calls, and this many times as long after each further refusal.
FIRST_WAIT, WAIT_GROWTH = 16, 4


@dataclass
class Refusal:
    """What stood in the way may pass, as a hook that is removed does. So the call is tried again after `wait` calls.

    The first wait is none, since that call may only have filled a cache.
    """

    reason: str
    wait: int
    calls: int = 0


class _Thread(threading.local):
    """While a part is being captured, those of its children stand aside."""

    is_capturing = False


_thread = _Thread()


class Part(Transparent):
    """A part that is `nested` runs among other code, which may change its module between calls."""

    def __init__(self, model: ModelState, module: Any, path: str, nested: bool) -> None:
        self.model, self.module, self.path, self.nested = model, module, path, nested
        self.__wrapped__ = module.forward
        self.title = f"{path} ({type(module).__name__})" if path else type(module).__name__
        self.passes: dict[Hashable, Ready] = {}
        self.refusals: dict[Hashable, Refusal] = {}
        self._admission = Admission(model.budget, eager=not path)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            self.model.is_lent = True
            return self.__wrapped__(*args, **kwargs)
        if _thread.is_capturing:
            self.model.own_runs += 1
            return self.__wrapped__(*args, **kwargs)
        started = time.perf_counter()
        result = self._run(args, kwargs)
        if not self.path:
            self.model.budget.note_call(time.perf_counter() - started)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the module runs its own code."""
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        """So does a pickle. Its attributes are set last, so this finds the class's `forward`."""
        return getattr, (self.module, "forward")

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            call = Call(args, kwargs)
        except Refused as obstacle:
            reason = str(obstacle)
        else:
            if (ready := self.passes.get(call.kind)) and self.is_current(ready, call):
                return self._run_pass(ready, call)
            refusal = self.refusals.get(call.kind)
            if self._is_admitted(call, ready, refusal) and self.model.capturing.acquire(blocking=False):
                started = time.perf_counter()
                try:
                    return self._run_anew(call, ready)
                finally:
                    self.model.budget.note_capture(time.perf_counter() - started)
                    self.model.capturing.release()
            reason = refusal.reason if refusal else "this kind of call has not come often enough to be captured"
        return self._run_own_code(args, kwargs, reason)

    def is_current(self, ready: Ready, call: Call) -> bool:
        """The module's own attributes and weights are looked at only if something may have changed them."""
        own_runs = self.model.own_runs
        may_have_changed = self.nested or self.model.is_lent or ready.checked_after != own_runs
        if ready.cache is not State.cache or not _holds(ready, call, may_have_changed):
            return False
        if (may_have_changed or self.model.weights_are_lent) and ready.saw_a_write():
            return False
        ready.checked_after = own_runs
        return True

    def _is_admitted(self, call: Call, lapsed: Ready | None, refusal: Refusal | None) -> bool:
        is_rehearsal = self.model.visits is not None
        if refusal and refusal.wait:
            refusal.calls += 1
            return refusal.calls > refusal.wait and not is_rehearsal and self.model.budget.covers_a_capture
        if is_rehearsal or refusal or (lapsed is not None and lapsed.cache is not State.cache):
            return True
        return self._admission.admits(call.kind, lapsed is not None)

    def _run_pass(self, ready: Ready, call: Call) -> Any:
        try:
            result = ready.run(call)
        except Exception as error:
            reason = _reason_for(error)
        else:
            self.model.note_visit(self.title, ready, call)
            return result
        # A pass has no effects, so the module can start afresh. If it fails too, the call was at fault.
        result = self._run_own_code(call.args, call.kwargs, reason)
        self._refuse(call, reason, FIRST_WAIT)
        return result

    def _run_own_code(self, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str) -> Any:
        self.model.note_visit(self.title, reason)
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            # It may have returned a weight.
            self.model.weights_are_lent = True
            self.model.own_runs += 1

    def _run_anew(self, call: Call, lapsed: Ready | None) -> Any:
        """With new weights or threads a capture still holds, and only its pass is made again."""
        # A bad setting is the user's to hear of, and no reason to leave the call to torch.
        get_num_threads()
        if lapsed and _holds(lapsed, call, look_inside=True):
            try:
                ready = self._keep(call, self._prepare(lapsed.capture))
            except Exception:
                # A new capture finds the reason.
                pass
            else:
                return self._run_pass(ready, call)
        _thread.is_capturing = True
        try:
            return self._run_first(call)
        finally:
            _thread.is_capturing = False
            self.model.own_runs += 1

    def _run_first(self, call: Call) -> Any:
        forward = self.__wrapped__
        result, reach, obstacle = observe(self.module, forward, call, self.model.private)
        if obstacle:
            self._refuse(call, obstacle, 0)
            return result
        try:
            ready = self._prepare(capture(self.module, forward, call, reach))
            result = verify(ready.run, forward, call, result)
        except Exception as error:
            self._refuse(call, _reason_for(error), FIRST_WAIT)
        else:
            self.model.note_visit(self.title, self._keep(call, ready), call)
        return result

    def _prepare(self, captured: Capture) -> Ready:
        ready = Ready(captured, self.path, type(self.module), self.model.store, self.nested)
        ready.build(self.title, self.model.progress)
        return ready

    def _keep(self, call: Call, ready: Ready) -> Ready:
        self.refusals.pop(call.kind, None)
        return _stored(self.passes, call.kind, ready, MAX_PASSES)

    def _refuse(self, call: Call, reason: str, wait: int) -> None:
        self.passes.pop(call.kind, None)
        if earlier := self.refusals.get(call.kind):
            wait = max(FIRST_WAIT, WAIT_GROWTH * earlier.wait)
        _stored(self.refusals, call.kind, Refusal(reason, wait), MAX_REFUSALS)
        # Code that could not be seen through may have handed the module to anyone.
        self.model.is_lent, self.model.is_settled = True, False


def _holds(ready: Ready, call: Call, look_inside: bool) -> bool:
    """Whether the module's own code would still do what was recorded."""
    captured = ready.capture
    if captured.outside.change() is not None or not captured.kept.isdisjoint(map(id, call.tensors)):
        return False
    if torch.is_grad_enabled() and captured.has_gradients:
        return False
    return not look_inside or (captured.inside.change() is None and not ready.consulted.saw_a_write())


def _reason_for(error: Exception) -> str:
    return str(error) if isinstance(error, Refused) else f"perflab's pass failed with {error!r}"[:300]


def _stored(table: dict[Hashable, Any], kind: Hashable, value: Any, limit: int) -> Any:
    table.pop(kind, None)
    for oldest in list(table)[: max(len(table) + 1 - limit, 0)]:
        table.pop(oldest, None)
    table[kind] = value
    return value
