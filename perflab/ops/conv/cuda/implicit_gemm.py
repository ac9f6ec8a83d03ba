"""Plans implicit_gemm.cu."""

import math
from dataclasses import replace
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
from perflab.ops.conv.cuda.arguments import by_axis, conv_of, filter_by_filter, source_for, terms_of, with_residual
from perflab.ops.conv.cuda.finish import finishing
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
    step: int

    @staticmethod
    def of(tile: int, problem: ConvProblem, gpu: Gpu, splits: int = 0, step: int = 0, resident: int = 0) -> "Tiling":
        pixels = math.prod(problem.output_shape) // problem.output_shape[1]
        pixel_tiles, filter_tiles = ceil_divide(pixels, tile), ceil_divide(problem.filters, tile)
        tiles = pixel_tiles * filter_tiles * problem.groups
        wanted = max(min(2 * gpu.multiprocessors // max(tiles, 1), problem.depth // _SHALLOWEST_SPLIT), 1)
        depth_per_split = round_up(ceil_divide(problem.depth, splits or wanted), step := step or STEPS[tile])
        splits = ceil_divide(problem.depth, depth_per_split)
        return Tiling(pixels, pixel_tiles, filter_tiles, splits, depth_per_split, tiles * splits, step)

    def needs_workspace(self, dtype: np.dtype) -> bool:
        """Partial sums may wait in the output only if it is theirs alone, and would not round them."""
        return self.splits > 1 or (self.depth_per_split > LONGEST_SUM and dtype.itemsize == 2)


def _rejects(tile: int, problem: ConvProblem, gpu: Gpu, **chosen: int) -> str | None:
    if problem.is_depthwise:
        return "depthwise: a tile's filters share no input"
    return "a float64 tile does not fit the registers" if tile > 64 and problem.dtype == np.float64 else None


def _work(tile: int, problem: ConvProblem, gpu: Gpu, **chosen: int) -> Work:
    tiling, owned = Tiling.of(tile, problem, gpu, **chosen), tile // 16
    step = tiling.step
    steps, passes = tiling.depth_per_split // step, tiling.needs_workspace(problem.dtype)
    partial_bytes = math.prod(problem.output_shape) * compute_type(problem.dtype).itemsize * tiling.splits * passes
    return grid_work(
        gpu,
        problem.dtype,
        tiling.blocks * THREADS,
        multiply_adds=steps * (step * owned**2 + _INDEXING * step / STEPS[tile]),
        loads=steps * (16 * step / STEPS[tile] + step * owned / 2) + owned**2,
        round_trips=steps,
        memory_bytes=problem.least_bytes + 2 * partial_bytes,
        launches=1 + passes,
    )


def _build(tile: int, problem: ConvProblem, gpu: Gpu, strides: object, **chosen: int) -> Executable:
    tiling, outputs = Tiling.of(tile, problem, gpu, **chosen), math.prod(problem.output_shape)
    in_workspace, workspace = tiling.needs_workspace(problem.dtype), tiling.splits * outputs
    summed, result = (replace(problem, epilogue=None), "sum_t") if in_workspace else (problem, "real_t")
    sizes = {"tile": tile, "step": tiling.step, "blocks": chosen.get("resident", 1)}
    source = source_for("implicit_gemm.cu", summed, workspace, result=result, **sizes)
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
    multiply = Launch.of(source, "implicit_gemm", tiling.blocks * THREADS, conv_of(summed), terms_of(problem), product)
    if not in_workspace:
        return on_dense_arrays(problem, gpu, with_residual(multiply), multiply, axes=filter_by_filter(problem))
    finish = finishing(problem, tiling.splits)

    def through_workspace(x: DeviceArray, weights: DeviceArray, *bias_residual_and_out: DeviceArray) -> None:
        multiply(x, weights, None, None, sums := arrays.empty((workspace,), compute_type(problem.dtype)))
        finish(sums, *bias_residual_and_out)

    run = with_residual(through_workspace)
    return on_dense_arrays(problem, gpu, run, multiply, finish, axes=filter_by_filter(problem))


def _parameters(tile: int, problem: ConvProblem, gpu: Gpu) -> dict[str, Parameter]:
    # The longest step's two buffers must fit 48 KiB.
    steps = (8, 16, 32) if (tile, compute_type(problem.dtype).itemsize) == (64, 4) else (8, 16)
    return {
        "splits": Parameter(
            Tiling.of(tile, problem, gpu).splits, (1, 2, 4, 8), "split-K: the most blocks that share one tile's sum"
        ),
        "step": Parameter(STEPS[tile], steps, "the terms that a block copies to shared memory at a time"),
        "resident": Parameter(
            1, (1, 2, 3), "blocks that must fit a multiprocessor together, which caps their registers"
        ),
    }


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
