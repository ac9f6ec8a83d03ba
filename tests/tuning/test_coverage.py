"""A tuned operation runs a candidate only on calls like those that it was checked on, and loses nobody's file."""

import enum
import errno
import importlib
import json
import runpy
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import perflab
from perflab.core import identity
from perflab.dispatch import tunings
from perflab.dispatch.choice import describe
from perflab.dispatch.coverage import checked_on
from perflab.measure import journal, records
from perflab.runtime.state import stored_tuning
from perflab.tuning import libraries, search, tunable
from perflab.tuning import operation as operations
from perflab.tuning.findings import Trial
from perflab.tuning.regions import checked_regions
from tests.helpers import python, randn
from tests.tuning.helpers import COSTS, doubling, exported, tuned_on

pytestmark = [pytest.mark.usefixtures("cache"), pytest.mark.filterwarnings("error::perflab.TuningWarning")]
SAMPLES = Path(__file__).parents[1] / "samples"


class Mode(enum.Enum):
    SUM, MEAN = range(2)


def tuned_fast(reference, fast, inputs, **sizes):
    operation = perflab.operation(reference, inputs=inputs, sizes=sizes, name="mine")
    operation.kernel(fast, name="fast")
    tuned_on(operation, COSTS, inputs, count=60)
    return operation


def test_a_total_that_overflows_beyond_the_tuned_sizes_is_not_run_there(tmp_path):
    def in_16_bits(x):
        return int(x.sum(dtype=np.uint16))

    total = tuned_fast(lambda x: int(x.sum()), in_16_bits, lambda n: (np.ones(n, "u1"),), n=(1, 20_000))
    choose = exported(total, tmp_path)
    assert choose(np.ones(12_345, "u1")) == perflab.explain(total, np.ones(12_345, "u1")).chosen == "fast"
    with pytest.warns(perflab.TuningWarning, match="so the reference runs: n is above"):
        assert total(np.ones(100_000, "u1")) == 100_000
    assert choose(np.ones(100_000, "u1")) == "reference"


@pytest.mark.slow
def test_a_call_that_needs_a_derivative_gets_the_reference(tmp_path):
    torch = pytest.importorskip("torch")
    twice = tuned_fast(lambda x: x * 2, lambda x: x.detach() * 2, lambda n: (torch.ones(n),), n=(1, 99))
    x, choose = torch.ones(9), exported(twice, tmp_path)
    twice(x)
    assert choose(x) == "fast"
    with pytest.warns(perflab.TuningWarning, match="the derivative of x"):
        assert torch.func.jvp(twice, (x,), (x,))[1].tolist() == [2] * 9
        assert torch.autograd.grad(twice(x.requires_grad_()).sum(), x)[0].tolist() == [2] * 9
    assert choose(x) == "reference"


X = np.ones(9)


@pytest.mark.parametrize(
    ("inputs", "sizes", "inside", "outside"),
    [
        (lambda n: (np.ones(n), 1.0), (1, 99), [1.0, 1, np.float32(1)], [2.0, 0.5, np.nan, np.inf, 1j]),
        (lambda n: (np.ones(n), np.array(1.0)), (1, 99), [np.array(1.0)], [np.array(2.0)]),
        (lambda n: (np.ones(n), 2), (1, 99), [2], [3, 2.0]),
        (lambda n: (X, n), (0.5, 4.0), [0.5, 1.2345, 2], [0.4, 4.1]),
        (lambda n: (X, n), [0.5, 1.0, 2.0], [1.0], [1.5]),
        (lambda n: (X, n), (1, 999), [1, 456], [0, 1000, 45.5]),
        (lambda n: (X, n), [Mode.SUM], [Mode.SUM], [Mode.MEAN]),
        (lambda n: (X, n), [np.sin, randn], [np.sin, randn], [np.cos, python]),
        (lambda n: (X, np.ones(n)), [16, 64, 512], [np.ones(64)], [np.ones(100), np.ones(32)]),
        (lambda n: (X, np.ones(2**n)), (1, 10), [np.ones(64)], [np.ones(100)]),
        (lambda n: (X, np.ones(4 * n)), (1, 99), [np.ones(88)], [np.ones(90)]),
        (lambda n: (X, np.ones((n, 3), order="F")), (2, 99), [np.ones((3, 8)).T], [np.ones((8, 3))[::-1]]),
    ],
    ids=range(12),
)
def test_a_value_that_was_not_checked_gets_the_reference(inputs, sizes, inside, outside, tmp_path):
    which = perflab.operation(lambda x, value: "reference", inputs=inputs, sizes={"n": sizes})
    which.kernel(lambda x, value: "fast", name="fast")
    tuned_on(which, COSTS, inputs, count=60)
    choose = exported(which, tmp_path)
    for value in inside:
        assert which(X, value) == which(X, value=value) == choose(X, value) == "fast"
    for value in outside:
        with pytest.warns(perflab.TuningWarning, match="so the reference runs"):
            assert which(X, value) == choose(X, value) == "reference"
    assert which(X, inside[0]) == "fast"


