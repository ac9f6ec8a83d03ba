"""Small seeded programs do the same, decorated and not: results, their types and identities, and what they change."""

import itertools
import os
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import ndtr

import perflab
from perflab.fusion import executor
from perflab.fusion.executor import Executor
from tests.fusion.conftest import interpret
from tests.fusion.helpers import SCOPE, WRITES

# A count, or a slice of the seeds such as 500:1000.
*FIRST, LAST = map(int, os.environ.get("PERFLAB_TEST_PROGRAMS", "40").split(":"))
SEEDS = range(*FIRST, LAST)
CALLS = 6
# All programs have one outline, and their arithmetic differs little, so that they share few compiled loops.
OUTLINE = """
def program(x, y, h):
    global runs
    {count}
    buffer = np.full(SHAPE, 3, DTYPE) if {has_buffer} else None
    c = {factor}
    {0}
    t = x * c
    before = t
    {1}
    {update}
    {2}
    u = t * c if {condition} else t - c
    {3}
    return {result}
"""
FACTORS = ["y", "y", "h", "buffer", "buffer", "captured", "state.m", "state.table['m']"]
UPDATES = ["t += y", "t += y", "t = t + y", "np.add(t, y, out=t)"]
RESULTS = ["u", "u", "u, before", "[u, u]", "u, x"]
CONDITIONS = [*["h > 0"] * 8, "x is y", "x is captured", "isinstance(t, np.ndarray)", "type(x) is np.ndarray"]
BUFFER_WRITES = ["buffer *= 2", "buffer[...] = h", "buffer.fill(5)", "np.negative(buffer, buffer)"]
DISTURBANCES = """
captured[...] += 1
state.m *= 2
np.add(captured, 1, captured)
alias = state.m; alias -= 1
refill()
state.rng.random(out=state.m, dtype=DTYPE)
state.table['m'] = state.table['m'] + 1
state.calls += 1
state.log.append(h)
state.log.append(t if 't' in dir() else x * 1)
state.kept = x * 2
x += 1
h = h + float(x.sum())
""".strip().splitlines()
# Each counts the runs of the function's Python in its own way.
COUNTS = ["pass", "pass", "runs += 1", "state.calls += 1", "state.log.append(0)", "next(state.ticks)", "tally[0] += 1"]
# What a write by any route may be aimed at. Each has four elements.
TARGETS = ["x", "y", "captured", "state.m", "state.table['m']", "x[::-1][::-1]"]


def source_of(rng, writes):
    factor = rng.choice(FACTORS)
    lines = [rng.choice(BUFFER_WRITES) if factor == "buffer" and rng.random() < 0.5 else "pass" for _ in range(4)]
    for _ in range(rng.choice([0, 0, 0, 1, 2])):
        lines[rng.randrange(4)] = rng.choice(DISTURBANCES)
    for _ in range(rng.choice([1, 2]) if writes else 0):
        place = rng.randrange(4)
        # The function's own arrays exist after its first line.
        target = rng.choice(TARGETS + ["t", "c"] * 2 if place and factor != "h" else TARGETS)
        lines[place] = f"target = {target}; " + re.sub(r"\bc\b", "target", rng.choice(WRITES))
    choices = {"count": COUNTS, "update": UPDATES, "condition": CONDITIONS, "result": RESULTS}
    picked = {name: rng.choice(options) for name, options in choices.items()}
    return OUTLINE.format(*lines, factor=factor, has_buffer=factor == "buffer", **picked)


def described(value, known):
    """An object that was met before is described by where."""
    if isinstance(value, tuple | list):
        return type(value), [described(item, known) for item in value]
    if not hasattr(value, "dtype"):
        return value
    place = next((at for at, other in enumerate(known) if other is value), None)
    known.append(value)
    # As text, NaN equals itself. Which zero `clip` picks may differ.
    return type(value), value.dtype, value.shape, re.sub(r"-0\.0\b", "0.0", str(value.tolist())), place


def history(seed, decorate, torch):
    """What each call returned, and all that it could have changed. The same seed makes the same world."""
    rng = random.Random(seed)
    writes = seed % 2 == 1
    source, shape = source_of(rng, writes), (4,) if writes else rng.choice([(4,), (4,), ()])
    dtype, convert = np.float64 if writes else np.float32, np.asarray
    if not writes and rng.random() < 0.4:
        dtype, convert = rng.choice([np.float32, np.float32, np.float16, np.int32]), torch.from_numpy
        source = source.replace("np.add(t, y, out=t)", "t += y")
        source = source.replace("c = buffer", "c = torch.from_numpy(buffer)")

    def array():
        return np.array(np.random.default_rng(rng.randrange(99)).integers(1, 9, shape), dtype)

    captured, a, b = array(), convert(array()), convert(array())
    state = SimpleNamespace(m=array(), table={"m": array()}, calls=0, log=[], kept=None, rng=np.random.default_rng(0))
    scope = SCOPE | {"torch": torch, "SHAPE": shape, "DTYPE": dtype, "captured": captured, "state": state}
    scope["runs"], scope["tally"], state.ticks = 0, np.zeros(1), itertools.count()
    exec("def refill():\n    captured.fill(len(state.log) + 7)\n" + source, scope)
    function, events = decorate(scope["program"]), []
    for call in range(CALLS):
        if call % 3 == 0:  # the two calls after it take the short paths
            pairs = [(a, b), (a, b), (a, a), (convert(captured), b), (a, convert(state.m))]
            arguments = *rng.choice(pairs), rng.choice([0.5, 2.0])
        try:
            result = function(*arguments)
        except perflab.FusionError:
            break
        except Exception as error:
            result = type(error)
        counts = [scope["runs"], scope["tally"], next(state.ticks), state.calls, state.log]
        events.append(described([a, b, captured, state.m, state.table["m"], state.kept, *counts, result], [*arguments]))
        captured += 1
    return source, function, events


