"""The path of every call. One that is like an earlier call skips to its last step."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from perflab.backends.cpu.memory import output_allocator
from perflab.backends.cuda import arrays as gpu_arrays
from perflab.backends.cuda import device as cuda
from perflab.backends.cuda.executable import CudaRoutine
from perflab.core.arguments import Frozen, items_of
from perflab.core.errors import ArgumentKindError
from perflab.core.kernel import Executable
from perflab.core.layout import Shape
from perflab.core.operation import Operation
from perflab.core.problem import Problem, Spec
from perflab.core.target import Gpu
from perflab.dispatch.plan import Plan
from perflab.runtime.arrays import beside, is_on_gpu, readable, view_of, views_of_out, writes_safely
from perflab.runtime.planner import plan_for
from perflab.runtime.replay import recorded, repeated
from perflab.runtime.state import State
from perflab.runtime.tensors import is_tensor, like, mark_written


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


class Call:
    """Arguments that have passed the gate, and their plan. Making one finds every bad argument, and runs nothing.

    `results` are the outputs as the caller gets them. They are on a GPU if the call is `resident`, as it is when
    its arrays are. `gpu` plans for that one, in place of this machine's.
    """

    def __init__(
        self,
        operation: Operation,
        values: Sequence[Any],
        options: Frozen,
        out: Any,
        kernel: Any,
        device: Any,
        constants: Constants | None = None,
        gpu: Gpu | None = None,
        resident: bool = False,
    ) -> None:
        if not (isinstance(kernel, str | None) and isinstance(device, str | None)):
            raise ArgumentKindError(f"kernel and device are names or None, got kernel={kernel!r} and device={device!r}")
        self.resident = resident = resident or is_on_gpu(_leader(operation, values))
        current = cuda.current() if (resident or device == "cuda") and not gpu else None
        gpu = current.usable_gpu() if current else gpu
        if not operation.elementwise:
            values = _views(operation, values, resident)
        self.values, self._constants, self._elementwise = values, constants, operation.elementwise
        self._inputs = [*values, *(constants.arrays if constants else ())]
        specs = [None if array is None else Spec.of(array) for array in self._inputs]

        def decide() -> tuple[list[Spec], Problem, Plan]:
            problem = operation.problem(*specs, *options[0])
            lacking = len(problem.inputs[0].shape) - values[0].ndim
            results = [Spec(shape[lacking:], strides[lacking:], dtype) for shape, strides, dtype in problem.outputs]
            return results, problem, plan_for(problem, kernel, device, resident, gpu)

        self.cache = State.cache
        key = operation, options, kernel, device, gpu, resident, current, *specs
        self.results, self.problem, self.plan = self.cache.found(key, decide)
        self.outs = [] if out is None else views_of_out(out, self.results, resident, operation.elementwise)

    def bind(self) -> Call:
        """Settles which arrays the kernel reads and writes, and so the `strides` that it is built for."""
        self.on_gpu = self.plan.device == "cuda"
        self.given = [readable(array, "cuda" if self.on_gpu else "cpu") for array in self._inputs]
        self._in_place = (
            self.outs
            and self.resident == self.on_gpu
            and all(
                array.dtype == spec.dtype and writes_safely(array, [*self.given, *self.outs[:place]], self._elementwise)
                for place, (array, spec) in enumerate(zip(self.outs, self.results, strict=True))
            )
        )
        arrays = *self.given, *(self.outs if self._in_place else self.results)
        self.strides = tuple(map(_steps, arrays, (*self.problem.inputs, *self.problem.outputs)))
        self.is_dense = not self._in_place or [*map(Spec.of, self.outs)] == self.results
        self.is_empty = all(0 in spec.shape for spec in self.results)
        return self

    def executable(self) -> Executable:
        key = self.problem, self.plan.chosen, self.on_gpu and cuda.current(), self.strides
        return self.cache.found(key, lambda: self.plan[self.plan.chosen].build(self.strides))

    def allocators(self) -> list[Callable[[], Any]]:
        """Of new results, where the caller gets them."""
        return _allocators(self.results, self.resident)

    def run(self) -> list[Any]:
        """Gives the outputs, which are the views of `out` if there was one."""
        outputs = self.outs if self._in_place else [allocate() for allocate in _allocators(self.results, self.on_gpu)]
        if not self.is_empty:
            gpu = cuda.current() if self.on_gpu else None
            _execute(self.executable(), self.given[: len(self.values)], self._constants, outputs, gpu)
        if not self._in_place and (self.outs or self.resident != self.on_gpu):
            targets = self.outs or [allocate() for allocate in self.allocators()]
            for output, target in zip(outputs, targets, strict=True):
                gpu_arrays.transfer(output, target)
            outputs = targets
        return outputs

    def load_for_capture(self) -> None:
        """Loads the kernel that takes cuBLAS's place in a CUDA graph, since none can be loaded during a capture."""
        plan = plan_for(self.problem, None, "cuda", True, replace(cuda.current().gpu, has_cublas=False))
        for routine in plan[plan.chosen].build(self.strides).routines:
            if isinstance(routine, CudaRoutine):
                routine.load()


