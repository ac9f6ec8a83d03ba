"""One trilinear resampling, validated and without its arrays."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from perflab.core.arguments import check_floats, integers, is_sequence, per_axis
from perflab.core.errors import ArgumentKindError, InputError
from perflab.core.layout import FLOAT_TYPES, Layout, Shape, settled_layout
from perflab.core.problem import Spec
from perflab.ops.upsample.coordinates import Axis
from perflab.ops.upsample.volumes import Resampled, Volumes


@dataclass(frozen=True)
class UpsampleProblem(Resampled):
    """`input_shape` and `size` are those of the forward pass, also when `backward`.

    `scale_factor` is kept only if it sets the coordinates.
    """

    backward: bool
    input_shape: Shape
    size: Shape
    scale_factor: tuple[float, ...] | None
    align_corners: bool
    dtype: np.dtype
    layout: Layout

    def __post_init__(self) -> None:
        object.__setattr__(self, "layout", settled_layout(self.source_shape, self.layout))

    @staticmethod
    def forward_of(x: Spec, size: Any, scale_factor: Any, align_corners: Any, recompute: Any) -> UpsampleProblem:
        check_floats(x=x)
        check_volume("x", x.shape)
        lengths, scales = resized_lengths(x.shape, size, scale_factor, recompute)
        return UpsampleProblem(False, x.shape, lengths, scales, flag("align_corners", align_corners), x.dtype, x.layout)

    @staticmethod
    def backward_of(
        grad: Spec, input_shape: Any, scale_factor: Any, align_corners: Any, recompute: Any
    ) -> UpsampleProblem:
        check_floats(grad=grad)
        check_volume("grad", shape := grad.shape)
        align_corners, recompute = flag("align_corners", align_corners), flag("recompute_scale_factor", recompute)
        if not is_sequence(input_shape) or len(input_shape) != 5:
            raise InputError(f"input_shape must be (N, C, D, H, W), got {input_shape!r}")
        original = integers("input_shape", input_shape, 5, 0)
        check_volume("input_shape", original)
        if original[:2] != shape[:2]:
            raise InputError(f"input_shape={original} and grad of shape {shape} differ in batch or channels")
        scales = None if scale_factor is None else _scales(scale_factor, 3)
        if scales and (lengths := _scaled(original, scales)) != shape[2:]:
            raise InputError(
                f"scale_factor={scale_factor!r} takes input_shape={original} to {lengths}, but grad has shape {shape}"
            )
        return UpsampleProblem(
            True, original, shape[2:], None if recompute else scales, align_corners, grad.dtype, grad.layout
        )

    @property
    def operation(self) -> str:
        return "upsample_trilinear_backward" if self.backward else "upsample_trilinear"

    @cached_property
    def volumes(self) -> Volumes:
        lengths = zip(self.input_shape[2:], self.size, self.scale_factor or (None,) * 3, strict=True)
        axes = tuple(Axis.of(*each, self.align_corners) for each in lengths)
        batch, channels = self.input_shape[:2]
        return Volumes(batch, channels, axes, self.layout, self.dtype, self.dtype, backward=self.backward)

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
        return (Spec.dense(self.source_shape, self.dtype, self.layout),)

    @cached_property
    def outputs(self) -> tuple[Spec, ...]:
        return (Spec.dense(self.output_shape, self.dtype, self.layout),)

    @property
    def options(self) -> tuple[Any, ...]:
        return self.input_shape if self.backward else self.size, self.scale_factor, self.align_corners

    def __str__(self) -> str:
        source, result = ("x".join(map(str, shape)) for shape in (self.source_shape, self.output_shape[2:]))
        options = coordinates_in_words(self.align_corners, self.scale_factor)
        return ", ".join([f"{self.operation} of {source} to {result}", *options, str(self.dtype), self.layout])


def coordinates_in_words(align_corners: bool, scale_factor: tuple[float, ...] | None) -> list[str]:
    words = ["align_corners"] if align_corners else []
    return [*words, f"scale_factor {scale_factor}"] if scale_factor else words


def resized_lengths(
    shape: Shape, size: Any, scale_factor: Any, recompute: Any
) -> tuple[Shape, tuple[float, ...] | None]:
    """The result's spatial lengths, from torch's arguments. Also the scales, if they set the coordinates."""
    rank, recompute = len(shape) - 2, flag("recompute_scale_factor", recompute)
    if (size is None) == (scale_factor is None):
        raise InputError(f"give exactly one of size and scale_factor, got size={size!r}, scale_factor={scale_factor!r}")
    if size is None:
        scales = _scales(scale_factor, rank)
        return _scaled(shape, scales), None if recompute else scales
    if recompute:
        raise InputError(f"recompute_scale_factor=True needs a scale_factor, but size={size!r} was given")
    return integers("size", one_or_each("size", size, rank), rank, 1), None


def check_numbers(name: str, array: Spec | None, copies: bool) -> None:
    """Floats or integers. Booleans too, if each output `copies` an input."""
    if array is None:
        raise TypeError(f"{name} must be a NumPy array, a CuPy array or a torch tensor, got None")
    check_type(name, array.dtype, copies)


def check_type(name: str, dtype: np.dtype, copies: bool) -> None:
    if dtype.kind == "b" and not copies:
        raise TypeError(f"{name} has dtype bool, which cannot hold a blend; take the nearest sample, or use floats")
    if dtype.kind not in "biu" and dtype.name not in (*FLOAT_TYPES, "bfloat16"):
        raise TypeError(f"{name} has dtype {dtype}; it must be an integer type or one of {', '.join(FLOAT_TYPES)}")


def check_volume(name: str, shape: Shape) -> None:
    if len(shape) != 5:
        raise InputError(f"{name} must have shape (N, C, D, H, W), got {shape}")
    if 0 in shape[2:]:
        raise InputError(f"{name} has an empty spatial axis: {shape}")


def flag(name: str, value: Any) -> bool:
    if value not in (None, False, True):
        raise ArgumentKindError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def one_or_each(name: str, value: Any, axes: int) -> Any:
    """As in torch and SciPy, a sequence of one number does not stand for all axes."""
    if is_sequence(value) and len(value) != axes:
        raise InputError(f"{name} takes one number, or one for each of the {axes} axes, got {value!r}")
    return value


def numbers(name: str, value: Any, axes: int) -> tuple[float, ...]:
    each = per_axis(name, one_or_each(name, value, axes), axes)
    if not all(isinstance(number, Real) and not isinstance(number, bool) for number in each):
        raise ArgumentKindError(f"{name} takes numbers, got {value!r}")
    if not all(abs(number if isinstance(number, int) else float(number)) < 2**31 for number in each):
        raise InputError(f"{name} must be finite, and below 2**31 in size, got {value!r}")
    return tuple(map(float, each))


def _scales(scale_factor: Any, rank: int) -> tuple[float, ...]:
    scales = numbers("scale_factor", scale_factor, rank)
    if min(scales) <= 0:
        raise InputError(f"scale_factor must be positive, got {scale_factor!r}")
    return scales


def _scaled(shape: Shape, scales: tuple[float, ...]) -> Shape:
    lengths = tuple(math.floor(length * scale) for length, scale in zip(shape[2:], scales, strict=True))
    if 0 in lengths:
        raise InputError(f"scale_factor={scales} shrinks {shape[2:]} to {lengths}, which is empty")
    return lengths
