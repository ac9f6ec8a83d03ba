"""The inside_a_kernel notebook times and records only steps that are right."""

import numpy as np
import pytest

import perflab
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
    monkeypatch.setattr(lab, "_finding", findings.append)
    lab.step("kept", lambda: lab.a @ lab.b)
    lab.step("edited", lambda: product(lab.a, lab.b))
    product = mistake
    if is_stepped_again:
        with pytest.raises((perflab.WrongAnswerError, IndexError)):
            lab.step("edited", lambda: product(lab.a, lab.b))
    lab.finding()
    assert list(lab.results.step) == list(perflab.load_results(tmp_path / "steps.jsonl").contender) == ["kept", SHIPPED]
    assert ("The step edited is left out" in findings[0]) != is_stepped_again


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
