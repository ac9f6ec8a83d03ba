"""Convs and transposed convs, from a table, an ONNX file or a torch module."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from perflab.core.errors import InputError, WorkloadError
from perflab.core.layout import Layout, Shape, ceil_divide
from perflab.core.problem import Problem
from perflab.core.table_row import Row, parts_of, whole_number
from perflab.ops.conv.problem import ConvOptions, ConvProblem
from perflab.ops.conv.transposed import TransposedOptions, TransposedProblem
from perflab.ops.reading import OnnxOperator, OnnxReader, Readers, TableReader, TorchReader, check_sizes

# Beyond this, a size is far more likely a slip than a layer.
MAX_FILTER_SIDE = 4096

# For each axis: the column of its length, its two ends, and what a heading may call it.
_LENGTHS = {"d": "depth", "h": "height", "w": "width"}
_SIDES = {"d": ("front", "back"), "h": ("top", "bottom"), "w": ("left", "right")}
_AXES = {"d": "(d|depth|z)", "h": "(h|height|y)", "w": "(w|width|x)"}
_STEMS = {
    "kernel": "(k|ksize|(kernel|filter)(size|shape)?)",
    "stride": "strides?",
    "pad": "pad(ding)?s?",
    "dilation": "dilation(s|rate)?",
    "output_pad": "out(put)?pad(ding)?s?",
}
_SPELLINGS = {
    "groups": "groups?|groupcount",
    "in_channels": "in(put)?(channels?|ch|c)|(channels|c)in",
    "out_channels": "out(put)?(channels?|ch|c)|(channels|c)out|filters",
    "transposed": "(is)?transposed?",
    "pads": "pads",
    **{stem.replace("pad", "padding"): words for stem, words in _STEMS.items()},
    **{f"{stem}_{axis}": words + ends for stem, words in _STEMS.items() for axis, ends in _AXES.items()},
    **{f"pad_{side}": _STEMS["pad"] + side for sides in _SIDES.values() for side in sides},
}
_OPTIONS = (
    *("stride_h", "stride_w", "pad_h", "pad_w", "dilation_h", "dilation_w", "pad_bottom", "pad_right", "groups"),
    *("kernel_d", "stride_d", "pad_d", "dilation_d", "pad_back"),
    *("transposed", "output_pad_d", "output_pad_h", "output_pad_w"),
)
# The columns whose cells may hold so many numbers for each axis. `pads` has ONNX's order: the starts, then the ends.
_PER_AXIS = {"kernel": 1, "stride": 1, "dilation": 1, "padding": 1, "output_padding": 1, "pads": 2}
_IN_TORCH = "conv(?!ert)"


class Conv(NamedTuple):
    input_shape: Shape
    options: ConvOptions | TransposedOptions

    @staticmethod
    def of(
        x: Shape,
        weight: Shape,
        stride: Sequence[int],
        pads: Sequence[Any],
        dilation: Sequence[int],
        groups: int,
        output_padding: Sequence[int] | None,
    ) -> "Conv":
        """It is transposed if it has `output_padding`. Along one axis, it is a conv of an image one row high."""
        if len(x) == 3:
            image, filters = ((*shape[:2], 1, shape[2]) for shape in (x, weight))
            extra = output_padding and (0, *output_padding)
            return Conv.of(image, filters, (1, *stride), (0, *pads), (1, *dilation), groups, extra)
        if output_padding is None:
            return Conv(x, ConvOptions.checked(weight, stride, pads, dilation, groups))
        return Conv(x, TransposedOptions.checked(weight, stride, pads, output_padding, groups, dilation))

    def with_batch(self, batch: int) -> "Conv":
        return self._replace(input_shape=(batch, *self.input_shape[1:]))

    def cells(self) -> dict[str, int]:
        options = self.options
        _, channels, *size = self.input_shape
        cells = {"in_channels": channels, "out_channels": options.weight_shape[0], "groups": options.groups}
        by_axis = {"kernel": options.weight_shape[2:], "stride": options.stride, "dilation": options.dilation}
        if isinstance(options, TransposedOptions):
            cells |= {"out_channels": options.weight_shape[1] * options.groups, "transposed": 1}
            by_axis["output_pad"] = options.output_padding
        for place, axis in enumerate("dhw"[-options.rank :]):
            cells[_LENGTHS[axis]] = size[place]
            cells[f"pad_{axis}"], cells[f"pad_{_SIDES[axis][1]}"] = options.padding[place]
            cells |= {f"{stem}_{axis}": each[place] for stem, each in by_axis.items()}
        return cells

    def problems(self, layout: Layout, dtype: np.dtype) -> Iterator[tuple[str, Problem]]:
        problem: ConvProblem | TransposedProblem
        if isinstance(self.options, TransposedOptions):
            problem = TransposedProblem.of(self.options, self.input_shape, dtype, layout)
        else:
            problem = ConvProblem.of(self.options, self.input_shape, dtype, layout, prepared=True)
        if max(size := problem.weight_shape[2:]) > MAX_FILTER_SIDE:
            raise ValueError(f"a filter of {size} is beyond the limit of {MAX_FILTER_SIDE} a side")
        check_sizes(problem.input_shape, problem.weight_shape, problem.output_shape)
        yield "", problem


def _from_row(row: Row) -> Conv:
    axes = "dhw" if _is_volume(row) else "hw"
    row = replace(row, axes=len(axes), per_axis=_PER_AXIS)

    def each(stem: str, whole: str, default: int | None, least: int = 1) -> list[int]:
        return [row.first_given([f"{stem}_{axis}", whole], i, default, least) for i, axis in enumerate(axes)]

    def pad(i: int, axis: str, end: int) -> int:
        columns = [f"pad_{_SIDES[axis][end]}", f"pad_{axis}", "padding", "pads"]
        return row.first_given(columns, i + end * len(axes), 0, least=0)

    channels = row.integer("in_channels")
    size = [row.integer(_LENGTHS[axis]) for axis in axes]
    filters, groups, transposed = row.integer("out_channels"), row.integer("groups", 1), row.flag("transposed")
    for column, count in (("in_channels", channels), ("out_channels", filters)):
        if count % groups:
            raise row.fault("groups", f"{groups} does not divide {column}={count}")
    first, second = (channels, filters) if transposed else (filters, channels)
    weight_shape = first, second // groups, *each("kernel", "kernel", None)
    stride, dilation = each("stride", "stride", 1), each("dilation", "dilation", 1)
    pads = [(pad(i, axis, 0), pad(i, axis, 1)) for i, axis in enumerate(axes)]
    extra = each("output_pad", "output_padding", 0, least=0) if transposed else None
    input_shape = row.integer("batch", 1), channels, *size
    try:
        return Conv.of(input_shape, weight_shape, stride, pads, dilation, groups, extra)
    except InputError as error:
        raise WorkloadError(f"{row.place}: {error}") from None


def _is_volume(row: Row) -> bool:
    """Beside a filter that is plainly flat, a depth may be any other number, such as the network's."""
    given = {name for name, text in row.cells.items() if text}
    if "kernel_d" in given or len(parts_of(row.cells.get("kernel", ""))) == 3:
        return True
    has_one_side = "kernel" in given and not given & {"kernel_h", "kernel_w"} and whole_number(row.cells["kernel"])
    return "depth" in given and bool(has_one_side)


