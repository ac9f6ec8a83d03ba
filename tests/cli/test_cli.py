"""The commands, other than running notebooks."""

import json

import pytest

import perflab
from perflab import Plan
from perflab.cli import launch, main
from perflab.core import errors
from perflab.core.operation import OPERATIONS

LAYERS = "name,in_channels,height,width,out_channels,kernel_h,kernel_w,padding\n[red]a,19,11,13,19,3,3,1\n"
VOLUMES = "channels,depth,height,width,out_depth,out_height,out_width\n3,4,5,6,8,9,12\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "layers.csv").write_text(LAYERS)
    (tmp_path / "volumes.csv").write_text(VOLUMES)
    return tmp_path


def test_explain(capsys):
    assert main(["explain", "resnet18", "--json", "--threads", "1", "--batch", "2"]) == 0
    plans = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (len(plans), plans[0]["threads"], plans[0]["chosen"]) == (11, 1, plans[0]["candidates"][0]["name"])
    assert "2x3x224x224" in plans[0]["problem"]
    assert main(["explain", "decoder3d"]) == 0
    assert "* gather_separable" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(("workload", "layers"), [("layers.csv", 1), ("volumes.csv", 2)])
def test_bench_keeps_raw_samples_with_provenance(capsys, has_package, workload, layers):
    assert main(["bench", workload, "--effort", "quick", "--out", "out/results.jsonl"]) == 0
    table = perflab.load_results("out/results.jsonl")
    assert table.chosen.sum() == layers
    assert set(table.rounds.map(len)) == {3}
    assert (table[~table.peer].relative_error < 2e-5).all()
    assert table[~table.peer].source_hash.notna().all()
    assert {"numba", "perflab"} <= set(table.versions[0])
    assert ("torch" in set(table.contender)) == has_package("torch")
    assert table.layer[0] in capsys.readouterr().out

    assert main(["bench", workload, "--effort", "quick", "--no-peers", "--out", "out/results.jsonl"]) == 0
    assert perflab.load_results("out/results.jsonl").run.nunique() == 2


@pytest.mark.slow
def test_doctor_checks_every_kernel(capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    checked = {word.rstrip(":") for line in report.splitlines() if line.startswith("ok ") for word in line.split()[1:3]}
    assert checked == {*OPERATIONS, *(kernel.name for each in OPERATIONS.values() for kernel in each.kernels_on("cpu"))}
    assert all(f"\n{topic}:" in report for topic in ("CPU", "Threads", "Peak", "Bandwidth", "Calibration", "GPU"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("explain resnet5", "Did you mean 'resnet50'"),
        ("explain .", "cannot read"),
        ("bench resnet18 --device cuda", "device='cuda' is not available"),
        ("bench resnet18 --batch 50000", "MiB are free"),
        ("explain resnet18 --batch 10000000", "beyond the limit"),
        ("compare layers.csv absent.jsonl", "not a perflab measurement"),
        ("bench layers.csv --out volumes.csv", "not a perflab measurement"),
        ("run conv_dispach", "Did you mean 'conv_dispatch'"),
        ("run conv_dispatch -p worklaod resnet18", "Did you mean 'workload'"),
        ("run conv_dispatch -p workload volumes.csv", "must list conv layers"),
        ("run -p threads two", "parameter threads must be an integer"),
        ("run trilinear -p scale 0.001", "scale_factor"),
        ("run -f layers.csv", "name: value"),
        ("run -f absent.yaml", "absent.yaml"),
    ],
)
def test_bad_input_exits_2_with_a_message(folder, capsys, arguments, message):
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in folder.iterdir()) == ["layers.csv", "volumes.csv"]
    assert (folder / "volumes.csv").read_text() == VOLUMES


def test_our_own_value_error_is_reported_as_a_bug(capsys, monkeypatch):
    monkeypatch.setattr(Plan, "to_dict", lambda plan: int("planted"))
    assert main(["explain", "layers.csv", "--json"]) == 70
    report = capsys.readouterr().err
    assert "Traceback" in report
    assert "a bug in perflab" in report


def test_every_error_type_is_exported():
    assert {name for name in vars(errors) if name.endswith(("Error", "Warning"))} <= set(perflab.__all__)


def test_bad_usage_exits_2():
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "resnet18", "--threads", "0"])


def test_lab_copies_notebooks_and_keeps_edits(folder, monkeypatch):
    source = launch.bundled("notebooks")
    assert launch.notebooks_to_edit() == source
    monkeypatch.setattr(launch, "PACKAGE", source.parent)  # as when installed
    edited = launch.notebooks_to_edit() / "conv_dispatch.ipynb"
    edited.write_text("mine")
    (folder / "notebooks" / "depthwise.ipynb").unlink()
    assert {path.name for path in launch.notebooks_to_edit().iterdir()} == {p.name for p in source.glob("*.ipynb")}
    assert edited.read_text() == "mine"
