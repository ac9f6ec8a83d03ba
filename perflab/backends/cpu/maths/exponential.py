"""Exponentials, logarithms, and the functions built on them.

Each takes a power of two out of its argument, which is exact, and leaves a range so short that a
polynomial covers it. Special values take the same path and are put right at the end, so nothing branches.
"""

import math

from perflab.backends.cpu.maths.constants import (
    ERF_CENTRE,
    ERF_FAR,
    ERF_NEAR,
    ERFC,
    ERFC_END,
    ERFC_PIVOT,
    EXP,
    EXPONENT_BIAS,
    LEAST_NORMAL,
    LN2,
    LOG,
    MANTISSA_BITS,
    ROUNDER,
)
from perflab.backends.cpu.maths.primitives import (
    CASTS,
    bits_of,
    by_type,
    cast_like,
    copysign,
    filled,
    from_bits,
    from_c_library,
    fused,
    polynomial,
    rint,
    sqrt,
    where,
)
from perflab.backends.cpu.types import Vector
from perflab.backends.cpu.vectors import any_lane

__all__ = [
    "arccosh",
    "arcsinh",
    "arctanh",
    "cbrt",
    "cosh",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "expit",
    "expm1",
    "hypot",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "ndtr",
    "power",
    "power_by_scalar",
    "sinh",
    "tanh",
]

LOG2_E, LOG10_E, LOG10_2, ROOT_HALF = math.log2(math.e), math.log10(math.e), math.log10(2), math.sqrt(0.5)
# Beyond these, exp is 0 or infinite, and half of it too.
EXP_RANGE = 105.0, 746.0
# Here exp has overflowed, and half its power of two has just done so.
EXPIT_END = 89.4, 710.5
TWICE_EXP = tuple((2.0, 2.0, *(2 * term for term in terms)) for terms in EXP)
# Beyond this, x + 1 and x * x + 1 are x and x * x.
LARGE = 2.0**28
_to_float64, _library_power = CASTS["to_float64"], from_c_library("pow")


def _clamped(x: Vector, low: float, high: float) -> Vector:
    """NaN passes through."""
    raised = where(x < low, low, x)
    return where(raised > high, high, raised)


def _nearest_integer(x: Vector, factor: float) -> tuple[Vector, Vector]:
    """To x * factor, as floats and as integers."""
    shifted = fused(x, factor, by_type(x, ROUNDER))
    return shifted - by_type(x, ROUNDER), bits_of(shifted) - bits_of(filled(x, by_type(x, ROUNDER)))


def _two_to(n: Vector, like: Vector) -> Vector:
    return from_bits((n + by_type(like, EXPONENT_BIAS)) << by_type(like, MANTISSA_BITS))


def whole_and_power(x: Vector, factor: float, less: int) -> tuple[Vector, Vector]:
    """The integer n nearest to x * factor, and 2^(n - less). One step past the normal powers, that is 0 or infinite.

    The rounding adds the exponent's bias too, so the power is one shift away.
    """
    rounder = by_type(x, ROUNDER) + (by_type(x, EXPONENT_BIAS) - less)
    shifted = fused(x, factor, rounder)
    return shifted - rounder, from_bits(bits_of(shifted) << by_type(x, MANTISSA_BITS))


def _scaled(x: Vector, n: Vector) -> Vector:
    """x * 2^n, in two steps because the power alone may overflow or be subnormal."""
    exponents, mantissa = n + 2 * by_type(x, EXPONENT_BIAS), by_type(x, MANTISSA_BITS)
    return x * from_bits((exponents >> 1) << mantissa) * from_bits((exponents - (exponents >> 1)) << mantissa)


def _exp_parts(x: Vector) -> tuple[Vector, Vector]:
    """r and n, with exp(x) = exp(r) * 2^n."""
    whole, n = _nearest_integer(x, LOG2_E)
    ln2 = by_type(x, LN2)
    return fused(whole, -ln2[1], fused(whole, -ln2[0], x)), n


def _exp_near_zero(r: Vector) -> Vector:
    return fused(fused(polynomial(r, EXP), r, 1), r, 1)


def exp(x: Vector) -> Vector:
    r, n = _exp_parts(_clamped(x, -by_type(x, EXP_RANGE), by_type(x, EXP_RANGE)))
    return _scaled(_exp_near_zero(r), n)


