"""The stored calibration: one for each machine, which no other machine and no other process loses."""

import json
import socket
import threading
import warnings
from dataclasses import replace
from pathlib import Path

import pytest

import perflab
from perflab.backends.cpu.host import host_target
from perflab.backends.cuda.specs import published_gpu
from perflab.cli import main
from perflab.core.files import write_atomically
from perflab.core.target import fingerprint
from perflab.dispatch import rates
from perflab.dispatch.rates import (
    Calibration,
    GpuCalibration,
    calibration_path,
    code_key,
    shipped_calibration,
    store_calibration,
)
from perflab.measure import calibration
from perflab.runtime import state
from tests.helpers import awkward_problems, randn

SAMPLES = Path(__file__).parents[1] / "samples"
X, W = randn(1, 16, 20, 20), randn(16, 16, 3, 3)


@pytest.fixture
def few_problems(monkeypatch):
    """Thirty small problems that share their compiled tiles."""
    base = next(awkward_problems())
    problems = [replace(base, input_shape=(n, *base.input_shape[1:])) for n in range(1, 31)]
    monkeypatch.setattr(calibration, "calibration_problems", lambda device: problems)


@pytest.mark.slow
def test_calibrate_stores_a_model_for_each_thread_count(cache, few_problems, capsys):
    for threads in (1, 2):
        perflab.set_num_threads(threads)
        perflab.calibrate()
    assert "30 of 30" in capsys.readouterr().err
    stored = Calibration.read(calibration_path())
    assert sorted(stored.rates) == [1, 2]
    assert any(stored.rates[2]["winograd_f4"].values())
    assert perflab.explain(perflab.conv2d, X, W).rates.startswith("this machine's calibration at 2 thread(s)")
    assert list(cache.rglob("*.json")) == [calibration_path()]


@pytest.mark.slow
def test_an_interrupted_calibration_leaves_the_old_file(cache, few_problems, monkeypatch):
    path = calibration_path()
    replace(shipped_calibration(), machine=fingerprint(host_target()), code={}).write(path)
    before = path.read_bytes()

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        perflab.calibrate(progress=False)
    assert path.read_bytes() == before
    assert not list(cache.rglob("*.partial"))


@pytest.mark.slow
def test_calibration_that_cannot_be_stored_still_serves(cache, few_problems):
    calibration_path().mkdir(parents=True)
    for threads in (1, 2):
        perflab.set_num_threads(threads)
        with pytest.warns(perflab.CalibrationWarning, match="could not be stored"):
            perflab.calibrate(progress=False)
    assert "this machine's" in perflab.explain(perflab.conv2d, X, W).rates
    assert sorted(state.own_calibration().rates) == [1, 2]


