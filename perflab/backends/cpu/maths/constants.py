"""The numbers behind the transcendental functions, derived here in 60-digit arithmetic.

Each is a pair: for float32, then for float64. A polynomial interpolates its function at Chebyshev nodes,
which comes within a bit of the best possible, and has just enough terms for its type.
"""

import math
from collections.abc import Callable
from decimal import Context, Decimal, localcontext
from math import comb, factorial
from typing import Any

import numpy as np

_PRECISE = Context(prec=60)
_PI = Decimal("3.14159265358979323846264338327950288419716939937510582097494")


def _series(coefficient: Callable[[int], tuple[int, int]], terms: int = 60) -> Callable[[Decimal], Decimal]:
    """The function whose k-th Taylor coefficient is the fraction `coefficient(k)`."""
    with localcontext(_PRECISE):
        coefficients = [Decimal(top) / bottom for top, bottom in map(coefficient, reversed(range(terms)))]

    def total(x: Decimal) -> Decimal:
        value = Decimal(0)
        for term in coefficients:
            value = value * x + term
        return value

    return total


def _interpolated(function: Callable[[Decimal], Decimal], low: float, high: float, terms: int) -> tuple[float, ...]:
    with localcontext(_PRECISE):
        angles = (math.pi * (n + 0.5) / terms for n in range(terms))
        nodes = [Decimal((low + high) / 2 + (high - low) / 2 * math.cos(angle)) for angle in angles]
        differences = [function(node) for node in nodes]
        for order in range(1, terms):
            for n in reversed(range(order, terms)):
                differences[n] = (differences[n] - differences[n - 1]) / (nodes[n] - nodes[n - order])
        # From Newton's form to plain powers.
        powers: list[Any] = []
        for node, difference in zip(reversed(nodes), reversed(differences), strict=True):
            powers = [a - node * b for a, b in zip([difference, *powers], [*powers, 0], strict=True)]
    return tuple(map(float, powers))


def _polynomials(function: Callable[[Decimal], Decimal], low: float, high: float, *terms: int) -> tuple[Any, ...]:
    return tuple(_interpolated(function, low, high, count) for count in terms)


def _pieces(value: Decimal) -> tuple[tuple[float, ...], ...]:
    """Three floats, largest first, whose sum is `value` to three times the type's precision."""
    pairs = []
    for kind in (np.float32, np.float64):
        pieces: list[float] = []
        for _ in range(3):
            with localcontext(_PRECISE):
                pieces.append(float(kind(float(value - sum(map(Decimal, pieces))))))
        pairs.append(tuple(pieces))
    return tuple(pairs)


LN2 = _pieces(_PRECISE.ln(2))
HALF_PI = _pieces(_PRECISE.divide(_PI, 2))
MANTISSA_BITS, EXPONENT_BIAS = (23, 52), (127, 1023)
# Adding this rounds a small number to an integer, and leaves that integer in the low bits.
ROUNDER = 1.5 * 2.0**23, 1.5 * 2.0**52
LEAST_NORMAL = 2.0**-126, 2.0**-1022

# exp(r) = 1 + r + r^2 P(r)
EXP = _polynomials(_series(lambda k: (1, factorial(k + 2))), -0.35, 0.35, 5, 11)
# log((1 + s) / (1 - s)) = 2 s + s^3 P(s^2)
LOG = _polynomials(_series(lambda k: (2, 2 * k + 3)), 0, 0.0295, 3, 7)
# sin(r) = r + r^3 P(r^2), and cos(r) = 1 + r^2 P(r^2)
SIN = _polynomials(_series(lambda k: (-((-1) ** k), factorial(2 * k + 3))), 0, 0.64, 4, 7)
COS = _polynomials(_series(lambda k: (-((-1) ** k), factorial(2 * k + 2))), 0, 0.64, 4, 7)
# arctan(t) = t + t^3 P(t^2), and arcsin likewise
ARCTAN = _polynomials(_series(lambda k: (-((-1) ** k), 2 * k + 3)), 0, 0.25, 6, 13)
ARCSIN = _polynomials(_series(lambda k: (comb(2 * k + 2, k + 1), 4 ** (k + 1) * (2 * k + 3))), 0, 0.25, 6, 13)

_erf_series = _series(lambda k: ((-1) ** k, factorial(k) * (2 * k + 1)), 200)
ERF_CENTRE = 0.5


def _erf_over_x(square: Decimal) -> Decimal:
    return 2 / _PI.sqrt() * _erf_series(square)


def _scaled_erfc(offset: Decimal) -> Decimal:
    x = 1 / (offset + Decimal(ERF_CENTRE))
    return (1 - x * _erf_over_x(x * x)) * (x * x).exp()


# Below 1, erf(x) = x + x P(x^2). Above it, erf(x) = 1 - exp(-x^2) P(1 / x - ERF_CENTRE), up to where it rounds to 1.
ERF_NEAR = _polynomials(lambda square: _erf_over_x(square) - 1, 0, 1, 7, 13)
ERF_FAR = _polynomials(_scaled_erfc, 1 / 6 - ERF_CENTRE, 1 - ERF_CENTRE, 9, 24)

ERFC_PIVOT, ERFC_END = 4, 27.4


def _flattened_erfc(ratio: Decimal) -> Decimal:
    """By Laplace's continued fraction, where the series would cancel."""
    x = fraction = ERFC_PIVOT * (1 + ratio) / (1 - ratio)
    if x < ERFC_PIVOT:
        return (1 + 2 * x) * (1 - x * _erf_over_x(x * x)) * (x * x).exp() - 1
    for k in range(100, 0, -1):
        fraction = x + k / (2 * fraction)
    return (1 + 2 * x) / (fraction * _PI.sqrt()) - 1


# From 0 to where it rounds to 0, erfc(x) = exp(-x^2) (1 + P((x - ERFC_PIVOT) / (x + ERFC_PIVOT))) / (1 + 2 x).
ERFC = _polynomials(_flattened_erfc, -1, (ERFC_END - ERFC_PIVOT) / (ERFC_END + ERFC_PIVOT), 11, 23)


def _log2_of_tail(x: Decimal) -> Decimal:
    """That of the normal distribution beyond x, plus 1, over x."""
    half_square = x * x / 2
    return (1 - half_square.sqrt() * _erf_over_x(half_square)).ln() / Decimal(2).ln() / x


def _exp_after_one(base: float) -> tuple[float, ...]:
    """Of base^r, for r within half a doubling of 0. It is exactly 1 at 0."""
    scale = math.log(base)
    terms = _interpolated(_series(lambda k: (1, factorial(k + 1))), -0.347, 0.347, 5)
    return 1.0, *(term * scale**power for power, term in enumerate(terms, 1))


# The activations use these in float32 alone. The first two have a term fewer than EXP, and are within 2e-7.
EXP_SHORT, EXP2_SHORT = (_exp_after_one(math.e),) * 2, (_exp_after_one(2),) * 2
# The normal tail beyond x is 2^P(x), to within 2e-8. Past the nodes the tail shrinks faster than P strays, and P falls
# for ever.
LOG2_TAIL = ((-1.0, *_interpolated(_log2_of_tail, 0, 3.1, 8)),) * 2
