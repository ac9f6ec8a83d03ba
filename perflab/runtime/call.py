"""The path of every call. One that is like an earlier call skips to its last step."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from perflab.backends.cpu.memory import check_fits, output_allocator
from perflab.backends.cuda import arrays as gpu_arrays
from perflab.backends.cuda import device as cuda
from perflab.core.arguments import Frozen
from perflab.core.errors import ArgumentKindError
from perflab.core.kernel import Executable
from perflab.core.operation import Operation
from perflab.core.problem import Problem, Spec
from perflab.core.target import Gpu
from perflab.dispatch.plan import Plan
from perflab.runtime.arrays import beside, is_on_gpu, readable, view_of, views_of_out, writes_safely
from perflab.runtime.planner import plan_for
from perflab.runtime.state import State
from perflab.runtime.tensors import like, mark_written

_MISS: Any = None, (), None


class Constants:
    """The last inputs of a call, when they are on the host and never change. Their packed forms are kept."""

    def __init__(self, *arrays: np.ndarray) -> None:
        self.arrays = arrays
        self.last: tuple[Executable | None, list[Any]] = None, []
        self._forms: dict[Hashable, Any] = {}

    def packed(self, executable: Executable, first: int, gpu: object) -> list[Any]:
        """`first` is their place among the inputs."""
        forms = []
        for place, array in enumerate(self.arrays, first):
            key, pack = executable.packings.get(place, (None, np.asarray))
            if (place, key, gpu) not in self._forms:
                self._forms[place, key, gpu] = pack(array)
            forms.append(self._forms[place, key, gpu])
        self.last = executable, forms
        return forms


class Call(NamedTuple):
    """Arguments that have passed the gate, and their plan. `results` are the outputs as the caller gets them."""

    inputs: list[Any]
    outs: list[Any]
    results: list[Spec]
    problem: Problem
    plan: Plan
    resident: bool


def call(
    operation: Operation, values: tuple[Any, ...], options: Frozen,
    out: Any, kernel: str | None, device: str | None, constants: Constants | None = None,
) -> Any:  # fmt: skip
    """`values` are the array arguments, less any `constants`. Calls with other constants have other `options`."""
    key = [operation, options, kernel, device]
    for value in values:
        key += (value.shape, value.strides, value.dtype) if type(value) is ndarray else (value is None,)
    try:
        executable, packings, allocate = State.cache[tuple(key)] if out is None else _MISS
    except (KeyError, TypeError):
        executable = None
    if executable is None:
        return _whole_path(operation, values, options, out, kernel, device, constants, tuple(key))

    arrays = [*values]
    for place, pack in packings:
        arrays[place] = pack(arrays[place])
    if constants:
        last, forms = constants.last
        arrays += forms if last is executable else constants.packed(executable, len(values), None)
    arrays.append(result := allocate())
    if executable.run(*arrays) and executable.fallback:
        _execute(executable.fallback(), values, constants, [result], None)
    return result


def _whole_path(
    operation: Operation, values: tuple[Any, ...], options: Frozen,
    out: Any, kernel: str | None, device: str | None, constants: Constants | None, key: Hashable,
) -> Any:  # fmt: skip
    cache = State.cache
    first = next(filter(is_on_gpu, values), values[0]) if operation.elementwise else values[0]
    with beside(first):
        inputs, outs, results, problem, plan, resident = planned(
            operation, values, options, out, kernel, device, constants
        )
        gpu = cuda.current() if plan.device == "cuda" else None
        given = [readable(array, plan.device) for array in inputs]
        in_place = outs and resident == bool(gpu) and all(
            array.dtype == spec.dtype and writes_safely(array, [*given, *outs[:place]], operation.elementwise)
            for place, (array, spec) in enumerate(zip(outs, results, strict=True))
        )  # fmt: skip
        outputs = outs if in_place else [allocate() for allocate in _allocators(results, bool(gpu))]

        if any(array.size for array in outputs):
            candidate, strides = plan[plan.chosen], _strides(problem, [*given, *outputs])
            executable = cache.found((problem, plan.chosen, gpu, *strides), partial(candidate.build, strides))
            _execute(executable, given[: len(values)], constants, outputs, gpu)
            if not (gpu or outs or outputs[1:]) and all(map(operator.is_, values, given)):
                cache.keep(key, (executable, _packings(executable, len(values)), *_allocators(results, False)))

        if not in_place and (outs or resident != bool(gpu)):
            outs = outs or [allocate() for allocate in _allocators(results, resident)]
            for output, target in zip(outputs, outs, strict=True):
                gpu_arrays.transfer(output, target)
            outputs = outs
        if gpu and not resident:
            problem.finish(outputs[0])
        if out is None:
            return like(first, outputs[0]) if len(outputs) == 1 else outputs
        for each in out if isinstance(out, tuple | list) else [out]:
            mark_written(each)
        return out


def planned(
    operation: Operation, values: Sequence[Any], options: Frozen, out: Any, kernel: Any, device: Any,
    constants: Constants | None = None, gpu: Gpu | None = None,
) -> Call:  # fmt: skip
    """All of a call that compiles and runs nothing. Every bad argument is found here."""
    if not (isinstance(kernel, str | None) and isinstance(device, str | None)):
        raise ArgumentKindError(f"kernel and device are names or None, got kernel={kernel!r} and device={device!r}")
    if operation.elementwise:
        inputs, resident = list(values), any(map(is_on_gpu, values))
    else:
        resident, named = is_on_gpu(values[0]), zip(operation.arrays, values, strict=False)
        inputs = [None if value is None else view_of(name, value, resident) for name, value in named]
    inputs += constants.arrays if constants else ()
    specs = [None if array is None else Spec.of(array) for array in inputs]

    def decide() -> tuple[list[Spec], Problem, Plan]:
        problem = operation.problem(*specs, *options[0])
        lacking = len(problem.inputs[0].shape) - inputs[0].ndim
        results = [Spec(shape[lacking:], strides[lacking:], dtype) for shape, strides, dtype in problem.outputs]
        return results, problem, plan_for(problem, kernel, device, resident, gpu)

    key = operation, options, kernel, device, gpu, resident and cuda.current(), *specs
    results, problem, plan = State.cache.found(key, decide)
    outs = [] if out is None else views_of_out(out, results, resident, operation.elementwise)
    return Call(inputs, outs, results, problem, plan, resident)


def _execute(
    executable: Executable, inputs: Sequence[Any], constants: Constants | None, outputs: Sequence[Any], gpu: object
) -> None:
    arrays = [*inputs, *(constants.packed(executable, len(inputs), gpu) if constants else ())]
    for place, pack in _packings(executable, len(inputs)):
        arrays[place] = pack(arrays[place])
    if executable.run(*arrays, *outputs) and executable.fallback:
        _execute(executable.fallback(), inputs, constants, outputs, gpu)


def _packings(executable: Executable, count: int) -> list[tuple[int, Callable[[Any], Any]]]:
    return [(place, packing.pack) for place, packing in executable.packings.items() if place < count]


def _strides(problem: Problem, arrays: Sequence[Any]) -> list[Any]:
    """In elements, with zeros for the axes that an array lacks."""
    return [
        None if array is None else (0,) * (len(spec.shape) - array.ndim) + Spec.of(array).steps
        for array, spec in zip(arrays, (*problem.inputs, *problem.outputs), strict=True)
    ]


def _allocators(results: Sequence[Spec], on_gpu: bool) -> list[Callable[[], Any]]:
    if on_gpu:
        return [partial(gpu_arrays.empty, spec.shape, spec.dtype, spec.steps) for spec in results]
    for spec in results:
        check_fits("the output", spec.shape, spec.dtype)
    return [output_allocator(spec.shape, spec.dtype, spec.steps) for spec in results]
