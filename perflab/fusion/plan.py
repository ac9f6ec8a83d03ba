"""The plan of a call to a fused function."""

from __future__ import annotations

import html
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from perflab.backends.cpu.traffic import summed
from perflab.core.kernel import Executable
from perflab.dispatch.plan import Candidate, Plan
from perflab.fusion.fused_call import FusedCall, loop_of
from perflab.fusion.tensors import are_too_small, viewed
from perflab.fusion.tracing.recorder import is_plain_array
from perflab.fusion.tracing.stages import Break, Part
from perflab.fusion.tracing.trace import ON_GPU, Refusal, stand_ins
from perflab.fusion.variant import buffers_of
from perflab.runtime.arrays import is_on_gpu
from perflab.runtime.state import get_num_threads

if TYPE_CHECKING:
    from perflab.fusion.fuse import FusedFunction


@dataclass(frozen=True)
class _Loops(Candidate):
    """`parts` has the candidate and the strides of each loop."""

    parts: Sequence[tuple[Candidate, Any]] = field(default=(), repr=False, compare=False)

    def build(self, strides: Any = None) -> Executable:
        """Only to be read: the function itself runs the parts."""
        built = [part.build(own) for part, own in self.parts] or [super().build()]
        return built[0]._replace(routines=[routine for each in built for routine in each.routines])


class Group(NamedTuple):
    """Operations that are fused, or a call between groups, which has a `reason` and the `line` that makes it."""

    operations: tuple[str, ...]
    shape: tuple[int, ...]
    reason: str = ""
    line: str = ""

    def __str__(self) -> str:
        if self.reason:
            return f"break  {self.reason}, at {self.line}"
        return f"fused  {', '.join(self.operations)} over {list(self.shape)}"


@dataclass(frozen=True, repr=False)
class FusionPlan(Plan):
    """`chosen` is what the next call would run: "numpy" or "fused". `status` says why."""

    status: str
    graph: str = ""
    source: str = ""
    unfused_bytes: int = 0
    fused_bytes: int = 0
    guards: tuple[str, ...] = ()
    groups: tuple[Group, ...] = ()

    def _details(self) -> str:
        if not self.groups:
            return self.status
        moved = f"Bytes moved: {self.unfused_bytes:,} unfused, {self.fused_bytes:,} fused"
        groups = "\n  |\n".join(map(str, self.groups))
        sections = {"Groups": groups, "Guards": "\n".join(self.guards), "Graph": self.graph, "Source": self.source}
        return "\n\n".join([f"{self.status}\n{moved}", *(f"{name}:\n{text}" for name, text in sections.items())])

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n\n{self._details()}"

    def _repr_html_(self) -> str:
        return f"{super()._repr_html_()}<pre><code>{html.escape(self._details())}</code></pre>"


