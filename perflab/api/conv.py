"""conv2d and Conv2d."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from perflab.api.activation import Activation
from perflab.api.arrays import (
    checked_out,
    fill,
    frozen,
    like,
    readable,
    strides_of,
    view_of,
)
from perflab.api.conv_binding import ConvLayer, bind, bind_on_gpu, without_gaps
from perflab.api.gpu_arrays import beside, checked_gpu_out, gpu_view, is_on_gpu, on_host, produce
from perflab.api.planner import PLANS_KEPT, State, check_names, plan_for
from perflab.backends.cuda import arrays as cuda_arrays
from perflab.backends.cuda import device as cuda
from perflab.backends.cuda.device import DeviceArray
from perflab.core.target import Gpu
from perflab.dispatch.plan import Plan
from perflab.ops.conv.cpu.setting import Packing
from perflab.ops.offload import weights_on

# Calls whose arrays needed no conversion, ready to run again. On a tiny conv the checks cost more than the sum.
_plain_calls: dict[Hashable, tuple[Any, ...]] = {}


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
    key = None
    if type(x) is type(weight) is np.ndarray and out is kernel is device is None:
        shift = (bias.shape, bias.strides, bias.dtype) if type(bias) is np.ndarray else bias is None
        options = frozen(stride, padding, dilation, groups)
        key = x.shape, x.strides, x.dtype, weight.shape, weight.strides, weight.dtype, shift, options, State.epoch
        if known := _plain_calls.get(key):
            run, pack, zeros, allocate = known
            if not run(x, pack(weight), zeros if bias is None else bias, y := allocate()):
                return y
    elif is_on_gpu(x):
        return _conv2d_on_gpu(x, weight, bias, (stride, padding, dilation, groups), out, kernel, device)
    image, weights = readable("x", x), readable("weight", weight)
    if not weights.flags.c_contiguous:
        weights = without_gaps(weights)
    offsets = None if bias is None else readable("bias", bias)
    layer = ConvLayer.of(weights, offsets, stride, padding, dilation, groups)
    shifts = layer.shifts(offsets)

    def compute(target: np.ndarray | None) -> np.ndarray:
        spec = image.shape, image.strides, image.dtype
        call = bind(layer, False, spec, strides_of(target), None, kernel, device, State.epoch)
        if key and call.program and image is x and weights is weight and (bias is None or shifts is bias):
            if len(_plain_calls) >= PLANS_KEPT:
                _plain_calls.clear()
            _plain_calls[key] = call.program.job.run, call.program.packing.pack, layer.shifts(None), call.allocate
        return call.run(image, lambda packing: packing.pack(weights), shifts, target)

    check_names(kernel, device)
    if out is None:
        return like(x, compute(None))
    fill(layer.checked_out(out, image), (image, weights, shifts), compute)
    return out


def _conv2d_on_gpu(
    x: Any, weight: Any, bias: Any, options: tuple[Any, ...], out: Any, kernel: str | None, device: str | None
) -> Any:
    check_names(kernel, device)
    with beside(x):
        image, weights = gpu_view("x", x), gpu_view("weight", weight)
        shifts = None if bias is None else gpu_view("bias", bias)
        layer, inputs = ConvLayer.of(weights, shifts, *options), [a for a in (image, weights, shifts) if a is not None]
        spec = image.shape, image.strides, image.dtype
        problem, program = bind_on_gpu(layer, False, spec, kernel, device, cuda.current(), State.epoch)

        def compute(result: DeviceArray) -> None:
            batch = image if image.ndim == 4 else image[None]
            if program is None:
                hosted = [on_host("", array) for array in (batch, weights, shifts)]
                answer = conv2d(hosted[0], hosted[1], hosted[2], *options, kernel=kernel, device="cpu")
                cuda_arrays.copy(cuda_arrays.upload(answer), result)
                return
            packed = cuda_arrays.dense(weights.transpose(program.weight_axes))
            offsets = None if shifts is None else cuda_arrays.dense(shifts)
            program.run(cuda_arrays.dense(batch, problem.layout), packed, offsets, result)

        return produce(problem, x, inputs, out, compute)


class Conv2d:
    """A convolution with fixed weights. It copies them, and keeps their packed forms between calls.

    The arguments are those of `conv2d`. `activation` is an elementwise NumPy function, traced as by `fuse` and
    applied to each block of the output before it leaves the cache.
    """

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
        self._weights = without_gaps(readable("weight", on_host("weight", weight))).copy(order="K")
        bias = None if bias is None else readable("bias", on_host("bias", bias))
        self._layer = ConvLayer.of(self._weights, bias, stride, padding, dilation, groups)
        self._shifts = self._layer.shifts(bias).copy()
        self._activation = None if activation is None else Activation(activation, self._layer.shift_type)
        self._packed: dict[Hashable, np.ndarray] = {}
        # The last plain call's input, job, weights and allocator. A layer mostly sees the same shape again.
        self._last: tuple[Any, Any, Any, Any] = None, None, None, None

    def __call__(self, x: Any, *, out: Any = None, kernel: str | None = None, device: str | None = None) -> Any:
        if type(x) is np.ndarray and out is kernel is device is None:
            spec, job, packed, allocate = self._last
            if (x.shape, x.strides, x.dtype, State.epoch) == spec and not job.run(
                x, packed, self._shifts, y := allocate()
            ):
                return y
        check_names(kernel, device)
        if type(x) is not np.ndarray and is_on_gpu(x):
            return self._on_gpu(x, out, kernel, device)
        image = readable("x", x)
        if out is None:
            return like(x, self._compute(image, kernel, device, None))
        fill(self._layer.checked_out(out, image), (image,), partial(self._compute, image, kernel, device))
        return out

    def _compute(
        self, image: np.ndarray, kernel: str | None, device: str | None, target: np.ndarray | None
    ) -> np.ndarray:
        spec, activation = (image.shape, image.strides, image.dtype), self._activation
        epilogue = activation.epilogue() if activation else None
        epoch = State.epoch
        call = bind(self._layer, True, spec, strides_of(target), epilogue, kernel, device, epoch)
        if call.program and target is kernel is device is activation is None:
            self._last = (*spec, epoch), call.program.job, self._pack(call.program.packing), call.allocate
        result = call.run(image, self._pack, self._shifts, target)
        if activation and not epilogue:
            activation.apply(result)
        return result

    def _on_gpu(self, x: Any, out: Any, kernel: str | None, device: str | None) -> Any:
        with beside(x):
            image, gpu = gpu_view("x", x), cuda.current()
            spec = image.shape, image.strides, image.dtype
            problem, program = bind_on_gpu(self._layer, True, spec, kernel, device, gpu, State.epoch)

            def compute(result: DeviceArray) -> None:
                batch = image if image.ndim == 4 else image[None]
                if program is None:
                    answer = self(cuda_arrays.download(batch), kernel=kernel, device="cpu")
                    cuda_arrays.copy(cuda_arrays.upload(answer), result)
                    return
                weights = self._pack(weights_on(gpu, program, kept=True))
                bias = self._pack(Packing(gpu, lambda _: cuda_arrays.upload(self._shifts.astype(problem.dtype), True)))
                program.run(cuda_arrays.dense(batch, problem.layout), weights, bias, result)
                if self._activation:
                    self._activation.function(result, out=result)

            return produce(problem, x, [image], out, compute)

    @property
    def activation(self) -> Any:
        """As a fused function, whose `stats` say whether it ran inside the kernel. None if there is none."""
        return self._activation.function if self._activation else None

    def _pack(self, packing: Packing) -> np.ndarray:
        packed = self._packed.get(packing.key)
        if packed is None:
            packed = self._packed[packing.key] = packing.pack(self._weights)
        return packed

    def __getstate__(self) -> dict[str, Any]:
        """Packed forms suit one machine, so a pickle leaves them behind."""
        options = self._layer.options
        return {
            "weight": self._weights,
            "bias": self._shifts.astype(self._layer.dtype),
            "stride": options.stride,
            "padding": options.padding,
            "dilation": options.dilation,
            "groups": options.groups,
            "activation": self.activation,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Conv2d.__init__(self, **state)

    def __repr__(self) -> str:
        o = self._layer.options
        return (
            f"Conv2d(weight_shape={o.weight_shape}, stride={o.stride}, padding={o.padding}, "
            f"dilation={o.dilation}, groups={o.groups}, dtype={self._layer.dtype})"
        )


def plan_conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    **keywords: Any,
) -> Plan:
    view = gpu_view if is_on_gpu(x) else view_of
    bias = None if bias is None else view("bias", bias)
    return _plan(ConvLayer.of(view("weight", weight), bias, stride, padding, dilation, groups), False, x, **keywords)


def plan_layer(conv: Conv2d, x: Any, **keywords: Any) -> Plan:
    return _plan(conv._layer, True, x, **keywords)


def _plan(
    layer: ConvLayer, prepared: bool, x: Any, *,
    out: Any = None, kernel: Any = None, device: Any = None, gpu: Gpu | None = None,
) -> Plan:  # fmt: skip
    resident = is_on_gpu(x)
    image = gpu_view("x", x) if resident else view_of("x", x)
    problem = layer.problem((image.shape, image.strides, image.dtype), prepared)
    if out is not None:
        (checked_gpu_out if resident else checked_out)(out, problem.output_shape[-image.ndim :], layer.dtype)
    return plan_for(problem, kernel, device, resident=resident, gpu=gpu)
