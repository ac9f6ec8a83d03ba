"""The shapes of a layer, whichever source they came from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from perflab.core.layout import Shape
from perflab.ops.conv.problem import ConvOptions
from perflab.ops.conv.transposed import TransposedOptions

MAX_LAYERS = 10_000


class Conv(NamedTuple):
    input_shape: Shape
    options: ConvOptions | TransposedOptions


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
    x: Shape, weight: Shape, stride: Sequence[int], pads: Sequence[Any], dilation: Sequence[int], groups: int,
    output_padding: Sequence[int] | None = None,
) -> Conv | str:  # fmt: skip
    """It is transposed if it has `output_padding`."""
    if len(x) == 3:  # along one axis: an image one row high
        image, filters = ((*shape[:2], 1, shape[2]) for shape in (x, weight))
        extra = output_padding and (0, *output_padding)
        return found_conv(image, filters, (1, *stride), (0, *pads), (1, *dilation), groups, extra)
    if len(x) > 5:
        return f"a convolution over {len(x) - 2} axes"
    if output_padding is None:
        return Conv(x, ConvOptions.checked(weight, stride, pads, dilation, groups))
    return Conv(x, TransposedOptions.checked(weight, stride, pads, output_padding, groups, dilation))
