"""Runs a function as it is written, and shows each line to a `Reach` just before it runs.

Python's trace function belongs to one thread, so nothing else in the process notices.
"""

import gc
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from perflab.guards.bytecode import Line, lines_of
from perflab.guards.reach import Reach


def observed(reach: Reach, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The function's result."""
    seen: dict[tuple[int, int, int | None], tuple[CodeType, Line]] = {}

    def on_event(frame: FrameType, event: str, argument: Any) -> Callable[..., Any] | None:
        code = frame.f_code
        if reach.unknown is not None or reach.overlooks(code):
            return None
        number = frame.f_lineno if event == "line" else None
        try:
            if (place := (id(code), id(frame.f_globals), number)) not in seen:
                seen[place] = code, lines_of(code).get(number, Line())
                reach.enter(code)
                reach.run(seen[place][1], frame.f_globals, frame.f_builtins)
            if (line := seen[place][1]).name_variables:
                reach.use_names(map(frame.f_locals.get, line.name_variables))
            if line.reflective:
                reach.reflect_on([frame.f_locals.get(name) for name in line.variables])
        except Exception as error:
            # Raised from here, it would seem to come from the user's own line.
            reach.unknown = f"something in {code.co_name} that could not be examined ({error!r})"
        return on_event

    # A collection runs the finalizers of unrelated objects, which would seem to be part of the call.
    previous, was_collecting = sys.gettrace(), gc.isenabled()
    gc.disable()
    sys.settrace(on_event)
    try:
        return function(*args, **kwargs)
    finally:
        sys.settrace(previous)
        if was_collecting:
            gc.enable()
