// Multiply-adds and nothing else, in chains enough to hide their latency. Its speed is the GPU's peak.
#include "perflab.cuh"

extern "C" __global__ void __launch_bounds__(256) multiply_add(float* data, int steps) {
    const float x = data[PERFLAB_CHAINS];
    float sums[PERFLAB_CHAINS], total = 0;
    EACH_LANE(PERFLAB_CHAINS) sums[lane] = data[lane];
#pragma unroll 16
    for (int step = 0; step < steps; ++step) {
        EACH_LANE(PERFLAB_CHAINS) sums[lane] = fmaf(sums[lane], x, x);
    }
    EACH_LANE(PERFLAB_CHAINS) total += sums[lane];
    if (total < 0) data[0] = total;  // never, but the compiler cannot know
}
