"""A source's layers, before they are given a type and a layout."""

from typing import NamedTuple

from perflab.ops.reading import Shapes

MAX_LAYERS = 10_000


class Found(NamedTuple):
    """A model's layer has its shapes, or else the reason that perflab cannot represent it."""

    name: str
    layer: Shapes | str


class Entry(NamedTuple):
    """`frames` is how many images of the layer's batch come from one item of the model's."""

    place: str
    name: str
    repeats: int
    shapes: Shapes
    frames: int = 1
