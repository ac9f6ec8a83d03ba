// What the conv kernels share. Arrays have no gaps, and PERFLAB_CHANNELS_LAST gives the order of all of them.
#include "numpy.cuh"

constexpr bool channels_last = PERFLAB_CHANNELS_LAST;
// An image is a volume of one plane, whose arithmetic along the depth is compiled out.
constexpr bool volume = PERFLAB_VOLUME;
// A float32 sum of more products than this, added one by one, can lose more than we allow.
constexpr int longest_sum = 1024;

// A volume's axes. The channels are those of all groups.
struct Extent {
    offset_t channels, planes, rows, columns;
};

// `channels` and `filters` are those of one group.
struct Conv {
    Extent x, out;
    offset_t channels, filters, filter_planes, filter_rows, filter_columns;
    offset_t stride_z, stride_y, stride_x, front, top, left, dilation_z, dilation_y, dilation_x;
    // The bits of the epilogue's numbers. They are passed, so that a new value needs no new code.
    unsigned long long constants[PERFLAB_CONSTANTS];
};

struct Place {
    offset_t image, channel, z, y, x;
};

DEVICE offset_t offset_in(const Extent& e, const Place& at) {
    const offset_t outer = channels_last ? at.image : at.image * e.channels + at.channel;
    const offset_t pixel = ((volume ? outer * e.planes + at.z : outer) * e.rows + at.y) * e.columns + at.x;
    return channels_last ? pixel * e.channels + at.channel : pixel;
}

DEVICE bool holds(const Extent& e, const Place& at) {
    return (!volume || within(at.z, e.planes)) && within(at.y, e.rows) && within(at.x, e.columns);
}

// Where an output's window starts, in the input's `channel`.
DEVICE Place corner_of(const Place& out, offset_t channel, const Conv& conv) {
    return {out.image, channel, volume ? out.z * conv.stride_z - conv.front : 0, out.y * conv.stride_y - conv.top,
            out.x * conv.stride_x - conv.left};
}

DEVICE Place operator+(const Place& a, const Place& b) {
    return {a.image + b.image, a.channel + b.channel, a.z + b.z, a.y + b.y, a.x + b.x};
}

// How many threads there are along each axis of the output.
struct Threads {
    offset_t count;
    Divisor channels, planes, rows, columns;
};

// Neighbouring threads get neighbours in memory.
DEVICE Place place_of(offset_t number, const Threads& threads) {
    Place place{};
    if constexpr (channels_last) place.channel = take(number, threads.channels);
    place.x = take(number, threads.columns);
    place.y = take(number, threads.rows);
    if constexpr (volume) place.z = take(number, threads.planes);
    if constexpr (!channels_last) place.channel = take(number, threads.channels);
    place.image = number;
    return place;
}

// The axes of one filter, which a sum's terms run through.
struct Terms {
    Divisor channels, planes, rows, columns;
};

// The channel that a term reads, and how far from the window's corner. Terms are numbered as the weights lie.
DEVICE Place tap_of(offset_t term, const Terms& terms, const Conv& conv) {
    Place tap{};
    if constexpr (channels_last) tap.channel = take(term, terms.channels);
    tap.x = take(term, terms.columns) * conv.dilation_x;
    tap.y = (channels_last && !volume ? term : take(term, terms.rows)) * conv.dilation_y;
    if constexpr (volume) tap.z = (channels_last ? term : take(term, terms.planes)) * conv.dilation_z;
    if constexpr (!channels_last) tap.channel = term;
    return tap;
}

// Zero in the padding.
DEVICE sum_t pixel(const real_t* __restrict__ x, const Extent& e, const Place& at) {
    return holds(e, at) ? sum_t(x[offset_in(e, at)]) : sum_t(0);
}

DEVICE sum_t bias_of(const real_t* bias_or_null, offset_t filter) {
    return bias_or_null ? sum_t(bias_or_null[filter]) : sum_t(0);
}

template <typename T>
DEVICE T from_bits(unsigned long long bits) {
    const union { unsigned long long bits; T value; } both{bits};
    return both.value;
}

// A finished sum's last steps, while it is in a register: the traced activation, which may read a residual.
DEVICE sum_t epilogue(sum_t sum, const real_t* __restrict__ residual, offset_t at, const Conv& conv) {
    PERFLAB_EPILOGUE
}
