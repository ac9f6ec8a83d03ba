"""Sweeps that are stopped and resumed, and sweeps on a local cluster."""

import os
import socket
import subprocess
import sys
import time
from itertools import count, pairwise

import numpy as np
import pytest

import perflab
from perflab.cli import main
from perflab.measure import layers, sweeps
from perflab.measure.cluster import on_cluster

LAYERS = "in_channels,height,width,out_channels,kernel_h,kernel_w,padding,batch\n" + "".join(
    f"19,11,13,19,3,3,1,{batch}\n" for batch in (1, 2, 3)
)
ROUNDS = 3 * 5 * 3  # layers, candidates, rounds


@pytest.fixture
def workload(tmp_path):
    (tmp_path / "layers.csv").write_text(LAYERS)
    return tmp_path / "layers.csv"


@pytest.mark.parametrize("stop_after", [7, 37])
def test_a_stopped_sweep_resumes_without_repeating_a_round(tmp_path, workload, monkeypatch, stop_after):
    rounds, take_samples, out = count(), layers.take_samples, tmp_path / "results.jsonl"

    def stopping(call, seconds, timer):
        if seconds and next(rounds) == stop_after:
            raise KeyboardInterrupt
        return take_samples(call, seconds, timer)

    monkeypatch.setattr(layers, "take_samples", stopping)
    monkeypatch.setattr(sweeps, "LAYERS_PER_BATCH", 2)
    command = ["bench", str(workload), "--effort", "quick", "--no-peers", "--out", str(out)]
    assert main(command) == 130
    with (tmp_path / "results.jsonl.unfinished").open("a") as journal:
        journal.write('{"layer": "cut sh')
    assert main(command) == 0
    table = perflab.load_results(out)
    assert (next(rounds), len(table), table.run.nunique(), set(table.rounds.map(len))) == (ROUNDS + 1, 15, 1, {3})
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["layers.csv", "results.jsonl"]


@pytest.mark.parametrize("effort", ["quick", "standard"], ids=["alike", "with other settings"])
def test_a_second_sweep_into_one_file_is_refused_and_the_first_is_whole(
    tmp_path, workload, monkeypatch, capsys, effort
):
    out, statuses, measure_layers = tmp_path / "results.jsonl", [], sweeps.measure_layers
    (link := tmp_path / "link.jsonl").symlink_to(out)
    command = ["bench", str(workload), "--no-peers", "--out", str(out), "--effort"]

    def with_a_rival(*arguments):
        monkeypatch.setattr(sweeps, "measure_layers", measure_layers)
        statuses.extend(main([*command, effort, "--out", str(name)]) for name in (out, link))
        assert (tmp_path / "results.jsonl.unfinished").exists()
        return measure_layers(*arguments)

    monkeypatch.setattr(sweeps, "measure_layers", with_a_rival)
    assert (main([*command, "quick"]), statuses) == (0, [2, 2])
    assert f"another sweep is writing to {out}" in capsys.readouterr().err
    assert len(perflab.load_results(out)) == 15


def test_a_killed_sweep_leaves_its_file_free(tmp_path, workload):
    out = tmp_path / "results.jsonl"
    sweep = f"perflab.benchmark({str(workload)!r}, out={str(out)!r}, effort='quick', peers=False)"
    dies = "perflab.measure.sweeps.measure_layers = lambda *_: os._exit(9)"
    assert subprocess.run([sys.executable, "-c", f"import os, perflab.measure.sweeps; {dies}; {sweep}"]).returncode == 9
    assert len(perflab.benchmark(workload, out=out, effort="quick", peers=False)) == 15


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "threads_per_worker": 2, "host": "127.0.0.1", "scheduler_port": 0}
    with (
        distributed.LocalCluster(**options, dashboard_address="127.0.0.1:0") as cluster,
        cluster.get_client() as client,
    ):
        yield client


def busy_unless_first(layer, marker):
    if layer.name == "layer2" and not marker.exists():
        marker.touch()
        os._exit(1)
    start = time.time()
    time.sleep(0.3)
    return start, time.time(), layer.name


@pytest.mark.slow
def test_a_tuning_on_the_cluster(client, cache, monkeypatch):
    monkeypatch.setattr("perflab.tuning.search.MAX_SIZES", 6)
    double = perflab.operation(lambda x: x * 2, inputs=lambda n: (np.ones(n),), sizes={"n": [1, 2, 3, 4, 5, 6]})
    double.kernel(lambda x: x + x, name="adds")
    double.kernel(lambda x: os._exit(3) if len(x) == 4 else x + x, name="exits")
    tuning = double.tune(600, client=client, progress=False)
    assert tuning.failures == {"exits": "exits on n=4 crashed its process (exit status 3)"}
    assert sorted(tuning.results[tuning.results.contender == "adds"].n) == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_cluster(client, tmp_path, workload):
    out = tmp_path / "results.jsonl"
    options = ["--effort", "quick", "--no-peers", "--threads", "1", "--out", str(out)]
    assert main(["bench", str(workload), "--scheduler", client.scheduler.address, *options]) == 0
    table = perflab.load_results(out)
    assert (len(table), set(table.host), set(table.threads)) == (15, {socket.gethostname()}, {1})

    # A worker dies in the middle, and the two workers of this one host never overlap.
    spans = sorted(on_cluster(client, perflab.load_workload(workload).layers, busy_unless_first, tmp_path / "died"))
    assert (tmp_path / "died").exists()
    assert [name for _, _, name in spans] == ["layer1", "layer2", "layer3"]
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(spans))
