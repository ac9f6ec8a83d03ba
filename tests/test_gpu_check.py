"""The check for a machine with a GPU, which must work there at its first try."""

import re
import sys
import tarfile
import time

import psutil
import pytest

import perflab
from benchmarks import gpu_check, gpu_summary, gpu_tests
from benchmarks.gpu_check import Check, Job
from perflab.backends.cuda.work import HOST
from perflab.dispatch.rates import Calibration
from perflab.lab import ConvDispatch, DeviceCrossover, LaunchBounds
from tests.helpers import python


def contents(archive):
    with tarfile.open(archive) as packed:
        return {
            each.name.partition("/")[2]: packed.extractfile(each).read().decode() for each in packed if each.isreg()
        }


def test_each_part_ends_well_within_ten_minutes():
    assert max(sum(stages.values()) for stages in gpu_check.PARTS.values()) <= 8 * 60


def test_no_test_for_hardware_is_in_a_file_that_the_check_passes_over(request):
    files = {item.path for item in request.session.items if item.get_closest_marker("gpu")}
    assert files | {gpu_tests.FIRST_FILE} <= set(gpu_tests.gpu_test_files())


def test_every_stage_runs_whatever_the_others_did_and_a_stopped_one_keeps_what_it_has(monkeypatch, tmp_path):
    code = {
        "hangs": "import subprocess; child = subprocess.Popen(['sleep', '600']); print(child.pid); child.wait()",
        "crashes": "import os; os.abort()",
        "works": f"import tarfile; print(*sorted(tarfile.open({str(tmp_path / 'part.tar.gz')!r}).getnames()))",
    }
    monkeypatch.setattr(Check, "jobs", lambda self, stage: [Job(stage, [sys.executable, "-c", code[stage]])])
    # Time is up once the hanging stage has printed.
    logs = []
    monkeypatch.setattr(gpu_check, "_make_cache", lambda cache: logs.append(cache.parent / "part" / "hangs.log"))
    monkeypatch.setattr(time, "monotonic", lambda: 2 if logs[0].exists() and logs[0].read_text() else 0)
    assert not gpu_check.check({"hangs": 1, "crashes": 60, "works": 60}, tmp_path / "part.tar.gz")
    monkeypatch.undo()
    files = contents(tmp_path / "part.tar.gz")
    assert re.findall(r"(.*) \(", files["stages.txt"]) == ["hangs ran out of time", "crashes failed", "works passed"]
    assert "part/crashes.log part/hangs.log" in files["works.log"]
    assert [path.name for path in tmp_path.iterdir()] == ["part.tar.gz"]
    if psutil.pid_exists(child := int(files["hangs.log"])):
        assert psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_an_earlier_archive_and_an_unknown_stage_are_refused(tmp_path, capsys):
    (tmp_path / "gpu-tests.tar.gz").write_text("earlier")
    for options, message in ([], "has the results of an earlier run"), (["--stages", "bounds"], "has no stage bounds"):
        with pytest.raises(SystemExit):
            gpu_check.main(["tests", str(tmp_path), *options])
        assert message in capsys.readouterr().err
    assert (tmp_path / "gpu-tests.tar.gz").read_text() == "earlier"


@pytest.mark.parametrize(
    ("script", "outcome"),
    [
        (None, "skipped: its tool is not installed"),
        ('echo "$@"', "passed"),
        ('test "$2" != racecheck', "failed"),
        ("echo '========= Error: Device not supported.'; exit 1", "skipped: compute-sanitizer does not support"),
    ],
    ids=["missing", "clean", "a race", "unsupported"],
)
def test_the_sanitizer_runs_where_there_is_one(monkeypatch, tmp_path, script, outcome):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_PATH", str(tmp_path))
    if script:
        (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "compute-sanitizer").chmod(0o755)
    check = Check(tmp_path, tmp_path, None, 1)
    assert check.run("sanitizer", float("inf")).startswith(outcome)
    if outcome == "passed":
        assert re.match(r"--tool memcheck --error-exitcode 1 .* all_kernels", check.log("memcheck"))


