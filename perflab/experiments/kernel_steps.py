"""A 1x1 conv as a matrix product: the shipped kernel at other tiles, and its inner loop."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from perflab.core.kernel import spelled
from perflab.dispatch.plan import Candidate
from perflab.measure.checking import TOLERANCES, check_answer
from perflab.measure.timing import Call
from perflab.ops.conv.op import Conv2d
from perflab.runtime.explain import explain

KERNEL = "gemm_1x1"
SPOILT_BLOCKS = 8
_MULTIPLY = re.compile(r"\b(vfmadd\w+|v?mulps|fmla)\b")
_VECTOR_ON_STACK = re.compile(r"%[xyz]mm.*\(%rsp\)|\(%rsp\).*%[xyz]mm|\bq\d+, \[sp")
_LABEL = re.compile(r"^(\.?LBB\w+):.*$", re.MULTILINE)


class Product:
    """`a` has a row for each pixel, and `b` a column for each filter."""

    def __init__(self, pixels: int, channels: int) -> None:
        rng = np.random.default_rng(0)
        self.a, self.b = (rng.standard_normal((rows, channels), np.float32) for rows in (pixels, channels))
        self.flops = 2 * pixels * channels**2
        # Not BLAS, whose threads would still be spinning when the timing starts.
        self._expected = np.einsum("ik,kj->ij", self.a.astype(np.float64), self.b.astype(np.float64))
        self._layer, self._image = Conv2d(self.b.T[:, :, None, None]), self.a.T[None, :, None]

    def checked(self, name: str, call: Callable[[], Any]) -> Call:
        # A step that writes nothing must not find the last step's answer in the memory that it is given.
        spoilt = [np.full_like(self.a, np.nan) for _ in range(SPOILT_BLOCKS)]
        del spoilt
        answer = np.asarray(call())
        if answer.size == self._expected.size:
            answer = answer.reshape(self._expected.shape)
        check_answer(name, answer, self._expected, TOLERANCES["float32"])
        return call

    def shipped(self, **parameters: int) -> Call:
        call = partial(self._layer, self._image, kernel=_name(parameters))
        self.checked(_name(parameters), lambda: call()[0, :, 0].T)
        return call

    def candidate(self, **parameters: int) -> Candidate:
        plan = explain(self._layer, self._image, kernel=_name(parameters))
        return plan[plan.chosen]


def _name(parameters: dict[str, int]) -> str:
    return spelled(KERNEL, parameters) if parameters else KERNEL


def registers_needed(mr: int, vectors: int) -> int:
    """The accumulators, a register for each vector of B, and one for the element of A."""
    return mr * vectors + vectors + 1


class InnerLoop(NamedTuple):
    lines: list[str]

    @staticmethod
    def of(machine_code: str) -> "InnerLoop":
        """Of the runs of instructions that jump back to their own label, the one with the most multiplies."""
        _, *parts = _LABEL.split(machine_code)
        loops = [InnerLoop([])]
        for label, text in zip(parts[::2], parts[1::2], strict=True):
            lines = [" ".join(line.split()) for line in text.splitlines() if re.match(r"\s+[a-z]", line)]
            loops += [InnerLoop(lines[: at + 1]) for at, line in enumerate(lines) if line.endswith(f" {label}")]
        return max(loops, key=lambda loop: loop.multiply_adds)

    @property
    def multiply_adds(self) -> int:
        return sum(bool(_MULTIPLY.search(line)) for line in self.lines)

    @property
    def spills(self) -> list[str]:
        """The instructions that move a vector to or from the stack."""
        return [line for line in self.lines if _VECTOR_ON_STACK.search(line)]
