"""Our device code inside a user's program: torch's memory and streams, two GPUs, forks, graphs and failures."""

import contextlib
import inspect
import multiprocessing
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import perflab
from perflab.backends.cuda import arrays, device
from perflab.backends.cuda.arrays import download, upload
from perflab.backends.cuda.specs import published_gpu
from perflab.backends.cuda.work import CUBLAS_SECONDS
from perflab.core.errors import InputError
from perflab.core.layout import LAYOUTS, arranged
from perflab.core.operation import OPERATIONS
from perflab.dispatch.rates import Calibration, calibration_path
from perflab.fusion.tracing.trace import single_loop
from perflab.measure import gpu as gpu_timing
from perflab.measure import tiles
from perflab.measure.devices import device_named
from perflab.ops.conv.activation import epilogue_of
from perflab.ops.conv.cpu.epilogue import SUMS
from perflab.ops.conv.reference import reference
from perflab.runtime import state
from perflab.runtime.planner import plan_for
from tests.gpu_cases import EXPECTED, SMALL, VOLUME, B, W, X, conv
from tests.helpers import assert_close, calibrate_as_free, ones, randn

cupy = pytest.importorskip("cupy")
from tests.emulator import driver  # noqa: E402
from tests.emulator.memory import Misuse  # noqa: E402

pytestmark = pytest.mark.emulated
RESIZED = partial(perflab.upsample_trilinear, size=7)
# Each takes one array, so that only its placement differs from test to test.
CALLS = {
    "upsample": (lambda: RESIZED, VOLUME),
    "layer": (lambda: perflab.Conv2d(W, B, padding=1, activation=np.tanh), X),
    "split sums": (
        lambda: partial(perflab.Conv2d(randn(3, 16, 3, 3)), kernel="cuda_implicit_gemm_64"),
        randn(1, 16, 4, 4),
    ),
    "fused": (lambda: perflab.fuse(lambda x: x * x + 1, strict=True), X),
}


@pytest.fixture(params=CALLS)
def case(request):
    """A call, a host array for it, and what the CPU makes of any such array."""
    make, x = CALLS[request.param]
    call = make()
    return call, x, call.func if request.param == "split sums" else call


@pytest.fixture
def torch(emulator, monkeypatch):
    """With `streams`, its current one for each GPU, and `on_gpu`, which uploads an array."""
    torch = pytest.importorskip("torch")
    from tests.emulator import torch_cuda

    def on_gpu(array, number=0):
        return torch.from_numpy(array).cuda(number)

    with torch_cuda.installed(monkeypatch) as streams:
        monkeypatch.setattr(torch, "streams", streams, raising=False)
        monkeypatch.setattr(torch, "on_gpu", on_gpu, raising=False)
        yield torch


@pytest.fixture
def unstarted(emulator, monkeypatch):
    """A process that has not touched CUDA, and whose calibration says that the GPU costs nothing."""
    calibrate_as_free(device.current().gpu)
    monkeypatch.setattr(device.Process, "devices", {})
    emulator.started_in = None
    state.use_calibration(state.own_calibration())


@pytest.mark.slow
def test_a_tensors_result_is_torchs_memory_on_its_stream_and_gpu(torch, emulator, case):
    call, x, on_cpu = case
    for number in (0, 1, 0):
        for _ in range(3):
            with driver.Device(number):
                torch.streams[number] = stream = driver.Stream().ptr
            result = call(torch.on_gpu(x, number))
            block = emulator.memory.block_at(result.data_ptr())
            assert (block.pool, block.device, [*block.writes]) == ("torch", number, [emulator.queues[stream]])
            assert result.device == torch.device("cuda", number)
            assert_close(result.cpu().numpy(), on_cpu(x))
    assert emulator.current.device == 0


def test_an_arrays_result_is_on_its_gpu_and_the_current_stream(emulator, case):
    call, x, on_cpu = case
    for number in (0, 1, 1, 0):
        with driver.Device(number), driver.Stream() as stream:
            resident = upload(x)
            with driver.Device(0):
                result = call(resident)
            assert [*emulator.memory.block_at(result.data.ptr).writes] == [emulator.queues[stream.ptr]]
            assert_close(download(result), on_cpu(x))