def stored(**changes):
    content = {"format": 1, "machine": fingerprint(host_target()), "rates": {"2": {"direct_pixels": {"calls": 1e-6}}}}
    return json.dumps(content | changes).encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (stored()[:40], "truncated"),
        (b"\xff\xfe\x00rates", "not UTF-8"),
        (b"[1]", "JSON object"),
        (stored(rates={"2": {"direct_pixels": {"calls": float("nan")}}}), "NaN"),
        (stored(rates={"2": {"direct_pixels": {"calls": -1}}}), "is -1"),
        (stored(rates={"two": {}}), "not a thread count"),
        (stored(machine={"name": "Other"}), "another machine, with name 'Other'"),
        (stored(format=99), "format is 99"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_calibration_gives_the_defaults_and_one_warning(cache, content, cause):
    write_atomically(calibration_path(), content)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for threads in (1, 2):
            perflab.set_num_threads(threads)
            assert perflab.explain(perflab.conv2d, X, W).rates.startswith("default rates")
    assert len(caught) == 1
    assert cause in str(caught[0].message)
    assert calibration_path().read_bytes() == content


@pytest.fixture
def move_to(cache, monkeypatch):
    """Starts afresh on another machine, with the same cache folder. `processor` is what differs from this one's."""

    def move(host, **processor):
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        for module in (rates, calibration):
            monkeypatch.setattr(module, "host_target", lambda threads=1: replace(host_target(threads), **processor))
        state.forget_plans()
        state.State.loaded = False

    return move


def made_up(threads, gpu=None):
    measured = {threads: {"direct_pixels": {"calls": 1e-6}}}
    on_gpu = gpu and GpuCalibration(published_gpu(gpu), {"cuda_direct": {"launches": 1e-6}})
    return Calibration(fingerprint(host_target()), measured, on_gpu)


@pytest.mark.slow
def test_machines_that_share_a_home_folder_each_keep_their_own(move_to, few_problems):
    measured = {}
    for host in ("laptop", "server"):
        move_to(host, name=f"the {host}'s processor")
        calibration.ensure_calibrated(progress=False)
        measured[host] = state.own_calibration().rates
    assert measured["laptop"] != measured["server"]
    for host in measured:
        move_to(host, name=f"the {host}'s processor")
        assert state.own_calibration().rates == measured[host]


def test_so_do_machines_that_differ_only_in_their_gpus(move_to):
    for gpu in ("T4", "A100"):
        move_to(f"node/{gpu}")
        store_calibration(made_up(1, gpu), [])
    for gpu in ("T4", "A100"):
        move_to(f"node/{gpu}")
        assert state.own_calibration().gpu.covers(published_gpu(gpu))


def test_a_new_container_finds_the_calibration_of_its_kind_of_machine(move_to):
    move_to("3f9c")
    store_calibration(made_up(1), [])
    move_to("b71e")
    assert list(state.own_calibration().rates) == [1]
    move_to("b71e", l2_bytes=1 << 30)
    assert state.own_calibration() is None


@pytest.mark.slow
def test_what_another_process_stored_meanwhile_is_kept(cache, few_problems):
    assert state.own_calibration() is None
    made_up(7).write(calibration_path())
    perflab.calibrate(device="cpu", progress=False)
    assert sorted(Calibration.read(calibration_path()).rates) == [2, 7]


def test_calibrations_that_end_together_are_all_kept(cache):
    writers = [threading.Thread(target=store_calibration, args=(made_up(threads), [])) for threads in range(1, 9)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert sorted(Calibration.read(calibration_path()).rates) == [*range(1, 9)]


@pytest.mark.slow
def test_lapsed_rates_do_not_come_back_when_another_thread_count_is_measured(cache, few_problems):
    replace(made_up(7), code={"cpu/direct_pixels": "older"}).write(calibration_path())
    with pytest.warns(perflab.CalibrationWarning, match="have changed"):
        perflab.calibrate(device="cpu", progress=False)
    assert list(Calibration.read(calibration_path()).rates) == [2]


@pytest.mark.slow
def test_the_file_of_version_0_1_is_found_built_on_and_left_as_it_is(cache, few_problems, capsys):
    content = json.loads((SAMPLES / "calibration_format_2.json").read_text())
    content |= {"machine": fingerprint(host_target()), "code": {code_key(k): k.digest for k in state.all_kernels()}}
    (old := cache / "calibration.json").write_text(json.dumps(content))
    assert state.own_calibration().rates == Calibration.read(old).rates
    assert main(["calibrate", "--device", "cpu", "--threads", "3"]) == 0
    assert str(calibration_path()) in capsys.readouterr().out
    assert sorted(Calibration.read(calibration_path()).rates) == [1, 2, 3]
    assert json.loads(old.read_text()) == content


def test_a_format_1_calibration_opens_and_all_its_rates_lapse_with_one_warning(cache):
    content = json.loads((SAMPLES / "calibration_format_1.json").read_text()) | {"machine": fingerprint(host_target())}
    (old := cache / "calibration.json").write_text(json.dumps(content))
    assert Calibration.read(old).rates == {int(threads): each for threads, each in content["rates"].items()}
    with pytest.warns(perflab.CalibrationWarning, match="direct_pixels, winograd_f4") as caught:
        plans = [perflab.explain(perflab.conv2d, X, W, padding=padding) for padding in (0, 1)]
    assert len(caught) == 1
    assert all(plan.rates.startswith("default rates") for plan in plans)


@pytest.mark.slow
def test_out_gets_every_thread_count_and_replaces_only_a_calibration(cache, few_problems, tmp_path, capsys):
    (out := tmp_path / "rates.json").write_text('{"mine": 1}')
    command = ["calibrate", "--device", "cpu", "--threads", "1", "2", "--out", str(out)]
    assert main(command) == 2
    assert "would overwrite" in capsys.readouterr().err and out.read_text() == '{"mine": 1}'
    made_up(7).write(out)
    assert main(command) == 0
    assert sorted(Calibration.read(out).rates) == [1, 2]
    assert not calibration_path().exists()
