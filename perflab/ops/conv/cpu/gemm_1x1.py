"""A 1x1 convolution is a GEMM already.

Its rows and columns, and even its images, are relabelled as one long row of pixels wherever the strides allow, so
that no microkernel stops at the end of a row. The blocks and loops are those of the general kernels.
"""

from dataclasses import replace

from perflab.backends.cpu.design import Rejected
from perflab.ops.conv.cpu.convolution import Arrays, Convolution
from perflab.ops.conv.cpu.direct_pixels import DirectPixels
from perflab.ops.conv.cpu.gemm_im2col import Im2col
from perflab.ops.conv.problem import ConvProblem


def flattened(design: Convolution) -> tuple[ConvProblem, Arrays]:
    problem, given = design.problem, design.arrays
    if design.given.taps > 1:
        raise Rejected("needs a 1x1 filter")
    if design.given.is_padded:
        raise Rejected("needs no padding")
    stride_y, stride_x = problem.stride
    inputs = [
        each._replace(row=each.row * stride_y, column=each.column * stride_x) for each in (given.x, *given.beside_x)
    ]
    arrays = [*inputs, *given.operands, given.out]
    planes, _, rows, columns = problem.output_shape
    lengths = {"row": rows, "plane": planes}
    for axis, length in lengths.items():
        if columns == 1:
            arrays = [array._replace(column=getattr(array, axis)) for array in arrays]
        if length and all(getattr(array, axis) == columns * array.column for array in arrays):
            lengths[axis] = 1
            columns *= length
        elif length > 1:
            break
    shape = lengths["plane"], problem.input_shape[1], lengths["row"], columns
    (x, *beside_x), (*operands, out) = arrays[: len(inputs)], arrays[len(inputs) :]
    return replace(problem, input_shape=shape, stride=(1, 1)), Arrays(x, given.x_plane, beside_x, operands, out)


class AlongChannels(Im2col):
    def plan(self) -> None:
        self.problem, self.arrays = flattened(self)
        super().plan()


class AlongPixels(DirectPixels):
    def plan(self) -> None:
        self.problem, self.arrays = flattened(self)
        super().plan()


KERNELS = (
    AlongChannels.kernel("gemm_1x1", "1x1 as a matrix product, vectors along output channels"),
    AlongPixels.kernel("gemm_1x1_pixels", "1x1 as a matrix product, vectors along pixels"),
)
