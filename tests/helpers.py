import ctypes
import math
import mmap
import subprocess
import sys
import textwrap
import threading
import tracemalloc

import numpy as np

import perflab
from perflab.backends.cpu.host import host_target
from perflab.backends.cuda.work import HOST, modelled_host_rates, modelled_kernel_rates
from perflab.core.operation import OPERATIONS
from perflab.core.target import fingerprint
from perflab.dispatch.rates import Calibration, GpuCalibration
from perflab.measure.checking import TOLERANCES
from perflab.ops.conv.problem import ConvOptions, ConvProblem
from perflab.ops.upsample.op import UPSAMPLE, UPSAMPLE_BACKWARD
from perflab.runtime import state

# (vector bytes, registers) of NEON, AVX2 and AVX-512. LLVM splits or joins vectors to suit the host.
VECTOR_UNITS = {"4 lanes": (16, 32), "8 lanes": (32, 16), "16 lanes": (64, 32)}
# Caches so small that even small problems are cut into many blocks.
TINY_CACHES = {"l1_bytes": 2048, "l2_bytes": 8192, "l3_bytes": 16384}
_libc = ctypes.CDLL(None)


def guarded_bytes(size, at_end=True):
    """Memory between two pages that kill the process when touched, flush against one of them."""
    pages = math.ceil(size / mmap.PAGESIZE) + 2
    raw = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    raw[:] = 0xFF  # NaN in every float type
    for page in (0, pages - 1):
        address = ctypes.c_void_p(raw.ctypes.data + page * mmap.PAGESIZE)
        assert _libc.mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = (pages - 1) * mmap.PAGESIZE - size if at_end else mmap.PAGESIZE
    return raw[start : start + size]


def guarded_scratch(shape, dtype, strides=None, what=""):
    return guarded_bytes(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


def guarded(array, at_end=True):
    """A copy of a gapless array, with the same strides, next to a guard page."""
    copy = np.ndarray(array.shape, array.dtype, guarded_bytes(array.nbytes, at_end), 0, array.strides)
    copy[...] = array
    return copy


def scattered(rng, shape, dtype, like=None):
    """Small integers, with axes in any order, some of them backwards, and perhaps gaps. Or with the strides of `like`.

    Its first or its last element in memory lies at a guard page.
    """
    dtype, strides = np.dtype(dtype), [0] * len(shape)
    step = dtype.itemsize * int(rng.choice([1, 1, 1, 1, 1, 1, 2, 3, 11]))
    for axis in rng.permutation(len(shape)):
        strides[axis] = -step if rng.random() < 0.15 else step
        step *= shape[axis] + (rng.random() < 0.15)
    strides = strides if like is None else like.strides
    reaches = [step * (length - 1) for step, length in zip(strides, shape, strict=True)]
    memory = guarded_bytes(sum(map(abs, reaches)) + dtype.itemsize, at_end=rng.random() < 0.7)
    array = np.ndarray(shape, dtype, memory.data, -sum(reach for reach in reaches if reach < 0), strides)
    array[...] = rng.integers(0 if dtype.kind == "u" else -9, 10, shape)
    return array


def ar(*shape):
    return np.arange(math.prod(shape), dtype=np.float32).reshape(shape)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def randn(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def channels_last(array):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def public_call(problem, inputs):
    return OPERATIONS[problem.operation].call(problem, inputs)


def calibrate_as_free(spec, kernel="cuda_direct"):
    rates = {HOST: dict.fromkeys(modelled_host_rates(spec), 0), kernel: dict.fromkeys(modelled_kernel_rates(spec), 0)}
    state.use_calibration(Calibration(fingerprint(host_target()), {}, GpuCalibration(spec, rates)))


def awkward_problems():
    """One small problem for each kind of kernel."""
    for side, stride, groups, width in ((3, 1, 1, 19), (1, 1, 1, 19), (3, 1, 19, 1), (5, 1, 19, 1), (3, 2, 1, 19)):
        options = ConvOptions.checked((groups * width, width, side, side), stride, side // 2, 1, groups)
        yield ConvProblem.of(options, (2, groups * width, 11, 13), "float32", "channels_last", prepared=False)
    yield next(UPSAMPLE.awkward())
    yield next(UPSAMPLE_BACKWARD.awkward())


def eligible(operation, *args, **kwargs):
    return [c.name for c in perflab.explain(operation, *args, **kwargs).candidates if not c.rejected]


def on_every_kernel(operation, *args, **kwargs):
    """The answer of each kernel that can run the call."""
    names = eligible(operation, *args, **kwargs)
    assert names
    return {name: operation(*args, **kwargs, kernel=name) for name in names}


def assert_close(got, expected, note="", floor=0.0):
    """In relative norm. `floor` is the usual size of an element, for results that happen to cancel."""
    assert got.shape == np.shape(expected), note
    scale = max(np.linalg.norm(np.ravel(expected)), floor * math.sqrt(got.size))
    assert np.linalg.norm((got.astype(np.float64) - expected).ravel()) <= TOLERANCES[got.dtype.name] * scale, note


def awkward_views(array, folder):
    """The same values, stored in ways that a kernel might not expect."""
    spaced = np.zeros([2 * length for length in array.shape], array.dtype)[(slice(None, None, 2),) * array.ndim]
    spaced[...] = array
    unaligned = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
    unaligned[...] = array
    record = np.zeros(array.shape, [("value", array.dtype), ("tag", "u1")])["value"]
    record[...] = array
    read_only = array.copy()
    read_only.flags.writeable = False
    path = folder / f"{'x'.join(map(str, array.shape))}.npy"
    np.save(path, array)
    return {
        "spaced": spaced,
        "reversed": np.flip(np.flip(array).copy()),
        "fortran": np.asfortranarray(array),
        "big-endian": array.astype(array.dtype.newbyteorder(">")),
        "unaligned": unaligned,
        "field of a record": record,
        "read-only": read_only,
        "memory-mapped": np.load(path, mmap_mode="r"),
    }


def peak_bytes(call):
    """NumPy memory that a compiled call takes, on a new thread so that its scratch is counted."""
    call()
    tracemalloc.start()
    try:
        thread = threading.Thread(target=call)
        thread.start()
        thread.join()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def python(code, **options):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True, timeout=300, **options
    )
    assert done.returncode == 0, (done.returncode, done.stderr)
    return done.stdout.strip()
