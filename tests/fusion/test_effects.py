"""A fused function's Python runs once for each call, and no other code ever meets a lazy array."""

import contextlib
import gc
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

import perflab
from tests.fusion.helpers import assert_same, history

pytestmark = pytest.mark.usefixtures("interpreted")
X = np.array([1.0, -2, 3, 4])


PROGRAMS = {
    "a write to its own array": "def f(x):\n c = np.full(4, 3.); a = x * c; c.clip(0, 1, c); return a + x * c",
    "a write to a global": "def f(x):\n y = x * G; G.cumsum(0, None, G); return y + G",
    "a fused write to a global": "def f(x):\n y = x * G; G[1:] += x[1:]; return y + G",
    "a global that is assigned": "def f(x):\n global count, G; count += 1; G = x * count; return G + 1",
    "a closure's counter": """
def make():
 n = 0
 def f(x):
  nonlocal n; n += 1; return x * n
 return f, lambda: n
f, seen = make()""",
    "a counter that other code reads": """
def peek(): return eval("count")
def f(x):
 global count; count += 1; return x * peek()""",
    "a mutable default": "def f(x, kept=[]):\n kept.append(x * 2); return sum(kept)",
    "an attribute": "def f(x):\n box.y = x * 2; box.y += 1; return box.y * x",
    "a list that is kept and then grows": "def f(x):\n box.all = own = [x + 1]; own.append(x * 2); own[0] *= 2",
    "a dict that is kept": "def f(x):\n log.append(d := {'a': x + 1}); d['b'] = x.sum(); return d['a'] is log[-1]['a']",
    "a list that is extended": "def f(x):\n log.append(2); own = same = [x * 2]; own += log; return same",
    "a result in a dict": "def f(x):\n return {'y': [x * 2, (x.sum(), None)], 'n': 3}",
    "a result in an object": """
@dataclasses.dataclass
class Result: y: object
def f(x): return Result(x * 2)
use = vars""",
    "a closure as the result": """
def f(x):
 y = x * 2
 def g(k): return y * k + G, type(y)
 return g
use = lambda g: g(3)""",
    "a generator as the result": "def f(x):\n y = x * 2; return (y * k for k in (1, 2))\nuse = list",
    "a generator function": "def f(x):\n x += 1; yield x * 2\nuse = list",
    "a callback": "def f(x):\n y = x * 2; return np.apply_along_axis(lambda row: row * y + log.count(0), 0, x + 1)",
    "a generator for other code": "def f(x):\n return np.fromiter((v * 2 for v in x + 1), float) + x",
    "an error after a write": "def f(x):\n x += 1; G[0] = 5; log.append(1); raise ValueError(x * 2, [x.sum()])",
    "NumPy's error after a write": "def f(x):\n x *= 2; return x + np.ones(3)",
    "an error that it catches": "def f(x):\n try: x += 1; x[9]\n except IndexError: x *= 2\n return x + 1",
    "a branch on data": "def f(x):\n log.append(1); x *= 2; y = x + 1; return y * 2 if y.min() > -2 else y - 1",
    "a random generator": """
rng = np.random.default_rng(0)
def f(x): y = x * 2; rng.shuffle(y); return y + rng.random()""",
    "a ufunc of Python's": """
u = np.frompyfunc(lambda v: v + len(log), 1, 1)
seen = lambda: log.append(0)
def f(x): return x * float(u(1.0))""",
    "a property with an effect": """
class C:
 @property
 def k(self): log.append(0); return len(log)
c = C()
def f(x): return x * c.k""",
    "an object's own operators": """
class C:
 __array_ufunc__ = None
 def __rmul__(self, other): log.append(type(other)); return other + 1
 def __call__(self, y): return y * 3
c = C()
def f(x): return c((x + 1) * c)""",
    "a context manager": """
@contextlib.contextmanager
def doubled(a):
 a *= 2; yield; a -= 1
def f(x):
 y = x + 1
 with doubled(x): z = x * y
 return z + x""",
    "another thread": """
def f(x):
 y = x * 2; thread = threading.Thread(target=lambda: log.append(y + 1)); thread.start(); thread.join(); return y""",
    "a cache": "@functools.cache\ndef table(n): return np.ones(n)\ndef f(x):\n t = table(4); t += x; return t * 2",
    "a new array": "def f(x):\n t = np.arange(4.); t += x; return t\nuse = lambda t: t.__imul__(2)",
    "a new shape": "def f(x):\n y = x * 2; y.shape = 2, 2; return y + y.T",
    "a resize": "def f(x):\n y = x * 2; y.resize(6); return y + 1",
    "a selection": "def f(x):\n s = x[x > 0]; x += 1; s *= 2; s[0] = 9; return s, s.sum(), len(s)",
    "a loop over elements": """
def f(x):
 y, total = np.repeat(x, 30) * 2, 0
 for place, v in enumerate(y): y[(place + 1) % 120] += v % 3; total += v
 return total, sum(y + 1), max(y)""",
    "a global slice": "S = slice(1, None)\nseen = lambda: globals().update(S=slice(2))\ndef f(x): return x[S] * 2",
    "a deep recursion": "def g(n): return n and g(n - 1) + 1\ndef f(x): return x * g(500)",
    "a match": "def f(x):\n match x * 2:\n  case np.ndarray(): return x + 1",
    "an import": "def f(x):\n from numpy import sort; return sort(x * 2)",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_does_as_it_would_undecorated(name):
    assert history(PROGRAMS[name], perflab.fuse)[1] == history(PROGRAMS[name], lambda function: function)[1]


@pytest.mark.parametrize("name", [name for name in PROGRAMS if "write" in name or "branch" in name or "global" in name])
def test_an_effect_or_a_branch_does_not_lose_the_rest(name):
    stats = history(PROGRAMS[name], perflab.fuse)[0].stats
    assert stats.fused_calls == (0 if "error" in name else 3)


def test_a_write_by_a_positional_out_is_seen_on_every_call():
    @perflab.fuse
    def function(x):
        c = np.full(4, 3.0)
        a = x * c
        c.clip(0, 1, c)
        return a + x * c

    assert {function(np.ones(4))[0] for _ in range(100)} == {4}


def test_the_present_time_is_read_on_every_call():
    fused = perflab.fuse(lambda x: x + np.datetime64("now").astype(np.int64))
    for _ in range(3):
        before = np.datetime64("now").astype(np.int64)
        assert before <= fused(np.zeros(1))[0] <= np.datetime64("now").astype(np.int64)
    assert not fused._repeats.are_kept


def test_a_slice_as_an_argument_is_part_of_the_call():
    fused = perflab.fuse(lambda x, part: x[part] * 2, strict=True)
    for part in slice(1, 3), slice(1, 3), slice(2, 4):
        assert_same(fused(X, part), X[part] * 2)


def test_compiled_code_gets_real_arrays():
    @numba.njit
    def double(a):
        a[0] *= 2

    def function(x):
        y = x + 1
        before = y * x
        double(y)
        return before + y

    assert_same(perflab.fuse(function)(X), function(X))


def test_an_errors_variables_still_show_their_values():
    @perflab.fuse
    def function(x):
        y = x * 2  # noqa: F841
        raise KeyError

    with pytest.raises(KeyError) as caught:
        function(X)
    assert repr(caught.traceback[-1].locals["y"] + 1) == repr(X * 2 + 1)


def test_a_warning_comes_from_the_functions_own_line_on_every_call():
    def function(x):
        warnings.warn("mine", stacklevel=1)
        return x * 2

    fused = perflab.fuse(function)
    with pytest.warns(UserWarning) as caught:
        fused(X), fused(X), fused(X)
    assert [(each.filename, each.lineno) for each in caught] == [(__file__, function.__code__.co_firstlineno + 1)] * 3


@pytest.mark.parametrize("strict", [False, True])
def test_an_errstate_that_raises_is_obeyed_after_any_number_of_calls(strict):
    fused = perflab.fuse(lambda x: 1 / (x - x), strict=strict)
    for _ in range(3):
        fused(X)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        fused(X)


def test_a_strict_function_that_stops_leaves_its_arguments_alone():
    @perflab.fuse(strict=True)
    def function(x):
        x += 1
        return np.sort(x)

    with pytest.raises(perflab.FusionError, match="sort"):
        function(x := X.copy())
    assert_same(x, X)
    assert perflab.explain(function, x).status.startswith("Raises FusionError: the unsupported function sort")


def test_explain_has_no_effect():
    for source in PROGRAMS.values():

        def explained(function):
            with contextlib.suppress(ValueError):
                perflab.explain(perflab.fuse(function), x := X.copy())
            assert_same(x, X)
            return function

        assert history(source, explained)[1] == history(source, lambda function: function)[1], source


@pytest.mark.parametrize("function", [lambda x: x * 2, lambda x: np.sort(x * 2)])
def test_no_argument_or_result_is_kept(function):
    fused = perflab.fuse(function)
    gc.disable()
    try:
        argument = weakref.ref(x := X.copy())
        result = weakref.ref(fused(x))
        del x
        assert (argument(), result()) == (None, None)
    finally:
        gc.enable()


def test_threads_share_one_function():
    count, lock = 0, threading.Lock()

    @perflab.fuse
    def function(x, k):
        nonlocal count
        x *= k
        with lock:
            count += 1
        return np.sort(x + 1) * 2

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda k: function(X.copy(), k), range(100)))
    assert_same(results, [np.sort(X * k + 1) * 2 for k in range(100)])
    assert count == 100
