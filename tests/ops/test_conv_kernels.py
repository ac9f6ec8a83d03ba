"""Every conv kernel against the float64 reference, and that against SciPy."""

import ctypes
import re
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.signal import correlate

import perflab
from perflab.backends.cpu import compiler
from perflab.backends.cpu.gemm.microkernel import ARGUMENTS, Microkernel, microkernel_schedule
from perflab.backends.cpu.host import host_target
from perflab.backends.cpu.printer import Signature, generated
from perflab.backends.cpu.records import Record, type_of
from perflab.core.layout import LAYOUTS, arranged
from perflab.core.problem import Spec
from perflab.dispatch.rates import shipped_calibration
from perflab.fusion.tracing.trace import single_loop
from perflab.measure.checking import TOLERANCES
from perflab.ops.conv.activation import epilogue_of
from perflab.ops.conv.cpu.epilogue import SUMS
from perflab.ops.conv.op import CONV2D
from perflab.ops.conv.problem import ConvOptions, ConvProblem
from perflab.ops.conv.reference import reference
from perflab.ops.upsample.op import UPSAMPLE, UPSAMPLE_BACKWARD
from perflab.runtime.planner import plan_for
from tests.helpers import (
    TINY_CACHES,
    VECTOR_UNITS,
    assert_close,
    channels_last,
    guarded,
    on_every_kernel,
    ones,
    peak_bytes,
    public_call,
    randn,
)
from tests.ops.helpers import CONV_KERNELS, awkward_conv, check_conv, conv_problems, offered

pytestmark = pytest.mark.usefixtures("eager_threads")


@pytest.mark.slow
@pytest.mark.parametrize("kernel", CONV_KERNELS)
@settings(max_examples=30)
@given(data=st.data(), small_caches=st.booleans(), at_end=st.booleans(), weight_layout=st.sampled_from(LAYOUTS))
def test_kernel_matches_reference(machine, kernel, data, small_caches, at_end, weight_layout):
    machine(**TINY_CACHES if small_caches else {})
    check_conv(kernel, data.draw(conv_problems(kernel)), at_end, weight_layout)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("kernel", CONV_KERNELS)
def test_other_types(machine, kernel, dtype):
    machine()
    for layout in LAYOUTS:
        check_conv(kernel, replace(awkward_conv(kernel), dtype=np.dtype(dtype), layout=layout), weight_layout=layout)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", CONV_KERNELS)
@pytest.mark.parametrize("unit", VECTOR_UNITS)
def test_every_vector_width(machine, unit, kernel):
    vector_bytes, registers = VECTOR_UNITS[unit]
    machine(vector_bytes=vector_bytes, registers=registers)
    for layout in LAYOUTS:
        check_conv(kernel, replace(awkward_conv(kernel), layout=layout))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", CONV_KERNELS)
@settings(max_examples=2, phases=[Phase.generate])
@given(seed=st.integers(0, 1000))
def test_every_offered_value_of_every_parameter(machine, kernel, seed):
    machine()
    rng, problem = np.random.default_rng(seed), awkward_conv(kernel)
    if problem.groups == 1:
        problem = replace(problem, weight_shape=(64, 70, *problem.filter_size), input_shape=(1, 70, 1, 1))
    # All depthwise kernels have one source. A small image offers only short tiles, which are quick to compile.
    size = rng.integers(9, 14, 2).tolist() if problem.groups == 1 or kernel == "depthwise_3x3" else (3, 3)
    problem = replace(problem, input_shape=(*problem.input_shape[:2], *size), layout=LAYOUTS[seed % 2])
    for spelled in offered(kernel, problem):
        check_conv(spelled, problem)


def test_parameters_reach_the_code():
    x, weight = randn(1, 70, 12, 12), randn(64, 70, 3, 3)
    lanes = host_target().lanes(x.dtype)
    plan = perflab.explain(perflab.conv2d, x, weight, kernel=f"gemm_im2col[mr=5,nr={lanes}]")
    microkernels = {routine.name for routine in plan[plan.chosen].build().routines if "microkernel" in routine.name}
    assert f"microkernel_5x{lanes}" in microkernels
    assert all(name.endswith(f"x{lanes}") for name in microkernels)
    short, long = (perflab.conv2d(x, weight, kernel=f"gemm_im2col[kc={kc}]") for kc in (64, 512))
    assert not np.array_equal(short, long)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", CONV_KERNELS)