def test_arrays_on_two_gpus_are_refused(emulator):
    with driver.Device(1):
        weight = upload(W)
    with pytest.raises(InputError, match="weight is on GPU 1, and the input on GPU 0"):
        perflab.conv2d(upload(X), weight)


def test_a_repeated_call_only_allocates_and_launches(emulator, monkeypatch, case):
    call, x, on_cpu = case
    call(upload(x))
    other = upload(-x)
    emulator.log.clear()
    with monkeypatch.context() as patch:
        patch.setattr(device, "current", None)
        result = call(other)
    assert emulator.log
    assert "upload" not in emulator.log
    assert_close(download(result), on_cpu(-x))


def test_a_repeated_call_notices_what_differs(emulator):
    x, weight = upload(X), upload(square := randn(6, 6, 3, 3))
    for _ in range(2):
        perflab.conv2d(x, weight, padding=1, out=upload(X))
    perflab.conv2d(x, weight, padding=1, out=x)
    assert_close(download(x), perflab.conv2d(X, square, padding=1))
    for _ in range(2):
        RESIZED(upload(VOLUME))
    shifted = upload(np.append(VOLUME.flat[0], VOLUME))[1:].reshape(VOLUME.shape)
    assert_close(download(RESIZED(shifted)), RESIZED(VOLUME))
    settings = {"gain": 2.0}
    scaled = perflab.fuse(lambda x, shift: x * settings["gain"] + shift, strict=True)
    for gain, shift in (2.0, 1.0), (2.0, 1.0), (2.0, 5.0), (3.0, 5.0):
        settings["gain"] = gain
        assert_close(download(scaled(upload(X), shift)), X * gain + shift)


def in_a_fork(function):
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(function()))
    child.start()
    child.join(120)
    assert child.exitcode == 0
    return ours.recv()


@pytest.mark.usefixtures("unstarted")
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_host_arrays_never_start_cuda(emulator):
    answer = perflab.conv2d(*SMALL)
    assert "CUDA has not started" in perflab.explain(perflab.conv2d, *SMALL)["cuda_direct"].rejected
    assert emulator.started_in is None
    assert_close(in_a_fork(lambda: perflab.conv2d(*SMALL, device="cuda")), answer)

    perflab.conv2d(*SMALL, device="cuda")
    emulator.log.clear()
    perflab.conv2d(*SMALL)
    assert "download" in emulator.log
    late_answer, reason = in_a_fork(lambda: (perflab.conv2d(*SMALL), device.why_unavailable()))
    assert_close(late_answer, answer)
    assert "forked after CUDA had started" in reason


def test_a_call_that_went_by_cost_comes_back_when_memory_runs_out(emulator):
    calibrate_as_free(device.current().gpu)
    emulator.memory.free_bytes = 0
    with pytest.warns(RuntimeWarning, match="ran on the CPU: OutOfMemoryError"):
        assert_close(perflab.conv2d(X, W, B, padding=1), EXPECTED)
    with pytest.raises(MemoryError):
        perflab.conv2d(X, W, B, padding=1, device="cuda")
    emulator.memory.free_bytes = 1 << 30
    assert_close(perflab.conv2d(X, W, B, padding=1), EXPECTED)
    assert "download" in emulator.log


@pytest.mark.usefixtures("unstarted")
def test_a_failure_to_start_is_not_remembered(emulator):
    emulator.failure = RuntimeError("cudaErrorDevicesUnavailable")
    with pytest.raises(perflab.GpuUnavailableError, match="cudaErrorDevicesUnavailable"):
        perflab.conv2d(X, W, device="cuda")
    emulator.failure = None
    assert_close(perflab.conv2d(X, W, B, padding=1, device="cuda"), EXPECTED)


