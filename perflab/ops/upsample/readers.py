"""Trilinear resizes, from a table, an ONNX file or a torch module."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from perflab.core.layout import Layout, Shape
from perflab.core.problem import Problem
from perflab.core.table_row import Row
from perflab.ops.reading import OnnxOperator, OnnxReader, Readers, TableReader, TorchReader, check_sizes
from perflab.ops.upsample.problem import UpsampleProblem

_NEEDS = "channels", "depth", "height", "width", "out_depth", "out_height", "out_width"
_SPELLINGS = {
    "channels": "channels",
    "align_corners": "aligncorners",
    **{f"out_{axis}": f"out(put)?({axis}|{axis[0]})" for axis in ("depth", "height", "width")},
}


class Resize(NamedTuple):
    input_shape: Shape
    size: Shape
    align_corners: bool

    def with_batch(self, batch: int) -> "Resize":
        return self._replace(input_shape=(batch, *self.input_shape[1:]))

    def cells(self) -> dict[str, int]:
        lengths = dict(zip(_NEEDS, (*self.input_shape[1:], *self.size), strict=True))
        return lengths | {"align_corners": int(self.align_corners)}

    def problems(self, layout: Layout, dtype: np.dtype) -> Iterator[tuple[str, Problem]]:
        check_sizes(self.input_shape, (*self.input_shape[:2], *self.size))
        options = self.input_shape, self.size, None, self.align_corners, dtype, layout
        yield " forward", UpsampleProblem(False, *options)
        yield " backward", UpsampleProblem(True, *options)


def _from_row(row: Row) -> Resize:
    numbers = tuple(map(row.integer, _NEEDS))
    return Resize((row.integer("batch", 1), *numbers[:4]), numbers[4:], row.flag("align_corners"))


def _coordinates(attributes: Mapping[str, Any]) -> bytes:
    return attributes.get("coordinate_transformation_mode", b"half_pixel")


def _obstacle(attributes: Mapping[str, Any]) -> str:
    mode, coordinates = attributes.get("mode", b"nearest"), _coordinates(attributes)
    if mode != b"linear" or coordinates not in (b"half_pixel", b"pytorch_half_pixel", b"align_corners"):
        return f"a {mode.decode()} {coordinates.decode()} resize"
    return "an antialiased resize" if attributes.get("antialias") else ""


def _from_onnx(attributes: Mapping[str, Any], x: Shape, output: Shape) -> Resize | str:
    if len(x) != 5 or x[:2] != output[:2]:
        return f"a linear resize of {x} to {output}"
    return Resize(x, output[2:], _coordinates(attributes) == b"align_corners")


def _from_torch(arguments: Sequence[Any], result: Any) -> Resize:
    x, _, align_corners = arguments[:3]
    return Resize(tuple(x.shape), tuple(result.shape[2:]), align_corners)


READERS = Readers(
    table=TableReader(
        plural="Resizes",
        needs=_NEEDS,
        options=("align_corners",),
        spellings=_SPELLINGS,
        layer_of=_from_row,
        marker="out_depth",
    ),
    onnx=OnnxReader(
        operators={"Resize": OnnxOperator(inputs=1, outputs=1, layer_of=_from_onnx, obstacle=_obstacle)},
        related="Resize|Upsample",
    ),
    torch=TorchReader(operators={"upsample_trilinear3d": _from_torch}, related="upsample"),
)
