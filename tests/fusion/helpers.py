"""What the tests of fusion share: comparisons with NumPy, and functions and programs to try."""

import contextlib
import ctypes
import dataclasses
import functools
import operator
import threading
from types import SimpleNamespace

import numpy as np
import scipy.special
from scipy import linalg, ndimage, special

import perflab
from perflab.fusion.graph import TRANSCENDENTAL
from perflab.fusion.torch_formulas import ACTIVATIONS

DTYPES = ["bool", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)), "f2", "f4", "f8"]
_OF_SIZES = np.negative, np.positive, np.absolute, np.fabs, np.sign, np.sqrt, np.square
_ROUNDINGS = np.floor, np.ceil, np.trunc, np.rint, np.round
UNARY = [*_OF_SIZES, *_ROUNDINGS, np.invert, np.logical_not, np.isnan, np.isinf, np.isfinite, np.zeros_like]
_ARITHMETIC = np.add, np.subtract, np.multiply, np.divide, np.floor_divide, np.remainder, np.fmod
_CHOICES = np.maximum, np.minimum, np.fmax, np.fmin, np.heaviside
_COMPARISONS = np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal
_LOGIC = np.logical_and, np.logical_or, np.logical_xor, np.bitwise_and, np.bitwise_or, np.bitwise_xor
BINARY = [*_ARITHMETIC, *_CHOICES, *_COMPARISONS, *_LOGIC, np.left_shift, np.right_shift]
BINARY_MATHS = ["arctan2", "hypot", "power"]
UNARY_MATHS = sorted(TRANSCENDENTAL - {*BINARY_MATHS, *ACTIVATIONS, "power_by_scalar", "logaddexp", "erfc", "ndtr"})
# Each changes `c`, which is [3, 5, 2, 7].
WRITES = """
c.clip(0, 1, c)
c.cumsum(0, None, c)
c.cumprod(0, None, c)
(c / 2).round(0, c)
(c + 1).take([3, 2, 1, 0], 0, c)
(c + 1).compress([True] * 4, 0, c)
(c + 1).conj(c)
np.eye(4).sum(0, None, c)
np.eye(4).mean(0, None, c)
np.eye(4).prod(0, None, c)
np.eye(4).std(0, None, c)
np.eye(4).max(0, c)
np.eye(4).dot(np.ones(4), c)
np.ones((2, 2, 4)).trace(0, 0, 1, None, c)
np.add.accumulate(c, 0, None, c)
np.add.reduce(np.eye(4), 0, None, c)
np.add.reduceat(c + 1, [0, 1, 2, 3], 0, None, c)
np.add.at(c, [0, 0, 1], 1)
np.negative(c, c)
np.negative(*(c, c))
np.clip(*[c, 0, 1, c])
np.add(c, 1, **{"o" + "ut": c})
np.cumsum(c, out=c)
np.put(c, [0], 9)
np.copyto(c, 9)
np.place(c, c > 2, 9)
np.putmask(c, c > 2, 9)
np.fill_diagonal(c.reshape(2, 2), 9)
np.median(c, overwrite_input=True)
np.apply_along_axis(lambda row: row.clip(0, 1, row), 0, c)
c.fill(9)
c.sort()
c.put(0, 9)
c.byteswap(True)
c[1:3] = 9
c[::-1].clip(0, 1, c[::-1])
c.reshape(2, 2).T.cumsum(0, None, c.reshape(2, 2).T)
c.view(np.int64).clip(0, 0, c.view(np.int64))
c.real.clip(0, 1, c.real)
c.flat[0] = 9
c.flat = 9
c.data[0] = 9.0
memoryview(c)[0] = 9.0
ctypes.memset(c.ctypes.data, 0, 8)
operator.iadd(c, 1)
c.__imul__(2)
special.expit(c, c)
ndimage.uniform_filter(c, 3, output=c)
ndimage.uniform_filter(c, 3, c)
linalg.blas.dscal(2, c)
linalg.blas.daxpy(np.ones(4), c)
np.random.default_rng(0).shuffle(c)
""".strip().splitlines()
SCOPE = {"np": np, "ctypes": ctypes, "operator": operator, "linalg": linalg, "ndimage": ndimage, "special": special}


def strictly(function):
    return perflab.fuse(function, strict=True)


