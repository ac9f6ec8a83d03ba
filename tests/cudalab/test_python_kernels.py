"""What kernels in Python share, and needs neither compiler: files, examples, forks and the gate's rules."""

import os
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import perflab
from perflab.cli import main
from perflab.cudalab.baseline import compare_sweeps
from perflab.cudalab.python.examples import ExampleArray, arguments_of
from perflab.cudalab.python.forks import Crash, in_forks
from perflab.cudalab.python.releases import NUMBA_CUDA, TRITON
from perflab.cudalab.records import read_bound_records

TESTS = Path(__file__).parents[1]
FITS = read_bound_records(TESTS / "samples" / "bounds_format_4.jsonl")[0]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_job_that_kills_its_process_loses_no_other(capfd):
    def dies():
        os.write(2, b"LLVM ERROR: no such instruction\n")
        os._exit(3)

    results = in_forks([dies, lambda: print("noise"), lambda: 2, dies, lambda: 4])
    crash = Crash("the compiler died (status 3): LLVM ERROR: no such instruction")
    assert results == [crash, None, 2, crash, 4]
    assert capfd.readouterr() == ("", "")


def test_text_gives_arrays_scalars_and_keywords():
    (array, scalar, count), keywords = arguments_of("bfloat16[4, N], float32(2), N // 2, MODE='a'", {"N": 8})
    assert (array.shape, array.stride(), array.T.stride(), array.element_size()) == ((4, 8), (8, 1), (1, 8), 2)
    assert (type(scalar), count, keywords) == (np.float32, 4, {"MODE": "a"})
    assert ExampleArray.of(np.empty((4, 8), np.float32)[:, 1::2]).stride() == (8, 2)
    for text in ("float16[4", "float16", "floaty[4]", "float16[:]"):
        with pytest.raises(perflab.InputError, match="arguments"):
            arguments_of(text, {})


def test_a_missing_compiler_is_named_with_its_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "triton", None)
    Path("k.py").write_text("import triton")
    assert main(["bounds", "k.py:k"]) == 2
    assert f'pip install "{TRITON.requirement}"' in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    numbas_own = type("CUDADispatcher", (), {"__module__": "numba.cuda.dispatcher"})
    with pytest.raises(perflab.CompileError, match=r'pip install "numba-cuda\[cu12\]'):
        perflab.launch_bounds(numbas_own())


def test_the_extras_install_the_releases_that_are_taken():
    extras = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert [extras[name][0].partition(";")[0] for name in ("triton", "numba-cuda")] == [
        TRITON.requirement,
        NUMBA_CUDA.requirement,
    ]


def test_a_file_gets_its_own_neighbours_and_its_errors_have_their_lines():
    path = list(sys.path)
    for tree in ("old", "new"):
        Path(tree, "package").mkdir(parents=True)
        Path(tree, "package", "__init__.py").touch()
        Path(tree, "package", "sizes.py").write_text(f"NAME = {tree!r}")
        Path(tree, "package", "k.py").write_text("from .sizes import NAME\nraise SystemExit(NAME)")
        with pytest.raises(perflab.InputError, match=f"k.py, line 2, fails when it is imported: SystemExit: {tree}"):
            perflab.launch_bounds(f"{tree}/package/k.py:k")
    assert sys.path == path and "package" not in sys.modules
    with pytest.raises(perflab.InputError, match=r"kernel='k' is not in .* Kernels found: none"):
        perflab.launch_bounds("old/package/sizes.py:k")
    with pytest.raises(perflab.InputError, match="arguments is for a kernel of Triton"):
        perflab.launch_bounds("__global__ void k() {}", arguments=(1,))


def row(configuration, **changed):
    return replace(FITS, configuration=configuration, **changed)


TOO_LARGE = {"shared_bytes": 128 << 10, "blocks": 0, "occupancy": 0.0, "limited_by": "shared memory"}
BROKEN = {"error": "too wide", "registers": 0, "shared_bytes": 0, "blocks": 0, "occupancy": 0.0}
A, B = row("A=1 B=1"), row("A=2 B=2", shared_bytes=32 << 10)


@pytest.mark.parametrize(
    ("old", "new", "faults"),
    [
        ([A, B], [B, A], []),
        ([A, B], [A], []),
        ([A], [A, B], []),
        ([A, row("C=1", **TOO_LARGE)], [row("C=1", **TOO_LARGE), A], []),
        ([A, row("C=1", **BROKEN)], [A, row("C=1")], []),
        ([A, B], [row("A=2 B=3", shared_bytes=32 << 10), row("A=1 B=4")], []),
        ([A, row("C=1")], [A, row("C=1", **TOO_LARGE)], ["cannot launch, loses occupancy, more shared memory"]),
        ([A, row("C=1")], [A, row("C=1", **BROKEN)], ["cannot launch"]),
        ([A], [A, row("C=1", **TOO_LARGE)], ["cannot launch"]),
        ([row("C=1", **TOO_LARGE)], [row("C=1", **TOO_LARGE)], ["cannot launch"]),
        ([row("", shared_bytes=8 << 10)], [row("", shared_bytes=56 << 10)], ["more shared memory"]),
        ([A, B], [row("A=1 B=4", shared_bytes=16 << 10), B], ["more shared memory"]),
    ],
)
def test_the_gates_rules_for_configurations(old, new, faults):
    result = compare_sweeps(old, new)
    assert result.verdict == ("regression" if faults else "no regression")
    assert result.table.verdict.tolist()[: len(faults)] == faults
    assert f"{len(faults)} worse" in result.markdown()


def test_a_file_among_installed_packages_leaves_them_loaded(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    Path("installed.py").touch()
    Path("k.py").write_text("import installed")
    with pytest.raises(perflab.InputError, match="Kernels found: none"):
        perflab.launch_bounds("k.py:k")
    assert sys.modules.pop("installed", None)
