"""upsample_trilinear and its backward pass."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from perflab.core.arguments import frozen
from perflab.core.operation import Operation, Peer
from perflab.ops.upsample import cpu, cuda
from perflab.ops.upsample.problem import UpsampleProblem
from perflab.ops.upsample.reference import reference
from perflab.ops.upsample.samples import awkward, samples
from perflab.runtime.call import call
from perflab.runtime.peers import in_torch
from perflab.runtime.tensors import DYNAMO, is_watched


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
    """Resample `x` (N, C, D, H, W) to `size`, or by `scale_factor`, with PyTorch's coordinates.

    Each takes one number or three, and may grow or shrink. The result has the type and memory order of `x`.
    """
    options = size, scale_factor, align_corners, recompute_scale_factor
    return _resampled(UPSAMPLE, x, options, out, kernel, device)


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
    """The gradient with respect to the input of `upsample_trilinear`, given `grad` for its output.

    Pass the options that the forward call had. The result has the same bits at every thread count.
    """
    options = input_shape, scale_factor, align_corners, recompute_scale_factor
    return _resampled(UPSAMPLE_BACKWARD, grad, options, out, kernel, device)


def _resampled(operation: Operation, source: Any, options: tuple[Any, ...], out: Any, kernel: Any, device: Any) -> Any:
    if (type(source) is not np.ndarray or DYNAMO in sys.modules) and is_watched(source):
        from perflab.ops.upsample.torch_operator import resampled

        return resampled(operation.name, source, options, out, kernel, device)
    return call(operation, (source,), frozen(*options), out, kernel, device)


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