def exp2(x: Vector) -> Vector:
    limit = by_type(x, EXP_RANGE) * LOG2_E
    x = _clamped(x, -limit, limit)
    whole, n = _nearest_integer(x, 1.0)
    return _scaled(_exp_near_zero((x - whole) * by_type(x, LN2)[0]), n)


def _expm1_moderate(x: Vector) -> Vector:
    r, n = _exp_parts(x)
    scale = _two_to(n, x)
    return fused(scale, fused(r * r, polynomial(r, EXP), r), scale - 1)


def expm1(x: Vector) -> Vector:
    return where(x > 40, exp(x), where(x == 0, x, _expm1_moderate(_clamped(x, -40.0, 40.0))))


def expit(x: Vector) -> Vector:
    """1 / (1 + exp(-x)). Half the power is still finite where exp is about to overflow."""
    x = _clamped(-x, -40.0, by_type(x, EXPIT_END))
    (whole, half_power), ln2 = whole_and_power(x, LOG2_E, 1), by_type(x, LN2)
    r = fused(whole, -ln2[1], fused(whole, -ln2[0], x))
    return 1 / fused(polynomial(r, TWICE_EXP), half_power, 1)


def tanh(x: Vector) -> Vector:
    grown = _expm1_moderate(where(abs(x) > 20, 40.0, 2 * abs(x)))
    return copysign(grown / (grown + 2), x)


def _half_exp(magnitude: Vector) -> Vector:
    """Finite a little further than exp is."""
    r, n = _exp_parts(_clamped(magnitude, 0.0, by_type(magnitude, EXP_RANGE)))
    return _scaled(_exp_near_zero(r), n - 1)


def cosh(x: Vector) -> Vector:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def sinh(x: Vector) -> Vector:
    grown = _expm1_moderate(_clamped(abs(x), 0.0, 40.0))
    return copysign(where(abs(x) > 40, _half_exp(abs(x)), 0.5 * (grown + grown / (grown + 1))), x)


def erf(x: Vector) -> Vector:
    far = _clamped(abs(x), 1.0, 6.0)
    tail = exp(-(far * far)) * polynomial(1 / far - ERF_CENTRE, ERF_FAR)
    return copysign(where(abs(x) < 1, fused(x, polynomial(x * x, ERF_NEAR), x), 1 - tail), x)


def _scaled_erfc(x: Vector) -> Vector:
    return (1 + polynomial((x - ERFC_PIVOT) / (x + ERFC_PIVOT), ERFC)) / (1 + 2 * x)


def _gaussian(x: Vector, factor: float) -> Vector:
    """exp(-factor x^2), for a power of two. What the square loses by rounding would be magnified, and is put back."""
    square = x * x
    rough = exp(square * -factor)
    return fused(fused(x, x, -square) * -factor, rough, rough)


def erfc(x: Vector) -> Vector:
    a = _clamped(abs(x), 0.0, ERFC_END)
    tail = _scaled_erfc(a) * _gaussian(a, 1.0)
    return where(x < 0, 2 - tail, tail)


def ndtr(x: Vector) -> Vector:
    a = _clamped(abs(x), 0.0, ERFC_END / ROOT_HALF)
    tail = 0.5 * _scaled_erfc(a * ROOT_HALF) * _gaussian(a, 0.5)
    return where(x > 0, 1 - tail, tail)


def _nearest_exponent(x: Vector) -> Vector:
    """The n that puts x / 2^n within a factor sqrt(2) of 1."""
    return (bits_of(x) - bits_of(filled(x, ROOT_HALF))) >> by_type(x, MANTISSA_BITS)


def _over_two_to(x: Vector, n: Vector) -> Vector:
    """x / 2^n, where neither it nor x is subnormal."""
    return from_bits(bits_of(x) - (n << by_type(x, MANTISSA_BITS)))


def _log1p_near_zero(f: Vector) -> Vector:
    s = f / (2 + f)
    return fused(-s, fused(-(s * s), polynomial(s * s, LOG), f), f)


def _plus_ln2_times(n: Vector, x: Vector) -> Vector:
    return fused(n, by_type(x, LN2)[0], fused(n, by_type(x, LN2)[1], x))


def _logarithm_or_special(x: Vector, logarithm: Vector) -> Vector:
    """One comparison to each choice: LLVM turns a pair joined by `&` into a test of the bits, which is far longer."""
    return where(x > 0, logarithm, where(x == 0, -math.inf, filled(x, math.nan)))


