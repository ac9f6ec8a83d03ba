"""What stands in for one module's `forward`: a pass for each kind of call, or else the module's own code.

Its own code calls its children, which have parts too. So a module that cannot be captured whole still has its
children run by perflab.
"""

import copy
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from perflab.measure.race import raced
from perflab.runtime.state import Cache, State, get_num_threads
from perflab.torch.admission import Admission
from perflab.torch.calls import Call, Refused
from perflab.torch.capture import Capture, capture, observe, verify
from perflab.torch.passes import Ready
from perflab.torch.reach import ModuleReach, Transparent
from perflab.torch.state import ModelState

# Each holds its buffers. The one that was planned first goes first.
MAX_PASSES, MAX_REFUSALS = 32, 1024
# A refused kind waits for this many calls, and this many times as long after each further refusal.
FIRST_WAIT, WAIT_GROWTH = 16, 4
T = TypeVar("T")


@dataclass
class Refusal:
    """What stood in the way may pass, as a hook that is removed does. So the call is tried again after `wait` calls.

    The first wait is none, since that call may only have filled a cache. Where the module won a race, `raced_under`
    is the dispatch state's cache, which new threads or rates replace.
    """

    reason: str
    wait: int
    calls: int = 0
    raced_under: Cache | None = None


class _Thread(threading.local):
    parts_stand_aside = False


_thread = _Thread()


@contextmanager
def _children_aside(model: ModelState) -> Iterator[None]:
    """The module's own code then runs all the way down."""
    before, _thread.parts_stand_aside = _thread.parts_stand_aside, True
    try:
        yield
    finally:
        _thread.parts_stand_aside = before
        model.own_runs += 1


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
        if _thread.parts_stand_aside:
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
            if refusal and refusal.raced_under is not None:
                with _children_aside(self.model):
                    return self._run_own_code(args, kwargs, refusal.reason)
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
        if refusal and refusal.raced_under is not None and refusal.raced_under is not State.cache:
            return True
        if refusal and refusal.wait:
            refusal.calls += 1
            return refusal.calls > refusal.wait and not is_rehearsal and self.model.budget.covers_a_capture
        if is_rehearsal or refusal or (lapsed is not None and lapsed.cache is not State.cache):
            return True
        return self._admission.admits(call.kind, lapsed is not None)

    def _run_pass(self, ready: Ready, call: Call) -> Any:
        try:
            result = self._result_of(ready, call)
        except Exception as error:
            reason = _reason_for(error)
        else:
            self.model.note_visit(self.title, ready, call)
            return result
        # A pass has no effects, so the module can start afresh. If it fails too, the call was at fault.
        result = self._run_own_code(call.args, call.kwargs, reason)
        self._refuse(call, reason, FIRST_WAIT)
        return result

    def _result_of(self, ready: Ready, call: Call) -> Any:
        if not (script := ready.capture.script):
            return ready.run(call)
        # The subclass is shown the weights.
        self.model.weights_are_lent = True
        with _children_aside(self.model):
            result = script.dressed_results(call, partial(ready.run, call))
        if ready.saw_a_write():
            raise Refused("a subclass of Tensor writes to a weight")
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
        with _children_aside(self.model):
            return self._run_first(call)

    def _run_first(self, call: Call) -> Any:
        result, reach, obstacle = observe(self.module, self.__wrapped__, call, self.model.private)
        if obstacle:
            self._refuse(call, obstacle, 0)
            return result
        try:
            if call.is_dressed:
                self._capture_undressed(call)
            else:
                result = self._capture(call, call, reach, result)
        except Exception as error:
            self._refuse(call, _reason_for(error), FIRST_WAIT)
        return result

    def _capture_undressed(self, call: Call) -> None:
        """Only the next such call shows whether its subclass follows the script."""
        plain = call.undressed()
        expected, reach, obstacle = observe(self.module, self.__wrapped__, plain, self.model.private)
        if obstacle:
            raise Refused(obstacle)
        self._capture(call, plain, reach, expected)
        self.model.is_settled = False

    def _capture(self, call: Call, plain: Call, reach: ModuleReach, expected: Any) -> Any:
        """Gives the result of whichever is to run such calls from now on."""
        forward = self.__wrapped__
        ready = self._prepare(capture(self.module, forward, plain, reach, call.is_dressed))
        result, times = verify(partial(self._result_of, ready), forward, plain, expected)

        def run_pass() -> None:
            _holds(ready, plain, look_inside=self.nested or self.model.is_lent)
            self._result_of(ready, plain)

        times = raced(run_pass, partial(forward, *plain.args, **plain.kwargs), times, torch.get_num_threads())
        if times.module_wins(torch.get_num_threads()):
            self._refuse(call, str(times), FIRST_WAIT).raced_under = State.cache
            return expected
        self.model.note_visit(self.title, self._keep(call, ready), call)
        return result

    def _prepare(self, captured: Capture) -> Ready:
        ready = Ready(captured, self.path, type(self.module), self.model.store, self.nested)
        ready.build(self.title, self.model.progress)
        return ready

    def _keep(self, call: Call, ready: Ready) -> Ready:
        self.refusals.pop(call.kind, None)
        return _stored(self.passes, call.kind, ready, MAX_PASSES)

    def _refuse(self, call: Call, reason: str, wait: int) -> Refusal:
        self.passes.pop(call.kind, None)
        if earlier := self.refusals.get(call.kind):
            wait = max(FIRST_WAIT, WAIT_GROWTH * earlier.wait)
        # Code that could not be seen through may have handed the module to anyone.
        self.model.is_lent, self.model.is_settled = True, False
        return _stored(self.refusals, call.kind, Refusal(reason, wait), MAX_REFUSALS)


def _holds(ready: Ready, call: Call, look_inside: bool) -> bool:
    """Whether the module's own code would still do what was recorded."""
    captured = ready.capture
    if captured.outside.change() is not None or not captured.kept.isdisjoint(map(id, call.given)):
        return False
    if torch.is_grad_enabled() and captured.has_gradients:
        return False
    return not look_inside or (captured.inside.change() is None and not ready.consulted.saw_a_write())


def _reason_for(error: Exception) -> str:
    return str(error) if isinstance(error, Refused) else f"perflab's pass failed with {error!r}"[:300]


def _stored(table: dict[Hashable, T], kind: Hashable, value: T, limit: int) -> T:
    table.pop(kind, None)
    for oldest in list(table)[: max(len(table) + 1 - limit, 0)]:
        table.pop(oldest, None)
    table[kind] = value
    return value
