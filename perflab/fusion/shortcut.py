"""The quickest way through a small call that is just like the last one.

NumPy does a few operations on a thousand elements in two microseconds, which is less than Python needs to
gather the arguments' shapes and strides. So this compares them in compiled code, and goes straight on to the loop.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numba import int64

from perflab.backends.cpu.internals import DTYPE, ITEMS, LENGTH, NDIM, SHAPE, STRIDES, TYPE
from perflab.backends.cpu.machine import call, data_of, integers_at
from perflab.backends.cpu.records import routine
from perflab.fusion.binding import BoundPart
from perflab.fusion.replay import Replay
from perflab.fusion.tracing.tape import View

NOT_AN_ARRAY, REPEATED = -1, -2


def run_if_alike(record: int, arguments: int, result: int) -> int:
    """Returns 0, having done nothing, unless the arguments match the record that `Shortcut` made."""
    at, items = integers_at(data_of(record)), integers_at(arguments + 8 * ITEMS)
    loop, rows, length, count, arrays, array_type = at[0], at[1], at[2], at[3], at[4], at[5]
    if integers_at(arguments)[LENGTH] != count:
        return 0
    at += 6
    for i in range(count):
        item, ndim = integers_at(items[i]), at[0]
        if ndim == NOT_AN_ARRAY:
            if items[i] != at[1]:
                return 0
        elif ndim == REPEATED:
            if items[i] != items[at[1]]:
                return 0
        elif item[TYPE] != array_type or item[DTYPE] != at[1] or item[NDIM] & 0xFFFFFFFF != ndim:
            return 0
        for axis in range(ndim):
            if (
                integers_at(item[SHAPE])[axis] != at[2 + axis]
                or integers_at(item[STRIDES])[axis] != at[2 + ndim + axis]
            ):
                return 0
        at += 2 + 2 * max(ndim, 0)
    table = at + arrays
    for i in range(arrays - 1):
        if at[i] != NOT_AN_ARRAY:
            table[3 * i] = data_of(items[at[i]])
    table[3 * (arrays - 1)] = data_of(result)
    call(loop, rows, length, table)
    return 1


@cache
def _runner() -> Callable[..., int]:
    """It keeps the GIL, which is what makes it safe to fill in one shared table."""
    return ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.py_object] * 3)(int(routine(run_if_alike, *[int64] * 3)))


class Shortcut:
    """`run(arguments, allocate())` fills its second argument and returns 1, or returns 0."""

    def __init__(self, replay: Replay, bound: BoundPart, values: Sequence[Any]) -> None:
        walk, loop = bound.loop.walk, bound.variants[0].compile()
        operands = replay.tape.stages[0].whole_operands(len(values)) or ()
        words = [loop, walk.lengths[1], walk.lengths[0], len(values), len(walk.steps), id(np.ndarray)]
        # The record holds addresses, so what they point to must live as long.
        self._kept = [*operands, *(value.dtype if type(value) is np.ndarray else value for value in values)]
        for place, value in enumerate(values):
            first = [*map(id, values)].index(id(value))
            if type(value) is not np.ndarray:
                words += [NOT_AN_ARRAY, id(value)]
            elif first < place:
                words += [REPEATED, first]
            else:
                words += [value.ndim, id(value.dtype), *value.shape, *value.strides]
        words += [source if isinstance(source, int) else NOT_AN_ARRAY for source in (*operands, None)]
        for source, steps, itemsize in zip((*operands, None), walk.steps, walk.itemsizes, strict=True):
            words += [
                source.ctypes.data if isinstance(source, np.ndarray) else 0,
                steps[1] // itemsize,
                steps[0] // itemsize,
            ]
        self.run = partial(_runner(), np.array(words, np.int64))
        self.allocate, self.holds = replay.tape.allocators[replay.tape.result.slot], replay.holds

    @staticmethod
    def suits(replay: Replay, bound: BoundPart, values: Sequence[Any]) -> bool:
        """For a replay whose only stage is `bound`, compiled."""
        if not (replay.is_unconditional and bound.is_one_plain_loop):
            return False
        stage, result = replay.tape.stages[0], replay.tape.result
        is_whole = type(result) is View and not result.steps and stage.arrays[-1] == result
        if not (is_whole and len(stage.part.graph.outputs) == 1):
            return False
        operands = stage.whole_operands(len(values))
        if operands is None or any(type(each) is int and type(values[each]) is not np.ndarray for each in operands):
            return False
        return getattr(sys, "_is_gil_enabled", lambda: True)()
