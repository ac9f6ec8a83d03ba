"""Decorating a function changes neither what it returns nor what it does."""

import enum
import functools
import pickle
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

import perflab
from tests.fusion.helpers import assert_same, check, f32, strictly
from tests.helpers import ar, assert_close, randn

X = f32(1, 2, 3, 4)
Pair = namedtuple("Pair", "first second")


def test_a_local_array_is_read_where_the_function_read_it(fuse):
    @fuse
    def function(x):
        c, acc = np.ones(4), 0 * x
        for _ in range(3):
            acc = acc + x * c
            c *= 2
        return acc

    assert [function(X).tolist() for _ in range(3)] == [[7, 14, 21, 28]] * 3
    assert function.stats.fused_calls == 3


def test_so_are_attributes_and_refilled_buffers(fuse):
    class Model:
        def __init__(self):
            self.m, self.rng = X.copy(), np.random.default_rng(0)

        def decay(self, x):
            y = x - self.m
            self.m *= 0.5
            return y

        def noise(self, x):
            for _ in range(2):
                self.rng.standard_normal(out=self.m, dtype=np.float32)
                x = x - self.m
            return x

    for method in (Model.decay, Model.noise):
        fused, model, twin = fuse(method), Model(), Model()
        for _ in range(3):
            assert_same(fused(model, X), method(twin, X))
            assert_same(fused(model, model.m), method(twin, twin.m))


def test_reading_an_objects_attributes_still_fuses(fuse):
    class Model:
        settings, table = SimpleNamespace(k=2), [X]
        twice = property(lambda self: 2 * self.settings.k)

        @fuse
        def scaled(self, x):
            return x * self.twice

        @fuse
        def apply(self, x):
            with np.errstate(all="ignore"):
                return Pair(self.scaled(x) - self.table[0], x)

    assert Model().apply(X).first.tolist() == [3, 6, 9, 12]
    assert Model().apply.stats.fused_calls == 1


@pytest.mark.parametrize("order", ["ssssdddds", "ddddssssd"])
def test_identity_of_arguments(fuse, order):
    tested, plain = fuse(lambda a, b: a * a if a is b else a - b), fuse(lambda a, b: a - b)
    for other in (X if letter == "s" else X + 1 for letter in order):
        assert_same(tested(X, other), X * X if other is X else X - other)
        assert_same(plain(X, other), X - other)
    assert tested.stats.fused_calls == plain.stats.fused_calls == len(order)


def forgives_type_errors(x):
    try:
        return np.zeros_like(x, order="C")
    except TypeError:
        return x


def raises_on_division(x):
    try:
        with np.errstate(divide="raise"):
            return x / 0
    except FloatingPointError:
        return x * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x is X else x - 1,
        lambda x: x * 2 if id(x) == id(X) else x - 1,
        lambda x: x * 2 if np.shares_memory(x, X) else x - 1,
        lambda x: x * 2 if type(x) is np.ndarray else x - 1,
        lambda x: x * 2 if hasattr(x, "__array_interface__") else x - 1,
        lambda x: x * 2 if type(x + 1) is np.ndarray and type(x.sum()) is np.float32 else x - 1,
        lambda x: x * 2 if np.isscalar(x.sum()) and not callable(x) and not hasattr(x, "keys") else x - 1,
        lambda x: x * 2 if x[1:].base is x else x - 1,
        lambda x: x * memoryview(x + 1)[0],
        lambda x: x * len(pickle.dumps(x + 1)),
        lambda x: x * len(f"{x + 1} {x.sum():.3f} {x!r}"),
        lambda x: eval("x * 2") + locals()["x"],
        lambda x: np.float32(x).__imul__(1) + np.float64(2) * x,
        forgives_type_errors,
        raises_on_division,
    ],
)
@pytest.mark.parametrize("fuse", [False], indirect=True)
def test_nothing_tells_a_lazy_array_from_a_real_one(fuse, function):
    fused = fuse(function)
    for x in X, X, X + 0, X + 0, X:
        assert_same(fused(x), function(x))


def test_a_functions_own_out_is_passed_to_it(fuse):
    def named(x, out=1.0):
        return x * (3.0 if out is None else out)

    for function in (named, lambda x, **options: named(x, **options)):
        fused, o = fuse(function), X + 1
        for _ in range(3):
            assert_same(fused(X, out=o), X * (X + 1))
            assert_same(fused(X, out=None), X * 3)
        assert_same(o, X + 1)
    assert perflab.explain(fuse(named), X, out=o).graph.count("= in") == 2

    wrapper = functools.wraps(lambda x: x * 2)(lambda *args, **kwargs: args[0] * 2)
    assert fuse(wrapper)(X, out=o) is o
    assert fuse(np.subtract)(X, o, out=o).tolist() == (-X).tolist()


def test_scalars_that_print_alike_are_told_apart(fuse):
    class Rounded(float):
        def __repr__(self):
            return f"{self:.1f}"

    class Mode(enum.IntEnum):
        ONE, TWO = 1, 2
        __repr__ = object.__repr__

    fused, scale = fuse(lambda x, h: x * float(h)), Rounded(1)
    with np.printoptions(legacy="1.13"):
        for h in (Rounded(1.0), Rounded(1.01), *Mode, np.float32(1), np.float32(1.0000001)):
            for _ in range(3):
                assert_same(fused(X, h), X * float(h))
    fused = fuse(lambda x, h: x * h.k)
    for scale.k in (2, 2, 2, 3):
        assert_same(fused(X, scale), X * scale.k)


def test_a_scalar_is_not_updated_in_place():
    def function(x, y):
        t = x * 1
        before = t
        t += y
        return t, before

    assert strictly(function)(np.array(1), np.array(3)) == (4, 1)
    assert strictly(function)(np.array([1]), np.array([3])) == (4, 4)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_0d_arrays_and_scalars_keep_their_kinds(dtype):
    def function(x):
        t = x * 2
        made = x.copy(), t.copy(), np.copy(t), np.where(x, t, t), np.ones_like(t), x.clip(0), x.round(), t.round(), t**2
        return *made, t if isinstance(t, np.ndarray) else t + 1

    check(function, np.array(3, dtype))


def test_results_keep_their_identities(fuse):
    identity, several = fuse(lambda x: x), fuse(lambda x: (y := x * 2, y, x * 2, x))
    for x in (X, X, X, X + 1):
        first, again, equal, argument = several(x)
        assert (identity(x) is x, first is again, first is equal, argument is x) == (True, True, False, True)


def test_side_effects_happen_once_when_a_function_cannot_be_fused():
    seen, total = [], np.zeros(4)

    def logged(x):
        seen.append(x)
        return np.sort(x)

    def counted(x):
        np.add(total, 1, total)
        return np.sort(x)

    for function in (logged, counted):
        perflab.explain(perflab.fuse(function), X)
        perflab.fuse(function)(X)
    assert ([x is X for x in seen], total.tolist()) == ([True], [1] * 4)


def test_an_activation_keeps_its_meaning():
    x, weight, seen, shift = randn(1, 3, 6, 6), randn(4, 3, 3, 3), [], ar(4, 1, 1)
    sums = perflab.conv2d(x, weight)

    def moving(y):
        seen.append(y)
        result = y - shift
        shift[...] += 1
        return result

    layer = perflab.Conv2d(weight, activation=moving)
    for call in range(2):
        assert_close(layer(x), sums - (ar(4, 1, 1) + call))
    assert len(seen) == 2
    assert_close(seen[0], sums)
    assert_close(perflab.Conv2d(weight, activation=lambda y: -y if type(y) is np.ndarray else y)(x), -sums)
