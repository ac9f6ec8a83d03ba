"""The plan of a call to a fused function."""

import html
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from perflab.api import fused_on_gpu
from perflab.api.arrays import is_tensor, tensor_view
from perflab.api.fuse import FusedFunction
from perflab.api.fused_call import FusedCall
from perflab.api.gpu_arrays import is_on_gpu
from perflab.backends.cpu.traffic import summed
from perflab.backends.cuda import device
from perflab.backends.cuda.work import HOST, host_work
from perflab.core.target import Gpu
from perflab.dispatch.plan import Candidate, Plan
from perflab.dispatch.rates import costs as priced
from perflab.dispatch.rates import gpu_rates
from perflab.fusion.gpu_loop import GpuLoop
from perflab.fusion.recorder import is_plain_array
from perflab.fusion.trace import Refusal, trace
from perflab.runtime.state import get_num_threads, own_calibration


@dataclass(frozen=True, repr=False)
class FusionPlan(Plan):
    """`chosen` is what the next call would run: "numpy" or "fused". `status` says why."""

    status: str
    graph: str = ""
    source: str = ""
    unfused_bytes: int = 0
    fused_bytes: int = 0
    guards: tuple[str, ...] = ()

    def _details(self) -> str:
        if not self.graph:
            return self.status
        moved = f"Bytes moved: {self.unfused_bytes:,} unfused, {self.fused_bytes:,} fused"
        sections = {"Guards": "\n".join(self.guards), "Graph": self.graph, "Source": self.source}
        return "\n\n".join([f"{self.status}\n{moved}", *(f"{name}:\n{text}" for name, text in sections.items())])

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n\n{self._details()}"

    def _repr_html_(self) -> str:
        return f"{super()._repr_html_()}<pre><code>{html.escape(self._details())}</code></pre>"


def plan_fused(function: FusedFunction, /, *args: Any, out: Any = None, **kwargs: Any) -> FusionPlan:
    """Traces the function, so any side effects of its own do happen."""
    if any(map(is_on_gpu, (*args, *kwargs.values()))):
        return _plan_on_gpu(function, fused_on_gpu.gpu_views([*args, *kwargs.values()]), tuple(kwargs), out)
    values = [tensor_view("an argument", v) if is_tensor(v) else v for v in (*args, *kwargs.values())]
    heading: tuple[Any, int, str] = _described(function, values), get_num_threads(), "round figures"
    reads = function.current_reads()
    traced = function.switch_refusal() or trace(function.__wrapped__, values, tuple(kwargs))
    if isinstance(traced, Refusal):
        return FusionPlan(*heading, "numpy", _candidates({}, {}, traced.reason), f"Falls back: {traced.reason}.")

    call, executor = FusedCall(traced, values, function.is_reusable(values)), function.executor
    loops, _ = call.prepared(values, out)
    obstacle, debt = executor.obstacle(loops), executor.debt(loops)
    chosen, status = "fused", "Compiles on the next call." if executor.missing(loops) else "Compiled."
    if obstacle:
        chosen, status = "numpy", f"Falls back: {obstacle}."
    elif not (call.reusable or executor.strict) and call.saving <= 0:
        chosen, status = "numpy", "Stays in NumPy: tracing each call would cost more than fusing saves."
    elif debt > 0:
        calls = f"after about {debt / call.saving:,.0f} more calls" if call.saving > 0 else "only on larger arrays"
        chosen, status = "numpy", f"Profiling: compiling will pay {calls}."

    tracing = {} if call.reusable else {"tracing": sum(loop.costs.saving for loop in loops) - call.saving}
    numpy, fused = summed(*(loop.costs.numpy for loop in loops)), summed(*(loop.costs.fused for loop in loops), tracing)
    guards = [
        f"{name}: {dtype}, {motion}"
        for loop in loops
        for (name, dtype), motion in zip(loop.variant.buffers.items(), loop.variant.motions, strict=True)
    ]
    if call.reusable:
        guards += [f"unchanged: {guard.label}" for guard in reads.guards]
    else:
        guards.append(f"traced on every call, because of {reads.volatile or 'a mutable argument or array'}")
    return FusionPlan(
        *heading,
        chosen,
        _candidates(numpy, fused, obstacle),
        status,
        "\n".join(str(part.graph) for part in traced.parts),
        "\n".join(loop.variant.source() for loop in loops),
        sum(loop.costs.unfused_bytes for loop in loops),
        sum(loop.costs.fused_bytes for loop in loops),
        tuple(guards),
    )


def fused_gpu_costs(loop: GpuLoop, gpu: Gpu, uploads: list[int], downloads: list[int]) -> tuple[dict[str, float], str]:
    """Seconds by term, and where the rates come from."""
    rates, source = gpu_rates(own_calibration(), gpu, ["cuda_fused"])
    return priced(loop.work(gpu), rates["cuda_fused"]) | priced(host_work(uploads, downloads), rates[HOST]), source


def _plan_on_gpu(function: FusedFunction, views: list[Any], keywords: tuple[str, ...], out: Any) -> FusionPlan:
    values = fused_on_gpu.stand_ins(views)
    heading = _described(function, values), get_num_threads()
    traced = function.switch_refusal() or trace(function.__wrapped__, values, keywords)
    if isinstance(traced, Refusal):
        candidates = _candidates({}, {}, traced.reason, "cuda")
        return FusionPlan(*heading, "no rates", "numpy", candidates, f"Falls back to CuPy: {traced.reason}.")
    loops, _ = fused_on_gpu.prepared(traced, views, out)
    costs = [fused_gpu_costs(loop, device.current().gpu, [], []) for loop in loops]
    obstacle = next(filter(None, (function.executor.gpu_failures.get(loop.variant) for loop in loops)), None)
    return FusionPlan(
        *heading,
        costs[0][1],
        "numpy" if obstacle else "fused",
        _candidates({}, summed(*(terms for terms, _ in costs)), obstacle, "cuda"),
        f"Falls back to CuPy: {obstacle}." if obstacle else "On a GPU it compiles at the first call.",
        "\n".join(str(part.graph) for part in traced.parts),
        "\n".join(loop.variant.text() for loop in loops),
        sum(loop.costs.unfused_bytes for loop in loops),
        sum(loop.costs.fused_bytes for loop in loops),
        tuple(f"{name}: {motion}" for loop in loops for name, motion in loop.variant.arrays.items()),
    )


def _described(function: FusedFunction, values: list[Any]) -> str:
    described = [f"{v.dtype}{list(v.shape)}" if is_plain_array(v) else type(v).__name__ for v in values]
    return f"{function.name}({', '.join(described)})"


def _candidates(
    numpy: Mapping[str, float], fused: Mapping[str, float], rejected: str | None, place: str = "cpu"
) -> tuple[Candidate, ...]:
    """A function that cannot be traced has no predicted time in NumPy either."""
    both = [
        Candidate(
            "numpy",
            "the function as written",
            sum(numpy.values()) if numpy else float("nan"),
            MappingProxyType(numpy),
            None,
            place,
        ),
        Candidate(
            "fused",
            "one compiled loop",
            float("inf") if rejected else sum(fused.values()),
            MappingProxyType(fused),
            rejected,
            place,
        ),
    ]
    return tuple(sorted(both, key=lambda candidate: candidate.seconds))
