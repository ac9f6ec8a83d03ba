// What the conv kernels share. Arrays have no gaps, and PERFLAB_CHANNELS_LAST gives the order of all of them.
#include "perflab.cuh"

constexpr bool channels_last = PERFLAB_CHANNELS_LAST;
// A float32 sum of more products than this, added one by one, can lose more than we allow.
constexpr int longest_sum = 1024;

// An image's axes. The channels are those of all groups.
struct Extent {
    offset_t channels, rows, columns;
};

// `channels` and `filters` are those of one group.
struct Conv {
    Extent x, out;
    offset_t channels, filters, filter_rows, filter_columns;
    offset_t stride_y, stride_x, top, left, dilation_y, dilation_x;
};

DEVICE offset_t offset_in(const Extent& e, offset_t image, offset_t channel, offset_t y, offset_t x) {
    if constexpr (channels_last) return ((image * e.rows + y) * e.columns + x) * e.channels + channel;
    return ((image * e.channels + channel) * e.rows + y) * e.columns + x;
}

struct Place {
    offset_t image, channel, y, x;
};

// How many threads there are along each axis of the output.
struct Threads {
    offset_t count;
    Divisor channels, rows, columns;
};

// Neighbouring threads get neighbours in memory.
DEVICE Place place_of(offset_t number, const Threads& threads) {
    Place place;
    if constexpr (channels_last) place.channel = take(number, threads.channels);
    place.x = take(number, threads.columns);
    place.y = take(number, threads.rows);
    if constexpr (!channels_last) place.channel = take(number, threads.channels);
    place.image = number;
    return place;
}

// The axes of one filter, which a sum's terms run through.
struct Terms {
    Divisor channels, rows, columns;
};

// The channel that a term reads, and how far from the window's corner. Terms are numbered as the weights lie.
DEVICE Place tap_of(offset_t term, const Terms& terms, const Conv& conv) {
    Place tap{};
    if constexpr (channels_last) tap.channel = take(term, terms.channels);
    tap.x = take(term, terms.columns) * conv.dilation_x;
    tap.y = (channels_last ? term : take(term, terms.rows)) * conv.dilation_y;
    if constexpr (!channels_last) tap.channel = term;
    return tap;
}

// Zero in the padding.
DEVICE sum_t pixel(const real_t* __restrict__ x, const Extent& e, offset_t image, offset_t channel, offset_t y,
                   offset_t column) {
    return within(y, e.rows) && within(column, e.columns) ? sum_t(x[offset_in(e, image, channel, y, column)])
                                                          : sum_t(0);
}

DEVICE sum_t bias_of(const real_t* bias_or_null, offset_t filter) {
    return bias_or_null ? sum_t(bias_or_null[filter]) : sum_t(0);
}
