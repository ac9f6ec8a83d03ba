"""A user's mistake is one message with the user's own line, and progress is one calm line."""

import io
import sys
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import perflab
from perflab.core.errors import as_input_error
from perflab.lab import WholeModel
from perflab.measure.progress import progress_bar
from perflab.schedules import Buffer, CompiledSchedule, Nest, Schedule, axis, interpret


def shown_for(call):
    with pytest.raises(perflab.InputError) as caught:
        call()
    return caught.value._render_traceback_()


def test_the_line_is_the_users_even_through_the_standard_library():
    class Lab:
        results = cached_property(perflab.load_workload)

    def cell():
        return Lab().results

    assert shown_for(cell)[-1] == "  in: return Lab().results"


def test_an_error_of_the_users_own_code_is_one_message():
    def cell():
        with as_input_error("mine fails"):
            np.linalg.inv(np.ones(3))

    message, line = shown_for(cell)
    assert message.startswith("InputError: mine fails. LinAlgError: ") and line == "  in: np.linalg.inv(np.ones(3))"


@pytest.mark.slow
@pytest.mark.parametrize("arrays", [{"x": np.ones(5, np.float32)}, {"x": [1.0]}, {"y": np.ones(4, np.float32)}])
def test_a_schedule_called_wrongly_is_one_message(arrays):
    i = axis("i", 4)
    doubling = Schedule(Nest(Buffer("out", (4,))[i], Buffer("x", (4,))[i] * 2))
    assert len(shown_for(lambda: CompiledSchedule(doubling)(**arrays))) == 2
    assert len(shown_for(lambda: interpret(doubling, **arrays))) == 2


@pytest.mark.parametrize("row", ["x,8,8,8,3,1", "3,8,8,8,3x,1", "3,8,8,8,3,x", "3,2,2,8,3,1"])
def test_a_bad_cell_names_its_line_once(tmp_path, row):
    Path(tmp_path, "t.csv").write_text(f"in_channels,height,width,out_channels,kernel,groups\n{row}")
    assert shown_for(lambda: perflab.load_workload(tmp_path / "t.csv"))[0].count("line 2") == 1


MODELS = """from torch import nn
from model_parts import WIDTH
def build(): return nn.Conv2d(1, WIDTH, 3)
class Sized(nn.Module):
    def __init__(self, width): super().__init__()
class Pair(nn.Module):
    def forward(self, x, y): return x + y
"""


@pytest.fixture
def models(tmp_path, monkeypatch):
    """A file of models, in another folder than the notebook's, that imports its neighbour."""
    pytest.importorskip("torch")
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path(tmp_path, "model_parts.py").write_text("WIDTH = 4")
    Path(tmp_path, "models.py").write_text(MODELS)
    Path(tmp_path, "broken.py").write_text("import no_such_module")
    Path(tmp_path, "script.py").write_text("raise SystemExit(2)")
    yield tmp_path
    sys.modules.pop("model_parts", None)


@pytest.mark.slow
def test_a_model_imports_its_neighbour_and_takes_a_shape_as_the_page_prints_it(models):
    lab = WholeModel(model=f"{models}/models.py:build", input_shape="1x1x28x28")
    assert lab.module(lab.example).shape == (1, 4, 26, 26)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("models.py:build", "fails on input_shape 1x3x224x224. RuntimeError"),
        ("models.py:Sized", "Sized() fails. TypeError"),
        ("models.py:Pair", "one float32 tensor"),
        ("script.py:build", "does not load. SystemExit"),
        ("broken.py:build", "does not load. ModuleNotFoundError"),
    ],
)
def test_a_model_that_cannot_run_is_one_message(models, model, words):
    message, _ = shown_for(WholeModel(model=f"{models}/{model}").finding)
    assert words in message and "\n" not in message


def test_progress_in_a_cell_is_one_line_that_goes_at_the_end(monkeypatch):
    def display(line, display_id):
        lines.append(line)
        return SimpleNamespace(update=lines.append)

    lines, stream = [], type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr("IPython.display.display", display)
    monkeypatch.setattr(sys, "stderr", stream)
    with progress_bar("Timing <b>", 20) as advance:
        for _ in range(20):
            advance()
    assert stream.getvalue() == "" and lines[-1].data == ""
    assert lines[-2].data.endswith("</progress> Timing &lt;b&gt;: 20 of 20")
