"""The microkernel, stated as a loop nest. Each step of the sum loads NR / lanes vectors of B and broadcasts MR
elements of A, for MR * NR / lanes multiply-adds into accumulators that never leave their registers.

The contract of `microkernel(strides, a, b, start, c, tiles, pc, kc, last_lanes, start_row)`:

    c[i * c_row + j] = S(i, j) + sum over p < kc of A(i, p) * B(p, j)      for i < tiles * MR and j < NR

                 with B packed                      with B in place
    A(i, p)      a[i * a_row + offsets[pc + p]]     a[i * a_row + pc + p]
    B(p, j)      b[p * vectors * lanes + j]         b[offsets[pc + p] + j]
    S(i, j)      start[i * start_row + j]           start[i] if pc is 0, else c[i * c_row + j]

- `strides` is a record of `offsets`, `a_row` and `c_row`. All of these count elements, and may be negative.
- MR and NR are compiled in. In a ragged microkernel NR is `(vectors - 1) * lanes + last_lanes`.
- It touches no element but those above, and needs no alignment. `start` may be `c`. Nothing else may overlap `c`.
- Accumulators start at zero, take their terms in the order of p, and meet S last: short sums round less than long ones.
"""

from typing import NamedTuple

from perflab.loops.index import lookup, size, stride
from perflab.loops.nest import Buffer, Choice, Nest, Value, axis
from perflab.loops.schedule import Schedule

ARGUMENTS = "a", "b", "start", "c", "tiles", "pc", "kc", "last_lanes", "start_row"


class Microkernel(NamedTuple):
    packed_b: int
    mr: int
    vectors: int
    ragged: bool
    lanes: int


def microkernel_schedule(kernel: Microkernel) -> Schedule:
    packed_b, mr, vectors, ragged, lanes = kernel
    nr = (vectors - 1) * lanes + (size("last_lanes", 1, lanes - 1) if ragged else lanes)
    i, j, p, pc = axis("i", size("tiles") * mr), axis("j", nr), axis("p", size("kc")), size("pc")
    a, b = Buffer("a", strides=(stride("a_row"), 1)), Buffer("b", strides=(vectors * lanes if packed_b else 1, 1))
    c, offset = Buffer("c", strides=(stride("c_row"), 1)), lookup("offsets", pc + p)
    start: Value = Buffer("start", strides=(stride("start_row"), 1))[i, j]
    if packed_b:
        term = b[p, j] * a[i, offset]
    else:
        term, start = b[offset, j] * a[i, pc + p], Choice(pc, c[i, j], Buffer("start", strides=(1,))[i])
    return (
        Schedule(Nest(c[i, j], term, [p], lambda accumulator: accumulator + start))
        .split("i", mr)
        .split("j", lanes, "mask")
        .reorder("i_outer", "p", "i_inner", "j_outer", "j_inner")
        .unroll("i_inner")
        .unroll("j_outer")
        .vectorize("j_inner")
    )
