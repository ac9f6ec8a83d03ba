"""A GPU made of host memory and g++. It replaces `Device`, and all above that runs as it would on hardware."""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from perflab.backends.cuda.blas import COMPUTE_TYPES, DATA_TYPES
from perflab.backends.cuda.specs import published_gpu
from perflab.core.layout import round_up
from tests.helpers import guarded_bytes

HEADER = Path(__file__).parent / "cuda_on_cpu.h"
BUILT = Path(__file__).parents[2] / ".pytest_cache" / "emulator"
FLAGS = [
    "-std=c++17", "-O1", "-shared", "-fPIC", "-w", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-ffp-contract=off",
    "-fcf-protection=none", "-fsanitize=alignment,bounds,signed-integer-overflow,shift-exponent,integer-divide-by-zero",
    "-fsanitize-undefined-trap-on-error",
]  # fmt: skip
FAULTS = {
    1: "touched memory outside its arrays",
    2: "has undefined behaviour: a misaligned access, an index out of bounds or an overflow",
    3: "has threads that wait at different barriers",
}


class KernelFault(AssertionError):
    pass


def compiled(text, kernel):
    program = f"{HEADER.read_text()}\n{text}\nEMULATE({kernel})\n"
    path = BUILT / f"{hashlib.sha256(repr((program, FLAGS)).encode()).hexdigest()[:24]}.so"
    if not path.exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        done = subprocess.run(
            ["g++", *FLAGS, "-xc++", "-", "-o", partial], input=program, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        partial.replace(path)
    return ctypes.CDLL(str(path))


class Emulator:
    """`backwards` runs the last block and the last thread first. `at_end` says which end of an array is guarded."""

    number = 0

    def __init__(self):
        import cupy

        self.cupy, self.backwards, self.at_end = cupy, False, True
        self.gpu = replace(published_gpu("T4"), name="emulator", multiprocessors=4, l2_bytes=1 << 16)
        self.copied_bytes = 0

    def selected(self, stream=None):
        return contextlib.nullcontext()

    def allocate(self, size, kept=False):
        """Full of NaN. The size is rounded up for alignment, so a guard page can be up to 15 bytes off."""
        memory = guarded_bytes(round_up(max(size, 1), 16), self.at_end)
        return self.cupy.cuda.MemoryPointer(self.cupy.cuda.UnownedMemory(memory.ctypes.data, size, memory, 0), 0)

    def write(self, target, address):
        self.copied_bytes += target.nbytes
        ctypes.memmove(target.data.ptr, address, target.nbytes)

    def read(self, source, address):
        self.copied_bytes += source.nbytes
        ctypes.memmove(address, source.data.ptr, source.nbytes)

    def copy(self, source, target):
        ctypes.memmove(target.data.ptr, source.data.ptr, source.nbytes)

    def fused_by_cupy(self, function):
        return None

    def synchronize(self):
        pass

    def seconds(self, call, head_start):
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    def load(self, source, name):
        library = compiled(source.text, name)

        def run(grid, block, arguments, shared_bytes):
            values = [a if isinstance(a, np.ndarray) else np.array(0 if a is None else a.data.ptr) for a in arguments]
            sizes = [library[f"size_in_{name}"](place) for place in range(len(values) + 1)]
            assert sizes == [*(value.nbytes for value in values), 0], f"{name} was passed arguments of other sizes"
            addresses = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
            if fault := library[f"run_{name}"](grid, block, addresses, "__syncthreads" in source.text, self.backwards):
                raise KernelFault(f"{name} {FAULTS[fault]}")

        return run

    def gemm(self, turn_a, turn_b, m, n, k, alpha, *rest):
        """cuBLAS's contract: matrices lie in columns, and a leading dimension is at least a column's length."""
        a, b, (beta, *c), (batch, compute, _) = rest[:4], rest[4:8], rest[8:13], rest[13:]
        sum_type = {code: np.dtype(name) for name, code in COMPUTE_TYPES.items()}[compute]

        def stack(address, code, leading, step, rows, columns, turned=False):
            if turned:
                return stack(address, code, leading, step, columns, rows).transpose(0, 2, 1)
            assert rows <= leading < 2**31
            dtype = {code: np.dtype(name) for name, code in DATA_TYPES.items()}[code]
            first = np.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype)
            return np.lib.stride_tricks.as_strided(
                first, (batch, rows, columns), np.array([step, 1, leading]) * dtype.itemsize
            )

        alpha, beta = (np.frombuffer(ctypes.string_at(at, sum_type.itemsize), sum_type)[0] for at in (alpha, beta))
        result = stack(*c, m, n)
        with np.errstate(all="ignore"):
            product = alpha * (stack(*a, m, k, turn_a).astype(sum_type) @ stack(*b, k, n, turn_b).astype(sum_type))
            result[...] = product + beta * result if beta else product
