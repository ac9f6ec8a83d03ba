"""The launch function's checks, and the faults that the emulator must catch."""

import numpy as np
import pytest

from perflab.backends.cuda import arrays
from perflab.backends.cuda.launch import Launch, launch
from perflab.backends.cuda.source import Source
from tests.emulator.kernels import KernelFault
from tests.helpers import ar

REVERSE = """#include "perflab.cuh"
extern "C" __global__ void reverse(const float* x, float* out, int count) {
    __shared__ float held[64];
    held[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    out[threadIdx.x] = held[count - 1 - threadIdx.x];
}
"""
DIVIDE = """#include "perflab.cuh"
extern "C" __global__ void divide(int* numbers, Divisor divisor) { take(numbers[threadIdx.x], divisor); }
"""


def reversed_by(text):
    out = arrays.empty((64,), np.dtype("f4"))
    launch(Source.of("reverse.cu", text), "reverse", 1, 64, [arrays.upload(ar(64)), out, 64])
    return arrays.download(out)


def test_the_sound_kernel_passes(gpu):
    np.testing.assert_array_equal(reversed_by(REVERSE), ar(64)[::-1])


@pytest.mark.emulated
@pytest.mark.parametrize("backwards", [False, True])
def test_a_missing_barrier_reads_poison(emulator, backwards):
    emulator.backwards = backwards
    assert np.isnan(reversed_by(REVERSE.replace("__syncthreads();", ""))).sum() == 32


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("sound", "planted", "at_end", "message"),
    [
        ("out[threadIdx.x]", "out[threadIdx.x + 1]", True, "outside its arrays"),
        ("x[threadIdx.x]", "x[int(threadIdx.x) - 1]", False, "outside its arrays"),
        ("count - 1 -", "count -", True, "out of bounds"),
        ("__syncthreads();", "if (threadIdx.x < 32) __syncthreads();", True, "different barriers"),
        ("x[threadIdx.x]", "reinterpret_cast<const Vector<float, 4>*>(x + 1)->lanes[0]", True, "misaligned"),
    ],
)
def test_planted_faults_are_caught(emulator, sound, planted, at_end, message):
    emulator.memory.at_end = at_end
    with pytest.raises(KernelFault, match=message):
        reversed_by(REVERSE.replace(sound, planted, 1))


def test_arguments_and_limits_are_checked(gpu):
    source, x = Source.of("reverse.cu", REVERSE), arrays.upload(ar(64))
    for error, message, grid, block, arguments in (
        (TypeError, "takes x, out, count", 1, 64, [x, x]),
        (TypeError, "x takes a CuPy array of float32, got numpy", 1, 64, [ar(64), x, 64]),
        (TypeError, "out takes a CuPy array", 1, 64, [x, None, 64]),
        (TypeError, "float64", 1, 64, [arrays.upload(np.ones(64)), x, 64]),
        (TypeError, "count takes int32, got 64.0", 1, 64, [x, x, 64.0]),
        (TypeError, "count takes one int32, got int64", 1, 64, [x, x, np.int64(64)]),
        (ValueError, "cannot hold", 1, 64, [x, x, 2**31]),
        (ValueError, "limits", 2**31, 64, [x, x, 64]),
        (ValueError, "limits", 1, 1025, [x, x, 64]),
    ):
        with pytest.raises(error, match=message):
            launch(source, "reverse", grid, block, arguments)
    launch(source, "reverse", 0, 64, [x, x, 64])
    np.testing.assert_array_equal(arrays.download(x), ar(64))


def test_division_by_multiplying_is_exact(gpu):
    rng, source = np.random.default_rng(0), Source.of("divide.cu", DIVIDE, offset="int")
    for divisor in (1, 2, 3, 7, 641, 2**16, 2**30 + 1, 2**31 - 1, *rng.integers(1, 2**31, 50).tolist()):
        multiples = rng.integers(0, 2**31, 127) // divisor * divisor
        numbers = np.concatenate([multiples, np.maximum(multiples - 1, 0), [0, 2**31 - 1]]).astype(np.int32)
        resident = arrays.upload(numbers)
        Launch.of(source, "divide", 256, divisor)(resident)
        np.testing.assert_array_equal(arrays.download(resident), numbers // divisor)
