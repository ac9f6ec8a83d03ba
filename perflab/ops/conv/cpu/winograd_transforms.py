"""Winograd's transforms along one axis, on vectors of channels.

F(m, 3) gets m outputs of a three-tap filter from m + 2 multiplications, by evaluating polynomials at m + 2 points.
F(2, 3) uses 0, +-1 and infinity. F(4, 3) uses 0, +-A, +-B and infinity. The textbook's A = 1 and B = 2
give constants up to 8 and twice the rounding error of these, which are also exact in binary.

At stride 2 the outer taps see only even inputs, as a two-tap filter, and the middle tap only odd ones. F(2, 2) on the
first brings two outputs down from six multiplications to five.
"""

from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cpu.records import Record, compiled
from perflab.backends.cpu.types import Pointer, Vector, Vectors
from perflab.backends.cpu.vectors import fma, load_each
from perflab.core.layout import ceil_divide
from perflab.ops.conv.problem import ConvProblem

A, B = 0.625, 1.5
A2, B2 = A * A, B * B
# The Lagrange denominators, which the weights absorb.
AT_0, AT_A, AT_B = 1 / (A2 * B2), 1 / (2 * A2 * (A2 - B2)), 1 / (2 * B2 * (B2 - A2))
# F(4, 3)'s `input_weights`.
WEIGHT_0, WEIGHT_A, WEIGHT_B = AT_0**2, AT_A**2 * (1 + A2 + A2**2), AT_B**2 * (1 + B2 + B2**2) * B2**3


class Axis(Record):
    """`side` outputs of a filter with so many `taps` come from `points` inputs. As it stands, this is the axis along
    which a filter has one tap. Each transform reads vectors that lie `step` apart.

    A longer filter is cut into `pieces`, the last filled up with zeros. Each piece sees the input shifted, and counts
    as further channels. Under a dilation of d, outputs that are d apart form a plain conv of their own, so d squares
    interleave to cover a `run` of outputs.

    For the bounds on rounding, two matrices state the transforms of the weights and of the outputs again.
    """

    side = taps = points = stride = 1
    weight_matrix = output_matrix = np.eye(1)

    def __init__(self, length: int, dilation: int) -> None:
        self.length, self.pieces, self.dilation = length, ceil_divide(length, self.taps), dilation if length > 1 else 1
        self.run = self.side * self.dilation

    @compiled
    def squares(self, outputs: int) -> int:
        return outputs // self.run * self.dilation + min(outputs % self.run, self.dilation)

    @compiled
    def origin(self, square: Any) -> Any:
        """A square's first output."""
        return square // self.dilation * self.run + square % self.dilation

    @compiled
    def window(self, outputs: int) -> int:
        reach = (self.points + (self.pieces - 1) * self.taps - 1) * self.dilation + 1
        return self.origin(self.squares(outputs) - 1) * self.stride + reach

    @compiled
    def inputs(self, d: Pointer, step: int) -> Vectors:
        return load_each(d, step, 1)

    load = weights = outputs = inputs

    @compiled
    def energies(self, squares: Vectors) -> Vectors:
        """From the `squares` of the points: for each output, the sum of the squares of its terms."""
        return squares

    @compiled
    def input_energy(self, squares: Vectors) -> Vector:
        """The sum of the `squares` of the transformed inputs, each times its `input_weights`."""
        return squares[0]

    def sum_weights(self) -> np.ndarray:
        """The square of the most that each point adds to an output."""
        return (self.output_matrix**2).max(0)

    def input_weights(self) -> np.ndarray:
        """Each of the `sum_weights`, times the square of the most that taps of norm 1 can put at that point."""
        return self.sum_weights() * (self.weight_matrix**2).sum(1)

    def shares(self) -> np.ndarray:
        """Each output's terms have a norm of at most this share of the root of the `input_energy`."""
        return np.sqrt(self.output_matrix**2 / self.sum_weights()).max(1)


class F2(Axis):
    side, taps, points = 2, 3, 4
    weight_matrix = np.array([(1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)])
    output_matrix = np.array([(1, 1, 1, 0), (0, 1, -1, 1)])

    @compiled
    def load(self, m: Pointer, step: int) -> Vectors:
        return load_each(m, step, 4)

    @compiled
    def inputs(self, d: Pointer, step: int) -> Vectors:
        d0, d1, d2, d3 = load_each(d, step, 4)
        return d0 - d2, d1 + d2, d2 - d1, d3 - d1

    @compiled
    def weights(self, g: Pointer, step: int) -> Vectors:
        g0, g1, g2 = load_each(g, step, 3)
        return g0, (g0 + g2 + g1) * 0.5, (g0 + g2 - g1) * 0.5, g2

    @compiled
    def outputs(self, m: Pointer, step: int) -> Vectors:
        m0, m1, m2, m3 = load_each(m, step, 4)
        return m0 + (m1 + m2), (m1 - m2) + m3

    @compiled
    def energies(self, squares: Vectors) -> Vectors:
        s0, s1, s2, s3 = squares
        return s0 + (s1 + s2), (s1 + s2) + s3

    @compiled
    def input_energy(self, squares: Vectors) -> Vector:
        s0, s1, s2, s3 = squares
        return fma(0.75, s1 + s2, s0 + s3)


