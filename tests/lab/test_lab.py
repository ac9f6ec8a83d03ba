"""What the notebooks' classes say and draw, with no kernel or browser."""

import json
import re
from dataclasses import replace
from itertools import combinations, pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import plotly.io as pio
import pytest

import perflab
from perflab.cli import main
from perflab.dispatch.rates import shipped_calibration
from perflab.figures import style
from perflab.figures.findings import FINDING, NOTES, USED
from perflab.figures.shapes import in_words
from perflab.fusion.samples import Formula
from perflab.lab import (
    CompareRuns,
    ConvDispatch,
    Fusion,
    InsideAKernel,
    LaunchBounds,
    LoopSchedules,
    Trilinear,
    WholeModel,
    YourOperation,
)
from perflab.lab.base import notebook
from perflab.lab.fusion import time_formula
from perflab.lab.inside_a_kernel import InnerLoop, Product
from perflab.measure.comparison import no_comparison
from perflab.measure.crossover import cases
from perflab.measure.records import append_measurements, latest_run, read_measurements
from perflab.measure.timing import EFFORTS
from perflab.runtime import state
from perflab.runtime.planner import plan_for
from tests.helpers import python

SAMPLE = Path(__file__).parents[1] / "samples" / "results_format_1.jsonl"
FIRST, SECOND = "2026-03-01T10:00:00.000+00:00", "2026-03-02T11:30:00.000+00:00"


@pytest.fixture
def finding(monkeypatch, tmp_path):
    """Gives a notebook's finding, and the parameters that it says it used."""
    shown = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(notebook, "display", lambda page, metadata: shown.append(metadata))
    return lambda lab: lab.finding() or (f"{shown[-1][FINDING]} {shown[-1][NOTES]}", shown[-1][USED])


def record(path, run, slowness=(1,) * 12, **changes):
    """A layer for each `slowness`, with rounds that are a little noisy."""
    like = next(m for m in latest_run(read_measurements(SAMPLE)) if m.chosen and m.operation == "conv2d")
    like = replace(like, run=run, workload="resnet50", threads=1, control=[], limits=None, **changes)
    rounds = [[[1e-3 * each * (1 + n / 100)] for n in range(12)] for each in slowness]
    append_measurements(Path(path), [replace(like, layer=f"layer {n}", rounds=each) for n, each in enumerate(rounds)])


def test_a_replay_names_its_file_and_run_and_any_run_can_be_picked(finding):
    record("runs.jsonl", FIRST, layers=23)
    record("runs.jsonl", SECOND, [2] * 12)
    text, used = finding(ConvDispatch(replay="runs.jsonl"))
    assert "runs.jsonl, run 2 of 2, measured 2026-03-02 11:30 UTC" in text and "of 23" not in text
    assert {"workload": "resnet50", "threads": 1, "run": SECOND}.items() <= used.items()
    for run in (1, "1", -2, "2026-03-01", "2026-03-01 10:00"):
        lab = ConvDispatch(replay="runs.jsonl", run=run)
        assert set(lab.results.run) == {FIRST}
        assert "12 of 23 layers" in lab.layer_times().layout.title.subtitle.text.replace("<br>", " ")
    for run in (0, 3, "2026-03", "x"):
        with pytest.raises(perflab.InputError, match=r"(?s)must name one run.*2: 2026-03-02"):
            ConvDispatch(replay="runs.jsonl", run=run)
    with pytest.raises(perflab.InputError, match="there is no replay"):
        ConvDispatch(run=1)


@pytest.mark.parametrize(
    "pair", [("workload", "resnet18"), ("threads", "2"), ("batch", "9"), ("effort", "quick"), ("results", "r.jsonl")]
)
def test_a_parameter_that_replay_would_ignore_is_refused(finding, capsys, pair):
    record("runs.jsonl", FIRST)
    assert main(["run", "conv_dispatch", "-p", "replay", "runs.jsonl", "-p", *pair]) == 2
    assert f"parameter {'='.join(pair)} would be ignored" in capsys.readouterr().err


def test_a_replay_takes_the_runs_own_values_and_a_released_notebooks_defaults(finding):
    record("runs.jsonl", FIRST)
    released = {"workload": "resnet18", "batch": None, "threads": None, "layout": "channels_last", "effort": "standard"}
    for given in (released | {"results": None}, {"workload": "resnet50", "threads": "1"}):
        assert "resnet50" in finding(ConvDispatch(replay="runs.jsonl", **given))[0]
    with pytest.raises(perflab.InputError, match="defines would be ignored"):
        LaunchBounds(sweep=SAMPLE.with_name("bounds_format_1.jsonl"), defines="TILE=4")


@pytest.mark.parametrize(
    ("make", "name"),
    [(ConvDispatch, "workload"), (ConvDispatch, "replay"), (WholeModel, "model")]
    + [(LaunchBounds, name) for name in ("source", "include", "sweep")],
)
def test_a_missing_relative_path_names_the_folder_searched(finding, tmp_path, make, name):
    with pytest.raises(perflab.InputError, match=re.escape(f" in {tmp_path}")) as caught:
        make(**{name: "absent.py:build" if name == "model" else "absent.cu"})
    assert len(caught.value._render_traceback_()) == 2


