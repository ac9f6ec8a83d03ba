"""numba-cuda kernels for the tests of launch bounds."""

from numba import cuda, float32

HELD = 72


@cuda.jit(launch_bounds=(1024, 1))
def hungry(x, steps):
    held = cuda.local.array(HELD, float32)
    for at in range(HELD):
        held[at] = x[cuda.threadIdx.x, at]
    for _ in range(steps):
        for at in range(HELD):
            held[at] = held[at] * held[at] + x[0, 0]  # spills
    for at in range(HELD):
        x[cuda.threadIdx.x, at] = held[at]


@cuda.jit(device=True)
def halved(value):
    return value * 0.3  # widens


@cuda.jit
def staged(x, picks):
    tile = cuda.shared.array(256, float32)
    extra = cuda.shared.array(0, float32)
    counts = cuda.local.array(64, float32)
    own = cuda.threadIdx.x
    tile[own] = extra[own] = x[own]
    cuda.syncthreads()
    for at in range(64):
        counts[at] = tile[at]
    counts[picks[own]] += extra[own + 1]  # indexes
    x[own] = halved(counts[picks[own + 1]])
