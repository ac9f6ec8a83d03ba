"""The plan of a call to a fused function."""

import html
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from perflab.api.arrays import is_tensor, tensor_view
from perflab.api.fuse import FusedFunction
from perflab.api.fused_call import FusedCall
from perflab.api.planner import get_num_threads
from perflab.backends.cpu.traffic import summed
from perflab.dispatch.plan import Candidate, Plan
from perflab.fusion.recorder import is_plain_array
from perflab.fusion.trace import Refusal, trace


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
    values = [tensor_view("an argument", v) if is_tensor(v) else v for v in (*args, *kwargs.values())]
    described = [f"{v.dtype}{list(v.shape)}" if is_plain_array(v) else type(v).__name__ for v in values]
    heading: tuple[Any, int, str] = f"{function.name}({', '.join(described)})", get_num_threads(), "round figures"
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


def _candidates(numpy: Mapping[str, float], fused: Mapping[str, float], rejected: str | None) -> tuple[Candidate, ...]:
    """A function that cannot be traced has no predicted time in NumPy either."""
    both = [
        Candidate(
            "numpy",
            "the function as written",
            sum(numpy.values()) if numpy else float("nan"),
            MappingProxyType(numpy),
            None,
        ),
        Candidate(
            "fused",
            "one compiled loop",
            float("inf") if rejected else sum(fused.values()),
            MappingProxyType(fused),
            rejected,
        ),
    ]
    return tuple(sorted(both, key=lambda candidate: candidate.seconds))
