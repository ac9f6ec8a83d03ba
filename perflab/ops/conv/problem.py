"""One convolution, validated and without its arrays."""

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

Pair = tuple[int, ...]


@dataclass(frozen=True)
class ConvOptions:
    """`padding` is ((top, bottom), (left, right))."""

    weight_shape: Shape
    stride: Pair
    padding: tuple[Pair, ...]
    dilation: Pair
    groups: int

    @staticmethod
    def checked(weight_shape: Shape, stride: Any, padding: Any, dilation: Any, groups: Any) -> ConvOptions:
        if len(weight_shape) != 4 or 0 in weight_shape:
            raise InputError(f"weight must have four non-empty axes (O, I, H, W), got shape {weight_shape}")
        strides, dilations = integers("stride", stride, 2, 1), integers("dilation", dilation, 2, 1)
        if weight_shape[0] % integer("groups", groups, 1):
            raise InputError(f"groups={groups} does not divide the {weight_shape[0]} filters of weight")
        if not isinstance(padding, str):
            sides = [per_axis("padding", part, 2) for part in per_axis("padding", padding, 2)]
            pads = tuple(tuple(integer("padding", side, 0, padding) for side in pair) for pair in sides)
        elif padding == "valid":
            pads = (0, 0), (0, 0)
        elif padding != "same":
            raise InputError(f"padding must be integers, 'same' or 'valid', got {padding!r}")
        elif strides != (1, 1):
            raise InputError(f"padding='same' needs stride 1, got stride={stride!r}")
        else:
            totals = [d * (k - 1) for d, k in zip(dilations, weight_shape[2:], strict=True)]
            pads = tuple((total // 2, total - total // 2) for total in totals)
        return ConvOptions(tuple(weight_shape), strides, pads, dilations, int(groups))

    @staticmethod
    def check_bias(weight: Spec, bias: Spec | None) -> None:
        check_floats(weight=weight, bias=bias or weight)
        if bias and bias.shape != weight.shape[:1]:
            raise InputError(
                f"bias has shape {bias.shape}, but weight of shape {weight.shape} needs {weight.shape[:1]}"
            )

    @property
    def options(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, self.groups


@dataclass(frozen=True)
class ConvProblem(ConvOptions, Problem):
    """`prepared` says that packed weights are kept between calls, so packing them costs nothing.

    `epilogue` is the compiled activation. It changes what is built, but not which kernel is chosen.

    Inside a forward pass a layer may write the other layout, and its weights may be `cold`: pushed out of the caches
    by the other layers' since it last ran.
    """

    input_shape: Shape
    dtype: np.dtype
    layout: Layout
    prepared: bool
    epilogue: Any = field(default=None, repr=False)
    changes_layout: bool = field(default=False, repr=False)
    cold: bool = field(default=False, repr=False)

    operation = "conv2d"

    @staticmethod
    def of_arguments(x: Spec, weight: Spec, bias: Spec | None, *options: Any) -> ConvProblem:
        """`Conv2d` passes its epilogue, or None, after the options of `conv2d`. A calibration then passes `cold`."""
        check_floats(weight=weight, x=x)
        checked = ConvOptions.checked(weight.shape, *options[:4])
        checked.check_bias(weight, bias)
        if len(x.shape) == 3:
            x = Spec((1, *x.shape), (0, *x.strides), x.dtype)
        problem = ConvProblem.of(checked, x.shape, x.dtype, x.layout, prepared=len(options) > 4)
        return replace(problem, epilogue=options[4], cold=any(options[5:])) if problem.prepared else problem

    @staticmethod
    def of(options: ConvOptions, input_shape: Shape, dtype: Any, layout: Layout, prepared: bool) -> ConvProblem:
        return ConvProblem(
            options.weight_shape, options.stride, options.padding, options.dilation, options.groups,
            tuple(input_shape), np.dtype(dtype), layout, prepared,
        )  # fmt: skip

    def __post_init__(self) -> None:
        shape = self.input_shape
        if len(shape) != 4:
            raise InputError(f"x must have shape (N, C, H, W) or (C, H, W), got {shape}")
        if 0 in shape[2:]:
            raise InputError(f"x has an empty spatial axis: shape {shape}")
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
    def filter_size(self) -> Pair:
        return self.weight_shape[2:]

    @property
    def taps(self) -> int:
        return math.prod(self.filter_size)

    @property
    def depth(self) -> int:
        """Products in the sum of one output."""
        return self.channels * self.taps

    @property
    def span(self) -> Pair:
        return tuple(d * (k - 1) + 1 for d, k in zip(self.dilation, self.filter_size, strict=True))

    @property
    def tap_positions(self) -> list[np.ndarray]:
        """The rows, and the columns, that the filter's taps fall on."""
        return [np.arange(k) * d for k, d in zip(self.filter_size, self.dilation, strict=True)]

    def window_of(self, outputs: Shape) -> Pair:
        """The input rows and columns that so many output rows and columns see."""
        return tuple((outputs[axis] - 1) * self.stride[axis] + self.span[axis] for axis in (0, 1))

    @property
    def is_padded(self) -> bool:
        return self.padding != ((0, 0), (0, 0))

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

    def finish(self, result: np.ndarray) -> None:
        if self.epilogue:
            result[...] = self.epilogue.applied_to(result, compute_type(self.dtype))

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

    def __str__(self) -> str:
        options = [f"stride {self.stride}"] * (self.stride != (1, 1))
        options += [f"padding {self.padding}"] * self.is_padded
        options += [f"dilation {self.dilation}"] * (self.dilation != (1, 1))
        options += [f"groups {self.groups}"] * (self.groups != 1)
        shapes = ("x".join(map(str, shape)) for shape in (self.input_shape, self.weight_shape))
        return ", ".join([f"conv2d of {' by '.join(shapes)}", *options, str(self.dtype), self.layout])
