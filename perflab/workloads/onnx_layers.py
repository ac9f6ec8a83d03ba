"""Finds the layers of an ONNX file that some operation can read."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perflab.core.errors import WorkloadError
from perflab.core.layout import Shape
from perflab.ops.reading import OnnxOperator, Shapes
from perflab.workloads.entries import Found
from perflab.workloads.operations import all_readers

MAX_BYTES = 2 << 30  # protobuf's own limit
# A longer constant is a weight: no shape depends on its values.
MAX_CONSTANT_ELEMENTS = 1024


def layers_of_onnx(path: Path) -> tuple[list[Shape], list[Found]]:
    """The shapes of its inputs, and its layers. A symbolic batch counts as 1."""
    try:
        import onnx
        import onnx.inliner
    except ImportError:
        raise WorkloadError(f"reading {path} needs the onnx package: pip install onnx") from None
    if path.stat().st_size > MAX_BYTES:
        raise WorkloadError(f"{path} is larger than {MAX_BYTES >> 30} GiB, which no ONNX file can be")
    try:
        model = onnx.load(path, load_external_data=False)
        inputs = _drop_weights(model.graph, path.parent)
        model = onnx.shape_inference.infer_shapes(onnx.inliner.inline_local_functions(model), data_prop=True)
        # A function of another opset must be converted, which needs the types just found, and may not be possible.
        with contextlib.suppress(Exception):
            model = onnx.inliner.inline_local_functions(model, convert_version=True)
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except Exception as error:
        raise WorkloadError(f"{path} is not a readable ONNX model: {error}") from None

    shapes = {value.name: _shape(value) for value in (*graph.input, *graph.value_info, *graph.output)}
    shapes |= {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    nodes = list(_layer_nodes(graph.node, {(f.domain, f.name): f for f in model.functions}))
    tensors = {name for node, obstacle in nodes if not obstacle for name in _sized_by(node)}
    cause = "they depend on the values of the input or of absent weights"
    if unknown := [name for name in tensors if not _is_fixed(shapes.get(name, ()))]:
        try:
            shapes |= _folded_shapes(model, unknown)
        except ImportError:
            cause = "working them out needs ONNX Runtime: pip install onnxruntime"
        except Exception as error:
            cause = f"ONNX Runtime could not work them out: {error}"
    if free := [name for name in inputs if min(shapes[name], default=1) < 1]:
        cause = f"those of the input {free[0]!r} are free; export with a fixed image size"

    found: list[Found] = []
    for node, obstacle in nodes:
        try:
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute if not obstacle}
            layer = obstacle or _layer(node, attributes, shapes) or f"its sizes are not fixed in the file: {cause}"
        except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
            layer = f"it is malformed: {error}"
        found.append(Found(node.name or "".join(node.output[:1]), layer))
    return [shapes[name] for name in inputs], found


def _drop_weights(graph: Any, folder: Path) -> list[str]:
    """Makes inputs of the weights, so that only their shapes are needed. Returns the names of the true inputs."""
    import onnx

    stored = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in stored]
    for value in inputs:
        for first in value.type.tensor_type.shape.dim[:1]:
            first.dim_value = max(first.dim_value, 1)
    constants, weights = [], []
    for tensor in graph.initializer:
        small = math.prod(tensor.dims) <= MAX_CONSTANT_ELEMENTS
        if small and tensor.data_location:
            with contextlib.suppress(Exception):
                onnx.external_data_helper.load_external_data_for_tensor(tensor, str(folder))
                tensor.ClearField("data_location")
        if small and not tensor.data_location:
            constants.append(tensor)
        else:
            weights.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    graph.ClearField("input")
    graph.ClearField("initializer")
    graph.input.extend(inputs + weights)
    graph.initializer.extend(constants)
    return [value.name for value in inputs]


def _folded_shapes(model: Any, names: list[str]) -> dict[str, Shape]:
    """Exporters compute pads and slices in the graph. A session folds them on loading, and then knows its outputs."""
    import onnxruntime

    for name in set(names) - {value.name for value in model.graph.output}:
        model.graph.output.add(name=name)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    outputs = [value for value in session.get_outputs() if value.name in names]
    return {value.name: tuple(n if isinstance(n, int) else 0 for n in value.shape) for value in outputs}


def _layer_nodes(nodes: Any, functions: dict[tuple[str, str], Any], obstacle: str = "") -> Iterator[tuple[Any, str]]:
    """Each node of or like an operation's, with the reason, if there is one, that no shapes could make it a layer."""
    for node in nodes:
        if function := functions.get((node.domain, node.op_type)):
            others = {key: other for key, other in functions.items() if other is not function}
            inside = f"it is inside the function {function.name}, whose opset could not be converted to the model's"
            yield from _layer_nodes(function.node, others, obstacle or inside)
        elif node.op_type in _operators() and node.domain in ("", "ai.onnx"):
            yield node, obstacle
        elif any(re.search(readers.onnx.related, node.op_type) for readers in all_readers()):
            yield node, "the operator " + f"{node.domain}.{node.op_type}".lstrip(".")
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from _layer_nodes(graph.node, functions, "it is inside a branch or loop")


def _shape(value: Any) -> Shape:
    return tuple(axis.dim_value for axis in value.type.tensor_type.shape.dim)


def _is_fixed(shape: Shape) -> bool:
    return min(shape, default=0) > 0


def _operators() -> dict[str, OnnxOperator]:
    return {name: operator for readers in all_readers() for name, operator in readers.onnx.operators.items()}


def _sized_by(node: Any) -> list[str]:
    operator = _operators()[node.op_type]
    return node.input[: operator.inputs] + node.output[: operator.outputs]


def _layer(node: Any, attributes: dict[str, Any], shapes: dict[str, Shape]) -> Shapes | str | None:
    """None if its shapes are not known."""
    operator, own = _operators()[node.op_type], [shapes.get(name, ()) for name in _sized_by(node)]
    if len(own) < operator.inputs + operator.outputs:
        raise ValueError("it lacks an input or an output")
    if obstacle := operator.obstacle(attributes):
        return obstacle
    return operator.layer_of(attributes, *own) if all(map(_is_fixed, own)) else None
