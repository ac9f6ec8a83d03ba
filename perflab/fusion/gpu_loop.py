"""One part of a trace as a CUDA kernel, fitted to the shapes and strides of a call."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cuda import arrays, device
from perflab.backends.cuda.executable import CudaRoutine
from perflab.backends.cuda.launch import Launch, loaded
from perflab.backends.cuda.printer import Signature, loops_of, print_kernel
from perflab.backends.cuda.source import Source, offset_type
from perflab.backends.cuda.work import grid_work
from perflab.core.kernel import Executable, Packing, Work
from perflab.core.layout import Shape, ceil_divide
from perflab.core.target import Gpu
from perflab.fusion.graph import Graph
from perflab.fusion.problem import FusedProblem
from perflab.fusion.steps import nest_of
from perflab.fusion.variant import buffers_of
from perflab.fusion.walk import walk_over
from perflab.loops.index import Index, size, stride
from perflab.loops.lowering import lower
from perflab.loops.nest import Buffer, axis
from perflab.loops.program import Program
from perflab.loops.schedule import Schedule
from perflab.loops.walk import Motion

NAME = "fused"
# NumPy rounds a product before it adds to it.
_OPTIONS = ("--fmad=false",)
_MAX_LANES = 8


class GpuVariant(NamedTuple):
    """All that a kernel is specialised on. A motion of None marks a number passed by value."""

    graph: Graph
    motions: tuple[Motion | None, ...]
    axes: int
    offset: str

    @property
    def arrays(self) -> dict[str, Motion]:
        return {name: motion for name, motion in zip(buffers_of(self.graph), self.motions, strict=True) if motion}

    @property
    def lanes(self) -> int:
        types = buffers_of(self.graph)
        return min(arrays.ALIGNMENT // max(types[name].itemsize for name in self.arrays), _MAX_LANES)

    def source(self) -> str:
        return _printed(self)[2]

    def file(self) -> Source:
        return Source.of(f"{NAME}.cu", self.source(), _OPTIONS, offset=self.offset)

    def compile(self) -> None:
        loaded(device.current(), self.file(), NAME)

    def is_compiled(self) -> bool:
        """It counts as costing nothing, since CuPy would compile a kernel for each step instead."""
        return True


@lru_cache(256)
def _printed(variant: GpuVariant) -> tuple[Program, Signature, str]:
    """Axis 0 is the innermost."""
    types, axes = buffers_of(variant.graph), [axis(f"i{n}", size(f"length{n}")) for n in range(variant.axes)]
    elements, integers = {name: Buffer(name, strides=(1,))[0] for name in types}, ["length0"]
    for name, motion in variant.arrays.items():
        names = [f"{name}_step{n}" for n in range(variant.axes)]
        steps: list[Index | int] = [stride(names[0]) if motion == "strided" else 1, *map(stride, names[1:])]
        indices = [0 if motion == "broadcast" else axes[0], *axes[1:]]
        elements[name] = Buffer(name, strides=tuple(steps[::-1]))[tuple(indices[::-1])]
        integers += names[motion != "strided" :]
    schedule = Schedule(nest_of(variant.graph, elements)).split("i0", variant.lanes, "mask").vectorize("i0_inner")
    registers = {f"v{number}": step.dtype for number, step in enumerate(variant.graph.steps)}
    program, signature = (
        lower(schedule),
        Signature(NAME, types, frozenset(types) - set(variant.arrays), integers, registers),
    )
    return program, signature, print_kernel(program, signature)


class GpuLoop:
    """Making one compiles nothing, and needs no GPU. Without `strides`, it is for the problem's own."""

    def __init__(self, problem: FusedProblem, gpu: Gpu, strides: Sequence[Shape] = ()) -> None:
        self._problem, self._gpu, graph, shape = problem, gpu, problem.graph, problem.shape
        walk = walk_over(shape, problem.laid_out(strides) if strides else (*problem.inputs, *problem.outputs))
        lengths = walk.lengths[:1] if walk.lengths[1:] == [1] else walk.lengths
        values = {f"length{n}": length for n, length in enumerate(lengths)}
        reach = math.prod(shape)
        for name, steps, itemsize in zip(buffers_of(graph), walk.steps, walk.itemsizes, strict=True):
            values |= {f"{name}_step{n}": step // itemsize for n, step in enumerate(steps)}
            reach = max(
                reach,
                sum(abs(step) // itemsize * (n + _MAX_LANES) for step, n in zip(steps, walk.lengths, strict=True)),
            )
        on_gpu = [spec.shape != () or place in problem.on_gpu for place, spec in enumerate(problem.inputs)]
        on_gpu += [True] * len(graph.outputs)
        motions = tuple(
            motion if is_array else None for motion, is_array in zip(walk.motions(on_gpu), on_gpu, strict=True)
        )
        self.variant = GpuVariant(graph, motions, len(lengths), offset_type(reach))
        self.variants = [self.variant]

        program, signature, _ = _printed(self.variant)
        extents = [loop.extent.evaluate(values, lambda table, at: 0) for loop in loops_of(program)]
        self.threads = math.prod(extents) if 0 not in shape else 0
        integers = [values[name] for name in signature.integers]
        self.launch = Launch.of(self.variant.file(), NAME, self.threads, *integers, *extents, self.threads)

    def work(self) -> Work:
        costs = self._problem.costs
        return grid_work(
            self._gpu,
            self._problem.dtype,
            self.threads,
            multiply_adds=ceil_divide(int(costs.operations), max(self.threads, 1)),
            loads=len(self.variant.arrays),
            round_trips=1,
            memory_bytes=costs.fused_bytes,
        )

    def build(self) -> Executable:
        packings = dict.fromkeys(range(len(self._problem.inputs)), Packing("", _fetched))
        return Executable(self.launch, [CudaRoutine(self.launch, self._gpu)], packings)


def _fetched(operand: Any) -> Any:
    """An array on the host may have changed, so it is copied for each call. It must have no gaps."""
    return arrays.upload(operand) if isinstance(operand, np.ndarray) and operand.ndim else operand
