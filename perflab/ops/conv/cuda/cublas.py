"""The conv as cuBLAS's matrix product: on x itself for a 1x1 filter, and otherwise on windows from im2col.cu."""

import math
import sys
from dataclasses import replace
from functools import partial

from perflab.backends.cuda import arrays, blas
from perflab.backends.cuda.device import DeviceArray
from perflab.backends.cuda.executable import on_dense_arrays
from perflab.backends.cuda.launch import THREADS, Launch
from perflab.backends.cuda.occupancy import capability
from perflab.backends.cuda.work import grid_work
from perflab.core.kernel import Executable, Kernel, Work
from perflab.core.layout import ceil_divide, compute_type
from perflab.core.target import Gpu
from perflab.ops.conv.cuda.arguments import conv_of, filter_by_filter, source_for, terms_of, threads_of, with_residual
from perflab.ops.conv.cuda.finish import finishing
from perflab.ops.conv.problem import ConvProblem

# A batch goes through in slabs of images, whose workspace is about this large.
SLAB_BYTES = 256 << 20
MAX_IMAGE_BYTES = 1 << 30
# cuBLAS chooses its own tiles. This one is assumed, for counting work.
_TILE = 64


def _image_bytes(unfolds: bool, problem: ConvProblem) -> int:
    """One image's windows, and its sums."""
    per_pixel = problem.groups * (problem.depth * problem.dtype.itemsize * unfolds + problem.filters * 4)
    return per_pixel * math.prod(problem.output_shape[2:])


def _slab(unfolds: bool, problem: ConvProblem) -> int:
    return max(min(SLAB_BYTES // _image_bytes(unfolds, problem), problem.input_shape[0]), 1)


def _rejects(unfolds: bool, problem: ConvProblem, gpu: Gpu) -> str | None:
    pointwise = problem.taps == 1 and problem.stride == (1, 1) and not problem.is_padded
    if problem.rank > 2:
        return "needs an image, not a volume"
    if problem.is_depthwise:
        return "depthwise: a product's filters share no input"
    if pointwise == unfolds:
        return "x is already the matrix" if pointwise else "needs a 1x1 filter, stride 1 and no padding"
    if not gpu.has_cublas:
        return "cuBLAS does not load, or a graph is being captured"
    if problem.dtype.name == "bfloat16" and capability(gpu.architecture) < 80:
        return "cuBLAS has bfloat16 from sm_80 on"
    too_large = _image_bytes(unfolds, problem) > MAX_IMAGE_BYTES
    return f"one image needs a workspace over {MAX_IMAGE_BYTES >> 30} GiB" if too_large else None


def _work(unfolds: bool, problem: ConvProblem, gpu: Gpu) -> Work:
    batch, _, *size = problem.output_shape
    pixels, slabs = math.prod(size), ceil_divide(batch, _slab(unfolds, problem))
    by_image = problem.layout == "channels_first"
    pixel_tiles = batch * ceil_divide(pixels, _TILE) if by_image else ceil_divide(batch * pixels, _TILE)
    products = ceil_divide(problem.depth, blas.DEPTH_PER_CALL)
    calls = products * (min(batch, slabs * problem.groups) if by_image else slabs)
    windows = unfolds * batch * pixels * problem.groups * problem.depth
    on_tensor_cores = problem.dtype.itemsize == 2
    work = grid_work(
        gpu,
        problem.dtype,
        pixel_tiles * ceil_divide(problem.filters, _TILE) * problem.groups * THREADS,
        multiply_adds=problem.depth * _TILE**2 / THREADS,
        loads=problem.depth * (0.5 if on_tensor_cores else 2),
        round_trips=problem.depth / 32,
        memory_bytes=problem.least_bytes
        + 2 * (windows + products * math.prod(problem.output_shape)) * problem.dtype.itemsize,
        launches=calls + slabs * (1 + unfolds),
    )
    renamed = {"multiply-adds": "tensor-core multiply-adds"} if on_tensor_cores else {}
    return {renamed.get(term, term): count for term, count in work.items()} | {"cuBLAS calls": calls}


def _unfolding(problem: ConvProblem) -> Launch:
    problem = replace(problem, epilogue=None)
    threads = threads_of(problem.input_shape[0], problem.groups * problem.depth, *problem.output_shape[2:])
    source = source_for("im2col.cu", problem, threads["count"])
    return Launch.of(source, "im2col", threads["count"], conv_of(problem), threads, terms_of(problem), problem.depth)


def _multiply(problem: ConvProblem, windows: DeviceArray, weights: DeviceArray, sums: DeviceArray) -> None:
    """Both images have the output's pixels. cuBLAS takes one batch axis, so it gets the longer of the two."""
    images, groups, stretch = len(sums), problem.groups, sys.modules["cupy"].broadcast_to
    filters = weights.reshape(groups, problem.filters, problem.depth)
    if problem.layout == "channels_last":
        rows = windows.transpose(0, 2, 3, 1).reshape(-1, groups, problem.depth).transpose(1, 0, 2)
        results = sums.transpose(0, 2, 3, 1).reshape(-1, groups, problem.filters).transpose(1, 0, 2)
        blas.multiply(rows, filters.transpose(0, 2, 1), results)
        return
    columns, results = (
        windows.reshape(images, groups, problem.depth, -1),
        sums.reshape(images, groups, problem.filters, -1),
    )
    if groups < images:
        for group in range(groups):
            blas.multiply(stretch(filters[group], (images, *filters.shape[1:])), columns[:, group], results[:, group])
    else:
        for image in range(images):
            blas.multiply(filters, columns[image], results[image])


def _build(unfolds: bool, problem: ConvProblem, gpu: Gpu, strides: object) -> Executable:
    batch, slab, sum_type = problem.input_shape[0], _slab(unfolds, problem), compute_type(problem.dtype)
    slabs = {
        images: replace(problem, input_shape=(images, *problem.input_shape[1:]))
        for images in (slab, batch % slab)
        if images
    }
    unfoldings = {images: _unfolding(each) for images, each in slabs.items() if unfolds}
    finishes, size = {images: finishing(each) for images, each in slabs.items()}, problem.output_shape[2:]

    def run(x: DeviceArray, weights: DeviceArray, bias: DeviceArray, residual: DeviceArray, out: DeviceArray) -> None:
        is_narrow = sum_type != out.dtype
        all_windows = (
            arrays.empty_in(problem.layout, (slab, problem.groups * problem.depth, *size), x.dtype) if unfolds else None
        )
        all_sums = arrays.empty_in(problem.layout, (slab, *out.shape[1:]), sum_type) if is_narrow else None
        for first in range(0, batch, slab):
            some, images = slice(first, first + slab), min(slab, batch - first)
            windows = x[some] if all_windows is None else all_windows[:images]
            sums = out[some] if all_sums is None else all_sums[:images]
            if unfolds:
                unfoldings[images](x[some], windows)
            _multiply(problem, windows, weights, sums)
            if is_narrow or bias is not None or problem.epilogue:
                finishes[images](sums, bias, None if residual is None else residual[some], out[some])

    launches = *unfoldings.values(), *finishes.values()
    return on_dense_arrays(problem, gpu, with_residual(run), *launches, axes=filter_by_filter(problem))


KERNELS = tuple(
    Kernel(name, summary, partial(_work, unfolds), partial(_build, unfolds), partial(_rejects, unfolds), device="cuda")
    for name, summary, unfolds in (
        ("cublas_1x1", "cuBLAS's matrix product on x as it lies", False),
        ("cublas_im2col", "windows written out, then cuBLAS's matrix product", True),
    )
)
