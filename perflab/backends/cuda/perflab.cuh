// What every kernel shares. It includes nothing, so it compiles with no toolkit, for CUDA and for ROCm.

#ifndef PERFLAB_REAL
#define PERFLAB_REAL float
#endif
#ifndef PERFLAB_SUM
#define PERFLAB_SUM float
#endif
#ifndef PERFLAB_OFFSET
#define PERFLAB_OFFSET long long
#endif

#define DEVICE __device__ __forceinline__

// Float16 is only ever stored: reading gives a float, and writing rounds one.
struct float16 {
    unsigned short bits;

    float16() = default;
#if defined(__CUDA_ARCH__)
    DEVICE float16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
    DEVICE operator float() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
#else
    DEVICE float16(float value) : bits(__builtin_bit_cast(unsigned short, static_cast<_Float16>(value))) {}
    DEVICE operator float() const { return __builtin_bit_cast(_Float16, bits); }
#endif
};

// Bfloat16 likewise. It is the upper half of a float, so plain arithmetic converts it on any GPU.
struct bfloat16 {
    unsigned short bits;

    bfloat16() = default;
    DEVICE bfloat16(float value) {
        const unsigned whole = __float_as_uint(value);
        bits = value != value ? 0x7fc0 : (whole + 0x7fff + (whole >> 16 & 1)) >> 16;  // ties go to even
    }
    DEVICE operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

using real_t = PERFLAB_REAL;      // as stored
using sum_t = PERFLAB_SUM;        // as computed
using offset_t = PERFLAB_OFFSET;  // 64-bit arithmetic takes twice the registers, so it is `int` where that fits

template <typename T> DEVICE T lesser(T a, T b) { return a < b ? a : b; }

// Whether 0 <= position < length, in one comparison.
DEVICE bool within(int position, int length) { return unsigned(position) < unsigned(length); }
DEVICE bool within(long long position, long long length) { return position >= 0 && position < length; }

// Grids have one axis, because the other two stop at 65,535.
DEVICE offset_t thread_number() { return offset_t(blockIdx.x) * offset_t(blockDim.x) + offset_t(threadIdx.x); }

// A GPU has no integer divider. For numerators below 2^31, the host works out a multiplier that does as well.
struct Divisor {
    offset_t value;
    unsigned multiplier, shift;
};

// Takes the lowest digit off `number`, in base `divisor`.
DEVICE offset_t take(offset_t& number, const Divisor& divisor) {
    const offset_t whole = number;
    if constexpr (sizeof(offset_t) == 4) {
        number = (__umulhi(unsigned(whole), divisor.multiplier) + unsigned(whole)) >> divisor.shift;
    } else {
        number = whole / divisor.value;
    }
    return whole - number * divisor.value;
}

// Aligned, so that one instruction moves up to 16 bytes.
template <typename T, int width>
struct alignas(sizeof(T) * width < 16 ? sizeof(T) * width : 16) Vector {
    T lanes[width];

    DEVICE T& operator[](int lane) { return lanes[lane]; }
    DEVICE const T& operator[](int lane) const { return lanes[lane]; }
};

#define EACH_LANE(width) _Pragma("unroll") for (int lane = 0; lane < (width); ++lane)

template <int width, typename T>
DEVICE bool is_whole_vector(const T* first, offset_t step, offset_t count) {
    return step == 1 && count >= width && reinterpret_cast<unsigned long long>(first) % alignof(Vector<T, width>) == 0;
}

// Lanes from `count` on touch no memory, and read as zero.
template <typename Held, int width, typename T>
DEVICE Vector<Held, width> load(const T* first, offset_t step = 1, offset_t count = width) {
    Vector<Held, width> values;
    if (is_whole_vector<width>(first, step, count)) {
        const Vector<T, width> stored = *reinterpret_cast<const Vector<T, width>*>(first);
        EACH_LANE(width) values[lane] = stored[lane];
    } else {
        EACH_LANE(width) values[lane] = lane < count ? Held(first[lane * step]) : Held(0);
    }
    return values;
}

template <typename Held, int width, typename T>
DEVICE void store(T* first, const Vector<Held, width>& values, offset_t step = 1, offset_t count = width) {
    Vector<T, width> stored;
    EACH_LANE(width) stored[lane] = values[lane];
    if (is_whole_vector<width>(first, step, count)) {
        *reinterpret_cast<Vector<T, width>*>(first) = stored;
    } else {
        EACH_LANE(width) if (lane < count) first[lane * step] = stored[lane];
    }
}
