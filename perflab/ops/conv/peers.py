"""The same conv in PyTorch and in ONNX Runtime."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from perflab.core.operation import Peer
from perflab.ops.conv.problem import ConvProblem
from perflab.ops.peers import in_torch, installed
from perflab.runtime.state import get_num_threads


def peers(problem: ConvProblem, inputs: Sequence[Any], cleanup: ExitStack) -> dict[str, Peer]:
    found = in_torch(inputs, cleanup, partial(_torch_call, problem))
    if (
        isinstance(inputs[0], np.ndarray)
        and problem.dtype == np.float32
        and installed("onnxruntime")
        and installed("onnx")
    ):
        found["onnxruntime"] = _onnxruntime_peer(problem, inputs)
    return found


def _torch_call(problem: ConvProblem, torch: Any, x: Any, weight: Any, bias: Any) -> Callable[[], Any]:
    (top, bottom), (left, right) = problem.padding
    conv = partial(
        torch.conv2d, weight=weight, bias=bias, stride=problem.stride, dilation=problem.dilation, groups=problem.groups
    )
    if (top, left) == (bottom, right):
        return partial(conv, x, padding=(top, left))
    return lambda: conv(torch.nn.functional.pad(x, (left, right, top, bottom)))


def _onnxruntime_peer(problem: ConvProblem, inputs: Sequence[np.ndarray]) -> Peer:
    """ONNX has only channels-first, so this peer gets its input in that order."""
    onnx, runtime = installed("onnx"), installed("onnxruntime")
    x, weight, bias = map(np.ascontiguousarray, inputs)
    (top, bottom), (left, right) = problem.padding
    attributes = f"strides = {list(problem.stride)}, dilations = {list(problem.dilation)}, group = {problem.groups}"
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 19]>
        layer (float{list(x.shape)} x) => (float{list(problem.output_shape)} y) {{
            y = Conv <{attributes}, pads = {[top, left, bottom, right]}> (x, weight, bias)
        }}
    """)
    model.graph.initializer.extend(
        [onnx.numpy_helper.from_array(weight, "weight"), onnx.numpy_helper.from_array(bias, "bias")]
    )
    options = runtime.SessionOptions()
    options.intra_op_num_threads = get_num_threads()
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return Peer(lambda: session.run(None, {"x": x})[0], pool=session)
