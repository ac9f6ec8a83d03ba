"""The harness, on invented clocks and samples."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import perflab
from perflab.core.errors import WrongAnswerError
from perflab.measure import layers, timing
from perflab.measure.checking import check_answer
from perflab.measure.limits import Limits
from perflab.measure.records import append_measurements, as_table, read_measurements
from perflab.measure.regret import network_seconds, regrets
from perflab.measure.timing import Effort, best, time_calls
from perflab.ops.conv.op import CONV2D
from perflab.workloads.workload import Layer, Workload
from tests.helpers import awkward_problems

SAMPLE = Path(__file__).parents[1] / "samples" / "results_format_1.jsonl"


def test_contenders_alternate_and_wait_between_pools(monkeypatch):
    log = []

    def run(name, seconds):
        log.append(name)
        return seconds

    monkeypatch.setattr(timing, "wait_for_idle", lambda: log.append("|"))
    calls = {"a": partial(run, "a", 1), "peer": partial(run, "p", 8), "b": partial(run, "b", 2)}
    samples = time_calls(calls, Effort(2, 3), lambda call: call(), lambda name: name if name == "peer" else "")
    assert "".join(log) == "|aaabb|pp|bbaaa|pp"
    assert samples == {"a": [[1, 1, 1]] * 2, "b": [[2, 2]] * 2, "peer": [[8, 8]] * 2}
    assert best([[5, 3], [4, 9]]) == 3


@pytest.mark.parametrize("wrong", [1.5, np.nan, np.inf])
def test_a_wrong_answer_is_placed(wrong):
    answer = np.ones((2, 3))
    answer[1, 2] = wrong
    with pytest.raises(WrongAnswerError, match=rf"mine is off.*\(1, 2\): {wrong}, where the reference has 1"):
        check_answer("mine", answer, np.ones((2, 3)), 1e-5)


def test_a_wrong_kernel_is_never_timed(monkeypatch):
    problem = next(awkward_problems())
    monkeypatch.setattr(CONV2D, "call", lambda *_: lambda kernel: np.zeros(problem.output_shape))
    monkeypatch.setattr(layers, "take_samples", None)
    with pytest.raises(WrongAnswerError, match="on 'first'"):
        perflab.benchmark(Workload("w", (Layer("first", 1, problem),)), peers=False)


def test_the_limit_is_the_slower_of_arithmetic_and_traffic():
    limits, single = Limits(100.0, {10: 50.0, 1000: 5.0}), np.dtype("float32")
    assert limits.seconds(1000, 100, single) == 10
    assert limits.seconds(1000, 100, np.dtype("float64")) == 20
    assert limits.seconds(1, 100, single) == 2
    assert limits.seconds(1, 2000, single) == 400
    assert replace(limits, fills={80: 7.0}).seconds(1, 100, single, result_bytes=80) == 7


def test_a_format_1_results_file_still_opens():
    table = perflab.load_results(SAMPLE)
    assert table.chosen.sum() == 1
    assert list(table.seconds) == [min(map(min, rounds)) for rounds in table.rounds]


def test_a_line_cut_short_loses_only_itself(tmp_path):
    path, measurements = tmp_path / "results.jsonl", read_measurements(SAMPLE)
    path.write_bytes(SAMPLE.read_bytes()[:-30])
    append_measurements(path, measurements)
    assert read_measurements(path) == measurements[:-1] + measurements


@pytest.mark.parametrize(("line", "message"), [("a,b", "not a perflab"), ('{"format": 3}', "format 3")])
def test_foreign_lines_are_refused(tmp_path, line, message):
    (tmp_path / "results.jsonl").write_text(line)
    with pytest.raises(ValueError, match=f"line 1: {message}"):
        perflab.load_results(tmp_path / "results.jsonl")


def test_regret_of_each_policy():
    base = read_measurements(SAMPLE)[0]
    on_a = {"direct_channels": 4, "gemm_im2col": 5, "winograd_f4": 8, "torch": 1}
    on_b = {"direct_channels": 3, "gemm_im2col": 1, "torch": 7}
    times = {(layer, name): time for layer, row in (("a", on_a), ("b", on_b)) for name, time in row.items()}
    table = as_table(
        [
            replace(
                base,
                layer=layer,
                count=2,
                contender=name,
                rounds=[[seconds]],
                peer=name == "torch",
                chosen="direct" in name,
            )
            for (layer, name), seconds in times.items()
        ]
    )
    found = regrets(table, ["winograd_f4", "gemm_im2col"]).groupby("policy").regret.agg(list).to_dict()
    assert found == {"cost model": [1, 3], "fixed rule": [2, 1], "best single kernel": [1.25, 1]}
    assert network_seconds(table) == {"perflab": 14, "torch": 16}
