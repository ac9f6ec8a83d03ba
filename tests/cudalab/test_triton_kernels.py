"""Triton kernels as inputs of the launch-bounds lab."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

import perflab
from perflab.cli import main
from perflab.lab import LaunchBounds
from tests.cudalab.sources import PYTHON_KERNELS, line_of, needs

triton = needs("triton")
tl = triton.language
pytestmark = pytest.mark.slow

FILE = PYTHON_KERNELS / "triton_examples.py"
KERNELS = runpy.run_path(str(FILE))
HALVES, FLOATS = np.empty((512, 512), np.float16), np.empty(4096, np.float32)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton_cache"))


def by_triton(kernel, types, constants, capability, **options):
    """Compiled without perflab, with every pointer and integer a multiple of 16."""
    signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
    hints = {(at,): [["tt.divisibility", 16]] for at, kind in enumerate(types) if kind != "fp32"}
    source = triton.compiler.ASTSource(kernel, signature, constants, hints)
    return triton.compile(source, triton.backends.compiler.GPUTarget("cuda", capability, 32), options)


def by_the_assembler(capsys):
    (registers,) = re.findall(r"Used (\d+) registers", report := capsys.readouterr().out)
    return int(registers), int(re.findall(r"(\d+) bytes spill stores", report)[0])


@pytest.mark.parametrize(
    ("name", "arguments", "types", "constants", "options"),
    [
        ("product", (*[HALVES] * 3, 512), [*["*fp16"] * 3, "i32"], {"TILE": 64, "DEPTH": 32}, {"num_stages": 4}),
        ("softmax", (FLOATS, FLOATS, 1024), ["*fp32", "*fp32", "i32"], {"BLOCK": 4096}, {"maxnreg": 24}),
        ("attention", (*[HALVES] * 4, 512, 0.2), [*["*fp16"] * 4, "i32", "fp32"], {"TILE": 64, "HEAD": 32}, {}),
    ],
)
def test_figures_are_tritons_and_the_assemblers(name, arguments, types, constants, options, monkeypatch, capsys):
    kernel = KERNELS[name].fn if name == "product" else KERNELS[name]
    table = perflab.launch_bounds(
        kernel, arguments=(*arguments, constants | options), architectures="sm_80,sm_86,sm_90"
    )
    assert table.arch.tolist() == ["sm_80", "sm_86", "sm_90"]
    monkeypatch.setenv("TRITON_DUMP_PTXAS_LOG", "1")
    for row in table.itertuples():
        compiled = by_triton(kernel, types, constants, int(row.arch[3:]), **options)
        assert row.shared_bytes == compiled.metadata.shared > 0
        assert (row.registers, row.spill_store_bytes) == by_the_assembler(capsys)
        assert (row.kernel, row.threads, row.fits) == (name, 128, True)
    assert (table.spill_store_bytes > 0).all() == ("maxnreg" in options)


def test_each_configuration_is_set_against_each_architecture(capsys):
    assert main(["bounds", f"{FILE}:product", "--arch", "sm_86,sm_90", "--out", "sweep.jsonl"]) == 0
    assert "a block needs 131,072 bytes, and may have 101,376" in capsys.readouterr().out
    table = perflab.load_bounds("sweep.jsonl")
    small, large = "DEPTH=32 TILE=32 num_warps=2 num_stages=2", "DEPTH=128 TILE=64 num_warps=4 num_stages=5"
    assert table[["configuration", "arch", "fits"]].values.tolist() == [
        [small, "sm_86", True],
        [small, "sm_90", True],
        [large, "sm_86", False],
        [large, "sm_90", True],
    ]
    assert not table.recommended.any()
    (drawn,) = LaunchBounds(sweep="sweep.jsonl").what_fits().data
    assert [["too big" in cell for cell in row] for row in drawn.text] == [[False, False], [True, False]]


@triton.jit
def mixed(x, bias, y, one, round, odd, large, ratio, flag, BLOCK: tl.constexpr = 64, MODE: tl.constexpr = "a"):
    places = tl.arange(0, BLOCK) * one + round + odd + large
    values = tl.load(x + places) * ratio
    if bias is not None:
        values += tl.load(bias + places)
    tl.store(y + places, values, flag)


def test_arguments_are_specialised_as_in_a_launch_and_nothing_stays_patched():
    def state():
        return dict(vars(triton.runtime.driver)), dict(os.environ), dict(mixed.device_caches), list(sys.path)

    before = state()
    arguments = FLOATS, None, FLOATS[1:], 1, np.int64(32), 7, 1 << 40, 0.5, True, {"MODE": "b", "num_warps": 2}
    (row,) = perflab.launch_bounds(mixed, arguments=arguments).itertuples()
    assert row.signature == (
        "x: *fp32 aligned, bias=None, y: *fp32, one=1, round: i32 multiple of 16, odd: i32, "
        "large: i64 multiple of 16, ratio: fp32, flag: u1, BLOCK=64, MODE=b, num_warps=2"
    )
    assert row.threads == 64
    assert state() == before
    assert not Path("triton_cache").exists()


def test_tensors_are_examples_and_heuristics_see_arrays_as_tensors():
    torch = pytest.importorskip("torch")
    rule = {"BLOCK": lambda named: named["x"].stride(0) * (2 if named["out"].dtype == torch.float32 else 1)}
    kernel = triton.heuristics(rule)(KERNELS["softmax"])
    arguments = {"x": torch.empty(4, 64, dtype=torch.bfloat16), "out": FLOATS, "width": 60}
    table = perflab.launch_bounds(kernel, arguments=arguments)
    assert table.signature.item() == "x: *bf16 aligned, out: *fp32 aligned, width: i32, BLOCK=128"


@triton.jit
def copy(x, y, count, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    places = tl.arange(0, BLOCK)
    tl.static_assert(BLOCK < 512, "too wide")  # asserts
    tl.store(y + places, tl.load(x + places), None if EVEN else places < count)


def test_heuristics_stack_in_either_order_and_hooks_write_nothing():
    x = np.ones(96, np.float32)
    configs = [triton.Config({"BLOCK": block}, pre_hook=lambda named: named["y"].zero_()) for block in (32, 64)]
    tuned = triton.autotune(configs, key=["count"], reset_to_zero=["y"])
    inner = tuned(triton.heuristics({"EVEN": lambda named: named["count"] % named["BLOCK"] == 0})(copy))
    outer = triton.heuristics({"EVEN": lambda named: "BLOCK" in named})(tuned(copy))
    for kernel, expected in ((inner, ["True", "False"]), (outer, ["False", "False"])):
        table = perflab.launch_bounds(kernel, arguments=(x, x, 96))
        assert [signature.rpartition("EVEN=")[2] for signature in table.signature] == expected
    assert x.all()


def test_a_compile_that_fails_is_a_row_that_says_why():
    configs = [triton.Config({"BLOCK": 256}, num_ctas=2), triton.Config({"BLOCK": 512})]
    kernel = triton.autotune(configs, key=[])(copy)
    options = {"arguments": (FLOATS, FLOATS, 5, {"EVEN": True}), "out": "sweep.jsonl"}
    table = perflab.launch_bounds(kernel, architectures="sm_86,sm_90", **options)
    assert table.fits.tolist() == [False, True, False, False]
    assert table.registers.isna().tolist() == [True, False, True, True]
    assert "num_ctas > 1 requires" in table.reason[0]
    assert table.error[2] == f"{line_of(Path(__file__), 'asserts')}: too wide"
    assert perflab.load_bounds("sweep.jsonl").equals(table)
    with pytest.raises(perflab.CompileError, match="too wide"):
        perflab.launch_bounds(kernel, architectures="sm_86", **options)


@triton.jit
def by_target(y):
    tl.static_assert(tl.target_info.cuda_capability_geq(9), "before Hopper")
    tl.store(y, 1)


def test_a_kernel_that_asks_for_its_target_is_told_each_in_turn():
    table = perflab.launch_bounds(by_target, arguments=(FLOATS,), architectures="sm_80,sm_90,sm_86,sm_100")
    assert table.fits.tolist() == [False, True, False, True]


@triton.jit
def tiles(described, y, BLOCK: tl.constexpr):
    tl.store(y + tl.arange(0, BLOCK), tl.sum(described.load([0, 0]), 1))


def test_a_hook_sets_the_block_of_a_descriptor():
    torch = pytest.importorskip("torch")
    from triton.tools.tensor_descriptor import TensorDescriptor

    def hook(named):
        named["described"].block_shape = [named["BLOCK"], 32]

    kernel = triton.autotune([triton.Config({"BLOCK": 64}, pre_hook=hook)], key=[])(tiles)
    described = TensorDescriptor.from_tensor(torch.empty(128, 128), [1, 4])
    table = perflab.launch_bounds(kernel, arguments=(described, FLOATS), architectures="sm_90")
    assert table.shared_bytes.item() >= 64 * 32 * 4
    assert described.block_shape == [1, 4]


def test_findings_are_on_the_lines_of_a_helper_and_defines_sweep_keywords(capsys):
    words = "--arguments", "float32[8], float32[8], 5, 7", "-D", "BLOCK=128", "-D", "num_warps=2", "-D", "num_warps=4"
    assert main(["bounds", f"{FILE}:gather", *words, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [row["threads"] for row in rows] == [64, 128]
    assert rows[0]["findings"] == [f"Integer division by a variable in the inner loop, at {line_of(FILE, 'divides')}."]


def test_the_gate_follows_a_files_configurations(capsys):
    def gate(configs, *words):
        listed = ", ".join(f"triton.Config(dict(TILE=32, DEPTH=64), num_stages={stages})" for stages in configs)
        Path("k.py").write_text(FILE.read_text().replace("autotune(TILES", f"autotune([{listed}]"))
        return main(["bounds", "k.py:product", "--arch", "sm_86", *words]), capsys.readouterr().out

    assert gate([2, 15], "--out", "old.jsonl")[0] == 0
    assert perflab.load_bounds("old.jsonl").fits.tolist() == [True, False]
    assert gate([15, 2], "--baseline", "old.jsonl")[0] == 0
    status, summary = gate([8, 15], "--baseline", "old.jsonl")
    assert status == 1 and "8192 → 57344" in summary and "more shared memory" in summary


def test_a_cubin_is_read_with_the_metadata_beside_it_and_refused_without():
    compiled = by_triton(KERNELS["product"].fn, [*["*fp16"] * 3, "i32"], {"TILE": 32, "DEPTH": 64}, 90, num_stages=8)
    (cached,) = Path("triton_cache").glob("*/product.cubin")
    assert perflab.launch_bounds(cached).shared_bytes.item() == compiled.metadata.shared == 56 << 10
    Path("alone.cubin").write_bytes(cached.read_bytes())
    with pytest.raises(perflab.InputError, match="does not hold the size of its shared memory"):
        perflab.launch_bounds("alone.cubin")
    assert perflab.launch_bounds("alone.cubin", dynamic_shared_bytes=56 << 10).blocks.item() == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"needs an example for each of \(a, b, out, size\)"),
        ({"arguments": (HALVES, HALVES, HALVES, 5, {"TILE": 8})}, "TILE, which the autotuner of product sets"),
        ({"arguments": (HALVES, HALVES, HALVES, 5), "architectures": "sm_60"}, "'sm_60' is not supported"),
        ({"arguments": (HALVES, HALVES, HALVES, 5, {"tile": 8})}, "tile was specified but unrecognised"),
        ({"arguments": HALVES}, "takes a tuple"),
        ({"run": print}, "run launches CUDA"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(perflab.InputError, match=message):
        perflab.launch_bounds(KERNELS["product"], **options)


def test_another_release_and_the_interpreter_are_refused(monkeypatch):
    command = sys.executable, "-m", "perflab", "bounds", f"{FILE}:softmax"
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 2 and "Unset TRITON_INTERPRET" in done.stderr
    monkeypatch.setattr(triton, "__version__", "4.0.0")
    with pytest.raises(perflab.CompileError, match=r'Triton 4.0.0 .* pip install "triton>='):
        perflab.launch_bounds(KERNELS["softmax"])


CELL = """import numpy as np, triton, triton.language as tl
from perflab.lab import LaunchBounds
@triton.jit
def wrap(x, count, period):
    for step in range(count):
        tl.store(x + (step + tl.arange(0, 128)) % period, 1)
lab = LaunchBounds(source=wrap, arguments=(np.empty(1 << 20, np.float32), 5, 7), architectures="sm_80")
lab.finding(), lab.what_fits(), lab.spills(), lab.inner_loops(), lab.recommendations(), lab.times(), lab.explore()
assert "def wrap" in lab.kernel_source().data
(row,) = lab.results.itertuples()
assert row.arguments == ("float32[1048576]", 5, 7), row.arguments
assert row.findings == ("Integer division by a variable in the inner loop, at cell:6.",), row.findings
"""


def test_a_kernel_in_a_notebooks_cell():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    NotebookClient(notebook, kernel_name="python3").execute()
    assert "sm_80 can launch 1" in str(notebook.cells[0].outputs)
