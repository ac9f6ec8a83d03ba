// Resampling of any type, with any edge: a thread for each output, which blends its neighbours or copies the nearest.
//
// With PERFLAB_ARGMAX it blends each class in turn and writes the number of the largest, so no logits are stored.
#include "perflab.cuh"

using result_t = PERFLAB_RESULT;

// The result has no gaps. Its channels are `inner` if they lie last, and `outer` if not. Outputs before `starts` or
// from `stops` on, along any axis, are the constant.
struct Grid {
    offset_t threads, classes;
    Divisor inner, width, height, depth, outer;
    offset_t source_steps[5], starts[3], stops[3];
};

// Output i along one axis. `bias` is the share of the constant beyond the ends.
struct Between {
    offset_t low, high;
    sum_t low_weight, high_weight, bias;

    template <typename Line>
    DEVICE sum_t of(Line line) const { return bias + low_weight * line(low) + high_weight * line(high); }
};

// An integer is rounded as by SciPy: halves go away from zero, and the type's range is a limit.
DEVICE result_t as_result(sum_t value) {
#ifdef PERFLAB_GREATEST
    value = value != value ? 0 : value + (value > 0 ? 0.5 : -0.5);
    value = value < PERFLAB_LEAST ? PERFLAB_LEAST : value > PERFLAB_GREATEST ? PERFLAB_GREATEST : value;
#endif
    return result_t(value);
}

// The tables list depth, then height, then width.
// Asking for only four resident blocks keeps the compiler from spilling to fit eight.
extern "C" __global__ void __launch_bounds__(256, 4)
blend(const real_t* __restrict__ x, result_t* __restrict__ out, const offset_t* __restrict__ neighbours,
      const sum_t* __restrict__ weights, const result_t* __restrict__ constant, Grid grid) {
    offset_t image = thread_number();
    if (image >= grid.threads) return;
    out += image;
    const offset_t inner = take(image, grid.inner), w = take(image, grid.width), h = take(image, grid.height);
    const offset_t d = take(image, grid.depth), channel = inner + take(image, grid.outer);
    x += image * grid.source_steps[0] + channel * grid.source_steps[1];

    const auto is_sampled = [&](int axis, offset_t i) { return i >= grid.starts[axis] && i < grid.stops[axis]; };
    if (!(is_sampled(0, d) && is_sampled(1, h) && is_sampled(2, w))) {
        *out = *constant;
        return;
    }
    const auto between = [&](int axis, offset_t i) {
        const offset_t step = grid.source_steps[2 + axis];
        return Between{neighbours[2 * i] * step, neighbours[2 * i + 1] * step, weights[3 * i], weights[3 * i + 1],
                       weights[3 * i + 2]};
    };
    const Between planes = between(0, d), rows = between(1, grid.depth.value + h);
    const Between columns = between(2, grid.depth.value + grid.height.value + w);

#if PERFLAB_COPIES
    *out = x[planes.low + rows.low + columns.low];
#else
    const auto blended = [&](const real_t* volume) {
        return planes.of([&](offset_t plane) {
            return rows.of([&](offset_t row) {
                return columns.of([&](offset_t column) { return sum_t(volume[plane + row + column]); });
            });
        });
    };
#if PERFLAB_ARGMAX
    // As in torch, the first of equal values wins, a NaN is larger than any number, and 16-bit floats are compared so.
    sum_t best = 0;
    offset_t winner = 0;
#pragma unroll 1
    for (offset_t label = 0; label < grid.classes; ++label) {
        const sum_t value = sum_t(PERFLAB_LOGIT(blended(x + label * grid.source_steps[1])));
        if (label == 0 || !(value <= best || best != best)) {
            best = value;
            winner = label;
        }
    }
    *out = result_t(winner);
#else
    *out = as_result(blended(x));
#endif
#endif
}
