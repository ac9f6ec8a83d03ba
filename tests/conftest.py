import gc
import math
import os
import shutil
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import perflab
from perflab.backends.cpu import job, pool
from perflab.backends.cpu.gemm import pack
from perflab.backends.cpu.host import host_target
from perflab.backends.cuda import device
from perflab.measure import gpu as gpu_timing
from perflab.measure import race
from perflab.runtime import planner, state
from tests.helpers import guarded_scratch
from tests.remaining import LACKS

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

# Never the user's own cache or calibration. Compiled code is kept between runs of the tests.
CACHE = Path(__file__).parents[1] / ".pytest_cache" / "perflab"
(CACHE / "code").mkdir(parents=True, exist_ok=True)
os.environ["PERFLAB_CACHE_DIR"] = str(CACHE)
os.environ.pop("PERFLAB_NUM_THREADS", None)
os.environ.pop("OMP_NUM_THREADS", None)
# So that a test of four threads has four, on a machine with two cores too.
pool.allowed_processors = lambda: pool.MAX_THREADS
# No test may depend on a time, so a whole model's pass always beats its module.
race.ROUNDS, race.MARGIN_SECONDS = 0, math.inf
# Tests run side by side, so the processes that they start always find the host busy.
os.environ["PYTHONWARNINGS"] = "ignore:The host was busy"
# Without bytecode, each of those processes would take a second longer to start.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
LEFT_OUT = str(Path(__file__).parent / "left_out")
sys.path.insert(0, LEFT_OUT)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [LEFT_OUT, os.environ.get("PYTHONPATH")]))


def pytest_itemcollected(item):
    """An emulated GPU compiles each kernel with g++."""
    if {"emulator", "gpu"} & set(item.fixturenames):
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Numba and torch leave millions of objects that every full collection would walk again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def default_dispatch():
    perflab.set_num_threads(2)
    state.use_calibration(None)


@pytest.fixture
def has_package(record_property):
    """For a test that checks more if an optional package is there. If it is not, .ci/run repeats the test with it."""

    def is_installed(name):
        if find_spec(name):
            return True
        record_property(LACKS, name)
        return False

    return is_installed


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cache folder of the test's own, with no calibration, that shares the compiled code."""
    folder = tmp_path / "cache"
    folder.mkdir()
    (folder / "code").symlink_to(CACHE / "code")
    monkeypatch.setenv("PERFLAB_CACHE_DIR", str(folder))
    monkeypatch.setattr(state.State, "loaded", False)
    return folder


@pytest.fixture
def machine(monkeypatch):
    """Plan and compile for a described machine, with scratch and packed weights that end at a guard page."""

    class EmptyArena:
        memory = property(lambda self: guarded_scratch((0,), "uint8"), lambda self, value: None)

    def describe(**changes):
        monkeypatch.setattr(planner, "host_target", lambda threads=1: replace(host_target(threads), **changes))
        state.use_calibration(None)

    monkeypatch.setattr(job, "_arena", EmptyArena())
    monkeypatch.setattr(job, "aligned_empty", guarded_scratch)
    monkeypatch.setattr(pack, "aligned_empty", guarded_scratch)
    return describe


_EMULATED_DEVICES = {}


@pytest.fixture
def emulator(monkeypatch):
    """The stand-in for CuPy's driver, under our own device code."""
    pytest.importorskip("cupy", reason="the emulator keeps its memory in CuPy's arrays")
    if not shutil.which("g++"):
        pytest.skip("the emulator needs g++")
    from tests.emulator import driver

    monkeypatch.setattr(device.Process, "devices", _EMULATED_DEVICES)
    with driver.installed(monkeypatch) as installed:
        yield installed


@pytest.fixture(
    params=[pytest.param("emulated", marks=pytest.mark.emulated), pytest.param("real", marks=pytest.mark.gpu)]
)
def gpu(request):
    """The current device: a test that takes it runs once on the emulator, and once on hardware."""
    if request.param == "emulated":
        request.getfixturevalue("emulator")
    elif reason := device.why_unavailable():
        (pytest.fail if "PERFLAB_TEST_GPU" in os.environ else pytest.skip)(reason)
    return device.current()


@pytest.fixture
def cuda_torch(gpu, request, monkeypatch):
    """PyTorch, with CUDA on the `gpu`."""
    torch = pytest.importorskip("torch")
    if request.node.get_closest_marker("emulated"):
        from tests.emulator import torch_cuda

        with torch_cuda.installed(monkeypatch):
            yield torch
        return
    if not torch.cuda.is_available():
        (pytest.fail if "PERFLAB_TEST_GPU" in os.environ else pytest.skip)("this PyTorch has no CUDA")
    yield torch


@pytest.fixture
def transfers(gpu, monkeypatch):
    """The sizes of the copies between the host and the GPU, so far."""
    sizes, copy, runtime = [], gpu.runtime.memcpyAsync, gpu.runtime

    def counted(target, source, size, kind, stream):
        sizes.extend([size] * (kind != runtime.memcpyDeviceToDevice))
        copy(target, source, size, kind, stream)

    monkeypatch.setattr(runtime, "memcpyAsync", counted)
    return sizes


@pytest.fixture
def brief(monkeypatch):
    """Little warm-up and a short control, because the emulator is slow."""
    for name, value in {"WARM_UP_SECONDS": 0, "PEAK_STEPS": 1, "PEAK_THREADS_PER_MULTIPROCESSOR": 256}.items():
        monkeypatch.setattr(gpu_timing, name, value)
