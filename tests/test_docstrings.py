"""People look at `perflab.timeit?` in a notebook, so a docstring has the call's arguments and an example."""

import contextlib
import doctest
import inspect
import shutil
from pathlib import Path

import numpy as np
import pytest

import perflab
from perflab import schedules
from perflab.backends.cuda.rtc import has_nvrtc

SAMPLES = Path(__file__).parent / "samples"
CALLS = [
    perflab.diagnose,
    perflab.finding,
    *(perflab.compare, perflab.gate, perflab.launch_bounds, perflab.load_bounds, perflab.load_results, perflab.timeit),
    *(perflab.conv1d, perflab.conv2d, perflab.conv3d, perflab.Conv1d, perflab.Conv2d, perflab.Conv3d),
    *(perflab.conv_transpose2d, perflab.conv_transpose3d),
    *(perflab.upsample_trilinear, perflab.upsample_trilinear_backward),
    *(perflab.interpolate, perflab.interpolate_argmax, perflab.resample, perflab.zoom),
    *(perflab.load_workload, perflab.set_num_threads, perflab.get_num_threads, perflab.release_graph_memory),
    *(getattr(schedules, name) for name in schedules.__all__ if name != "ScheduleError"),
    *(method for name, method in vars(schedules.Schedule).items() if inspect.isfunction(method) and name[0] != "_"),
]


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__name__)
def test_a_docstring_names_each_argument_and_its_example_runs(call, tmp_path):
    text = inspect.getdoc(call)
    assert [name for name in inspect.signature(call).parameters if name != "self" and f"{name}: " not in text] == []
    names = {"np": np, "perflab": perflab} | vars(schedules)
    example = doctest.DocTestParser().get_doctest(text, names, call.__name__, None, None)
    assert example.examples
    # The gate's example needs two trees, and its own tests have those.
    if call is perflab.gate or (call is perflab.launch_bounds and not has_nvrtc()):
        return
    for name in ("before", "after", "resnet18"):
        shutil.copy(SAMPLES / "results_format_2.jsonl", tmp_path / f"{name}.jsonl")
    shutil.copy(SAMPLES / "bounds_format_3.jsonl", tmp_path / "sweep.jsonl")
    with contextlib.chdir(tmp_path):
        assert doctest.DocTestRunner().run(example).failed == 0
