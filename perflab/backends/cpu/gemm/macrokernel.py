"""The loops around the microkernel, and the choice of MR, NR and KC.

A chunk of a panel of B is KC x NR: 16 KiB at 256 x 16 in float32. It stays in the nearest cache while microkernels
sweep down A, which comes from the next one. C is loaded and stored once for each chunk.

A kernel calls `choose_tile`, and cuts its blocks to suit. It lists their shapes in a `Gemm`, which counts their work,
and whose `link` gives the `Macrokernel` that a task calls.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from perflab.backends.cpu.compiler import Routine
from perflab.backends.cpu.design import Design
from perflab.backends.cpu.gemm.microkernel import ARGUMENTS, Microkernel, microkernel_schedule
from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.machine import call, retyped
from perflab.backends.cpu.memory import CACHE_LINE
from perflab.backends.cpu.printer import Signature, generated
from perflab.backends.cpu.records import compiled, type_of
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


class Tile(NamedTuple):
    """The microkernel's MR x NR, and a sum of `k` terms as so many `chunks` of at most `kc`.

    B is packed if `packed_b`, and the bias then runs along n. If not, A lies row after row and the bias along m.
    """

    mr: int
    nr: int
    k: int
    kc: int
    chunks: int
    packed_b: bool
    lanes: int
    dtype: np.dtype


def choose_tile(design: Design, m: int, n: int, k: int, packed_b: bool = True, kc: int = KC) -> Tile:
    """By default, MR x NR is what fits the registers and covers a block of `m` x `n` in the fewest slots.

    A larger one may be asked for, and its accumulators then spill to the stack. `kc` limits the default chunk.
    """
    lanes, registers = design.lanes, design.target.registers
    widths = range(lanes, (MAX_VECTORS + 1) * lanes, lanes)
    # Besides the accumulators: one register for each vector of B, and one for the broadcast.
    tallest = {nr: min((registers - 1) // (nr // lanes) - 1, MAX_MR) for nr in widths}
    shapes = [(tallest[nr] - less, nr) for nr in reversed(widths[: registers // 8]) for less in range(3)]
    mr, nr = min(shapes, key=lambda shape: _slots(m, n, shape[0], shape[1], lanes, load_cost=0.15))
    mr = design.parameter("mr", mr, range(1, MAX_MR + 1), "rows of the microkernel's accumulators")
    nr = design.parameter("nr", nr, widths, "columns of the microkernel's accumulators")
    fitting = min(kc, KC if KC * nr * design.dtype.itemsize <= design.target.l1_bytes else KC // 2)
    max_kc = design.parameter("kc", fitting, (64, 128, 256, 512), "most steps of the sum in a chunk")
    chunks = ceil_divide(k, max_kc)
    return Tile(mr, nr, k, ceil_divide(k, chunks), chunks, packed_b, lanes, design.dtype)


class Product(NamedTuple):
    """A shape that `multiply` will be given, and how often the busiest thread meets it, counting each of the
    `lines` that one call makes."""

    m: int
    n: int
    times: float
    lines: int = 1


class MicrokernelStrides(NamedTuple):
    """The record that a microkernel takes: the offset of each step of the sum, and the strides of rows."""

    offsets: np.ndarray
    a_row: int
    c_row: int


class Macrokernel(NamedTuple):
    """A `Gemm` as compiled code calls it. `bounds` has a pair for the earlier chunks, and then one for the last."""

    tile: Tile
    accumulates: bool
    microkernels: list[Routine | int]
    strides: MicrokernelStrides
    a_line: int
    c_line: int
    addend_line: int
    addend_row: int
    bounds: Pointer
    zeros: Pointer
    most_ahead: int

    @compiled
    def multiply(
        self, a: Pointer, b: Pointer, bias: Pointer, c: Pointer, addend: Pointer, m: int, n: int, lines: int
    ) -> None:
        """`lines` products of m x n, which share their B. The `addend` is read only if `link` was given its strides."""
        tile, strides, lanes = self.tile, self.strides, lanes_of(c)
        whole_tiles = m // tile.mr
        for jr in starts(n, tile.nr):
            nr = min(tile.nr, n - jr)
            width = round_up(nr, lanes)
            for pc in starts(tile.k, tile.kc):
                kc = min(tile.kc, tile.k - pc)
                panel = b + (jr * tile.k + pc * width if tile.packed_b else jr)
                # The first chunk starts every row from the same bias, and later ones from C.
                start_row = strides.c_row if pc or self.accumulates else 0
                # The addend goes in with the first chunk, so C may lie exactly over it. The last chunk is clamped.
                addend_row = 0 if pc else self.addend_row
                bounds = self.bounds + (2 if pc + kc == tile.k else 0)
                # The chunk after this one arrives bit by bit, while all the tiles work on this one.
                ahead = panel + kc * width
                step = min(ceil_divide(width, lines * max(whole_tiles, 1)), self.most_ahead)
                for line in range(lines):
                    ir = 0
                    while ir < m:
                        # One call for all the whole tiles, and one for the rows that are left.
                        mr, tiles = (tile.mr, whole_tiles) if ir + tile.mr <= m else (m - ir, 1)
                        rows = a + (line * self.a_line + ir * strides.a_row)
                        sums = c + (line * self.c_line + ir * strides.c_row + jr)
                        start = (sums if pc or self.accumulates else bias + jr) if tile.packed_b else bias + ir
                        added = addend + (line * self.addend_line + ir * addend_row + jr)
                        call(
                            self.microkernels[_slot(mr, nr, lanes)],
                            strides,
                            rows,
                            panel,
                            start,
                            sums,
                            tiles,
                            pc,
                            kc,
                            nr % lanes,
                            start_row,
                            retyped(self.zeros, added) if pc else added,
                            addend_row,
                            bounds,
                            ahead,
                            step,
                        )
                        ir += mr * tiles
                        ahead += tiles * kc * step


@dataclass(frozen=True)
class Gemm:
    """The products of a kernel's tasks, with the strides of lines and of rows in A and in C.

    One that `accumulates` starts from C, and has no bias.
    """

    tile: Tile
    products: Sequence[Product]
    a_strides: Shape
    c_strides: Shape
    accumulates: bool = False

    def work(self) -> Iterator[Work]:
        tile = self.tile
        for m, n, times, _ in self.products:
            vectors, panels = ceil_divide(n, tile.lanes), ceil_divide(n, tile.nr)
            yield {
                "multiply-adds": times * tile.k * _slots(m, n, tile.mr, tile.nr, tile.lanes, load_cost=0),
                "tile loads": times * tile.k * (ceil_divide(m, tile.mr) * vectors + panels * m),
                "tile stores": times * tile.chunks * m * vectors,
                "tile calls": times * tile.chunks * panels * len(pieces(m, tile.mr)),
            }

    def link(
        self,
        offsets: np.ndarray,
        cold: bool = False,
        bounds: Sequence[float] | None = None,
        addend_strides: Shape | None = None,
    ) -> Macrokernel:
        """Takes just the microkernels that the products need. A packed B that is `cold` is prefetched.

        Each sum may get an addend, whose lines and rows have `addend_strides`, and be clamped to `bounds`.
        """
        tile, lanes = self.tile, self.tile.lanes
        (a_line, a_row), (c_line, c_row) = self.a_strides, self.c_strides
        strides = MicrokernelStrides(np.array(offsets.ravel(), np.int64), a_row, c_row)
        consecutive = np.array_equal(strides.offsets, np.arange(tile.k))
        adds = addend_strides is not None
        clamps = adds or bounds is not None
        microkernels: list[Routine | int] = [0] * (MAX_MR * 2 * MAX_VECTORS)
        cache_line = CACHE_LINE // tile.dtype.itemsize
        ahead = self._lines_ahead(cache_line) if cold and tile.packed_b else 0
        for m, n, *_ in self.products:
            for (mr, _), (nr, _) in product(pieces(m, tile.mr), pieces(n, tile.nr)):
                vectors, ragged = ceil_divide(nr, lanes), nr % lanes > 0
                prefetches = (ahead, cache_line) if ahead and (mr == tile.mr or m < tile.mr) else ()
                kernel = Microkernel(tile.packed_b, mr, vectors, ragged, lanes, consecutive, adds, clamps, *prefetches)
                name = f"microkernel_{mr}x{vectors * lanes}{'_ragged' if ragged else ''}"
                signature = Signature(name, ARGUMENTS, tile.dtype, record=type_of(strides), pinned=["a"], unroll=UNROLL)
                microkernels[_slot(mr, nr, lanes)] = generated(microkernel_schedule, kernel, signature)
        addend_line, addend_row = addend_strides or (0, 0)
        return Macrokernel(
            tile=tile,
            accumulates=self.accumulates,
            microkernels=microkernels,
            strides=strides,
            a_line=a_line,
            c_line=c_line,
            addend_line=addend_line,
            addend_row=addend_row,
            bounds=np.array([*UNBOUNDED, *(bounds or UNBOUNDED)], tile.dtype),
            zeros=np.zeros(tile.nr, tile.dtype),
            most_ahead=ahead * cache_line,
        )

    def _lines_ahead(self, cache_line: int) -> int:
        """How many each step must prefetch, for the tiles that share a chunk of B to bring all of the next."""
        m, n, _, lines = max(self.products, key=attrgetter("times"), default=Product(0, 0, 0))
        tiles = lines * max(m // self.tile.mr, 1)
        return ceil_divide(min(n, self.tile.nr), tiles * cache_line)


def _slots(m: int, n: int, mr: int, nr: int, lanes: int, load_cost: float) -> float:
    """Multiply-add slots for one step of the sum, those that narrow microkernels leave empty included."""
    return sum(
        down * across * (max(rows * vectors, rows + vectors, MIN_ACCUMULATORS) + load_cost * (rows + 2 * vectors))
        for rows, down in pieces(m, mr)
        for vectors, across in pieces(ceil_divide(n, lanes), nr // lanes)
    )


def _slot(mr: int, nr: int, lanes: int) -> int:
    """Where a microkernel lies in the table. The ragged and the whole one of each width are neighbours."""
    return (mr - 1) * 2 * MAX_VECTORS + (nr - 1) // lanes + nr // lanes