QUEUED = """import os, pytest
pytestmark = pytest.mark.gpu
@pytest.fixture
def gpu(request):
    assert "SPOILT" not in os.environ
    with open(request.path.with_name("runs"), "a") as file:
        print(request.node.name, file=file)
def test_fails(gpu):
    os.environ["SPOILT"] = "yes"
    raise RuntimeError("an illegal address")
def test_crashes(gpu): os.abort()
def test_skips(gpu): pytest.skip()
@pytest.mark.parametrize("n", range(4))
def test_passes(gpu, n): pass
"""


@pytest.mark.slow
def test_the_test_processes_run_each_test_once_and_are_replaced_after_a_failure(monkeypatch, tmp_path):
    (tmp_path / "test_queued.py").write_text(QUEUED)
    (tmp_path / "test_other.py").write_text("import not_on_the_host")
    code = f"from benchmarks.gpu_tests import *; import benchmarks.gpu_tests as m; m.TESTS = Path({str(tmp_path)!r}); "
    code += "sys.exit(main(sys.argv[1:]))"
    monkeypatch.setattr(Check, "_python", lambda self, module, *arguments: [sys.executable, "-c", code, *arguments])
    check = Check(tmp_path, tmp_path, None, 2)
    assert check.run("pytest", float("inf")) == "failed"
    runs = (tmp_path / "runs").read_text().split()
    assert len(runs) == len(set(runs)) == 7
    counts, *listed = next(gpu_summary.summary(tmp_path)).splitlines()
    assert counts.startswith("tests.txt: 4 passed, 1 ")
    assert [re.sub(r"\S*::", "", line) for line in listed] == [
        "failed: test_fails",
        "did not finish: test_crashes",
        "skipped: test_skips",
    ]
    assert "RuntimeError: an illegal address" in check.log("pytest-0") + check.log("pytest-1")


ON_A_BARE_HOST = """
    from tests.emulator import bare_host, rehearsal
    bare_host.hide_other_packages()
    import importlib.util, os, sys, pytest
    assert not any(map(importlib.util.find_spec, ["plotly", "IPython", "bs4", "yaml", "platformdirs", "ml_dtypes"]))
    from benchmarks import gpu_record, gpu_summary, gpu_tests, scaling
    with rehearsal.on_the_stand_in(is_small=True):
        for job in "host", "resnet18", "bounds", "calibration", "crossover":
            gpu_record.main([{folder!r}, job])
    gpu_summary.main([{folder!r}])
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    files = [str(path) for path in gpu_tests.gpu_test_files()]
    # Each file of GPU tests must import, and bfloat16 must do without ml_dtypes.
    sys.stdout = sys.stderr
    sys.exit(pytest.main(["-q", "--tb=short", "-k", "emulated and bfloat16_tensors_are_summed", *files]))
"""


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.usefixtures("emulator", "cache")
def test_with_only_a_bare_hosts_packages_it_writes_files_that_the_notebooks_replay(tmp_path):
    pytest.importorskip("torch")
    python(ON_A_BARE_HOST.format(folder=str(tmp_path)), cwd=gpu_check.ROOT)

    across, bounds, layers = (tmp_path / "summary.txt").read_text().strip().split("\n\n")
    assert "cuda_fused" in across
    assert "of copy bandwidth" in layers and "torch" in layers
    assert re.search(r"voxel_forward +long long +1024\S* +[\d.]+ +\d+\S* +[\d.]+", bounds)
    calibration = Calibration.read(tmp_path / "calibration.json").gpu
    assert calibration.rates[HOST]["copies"] > 0 and "REHEARSAL" in calibration.spec.name
    assert (perflab.load_bounds(tmp_path / "launch_bounds.jsonl").seconds > 0).all()

    crossover = DeviceCrossover(replay=tmp_path / "crossover.jsonl")
    assert set(crossover.results.operation) == {"conv2d", "upsample_trilinear", "fused"}
    assert all("replayed from" in trace.name for trace in (*crossover.times().data, *crossover.parts().data))
    bounds_lab = LaunchBounds(sweep=tmp_path / "launch_bounds.jsonl")
    for figure in (
        crossover.times(),
        bounds_lab.times(),
        ConvDispatch(replay=tmp_path / "resnet18.jsonl").layer_times(),
    ):
        assert "replayed from REHEARSAL" in figure.layout.title.subtitle.text
