// The sum as it is written. A thread makes one pixel of a few filters, so each input it loads serves all of them.
// With no shared memory there is a load for every multiply-add, which suits only few channels or few filters.
#include "conv.cuh"

constexpr int filters_per_thread = PERFLAB_FILTERS;

// Left to aim at more blocks, the assembler spills the version for volumes to save one register.
extern "C" __global__ void __launch_bounds__(256, 2)
direct(const real_t* __restrict__ x, const real_t* __restrict__ weight, const real_t* __restrict__ bias_or_null,
       const real_t* __restrict__ residual_or_null, real_t* __restrict__ out, Conv conv, Threads threads, Terms terms,
       Divisor threads_per_group) {
    if (thread_number() >= threads.count) return;
    const Place place = place_of(thread_number(), threads);
    offset_t group = place.channel;
    const offset_t in_group = take(group, threads_per_group) * filters_per_thread;
    const offset_t filter = group * conv.filters + in_group, count = conv.filters - in_group;
    const Place corner = corner_of(place, group * conv.channels, conv);
    const offset_t depth = conv.channels * conv.filter_planes * conv.filter_rows * conv.filter_columns;

    // Spare lanes repeat the last filter, which is cheaper than a branch in the loop.
    const real_t* weights[filters_per_thread];
    Vector<sum_t, filters_per_thread> totals;
    EACH_LANE(filters_per_thread) {
        const offset_t own = filter + lesser<offset_t>(lane, count - 1);
        weights[lane] = weight + own * depth;
        totals[lane] = bias_of(bias_or_null, own);
    }
    for (offset_t start = 0; start < depth; start += longest_sum) {
        Vector<sum_t, filters_per_thread> sums{};
        for (offset_t term = start; term < lesser(start + longest_sum, depth); ++term) {
            const sum_t value = pixel(x, conv.x, corner + tap_of(term, terms, conv));
            EACH_LANE(filters_per_thread) sums[lane] += value * sum_t(weights[lane][term]);
        }
        EACH_LANE(filters_per_thread) totals[lane] += sums[lane];
    }
    const offset_t first = offset_in(conv.out, {place.image, filter, place.z, place.y, place.x});
    const offset_t step = offset_in(conv.out, {0, 1, 0, 0, 0});
    EACH_LANE(filters_per_thread) {
        if (lane < count) totals[lane] = epilogue(totals[lane], residual_or_null, first + lane * step, conv);
    }
    store(out + first, totals, step, count);
}
