"""The two runs of .ci/run leave no test undone, and repeat none that was done."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SOME_NEED_IT = """
import pytest
from tests.conftest import has_package

def test_plain(): pass
def test_plain_name_goes_on(): pytest.importorskip("optional_package")
def test_does_more(has_package): has_package("optional_package")
def test_has_all(has_package): assert has_package("pytest")
"""
ALL_NEED_IT = """
import pytest
pytest.importorskip("optional_package")

def test_in_a_skipped_file(): pass
"""


@pytest.mark.slow
def test_the_second_run_has_what_the_first_left_undone(tmp_path, monkeypatch):
    def passed(*options):
        command = [sys.executable, "-m", "pytest", "-p", "tests.remaining", "-rp", *options]
        printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
        return set(re.findall(r"^PASSED .*::test_(\w+)", printed, re.MULTILINE))

    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    (tmp_path / "test_some.py").write_text(SOME_NEED_IT)
    (tmp_path / "test_all.py").write_text(ALL_NEED_IT)
    assert passed("--write-passed=passed") == {"plain", "does_more", "has_all"}
    (tmp_path / "optional_package.py").touch()
    assert passed("--deselect-passed=passed") == {"plain_name_goes_on", "does_more", "in_a_skipped_file"}
