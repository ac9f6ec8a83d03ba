"""The kernel as written, the advice, the gate and the notebook's words, on a plain install."""

import ast
import inspect
import json
from pathlib import Path

import pytest
from IPython.display import HTML

import perflab
from perflab.backends.cuda.rtc import has_nvrtc, nvrtc
from perflab.cli import main
from perflab.core.files import PACKAGE
from perflab.cudalab.build_flags import recorded_flags
from perflab.cudalab.targets import built_targets
from perflab.lab import LaunchBounds
from perflab.lab.launch_bounds.bounds_figures import MAX_LABEL, short_names
from tests.cudalab.sources import HABITS, SAXPY, TRANSPOSE, callers, hungry

pytestmark = pytest.mark.skipif(not has_nvrtc(), reason="needs NVRTC")


@pytest.fixture(autouse=True)
def plain_install(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("perflab.cudalab.compilers.installed_nvccs", list)


def bounds(text, *arguments):
    Path("k.cu").write_text(text)
    return main(["bounds", "k.cu", *arguments])


@pytest.mark.slow
def test_with_no_bounds_the_first_row_is_as_written():
    table = perflab.launch_bounds(hungry(72, "__launch_bounds__(1024, 2)"))
    assert table.bound.tolist() == [1024, 1024, 512, 256]
    assert table.as_written.tolist() == [True, False, False, False]
    assert (table.min_blocks[0], table.registers[0]) == (2, 32)
    assert table.spill_store_bytes[0] > table.spill_store_bytes[1] > table.spill_store_bytes[2] == 0
    assert table.findings[0][0].startswith("Spills in the inner loop")
    assert "source.cu:8" in table.findings[0][0]
    (advised,) = table[table.recommended].itertuples()
    assert f"requires blocks of at most {advised.bound} threads" in advised.reason


@pytest.mark.slow
@pytest.mark.parametrize("block_size", [None, 128])
def test_the_defaults_written_out_are_as_none_given(block_size):
    parameters = inspect.signature(perflab.launch_bounds).parameters
    defaults = {name: ast.literal_eval(repr(parameters[name].default)) for name in ("architectures", "bounds")}
    given = {"source": SAXPY, "options": "-arch=sm_90", "block_size": block_size}
    table = perflab.launch_bounds(**given, **defaults)
    assert table.equals(perflab.launch_bounds(**given))
    assert (defaults["bounds"], table.as_written[0], table.arch[0]) == ((1024, 512, 256), True, "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("declared", ["", "__launch_bounds__(1024)"])
@pytest.mark.parametrize("asked", [[], ["--bounds", "1024,256"]])
def test_a_tie_keeps_what_is_there(capsys, declared, asked):
    # On sm_86 a smaller block has more occupancy, which is no reason for a bound.
    assert bounds(TRANSPOSE, "-D", f"BOUND={declared}", "--arch", "sm_80,sm_86", "--out", "s.jsonl", *asked) == 0
    printed, table = capsys.readouterr().out, perflab.load_bounds("s.jsonl")
    assert (printed.count("Keep it as written"), printed.count("Use ")) == (2, 0)
    assert table[table.recommended].bound.fillna(1024).tolist() == [1024, 1024]


@pytest.mark.slow
@pytest.mark.parametrize(("declared", "block", "advised"), [(1024, (32, 32), 1024), (1024, 640, 640), (256, 512, 512)])
def test_no_bound_below_the_stated_block_is_advised(declared, block, advised):
    table = perflab.launch_bounds(hungry(72, f"__launch_bounds__({declared})"), block_size=block)
    (row,) = table[table.recommended].itertuples()
    assert (row.bound, row.threads, row.as_written) == (advised, advised, advised == declared)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
def test_findings_name_their_lines_and_spare_the_innocent(architecture):
    table = perflab.launch_bounds(HABITS, bounds="written", architectures=architecture).set_index("kernel")
    found = {kernel: texts for kernel, texts in table.findings.items() if texts}
    assert {kernel: (texts[0].split()[0], texts[0].split("source.cu:")[1][0]) for kernel, texts in found.items()} == {
        "histogram": ("Arrays", "3"),
        "scaled": ("Float64", "4"),
        "ramp": ("Float64", "5"),
        "divides": ("Integer", "6"),
        "wraps": ("Integer", "7"),
    }
    assert "local memory: 4096 bytes (4 KB)" in table.reason["histogram"]


def test_a_raw_kernel_brings_its_name_and_options():
    cupy = pytest.importorskip("cupy")
    kernel = cupy.RawKernel("#include <cupy/complex.cuh>\n" + SAXPY + hungry("HELD"), "hungry", options=("-DHELD=40",))
    (row,) = perflab.launch_bounds(kernel, bounds="written", options="--use_fast_math").itertuples()
    assert (row.kernel, row.options, row.compiler[:5]) == ("hungry", "-DHELD=40 --use_fast_math", "NVRTC")
    assert row.registers > 40


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_reads_however_it_was_saved(encoding):
    Path("k.cu").write_bytes(("// café\n" + SAXPY).replace("\n", "\r\n").encode(encoding))
    assert perflab.launch_bounds("k.cu", bounds="written").kernel.tolist() == ["saxpy"]


def test_a_declared_bound_that_does_not_compile_leaves_the_others():
    with pytest.warns(UserWarning, match="not as written.*THREADS"):
        assert perflab.launch_bounds(hungry(4, "__launch_bounds__(THREADS)"), bounds=256).bound.tolist() == [256]


@pytest.mark.parametrize(
    ("text", "arguments", "command"),
    [
        (SAXPY + "int main() { return 0; }", [], "pip install nvidia-cuda-nvcc nvidia-cuda-cccl"),
        ("#include <cusolverDn.h>\n" + SAXPY, [], "pip install nvidia-cuda-nvcc nvidia-cuda-cccl nvidia-cusolver"),
        (SAXPY + "int main() { return 0; }", ["--arch", "sm_70"], "conda install -c conda-forge cuda-nvcc=12.9"),
        (".version 8.0\n.target sm_80\n", [], "pip install nvidia-cuda-nvcc nvidia-cuda-cccl"),
    ],
)
def test_what_needs_nvcc_gives_the_command_that_installs_it(capsys, text, arguments, command):
    assert bounds(text, *arguments) == 2
    assert capsys.readouterr().err.strip().endswith(command)


def test_a_builds_flags_are_kept_and_its_outputs_are_not(tmp_path):
    (build := tmp_path / "build").mkdir()
    (build / "includes.rsp").write_text('-I"../my headers" -isystem /opt/x')
    command = (
        "/usr/bin/ccache /usr/local/cuda/bin/nvcc -forward-unknown-to-host-compiler -D N=4 --options-file includes.rsp "
        '"--generate-code=arch=compute_86,code=[compute_86,sm_86]" -Xcompiler -fPIC -std c++20 -MD -MT k.o -MF k.d '
        "-x cu -dc ../k.cu -o k.o"
    )
    entries = [{"directory": str(build), "file": f"../{name}", "command": command} for name in ("other.cu", "k.cu")]
    (build / "compile_commands.json").write_text(json.dumps(entries))
    flags, headers = recorded_flags(build, tmp_path / "k.cu"), f"-I{build / '../my headers'}"
    assert built_targets(flags.targets, nvrtc()) == [("sm_86", "sm_86")]
    assert flags.options[1:] == (
        "-DN=4",
        headers,
        "--system-include=/opt/x",
        "-Xcompiler=-fPIC",
        "-std=c++20",
        "-rdc=true",
    )
    assert flags.portable().options == ("-DN=4", headers, "-I/opt/x", "-std=c++20")
    with pytest.raises(perflab.InputError, match="no entry for"):
        recorded_flags(build, tmp_path / "absent.cu")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "status", "words"),
    [
        (hungry(8), hungry(8), 0, "0 changed"),
        (hungry(8), hungry(40), 1, "loses occupancy"),
        (hungry(40), hungry(8), 0, "gains occupancy"),
        (hungry(64, "__launch_bounds__(1024)"), hungry(72, "__launch_bounds__(1024)"), 1, "| spills more"),
        (hungry(72, "__launch_bounds__(512)"), hungry(72, "__launch_bounds__(1024)"), 1, "(512) → as written (1024)"),
        (SAXPY + hungry(8), SAXPY + hungry(8, name="__b__"), 0, "gone:\n\n- hungry (sm_80)"),
        (hungry(8), SAXPY, 2, "New kernels:\n\n- saxpy (sm_80)"),
    ],
)
def test_the_gate_and_compare_agree(capsys, before, after, status, words):
    assert bounds(before, "--bounds", "written", "--out", "old.jsonl") == 0
    capsys.readouterr()
    assert bounds(after, "--bounds", "written", "--baseline", "old.jsonl", "--out", "new.jsonl") == status
    summary = capsys.readouterr().out
    assert words in summary
    assert "__b__" not in summary
    assert main(["compare", "old.jsonl", "new.jsonl"]) == status
    assert capsys.readouterr().out == summary == perflab.compare("old.jsonl", "new.jsonl").markdown()


