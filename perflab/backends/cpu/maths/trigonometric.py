"""Sine, cosine, tangent and their inverses."""

import math

from perflab.backends.cpu.maths.constants import ARCSIN, ARCTAN, COS, HALF_PI, ROUNDER, SIN
from perflab.backends.cpu.maths.primitives import (
    bits_of,
    by_type,
    copysign,
    filled,
    from_c_library,
    fused,
    polynomial,
    sqrt,
    where,
)
from perflab.backends.cpu.types import Vector
from perflab.backends.cpu.vectors import any_lane

__all__ = ["arccos", "arcsin", "arctan", "arctan2", "cos", "sin", "tan"]

# Three floats of pi / 2 reduce an angle accurately up to here. Larger ones are rare, and go to the C library.
REDUCIBLE = 1e5, 1e11
_library_sin, _library_cos, _library_tan = map(from_c_library, ("sin", "cos", "tan"))


def _quarter_turns(x: Vector) -> tuple[Vector, Vector, Vector]:
    """sin(r), cos(r) and the low bits of n, with x = r + n * pi / 2."""
    shifted, half_pi = fused(x, 2 / math.pi, by_type(x, ROUNDER)), by_type(x, HALF_PI)
    n = shifted - by_type(x, ROUNDER)
    r = fused(n, -half_pi[2], fused(n, -half_pi[1], fused(n, -half_pi[0], x)))
    sine = where(x == 0, x, fused(r * (r * r), polynomial(r * r, SIN), r))
    return sine, fused(r * r, polynomial(r * r, COS), 1), bits_of(shifted)


def _turned(sine: Vector, cosine: Vector, n: Vector) -> Vector:
    value = where((n & 1) == 0, sine, cosine)
    return where((n & 2) == 0, value, -value)


def sin(x: Vector) -> Vector:
    sine, cosine, n = _quarter_turns(x)
    result, huge = _turned(sine, cosine, n), abs(x) > by_type(x, REDUCIBLE)
    return where(huge, _library_sin(x), result) if any_lane(huge) else result


def cos(x: Vector) -> Vector:
    sine, cosine, n = _quarter_turns(x)
    result, huge = _turned(sine, cosine, n + 1), abs(x) > by_type(x, REDUCIBLE)
    return where(huge, _library_cos(x), result) if any_lane(huge) else result


def tan(x: Vector) -> Vector:
    sine, cosine, n = _quarter_turns(x)
    even, huge = (n & 1) == 0, abs(x) > by_type(x, REDUCIBLE)
    result = where(even, sine, -cosine) / where(even, cosine, sine)
    return where(huge, _library_tan(x), result) if any_lane(huge) else result


def arctan(x: Vector) -> Vector:
    """Turning back by a quarter or an eighth of a circle brings the tangent within 1/2."""
    a, half_pi = abs(x), by_type(x, HALF_PI)
    t = where(a > 2, -1.0, where(a > 0.5, a - 1, a)) / where(a > 2, a, where(a > 0.5, a + 1, 1.0))
    turns = where(a > 2, 1.0, where(a > 0.5, 0.5, filled(x, 0.0)))
    small = t + fused(t * (t * t), polynomial(t * t, ARCTAN), turns * half_pi[1])
    return copysign(fused(turns, half_pi[0], small), x)


def arctan2(y: Vector, x: Vector) -> Vector:
    a, b, half_pi = abs(y), abs(x), by_type(x, HALF_PI)
    angle = arctan(where(a == b, where(a == 0, a, 1.0), a / b))
    return copysign(where(bits_of(x) < 0, 2 * half_pi[0] - (angle - 2 * half_pi[1]), angle), y)


def _arcsin_folded(a: Vector) -> Vector:
    """arcsin(a) up to 1/2. Above that, where the slope grows without bound, half of arccos(a)."""
    square = where(a > 0.5, (1 - a) * 0.5, a * a)
    t = where(a > 0.5, sqrt(square), a)
    return fused(t * square, polynomial(square, ARCSIN), t)


def arcsin(x: Vector) -> Vector:
    angle, half_pi = _arcsin_folded(abs(x)), by_type(x, HALF_PI)
    return copysign(where(abs(x) > 0.5, fused(-2, angle, half_pi[0]) + half_pi[1], angle), x)


def arccos(x: Vector) -> Vector:
    angle, half_pi = _arcsin_folded(abs(x)), by_type(x, HALF_PI)
    outer = 2 * where(x > 0, angle, half_pi[0] - (angle - half_pi[1]))
    return where(abs(x) > 0.5, outer, half_pi[0] - (copysign(angle, x) - half_pi[1]))
