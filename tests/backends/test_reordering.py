"""Each copy of a block, between views that touch a guard page."""

import ctypes

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

from perflab.backends.cpu.sweep import Sweep
from perflab.backends.cpu.tiling import Tiling
from perflab.core.target import Target
from perflab.loops.walk import Walk
from tests.helpers import TINY_CACHES, VECTOR_UNITS, guarded, scattered

LENGTHS = [1, 1, 2, 3, 3, 4, 7, 16, 17, 33, 50]
UNITS_AND_TYPES = [("16 lanes", "u4"), ("16 lanes", "u1"), ("8 lanes", "u2"), ("4 lanes", "u8")]


def copy(source, result, target):
    """Gives the name of the routine that did it."""
    shape = result.shape
    steps = [[step if n > 1 else 0 for step, n in zip(each.strides, shape, strict=True)] for each in (source, result)]
    tiling = Tiling(Walk([*shape], steps, [source.itemsize] * 2), target, inputs=1, tiled=[0])
    Sweep(tiling, None, []).job(threads=1).run(source, result)
    return tiling.copy(0, *steps).function.__name__.removeprefix("copy_")


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "dtype"), UNITS_AND_TYPES)
def test_a_copy_between_any_strides_writes_its_elements_and_no_others(unit, dtype):
    rng, target, used = np.random.default_rng(0), Target("", *VECTOR_UNITS[unit], **TINY_CACHES, threads=1), set()
    for case in range(400):
        shape = tuple(int(length) for length in rng.choice(LENGTHS, 3))
        source, result = scattered(rng, shape, dtype), scattered(rng, shape, dtype)
        if case % 4 == 0:
            source = np.broadcast_to(source[:1], shape)
        result[...] = 1
        low, high = byte_bounds(result)
        before = ctypes.string_at(low, high - low)
        used.add(copy(source, result, target))
        np.testing.assert_array_equal(result, source, f"case {case}")
        result[...] = 1
        assert ctypes.string_at(low, high - low) == before, f"case {case}"
    assert used >= {"runs", "squares", "zipping", "unzipping", "reversing", "strided"}


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "dtype"), UNITS_AND_TYPES)
def test_a_few_constants_are_repeated_along_a_row(unit, dtype):
    rng, target = np.random.default_rng(0), Target("", *VECTOR_UNITS[unit], 1 << 15, 1 << 20, 1 << 23, threads=1)
    for shape in (2, 301, 1), (3, 257, 2), (7, 1001, 3):
        source = np.broadcast_to(scattered(rng, (shape[0], 1, shape[2]), dtype), shape)
        result = guarded(np.zeros(shape, dtype, order="F"))
        assert copy(source, result, target) == "repeating"
        np.testing.assert_array_equal(result, source)
