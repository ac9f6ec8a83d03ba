"""Schedules: each point once, no access out of bounds, and compiled code equal to the interpreter."""

import contextlib
import random
from collections import Counter
from itertools import product

import numpy as np
import pytest

import perflab
from perflab.backends.cpu.printer import Signature, print_program
from perflab.lab.loop_schedules import filter_nest
from perflab.loops.index import size
from perflab.loops.interpreter import run_program
from perflab.loops.lowering import lower
from perflab.loops.schedule import _statements, tree_of
from perflab.ops.conv.cpu.depthwise_tiles import DepthwiseTile, depthwise_schedule
from perflab.schedules import (
    Buffer,
    CompiledSchedule,
    Nest,
    Schedule,
    ScheduleError,
    axis,
    exp,
    interpret,
    maximum,
    visits,
)
from tests.helpers import assert_close, guarded, randn


def random_nest(rng, dtype):
    """A nest, its inputs, and what NumPy makes of them."""
    m, n, depth = rng.randint(1, 7), rng.randint(1, 21), rng.randint(1, 5)
    y, x, k = axis("y", m), axis("x", n), axis("k", depth)
    out, kind = Buffer("out", (m, n)), rng.choice(["product", "strided filter", "elementwise"])
    shapes = {"product": [(m, depth), (depth, n)], "strided filter": [(m + 1, 2 * n + depth), (2, depth)]}
    arrays = [randn(*shape, dtype=dtype) for shape in shapes.get(kind, [(n, m), (n,)])]
    (a, b), (first, second) = (Buffer(name, array.shape) for name, array in zip("ab", arrays, strict=True)), arrays
    if kind == "product":
        nest, expected = Nest(out[y, x], a[y, k] * b[k, x], [k], lambda total: 2 * total - 1), 2 * first @ second - 1
    elif kind == "strided filter":
        i = axis("i", 2)
        nest = Nest(out[y, x], a[y + i, 2 * x + k] * b[i, k], [i, k])
        expected = sum(first[r : r + m, c : c + 2 * n : 2] * second[r, c] for r, c in np.ndindex(2, depth))
    else:
        nest, expected = Nest(out[y, x], a[x, y] / 4 - b[n - 1 - x]), first.T / 4 - second[::-1]
    return nest, dict(zip("ab", arrays, strict=True)), expected


def random_schedule(rng, nest, most_statements):
    schedule = Schedule(nest)
    for _ in range(rng.randint(1, 4)):
        schedule = schedule.split(rng.choice(schedule.loops), rng.randint(1, 8), rng.choice(["tail", "mask"]))
    for mark in ("vectorize", "vectorize", "unroll", "unroll", "unroll", "parallel"):
        with contextlib.suppress(ScheduleError):
            marked = getattr(schedule, mark)(rng.choice(schedule.loops))
            schedule = marked if _statements(tree_of(marked)) <= most_statements else schedule
    with contextlib.suppress(ScheduleError):
        schedule = schedule.reorder(*rng.sample(schedule.loops, len(schedule.loops)))
    return schedule


def assert_each_point_once(seen, extents):
    counts = Counter(tuple(point[name] for name in extents) for visit in seen for point in visit.points)
    assert counts == Counter(product(*map(range, extents.values())))


