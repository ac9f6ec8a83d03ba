// Writes each window out in full, which turns the conv into a matrix product. A thread copies one element.
// The result is an image with the output's pixels, and a channel for each term of each group.
#include "conv.cuh"

extern "C" __global__ void __launch_bounds__(256) im2col(const real_t* __restrict__ x, real_t* __restrict__ windows,
                                                         Conv conv, Threads threads, Terms terms, Divisor depth) {
    if (thread_number() >= threads.count) return;
    const Place place = place_of(thread_number(), threads);
    offset_t group = place.channel;
    const Place tap = tap_of(take(group, depth), terms, conv);
    windows[thread_number()] = pixel(x, conv.x, corner_of(place, group * conv.channels, conv) + tap);
}
