"""Other libraries on the same problems. Each joins a benchmark only if it is installed."""

import contextlib
import importlib
import warnings
from collections.abc import Iterator, Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from perflab.bench.timing import Call
from perflab.core.kernel import Problem
from perflab.ops.conv.problem import ConvProblem
from perflab.ops.upsample.problem import UpsampleProblem


@cache
def installed(name: str) -> Any:
    if find_spec(name) is None:
        return None
    try:
        return importlib.import_module(name)
    except Exception as error:
        warnings.warn(f"{name} is installed but does not import, so it is left out: {error}", stacklevel=2)
        return None


@contextlib.contextmanager
def peer_calls(problem: Problem, inputs: Sequence[np.ndarray], threads: int) -> Iterator[dict[str, Call]]:
    """Calls by peer, on `threads` threads. Float16 has none: on a CPU they emulate it, or lack it."""
    calls: dict[str, Call] = {}
    with contextlib.ExitStack() as cleanup:
        if problem.dtype != np.float16 and (torch := installed("torch")):
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
            calls["torch"] = _torch_call(torch, problem, [torch.from_numpy(array) for array in inputs])
        if (
            isinstance(problem, ConvProblem)
            and problem.dtype == np.float32
            and installed("onnxruntime")
            and installed("onnx")
        ):
            calls["onnxruntime"] = _onnxruntime_conv(problem, inputs, threads)
        yield calls


@contextlib.contextmanager
def gpu_peer_calls(problem: Problem, inputs: Sequence[Any]) -> Iterator[dict[str, Call]]:
    """PyTorch on the same CuPy arrays. cuDNN may try its algorithms, but not TF32, which is not float32."""
    torch = installed("torch")
    if not (torch and torch.cuda.is_available()):
        yield {}
        return
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        yield {"torch": _torch_call(torch, problem, [torch.from_dlpack(array) for array in inputs])}


def _torch_call(torch: Any, problem: Problem, tensors: list[Any]) -> Call:
    functional = torch.nn.functional
    if isinstance(problem, UpsampleProblem):
        arguments = problem.align_corners, *(problem.scale_factor or ())
        if problem.backward:
            return partial(
                torch.ops.aten.upsample_trilinear3d_backward, *tensors, problem.size, problem.input_shape, *arguments
            )
        return partial(torch.ops.aten.upsample_trilinear3d, *tensors, problem.size, *arguments)
    assert isinstance(problem, ConvProblem)
    (top, bottom), (left, right) = problem.padding
    x, weight, bias = tensors
    conv = partial(
        functional.conv2d,
        weight=weight,
        bias=bias,
        stride=problem.stride,
        dilation=problem.dilation,
        groups=problem.groups,
    )
    if (top, left) == (bottom, right):
        return partial(conv, x, padding=(top, left))
    return lambda: conv(functional.pad(x, (left, right, top, bottom)))


def _onnxruntime_conv(problem: ConvProblem, inputs: Sequence[np.ndarray], threads: int) -> Call:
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
    options.intra_op_num_threads = threads
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x})[0]
