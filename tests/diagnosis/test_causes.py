"""Causes, lines and counts, with nothing timed."""

import math
import runpy

import numpy as np
import pytest
from numba import njit, prange

from benchmarks.loop_kernels import GOOD, SLOW, marked_causes, square, vector
from perflab.diagnosis.examination import _dtype
from perflab.diagnosis.numba_ir.counting import count
from tests.diagnosis.surveys import suggested


def found(kernel, *arguments, **known):
    return {(each.cause, site.place.line) for each in suggested(kernel, *arguments, **known) for site in each.sites}


@pytest.mark.slow
@pytest.mark.parametrize("name", SLOW)
def test_each_cause_is_found_on_its_line(name):
    kernel, make = SLOW[name]
    marked = marked_causes(kernel)
    assert marked and marked <= found(
        kernel, *make(2500), seconds=1e-3 if "thread" in str(marked) else 1e-4, threads=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", GOOD)
def test_a_good_kernel_has_no_finding_that_timing_would_not_judge(name):
    kernel, make = GOOD[name]
    assert all(remedy.needs_gain for remedy in suggested(kernel, *make(2500), seconds=1e-6))


def test_a_statement_that_seldom_runs_is_not_blamed():
    @njit
    def kernel(a, out):
        scale = math.exp(a[0, 0]) / a[0, 1]
        for i in range(len(a)):
            buffer = np.zeros(1)
            out[i] = scale / a[i, 0] + buffer[0]
            for j in range(a.shape[1]):
                a[i, j] *= a[i, j]

    assert found(kernel, np.ones((40, 400)), np.ones(40)) == set()


def test_strides_are_the_arguments_own():
    kernel, _ = SLOW["down_the_columns"]
    assert found(kernel, square(2500).T, square(2500).T) == set()


def test_a_helper_in_another_file_is_blamed_there(tmp_path):
    (tmp_path / "other.py").write_text("import numba\n\n@numba.njit\ndef inverse(v):\n    return 1 / v\n")
    inverse = runpy.run_path(str(tmp_path / "other.py"))["inverse"]

    @njit
    def kernel(apply, x):
        for i in range(len(x)):
            x[i] = apply(x[i])

    (remedy,) = suggested(kernel, inverse, np.ones(100))
    assert (remedy.cause, *remedy.sites[0].place) == ("division check", str(tmp_path / "other.py"), 5)
    assert not inverse.signatures


def test_float64_that_is_needed_is_left_alone():
    @njit
    def kernel(x, bins, wide):
        total = 0.0
        for i in range(len(x)):
            bins[int(x[i] * 0.999999999)] += 1
            wide[i] = x[i] * 0.1
            total += x[i]
        return total

    remedies = suggested(kernel, vector(100), np.zeros(2, int), np.zeros(100))
    assert [each.is_proven for each in remedies if each.cause == "float64"] == [False]


@pytest.mark.parametrize(
    "body",
    [
        "x[i] += x[i - 1]",
        "x[order[i]] += 1",
        "x[i] = np.random.random()",
        "last = x[i]",
        "x[i] = 1\n        if i == 900: break",
    ],
)
def test_iterations_that_may_depend_on_each_other_are_not_proven_independent(body):
    scope = {"np": np, "prange": prange}
    exec(f"def kernel(x, order):\n    last = 0.0\n    for i in prange(len(x)):\n        {body}\n    return last", scope)
    remedies = suggested(njit(scope["kernel"]), np.ones(100), np.zeros(100, int), threads=True)
    assert [remedy.is_proven for remedy in remedies if remedy.cause == "one thread"] == [False]


def test_loops_whose_order_matters_are_not_swapped():
    @njit
    def kernel(a):
        for j in range(1, a.shape[1]):
            for i in range(len(a) - 1):
                a[i, j] = a[i + 1, j - 1]

    assert [remedy.is_proven for remedy in suggested(kernel, square(2500)) if remedy.cause == "strided access"] == [
        False
    ]


def test_operations_and_bytes_are_those_of_the_call():
    @njit
    def kernel(x, unused, out, scale):
        i = 0
        while i < 300:
            if i < 100:
                out[i] = x[i] * (scale + 1) + x[i]
            i += 1
        return np.sum(x[500:550] * 2 + 1)

    arguments = np.ones(1000), np.ones(1000), np.ones(1000, np.float32), 2.0
    counts = count(kernel, arguments)
    assert sum(counts.operations) == 2 * 100 + 3 * 50
    assert counts.bytes_of(arguments[:3]) == 8 * 150 + 4 * 100


def in_a_loop(body, **options):
    @njit
    def add_one(counts, position):
        counts[int(position)] += 1

    scope = {"np": np, "add_one": add_one, "inverse": njit(lambda value: 1 / value)}
    exec(f"def kernel(x, other):\n    for i in range(len(x)):\n        {body}", scope)
    return njit(scope["kernel"], **options)


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ("x[i] = other[i]", {"boundscheck": True}),
        ("x[i] = inverse(x[i])", {}),
        ("x[i] = abs(1j / complex(x[i], 0))", {}),
        ("other[i] **= other[i]", {}),
        ("x[i] = (1.0, 2.0)[other[i]]", {}),
        ("for j in range(0, 3, other[i]): x[i] += j", {}),
    ],
)
def test_a_loop_that_may_raise_is_not_put_on_threads(body, options):
    causes = found(in_a_loop(body, **options), np.ones(100), np.ones(100, int), threads=True)
    assert ("one thread", 2) not in causes


