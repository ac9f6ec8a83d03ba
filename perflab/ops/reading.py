"""How an operation's layers are read from a table, an ONNX file and a torch module.

An operation's folder says so in a `readers.py` that defines `READERS`. `perflab.workloads` finds it there. A reader of
a model gives a layer's `Shapes`, or else a text that says why perflab cannot represent it.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from perflab.core.layout import Layout, Shape
from perflab.core.problem import Problem
from perflab.core.table_row import Row

# Beyond this, a size is far more likely a slip than a layer.
MAX_ELEMENTS = 1 << 36


class Shapes(Protocol):
    """A layer without its type and layout, whichever source it came from. Equal ones are merged."""

    @property
    def input_shape(self) -> Shape: ...

    def with_batch(self, batch: int) -> "Shapes": ...

    def cells(self) -> dict[str, int]:
        """Its row of a table, less the name, the batch and the count."""

    def problems(self, layout: Layout, dtype: np.dtype) -> Iterator[tuple[str, Problem]]:
        """Each with what to add to the layer's name. Shapes that make no problem raise `ValueError`."""


class TableReader(NamedTuple):
    """A table that has the columns that it `needs` may hold its layers, which messages call by their `plural`.

    `options` are the further columns that it saves, and `shorthands` those that stand for several. `spellings` has a
    pattern for each column's heading, as letters and digits in lower case. In a table that would suit several
    operations, a row is its own if the `marker` cell is filled in.
    """

    plural: str
    needs: tuple[str, ...]
    options: tuple[str, ...]
    spellings: Mapping[str, str]
    layer_of: Callable[[Row], Shapes]
    shorthands: tuple[str, ...] = ()
    marker: str = ""


class OnnxOperator(NamedTuple):
    """`layer_of` takes a node's attributes, and the shapes of so many of its first `inputs` and `outputs`.

    `obstacle` takes the attributes alone, and gives any reason that no shapes could make the node a layer.
    """

    inputs: int
    outputs: int
    layer_of: Callable[..., Shapes | str]
    obstacle: Callable[[Mapping[str, Any]], str] = lambda attributes: ""


class OnnxReader(NamedTuple):
    """Any other operator whose name has the pattern `related` is reported as skipped."""

    operators: Mapping[str, OnnxOperator]
    related: str


class TorchReader(NamedTuple):
    """Each of the `operators` takes the arguments and the result of ATen's operator of that name.

    Any other whose name has the pattern `related` is reported as skipped. One that `is_composite` is first taken
    apart, if torch can do that.
    """

    operators: Mapping[str, Callable[[Any, Any], Shapes | str]]
    related: str
    is_composite: Callable[[str], bool] = lambda name: False


class Readers(NamedTuple):
    table: TableReader
    onnx: OnnxReader
    torch: TorchReader


def check_sizes(*shapes: Shape) -> None:
    for shape in shapes:
        if math.prod(shape) > MAX_ELEMENTS:
            raise ValueError(f"an array of shape {shape} is beyond the limit of 2**36 elements")
