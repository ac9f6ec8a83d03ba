"""Programs that follow a release's manual keep working, and what they stored still opens."""

import inspect
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import perflab
from perflab.dispatch.rates import Calibration
from tests import surface
from tests.helpers import randn

SAMPLES = Path(__file__).parent / "samples"
SHOWN = json.loads((SAMPLES / "manual_0.1.json").read_text())
# Each has its upgrade step in CHANGELOG.md.
CHANGED_DEFAULTS = {("launch_bounds", "architectures")}


def test_every_name_that_the_manual_showed_is_still_there():
    now = surface.names()
    lost = {group: set(names) - set(now.get(group, ())) for group, names in SHOWN["names"].items()}
    assert {group: names for group, names in lost.items() if names} == {}


@pytest.mark.parametrize("name", SHOWN["signatures"])
def test_a_printed_signature_keeps_its_places_and_defaults(name):
    shown = inspect.signature(eval(f"lambda {SHOWN['signatures'][name]}: None")).parameters
    now = inspect.signature(surface.callables()[name])
    positional = [each.name for each in shown.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert now.bind_partial(*positional).arguments == {each: each for each in positional}
    now.bind(**shown)
    for each in shown.values():
        if each.default is not each.empty and (name, each.name) not in CHANGED_DEFAULTS:
            assert now.parameters[each.name].default == each.default, each.name


def test_every_call_that_the_manual_made_still_fits():
    now, unfit = surface.callables(), []
    for name, count, *keywords in SHOWN["calls"]:
        try:
            inspect.signature(now[name]).bind_partial(*range(count), **dict.fromkeys(keywords))
        except TypeError as error:
            unfit.append(f"{name}: {error}")
    assert unfit == []


def test_released_pickles_open():
    objects, x = pickle.loads((SAMPLES / "objects_0.1.pickle").read_bytes()), randn(1, 1, 5, 5)
    weight, bias = np.arange(8, dtype=np.float32).reshape(2, 1, 2, 2) - 3, np.float32([1, -1])
    expected = np.abs(perflab.conv2d(x, weight, bias, 2, ((1, 0), (0, 1))))
    np.testing.assert_allclose(objects["layer"](x), expected, atol=1e-5)
    np.testing.assert_allclose(objects["fused"](x), np.tanh(x), rtol=1e-6)


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("results_format_*.jsonl")), ids=lambda path: path.stem)
def test_results_open_with_every_value_and_compare(path):
    lines, table = [json.loads(line) for line in path.read_text().splitlines()], perflab.load_results(path)
    for line, row in zip(lines, table.to_dict("records"), strict=True):
        stored = {name: value for name, value in line.items() if name != "format" and value is not None}
        assert {name: row[name] for name in stored} == stored
    assert perflab.compare(path, path).verdict == "no regression"


def test_a_format_2_calibration_opens_with_every_value(tmp_path):
    sample = SAMPLES / "calibration_format_2.json"
    Calibration.read(sample).write(tmp_path / "again.json")
    before, after = (json.loads(path.read_text()) | {"perflab": ""} for path in (sample, tmp_path / "again.json"))
    assert after == before
