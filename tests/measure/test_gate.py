"""The gate: its rule on invented samples, and its workers on small trees."""

import re

import numpy as np
import pytest

import perflab
from perflab.cli import main
from perflab.core.files import PACKAGE
from perflab.lab import CompareRuns
from perflab.measure import gate
from perflab.measure.paired import paired_change

BENCHMARKS = "import library\nbench_a = lambda: library.a\nbench_b = lambda: library.b\n"
# A clock that only these functions move makes the times exact.
LIBRARY = """import os, time
now = [0.0]
time.perf_counter = lambda: now[0]
def a(): now[0] += 0.001
def b(): now[0] += 0.001
"""


@pytest.fixture(autouse=True)
def brief_gate(monkeypatch, tmp_path):
    monkeypatch.setattr(gate, "USUAL_RESTARTS", 4)
    monkeypatch.setattr(gate, "MAX_ROUNDS", 3)
    monkeypatch.chdir(tmp_path)


def verdicts(slowdown, luck, restarts=8):
    """Each process has luck of its own, and the host's speed wanders under both sides."""
    found, numbers = [], np.repeat(np.arange(restarts), 20)
    for rng in map(np.random.default_rng, range(40)):
        host = rng.lognormal(0, 0.3, len(numbers))
        old, new = (
            (speed * host * rng.lognormal(0, luck, restarts)[numbers])[:, None] * rng.lognormal(0, 0.03, (len(host), 2))
            for speed in (1, 1 + slowdown)
        )
        found.append(paired_change(old, new, list(numbers), 6).verdict(0.1))
    return found


def test_the_rule():
    assert set(verdicts(0, 0.02)) == {"no clear change"}
    assert verdicts(0.15, 0.02).count("slower") >= 38
    assert set(verdicts(-0.3, 0.02)) == {"faster"}
    assert "slower" not in verdicts(0, 0.3)
    assert verdicts(0.15, 0.3).count("too noisy") >= 38
    assert set(verdicts(0, 0.001, restarts=3)) == {"too noisy"}


def gated(tmp_path, new, *options, benchmarks=BENCHMARKS, old=LIBRARY):
    for path, text in {"old/src/library.py": old, "new/library.py": new, "new/speed.py": benchmarks}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        if text is not None:
            (tmp_path / path).write_text(text)
    return main(["gate", "new/speed.py", "--old", "old", "--new", "new", "--out", "out", *options])


def test_a_second_gate_into_a_folder_in_use_is_refused(tmp_path, monkeypatch, capsys):
    def with_a_rival(run, threshold, seconds):
        monkeypatch.setattr(gate._Run, "measure", lambda *_: [])
        statuses.append(gated(tmp_path, LIBRARY))
        assert not (tmp_path / "out" / "summary.md").exists()
        return []

    statuses = []
    monkeypatch.setattr(gate._Run, "measure", with_a_rival)
    gated(tmp_path, LIBRARY)
    assert statuses == [2] and "another gate is writing to out" in capsys.readouterr().err
    gated(tmp_path, LIBRARY)
    assert "another gate" not in capsys.readouterr().err


def test_a_regression_is_named_recorded_and_drawn(tmp_path, capsys):
    assert gated(tmp_path, LIBRARY + "def b(): now[0] += 0.00115; print('noise')") == 1
    summary = (tmp_path / "out" / "summary.md").read_text()
    assert capsys.readouterr().out == summary == perflab.compare("out/old.jsonl", "out/new.jsonl").markdown()
    assert "| bench_b | 1,000.0 | 1,150.0 | +15% | +15% to +15% | slower |" in summary
    figure = CompareRuns(old="out/old.jsonl", new="out/new.jsonl").changes()
    assert {trace.name: trace.x for trace in figure.data if trace.x} == {
        "slower": ("bench_b",),
        "no clear change": ("bench_a",),
    }
    assert sorted(perflab.load_results("out").side) == ["new", "new", "old", "old"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("new", "options", "status", "text"),
    [
        (LIBRARY, [], 0, "no regression"),
        (LIBRARY + "def b(): now[0] += 0.00115", ["--threshold", "0.2"], 0, "threshold of 20%"),
        ("def (", [], 2, "The new side could not import the benchmarks: it raised SyntaxError"),
        ("raise SystemExit(0)", [], 2, "could not import"),
        (LIBRARY + "def b(): 1 / 0", [], 2, "On the new side, bench_b raised ZeroDivisionError"),
        (LIBRARY + "def b(): os.abort()", [], 2, "bench_b crashed its process"),
        (LIBRARY + "def b(): time.sleep(600)", ["--timeout", "2"], 2, "bench_b timed out"),
        (LIBRARY + "def a(): 1 / 0\ndef b(): now[0] += 0.002", [], 1, "bench_a raised"),
    ],
    ids=range(8),
)
def test_exit_status_and_reason(tmp_path, capsys, new, options, status, text):
    assert gated(tmp_path, new, *options) == status
    assert text in capsys.readouterr().out
    assert main(["compare", "out/old.jsonl", "out/new.jsonl"]) == status


