"""The gate: its rule on invented samples, and its workers on small trees."""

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


def gated(tmp_path, new, *options, benchmarks=BENCHMARKS):
    for path, text in {"old/src/library.py": LIBRARY, "new/library.py": new, "new/speed.py": benchmarks}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        if text is not None:
            (tmp_path / path).write_text(text)
    return main(["gate", "new/speed.py", "--old", "old", "--new", "new", "--out", "out", *options])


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
    assert main(["compare", "out/old.jsonl", "out/new.jsonl", *options[: 2 * (status == 0)]]) == status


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


def test_a_workload(tmp_path, monkeypatch):
    monkeypatch.setattr(gate, "MIN_RESTARTS", 1)
    (tmp_path / "layers.csv").write_text(
        "name,in_channels,height,width,out_channels,kernel_h,kernel_w,padding\nstem,19,11,13,19,3,3,1"
    )
    tree = PACKAGE.parent
    result = perflab.gate("layers.csv", old=tree, new=tree, seconds=0.001, timeout=300, progress=False)
    assert list(result.table.layer) == ["stem"] and result.table.new_seconds[0] > 0
