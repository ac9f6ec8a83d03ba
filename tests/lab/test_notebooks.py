"""Every notebook through papermill at small sizes, and the pages in a real browser."""

import inspect
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import nbformat
import pytest

import perflab
from perflab.backends.cpu.host import host_target
from perflab.cli import main
from perflab.core.files import bundled
from perflab.core.target import fingerprint
from perflab.dispatch.rates import calibration_path, shipped_calibration
from perflab.lab import ConvDispatch, DeviceCrossover, whole_model
from perflab.lab.base import notebook, parameters
from perflab.measure import calibration
from perflab.report.grid import named_points
from perflab.report.runner import BUNDLED

LAYERS = """name,in_channels,height,width,out_channels,kernel_h,kernel_w,padding,groups
<img src=x onerror=alert(1)>,19,11,13,19,3,3,1,1
depthwise,19,11,13,19,3,3,1,19
"""
SMALL = """workload: layers.csv
networks: [layers.csv]
model: model.py:build
input_shape: 1,16,6,6
shape: [2, 6, 8, 8]
width: 6
factor: 4
elements: 2000
megabytes: 0.2
architectures: [sm_70, sm_80]
threads: 2
effort: quick
seconds: 1
pixels: 8
channels: 64
"""
MODEL = """from torch import nn
def build():
    model = nn.Sequential(nn.MaxPool2d(2), nn.Softmax(1))
    model.add_module("<img src=x onerror=alert(1)>", nn.AdaptiveAvgPool2d(1))
    return model
"""
FIGURES = {
    "why_slow": 1,
    "inside_a_kernel": 2,
    "whole_model": 0,
    "conv_dispatch": 6,
    "depthwise": 2,
    "loop_schedules": 5,
    "trilinear": 8,
    "fusion": 5,
    "device_crossover": 3,
    "launch_bounds": 4,
    "your_operation": 4,
    "compare_runs": 2,
}
FIGURES_WITH_TORCH = FIGURES | {"whole_model": 2, "trilinear": 9}
LAST_OUTPUTS = {"your_operation": "from choose_softmax import choose", "compare_runs": "### perflab: "}
LIVE_CELLS = (
    "from perflab.lab import ConvDispatch\nConvDispatch().explore()",
    "ConvDispatch(workload='absent.csv')",
    # It works until the test lets it go.
    """import os, time
from perflab.lab.base.controls import explore
def draw(n):
    while not os.path.exists("go"):
        time.sleep(0.05)
    return ["drawn"]
explore(draw, lambda widgets: {"n": widgets.IntSlider()}, n=1)""",
)
# The text of each title that runs past its figure's edge.
CUT_OFF = """titles => titles
    .filter(each => each.getBoundingClientRect().right > each.closest("svg").getBoundingClientRect().right)
    .map(each => each.textContent)"""
PLOT = "application/vnd.plotly.v1+json"


