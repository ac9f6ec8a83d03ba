"""Threads, forks and the compile cache may change speed, never answers."""

import ast
import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from numba import int64

import perflab
from perflab.backends.cpu import compiler, internals
from perflab.backends.cpu.job import Job
from perflab.backends.cpu.machine import data_of, integers_at
from perflab.backends.cpu.pool import POOL
from perflab.backends.cpu.records import Record, routine
from perflab.backends.cpu.scheduler import ASLEEP, FIRST_SEAT, SEAT
from perflab.backends.cpu.types import INTEGERS
from perflab.core.files import PACKAGE, bundled
from perflab.core.identity import without_prose
from perflab.ops.conv.op import CONV2D
from tests.helpers import python, randn

# Small enough to compile in a few seconds, and large enough for two threads.
CONV = """
import numpy as np, perflab
from perflab.backends.cpu.compiler import CompileLog
perflab.set_num_threads(2)
def conv():
    y = perflab.conv2d(np.ones((1, 8, 64, 64), "f4"), np.ones((1, 8, 1, 1), "f4"), kernel="gemm_1x1_pixels")
    assert (y == 8).all()
conv()
"""


def with_cache(folder):
    return {**os.environ, "PERFLAB_CACHE_DIR": str(folder)}


def test_import_loads_no_heavy_library():
    heavy = "{'pandas', 'plotly', 'papermill', 'cupy', 'torch', 'IPython', 'scipy.optimize'}"
    assert python(f"import sys, perflab; print({heavy} & set(sys.modules))") == "set()"


@pytest.mark.slow
def test_call_fork_call():
    code = """
import os, threading
child = os.fork()
conv()
if child == 0:
    os._exit(0 if threading.active_count() == 2 else 1)
print(os.waitpid(child, 0)[1])
"""
    assert python(CONV.replace("64, 64", "256, 64") + code) == "0"


@pytest.mark.slow
def test_eight_threads_call_at_once_while_the_pool_is_resized():
    layer, images = perflab.Conv2d(randn(32, 32, 3, 3)), [randn(1, 32, 30, 30, seed=n) for n in range(8)]
    expected = [layer(x, kernel="winograd_f4") for x in images]

    def work(n):
        for turn in range(100):
            if n == 0 and turn % 10 == 0:
                perflab.set_num_threads(1 + turn % 4)
            np.testing.assert_array_equal(layer(images[n], kernel="winograd_f4"), expected[n])

    with ThreadPoolExecutor(8) as executor:
        list(executor.map(work, range(8), timeout=200))


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def test_idle_workers_sleep_and_spare_ones_leave():
    perflab.set_num_threads(4)
    perflab.conv2d(randn(1, 64, 40, 40), randn(64, 64, 3, 3))
    assert eventually(lambda: POOL.board[FIRST_SEAT + ASLEEP :: SEAT].sum() == 3)
    perflab.set_num_threads(1)
    assert eventually(lambda: not any(thread.name == "perflab" for thread in threading.enumerate()))


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", True, 10**6])
def test_bad_thread_count(count):
    with pytest.raises(ValueError, match="n must be an integer from 1"):
        perflab.set_num_threads(count)


@pytest.mark.slow
def test_thread_count_from_the_environment():
    code = "import perflab\ntry: print(perflab.get_num_threads())\nexcept ValueError as error: print(error)"
    assert python(code, env={**os.environ, "PERFLAB_NUM_THREADS": "3", "OMP_NUM_THREADS": "1"}) == "3"
    assert "PERFLAB_NUM_THREADS must be" in python(code, env={**os.environ, "PERFLAB_NUM_THREADS": "many"})


@pytest.mark.slow
def test_no_writable_cache(tmp_path):
    (tmp_path / "file").touch()
    assert int(python(CONV + "print(CompileLog.routines)", env=with_cache(tmp_path / "file" / "cache"))) > 0


@pytest.mark.slow
def test_one_cache_survives_races_a_kill_and_corruption(tmp_path):
    environment = with_cache(tmp_path)
    victim, *others = (subprocess.Popen([sys.executable, "-c", CONV], env=environment) for _ in range(3))
    eventually(lambda: any(tmp_path.glob("code/*.bin")))
    victim.send_signal(signal.SIGKILL)
    victim.wait()
    assert [process.wait(300) for process in others] == [0, 0]
    assert python(CONV + "print(CompileLog.routines)", env=environment) == "0"

    (tile,), (launch,) = tmp_path.glob("code/microkernel*.bin"), tmp_path.glob("code/launch*.bin")
    tile.write_bytes(tile.read_bytes()[:-100] + bytes(100))
    launch.write_bytes(b"")
    assert python(CONV + "print(CompileLog.routines)", env=environment) == "2"


