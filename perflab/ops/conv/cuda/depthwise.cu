// Each output channel reads one input channel, so there is little arithmetic, and loads are the cost.
#include "conv.cuh"

// Channels-last weights lie tap by tap, so that neighbouring threads read neighbours there too.
DEVICE sum_t weight_of(const real_t* __restrict__ weight, const Conv& conv, offset_t filter, offset_t tap,
                       offset_t taps) {
    return weight[channels_last ? tap * conv.out.channels + filter : filter * taps + tap];
}

#ifndef PERFLAB_SIZE

// Any filter size, dilation and multiplier. A thread makes one output, with two loads for each multiply-add.
extern "C" __global__ void __launch_bounds__(256)
depthwise_generic(const real_t* __restrict__ x, const real_t* __restrict__ weight,
                  const real_t* __restrict__ bias_or_null, const real_t* __restrict__ residual_or_null,
                  real_t* __restrict__ out, Conv conv, Threads threads, Divisor multiplier) {
    if (thread_number() >= threads.count) return;
    const Place place = place_of(thread_number(), threads);
    offset_t channel = place.channel;
    take(channel, multiplier);
    const Place corner = corner_of(place, channel, conv);
    const offset_t taps = conv.filter_rows * conv.filter_columns;

    sum_t total = bias_of(bias_or_null, place.channel);
    for (offset_t row = 0; row < conv.filter_rows; ++row) {
        sum_t sum = 0;
        for (offset_t column = 0; column < conv.filter_columns; ++column) {
            sum += pixel(x, conv.x, corner + Place{0, 0, 0, row * conv.dilation_y, column * conv.dilation_x}) *
                   weight_of(weight, conv, place.channel, row * conv.filter_columns + column, taps);
        }
        total += sum;
    }
    out[thread_number()] = epilogue(total, residual_or_null, thread_number(), conv);
}

#else

constexpr int size = PERFLAB_SIZE, stride = PERFLAB_STRIDE, rows = PERFLAB_ROWS, columns = PERFLAB_COLUMNS;

// With the size known, the loops unroll and the filter stays in registers. A thread makes a tile of outputs, and
// loads each input under it once: for 4 rows of a 3x3, 18 inputs and 9 weights where the kernel above loads 72.
extern "C" __global__ void __launch_bounds__(256)
depthwise_tiled(const real_t* __restrict__ x, const real_t* __restrict__ weight,
                const real_t* __restrict__ bias_or_null, const real_t* __restrict__ residual_or_null,
                real_t* __restrict__ out, Conv conv, Threads threads) {
    if (thread_number() >= threads.count) return;
    const Place place = place_of(thread_number(), threads);
    const offset_t first_y = place.y * rows, first_x = place.x * columns;

    sum_t filter[size * size], sums[rows * columns];
    EACH_LANE(size * size) filter[lane] = weight_of(weight, conv, place.channel, lane, size * size);
    EACH_LANE(rows * columns) sums[lane] = bias_of(bias_or_null, place.channel);

#pragma unroll
    for (int dy = 0; dy < (rows - 1) * stride + size; ++dy) {
#pragma unroll
        for (int dx = 0; dx < (columns - 1) * stride + size; ++dx) {
            const offset_t y = first_y * stride - conv.top + dy, column = first_x * stride - conv.left + dx;
            const sum_t value = pixel(x, conv.x, {place.image, place.channel, 0, y, column});
            EACH_LANE(rows * columns) {
                const int i = dy - lane / columns * stride, j = dx - lane % columns * stride;
                if (within(i, size) && within(j, size)) sums[lane] += value * filter[i * size + j];
            }
        }
    }
    EACH_LANE(rows * columns) {
        const offset_t y = first_y + lane / columns, column = first_x + lane % columns;
        if (y < conv.out.rows && column < conv.out.columns) {
            const offset_t at = offset_in(conv.out, {place.image, place.channel, 0, y, column});
            out[at] = epilogue(sums[lane], residual_or_null, at, conv);
        }
    }
}

#endif
