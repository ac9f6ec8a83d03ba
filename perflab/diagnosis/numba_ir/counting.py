"""A build that counts what one call does: how often each statement runs, and how each access moves through memory.

It runs on one thread, and is never timed.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cpu_options, ir

from perflab.diagnosis.causes import Advice, Cause, Function, Site
from perflab.diagnosis.counts import Candidate, Counts, Span, Walk
from perflab.diagnosis.numba_ir import orders
from perflab.diagnosis.numba_ir.arithmetic import find_wide_sums, is_fixed
from perflab.diagnosis.numba_ir.builds import FINDERS, Build, Dispatcher
from perflab.diagnosis.numba_ir.dependence import is_pure, is_view
from perflab.diagnosis.numba_ir.intrinsics import address_of, bounds_of, integers_at, owner_of
from perflab.diagnosis.numba_ir.program import (
    Access,
    Code,
    Loop,
    Program,
    Suspect,
    expression,
    operands,
    operator_of,
    place_of,
)

# The fields of a probe's record. A walk is the run of accesses between two starts of any loop.
RUNS, ELEMENTS, NEW, LOW, HIGH, LAST, STEP, SAME_STEPS, WALKS, WALK_START, ACROSS, STARTS_SEEN = range(12)
# These take an array, and read none of its elements themselves.
_DESCRIBE = len, enumerate, zip, np.shape, np.size, np.ndim
# The library calls that are known to pass over a whole array, with their operations for each element.
_PASSES = {
    **dict.fromkeys(("fill", "ndenumerate", "nditer"), 0),
    **dict.fromkeys(("sum", "prod", "mean", "min", "max", "amin", "amax", "argmin", "argmax"), 1),
    **dict.fromkeys(("nansum", "nanprod", "nanmean", "nanmin", "nanmax"), 1),
    **dict.fromkeys(("dot", "vdot", "norm"), 2),
    **dict.fromkeys(("var", "std"), 4),
}
# The real operations in one on complex numbers.
_COMPLEX = {operator.add: 2, operator.sub: 2, operator.mul: 6, operator.truediv: 11}
_ALLOCATION = Advice(
    "This makes a new array or list each time round, and frees it again.",
    "Write it as a loop over the elements, or make one buffer before the loop and reuse it.",
    "total = 0.0  # in place of np.sum((a[i] - b[j]) ** 2)\nfor k in range(a.shape[1]):\n"
    "    total += (a[i, k] - b[j, k]) ** 2",
)


def count(kernel: Dispatcher, arguments: Sequence[object]) -> Counts:
    counter = _Counter()
    build = Build(counter)
    build.of(kernel)(*arguments)
    if build.failures:
        raise build.failures[0]
    counts = Counts()
    for read in counter.readers:
        read(counts)
    return counts


@numba.njit
def _tick(address: int) -> None:
    integers_at(address)[RUNS] += 1


@numba.njit
def _note_element(address: int, starts_address: int, element: int) -> None:
    record, starts = integers_at(address), integers_at(starts_address)[RUNS]
    if record[STARTS_SEEN] == starts:
        step = element - record[LAST]
        if step == record[STEP]:
            record[SAME_STEPS] += 1
        record[STEP] = step
    else:
        record[ACROSS], record[WALK_START] = element - record[WALK_START], element
        record[STARTS_SEEN] = starts
        record[WALKS] += 1
    record[LOW], record[HIGH], record[LAST] = min(record[LOW], element), max(record[HIGH], element), element


@numba.njit
def _note_walk(address: int, first: int, step: int, size: int) -> None:
    if size:
        record, last = integers_at(address), first + step * (size - 1)
        record[ACROSS], record[WALK_START], record[STEP] = first - record[WALK_START], first, step
        record[SAME_STEPS] += size
        record[WALKS] += 1
        record[LOW], record[HIGH] = min(record[LOW], first, last), max(record[HIGH], first, last)


@numba.njit
def _note_array(address: int, bounds: tuple[int, int], size: int) -> None:
    record = integers_at(address)
    record[ELEMENTS] += size
    record[LOW], record[HIGH] = min(record[LOW], bounds[0]), max(record[HIGH], bounds[1])


@numba.njit
def _note_owner(address: int, owner: int, others: tuple[int, ...]) -> None:
    if owner not in others:
        integers_at(address)[NEW] += 1


def _span(record: np.ndarray, itemsize: int) -> Span:
    return Span(int(record[LOW]), int(record[HIGH]), int(record[ELEMENTS]) * itemsize)


class _Counter:
    """Each of its `readers` adds what one probe found to the counts, after the call."""

    def __init__(self) -> None:
        self.readers: list[Callable[[Counts], object]] = []
        self._records: list[np.ndarray] = []
        self.starts = self.record()

    def record(self) -> np.ndarray:
        record = np.zeros(STARTS_SEEN + 1, np.int64)
        record[LOW], record[STARTS_SEEN] = np.iinfo(np.int64).max, -1
        self._records.append(record)
        return record

    def set_flags(self, flags: Any) -> None:
        flags.auto_parallel = cpu_options.ParallelOptions(False)

    def visit(self, program: Program, function: Function) -> None:
        _Probes(self, program, function).add()


class _Probes:
    """Those of one function."""

    def __init__(self, counter: _Counter, program: Program, function: Function) -> None:
        self.counter, self.program, self.function = counter, program, function
        self.read = counter.readers.append
        self.blocks = {label: counter.record() for label in program.blocks}
        self.sizes: dict[ir.Stmt, np.ndarray] = {}
        self.from_memory: set[str] = set()

    def add(self) -> None:
        program = self.program
        for loop in program.loops:
            if loop.step:
                self._iterator(loop, loop.step)
        for statement in list(program.labels):
            access = program.access(statement)
            if access and access.is_element:
                self._element(access)
            elif access:
                self._part(access)
            elif arrays := self._arrays_used(statement):
                self._whole_arrays(statement, arrays)
            elif self._is_arithmetic(statement):
                self._operations(self._runs(statement), RUNS, self._real_operations(statement))
            elif self._reaches_into_container(statement):
                self._uncounted(statement)
            if expression(statement, "build_list"):
                self._candidate(Cause.ALLOCATION, statement, _ALLOCATION, self._runs(statement), RUNS)
            elif (expression(statement, "call", "getitem") or operator_of(statement)) and not is_view(program, access):
                self._allocation(statement)
        for cause, find in FINDERS.items():
            for statement, advice, is_likely, _ in find(program):
                weight = (self.sizes[statement], ELEMENTS) if statement in self.sizes else (self._runs(statement), RUNS)
                self._candidate(cause, statement, advice, *weight, is_likely)
        for suspect in find_wide_sums(program):
            self._wide_sum(suspect)
        pranges = [(self.function, Site(loop.place, orders.IDLE_PRANGE)) for loop in program.loops if loop.is_prange]
        self.read(lambda counts: counts.pranges.extend(pranges))
        for label, block in program.blocks.items():
            code = program.code_at(block.terminator)
            code.call(_tick, self.blocks[label].ctypes.data)
            if any(label in loop.entries for loop in program.loops):
                code.call(_tick, self.counter.starts.ctypes.data)
            program.insert(code, block.terminator)
        for statement in self.sizes:
            self._keep_result(statement)

    def _keep_result(self, statement: ir.Assign) -> None:
        """Numba would merge an array expression into the next, and leave nothing for the probes to read."""
        code, target = self.program.code_at(statement), statement.target
        statement.target = self.program.scope.redefine("$whole", statement.loc)
        code.statements.append(ir.Assign(statement.target, target, statement.loc))
        self.program.insert(code, statement, after=True)

    def _runs(self, statement: ir.Stmt) -> np.ndarray:
        return self.blocks[self.program.labels[statement]]

    def _operations(self, record: np.ndarray, field: int, each: int = 1) -> None:
        self.read(lambda counts: counts.operations.append(each * int(record[field])))

    def _candidate(
        self, cause: Cause, statement: ir.Stmt, advice: Advice, record: np.ndarray, field: int, is_likely: bool = True
    ) -> None:
        loop, site = self.program.loop_of(statement), Site(place_of(statement), advice)
        candidate = Candidate(cause, self.function, loop.place if loop else None, site, is_likely, 0)
        self.read(lambda counts: counts.candidates.append(candidate._replace(runs=int(record[field]))))

    def _wide_sum(self, suspect: Suspect) -> None:
        assert suspect.loop
        runs, site = self.blocks[suspect.loop.header], Site(place_of(suspect.statement), suspect.advice)
        candidate = Candidate(Cause.FLOAT64, self.function, None, site, True, 0)
        self.read(lambda counts: counts.wide_sums.append(candidate._replace(runs=int(runs[RUNS]))))

    def _is_arithmetic(self, statement: ir.Stmt) -> bool:
        """On floats, or on integers that were read from an array. What its loop does not change is left out."""
        program, loop = self.program, self.program.loop_of(statement)
        if not isinstance(statement, ir.Assign) or not program.is_a(statement.target, types.Number):
            return False
        if program.is_a(statement.target, types.Integer):
            if self.from_memory.isdisjoint(map(program.name, operands(statement))):
                return False
            self.from_memory.add(program.name(statement.target))
        if call := expression(statement, "call"):
            is_cast = program.is_a(call.func, types.NumberClass) or program.callee(statement) in (int, float, complex)
            if is_cast or program.is_a(call.func, types.Dispatcher) or not is_pure(program, statement):
                return False
        elif not operator_of(statement):
            return False
        return not (loop and is_fixed(program, statement, statement.target))

    def _real_operations(self, statement: ir.Assign) -> int:
        """Where one operand is real, each part of the other takes one."""
        numbers = [self.program.is_a(var, types.Complex) for var in operands(statement)]
        function = operator_of(statement)
        if function not in _COMPLEX or not any(numbers):
            return 1
        return _COMPLEX[function] if all(numbers) else 2

    def _reaches_into_container(self, statement: ir.Stmt) -> bool:
        is_store = isinstance(statement, ir.SetItem | ir.StaticSetItem)
        return bool(is_store or expression(statement, "getitem", "static_getitem", "getiter")) and any(
            self.program.is_a(var, types.List, types.ListType, types.DictType) for var in operands(statement)
        )

    def _element(self, access: Access) -> None:
        program, statement, record = self.program, access.statement, self.counter.record()
        code = program.code_at(statement)
        element = code.call(address_of, access.array, access.subscript)
        code.call(_note_element, record.ctypes.data, self.counter.starts.ctypes.data, element)
        program.insert(code, statement)
        if not access.is_store:
            self.from_memory.add(program.name(statement.target))
        self._walk(statement, access.array, record)

    def _iterator(self, loop: Loop, step: ir.Assign) -> None:
        """The probe is before the loop, and takes it to reach the array's end."""
        program, start = self.program, self.program.blocks[min(loop.entries)].terminator
        for array in program.iterated(step.value.value):
            code, record = program.code_at(start), self.counter.record()
            first, size = code.call(address_of, array, 0), code.attribute(array, "size")
            code.call(_note_walk, record.ctypes.data, first, code.stride(array, 0), size)
            program.insert(code, start)
            self._walk(step, array, record)
        if program.is_a(step.value.value, types.ArrayIterator):
            self.from_memory.add(program.name(step.target))

    def _walk(self, statement: ir.Stmt, array: ir.Var, record: np.ndarray) -> None:
        program, loop, runs = self.program, self.program.loop_of(statement), self._runs(statement)
        size, name = program.itemsize(array), program.spelling(array)
        outer = loop.parent if loop else None
        places = place_of(statement), loop.place if loop else None, outer.place if outer else None
        can_swap = bool(loop and not loop.children and orders.swappable(program, loop) is not None)
        walk = Walk(self.function, *places, name, size, can_swap)

        def read(counts: Counts) -> None:
            if record[WALKS]:
                times = int(runs[RUNS])
                span = Span(int(record[LOW]), int(record[HIGH]) + size, times * size)
                step = int(record[STEP]) if 2 * record[SAME_STEPS] > times else None
                across = int(record[ACROSS]) if record[WALKS] > 1 else 0
                counts.spans.append(span)
                counts.walks.append(
                    walk._replace(runs=times, starts=int(record[WALKS]), step=step, across=across, address=span.low)
                )

        self.read(read)

    def _array_operands(self, statement: ir.Stmt) -> list[ir.Var]:
        """With the array whose method it calls."""
        program, given = self.program, operands(statement)
        call = expression(statement, "call")
        if method := call and expression(program.definition(call.func), "getattr"):
            given.append(method.value)
        return [var for var in given if program.is_a(var, types.Array)]

    def _part(self, access: Access) -> None:
        """An access to more than one element. To take a view is no work, and to store into one is."""
        program, statement = self.program, access.statement
        if any(program.is_a(index, types.Array) for index in access.indices):
            self._uncounted(statement)
        elif access.is_store and is_view(program, access):
            code = program.code_at(statement)
            self._whole_array(
                code, code.assign(ir.Expr.getitem(access.array, access.subscript, code.loc)), access.array
            )
            if program.is_a(statement.value, types.Array):
                self._whole_array(code, statement.value, statement.value)
            program.insert(code, statement, after=True)

    def _arrays_used(self, statement: ir.Stmt) -> list[ir.Var]:
        """Those that it works on, if it is no helper of the user's."""
        program, call, attribute = self.program, expression(statement, "call"), expression(statement, "getattr")
        if call and (program.is_a(call.func, types.Dispatcher) or program.callee(statement) in _DESCRIBE):
            return []
        is_elementwise = operator_of(statement) or isinstance(program.callee(statement), np.ufunc)
        is_consumed = (call and not program.is_a(statement.target, types.Array)) or (
            attribute and attribute.attr == "flat"
        )
        return self._array_operands(statement) if is_elementwise or is_consumed else []

    def _whole_arrays(self, statement: ir.Assign, arrays: list[ir.Var]) -> None:
        """Of a call such as a binary search, nothing is counted, since it may read only a few elements."""
        program, code, call = self.program, self.program.code_at(statement), expression(statement, "call")
        operations: int | None = 1
        if operator_of(statement) is operator.matmul:
            self._uncounted(statement)
        if program.is_a(statement.target, types.Array):
            arrays = [statement.target, *arrays]
        elif call:
            operations = _PASSES.get(program.spelling(call.func).rpartition(".")[2])
        if operations is None:
            self._uncounted(statement)
            return
        first, *_ = [self._whole_array(code, array, array) for array in arrays]
        program.insert(code, statement, after=True)
        if program.is_a(statement.target, types.Array, types.Number):
            self.sizes[statement] = first
            self._operations(first, ELEMENTS, operations)

    def _whole_array(self, code: Code, array: ir.Var, like: ir.Var) -> np.ndarray:
        record, size = self.counter.record(), self.program.itemsize(like)
        code.call(_note_array, record.ctypes.data, code.call(bounds_of, array), code.attribute(array, "size"))
        self.read(lambda counts: counts.spans.append(_span(record, size)))
        return record

    def _allocation(self, statement: ir.Assign) -> None:
        """An array is new if its memory is none of its operands'."""
        program, call, given = self.program, expression(statement, "call"), self._array_operands(statement)
        if not program.is_a(statement.target, types.Array) or (call and program.is_a(call.func, types.Dispatcher)):
            return
        if expression(statement, "getitem") and not program.access(statement):
            return
        code, record = program.code_at(statement), self.counter.record()
        others = [code.variable(0), *(code.call(owner_of, array) for array in given)]
        owners = code.assign(ir.Expr.build_tuple(others, code.loc))
        code.call(_note_owner, record.ctypes.data, code.call(owner_of, statement.target), owners)
        program.insert(code, statement, after=True)
        self._candidate(Cause.ALLOCATION, statement, _ALLOCATION, record, NEW)
        is_empty = getattr(program.callee(statement), "__name__", "").endswith("_like")
        if call and given and statement not in self.sizes and not is_empty:
            self._uncounted(statement, record, NEW)

    def _uncounted(self, statement: ir.Stmt, record: np.ndarray | None = None, field: int = RUNS) -> None:
        place, record = place_of(statement), self._runs(statement) if record is None else record
        self.read(lambda counts: counts.uncounted.update([place] if record[field] else []))
