"""The sizes that an operation is defined over, and which of them to try."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice, product
from numbers import Integral, Real
from typing import Any

import numpy as np

from perflab.core.errors import InputError
from perflab.runtime.foreign import label, listed

# A value for each size, by its label.
Point = dict[str, Any]

MAX_CORNERS, MAX_CHECKED_VALUES = 64, 32
DIAGONAL_STEPS, LADDER_STEPS = 8, 14


class Range:
    """Each doubling is as likely as any other. Between two floats it holds floats."""

    is_numeric = True

    def __init__(self, name: str, ends: tuple[Any, ...]) -> None:
        is_pair = len(ends) == 2 and all(isinstance(end, Real) and not isinstance(end, bool) for end in ends)
        if not (is_pair and -1e15 < ends[0] <= ends[1] < 1e15):
            raise InputError(f"sizes[{name!r}] must be a pair (least, most) or a list of values, got {ends!r}")
        self.is_whole = all(isinstance(end, Integral) for end in ends)
        self.low, self.high = self.ends = [(int if self.is_whole else float)(end) for end in ends]
        self.count = self.high - self.low + 1 if self.is_whole else math.inf

    def at(self, share: float) -> Any:
        if self.low <= 0 and not self.is_whole:
            return self.low + share * (self.high - self.low)
        shift = max(1 - self.low, 0) if self.is_whole else 0
        value = (self.low + shift) * ((self.high + shift) / (self.low + shift)) ** share - shift
        return self._within(round(value) if self.is_whole else value)

    def indivisible(self, share: float) -> Any:
        """The nearest prime, which no block divides."""
        value = self.at(share)
        if not self.is_whole:
            return value
        nearby = (value + sign * step for step in range(200) for sign in (-1, 1))
        return next((n for n in nearby if self.low < n < self.high and _is_odd_prime(n)), value)

    def aligned(self, share: float, bits: int) -> Any:
        """With only so many leading bits: a power of two for one."""
        if not self.is_whole or (value := self.at(share)) < 1:
            return self.at(share)
        step = 1 << max(value.bit_length() - bits, 0)
        return self._within(round(value / step) * step)

    def notable(self) -> list[Any]:
        if not self.is_whole:
            return self.ends
        power = self.aligned(0.6, 1)
        return [self._within(n) for n in (*self.ends, self.low + 1, self.high - 1, power - 1, power, power + 1)]

    def value(self, labelled: Any) -> Any:
        return labelled

    def _within(self, value: Any) -> Any:
        return min(max(value, self.low), self.high)


class Choices:
    def __init__(self, name: str, values: Any) -> None:
        self.values = listed(f"sizes[{name!r}]", values)
        self.is_numeric = all(type(each) in (int, float) for each in self.values)
        self.labels = sorted(self.values) if self.is_numeric else list(self.values)
        self.ends = [self.labels[0], self.labels[-1]] if self.is_numeric else self.labels
        self.count = len(self.labels)

    def at(self, share: float) -> Any:
        return self.labels[min(int(share * self.count), self.count - 1)]

    indivisible = at

    def aligned(self, share: float, bits: int) -> Any:
        return self.at(share)

    def notable(self) -> list[Any]:
        return [self.at(share) for share in np.linspace(0, 1, MAX_CHECKED_VALUES)]

    def value(self, labelled: Any) -> Any:
        return self.values[labelled]


class Sizes:
    def __init__(self, sizes: Mapping[str, Any]) -> None:
        if not (isinstance(sizes, Mapping) and sizes and all(isinstance(name, str) for name in sizes)):
            raise InputError(f"sizes must map at least one name to a pair or a list, got {sizes!r}")
        self.axes = {name: (Range if isinstance(each, tuple) else Choices)(name, each) for name, each in sizes.items()}
        self.count = math.prod(axis.count for axis in self.axes.values())
        self.middle = self._each(lambda axis: axis.indivisible(0.5))

    def values(self, point: Point) -> dict[str, Any]:
        """What the user's `inputs` is given."""
        return {name: axis.value(point[name]) for name, axis in self.axes.items()}

    def awkward(self) -> list[Point]:
        """The ends of every range, together and alone, and sizes that no block divides. The smallest come first."""
        corners = islice(product(*(axis.ends for axis in self.axes.values())), MAX_CORNERS)
        points = [dict(zip(self.axes, corner, strict=True)) for corner in corners]
        points.append(self._each(lambda axis: axis.ends[-1]))
        for share in np.linspace(0, 0.95, DIAGONAL_STEPS + 1)[1:]:
            points.append({name: axis.indivisible(float(share)) for name, axis in self.axes.items()})
        points += [self.middle | {name: value} for name, axis in self.axes.items() for value in axis.notable()]
        # A kernel that takes only round sizes must meet some.
        points += [{name: axis.aligned(share, 1) for name, axis in self.axes.items()} for share in (0.3, 0.5, 0.7)]
        return sorted(distinct(points), key=self.volume)

    def ladders(self) -> list[Point]:
        """Each size in steps, with the others at their middle. These are what a figure of time against size shows."""
        return distinct(self.middle | {name: step} for name, axis in self.axes.items() for step in _steps(axis))

    def grid(self) -> list[Point]:
        """Every combination of the lists' values and the ranges' steps."""
        values = [axis.labels if isinstance(axis, Choices) else _steps(axis) for axis in self.axes.values()]
        return distinct(dict(zip(self.axes, each, strict=True)) for each in product(*values))

    def scattered(self) -> Iterator[Point]:
        """Evenly, however few are taken (a Kronecker sequence). One in five is round, as sizes often are."""
        ratio = 2.0
        for _ in range(30):
            ratio = (1 + ratio) ** (1 / (len(self.axes) + 1))
        for number in range(1, 20_000):
            shares = [(0.5 + number / ratio**power) % 1 for power in range(1, len(self.axes) + 1)]
            yield {
                name: axis.at(share) if number % 5 else axis.aligned(share, 1 + number // 5 % 3)
                for (name, axis), share in zip(self.axes.items(), shares, strict=True)
            }

    def volume(self, point: Point) -> float:
        return math.prod(max(abs(point[name]), 1) for name, axis in self.axes.items() if axis.is_numeric)

    def is_within(self, smaller: Point, larger: Point) -> bool:
        return all(
            smaller[name] <= larger[name] if axis.is_numeric else smaller[name] == larger[name]
            for name, axis in self.axes.items()
        )

    def _each(self, pick: Callable[[Any], Any]) -> Point:
        return {name: pick(axis) for name, axis in self.axes.items()}


def spelled(point: Point) -> str:
    return ", ".join(f"{name}={label(value)}" for name, value in point.items())


def distinct(points: Iterable[Point]) -> list[Point]:
    return list({spelled(point): point for point in points}.values())


def _steps(axis: Range | Choices) -> list[Any]:
    return [axis.indivisible(share) for share in np.linspace(0, 1, LADDER_STEPS).tolist()]


def _is_odd_prime(n: int) -> bool:
    """Or free of small factors, which serves as well."""
    return n > 2 and all(n % factor for factor in range(2, min(math.isqrt(n), 1000) + 1))
