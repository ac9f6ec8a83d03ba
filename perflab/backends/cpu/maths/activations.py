"""torch's activations, each as one function. An epilogue runs these on every output, so each instruction counts.

Built from `exp`, `erf` and `tanh` they would pay for digits that their results do not keep. In float32 each is within
three units in the last place of its argument, which is how torch's own round. Infinities and NaN give what the defining
formulas do: minus infinity, times a factor of zero, is NaN.
"""

import math

from perflab.backends.cpu.maths.constants import EXP2_SHORT, EXP_SHORT, LN2, LOG2_TAIL
from perflab.backends.cpu.maths.exponential import LOG2_E, exp, ndtr, whole_and_power
from perflab.backends.cpu.maths.primitives import by_type, filled, polynomial, where
from perflab.backends.cpu.types import Vector
from perflab.backends.cpu.vectors import clamp, fma

__all__ = ["gelu", "gelu_tanh", "hardswish", "mish", "silu"]

# In float32, 2 to this power and e to this exponent are taken as 0.
LEAST_POWER, LEAST_EXPONENT = -127.0, -88.0
# e to this exponent is taken as infinite, in float32 and in float64.
GREATEST_EXPONENT = 88.7, 710.0
# Beyond this, tanh(softplus(x)) rounds to 1 in either type.
MISH_END = 20.0
# tanh(u) + 1 is 2 / (1 + exp(-2 u)), and -2 u is x * (LINEAR + CUBIC * x^2).
LINEAR = -2 * math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR
EVEN_TERMS, ODD_TERMS = (tuple(terms[first::2] for terms in LOG2_TAIL) for first in (0, 1))


def _is_float64(x: Vector) -> bool:
    return by_type(x, (False, True))


def _exp_factors(x: Vector, greatest: float) -> tuple[Vector, Vector]:
    """Two whose product is exp(min(x, greatest)). In float32 it is 0 in place of a subnormal number."""
    if _is_float64(x):
        return exp(where(x > greatest, greatest, x)), filled(x, 1.0)
    x = clamp(x, filled(x, LEAST_EXPONENT), filled(x, greatest))
    whole, power = whole_and_power(x, LOG2_E, 0)
    return polynomial(fma(whole, -by_type(x, LN2)[0], x), EXP_SHORT), power


def exp_of_negative(x: Vector) -> Vector:
    """A softmax's weight, for x up to 0. Subnormal weights would slow the products that they go into."""
    near_one, power = _exp_factors(x, math.inf)
    return near_one * power


def _one_plus_exp(x: Vector) -> Vector:
    near_one, power = _exp_factors(x, by_type(x, GREATEST_EXPONENT))
    return fma(near_one, power, filled(x, 1.0))


def silu(x: Vector) -> Vector:
    return x / _one_plus_exp(-x)


def gelu_tanh(x: Vector) -> Vector:
    return x / _one_plus_exp(x * fma(x * x, CUBIC, filled(x, LINEAR)))


def gelu(x: Vector) -> Vector:
    """The logarithm of the normal tail is nearly a parabola, so a short polynomial covers all of it."""
    if _is_float64(x):
        return x * ndtr(x)
    # The even and the odd terms are two short chains, where one long one would keep the processor waiting.
    logarithm = fma(polynomial(x * x, ODD_TERMS), abs(x), polynomial(x * x, EVEN_TERMS))
    logarithm = max(logarithm, filled(x, LEAST_POWER))
    whole, power = whole_and_power(logarithm, 1.0, 0)
    tail = polynomial(logarithm - whole, EXP2_SHORT) * power
    return x * where(x > 0, 1 - tail, tail)


def mish(x: Vector) -> Vector:
    """With e = exp(x), tanh(log(1 + e)) is n / (n + 2) for n = e (e + 2)."""
    near_one, power = _exp_factors(x, MISH_END)
    grown = near_one * power
    top = grown * (grown + 2)
    return x * (top / (top + 2))


def hardswish(x: Vector) -> Vector:
    return x * clamp(x + 3, filled(x, 0.0), filled(x, 6.0)) * (1 / 6)
