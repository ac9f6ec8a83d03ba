"""A whole forward pass in perflab and in the installed peers, and each step's time inside it. This loads torch."""

import copy
import io
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils._pytree import tree_leaves

from perflab.core.layout import Shape
from perflab.measure.checking import check_answer
from perflab.measure.timing import Call, Effort, best, time_calls, wait_for_idle
from perflab.runtime.peers import installed
from perflab.runtime.state import get_num_threads
from perflab.torch.optimized import Optimized, optimize

# Against torch in float32, whose own rounding grows from layer to layer.
TOLERANCE = 1e-3
OPERATORS = "conv", "norm", "upsample", "pool", "cat"


def time_engines(module: Any, optimized: Optimized, x: Any, effort: Effort) -> pd.DataFrame:
    """A row for each engine, with its `seconds` or else a `note` on why it has none. Answers are checked first."""
    with _on_our_threads():
        expected = _numbers(module(x.clone()))
        calls: dict[str, Call] = {"perflab": partial(optimized.__call__, x)}
        check_answer("perflab", _numbers(calls["perflab"]()), expected, TOLERANCE)
        notes = {}
        for name, make in _peers(module, x).items():
            try:
                check_answer(name, _numbers((call := make())()), expected, TOLERANCE)
                calls[name] = call
            except Exception as error:
                notes[name] = str(error).strip().partition("\n")[0][:200]
        samples = time_calls(calls, effort, pool_of=lambda name: name)
    rows = [(name, best(rounds), "") for name, rounds in samples.items()]
    return pd.DataFrame(
        [*rows, *((name, np.nan, note) for name, note in notes.items())], columns=["engine", "seconds", "note"]
    )


def time_steps(optimized: Optimized, x: Any, effort: Effort) -> pd.DataFrame:
    """Each step's least time over whole passes, so it finds the caches as the step before left them.

    Layers that run in bands take turns too quickly to be timed apart, and share a row.
    """
    runners = optimized.timed_runners(x)
    with torch.no_grad():
        passes = [[timed for run in runners for timed in run()] for _ in range(effort.rounds + 1)]
    rows = [
        (
            steps[0].name,
            " + ".join(step.kernel or "torch" for step in steps),
            sum(step.seconds for step in steps) if steps[0].kernel else np.nan,
            min(each[place][1] for each in passes),
            " | ".join(" + ".join(step.fused) for step in steps),
            steps[0].bands,
            "" if steps[0].kernel else steps[0].reason,
        )
        for place, (steps, _) in enumerate(passes[0])
    ]
    return pd.DataFrame(rows, columns=["step", "kernel", "predicted", "seconds", "fused", "bands", "reason"])


def time_by_operator(module: Any, shape: Shape, effort: Effort) -> pd.DataFrame:
    """Seconds in one pass for each of `OPERATORS`, in perflab and in torch. torch's come from its profiler."""
    x, optimized = torch.randn(shape, generator=torch.Generator().manual_seed(0)), optimize(module, progress=False)

    def totals(steps: Iterable[tuple[str, float]]) -> pd.Series:
        kinds = [(next((k for k in OPERATORS if k in name), "the rest"), seconds) for name, seconds in steps]
        return pd.DataFrame(kinds).groupby(0)[1].sum().reindex([*OPERATORS, "the rest"], fill_value=0.0)

    def profiled() -> pd.Series:
        with torch.autograd.profiler.profile() as profile:
            module(x)
        return totals((e.name, e.cpu_time_total / 1e6) for e in profile.function_events if not e.cpu_parent)

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with _on_our_threads():
        check_answer("perflab", _numbers(optimized(x)), _numbers(module(x)), TOLERANCE)
        wait_for_idle()
        ours = time_steps(optimized, x, effort)
        wait_for_idle()
        theirs = pd.DataFrame([profiled() for _ in range(min(effort.rounds, 5))]).min()
    return pd.DataFrame({"perflab": totals(zip(ours.fused, ours.seconds, strict=True)), "torch": theirs})


@contextmanager
def _on_our_threads() -> Iterator[None]:
    """torch gets as many threads as perflab has."""
    with ExitStack() as cleanup, torch.no_grad():
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(get_num_threads())
        yield


def _numbers(result: Any) -> np.ndarray:
    arrays = [leaf for leaf in tree_leaves(result) if hasattr(leaf, "shape")]
    return np.concatenate([torch.as_tensor(array).double().numpy().ravel() for array in arrays])


def _peers(module: Any, x: Any) -> dict[str, Callable[[], Call]]:
    def in_channels_last() -> Call:
        layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
        return partial(copy.deepcopy(module).to(memory_format=layout), x.to(memory_format=layout))

    @cache
    def as_onnx() -> bytes:
        _library("onnx")
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, (x,), file := io.BytesIO(), input_names=["x"], dynamo=False)
        return file.getvalue()

    return {
        "torch": lambda: partial(module, x),
        **({"torch, channels-last": in_channels_last} if x.ndim in (4, 5) else {}),
        "onnxruntime": lambda: _in_onnxruntime(_library("onnxruntime"), as_onnx(), x.numpy()),
        "openvino": lambda: _in_openvino(_library("openvino"), as_onnx(), x.numpy()),
    }


def _library(name: str) -> Any:
    # Importing OpenVINO would otherwise send a report of its use.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    if not (library := installed(name)):
        raise ImportError(f"{name} is not installed")
    return library


def _in_onnxruntime(runtime: Any, graph: bytes, x: np.ndarray) -> Call:
    options = runtime.SessionOptions()
    options.intra_op_num_threads = get_num_threads()
    return partial(runtime.InferenceSession(graph, options, ["CPUExecutionProvider"]).run, None, {"x": x})


def _in_openvino(openvino: Any, graph: bytes, x: np.ndarray) -> Call:
    """Left alone it would compute in bfloat16 where it can, and pin its threads."""
    core, settings = openvino.Core(), {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": get_num_threads()}
    settings |= {"ENABLE_CPU_PINNING": False, "ENABLE_HYPER_THREADING": True}
    request = core.compile_model(core.read_model(graph), "CPU", settings).create_infer_request()
    return lambda: request.infer([x], share_inputs=True, share_outputs=True).to_tuple()
