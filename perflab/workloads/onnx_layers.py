"""Finds the conv and trilinear layers of an ONNX file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perflab.core.errors import WorkloadError
from perflab.core.layout import Shape, ceil_divide
from perflab.workloads.shapes import Conv, Found, Resize, found_conv


def layers_of_onnx(path: Path) -> list[Found]:
    """Only shapes are read, so weights kept in other files need not be there. A symbolic batch counts as 1."""
    try:
        import onnx
        import onnx.inliner
    except ImportError:
        raise WorkloadError(f"reading {path} needs the onnx package: pip install onnx") from None
    try:
        model = onnx.inliner.inline_local_functions(onnx.load(path, load_external_data=False))
        for value in model.graph.input:
            for first in value.type.tensor_type.shape.dim[:1]:
                first.dim_value = max(first.dim_value, 1)
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except Exception as error:
        raise WorkloadError(f"{path} is not a readable ONNX model: {error}") from None

    shapes = {
        v.name: tuple(d.dim_value for d in v.type.tensor_type.shape.dim)
        for v in (*graph.input, *graph.value_info, *graph.output)
    }
    shapes |= {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    found: list[Found] = []
    for node, nested in _nodes(graph, nested=False):
        if "Conv" in node.op_type or node.op_type in ("Resize", "Upsample"):
            attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
            try:
                layer = "it is inside a branch or loop" if nested else _onnx_layer(node, attributes, shapes)
            except ValueError as error:
                layer = str(error)
            found.append((node.name or node.output[0], layer))
    return found


def _nodes(graph: Any, nested: bool) -> Iterator[tuple[Any, bool]]:
    for node in graph.node:
        yield node, nested
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _nodes(attribute.g, nested=True)


def _onnx_layer(node: Any, attributes: dict[str, Any], shapes: dict[str, Shape]) -> Conv | Resize | str:
    if node.op_type not in ("Conv", "Resize"):
        return f"the operator {node.op_type}"
    x, other = (
        shapes.get(name, ()) for name in (node.input[0], node.input[1] if node.op_type == "Conv" else node.output[0])
    )
    if not (x and other and min(x + other) > 0):
        return "its sizes are not fixed in the file; export with a fixed image size"
    if node.op_type == "Resize":
        mode, corners = (
            attributes.get("mode", b"nearest"),
            attributes.get("coordinate_transformation_mode", b"half_pixel"),
        )
        plain = corners in (b"half_pixel", b"pytorch_half_pixel", b"align_corners") and not attributes.get("antialias")
        if len(x) == 5 and x[:2] == other[:2] and mode == b"linear" and plain:
            return Resize(x, other[2:], corners == b"align_corners")
        return f"a {mode.decode()} {corners.decode()} resize of shape {x}"

    axes = len(x) - 2
    stride, dilation = (attributes.get(name, [1] * axes) for name in ("strides", "dilations"))
    flat, automatic = attributes.get("pads", [0] * 2 * axes), attributes.get("auto_pad", b"NOTSET")
    pads = list(zip(flat[:axes], flat[axes:], strict=True))
    if automatic.startswith(b"SAME"):
        geometry = zip(x[2:], other[2:], stride, dilation, strict=True)
        totals = [max((ceil_divide(n, s) - 1) * s + d * (k - 1) + 1 - n, 0) for n, k, s, d in geometry]
        pads = [(t // 2, t - t // 2) if automatic == b"SAME_UPPER" else (t - t // 2, t // 2) for t in totals]
    return found_conv(x, other, stride, pads, dilation, attributes.get("group", 1))
