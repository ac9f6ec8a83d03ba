"""The launch-bounds lab, on our own kernels and on a user's file."""

import json
import shutil
import subprocess
from itertools import product
from pathlib import Path

import pytest

import perflab
from perflab.backends.cuda import arrays, device
from perflab.backends.cuda.occupancy import ARCHITECTURES, occupancy
from perflab.backends.cuda.resources import resources_in
from perflab.backends.cuda.rtc import has_nvrtc, include_folders
from perflab.backends.cuda.sass import MachineCode, listings, local_traffic
from perflab.cli import main
from perflab.cudalab import voxel_bounds
from perflab.cudalab.records import read_bound_records
from perflab.lab import LaunchBounds
from tests.helpers import ar

pytestmark = pytest.mark.skipif(not has_nvrtc(), reason="needs NVRTC")

MINE = """#include <cstdint>
#include <cfloat>
#include <cstdio>
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include "held.cuh"
#define MY_BOUND(n) __launch_bounds__(n)
namespace mine {
template <typename T, int words>
MY_BOUND(32) __global__ void stage(T* x, int64_t n) {
    __shared__ T staged[words];
    staged[threadIdx.x] = x[n];
    __syncthreads();
    x[threadIdx.x] = staged[n];
}
__global__ void __launch_bounds__(64, 1) hungry(float* x, int steps) {
    float held[HELD];
    x += threadIdx.x * HELD;
#pragma unroll
    for (int i = 0; i < HELD; ++i) held[i] = x[i];
    for (int step = 0; step < steps; ++step) {
#pragma unroll
        for (int i = 0; i < HELD; ++i) held[i] = held[i] * held[(i + 1) % HELD] + FLT_EPSILON;
    }
#pragma unroll
    for (int i = 0; i < HELD; ++i) x[i] = held[i];
}
}
extern "C" __global__ void halves(__half* x) { x[threadIdx.x] = 1.0f; }
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """On a plain install, which has no nvcc."""
    monkeypatch.setattr("perflab.cudalab.compilers.installed_nvccs", list)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "headers").mkdir()
    (tmp_path / "headers" / "held.cuh").write_text("#ifndef HELD\n#define HELD 100\n#endif\n")
    (tmp_path / "mine.cu").write_text(MINE)
    return tmp_path / "mine.cu"


def bounds(*arguments):
    return main(["bounds", "mine.cu", "-I", "headers", *arguments])


@pytest.mark.slow
def test_the_notebook_shows_forward_spilling_at_1024_and_not_at_512():
    lab = LaunchBounds(architectures="sm_70,sm_80", before=1024, after="512,256")
    rows = lab.results.set_index(["kernel", "arch", "bound"])
    for architecture in ("sm_70", "sm_80"):
        before, after = (rows.loc["voxel_forward", architecture, bound] for bound in (1024, 512))
        assert (before.registers, before.occupancy, after.occupancy) == (64, 0.5, 0.25)
        assert before.spill_load_bytes > 0 == after.stack_bytes + after.spill_load_bytes
    assert (
        rows.loop_local_loads["voxel_forward", "sm_80", 1024]
        > 0
        == rows.loop_local_loads["voxel_backward", "sm_80", 1024]
    )
    assert lab.before_and_after().layout.title.subtitle.text.startswith("compiled here by NVRTC")
    assert "No times were taken" in lab.times().data


def test_without_nvrtc_the_notebook_replays_the_shipped_sweep(monkeypatch):
    monkeypatch.setattr("perflab.lab.launch_bounds.has_nvrtc", lambda: False)
    monkeypatch.setattr("perflab.cudalab.compilers.nvrtc", None)
    lab = LaunchBounds(dtype="float16")
    assert lab.against_bound().layout.title.subtitle.text.startswith("replayed from a recorded compile")
    assert all(cure in lab.cures().data for cure in ("32-bit indices", "sweep_backward"))
    lab.explore()


@pytest.mark.slow
def test_the_shipped_sweep_is_of_the_present_kernels():
    recorded = [r for r in read_bound_records(voxel_bounds.shipped_sweep()) if r.arch == "sm_80"]
    live = voxel_bounds.whole_study(["sm_80"], "float32", [1024])
    if live[0].compiler != recorded[0].compiler or live[0].rounds:
        pytest.skip("another compiler, or a GPU")
    assert set(live) < set(recorded), "run `make recorded-bounds`"


@pytest.mark.slow
def test_the_command_replaces_the_bound_and_leaves_the_file(mine, capsys):
    assert (
        bounds("--kernel", "hungry", "--arch", "sm_80", "--bounds", "1024,512,256", "--json", "--out", "s.jsonl") == 0
    )
    tight, half, quarter = json.loads(capsys.readouterr().out)
    assert (tight["kernel"], tight["arch"], tight["bound"], tight["registers"]) == ("mine::hungry", "sm_80", 1024, 64)
    assert min(tight[key] for key in ("stack_bytes", "spill_store_bytes", "spill_load_bytes", "loop_local_stores")) > 0
    assert (half["spill_load_bytes"], half["occupancy"], half["limited_by"]) == (0, 0.25, "registers")
    assert [row["recommended"] for row in (tight, half, quarter)] == [False, True, False]
    assert half["reason"].startswith("Keep it as written, with a bound of 64, 1.")
    assert mine.read_text() == MINE
    assert perflab.load_bounds("s.jsonl").registers.tolist() == [row["registers"] for row in (tight, half, quarter)]
    assert LaunchBounds(sweep="s.jsonl").before_and_after().data[0].y == (64,)
    assert bounds("--bounds", "256", "--out", "mine.cu") == 2
    assert mine.read_text() == MINE


@pytest.mark.slow
def test_templates_defines_minimum_blocks_and_several_kernels(mine):
    options = {"bounds": 256, "include": "headers"}
    (row,) = perflab.launch_bounds(mine, "mine::stage<double, 5000>", **options).itertuples()
    assert (row.shared_bytes, row.limited_by, row.blocks) == (40_000, "shared memory", 4)
    table = perflab.launch_bounds(mine, min_blocks=[None, 4], defines={"HELD": [8, 100]}, **options)
    assert set(table.kernel) == {"mine::hungry", "halves"}
    assert (table[table.kernel == "mine::hungry"].spill_store_bytes > 0).tolist() == [False, False, False, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--kernel hungy", "Kernels found: halves, mine::hungry, stage<...>"),
        ("--kernel stage", "is a template"),
        ("--kernel stage<nothing,1>", '"nothing" is undefined'),
        ("--arch sm_81", "sm_70, sm_75, sm_80"),
        ("--bounds 2048", "at most 1024"),
        ("-D HELD=undeclared", 'mine.cu(17): error: identifier "undeclared" is undefined'),
        ("-I absent", "no such folder: absent"),
        ("--block-size 64x32", "at most 1024"),
        ("--compiler gcc-of-nowhere", "nvcc, nvrtc or the path of an nvcc"),
        ("--compiler nvcc", "pip install nvidia-cuda-nvcc"),
        ("--options --no-such-option", "no-such-option"),
        ("--compile-commands mine.cu", "not a compilation database"),
        ("--baseline mine.cu", "line 1: not a row of a launch-bounds sweep"),
    ],
)
def test_errors_exit_2_and_name_the_cause(mine, capsys, arguments, message):
    assert bounds(*arguments.split()) == 2
    assert message in capsys.readouterr().err


def test_a_report_without_figures_is_an_error():
    with pytest.raises(perflab.CompileError, match="did not report"):
        resources_in("ptxas info : Compiling entry function 'k' for 'sm_80'")


def test_only_the_innermost_loop_counts():
    nest = "STL", ".L_x_0:", "LDL", ".L_x_1:", "LDL.64", "LDL", "@P0 BRA `(.L_x_1)", "@P1 BRA `(.L_x_0)"
    # A cold block, out of line, also ends in a branch backwards.
    detour = "@P2 BRA `(.L_x_3)", ".L_x_2:", "STL", "STL", "STL", "EXIT", ".L_x_3:", "STL", "BRA `(.L_x_2)"
    lines = [line if line.endswith(":") else f"/*00*/ {line} ;" for line in (".text.k:", *nest, *detour, ".text.b:")]
    assert local_traffic(MachineCode(listings("\n".join(lines))["k"]).inner_loop) == (2, 0)


ORACLE = """
#include <cstdio>
#include "cuda_occupancy.h"
int main() {
    int major, minor, most, shared_kib, reserved, threads, registers, shared;
    const char* line = "%d%d%d%d%d%d%d%d";
    while (scanf(line, &major, &minor, &most, &shared_kib, &reserved, &threads, &registers, &shared) == 8) {
        cudaOccDeviceProp device;
        device.computeMajor = major, device.computeMinor = minor, device.warpSize = 32, device.numSms = 1;
        device.maxThreadsPerBlock = 1024, device.maxThreadsPerMultiprocessor = most;
        device.regsPerBlock = device.regsPerMultiprocessor = 65536;
        device.sharedMemPerBlock = 48 << 10, device.sharedMemPerMultiprocessor = shared_kib << 10;
        device.sharedMemPerBlockOptin = (shared_kib << 10) - reserved, device.reservedSharedMemPerBlock = reserved;
        cudaOccFuncAttributes kernel;
        kernel.maxThreadsPerBlock = 1024, kernel.numRegs = registers, kernel.numBlockBarriers = 1;
        kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN, kernel.maxDynamicSharedSizeBytes = shared;
        cudaOccDeviceState state;
        cudaOccResult result;
        const int error = cudaOccMaxActiveBlocksPerMultiprocessor(&result, &device, &kernel, &state, threads, shared);
        printf("%d\\n", error ? -error : result.activeBlocksPerMultiprocessor);
    }
}
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_occupancy_matches_nvidias_header(tmp_path):
    folder = include_folders()[0]
    subprocess.run(["g++", "-xc++", "-", f"-I{folder}", "-o", tmp_path / "oracle"], input=ORACLE, text=True, check=True)
    blocks, shared = (1, 33, 100, *range(32, 1025, 32)), (0, 1, 3000, 7169, 16384, 33000, 49152, 99_000, 230_000)
    # Before CUDA 13 the header refuses sm_110, whose limits test_nvcc.py checks.
    knows_sm_110 = "case 11:" in Path(folder, "cuda_occupancy.h").read_text()
    architectures = [name for name in ARCHITECTURES if knows_sm_110 or name != "sm_110"]
    cases = list(product(architectures, blocks, range(16, 256, 7), shared))
    lines = []
    for name, *kernel in cases:
        own = ARCHITECTURES[name]
        figures = *divmod(int(name[3:]), 10), own.threads, own.shared_kib, own.reserved_shared_bytes, *kernel
        lines.append(" ".join(map(str, figures)))
    answers = subprocess.run(tmp_path / "oracle", input="\n".join(lines), text=True, capture_output=True).stdout.split()
    assert [case for case, answer in zip(cases, answers, strict=True) if occupancy(*case).blocks != int(answer)] == []


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.usefixtures("brief")
def test_a_users_variant_that_disagrees_is_not_timed(emulator, monkeypatch, mine):
    monkeypatch.setattr(device.Device, "load_binary", lambda self, binary, symbol: symbol)
    options = {"architectures": device.current().gpu.architecture, "bounds": [512, 256], "include": "headers"}
    table = perflab.launch_bounds(mine, "halves", run=lambda kernel, threads: arrays.upload(ar(4)), **options)
    assert (table.seconds > 0).all()
    with pytest.raises(perflab.WrongAnswerError, match="halves at a bound of 256"):
        perflab.launch_bounds(mine, "halves", run=lambda kernel, threads: arrays.upload(ar(4) * threads), **options)


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_stored_sweep_opens_with_every_value(version):
    path = Path(__file__).parents[1] / "samples" / f"bounds_format_{version}.jsonl"
    lines, table = [json.loads(line) for line in path.read_text().splitlines()], perflab.load_bounds(path)
    rows = json.loads(json.dumps(table.to_dict("records")), parse_constant=lambda _: None)
    for line, row in zip(lines, rows, strict=True):
        assert line.pop("format") == version
        assert {name: row.get(name, "launch bounds") for name in line} == line
    assert perflab.compare(path, path).verdict == "no regression"