@pytest.fixture
def workspace(tmp_path, cache, monkeypatch):
    """A user's folder, on a machine that is already calibrated."""
    replace(shipped_calibration(), machine=fingerprint(host_target()), code={}).write(calibration_path())
    (tmp_path / "layers.csv").write_text(LAYERS)
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "small.yaml").write_text(SMALL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    return tmp_path


def outputs(path):
    return [output for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", [])]


@pytest.mark.slow
@pytest.mark.parametrize("name", BUNDLED)
def test_notebook_runs_and_its_page_draws_offline(workspace, request, has_package, name):
    declared = inspect.signature(BUNDLED[name]).parameters
    (workspace / "small.yaml").write_text("\n".join(s for s in SMALL.splitlines() if s.split(":")[0] in declared))
    assert main(["run", name, "-f", "small.yaml", "--out", "out"]) == 0

    shown = outputs(workspace / "out" / f"{name}.ipynb")
    figures = FIGURES_WITH_TORCH if has_package("torch") else FIGURES
    assert sum(PLOT in output.get("data", {}) for output in shown) == figures[name]
    assert not [output for output in shown if "widget-view" in str(output.get("data", {}).keys())]
    assert not [output for output in shown if output.get("name") == "stderr"]
    if name in LAST_OUTPUTS:
        assert LAST_OUTPUTS[name] in shown[-1].text
    index, page = ((workspace / "out" / f"{stem}.html").read_text() for stem in ("index", name))
    assert f'href="{name}.html"' in index
    assert "measured on" in index or "No times were taken" in index
    assert "<img src=x" not in page + index
    if "results" in declared and name != "device_crossover":
        table = perflab.load_results(workspace / "out" / f"{name}.jsonl")
        assert table.chosen.any() and set(declared) - {"results", "replay", "run"} == set(table.labels[0]) <= set(table)

    (record,) = (json.loads(path.read_text()) for path in workspace.glob("out/runs/*.run.json"))
    (finding,) = record["findings"]
    assert finding.endswith(".") and finding.count(". ") <= 1

    # With no browser, the test is skipped from here on.
    tab = request.getfixturevalue("open_page")(workspace / "out" / f"{name}.html", width=390)
    assert tab.locator(".js-plotly-plot").count() == figures[name]
    assert tab.locator("main > *").first.inner_text().count("Finding.") == tab.locator("h1").count() == 1
    # A legend that scrolls hides some of its entries.
    assert tab.locator(".legend .scrollbar[height]:not([height='0'])").count() == 0
    assert tab.evaluate("document.documentElement.scrollWidth") == 390
    assert tab.locator(".gtitle, .gtitle-subtitle").evaluate_all(CUT_OFF) == []
    tab.get_by_role("link", name="index").click()
    tab.wait_for_function(f"document.querySelectorAll('.cartesianlayer').length == {min(figures[name], 1)}")


@pytest.mark.slow
def test_controls_and_mistakes_in_live_jupyterlab(workspace, browser):
    cells = [*map(nbformat.v4.new_code_cell, LIVE_CELLS)]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), "live.ipynb")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, token = probe.getsockname()[1], secrets.token_hex()
    server = ["--no-browser", "--ip=127.0.0.1", f"--port={port}", f"--IdentityProvider.token={token}"]
    offline = ["--LabApp.news_url=", "--LabApp.extension_manager=readonly"]
    offline.append("--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate")
    as_root = ["--allow-root"] if os.geteuid() == 0 else []
    command = [sys.executable, "-m", "jupyterlab", *server, *offline, *as_root]
    private = {name: str(workspace / name) for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")}
    server = subprocess.Popen(command, env=os.environ | private)
    try:
        for _ in range(600):
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        tab = browser.new_page(viewport={"width": 1300, "height": 1300})
        tab.set_default_timeout(120_000)
        tab.goto(f"http://127.0.0.1:{port}/lab/tree/live.ipynb?token={token}")
        tab.get_by_text("| Idle").wait_for()
        tab.locator(".jp-Notebook .cm-content").first.click()
        tab.keyboard.press("Shift+Enter")
        bars = tab.locator(".widget-output .js-plotly-plot .ytick")
        bars.get_by_text("winograd_f4").wait_for()
        tab.get_by_label("filter size").select_option("1")
        bars.get_by_text("gemm_1x1_pixels").wait_for()
        assert "winograd_f4" not in bars.all_text_contents()
        tab.get_by_label("depthwise").check()
        tab.locator(".widget-slider", has_text="filters").locator("[disabled]").first.wait_for(state="attached")
        assert not tab.get_by_text("Run the notebook again").is_visible()

        tab.locator(".jp-Notebook .cm-content").nth(1).click()
        tab.keyboard.press("Control+Enter")
        # JupyterLab adds the element first, and its text in a later frame.
        errors = "[data-mime-type$='jupyter.stderr'], [data-mime-type$='jupyter.error']"
        message = tab.locator(errors, has_text="neither a file").inner_text()
        assert f"neither a file in {workspace} nor" in message
        assert len(message.strip().splitlines()) == 2
        tab.locator(".jp-Notebook .cm-content").nth(2).click()
        tab.keyboard.press("Control+Enter")
        tab.get_by_text("Working…").wait_for()
        (workspace / "go").touch()
        tab.get_by_text("Working…").wait_for(state="hidden")

        tab.keyboard.press("Control+s")
        tab.get_by_text("Saving completed").wait_for()
        shutil.copy("live.ipynb", "reopened.ipynb")
        tab.goto(f"http://127.0.0.1:{port}/lab/tree/reopened.ipynb?token={token}&reset")
        tab.get_by_text("model not found").first.wait_for(state="attached")
        assert tab.get_by_text("Run the notebook again").first.is_visible()
        assert not tab.get_by_text("model not found").first.is_visible()
    finally:
        server.terminate()
        server.wait(60)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "workload"), [("conv_dispatch", "layers.csv"), ("depthwise", "layers.csv"), ("trilinear", "volumes.csv")]
)
def test_a_replay_measures_nothing(workspace, monkeypatch, name, workload):
    (workspace / "volumes.csv").write_text("channels,depth,height,width,out_depth,out_height,out_width\n2,3,4,4,6,8,8")
    perflab.benchmark(workload, out="recorded.jsonl", effort="quick", peers=False)
    monkeypatch.setattr("perflab.backends.cpu.job.Job.run", None)
    lab = BUNDLED[name](replay="recorded.jsonl")
    lab.finding()
    drawn = {"conv_dispatch": "layer_times predictions regret roofline", "depthwise": "speed_up", "trilinear": "times"}
    for method in drawn[name].split():
        assert getattr(lab, method)().layout.title.subtitle.text.startswith("replayed from")