@pytest.mark.slow
def test_ctrl_c_leaves_working_kernels_and_whole_files(cache, tmp_path):
    """Real signals, at moments that fall in planning, loading code, waking the pool, timing and writing."""
    (tmp_path / "layers.csv").write_text("in_channels,height,width,out_channels,kernel_h,kernel_w\n19,31,33,19,3,3")
    code = """
        import os, signal, sys, threading, numpy as np, perflab
        signal.signal(signal.SIGINT, signal.default_int_handler)
        perflab.set_num_threads(2)
        x = np.ones((1, 19, 60, 60), "f4")
        def sweep():
            while True:
                perflab.benchmark("layers.csv", out="results.jsonl", effort="quick", peers=False, progress=False)
        perflab.benchmark("layers.csv", out="results.jsonl", effort="quick", peers=False, progress=False)
        def interrupt_after(seconds):
            threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)).start()
        # Python drops an interrupt that lands in a finaliser, and a user then presses the keys again.
        sys.unraisablehook = lambda dropped: dropped.exc_type is KeyboardInterrupt and interrupt_after(0.01)
        for step in range(1, 13):
            try:
                interrupt_after(0.023 * step)
                sweep() if step % 3 else perflab.calibrate(device="cpu", progress=False)
            except KeyboardInterrupt:
                pass
            assert (perflab.conv2d(x, x[..., :3, :3], kernel="gemm_im2col") == 171).all()
        print(perflab.get_num_threads(), flush=True)
        os._exit(0)  # Python takes an interrupt that passed through any exec() as unhandled, and would exit by it
    """
    assert python(code, cwd=tmp_path) == "2"
    assert perflab.load_results(tmp_path / "results.jsonl").chosen.any()
    assert not list(cache.glob("calibrations/*/*.json"))


@pytest.mark.slow
def test_ctrl_c_inside_the_compiler_is_neither_lost_nor_wasted(tmp_path):
    code = """
        import signal, numpy as np, perflab
        from perflab.backends.cpu import compiler
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def compile_through_an_interrupt(*arguments, compile=compiler.Routine._compile):
            compiler.Routine._compile = compile
            signal.raise_signal(signal.SIGINT)
            return compile(*arguments)
        compiler.Routine._compile = compile_through_an_interrupt
        try:
            perflab.fuse(np.negative, strict=True)(np.ones(3))
        except KeyboardInterrupt:
            print(len(list(compiler.code_folder().iterdir())))
    """
    assert python(code, env=os.environ | {"PERFLAB_CACHE_DIR": str(tmp_path)}) == "1"


@pytest.mark.slow
def test_numbas_settings_do_not_reach_the_code(tmp_path):
    settings = "CPU_NAME=generic DISABLE_JIT=1 OPT=0 ENABLE_AVX=0 BOUNDSCHECK=1 DEBUGINFO=1 LOOP_VECTORIZE=0"
    python(CONV, env=with_cache(tmp_path / "plain"))
    python(CONV, env=with_cache(tmp_path / "set") | dict(f"NUMBA_{pair}".split("=") for pair in settings.split()))
    plain, with_settings = ({f.name: f.read_bytes() for f in tmp_path.glob(f"{n}/code/*")} for n in ("plain", "set"))
    assert plain
    assert plain == with_settings


@pytest.mark.slow
def test_the_code_that_runs_is_the_code_that_is_loaded(tmp_path):
    """An edit counts once its module is reloaded, and until then nothing is stored under it."""
    shutil.copytree(PACKAGE, tmp_path / "perflab")
    shutil.copytree(bundled("data"), tmp_path / "data")
    start = """
        import importlib, pathlib, numpy as np, perflab
        from perflab.ops.upsample.cpu import plain
        def resized(width):
            return perflab.upsample_trilinear(np.ones((1, 1, 1, 1, 1), "f4"), (1, 1, width), kernel="eight_tap").max()
        def edit(old, new):
            path = pathlib.Path(plain.__file__)
            path.write_text(path.read_text().replace(old, new))
    """
    session = """
        before = plain.FORWARD.digest
        edit("[w] * right", "[w] * right + 1")
        print(resized(2))
        edit("right + 1", "right + 20")
        importlib.reload(plain)
        print(resized(2), resized(3), plain.FORWARD.digest != before)
        edit("right + 20", "right + 1")
    """
    options = {"cwd": tmp_path, "env": with_cache(tmp_path / "cache") | {"PYTHONPATH": str(tmp_path)}}
    assert python(start + session, **options).split() == ["1.0", "21.0", "21.0", "True"]
    assert python(start + "    print(resized(2))", **options) == "2.0"


