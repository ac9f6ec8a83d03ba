"""Some calls never ask a tracer what to do: `np.asarray`, `np.zeros`, and SciPy's functions.

To see them, a copy of the function is traced, in which each name that is only ever called leads to the recorder.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from perflab.fusion.tracing.functions import CONSTRUCTORS, made_by
from perflab.fusion.tracing.reader import Load, is_library_code, only_computes, scanned
from perflab.fusion.tracing.stages import leaves
from perflab.fusion.tracing.tracer import Tracer, TracingRecorder


class _Module:
    def __init__(self, module: ModuleType, changed: dict[str, Any]) -> None:
        vars(self).update(changed, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def rebound(function: Any, recorder: TracingRecorder) -> Callable[..., Any]:
    """For a function with no side effects, so that nothing is stored in the copy's globals and lost."""
    if hasattr(type(function), "is_fused_function"):
        return rebound(function.__wrapped__, recorder)
    if type(function) is MethodType:
        return MethodType(rebound(function.__func__, recorder), function.__self__)
    if type(function) is partial:
        return partial(rebound(function.func, recorder), *function.args, **function.keywords)
    if only_computes(function) and not isinstance(function, type | np.ufunc):
        return partial(_recorded, recorder, function)
    if type(function) is not FunctionType or is_library_code(function):
        return function

    code, loads = function.__code__, scanned(function.__code__)[0]

    def stand_in(name: str, value: Any) -> Any:
        return _stand_in(value, [load for load in loads if load.name == name], 0, recorder)

    names = {"__name__", "__builtins__", *(load.name for load in loads if load.is_global)}
    scope = {name: stand_in(name, function.__globals__[name]) for name in names & function.__globals__.keys()}
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(
        cell if cell == CellType() else CellType(stand_in(name, cell.cell_contents)) for name, cell in cells
    )
    copy = FunctionType(code, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _stand_in(value: Any, loads: Sequence[Load], depth: int, recorder: TracingRecorder) -> Any:
    """For what `loads` reach after `depth` attributes."""
    if not loads:
        return value
    if type(value) is ModuleType and all(load.attributes[depth:] for load in loads):
        names = {load.attributes[depth] for load in loads} & vars(value).keys()
        uses = {name: [load for load in loads if load.attributes[depth] == name] for name in names}
        return _Module(value, {name: _stand_in(vars(value)[name], uses[name], depth + 1, recorder) for name in names})
    if all(len(load.attributes) == depth and load.arguments is not None for load in loads) and not isinstance(
        value, type
    ):
        return lambda *args, **kwargs: rebound(value, recorder)(*args, **kwargs)
    return value


def _recorded(recorder: TracingRecorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function in CONSTRUCTORS:
        return made_by(function, recorder, *args, **kwargs)
    if any(type(leaf) is Tracer for leaf in leaves((args, kwargs))) and not hasattr(function, "_implementation"):
        return recorder.function(function, args, kwargs)
    return function(*args, **kwargs)
