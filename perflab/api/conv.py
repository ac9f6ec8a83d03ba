"""conv2d and Conv2d."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from perflab.api.activation import Activation
from perflab.api.arrays import (
    Frozen,
    Spec,
    check_same_type,
    checked_out,
    element_strides,
    fill,
    frozen,
    like,
    readable,
    strides_of,
    view_of,
)
from perflab.api.planner import PLANS_KEPT, State, build, check_names, plan_for
from perflab.backends.cpu.memory import check_fits, output_allocator
from perflab.core.layout import Layout, Shape, arranged, compute_type, dense_strides, layout_of
from perflab.dispatch.plan import Plan
from perflab.ops.conv.cpu.setting import Epilogue, Packing, Program, Strides
from perflab.ops.conv.problem import ConvOptions, ConvProblem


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
    image, weights = readable("x", x), readable("weight", weight)
    if not weights.flags.c_contiguous:
        weights = _without_gaps(weights)
    bias = None if bias is None else readable("bias", bias)
    layer = _Layer.of(weights, bias, stride, padding, dilation, groups)
    shifts = layer.shifts(bias)

    def compute(target: np.ndarray | None) -> np.ndarray:
        spec = image.shape, image.strides, image.dtype
        call = _bind(layer, False, spec, strides_of(target), None, kernel, device, State.epoch)
        return call.run(image, lambda packing: packing.pack(weights), shifts, target)

    check_names(kernel, device)
    if out is None:
        return like(x, compute(None))
    fill(layer.checked_out(out, image), (image, weights, shifts), compute)
    return out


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
        self._weights = _without_gaps(readable("weight", weight)).copy(order="K")
        bias = None if bias is None else readable("bias", bias)
        self._layer = _Layer.of(self._weights, bias, stride, padding, dilation, groups)
        self._shifts = self._layer.shifts(bias).copy()
        self._activation = None if activation is None else Activation(activation, self._layer.shift_type)
        self._packed: dict[Hashable, np.ndarray] = {}

    def __call__(self, x: Any, *, out: Any = None, kernel: str | None = None, device: str | None = None) -> Any:
        image = readable("x", x)
        check_names(kernel, device)
        if out is None:
            return like(x, self._compute(image, kernel, device, None))
        fill(self._layer.checked_out(out, image), (image,), partial(self._compute, image, kernel, device))
        return out

    def _compute(
        self, image: np.ndarray, kernel: str | None, device: str | None, target: np.ndarray | None
    ) -> np.ndarray:
        spec, activation = (image.shape, image.strides, image.dtype), self._activation
        epilogue = activation.epilogue() if activation else None
        call = _bind(self._layer, True, spec, strides_of(target), epilogue, kernel, device, State.epoch)
        result = call.run(image, self._pack, self._shifts, target)
        if activation and not epilogue:
            activation.apply(result)
        return result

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
    bias = None if bias is None else view_of("bias", bias)
    return _plan(_Layer.of(view_of("weight", weight), bias, stride, padding, dilation, groups), False, x, **keywords)


def plan_layer(conv: Conv2d, x: Any, **keywords: Any) -> Plan:
    return _plan(conv._layer, True, x, **keywords)


def _plan(layer: _Layer, prepared: bool, x: Any, *, out: Any = None, kernel: Any = None, device: Any = None) -> Plan:
    image = view_of("x", x)
    if out is not None:
        layer.checked_out(out, image)
    return plan_for(layer.problem((image.shape, image.strides, image.dtype), prepared), kernel, device)


class _Layer:
    """All of a call but its input, validated. Equal arguments give the same object, which hashes quickly."""

    def __init__(self, weight: Spec, bias: tuple[Shape, np.dtype] | None, options: Frozen) -> None:
        self.options = ConvOptions.checked(weight[0], *options[0])
        self.dtype = np.dtype(weight[2].name)
        self.weight_layout = _weight_layout(weight[0], weight[1])
        if bias is not None:
            check_same_type("bias", bias[1], "weight", self.dtype)
            if bias[0] != weight[0][:1]:
                raise ValueError(f"bias has shape {bias[0]}, but weight of shape {weight[0]} needs {weight[0][:1]}")
        self.shift_type = compute_type(self.dtype)

    @staticmethod
    def of(weights: np.ndarray, bias: np.ndarray | None, *options: Any) -> _Layer:
        specs = (weights.shape, weights.strides, weights.dtype), None if bias is None else (bias.shape, bias.dtype)
        return _cached_layer(*specs, frozen(*options))

    def shifts(self, bias: np.ndarray | None) -> np.ndarray:
        if bias is None:
            return np.zeros(self.options.weight_shape[0], self.shift_type)
        return np.ascontiguousarray(bias, self.shift_type)

    def problem(self, x: Spec, prepared: bool) -> ConvProblem:
        check_same_type("x", x[2], "weight", self.dtype)
        shape, strides = _batched(x[0], 1), _batched(x[1], 0)
        layout = layout_of(shape, strides) if len(shape) == 4 else "channels_first"
        return ConvProblem.of(self.options, shape, self.dtype, layout, prepared)

    def checked_out(self, out: Any, image: np.ndarray) -> np.ndarray:
        shape = self.problem((image.shape, image.strides, image.dtype), False).output_shape
        return checked_out(out, shape[-image.ndim :], self.dtype)


_cached_layer = lru_cache(PLANS_KEPT)(_Layer)


class _Call(NamedTuple):
    """A plan compiled for one set of strides. An empty batch has no program."""

    program: Program | None
    allocate: Callable[[], np.ndarray]

    def run(
        self, image: np.ndarray, pack: Callable[[Packing], np.ndarray], shifts: np.ndarray, out: np.ndarray | None
    ) -> np.ndarray:
        program = self.program
        if out is None:
            out = self.allocate()
        while program and program.job.run(image, pack(program.packing), shifts, out) and program.fallback:
            program = program.fallback()
        return out


@lru_cache(PLANS_KEPT)
def _bind(
    layer: _Layer, prepared: bool, x: Spec, out_strides: Shape | None, epilogue: Epilogue | None,
    kernel: str | None, device: str | None, epoch: int,
) -> _Call:  # fmt: skip
    (shape, strides, dtype), problem = x, layer.problem(x, prepared)
    out_shape = problem.output_shape
    if out_strides is None:
        check_fits("the output", out_shape, dtype)
        out_steps = dense_strides(out_shape, problem.layout)
    else:
        out_steps = element_strides(_batched(out_strides, 0), dtype)
    plan = plan_for(problem, kernel, device)
    steps = Strides(element_strides(_batched(strides, 0), dtype), out_steps, layer.weight_layout, epilogue)
    allocate = output_allocator(out_shape[-len(shape) :], dtype, out_steps[-len(shape) :])
    return _Call(build(plan, steps) if out_shape[0] else None, allocate)


def _batched(axes: Shape, first: int) -> Shape:
    return (first, *axes) if len(axes) == 3 else axes


def _weight_layout(shape: Shape, strides: Shape) -> Layout:
    """With one channel or one tap the two orders are the same, and count as channels-first."""
    return layout_of(shape, strides) if shape[1] > 1 else "channels_first"


def _without_gaps(weights: np.ndarray) -> np.ndarray:
    if weights.ndim != 4 or weights.transpose(0, 2, 3, 1).flags.c_contiguous:
        return weights
    return arranged(weights, _weight_layout(weights.shape, weights.strides))
