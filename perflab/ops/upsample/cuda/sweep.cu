// A thread keeps its place in the plane and sweeps along the depth, so that its work on one plane serves the next.
//
// Both memory orders are stacks of volumes whose voxels hold `inner` values: 1 for channels-first, and all the
// channels for channels-last. Neighbouring threads are neighbours along a row, in memory.
#include "perflab.cuh"

// The tables list depth, then height, then width. `pieces` is the number of sweeps that share the depth.
struct Sweep {
    offset_t threads, planes_per_piece;
    Divisor row_threads, rows, pieces, inner;
    offset_t input[3], output[3];
};

// Output i is `low_weight * x[low] + high_weight * x[high]`.
struct Blend {
    offset_t low, high;
    sum_t low_weight, high_weight;

    DEVICE sum_t operator()(sum_t at_low, sum_t at_high) const { return low_weight * at_low + high_weight * at_high; }
};

DEVICE Blend blend_at(const offset_t* __restrict__ neighbours, const sum_t* __restrict__ weights, offset_t i) {
    return {neighbours[2 * i], neighbours[2 * i + 1], weights[2 * i], weights[2 * i + 1]};
}

#ifndef PERFLAB_ONE_VOXEL
#define PERFLAB_ONE_VOXEL 0
#endif

constexpr int width = 4;
using Values = Vector<sum_t, width>;

// A thread makes four adjacent values of each output plane, in one store. It holds the two input planes around
// it, already blended along height and width. Doubling the depth then takes 2 loads for each output, not 8.
extern "C" __global__ void __launch_bounds__(256)
sweep_forward(const real_t* __restrict__ x, real_t* __restrict__ out, const offset_t* __restrict__ neighbours,
              const sum_t* __restrict__ weights, Sweep sweep) {
    offset_t volume = thread_number();
    if (volume >= sweep.threads) return;
    const offset_t first = take(volume, sweep.row_threads) * width, y = take(volume, sweep.rows);
    const offset_t begin = take(volume, sweep.pieces) * sweep.planes_per_piece;
    const offset_t inner = sweep.inner.value, input_row = sweep.input[2] * inner, output_row = sweep.output[2] * inner;

    const Blend rows = blend_at(neighbours, weights, sweep.output[0] + y);
    Blend columns[width];
    EACH_LANE(width) {
        offset_t column = lesser(first + lane, output_row - 1);
        const offset_t channel = take(column, sweep.inner);
        columns[lane] = blend_at(neighbours, weights, sweep.output[0] + sweep.output[1] + column);
        columns[lane].low = columns[lane].low * inner + channel;
        columns[lane].high = columns[lane].high * inner + channel;
    }

    const auto blended_row = [&](const real_t* row) {
        Values values;
        if constexpr (PERFLAB_ONE_VOXEL) {  // the four are channels of one voxel, so they load as vectors too
            const Values low = load<sum_t, width>(row + columns[0].low),
                         high = load<sum_t, width>(row + columns[0].high);
            EACH_LANE(width) values[lane] = columns[0](low[lane], high[lane]);
        } else {
            EACH_LANE(width) values[lane] = columns[lane](row[columns[lane].low], row[columns[lane].high]);
        }
        return values;
    };
    const auto blended_plane = [&](offset_t z) {
        const real_t* plane = x + (volume * sweep.input[0] + z) * sweep.input[1] * input_row;
        Values low = blended_row(plane + rows.low * input_row), high = blended_row(plane + rows.high * input_row);
        EACH_LANE(width) low[lane] = rows(low[lane], high[lane]);
        return low;
    };

    Values low{}, high{};
    offset_t held_low = -1, held_high = -1;
    for (offset_t z = begin; z < lesser(begin + sweep.planes_per_piece, sweep.output[0]); ++z) {
        const Blend planes = blend_at(neighbours, weights, z);
        if (planes.low != held_low) low = planes.low == held_high ? high : blended_plane(planes.low);
        if (planes.high != held_high) high = planes.high == planes.low ? low : blended_plane(planes.high);
        held_low = planes.low;
        held_high = planes.high;

        Values values;
        EACH_LANE(width) values[lane] = planes(low[lane], high[lane]);
        store(out + ((volume * sweep.output[0] + z) * sweep.output[1] + y) * output_row + first, values, 1,
              output_row - first);
    }
}

// The transpose, with no atomics: a thread gathers all that its input value reached, always in the same order.
// A plane of `grad` is summed once and shared between the two input planes around it.
//
// Input i reached the outputs from `reach[3i]` on, with the weights from `shares[reach[3i + 1]]` up to `reach[3i + 2]`.
extern "C" __global__ void __launch_bounds__(256)
sweep_backward(const real_t* __restrict__ grad, real_t* __restrict__ out, const offset_t* __restrict__ neighbours,
               const sum_t* __restrict__ weights, const offset_t* __restrict__ reach, const sum_t* __restrict__ shares,
               Sweep sweep) {
    offset_t volume = thread_number();
    if (volume >= sweep.threads) return;
    const offset_t in_row = take(volume, sweep.row_threads), y = take(volume, sweep.rows);
    const offset_t begin = take(volume, sweep.pieces) * sweep.planes_per_piece;
    offset_t column = in_row;
    const offset_t channel = take(column, sweep.inner), inner = sweep.inner.value, grad_row = sweep.output[2] * inner;

    const offset_t* rows = reach + 3 * (sweep.input[0] + y);
    const offset_t* columns = reach + 3 * (sweep.input[0] + sweep.input[1] + column);
    const offset_t corner = rows[0] * grad_row + columns[0] * inner + channel;
    const offset_t row_count = rows[2] - rows[1], column_count = columns[2] - columns[1];
    const sum_t *row_shares = shares + rows[1], *column_shares = shares + columns[1];

    sum_t carried = 0;
    offset_t plane = reach[3 * begin];
    for (offset_t z = begin; z < lesser(begin + sweep.planes_per_piece, sweep.input[0]); ++z) {
        sum_t total = carried;
        carried = 0;
        for (; plane < sweep.output[0] && neighbours[2 * plane] <= z; ++plane) {
            const offset_t window = (volume * sweep.output[0] + plane) * sweep.output[1] * grad_row + corner;
            sum_t sum = 0;
            for (offset_t i = 0; i < row_count; ++i) {
                sum_t along = 0;
#pragma unroll 4
                for (offset_t j = 0; j < column_count; ++j) {
                    along += column_shares[j] * sum_t(grad[window + i * grad_row + j * inner]);
                }
                sum += row_shares[i] * along;
            }
            const Blend planes = blend_at(neighbours, weights, plane);
            if (planes.low == z) total += planes.low_weight * sum;
            (planes.high == z ? total : carried) += planes.high_weight * sum;
        }
        out[((volume * sweep.input[0] + z) * sweep.input[1] + y) * sweep.row_threads.value + in_row] = total;
    }
}
