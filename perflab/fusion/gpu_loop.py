"""One part of a trace as a CUDA kernel, fitted to the shapes and strides of a call."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cuda import arrays
from perflab.backends.cuda.device import DeviceArray
from perflab.backends.cuda.launch import Launch
from perflab.backends.cuda.printer import Signature, loops_of, print_kernel
from perflab.backends.cuda.source import Source, offset_type
from perflab.backends.cuda.work import grid_work
from perflab.core.kernel import Work
from perflab.core.layout import Shape, ceil_divide
from perflab.core.target import Gpu
from perflab.fusion.costs import costs_of
from perflab.fusion.graph import Graph
from perflab.fusion.kernel import Motion, buffers_of, nest_of
from perflab.fusion.walk import walk_through
from perflab.loops.index import Index, size, stride
from perflab.loops.lowering import lower
from perflab.loops.nest import Buffer, axis
from perflab.loops.program import Program
from perflab.loops.schedule import Schedule

NAME = "fused"
# NumPy rounds a product before it adds to it.
_OPTIONS = ("--fmad=false",)
_MOST_LANES = 8
# The shape and strides of an array on the GPU, or None for a number that is passed by value.
Geometry = tuple[Shape, Shape] | None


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
        return min(arrays.ALIGNMENT // max(types[name].itemsize for name in self.arrays), _MOST_LANES)

    def source(self) -> Source:
        return Source.of(f"{NAME}.cu", _printed(self)[2], _OPTIONS, offset=self.offset)

    def text(self) -> str:
        return _printed(self)[2]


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
    """Making one compiles nothing, and needs no GPU. `given` has the strides of `out=` arrays."""

    def __init__(self, graph: Graph, shape: Shape, operands: tuple[Geometry, ...], given: tuple[Shape, ...]) -> None:
        self.graph, self.shape = graph, shape
        self.costs = costs_of(graph, [operand[0] if operand else () for operand in operands], shape)
        walk, self._dense = walk_through(graph, shape, [operand or ((), ()) for operand in operands], given)

        lengths = walk.lengths[:1] if walk.lengths[1:] == [1] else walk.lengths
        values = {f"length{n}": length for n, length in enumerate(lengths)}
        reach = math.prod(shape)
        for name, steps, itemsize in zip(buffers_of(graph), walk.steps, walk.itemsizes, strict=True):
            values |= {f"{name}_step{n}": step // itemsize for n, step in enumerate(steps)}
            reach = max(
                reach,
                sum(abs(step) // itemsize * (n + _MOST_LANES) for step, n in zip(steps, walk.lengths, strict=True)),
            )
        on_gpu = [operand is not None for operand in operands] + [True] * len(graph.outputs)
        motions = tuple(
            motion if is_array else None for motion, is_array in zip(walk.motions(on_gpu), on_gpu, strict=True)
        )
        self.variant = GpuVariant(graph, motions, len(lengths), offset_type(reach))

        program, signature, _ = _printed(self.variant)
        extents = [loop.extent.evaluate(values, lambda table, at: 0) for loop in loops_of(program)]
        self.threads = math.prod(extents) if 0 not in shape else 0
        integers = [values[name] for name in signature.integers]
        self.launch = Launch.of(self.variant.source(), NAME, self.threads, *integers, *extents, self.threads)

    def work(self, gpu: Gpu) -> Work:
        return grid_work(
            gpu,
            max((step.dtype for step in self.graph.steps), key=lambda dtype: dtype == np.float64),
            self.threads,
            multiply_adds=ceil_divide(int(self.costs.operations), max(self.threads, 1)),
            loads=len(self.variant.arrays),
            round_trips=1,
            memory_bytes=self.costs.fused_bytes,
        )

    def run(self, operands: Sequence[Any], given: Sequence[DeviceArray]) -> Sequence[DeviceArray]:
        outputs = given or [arrays.empty(self.shape, dtype, self._dense) for dtype in self.graph.output_types]
        if self.threads:
            self.launch(*operands, *outputs)
        return outputs


_cached_loop = lru_cache(512)(GpuLoop)


def gpu_loop_for(graph: Graph, shape: Shape, operands: Sequence[Any], given: Sequence[DeviceArray]) -> GpuLoop:
    geometries = tuple((a.shape, a.strides) if a.ndim or arrays.is_device_array(a) else None for a in operands)
    return _cached_loop(graph, shape, geometries, tuple(array.strides for array in given))
