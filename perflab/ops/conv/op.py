"""conv1d, conv2d and conv3d, and their layers."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from perflab.core.arguments import Settled, frozen
from perflab.core.kernel import Kernel
from perflab.core.layout import compute_type
from perflab.core.operation import Operation
from perflab.core.problem import Spec
from perflab.dispatch.plan import Plan
from perflab.ops.conv import cpu, cuda
from perflab.ops.conv.activation import Activation
from perflab.ops.conv.adapted import on_one_row
from perflab.ops.conv.named_layers import LAYERS
from perflab.ops.conv.peers import peers
from perflab.ops.conv.problem import ConvOptions, ConvProblem, check_bias, check_weight
from perflab.ops.conv.reference import reference
from perflab.ops.conv.samples import awkward, samples
from perflab.runtime.arrays import on_host
from perflab.runtime.call import Constants, call
from perflab.runtime.explain import plan_of_call
from perflab.runtime.tensors import DYNAMO, is_watched


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    out: Any = None,
    kernel: str | None = None,
    device: str | None = None,
) -> Any:
    """Cross-correlate images with filters, as PyTorch does.

    The weights are read afresh on every call: use `Conv2d` to pack them once.

    Args:
        x: The images, (N, C, H, W) or (C, H, W), in any memory order.
        weight: The filters, (O, C / groups, KH, KW).
        bias: One number for each filter, or None.
        stride: The step between outputs: one number, or one for each axis.
        padding: The zeros at each edge: a number, a pair, "same", "valid" or ((top, bottom), (left, right)).
        dilation: The step between taps: one number, or one for each axis.
        groups: The number of runs of channels, each of which has its own filters.
        out: An array of the result's shape and type to write it to.
        kernel: The name of a kernel to run in place of the cheapest. `explain` lists them.
        device: "cpu" or "cuda", to force a device.

    Returns:
        An array or a tensor like `x`, with its type and memory order.

    Example:
        >>> x = np.ones((1, 3, 8, 8), np.float32)
        >>> weight = np.ones((16, 3, 3, 3), np.float32)
        >>> perflab.conv2d(x, weight, stride=2, padding=1).shape
        (1, 16, 4, 4)
    """
    return convolve(CONV2D, (x, weight, bias), (stride, padding, dilation, groups), out, kernel, device)


def conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    out: Any = None,
    kernel: str | None = None,
    device: str | None = None,
) -> Any:
    """Cross-correlate signals with filters, as PyTorch does.

    The weights are read afresh on every call: use `Conv1d` to pack them once.

    Args:
        x: The signals, (N, C, L) or (C, L), in any memory order.
        weight: The filters, (O, C / groups, K).
        bias: One number for each filter, or None.
        stride: The step between outputs.
        padding: The zeros at each end: a number, "same", "valid" or ((left, right),).
        dilation: The step between taps.
        groups: The number of runs of channels, each of which has its own filters.
        out: An array of the result's shape and type to write it to.
        kernel: The name of a kernel to run in place of the cheapest. `explain` lists them.
        device: "cpu" or "cuda", to force a device.

    Returns:
        An array or a tensor like `x`, with its type and memory order.

    Example:
        >>> x = np.ones((1, 3, 8), np.float32)
        >>> weight = np.ones((16, 3, 3), np.float32)
        >>> perflab.conv1d(x, weight, stride=2, padding=1).shape
        (1, 16, 4)
    """
    return convolve(CONV1D, (x, weight, bias), (stride, padding, dilation, groups), out, kernel, device)


def conv3d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    out: Any = None,
    kernel: str | None = None,
    device: str | None = None,
) -> Any:
    """Cross-correlate volumes with filters, as PyTorch does.

    The weights are read afresh on every call: use `Conv3d` to pack them once.

    Args:
        x: The volumes, (N, C, D, H, W) or (C, D, H, W), in any memory order.
        weight: The filters, (O, C / groups, KD, KH, KW).
        bias: One number for each filter, or None.
        stride: The step between outputs: one number, or one for each axis.
        padding: The zeros at each face: a number, three numbers, "same", "valid" or a pair for each axis.
        dilation: The step between taps: one number, or one for each axis.
        groups: The number of runs of channels, each of which has its own filters.
        out: An array of the result's shape and type to write it to.
        kernel: The name of a kernel to run in place of the cheapest. `explain` lists them.
        device: "cpu" or "cuda", to force a device.

    Returns:
        An array or a tensor like `x`, with its type and memory order.

    Example:
        >>> x = np.ones((1, 3, 8, 8, 8), np.float32)
        >>> weight = np.ones((16, 3, 3, 3, 3), np.float32)
        >>> perflab.conv3d(x, weight, stride=2, padding=1).shape
        (1, 16, 4, 4, 4)
    """
    return convolve(CONV3D, (x, weight, bias), (stride, padding, dilation, groups), out, kernel, device)


def convolve(operation: Operation, arrays: Any, options: Any, out: Any, kernel: Any, device: Any) -> Any:
    """Through an operator of torch's, if torch is recording the call."""
    if (type(arrays[0]) is not np.ndarray or DYNAMO in sys.modules) and is_watched(*arrays):
        from perflab.ops.conv.torch_operator import convolved

        return convolved(operation.name, arrays, options, out, kernel, device)
    return call(operation, arrays, frozen(*options), out, kernel, device)