@pytest.mark.parametrize(
    "body",
    [
        "x[i] = np.log(x[i] + 1e-300)",
        "add_one(other, x[i] * 0.999999999)",
        "pair = x[i] * 0.999999999, 0\n        other[int(pair[0])] += 1",
        "root = 1.0\n        while abs(root * root - x[i]) > 1e-12: root = 0.5 * (root + x[i] / root)",
    ],
)
def test_float32_is_not_used_where_it_would_do_more_than_round(body):
    assert "float64" not in dict(found(in_a_loop(body), vector(100), np.zeros(2, int)))


def test_a_long_chain_of_arithmetic_is_followed_once():
    kernel = in_a_loop("v = x[i]" + "; v = v * v" * 40 + "; other[i] = v")
    assert sum(count(kernel, (np.ones(10), np.ones(10))).operations) == 400


@pytest.mark.parametrize(
    ("body", "operations", "elements", "uncounted"),
    [
        ("x[i] = np.searchsorted(other, x[i])", 0, 10, True),
        ("x[i] = np.dot(other, other)", 2000, 110, False),
        ("z = complex(x[i], 1); other[i] = (z * z + z).real", 80, 20, False),
        ("x[i] = [1.0, 2.0][i & 1]", 0, 10, True),
        ("other[:50] = 0", 0, 50, False),
        ("x[i] = other.flat[i * 10]", 0, 110, False),
    ],
)
def test_other_work_is_counted_or_said_not_to_be(body, operations, elements, uncounted):
    arguments = np.ones(10), np.ones(100)
    counts = count(in_a_loop(body), arguments)
    assert (sum(counts.operations), counts.bytes_of(arguments)) == (operations, 8 * elements)
    assert bool(counts.uncounted) == uncounted


def test_a_minor_walk_down_columns_is_no_finding_without_a_timing():
    @njit
    def kernel(size, passes):
        a = np.ones((size, size))
        for j in range(size):
            for i in range(size - 1):
                a[i, j] = a[i + 1, j - 1]
        for _ in range(passes):
            a *= 2

    assert "strided access" in dict(found(kernel, 30, 1))
    assert "strided access" not in dict(found(kernel, 30, 20))


def test_indices_do_not_set_the_type_of_the_peak():
    assert _dtype([np.ones(3), np.ones(3, np.int32)]) == np.float64
    assert _dtype([np.ones(3, np.int32)]) == np.float32
