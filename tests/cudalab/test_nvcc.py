"""The launch-bounds lab on whole programs and on binaries, which need nvcc."""

import json
import os
import re
import shutil
from importlib.metadata import distributions, version
from pathlib import Path

import pytest

import perflab
from benchmarks.nvcc_agreement import figures, nvcc, reported
from perflab.backends.cuda.nvcc import installed_nvccs
from perflab.backends.cuda.occupancy import ARCHITECTURES
from perflab.cli import main
from perflab.cudalab.targets import built_targets
from tests.cudalab.sources import BY_POINTER, GEMM, SAXPY, TRANSPOSE, callers, hungry

IS_REQUIRED = "PERFLAB_TEST_NVCC" in os.environ
pytestmark = pytest.mark.skipif(not (IS_REQUIRED or installed_nvccs()), reason="needs nvcc")

PROGRAM = """#include <fstream>
#include <stdbool.h>
#include "prototypes.h"
int launches = 0;
namespace { template <typename T> __global__ void fill(T* x, uint n) { x[n] = launches_of<T>::value; } }
template <typename T> void launch(T* x) { fill<<<1, 32>>>(x, 1u); ++launches; }
template void launch<float>(float*);
int main() { std::ofstream("log") << report(launches); }
"""
PROTOTYPES = "int report(int count);\ntemplate <typename T> struct launches_of { static const int value = 1; };\n"
LIBRARY = "#define BOUND\n" + hungry(72, "__launch_bounds__(1024, 2)") + TRANSPOSE + GEMM


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A folder with LIBRARY in every form, for sm_90, and what nvcc reported of it."""
    folder = tmp_path_factory.mktemp("built")
    (folder / "k.cu").write_text(LIBRARY)
    keep = "--keep", "--keep-dir", folder
    log = nvcc(
        "-c", "-arch=sm_90", "-Xptxas", "-v", "-Xcompiler", "-fPIC", *keep, folder / "k.cu", "-o", folder / "k.o"
    )
    nvcc("-lib", folder / "k.o", "-o", folder / "k.a")
    nvcc("-shared", "--cudart=none", "--no-device-link", folder / "k.o", "-o", folder / "k.so")
    shutil.copy(next(folder.glob("*.cubin")), folder / "whole.cubin")
    return folder, reported(log)


@pytest.mark.slow
def test_a_whole_program_is_taken_unchanged():
    Path("prototypes.h").write_text(PROTOTYPES)
    Path("program.cu").write_text(PROGRAM)
    table = perflab.launch_bounds("program.cu", bounds=["written", 256])
    assert table[["kernel", "as_written"]].to_numpy().tolist() == [["fill<float>", True], ["fill<float>", False]]
    assert set(table.compiler) == {installed_nvccs()[0].version}


@pytest.mark.skipif(not (IS_REQUIRED or any(distributions(name="nvidia-cublas"))), reason="needs cuBLAS's headers")
def test_a_file_that_includes_cublas():
    Path("k.cu").write_text("#include <cublas_v2.h>\ncublasHandle_t handle;\n" + SAXPY)
    assert perflab.launch_bounds("k.cu", bounds="written").kernel.tolist() == ["saxpy"]


@pytest.mark.skipif(not (IS_REQUIRED or any(distributions(name="nvidia-cuda-nvcc"))), reason="needs the extra")
def test_with_none_on_the_path_the_extras_nvcc_is_used(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: None)
    Path("k.cu").write_text("#include <cuda_fp16.h>\n" + SAXPY + "int main() {}")
    release = ".".join(version("nvidia-cuda-nvcc").split(".")[:2])
    assert perflab.launch_bounds("k.cu", bounds="written").compiler[0] == f"nvcc {release}"


def test_a_missing_header_gives_the_command_that_installs_it():
    Path("k.cu").write_text("#include <cusolver_absent.h>\n" + SAXPY)
    with pytest.raises(perflab.CompileError, match=r"cusolver_absent\.h: pip install nvidia-cusolver"):
        perflab.launch_bounds("k.cu", bounds="written")


@pytest.mark.slow
def test_figures_are_nvccs_own_as_written_and_under_a_bound(built):
    folder, expected = built
    table = perflab.launch_bounds(folder / "k.cu", architectures="sm_90", bounds=["written", 768])
    assert figures(table[table.as_written]) == expected
    (row,) = table.query("as_written and kernel == 'hungry'").itertuples()
    assert (row.bound, row.min_blocks, row.spill_store_bytes > 0) == (1024, 2, True)

    edited = LIBRARY.replace("BOUND\n", "BOUND __launch_bounds__(768)\n").replace("(1024, 2)", "(768)")
    Path("edited.cu").write_text(edited.replace("(1024)", "(768)"))
    assert figures(table[~table.as_written]) == reported(nvcc("-cubin", "-arch=sm_90", "-Xptxas", "-v", "edited.cu"))


@pytest.mark.slow
def test_a_register_tile_has_nvccs_64_registers_and_each_row_names_its_compiler():
    Path("k.cu").write_text(GEMM)
    rows = [perflab.launch_bounds("k.cu", bounds="written", compiler=choice).iloc[0] for choice in (None, "nvrtc")]
    assert [row.compiler.split()[0] for row in rows] == ["nvcc", "NVRTC"]
    assert rows[0].registers == 64


@pytest.mark.slow
@pytest.mark.parametrize("name", ["k.ptx", "whole.cubin", "k.fatbin", "k.o", "k.a", "k.so"])
def test_what_is_built_is_reported_as_built(built, name):
    folder, expected = built
    table = perflab.launch_bounds(folder / name).set_index("kernel")
    assert figures(table) == expected
    assert (set(table.arch), table.bound["hungry"], table.bound.isna()["transpose"]) == ({"sm_90"}, 1024, True)


@pytest.mark.slow
def test_one_kernel_of_a_library_and_what_is_not_in_it(built, capsys):
    library = str(built[0] / "k.so")
    assert main(["bounds", library, "--kernel", "hungry", "--bounds", "256", "--json"]) == 0
    printed = capsys.readouterr()
    (row,) = json.loads(printed.out)
    assert row["loop_local_loads"] > 0
    assert "reported as built, without the bounds" in printed.err
    Path("cut.cubin").write_bytes((built[0] / "whole.cubin").read_bytes()[:999])
    for arguments, message in (
        ([library, "--kernel", "hungy"], "Did you mean 'hungry'?"),
        ([library, "--arch", "sm_80"], "It is built for sm_90"),
        ([shutil.which("sh")], "has no CUDA device code"),
        (["cut.cubin"], "cut.cubin"),
    ):
        assert main(["bounds", *arguments]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_library_is_gated(built, capsys):
    Path("old.cu").write_text(hungry(8, "__launch_bounds__(1024, 2)") + SAXPY)
    nvcc("-cubin", "-arch=sm_90", "old.cu")
    perflab.launch_bounds("old.cubin", out="old.jsonl")
    assert main(["bounds", str(built[0] / "k.so"), "--baseline", "old.jsonl"]) == 1
    summary = capsys.readouterr().out
    assert all(words in summary for words in ("| spills more", "- transpose (sm_90)", "gone:\n\n- saxpy"))


def test_flags_come_from_compile_commands_and_a_template_is_instantiated(tmp_path):
    (tmp_path / "build" / "made").mkdir(parents=True)
    template = "template <int n> __global__ void stage(WORD* x) { __shared__ WORD s[n]; s[*x] = 1; *x = s[x[1]]; }\n"
    Path("build/made/stage.cuh").write_text(template)
    Path("k.cu").write_text('#include "stage.cuh"\n')
    arguments = [
        "nvcc",
        "-Imade",
        "-DWORD=short",
        "-gencode",
        "arch=compute_86,code=sm_86",
        "-c",
        "../k.cu",
        "-o",
        "k.o",
    ]
    entry = {"directory": str(tmp_path / "build"), "file": "../k.cu", "arguments": arguments}
    Path("build/compile_commands.json").write_text(json.dumps([entry]))
    table = perflab.launch_bounds("k.cu", "stage<2 * 8>", bounds="written", compile_commands="build")
    assert (table.arch[0], table.shared_bytes[0], table.compiler[0][:4]) == ("sm_86", 32, "nvcc")
    assert not Path("build/k.o").exists()


def test_defines_reach_nvcc_whole_and_several_files_make_one_sweep(capsys):
    template = "template <class T, int n> __global__ void k() {}\ntemplate __global__ void k<ARGS>();"
    for folder, text in {"a b": template, "host": "int f();"}.items():
        Path(folder).mkdir()
        Path(folder, "k.cu").write_text(text)
    assert main(["bounds", "a b/k.cu", "host/k.cu", "-D", "ARGS=long long,2", "--bounds", "written", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert (row["source"], row["kernel"], row["compiler"][:4]) == ("a b/k.cu", "k<long long, 2>", "nvcc")


def spill_stores(log, function):
    return int(re.search(rf"properties for \S*{function}\S*\s.*?(\d+) bytes spill stores", log)[1])


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", BY_POINTER], ids=["by name", "by pointer"])
def test_a_kernels_figures_count_its_copies_of_functions(more):
    Path("k.cu").write_text(callers(72) + more)
    reports = dict(
        re.findall(r"function '(\w+)'(.*?)(?=Compiling|\Z)", nvcc("-cubin", "-arch=sm_80", "-Xptxas=-v", "k.cu"), re.S)
    )
    table = perflab.launch_bounds("k.cu", bounds="written").set_index("kernel")
    for kernel, row in table.iterrows():
        assert row.spill_store_bytes == sum(map(int, re.findall(r"(\d+) bytes spill stores", reports[kernel])))
        assert (row.spill_store_bytes > 0, row.stack_bytes > 0) == (kernel != "alone",) * 2
    assert table.spill_store_bytes["direct"] == spill_stores(reports["direct"], "work")
    assert figures(perflab.launch_bounds("k.cubin")) == figures(table)


@pytest.mark.slow
def test_functions_compiled_apart_count_as_they_do_once_linked():
    Path("k.cu").write_text(callers(72) + BY_POINTER)
    options = "-arch=sm_80", "-rdc=true", "-maxrregcount=64"
    log = nvcc("-c", *options, "-Xptxas=-v", "k.cu")
    linked = nvcc("-dlink", "-cubin", "-arch=sm_80", "-Xnvlink=-v", "k.o", "-o", "linked.cubin")
    table = perflab.launch_bounds("k.cu", bounds="written", options=options).set_index("kernel")
    for kernel in ("direct", "chained", "by_pointer", "alone"):
        used = re.search(rf"'{kernel}':\s.*?used (\d+) registers.*?(\d+) stack", linked)
        assert (table.registers[kernel], table.stack_bytes[kernel]) == (int(used[1]), int(used[2]))
    assert table.spill_store_bytes["direct"] == spill_stores(log, "work") > 0 == table.spill_store_bytes["alone"]
    assert table.findings["by_pointer"][0].startswith("Spills in the inner loop")
    for built in ("k.o", "linked.cubin"):
        assert figures(perflab.launch_bounds(built)) == figures(table)
    assert figures(perflab.launch_bounds("k.o", "chained")) == figures(table.loc[["chained"]])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the code for .* is left out")
@pytest.mark.parametrize(
    "options",
    [
        "-gencode arch=compute_80,code=sm_86",
        "-gencode=arch=compute_75,code=[compute_75,sm_80] --generate-code code=sm_90a,arch=compute_90a",
        "-arch=sm_75 -arch=compute_80 -code=sm_89,compute_80",
        "-arch=compute_86",
        "-arch=all-major",
    ],
)
def test_the_code_is_that_of_the_build(options):
    Path("k.cu").write_text(
        "constexpr int list[] = {__CUDA_ARCH_LIST__};\n__global__ void k(int* x) {\n#ifdef __CUDA_ARCH__\n"
        "__shared__ int s[__CUDA_ARCH__ + sizeof list]; s[*x] = 1; *x = s[x[1]];\n#endif\n}"
    )
    nvcc("-fatbin", *options.split(), "k.cu")
    ours, built = perflab.launch_bounds("k.cu", bounds="written", options=options), perflab.launch_bounds("k.fatbin")
    assert ours.set_index("arch").shared_bytes.to_dict() == built.set_index("arch").shared_bytes.to_dict()
    one = perflab.launch_bounds("k.cu", bounds="written", options=options, architectures=built.arch[0])
    assert one.shared_bytes[0] == built.shared_bytes[0]


def test_all_is_what_nvcc_assembles():
    Path("k.cu").write_text(SAXPY)
    assembled = re.findall(r"ptxas -arch=(sm_\w+)", nvcc("--dryrun", "-c", "-arch=all", "k.cu"))
    assert [target.real for target in built_targets([("-arch", "all")], installed_nvccs()[0])] == assembled


def test_what_only_nvrtc_takes_still_works_and_says_so():
    Path("k.cu").write_text("typedef unsigned long long uint64_t;\ntypedef float time_t;\n" + SAXPY)
    with pytest.warns(UserWarning, match="nvcc .* failed, so NVRTC"):
        assert perflab.launch_bounds("k.cu", bounds="written").compiler[0].startswith("NVRTC")


LIMITS = """#include <cuda/devices>
#define HAS(name, threads, blocks, kib) static_assert( \\
    cuda::arch_traits<cuda::arch_id::name>().max_threads_per_multiprocessor == threads && \\
    cuda::arch_traits<cuda::arch_id::name>().max_blocks_per_multiprocessor == blocks && \\
    cuda::arch_traits<cuda::arch_id::name>().max_shared_memory_per_multiprocessor == kib << 10, #name);
