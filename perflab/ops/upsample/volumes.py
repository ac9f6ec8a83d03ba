"""Any resampling as the kernels see it: a batch of volumes with channels, and a rule for each of three axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from perflab.core.errors import InputError
from perflab.core.layout import Layout, Shape, compute_type
from perflab.core.problem import Problem, Spec
from perflab.ops.upsample.coordinates import Axis

# A two-tap blend for each element of the resized volume: what any method must do.
FLOPS_PER_ELEMENT = 3
FLOAT64 = np.dtype(np.float64)
# For each of batch, channels, depth, height and width, the axis of an array that stands there, if any does.
Places = tuple[int | None, ...]


@dataclass(frozen=True)
class Volumes:
    """`axes` are those of the forward pass, also when `backward`. `layout` is that of the result.

    With `takes_argmax` the result has one channel, which holds the number of the largest.
    """

    batch: int
    channels: int
    axes: tuple[Axis, ...]
    layout: Layout
    dtype: np.dtype
    result_dtype: np.dtype
    places: Places = 0, 1, 2, 3, 4
    order: int = 1
    cval: float = 0.0
    backward: bool = False
    takes_argmax: bool = False

    @cached_property
    def input_shape(self) -> Shape:
        return self.batch, self.channels, *(axis.inputs for axis in self.axes)

    @cached_property
    def resized_shape(self) -> Shape:
        return self.batch, self.channels, *(axis.outputs for axis in self.axes)

    @property
    def source_shape(self) -> Shape:
        """Of the array that is read."""
        return self.resized_shape if self.backward else self.input_shape

    @property
    def output_shape(self) -> Shape:
        """Of the array that is written."""
        if self.takes_argmax:
            return self.batch, 1, *self.resized_shape[2:]
        return self.input_shape if self.backward else self.resized_shape

    @property
    def copies(self) -> bool:
        """Whether each output is some input, bit for bit."""
        return self.order == 0 and self.dtype == self.result_dtype and not self.backward

    @property
    def has_neighbours(self) -> bool:
        return all(axis.has_neighbours for axis in self.axes)

    @property
    def has_margin(self) -> bool:
        """Whether some outputs are the constant."""
        return any(len(axis.inside()) < axis.outputs for axis in self.axes)

    @property
    def arithmetic(self) -> np.dtype:
        if self.takes_argmax:
            # The labels are held in this type too.
            return compute_type(self.dtype) if self.channels <= 2**23 else FLOAT64
        return arithmetic_of(self.dtype, self.result_dtype)

    @property
    def least_bytes(self) -> int:
        """Each array once. Shrinking by more than the taps span skips part of the input."""
        read = [a.outputs if self.backward else min(a.inputs, a.most_taps * a.outputs) for a in self.axes]
        written = math.prod(self.output_shape) * self.result_dtype.itemsize
        return self.batch * self.channels * math.prod(read) * self.dtype.itemsize + written

    def constant(self) -> np.ndarray:
        """`cval` as one element of the result."""
        if isinstance(self.cval, int) and self.result_dtype.kind in "iu":
            limits = np.iinfo(self.result_dtype)
            return np.array([min(max(self.cval, limits.min), limits.max)], self.result_dtype)
        return as_result(np.array([float(self.cval)]), self.result_dtype)

    def lifted(self, source: Shape, out: Shape) -> tuple[Shape, Shape]:
        """The two arrays' strides, along the five axes."""
        if self.takes_argmax:
            out = out[0], 0, *out[1:]

        def along_places(strides: Shape) -> Shape:
            return tuple(0 if place is None else strides[place] for place in self.places)

        return along_places(source), along_places(out)


class Resampled(Problem):
    """The problem of any spelling of the operation."""

    @cached_property
    def volumes(self) -> Volumes:
        raise NotImplementedError

    @property
    def flops(self) -> int:
        return FLOPS_PER_ELEMENT * math.prod(self.volumes.resized_shape)

    @property
    def least_bytes(self) -> int:
        return self.volumes.least_bytes

    def random_inputs(self, seed: int = 0) -> list[np.ndarray]:
        (shape, strides, dtype), rng = self.inputs[0], np.random.default_rng(seed)
        if dtype.kind not in "biu":
            return super().random_inputs(seed)
        least, greatest = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return [np.ndarray(shape, dtype, rng.integers(least, greatest, math.prod(shape), dtype, True), 0, strides)]


