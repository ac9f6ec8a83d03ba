"""zoom and resample."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from perflab.core.errors import InputError
from perflab.core.operation import Operation, Peer
from perflab.ops.upsample import cpu, cuda
from perflab.ops.upsample.reference import reference
from perflab.ops.upsample.samples import awkward_resamplings, awkward_zooms, zoom_samples
from perflab.ops.upsample.spelling import resampled
from perflab.ops.upsample.zoom_problem import ResampleProblem, ZoomProblem
from perflab.runtime.arrays import is_on_gpu
from perflab.runtime.tensors import is_tensor


def zoom(
    input: Any,
    zoom: Any,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: float = 0.0,
    prefilter: bool = True,
    *,
    grid_mode: bool = False,
    out: Any = None,
    kernel: str | None = None,
    device: str | None = None,
) -> Any:
    """Resize an array as `scipy.ndimage.zoom` does, along up to three axes.

    Args:
        input: An array of floats or integers, in any memory order.
        zoom: What to multiply the lengths by, before they are rounded: one number, or one for each axis.
        output: The result's type, or an array to write it to. By default it has the type of `input`.
        order: 0 for the nearest sample, 1 for linear, and 3 for a cubic B-spline.
        mode: What lies beyond the ends: "constant", "grid-constant", "nearest", "reflect", "grid-mirror", "mirror",
            "wrap" or "grid-wrap".
        cval: The value of the two constant modes.
        prefilter: Whether a cubic passes through the samples. If not, they are taken for its coefficients.
        grid_mode: Whether the outer edges of the end samples stay in place, and not their centres.
        out: An array of the result's shape and type to write it to.
        kernel: The name of a kernel to run in place of the cheapest. `explain` lists them.
        device: "cpu" or "cuda", to force a device.

    Returns:
        An array or a tensor like `input`, with its memory order. Integers are rounded, halves away from zero.

    Example:
        >>> perflab.zoom(np.array([0, 10], np.int16), 2, order=1).tolist()
        [0, 3, 7, 10]
    """
    input, *options, out, kernel, device = _settled(
        input, zoom, output, order, mode, cval, prefilter, grid_mode, out, kernel, device
    )
    return resampled(ZOOM, input, tuple(options), out, kernel, device)


def resample(
    input: Any,
    shape: Any,
    step: Any,
    origin: Any = 0.0,
    *,
    order: int = 1,
    mode: str = "nearest",
    cval: float = 0.0,
    dtype: Any = None,
    out: Any = None,
    kernel: str | None = None,
    device: str | None = None,
) -> Any:
    """Change the spacing of an array's samples. Along each axis, output i samples the input at `origin + i * step`.

    Up to three axes may change. One with its own length, a step of 1 and an origin of 0 costs nothing.

    Args:
        input: An array of floats or integers, in any memory order.
        shape: The result's, with a length for each axis of `input`.
        step: The new spacing over the old: one number, or one for each axis. A negative one flips its axis.
        origin: Where the first output lies, counted in samples of the input: one number, or one for each axis.
        order: 0 for the nearest sample, 1 for linear, and 3 for a cubic B-spline through the samples.
        mode: What lies beyond the ends, as for `zoom`.
        cval: The value of the two constant modes.
        dtype: The result's type. By default it is that of `input`.
        out: An array of the result's shape and type to write it to.
        kernel: The name of a kernel to run in place of the cheapest. `explain` lists them.
        device: "cpu" or "cuda", to force a device.

    Returns:
        An array or a tensor like `input`, with its memory order. Integers are rounded, halves away from zero.

    Example:
        >>> perflab.resample(np.array([0, 10, 20], np.int16), 4, 0.75, dtype=np.float32).tolist()
        [0.0, 7.5, 15.0, 20.0]
    """
    return resampled(RESAMPLE, input, (shape, step, origin, order, mode, cval, dtype), out, kernel, device)


def _settled(input: Any, factors: Any, output: Any, *rest: Any) -> tuple[Any, ...]:
    """SciPy takes a list for `input`. Its `output` is a type, or an array that is then both the type and `out`."""
    *options, out, kernel, device = rest
    if isinstance(input, list | tuple):
        input = np.asarray(input)
    if isinstance(factors, np.ndarray) and factors.dtype.type is np.float32:
        # The factors' type decides how a length is rounded, and a call's key would make Python floats of an array.
        factors = tuple(factors) if factors.ndim else factors[()]
    if isinstance(output, np.ndarray) or is_tensor(output) or is_on_gpu(output):
        if out is not None:
            raise InputError("output and out are both arrays; give only one")
        out, output = output, output.dtype
    return input, factors, output, *options, out, kernel, device


def _zoom_call(problem: ZoomProblem, inputs: Sequence[Any]) -> Callable[..., Any]:
    *options, grid_mode = problem.options
    return partial(zoom, *inputs, *options, grid_mode=grid_mode)


def _resample_call(problem: ResampleProblem, inputs: Sequence[Any]) -> Callable[..., Any]:
    shape, step, origin, order, mode, cval, dtype = problem.options
    return partial(resample, inputs[0], shape, step, origin, order=order, mode=mode, cval=cval, dtype=dtype)


def _zoom_peers(problem: ZoomProblem, inputs: Sequence[Any], cleanup: ExitStack) -> dict[str, Peer]:
    from scipy import ndimage

    if is_on_gpu(inputs[0]) or "float16" in (problem.dtype.name, problem.result_dtype.name):
        return {}
    *options, grid_mode = problem.options
    return {"scipy": Peer(partial(ndimage.zoom, *inputs, *options, grid_mode=grid_mode), "scipy")}


ZOOM = Operation(
    function=zoom,
    arrays=("input",),
    problem=ZoomProblem.of,
    kernels=cpu.SPLINE_KERNELS + cuda.GENERAL_KERNELS,
    reference=reference,
    samples=zoom_samples,
    awkward=awkward_zooms,
    call=_zoom_call,
    peers=_zoom_peers,
    settled=_settled,
)
RESAMPLE = Operation(
    function=resample,
    arrays=("input",),
    problem=ResampleProblem.of,
    kernels=cpu.SPLINE_KERNELS + cuda.GENERAL_KERNELS,
    reference=reference,
    awkward=awkward_resamplings,
    call=_resample_call,
)
