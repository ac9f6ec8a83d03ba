// NumPy's functions on one value, under the names that a lowered graph uses. Operands arrive in one type.
#include "perflab.cuh"

template <typename Held, int width, typename T>
DEVICE Vector<Held, width> splat(T value) {
    Vector<Held, width> values;
    EACH_LANE(width) values[lane] = value;
    return values;
}

namespace np {

template <typename T> constexpr bool is_float = T(0.5) != T(0) && T(0.5) != T(1);
template <typename T> constexpr bool is_signed = T(-1) < T(0);
template <typename T> constexpr bool is_bool = T(2) == T(1);

// NumPy's integers wrap. In C only unsigned ones do, so their arithmetic is done in those.
template <typename T>
DEVICE auto wrapping(T x) {
    if constexpr (is_float<T>) return x;
    else if constexpr (sizeof(T) == 8) return static_cast<unsigned long long>(x);
    else return static_cast<unsigned>(x);
}

#define UNARY(name, result) template <typename T> DEVICE T name(T x) { return result; }
#define BINARY(name, result) template <typename T> DEVICE T name(T a, T b) { return result; }
#define TEST(name, result) template <typename T> DEVICE bool name(T x) { return result; }
#define COMPARISON(name, symbol) template <typename T> DEVICE bool name(T a, T b) { return a symbol b; }
#define CAST(name, type) template <typename T> DEVICE type to_##name(T x) { return static_cast<type>(x); }
#define LIBRARY(name, c_name) \
    DEVICE float name(float x) { return ::c_name##f(x); } \
    DEVICE double name(double x) { return ::c_name(x); }
#define LIBRARY_OF_TWO(name, c_name) \
    DEVICE float name(float a, float b) { return ::c_name##f(a, b); } \
    DEVICE double name(double a, double b) { return ::c_name(a, b); }

LIBRARY(absolute, fabs) LIBRARY(sqrt, sqrt) LIBRARY(cbrt, cbrt) LIBRARY(erf, erf) LIBRARY(erfc, erfc)
LIBRARY(floor, floor) LIBRARY(ceil, ceil) LIBRARY(trunc, trunc) LIBRARY(rint, rint)
LIBRARY(exp, exp) LIBRARY(exp2, exp2) LIBRARY(expm1, expm1)
LIBRARY(log, log) LIBRARY(log2, log2) LIBRARY(log10, log10) LIBRARY(log1p, log1p)
LIBRARY(sin, sin) LIBRARY(cos, cos) LIBRARY(tan, tan) LIBRARY(arcsin, asin) LIBRARY(arccos, acos) LIBRARY(arctan, atan)
LIBRARY(sinh, sinh) LIBRARY(cosh, cosh) LIBRARY(tanh, tanh)
LIBRARY(arcsinh, asinh) LIBRARY(arccosh, acosh) LIBRARY(arctanh, atanh)
LIBRARY_OF_TWO(arctan2, atan2) LIBRARY_OF_TWO(hypot, hypot) LIBRARY_OF_TWO(power, pow)
LIBRARY_OF_TWO(copysign, copysign) LIBRARY_OF_TWO(fmod, fmod)

CAST(bool, bool) CAST(float32, float) CAST(float64, double)
CAST(int8, signed char) CAST(int16, short) CAST(int32, int) CAST(int64, long long)
CAST(uint8, unsigned char) CAST(uint16, unsigned short) CAST(uint32, unsigned) CAST(uint64, unsigned long long)

COMPARISON(less, <) COMPARISON(less_equal, <=) COMPARISON(greater, >) COMPARISON(greater_equal, >=)
COMPARISON(equal, ==) COMPARISON(not_equal, !=)

BINARY(add, wrapping(a) + wrapping(b))
BINARY(subtract, wrapping(a) - wrapping(b))
BINARY(multiply, wrapping(a) * wrapping(b))
BINARY(divide, a / b)
UNARY(negative, -wrapping(x))
UNARY(absolute, x < T(0) ? negative(x) : x)
UNARY(square, multiply(x, x))
UNARY(reciprocal, 1 / x)
UNARY(ndtr, T(0.5 * erfc(x * -0.7071067811865476)))
UNARY(sign, x > T(0) ? T(1) : x < T(0) ? T(-1) : absolute(x))
BINARY(heaviside, a == 0 ? b : a < 0 ? T(0) : a > 0 ? T(1) : a)
BINARY(maximum, a > b || a != a ? a : b)
BINARY(minimum, a < b || a != a ? a : b)
BINARY(fmax, a > b || b != b ? a : b)
BINARY(fmin, a < b || b != b ? a : b)
TEST(isnan, x != x)
TEST(isfinite, x - x == 0)
TEST(isinf, x == x && !isfinite(x))
TEST(signbit, copysign(T(1), x) < 0)
template <typename T> DEVICE T where(bool condition, T a, T b) { return condition ? a : b; }

BINARY(bitwise_and, a & b)
BINARY(bitwise_or, a | b)
BINARY(bitwise_xor, a ^ b)
UNARY(invert, is_bool<T> ? T(!x) : T(~wrapping(x)))
BINARY(left_shift, wrapping(b) < 8 * sizeof(T) ? T(wrapping(a) << b) : T(0))
BINARY(right_shift, wrapping(b) < 8 * sizeof(T) ? T(a >> b) : T(a < T(0) ? -1 : 0))

// Written so that neither end overflows before it should.
UNARY(expit, x < 0 ? exp(x) / (1 + exp(x)) : 1 / (1 + exp(-x)))
UNARY(silu, x / (1 + exp(-x)))
UNARY(gelu, x * T(0.5) * erfc(x * T(-0.7071067811865476)))
UNARY(gelu_tanh, x / (1 + exp((x + x * x * x * T(0.044715)) * T(-1.5957691216057308))))
UNARY(mish, x * tanh(log1p(exp(x))))
UNARY(hardswish, x * minimum(maximum(x + 3, T(0)), T(6)) * T(1.0 / 6))
BINARY(logaddexp, a == b ? a + T(0.6931471805599453) : maximum(a, b) + log1p(exp(-absolute(a - b))))
BINARY(power_by_scalar, b == 2 ? a * a : b == 3 ? a * a * a : b == T(0.5) ? sqrt(a) : b == -1 ? 1 / a : power(a, b))

// Where a remainder with the dividend's sign must be moved to the divisor's.
template <typename T>
DEVICE bool crosses_zero(T left_over, T b) {
    return left_over != 0 && (left_over < T(0)) != (b < T(0));
}

template <typename T>
DEVICE T remainder(T a, T b) {
    const T left_over = fmod(a, b);
    return left_over == 0 ? copysign(T(0), b) : crosses_zero(left_over, b) ? left_over + b : left_over;
}

// Agrees with `remainder`, which floor(a / b) would not: 1 // 0.1 is 9.
template <typename T>
DEVICE T floor_divide(T a, T b) {
    if (b == 0) return a / b;
    const T left_over = fmod(a, b), quotient = (a - left_over) / b - T(crosses_zero(left_over, b));
    return quotient == 0 ? copysign(T(0), a / b) : floor(quotient) + T(quotient - floor(quotient) > T(0.5));
}

// C leaves division by 0 undefined, and that of the least integer by -1. Multiplying gives NumPy's quotients.
TEST(cannot_divide, x == 0 || (is_signed<T> && x == T(-1)))
BINARY(fmod_integer, cannot_divide(b) ? T(0) : T(a % b))
BINARY(remainder_integer, fmod_integer(a, b) + (crosses_zero(fmod_integer(a, b), b) ? b : T(0)))
BINARY(floor_divide_integer, cannot_divide(b) ? multiply(a, b) : T(a / b - crosses_zero(T(a % b), b)))

template <typename T>
DEVICE T power_integer(T base, T exponent) {
    T result = 1;
    for (; exponent > 0; exponent >>= 1, base = square(base)) {
        if (exponent & 1) result = multiply(result, base);
    }
    return result;
}

DEVICE float round_to_half(float x) { return float16(x); }

// Rounds to the neighbour whose last bit is set, so that rounding on to float16 cannot meet a false tie.
DEVICE float to_odd_float32(double x) {
    const float nearest = x;
    if (!(nearest < x || nearest > x)) return nearest;
    return __uint_as_float((__float_as_uint(nearest) - (absolute(double(nearest)) > absolute(x))) | 1);
}

}  // namespace np