@pytest.mark.slow
@pytest.mark.parametrize("batch", range(8))
def test_random_schedules_visit_each_point_once(batch):
    for seed in range(30 * batch, 30 * batch + 30):
        rng = random.Random(seed)
        nest, arrays, expected = random_nest(rng, np.float32)
        schedule = random_schedule(rng, nest, 200)
        assert_each_point_once(visits(schedule), {v.name: v.extent.constant for v in nest.axes})
        answer = interpret(schedule, **arrays, out=np.full(expected.shape, np.nan, np.float32))
        assert_close(answer, expected, f"seed {seed}:\n{schedule}", floor=1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_compiled_random_schedules_equal_the_interpreter(seed):
    rng, dtype = random.Random(1000 + seed), [np.float32, np.float64][seed % 4 == 0]
    nest, arrays, _ = random_nest(rng, dtype)
    schedule = random_schedule(rng, nest, 24)
    expected, compiled = interpret(schedule, **arrays), CompiledSchedule(schedule, dtype)
    perflab.set_num_threads(3)
    for at_end in (True, False):
        fenced = {name: guarded(array, at_end) for name, array in {**arrays, "out": expected * np.nan}.items()}
        np.testing.assert_array_equal(compiled(**fenced), expected, str(schedule))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_extents_known_only_at_run_time(seed):
    rng = random.Random(seed)
    x, k = axis("x", size("n")), axis("k", size("depth"))
    nest = Nest(Buffer("out", strides=(1,))[x], Buffer("a", strides=(size("n"), 1))[k, x], [k])
    program = lower(random_schedule(rng, nest, 100))
    for n, depth in ((1, 1), (8, 4), (rng.randint(1, 30), rng.randint(1, 9))):
        arrays = {"a": randn(depth * n), "out": np.full(n, np.nan, np.float32)}
        assert_each_point_once(run_program(program, arrays, {"n": n, "depth": depth}), {"x": n, "k": depth})
        assert_close(arrays["out"], arrays["a"].reshape(depth, n).sum(0), floor=1)


def check_56_by_16(uneven):
    image, taps = randn(58, 58), randn(3, 3)
    expected = sum(image[i : i + 56, j : j + 56] * taps[i, j] for i, j in np.ndindex(3, 3))
    split = Schedule(filter_nest(56, 56)).split("x", 16, uneven).vectorize("x_inner")
    for order in ("y x_outer i j x_inner", "x_outer y i j x_inner", "x_inner y x_outer i j", "i j x_inner y x_outer"):
        compiled = CompiledSchedule(split.reorder(*order.split()))
        for at_end in (True, False):
            out = guarded(np.full((56, 56), np.nan, np.float32), at_end)
            assert_close(compiled(image=guarded(image, at_end), taps=guarded(taps, at_end), out=out), expected, order)


def test_tail_then_reorder():
    check_56_by_16("tail")


def test_mask_then_reorder():
    check_56_by_16("mask")


@pytest.mark.parametrize(("uneven", "last"), [("tail", (8, 8)), ("mask", (8, 16))])
def test_56_by_16_is_three_full_vectors_and_one_more(uneven, last):
    x = axis("x", 56)
    schedule = Schedule(Nest(Buffer("out", (56,))[x], 1.0)).split("x", 16, uneven).vectorize("x_inner")
    assert [(len(visit.points), visit.width) for visit in visits(schedule)] == [(16, 16)] * 3 + [last]


def test_schedules_are_immutable_and_print_as_loops():
    x = axis("x", 56)
    plain = Schedule(Nest(Buffer("out", (56,))[x], Buffer("a", (56,))[x] * 2))
    assert str(plain.split("x", 16, "mask").vectorize("x_inner")).splitlines() == [
        "for x_outer in range(4):",
        "    for x_inner in vector(16):",
        "        if x_inner + 16 * x_outer < 56:",
        "            out[x_inner + 16 * x_outer] = a[x_inner + 16 * x_outer] * 2.0",
    ]
    assert plain.loops == ("x",)
    with pytest.raises(AttributeError):
        plain.loops = ()


def test_the_interpreter_catches_an_overrun():
    x = axis("x", 8)
    program = lower(Schedule(Nest(Buffer("out", strides=(1,))[x], 1.0)).vectorize("x"))
    with pytest.raises(IndexError, match=r"out\[7\] is outside its 7 elements"):
        run_program(program, {"out": np.zeros(7)})


def test_fixed_depthwise_tile_shares_its_loads():
    source = print_program(
        lower(depthwise_schedule(DepthwiseTile("channels", (5, 1), 1, 8, False, 16))),
        Signature("tile", [], np.dtype("float32")),
    )
    assert (source.count("_load(_image") + source.count("_load(image"), source.count("_fma(")) == (12, 40)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.split("z", 4), "split loop 'z': there is no such loop; the loops are y, x, i, j"),
        (lambda s: s.split("x", 0), "split loop 'x': factor must be a positive integer, got 0"),
        (lambda s: s.split("x", 2.5), "split loop 'x': factor must be"),
        (lambda s: s.split("x", 4, "pad"), "split loop 'x': uneven must be 'tail' or 'mask'"),
        (lambda s: s.split("x", 4).unroll("x"), "unroll loop 'x': there is no such loop"),
        (lambda s: s.unroll("i").split("i", 2), "split loop 'i': it is already marked unrolled"),
        (lambda s: s.reorder("x", "y", "x"), "reorder loop 'x': it is named twice"),
        (lambda s: s.vectorize("i"), "vectorize loop 'i': it is summed over"),
        (lambda s: s.split("j", 2).parallel("j_outer"), "parallelize loop 'j_outer': it is summed over"),
        (lambda s: s.vectorize("y").split("x", 4).vectorize("x_inner"), "loop 'x_inner': 'y' is already the vector"),
        (lambda s: s.vectorize("x"), "vectorize loop 'x': 100 lanes are more than 64"),
        (lambda s: s.unroll("x").unroll("y"), "unroll loop 'y': that makes 16800 statements"),
    ],
)
def test_illegal_schedules_are_refused(change, message):
    with pytest.raises(ScheduleError, match=message):
        change(Schedule(filter_nest(56, 100)))