class F4(Axis):
    side, taps, points = 4, 3, 6
    _powers = np.vander((0, A, -A, B, -B), 4, increasing=True)
    weight_matrix = np.vstack([_powers[:, :3] * np.c_[[AT_0, AT_A, AT_A, AT_B, AT_B]], (0, 0, 1)])
    output_matrix = np.vstack([_powers, (0, 0, 0, 1)]).T

    @compiled
    def load(self, m: Pointer, step: int) -> Vectors:
        return load_each(m, step, 6)

    @compiled
    def inputs(self, d: Pointer, step: int) -> Vectors:
        d0, d1, d2, d3, d4, d5 = load_each(d, step, 6)
        even_a, odd_a, even_b, odd_b = fma(-B2, d2, d4), fma(-B2, d1, d3), fma(-A2, d2, d4), fma(-A2, d1, d3)
        first, last = fma(-B2, fma(-A2, d0, d2), even_b), fma(-B2, odd_b, fma(-A2, d3, d5))
        return first, fma(A, odd_a, even_a), fma(-A, odd_a, even_a), fma(B, odd_b, even_b), fma(-B, odd_b, even_b), last

    @compiled
    def weights(self, g: Pointer, step: int) -> Vectors:
        g0, g1, g2 = load_each(g, step, 3)
        even_a, even_b = fma(A2, g2, g0), fma(B2, g2, g0)
        plus_a, minus_a = fma(A, g1, even_a), fma(-A, g1, even_a)
        plus_b, minus_b = fma(B, g1, even_b), fma(-B, g1, even_b)
        return g0 * AT_0, plus_a * AT_A, minus_a * AT_A, plus_b * AT_B, minus_b * AT_B, g2

    @compiled
    def outputs(self, m: Pointer, step: int) -> Vectors:
        m0, m1, m2, m3, m4, m5 = load_each(m, step, 6)
        even_a, odd_a, even_b, odd_b = m1 + m2, m1 - m2, m3 + m4, m3 - m4
        last = fma(A2 * A, odd_a, fma(B2 * B, odd_b, m5))
        return m0 + (even_a + even_b), fma(A, odd_a, odd_b * B), fma(A2, even_a, even_b * B2), last

    @compiled
    def energies(self, squares: Vectors) -> Vectors:
        s0, s1, s2, s3, s4, s5 = squares
        a, b = s1 + s2, s3 + s4
        last = fma(A2 * A2 * A2, a, fma(B2 * B2 * B2, b, s5))
        return s0 + (a + b), fma(A2, a, b * B2), fma(A2 * A2, a, b * (B2 * B2)), last

    @compiled
    def input_energy(self, squares: Vectors) -> Vector:
        s0, s1, s2, s3, s4, s5 = squares
        return fma(WEIGHT_0, s0, fma(WEIGHT_A, s1 + s2, fma(WEIGHT_B, s3 + s4, s5)))


class Strided(Axis):
    side, taps, points, stride = 2, 3, 5, 2
    weight_matrix = np.array([(1, 0, 0), (0, 1, 0), (1, 0, 1), (0, 1, 0), (0, 0, 1)])
    output_matrix = np.array([(1, 1, 1, 0, 0), (0, 0, 1, 1, 1)])

    @compiled
    def load(self, m: Pointer, step: int) -> Vectors:
        return load_each(m, step, 5)

    @compiled
    def inputs(self, d: Pointer, step: int) -> Vectors:
        d0, d1, d2, d3, d4 = load_each(d, step, 5)
        return d0 - d2, d1, d2, d3, d4 - d2

    @compiled
    def weights(self, g: Pointer, step: int) -> Vectors:
        g0, g1, g2 = load_each(g, step, 3)
        return g0, g1, g0 + g2, g1, g2

    @compiled
    def outputs(self, m: Pointer, step: int) -> Vectors:
        m0, m1, m2, m3, m4 = load_each(m, step, 5)
        return m0 + m2 + m1, m4 + m2 + m3

    @compiled
    def energies(self, squares: Vectors) -> Vectors:
        s0, s1, s2, s3, s4 = squares
        return s0 + s2 + s1, s4 + s2 + s3

    @compiled
    def input_energy(self, squares: Vectors) -> Vector:
        s0, s1, s2, s3, s4 = squares
        return fma(2, s2, (s0 + s1) + (s3 + s4))


class Transform(NamedTuple):
    """The transforms along both axes, which give a square so many `points`.

    A pixel's channels take `pixel` elements, which is whole vectors. At one point, a square has `square` elements: a
    pixel for each piece of the filter.
    """

    down: Axis
    across: Axis
    points: int
    pixel: int
    square: int

    @staticmethod
    def of(form: type[Axis], problem: ConvProblem, pixel: int) -> "Transform":
        axes = zip(problem.filter_size, problem.dilation, strict=True)
        down, across = (form(taps, dilation) if taps > 1 else Axis(taps, dilation) for taps, dilation in axes)
        return Transform(down, across, down.points * across.points, pixel, down.pieces * across.pieces * pixel)

    @compiled
    def squares(self, rows: int, columns: int) -> int:
        return self.down.squares(rows) * self.across.squares(columns)
