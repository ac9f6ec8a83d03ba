"""A 1x1 convolution is a GEMM already.

Its rows and columns, and even its images, are relabelled as one long row of pixels wherever the strides allow, so
that no microkernel stops at the end of a row. The blocks and loops are those of the general kernels.
"""

from dataclasses import replace

from perflab.backends.cpu.design import Rejected
from perflab.ops.conv.cpu.convolution import Convolution
from perflab.ops.conv.cpu.direct_pixels import DirectPixels
from perflab.ops.conv.cpu.gemm_im2col import Im2col


def flatten(design: Convolution) -> None:
    problem, (x, weight, bias, *others) = design.problem, design.strides
    if design.given.taps > 1:
        raise Rejected("needs a 1x1 filter")
    if design.given.is_padded:
        raise Rejected("needs no padding")
    arrays = [[x[0], x[1], x[2] * problem.stride[0], x[3] * problem.stride[1]], *map(list, others)]
    shape = [*problem.input_shape[:2], *problem.output_shape[2:]]
    for axis in (2, 0):
        for strides in arrays if shape[3] == 1 else ():
            strides[3] = strides[axis]
        if shape[axis] and all(strides[axis] == shape[3] * strides[3] for strides in arrays):
            shape[axis], shape[3] = 1, shape[3] * shape[axis]
        elif shape[axis] > 1:
            break
    design.problem = replace(problem, input_shape=tuple(shape), stride=(1, 1))
    design.strides = [arrays[0], weight, bias, *arrays[1:]]


class AlongChannels(Im2col):
    def plan(self) -> None:
        flatten(self)
        super().plan()


class AlongPixels(DirectPixels):
    def plan(self) -> None:
        flatten(self)
        super().plan()


KERNELS = (
    AlongChannels.kernel("gemm_1x1", "1x1 as a matrix product, vectors along output channels"),
    AlongPixels.kernel("gemm_1x1_pixels", "1x1 as a matrix product, vectors along pixels"),
)