@pytest.mark.filterwarnings("ignore:__array_wrap__", "ignore::RuntimeWarning")
def test_programs_do_the_same_decorated(monkeypatch):
    """Every other one writes by some route. One in ten is compiled, and NumPy stands in for the loops of the rest."""
    torch, fused = pytest.importorskip("torch"), 0
    monkeypatch.setattr(Executor, "waits", False)
    for seed in SEEDS:
        source, _, expected = history(seed, lambda function: function, torch)
        with monkeypatch.context() as patch:
            if seed % 10:
                interpret(patch)
            _, function, events = history(seed, perflab.fuse, torch)
            assert events == expected, f"seed {seed}:{source}"
            fused += function.stats.fused_calls > 0
            # A strict function may stop with FusionError.
            events = history(seed, perflab.fuse(strict=True), torch)[2]
            assert events == expected[: len(events)], f"seed {seed}, strict:{source}"
    print(f"{fused} of {len(SEEDS)} programs ran fused")
    assert fused >= 0.7 * len(SEEDS)


VIEWS = ["{}", "{}", "{}[::-1]", "{}.T", "{}[:, ::-1]", "{}.reshape(4, 4)", "{}[None][0]", "np.asarray({})"]
PIECES = [("[1:]", "[:-1]"), ("[0]", "[:, 1]"), ("[::2, 1:]", "[1::2, :3]"), ("[2, 3]", "[0, 1]"), ("[...]", "[1]")]
REDUCED = ["{}.sum(1, keepdims=True)", "{}.sum(0)", "{}.max(1)[:, None]", "{}.min()", "{}.sum(1)", "({} > 3).any(0)"]
STATEMENTS = """
{new} = {a} + {b}
{new} = {a} + {b}
{new} = {a}
{new} = {a}.copy()
{new} = {a} + {reduced}
{new} = np.zeros_like({a})
{new} = np.zeros((4, 4), 'f4')
{new} = np.sort({a}) + {b}
{new} = {a} @ x
{new} = np.select([{a} > 3], [{b}], 1)
{name} += {a}
{name} += {reduced}
{a}[...] = {b}
{name}{to} = {a}{of}
{name}{to} += {a}{of}
{name}{to} = 2
{name}[{a} > 3] = 1
m = {a} > 3; {name}[m] = {b}[m] + 1
{name}[{a}[0] > 3] += 1
np.add({a}, {b}, out={name})
{name}.ravel()[3] = 5
{new} = np.nan_to_num({a}) * (ndtr({b}) < 0.9)
{new} = {a} + {b}.mean(0) * 4
{new} = {a} * 2 if {b}.sum() > 48 else {a}
{a}.sort()
np.copyto({a}, {b} + 1)
{a}.cumsum(0, None, {name})
for i in range(3): {name}[i] += {a}[i + 1]
{name}[[0, 2]] = {a}[1]
{new} = np.asfortranarray({a}) + 1
{new} = {a} + ({b} % 8).var(1, keepdims=True) * 16
""".strip().splitlines()


def array_program(rng):
    names, lines = ["x", "y"], []
    for number in range(rng.randrange(1, 5)):
        a, b, c = (rng.choice(VIEWS).format(rng.choice(names)) for _ in range(3))
        (to, of), statement = rng.choice(PIECES), rng.choice(STATEMENTS)
        parts = {"new": f"t{number}", "name": rng.choice(names), "reduced": rng.choice(REDUCED).format(c)}
        lines.append(statement.format(a=a, b=b, to=to, of=of, **parts))
        names += [parts["new"]] * statement.startswith("{new}")
    results = [rng.choice([*VIEWS, *REDUCED[:2], "{}[1, 1]"]).format(name) for name in (names[-1], rng.choice(names))]
    return "\n    ".join(["def program(x, y):", *lines, f"return {', '.join(results)}"])


def array_history(function, seed):
    """Whole numbers, so that every order of a sum gives the same. The last call's arguments overlap."""
    events = []
    for first, second in (0, 4), (0, 4), (0, 4), (4, 0), (1, 0):
        memory = np.random.default_rng(seed).integers(0, 7, (8, 4)).astype(np.float32)
        arguments = memory[first : first + 4], memory[second : second + 4]
        results = function(*arguments)
        shared = [np.shares_memory(a, b) for a in results for b in (*arguments, results[0])]
        events.append((described(results, [*arguments]), memory.tolist(), shared))
    return events


@pytest.mark.slow
@pytest.mark.parametrize("share", range(2))
def test_programs_of_views_writes_reductions_and_breaks(monkeypatch, share):
    """In NumPy's interpreter of graphs, but for a few, since each would compile loops of its own."""
    monkeypatch.setattr(Executor, "waits", False)
    monkeypatch.setattr(executor, "MAX_VARIANTS", 200)
    seeds, fused = range(10 * SEEDS.start + share, 10 * SEEDS.stop, 2), 0
    for seed in seeds:
        source, scope = array_program(random.Random(seed)), {"np": np, "ndtr": ndtr}
        exec(source, scope)
        with monkeypatch.context() as patch:
            if seed % 400 >= 4:
                interpret(patch)
            function = perflab.fuse(scope["program"])
            assert array_history(function, seed) == array_history(scope["program"], seed), f"seed {seed}:\n{source}"
        fused += function.stats.fused_calls > 0
    print(f"{fused} of {len(seeds)} programs ran fused")
    assert fused >= 0.8 * len(seeds)