def test_sizes_are_covered_together_and_only_where_that_candidate_ran():
    def trial(m, n, *names):
        return Trial({}, "kind", {"m": m, "n": n}, "", "", {}, rounds=dict.fromkeys(("reference", *names)))

    small = [trial(m, n, "slow") for m in range(1, 10) for n in range(1, 10)]
    large = [trial(m, n) for m, n in ((99, 1), (100, 1), (1, 99), (1, 100))]
    (regions,) = checked_regions(small + large, ["reference", "slow"]).values()
    found = [checked_on(regions, {"m": m, "n": n}) for m, n in ((5, 5), (50, 1), (50, 50))]
    assert found == [["reference", "slow"], ["reference"], []]
    (regions,) = checked_regions([each for each in small if each.numbers["n"] <= each.numbers["m"]], ["slow"]).values()
    assert [checked_on(regions, {"m": 5, "n": n}) for n in (5, 6)] == [["slow"], []]


def plans_made(monkeypatch):
    plans, plan_for = [], operations.plan_for
    monkeypatch.setattr(
        operations, "plan_for", lambda *given, **named: plans.append(given) or plan_for(*given, **named)
    )
    return plans


@pytest.mark.parametrize("first", [1.0, 1])
def test_a_scalar_that_changes_on_every_call_is_planned_once(first, monkeypatch):
    scale = perflab.operation(lambda x, by: x / by, inputs=lambda n: (np.ones(n), first), sizes={"n": (1, 99)})
    scale.kernel(lambda x, by: x, name="fast", work=lambda x: x.size)
    tuned_on(scale, COSTS, lambda n: (np.ones(n), first), count=40)
    plans = plans_made(monkeypatch)
    with pytest.warns(perflab.TuningWarning, match="by is") as caught:
        assert [scale(X, first + step)[0] for step in range(1, 50)] == [1 / (1 + step) for step in range(1, 50)]
    assert len(plans) == len(caught) == 1


def test_floats_in_a_tuned_range_share_plans_that_still_follow_their_size(monkeypatch):
    which = perflab.operation(lambda x, by: "reference", inputs=lambda by: (X, by), sizes={"by": (1.0, 100.0)})
    which.kernel(lambda x, by: "fast", name="fast")
    tuned_on(which, {"reference": lambda by: 1e-6 * by, "fast": lambda by: 1e-5}, lambda by: (X, by), count=60)
    plans = plans_made(monkeypatch)
    assert {which(X, 2 + step / 1000) for step in range(100)} == {"reference"}
    assert {which(X, 50 + step / 1000) for step in range(100)} == {"fast"}
    assert len(plans) == 2


def install(folder, version, factor):
    (folder / "quickly").mkdir(parents=True, exist_ok=True)
    (folder / "quickly" / "__init__.py").write_text("from quickly.inner import twice\n")
    (folder / "quickly" / "inner.py").write_text(f"def twice(x):\n    return x * {factor}\n")
    (folder / "Quickly_Done.dist-info").mkdir(exist_ok=True)
    (folder / "Quickly_Done.dist-info" / "METADATA").write_text(f"Name: Quickly-Done\nVersion: {version}\n")
    (folder / "Quickly_Done.dist-info" / "RECORD").write_text(f"quickly/inner.py,sha256={factor},1\n")
    for name in ("quickly", "quickly.inner"):
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


@pytest.mark.parametrize("version", ["1.0", "1.1"])
@pytest.mark.parametrize(
    "source", ["from quickly import twice as fast", "import quickly\nfast = lambda x: quickly.twice(x)"]
)
def test_a_candidate_lapses_when_its_package_is_upgraded(source, version, tmp_path, monkeypatch):
    def defined():
        exec(source, scope := {})
        double = doubling([3])
        double.kernel(scope["fast"], name="fast")
        return double

    monkeypatch.setattr(identity, "_LIBRARIES", (*identity._LIBRARIES, str(tmp_path / "site")))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    install(tmp_path / "site", "1.0", 2)
    monkeypatch.syspath_prepend(tmp_path / "site")
    libraries._packages_by_module.cache_clear()
    tuned_on(first := defined(), COSTS, count=3)
    stored_tuning(first).write(tunings.tuning_path(first))
    assert exported(first, tmp_path)(randn(3)) == perflab.explain(defined(), randn(3)).chosen == "fast"
    install(tmp_path / "site", version, 30)
    with pytest.warns(perflab.TuningWarning, match="another build of quickly-done.*: fast"):
        assert (defined()(randn(3)) == randn(3) * 2).all()
    with pytest.warns(UserWarning, match="another package quickly-done"):
        assert runpy.run_path(str(tmp_path / "chooser.py"))["choose"](randn(3)) == "reference"


