"""The microkernel, stated as a loop nest. Each step of the sum loads NR / lanes vectors of B and broadcasts MR
elements of A, for MR * NR / lanes multiply-adds into accumulators that never leave their registers.

The contract of `microkernel(strides, *ARGUMENTS)`:

    c[i * c_row + j] = F(S(i, j) + sum over p < kc of A(i, p) * B(p, j))      for i < tiles * MR and j < NR

                 with B packed                      with B in place
    A(i, p)      a[i * a_row + O(p)]                a[i * a_row + pc + p]
    B(p, j)      b[p * vectors * lanes + j]         b[O(p) + j]
    S(i, j)      start[i * start_row + j]           start[i] if pc is 0, else c[i * c_row + j]

- O(p) is `offsets[pc + p]`, or just `pc + p` in a microkernel that is `consecutive`.
- F adds `addend[i * addend_row + j]` if it `adds`, and then keeps the sum between `bounds[0]` and `bounds[1]` if it
  `clamps`. That is a residual and a ReLU, for the price of a load and three operations on each accumulator.
- Step p of tile t `prefetches` so many cache lines from `ahead[(t * kc + p) * ahead_step]`, which need not exist.
- `strides` is a record of `offsets`, `a_row` and `c_row`. All strides count elements, and may be negative.
- MR and NR are compiled in. In a ragged microkernel NR is `(vectors - 1) * lanes + last_lanes`.
- It touches no element but those above, and needs no alignment. `start` and `addend` may be `c`, and nothing else may
  overlap it.
- Accumulators start at zero, take their terms in the order of p, and meet S last: short sums round less than long ones.
"""

from typing import NamedTuple

from perflab.loops.index import Index, lookup, size, stride
from perflab.loops.nest import Buffer, Choice, Element, Nest, Operation, Value, axis, prefetching
from perflab.loops.schedule import Schedule

ARGUMENTS = (
    "a",
    "b",
    "start",
    "c",
    "tiles",
    "pc",
    "kc",
    "last_lanes",
    "start_row",
    "addend",
    "addend_row",
    "bounds",
    "ahead",
    "ahead_step",
)


class Microkernel(NamedTuple):
    packed_b: bool
    mr: int
    vectors: int
    ragged: bool
    lanes: int
    consecutive: bool = False
    adds: bool = False
    clamps: bool = False
    prefetches: int = 0
    cache_line: int = 0


def clamped(value: Value) -> Value:
    bounds = Buffer("bounds", (2,))
    return Operation("clamp", (value, bounds[0], bounds[1]))


def microkernel_schedule(kernel: Microkernel) -> Schedule:
    packed_b, mr, vectors, ragged, lanes, *_ = kernel
    nr = (vectors - 1) * lanes + (size("last_lanes", 1, lanes - 1) if ragged else lanes)
    tile, i, j, p = axis("tile", size("tiles")), axis("i", mr), axis("j", nr), axis("p", size("kc"))
    pc, b = size("pc"), Buffer("b", strides=(vectors * lanes if packed_b else 1, 1))
    offset = pc + p if kernel.consecutive else lookup("offsets", pc + p)

    def in_row(name: str, column: Index) -> Element:
        row = stride(f"{name}_row")
        return Buffer(name, strides=(mr * row, row, 1))[tile, i, column]

    start: Value = in_row("start", j)
    if packed_b:
        term = b[p, j] * in_row("a", offset)
    else:
        term = b[offset, j] * in_row("a", pc + p)
        start = Choice(pc, in_row("c", j), Buffer("start", strides=(mr, 1))[tile, i])

    def finish(accumulator: Value) -> Value:
        total = accumulator + start + in_row("addend", j) if kernel.adds else accumulator + start
        return clamped(total) if kernel.clamps else total

    nest = Nest(in_row("c", j), term, [p], finish)
    if kernel.prefetches:
        ahead, step = Buffer("ahead", strides=(size("ahead_step"), kernel.cache_line)), tile * size("kc") + p
        nest = prefetching(nest, *(ahead[step, line] for line in range(kernel.prefetches)))
    return (
        Schedule(nest)
        .split("j", lanes, "mask")
        .reorder("tile", "p", "i", "j_outer", "j_inner")
        .unroll("i")
        .unroll("j_outer")
        .vectorize("j_inner")
    )
