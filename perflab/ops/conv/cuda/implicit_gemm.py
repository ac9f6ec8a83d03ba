"""Plans implicit_gemm.cu."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from perflab.backends.cuda import arrays
from perflab.backends.cuda.device import DeviceArray
from perflab.backends.cuda.executable import on_dense_arrays
from perflab.backends.cuda.launch import THREADS, Launch
from perflab.backends.cuda.work import grid_work
from perflab.core.kernel import Executable, Kernel, Parameter, Work
from perflab.core.layout import ceil_divide, compute_type, round_up
from perflab.core.target import Gpu
from perflab.ops.conv.cuda.arguments import by_axis, conv_of, filter_by_filter, source_for, terms_of
from perflab.ops.conv.problem import ConvProblem

# The terms copied in one step, by tile. Either way a thread copies four inputs and four weights.
STEPS = {128: 8, 64: 16}
LONGEST_SUM = 1024
# A shallower split would spend longer writing its tile than making it.
_SHALLOWEST_SPLIT = 64
# A step's other instructions, counted in the machine code: finding and testing its loads.
_INDEXING = 130


class Tiling(NamedTuple):
    pixels: int
    pixel_tiles: int
    filter_tiles: int
    splits: int
    depth_per_split: int
    blocks: int

    @staticmethod
    def of(tile: int, problem: ConvProblem, gpu: Gpu, splits: int = 0) -> "Tiling":
        pixels = math.prod(problem.output_shape) // problem.output_shape[1]
        pixel_tiles, filter_tiles = ceil_divide(pixels, tile), ceil_divide(problem.filters, tile)
        tiles = pixel_tiles * filter_tiles * problem.groups
        wanted = max(min(2 * gpu.multiprocessors // max(tiles, 1), problem.depth // _SHALLOWEST_SPLIT), 1)
        depth_per_split = round_up(ceil_divide(problem.depth, splits or wanted), STEPS[tile])
        splits = ceil_divide(problem.depth, depth_per_split)
        return Tiling(pixels, pixel_tiles, filter_tiles, splits, depth_per_split, tiles * splits)

    def needs_workspace(self, dtype: np.dtype) -> bool:
        """Partial sums may wait in the output only if it is theirs alone, and would not round them."""
        return self.splits > 1 or (self.depth_per_split > LONGEST_SUM and dtype == np.float16)


def _rejects(tile: int, problem: ConvProblem, gpu: Gpu, splits: int = 0) -> str | None:
    if problem.is_depthwise:
        return "depthwise: a tile's filters share no input"
    return "a float64 tile does not fit the registers" if tile > 64 and problem.dtype == np.float64 else None


def _work(tile: int, problem: ConvProblem, gpu: Gpu, splits: int = 0) -> Work:
    tiling, step, owned = Tiling.of(tile, problem, gpu, splits), STEPS[tile], tile // 16
    steps, passes = tiling.depth_per_split // step, tiling.needs_workspace(problem.dtype)
    partial_bytes = math.prod(problem.output_shape) * compute_type(problem.dtype).itemsize * tiling.splits * passes
    return grid_work(
        gpu,
        problem.dtype,
        tiling.blocks * THREADS,
        multiply_adds=steps * (step * owned**2 + _INDEXING),
        loads=steps * (16 + step * owned / 2) + owned**2,
        round_trips=steps,
        memory_bytes=problem.least_bytes + 2 * partial_bytes,
        launches=1 + passes,
    )


def _build(tile: int, problem: ConvProblem, gpu: Gpu, strides: object, splits: int = 0) -> Executable:
    tiling, outputs = Tiling.of(tile, problem, gpu, splits), math.prod(problem.output_shape)
    in_workspace, workspace = tiling.needs_workspace(problem.dtype), tiling.splits * outputs
    result = "sum_t" if in_workspace else "real_t"
    source = source_for("implicit_gemm.cu", problem, workspace, tile=tile, step=STEPS[tile], result=result)
    product = {
        "pixels": tiling.pixels,
        "depth": problem.depth,
        "outputs": outputs,
        "depth_per_split": tiling.depth_per_split,
        **by_axis(problem.output_shape[2:]),
        "filter_tiles": tiling.filter_tiles,
        "pixel_tiles": tiling.pixel_tiles,
        "groups": problem.groups,
    }
    multiply = Launch.of(source, "implicit_gemm", tiling.blocks * THREADS, conv_of(problem), terms_of(problem), product)
    add_splits = Launch.of(source, "add_splits", outputs, outputs, tiling.splits)

    def through_workspace(x: DeviceArray, weights: DeviceArray, bias: DeviceArray | None, out: DeviceArray) -> None:
        sums = arrays.empty((workspace,), compute_type(problem.dtype))
        multiply(x, weights, bias, sums)
        add_splits(sums, out)

    return on_dense_arrays(
        problem, gpu, through_workspace if in_workspace else multiply, multiply, axes=filter_by_filter(problem)
    )


def _parameters(tile: int, problem: ConvProblem, gpu: Gpu) -> dict[str, Parameter]:
    splits = Tiling.of(tile, problem, gpu).splits
    return {"splits": Parameter(splits, (1, 2, 4, 8), "split-K: the most blocks that share one tile's sum")}


KERNELS = tuple(
    Kernel(
        f"cuda_implicit_gemm_{tile}",
        f"a matrix product on {tile}x{tile} tiles in shared memory, with windows read in place",
        partial(_work, tile),
        partial(_build, tile),
        partial(_rejects, tile),
        partial(_parameters, tile),
        device="cuda",
    )
    for tile in STEPS
)
