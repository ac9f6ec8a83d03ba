"""What the tests of the operations' kernels share: problems to draw, and the check of a conv."""

from dataclasses import replace

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

import perflab
from perflab.core.layout import LAYOUTS, arranged
from perflab.core.operation import OPERATIONS
from perflab.core.problem import Spec
from perflab.ops.conv.op import CONV2D
from perflab.ops.conv.problem import ConvOptions, ConvProblem
from perflab.ops.conv.transposed import TransposedOptions, TransposedProblem
from perflab.ops.upsample.problem import UpsampleProblem
from perflab.runtime.planner import plan_for
from tests.helpers import assert_close, guarded, public_call

CONV_KERNELS = [kernel.name for kernel in CONV2D.kernels_on("cpu")]
OTHER_CONVS = "conv1d", "conv3d", "conv_transpose2d", "conv_transpose3d"


@st.composite
def conv_problems(draw, kernel="", dtype="float32", dilates=True):
    """Problems that `kernel` can run, whose axes all differ."""

    def pair(least, most):
        return draw(st.integers(least, most)), draw(st.integers(least, most))

    size, stride, dilation, padding = pair(1, 5), pair(1, 3), pair(1, 3), (pair(0, 3), pair(0, 3))
    groups, channels, filters = draw(st.integers(1, 3)), draw(st.integers(1, 37)), draw(st.integers(1, 70))
    batch = draw(st.integers(1, 2))
    if kernel == "winograd_stride_2":
        size, stride, dilation, channels, batch = (3, 3), (2, 2), (1, 1), channels + 1, draw(st.integers(1, 7))
    elif kernel.startswith("winograd"):
        sizes = [
            (3, 3),
            (3, 3),
            (size[0] + 2, size[1] + 1),
            *[(1, size[1] + 2), (size[0] + 2, 1)] * kernel.endswith("4"),
        ]
        size, stride, channels = draw(st.sampled_from(sizes)), (1, 1), channels + (groups > 1)
        dilation, batch = draw(st.sampled_from([(1, 1), dilation])), draw(st.integers(1, 7))
    elif kernel.startswith("grouped"):
        groups, channels, step = (
            draw(st.sampled_from([2, 8, 11, 32])),
            draw(st.sampled_from([2, 4])),
            draw(st.integers(1, 2)),
        )
        size, stride, dilation, filters = (3, 3), (step, step), dilation if step == 1 else (1, 1), channels
        padding = draw(st.sampled_from([padding, [pair(0, d) for d in dilation]]))
    elif kernel == "gemm_taps":
        size, groups, dilation = (size[0] + 2, size[1]), 1, (draw(st.integers(12, 20)), draw(st.integers(1, 14)))
        padding = (dilation[0] * (size[0] // 2 + 1), dilation[0] * (size[0] // 2)), (0, dilation[1] * (size[1] - 1))
    elif kernel.startswith("gemm_1x1"):
        size, padding, channels = (1, 1), ((0, 0), (0, 0)), draw(st.sampled_from([channels, 300]))
    elif kernel.startswith("depthwise"):
        groups, channels, filters = draw(st.sampled_from([2, 16, 19, 48, 211])), 1, draw(st.integers(1, 2))
        if kernel != "depthwise_generic":
            side, step = int(kernel[10]), draw(st.integers(1, 2))
            dilation = draw(st.sampled_from([(1, 1), dilation])) if step == 1 and dilates else (1, 1)
            size, stride, filters = (side, side), (step, step), 1
            padding = draw(st.sampled_from([padding, [pair(0, side // 2 * d) for d in dilation]]))
    image = [
        max(d * (k - 1) + 1 - sum(pads), 1) + draw(st.integers(0, 30))
        for k, d, pads in zip(size, dilation, padding, strict=True)
    ]
    options = ConvOptions.checked((groups * filters, channels, *size), stride, padding, dilation, groups)
    shape = batch, groups * channels, *image
    return ConvProblem.of(options, shape, dtype, draw(st.sampled_from(LAYOUTS)), draw(st.booleans()))


def check_conv(kernel, problem, at_end=True, weight_layout="channels_first"):
    """Against guard pages, into an output full of NaN, and with the same bits on one thread and on three."""
    x, weight, bias = problem.random_inputs()
    inputs = [guarded(array, at_end) for array in (x, arranged(weight, weight_layout), bias)]
    expected, call = OPERATIONS[problem.operation].reference(problem, *inputs), public_call(problem, inputs)
    answers = []
    for threads in (1, 3):
        perflab.set_num_threads(threads)
        out = guarded(arranged(np.full(expected.shape, np.nan, problem.dtype), problem.layout), at_end)
        answers.append(call(kernel=kernel, out=out))
    assert_close(answers[0], expected, f"{kernel} on {problem}", floor=0.1)
    np.testing.assert_array_equal(*answers)
    np.testing.assert_array_equal(inputs[0], x)


def awkward_conv(kernel):
    side = 1 if "1x1" in kernel else int(kernel[10]) if kernel[:9] == "depthwise" and kernel[10].isdigit() else 3
    groups, width = (19, 1) if kernel.startswith("depthwise") else (11, 2) if kernel.startswith("grouped") else (1, 19)
    stride, dilation = 1 + kernel.endswith("stride_2"), 5 if kernel == "gemm_taps" else 1
    options = ConvOptions.checked((groups * width, width, side, side), stride, side // 2 * dilation, dilation, groups)
    return ConvProblem.of(options, (2, groups * width, 13, 14), "float32", "channels_last", False)


@st.composite
def other_conv_problems(draw, name):
    rank = int(name[-2])

    def each(least, most):
        return [draw(st.integers(least, most)) for _ in range(rank)]

    size, stride, dilation, padding = each(1, 4), each(1, 3), each(1, 3), list(zip(each(0, 3), each(0, 3), strict=True))
    groups, channels, filters = draw(st.sampled_from([(1, 5, 7), (3, 2, 3), (3, 1, 1)]))
    shape, layout = (draw(st.integers(1, 2)), groups * channels, *each(1, 7)), draw(st.sampled_from(LAYOUTS))
    try:
        if "transpose" not in name:
            options = ConvOptions.checked((groups * filters, channels, *size), stride, padding, dilation, groups)
            return ConvProblem.of(options, shape, "float32", layout, draw(st.booleans()))
        extra = [draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation, strict=True)]
        options = TransposedOptions.checked((shape[1], filters, *size), stride, padding, extra, groups, dilation)
        return TransposedProblem.of(options, shape, "float32", layout)
    except perflab.InputError:
        assume(False)


@st.composite
def upsample_problems(draw, kernel="", dtype="float32"):
    along_channels = kernel.endswith("channels")
    sides = [draw(st.integers(1, most)) for most in (7, 40, 40)]
    sides[1] += along_channels
    align_corners, scales = draw(st.booleans()), [draw(st.floats(1 / side + 1e-9, 3.3)) for side in sides]
    if kernel.endswith("2x"):
        align_corners, scales[2] = False, 2.0
    scales[1] = max(scales[1], 1.0) if along_channels and kernel.startswith("gather") else scales[1]
    shape = draw(st.integers(1, 2)), draw(st.sampled_from([1, 2, 5, 19])), *sides
    layout = "channels_last" if along_channels else draw(st.sampled_from(LAYOUTS))
    problem = UpsampleProblem.forward_of(
        Spec.dense(shape, np.dtype(dtype), layout), None, scales, align_corners, draw(st.booleans())
    )
    return replace(problem, backward=kernel.startswith("gather"), layout=layout)


def offered(kernel, problem):
    """The kernel's name with each value of each parameter, beside the microkernel that is quickest to compile."""
    parameters = plan_for(problem, kernel)[kernel].parameters
    assert parameters
    smallest = {name: parameters[name].values[0] for name in ("mr", "nr") if name in parameters}
    settings = (smallest | {name: value} for name, parameter in parameters.items() for value in parameter.values)
    return [f"{kernel}[{','.join(f'{name}={value}' for name, value in each.items())}]" for each in settings]
