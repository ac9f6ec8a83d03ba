// Trilinear resampling in the structure that PyTorch had in 2021: a thread for each output voxel, which loops over
// the batch and the channels, and indexes through nested accessors with 64-bit strides.
//
// It is here to be studied. The compiler unrolls the channel loop and keeps a 64-bit address for each of the eight
// neighbours in each copy. A bound of 1024 threads leaves 64 registers for all that, so it spills.
#include "perflab.cuh"

#ifndef PERFLAB_THREADS
#define PERFLAB_THREADS 1024
#endif

// Batch, channels, depth, height and width. Strides count elements.
struct Tensor {
    offset_t sizes[5], strides[5];
};

// `tensor[n][c][d][h][w]`: each bracket moves the pointer, and drops an axis.
template <typename T, int axes>
struct Accessor {
    T* data;
    const offset_t* strides;

    DEVICE decltype(auto) operator[](offset_t i) const {
        if constexpr (axes == 1) {
            return (data[strides[0] * i]);
        } else {
            return Accessor<T, axes - 1>{data + strides[0] * i, strides + 1};
        }
    }
};

// The two inputs around an output, along one axis. The tables list depth, then height, then width.
struct Between {
    int low, high;
    sum_t low_weight, high_weight;
};

struct Voxel {
    int z, y, x;
    Between d, h, w;
};

DEVICE Voxel voxel_of(offset_t number, const Tensor& output, const int* neighbours, const sum_t* weights) {
    const auto between = [&](offset_t i) {
        return Between{neighbours[2 * i], neighbours[2 * i + 1], weights[2 * i], weights[2 * i + 1]};
    };
    const offset_t depth = output.sizes[2], height = output.sizes[3], width = output.sizes[4];
    const int z = number / (height * width), y = number / width % height, x = number % width;
    return {z, y, x, between(z), between(depth + y), between(depth + height + x)};
}

extern "C" __global__ void __launch_bounds__(PERFLAB_THREADS)
voxel_forward(const real_t* source, real_t* target, const int* neighbours, const sum_t* weights, Tensor input,
              Tensor output) {
    if (thread_number() >= output.sizes[2] * output.sizes[3] * output.sizes[4]) return;
    const auto [z, y, x, d, h, w] = voxel_of(thread_number(), output, neighbours, weights);
    const Accessor<const real_t, 5> in{source, input.strides};
    const Accessor<real_t, 5> out{target, output.strides};
    const int batch = input.sizes[0], channels = input.sizes[1];

    for (int n = 0; n < batch; ++n) {
        for (int c = 0; c < channels; ++c) {
            out[n][c][z][y][x] =
                d.low_weight * (h.low_weight * (w.low_weight * in[n][c][d.low][h.low][w.low] +
                                                w.high_weight * in[n][c][d.low][h.low][w.high]) +
                                h.high_weight * (w.low_weight * in[n][c][d.low][h.high][w.low] +
                                                 w.high_weight * in[n][c][d.low][h.high][w.high])) +
                d.high_weight * (h.low_weight * (w.low_weight * in[n][c][d.high][h.low][w.low] +
                                                 w.high_weight * in[n][c][d.high][h.low][w.high]) +
                                 h.high_weight * (w.low_weight * in[n][c][d.high][h.high][w.low] +
                                                  w.high_weight * in[n][c][d.high][h.high][w.high]));
        }
    }
}

// Each gradient is scattered to its eight inputs, into sums that start at zero. The order of the atomic additions
// changes from run to run, and the last bits with it.
extern "C" __global__ void __launch_bounds__(PERFLAB_THREADS)
voxel_backward(const real_t* source, sum_t* target, const int* neighbours, const sum_t* weights, Tensor input,
               Tensor output) {
    if (thread_number() >= output.sizes[2] * output.sizes[3] * output.sizes[4]) return;
    const auto [z, y, x, d, h, w] = voxel_of(thread_number(), output, neighbours, weights);
    const Accessor<const real_t, 5> grad{source, output.strides};
    const Accessor<sum_t, 5> sums{target, input.strides};
    const int batch = input.sizes[0], channels = input.sizes[1];

    for (int n = 0; n < batch; ++n) {
        for (int c = 0; c < channels; ++c) {
            const sum_t value = grad[n][c][z][y][x];
            atomicAdd(&sums[n][c][d.low][h.low][w.low], d.low_weight * h.low_weight * w.low_weight * value);
            atomicAdd(&sums[n][c][d.low][h.low][w.high], d.low_weight * h.low_weight * w.high_weight * value);
            atomicAdd(&sums[n][c][d.low][h.high][w.low], d.low_weight * h.high_weight * w.low_weight * value);
            atomicAdd(&sums[n][c][d.low][h.high][w.high], d.low_weight * h.high_weight * w.high_weight * value);
            atomicAdd(&sums[n][c][d.high][h.low][w.low], d.high_weight * h.low_weight * w.low_weight * value);
            atomicAdd(&sums[n][c][d.high][h.low][w.high], d.high_weight * h.low_weight * w.high_weight * value);
            atomicAdd(&sums[n][c][d.high][h.high][w.low], d.high_weight * h.high_weight * w.low_weight * value);
            atomicAdd(&sums[n][c][d.high][h.high][w.high], d.high_weight * h.high_weight * w.high_weight * value);
        }
    }
}
