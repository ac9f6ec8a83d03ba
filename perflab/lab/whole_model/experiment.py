"""A whole forward pass in perflab and in the installed peers, and each step's time inside it. This loads torch."""

import copy
import io
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils._pytree import tree_leaves

from perflab.core.layout import Shape
from perflab.measure.timeit.call import check_function, timeit
from perflab.measure.timing import Effort, wait_for_idle
from perflab.runtime.peers import installed
from perflab.runtime.state import get_num_threads
from perflab.torch.optimized import Optimized, optimize

# Against torch in float32, whose own rounding grows from layer to layer.
TOLERANCE = 1e-3
OPERATORS = "conv", "norm", "upsample", "pool", "cat"
# From an input tensor to the model's output.
Engine = Callable[[Any], Any]


def time_engines(module: Any, optimized: Optimized, x: Any, effort: Effort) -> pd.DataFrame:
    """A row for each engine, with its `seconds` or else a `note` on why it has none. torch gives the right answer."""
    engines, notes = {"perflab": _giving_leaves(optimized)}, {}
    with _on_our_threads():
        reference = _giving_leaves(module)
        for name, make in _peers(module, x).items():
            try:
                engine = _giving_leaves(make())
                check_function(name, engine, x, reference=reference, rtol=TOLERANCE)
            except Exception as error:
                notes[name] = str(error).strip().partition("\n")[0][:200]
            else:
                engines[name] = engine
        results = timeit(engines, x, reference=reference, rtol=TOLERANCE, effort=effort).results
    rows = [(row.contender, row.seconds, "") for row in results.itertuples()]
    rows += [(name, np.nan, note) for name, note in notes.items()]
    return pd.DataFrame(rows, columns=["engine", "seconds", "note"])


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
        check_function("perflab", _giving_leaves(optimized), x, reference=_giving_leaves(module), rtol=TOLERANCE)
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


def _giving_leaves(engine: Engine) -> Engine:
    """The engines put the same arrays in different containers."""
    return lambda x: [leaf for leaf in tree_leaves(engine(x)) if hasattr(leaf, "shape")]


def _peers(module: Any, x: Any) -> dict[str, Callable[[], Engine]]:
    """A function that makes each, and raises if it cannot."""

    def in_channels_last() -> Engine:
        layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
        converted, own_x = copy.deepcopy(module).to(memory_format=layout), x.clone(memory_format=layout)
        return lambda _: converted(own_x)

    @cache
    def as_onnx() -> bytes:
        _library("onnx")
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, (x.clone(),), file := io.BytesIO(), input_names=["x"], dynamo=False)
        return file.getvalue()

    return {
        "torch": lambda: module,
        **({"torch, channels-last": in_channels_last} if x.ndim in (4, 5) else {}),
        "onnxruntime": lambda: _in_onnxruntime(_library("onnxruntime"), as_onnx()),
        "openvino": lambda: _in_openvino(_library("openvino"), as_onnx()),
    }


def _library(name: str) -> Any:
    # Importing OpenVINO would otherwise send a report of its use.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    if not (library := installed(name)):
        raise ImportError(f"{name} is not installed")
    return library


def _in_onnxruntime(runtime: Any, graph: bytes) -> Engine:
    options = runtime.SessionOptions()
    options.intra_op_num_threads = get_num_threads()
    session = runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x.numpy()})


def _in_openvino(openvino: Any, graph: bytes) -> Engine:
    """Left alone it would compute in bfloat16 where it can, and pin its threads."""
    core, settings = openvino.Core(), {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": get_num_threads()}
    settings |= {"ENABLE_CPU_PINNING": False, "ENABLE_HYPER_THREADING": True}
    request = core.compile_model(core.read_model(graph), "CPU", settings).create_infer_request()
    return lambda x: request.infer([x.numpy()], share_inputs=True, share_outputs=True).to_tuple()