def test_a_kernel_shows_its_task_and_microkernel(kernel, monkeypatch):
    problem = awkward_conv(kernel)
    candidate = plan_for(problem, kernel)[kernel]
    candidate.build()
    monkeypatch.setattr(compiler, "_addresses", {})
    compiled, routines = compiler.CompileLog.routines, candidate.build().routines
    assert compiler.CompileLog.routines == compiled, "the code comes from the disk"
    task, microkernel = routines[0], next(each for each in routines if each.name.startswith("microkernel"))
    assert candidate.parameters
    assert "self.grid.locate(index, 0)" in task.source()
    assert "_fma(" in microkernel.source()
    assert re.search("fmadd|fmla|mulps", microkernel.machine_code())


@pytest.mark.slow
@pytest.mark.parametrize("kernel", CONV_KERNELS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_epilogue_reads_a_residual_and_a_value_for_each_channel(machine, kernel, layout):
    machine(**TINY_CACHES)
    problem = replace(awkward_conv(kernel), layout=layout)
    inputs, shape = problem.random_inputs(), problem.output_shape
    residual, scale = guarded(channels_last(randn(*shape))), guarded(randn(1, shape[1], 1, 1))
    part = single_loop(lambda sums, a, b: np.maximum(sums + a, 0) * b, [residual.copy(), residual, scale])
    operands = tuple((SUMS, 3, 4)[each] if isinstance(each, int) else each.tobytes() for each in part.operands)
    epilogue = epilogue_of(part.graph, operands, 64)
    out = guarded(arranged(np.full(shape, np.nan, np.float32), layout))
    arrays = [*inputs, residual, np.broadcast_to(scale, shape), out]
    executable = plan_for(replace(problem, epilogue=epilogue), kernel)[kernel].build([Spec.of(a).steps for a in arrays])
    for place, packing in executable.packings.items():
        arrays[place] = packing.pack(arrays[place])
    executable.run(*arrays)
    assert_close(out, np.maximum(reference(problem, *inputs) + residual, 0) * scale)


def with_depth(problem, taps, stride):
    """The same conv on volumes of five planes."""
    (*outer, rows, columns), (*filters, down, across) = problem.input_shape, problem.weight_shape
    options = (stride, *problem.stride), ((taps // 2,) * 2, *problem.padding), (1, *problem.dilation), problem.groups
    checked = ConvOptions.checked((*filters, taps, down, across), *options)
    return ConvProblem.of(checked, (*outer, 5, rows, columns), problem.dtype, problem.layout, True)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["direct_channels", "gemm_im2col", "gemm_taps", "gemm_1x1", "winograd_f2"])
@settings(max_examples=8)
@given(data=st.data(), small_caches=st.booleans(), depth_stride=st.integers(0, 2))
def test_a_prologue_makes_the_input_but_not_its_padding(machine, kernel, data, small_caches, depth_stride):
    """From a gate for each image and channel, and a whole array. A bright spot has Winograd pack its window again."""
    vector_unit = {"vector_bytes": 32, "registers": 16} if kernel == "gemm_1x1" else {}
    machine(**TINY_CACHES if small_caches else {}, **vector_unit)
    problem = replace(data.draw(conv_problems(kernel)), layout="channels_last")
    if depth_stride:
        problem = with_depth(problem, 1 if kernel in ("gemm_taps", "gemm_1x1") else 3, depth_stride)
    (x, weight, bias), shape = problem.random_inputs(), problem.input_shape
    x[(0,) * x.ndim] = 1e4
    gate = np.broadcast_to(guarded(randn(*shape[:2], *[1] * problem.rank)), shape)
    other, residual = (guarded(channels_last(randn(*each, seed=1))) for each in (shape, problem.output_shape))

    def formula(function, places):
        part = single_loop(function, [randn(3) for _ in places])
        operands = tuple(places[each] if isinstance(each, int) else each.tobytes() for each in part.operands)
        return epilogue_of(part.graph, operands, 256)

    prologue = formula(lambda x, gate, other: x * gate + other + 1, (SUMS, 3, 4))
    planned = replace(problem, prologue=prologue, epilogue=formula(np.add, (SUMS, 5)))
    answers, quickest = [], offered(kernel, planned)[0]
    for threads in (1, 3):
        perflab.set_num_threads(threads)
        out = guarded(arranged(np.full(problem.output_shape, np.nan, np.float32), problem.layout))
        arrays = [guarded(x), weight, bias, gate, other, residual, out]
        plan = plan_for(planned, quickest)
        executable = plan[plan.chosen].build([Spec.of(array).steps for array in arrays])
        for place, packing in executable.packings.items():
            arrays[place] = packing.pack(arrays[place])
        executable.run(*arrays)
        answers.append(out)
    made = x * gate + other + 1
    terms = reference(problem, abs(made), abs(weight), abs(bias)) + abs(residual)
    assert (abs(answers[0] - reference(problem, made, weight, bias) - residual) <= 1e-4 * terms).all()
    np.testing.assert_array_equal(*answers)


@pytest.mark.parametrize("kernel", ["direct_pixels", "gemm_1x1_pixels", "depthwise_3x3", "grouped_3x3"])
def test_a_kernel_that_cannot_apply_a_prologue_says_so(kernel):
    prologue = epilogue_of(single_loop(np.negative, [randn(3)]).graph, (SUMS,), 64)
    assert "prologue" in plan_for(replace(awkward_conv(kernel), prologue=prologue))[kernel].rejected


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["direct_channels", "gemm_1x1", "winograd_f4", "depthwise_3x3"])
def test_a_residual_and_a_clamp_need_no_loop_of_their_own(machine, kernel):
    machine(**TINY_CACHES)
    problem = replace(awkward_conv(kernel), layout="channels_last", cold=True)
    inputs, adds = problem.random_inputs(), not problem.is_depthwise
    residual = guarded(channels_last(randn(*problem.output_shape)))
    residual[0, 0, 0, 0] = np.nan

    def function(sums, residual):
        return np.clip(sums + residual if adds else sums, -0.1, 0.4)

    part = single_loop(function, [residual.copy(), residual])
    operands = tuple((SUMS, 3)[each] if isinstance(each, int) else each.tobytes() for each in part.operands)
    arrays = [*inputs, residual, out := guarded(np.zeros_like(residual))]
    planned = replace(problem, epilogue=epilogue_of(part.graph, operands, 64))
    executable = plan_for(planned, kernel)[kernel].build([Spec.of(array).steps for array in arrays])
    for place, packing in executable.packings.items():
        arrays[place] = packing.pack(arrays[place])
    executable.run(*arrays)
    assert "fused" not in [routine.name for routine in executable.routines]
    np.testing.assert_allclose(out, function(reference(problem, *inputs), residual), atol=2e-5)


@pytest.mark.parametrize("packed_b", [True, False])
@pytest.mark.parametrize(("mr", "vectors", "last_lanes", "finishes"), [(3, 2, 0, False), (2, 2, 3, True)])
def test_the_microkernel_keeps_its_contract(packed_b, mr, vectors, last_lanes, finishes):
    """On small integers, whose sums are exact, and with each array ending at a guard page."""
    rng, lanes, tiles, kc, a_row, c_row = np.random.default_rng(0), 4, 2, 5, 23, 11
    nr, offsets = (vectors - 1) * lanes + (last_lanes or lanes), rng.permutation(20)
    strides = Record(offsets=offsets, a_row=a_row, c_row=c_row)
    signature = Signature("microkernel", ARGUMENTS, np.dtype(np.float32), record=type_of(strides), pinned=["a"])
    kernel = Microkernel(packed_b, mr, vectors, last_lanes > 0, lanes, False, finishes, finishes, 2 * finishes, 16)
    routine = generated(microkernel_schedule, kernel, signature)
    words = np.array([offsets.ctypes.data, a_row, c_row])
    i, j, p = np.ogrid[: tiles * mr, :nr, :kc]
    for pc, start_row in (0, 0), (7, 13):
        in_a = i * a_row + (offsets[pc + p] if packed_b else pc + p)
        in_b = (p * vectors * lanes if packed_b else offsets[pc + p]) + j
        in_start, in_c = (i * start_row + j if packed_b else i)[..., 0], (i * c_row + j)[..., 0]
        a, b, start, c = arrays = [
            guarded(rng.integers(-9, 9, at.max() + 1).astype(np.float32)) for at in (in_a, in_b, in_start, in_c)
        ]
        expected = c.copy()
        expected[in_c] = (start[in_start] if packed_b or not pc else c[in_c]) + (a[in_a] * b[in_b]).sum(-1)
        addend, bounds = guarded(rng.integers(-9, 9, in_c.shape).astype(np.float32)), np.array([-20, 30], np.float32)
        if finishes:
            expected[in_c] = np.clip(expected[in_c] + addend, *bounds)
        addresses = [array.ctypes.data for array in (words, *arrays)]
        rest = tiles, pc, kc, last_lanes, start_row, addend.ctypes.data, nr, bounds.ctypes.data, 0, 16
        ctypes.CFUNCTYPE(*[ctypes.c_int64] * 16)(int(routine))(*addresses, *rest)
        np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("operation", [CONV2D, UPSAMPLE, UPSAMPLE_BACKWARD])
@pytest.mark.shipped_rates
def test_shipped_rates_have_every_term_that_a_kernel_names(operation, threads):
    """A kernel names the same terms for any problem, and counts zero of those that do not arise."""
    rates, target = shipped_calibration().rates[threads], host_target(threads)
    problems = [*map(awkward_conv, CONV_KERNELS)] if operation is CONV2D else [*operation.awkward()]
    for kernel in operation.kernels_on("cpu"):
        (terms,) = {frozenset(kernel.work(p, target)) for p in problems if not kernel.rejects(p, target)}
        assert terms - set(rates[kernel.name]) <= ({"hand-offs"} if threads == 1 else set()), kernel.name


@pytest.mark.slow
@settings(max_examples=25)
@given(problem=conv_problems(dtype="float64"))
def test_reference_matches_scipy(problem):
    x, weight, bias = problem.random_inputs()
    padded = np.pad(x, ((0, 0), (0, 0), *problem.padding))
    dilated = np.zeros((*weight.shape[:2], *problem.span))
    dilated[:, :, :: problem.dilation[0], :: problem.dilation[1]] = weight
    expected = np.empty(problem.output_shape)
    for image, filter_ in np.ndindex(*expected.shape[:2]):
        first = filter_ // problem.filters * problem.channels
        full = correlate(padded[image, first : first + problem.channels], dilated[filter_], "valid", "fft")
        expected[image, filter_] = full[0, :: problem.stride[0], :: problem.stride[1]] + bias[filter_]
    np.testing.assert_allclose(reference(problem, x, weight, bias), expected, atol=1e-12)


def test_long_sums_stay_accurate():
    """One running float32 sum of these 18,432 equal terms would be off by 1e-4."""
    x, weight = ones(1, 2048, 4, 4), np.full((2, 2048, 3, 3), 0.1, np.float32)
    for kernel, answer in on_every_kernel(perflab.conv2d, x, weight).items():
        assert_close(answer, np.full((1, 2, 2, 2), 1843.2), kernel)


def test_float16_accumulates_in_float32():
    x, weight = ones(1, 4096, 1, 1, dtype=np.float16), ones(1, 4096, 1, 1, dtype=np.float16)
    for answer in on_every_kernel(perflab.conv2d, x, weight).values():
        assert answer.dtype == np.float16
        assert answer.item() == 4096


def test_infinity_stays_infinity():
    x = np.full((1, 128, 6, 6), np.inf, np.float32)
    for kernel, answer in on_every_kernel(perflab.conv2d, x, ones(2, 128, 3, 3)).items():
        assert np.isposinf(answer).all(), kernel


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("groups", [1, 2])
def test_non_finite_input_reaches_only_its_windows(poison, groups):
    x = randn(1, 2, 8, 8)
    x[0, 0, 4, 3] = poison
    expected = np.zeros((1, 2, 8, 8), bool)
    expected[0, : 2 // groups, 3:6, 2:5] = True
    answers = on_every_kernel(perflab.conv2d, x, ones(2, 2 // groups, 3, 3), padding=1, groups=groups)
    for kernel, answer in answers.items():
        np.testing.assert_array_equal(~np.isfinite(answer), expected, kernel)
        np.testing.assert_array_equal(answer[expected], poison, kernel)


def test_a_non_finite_input_stays_in_its_windows_at_stride_2():
    x, expected = randn(1, 2, 9, 9), np.zeros((1, 2, 4, 4), np.float32)
    x[0, 0, 2, 3], expected[0, :, :2, 1] = np.inf, np.inf
    for kernel, answer in on_every_kernel(perflab.conv2d, x, ones(2, 2, 3, 3), stride=2).items():
        np.testing.assert_array_equal(np.where(np.isfinite(answer), 0, answer), expected, kernel)


def test_no_overflow_where_the_direct_sum_has_none():
    x = np.float32(3e38) * np.sign(randn(1, 1, 8, 8))
    weight = np.zeros((1, 1, 3, 3), np.float32)
    weight[0, 0, 1, 1] = 1
    for kernel, answer in on_every_kernel(perflab.conv2d, x, weight, padding=1).items():
        assert_close(answer, x.astype(np.float64), kernel)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", CONV_KERNELS)
def test_scratch_does_not_grow_with_image_or_batch(kernel):
    for batch, *size in ((1, 400, 400), (16, 200, 200), (1, 8, 80_000), (2000, 7, 7)):
        shape = batch, awkward_conv(kernel).input_shape[1], *size
        problem = replace(awkward_conv(kernel), input_shape=shape)
        if kernel == "gemm_taps":
            problem = replace(problem, dilation=(size[0] // 2, 1), padding=((size[0] // 2,) * 2, (1, 1)))
        call, out = public_call(problem, problem.random_inputs()), np.empty(problem.output_shape, np.float32)
        assert peak_bytes(lambda: call(kernel=kernel, out=out)) < 6 << 20  # noqa: B023


def test_huge_dilation_falls_to_a_kernel_without_a_window():
    x, weight = ones(1, 2, 3, 3), ones(2, 2, 3, 3)
    plan = perflab.explain(perflab.conv2d, x, weight, padding=50_000, dilation=50_000)
    assert "scratch" in next(c.rejected for c in plan.candidates if c.name == "direct_channels")
    np.testing.assert_array_equal(perflab.conv2d(x, weight, padding=50_000, dilation=50_000), 2 * x)


WINOGRAD_FORMS = [
    ("winograd_f2", (3, 3), {}),
    ("winograd_f4", (3, 3), {}),
    ("winograd_f4", (7, 2), {"dilation": 2}),
    ("winograd_stride_2", (3, 3), {"stride": 2}),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "scale", "outlier"),
    [
        *[("float32", 1, outlier) for outlier in (1e5, 1e6, -1e9, 9.97e36)],
        ("float32", 1e-20, 1e-14),
        ("float32", 1e20, 1e26),
        ("float64", 1, 1e9),
        ("float16", 0.5, 65504),
    ],
)
def test_an_outlier_reaches_only_its_windows(dtype, scale, outlier):
    places = np.s_[0, 5, 9, 6], np.s_[0, :, 0, 0], np.s_[0, 18, -1, -1], np.s_[0, :, 4:, :11]
    for (kernel, size, options), place in product(WINOGRAD_FORMS if scale == 1 else WINOGRAD_FORMS[1:2], places):
        x, weight = randn(1, 19, 17, 18, dtype=dtype) * scale, randn(19, 19, *size, dtype=dtype) / 100
        x[place] = outlier
        problem = ConvProblem.of(
            ConvOptions.checked(weight.shape, options.get("stride", 1), 1, options.get("dilation", 1), 1),
            x.shape,
            dtype,
            "channels_first",
            False,
        )
        error = perflab.conv2d(x, weight, padding=1, kernel=kernel, **options) - reference(problem, x, weight, None)
        assert (abs(error) <= TOLERANCES[dtype] * reference(problem, abs(x), abs(weight), None)).all(), (kernel, place)


@pytest.mark.parametrize("channels", [1, 3, 64])
def test_the_error_is_bounded_by_the_size_of_the_terms(channels):
    """A filter of zero mean on inputs far from zero: the result is a thousandth of the terms that it is made of."""
    x, weight = randn(1, channels, 20, 20) + 1000, randn(16, channels, 3, 3)
    weight -= weight.mean((1, 2, 3), keepdims=True)
    problem = ConvProblem.of(ConvOptions.checked(weight.shape, 1, 0, 1, 1), x.shape, "float32", "channels_first", False)
    expected, terms = reference(problem, x, weight, None), reference(problem, abs(x), abs(weight), None)
    for kernel, answer in on_every_kernel(perflab.conv2d, x, weight).items():
        assert (abs(answer - expected) <= 2e-6 * terms).all(), kernel


@pytest.mark.parametrize("kernel", ["gemm_im2col", "direct_channels"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_taps_that_would_share_a_cache_set_lie_apart(machine, kernel, layout):
    machine()
    for weight, x in ((10, 128, 3, 2), (1, 256, 7, 6)), ((6, 64, 2, 2, 3), (1, 128, 3, 4, 7)):
        problem = ConvProblem.of(ConvOptions.checked(weight, 2, 1, 1, 2), x, "float32", layout, False)
        check_conv(kernel, problem, weight_layout=layout)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(
    ("weight", "x", "stride", "is_banded"),
    [((37, 1, 3, 3, 3), (1, 1, 4, 8, 32), 1, True), ((5, 2, 3, 3), (2, 2, 9, 125), 2, False)],
)
def test_a_short_sum_writes_its_rows_in_place(machine, weight, x, stride, is_banded, at_end):
    machine()
    problem = ConvProblem.of(ConvOptions.checked(weight, stride, 1, 1, 1), x, "float32", "channels_first", True)
    candidate = plan_for(problem, "direct_pixels")["direct_pixels"]
    assert (candidate.parameters["band"].value < weight[0]) == is_banded
    kernel, _, target = candidate.subject
    design = kernel.code(problem, target, [spec.steps for spec in (*problem.inputs, *problem.outputs)], {})
    design.plan()
    assert design.runs.by_rows
    assert not design.results.box.copier
    check_conv("direct_pixels", problem, at_end)
