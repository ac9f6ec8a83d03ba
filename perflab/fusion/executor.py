"""Decides, call by call, between NumPy and a compiled loop.

A variant is compiled once the time that it would have saved so far equals the time to compile it. That never
costs more than twice what knowing the future would.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from perflab.backends.cuda import device
from perflab.backends.cuda.launch import loaded
from perflab.fusion.costs import compile_seconds
from perflab.fusion.gpu_loop import GpuLoop, GpuVariant
from perflab.fusion.kernel import Variant
from perflab.fusion.loop import Loop

MOST_VARIANTS = 32
MOST_PROFILES = 256


@dataclass
class FusionStats:
    """`compiles` counts variants made ready, by the compiler or from the disk cache.

    Each call is counted once: as fused, as profiled (run in NumPy while compiling would not yet pay), or in
    `fallbacks` under the reason that it could not be fused.
    """

    compiles: int = 0
    fused_calls: int = 0
    profiled_calls: int = 0
    fallbacks: dict[str, int] = field(default_factory=Counter)


class Executor:
    trusts_cache = True

    def __init__(self, strict: bool) -> None:
        self.strict, self.stats = strict, FusionStats()
        self.ready: set[Variant] = set()
        self.gpu_failures: dict[GpuVariant, str | None] = {}
        self.failures: dict[Variant, str] = {}
        self.forgone: dict[Variant, float] = {}

    def obstacle(self, loops: Sequence[Loop]) -> str | None:
        """Why these loops will never run."""
        missing = self.missing(loops)
        if missing and len(self.ready) + len(self.failures) + len(missing) > MOST_VARIANTS:
            return f"more than {MOST_VARIANTS} variants"
        return next((self.failures[variant] for variant in missing if variant in self.failures), None)

    def missing(self, loops: Sequence[Loop]) -> list[Variant]:
        return list(
            dict.fromkeys(loop.variant for loop in loops if loop.variant not in self.ready and not loop.is_empty)
        )

    def debt(self, loops: Sequence[Loop]) -> float:
        """Predicted seconds of compiling that the savings have yet to cover."""
        if self.strict:
            return 0.0
        owed = (
            compile_seconds(v.graph) - self.forgone.get(v, 0.0)
            for v in self.missing(loops)
            if not (self.trusts_cache and v.is_compiled())
        )
        return sum(max(seconds, 0.0) for seconds in owed)

    def profile(self, loops: Sequence[Loop], saving: float) -> None:
        if len(self.forgone) > MOST_PROFILES:
            self.forgone.clear()
        missing = self.missing(loops)
        for variant in missing:
            self.forgone[variant] = self.forgone.get(variant, 0.0) + saving / len(missing)

    def compile(self, loops: Sequence[Loop]) -> None:
        """A failure is kept as an obstacle, so that it is met once."""
        for variant in self.missing(loops):
            try:
                variant.compile()
            except Exception as error:
                self.failures[variant] = _failure(error)
                return
            self.ready.add(variant)
            self.stats.compiles += 1

    def compile_for_gpu(self, loops: Sequence[GpuLoop]) -> str | None:
        """The obstacle, if there is one. There is no profiling: CuPy would compile a kernel for each step instead."""
        for loop in (loop for loop in loops if loop.threads):
            if loop.variant not in self.gpu_failures:
                if len(self.gpu_failures) >= MOST_VARIANTS:
                    return f"more than {MOST_VARIANTS} variants"
                try:
                    loaded(device.current(), loop.launch.source, loop.launch.name)
                except Exception as error:
                    self.gpu_failures[loop.variant] = _failure(error)
                else:
                    self.gpu_failures[loop.variant] = None
                    self.stats.compiles += 1
            if reason := self.gpu_failures[loop.variant]:
                return reason
        return None


def _failure(error: Exception) -> str:
    return f"a compiler failure ({type(error).__name__}: {str(error)[:200]})"
