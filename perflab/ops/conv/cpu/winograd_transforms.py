"""Winograd's transforms along one axis, on vectors of channels.

F(m, 3) gets m outputs of a three-tap filter from m + 2 products, by evaluating polynomials at m + 2 points.
F(2, 3) uses 0, +-1 and infinity. F(4, 3) uses 0, +-A, +-B and infinity. The textbook's A = 1 and B = 2
give constants up to 8 and twice the rounding error of these, which are also exact in binary.

At stride 2 the outer taps see only even inputs, as a two-tap filter, and the middle tap only odd ones. F(2, 2) on the
first brings two outputs down from six products to five.
"""

from collections.abc import Callable
from typing import NamedTuple

from perflab.backends.cpu.types import Pointer, Vector
from perflab.backends.cpu.vectors import fma, load, store

A, B = 0.625, 1.5
A2, B2 = A * A, B * B
# The Lagrange denominators, which the weights absorb.
AT_0, AT_A, AT_B = 1 / (A2 * B2), 1 / (2 * A2 * (A2 - B2)), 1 / (2 * B2 * (B2 - A2))


def inputs_f2(d: Pointer, step: int, out: Pointer, out_step: int) -> None:
    d0, d1, d2, d3 = load(d, 0), load(d, step), load(d, 2 * step), load(d, 3 * step)
    store(out, 0, d0 - d2)
    store(out, out_step, d1 + d2)
    store(out, 2 * out_step, d2 - d1)
    store(out, 3 * out_step, d3 - d1)


def weights_f2(g: Pointer, step: int, out: Pointer, out_step: int) -> None:
    g0, g1, g2 = load(g, 0), load(g, step), load(g, 2 * step)
    store(out, 0, g0)
    store(out, out_step, (g0 + g2 + g1) * 0.5)
    store(out, 2 * out_step, (g0 + g2 - g1) * 0.5)
    store(out, 3 * out_step, g2)


def outputs_f2(m: Pointer, step: int) -> tuple[Vector, ...]:
    m1, m2 = load(m, step), load(m, 2 * step)
    return load(m, 0) + (m1 + m2), (m1 - m2) + load(m, 3 * step)


def inputs_f4(d: Pointer, step: int, out: Pointer, out_step: int) -> None:
    d0, d1, d2 = load(d, 0), load(d, step), load(d, 2 * step)
    d3, d4, d5 = load(d, 3 * step), load(d, 4 * step), load(d, 5 * step)
    even_a, odd_a = fma(-B2, d2, d4), fma(-B2, d1, d3)
    even_b, odd_b = fma(-A2, d2, d4), fma(-A2, d1, d3)
    store(out, 0, fma(-B2, fma(-A2, d0, d2), even_b))
    store(out, out_step, fma(A, odd_a, even_a))
    store(out, 2 * out_step, fma(-A, odd_a, even_a))
    store(out, 3 * out_step, fma(B, odd_b, even_b))
    store(out, 4 * out_step, fma(-B, odd_b, even_b))
    store(out, 5 * out_step, fma(-B2, odd_b, fma(-A2, d3, d5)))


def weights_f4(g: Pointer, step: int, out: Pointer, out_step: int) -> None:
    g0, g1, g2 = load(g, 0), load(g, step), load(g, 2 * step)
    even_a, even_b = fma(A2, g2, g0), fma(B2, g2, g0)
    store(out, 0, g0 * AT_0)
    store(out, out_step, fma(A, g1, even_a) * AT_A)
    store(out, 2 * out_step, fma(-A, g1, even_a) * AT_A)
    store(out, 3 * out_step, fma(B, g1, even_b) * AT_B)
    store(out, 4 * out_step, fma(-B, g1, even_b) * AT_B)
    store(out, 5 * out_step, g2)


def outputs_f4(m: Pointer, step: int) -> tuple[Vector, ...]:
    m1, m2, m3, m4 = load(m, step), load(m, 2 * step), load(m, 3 * step), load(m, 4 * step)
    even_a, odd_a, even_b, odd_b = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    return (
        load(m, 0) + (even_a + even_b),
        fma(A, odd_a, odd_b * B),
        fma(A2, even_a, even_b * B2),
        fma(A2 * A, odd_a, fma(B2 * B, odd_b, load(m, 5 * step))),
    )


def inputs_strided(d: Pointer, step: int, out: Pointer, out_step: int) -> None:
    shared = load(d, 2 * step)
    store(out, 0, load(d, 0) - shared)
    store(out, out_step, load(d, step))
    store(out, 2 * out_step, shared)
    store(out, 3 * out_step, load(d, 3 * step))
    store(out, 4 * out_step, load(d, 4 * step) - shared)


def weights_strided(g: Pointer, step: int, out: Pointer, out_step: int) -> None:
    g0, g1, g2 = load(g, 0), load(g, step), load(g, 2 * step)
    store(out, 0, g0)
    store(out, out_step, g1)
    store(out, 2 * out_step, g0 + g2)
    store(out, 3 * out_step, g1)
    store(out, 4 * out_step, g2)


def outputs_strided(m: Pointer, step: int) -> tuple[Vector, ...]:
    shared = load(m, 2 * step)
    return load(m, 0) + shared + load(m, step), load(m, 4 * step) + shared + load(m, 3 * step)


def unchanged(d: Pointer, step: int, out: Pointer, out_step: int) -> None:
    store(out, 0, load(d, 0))


def only_output(m: Pointer, step: int) -> tuple[Vector, ...]:
    return (load(m, 0),)


class Transforms(NamedTuple):
    """`side` outputs of a filter with so many `taps` come from `points` inputs."""

    side: int
    taps: int
    inputs: Callable[[Pointer, int, Pointer, int], None]
    weights: Callable[[Pointer, int, Pointer, int], None]
    outputs: Callable[[Pointer, int], tuple[Vector, ...]]
    stride: int = 1

    @property
    def points(self) -> int:
        return (self.side - 1) * self.stride + self.taps

    def probes(self, taps: int) -> list[int]:
        """The fewest of a square's inputs such that each output's window of so many taps holds one."""
        return [min(first + taps - 1, self.side - 1) * self.stride for first in range(0, self.side, taps)]


F2 = Transforms(2, 3, inputs_f2, weights_f2, outputs_f2)
F4 = Transforms(4, 3, inputs_f4, weights_f4, outputs_f4)
STRIDED = Transforms(2, 3, inputs_strided, weights_strided, outputs_strided, stride=2)
# For an axis along which the filter has one tap.
PLAIN = Transforms(1, 1, unchanged, unchanged, only_output)
