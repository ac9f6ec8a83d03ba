"""A 1x1 convolution is a matrix product already.

Its rows and columns, and even its images, are relabelled as one long row of pixels wherever the strides
allow, so that no tile stops at the end of a row. The product itself is that of the general kernels.
"""

from dataclasses import replace

from perflab.core.layout import Shape
from perflab.ops.conv.cpu.direct_pixels import DirectPixels
from perflab.ops.conv.cpu.gemm_im2col import Im2col
from perflab.ops.conv.cpu.setting import Setting, conv_kernel
from perflab.ops.conv.problem import ConvProblem


def flattened(setting: Setting) -> Setting:
    problem = setting.problem
    batch, _, height, width = problem.output_shape
    image, channel, row, column = setting.strides.x
    x, out = [image, channel, row * problem.stride[0], column * problem.stride[1]], list(setting.strides.out)
    shape = [batch, problem.input_shape[1], height, width]
    for axis in (2, 0):
        if shape[3] == 1:
            x[3], out[3] = x[axis], out[axis]
        if shape[axis] and all(strides[axis] == shape[3] * strides[3] or shape[3] == 1 for strides in (x, out)):
            shape[axis], shape[3] = 1, shape[3] * shape[axis]
        elif shape[axis] > 1:
            break
    flat_shape: Shape = tuple(shape)
    strides = setting.strides._replace(x=tuple(x), out=tuple(out))
    return Setting(replace(problem, input_shape=flat_shape, stride=(1, 1)), setting.target, strides)


def rejects(problem: ConvProblem) -> str | None:
    if problem.filter_size != (1, 1):
        return "needs a 1x1 filter"
    return "needs no padding" if problem.is_padded else None


KERNELS = (
    conv_kernel(
        "gemm_1x1",
        "1x1 as a matrix product, vectors along output channels",
        lambda setting: Im2col(flattened(setting), in_place=True),
        rejects,
    ),
    conv_kernel(
        "gemm_1x1_pixels",
        "1x1 as a matrix product, vectors along pixels",
        lambda setting: DirectPixels(flattened(setting)),
        rejects,
    ),
)
