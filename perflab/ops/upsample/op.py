"""upsample_trilinear and its backward pass."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from perflab.core.operation import Operation, Peer
from perflab.ops.upsample import cpu, cuda
from perflab.ops.upsample.problem import UpsampleProblem
from perflab.ops.upsample.reference import reference
from perflab.ops.upsample.samples import awkward, samples
from perflab.ops.upsample.spelling import resampled
from perflab.runtime.peers import in_torch


def upsample_trilinear(
    x: Any,
    size: Any = None,
    scale_factor: Any = None,
    align_corners: bool = False,
    *,
    recompute_scale_factor: bool = False,
    out: Any = None,
    kernel: str | None = None,
    device: str | None = None,
) -> Any:
    """Resample volumes to a `size` or by a `scale_factor`, with PyTorch's coordinates. They may grow or shrink.

    Args:
        x: The volumes, (N, C, D, H, W), in any memory order.
        size: The result's depth, height and width: one number or three.
        scale_factor: In place of `size`, what to multiply the lengths by: one number or three.
        align_corners: Whether the first and last outputs of an axis fall on its first and last inputs.
        recompute_scale_factor: Whether coordinates come from the ratio of the lengths, and not from `scale_factor`.
        out: An array of the result's shape and type to write it to.
        kernel: The name of a kernel to run in place of the cheapest. `explain` lists them.
        device: "cpu" or "cuda", to force a device.

    Returns:
        An array or a tensor like `x`, with its type and memory order.

    Example:
        >>> x = np.array([0, 4], np.float32).reshape(1, 1, 1, 1, 2)
        >>> perflab.upsample_trilinear(x, size=(1, 1, 4)).ravel().tolist()
        [0.0, 1.0, 3.0, 4.0]
    """
    options = size, scale_factor, align_corners, recompute_scale_factor
    return resampled(UPSAMPLE, x, options, out, kernel, device)


def upsample_trilinear_backward(
    grad: Any,
    input_shape: Any,
    scale_factor: Any = None,
    align_corners: bool = False,
    *,
    recompute_scale_factor: bool = False,
    out: Any = None,
    kernel: str | None = None,
    device: str | None = None,
) -> Any:
    """The gradient with respect to the input of `upsample_trilinear`. It has the same bits at every thread count.

    Args:
        grad: The gradient with respect to the forward call's result.
        input_shape: The shape of the forward call's `x`, which the result has too.
        scale_factor: That of the forward call, if it had one.
        align_corners: That of the forward call.
        recompute_scale_factor: That of the forward call.
        out: An array of the result's shape and type to write it to.
        kernel: The name of a kernel to run in place of the cheapest. `explain` lists them.
        device: "cpu" or "cuda", to force a device.

    Returns:
        An array or a tensor like `grad`, with its type and memory order.

    Example:
        >>> grad = np.ones((1, 1, 1, 1, 4), np.float32)
        >>> perflab.upsample_trilinear_backward(grad, (1, 1, 1, 1, 2)).ravel().tolist()
        [2.0, 2.0]
    """
    options = input_shape, scale_factor, align_corners, recompute_scale_factor
    return resampled(UPSAMPLE_BACKWARD, grad, options, out, kernel, device)


def _call(problem: UpsampleProblem, inputs: Sequence[Any]) -> Callable[..., Any]:
    if problem.backward:
        return partial(upsample_trilinear_backward, *inputs, *problem.options)
    size, scale_factor, align_corners = problem.options
    return partial(upsample_trilinear, inputs[0], None if scale_factor else size, scale_factor, align_corners)


def _peers(problem: UpsampleProblem, inputs: Sequence[Any], cleanup: ExitStack) -> dict[str, Peer]:
    def torch_call(torch: Any, source: Any) -> Callable[[], Any]:
        aten, options = torch.ops.aten, (problem.align_corners, *(problem.scale_factor or ()))
        if problem.backward:
            return partial(aten.upsample_trilinear3d_backward, source, problem.size, problem.input_shape, *options)
        return partial(aten.upsample_trilinear3d, source, problem.size, *options)

    return in_torch(inputs, cleanup, torch_call)


UPSAMPLE = Operation(
    function=upsample_trilinear,
    arrays=("x",),
    problem=UpsampleProblem.forward_of,
    kernels=cpu.FORWARD_KERNELS + cuda.FORWARD_KERNELS,
    reference=reference,
    samples=partial(samples, False),
    awkward=partial(awkward, False),
    call=_call,
    peers=_peers,
)
UPSAMPLE_BACKWARD = Operation(
    function=upsample_trilinear_backward,
    arrays=("grad",),
    problem=UpsampleProblem.backward_of,
    kernels=cpu.BACKWARD_KERNELS + cuda.BACKWARD_KERNELS,
    reference=reference,
    samples=partial(samples, True),
    awkward=partial(awkward, True),
    call=_call,
    peers=_peers,
)
