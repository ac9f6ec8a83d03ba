"""What every conv kernel is given to plan with, and what it hands back."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from perflab.backends.cpu.job import Job
from perflab.backends.cpu.precision import Precision
from perflab.core.kernel import Executable, Kernel, Work
from perflab.core.kernel import Packing as Packing
from perflab.core.layout import Layout, Shape, arranged, compute_type, dense_strides, layout_of
from perflab.core.target import Target
from perflab.ops.conv.problem import ConvProblem


@dataclass(frozen=True, eq=False)
class Epilogue:
    """`routine(rows, length, source, source_row, target, target_row, table)` applies an activation.

    `table` holds addresses inside `constants`.
    """

    routine: int
    table: np.ndarray
    constants: np.ndarray

    def applied_to(self, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """For results that no task of ours has made."""
        result = np.array(values, dtype, order="C")
        routine, address = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 8)(self.routine), result.ctypes.data
        routine(1, result.size, address, 0, address, 0, self.table.ctypes.data)
        return result


class Strides(NamedTuple):
    """Of the input and output, in elements. The weights have no gaps, in one order or the other.

    `epilogue` comes with them because, like them, it changes what is built but not which kernel is chosen.
    """

    x: Shape
    out: Shape
    weight_layout: Layout
    epilogue: Epilogue | None = None


class Program(NamedTuple):
    """`job` runs on x, packed weights, bias and out. If it returns 1, `fallback` must redo the output."""

    job: Job
    packing: Packing
    fallback: Callable[[], Program] | None = None


@dataclass(frozen=True)
class Setting(Precision):
    problem: ConvProblem
    target: Target
    strides: Strides

    @staticmethod
    def dense(problem: ConvProblem, target: Target) -> Setting:
        """Plans assume arrays with no gaps, so that a view gets the same kernel as its copy."""
        x, out = (dense_strides(shape, problem.layout) for shape in (problem.input_shape, problem.output_shape))
        return Setting(problem, target, Strides(x, out, problem.layout))

    @property
    def converts(self) -> bool:
        """Float16 arrays pass through scratch on the way in and out."""
        return self.dtype != self.problem.dtype

    def cache_elements(self, level_2_share: float) -> int:
        return int(self.target.l2_bytes * level_2_share) // self.dtype.itemsize

    def sum_offsets(self, channel: np.ndarray, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        """The image offset of each step of the sum, in the order that the weights lie in."""
        offsets = channel[:, None, None] + row[:, None] + column
        return offsets if self.strides.weight_layout == "channels_first" else np.moveaxis(offsets, 0, -1)


class Design(Protocol):
    """A kernel's decisions for one setting. Its cost and its code come from the same ones."""

    @property
    def scratch(self) -> int:
        """Elements for one thread."""

    def work(self) -> Work: ...
    def build(self) -> Program: ...


# A block shrinks to one pixel and no further, so a huge dilation can still ask for a huge window.
MOST_SCRATCH_BYTES = 64 << 20


def conv_kernel(
    name: str,
    summary: str,
    design: Callable[[Setting], Design],
    rejects: Callable[[ConvProblem], str | None] = lambda problem: None,
    needs_window: bool = True,
) -> Kernel:
    def reason(problem: ConvProblem, target: Target) -> str | None:
        if refusal := rejects(problem):
            return refusal
        setting = Setting.dense(problem, target)
        if needs_window and design(setting).scratch * setting.dtype.itemsize > MOST_SCRATCH_BYTES:
            return f"its window would need more than {MOST_SCRATCH_BYTES >> 20} MiB of scratch"
        return None

    def build(problem: ConvProblem, target: Target, strides: Sequence[Any]) -> Executable:
        x, weight, _, out = strides
        # With one channel or one tap the two orders are the same, and count as channels-first.
        layout = layout_of(problem.weight_shape, weight) if problem.channels > 1 else "channels_first"
        program = design(Setting(problem, target, Strides(x, out, layout, problem.epilogue))).build()
        return _executable(program, problem, layout, strides)

    return Kernel(
        name,
        summary,
        lambda problem, target: design(Setting.dense(problem, target)).work(),
        build,
        reason,
        code=design,
    )


def _executable(program: Program, problem: ConvProblem, layout: Layout, strides: Sequence[Any]) -> Executable:
    """Weights may have gaps, and the bias may have gaps, be float16 or be left out."""
    job, packing, fallback = program
    packings, dtype = {1: packing}, compute_type(problem.dtype)
    steps = zip(problem.weight_shape, strides[1], dense_strides(problem.weight_shape, layout), strict=True)
    if any(length > 1 and step != dense for length, step, dense in steps):
        packings[1] = Packing(packing.key, lambda weight: packing.pack(arranged(weight, layout)))
    if strides[2] is None:
        zeros = np.zeros(problem.weight_shape[0], dtype)
        packings[2] = Packing("zeros", lambda bias: zeros)
    elif strides[2] != (1,) or dtype != problem.dtype:
        packings[2] = Packing("bias", lambda bias: np.ascontiguousarray(bias, dtype))
    redo = cache(lambda: _executable(fallback(), problem, layout, strides)) if fallback else None
    return Executable(job.run, (), packings, redo)
