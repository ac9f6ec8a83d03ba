"""Resampling along one axis, on whole lines at a time: a line is `length` contiguous elements.

An axis has one of three tables. A task calls their methods, and so is compiled for the kind that it is given.
"""

from typing import NamedTuple

from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.types import Pointer
from perflab.backends.cpu.vectors import fma, interleave, lanes_of, load, load_each, load_even, splat, store, store_each
from perflab.ops.upsample.cpu.conversions import converted


class Pairs(NamedTuple):
    """An axis's `Neighbours`: two taps for each output."""

    low: Pointer
    high: Pointer
    low_weight: Pointer
    high_weight: Pointer

    @compiled
    def blend(self, low: Pointer, high: Pointer, i: int, out: Pointer, length: int) -> None:
        """Output line i from its two neighbours."""
        lanes, low_weight, high_weight = lanes_of(low), self.low_weight[i], self.high_weight[i]
        whole = length & -lanes
        for at in range(0, whole, lanes):
            store(out, at, fma(low_weight, load(low, at), load(high, at) * high_weight))
        if whole < length:
            count = length - whole
            store(out, whole, fma(low_weight, load(low, whole, count), load(high, whole, count) * high_weight), count)

    @compiled
    def make_line(self, lines: Pointer, step: int, i: int, out: Pointer, length: int) -> None:
        """Output line i from the input's `lines`, which lie `step` apart."""
        self.blend(lines + self.low[i] * step, lines + self.high[i] * step, i, out, length)

    @compiled
    def make_row(self, source: Pointer, inputs: int, out: Pointer) -> None:
        """With exact doubling the weights are 1/4 and 3/4 throughout, so a row needs shuffles and no table.

        One spare element on each side of the source repeats its ends.
        """
        lanes = lanes_of(source)
        source[-1], source[inputs] = source[0], source[inputs - 1]
        for at in range(0, inputs, lanes):
            count = inputs - at
            middle = load(source, at, count) * 0.75
            first, second = interleave(
                fma(0.25, load(source, at - 1, count), middle), fma(0.25, load(source, at + 1, count), middle)
            )
            store(out, 2 * at, first, 2 * count)
            store(out, 2 * at + lanes, second, 2 * count - lanes)


class Picks(NamedTuple):
    """One tap for each output, so `low` and `high` are one array. With no arithmetic, any bits come through."""

    low: Pointer
    high: Pointer

    @compiled
    def blend(self, low: Pointer, high: Pointer, i: int, out: Pointer, length: int) -> None:
        lanes = lanes_of(low)
        whole = length & -lanes
        for at in range(0, whole, lanes):
            store(out, at, load(low, at))
        if whole < length:
            store(out, whole, load(low, whole, length - whole), length - whole)

    @compiled
    def make_line(self, lines: Pointer, step: int, i: int, out: Pointer, length: int) -> None:
        line = lines + self.low[i] * step
        self.blend(line, line, i, out, length)

    @compiled
    def make_row(self, source: Pointer, inputs: int, out: Pointer) -> None:
        """An exactly doubled row."""
        lanes = lanes_of(source)
        for at in range(0, inputs, lanes):
            count = inputs - at
            values = load(source, at, count)
            first, second = interleave(values, values)
            store(out, 2 * at, first, 2 * count)
            store(out, 2 * at + lanes, second, 2 * count - lanes)


class Runs(NamedTuple):
    """An axis's `Taps`, over so many `inputs`. The sum for line i starts at `bias[i]`."""

    first: Pointer
    start: Pointer
    weight: Pointer
    bias: Pointer
    inputs: int

    @compiled
    def taps_of(self, i: int) -> tuple[Pointer, int]:
        """The weights of the lines that contribute to line i, and how many they are."""
        return self.weight + self.start[i], self.start[i + 1] - self.start[i]

    @compiled
    def after(self, line: int) -> int:
        return line + 1

    @compiled
    def make_line(self, lines: Pointer, step: int, i: int, out: Pointer, length: int) -> None:
        self.add_lines(lines, step, self.first[i], i, (0, self.start[i + 1] - self.start[i]), out, length)

    @compiled
    def add_lines(
        self, lines: Pointer, step: int, first: int, i: int, taps: tuple[int, int], out: Pointer, length: int
    ) -> int:
        """Some of the sum for line i: its `taps` from the one up to the other, which begin with line `first`.

        Unless they are its first taps, `out` holds the sum so far. It gives the line that comes next.
        """
        lanes, weights, bias = lanes_of(out), self.weight + self.start[i], splat(out, self.bias[i])
        (begin, end), number = taps, first
        # Four sums at once hide the latency of each.
        whole = length & (-4 * lanes)
        for at in range(0, whole, 4 * lanes):
            a, b, c, d = load_each(out + at, lanes, 4) if begin else (bias, bias, bias, bias)
            number = first
            for k in range(begin, end):
                line, weight = lines + (number * step + at), weights[k]
                a = fma(weight, converted(load(line, 0), out), a)
                b = fma(weight, converted(load(line, lanes), out), b)
                c = fma(weight, converted(load(line, 2 * lanes), out), c)
                d = fma(weight, converted(load(line, 3 * lanes), out), d)
                number = self.after(number)
            store_each(out + at, lanes, (a, b, c, d))
        for at in range(whole, length, lanes):
            total, number = load(out, at, length - at) if begin else bias, first
            for k in range(begin, end):
                total = fma(weights[k], converted(load(lines, number * step + at, length - at), out), total)
                number = self.after(number)
            store(out, at, total, length - at)
        return number

    @compiled
    def make_row(self, source: Pointer, inputs: int, out: Pointer) -> None:
        """The transpose of `Pairs.make_row`, with the same spare elements."""
        outputs = inputs >> 1
        source[-1], source[inputs] = source[0], source[inputs - 1]
        for at in range(0, outputs, lanes_of(source)):
            pair, count = source + 2 * at, outputs - at
            outer = fma(0.25, load_even(pair, -1, count), load_even(pair, 2, count) * 0.25)
            store(out, at, fma(0.75, load_even(pair, 0, count), fma(0.75, load_even(pair, 1, count), outer)), count)


class WrappingRuns(Runs):
    """For taps that may go on from the last input to the first."""

    @compiled
    def after(self, line: int) -> int:
        return 0 if line + 1 == self.inputs else line + 1
