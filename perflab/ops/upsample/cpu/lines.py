"""Resampling along one axis, on whole lines at a time: a line is `length` contiguous elements."""

from typing import Any

from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.types import Pointer
from perflab.backends.cpu.vectors import fma, interleave, lanes_of, load, load_even, splat, store


def blend(low: Pointer, high: Pointer, table: Any, i: int, out: Pointer, length: int) -> None:
    """Output line i from its two neighbours."""
    lanes, low_weight, high_weight = lanes_of(low), table.low_weight[i], table.high_weight[i]
    whole = length & -lanes
    for at in range(0, whole, lanes):
        store(out, at, fma(low_weight, load(low, at), load(high, at) * high_weight))
    if whole < length:
        count = length - whole
        store(out, whole, fma(low_weight, load(low, whole, count), load(high, whole, count) * high_weight), count)


def taps_of(table: Any, i: int) -> tuple[Pointer, int]:
    """The weights of the lines that contribute to input line i, and how many they are."""
    return table.weight + table.start[i], table.start[i + 1] - table.start[i]


def collect(lines: Pointer, step: int, table: Any, i: int, out: Pointer, length: int) -> None:
    """Input line i from its contributors, which start at `lines` and lie `step` apart."""
    lanes, (weights, taps) = lanes_of(out), taps_of(table, i)
    # Four sums at once hide the latency of each.
    whole = length & (-4 * lanes)
    for at in range(0, whole, 4 * lanes):
        a = b = c = d = splat(out, 0.0)
        for k in range(taps):
            line, weight = lines + (k * step + at), weights[k]
            a, b = fma(weight, load(line, 0), a), fma(weight, load(line, lanes), b)
            c, d = fma(weight, load(line, 2 * lanes), c), fma(weight, load(line, 3 * lanes), d)
        for part, total in enumerate((a, b, c, d)):
            store(out, at + part * lanes, total)
    for at in range(whole, length, lanes):
        total = splat(out, 0.0)
        for k in range(taps):
            total = fma(weights[k], load(lines, k * step + at, length - at), total)
        store(out, at, total, length - at)


# The passes along the width, as methods of a separable `kernel`. Its `WidthPass` says how the lines lie.


@compiled
def blend_across(kernel: Any, source: Pointer, out: Pointer, length: int) -> None:
    table, step = kernel.tables.width, kernel.across.step
    for i in range(kernel.across.outputs):
        blend(source + table.low[i] * step, source + table.high[i] * step, table, i, out + i * step, length)


@compiled
def collect_across(kernel: Any, source: Pointer, out: Pointer, length: int) -> None:
    table, step = kernel.tables.width, kernel.across.step
    for i in range(kernel.across.outputs):
        collect(source + table.first[i] * step, step, table, i, out + i * step, length)


# With exact doubling the weights are 1/4 and 3/4 throughout, so a row needs shuffles and no table. These two
# take single elements for lines, and use one spare element on each side of the source to repeat its ends.


@compiled
def double_across(kernel: Any, source: Pointer, out: Pointer, length: int) -> None:
    lanes, inputs = lanes_of(source), kernel.across.inputs
    source[-1], source[inputs] = source[0], source[inputs - 1]
    for at in range(0, inputs, lanes):
        count = inputs - at
        middle = load(source, at, count) * 0.75
        first, second = interleave(
            fma(0.25, load(source, at - 1, count), middle), fma(0.25, load(source, at + 1, count), middle)
        )
        store(out, 2 * at, first, 2 * count)
        store(out, 2 * at + lanes, second, 2 * count - lanes)


@compiled
def halve_across(kernel: Any, source: Pointer, out: Pointer, length: int) -> None:
    inputs, outputs = kernel.across.inputs, kernel.across.outputs
    source[-1], source[inputs] = source[0], source[inputs - 1]
    for at in range(0, outputs, lanes_of(source)):
        pair, count = source + 2 * at, outputs - at
        outer = fma(0.25, load_even(pair, -1, count), load_even(pair, 2, count) * 0.25)
        store(out, at, fma(0.75, load_even(pair, 0, count), fma(0.75, load_even(pair, 1, count), outer)), count)