def test_a_slowdown_across_all_layers_is_said_to_be_one(finding):
    for folder, slowness in ("a", [1] * 12), ("b", [1.08, 1.26, 1.12, 1.28] * 3):
        record(f"{folder}/results.jsonl", FIRST, slowness)
    lab = CompareRuns(old="a/results.jsonl", new="b/results.jsonl")
    text, _ = finding(lab)
    assert text.startswith("There is a regression: all layers together are 18% slower.")
    assert f"Old: {Path('a/results.jsonl')}" in text and f"New: {Path('b/results.jsonl')}" in text
    assert lab.table().data.count("<tr>") == 13

    lab.comparison.table.loc[0, "high"] = 500.0
    assert lab.changes().layout.yaxis.range[1] < 100


def test_two_runs_of_one_file_are_compared_and_unlike_runs_draw_nothing(finding):
    record("both.jsonl", FIRST)
    record("both.jsonl", SECOND, [2] * 12)
    assert CompareRuns(old="both.jsonl", new="both.jsonl", old_run=1).comparison.verdict == "regression"
    record("other.jsonl", FIRST, problem="another")
    lab = CompareRuns(old="both.jsonl", new="other.jsonl")
    assert finding(lab)[0].startswith("The runs could not be compared: the runs have no layer in common")
    assert [lab.changes(), lab.times(), lab.changed_choices()] == [None] * 3
    assert "no layer in common" in lab.table().data


def test_the_slower_layer_is_named_and_short_times_keep_their_digits(finding):
    record("old.jsonl", FIRST, [1.25e-4] * 12)
    record("new.jsonl", FIRST, [1.23e-4] * 11 + [2.5e-4])
    lab = CompareRuns(old="old.jsonl", new="new.jsonl")
    assert finding(lab)[0].startswith("There is a regression: layer 11 is 100% slower.")
    assert "<td>126 ns</td>" in lab.table().data and "<td>124 ns</td>" in lab.table().data


def test_a_gate_that_timed_nothing_keeps_its_reason(finding):
    Path("old.jsonl").touch()
    Path("new.jsonl").touch()
    reason = "bench_a raised on the new side: <module> has no *a*."
    Path("summary.md").write_text(no_comparison(0.1, reason).markdown(), "utf-8")
    assert finding(CompareRuns(old="old.jsonl", new="new.jsonl"))[0].startswith(
        f"The runs could not be compared: {reason}"
    )


def test_a_batch_left_at_the_workloads_own_is_its_number(finding):
    fields = {"input_shape": [4, 8, 8, 8]}
    record("runs.jsonl", FIRST, labels={"batch": None}, problem_fields=fields)
    record("runs.jsonl", SECOND, labels={"batch": 2}, problem_fields=fields | {"input_shape": [2, 8, 8, 8]})
    assert perflab.load_results("runs.jsonl").groupby("batch").size().to_dict() == {2: 12, 4: 12}


def test_a_plan_names_default_rates_where_the_calibration_has_none():
    shipped = shipped_calibration()
    state.use_calibration(replace(shipped, rates={2: {"gemm_im2col": shipped.rates[2]["gemm_im2col"]}}, code={}))
    conv, *_, fused = (plan_for(case.problem, device="cpu").rates for case in cases(1))
    assert fused.startswith("default rates") and re.match("this machine's calibration.*with default rates for", conv)


def test_an_export_can_be_imported_by_its_name():
    assert YourOperation().export_path(SimpleNamespace(name="moving average/2")) == Path("choose_moving_average_2.py")


def adds_in_place(x, y):
    x += y


def cancels(x, y):
    return x / (np.exp(y) - 1)


@pytest.mark.slow
@pytest.mark.parametrize("function", [adds_in_place, cancels])
def test_your_function_is_said_to_fuse_with_its_gain(function):
    title = Fusion(elements=100_000, effort="quick").times(function).layout.title.text
    assert re.fullmatch(
        rf"{function.__name__} fused, and runs [\d.]+ times as fast as NumPy on 100,000 elements", title
    )


@pytest.mark.slow
def test_your_function_may_partly_fuse():
    title = Fusion(elements=16, effort="quick").times(lambda x, y: np.tanh(np.sort(x)) * y).layout.title
    assert re.search(r"partly fused, and runs [\d.]+ times as fast", title.text) and "sort" in title.subtitle.text


def test_your_function_may_not_fuse_or_not_run():
    lab = Fusion(elements=64, effort="quick")
    title = lab.times(lambda x: np.sort(x)).layout.title
    assert title.text.endswith("did not fuse") and "sort" in title.subtitle.text
    with pytest.raises(perflab.InputError, match=r"fails in plain NumPy.*IndexError"):
        lab.times(lambda x: x[0, 0])


