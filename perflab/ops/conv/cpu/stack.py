"""The depth of a conv. Each output plane is a 2D conv of the input planes under the filter, stacked as channels.

A batch of images is one volume too, under a filter that is one plane deep. So the kernels have one set of loops.
"""

from perflab.backends.cpu.records import Record, compiled
from perflab.core.layout import Shape
from perflab.ops.conv.problem import ConvProblem


def inside(start: int, stride: int, outputs: int, length: int) -> Shape:
    """The first of the outputs whose input, at `start + output * stride`, is in the image; and how many there are."""
    first = max(-(start // stride), 0)
    return first, max(min(outputs, -((start - length) // stride)) - first, 0)


class Stack(Record):
    """There are so many `volumes`, each of `length` input planes. A `front` is the plane under the first tap."""

    def __init__(self, problem: ConvProblem) -> None:
        self.volumes, self.length, self.taps, self.stride, self.dilation = 1, problem.input_shape[0], 1, 1, 1
        self.padding, self.is_flat = 0, True
        if problem.rank == 3:
            (self.volumes, _, self.length), (self.padding, back) = problem.input_shape[:3], problem.padding[0]
            self.taps, self.stride, self.dilation = problem.filter_size[0], problem.stride[0], problem.dilation[0]
            self.is_flat = (self.taps, self.padding, back) == (1, 0, 0)

    @compiled
    def taps_inside(self, front: int) -> Shape:
        return inside(front, self.dilation, self.taps, self.length)

    @compiled
    def window(self, outputs: int) -> int:
        """The planes from the first that so many outputs see to the last."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @compiled
    def is_seen(self, plane: int, outputs: int) -> bool:
        """Of that window. A stride or a dilation may pass over some."""
        seen = False
        for tap in range(self.taps):
            ahead = plane - tap * self.dilation
            seen |= 0 <= ahead < outputs * self.stride and ahead % self.stride == 0
        return seen