class ConvLayer:
    """What `Conv1d`, `Conv2d` and `Conv3d` share."""

    _rank: ClassVar[int]
    _constants: Constants
    _options: tuple[Any, ...]

    def __init__(
        self,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        *,
        activation: Callable[..., Any] | None = None,
    ) -> None:
        weight = on_host("weight", weight)
        weight = weight.astype(weight.dtype.newbyteorder("="))
        bias = np.zeros(weight.shape[:1], weight.dtype) if bias is None else on_host("bias", bias)
        check_weight(weight.shape, self._rank)
        check_bias(Spec.of(weight), Spec.of(bias), len(weight))
        self._operation = CONVS[self._rank]
        self._options = ConvOptions.checked(weight.shape, stride, padding, dilation, groups).options
        self._settled = Settled(frozen(*self._options, None))
        self._constants = Constants(weight, bias.astype(weight.dtype))
        self._activation = None if activation is None else Activation(activation, compute_type(weight.dtype))
        self._name = uuid.uuid4().hex
        LAYERS[self._name] = self

    def __call__(self, x: Any, *, out: Any = None, kernel: str | None = None, device: str | None = None) -> Any:
        if (type(x) is not np.ndarray or DYNAMO in sys.modules) and is_watched(x):
            from perflab.ops.conv.torch_operator import through_layer

            return through_layer(self, x, out, kernel, device)
        if self._activation is None:
            return call(self._operation, (x,), self._settled, out, kernel, device, self._constants)
        return self._run(x, out, kernel, device)

    def _run(self, x: Any, out: Any, kernel: str | None, device: str | None) -> Any:
        activation = self._activation
        if activation and (epilogue := activation.epilogue()):
            options = (*self._options, epilogue), self._name
            return call(self._operation, (x,), options, out, kernel, device, self._constants)
        result = call(self._operation, (x,), self._settled, out, kernel, device, self._constants)
        if activation:
            activation.apply(result)
        return result

    def __perflab_plan__(self, x: Any, **keywords: Any) -> Plan:
        return plan_of_call(self._operation, (x,), (*self._options, None), self._constants, **keywords)

    @property
    def activation(self) -> Any:
        """As a fused function, whose `stats` say whether it ran inside the kernel. None if there is none."""
        return self._activation.function if self._activation else None

    def __getstate__(self) -> dict[str, Any]:
        """Packed forms suit one machine, so a pickle leaves them behind."""
        names = "weight", "bias", "stride", "padding", "dilation", "groups", "activation"
        return dict(zip(names, (*self._constants.arrays, *self._options, self.activation), strict=True))

    def __setstate__(self, state: dict[str, Any]) -> None:
        ConvLayer.__init__(self, **state)

    def __repr__(self) -> str:
        weight, (stride, padding, dilation, groups) = self._constants.arrays[0], self._options
        settings = f"weight_shape={weight.shape}, {stride=}, {padding=}, {dilation=}, {groups=}, dtype={weight.dtype}"
        return f"Conv{self._rank}d({settings})"


