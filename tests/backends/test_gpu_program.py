"""Our calls amid a user's streams, graphs, tensors and kernels. The same lines run on the stand-in and on hardware.

The stand-in refuses a race outright. On hardware a test holds a stream up, so that a race reads the wrong values.
"""

import contextlib
import gc
import sys
import weakref
from functools import partial
from importlib.util import find_spec
from types import ModuleType

import numpy as np
import pytest

import perflab
from perflab.backends.cuda import arrays
from perflab.backends.cuda.arrays import download, upload
from perflab.backends.cuda.rtc import has_nvrtc
from perflab.core.operation import OPERATIONS
from perflab.measure.checking import Checker, check_answer
from perflab.measure.devices import device_named
from perflab.runtime import state
from tests.gpu_cases import VOLUME, B, W, X
from tests.helpers import ar, assert_close, calibrate_as_free, ones, randn

cupy = pytest.importorskip("cupy")

POINTWISE = W[..., :1, :1].copy()
# About 30 ms, which is far longer than Python needs to queue a repeated call.
HOLD_CYCLES = 50_000_000
# For each: how to make a call of one array, the kernel to name on a GPU, and the array.
CALLS = {
    "upsample": (lambda: partial(perflab.upsample_trilinear, size=7), None, VOLUME),
    "layer": (lambda: perflab.Conv2d(W, B, padding=1, activation=np.tanh), None, X),
    "split sums": (lambda: perflab.Conv2d(randn(3, 16, 3, 3)), "cuda_implicit_gemm_64", randn(1, 16, 4, 4)),
    "fused": (lambda: perflab.fuse(lambda x: x * x + 1, strict=True), None, X),
}
DOUBLE = """extern "C" __global__ void twice(const float* x, float* out, int count) {
    const int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at < count) out[at] = 2 * x[at];
}
"""


@pytest.fixture(params=CALLS)
def case(request):
    """A call for the GPU, a host array for it, and the call for the CPU."""
    make, kernel, x = CALLS[request.param]
    call = make()
    return partial(call, kernel=kernel) if kernel else call, x, call


@pytest.fixture
def side_stream(gpu):
    """One that does not wait for the default stream, made current by `use`."""
    stream = cupy.cuda.Stream(non_blocking=True).use()
    yield stream
    stream.synchronize()
    cupy.cuda.Stream(null=True).use()


def hold(gpu):
    gpu._delay((1,), (1,), (np.int64(HOLD_CYCLES),))


def late_array(gpu, values):
    """It holds zeros until the current stream has been held up."""
    array, source = upload(np.zeros_like(values)), upload(values)
    hold(gpu)
    gpu.copy(source, array)
    return array


def late_tensor(torch, values):
    tensor, source = torch.from_numpy(np.zeros_like(values)).cuda(), torch.from_numpy(values).cuda()
    torch.cuda._sleep(HOLD_CYCLES)
    return tensor.copy_(source)


def captured(stream, call):
    """The graph, and the call's result."""
    gc.collect()
    stream.begin_capture()
    try:
        result = call()
    finally:
        graph = stream.end_capture()
    return graph, result