def _log_parts(x: Vector) -> tuple[Vector, Vector]:
    """log(m) and n, with x = m * 2^n. Special values land in log(m)."""
    tiny = x < by_type(x, LEAST_NORMAL)
    normal = where(tiny, x * 2.0**60, x)
    n = _nearest_exponent(normal)
    log_m = _log1p_near_zero(_over_two_to(normal, n) - 1)
    return _logarithm_or_special(x, where(x < math.inf, log_m, x)), cast_like(where(tiny, n - 60, n), x)


def log(x: Vector) -> Vector:
    log_m, n = _log_parts(x)
    return _plus_ln2_times(n, log_m)


def log2(x: Vector) -> Vector:
    log_m, n = _log_parts(x)
    return fused(log_m, LOG2_E, n)


def log10(x: Vector) -> Vector:
    log_m, n = _log_parts(x)
    return fused(n, LOG10_2, log_m * LOG10_E)


def log1p(x: Vector) -> Vector:
    """The rounded sum only chooses n. Each of its terms is then divided by 2^n, so that no digit of x is lost."""
    n = _nearest_exponent(1 + x)
    # 1 / 2^n can be subnormal, and 4 / 2^n cannot.
    f = _over_two_to(x, n) + fused(_over_two_to(filled(x, 4.0), n), 0.25, -1)
    result = _plus_ln2_times(cast_like(n, x), _log1p_near_zero(f))
    return _logarithm_or_special(1 + x, where(x + x == x, x, result))


def logaddexp(x: Vector, y: Vector) -> Vector:
    """The two terms can cancel, so float32 is worked out in float64."""
    a, b = _to_float64(x), _to_float64(y)
    return cast_like(where(a > b, a, b) + log1p(exp(where(a == b, 0.0, -abs(a - b)))), x)


def arcsinh(x: Vector) -> Vector:
    a = abs(x)
    result = log1p(where(a > LARGE, a - 1, a + a * a / (1 + sqrt(fused(a, a, 1)))))
    return copysign(where(a > LARGE, result + by_type(x, LN2)[0], result), x)


def arccosh(x: Vector) -> Vector:
    t = x - 1
    result = log1p(where(x > LARGE, t, t + sqrt(fused(t, t, 2 * t))))
    return where(x < 1, math.nan, where(x > LARGE, result + by_type(x, LN2)[0], result))


def arctanh(x: Vector) -> Vector:
    a = abs(x)
    return copysign(0.5 * log1p(where(a < 0.5, 2 * a + 2 * a * a / (1 - a), 2 * a / (1 - a))), x)


def cbrt(x: Vector) -> Vector:
    """A rough root, and one step of Newton's method."""
    a = abs(x)
    rough = exp(log(a) * (1 / 3))
    return where(x + x == x, x, copysign(fused(a / (rough * rough) - rough, 1 / 3, rough), x))


def hypot(x: Vector, y: Vector) -> Vector:
    a, b = abs(x), abs(y)
    larger = where(a > b, a, b)
    ratio = where(a > b, b, a) / where(larger == 0, 1.0, larger)
    return where((a == math.inf) | (b == math.inf), math.inf, larger * sqrt(fused(ratio, ratio, 1)))


def power(x: Vector, y: Vector) -> Vector:
    """The logarithm needs more digits than the result has. Float32 borrows them from float64, which cannot."""
    if by_type(x, (False, True)):
        return _library_power(x, y)
    magnitude = cast_like(exp(_to_float64(y) * log(_to_float64(abs(x)))), x)
    whole = y == rint(y)
    result = where(whole & (y * 0.5 != rint(y * 0.5)), copysign(magnitude, x), magnitude)
    result = where((x < 0) & (x > -math.inf) & ~whole, math.nan, result)
    return where((y == 0) | (x == 1) | ((x == -1) & (abs(y) == math.inf)), 1.0, result)


def power_by_scalar(x: Vector, y: Vector) -> Vector:
    """The exponent is a run-time number, the same in every lane, so these branches are always predicted."""
    if any_lane(y == 2):
        return x * x
    if any_lane(y == 3):
        return x * x * x
    if any_lane(y == 0.5):
        return sqrt(x)
    if any_lane(y == -1):
        return 1 / x
    return power(x, y)