def _from_onnx(attributes: Mapping[str, Any], x: Shape, weight: Shape, transposed: bool) -> Conv | str:
    axes = len(x) - 2
    stride, dilation = (attributes.get(name, [1] * axes) for name in ("strides", "dilations"))
    flat, automatic = attributes.get("pads", [0] * 2 * axes), attributes.get("auto_pad", b"NOTSET")
    pads = list(zip(flat[:axes], flat[axes:], strict=True))
    geometry = [(n, s, d * (k - 1) + 1) for n, k, s, d in zip(x[2:], weight[2:], stride, dilation, strict=True)]
    extra = attributes.get("output_padding", [0] * axes) if transposed else None
    if automatic.startswith(b"SAME") or "output_shape" in attributes:
        totals = [max((ceil_divide(n, s) - 1) * s + span - n, 0) for n, s, span in geometry]
        if extra is not None:
            size = attributes.get("output_shape", [n * s for n, s, _ in geometry])[-axes:]
            surplus = [(n - 1) * s + span - wanted for (n, s, span), wanted in zip(geometry, size, strict=True)]
            extra = [max(given, -each) for given, each in zip(extra, surplus, strict=True)]
            totals = [given + each for given, each in zip(extra, surplus, strict=True)]
        pads = [(t // 2, t - t // 2) if automatic == b"SAME_UPPER" else (t - t // 2, t // 2) for t in totals]
    return _too_many_axes(x) or Conv.of(x, weight, stride, pads, dilation, attributes.get("group", 1), extra)


def _from_torch(arguments: Sequence[Any], result: Any) -> Conv | str:
    x, weight, _, stride, padding, dilation, transposed, extra, groups = arguments[:9]
    options = stride, padding, dilation, groups, extra if transposed else None
    return _too_many_axes(x.shape) or Conv.of(tuple(x.shape), tuple(weight.shape), *options)


def _too_many_axes(x: Shape) -> str:
    return f"a convolution over {len(x) - 2} axes" if len(x) > 5 else ""


READERS = Readers(
    table=TableReader(
        plural="Convs",
        needs=("in_channels", "height", "width", "out_channels", "kernel_h", "kernel_w"),
        options=_OPTIONS,
        spellings=_SPELLINGS,
        layer_of=_from_row,
        shorthands=("stride", "padding", "dilation"),
    ),
    onnx=OnnxReader(
        operators={
            "Conv": OnnxOperator(inputs=2, outputs=0, layer_of=partial(_from_onnx, transposed=False)),
            "ConvTranspose": OnnxOperator(inputs=2, outputs=0, layer_of=partial(_from_onnx, transposed=True)),
        },
        related="Conv(?!ert)",
    ),
    torch=TorchReader(
        operators={"convolution": _from_torch, "_convolution": _from_torch},
        related=_IN_TORCH,
        is_composite=lambda name: name != "_convolution" and re.search(_IN_TORCH, name) is not None,
    ),
)