def test_the_whole_model_notebook_offers_every_bundled_model():
    pytest.importorskip("torch")
    from perflab.torch.architectures import BUILDERS

    assert whole_model.MODELS.keys() == BUILDERS.keys()


@pytest.mark.slow
def test_the_whole_model_notebook_draws_a_module_that_beats_its_pass(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr("perflab.measure.race.MARGIN_SECONDS", -1)
    monkeypatch.setattr(whole_model, "ensure_calibrated", lambda progress: None)
    lab = whole_model.WholeModel(model=torch.nn.Conv2d(3, 8, 1).eval(), input_shape="1,3,8,8", effort="quick")
    for part in (lab.finding, lab.totals, lab.step_times, lab.kernels, lab.steps):
        part()
    assert lab.results.empty
    assert "perflab" in set(lab.engines.engine)


def test_without_torch_the_whole_model_notebook_says_what_to_install(monkeypatch):
    monkeypatch.setattr(whole_model, "find_spec", lambda name: None)
    monkeypatch.setattr(notebook, "display", lambda page, metadata: shown.append(page.text))
    lab, shown = whole_model.WholeModel(), []
    lab.finding()
    assert "pip install torch" in shown[0]
    assert [lab.totals(), lab.step_times(), lab.steps(), lab.left_to_torch()] == [None] * 4
    with pytest.raises(ValueError, match="parameter model must be one of"):
        whole_model.WholeModel(model="absent.py:build")


@pytest.mark.slow
def test_bare_papermill(workspace):
    command = [sys.executable, "-m", "papermill", bundled("notebooks") / "device_crossover.ipynb", "out.ipynb"]
    pairs = {"gpu": "T4", "megabytes": "0.2", "threads": "1", "effort": "quick"}
    subprocess.run([*command, *(part for pair in pairs.items() for part in ("-p", *pair))], check=True)
    text = json.dumps(outputs("out.ipynb"))
    assert all(expected in text for expected in ("modelled for T4", "1 thread(s)"))


@pytest.mark.slow
def test_a_failing_notebook_exits_1_and_the_index_says_so(workspace, capsys):
    cells = [nbformat.v4.new_code_cell("n = 1", metadata={"tags": ["parameters"]}), nbformat.v4.new_code_cell("1 / n")]
    metadata = {"kernelspec": {"name": "elsewhere", "display_name": "Another Python", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), "mine.ipynb")
    assert main(["run", "mine.ipynb", "-p", "n", "0"]) == 1
    assert "Failed: ZeroDivisionError" in (workspace / "reports" / "index.html").read_text()
    assert main(["run", "mine.ipynb", "--out", "."]) == 2
    assert "would overwrite" in capsys.readouterr().err


@pytest.mark.slow
def test_a_grid_runs_each_combination(workspace):
    cells = [
        nbformat.v4.new_markdown_cell("# Mine"),
        nbformat.v4.new_code_cell("n = 1\nword = ''", metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell("word * (6 // n)"),
    ]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), "mine.ipynb")
    (workspace / "grid.yaml").write_text("grid: {word: [<b>/], n: [7, 8, 9]}")
    assert main(["run", "mine.ipynb", "-f", "grid.yaml", "--grid", "n", "0", "3"]) == 1
    assert outputs("reports/mine-word=_b__-n=3.ipynb")[0].data["text/plain"] == "'<b>/<b>/'"
    index = (workspace / "reports" / "index.html").read_text()
    assert (index.count("<section>"), index.count("Failed"), index.count("(word = &lt;b&gt;/, n = 3)")) == (2, 1, 1)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        (["width", "4", "x"], "parameter width must be"),
        (["widht", "4"], "Did you mean 'width'"),
        (["width"], "one or more values"),
        (["width", "4", "4"], "each once"),
        (["width", "4", "-g", "width", "5"], "twice"),
        (["width", *map(str, range(1, 41)), "-g", "factor", *map(str, range(1, 31))], "limit is 1,000"),
    ],
    ids=range(6),
)
def test_a_bad_grid_is_refused_before_anything_runs(workspace, capsys, grid, message):
    assert main(["run", "loop_schedules", "-g", *grid]) == 2
    assert message in capsys.readouterr().err and not (workspace / "reports").exists()