def call(
    operation: Operation,
    values: Sequence[Any],
    options: Frozen,
    out: Any,
    kernel: str | None,
    device: str | None,
    constants: Constants | None = None,
    key: Any = None,
) -> Any:
    """`values` are the array arguments, less any `constants`. Calls with other constants have other `options`.

    A caller who knows that this call is like the others with the same `key` saves having its arrays looked at.
    """
    if key is None:
        key = operation, options, kernel, device
        if type(values[0]) is not ndarray and (result := repeated([*key], values, out)) is not None:
            return result
        for value in values:
            key += (value.shape, value.strides, value.dtype) if type(value) is ndarray else (value is None,)
    try:
        executable, packings, allocate, results = State.cache[key]
    except (KeyError, TypeError):
        executable = None
    if executable is None or not (out is None or _is_like_new(out, results, values)):
        return _whole_path(operation, values, options, out, kernel, device, constants, key)

    arrays = [*values]
    for place, pack in packings:
        arrays[place] = pack(arrays[place])
    if constants:
        last, forms = constants.last
        arrays += forms if last is executable else constants.packed(executable, len(values), None)
    result = allocate() if out is None else out
    if type(result) is list:
        arrays += result
    else:
        arrays.append(result)
    if executable.run(*arrays) and executable.fallback:
        _execute(executable.fallback(), values, constants, items_of(result), None)
    return result


def _whole_path(
    operation: Operation,
    values: Sequence[Any],
    options: Frozen,
    out: Any,
    kernel: str | None,
    device: str | None,
    constants: Constants | None,
    key: Hashable,
) -> Any:
    leader = _leader(operation, values)
    if is_on_gpu(leader):
        return _resident(operation, values, options, out, kernel, device, constants)
    if is_tensor(leader):
        result = call(operation, _views(operation, values, False), options, out, kernel, device, constants)
        return like(leader, result) if out is None else out
    bound = Call(operation, values, options, out, kernel, device, constants).bind()
    try:
        outputs = bound.run()
    except Exception as error:
        if not bound.on_gpu or kernel or device:
            raise
        warnings.warn(f"The GPU could not serve a call, so it ran on the CPU: {cuda.brief(error)}", RuntimeWarning, 4)
        return call(operation, values, options, out, None, "cpu", constants)
    if bound.is_dense and not (bound.on_gpu or bound.is_empty) and all(map(operator.is_, values, bound.given)):
        executable, allocators = bound.executable(), _allocators(bound.results, False)
        allocate = (lambda: [each() for each in allocators]) if allocators[1:] else allocators[0]
        bound.cache.keep(key, (executable, _packings(executable, len(values)), allocate, bound.results))
    return _returned(leader, outputs, out)


def _resident(
    operation: Operation,
    values: Sequence[Any],
    options: Frozen,
    out: Any,
    kernel: str | None,
    device: str | None,
    constants: Constants | None,
) -> Any:
    leader = _leader(operation, values)
    with beside(leader):
        bound = Call(operation, values, options, out, kernel, device, constants)
        key = [operation, options, kernel, device]
        return recorded(key, values, out, lambda: _returned(leader, bound.bind().run(), out), bound.load_for_capture)


def _returned(leader: Any, outputs: list[Any], out: Any) -> Any:
    if out is None:
        return like(leader, outputs[0]) if len(outputs) == 1 else outputs
    mark_written(out)
    return out


def _is_like_new(out: Any, results: list[Spec], values: Sequence[Any]) -> bool:
    alike = type(out) is ndarray and [(out.shape, out.strides, out.dtype)] == results and out.flags.writeable
    return alike and not any(np.may_share_memory(out, value) for value in values if value is not None)


def _views(operation: Operation, values: Sequence[Any], on_gpu: bool) -> list[Any]:
    named = zip(operation.arrays, values, strict=False)
    return [None if value is None else view_of(name, value, on_gpu) for name, value in named]


def _leader(operation: Operation, values: Sequence[Any]) -> Any:
    """The argument whose library and device the results share."""
    return next(filter(is_on_gpu, values), values[0]) if operation.elementwise else values[0]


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


def _steps(array: Any, spec: Spec) -> Shape | None:
    """Strides in elements, with zeros for the axes that the array lacks."""
    if array is None:
        return None
    itemsize = array.dtype.itemsize
    return (0,) * (len(spec.shape) - len(array.shape)) + tuple(stride // itemsize for stride in array.strides)


def _allocators(results: Sequence[Spec], on_gpu: bool) -> list[Callable[[], Any]]:
    if on_gpu:
        return [partial(gpu_arrays.empty, spec.shape, spec.dtype, spec.steps) for spec in results]
    return [output_allocator(spec.shape, spec.dtype, spec.steps) for spec in results]
