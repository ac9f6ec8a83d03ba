"""Fused functions give NumPy's types, shapes and bits."""

import operator
import random
from dataclasses import replace

import numpy as np
import pytest

import perflab
from perflab.backends.cpu.host import host_target
from perflab.runtime import planner
from perflab.runtime.state import Cache, State
from tests.fusion.helpers import (
    BINARY,
    DTYPES,
    UNARY,
    accepts,
    assert_same,
    awkward_values,
    check,
    f32,
    random_function,
    strictly,
)
from tests.helpers import VECTOR_UNITS, ar, awkward_views, channels_last, guarded, randn


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_exact_function(dtype):
    rng = np.random.default_rng(0)
    a, b = (guarded(awkward_values(dtype, 2003, rng)) for _ in range(2))
    unary, binary = [f for f in UNARY if accepts(f, a)], [f for f in BINARY if accepts(f, a, b)]
    if a.dtype.kind == "f":
        unary, binary = [*unary, np.reciprocal, np.signbit], [*binary, np.copysign]
    names = dict(enumerate(f.__name__ for f in (*unary, *binary)))
    check(lambda a, b: [*(f(a) for f in unary), *(f(a, b) for f in binary), a**2], a, b, note=str(names))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "int64", "uint64", "float16", "float32", "float64"])
def test_every_cast(dtype):
    x = awkward_values(dtype, 301, np.random.default_rng(1))
    if x.dtype.kind == "f":
        x = np.abs(np.where(np.isfinite(x), x, 0)) % 100  # out of range, C leaves the result open
    check(lambda x: [x.astype(target) for target in DTYPES], x)


