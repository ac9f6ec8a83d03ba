"""One resampling, validated and without its arrays."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from perflab.backends.cpu.memory import check_fits
from perflab.core.arguments import check_floats, integers, is_sequence, per_axis
from perflab.core.errors import ArgumentKindError, InputError
from perflab.core.layout import Layout, Shape, settled_layout
from perflab.core.problem import Problem, Spec
from perflab.ops.upsample.coordinates import Axis

# A two-tap blend for each element of the resized volume: what any method must do.
FLOPS_PER_ELEMENT = 3
# Arrays as long as an axis that are alive at once while its table is made.
_TABLE_TEMPORARIES = 16


@dataclass(frozen=True)
class UpsampleProblem(Problem):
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
        check_volume("x", shape := x.shape)
        align_corners, recompute = (_flag("align_corners", align_corners), _flag("recompute_scale_factor", recompute))
        if (size is None) == (scale_factor is None):
            raise InputError(
                f"give exactly one of size and scale_factor, got size={size!r}, scale_factor={scale_factor!r}"
            )
        if size is not None and recompute:
            raise InputError(f"recompute_scale_factor=True needs a scale_factor, but size={size!r} was given")
        scales = None if scale_factor is None else _scales(scale_factor)
        lengths = _scaled(shape, scales) if scales else integers("size", _three("size", size), 3, 1)
        return UpsampleProblem(False, shape, lengths, None if recompute else scales, align_corners, x.dtype, x.layout)

    @staticmethod
    def backward_of(
        grad: Spec, input_shape: Any, scale_factor: Any, align_corners: Any, recompute: Any
    ) -> UpsampleProblem:
        check_floats(grad=grad)
        check_volume("grad", shape := grad.shape)
        align_corners, recompute = (_flag("align_corners", align_corners), _flag("recompute_scale_factor", recompute))
        if not is_sequence(input_shape) or len(input_shape) != 5:
            raise InputError(f"input_shape must be (N, C, D, H, W), got {input_shape!r}")
        original = integers("input_shape", input_shape, 5, 0)
        check_volume("input_shape", original)
        if original[:2] != shape[:2]:
            raise InputError(f"input_shape={original} and grad of shape {shape} differ in batch or channels")
        scales = None if scale_factor is None else _scales(scale_factor)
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

    @property
    def axes(self) -> tuple[Axis, ...]:
        axes = zip(self.input_shape[2:], self.size, self.scale_factor or (None,) * 3, strict=True)
        return tuple(Axis.of(*axis, self.align_corners) for axis in axes)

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

    @property
    def flops(self) -> int:
        return FLOPS_PER_ELEMENT * math.prod((*self.input_shape[:2], *self.size))

    @property
    def least_bytes(self) -> int:
        """Each array once. Shrinking by more than half skips part of the input."""
        read = [axis.outputs if self.backward else min(axis.inputs, 2 * axis.outputs) for axis in self.axes]
        return (math.prod((*self.input_shape[:2], *read)) + math.prod(self.output_shape)) * self.dtype.itemsize

    def check_tables_fit(self) -> None:
        longest = max(*self.size, *self.input_shape[2:])
        check_fits("the coordinate workspace", (_TABLE_TEMPORARIES, longest), np.dtype(np.float64))

    def __str__(self) -> str:
        source, result = ("x".join(map(str, shape)) for shape in (self.source_shape, self.output_shape[2:]))
        options = ["align_corners"] * self.align_corners + [f"scale_factor {self.scale_factor}"] * bool(
            self.scale_factor
        )
        return ", ".join([f"{self.operation} of {source} to {result}", *options, str(self.dtype), self.layout])


def check_volume(name: str, shape: Shape) -> None:
    if len(shape) != 5:
        raise InputError(f"{name} must have shape (N, C, D, H, W), got {shape}")
    if 0 in shape[2:]:
        raise InputError(f"{name} has an empty spatial axis: {shape}")


def _flag(name: str, value: Any) -> bool:
    if value not in (None, False, True):
        raise ArgumentKindError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def _three(name: str, value: Any) -> Any:
    if is_sequence(value) and len(value) != 3:
        raise InputError(f"{name} takes one number or three, got {value!r}")
    return value


def _scales(scale_factor: Any) -> tuple[float, ...]:
    scales = per_axis("scale_factor", _three("scale_factor", scale_factor), 3)
    if not all(isinstance(scale, Real) and not isinstance(scale, bool) for scale in scales):
        raise ArgumentKindError(f"scale_factor takes numbers, got {scale_factor!r}")
    if not all(0 < scale < 2.0**31 for scale in scales):
        raise InputError(f"scale_factor must be positive and below 2**31, got {scale_factor!r}")
    return tuple(map(float, scales))


def _scaled(shape: Shape, scales: tuple[float, ...]) -> Shape:
    lengths = tuple(math.floor(length * scale) for length, scale in zip(shape[2:], scales, strict=True))
    if 0 in lengths:
        raise InputError(f"scale_factor={scales} shrinks {shape[2:]} to {lengths}, which is empty")
    return lengths
