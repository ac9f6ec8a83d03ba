"""`python -m benchmarks.gpu_host_time`: our share of a repeated GPU call's host time. It needs no GPU.

The calls are recorded over the tests' stand-in. Its launches and allocations are then made to do nothing.
"""

from functools import partial

import cupy
import pytest
import torch

import perflab
from perflab.backends.cuda.arrays import upload
from perflab.measure.timing import Effort, best, time_calls
from tests.emulator import driver, torch_cuda
from tests.helpers import randn


def as_tensor(array):
    return torch.from_numpy(array).cuda()


def calls(on_gpu):
    x, weight, bias = randn(1, 8, 6, 6), randn(8, 8, 3, 3), randn(8)
    layer, fused = perflab.Conv2d(weight, bias, activation=lambda y: y * y), perflab.fuse(lambda x, y: x * y + 1)
    return {
        "conv2d": partial(perflab.conv2d, *map(on_gpu, (x, weight, bias)), padding=1),
        "Conv2d with an activation": partial(layer, on_gpu(x)),
        "upsample_trilinear": partial(perflab.upsample_trilinear, on_gpu(randn(1, 2, 3, 4, 5)), scale_factor=2),
        "a fused function": partial(fused, on_gpu(x), on_gpu(x)),
    }


def silence(patch):
    """What is left is perflab's own Python, and CuPy's making of an array."""
    pointer, stream = driver.pooled(1 << 20), driver.Stream(null=True)
    patch.setattr(driver.RawKernel, "__call__", lambda self, grid, block, args, shared_mem, stream: None)
    patch.setattr(cupy.cuda, "alloc", lambda size: pointer)
    patch.setattr(cupy.cuda, "get_current_stream", lambda device: stream)
    patch.setattr(cupy.cuda.runtime, "getDevice", lambda: 0)
    # Attributes that torch answers in C.
    patch.setattr(torch.Tensor, "is_cuda", True)
    patch.setattr(torch.Tensor, "get_device", staticmethod(int))


if __name__ == "__main__":
    with pytest.MonkeyPatch.context() as patch, driver.installed(patch), torch_cuda.installed(patch):
        result, allocate = [as_tensor(randn(1))], torch.empty_strided
        # A replay keeps the function that it was recorded with, so this one is told when to stop allocating.
        is_silent = []
        patch.setattr(torch, "empty_strided", lambda *a, **k: result[0] if is_silent else allocate(*a, **k))
        by_library = {"CuPy": calls(upload), "torch": calls(as_tensor)}
        for each in by_library.values():
            for call in each.values():
                call()
        silence(patch)
        is_silent.append(True)
        named = {f"{name}, {library}": call for library, each in by_library.items() for name, call in each.items()}
        for name, rounds in time_calls(named, Effort(100, 0.003)).items():
            print(f"{name}: {best(rounds) * 1e6:.1f} us")