def test_the_gate_says_that_the_compiler_differs_and_keeps_json_apart(capsys):
    compiler = perflab.launch_bounds(SAXPY, bounds=256, out="old.jsonl").compiler[0]
    Path("old.jsonl").write_text(Path("old.jsonl").read_text().replace(compiler, "nvcc 11.8"))
    assert bounds(SAXPY, "--bounds", "256", "--baseline", "old.jsonl", "--json") == 0
    printed = capsys.readouterr()
    assert len(json.loads(printed.out)) == 1
    assert f"Another compiler: nvcc 11.8 then, {compiler} now" in printed.err
    with pytest.raises(perflab.InputError, match="the other file is not"):
        perflab.compare("old.jsonl", Path(__file__).parents[1] / "samples" / "results_format_1.jsonl")


def gated(before, after, *arguments):
    assert bounds(before, "--out", "old.jsonl", *arguments) == 0
    status = bounds(after, "--baseline", "old.jsonl", "--out", "new.jsonl", *arguments)
    assert main(["compare", "old.jsonl", "new.jsonl"]) == status
    return status, perflab.compare("old.jsonl", "new.jsonl").markdown()


def tile(held, bound=1024):
    template = hungry("N", f"__launch_bounds__({bound})", "tile").replace('extern "C"', "template <int N>")
    return f"{SAXPY}{template}template __global__ void tile<{held}>(float*, int);"


