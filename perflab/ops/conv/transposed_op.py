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
    x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, output_padding: Any = 0,
    groups: int = 1, dilation: Any = 1, *, out: Any = None, kernel: str | None = None, device: str | None = None,
) -> Any:  # fmt: skip
    """Spread each pixel of `x` (N, C, H, W) or (C, H, W) by `weight` (C, O / groups, KH, KW), as PyTorch does.

    `padding` is cut from the result's edges: an int, a pair, or ((top, bottom), (left, right)). `output_padding`
    lengthens each axis at its end. The result has the type and memory order of `x`.
    """
    options = stride, padding, output_padding, groups, dilation
    return convolve(CONV_TRANSPOSE2D, (x, weight, bias), options, out, kernel, device)


def conv_transpose3d(
    x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, output_padding: Any = 0,
    groups: int = 1, dilation: Any = 1, *, out: Any = None, kernel: str | None = None, device: str | None = None,
) -> Any:  # fmt: skip
    """As `conv_transpose2d`, for `x` (N, C, D, H, W) or (C, D, H, W) and `weight` (C, O / groups, KD, KH, KW)."""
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