def plan_fused(function: FusedFunction, /, *args: Any, **kwargs: Any) -> FusionPlan:
    """Traces the function. That runs its side effects if it is strict, and otherwise any calls between its groups."""
    out = None if function.takes_out else kwargs.pop("out", None)
    given, keywords = [*args, *kwargs.values()], tuple(kwargs)
    library, views = viewed(given, out, any(map(is_on_gpu, given)))
    guards, on_gpu = function.current_guards(), library in ON_GPU
    call: FusedCall | Refusal
    if isinstance(views, Refusal):
        call = views
    else:
        call = function.switch_refusal() or function.traced(views, keywords, library, waits=False)
    values = given if isinstance(views, Refusal) else stand_ins(views)
    described = [f"{v.dtype}{list(v.shape)}" if is_plain_array(v) else type(v).__name__ for v in values]
    heading = f"{function.name}({', '.join(described)})", get_num_threads()
    device, falls_back = ("cuda", "Falls back to CuPy") if on_gpu else ("cpu", "Falls back")
    if isinstance(call, Refusal):
        candidates = _candidates({}, {}, call.reason, device)
        return FusionPlan(*heading, "no rates", "numpy", candidates, f"{falls_back}: {call}.")

    executor, calls = function.executor, call.bound(views, out).calls
    variants = [variant for bound in calls for variant in loop_of(bound).variants]
    needed = [variant for bound in calls if not bound.is_empty for variant in loop_of(bound).variants]
    obstacle, debt = executor.obstacle(needed), executor.debt(needed)
    chosen, status = "fused", "Compiles on the next call." if executor.missing(needed) else "Compiled."
    if obstacle:
        chosen, status = "numpy", f"{falls_back}: {obstacle}."
    elif call.first_break and not (call.pays or on_gpu):
        chosen, status = "numpy", f"Falls back: {call.first_break}. Fusing the rest would gain too little."
    elif not (call.reusable or executor.strict or on_gpu) and call.saving <= 0:
        chosen, status = "numpy", "Stays in NumPy: tracing each call would cost more than fusing saves."
    elif not executor.strict and are_too_small(call, library):
        chosen, status = "numpy", "Stays in torch: viewing the tensors would cost more than fusing saves."
    elif debt > 0:
        when = f"after about {debt / call.saving:,.0f} more calls" if call.saving > 0 else "only on larger arrays"
        chosen, status = "numpy", f"Profiling: compiling will pay {when}."

    parts = [(bound.plan[bound.plan.chosen], bound.strides) for bound in calls]
    overheads = {"tracing": call.tracing * (not call.reusable), "calls": call.staging}
    fused = summed(*(part.terms for part, _ in parts), {name: time for name, time in overheads.items() if time})
    numpy = {} if on_gpu else summed(*(costs.numpy for costs in call.costs))
    conditions = [
        f"{name}: {dtype}, {motion or 'by value'}"
        for variant in variants
        for (name, dtype), motion in zip(buffers_of(variant.graph).items(), variant.motions, strict=True)
    ]
    if call.reusable:
        conditions += [f"unchanged: {guard.label}" for guard in guards.guards]
    else:
        conditions.append(f"traced on every call, because of {guards.volatile or 'a mutable argument or array'}")
    return FusionPlan(
        *heading,
        calls[0].plan.rates if on_gpu and calls else "round figures",
        chosen,
        _candidates(numpy, fused, obstacle, device, () if obstacle else parts),
        status,
        "\n".join(str(part.graph) for part in call.trace.parts),
        "\n".join(variant.source() for variant in variants),
        sum(costs.unfused_bytes for costs in call.costs),
        sum(costs.fused_bytes for costs in call.costs),
        tuple(conditions),
        tuple(_group(stage) for stage in call.trace.stages if isinstance(stage, Part | Break)),
    )


def _group(stage: Part | Break) -> Group:
    if isinstance(stage, Break):
        name = getattr(stage.function, "__name__", None) or getattr(stage.function, "name", "")
        return Group((name,), next((spec.shape for spec in stage.results.values()), ()), stage.reason, stage.line)
    names = (step.function.removeprefix("compensated_").removesuffix("_by_scalar") for step in stage.graph.steps)
    return Group(tuple(name for name in names if name not in ("operand", "cast")) or ("copy",), stage.shape)


def _candidates(
    numpy: Mapping[str, float], fused: Mapping[str, float], rejected: str | None, device: str, parts: Any = ()
) -> tuple[Candidate, ...]:
    """A function that cannot be traced has no predicted time in NumPy either."""
    seconds = sum(numpy.values()) if numpy else math.nan, math.inf if rejected else sum(fused.values())
    both = [
        Candidate("numpy", "the function as written", seconds[0], MappingProxyType(numpy), None, device),
        _Loops("fused", "one compiled loop", seconds[1], MappingProxyType(fused), rejected, device, parts=parts),
    ]
    return tuple(sorted(both, key=lambda candidate: candidate.seconds))
