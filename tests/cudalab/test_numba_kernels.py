"""numba-cuda kernels as inputs of the launch-bounds lab."""

import json
import math
import runpy
from pathlib import Path

import numpy as np
import pytest

import perflab
from perflab.backends.cuda.nvcc import installed_nvccs
from perflab.cli import main
from perflab.lab import LaunchBounds
from tests.cudalab.sources import PYTHON_KERNELS, line_of, needs

numba_cuda = needs("numba_cuda")
cuda = needs("numba.cuda")
pytestmark = pytest.mark.slow

FILE = PYTHON_KERNELS / "numba_examples.py"
KERNELS = runpy.run_path(str(FILE))
X = np.empty((8, 8), np.float32)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_kernel_is_swept_over_bounds():
    lab = LaunchBounds(source=KERNELS["hungry"], arguments=(X, 5), architectures="sm_90")
    table = lab.results.drop_duplicates(["as_written", "bound"]).set_index(["as_written", "bound"])
    written, lower = table.loc[True, 1024], table.loc[False, 512]
    assert (written.registers, written.min_blocks, written.fits) == (64, 1, True)
    assert written.spill_store_bytes > lower.spill_store_bytes == 0 and lower.registers > 72
    assert line_of(FILE, "spills") in written.findings[0]
    assert "Use cuda.jit(launch_bounds=" in lab.recommendations().data
    assert "def hungry" in lab.kernel_source().data
    assert all(figure.data for figure in (lab.what_fits(), lab.before_and_after(), lab.against_bound()))


def test_shared_memory_local_arrays_and_device_functions_count_as_a_launch_would_have_them():
    def state():
        return dict(vars(cuda.dispatcher)), dict(KERNELS["halved"].overloads), dict(KERNELS["staged"].overloads)

    before = state()
    options = {"bounds": "written", "architectures": "sm_86,sm_90", "dynamic_shared_bytes": 100 << 10}
    table = perflab.launch_bounds(KERNELS["staged"], arguments=(X[0], np.empty(8, np.int32)), **options)
    assert table[["kernel", "shared_bytes", "stack_bytes", "fits"]].values.tolist() == [
        ["staged", 1024, 256, False],
        ["staged", 1024, 256, True],
    ]
    local, wide = table.findings[1]
    assert local.startswith("Arrays in local memory: 256 bytes") and line_of(FILE, "indexes") in local
    assert f"at {line_of(FILE, 'widens')}. A Python float" in wide
    assert state() == before


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_arithmetic_on_16_bit_floats_is_linked(dtype):
    @cuda.jit
    def kernel(x):
        x[0] = x[1] / x[2]

    (row,) = perflab.launch_bounds(kernel, arguments=f"{dtype}[4]", bounds="written").itertuples()
    assert row.fits and not row.missing_functions


@pytest.mark.parametrize("has_linker", [True, False])
def test_the_kernels_own_options_hold(has_linker, monkeypatch):
    if not has_linker:
        if not any(nvcc.release >= (12, 9) for nvcc in installed_nvccs()):
            pytest.skip("needs nvcc")
        monkeypatch.setattr("perflab.cudalab.python.numba_kernel._linker_release", tuple)
    limited = cuda.jit(max_registers=40)(KERNELS["hungry"].py_func)
    table = perflab.launch_bounds(limited, arguments=(X, 5), bounds=["written", 256])
    assert ("nvcc" not in table.compiler[0]) == has_linker
    assert table.registers[0] == 40 < table.registers[1]


def test_a_device_function_is_compiled_anew_for_each_architecture(monkeypatch):
    curve = cuda.jit(device=True, fastmath=True)(lambda value: math.tanh(value))

    @cuda.jit
    def kernel(x):
        x[0] = curve(x[0])

    monkeypatch.setattr("os.cpu_count", lambda: 1)
    table = perflab.launch_bounds(kernel, arguments=(X[0],), bounds="written", architectures="sm_80,sm_70")
    # Only later GPUs have the instruction for tanh, and only CUDA 12 has sm_70.
    assert table.fits[0] and "tanh" not in table.error[1].lower()


def test_examples_give_the_types_that_a_launch_would(has_package):
    @cuda.jit
    def kernel(x, y, scale, flag, shape):
        x[0, 0] = y[0, 0]

    def signature(arguments):
        return perflab.launch_bounds(kernel, arguments=arguments, bounds="written").signature.item()

    scalars = "scale: float32, flag: bool, shape: UniTuple(int64 x 2)"
    text = "float64[4, 8].T, X[:, ::2], float32(2), True, (3, 4)"
    assert signature(text) == f"x: array(float64, 2d, F), y: array(float32, 2d, A), {scalars}"
    if has_package("torch"):
        import torch

        tensor = torch.empty(4, 4, dtype=torch.bfloat16)
        halves = signature((tensor, tensor.T, np.float32(2), True, (3, 4)))
        assert halves == f"x: array(__nv_bfloat16, 2d, C), y: array(__nv_bfloat16, 2d, F), {scalars}"


DECLARED = """from numba import cuda
@cuda.jit("float32(float32)", device=True)
def squared(value):
    return value * value
@cuda.jit(["void(float32[::1])", "void(float64[::1])"])
def square(x):
    x[0] = squared(x[0])
"""


def test_a_file_whose_kernel_declares_its_types_needs_no_examples_and_passes_its_own_gate(capsys):
    Path("k.py").write_text(DECLARED)
    own = dict(vars(cuda.dispatcher.CUDADispatcher))
    assert main(["bounds", "k.py:square", "--bounds", "written", "--out", "old.jsonl", "--json"]) == 0
    names = [row["configuration"] for row in json.loads(capsys.readouterr().out)]
    assert names == ["x: array(float32, 1d, C)", "x: array(float64, 1d, C)"]
    assert main(["bounds", "k.py:square", "--bounds", "written", "--baseline", "old.jsonl"]) == 0
    assert "2 row(s) of 2 kernel(s): 0 changed" in capsys.readouterr().out
    assert vars(cuda.dispatcher.CUDADispatcher) == own


def test_bad_input_is_named(monkeypatch):
    @cuda.jit
    def wrong(x):
        x[0] = x.nothing  # fails

    for kernel, arguments, message in [
        (wrong, (X,), f"{line_of(Path(__file__), 'fails')}: Unknown attribute 'nothing'"),
        (wrong, (), r"needs an example for each of \(x\)"),
        (wrong, (object(),), "that numba-cuda cannot take"),
        (KERNELS["halved"], (1.0,), "is a device function"),
    ]:
        with pytest.raises(perflab.InputError, match=message):
            perflab.launch_bounds(kernel, arguments=arguments, bounds="written")
    monkeypatch.setattr(numba_cuda, "__version__", "0.99.0")
    with pytest.raises(perflab.CompileError, match=r"numba-cuda 0\.99\.0 .* pip install"):
        perflab.launch_bounds(wrong, arguments=(X,))


def test_a_sine_and_a_print_are_no_array():
    @cuda.jit
    def kernel(x):
        print(cuda.grid(1), math.sin(x[0]))

    (row,) = perflab.launch_bounds(kernel, arguments="float32[4]", bounds="written").itertuples()
    assert row.stack_bytes > 32 and row.findings == ()
