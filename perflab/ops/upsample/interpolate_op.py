"""interpolate and interpolate_argmax."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from perflab.core.operation import Operation, Peer
from perflab.ops.upsample import cpu, cuda
from perflab.ops.upsample.interpolate_problem import LINEAR_MODES, ArgmaxProblem, InterpolateProblem
from perflab.ops.upsample.reference import reference
from perflab.ops.upsample.samples import argmax_samples, awkward_argmaxes, awkward_interpolations, interpolate_samples
from perflab.ops.upsample.spelling import resampled
from perflab.runtime.peers import in_torch
from perflab.runtime.tensors import is_tensor


def interpolate(
    x: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    *,
    recompute_scale_factor: bool | None = None,
    out: Any = None,
    kernel: str | None = None,
    device: str | None = None,
) -> Any:
    """Resize signals, images or volumes as `torch.nn.functional.interpolate` does. They may grow or shrink.

    Args:
        x: (N, C, L), (N, C, H, W) or (N, C, D, H, W), of floats or integers, in any memory order.
        size: The result's lengths after N and C: one number, or one for each axis.
        scale_factor: In place of `size`, what to multiply the lengths by.
        mode: "nearest" or "nearest-exact", which keep every value exactly. Or "linear", "bilinear" or "trilinear",
            for one, two or three axes, which round integers to the nearest.
        align_corners: In the linear modes, whether the first and last outputs fall on the first and last inputs.
        recompute_scale_factor: Whether coordinates come from the ratio of the lengths, and not from `scale_factor`.
        out: An array of the result's shape and type to write it to.
        kernel: The name of a kernel to run in place of the cheapest. `explain` lists them.
        device: "cpu" or "cuda", to force a device.

    Returns:
        An array or a tensor like `x`, with its type and memory order.

    Example:
        >>> x = np.array([[[0, 4]]], np.float32)
        >>> perflab.interpolate(x, 4, mode="linear").tolist()
        [[[0.0, 1.0, 3.0, 4.0]]]
    """
    options = size, scale_factor, mode, align_corners, recompute_scale_factor
    return resampled(INTERPOLATE, x, options, out, kernel, device)


def interpolate_backward(
    grad: Any,
    input_shape: Any,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    *,
    recompute_scale_factor: bool | None = None,
    out: Any = None,
    kernel: str | None = None,
    device: str | None = None,
) -> Any:
    """The transpose of `interpolate`, which torch's autograd calls. It takes the options of the forward call."""
    options = input_shape, scale_factor, mode, align_corners, recompute_scale_factor
    return resampled(INTERPOLATE_BACKWARD, grad, options, out, kernel, device)


def interpolate_argmax(
    x: Any,
    size: Any = None,
    scale_factor: Any = None,
    align_corners: bool = False,
    *,
    recompute_scale_factor: bool | None = None,
    out: Any = None,
    kernel: str | None = None,
    device: str | None = None,
) -> Any:
    """Labels from logits: linear `interpolate`, and then an argmax over axis 1. The resized logits are never stored.

    The first class wins a tie. As in torch, a NaN is larger than any number.

    Args:
        x: The logits, (N, C, L), (N, C, H, W) or (N, C, D, H, W), in any memory order.
        size: The result's lengths after N: one number, or one for each axis.
        scale_factor: In place of `size`, what to multiply the lengths by.
        align_corners: Whether the first and last outputs of an axis fall on its first and last inputs.
        recompute_scale_factor: Whether coordinates come from the ratio of the lengths, and not from `scale_factor`.
        out: An array of the result's shape and type to write it to.
        kernel: The name of a kernel to run in place of the cheapest. `explain` lists them.
        device: "cpu" or "cuda", to force a device.

    Returns:
        An array or a tensor like `x`, less axis 1, of the smallest unsigned type that holds the labels.

    Example:
        >>> logits = np.array([[[1, 0], [0, 1]]], np.float32)
        >>> perflab.interpolate_argmax(logits, 5)
        array([[0, 0, 0, 1, 1]], dtype=uint8)
    """
    if is_tensor(x) and x.requires_grad:
        # Labels have no gradient, so nothing is cut.
        x = x.detach()
    options = size, scale_factor, align_corners, recompute_scale_factor
    return resampled(INTERPOLATE_ARGMAX, x, options, out, kernel, device)


def _call(function: Callable[..., Any], problem: InterpolateProblem, inputs: Sequence[Any]) -> Callable[..., Any]:
    return partial(function, *inputs, *problem.options)


def _peers(problem: InterpolateProblem, inputs: Sequence[Any], cleanup: ExitStack) -> dict[str, Peer]:
    def torch_call(torch: Any, x: Any) -> Callable[[], Any]:
        size, aligns = problem.options[0], problem.align_corners if problem.mode in LINEAR_MODES else None
        resized = partial(torch.nn.functional.interpolate, x, size, problem.scale_factor, problem.mode, aligns)
        return (lambda: resized().argmax(1)) if isinstance(problem, ArgmaxProblem) else resized

    return in_torch(inputs, cleanup, torch_call) if problem.dtype.kind == "f" else {}


INTERPOLATE = Operation(
    function=interpolate,
    arrays=("x",),
    problem=InterpolateProblem.of,
    kernels=cpu.INTERPOLATE_KERNELS + cuda.GENERAL_KERNELS,
    reference=reference,
    samples=interpolate_samples,
    awkward=awkward_interpolations,
    call=partial(_call, interpolate),
    peers=_peers,
)
INTERPOLATE_BACKWARD = Operation(
    function=interpolate_backward,
    arrays=("grad",),
    problem=InterpolateProblem.backward_of,
    kernels=cpu.BACKWARD_KERNELS + cuda.GENERAL_BACKWARD_KERNELS,
    reference=reference,
    awkward=partial(awkward_interpolations, backward=True),
    call=partial(_call, interpolate_backward),
)
INTERPOLATE_ARGMAX = Operation(
    function=interpolate_argmax,
    arrays=("x",),
    problem=ArgmaxProblem.of_logits,
    kernels=cpu.ARGMAX_KERNELS + cuda.ARGMAX_KERNELS,
    reference=reference,
    samples=argmax_samples,
    awkward=awkward_argmaxes,
    call=partial(_call, interpolate_argmax),
    peers=_peers,
)
