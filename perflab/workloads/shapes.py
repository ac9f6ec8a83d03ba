"""The shapes of a layer, whichever source they came from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from perflab.core.layout import Shape
from perflab.ops.conv.problem import ConvOptions

MAX_LAYERS = 10_000


class Conv(NamedTuple):
    input_shape: Shape
    options: ConvOptions


class Resize(NamedTuple):
    input_shape: Shape
    size: Shape
    align_corners: bool


class Entry(NamedTuple):
    """`frames` is how many images of the layer's batch come from one item of the model's."""

    place: str
    name: str
    repeats: int
    shapes: Conv | Resize
    frames: int = 1


# A layer's name, and its shapes or else the reason that perflab cannot represent it.
Found = tuple[str, Conv | Resize | str]


def found_conv(
    x: Shape, weight: Shape, stride: Sequence[int], pads: Sequence[Any], dilation: Sequence[int], groups: int
) -> Conv | str:
    if len(x) == 3:  # along one axis: an image one row high
        return found_conv(
            (*x[:2], 1, x[2]), (*weight[:2], 1, weight[2]), (1, *stride), (0, *pads), (1, *dilation), groups
        )
    if len(x) != 4:
        return f"a convolution over {len(x) - 2} axes"
    return Conv(x, ConvOptions.checked(weight, tuple(stride), tuple(pads), tuple(dilation), groups))