def test_a_slow_host_is_not_timed_as_the_gpu(emulator):
    gpu = device.current()

    def slow_to_queue():
        emulator.lag -= 0.2
        gpu._delay((1,), (1,), (np.int64(0.01 * gpu.gpu.hertz),))

    # The stand-in's clock is moved, and nothing sleeps.
    assert 0.009 < gpu_timing.device_seconds(slow_to_queue) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_activation_and_the_residual_are_part_of_the_kernel(emulator, layout):
    sample = ones(1, 1, 1, 1)
    part = single_loop(lambda sums, residual: np.tanh(sums + residual), [sample, sample.copy()])
    epilogue, passes = epilogue_of(part.graph, (SUMS, 3), 32), {}
    for side, groups in (3, 1), (1, 1), (3, 4), (5, 4):
        plain = conv((2, 4, 6, 7), (4, 4 // groups, side, side), layout, groups=groups, padding=side // 2)
        inputs, residual = plain.random_inputs(), arranged(randn(*plain.output_shape), layout)
        for candidate in plan_for(replace(plain, epilogue=epilogue), device="cuda").candidates:
            if not candidate.rejected:
                executable, out = candidate.build(), upload(np.full_like(residual, np.nan))
                packed = [executable.packings[place].pack(array) for place, array in enumerate(inputs)]
                resident = upload(residual)
                emulator.log.clear()
                executable.run(*packed, resident, out)
                passes[candidate.name] = len(emulator.log)
                assert_close(download(out), np.tanh(reference(plain, *inputs) + residual), candidate.name)
    assert set(passes) == {kernel.name for kernel in OPERATIONS["conv2d"].kernels_on("cuda")}
    assert {count for name, count in passes.items() if name.startswith("cuda")} == {1}


def test_a_layers_activation_takes_no_launch_of_its_own(emulator):
    layer, x = perflab.Conv2d(W, B, padding=1, activation=lambda y: np.maximum(y, 0.25)), upload(X)
    layer(x, kernel="cuda_direct")
    emulator.log.clear()
    result = layer(x, kernel="cuda_direct")
    assert len(emulator.log) == 1
    assert_close(download(result), np.maximum(EXPECTED, 0.25))


@pytest.mark.slow
@pytest.mark.usefixtures("brief", "cache")
def test_calibration_sets_the_tiles_and_plans_use_them(emulator, monkeypatch):
    problem = conv((1, 8, 6, 6), (8, 8, 3, 3), "channels_first")
    kernel = next(k for k in OPERATIONS["conv2d"].kernels if k.name == "cuda_implicit_gemm_64")
    assert (kernel.name, "float32 channels_first") in tiles.tuning_problems(device_named("cuda"))

    def with_a_best_step(calls, *_):
        return {key: [[1.0 if "step=32" in call.keywords["kernel"] else 2.0]] for key, call in calls.items()}

    monkeypatch.setattr(
        tiles, "tuning_problems", lambda _: {(kernel.name, "float32 channels_first"): (kernel, [problem])}
    )
    monkeypatch.setattr(tiles, "time_calls", with_a_best_step)
    monkeypatch.setattr("perflab.measure.calibration.measure_rates", lambda *_: ({}, False))
    monkeypatch.setattr(gpu_timing, "COPY_BYTES", (64, 1 << 10))
    perflab.calibrate(device="cuda", progress=False)
    assert Calibration.read(calibration_path()).gpu.tiles == {kernel.name: {"float32 channels_first": {"step": 32}}}
    for layout, step in ("channels_first", 32), ("channels_last", 16):
        candidate = plan_for(replace(problem, layout=layout), device="cuda")[kernel.name]
        assert f"#define PERFLAB_STEP {step}\n" in candidate.source()


def test_cublas_is_priced_with_its_calls_and_its_tensor_cores():
    def terms(dtype):
        problem = conv((8, 4096, 28, 28), (512, 4096, 1, 1), "channels_last", dtype)
        return plan_for(problem, device="cuda", gpu=published_gpu("A100"))["cublas_1x1"].terms

    assert terms("float32")["cuBLAS calls"] == pytest.approx(4 * CUBLAS_SECONDS)
    # NVIDIA gives 312 TFLOP/s for the one, and 19.5 for the other.
    assert terms("float32")["multiply-adds"] / terms("float16")["tensor-core multiply-adds"] == pytest.approx(16)


@pytest.mark.usefixtures("brief")
def test_the_float64_peak_follows_the_gpus_lanes(emulator):
    limits = gpu_timing.measure_limits(device.current())
    single, double = (limits.seconds(10**15, 0, np.dtype(dtype)) for dtype in ("f4", "f8"))
    assert double / single == pytest.approx(64)  # as on every sm_86


def test_the_stand_in_catches_what_hardware_lets_pass(emulator):
    gpu = device.current()
    with driver.Stream():
        unready = RESIZED(upload(VOLUME))
    with pytest.raises(Misuse, match="not ready"):
        download(unready)
    emulator.synchronize()
    with pytest.raises(Misuse, match="not owned"):
        gpu.runtime.memcpyAsync(unready.data.ptr, X.ctypes.data, 4, gpu.runtime.memcpyDeviceToDevice, 0)
    with driver.Device(1), pytest.raises(Misuse, match="memory of GPU 0 is used on GPU 1"):
        gpu.runtime.memcpyAsync(X.ctypes.data, unready.data.ptr, 4, gpu.runtime.memcpyDeviceToHost, 0)
    lent = upload(X)
    emulator.synchronize()
    with driver.Stream():
        gpu.copy(lent[:1], lent[1:])
    del lent
    assert "another stream may still be using" in emulator.memory.misuses.pop()


def test_the_stand_in_forgets_streams_and_reuses_blocks_as_cupy_does(emulator):
    used = driver.Stream().use()
    with driver.Stream():
        pass
    assert cupy.cuda.get_current_stream().ptr == 0 != used.ptr
    address = upload(X).data.ptr
    with used:
        assert arrays.empty(X.shape, X.dtype).data.ptr != address
    np.testing.assert_array_equal(download(arrays.empty(X.shape, X.dtype)), X)
    assert not hasattr(upload(X).data.mem, "_owner")


def parameter_names(function):
    """Cython gives its signatures only as the first line of a docstring."""
    with contextlib.suppress(ValueError, TypeError):
        return [name for name in inspect.signature(function).parameters if name != "self"]
    listed = re.match(r"[\w.]+\((.*)\)", function.__doc__)[1].split(", ")
    names = [re.findall(r"\w+", each.partition("=")[0])[-1] for each in listed if each.strip("*")]
    return [name for name in names if name not in ("self", "cls")]


def test_the_stand_in_has_the_signatures_of_the_installed_cupy():
    pairs = [(getattr(holder, name), stand_in) for holder, name, stand_in in driver.replacements()]
    methods = "from_external", "use", "synchronize", "begin_capture", "end_capture"
    pairs += [(getattr(cupy.cuda.Stream, name), getattr(driver.Stream, name)) for name in methods]
    pairs += [(cupy.cuda.Device.synchronize, driver.Device.synchronize), (cupy.cuda.Graph.launch, driver.Graph.launch)]
    pairs += [(cupy.RawModule.get_function, driver.RawModule.get_function)]
    pairs += [(cupy.RawKernel.__call__, driver.RawKernel.__call__)]
    for real, stand_in in pairs:
        names = parameter_names(stand_in)
        # A class may lack options that we never pass.
        assert names == parameter_names(real)[: len(names) if isinstance(real, type) else None], real


def test_the_stand_in_for_cublas_has_the_signatures_of_the_installed_cupy(emulator):
    # Some versions of CuPy cannot import the module without NVIDIA's library.
    real = pytest.importorskip("cupy_backends.cuda.libs.cublas", exc_type=ImportError)
    for name, stand_in in vars(driver.cublas).items():
        assert parameter_names(stand_in) == parameter_names(getattr(real, name))


def test_torch_has_the_call_that_gives_its_stream():
    stubs = Path(pytest.importorskip("torch").__file__).parent / "_C" / "__init__.pyi"
    assert "def _cuda_getCurrentRawStream(device: _int) -> _int" in stubs.read_text()