def scaled(factor, bound=1024):
    return f'extern "C" __global__ void __launch_bounds__({bound}) scaled(float* x) {{ *x *= {factor}; }}\n'


WRITTEN, BLOCK = "--bounds written", "--block-size 256"
GATES = {
    "a callee spills": (callers(8), callers(72), WRITTEN, 1, "spills more"),
    "a bound below the block": (scaled(2), scaled(2, 128), f"{WRITTEN} {BLOCK}", 1, "does not allow a block of 256"),
    "it never could launch": (scaled(2, 128), scaled(2, 128), BLOCK, 1, "| cannot launch |"),
    "it has no row as written": (scaled(2), scaled(2, 128), f"--bounds 256 {BLOCK}", 1, "As written, it cannot launch"),
    "a new one cannot launch": (SAXPY, SAXPY + scaled(2, 128), f"{WRITTEN} {BLOCK}", 1, "| cannot launch |"),
    "no block fits": (SAXPY, SAXPY, f"{WRITTEN} --dynamic-shared-bytes 200000", 1, "for want of shared memory"),
    "only a bound of ours is too low": (SAXPY, SAXPY, "--block-size 512", 0, "0 changed"),
    "a new instance spills": (tile(8), tile(72), WRITTEN, 1, "| new and spills"),
    "a new instance does not": (tile(8), tile(16), WRITTEN, 0, "New kernels"),
    "it spills only under a bound of ours": (tile(8), tile(72, 256), "", 0, "New kernels"),
    "a new finding": (scaled("0.1f"), scaled("0.1"), WRITTEN, 1, "Float64 arithmetic in a float32 kernel"),
    "a new kernel's finding": (SAXPY, SAXPY + scaled("0.1"), WRITTEN, 1, "| new finding |"),
    "findings only move": (HABITS, "\n\n" + HABITS, WRITTEN, 0, "0 worse"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", GATES)
def test_what_fails_the_gate(case):
    before, after, arguments, expected, words = GATES[case]
    status, summary = gated(before, after, *arguments.split())
    assert (status, words in summary) == (expected, True), summary


@pytest.mark.slow
def test_a_kernel_that_moved_to_another_file_is_compared_with_itself():
    for name, text in {"k.cu": SAXPY, "a.cu": tile(72), "b.cu": tile(72), "c.cu": tile(72, 512)}.items():
        Path(name).write_text(text)
    assert main(["bounds", "k.cu", "a.cu", "--bounds", "written", "--out", "old.jsonl"]) == 0
    assert main(["bounds", "k.cu", "b.cu", "--bounds", "written", "--baseline", "old.jsonl"]) == 0
    assert main(["bounds", "k.cu", "c.cu", "--bounds", "written", "--baseline", "old.jsonl"]) == 1


def test_a_call_into_another_file_is_not_passed_unseen():
    text = '__device__ void other(float*);\n__global__ void k(float* x) { other(x); printf("%f", *x); }'
    status, summary = gated(text, text, "--bounds", "written", "--options", "-rdc=true")
    assert (status, "Gate the linked library" in summary) == (2, True)
    assert perflab.load_bounds("new.jsonl").missing_functions[0] == ("other",)


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_baseline_says_what_it_lacks(version):
    old = Path(__file__).parents[1] / "samples" / f"bounds_format_{version}.jsonl"
    rows = [json.loads(line) | {"format": 3, "findings": ["A finding."]} for line in old.read_text().splitlines()]
    Path("new.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = perflab.compare(old, "new.jsonl")
    assert "did not count the functions" in result.markdown()
    assert (result.verdict == "regression", "findings were not compared" in result.markdown()) == (
        version > 1,
        version == 1,
    )


def test_nvrtc_does_not_stand_in_for_a_build_from_older_ptx(capsys):
    assert bounds(SAXPY, "--options", "-gencode arch=compute_80,code=sm_86") == 2
    assert "code=sm_86 needs an nvcc" in capsys.readouterr().err


def test_the_notebooks_class_has_the_notebooks_defaults():
    cells, defaults = json.loads((PACKAGE.parent / "notebooks" / "launch_bounds.ipynb").read_text())["cells"], {}
    exec("".join(cells[1]["source"]), {}, defaults)
    assert {name: each.default for name, each in inspect.signature(LaunchBounds).parameters.items()} == defaults


@pytest.fixture
def shown(monkeypatch):
    items = []
    monkeypatch.setattr("perflab.lab.base.notebook.display", lambda *given, **_: items.extend(given))
    return items


@pytest.mark.slow
def test_the_notebook_leads_with_the_kernel_that_changes_most(shown):
    Path("k.cu").write_text(SAXPY + hungry("HELD", "__launch_bounds__(1024)") + TRANSPOSE)
    lab = LaunchBounds(source="k.cu", defines="HELD=72,BOUND=", options="--use_fast_math", architectures="sm_80")
    lab.finding()
    (advised,) = lab.results.query("recommended and kernel == 'hungry'").itertuples()
    assert f"On sm_80, hungry, at a bound of {advised.bound} instead of as written (1024)" in repr(shown[0])
    assert lab.before_and_after().data[1].y == (advised.registers,)
    source, loops = lab.kernel_source().data, lab.inner_loops().data
    assert "   5  extern &quot;C&quot; __global__ void __launch_bounds__(1024) hungry" in source
    assert "  16  }</pre>" in source
    before, _, after = loops.partition("After, ")
    assert "LDL" in before
    assert "LDL" not in after


@pytest.mark.slow
def test_the_notebook_claims_nothing_of_a_saxpy(shown):
    lab = LaunchBounds(source=SAXPY, architectures="sm_80")
    lab.finding()
    parts = (
        HTML(shown[0]._repr_html_()),
        lab.spills(),
        lab.trends(),
        lab.inner_loops(),
        lab.recommendations(),
        lab.cures(),
    )
    page = "".join(part.data for part in parts)
    for words in ("saxpy stays as written", "does not spill", "registers stay at", "has no loop", "Keep it as written"):
        assert words in page
    assert "64-bit addresses" not in page


def test_the_notebook_draws_missing_unlike_zero_and_follows_the_type_menu(monkeypatch):
    lab = LaunchBounds(sweep=Path(__file__).parents[1] / "samples" / "bounds_format_2.jsonl", architectures="sm_70")
    figure = lab.before_and_after()
    assert (figure.data[3].y, figure.data[4].y) == ((0,), (None,))
    assert [note.text for note in figure.layout.annotations].count("<i>n/a</i>") == 1

    draws = []
    monkeypatch.setattr("perflab.lab.launch_bounds.has_nvrtc", lambda: False)
    monkeypatch.setattr("perflab.lab.launch_bounds.explore", lambda draw, *_, **__: draws.append(draw))
    LaunchBounds(architectures="sm_80").explore()
    (figure,) = draws[0](architecture="sm_80", bound=768, dtype="float64")
    assert figure.layout.title.subtitle.text.endswith("in float64")
    assert figure.data[3].x == (38, 38)


def test_long_template_names_get_short_labels_that_differ():
    shared = "library::detail::Tile<128, 128, 32>, library::layout::RowMajor, library::layout::ColumnMajor"
    kernels = [f"library::kernels::gemm<{shared}, {stages}, {shared}>" for stages in (2, 3)] + ["x" * 99, "x" * 98]
    labels = list(short_names(kernels).values())
    assert labels[:2] == ["gemm<…, 2, …>", "gemm<…, 3, …>"]
    assert len(set(labels)) == 4
    assert max(map(len, labels)) <= MAX_LABEL + len(" #4")


def test_perflab_run_passes_a_builds_settings_to_the_notebook(monkeypatch, tmp_path):
    runs = []
    monkeypatch.setattr("papermill.execute_notebook", lambda *given, **_: runs.append(given[2]))
    monkeypatch.chdir(tmp_path)
    assert main(["run", "launch_bounds", "-p", "defines", "N=1", "-p", "options", "--use_fast_math"]) == 0
    assert (runs[0]["defines"], runs[0]["options"].strip()) == ("N=1", "--use_fast_math")


@pytest.mark.slow
def test_advice_to_keep_a_kernel_accounts_for_each_row_with_more_occupancy():
    def reason(source, **options):
        table = perflab.launch_bounds(source, **options)
        assert table.as_written[table.recommended].all()
        return table.occupancy.max() > table.occupancy[0], table.reason[table.recommended].item()

    is_raised, text = reason(hungry(100), bounds=["written", 1024])
    assert is_raised and "or raises occupancy" not in text
    assert "A bound of 1024 raises occupancy to 50%, but spills" in text
    is_raised, text = reason(SAXPY, bounds=["written", 512], block_size=512)
    assert not is_raised and "spills less or raises occupancy" in text
    source = "__global__ void __launch_bounds__(1024) one(float* x) { x[threadIdx.x] = 1; }"
    is_raised, text = reason(source, bounds=["written", 512], architectures="sm_86")
    assert is_raised and "or raises occupancy" not in text
    assert "blocks of 512 threads, those alone give 100%" in text


@pytest.mark.slow
def test_an_array_is_found_beside_a_sine_and_a_print():
    text = """__global__ void k(float* x, int n) {
        float kept[16];
        for (int i = 0; i < 16; ++i) kept[i] = x[i];
        printf("%f", sinf(kept[n]));
    }"""
    ((finding,),) = perflab.launch_bounds(text, bounds="written").findings
    assert finding.startswith("Arrays in local memory: up to")


@pytest.mark.slow
def test_the_map_leaves_out_the_defines_that_all_rows_share():
    Path("k.cu").write_text(SAXPY)
    assert main(["bounds", "k.cu", "-D", "ALL=1", "-D", "N=1", "-D", "N=2", "--bounds", "256", "--out", "s.jsonl"]) == 0
    labels = " ".join(LaunchBounds(sweep="s.jsonl").what_fits().layout.yaxis.ticktext)
    assert "N=1" in labels and "N=2" in labels and "ALL" not in labels
