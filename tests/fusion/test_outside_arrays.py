"""An array is read as it stands at each use, however the function then writes to it."""

import tracemalloc

import numpy as np
import pytest

import perflab
from tests.fusion.helpers import SCOPE, WRITES, assert_same

X = np.array([1.0, 2, 3, 4])


def function_with(write, read):
    scope = dict(SCOPE)
    lines = ["c = np.array([3.0, 5, 2, 7])", f"before = {read}", write, f"return before, {read}"]
    exec("\n    ".join(["def function(x):", *lines]), scope)
    return scope["function"]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("strict", [False, True])
def test_a_read_is_not_changed_by_a_later_write(interpreted, strict, write):
    function = function_with(write, "x * c")
    fused, expected = perflab.fuse(function, strict=strict), function(X)
    assert not np.array_equal(*expected)
    for _ in range(3):
        assert_same(fused(X), expected)


@pytest.mark.slow
@pytest.mark.parametrize("fuse", [False], indirect=True)
@pytest.mark.parametrize(
    "read", ["x * c", "x * (x @ c)", "np.where(x > 2, c, x)", "(x * c[::-1]).sum()", "x[:, None] + c"]
)
def test_it_is_still_fused_wherever_the_array_is_read(fuse, read):
    function = function_with("c.clip(0, 1, c)", read)
    fused = fuse(function)
    for _ in range(4):
        assert_same(fused(X), function(X))
    assert fused.stats.fused_calls >= 3


@pytest.mark.parametrize(
    "write", ["x.clip(0, 1, c)", "x.cumsum(0, None, c)", "np.copyto(c, x)", "np.add.at(c, 0, x[0])"]
)
@pytest.mark.parametrize("fuse", [False], indirect=True)
def test_a_write_of_traced_values_is_not_lost_on_the_copy(fuse, write):
    function = function_with(write, "x * c")
    fused = fuse(function)
    for _ in range(4):
        assert_same(fused(X), function(X))


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("made", ["G", "x", "x * 1", "G[::1]"])
def test_any_array_may_be_written_by_any_route(interpreted, write, made):
    """The argument is the global too, on every other call."""

    def history(decorate):
        scope = SCOPE | {"G": np.array([3.0, 5, 2, 7])}
        lines = [f"c = {made}", "before = x * c + G", "x += 1", write, "return before, x * c + G"]
        exec("\n    ".join(["def function(x):", *lines]), scope)
        function = decorate(scope["function"])
        return [np.array([*function(x), x, scope["G"]]) for x in (X.copy(), X.copy(), scope["G"], X.copy())]

    np.testing.assert_allclose(history(perflab.fuse), history(lambda function: function), rtol=1e-12)


def test_a_large_array_from_outside_is_not_copied(fuse):
    weight = np.ones(1_000_000)
    fused = fuse(lambda x: (x * weight).max())
    fused(weight[:1])
    tracemalloc.start()
    for weight[7] in 2, 3:
        assert fused(X[:1]) == weight[7]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weight.nbytes / 4


@pytest.mark.usefixtures("interpreted")
def test_a_list_from_outside_is_an_operand_that_may_change():
    weights, shape, choices = [1, 2], [2, 2], [np.ones(2), np.zeros(2)]

    def function(x):
        rows = x.reshape(shape)
        return weights * np.select([rows > 1, rows < 1], choices) + rows

    fused, x = perflab.fuse(function, strict=True), np.arange(4.0)
    for change in (list, lambda: weights.__setitem__(0, 0.5), lambda: shape.insert(0, 1), choices.reverse):
        change()
        np.testing.assert_array_equal(fused(x), function(x), strict=True)


@pytest.mark.usefixtures("interpreted")
def test_asking_what_an_array_can_do_is_no_break():
    fused = perflab.fuse(lambda x: x * 2 if np.iterable(x) and not hasattr(x, "toarray") else None, strict=True)
    assert fused(np.ones(1)) == 2
    assert fused(np.ones(())) is None


@pytest.mark.usefixtures("interpreted")
def test_equal_ranges_are_not_one_argument():
    fused = perflab.fuse(lambda x, steps: x * steps.step)
    assert [fused(np.ones(1), range(0, 1, step))[0] for step in (1, 2)] == [1, 2]