"""


@pytest.mark.slow
def test_the_limits_are_those_of_nvidias_header_and_the_newest_architectures_compile():
    claims = [f"HAS({name}, {own.threads}, {own.blocks}, {own.shared_kib})\n" for name, own in ARCHITECTURES.items()]
    newest = max(installed_nvccs(), key=lambda each: each.release)
    if newest.release < (13, 2) and not IS_REQUIRED:
        pytest.skip("needs the headers of a later nvcc")
    Path("limits.cu").write_text(LIMITS + "".join(claims) + SAXPY)
    table = perflab.launch_bounds("limits.cu", architectures="sm_88,sm_110", bounds=[32], compiler=newest.program)
    assert dict(zip(table.arch, table.blocks, strict=True)) == {"sm_88": 16, "sm_110": 24}


@pytest.mark.slow
def test_the_hint_for_torchs_cuda_headers_is_the_define_that_mends_the_build():
    headers = Path(pytest.importorskip("torch").__file__).parent / "include"
    if (headers / "c10/cuda/impl/cuda_cmake_macros.h").exists():
        pytest.skip("needs a PyTorch without CUDA")
    Path("op.cu").write_text("#include <c10/cuda/CUDAMacros.h>\n" + SAXPY)
    options = {"include": headers, "bounds": "written", "compiler": "nvcc"}
    with pytest.raises(perflab.CompileError, match=r"add: -D C10_CUDA_NO_CMAKE_CONFIGURE_FILE$"):
        perflab.launch_bounds("op.cu", **options)
    assert len(perflab.launch_bounds("op.cu", defines={"C10_CUDA_NO_CMAKE_CONFIGURE_FILE": None}, **options)) == 1
