"""Fused functions on a GPU give NumPy's types, shapes and bits."""

import random

import numpy as np
import pytest

import perflab
from perflab.backends.cuda import arrays
from perflab.fusion.tracing.scope import Scope
from tests.fusion.helpers import (
    DTYPES,
    assert_same,
    awkward_values,
    exact_functions,
    random_function,
    strictly,
    transcendentals,
)
from tests.helpers import ar, randn


def fetched(result):
    return type(result)(map(fetched, result)) if isinstance(result, tuple | list) else arrays.download(result)


def check(function, *resident):
    with np.errstate(all="ignore"):
        expected = function(*(arrays.download(a) if arrays.is_device_array(a) else a for a in resident))
    assert_same(fetched(strictly(function)(*resident)), expected)


def normal_values(dtype, count, rng):
    """CuPy compiles with float32 subnormals flushed to zero, and the largest values would make some."""
    values = awkward_values(dtype, count, rng)
    if values.dtype == np.float32:
        values[np.isin(values, [np.finfo("f4").smallest_subnormal, np.finfo("f4").max])] = 1e9
    return values


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_exact_function(gpu, dtype):
    rng = np.random.default_rng(0)
    check(exact_functions(dtype), *(arrays.upload(normal_values(dtype, 2003, rng)) for _ in range(2)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_transcendentals(gpu, dtype):
    a, b = randn(2, 1001, dtype=dtype) * 3
    a[:4] = np.inf, -np.inf, np.nan, 0
    with np.errstate(all="ignore"):
        expected = transcendentals(a.astype(np.float64), b.astype(np.float64))
    answers = fetched(strictly(transcendentals)(arrays.upload(a), arrays.upload(b)))
    for answer, exact in zip(answers, expected, strict=True):
        np.testing.assert_allclose(
            answer, exact.astype(dtype), rtol=5 * np.finfo(dtype).eps, atol=4 * np.finfo(dtype).eps
        )


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "float64"])
def test_every_cast(gpu, dtype):
    x = normal_values(dtype, 301, np.random.default_rng(1))
    if x.dtype.kind == "f":
        x = np.abs(np.where(np.isfinite(x), x, 0)) % 100
        x[0] = 1 + 2.0**-11 + 1e-12  # rounding to float16 through float32 would meet a false tie
    check(lambda x: [x.astype(target) for target in DTYPES], arrays.upload(x))