ADDED = "def c(): now[0] += 0.001\ndef a(fast=False): now[0] += 0.001\n"
USING_WHAT_IS_ADDED = """from library import a, c
import library, extra
bench_imported = lambda: c
bench_module = lambda: extra.d
bench_attribute = lambda: library.c
bench_in_the_call = lambda: lambda: library.c()
bench_argument = lambda: lambda: a(fast=True)
if hasattr(library, "c"):
    bench_defined = lambda: c
bench_a = lambda: a
bench_b = lambda: library.b
"""


@pytest.mark.parametrize(("change", "status"), [("", 0), ("def b(): now[0] += 0.002", 1)])
def test_a_benchmark_that_only_the_new_tree_has_is_listed_and_the_rest_are_judged(tmp_path, capsys, change, status):
    (tmp_path / "new").mkdir()
    (tmp_path / "new" / "extra.py").write_text("def d(): pass")
    assert gated(tmp_path, LIBRARY + ADDED + change, benchmarks=USING_WHAT_IS_ADDED) == status
    recorded = perflab.compare("out/old.jsonl", "out/new.jsonl")
    assert capsys.readouterr().out == recorded.markdown()
    assert list(recorded.table.layer) == ["bench_a", "bench_b"]
    assert recorded.notes[-1].startswith("Only in the new tree")
    listed = re.findall(r"bench_(\w+) \(", recorded.notes[-1])
    assert listed == ["imported", "module", "attribute", "in_the_call", "argument", "defined"]


@pytest.mark.parametrize(
    ("old", "benchmarks", "text"),
    [
        (LIBRARY + "def b(): import unbuilt", BENCHMARKS, "On the old side, bench_b raised ModuleNotFoundError"),
        ("import unbuilt", BENCHMARKS, "The old side could not import"),
        (LIBRARY, BENCHMARKS + "bench_c = lambda: library.typo", "On the new side, bench_c raised AttributeError"),
        (LIBRARY, "import library\nbench_c = lambda: library.c", "Only in the new tree, and so not judged: bench_c"),
    ],
    ids=["a broken function", "a broken module", "in neither tree", "nothing in common"],
)
def test_a_fault_does_not_pass_for_a_new_benchmark(tmp_path, capsys, old, benchmarks, text):
    assert gated(tmp_path, LIBRARY + ADDED, old=old, benchmarks=benchmarks) == 2
    assert text in capsys.readouterr().out


def test_a_gates_files_give_its_own_verdict(tmp_path, capsys):
    assert gated(tmp_path, LIBRARY + "def b(): now[0] += 0.00105", "--threshold", "0.025") == 1
    summary, files = capsys.readouterr().out, {"old": "out/old.jsonl", "new": "out/new.jsonl"}
    assert "threshold of 2.5%" in summary
    assert main(["compare", *files.values()]) == 1
    assert capsys.readouterr().out == summary == perflab.compare(**files).markdown()
    for lab in (CompareRuns(**files), CompareRuns(**files, old_run=1, new_run=1)):
        assert lab.comparison.markdown() == summary
        assert lab.changes().layout.shapes[0].y0 == 2.5
    assert set(perflab.load_results("out").threshold) == {0.025}
    looser = perflab.compare(**files, threshold=0.1)
    assert looser.verdict == "no regression"
    assert "The gate itself had a threshold of 2.5%" in looser.notes[-1]


def test_a_released_gates_files_open_and_say_that_they_lack_the_threshold():
    files = [PACKAGE.parent / "tests" / "samples" / f"gate_format_2_{side}.jsonl" for side in gate.SIDES]
    assumed, given = perflab.compare(*files), perflab.compare(*files, threshold=0.03)
    assert (assumed.verdict, assumed.threshold, given.verdict) == ("no regression", 0.1, "regression")
    assert "do not record the gate's own threshold" in assumed.notes[-1]
    assert len(given.notes) == 1


