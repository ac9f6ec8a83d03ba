"""The GPU's share of interpolate, interpolate_argmax, zoom and resample, against the reference."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import perflab
from perflab.backends.cuda import arrays, source
from perflab.core.operation import OPERATIONS
from perflab.core.problem import Spec
from perflab.ops.upsample.edges import EXTENSIONS
from perflab.ops.upsample.interpolate_problem import ArgmaxProblem, InterpolateProblem
from perflab.ops.upsample.volumes import in_order
from perflab.ops.upsample.zoom_problem import ResampleProblem, ZoomProblem
from tests.helpers import assert_close, eligible, ones, public_call

pytest.importorskip("cupy")
from tests.emulator.driver import DRIVER


def check(problem):
    """Each kernel, into a spoilt result. The emulator runs threads in both orders, and guards each end of an array."""
    (x,), (result,) = problem.random_inputs(), problem.outputs
    expected = OPERATIONS[problem.operation].reference(problem, x)
    for again in (False, True):
        DRIVER.backwards, DRIVER.memory.at_end = again, not again
        call = public_call(problem, [arrays.upload(x)])
        for kernel in eligible(call.func, *call.args, **call.keywords):
            spoilt = np.ndarray(result.shape, result.dtype, strides=result.strides)
            spoilt[...] = 111
            answer = arrays.download(call(kernel=kernel, out=arrays.upload(spoilt)))
            if result.dtype.kind in "biu" or problem.volumes.copies:
                np.testing.assert_array_equal(answer, expected.astype(result.dtype), err_msg=f"{kernel} on {problem}")
            else:
                assert_close(answer, expected, f"{kernel} on {problem}", floor=0.1)


@pytest.mark.parametrize("name", ["interpolate", "interpolate_backward", "interpolate_argmax", "zoom", "resample"])
def test_awkward_problems(gpu, name):
    for problem in list(OPERATIONS[name].awkward())[:: 5 if name.startswith("interpolate") else 1]:
        if problem.volumes.order < 2:
            check(problem)


def test_every_edge_and_any_order_of_axes(gpu):
    rng = np.random.default_rng(0)
    for mode, order in product(EXTENSIONS, (0, 1)):
        x = in_order((4, 3, 1, 2, 6), np.dtype(np.float32), rng.permutation(5))
        grid = (9, 3, 4, 2, 13), (0.7, 1, 0.6, 1, -1.25), (-1.5, 0, -1.1, 0, 9.5)
        check(ResampleProblem.of(x, *grid, order, mode, 0.25, None))
    for axes in (rng.permutation(4) for _ in range(4)):
        x = in_order((2, 5, 3, 4), np.dtype(np.float32), axes)
        check(ArgmaxProblem.of_logits(x, (7, 3), None, False))
        check(replace(InterpolateProblem.of(x, (7, 3), None, "bilinear", False), backward=True))


def test_integers_and_half_precision(gpu):
    scan = in_order((3, 4, 5), np.dtype(np.int16), (2, 1, 0))
    for output in (None, np.uint8, np.float32):
        check(ZoomProblem.of(scan, 2, output, 1, "constant", -7.5, True, True))
    check(InterpolateProblem.of(Spec.dense((1, 2, 5), np.dtype(np.uint64)), 9, None, "nearest", None))
    check(ArgmaxProblem.of_logits(Spec.dense((1, 300, 2, 2), np.dtype(np.float16)), 4, None, False))


def test_64_bit_offsets(gpu, monkeypatch):
    monkeypatch.setattr(source, "_MAX_NARROW", 0)
    check(ArgmaxProblem.of_logits(Spec.dense((2, 3, 4, 5), np.dtype(np.float32)), (5, 9), None, True))


def test_the_first_class_wins_a_tie_and_the_first_nan_wins_all(gpu):
    nan, inf = np.nan, np.inf
    x = np.array([[[1, nan, 1, -inf, inf], [nan, nan, 2, -inf, nan], [9, 9, inf, -inf, nan]]], np.float32)
    assert perflab.interpolate_argmax(x, 5, device="cuda").tolist() == [[1, 0, 2, 0, 1]]


def test_a_cubic_is_refused_by_name_and_can_go_through_the_cpu(gpu):
    x = arrays.upload(ones(3, 4))
    with pytest.raises(perflab.InputError, match="a cubic spline has no GPU kernel"):
        perflab.zoom(x, 2)
    assert_close(arrays.download(perflab.zoom(x, 2, device="cpu")), ones(6, 8))