@pytest.mark.parametrize(
    ("function", "wrong"), [(cancels, lambda x, y: cancels(x, y) * 1.01), (adds_in_place, lambda x, y: None)]
)
def test_a_wrong_loop_is_still_caught(function, wrong):
    with pytest.raises(perflab.WrongAnswerError):
        time_formula(Formula.of(function), wrong, [1000], EFFORTS["quick"])


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("64,56,56,128,3,3,2,1", "64 to 128, 3x3, stride 2, 56 px"),
        ("32,7,9,32,5,5,1,32", "32 to 32, 5x5, depthwise, 7x9 px"),
    ],
)
def test_shapes_are_written_as_people_write_them(tmp_path, row, words):
    (tmp_path / "t.csv").write_text(f"in_channels,height,width,out_channels,kernel_h,kernel_w,stride,groups\n{row}")
    fields = json.loads(json.dumps(perflab.load_workload(tmp_path / "t.csv").layers[0].problem.to_dict()))
    assert in_words(SimpleNamespace(operation="conv2d", problem_fields=fields)) == words


def test_figures_stay_readable(finding):
    winograds = "winograd_f2", "winograd_f4", "winograd_stride_2"
    assert all(style.colour(a) != style.colour(b) for a, b in combinations(winograds, 2))
    axis = style.layer_axis(["short", "encoder.stages.3.layers.2.layer.1.convolution"])
    assert axis["ticktext"] == ["short", "encoder.st…convolution"]
    numbers = LoopSchedules(width=128, factor=1).visiting_order().data[1]
    assert len(set(numbers.x)) <= 10
    assert [panel.coloraxis for panel in Trilinear(shape="1,8,8,8").slices().data][1:] == ["coloraxis", "coloraxis2"]


@pytest.mark.slow
def test_no_number_of_the_visiting_order_is_cut_or_overprinted(open_page, tmp_path):
    LoopSchedules(width=56, factor=1).visiting_order().write_html(tmp_path / "figure.html")
    numbers = open_page(tmp_path / "figure.html", width=900).locator(".subplot.xy .textpoint text")
    numbers.first.wait_for()
    boxes = numbers.evaluate_all("all => all.map(each => each.getBoundingClientRect().toJSON())")
    plot = numbers.page.locator(".draglayer .xy .nsewdrag").bounding_box()
    assert all(plot["x"] <= box["left"] and box["right"] <= plot["x"] + plot["width"] for box in boxes)
    assert all(a["right"] < b["left"] for a, b in pairwise(boxes) if a["top"] == b["top"])


@pytest.mark.slow
def test_a_thin_slice_has_legible_ticks_and_no_change_is_drawn_as_none(open_page, tmp_path):
    figure = Trilinear(shape="1x4x1x48", scale=1).slices()
    scale = figure.layout.coloraxis2
    assert not np.any(figure.data[2].z) and (scale.cmin, scale.cmax, scale.colorscale[0][1]) == (0, 1, "white")
    figure.write_html(tmp_path / "figure.html")
    tab = open_page(tmp_path / "figure.html")
    tab.get_by_text("no change if").wait_for()
    assert tab.locator(".ytick").all_text_contents() == ["0"]
    assert tab.locator(".draglayer .xy .nsewdrag").bounding_box()["height"] > 100


def test_a_live_kernel_keeps_the_renderer_that_plotly_detected(monkeypatch):
    monkeypatch.setattr(notebook, "get_ipython", lambda: SimpleNamespace(kernel=None))
    monkeypatch.setattr(notebook, "is_live", lambda: True)
    monkeypatch.setattr(pio.renderers, "default", "colab")
    LoopSchedules()
    assert pio.renderers.default == "colab"


@pytest.mark.slow
def test_a_wrong_step_is_not_timed_and_a_tile_too_large_shows_its_spills():
    lab = InsideAKernel(pixels=8, channels=64, effort="quick")
    with pytest.raises(perflab.WrongAnswerError, match="mine is off"):
        lab.step("mine", lambda: lab.a @ lab.b.T)
    lab.step("mine", lambda: lab.a @ lab.b)
    assert lab.results.step.tolist() == ["mine", "shipped (gemm_1x1)"]
    small, large = (
        InnerLoop.of(Product(8, 64).candidate(mr=mr, nr=vectors * lab.lanes).machine_code())
        for mr, vectors in ((4, 2), (8, 4))
    )
    assert small.multiply_adds >= 8 and not small.spills
    assert large.multiply_adds >= 32 and large.spills


@pytest.mark.slow
def test_importing_perflab_loads_no_notebook_or_cuda_tooling():
    loaded = set(
        python(
            "import sys, perflab; print(*{name.partition('.')[0] for name in sys.modules if name != 'cuda'})"
        ).split()
    )
    tooling = "IPython ipykernel ipywidgets nbconvert nbformat papermill plotly pandas cuda cupy nvidia torch bs4"
    assert "numba" in loaded and loaded & set(tooling.split()) == set()
