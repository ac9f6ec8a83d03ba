"""A transposed convolution, and the plain ones that it is made of.

Along an axis with stride s, every s-th output meets the same taps, and meets them at neighbouring inputs. So each of
these phases is a plain conv with stride 1, by some of the taps in reverse. No zeros are put between the inputs, and
none are multiplied.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from perflab.core.arguments import check_floats, integer, integers
from perflab.core.errors import InputError
from perflab.core.layout import Layout, Shape, settled_layout
from perflab.core.problem import Problem, Spec
from perflab.ops.conv.problem import (
    ConvProblem,
    batched,
    check_bias,
    check_input,
    check_weight,
    described,
    sides_of,
)


class Phase(NamedTuple):
    """`problem` reads `x[inputs]` and the weight's `taps`, and writes `out[outputs]`."""

    problem: ConvProblem
    inputs: tuple[Any, ...]
    taps: tuple[Any, ...]
    outputs: tuple[Any, ...]

    def filters(self, weight: Any, dense: Callable[[Any], Any] = np.ascontiguousarray) -> Any:
        """Its own weight, channels-last."""
        taps, spatial = weight[self.taps], range(3, weight.ndim + 1)
        by_group = dense(taps.reshape(self.problem.groups, -1, *taps.shape[1:]).transpose(0, 2, *spatial, 1))
        return by_group.reshape(-1, *by_group.shape[2:]).transpose(0, -1, *range(1, weight.ndim - 1))


@dataclass(frozen=True)
class TransposedOptions:
    """The weight's axes are (input channels, filters in a group, taps). `padding` is cut from each end of an axis."""

    weight_shape: Shape
    stride: Shape
    padding: tuple[Shape, ...]
    output_padding: Shape
    groups: int
    dilation: Shape

    @staticmethod
    def checked(
        weight_shape: Shape, stride: Any, padding: Any, output_padding: Any, groups: Any, dilation: Any
    ) -> TransposedOptions:
        check_weight(weight_shape, rank := min(max(len(weight_shape) - 2, 1), 3), "I, O")
        strides, dilations = integers("stride", stride, rank, 1), integers("dilation", dilation, rank, 1)
        extra = integers("output_padding", output_padding, rank, 0)
        if any(n >= max(s, d) for n, s, d in zip(extra, strides, dilations, strict=True)):
            raise InputError(
                f"output_padding={output_padding!r} must be less than stride={stride!r} or dilation={dilation!r}"
            )
        if weight_shape[0] % integer("groups", groups, 1):
            raise InputError(f"groups={groups} does not divide the {weight_shape[0]} input channels of weight")
        return TransposedOptions(tuple(weight_shape), strides, sides_of(padding, rank), extra, int(groups), dilations)

    @property
    def rank(self) -> int:
        return len(self.stride)

    @property
    def options(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.output_padding, self.groups, self.dilation

    def output_size(self, size: Any) -> list[Any]:
        axes = zip(size, self.weight_shape[2:], self.stride, self.dilation, strict=True)
        whole = ((n - 1) * s + d * (k - 1) + 1 for n, k, s, d in axes)
        return [n + extra - sum(pads) for n, extra, pads in zip(whole, self.output_padding, self.padding, strict=True)]


@dataclass(frozen=True)
class TransposedProblem(TransposedOptions, Problem):
    input_shape: Shape
    dtype: np.dtype
    layout: Layout

    @property
    def operation(self) -> str:
        return f"conv_transpose{self.rank}d"

    @staticmethod
    def of_arguments(rank: int, x: Spec, weight: Spec, bias: Spec | None, *options: Any) -> TransposedProblem:
        check_floats(weight=weight, x=x)
        check_weight(weight.shape, rank, "I, O")
        checked, x = TransposedOptions.checked(weight.shape, *options), batched(x, rank)
        check_bias(weight, bias, weight.shape[1] * checked.groups)
        return TransposedProblem.of(checked, x.shape, x.dtype, x.layout)

    @staticmethod
    def of(options: TransposedOptions, input_shape: Shape, dtype: Any, layout: Layout) -> TransposedProblem:
        return TransposedProblem(options.weight_shape, *options.options, tuple(input_shape), np.dtype(dtype), layout)  # type: ignore[call-arg]

    def __post_init__(self) -> None:
        check_input(shape := self.input_shape, self.rank)
        if shape[1] != self.weight_shape[0]:
            raise InputError(
                f"x has {shape[1]} channels, but weight of shape {self.weight_shape} takes {self.weight_shape[0]}"
            )
        object.__setattr__(self, "layout", settled_layout(shape, self.layout))
        if min(self.output_shape[2:]) < 1:
            raise InputError(f"padding={self.padding} leaves nothing of the output for x of shape {shape}")

    @cached_property
    def output_shape(self) -> Shape:
        return (self.input_shape[0], self.weight_shape[1] * self.groups, *self.output_size(self.input_shape[2:]))

    @cached_property
    def phases(self) -> list[Phase]:
        """Those that any input reaches."""
        (batch, channels, *_), filters, phases = self.input_shape, self.output_shape[1], []
        dilation = tuple(d // math.gcd(s, d) for s, d in zip(self.stride, self.dilation, strict=True))
        for axes in product(*map(self._phases_along, range(self.rank))):
            inputs, taps, outputs, padding = zip(*axes, strict=True)
            problem = ConvProblem(
                (filters, channels // self.groups, *map(len, taps)),
                (1,) * self.rank,
                padding,
                dilation,
                self.groups,
                (batch, channels, *map(len, inputs)),
                self.dtype,
                self.layout,
                prepared=False,
            )
            phases.append(Phase(problem, *((..., *map(_as_slice, each)) for each in (inputs, taps, outputs))))
        return phases

    @property
    def has_bare_outputs(self) -> bool:
        """Whether some are in no phase, and hold the bias alone."""
        return sum(math.prod(phase.problem.output_shape) for phase in self.phases) < math.prod(self.output_shape)

    def _phases_along(self, axis: int) -> Iterator[tuple[range, range, range, Shape]]:
        """Each one's inputs, taps, outputs and padding. Input i and tap k meet at output i * s + k * d - cut."""
        s, d, cut, size = self.stride[axis], self.dilation[axis], self.padding[axis][0], self.weight_shape[2 + axis]
        period = s // math.gcd(s, d)
        for first in range(min(period, size)):
            taps = range(first, size, period)[::-1]
            outputs = range((first * d - cut) % s, self.output_shape[2 + axis], s)
            start, end = ((outputs.start + cut - k * d) // s for k in (taps[0], first))
            inputs = range(max(start, 0), min(end + len(outputs), self.input_shape[2 + axis]))
            if outputs and inputs:
                yield inputs, taps, outputs, (inputs.start - start, end + len(outputs) - inputs.stop)

    @cached_property
    def inputs(self) -> tuple[Spec, ...]:
        shapes = self.input_shape, self.weight_shape, self.output_shape[1:2]
        return tuple(Spec.dense(shape, self.dtype, self.layout) for shape in shapes)

    @cached_property
    def outputs(self) -> tuple[Spec, ...]:
        return (Spec.dense(self.output_shape, self.dtype, self.layout),)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.input_shape) * math.prod(self.weight_shape[1:])

    def __str__(self) -> str:
        return described(self, *[f"output padding {self.output_padding}"] * any(self.output_padding))


def _as_slice(places: range) -> slice:
    return slice(places.start, places.stop if places.stop >= 0 else None, places.step)
