"""One convolution along one, two or three axes, validated and without its arrays."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from perflab.core.arguments import check_floats, integer, integers, per_axis
from perflab.core.errors import InputError
from perflab.core.layout import LAYOUTS, Layout, Shape, compute_type, settled_layout
from perflab.core.problem import Problem, Spec

# The spatial axes, by their number.
AXES = {1: "L", 2: "H, W", 3: "D, H, W"}


def check_weight(shape: Shape, rank: int, channel_axes: str = "O, I") -> None:
    if len(shape) != rank + 2 or 0 in shape:
        count = ("three", "four", "five")[rank - 1]
        raise InputError(f"weight must have {count} non-empty axes ({channel_axes}, {AXES[rank]}), got shape {shape}")


def check_input(shape: Shape, rank: int) -> None:
    if len(shape) != rank + 2:
        raise InputError(f"x must have shape (N, C, {AXES[rank]}) or (C, {AXES[rank]}), got {shape}")
    if 0 in shape[2:]:
        raise InputError(f"x has an empty spatial axis: shape {shape}")


def check_bias(weight: Spec, bias: Spec | None, filters: int) -> None:
    check_floats(weight=weight, bias=bias or weight)
    if bias and bias.shape != (filters,):
        raise InputError(f"bias has shape {bias.shape}, but weight of shape {weight.shape} needs {(filters,)}")


def sides_of(padding: Any, rank: int) -> tuple[Shape, ...]:
    pairs = (per_axis("padding", part, 2) for part in per_axis("padding", padding, rank))
    return tuple(tuple(integer("padding", side, 0, padding) for side in pair) for pair in pairs)


def batched(x: Spec, rank: int) -> Spec:
    return Spec((1, *x.shape), (0, *x.strides), x.dtype) if len(x.shape) == rank + 1 else x


def described(problem: Any, *further: str) -> str:
    options = [f"stride {problem.stride}"] * (max(problem.stride) > 1)
    options += [f"padding {problem.padding}"] * any(map(any, problem.padding))
    options += [f"dilation {problem.dilation}"] * (max(problem.dilation) > 1)
    options += [f"groups {problem.groups}"] * (problem.groups != 1)
    shapes = " by ".join("x".join(map(str, shape)) for shape in (problem.input_shape, problem.weight_shape))
    return ", ".join([f"{problem.operation} of {shapes}", *options, *further, str(problem.dtype), problem.layout])


@dataclass(frozen=True)
class ConvOptions:
    """`padding` has a pair for each axis, such as ((top, bottom), (left, right))."""

    weight_shape: Shape
    stride: Shape
    padding: tuple[Shape, ...]
    dilation: Shape
    groups: int

    @staticmethod
    def checked(weight_shape: Shape, stride: Any, padding: Any, dilation: Any, groups: Any) -> ConvOptions:
        check_weight(weight_shape, rank := min(max(len(weight_shape) - 2, 1), 3))
        strides, dilations = integers("stride", stride, rank, 1), integers("dilation", dilation, rank, 1)
        if weight_shape[0] % integer("groups", groups, 1):
            raise InputError(f"groups={groups} does not divide the {weight_shape[0]} filters of weight")
        if not isinstance(padding, str):
            pads = sides_of(padding, rank)
        elif padding == "valid":
            pads = sides_of(0, rank)
        elif padding != "same":
            raise InputError(f"padding must be integers, 'same' or 'valid', got {padding!r}")
        elif max(strides) > 1:
            raise InputError(f"padding='same' needs stride 1, got stride={stride!r}")
        else:
            totals = [d * (k - 1) for d, k in zip(dilations, weight_shape[2:], strict=True)]
            pads = tuple((total // 2, total - total // 2) for total in totals)
        return ConvOptions(tuple(weight_shape), strides, pads, dilations, int(groups))

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.stride)

    @property
    def options(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, self.groups


@dataclass(frozen=True)
class ConvProblem(ConvOptions, Problem):
    """`prepared` says that packed weights are kept between calls, so packing them costs nothing.

    `epilogue` is the compiled activation. It changes what is built, but not which kernel is chosen.

    Inside a forward pass a layer may write the other layout, and its weights may be `cold`: pushed out of the caches
    by the other layers' since it last ran. It may also have a `prologue`: a formula that turns x into the conv's input.
    """

    input_shape: Shape
    dtype: np.dtype
    layout: Layout
    prepared: bool
    epilogue: Any = field(default=None, repr=False)
    changes_layout: bool = field(default=False, repr=False)
    cold: bool = field(default=False, repr=False)
    prologue: Any = field(default=None, repr=False)

    @property
    def operation(self) -> str:
        return f"conv{self.rank}d"

    @staticmethod
    def of_arguments(rank: int, x: Spec, weight: Spec, bias: Spec | None, *options: Any) -> ConvProblem:
        """A layer passes its epilogue, or None, after the function's options. A calibration then passes `cold`."""
        check_floats(weight=weight, x=x)
        check_weight(weight.shape, rank)
        checked, x = ConvOptions.checked(weight.shape, *options[:4]), batched(x, rank)
        check_bias(weight, bias, weight.shape[0])
        problem = ConvProblem.of(checked, x.shape, x.dtype, x.layout, prepared=len(options) > 4)
        return replace(problem, epilogue=options[4], cold=any(options[5:])) if problem.prepared else problem

    @staticmethod
    def of(options: ConvOptions, input_shape: Shape, dtype: Any, layout: Layout, prepared: bool) -> ConvProblem:
        return ConvProblem(
            options.weight_shape,
            options.stride,
            options.padding,
            options.dilation,
            options.groups,
            tuple(input_shape),
            np.dtype(dtype),
            layout,
            prepared,
        )

    def __post_init__(self) -> None:
        check_input(shape := self.input_shape, self.rank)
        if shape[1] != self.channels * self.groups:
            raise InputError(
                f"x has {shape[1]} channels, but weight of shape {self.weight_shape} with "
                f"groups={self.groups} takes {self.channels * self.groups}"
            )
        object.__setattr__(self, "layout", settled_layout(shape, self.layout))
        if min(self.output_shape[2:]) < 1:
            raise InputError(
                f"weight of shape {self.weight_shape} with dilation={self.dilation} spans {self.span}, "
                f"more than x of shape {shape} with padding={self.padding}"
            )

    @property
    def channels(self) -> int:
        """Input channels in one group."""
        return self.weight_shape[1]

    @property
    def filters(self) -> int:
        """Output channels in one group."""
        return self.weight_shape[0] // self.groups

    @property
    def filter_size(self) -> Shape:
        return self.weight_shape[2:]

    @property
    def taps(self) -> int:
        return math.prod(self.filter_size)

    @property
    def depth(self) -> int:
        """Products in the sum of one output."""
        return self.channels * self.taps

    @property
    def span(self) -> Shape:
        return tuple(d * (k - 1) + 1 for d, k in zip(self.dilation, self.filter_size, strict=True))

    @property
    def tap_positions(self) -> list[np.ndarray]:
        """Along each axis, where the filter's taps fall."""
        return [np.arange(k) * d for k, d in zip(self.filter_size, self.dilation, strict=True)]

    def window_of(self, outputs: Shape) -> Shape:
        """The input rows and columns that so many output rows and columns see."""
        return tuple((outputs[axis] - 1) * self.stride[axis] + self.span[axis] for axis in (0, 1))

    @property
    def is_padded(self) -> bool:
        return any(map(any, self.padding))

    @property
    def is_depthwise(self) -> bool:
        return self.channels == 1 and self.groups > 1

    @cached_property
    def output_shape(self) -> Shape:
        axes = zip(self.input_shape[2:], self.padding, self.span, self.stride, strict=True)
        lengths = [(length + sum(pads) - span) // stride + 1 for length, pads, span, stride in axes]
        return (self.input_shape[0], self.weight_shape[0], *lengths)

    @cached_property
    def inputs(self) -> tuple[Spec, ...]:
        shapes = self.input_shape, self.weight_shape, self.weight_shape[:1]
        return tuple(Spec.dense(shape, self.dtype, self.layout) for shape in shapes)

    @cached_property
    def outputs(self) -> tuple[Spec, ...]:
        layout = LAYOUTS[LAYOUTS.index(self.layout) ^ self.changes_layout]
        return (Spec.dense(self.output_shape, self.dtype, layout),)

    @property
    def constants(self) -> int:
        return 2 * self.prepared

    @property
    def is_cold(self) -> bool:
        return self.cold

    def finish(self, result: Any) -> None:
        if self.epilogue and isinstance(result, np.ndarray):
            result[...] = self.epilogue.applied_to(result, compute_type(self.dtype))
        elif self.epilogue:
            self.epilogue.on_gpu(self, result)

    @property
    def flops(self) -> int:
        """Those of the direct sum, whichever kernel runs."""
        return 2 * math.prod(self.output_shape) * self.depth

    @property
    def least_bytes(self) -> int:
        """Each array once. A stride longer than the filter skips part of the input."""
        batch, channels, *size = self.input_shape
        axes = zip(size, self.output_shape[2:], self.filter_size, strict=True)
        read = batch * channels * math.prod(min(length, outputs * taps) for length, outputs, taps in axes)
        return (read + math.prod(self.weight_shape) + math.prod(self.output_shape)) * self.dtype.itemsize

    def as_image(self) -> ConvProblem:
        """A conv along one axis, on an image one row high."""
        (batch, channels, length), (*filters, taps) = self.input_shape, self.weight_shape
        return replace(
            self,
            input_shape=(batch, channels, 1, length),
            weight_shape=(*filters, 1, taps),
            stride=(1, *self.stride),
            padding=((0, 0), *self.padding),
            dilation=(1, *self.dilation),
        )

    def by_planes(self) -> ConvProblem:
        """One volume's conv as that of a batch of images: for each output plane, the planes under the filter, stacked
        as further channels."""
        (_, channels, _, *size), (filters, _, deep, *taps) = self.input_shape, self.weight_shape
        return replace(
            self,
            input_shape=(self.output_shape[2], deep * channels, *size),
            weight_shape=(filters, deep * self.channels, *taps),
            stride=self.stride[1:],
            padding=self.padding[1:],
            dilation=self.dilation[1:],
        )

    def __str__(self) -> str:
        return described(self)
