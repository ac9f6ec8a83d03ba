"""Where Winograd's squares lie along one axis, for any filter length and dilation.

A filter longer than three taps is cut into pieces of three, the last filled up with zeros. Each piece sees the input
shifted, and counts as further channels of one product. Under a dilation of d, outputs that are d apart form a plain
conv of their own, so d squares interleave.
"""

from typing import NamedTuple

from perflab.backends.cpu.compiler import inlined
from perflab.core.layout import ceil_divide
from perflab.ops.conv.cpu.winograd_transforms import Transforms


class Axis(NamedTuple):
    """`run` outputs are covered by `dilation` interleaved squares. A square's inputs reach `reach` from its origin."""

    pieces: int
    dilation: int
    run: int
    reach: int

    @staticmethod
    def of(transforms: Transforms, taps: int, dilation: int) -> "Axis":
        pieces, dilation = ceil_divide(taps, transforms.taps), dilation if taps > 1 else 1
        reach = (transforms.points + (pieces - 1) * transforms.taps - 1) * dilation + 1
        return Axis(pieces, dilation, transforms.side * dilation, reach)

    def window(self, outputs: int, stride: int) -> int:
        return origin_of(self, squares_in(self, outputs) - 1) * stride + self.reach


def squares_in(axis: Axis, outputs: int) -> int:
    return outputs // axis.run * axis.dilation + min(outputs % axis.run, axis.dilation)


def origin_of(axis: Axis, square: int) -> int:
    return square // axis.dilation * axis.run + square % axis.dilation


count_squares, find_origin = (inlined(function, at_numba_level=True) for function in (squares_in, origin_of))
