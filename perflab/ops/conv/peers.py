"""The same conv in PyTorch and in ONNX Runtime."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from perflab.core.operation import Peer
from perflab.ops.conv.problem import ConvProblem
from perflab.ops.conv.transposed import TransposedProblem
from perflab.runtime.peers import in_torch, installed
from perflab.runtime.state import get_num_threads

AnyConv = ConvProblem | TransposedProblem


def peers(problem: AnyConv, inputs: Sequence[Any], cleanup: ExitStack) -> dict[str, Peer]:
    found = in_torch(inputs, cleanup, partial(_torch_call, problem))
    if (
        isinstance(inputs[0], np.ndarray)
        and problem.dtype == np.float32
        and installed("onnxruntime")
        and installed("onnx")
    ):
        found["onnxruntime"] = _onnxruntime_peer(problem, inputs)
    return found


def _torch_call(problem: AnyConv, torch: Any, x: Any, weight: Any, bias: Any) -> Callable[[], Any]:
    before, after = zip(*problem.padding, strict=True)
    options = {name: getattr(problem, name) for name in ("stride", "dilation", "groups")}
    if transposed := isinstance(problem, TransposedProblem):
        options["output_padding"] = problem.output_padding
    conv = partial(getattr(torch, problem.operation), weight=weight, bias=bias, **options)
    if before == after:
        return partial(conv, x, padding=before)
    pad, sides = torch.nn.functional.pad, [side for pair in reversed(problem.padding) for side in pair]
    return (lambda: pad(conv(x), [-side for side in sides])) if transposed else lambda: conv(pad(x, sides))


def _onnxruntime_peer(problem: AnyConv, inputs: Sequence[np.ndarray]) -> Peer:
    """ONNX has only channels-first, so this peer gets its input in that order."""
    onnx, runtime = installed("onnx"), installed("onnxruntime")
    x, weight, bias = map(np.ascontiguousarray, inputs)
    before, after = zip(*problem.padding, strict=True)
    attributes = f"strides = {list(problem.stride)}, dilations = {list(problem.dilation)}, group = {problem.groups}"
    if transposed := isinstance(problem, TransposedProblem):
        attributes += f", output_padding = {list(problem.output_padding)}"
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 19]>
        layer (float{list(x.shape)} x) => (float{list(problem.output_shape)} y) {{
            y = Conv{"Transpose" * transposed} <{attributes}, pads = {[*before, *after]}> (x, weight, bias)
        }}
    """)
    model.graph.initializer.extend(
        [onnx.numpy_helper.from_array(weight, "weight"), onnx.numpy_helper.from_array(bias, "bias")]
    )
    options = runtime.SessionOptions()
    options.intra_op_num_threads = get_num_threads()
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return Peer(lambda: session.run(None, {"x": x})[0], pool=session)
