// Turns sums that wait in memory into outputs: those of a split depth, added in a fixed order, or cuBLAS's.
#include "conv.cuh"

// `sums` has a copy of the output for each split, and may be `out` itself.
extern "C" __global__ void __launch_bounds__(256)
finish(const sum_t* sums, const real_t* __restrict__ bias_or_null, const real_t* __restrict__ residual_or_null,
       real_t* out, Conv conv, Threads threads, offset_t splits) {
    const offset_t at = thread_number();
    if (at >= threads.count) return;
    sum_t total = bias_of(bias_or_null, place_of(at, threads).channel);
    for (offset_t split = 0; split < splits; ++split) total += sums[split * threads.count + at];
    out[at] = epilogue(total, residual_or_null, at, conv);
}
