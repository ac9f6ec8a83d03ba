"""Decides, call by call, between NumPy and a compiled loop.

A variant is compiled once the time that it would have saved so far equals the time to compile it. That never
costs more than twice what knowing the future would.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from perflab.fusion.costs import compile_seconds
from perflab.fusion.gpu_loop import GpuVariant
from perflab.fusion.variant import Variant

MAX_VARIANTS = 32
MAX_PROFILES = 256
Variants = Sequence[Variant | GpuVariant]


@dataclass
class FusionStats:
    """`compiles` counts variants made ready, by the compiler or from the disk cache.

    A call is counted as fused, as profiled (run in NumPy while compiling would not yet pay), or in `fallbacks` under
    the reason that it could not be fused. One that is in groups is also in `fallbacks`, under its first break.
    """

    compiles: int = 0
    fused_calls: int = 0
    profiled_calls: int = 0
    fallbacks: dict[str, int] = field(default_factory=Counter)


class Executor:
    trusts_cache = True

    def __init__(self, strict: bool) -> None:
        self.strict, self.stats = strict, FusionStats()
        self.ready: set[Variant | GpuVariant] = set()
        self.failures: dict[Variant | GpuVariant, str] = {}
        self.forgone: dict[Variant | GpuVariant, float] = {}

    def obstacle(self, variants: Variants) -> str | None:
        """Why these variants will never run."""
        missing = self.missing(variants)
        if missing and len(self.ready) + len(self.failures) + len(missing) > MAX_VARIANTS:
            return f"more than {MAX_VARIANTS} variants"
        return next((self.failures[variant] for variant in missing if variant in self.failures), None)

    def missing(self, variants: Variants) -> Variants:
        return [variant for variant in dict.fromkeys(variants) if variant not in self.ready]

    def debt(self, variants: Variants) -> float:
        """Predicted seconds of compiling that the savings have yet to cover."""
        if self.strict:
            return 0.0
        owed = (
            compile_seconds(v.graph) - self.forgone.get(v, 0.0)
            for v in self.missing(variants)
            if not (self.trusts_cache and v.is_compiled())
        )
        return sum(max(seconds, 0.0) for seconds in owed)

    def profile(self, variants: Variants, saving: float) -> None:
        if len(self.forgone) > MAX_PROFILES:
            self.forgone.clear()
        missing = self.missing(variants)
        for variant in missing:
            self.forgone[variant] = self.forgone.get(variant, 0.0) + saving / len(missing)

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