X, K = axis("x", 4), axis("k", 3)
A, OUT = Buffer("a", (10,)), Buffer("out", (4,))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: A[4 * X], "out of bounds"),
        (lambda: A[X - 1], "out of bounds"),
        (lambda: A[X, K], "takes 1 indices"),
        (lambda: Nest(OUT[X], A[X + K]), "axis 'k', which is not a loop"),
        (lambda: Nest(OUT[X], A[K], [K], lambda total: total + A[K]), "over by the epilogue"),
        (lambda: Nest(A[X + 1], 0.0), "output takes plain axes"),
        (lambda: Nest(OUT[X], A[X], [X]), "'x' is used for two"),
        (lambda: Nest(OUT[X], OUT[3 - X]), "order would matter"),
        (lambda: Schedule(Nest(OUT[X], A[X * X])).vectorize("x"), "not evenly spaced"),
        (lambda: axis("for", 3), "identifier"),
        (lambda: axis("x", 0), "positive integer"),
    ],
)
def test_illegal_nests_are_refused(make, message):
    with pytest.raises(ScheduleError, match=message):
        make()


def test_arrays_must_match_their_buffers():
    schedule = Schedule(Nest(OUT[X], A[X]))
    for run in (CompiledSchedule(schedule), lambda **arrays: interpret(schedule, **arrays)):
        with pytest.raises(ValueError, match=r"a has shape \(9,\)"):
            run(a=randn(9))
        with pytest.raises(TypeError, match=r"reads \['a'\]"):
            run(b=randn(10))
        with pytest.raises(TypeError, match="out must be a NumPy array of float32"):
            run(a=randn(10), out=np.zeros(4))


def test_exp_and_maxima():
    y, x = axis("y", 19), axis("x", 5)
    image, out = Buffer("image", (19, 5)), Buffer("out", (19,))
    nest = Nest(out[y], maximum(image[y, x], -0.5), max_over=[x], epilogue=lambda top: exp(top))
    values = np.random.default_rng(0).standard_normal((19, 5), np.float32) - 1
    values[3, 2] = np.nan
    in_lanes = Schedule(nest).split("y", 8, "mask").vectorize("y_inner")
    for schedule in in_lanes.reorder("x", "y_inner"), Schedule(nest).reorder("x", "y"):
        for result in interpret(schedule, image=values), CompiledSchedule(schedule)(image=values):
            np.testing.assert_allclose(result, np.exp(np.maximum(values, -0.5).max(axis=1)), rtol=5e-7)
    with pytest.raises(ScheduleError, match="not both"):
        Nest(out[y], image[y, x], [x], max_over=[x])
