"""A fused function's compiled loops, and the choice for each group between its loop and NumPy."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from perflab.backends.cpu.compiler import CompileLog
from perflab.fusion.binding import BoundPart
from perflab.fusion.costs import FIRST_COMPILE_SECONDS, compile_seconds
from perflab.fusion.gpu_loop import GpuVariant
from perflab.fusion.part import Part
from perflab.fusion.refusals import Break
from perflab.fusion.tracing.run import Run
from perflab.fusion.variant import Variant

MAX_VARIANTS = 32
Variants = Sequence[Variant | GpuVariant]


def variants_of(parts: Iterable[BoundPart]) -> Variants:
    return [variant for part in parts for variant in part.variants]


@dataclass
class FusionStats:
    """`compiles` counts variants made ready, by the compiler or from the disk cache.

    A call is counted as fused, as profiled (run in NumPy while compiling would not yet pay), or in `fallbacks` under
    the reason that it could not be fused. One that has breaks is also in `fallbacks`, under its first break.
    """

    compiles: int = 0
    fused_calls: int = 0
    profiled_calls: int = 0
    fallbacks: dict[str, int] = field(default_factory=Counter)


class Executor:
    """Unless it `waits`, it compiles each loop when it is first met. One that is on disk is loaded then anyway.

    Its loops take `one_thread` once the function has called a library, whose threads spin for a while after each call.
    """

    waits = True

    def __init__(self, strict: bool) -> None:
        self.strict, self.stats, self.one_thread = strict, FusionStats(), False
        self.ready: set[Variant | GpuVariant] = set()
        self.failures: dict[Variant | GpuVariant, str] = {}

    def is_eager(self, on_gpu: bool) -> bool:
        return self.strict or on_gpu or not self.waits

    def obstacle(self, variants: Variants) -> str | None:
        """Why these variants will never run."""
        missing = self.missing(variants)
        if missing and len(self.ready) + len(self.failures) + len(missing) > MAX_VARIANTS:
            return f"more than {MAX_VARIANTS} variants"
        return next((self.failures[variant] for variant in missing if variant in self.failures), None)

    def missing(self, variants: Variants) -> Variants:
        return [variant for variant in dict.fromkeys(variants) if variant not in self.ready]

    def compile_seconds(self, variants: Variants) -> float:
        """Predicted, for those that are neither ready nor on disk."""
        seconds = sum(compile_seconds(each.graph) for each in self.missing(variants) if not each.is_compiled())
        return seconds + FIRST_COMPILE_SECONDS if seconds and not CompileLog.routines else seconds

    def compile(self, variants: Variants) -> None:
        """A failure is kept as an obstacle, so that it is met once."""
        for variant in self.missing(variants):
            try:
                variant.compile()
            except Exception as error:
                self.failures[variant] = f"a compiler failure ({type(error).__name__}: {str(error)[:200]})"
                return
            self.ready.add(variant)
            self.stats.compiles += 1


class Groups:
    """Computes the groups of one run, and times them.

    `unfused` has the seconds taken by each that NumPy ran for want of its loop, and `obstacle` is why one will never
    have a loop. `fused` are those that ran compiled.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.seconds, self.obstacle = 0.0, ""
        self.fused: set[BoundPart] = set()
        self.unfused: dict[BoundPart, float] = defaultdict(float)

    def __call__(self, run: Run, part: Part, arrays: list[Any]) -> Callable[..., Any]:
        executor = self._executor
        executor.one_thread |= run.met_other_threads
        bound = BoundPart.of(part, arrays, run.memory.on_gpu, executor.one_thread)
        is_fused = bound in self.fused or (bound not in self.unfused and self._make_ready(run, bound))
        compute = bound.run if is_fused else part.interpret
        started = perf_counter()
        compute(*arrays)
        seconds = perf_counter() - started
        self.seconds += seconds
        if is_fused:
            self.fused.add(bound)
        else:
            self.unfused[bound] += seconds
        return compute

    def reason(self, run: Run) -> str:
        """Why some of the run was left to a library, if any was. A helper that was skipped for now is no reason."""
        first_break = None if run.follower.skipped_loops else run.first_break
        return self.obstacle or (first_break.reason if first_break else "")

    def _make_ready(self, run: Run, bound: BoundPart) -> bool:
        executor, variants = self._executor, bound.variants
        if not executor.missing(variants):
            return True
        may_compile = executor.is_eager(bound.on_gpu) or not executor.compile_seconds(variants)
        if may_compile and not executor.obstacle(variants):
            executor.compile(variants)
        if obstacle := executor.obstacle(variants):
            self.obstacle = self.obstacle or obstacle
            if executor.strict:
                run.stopped(Break(obstacle))
        return not executor.missing(variants)
