"""What a fused function makes, and then hands to other code, holds only real objects and stays one with its own."""

import enum

import numpy as np
import pytest

import perflab
from tests.fusion.helpers import history

pytestmark = pytest.mark.usefixtures("interpreted")
Side = enum.Enum("Side", "LEFT RIGHT")
PRELUDE = f"""
import asyncio, collections, operator, types
from concurrent.futures import ThreadPoolExecutor
from {__name__} import Side
def kinds(items): yield from map(type, items)
"""
PROGRAMS = {
    "a list in a namespace": "def f(x): return types.SimpleNamespace(parts=[x * 2, x + 1])\nuse = vars",
    "a list that grows in a namespace": """
def f(x):
 own = []; held = types.SimpleNamespace(parts=own); own.append(x * 2); return held, held.parts is own
use = lambda result: (vars(result[0]), result[1])""",
    "a list in a deque": "def f(x):\n own = [x * 2]; q = collections.deque([own]); own.append(x); return q\nuse = list",
    "a list as a default": """
D = {}
def f(x): own = []; got = D.get(1, own); own.append(x * 2); return got, got is own""",
    "a list from an operator": "def f(x): own = [[]]; got = operator.getitem(own, 0); own[0].append(x * 2); return got",
    "a list that other code changes": """
def f(x):
 own = [x * 2, [x + 1], 3]; np.random.default_rng(0).shuffle(own); own.append(x); log.append(own); del own[0]
 return own""",
    "a list that is returned twice": "def f(x):\n own = [x * 2]; return own, own\nuse = lambda two: two[0] is two[1]",
    "a dict with objects as keys": """
def f(x):
 own = {Side.LEFT: x * 2, Side.RIGHT: x + 1}; log.append(own); log[-1].pop(Side.LEFT)
 own[Side.LEFT] = x; return own""",
    "a dict that other code is given during a loop over it": """
def f(x):
 own = {0: 0, 1: x, 2: x * 2, 3: x * 3}; del own[0]
 return [(key, list(kinds([own]))) for key in own]""",
    "a set": "def f(x):\n own = {Side.LEFT, 1}; log.append(own); own.discard(1); log.append(0); return x * len(own)",
    "a dict's views": """
def f(x): own = {'a': x * 2}; return own.values(), own.items(), own.keys()
use = lambda views: [*map(list, views)]""",
    "a dict's items for other code": "def f(x): return collections.OrderedDict({'a': x * 2}.items())\nuse = dict",
    "a dict's method": "def f(x): return {'a': x * 2}.get\nuse = lambda get: get('a')",
    "a list's method": """
def f(x): own = []; t = threading.Thread(target=own.append, args=[x * 2]); t.start(); t.join(); return own[0] + 1""",
    "a closure on a running thread": """
def f(x):
 y, go, own = x * 2, threading.Event(), [x + 1]
 def work(): go.wait(); log.append([type(y), type(own[0])]); own.append(y + 1)
 thread = threading.Thread(target=work); thread.start(); go.set()
 for _ in range(10**6): pass
 thread.join(); return own""",
    "a pool": """
def f(x):
 y = np.tile(x, 50) * 2
 with ThreadPoolExecutor(2) as pool: parts = [pool.submit(lambda k: (type(y), np.sort(y)[k]), k) for k in range(20)]
 return [part.result() for part in parts]""",
    "a closure that assigns": """
def f(x):
 y = x * 2
 def step(_):
  nonlocal y; y = y + 1
 np.vectorize(step, otypes=[object])(x); y = y * 2; step(0); return y, lambda: y
use = lambda result: (result[0], result[1]() is result[0])""",
    "a closure that calls itself": """
def f(x):
 def g(n): return g(n - 1) * x if n else type(x) is np.ndarray
 return g
use = lambda g: g(2)""",
    "a closure's variable that is deleted": """
def f(x):
 y = x * 2
 def g():
  try: return y
  except NameError: return 0
 log.append(np.vectorize(lambda _: g()[0])(x)); del y; return g
use = lambda g: g()""",
    "a selection that is kept": "def f(x):\n global G; s = x[x > 0]; t = s * 2; G = s; s += 1; return t, s is G, t + s",
    "a function's attributes": """
def f(x):
 def g(k: np.ndarray): pass
 g.kept = x * 2; return g
use = lambda g: (g.kept, g.__annotations__)""",
    "a generator that calls other code": """
def f(x):
 y = x * 2; return (log.append(a) or (np.add(a, 1, out=y), type(y) is np.ndarray) for a in (y, x + 1))
use = list""",
    "a map that calls other code": "def f(x): return collections.deque(map(lambda a: log.append(a), [x * 2]))",
    "a generator that reads a closure later": """
def make():
 k = 1
 def f(x): return (x * k for _ in range(2))
 def use(items):
  nonlocal k; k += 1; return list(items)
 return f, use
f, use = make()""",
    "a generator that is sent a value": """
def f(x):
 def steps(y): yield y * (yield y)
 return steps(x * 2)
use = lambda steps: (next(steps), steps.send(3))""",
    "a coroutine": "def f(x):\n async def work(): return x * 2\n return work()\nuse = asyncio.run",
    "an error's cause": """
def f(x):
 try:
  try: raise KeyError(x * 2)
  except KeyError as error: raise ValueError(x + 1) from error
 except ValueError as error: return error
use = lambda error: (error.args, error.__cause__.args)""",
    "a group of errors": """
def f(x): return ExceptionGroup('', [KeyError(x * 2)])
use = lambda group: group.exceptions[0].args""",
    "an error that holds a list from outside": """
def fail(): yield; raise KeyError(log)
def f(x):
 try: list(fail())
 except KeyError as error: return error
use = lambda error: error.args[0] is log""",
    "its variables": "def f(x):\n y = x * 2; return locals()",
    "a method that is tested": "def f(x): return callable(x.sum), callable(log.append), type(x.sum).__name__",
    "an array from a scalar's type": """
def f(x): own = np.float64([1, 2, 3, 4]); same = np.ravel(own); same += x; return own.sum()""",
    "a cast by a scalar's type": "def f(x): y = np.float32(x * 2); y[x > 0] += 1; y *= x; return y, np.int8(x > 0) + x",
    "a keyword's default that changes": """
def f(x, *, k=1): return x * k
def seen(): f.__kwdefaults__['k'] += 1""",
    "a method that is swapped for another object's": """
class Scale:
 def __init__(self, k): self.k = k
 def apply(self, x): return x * self.k
held, scales = Scale(0), [Scale(k) for k in range(4)]
def seen(): held.step = scales.pop().apply
seen()
def f(x): return held.step(x)""",
    "an object whose class changes": """
class A: k = property(lambda self: 1)
class B: k = property(lambda self: 2)
one, other = A(), A()
def seen(): (other if type(one) is B else one).__class__ = B
def f(x): return x * one.k + isinstance(other, B)""",
    "arrays as bytes": "def f(x): return b''.join([x, x * 2])",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_does_as_it_would_undecorated(name):
    source = PRELUDE + PROGRAMS[name]
    expected = history(source, lambda function: function)[1]
    assert history(source, perflab.fuse)[1] == expected


def test_fusing_goes_on_after_a_list_has_been_handed_out():
    kept = []

    @perflab.fuse
    def function(x):
        kept.append(own := [x * 2])
        own.append(own[0] * 3 + 1)

    function(np.ones(2))
    assert np.array_equal(kept, [[[2, 2], [7, 7]]])
    assert function.stats.fused_calls == 1
