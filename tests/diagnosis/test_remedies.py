"""A function with remedies is right for inputs unlike the example, and its loops are vectorised."""

import math
import pickle
import re

import numba
import numpy as np
import pytest
from numba import njit, prange
from numpy.lib.stride_tricks import as_strided

from benchmarks.loop_kernels import SLOW, square, vector
from perflab.diagnosis.numba_ir.builds import compiled_for
from tests.diagnosis.surveys import with_remedies

pytestmark = pytest.mark.slow


def assert_agrees(faster, make, **tolerance):
    """With the Python function, in what it returns and in what it writes."""
    ours, theirs = make(), make()
    got, expected = faster(*ours), faster.py_func(*theirs)
    for mine, right in zip((got, *ours), (expected, *theirs), strict=True):
        if right is not None:
            np.testing.assert_allclose(mine, right, **{"rtol": 1e-5} | tolerance)


def has_vector(faster, arguments, instruction):
    return re.search(rf"{instruction}[a-z ]* <\d+ x ", compiled_for(faster, arguments).get_llvm_str())


def test_an_index_that_is_negative_after_all_still_counts_from_the_end():
    @njit
    def kernel(x, out, start, stop, step, shift):
        for i in range(start, stop, step):
            out[i] = x[i + shift] + x[len(x) // 2 + 90 - i]
        i = start
        while i < stop:
            out[i] += x[shift - i] + x[2 * i - i]
            i += 1

    def make(*numbers):
        return lambda: (vector(200), vector(200, seed=1), *numbers)

    faster = with_remedies(kernel, ["negative index"], *make(0, 90, 1, 100)())
    for numbers in [(0, 90, 1, 100), (0, 90, 1, -5), (0, 90, 1, 50), (90, -1, -1, 3), (90, 0, -3, -40), (5, 5, 1, 0)]:
        assert_agrees(faster, make(*numbers))
    assert_agrees(faster, make(-9, 60, 7, -100))


def test_a_stride_is_checked_and_a_signature_is_kept():
    kernel, make = SLOW["declared"]
    faster = with_remedies(kernel, ["unknown layout"], *make(100))
    # Numba 0.62 works out such addresses as integers, which LLVM cannot follow.
    if numba.version_info.short >= (0, 68):
        assert has_vector(faster, make(100), "load") and not has_vector(kernel, make(100), "load")
    for step in (1, 2, -1):
        assert_agrees(faster, lambda step=step: (vector(200)[::step], vector(200)[::step]))
    with pytest.raises(TypeError, match="No matching definition"):
        faster(np.ones(3), np.ones(3))


def test_swapped_loops_and_a_sum_in_a_register_allow_for_overlap():
    kernel, _ = SLOW["product"]

    def overlapping():
        a = square(400) / 100
        return a, a, a

    for cause in ("strided access", "reduction"):
        faster = with_remedies(kernel, [cause], square(400), square(400), square(400))
        assert_agrees(faster, lambda: (square(400)[:7].copy(), square(400)[:, :9].copy(), np.ones((7, 9), np.float32)))
        assert_agrees(faster, lambda: (np.ones((3, 0), np.float32), np.ones((0, 3), np.float32), square(9)))
        assert_agrees(faster, overlapping)


def test_swapped_loops_allow_for_an_array_that_overlaps_itself():
    kernel, _ = SLOW["down_the_columns"]
    faster = with_remedies(kernel, ["strided access"], square(400), square(400))
    assert_agrees(faster, lambda: (square(400), as_strided(vector(400), (20, 20), (4, 8))))


def test_threads_keep_an_index_signed_and_allow_for_overlap():
    @njit
    def kernel(x, out):
        total = 0
        for i in prange(len(out)):
            out[i] = x[i] + -i
            total += -i // 2
        for _ in prange(3):
            out[0] *= 2
        return total

    def overlapping():
        x = vector(1000)
        return x[:-1], x[1:]

    faster = with_remedies(kernel, ["one thread"], vector(100), vector(100))
    assert "do_scheduling" in compiled_for(faster, overlapping()).get_llvm_str()
    assert_agrees(faster, lambda: (vector(1000), vector(1000)), atol=1e-3)
    assert_agrees(faster, overlapping, rtol=1e-3)


def test_all_remedies_together_vectorise_the_loop_and_keep_its_types():
    kernel, make = SLOW["all_at_once"]
    causes = ["scalar maths", "float64", "negative index", "reduction", "division check"]
    faster = with_remedies(kernel, causes, *make(100))
    assert re.search(r"call .*<\d+ x float> @perflab_exp", compiled_for(faster, make(100)).get_llvm_str())
    assert_agrees(faster, lambda: make(1001))
    assert_agrees(faster, lambda: (np.arange(-20, 5), vector(25, np.float64), 0), rtol=1e-13)
    assert faster(vector(9), np.zeros(9, np.float32), 0) == math.inf
    assert pickle.loads(pickle.dumps(faster)).remedies == faster.remedies


def test_a_helper_gets_its_remedy_and_the_users_own_does_not():
    @njit
    def inverse(value):
        return 1 / value

    @njit
    def kernel(x):
        for i in range(len(x)):
            x[i] = inverse(x[i]) / x[i]

    x = np.zeros(50)
    with_remedies(kernel, ["division check"], np.ones(50))(x)
    assert np.isinf(x).all()
    with pytest.raises(ZeroDivisionError):
        inverse(0.0)


def test_a_prange_kernel_takes_remedies_in_its_inner_loop():
    @njit(parallel=True)
    def kernel(a, lag):
        out = np.zeros(len(a))
        for i in prange(len(a)):
            for j in range(a.shape[1] - abs(lag)):
                out[i] += a[i, j + lag] * a[i, j]
        return out

    faster = with_remedies(kernel, ["reduction", "negative index"], square(2500, np.float64), 2)
    assert has_vector(faster, (square(4, np.float64), 1), "fadd")
    for lag in (2, -2):
        assert_agrees(faster, lambda lag=lag: (square(900, np.float64), lag))


def test_threads_keep_the_stores_into_a_view_from_a_helper():
    @njit
    def tail(array):
        return array[1:]

    @njit
    def kernel(x, out):
        view = tail(out)
        for i in range(len(x)):
            view[i] = x[i] * 2
        tail(x)[0] = 7

    faster = with_remedies(kernel, ["one thread"], vector(100), vector(101))
    assert_agrees(faster, lambda: (vector(50), vector(51)))


@pytest.mark.filterwarnings("error")
def test_threads_leave_broadcasting_and_slices_as_they_are():
    @njit
    def kernel(x, y, start, stop):
        z = x + y
        for i in range(len(z)):
            x[i] = z[i] * 2
        return len(x[start:stop])

    faster = with_remedies(kernel, ["one thread"], vector(100), vector(100), 1, 9)
    assert_agrees(faster, lambda: (vector(10), vector(1), 20, 5))


def test_threads_still_sum_in_a_register():
    kernel, make = SLOW["matrix_by_vector"]
    faster = with_remedies(kernel, ["one thread", "reduction"], *make(2500))
    assert has_vector(faster, make(2500), "fadd")
    assert_agrees(faster, lambda: make(900))


def test_a_helper_whose_result_is_stored_as_float64_gets_vector_maths_and_keeps_its_precision():
    @njit
    def decay(value):
        return math.exp(value * -0.1)

    @njit
    def kernel(x, out):
        for i in range(len(x)):
            out[i] = decay(x[i])

    x, out = vector(100), np.zeros(100)
    faster = with_remedies(kernel, ["float64", "scalar maths"], x, out)
    faster(x, out)
    assert "perflab_exp" in compiled_for(faster, (x, out)).get_llvm_str()
    np.testing.assert_allclose(out, np.exp(x.astype(np.float64) * -0.1), rtol=1e-14)


def test_a_helper_is_not_narrowed_where_its_result_is_an_index():
    @njit
    def position(value):
        return value * 0.999999999

    @njit
    def kernel(x, counts):
        for i in range(len(x)):
            counts[int(position(x[i]))] += 1

    faster = with_remedies(kernel, ["float64"], vector(100), np.zeros(2, int))
    assert_agrees(faster, lambda: (np.ones(9, np.float32), np.zeros(2, int)))
