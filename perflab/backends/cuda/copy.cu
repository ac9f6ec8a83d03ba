// Copies between any two views of one shape, converting the type. Axes come innermost first.
#include "perflab.cuh"

using source_t = PERFLAB_SOURCE;
using target_t = PERFLAB_TARGET;

struct Views {
    offset_t elements;
    Divisor lengths[PERFLAB_AXES];
    offset_t source_steps[PERFLAB_AXES], target_steps[PERFLAB_AXES];
};

// With no source it writes zeros.
extern "C" __global__ void copy_view(const source_t* source_or_null, target_t* target, Views views) {
    offset_t element = thread_number(), from = 0, to = 0;
    if (element >= views.elements) return;
#pragma unroll
    for (int axis = 0; axis < PERFLAB_AXES; ++axis) {
        const offset_t position = take(element, views.lengths[axis]);
        from += position * views.source_steps[axis];
        to += position * views.target_steps[axis];
    }
    target[to] = source_or_null ? target_t(sum_t(source_or_null[from])) : target_t(0);
}
