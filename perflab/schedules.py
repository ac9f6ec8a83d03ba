"""State a loop nest, arrange its loops, and run it: the machinery that generates perflab's own tiles.

>>> y, x, k = axis("y", 4), axis("x", 56), axis("k", 3)
>>> image, taps, out = Buffer("image", (4, 58)), Buffer("taps", (3,)), Buffer("out", (4, 56))
>>> nest = Nest(out[y, x], image[y, x + k] * taps[k], sum_over=[k])
>>> schedule = Schedule(nest).split("x", 16, "mask").vectorize("x_inner").reorder("k", "x_inner")
"""

from typing import Any

import numpy as np

from perflab.backends.cpu.memory import aligned_empty
from perflab.backends.cpu.nests import NestRunner
from perflab.core.errors import ArgumentKindError, ScheduleError
from perflab.loops.interpreter import Visit, run_program
from perflab.loops.lowering import lower
from perflab.loops.nest import Buffer, Nest, axis, exp, maximum
from perflab.loops.schedule import Schedule

__all__ = [
    "Buffer",
    "CompiledSchedule",
    "Nest",
    "Schedule",
    "ScheduleError",
    "Visit",
    "axis",
    "exp",
    "interpret",
    "maximum",
    "visits",
]

_TYPES = np.dtype("float32"), np.dtype("float64")


def interpret(schedule: Schedule, /, **arrays: np.ndarray) -> np.ndarray:
    """Run a schedule in the interpreter, which checks every access, and return the output.

    Args:
        schedule: The schedule to run.
        **arrays: An array for each input buffer, by its name, and for the output if you have one. They are all
            float32 or all float64.

    Example:
        >>> i = axis("i", 4)
        >>> doubling = Schedule(Nest(Buffer("out", (4,))[i], Buffer("x", (4,))[i] * 2))
        >>> interpret(doubling, x=np.arange(4.0))
        array([0., 2., 4., 6.])
    """
    bound = _checked(_buffers(schedule), arrays, None)
    run_program(lower(schedule), {name: array.reshape(-1) for name, array in bound.items()})
    return bound[schedule.nest.output.buffer.name]


def visits(schedule: Schedule) -> list[Visit]:
    """List the points of the nest in the order that they are computed, with a `Visit` for each vector or scalar.

    Args:
        schedule: The schedule to trace.

    Example:
        >>> i = axis("i", 4)
        >>> doubling = Schedule(Nest(Buffer("out", (4,))[i], Buffer("x", (4,))[i] * 2))
        >>> [len(visit.points) for visit in visits(doubling.split("i", 3).vectorize("i_inner"))]
        [3, 1]
    """
    arrays = {buffer.name: np.zeros(_shape(buffer), np.float32).reshape(-1) for buffer in _buffers(schedule)}
    return run_program(lower(schedule), arrays)


class CompiledSchedule:
    """A schedule as machine code. Call it with arrays by name, as for `interpret`. `source` is what Numba compiled.

    Args:
        schedule: The schedule to compile.
        dtype: float32 or float64, which is the type of every array.

    Example:
        >>> i = axis("i", 4)
        >>> doubling = Schedule(Nest(Buffer("out", (4,))[i], Buffer("x", (4,))[i] * 2))
        >>> CompiledSchedule(doubling.vectorize("i"), np.float64)(x=np.arange(4.0))
        array([0., 2., 4., 6.])
    """

    def __init__(self, schedule: Schedule, dtype: Any = np.float32) -> None:
        self._dtype = np.dtype(dtype)
        if self._dtype not in _TYPES:
            raise ArgumentKindError(f"dtype must be float32 or float64, got {self._dtype}")
        self._buffers = _buffers(schedule)
        self._runner = NestRunner(lower(schedule), [buffer.name for buffer in self._buffers], self._dtype)
        self.source = self._runner.source

    def __call__(self, /, **arrays: np.ndarray) -> np.ndarray:
        bound = list(_checked(self._buffers, arrays, self._dtype).values())
        self._runner.run(bound)
        return bound[-1]


def _shape(buffer: Buffer) -> tuple[int, ...]:
    if buffer.shape is None:
        raise ScheduleError(f"buffer {buffer.name!r} has no shape, so its accesses cannot be checked")
    return buffer.shape


def _buffers(schedule: Schedule) -> list[Buffer]:
    """The inputs, then the output."""
    if not isinstance(schedule, Schedule):
        raise ArgumentKindError(f"schedule must be a Schedule, got {type(schedule).__name__}; write Schedule(nest)")
    return [*schedule.nest.inputs, schedule.nest.output.buffer]


def _checked(buffers: list[Buffer], arrays: dict[str, np.ndarray], dtype: np.dtype | None) -> dict[str, np.ndarray]:
    """A contiguous array for each buffer, in order. With no `dtype`, the first array sets it."""
    *inputs, output = buffers
    names = [buffer.name for buffer in buffers]
    if set(arrays) | {output.name} != set(names):
        raise ArgumentKindError(
            f"the nest reads {names[:-1]} and writes {output.name!r}, but got arrays named {list(arrays)}"
        )
    for buffer in buffers:
        if buffer.name not in arrays:
            continue
        array = arrays[buffer.name]
        if not isinstance(array, np.ndarray) or array.dtype not in (_TYPES if dtype is None else [dtype]):
            wanted, got = dtype or "float32 or float64", getattr(array, "dtype", type(array).__name__)
            raise ArgumentKindError(f"{buffer.name} must be a NumPy array of {wanted}, got {got}")
        if array.shape != _shape(buffer):
            raise ScheduleError(
                f"{buffer.name} has shape {array.shape}, but its buffer has shape {buffer.shape}. "
                "A schedule is for one shape, so state the nest again for another"
            )
        dtype = array.dtype

    out = arrays.get(output.name)
    if out is None:
        out = aligned_empty(_shape(output), dtype or _TYPES[0], what="the output")
        out[...] = 0
    elif not (out.flags.c_contiguous and out.flags.writeable):
        raise ScheduleError(f"{output.name} is written, so it must be contiguous and writable")
    sources = {buffer.name: np.ascontiguousarray(arrays[buffer.name]) for buffer in inputs}
    return {name: a.copy() if np.may_share_memory(a, out) else a for name, a in sources.items()} | {output.name: out}
