"""The functions whose results are NumPy's to the bit."""

import math
from operator import add, and_, eq, ge, gt, invert, le, lt, mul, ne, neg, or_, sub, truediv, xor

from perflab.backends.cpu.maths.primitives import (
    CASTS,
    bit_count_of,
    bits_of,
    cast_like,
    copysign,
    filled,
    floor,
    from_bits,
    where,
)
from perflab.backends.cpu.types import Vector
from perflab.backends.cpu.vectors import any_lane

subtract, multiply, divide, negative, absolute = sub, mul, truediv, neg, abs
less, less_equal, greater, greater_equal, equal, not_equal = lt, le, gt, ge, eq, ne
bitwise_and, bitwise_or, bitwise_xor = and_, or_, xor
_to_float32 = CASTS["to_float32"]

__all__ = [
    "absolute",
    "add",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "divide",
    "equal",
    "floor_divide",
    "floor_divide_integer",
    "fmax",
    "fmin",
    "fmod",
    "fmod_integer",
    "greater",
    "greater_equal",
    "heaviside",
    "invert",
    "isfinite",
    "isinf",
    "isnan",
    "left_shift",
    "less",
    "less_equal",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "not_equal",
    "power_integer",
    "reciprocal",
    "remainder",
    "remainder_integer",
    "right_shift",
    "sign",
    "signbit",
    "square",
    "subtract",
    "to_odd_float32",
]


def maximum(a: Vector, b: Vector) -> Vector:
    return where((a > b) | (a != a), a, b)


def minimum(a: Vector, b: Vector) -> Vector:
    return where((a < b) | (a != a), a, b)


def fmax(a: Vector, b: Vector) -> Vector:
    return where((a > b) | (b != b), a, b)


def fmin(a: Vector, b: Vector) -> Vector:
    return where((a < b) | (b != b), a, b)


def to_odd_float32(x: Vector) -> Vector:
    """Rounds to the neighbour whose last bit is set, so that rounding on to float16 cannot meet a false tie."""
    nearest = _to_float32(x)
    back, bits = cast_like(nearest, x), bits_of(nearest)
    return from_bits(where((back < x) | (back > x), where(abs(back) > abs(x), bits - 1, bits) | 1, bits))


def square(x: Vector) -> Vector:
    return x * x


def reciprocal(x: Vector) -> Vector:
    return 1 / x


def sign(x: Vector) -> Vector:
    return where(x > 0, 1, where(x < 0, -1, abs(x)))


def heaviside(x: Vector, at_zero: Vector) -> Vector:
    return where(x == 0, at_zero, where(x < 0, 0, where(x > 0, 1, x)))


def isnan(x: Vector) -> Vector:
    return x != x


def isinf(x: Vector) -> Vector:
    return abs(x) == math.inf


def isfinite(x: Vector) -> Vector:
    return abs(x) < math.inf


def signbit(x: Vector) -> Vector:
    return bits_of(x) < 0


def left_shift(a: Vector, count: Vector) -> Vector:
    return where((count < 0) | (count >= bit_count_of(a)), 0, a << count)


def right_shift(a: Vector, count: Vector) -> Vector:
    sign_fill = where(a < 0, -1, filled(a, 0))
    return where((count < 0) | (count >= bit_count_of(a)), sign_fill, a >> count)


def fmod(a: Vector, b: Vector) -> Vector:
    return a % b


def _crosses_zero(left_over: Vector, b: Vector) -> Vector:
    """Where a remainder with the dividend's sign must be moved to the divisor's."""
    return (left_over != 0) & ((left_over < 0) != (b < 0))


def remainder(a: Vector, b: Vector) -> Vector:
    left_over = a % b
    return where(left_over == 0, copysign(0.0, b), where(_crosses_zero(left_over, b), left_over + b, left_over))


def floor_divide(a: Vector, b: Vector) -> Vector:
    """Agrees with `remainder`, which `floor(a / b)` would not: 1 // 0.1 is 9."""
    left_over = a % b
    quotient = (a - left_over) / b
    quotient = where(_crosses_zero(left_over, b), quotient - 1, quotient)
    whole = floor(quotient)
    whole = where(quotient - whole > 0.5, whole + 1, whole)
    return where(b == 0, a / b, where(quotient == 0, copysign(0.0, a / b), whole))


def _safe_divisor(b: Vector) -> Vector:
    """The processor traps on 0, and on -1 with the least integer."""
    return where((b == 0) | ((b < 0) & (b == -1)), 1, b)


def fmod_integer(a: Vector, b: Vector) -> Vector:
    return a % _safe_divisor(b)


def remainder_integer(a: Vector, b: Vector) -> Vector:
    left_over = fmod_integer(a, b)
    return where(_crosses_zero(left_over, b), left_over + b, left_over)


def floor_divide_integer(a: Vector, b: Vector) -> Vector:
    divisor = _safe_divisor(b)
    quotient = a / divisor
    quotient = where(_crosses_zero(a - quotient * divisor, b), quotient - 1, quotient)
    return where(divisor != b, a * b, quotient)


def power_integer(base: Vector, exponent: Vector) -> Vector:
    """By repeated squaring, for exponents that are not negative."""
    result = filled(base, 1)
    while any_lane(exponent > 0):
        result = where((exponent & 1) != 0, result * base, result)
        base, exponent = base * base, exponent >> 1
    return result