def arithmetic_of(dtype: np.dtype, result_dtype: np.dtype) -> np.dtype:
    """An integer result needs float64, or a value near a half would be rounded the wrong way."""
    if result_dtype.kind in "biu" or FLOAT64 in (dtype, result_dtype):
        return FLOAT64
    return np.dtype(np.float32)


def as_result(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """As SciPy stores float64 values: in an integer type, halves go away from zero, and the range is a limit."""
    if dtype.kind not in "iu":
        with np.errstate(over="ignore"):
            return values.astype(dtype)
    rounded = np.trunc(values + np.copysign(0.5, values))
    return np.clip(np.nan_to_num(rounded), *integer_range(dtype)).astype(dtype)


def integer_range(dtype: np.dtype) -> tuple[float, float]:
    """The least and the greatest float64 that the type holds."""
    limits = np.iinfo(dtype)
    return float(limits.min), float(math.floor(math.nextafter(limits.max + 1, 0)))


def memory_order(array: Spec) -> Shape:
    """Its axes from the slowest to the fastest. An axis with no stride of its own is placed as in a usual order."""
    axes = tuple(range(len(array.shape)))
    moving = [axis for axis in axes if array.shape[axis] > 1 and array.strides[axis]]
    by_stride = sorted(moving, key=lambda axis: -abs(array.strides[axis]))
    channels_last, fortran = (*axes[:1], *axes[2:], *axes[1:2]), axes[::-1]
    for usual in (axes, channels_last, fortran):
        if [axis for axis in usual if axis in moving] == by_stride:
            return usual
    return *(axis for axis in axes if axis not in moving), *by_stride


def in_order(shape: Shape, dtype: np.dtype, order: Sequence[int]) -> Spec:
    """An array with no gaps, whose axes lie in this `order` from the slowest to the fastest."""
    strides, stride = [0] * len(shape), dtype.itemsize
    for axis in reversed(order):
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return Spec(shape, tuple(strides), dtype)


def as_volumes(
    axes: Sequence[Axis],
    order: Sequence[int],
    dtype: np.dtype,
    result_dtype: np.dtype,
    cval: float = 0.0,
    takes_argmax: bool = False,
) -> Volumes:
    """From a rule for each axis of an array, and the result's `order` in memory.

    Depth, height and width are the axes that change, made up to three by the fastest that do not. So the channels of
    a channels-last image are its width, along which vectors run with no shuffle.
    """
    if any(axis.outputs == 0 for axis in axes):
        return Volumes(0, 1, (Axis(1, 1),) * 3, "channels_first", dtype, result_dtype, (None,) * 5)
    changed = [place for place in order if not axes[place].is_kept]
    kept = [place for place in order if place not in changed and axes[place].inputs > 1]
    if len(changed) > 3:
        raise InputError(f"at most three axes can be resampled at once, and {len(changed)} would be: {sorted(changed)}")
    if len(changed) + len(kept) > 5:
        raise InputError(f"at most five axes can be longer than 1, got shape {tuple(axis.inputs for axis in axes)}")
    if takes_argmax:
        kept = [place for place in kept if place != 1]
    spare = max(len(kept) + len(changed) - 3, 0)
    outer = [*kept[:spare], 1] if takes_argmax else kept[:spare]
    inner = [place for place in order if place in changed or place in kept[spare:]]
    places = (*[None] * (2 - len(outer)), *outer, *[None] * (3 - len(inner)), *inner)

    def rule_at(place: int | None) -> Axis:
        length = 1 if place is None else axes[place].inputs
        return axes[place] if place in changed else Axis(length, length)

    batch, channels, *spatial = map(rule_at, places)
    is_channels_last = outer and not takes_argmax and order.index(outer[-1]) > order.index(inner[-1])
    return Volumes(
        batch.inputs,
        channels.inputs,
        tuple(spatial),
        "channels_last" if is_channels_last else "channels_first",
        dtype,
        result_dtype,
        places,
        order=max((axes[place].order for place in changed), default=int(takes_argmax)),
        cval=cval,
        takes_argmax=takes_argmax,
    )
