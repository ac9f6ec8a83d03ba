"""The plan of a call to a fused function."""

from __future__ import annotations

import contextlib
import html
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

from perflab.backends.cpu.traffic import summed
from perflab.core.kernel import Executable
from perflab.dispatch.plan import Candidate, Plan
from perflab.fusion.arguments import Arguments
from perflab.fusion.binding import BoundPart
from perflab.fusion.executor import Executor, variants_of
from perflab.fusion.part import Part
from perflab.fusion.profile import Forecast, Profile
from perflab.fusion.refusals import Break
from perflab.fusion.tracing.run import Run, Stopped
from perflab.fusion.tracing.trace import refusal_of, trace
from perflab.fusion.variant import buffers_of
from perflab.runtime.state import get_num_threads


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
    """`chosen` is what the next call would run: "numpy" or "fused". `status` says why.

    Until it `is_settled`, some later calls will compile, or be slowed by trying the other way.
    """

    status: str
    graph: str = ""
    source: str = ""
    unfused_bytes: int = 0
    fused_bytes: int = 0
    guards: tuple[str, ...] = ()
    groups: tuple[Group, ...] = ()
    is_settled: bool = True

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


def plan_fused(
    function: Callable[..., Any], name: str, arguments: Arguments, executor: Executor, profile: Profile, is_kept: bool
) -> FusionPlan:
    """Rehearses the call on copies of its arrays, as far as its first effect. It `is_kept` if it has a replay."""
    described = [f"{v.dtype}{list(v.shape)}" if getattr(v, "shape", ()) else type(v).__name__ for v in arguments.values]
    heading, on_gpu = (f"{name}({', '.join(described)})", get_num_threads()), arguments.on_gpu
    device, falls_back = ("cuda", "Falls back to CuPy") if on_gpu else ("cpu", "Falls back")
    run = Run(function, arguments, partial(_note_group, executor.one_thread), rehearsal=True)
    if not (refusal := refusal_of(function, arguments)):
        with contextlib.suppress(Stopped), arguments.on_their_device():
            trace(run, arguments)
    parts, groups = [event for event in run.events if isinstance(event, BoundPart)], tuple(map(_group, run.events))
    if not parts:
        reason = refusal or run.first_break or run.stop or Break("nothing to fuse")
        status = f"{falls_back}: {reason}."
        if run.stop and not run.first_break:
            status = f"Not shown, since explain stops at {reason}. A call goes on from there."
        candidates = _candidates({}, {}, reason.reason, device)
        return FusionPlan(*heading, "no rates", "numpy", candidates, status, groups=groups)

    variants = variants_of(parts)
    obstacle = executor.obstacle(variants)
    if obstacle:
        forecast = Forecast(False, f"{falls_back}: {obstacle}.")
    elif executor.strict and run.first_break and not run.first_break.excused:
        forecast = Forecast(False, f"Raises FusionError: {run.first_break}.")
    elif is_kept or (executor.is_eager(on_gpu) and not executor.missing(variants)):
        forecast = Forecast(True, "Compiled.")
    elif executor.is_eager(on_gpu):
        forecast = Forecast(True, "Compiles on the next call.", is_settled=False)
    else:
        forecast = profile.forecast(executor, parts)
    is_fused, status, is_settled = forecast
    if run.stop:
        status += f" The groups are shown as far as {run.stop}."

    conditions = [
        f"{name}: {dtype}, {motion or 'by value'}"
        for variant in variants
        for (name, dtype), motion in zip(buffers_of(variant.graph).items(), variant.motions, strict=True)
    ]
    if cause := run.tape.obstacle or run.stop:
        conditions.append(f"its Python runs on every call, because of {cause}")
    else:
        conditions += [f"unchanged: {label}" for label in run.tape.guard.labels]
    numpy = {} if on_gpu else summed(*(part.costs.numpy for part in parts))
    fused = summed(*(part.candidate.terms for part in parts))
    loops = [] if obstacle else [(part.candidate, part.strides) for part in parts]
    return FusionPlan(
        *heading,
        parts[0].plan.rates if on_gpu else f"{parts[0].plan.rates}, and round figures for NumPy",
        "fused" if is_fused else "numpy",
        _candidates(numpy, fused, obstacle, device, loops),
        status,
        "\n".join(str(part.part.graph) for part in parts),
        "\n".join(variant.source() for variant in dict.fromkeys(variants)),
        sum(part.costs.unfused_bytes for part in parts),
        sum(part.costs.fused_bytes for part in parts),
        tuple(conditions),
        groups,
        is_settled,
    )


def _note_group(one_thread: bool, run: Run, part: Part, arrays: list[Any]) -> Callable[..., Any]:
    """Its values are computed only if the function may yet need them."""
    bound = BoundPart.of(part, arrays, run.memory.on_gpu, one_thread or run.met_other_threads)
    run.events[bound] = None
    if not run.has_ended:
        (bound.run if bound.on_gpu else part.interpret)(*arrays)
    return part.interpret


def _group(event: BoundPart | Break) -> Group:
    if isinstance(event, Break):
        return Group((event.name,), (), event.reason, event.line)
    names = (step.function.removeprefix("compensated_").removesuffix("_by_scalar") for step in event.part.graph.steps)
    return Group(tuple(name for name in names if name not in ("operand", "cast")) or ("copy",), event.part.shape)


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
