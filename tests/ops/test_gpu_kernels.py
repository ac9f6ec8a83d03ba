"""Every CUDA kernel against the references, on the shapes that the CPU kernels get."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import perflab
from perflab.backends.cuda import arrays, source
from perflab.core.layout import LAYOUTS, arranged
from perflab.core.operation import OPERATIONS
from perflab.ops.conv.cuda import cublas
from tests.gpu_cases import conv
from tests.helpers import assert_close, ones, public_call, randn
from tests.ops.helpers import OTHER_CONVS, conv_problems, other_conv_problems, upsample_problems

pytest.importorskip("cupy")
from tests.emulator.driver import DRIVER

OWNERS = [OPERATIONS[name] for name in ("conv2d", "upsample_trilinear", "upsample_trilinear_backward")]
KERNELS = {k.name: (op, k) for op in OWNERS for k in op.kernels_on("cuda")}


def problems(name, dtype="float32"):
    operation, _ = KERNELS[name]
    if operation.name != "conv2d":
        backward = operation.name.endswith("backward")
        drawn = upsample_problems("", dtype) | upsample_problems("channels", dtype).map(
            lambda p: replace(p, input_shape=(p.input_shape[0], 8, *p.input_shape[2:]))
        )
        return drawn.map(lambda problem: replace(problem, backward=backward))
    if name == "cublas_1x1":
        return conv_problems("gemm_1x1", dtype).map(lambda problem: replace(problem, stride=(1, 1)))
    return conv_problems(name.removeprefix("cuda_") if "depthwise" in name else "", dtype, False)


def check(gpu, name, problem):
    """Into an output full of NaN. The emulator runs threads in both orders, and guards each end of the arrays."""
    operation, kernel = OPERATIONS[problem.operation], KERNELS[name][1]
    inputs, answers = problem.random_inputs(), []
    expected = operation.reference(problem, *inputs)
    for again in (False, True):
        DRIVER.backwards, DRIVER.memory.at_end = again, not again
        # Scratch from the pool might hold the right values of an earlier call.
        DRIVER.memory.reuses = False
        resident = [arrays.upload(array) for array in inputs]
        out = arrays.upload(arranged(np.full(expected.shape, np.nan, problem.dtype), problem.layout))
        assert public_call(problem, resident)(kernel=name, out=out) is out
        answers.append(arrays.download(out))
        assert_close(answers[-1], expected, f"{name} on {problem}", floor=0.1)
        np.testing.assert_array_equal(arrays.download(resident[0]), inputs[0])
    if kernel.repeatable:
        np.testing.assert_array_equal(*answers)


def runnable(gpu, name, dtype="float32"):
    if name.startswith("cublas") and not gpu.gpu.has_cublas:
        pytest.skip("cuBLAS does not load")
    return problems(name, dtype).filter(lambda problem: not KERNELS[name][1].rejects(problem, gpu.gpu))


def on_every_kernel(operation, *args, **options):
    resident = [arrays.upload(a) if isinstance(a, np.ndarray) else a for a in args]
    names = [c.name for c in perflab.explain(operation, *resident, **options).candidates if not c.rejected]
    assert len(names) > 1
    return {name: arrays.download(operation(*resident, **options, kernel=name)) for name in names}


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
@settings(max_examples=20)
@given(data=st.data())
def test_kernel_matches_reference(gpu, name, data):
    check(gpu, name, data.draw(runnable(gpu, name)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (n, t)
        for n in KERNELS
        for t in ("float16", "bfloat16", "float64")
        if (n, t) != ("cuda_implicit_gemm_128", "float64")
    ],
)
@settings(max_examples=2)
@given(data=st.data())
def test_other_types(gpu, name, dtype, data):
    pytest.importorskip("ml_dtypes" if dtype == "bfloat16" else "numpy")
    check(gpu, name, data.draw(runnable(gpu, name, dtype)))


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
@settings(max_examples=2)
@given(data=st.data())
def test_64_bit_offsets(gpu, monkeypatch, name, data):
    monkeypatch.setattr(source, "_MAX_NARROW", 0)
    check(gpu, name, data.draw(runnable(gpu, name)))


@pytest.mark.slow
@pytest.mark.parametrize("operation", OTHER_CONVS)
@settings(max_examples=8)
@given(data=st.data())
def test_other_ranks_and_transposed_convs(gpu, operation, data):
    problem = data.draw(other_conv_problems(operation))
    kernels = [kernel for kernel in OPERATIONS[operation].kernels_on("cuda") if not kernel.rejects(problem, gpu.gpu)]
    assert kernels
    for kernel in kernels:
        check(gpu, kernel.name, problem)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["cuda_implicit_gemm_64", "cuda_implicit_gemm_128"])
def test_several_tiles_and_a_deep_sum(gpu, name, layout):
    check(gpu, name, conv((3, 5, 9, 7), (131, 5, 3, 3), layout, padding=1))
    for dtype in ("float32", "float16"):
        check(gpu, name, conv((1, 9 * 130, 4, 5), (18, 130, 3, 3), layout, dtype, groups=9))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_batch_goes_through_cublas_in_slabs(gpu, monkeypatch, layout):
    monkeypatch.setattr(cublas, "SLAB_BYTES", 12_000)
    check(gpu, "cublas_im2col", conv((7, 4, 5, 7), (6, 2, 3, 3), layout, groups=2, padding=1))
    check(gpu, "cublas_1x1", conv((7, 4, 13, 14), (6, 2, 1, 1), layout, "float16", groups=2))


@pytest.mark.slow
def test_long_sums_stay_accurate(gpu):
    x, weight = ones(1, 2048, 4, 4), np.full((2, 2048, 3, 3), 0.1, np.float32)
    for name, answer in on_every_kernel(perflab.conv2d, x, weight).items():
        assert_close(answer, np.full((1, 2, 2, 2), 1843.2), name)


def test_float16_accumulates_in_float32(gpu):
    x = ones(1, 4096, 1, 1, dtype=np.float16)
    answers = on_every_kernel(perflab.conv2d, x, x)
    grad = ones(1, 1, 16, 16, 16, dtype=np.float16)
    answers |= on_every_kernel(perflab.upsample_trilinear_backward, grad, (1, 1, 1, 1, 1))
    assert {name: answer.item() for name, answer in answers.items()} == dict.fromkeys(answers, 4096)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("groups", [1, 2])
def test_non_finite_input_reaches_only_its_windows(gpu, poison, groups):
    x = randn(1, 2, 8, 8)
    x[0, 0, 4, 3] = poison
    expected = np.zeros((1, 2, 8, 8), bool)
    expected[0, : 2 // groups, 3:6, 2:5] = True
    for name, answer in on_every_kernel(
        perflab.conv2d, x, ones(2, 2 // groups, 3, 3), padding=1, groups=groups
    ).items():
        np.testing.assert_array_equal(~np.isfinite(answer), expected, name)
        np.testing.assert_array_equal(answer[expected], poison, name)


def test_infinity_is_resampled_to_infinity(gpu):
    x = np.full((1, 1, 3, 3, 3), np.inf, np.float32)
    for name, answer in on_every_kernel(perflab.upsample_trilinear, x, 5, align_corners=True).items():
        assert np.isposinf(answer).all(), name


def test_more_planes_than_a_grid_axis_allows(gpu):
    for name, answer in on_every_kernel(perflab.upsample_trilinear, ones(70000, 1, 1, 2, 2), scale_factor=2).items():
        np.testing.assert_array_equal(answer, ones(70000, 1, 2, 4, 4), name, strict=True)


def test_padding_that_passes_32_bit_offsets(gpu):
    x, options = ones(1, 2, 3, 3), {"padding": 50_000, "dilation": 50_000}
    for name, answer in on_every_kernel(perflab.conv2d, x, ones(2, 2, 3, 3), **options).items():
        np.testing.assert_array_equal(answer, 2 * x, name)
