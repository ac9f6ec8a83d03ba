// The conv as a matrix product, pixels by terms times terms by filters, without the first matrix ever being written.
//
// A block of 16 x 16 threads makes a square tile of pixels by filters. It copies a few terms of each side into
// shared memory, and each thread adds their products to its own small square, held in registers. With a tile of
// 128, an element loaded from memory serves 128 multiply-adds, and 16 read from shared memory serve 64.
// There are two shared buffers: the loads for the next step are in flight while this step is multiplied.
#include "conv.cuh"

constexpr int tile = PERFLAB_TILE, step = PERFLAB_STEP, block_threads = 256;
constexpr int owned = tile / 16, copies = tile * step / block_threads;
// Rows that are 4 longer put the threads that store down a column on different banks.
constexpr int row_length = tile + 4;

struct Product {
    offset_t pixels, depth, outputs, depth_per_split;
    Divisor planes, rows, columns, filter_tiles, pixel_tiles, groups;
};

// A thread owns runs of four, 64 apart, so that a warp's reads of shared memory do not collide.
DEVICE int owned_position(int thread, int index) { return index / 4 * 64 + thread * 4 + index % 4; }

DEVICE Place place_of_pixel(offset_t number, offset_t channel, const Product& product) {
    Place place{};
    place.channel = channel;
    place.x = take(number, product.columns);
    place.y = take(number, product.rows);
    if constexpr (volume) place.z = take(number, product.planes);
    place.image = number;
    return place;
}

// Writes a thread's square. `across` runs along the output's contiguous axis, and `down` along the other.
// A long sum comes in parts: the first gets the bias, the others add to it, and the last has the epilogue.
template <typename T>
DEVICE void deliver(T* out, bool is_first, bool is_last, const real_t* bias_or_null, const real_t* residual,
                    const sum_t (&sums)[owned][owned], const Conv& conv, const Product& product, offset_t first_pixel,
                    offset_t group, offset_t first_filter) {
    const auto finished = [&](sum_t sum, offset_t at) { return is_last ? epilogue(sum, residual, at, conv) : sum; };
#pragma unroll
    for (int down = 0; down < owned; ++down) {
#pragma unroll
        for (int across = 0; across < owned; across += 4) {
            const int slow = owned_position(threadIdx.x / 16, down), fast = owned_position(threadIdx.x % 16, across);
            const offset_t number = first_pixel + (channels_last ? slow : fast);
            const offset_t in_group = first_filter + (channels_last ? fast : slow),
                           filter = group * conv.filters + in_group;
            if (number >= product.pixels || in_group >= conv.filters) continue;
            const offset_t count = channels_last ? conv.filters - in_group : product.pixels - number;

            Vector<sum_t, 4> values;
            EACH_LANE(4) {
                values[lane] = sums[down][across + lane];
                if (is_first && lane < count) values[lane] += bias_of(bias_or_null, channels_last ? filter + lane : filter);
            }
            const Place place = place_of_pixel(number, filter, product);
            const offset_t first = offset_in(conv.out, place);
            if (channels_last || place.y * conv.out.columns + place.x + 4 <= conv.out.rows * conv.out.columns) {
                const auto earlier = is_first ? Vector<sum_t, 4>{} : load<sum_t, 4>(out + first, 1, count);
                EACH_LANE(4) if (lane < count) values[lane] = finished(values[lane] + earlier[lane], first + lane);
                store(out + first, values, 1, count);
                continue;
            }
            EACH_LANE(4) if (lane < count) {  // the run goes on in the next plane
                const offset_t at = offset_in(conv.out, place_of_pixel(number + lane, filter, product));
                out[at] = finished(is_first ? values[lane] : values[lane] + out[at], at);
            }
        }
    }
}

// real_t, or sum_t when `out` holds partial sums: a copy of the output for each split of the depth. With too
// few tiles to fill the GPU, blocks split the depth too, and finish.cu adds their sums.
using result_t = PERFLAB_RESULT;

