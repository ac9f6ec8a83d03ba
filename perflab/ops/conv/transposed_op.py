"""conv_transpose2d and conv_transpose3d."""

from collections.abc import Callable
from functools import partial
from typing import Any

from perflab.core.operation import Operation
from perflab.ops.conv.adapted import phase_by_phase
from perflab.ops.conv.op import KERNELS, convolve
from perflab.ops.conv.peers import peers
from perflab.ops.conv.reference import transposed_reference
from perflab.ops.conv.samples import awkward_transposed, transposed_samples
from perflab.ops.conv.transposed import TransposedProblem


def conv_transpose2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    *,
    out: Any = None,
    kernel: str | None = None,
    device: str | None = None,
) -> Any:
    """Spread each pixel of images by filters, as PyTorch does.

    Args:
        x: The images, (N, C, H, W) or (C, H, W), in any memory order.
        weight: The filters, (C, O / groups, KH, KW).
        bias: One number for each channel of the result, or None.
        stride: How far apart neighbouring inputs land: one number, or one for each axis.
        padding: What is cut from the result's edges: one number, one for each axis, or a pair for each axis.
        output_padding: What is added to the end of each axis. It is less than the stride or the dilation.
        groups: The number of runs of channels, each of which has its own filters.
        dilation: The step between taps: one number, or one for each axis.
        out: An array of the result's shape and type to write it to.
        kernel: The name of a kernel to run in place of the cheapest. `explain` lists them.
        device: "cpu" or "cuda", to force a device.

    Returns:
        An array or a tensor like `x`, with its type and memory order.

    Example:
        >>> x = np.ones((1, 8, 4, 4), np.float32)
        >>> weight = np.ones((8, 16, 2, 2), np.float32)
        >>> perflab.conv_transpose2d(x, weight, stride=2).shape
        (1, 16, 8, 8)
    """
    options = stride, padding, output_padding, groups, dilation
    return convolve(CONV_TRANSPOSE2D, (x, weight, bias), options, out, kernel, device)


def conv_transpose3d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    *,
    out: Any = None,
    kernel: str | None = None,
    device: str | None = None,
) -> Any:
    """Spread each voxel of volumes by filters, as PyTorch does.

    Args:
        x: The volumes, (N, C, D, H, W) or (C, D, H, W), in any memory order.
        weight: The filters, (C, O / groups, KD, KH, KW).
        bias: One number for each channel of the result, or None.
        stride: How far apart neighbouring inputs land: one number, or one for each axis.
        padding: What is cut from the result's edges: one number, one for each axis, or a pair for each axis.
        output_padding: What is added to the end of each axis. It is less than the stride or the dilation.
        groups: The number of runs of channels, each of which has its own filters.
        dilation: The step between taps: one number, or one for each axis.
        out: An array of the result's shape and type to write it to.
        kernel: The name of a kernel to run in place of the cheapest. `explain` lists them.
        device: "cpu" or "cuda", to force a device.

    Returns:
        An array or a tensor like `x`, with its type and memory order.

    Example:
        >>> x = np.ones((1, 8, 4, 4, 4), np.float32)
        >>> weight = np.ones((8, 16, 2, 2, 2), np.float32)
        >>> perflab.conv_transpose3d(x, weight, stride=2).shape
        (1, 16, 8, 8, 8)
    """
    options = stride, padding, output_padding, groups, dilation
    return convolve(CONV_TRANSPOSE3D, (x, weight, bias), options, out, kernel, device)


def _operation(function: Callable[..., Any], rank: int) -> Operation:
    return Operation(
        function=function,
        arrays=("x", "weight", "bias"),
        problem=partial(TransposedProblem.of_arguments, rank),
        kernels=tuple(map(phase_by_phase, KERNELS)),
        reference=transposed_reference,
        samples=partial(transposed_samples, rank),
        awkward=partial(awkward_transposed, rank),
        call=lambda problem, inputs: partial(function, *inputs, *problem.options),
        peers=peers,
    )


CONV_TRANSPOSE2D, CONV_TRANSPOSE3D = _operation(conv_transpose2d, 2), _operation(conv_transpose3d, 3)