NATIVE = """
import ctypes, os, sys, time, warnings, perflab
from perflab.tuning import search

def loaded(name):
    library = ctypes.CDLL(os.path.abspath(name))
    return library.twice

def with_cffi(name):
    import cffi
    ffi = cffi.FFI()
    ffi.cdef("int twice(int);")
    return ffi.dlopen(os.path.abspath(name))

def defined(name, fast):
    double = perflab.operation(lambda x: time.sleep(0.01) or 2 * x, inputs=lambda n: n, sizes={"n": [3]}, name=name)
    double.kernel(fast, name="fast")
    return double

pointer, handle = loaded(sys.argv[1]), HANDLE
operations = [
    defined("pointer", lambda x: pointer(x)),
    defined("handle", lambda x: handle.twice(x)),
    defined("lazy", lambda x: loaded("lazy" + os.extsep + "so")(x)),
]
search.MAX_SIZES = 1
for double in operations if "tune" in sys.argv else ():
    double.tune(progress=False)
warnings.simplefilter("ignore")
print(*(f"{perflab.explain(double, 3).chosen}={double(3)}" for double in operations))
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_a_candidate_lapses_when_its_compiled_library_is_rebuilt(tmp_path):
    def build(name, factor):
        source = f"int twice(int x) {{ return {factor} * x; }}"
        subprocess.run(["gcc", "-shared", "-xc", "-", "-o", tmp_path / name], input=source, text=True, check=True)

    def run(*arguments):
        handle = "with_cffi(sys.argv[1])" if importlib.util.find_spec("cffi") else "ctypes.CDLL('./' + sys.argv[1])"
        command = [sys.executable, "-c", NATIVE.replace("HANDLE", handle), *arguments]
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout.split()

    build("first.so", 2)
    build("lazy.so", 2)
    build("second.so", 3)
    assert run("first.so", "tune") == ["fast=6"] * 3
    assert run("second.so") == ["reference=6", "reference=6", "fast=6"]
    build("lazy.so", 3)
    assert run("first.so") == ["fast=6", "fast=6", "reference=6"]


def test_an_export_replaces_only_an_export_that_nobody_has_edited(tmp_path):
    double, path = doubling(), tmp_path / "mine.py"
    tuned_on(double, COSTS, count=20)
    double.export(path)
    ours, released = path.read_text(), (SAMPLES / "export_0.1.txt").read_text()
    for text in ("", ours, released, ours.replace("\n", "\r\n")):
        path.write_bytes(text.encode())
        double.export(path)
        assert path.read_text() == ours
    edited = [each for text in (ours, released) for each in (text + "X = 1\n", text.replace("4096", "64"))]
    for content in (b"def mine(): ...\n", b"\xff\xfe", *map(str.encode, edited)):
        path.write_bytes(content)
        with pytest.raises(perflab.InputError, match="is not an export of perflab's, or has been edited"):
            double.export(path)
        assert path.read_bytes() == content
    with pytest.raises(perflab.InputError, match="is not a file"):
        double.export(tmp_path)


def test_a_second_tuning_is_refused_while_the_first_runs(tmp_path, monkeypatch):
    def interrupted(*given):
        for spent in search.search_here(*given):
            with pytest.raises(perflab.InputError, match=r"another tune\(\) of this operation is running"):
                doubling([3, 4]).tune(out=tmp_path / "results.jsonl", progress=False)
            yield spent

    monkeypatch.setattr(search, "MAX_SIZES", 2)
    monkeypatch.setattr(tunable, "search_here", interrupted)
    doubling([3, 4]).tune(out=tmp_path / "results.jsonl", progress=False)
    assert sorted(perflab.load_results(tmp_path / "results.jsonl").n) == [3, 4]


def test_a_disk_that_fills_leaves_the_tuning_in_memory(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def filling(*given):
        for spent in search.search_here(*given):
            for module, name in ((journal, "append_lines"), (records, "append_lines"), (tunings, "write_atomically")):
                monkeypatch.setattr(module, name, full)
            yield spent

    monkeypatch.setattr(search, "MAX_SIZES", 3)
    monkeypatch.setattr(tunable, "search_here", filling)
    double = doubling([3, 4, 5])
    with pytest.warns(perflab.TuningWarning, match="No space left") as caught:
        tuning = double.tune(out=tmp_path / "results.jsonl", progress=False)
    assert len(caught) == 3 and sorted(tuning.results.n) == [3, 4, 5]
    assert perflab.explain(double, randn(4)).rates.startswith("a tuning on")


def test_a_format_1_tuning_opens_whole_and_lapses_with_one_warning(tmp_path):
    sample, double = SAMPLES / "tuning_format_1.json", doubling()
    stored = json.loads(sample.read_text())
    double.kernel(lambda x, unroll: x, name="quick", params={"unroll": [2]})
    assert describe({"x": np.ones(4)})[0] in stored["models"]
    path = tunings.tuning_path(double)
    path.parent.mkdir()
    shutil.copy(sample, path)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [double(np.ones(n))[0] for n in (2, 4, 50)] == [2, 2, 2]
    assert ["from an earlier perflab" in str(each.message) for each in caught] == [True]
    fields = "measured_on", "code", "failures", "models"
    assert [getattr(stored_tuning(double), name) for name in fields] == [stored[name] for name in fields]
    with pytest.raises(perflab.InputError, match="lapsed"):
        double.export(tmp_path / "chooser.py")
