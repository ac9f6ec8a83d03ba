"""The problems of `interpolate` and `interpolate_argmax`, with torch's coordinates."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from perflab.core.arguments import check_floats
from perflab.core.errors import InputError
from perflab.core.layout import Shape, dense_strides
from perflab.core.problem import Spec
from perflab.ops.upsample.coordinates import Axis, Floored
from perflab.ops.upsample.problem import check_numbers, coordinates_in_words, flag, resized_lengths
from perflab.ops.upsample.volumes import FLOAT64, Resampled, Volumes, as_volumes, in_order, memory_order

NEAREST_MODES, LINEAR_MODES = ("nearest", "nearest-exact"), ("linear", "bilinear", "trilinear")


@dataclass(frozen=True)
class InterpolateProblem(Resampled):
    """`scale_factor` is kept only if it sets the coordinates. The two orders list axes from the slowest in memory.

    Torch has two kernels for the nearest modes, which round differently. `by_pixels` says which of them is followed.
    `input_shape` and `size` are those of the forward pass, also when `backward`.
    """

    input_shape: Shape
    size: Shape
    scale_factor: tuple[float, ...] | None
    mode: str
    align_corners: bool
    dtype: np.dtype
    source_order: Shape
    result_order: Shape
    by_pixels: bool = False
    backward: bool = False

    @staticmethod
    def of(
        x: Spec,
        size: Any,
        scale_factor: Any,
        mode: Any,
        align_corners: Any,
        recompute: Any = False,
        has_wide_pixels: bool | None = None,
    ) -> InterpolateProblem:
        """`has_wide_pixels` stands in for what the strides of `x` say, so that a derivative can follow its value."""
        if not isinstance(mode, str) or mode not in (*NEAREST_MODES, *LINEAR_MODES):
            raise InputError(f"mode={mode!r} is not supported; the modes are {', '.join(NEAREST_MODES + LINEAR_MODES)}")
        check_numbers("x", x, copies=mode in NEAREST_MODES)
        _check_shape(x.shape)
        if mode in NEAREST_MODES and align_corners is not None:
            raise InputError(f"align_corners can be set only in the linear modes, and mode is {mode!r}")
        if mode in LINEAR_MODES and mode != (fitting := LINEAR_MODES[len(x.shape) - 3]):
            raise InputError(f"mode={mode!r} does not suit x of shape {x.shape}, which takes {fitting!r}")
        lengths, scales = resized_lengths(x.shape, size, scale_factor, recompute)
        aligns, order = flag("align_corners", align_corners), memory_order(x)
        if has_wide_pixels is None:
            has_wide_pixels = wide_pixels(x.shape, x.steps)
        by_pixels = mode in NEAREST_MODES and (has_wide_pixels or (len(lengths) == 2 and sum(lengths) <= 128))
        return InterpolateProblem(x.shape, lengths, scales, mode, aligns, x.dtype, order, order, by_pixels)

    @staticmethod
    def backward_of(grad: Spec, input_shape: Shape, scale_factor: Any, *options: Any) -> InterpolateProblem:
        """The other `options` are those of the forward call too."""
        check_floats(grad=grad)
        x = in_order(input_shape, grad.dtype, memory_order(grad))
        forward = InterpolateProblem.of(x, None if scale_factor else grad.shape[2:], scale_factor, *options)
        if forward.output_shape != grad.shape:
            raise InputError(f"the forward call gives shape {forward.output_shape}, but grad has shape {grad.shape}")
        return replace(forward, backward=True).between(grad, grad)

    def between(self, x: Spec, result: Spec) -> InterpolateProblem:
        """For arrays that lie so."""
        return replace(self, source_order=memory_order(x), result_order=memory_order(result))

    @property
    def operation(self) -> str:
        return "interpolate_backward" if self.backward else "interpolate"

    @property
    def axes(self) -> list[Axis]:
        """A rule for each axis of `x`."""
        lengths = zip(self.input_shape[2:], self.size, self.scale_factor or (None,) * len(self.size), strict=True)
        return [*(Axis(length, length) for length in self.input_shape[:2]), *(self._axis(*each) for each in lengths)]

    def _axis(self, inputs: int, outputs: int, scale_factor: float | None) -> Axis:
        if self.mode in LINEAR_MODES:
            return Axis.of(inputs, outputs, scale_factor, self.align_corners)
        step = 1 / scale_factor if scale_factor else inputs / outputs
        if self.by_pixels and self.mode == "nearest" and outputs in (inputs, 2 * inputs):
            step = inputs / outputs
        if self.by_pixels or self.dtype != FLOAT64:
            step = float(np.float32(step))
        if inputs == outputs and step == 1:
            return Axis(inputs, outputs)
        return Floored(inputs, outputs, step, 0.5 if self.mode == "nearest-exact" else 0.0, order=0)

    @cached_property
    def volumes(self) -> Volumes:
        return replace(as_volumes(self.axes, self.result_order, self.dtype, self.dtype), backward=self.backward)

    @property
    def source_shape(self) -> Shape:
        """Of the array that the call reads."""
        return (*self.input_shape[:2], *self.size) if self.backward else self.input_shape

    @property
    def output_shape(self) -> Shape:
        """Of the array that the call returns."""
        return self.input_shape if self.backward else (*self.input_shape[:2], *self.size)

    @cached_property
    def inputs(self) -> tuple[Spec, ...]:
        return (in_order(self.source_shape, self.dtype, self.source_order),)

    @cached_property
    def outputs(self) -> tuple[Spec, ...]:
        return (in_order(self.output_shape, self.dtype, self.result_order),)

    @property
    def options(self) -> tuple[Any, ...]:
        aligns = self.align_corners if self.mode in LINEAR_MODES else None
        size = None if self.scale_factor else self.size
        return self.input_shape if self.backward else size, self.scale_factor, self.mode, aligns

    def __str__(self) -> str:
        source, result = (
            "x".join(map(str, shape)) for shape in (self.source_shape, self.output_shape[-len(self.size) :])
        )
        options = self.mode, *coordinates_in_words(self.align_corners, self.scale_factor), str(self.dtype)
        return ", ".join([f"{self.operation} of {source} to {result}", *options, f"axis order {self.source_order}"])


@dataclass(frozen=True)
class ArgmaxProblem(InterpolateProblem):
    """`result_order` numbers the axes as `x` does, and the classes' place in it means nothing."""

    label_dtype: np.dtype = np.dtype(np.uint8)  # noqa: RUF009  (a dtype cannot change)

    @staticmethod
    def of_logits(x: Spec, size: Any, scale_factor: Any, align_corners: Any, recompute: Any = False) -> ArgmaxProblem:
        check_numbers("x", x, copies=False)
        _check_shape(x.shape)
        if x.shape[1] == 0:
            raise InputError(f"x has no classes along axis 1: {x.shape}")
        resize = InterpolateProblem.of(x, size, scale_factor, LINEAR_MODES[len(x.shape) - 3], align_corners, recompute)
        return ArgmaxProblem.after(resize, np.min_scalar_type(x.shape[1] - 1))

    @staticmethod
    def after(resize: InterpolateProblem, label_dtype: np.dtype) -> ArgmaxProblem:
        shared = {field.name: getattr(resize, field.name) for field in fields(resize)}
        return ArgmaxProblem(**shared, label_dtype=label_dtype)

    def between(self, x: Spec, result: Spec) -> InterpolateProblem:
        order = 1, *(axis + 1 if axis else 0 for axis in memory_order(result))
        return replace(self, source_order=memory_order(x), result_order=order)

    @property
    def operation(self) -> str:
        return "interpolate_argmax"

    @cached_property
    def volumes(self) -> Volumes:
        return as_volumes(self.axes, self.result_order, self.dtype, self.label_dtype, takes_argmax=True)

    @property
    def output_shape(self) -> Shape:
        return self.input_shape[0], *self.size

    @cached_property
    def outputs(self) -> tuple[Spec, ...]:
        order = [max(axis - 1, 0) for axis in self.result_order if axis != 1]
        return (in_order(self.output_shape, self.label_dtype, order),)

    @property
    def options(self) -> tuple[Any, ...]:
        return None if self.scale_factor else self.size, self.scale_factor, self.align_corners


def _check_shape(shape: Shape) -> None:
    if not 3 <= len(shape) <= 5:
        raise InputError(f"x must have a batch axis, a channel axis and one to three more, got shape {shape}")
    if 0 in shape[2:]:
        raise InputError(f"x has an empty spatial axis: {shape}")


def wide_pixels(shape: Shape, steps: Shape) -> bool:
    """Whether these are images or volumes of over three channels, stored channels-last with no gaps."""
    if len(shape) < 4 or steps[1] != 1:
        return False
    axes = zip(shape, steps, dense_strides(shape, "channels_last"), strict=True)
    return shape[1] > 3 and all(length == 1 or step == dense for length, step, dense in axes)
