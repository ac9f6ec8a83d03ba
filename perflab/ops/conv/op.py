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
    """Cross-correlate `x` (N, C, H, W) or (C, H, W) with `weight` (O, C / groups, KH, KW), as PyTorch does.

    `padding` is an int, a pair, "same", "valid" or ((top, bottom), (left, right)). The result has the type
    and memory order of `x`. `kernel` forces a candidate; see `explain`. Weights are read afresh on every
    call: use `Conv2d` to pack them once.
    """
    return convolve(CONV2D, (x, weight, bias), (stride, padding, dilation, groups), out, kernel, device)


def conv1d(
    x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
    *, out: Any = None, kernel: str | None = None, device: str | None = None,
) -> Any:  # fmt: skip
    """As `conv2d`, for `x` (N, C, L) or (C, L) and `weight` (O, C / groups, K)."""
    return convolve(CONV1D, (x, weight, bias), (stride, padding, dilation, groups), out, kernel, device)


def conv3d(
    x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
    *, out: Any = None, kernel: str | None = None, device: str | None = None,
) -> Any:  # fmt: skip
    """As `conv2d`, for `x` (N, C, D, H, W) or (C, D, H, W) and `weight` (O, C / groups, KD, KH, KW)."""
    return convolve(CONV3D, (x, weight, bias), (stride, padding, dilation, groups), out, kernel, device)


def convolve(operation: Operation, arrays: Any, options: Any, out: Any, kernel: Any, device: Any) -> Any:
    """Through an operator of torch's, if torch is recording the call."""
    if (type(arrays[0]) is not np.ndarray or DYNAMO in sys.modules) and is_watched(*arrays):
        from perflab.ops.conv.torch_operator import convolved

        return convolved(operation.name, arrays, options, out, kernel, device)
    return call(operation, arrays, frozen(*options), out, kernel, device)


class ConvLayer:
    """A convolution with fixed weights. It copies them, and keeps their packed forms between calls.

    The arguments are those of `conv2d`. `activation` is an elementwise NumPy function, traced as by `fuse` and
    applied to each block of the output before it leaves the cache.
    """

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
    __doc__, _rank = ConvLayer.__doc__, 1


class Conv2d(ConvLayer):
    __doc__, _rank = ConvLayer.__doc__, 2


class Conv3d(ConvLayer):
    __doc__, _rank = ConvLayer.__doc__, 3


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
