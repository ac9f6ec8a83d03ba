"""Runs a kernel's unchanged text on the CPU, and does cuBLAS's products in NumPy."""

import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

import numpy as np

# As in NVIDIA's headers: cudaDataType, and cublasComputeType_t.
DATA_TYPES, COMPUTE_TYPES = {0: "float32", 1: "float64", 2: "float16", 14: "bfloat16"}, {68: "float32", 70: "float64"}
HEADER = Path(__file__).parent / "cuda_on_cpu.h"
BUILT = Path(__file__).parents[2] / ".pytest_cache" / "emulator"
FLAGS = [
    "-std=c++17",
    "-O1",
    "-shared",
    "-fPIC",
    "-w",
    "-U_FORTIFY_SOURCE",
    "-fno-strict-aliasing",
    "-ffp-contract=off",
    "-fcf-protection=none",
    "-fsanitize=alignment,bounds,signed-integer-overflow,shift-exponent,integer-divide-by-zero",
    "-fsanitize-undefined-trap-on-error",
]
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


class Kernel:
    """`parameters` has each one's size, and whether it is a "value", or a pointer that it "reads" or "writes"."""

    def __init__(self, text, name):
        library, self.name, self._has_barrier = compiled(text, name), name, "__syncthreads" in text
        self._run, self.parameters = library[f"run_{name}"], []
        while size := library[f"size_in_{name}"](place := len(self.parameters)):
            self.parameters.append((size, ("value", "reads", "writes")[library[f"use_in_{name}"](place)]))

    def run(self, grid, block, values, backwards):
        addresses = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        if fault := self._run(grid, block, addresses, self._has_barrier, backwards):
            raise KernelFault(f"{self.name} {FAULTS[fault]}")


def matrices(address, code, leading, step, batch, rows, columns, turned=False):
    """cuBLAS's contract: matrices lie in columns, and a leading dimension is at least a column's length."""
    if turned:
        return matrices(address, code, leading, step, batch, columns, rows).transpose(0, 2, 1)
    assert rows <= leading < 2**31
    dtype = np.dtype(DATA_TYPES[code])
    first = np.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), f"u{dtype.itemsize}")
    strides = np.array([step, 1, leading]) * dtype.itemsize
    return np.lib.stride_tricks.as_strided(first, (batch, rows, columns), strides).view(dtype)


def number_at(address, compute):
    dtype = np.dtype(COMPUTE_TYPES[compute])
    return np.frombuffer(ctypes.string_at(address, dtype.itemsize), dtype)[0]


def _widened(matrix, dtype):
    """A bfloat16 is the upper half of a float32. NumPy alone cannot convert it."""
    if matrix.dtype.name == "bfloat16":
        return (matrix.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return matrix.astype(dtype)


def multiply(alpha, a, b, beta, c):
    with np.errstate(all="ignore"):
        product = alpha * (_widened(a, alpha.dtype) @ _widened(b, alpha.dtype))
        c[...] = product + beta * c if beta else product
