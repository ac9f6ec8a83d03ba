"""The inside_a_kernel notebook times and records only steps that are right."""

import nbformat
import numpy as np
import pytest

import perflab
from perflab.core.files import bundled
from perflab.lab import InsideAKernel
from perflab.lab.inside_a_kernel import SHIPPED


@pytest.fixture
def lab(tmp_path):
    lab = InsideAKernel(pixels=8, channels=64, effort="quick", results=tmp_path / "steps.jsonl")
    lab._peak = 1e11
    return lab


@pytest.mark.slow
@pytest.mark.parametrize("mistake", [lambda a, b: a, lambda a, b: a[99]], ids=["wrong", "raises"])
@pytest.mark.parametrize("is_stepped_again", [True, False])
def test_a_step_that_an_edit_has_broken_is_dropped(lab, tmp_path, monkeypatch, mistake, is_stepped_again):
    findings, product = [], np.matmul
    monkeypatch.setattr(lab, "_finding", lambda *sentences: findings.append(" ".join(sentences)))
    lab.step("kept", lambda: lab.a @ lab.b)
    lab.step("edited", lambda: product(lab.a, lab.b))
    product = mistake
    if is_stepped_again:
        with pytest.raises((perflab.WrongAnswerError, IndexError)):
            lab.step("edited", lambda: product(lab.a, lab.b))
    lab.finding()
    assert list(lab.results.step) == list(perflab.load_results(tmp_path / "steps.jsonl").contender) == ["kept", SHIPPED]
    assert ("The step edited is left out" in findings[0]) != is_stepped_again


@pytest.mark.slow
def test_the_notebooks_steps_run_with_a_tile_that_does_not_divide_the_channels(lab):
    cells = [cell.source for cell in nbformat.read(bundled("notebooks") / "inside_a_kernel.ipynb", 4).cells]
    code = [source for source in cells if source.startswith(("i, j, k =", "mr, nr =", "padded =", "blocked ="))]
    names = vars(perflab.schedules) | {"np": np, "lab": lab, "a": lab.a, "b": lab.b, "lanes": lab.lanes}
    exec("\n".join(code).replace("6, 2 * lanes", "4, 24"), names)
    assert names["nr"] == 24 and list(lab.results.step) == ["order", "packing", "blocking", SHIPPED]


def test_a_failed_step_leaves_a_table_that_was_already_made(lab):
    lab.step("mine", lambda: lab.a @ lab.b)
    assert list(lab.results.step) == ["mine", SHIPPED]
    with pytest.raises(perflab.WrongAnswerError):
        lab.step("mine", lambda: lab.a)
    assert list(lab.results.step) == [SHIPPED]


def test_a_step_that_is_right_only_once_or_by_luck_fails(lab):
    total = np.zeros_like(lab.a)
    with pytest.raises(perflab.WrongAnswerError):
        lab.step("adds", lambda: np.add(total, lab.a @ lab.b, out=total))
    lab.step("right", lambda: lab.a @ lab.b)
    with pytest.raises(perflab.WrongAnswerError):
        lab.step("writes nothing", lambda: np.empty_like(lab.a))
