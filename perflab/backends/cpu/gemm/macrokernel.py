"""The loops around the microkernel, and the choice of MR, NR and KC.

A chunk of a panel of B is KC x NR: 16 KiB at 256 x 16 in float32. It stays in the nearest cache while microkernels
sweep down A, which comes from the next one. C is loaded and stored once for each chunk.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from perflab.backends.cpu.design import Design
from perflab.backends.cpu.gemm.microkernel import ARGUMENTS, Microkernel, microkernel_schedule
from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.machine import call, retyped
from perflab.backends.cpu.memory import CACHE_LINE
from perflab.backends.cpu.printer import Signature, generated
from perflab.backends.cpu.records import Record, compiled, type_of
from perflab.backends.cpu.types import Pointer
from perflab.backends.cpu.vectors import lanes_of
from perflab.core.kernel import Work
from perflab.core.layout import Shape, ceil_divide, pieces, round_up

# Each row of A needs an address register, and x86 has 16.
MAX_MR = 8
MAX_VECTORS = 4
# Two multiply-add units, each four cycles deep, need this many independent accumulators.
MIN_ACCUMULATORS = 8
# Longer chunks gain under 1% and round more. KC orders the additions, so it must not depend on the thread count.
KC = 256
# Steps of the sum between branches. A core that shares its front end with another thread feels each instruction.
UNROLL = 4
UNBOUNDED = -np.inf, np.inf
# The values of MC and NC that are worth trying.
BLOCK_SIZES = 16, 32, 64, 128, 256, 512, 1024, 2048


class Gemm(Record):
    """B is packed if `packed_b`, and the bias then runs along n. If not, A lies row after row and the bias along m.

    One that `accumulates` starts from C, and has no bias.
    """

    def __init__(
        self, design: Design, m: int, n: int, k: int, packed_b: bool = True, accumulates: bool = False, kc: int = KC
    ) -> None:
        """By default, MR x NR is what fits the registers and covers a block of `m` x `n` in the fewest slots.

        A larger one may be asked for, and its accumulators then spill to the stack. `kc` limits the default chunk.
        """
        self.lanes, self.dtype, self.k, self.packed_b = design.lanes, design.dtype, k, packed_b
        self.accumulates = accumulates
        registers, widths = design.target.registers, range(self.lanes, (MAX_VECTORS + 1) * self.lanes, self.lanes)
        # Besides the accumulators: one register for each vector of B, and one for the broadcast.
        tallest = {nr: min((registers - 1) // (nr // self.lanes) - 1, MAX_MR) for nr in widths}
        shapes = [(tallest[nr] - less, nr) for nr in reversed(widths[: registers // 8]) for less in range(3)]
        mr, nr = min(shapes, key=lambda shape: self._slots(m, n, shape[0], shape[1], 0.15))
        self.mr = design.parameter("mr", mr, range(1, MAX_MR + 1), "rows of the microkernel's accumulators")
        self.nr = design.parameter("nr", nr, widths, "columns of the microkernel's accumulators")
        fitting = min(kc, KC if KC * self.nr * self.dtype.itemsize <= design.target.l1_bytes else KC // 2)
        max_kc = design.parameter("kc", fitting, (64, 128, 256, 512), "most steps of the sum in a chunk")
        self.chunks = ceil_divide(k, max_kc)
        self.kc = ceil_divide(k, self.chunks)
        self.line, self.zeros = CACHE_LINE // self.dtype.itemsize, np.zeros(self.nr, self.dtype)
        self.finish_with(None, None)

    @compiled
    def multiply(
        self, a: Pointer, b: Pointer, bias: Pointer, c: Pointer, addend: Pointer, m: int, n: int, lines: int
    ) -> None:
        """`lines` products of m x n, which share their B. The `addend` is read only if `finish_with` asked for it."""
        lanes, strides, whole_tiles = lanes_of(c), self.strides, m // self.mr
        for jr in starts(n, self.nr):
            nr = min(self.nr, n - jr)
            width = round_up(nr, lanes)
            for pc in starts(self.k, self.kc):
                kc = min(self.kc, self.k - pc)
                panel = b + (jr * self.k + pc * width if self.packed_b else jr)
                # The first chunk starts every row from the same bias, and later ones from C.
                start_row = strides.c_row if pc or self.accumulates else 0
                # The addend goes in with the first chunk, so C may lie exactly over it. The last chunk is clamped.
                addend_row, bounds = 0 if pc else self.addend_row, self.bounds + 2 * (pc + kc == self.k)
                # The chunk after this one arrives bit by bit, while all the tiles work on this one.
                ahead, step = panel + kc * width, min(ceil_divide(width, max(lines * whole_tiles, 1)), self.line)
                for line in range(lines):
                    ir = 0
                    while ir < m:
                        # One call for all the whole tiles, and one for the rows that are left.
                        mr, tiles = (self.mr, whole_tiles) if ir + self.mr <= m else (m - ir, 1)
                        rows = a + (line * self.a_line + ir * strides.a_row)
                        tile = c + (line * self.c_line + ir * strides.c_row + jr)
                        start = (tile if pc or self.accumulates else bias + jr) if self.packed_b else bias + ir
                        added = addend + (line * self.addend_line + ir * addend_row + jr)
                        call(
                            self.microkernels[_slot(mr, nr, lanes)], strides, rows, panel, start, tile, tiles, pc, kc,
                            nr % lanes, start_row, retyped(self.zeros, added) if pc else added, addend_row,
                            bounds, ahead, step,
                        )  # fmt: skip
                        ir, ahead = ir + mr * tiles, ahead + tiles * kc * step

    def finish_with(self, bounds: tuple[float, float] | None, addend_strides: Shape | None) -> None:
        """Before `link`: each sum gets an addend, whose lines and rows have these strides, and is then clamped."""
        self._adds, self._clamps = addend_strides is not None, bool(bounds or addend_strides)
        self.addend_line, self.addend_row = addend_strides or (0, 0)
        self.bounds = np.array([*UNBOUNDED, *(bounds or UNBOUNDED)], self.dtype)

    def cover(self, blocks: Sequence[tuple[int, int, float]], a_strides: Shape, c_strides: Shape) -> None:
        """Each (m, n) that `multiply` will be given, with how often, and the strides of lines and rows in A and C."""
        self._blocks, (self.a_line, self.a_row), (self.c_line, self.c_row) = blocks, a_strides, c_strides

    def work(self) -> Iterator[Work]:
        for m, n, times in self._blocks:
            vectors, panels = ceil_divide(n, self.lanes), ceil_divide(n, self.nr)
            yield {
                "multiply-adds": times * self.k * self._slots(m, n, self.mr, self.nr, 0),
                "tile loads": times * self.k * (ceil_divide(m, self.mr) * vectors + panels * m),
                "tile stores": times * self.chunks * m * vectors,
                "tile calls": times * self.chunks * panels * len(pieces(m, self.mr)),
            }

    def link(self, offsets: np.ndarray, cold: bool = False) -> None:
        """Takes just the microkernels that the blocks need. A packed B that is `cold` is prefetched."""
        consecutive = np.array_equal(offsets.ravel(), np.arange(self.k))
        self.strides: Any = Record(offsets=np.array(offsets.ravel(), np.int64), a_row=self.a_row, c_row=self.c_row)
        self.microkernels: list[Any] = [0] * (MAX_MR * 2 * MAX_VECTORS)
        for m, n, _ in self._blocks:
            for (mr, _), (nr, _) in product(pieces(m, self.mr), pieces(n, self.nr)):
                shape = mr, ceil_divide(nr, self.lanes), nr % self.lanes > 0, self.lanes
                prefetches = cold and bool(self.packed_b) and (mr == self.mr or m < self.mr)
                kernel = Microkernel(self.packed_b, *shape, consecutive, self._adds, self._clamps, prefetches)
                name = f"microkernel_{mr}x{kernel.vectors * self.lanes}{'_ragged' * kernel.ragged}"
                signature = Signature(
                    name, ARGUMENTS, self.dtype, record=type_of(self.strides), pinned=["a"], unroll=UNROLL
                )
                self.microkernels[_slot(mr, nr, self.lanes)] = generated(microkernel_schedule, kernel, signature)

    def _slots(self, m: int, n: int, mr: int, nr: int, load_cost: float) -> float:
        """Multiply-add slots for one step of the sum, those that narrow microkernels leave empty included."""
        return sum(
            down * across * (max(rows * vectors, rows + vectors, MIN_ACCUMULATORS) + load_cost * (rows + 2 * vectors))
            for rows, down in pieces(m, mr)
            for vectors, across in pieces(ceil_divide(n, self.lanes), nr // self.lanes)
        )


def _slot(mr: int, nr: int, lanes: int) -> int:
    """Where a microkernel lies in the table. The ragged and the whole one of each width are neighbours."""
    return (mr - 1) * 2 * MAX_VECTORS + (nr - 1) // lanes + nr // lanes