@pytest.mark.slow
def test_an_edit_to_comments_and_docstrings_keeps_the_compiled_code_and_the_rates(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "perflab")
    shutil.copytree(bundled("data"), tmp_path / "data")
    code = """
        import numpy as np, perflab
        from perflab.backends.cpu.compiler import CompileLog
        perflab.upsample_trilinear(np.ones((1, 1, 1, 1, 1), "f4"), (1, 1, 2), kernel="eight_tap")
        print(CompileLog.routines, *(kernel.digest for kernel in perflab.runtime.state.all_kernels()))
    """
    options = {"cwd": tmp_path, "env": with_cache(tmp_path / "cache") | {"PYTHONPATH": str(tmp_path)}}
    compiled, *digests = python(code, **options).split()
    for path in (tmp_path / "perflab").rglob("*.py"):
        text = re.sub(r'(:\n +""")', r"\1Reworded. ", path.read_text("utf-8"))
        path.write_text(text.replace("\n\n\ndef ", "\n\n\n# A remark.\ndef "), "utf-8")
    assert int(compiled) > 0
    assert python(code, **options).split() == ["0", *digests]


def test_only_prose_is_left_out_of_a_files_digest():
    def tree(source):
        parsed = ast.parse(source)
        for node in ast.walk(parsed):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
                del node.body[0]
        return [line for line in ast.unparse(parsed).splitlines() if line.strip() not in ("", "pass")]

    for path in (path for folder in ("backends/cpu", "loops") for path in (PACKAGE / folder).rglob("*.py")):
        # A body that was only a docstring needs something in its place.
        code = re.sub(r"^( *)((?:class|def) .*:)$(?!\n\1 )", r"\1\2\n\1    pass", without_prose(path), flags=re.M)
        assert tree(code) == tree(path.read_text("utf-8")), path


@pytest.mark.slow
def test_digests_are_the_same_in_every_process():
    code = "from perflab.ops.conv.op import CONV2D; print(*(kernel.digest for kernel in CONV2D.kernels))"
    assert python(code).split() == [kernel.digest for kernel in CONV2D.kernels]


def plus(number):
    return lambda value: value + number


def test_the_least_recently_used_code_goes_first(tmp_path, monkeypatch):
    monkeypatch.setenv("PERFLAB_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "MAX_CACHE_BYTES", 3 * 4096)
    monkeypatch.setattr(compiler, "_COMPILES_BETWEEN_EVICTIONS", 1)
    routines = [compiler.Routine("plus", str(n).__str__, lambda n=n: (plus(n), [int64])) for n in range(4)]
    for step, number in enumerate([0, 1, 2, 0, 3]):
        monkeypatch.setattr(compiler, "_addresses", {})
        assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(int(routines[number]))(10) == 10 + number
        for path in tmp_path.glob("code/*"):
            os.utime(path, (path.stat().st_mtime - 10,) * 2)
        assert len(list(tmp_path.glob("code/*"))) == min(step + 1, 3)
    monkeypatch.setattr(compiler, "_addresses", {})
    assert [each.is_compiled() for each in routines] == [True, False, True, True]


def test_a_routine_that_could_raise_is_refused():
    with pytest.raises(RuntimeError, match="must not raise"):
        int(routine(step_through, 0))


def step_through(step):
    total = 0
    for number in range(0, 10, step):
        total += number
    return total


def test_a_hand_written_loop_is_compiled_as_it_is_written():
    source = "def total(a, count):\n    s = 0\n    for i in range(count):\n        s += a[i]\n    return s"
    exec(source, scope := {"__name__": __name__})
    by_hand, generated = scope["total"], compiler.from_source(source, "total", {})
    loads = [str(routine(each, INTEGERS, 0)._optimised()).count("= load ") for each in (by_hand, generated)]
    assert loads[0] == 1 < loads[1]


def test_libraries_that_differ_are_named(monkeypatch):
    monkeypatch.setattr(internals, "DATA", internals.DATA + 1)
    with pytest.raises(ImportError, match=f"differ in this set: Numba {numba.__version__}"):
        internals.check_layouts()
    monkeypatch.delattr(internals.typed_passes, "type_inference_stage")
    with pytest.raises(RuntimeError, match="differ in this set"):
        routine(plus(1), 0).machine_code()


def add_up(p, first, arrays, last, scratch, index):
    last[index] = first[index]
    for place in range(1, p.count - 1):
        last[index] += integers_at(data_of(arrays[place]))[index]
    return 0


@pytest.mark.parametrize("count", [2, 9])
def test_a_job_takes_any_number_of_arrays(count):
    arrays = [np.arange(50) * number for number in range(1, count + 1)]
    Job(add_up, [INTEGERS, ..., INTEGERS, INTEGERS], Record(count=count), 50, 2, 0).run(*arrays)
    np.testing.assert_array_equal(arrays[-1], sum(arrays[:-1]))