@pytest.mark.parametrize("seed", range(10))
def test_random_graphs_types_and_layouts(gpu, seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    full, views = [rng.choice([1, 2, 5, 67]) for _ in range(rng.randint(1, 3))], []
    for _ in range(3):
        shape = [rng.choice([length, length, length, 1]) for length in full][rng.choice([0, 0, len(full) - 1]) :]
        pair = arrays.upload(
            normal_values(rng.choice(DTYPES), 2 * int(np.prod(shape)), numbers).reshape(*shape[:-1], -1)
        )
        length = shape[-1]
        views.append(rng.choice([pair[..., :length], pair[..., length:], pair[..., ::2], pair[..., ::-2]]))
    check(random_function(rng, [arrays.download(view) for view in views]), *views)


def test_products_are_rounded_before_they_are_added(gpu):
    a, b = (arrays.upload(np.full(5, value, np.float32)) for value in (2396747, 7))
    check(lambda a, b, c, d: a * b - c * d, a, b, a, b)


def test_sizes_and_scalars_do_not_recompile_and_globals_are_not_stale(gpu):
    offset = 1.0
    fused = strictly(lambda x, scale: x * scale + offset)
    for length, scale, offset in ((8, 2.0, 1.0), (1001, 3.0, 1.0), (1001, 3.0, 5.0), (0, 1.0, 5.0)):
        assert_same(fetched(fused(arrays.upload(ar(length)), scale)), ar(length) * scale + offset)
    assert (fused.stats.compiles, fused.stats.fused_calls) == (1, 4)


def test_out_may_be_an_input_or_overlap_one(gpu):
    fused, x = strictly(lambda x: x * 2), arrays.upload(ar(2000))
    assert fused(x, out=x) is x
    fused(x[:-1], out=x[1:])
    assert_same(fetched(x)[1:], ar(1999) * 4)
    wider = arrays.empty((2000,), np.dtype("f8"))
    assert_same(fetched(fused(arrays.upload(ar(2000)), out=wider)), np.arange(2000.0) * 2)


def test_a_host_array_is_refused_as_an_argument_and_copied_from_a_closure(gpu):
    x, row = arrays.upload(ar(2, 3)), ar(3)
    with pytest.raises(TypeError, match="must be on the GPU"):
        strictly(np.add)(x, row)
    fused = strictly(lambda x: x + row)
    for _ in range(2):
        row += 1
        assert_same(fetched(fused(x)), ar(2, 3) + row)


def test_a_break_runs_on_the_device_arrays(gpu):
    fused, x = perflab.fuse(lambda x: x[:: -1 if x.flags.c_contiguous else 1]), arrays.upload(ar(5))
    assert fused(x, out=x) is x
    assert_same(fetched(x), ar(5)[::-1])
    assert sum(fused.stats.fallbacks.values()) == 1


def test_views_and_writes_to_new_arrays(gpu):
    def function(u):
        t = u[:-2, 1:-1] + u[2:, 1:-1] - u.T[1:-1, 1:-1]
        t[0] = t[1] * u[0, 0]
        return t[1:] - t[:-1], t

    check(function, arrays.upload(ar(9, 9)))


def test_groups_lie_around_cupys_own_reductions_and_calls(gpu, monkeypatch):
    def function(x):
        return np.sort(x * 2 - x.max(axis=1, keepdims=True)) + 1

    def through_the_host(scope, function, args, kwargs):
        return arrays.upload(function(arrays.download(scope.outward(args[0])), *args[1:], **kwargs))

    if gpu.gpu.name == "emulator":  # which cannot run CuPy's kernels
        monkeypatch.setattr(Scope, "call_from_users_line", through_the_host)
    fused, x = perflab.fuse(function), randn(5, 9)
    assert [bool(group.reason) for group in perflab.explain(fused, arrays.upload(x)).groups] == [0, 1, 0, 1, 0]
    assert_same(fetched(fused(arrays.upload(x))), function(x))
    assert fused.stats.fused_calls == 1
    check(lambda x: x - x.max(axis=1, keepdims=True), arrays.upload(x))


def test_results_and_arguments_keep_their_identities(gpu):
    x, fused = arrays.upload(ar(5)), strictly(lambda a, b: (a * 2 if a is b else a + 2, a))
    for other, expected in ((x, ar(5) * 2), (arrays.upload(ar(5)), ar(5) + 2)):
        result, argument = fused(x, other)
        assert_same(fetched(result), expected)
        assert argument is x


def test_an_argument_that_is_rewritten_by_another_name_is_read_where_it_was_used(gpu):
    x, other = arrays.upload(ar(5)), arrays.upload(ar(5) + 10)

    def function(a):
        before = a * 2
        arrays.copy(other, x)
        return before + a

    assert_same(fetched(perflab.fuse(function)(x)), ar(5) * 3 + 10)


def test_arguments_are_written_and_may_overlap(gpu):
    def step(a, b):
        a[1:] += b[:-1] * 2

    fused, theirs = strictly(step), ar(20)
    ours = arrays.upload(theirs)
    for first, second in (0, 10), (0, 10), (0, 1), (0, 0):
        step(theirs[first : first + 8], theirs[second : second + 8])
        fused(ours[first : first + 8], ours[second : second + 8])
        assert_same(fetched(ours), theirs)


def test_a_device_array_from_outside_is_read_where_it_lies(gpu):
    x, row = arrays.upload(ar(2, 3)), arrays.upload(ar(3))
    fused = strictly(lambda x: x + row)
    for shift in range(3):
        arrays.copy(arrays.upload(ar(3) + shift), row)
        assert_same(fetched(fused(x)), ar(2, 3) + ar(3) + shift)
    row = arrays.upload(ar(3) * 7)
    assert_same(fetched(fused(x)), ar(2, 3) + ar(3) * 7)


def test_explain_shows_the_cuda_source(gpu):
    plan = perflab.explain(perflab.fuse(lambda x: np.tanh(x) * 2), arrays.upload(ar(64)))
    assert (plan.chosen, plan.device) == ("fused", "cuda")
    assert "__global__" in plan.source
    assert "load<float, 4>" in plan.source
