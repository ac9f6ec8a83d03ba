"""Why work is left to NumPy, and the two settings of a thread that leave all of it there."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import Context, ContextVar
from typing import Any, NamedTuple

import numpy as np


class Break(NamedTuple):
    """Why some of a call is left to a library. One that is `excused` is no error, even with `strict=True`."""

    reason: str
    excused: bool = False
    line: str = ""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.reason}, at {self.line}" if self.line else self.reason


def _variable_of_errstate() -> ContextVar[Any]:
    """NumPy keeps its handling of errors in a context variable, which shows in a context that has no other."""
    context = Context()
    context.run(np.seterr, all="ignore")
    (variable,) = context
    return variable


_SWITCHED_OFF = ContextVar("fusion is off", default=os.environ.get("PERFLAB_FUSION", "").strip() == "0")
_is_off = _SWITCHED_OFF.get
# Each `np.errstate` and `np.seterr` makes this a new object, which is much quicker to compare than `np.geterr()`.
_error_state = _variable_of_errstate().get
# The last state that was found only to ignore errors, or to warn of them.
_harmless_state: object = None


@contextlib.contextmanager
def fusion_disabled() -> Iterator[None]:
    """Within this block, on this thread, fused functions run as they are written.

    Example:
        with perflab.fusion_disabled():
            expected = softmax(x)
    """
    token = _SWITCHED_OFF.set(True)
    try:
        yield
    finally:
        _SWITCHED_OFF.reset(token)


def passing_refusal() -> Break | None:
    """Why nothing is fused on this thread just now."""
    if _is_off():
        return Break("fusion is switched off", excused=True)
    return None if _error_state() is _harmless_state else errstate_refusal()


def errstate_refusal() -> Break | None:
    """A compiled loop cannot act on a floating-point error, so it must not run where NumPy would."""
    global _harmless_state
    if (state := _error_state()) is _harmless_state or {*np.geterr().values()} <= {"ignore", "warn"}:
        _harmless_state = state
        return None
    return Break("an errstate that raises", excused=True)