def twice(x, kernel=None, threads=64):
    out = cupy.empty(x.shape, x.dtype)
    (kernel or cupy.RawKernel(DOUBLE, "twice"))((x.size // threads + 1,), (threads,), (x, out, np.int32(x.size)))
    return out


def doubling(inputs=lambda n: (randn(n),)):
    return perflab.operation(lambda x: x * 2, name="doubling", inputs=inputs, sizes={"n": [100]})


def checker_of(operation):
    (problem,) = operation.problems_at(None).values()
    return Checker(operation.example(problem, None))


def test_a_call_on_arrays_stays_on_a_side_stream(gpu, side_stream, case):
    call, x, on_cpu = case
    for sign in (1, -1, 1):
        assert_close(download(call(late_array(gpu, sign * x))), on_cpu(sign * x))


def test_the_bias_follows_cublas_on_a_stream_that_was_set_by_use(gpu, side_stream):
    for sign in (1, -1, 1):
        weight, bias = upload(POINTWISE), upload(B)
        result = perflab.conv2d(late_array(gpu, sign * X), weight, bias, kernel="cublas_1x1")
        assert cupy.cuda.get_current_stream() is side_stream
        assert_close(download(result), perflab.conv2d(sign * X, POINTWISE, B))


def test_a_call_on_tensors_stays_on_torchs_stream_and_leaves_cupys(cuda_torch, side_stream, case):
    torch, (call, x, on_cpu) = cuda_torch, case
    for sign, stream in (1, torch.cuda.default_stream()), (-1, torch.cuda.Stream()), (2, torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            result = call(late_tensor(torch, sign * x))
            assert result.is_cuda
            assert_close(result.cpu().numpy(), on_cpu(sign * x))
        assert cupy.cuda.get_current_stream() is side_stream


def test_cublas_runs_on_torchs_stream(cuda_torch, side_stream):
    torch = cuda_torch
    weight, bias = torch.from_numpy(POINTWISE).cuda(), torch.from_numpy(B).cuda()
    for sign in (1, -1, 2):
        with torch.cuda.stream(torch.cuda.Stream()):
            result = perflab.conv2d(late_tensor(torch, sign * X), weight, bias, kernel="cublas_1x1")
            assert_close(result.cpu().numpy(), perflab.conv2d(sign * X, POINTWISE, B))
        assert cupy.cuda.get_current_stream() is side_stream


def test_gradients_flow_through_a_resize_of_a_tensor(cuda_torch):
    x = cuda_torch.from_numpy(ar(1, 1, 2, 2, 2)).cuda().requires_grad_()
    result = perflab.torch.upsample_trilinear(x, scale_factor=2)
    (gradient,) = cuda_torch.autograd.grad(result, x, cuda_torch.ones(result.shape).cuda())
    assert gradient.is_cuda
    assert_close(gradient.cpu().numpy(), np.full(x.shape, 8.0))


@pytest.mark.parametrize("way", ["a fused function's closure", "a candidate's argument"])
def test_a_pinned_array_is_read_before_the_call_returns(gpu, way):
    pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(400), np.float32, 100)
    call, x = perflab.fuse(lambda x: x + pinned + pinned, strict=True), upload(np.zeros(100, np.float32))
    if way == "a candidate's argument":
        operation = perflab.operation(lambda x, y: 2 * y, inputs=lambda n: (ar(n), ar(n)), sizes={"n": [100]})
        operation.kernel(lambda x, y: twice(y), name="raw", device="cuda")
        call = partial(operation, y=pinned, kernel="raw")
    for value in (1, 2, 3):
        pinned[:] = value
        hold(gpu)
        result = call(x)
        pinned[:] = -100
        np.testing.assert_array_equal(download(result), np.full(100, 2 * value))


@pytest.mark.parametrize("warm_ups", [1, 2])
def test_cupy_captures_a_call_in_a_graph(side_stream, case, warm_ups):
    call, x, on_cpu = case
    resident = upload(x)
    for _ in range(warm_ups):
        call(resident)
    graph, result = captured(side_stream, partial(call, resident))
    # The graph must outlive whatever perflab forgets.
    state.use_calibration(None)
    gc.collect()
    for sign in (-1, 2):
        arrays.copy(upload(sign * x), resident)
        graph.launch()
        assert_close(download(result), on_cpu(sign * x))


def test_torch_captures_a_call_in_a_graph(cuda_torch, case):
    torch, (call, x, on_cpu) = cuda_torch, case
    resident, graph = torch.from_numpy(x).cuda(), torch.cuda.CUDAGraph()
    call(resident)
    # Memory that the collector freed during the capture would end it.
    gc.collect()
    with torch.cuda.graph(graph):
        result = call(resident)
    state.use_calibration(None)
    gc.collect()
    for sign in (-1, 2):
        resident.copy_(torch.from_numpy(sign * x))
        graph.replay()
        assert_close(result.cpu().numpy(), on_cpu(sign * x))


@pytest.mark.parametrize("is_layer", [False, True])
@pytest.mark.parametrize(("kernel", "weight"), [("cublas_1x1", POINTWISE), ("cublas_im2col", W)], ids=["1x1", "3x3"])
def test_in_a_graph_one_of_our_kernels_takes_the_place_of_cublas(gpu, cuda_torch, kernel, weight, is_layer):
    torch, graph = cuda_torch, cuda_torch.cuda.CUDAGraph()
    calibrate_as_free(gpu.gpu, kernel)
    x, on_gpu = torch.from_numpy(X).cuda(), torch.from_numpy(weight).cuda()
    assert perflab.explain(perflab.conv2d, x, on_gpu).chosen == kernel
    call = perflab.Conv2d(weight) if is_layer else lambda x: perflab.conv2d(x, on_gpu)
    call(x)
    gc.collect()
    with torch.cuda.graph(graph):
        result = call(x)
    graph.replay()
    assert_close(result.cpu().numpy(), perflab.conv2d(X, weight, device="cpu"))


def test_a_graph_refuses_a_copy_from_the_host_by_name(side_stream):
    call = partial(perflab.upsample_trilinear, VOLUME, 7, device="cuda")
    call()
    with pytest.raises(perflab.InputError, match="a CUDA graph cannot capture"):
        captured(side_stream, call)


def test_what_was_kept_for_graphs_can_be_released(gpu, side_stream):
    perflab.release_graph_memory()
    layer, x = perflab.Conv2d(W, B), upload(X)
    layer(x)
    graph, result = captured(side_stream, partial(layer, x))
    graph.launch()
    assert_close(download(result), layer(X))
    kept = [weakref.ref(array) for array in gpu.captured.values()]
    del layer, graph
    state.use_calibration(None)
    gc.collect()
    assert kept and all(reference() is not None for reference in kept)
    perflab.release_graph_memory()
    assert all(reference() is None for reference in kept)


@pytest.fixture
def bfloat16(monkeypatch):
    """perflab takes only the type's name and size from ml_dtypes. Without it, a type of two opaque bytes serves."""
    if not find_spec("ml_dtypes"):
        monkeypatch.setitem(sys.modules, "ml_dtypes", ModuleType("ml_dtypes"))
        monkeypatch.setitem(np.sctypeDict, "bfloat16", _OPAQUE_BFLOAT16)


# NumPy adds the number of bits to the name.
_OPAQUE_BFLOAT16 = np.dtype((type("bfloat", (np.void,), {}), 2))
ON_BFLOAT16 = {
    "dense": (perflab.conv2d, [X, W, B], {"padding": 1}),
    "pointwise": (perflab.conv2d, [X, POINTWISE, B], {}),
    "depthwise 3x3": (perflab.conv2d, [X, randn(6, 1, 3, 3)], {"groups": 6}),
    "depthwise 5x5": (perflab.conv2d, [X, randn(6, 1, 5, 5)], {"groups": 6}),
    "upsample": (perflab.upsample_trilinear, [VOLUME], {"size": 7}),
    "its gradient": (perflab.upsample_trilinear_backward, [VOLUME], {"input_shape": (2, 3, 2, 3, 4)}),
}


@pytest.mark.usefixtures("bfloat16")
@pytest.mark.parametrize("name", ON_BFLOAT16)
def test_each_kernel_takes_bfloat16_tensors(cuda_torch, name):
    operation, values, options = ON_BFLOAT16[name]
    rounded = [cuda_torch.from_numpy(array).bfloat16() for array in values]
    expected = operation(*(tensor.float().numpy() for tensor in rounded), **options)
    resident = [tensor.cuda() for tensor in rounded]
    kernels = [each.name for each in perflab.explain(operation, *resident, **options).candidates if not each.rejected]
    assert kernels
    for kernel in kernels:
        result = operation(*resident, **options, kernel=kernel)
        assert result.dtype == cuda_torch.bfloat16
        np.testing.assert_allclose(result.cpu().float().numpy(), expected, rtol=2**-8, atol=1e-4, err_msg=kernel)


@pytest.mark.usefixtures("bfloat16")
@pytest.mark.parametrize("kernel", ["cuda_direct", "cuda_implicit_gemm_64", "cublas_1x1"])
def test_bfloat16_tensors_are_summed_in_float32(cuda_torch, kernel):
    x = cuda_torch.from_numpy(ones(1, 1000, 1, 1)).bfloat16().cuda()
    # Summed in bfloat16, it would stop at 256.
    assert perflab.conv2d(x, x, kernel=kernel).cpu().item() == 1000


@pytest.mark.usefixtures("brief")
def test_a_users_cubins_are_loaded_checked_and_timed(gpu):
    if not has_nvrtc():
        pytest.skip("a cubin needs NVRTC")
    x, answers = upload(ar(1000)), []

    def run(kernel, threads):
        answers.append(twice(x, kernel, threads))
        return answers[-1]

    table = perflab.launch_bounds(DOUBLE, architectures=gpu.gpu.architecture, bounds=[512, 128], run=run)
    assert list(table.bound) == [512, 128] and (table.seconds > 0).all()
    np.testing.assert_array_equal(download(answers[-1]), 2 * ar(1000))


def test_a_users_cupy_candidate_runs_on_tensors_and_on_torchs_stream(cuda_torch, side_stream):
    torch, operation = cuda_torch, doubling()
    operation.kernel(lambda x: twice(x), name="raw", device="cuda")
    for scale in (1, 2, 3):
        with torch.cuda.stream(torch.cuda.Stream()):
            result = operation(late_tensor(torch, scale * ar(100)), kernel="raw")
            assert result.is_cuda
            np.testing.assert_array_equal(result.cpu().numpy(), 2 * scale * ar(100))
    assert cupy.cuda.get_current_stream() is side_stream


def test_a_users_cupy_candidate_returns_each_kind_of_array_that_it_is_given(cuda_torch):
    operation = doubling()
    operation.kernel(lambda x: twice(x), name="raw", device="cuda")
    on_cpu, on_gpu = operation(cuda_torch.arange(100.0), kernel="raw"), operation(upload(ar(100)), kernel="raw")
    assert not on_cpu.is_cuda
    for answer in (on_cpu.numpy(), download(on_gpu), operation(ar(100), kernel="raw")):
        np.testing.assert_array_equal(answer, 2 * ar(100), strict=True)


def test_a_users_cupy_candidate_writes_a_tensor_and_returns_that_tensor(cuda_torch):
    def there(x, out):
        arrays.copy(twice(x), out)
        return out

    operation = perflab.operation(lambda x, out: out, inputs=lambda n: (ar(n), ar(n)), sizes={"n": [9]}, writes="out")
    operation.kernel(there, device="cuda")
    with cuda_torch.cuda.stream(cuda_torch.cuda.Stream()):
        out = cuda_torch.zeros(100).cuda()
        assert operation(late_tensor(cuda_torch, ar(100)), out, kernel="there") is out
        np.testing.assert_array_equal(out.cpu().numpy(), 2 * ar(100))


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_result_in_cupys_own_memory_is_copied_for_torch(gpu, cuda_torch, side_stream, device):
    """A candidate that is not declared for the GPU works on CuPy's own stream."""
    torch, operation, table = cuda_torch, doubling(), upload(ar(100))
    tables = {"cuda": lambda x: table[::-1], "cpu": lambda x: late_array(gpu, ar(100))[::-1]}
    operation.kernel(tables[device], name="table", device=device)
    for _ in range(2):
        with torch.cuda.stream(torch.cuda.Stream()):
            result = operation(torch.ones(100).cuda(), kernel="table")
            np.testing.assert_array_equal(result.cpu().numpy(), ar(100)[::-1])


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_cupy_candidate_cannot_pass_on_what_a_pool_still_holds(cuda_torch, library):
    operation = doubling(lambda n: (cuda_torch.from_numpy(randn(n)).cuda() if library == "torch" else randn(n),))

    def unwritten(x):
        twice(x)
        return cupy.empty(x.shape, x.dtype)

    operation.kernel(lambda x: twice(x), name="raw", device="cuda")
    operation.kernel(unwritten, device="cuda")
    checker = checker_of(operation)
    assert checker.check("raw", "raw", uses_gpu=True).error == 0
    with pytest.raises(perflab.WrongAnswerError, match=r"unwritten.*e\+38"):
        checker.check("unwritten", "unwritten", uses_gpu=True)


def test_a_registered_cupy_kernel_runs_on_tensors(cuda_torch):
    @perflab.register(device="cuda", rejects=lambda p: (p.taps > 1 or p.flops > 1e5) and "too large")
    def mine(x, weight, bias, *options):
        return perflab.conv2d(x, weight, bias, *options, kernel="cuda_direct")

    torch = cuda_torch
    try:
        weight = torch.from_numpy(POINTWISE).cuda()
        for sign in (1, -1):
            with torch.cuda.stream(torch.cuda.Stream()):
                result = perflab.conv2d(late_tensor(torch, sign * X), weight, kernel="mine").cpu()
            assert_close(result.numpy(), perflab.conv2d(sign * X, POINTWISE))
    finally:
        perflab.unregister("mine")


def test_a_tunings_clock_stops_only_when_torchs_stream_is_idle(cuda_torch):
    torch, stream = cuda_torch, cuda_torch.cuda.Stream()
    timer = checker_of(doubling(lambda n: (torch.ones(n).cuda(),))).timer_on(device_named("cpu"))
    with torch.cuda.stream(stream):
        timer(partial(torch.cuda._sleep, HOLD_CYCLES))
    assert stream.query()


def test_the_cudnn_peer_is_float32_on_the_timed_stream_whatever_torch_was_told(cuda_torch, side_stream):
    torch, backends, conv2d = cuda_torch, cuda_torch.backends, OPERATIONS["conv2d"]
    if not hasattr(backends, "fp32_precision"):
        pytest.skip("this PyTorch has only allow_tf32")
    arguments = randn(2, 64, 16, 16), randn(64, 64, 3, 3), randn(64)
    problem = perflab.explain(perflab.conv2d, *arguments).problem
    # torch's own test helpers, which other tests import, freeze its settings.
    with getattr(backends, "__allow_nonbracketed_mutation")(), contextlib.ExitStack() as cleanup:
        cleanup.callback(setattr, backends.cudnn.conv, "fp32_precision", backends.cudnn.conv.fp32_precision)
        cleanup.callback(setattr, backends, "fp32_precision", backends.fp32_precision)
        backends.fp32_precision = "tf32"
        with contextlib.ExitStack() as benchmark:
            peer = conv2d.peers(problem, [*map(upload, arguments)], benchmark)["torch"]
            assert (backends.cudnn.conv.fp32_precision, backends.cudnn.benchmark) == ("ieee", True)
            assert torch.cuda.current_stream().cuda_stream == side_stream.ptr
            # TF32 would be off by 3e-4.
            check_answer("cuDNN", peer.call(), conv2d.reference(problem, *arguments), 1e-4)
        assert (backends.cudnn.conv.fp32_precision, backends.cudnn.benchmark) == ("tf32", False)
        backends.fp32_precision = "ieee"
        assert backends.cuda.matmul.fp32_precision == "ieee"
