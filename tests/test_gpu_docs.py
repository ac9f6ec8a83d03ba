"""The manual's examples for a GPU. They have a file of their own, since the GPU check's host has few packages."""

import pytest

from perflab.backends.cuda import arrays
from tests.manual import EXAMPLES, follow


@pytest.mark.parametrize("example", [each for each in EXAMPLES if "cupy" in each.optional_packages], ids=str)
def test_an_example_runs(example, gpu, request, monkeypatch, tmp_path):
    if request.node.get_closest_marker("emulated"):
        if example.needs_hardware:
            pytest.skip("the emulator cannot run a cubin")
        # CuPy's own copy goes to the real driver.
        monkeypatch.setattr("cupy.asarray", arrays.upload)
    monkeypatch.chdir(tmp_path)
    follow(example)
