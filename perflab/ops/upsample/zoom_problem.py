"""The problems of `zoom` and `resample`, with SciPy's splines and edges."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np

from perflab.core.arguments import integers, is_sequence
from perflab.core.errors import ArgumentKindError, InputError
from perflab.core.layout import Shape
from perflab.core.problem import Spec
from perflab.ops.upsample.coordinates import Axis
from perflab.ops.upsample.edges import EXTENSIONS
from perflab.ops.upsample.problem import check_numbers, check_type, flag, numbers
from perflab.ops.upsample.splines import RADII
from perflab.ops.upsample.volumes import Resampled, Volumes, arithmetic_of, as_volumes, in_order, memory_order

ORDERS = 0, 1, 3
# Beyond this, float64 no longer tells a coordinate's fraction well.
_FARTHEST = 2.0**40


@dataclass(frozen=True)
class SplineProblem(Resampled):
    """`axis_order` lists both arrays' axes from the slowest in memory. `output` is the result's type, if it was set."""

    input_shape: Shape
    output_shape: Shape
    order: int
    mode: str
    cval: float
    dtype: np.dtype
    output: np.dtype | None
    axis_order: Shape

    def __post_init__(self) -> None:
        _ = self.volumes  # This refuses too many axes.

    @property
    def result_dtype(self) -> np.dtype:
        return self.dtype if self.output is None else self.output

    @property
    def axes(self) -> list[Axis]:
        raise NotImplementedError

    def spline(self, axis: int, step: float, shift: float, origin: float, prefilter: bool) -> Axis:
        radius = RADII[arithmetic_of(self.dtype, self.result_dtype).name] if self.order == 3 and prefilter else 0
        return Axis(self.input_shape[axis], self.output_shape[axis], step, shift, origin, self.order, self.mode, radius)

    @cached_property
    def volumes(self) -> Volumes:
        return as_volumes(self.axes, self.axis_order, self.dtype, self.result_dtype, self.cval)

    @cached_property
    def inputs(self) -> tuple[Spec, ...]:
        return (in_order(self.input_shape, self.dtype, self.axis_order),)

    @cached_property
    def outputs(self) -> tuple[Spec, ...]:
        return (in_order(self.output_shape, self.result_dtype, self.axis_order),)

    def described(self, *options: str) -> str:
        source, result = ("x".join(map(str, shape)) for shape in (self.input_shape, self.output_shape))
        types = f"{self.dtype} to {self.result_dtype}" if self.dtype != self.result_dtype else str(self.dtype)
        spline = f"order {self.order}", f"{self.mode} {self.cval:g}" if "constant" in self.mode else self.mode
        parts = f"{self.operation} of {source} to {result}", *spline, *options, types, f"axis order {self.axis_order}"
        return ", ".join(parts)


@dataclass(frozen=True)
class ZoomProblem(SplineProblem):
    prefilter: bool
    grid_mode: bool

    @staticmethod
    def of(
        input: Spec, zoom: Any, output: Any, order: Any, mode: Any, cval: Any, prefilter: Any, grid_mode: Any
    ) -> ZoomProblem:
        spline = _checked(input, order, mode, cval, "output", output)
        factors = numbers("zoom", zoom, len(input.shape))
        if min(factors) < 0:
            raise InputError(f"zoom must not be negative, got {zoom!r}")
        given = zoom if is_sequence(zoom) else [zoom] * len(factors)
        shape = tuple(map(zoomed_length, input.shape, given))
        return ZoomProblem(input.shape, shape, *spline, flag("prefilter", prefilter), flag("grid_mode", grid_mode))

    @property
    def operation(self) -> str:
        return "zoom"

    @property
    def axes(self) -> list[Axis]:
        """With `grid_mode` the outer edges of the end samples coincide, and without it their centres do."""
        shift, ends = (0.5, 0) if self.grid_mode else (0.0, 1)
        lengths = zip(self.input_shape, self.output_shape, strict=True)
        steps = [(inputs - ends) / (outputs - ends) if outputs > ends else 1.0 for inputs, outputs in lengths]
        return [self.spline(axis, step, shift, -shift, self.prefilter) for axis, step in enumerate(steps)]

    @property
    def options(self) -> tuple[Any, ...]:
        lengths = zip(self.input_shape, self.output_shape, strict=True)
        factors = tuple(outputs / max(inputs, 1) for inputs, outputs in lengths)
        return factors, self.output, self.order, self.mode, self.cval, self.prefilter, self.grid_mode

    def __str__(self) -> str:
        flags = {"grid_mode": self.grid_mode, "no prefilter": not self.prefilter}
        return self.described(*(name for name, is_set in flags.items() if is_set))


@dataclass(frozen=True)
class ResampleProblem(SplineProblem):
    step: tuple[float, ...]
    origin: tuple[float, ...]

    @staticmethod
    def of(
        input: Spec, shape: Any, step: Any, origin: Any, order: Any, mode: Any, cval: Any, dtype: Any
    ) -> ResampleProblem:
        spline, rank = _checked(input, order, mode, cval, "dtype", dtype), len(input.shape)
        if is_sequence(shape) and len(shape) != rank:
            raise InputError(f"shape must have a length for each of the input's {rank} axes, got {shape!r}")
        lengths = integers("shape", shape, rank, 0)
        if 0 in input.shape and 0 not in lengths:
            raise InputError(f"input is empty, with shape {input.shape}, so there is nothing to sample")
        steps, origins = numbers("step", step, rank), numbers("origin", origin, rank)
        if any(abs(each) * length > _FARTHEST for each, length in zip(steps, lengths, strict=True)):
            raise InputError(f"step={step!r} and shape={shape!r} reach coordinates beyond 2**40")
        return ResampleProblem(input.shape, lengths, *spline, steps, origins)

    @property
    def operation(self) -> str:
        return "resample"

    @property
    def axes(self) -> list[Axis]:
        grids = enumerate(zip(self.step, self.origin, strict=True))
        return [self.spline(axis, step, 0.0, origin, prefilter=True) for axis, (step, origin) in grids]

    @property
    def options(self) -> tuple[Any, ...]:
        return self.output_shape, self.step, self.origin, self.order, self.mode, self.cval, self.output

    def __str__(self) -> str:
        return self.described(f"step {self.step}", f"origin {self.origin}")


def zoomed_length(length: int, factor: float | np.floating) -> int:
    """As in SciPy, a product with a float32 is rounded to float32, and a half goes to the even length."""
    return round(length * (factor if isinstance(factor, np.float32) else float(factor)))


def _checked(
    input: Spec, order: Any, mode: Any, cval: Any, type_name: str, output: Any
) -> tuple[int, str, float, np.dtype, np.dtype | None, Shape]:
    """The fields of a `SplineProblem` that follow its shapes. `type_name` is the argument that gave `output`."""
    if isinstance(order, bool) or not isinstance(order, Integral):
        raise ArgumentKindError(f"order takes an integer, got {order!r}")
    if order not in ORDERS:
        raise InputError(f"order={order} is not supported; the orders are 0 (nearest), 1 (linear) and 3 (cubic)")
    if not isinstance(mode, str) or mode not in EXTENSIONS:
        raise InputError(f"mode={mode!r} is not supported; the modes are {', '.join(EXTENSIONS)}")
    if not isinstance(cval, Real | np.bool_):
        raise ArgumentKindError(f"cval takes a number, got {cval!r}")
    check_numbers("input", input, copies=order == 0 or output is not None)
    if not input.shape:
        raise InputError("input must have at least one axis")
    if output is not None:
        try:
            output = dtype_of(output)
        except TypeError:
            raise ArgumentKindError(f"{type_name} must be a NumPy dtype, got {output!r}") from None
        if output.kind == "b" and order == 0 and input.dtype != output:
            raise TypeError(f"{type_name} can be bool only if the input is, and that has dtype {input.dtype}")
        check_type(type_name, output, copies=order == 0)
        if output.name == "bfloat16" != input.dtype.name:
            raise TypeError(f"{type_name} can be bfloat16 only if the input is")
    # A float would lose the last digits of a 64-bit label.
    constant = int(cval) if isinstance(cval, Integral) and abs(int(cval)) < 2**64 else float(cval)
    return int(order), mode, constant, input.dtype, output, memory_order(input)


def dtype_of(given: Any) -> np.dtype:
    """Of anything that NumPy takes for one, or of one of torch's."""
    is_torchs = type(given).__module__ == "torch"
    return np.dtype(str(given).removeprefix("torch.") if is_torchs else given).newbyteorder("=")