extern "C" __global__ void __launch_bounds__(256, PERFLAB_BLOCKS)
implicit_gemm(const real_t* __restrict__ x, const real_t* __restrict__ weight, const real_t* __restrict__ bias_or_null,
              const real_t* __restrict__ residual_or_null, result_t* __restrict__ out, Conv conv, Terms terms,
              Product product) {
    __shared__ Vector<sum_t, 4> inputs[2][step][row_length / 4], weights[2][step][row_length / 4];

    // Blocks that run together share their pixels, which then come from L2.
    offset_t split = blockIdx.x;
    const offset_t first_filter = take(split, product.filter_tiles) * tile;
    const offset_t first_pixel = take(split, product.pixel_tiles) * tile;
    const offset_t group = take(split, product.groups);
    const offset_t begin = split * product.depth_per_split,
                   end = lesser(begin + product.depth_per_split, product.depth);

    // A warp copies along whichever axis is contiguous: terms for the weights, and pixels or terms for the inputs.
    const int thread = threadIdx.x, own_term = thread % step;
    const auto own_row = [&](int copy) { return thread / step + copy * (block_threads / step); };
    const auto input_row = [&](int copy) { return channels_last ? own_row(copy) : thread % tile; };
    const auto input_term = [&](int copy) {
        return channels_last ? own_term : thread / tile + copy * (block_threads / tile);
    };

    // Rows past the end repeat the last one. Their sums are never delivered.
    Place corner[copies];
    offset_t corner_offset[copies], filter_start[copies];
    EACH_LANE(copies) {
        const Place place = place_of_pixel(lesser(first_pixel + input_row(lane), product.pixels - 1), 0, product);
        corner[lane] = corner_of(place, group * conv.channels, conv);
        corner_offset[lane] = offset_in(conv.x, corner[lane]);
        filter_start[lane] =
            (group * conv.filters + lesser(first_filter + own_row(lane), conv.filters - 1)) * product.depth;
    }

    sum_t next_inputs[copies], next_weights[copies];
    const auto fetch = [&](offset_t start) {
        EACH_LANE(copies) {
            const offset_t term = start + input_term(lane);
            const Place tap = tap_of(lesser(term, end - 1), terms, conv);
            const bool inside = term < end && holds(conv.x, corner[lane] + tap);
            next_inputs[lane] = inside ? sum_t(x[corner_offset[lane] + offset_in(conv.x, tap)]) : sum_t(0);
            next_weights[lane] =
                start + own_term < end ? sum_t(weight[filter_start[lane] + start + own_term]) : sum_t(0);
        }
    };

    const auto& across = channels_last ? weights : inputs;
    const auto& down = channels_last ? inputs : weights;
    int buffer = 0;
    fetch(begin);
    for (offset_t part = begin; part < end; part += longest_sum) {
        sum_t sums[owned][owned] = {};
        for (offset_t start = part; start < lesser(part + longest_sum, end); start += step, buffer ^= 1) {
            EACH_LANE(copies) {
                inputs[buffer][input_term(lane)][input_row(lane) / 4][input_row(lane) % 4] = next_inputs[lane];
                weights[buffer][own_term][own_row(lane) / 4][own_row(lane) % 4] = next_weights[lane];
            }
            // One barrier is enough: a thread that runs ahead writes to the other buffer, then waits here.
            __syncthreads();
            fetch(start + step);
#pragma unroll
            for (int term = 0; term < step; ++term) {
                Vector<sum_t, 4> a[owned / 4], d[owned / 4];
                EACH_LANE(owned / 4) {
                    a[lane] = across[buffer][term][lane * 16 + thread % 16];
                    d[lane] = down[buffer][term][lane * 16 + thread / 16];
                }
                EACH_LANE(owned * owned) {
                    const int i = lane / owned, j = lane % owned;
                    sums[i][j] += d[i / 4][i % 4] * a[j / 4][j % 4];
                }
            }
        }
        deliver(out + split * product.outputs, part == begin, end - part <= longest_sum, bias_or_null, residual_or_null,
                sums, conv, product, first_pixel, group, first_filter);
    }
}