class Conv1d(ConvLayer):
    """`conv1d` with fixed weights. It copies them, and keeps their packed forms between calls.

    Call it with `x`, and any of `out`, `kernel` and `device`.

    Args:
        weight: The filters, (O, C / groups, K).
        bias: One number for each filter, or None.
        stride: The step between outputs.
        padding: The zeros at each end: a number, "same", "valid" or ((left, right),).
        dilation: The step between taps.
        groups: The number of runs of channels, each of which has its own filters.
        activation: An elementwise NumPy function. It is traced as by `fuse`, and applied to each block of the output
            before that leaves the cache.

    Example:
        >>> layer = perflab.Conv1d(np.ones((16, 3, 3), np.float32), activation=lambda y: np.maximum(y, 0))
        >>> layer(np.ones((1, 3, 8), np.float32)).shape
        (1, 16, 6)
    """

    _rank = 1


class Conv2d(ConvLayer):
    """`conv2d` with fixed weights. It copies them, and keeps their packed forms between calls.

    Call it with `x`, and any of `out`, `kernel` and `device`.

    Args:
        weight: The filters, (O, C / groups, KH, KW).
        bias: One number for each filter, or None.
        stride: The step between outputs: one number, or one for each axis.
        padding: The zeros at each edge: a number, a pair, "same", "valid" or ((top, bottom), (left, right)).
        dilation: The step between taps: one number, or one for each axis.
        groups: The number of runs of channels, each of which has its own filters.
        activation: An elementwise NumPy function. It is traced as by `fuse`, and applied to each block of the output
            before that leaves the cache.

    Example:
        >>> layer = perflab.Conv2d(np.ones((16, 3, 3, 3), np.float32), activation=lambda y: np.maximum(y, 0))
        >>> layer(np.ones((1, 3, 8, 8), np.float32)).shape
        (1, 16, 6, 6)
    """

    _rank = 2


class Conv3d(ConvLayer):
    """`conv3d` with fixed weights. It copies them, and keeps their packed forms between calls.

    Call it with `x`, and any of `out`, `kernel` and `device`.

    Args:
        weight: The filters, (O, C / groups, KD, KH, KW).
        bias: One number for each filter, or None.
        stride: The step between outputs: one number, or one for each axis.
        padding: The zeros at each face: a number, three numbers, "same", "valid" or a pair for each axis.
        dilation: The step between taps: one number, or one for each axis.
        groups: The number of runs of channels, each of which has its own filters.
        activation: An elementwise NumPy function. It is traced as by `fuse`, and applied to each block of the output
            before that leaves the cache.

    Example:
        >>> layer = perflab.Conv3d(np.ones((16, 3, 3, 3, 3), np.float32), activation=lambda y: np.maximum(y, 0))
        >>> layer(np.ones((1, 3, 8, 8, 8), np.float32)).shape
        (1, 16, 6, 6, 6)
    """

    _rank = 3


def _operation(function: Callable[..., Any], layer: type[ConvLayer], kernels: Sequence[Kernel]) -> Operation:
    def as_written(problem: ConvProblem, inputs: Sequence[Any]) -> Callable[..., Any]:
        if not problem.prepared:
            return partial(function, *inputs, *problem.options)
        prepared = layer(*inputs[1:], *problem.options)
        if problem.cold:
            prepared._settled = Settled(frozen(*problem.options, None, True))
        return partial(prepared, inputs[0])

    return Operation(
        function=function,
        arrays=("x", "weight", "bias"),
        problem=partial(ConvProblem.of_arguments, layer._rank),
        kernels=tuple(kernels),
        reference=reference,
        samples=partial(samples, layer._rank),
        awkward=partial(awkward, layer._rank),
        call=as_written,
        peers=peers,
    )


KERNELS = cpu.KERNELS + cuda.KERNELS
CONV2D = _operation(conv2d, Conv2d, KERNELS)
CONV1D = _operation(conv1d, Conv1d, [*map(on_one_row, KERNELS)])
CONV3D = _operation(conv3d, Conv3d, KERNELS)
CONVS = {1: CONV1D, 2: CONV2D, 3: CONV3D}