def test_float64_rounds_to_float16_once():
    halfway = 1 + 2.0**-11
    check(lambda x: x.astype(np.float16), np.array([halfway + 1e-12, halfway, halfway - 1e-12, -1e9, 1e-300, np.nan]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_types_and_layouts(seed, monkeypatch):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    vector_bytes, registers = rng.choice(list(VECTOR_UNITS.values()))
    target = replace(host_target(2), vector_bytes=vector_bytes, registers=registers)
    monkeypatch.setattr(planner, "host_target", lambda threads: target)
    monkeypatch.setattr(State, "cache", Cache())
    full, arrays = [rng.choice([1, 2, 5, 67]) for _ in range(rng.randint(1, 3))], []
    for _ in range(3):
        shape = [rng.choice([length, length, length, 1]) for length in full][rng.choice([0, 0, len(full) - 1]) :]
        array = guarded(awkward_values(rng.choice(DTYPES), 2 * int(np.prod(shape)), numbers), rng.random() < 0.5)
        array = rng.choice([array[: array.size // 2], array[array.size // 2 :], array[::2], array[::-2]])
        arrays.append(array.reshape(shape[::-1]).T if rng.random() < 0.3 else array.reshape(shape))
    check(random_function(rng, arrays), *arrays)


NAN, INF = np.nan, np.inf


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (lambda x: x - 0.25, [ar(3, 2)[::-1, 0]], f32(3.75, 1.75, -0.25)),
        (operator.mul, [f32([1], [2]), f32([1, 10, 100])], f32([1, 10, 100], [2, 20, 200])),
        (np.maximum, [f32(NAN, 1), f32(1, NAN)], f32(NAN, NAN)),
        (lambda x: np.clip(x, 1, None), [f32(NAN, INF)], f32(NAN, INF)),
        (np.tanh, [f32(-INF, 1e-8, NAN)], f32(-1, 1e-8, NAN)),
        (lambda x: 1 / (1 + np.exp(-x)), [f32(-100, 89, 3000)], f32(0, 1, 1)),
        (lambda a, b, c, d: a * b - c * d, [f32(2396747), f32(7)] * 2, f32(0)),
        (lambda x, h: x * (2.0 * h), [f32(1), 0.25], f32(0.5)),
        (lambda x, h: x * (2.0 * h), [f32(1), np.float64(0.25)], np.array([0.5])),
        (
            lambda a, b: (a % b, a // b),
            [np.array([-7, 7, 5]), np.array([4, -4, 0])],
            (np.array([1, -1, 0]), np.array([-2, -2, 0])),
        ),
    ],
)
def test_known_answers(function, arguments, expected):
    assert_same(strictly(function)(*arguments), expected)


def test_divmod_and_unsigned_powers():
    check(lambda a, n: (*divmod(a, 3), a**n), np.array([-7, 0, 2, 9]), np.array([3, 0, 200, 1], np.uint8))


def test_integers_compare_exactly():
    signed, unsigned = np.array([-1, 2**63 - 1, 5]), np.array([2**64 - 1, 2**63, 5], np.uint64)
    check(lambda a, b: (a < b, b <= a, a == b, b > -1, a.astype(np.int8) < 300), signed, unsigned)


@pytest.mark.parametrize("strict", [False, True])
def test_errors_are_numpys(strict):
    with pytest.raises(ValueError, match="could not be broadcast"):
        perflab.fuse(operator.mul, strict=strict)(randn(3), randn(2))
    with pytest.raises(OverflowError):
        perflab.fuse(operator.add, strict=strict)(np.ones(3, np.uint8), 300)


def test_any_view(tmp_path):
    x = randn(3, 5, 70)
    for kind, view in awkward_views(x, tmp_path).items():
        fused = strictly(lambda x: x * 2 + 1)
        for _ in range(3):
            assert_same(fused(view), x * 2 + 1, kind)


def test_the_shortcut_notices_every_kind_of_difference():
    x, fused = randn(4, 4), strictly(lambda a, b, h=1: a * h + b)
    others = [
        (x.T, x, 2),
        (x[:3], x[:3], 2),
        (x, x[0], 2),
        (x.view(np.int32), x, 2),
        (x, x, 3),
        (x, x),
        (x, 5, 2),
        (x, x, x),
    ]
    for arguments in [*others, (x + 1, x - 1, 2), (x.astype(">f4"), x, 2)]:
        for _ in range(3):
            assert_same(fused(x, x, 2), x * 2 + x)
        assert fused._repeats.shortcut
        assert_same(fused(*arguments), fused.__wrapped__(*arguments))
    fused(x, x, 2)
    with pytest.raises(perflab.FusionError, match="MaskedArray"):
        fused(np.ma.array(x), x, 2)


def test_shapes_of_every_rank_and_size():
    for shapes in [
        ((), ()),
        ((0, 3), (3,)),
        ((70_001,), (1,)),
        ((9, 1, 40, 1, 50), (7, 1, 3, 50)),
        ((20_000, 3), (3,)),
    ]:
        check(lambda a, b: (a * b, b + 1), *(randn(*shape) if shape else np.array(2, np.float32) for shape in shapes))


def test_the_result_keeps_the_memory_order():
    x, scale = channels_last(randn(2, 5, 4, 3)), randn(5, 1, 1)
    assert strictly(operator.mul)(x, scale).strides == (x * scale).strides


def test_writes_to_intermediates():
    def function(x):
        y = x * 2
        alias = y
        y += 1
        np.negative(y, out=y)
        return alias if isinstance(x, np.ndarray) else None

    check(function, randn(50))


def test_out():
    fused, x = strictly(lambda x: x - x * 0.001), randn(1_000_000)
    expected = x - x * 0.001
    assert fused(x, out=x) is x
    assert_same(x, expected)
    expected = x[:-1] - x[:-1] * 0.001
    assert_same(fused(x[:-1], out=x[1:]), expected)
    assert_same(fused(x[:9], out=np.empty(9)), (x[:9] - x[:9] * 0.001).astype(np.float64))
    for out, error in ((np.empty(8, np.float32), ValueError), (np.empty(9, int), TypeError), ((x, x), ValueError)):
        with pytest.raises(error, match="out has"):
            fused(x[:9], out=out)


@pytest.mark.parametrize("strict", [False, True])
def test_outputs_may_swap_the_inputs(strict):
    a, b = f32(1, 2), f32(3, 4)
    perflab.fuse(lambda a, b: (b, a), strict=strict)(a, b, out=(a, b))
    assert (a.tolist(), b.tolist()) == ([3, 4], [1, 2])