def awkward_values(dtype, count, rng):
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        info = np.finfo(dtype)
        edges = [0.0, -0.0, 0.1, 0.5, 1, -1, 2.5, -7, np.inf, -np.inf, np.nan, info.max, info.smallest_subnormal]
        return np.where(rng.random(count) < 0.5, rng.choice(edges, count), 10 * rng.standard_normal(count)).astype(
            dtype
        )
    if dtype.kind == "b":
        return rng.random(count) < 0.5
    extremes = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 64, 8], dtype)
    return np.where(rng.random(count) < 0.2, rng.choice(extremes, count), rng.integers(-7, 8, count).astype(dtype))


def assert_same(got, expected, note=""):
    assert type(got) is type(expected), note
    if isinstance(expected, tuple | list):
        for place, (one, other) in enumerate(zip(got, expected, strict=True)):
            assert_same(one, other, f"{note} output {place}")
    else:
        np.testing.assert_array_equal(got, expected, note, strict=True)


def check(function, *arguments, note=""):
    with np.errstate(all="ignore"):
        expected = function(*arguments)
    fused = strictly(function)
    for _ in range(3):  # later calls take shorter paths
        assert_same(fused(*arguments), expected, note)


def accepts(function, *arguments):
    try:
        with np.errstate(all="ignore"):
            function(*arguments)
    except (TypeError, OverflowError, ValueError):
        return False
    return True


def random_function(rng, arrays):
    """Steps are tried in NumPy first, so that the graph has only those that NumPy allows."""
    values, steps = list(arrays), []
    while len(steps) < 9:
        function, arity = rng.choice(
            [(rng.choice(UNARY), 1), *[(rng.choice(BINARY), 2)] * 3, (np.where, 3), (np.clip, 3), (operator.add, 2)]
        )
        picks = [
            rng.randrange(max(len(values) - 4, 0), len(values)),
            *(rng.randrange(len(values)) for _ in range(arity - 1)),
        ]
        scalar = rng.choice([None, None, 3, -2, 300, 0.5, True, np.float32(1.5), np.int16(-3)]) if arity > 1 else None

        def step(values, function=function, picks=(*picks,), scalar=scalar):
            return function(*(values[n] for n in picks[:-1]), values[picks[-1]] if scalar is None else scalar)

        if accepts(step, values):
            with np.errstate(all="ignore"):
                values.append(step(values))
            steps.append(step)

    steps = tuple(steps)  # with nothing mutable in reach, the arrays are read where they lie

    def function(*values):
        for step in steps:
            values = (*values, step(values))
        return values[-1], values[-2]

    return function


def f32(*values):
    return np.array(values, np.float32)


def ufunc(name):
    return getattr(scipy.special if name in ("erf", "erfc", "ndtr", "expit") else np, name)


def exact_functions(dtype):
    a = np.ones(1, dtype)
    unary, binary = [f for f in UNARY if accepts(f, a)], [f for f in BINARY if accepts(f, a, a)]
    if a.dtype.kind == "f":
        unary, binary = [*unary, np.reciprocal, np.signbit], [*binary, np.copysign]
    return lambda a, b: [*(f(a) for f in unary), *(f(a, b) for f in binary), a**2]


def transcendentals(a, b):
    return [
        *(ufunc(name)(a) for name in [*UNARY_MATHS, "erfc", "ndtr"]),
        *(ufunc(name)(a, b) for name in [*BINARY_MATHS, "logaddexp"]),
    ]


def history(source, decorate):
    """Of three calls of `f(x)`: each result or error, and then the argument and `seen()`."""
    scope = {"np": np, "G": np.ones(4), "box": SimpleNamespace(), "log": [], "seen": lambda: None, "count": 0}
    scope |= {"contextlib": contextlib, "dataclasses": dataclasses, "functools": functools, "threading": threading}
    exec(source, scope)
    function, events = decorate(scope["f"]), []
    for call in range(3):
        try:
            result = function(x := np.array([1.0, -2, 3, 4]) + call)
        except Exception as error:
            result = error.args
        events.append(described(scope.get("use", lambda result: result)(result)))
        events.append(described([x, scope["G"], vars(scope["box"]), scope["log"], scope["count"], scope["seen"]()]))
    return function, events


def described(value):
    if type(value) in (list, tuple, dict):
        return type(value), [described(item) for item in (value.items() if type(value) is dict else value)]
    return type(value), repr(value)