def test_points_that_would_share_a_file_are_numbered():
    assert list(named_points("a", {"b": ["x/y", "X:y"]})) == ["a-b=x_y-1", "a-b=X_y-2"]


def test_results_have_the_parameters_as_columns():
    table = DeviceCrossover(gpu="T4", megabytes="0.001", effort="quick").results
    assert set(zip(table.gpu, table.given_megabytes, table.effort, strict=True)) == {("T4", 0.001, "quick")}


@pytest.mark.slow
def test_a_notebook_calibrates_first_only_when_it_must(workspace, monkeypatch):
    calibrated = []
    monkeypatch.setattr(calibration, "calibrate", lambda **_: calibrated.append(perflab.get_num_threads()))
    for threads in (2, 3):
        assert ConvDispatch(workload="layers.csv", threads=threads, effort="quick").results.threads[0] == threads
    assert calibrated == [3]
    assert perflab.get_num_threads() == 2


@pytest.mark.parametrize("name", BUNDLED)
def test_committed_notebook_has_no_outputs_and_the_defaults_of_its_class(name):
    path = bundled("notebooks") / f"{name}.ipynb"
    assert not outputs(path)
    values = {}
    exec(next(c.source for c in nbformat.read(path, 4).cells if "parameters" in c.metadata.get("tags", [])), {}, values)
    defaults = {p.name: p.default for p in inspect.signature(BUNDLED[name]).parameters.values()}
    # That class keeps the bounds that released programs get.
    assert values == defaults | ({"before": "written", "after": "advised"} if name == "launch_bounds" else {})


def test_every_notebook_is_in_the_report():
    assert {path.stem for path in bundled("notebooks").glob("*.ipynb")} == set(BUNDLED)


def test_parameters_arrive_as_text_or_as_values():
    for value in ("2,3", "[2, 3]", "(2, 3,)", [2, 3.0], ("2", "3")):
        assert parameters.several("shape", value, parameters.count) == [2, 3]
    assert [parameters.flag("on", value) for value in ("false", False, "True", 1)] == [False, False, True, True]
    assert parameters.positive("scale", "1e-3") == 0.001
    for parse, value in ((parameters.count, True), (parameters.count, 2.5), (parameters.positive, "nan")):
        with pytest.raises(ValueError, match="parameter n must be"):
            parse("n", value)


def test_every_series_of_a_gpu_that_is_not_there_says_modelled():
    lab = DeviceCrossover(gpu="T4", megabytes=0.001, effort="quick")
    names = {trace.name for trace in (*lab.times().data, *lab.parts().data)}
    assert [name[:16] for name in names if not name.endswith("modelled for T4")] == ["CPU, measured on"]