LAZY = {
    "generator": "(library.a() for _ in range(9))",
    "coroutine": "asyncio.sleep(0)",
    "async_generator": "stream()",
    "map": "map(print, [1])",
    "chain": "itertools.chain([1])",
    "Rows": "Rows()",
    "Future": "concurrent.futures.Future()",
    "Thread": "threading.Thread()",
    "Graph": "Graph()",
    "zip": "[1, {'rows': (2, zip())}]",
    "filter": "Holder(types.SimpleNamespace(rows=filter(None, [])))",
    "enumerate": "enumerate([]) if next(calls) else []",
}
FINISHED = "[io.BytesIO(), range(9), {}.keys(), 'text', Holder(None), Holder, cycle, library.a()]"
LAZY_MAKERS = """import asyncio, concurrent.futures, dataclasses, io, itertools, threading, types, library
async def stream(): yield
class Rows:
    def __iter__(self): yield
class Graph:
    def __dask_graph__(self): return {}
Holder = dataclasses.make_dataclass("Holder", ["held"])
calls, cycle = itertools.count(), []
cycle.append(cycle)
"""


def test_a_call_that_returns_its_work_undone_cannot_be_compared(tmp_path, capsys):
    results = LAZY | {"finished": FINISHED}
    benchmarks = "".join(f"bench_{name} = lambda: lambda: {result}\n" for name, result in results.items())
    assert gated(tmp_path, LIBRARY, benchmarks=LAZY_MAKERS + benchmarks) == 2
    summary = capsys.readouterr().out
    assert [
        name for name in LAZY if f"bench_{name} raised TypeError: its call returns a lazy {name}," not in summary
    ] == []
    assert "| bench_finished | 1,000.0 | 1,000.0 |" in summary


@pytest.mark.parametrize("cold_calls", [2, 20])
def test_a_short_call_that_starts_cold_on_one_side_has_not_changed(tmp_path, cold_calls):
    """Reading this clock costs as much as the call, so a sample of few repeats is far too long."""
    library = """import itertools, time
now, calls = [0.0], itertools.count()
def clock():
    now[0] += 2e-7
    return now[0]
time.perf_counter = clock
def a(): now[0] += 1e-4 if next(calls) < {} else 2e-7
"""
    for side, count in {"old": 0, "new": cold_calls}.items():
        (tmp_path / side).mkdir()
        (tmp_path / side / "library.py").write_text(library.format(count))
    (tmp_path / "speed.py").write_text("import library\nbench_a = lambda: library.a")
    result = perflab.gate("speed.py", old="old", new="new", progress=False)
    assert (result.verdict, result.table.change[0]) == ("no regression", pytest.approx(0, abs=0.005))


def test_processes_that_differ_wildly_cannot_be_compared(tmp_path, capsys):
    lucky = "open('starts', 'a').write('.')\ndef b(): now[0] += 0.0005 * 4 ** (os.path.getsize('starts') % 2)"
    assert gated(tmp_path, LIBRARY + lucky, "--seconds", "0.01") == 2
    assert "Too noisy to decide: bench_b" in capsys.readouterr().out


def test_an_installed_copy_does_not_pass_for_a_tree(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "old" / "src"))
    assert gated(tmp_path, None) == 2
    assert "The new side imported library from" in capsys.readouterr().out


def test_bad_input(tmp_path, capsys):
    assert gated(tmp_path, LIBRARY, benchmarks="import library") == 2
    assert "no function whose name starts with bench" in capsys.readouterr().out
    for target, old in (("absent.py", "old"), ("new/speed.py", "absent"), ("absent", "old")):
        assert main(["gate", target, "--old", old, "--new", "new"]) == 2
        assert "absent" in capsys.readouterr().err


@pytest.mark.slow
def test_a_workload(tmp_path, monkeypatch):
    monkeypatch.setattr(gate, "MIN_RESTARTS", 1)
    (tmp_path / "layers.csv").write_text(
        "name,in_channels,height,width,out_channels,kernel_h,kernel_w,padding\nstem,19,11,13,19,3,3,1"
    )
    tree = PACKAGE.parent
    result = perflab.gate("layers.csv", old=tree, new=tree, seconds=0.001, timeout=300, progress=False)
    assert list(result.table.layer) == ["stem"] and result.table.new_seconds[0] > 0
