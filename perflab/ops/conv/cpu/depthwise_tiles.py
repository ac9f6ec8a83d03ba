"""The one source of every depthwise microkernel, which keeps a tile of outputs in registers.

Fixing the filter size and stride at compile time changes nothing in the sum. It lets the schedule unroll
the taps along the tile, and then neighbouring outputs share their loads: eight outputs of a five-tap row
load 12 vectors in place of 40. It also shows which few of those loads can fall on the padding, so that
only they need a mask and the image can be read where it lies.

Groups of a few channels fit the same tile. A vector then holds several whole groups, and the sum also runs over a
group's members, each spread across its group's lanes by one shuffle.

A call takes a record with the strides and the filter's geometry, and then ARGUMENTS. It sums over `filter_rows` rows of
the filter, in `filter_planes` planes if it is `deep`. Of the columns that a tile sees, it reads those from `missing`
up to `present`, and takes the rest as zero.
"""

from dataclasses import replace
from typing import Literal, NamedTuple

from perflab.backends.cpu.gemm.microkernel import clamped
from perflab.loops.index import Index, size, stride
from perflab.loops.nest import Buffer, Nest, Operation, axis
from perflab.loops.schedule import Schedule

Along = Literal["channels", "pixels"]
ARGUMENTS = "image", "weights", "bias", "out", "lines", "width", "filter_planes", "filter_rows", "missing", "present"


class DepthwiseTile(NamedTuple):
    """`length` outputs in a run: along a row if lanes are channels, down a column if they are pixels.

    `fixed` is (filter size, stride), or None to take them at run time. One call computes `lines` rows (or
    channels) of such runs, each `width` lanes wide, which may end in a `partial_vector`.
    """

    along: Along
    fixed: tuple[int, int] | None
    multiplier: int
    length: int
    partial_vector: bool
    lanes: int
    grouped: bool = False
    deep: bool = False
    clamps: bool = False

    @property
    def clips(self) -> int:
        """How many columns of padding it can skip on each side."""
        return self.fixed[0] // 2 if self.fixed and self.along == "channels" else 0


def depthwise_schedule(tile: DepthwiseTile) -> Schedule:
    names = "filter_rows", "filter_columns", "stride_y", "stride_x", "dilation_y", "dilation_x"
    geometry: list[Index | int] = [*map(size, names)]
    if tile.fixed:
        side, step = tile.fixed
        # Rows of padding are skipped by summing over fewer filter rows.
        # The task takes a dilation along the tile apart into phases, in which there is none.
        dilation = [geometry[4], 1] if tile.along == "channels" else [1, geometry[5]]
        geometry = [geometry[0] if tile.clips else side, side, step, step, *dilation]
    filter_rows, filter_columns, stride_y, stride_x, dilation_y, dilation_x = geometry
    i, j = axis("i", filter_rows), axis("j", filter_columns)
    width = size("width") if tile.partial_vector else size("width").floor_divide(tile.lanes) * tile.lanes

    if tile.along == "channels":
        y, x, c = axis("y", size("lines")), axis("x", tile.length), axis("c", width)
        image = Buffer("image", strides=(stride("image_plane"), stride("image_row"), stride("image_step"), 1))
        out = Buffer("out", strides=(stride("out_row"), stride("out_step"), 1))
        weights = Buffer("weights", strides=(size("member_step"), size("weight_plane"), size("weight_step"), 1))
        lines, vector, across, along, run = "y", "c", "i", "j", "x"
    else:
        c, y, x = axis("c", size("lines")), axis("y", tile.length), axis("x", width)
        image = Buffer("image", strides=(stride("image_plane"), stride("image_row"), 1, stride("image_step")))
        out = Buffer("out", strides=(stride("out_row"), 1, stride("out_step")))
        weights = Buffer("weights", strides=(1, size("weight_plane"), 1, size("weight_step")))
        lines, vector, across, along, run = "c", "x", "j", "i", "y"

    column, plane = x * stride_x + j * dilation_x, axis("plane", size("filter_planes")) if tile.deep else 0
    seen = image[plane, y * stride_y + i * dilation_y, column, c]
    if tile.clips:
        columns = column.bounds()[1] + 1
        missing, present = size("missing", 0, tile.clips), size("present", columns - tile.clips)
        seen = replace(seen, margins=(column + 1 - missing, present - column))
    bias = Buffer("bias", strides=(tile.multiplier,))
    tap, summed, middle = i * filter_columns + j, [i, j], [across]
    product = weights[0, plane, tap, c] * seen
    if not isinstance(plane, int):
        summed, middle = [plane, i, j], ["plane", across]
    if tile.grouped:
        member, picks = axis("member", size("members")), Buffer("picks", strides=(tile.lanes, 1))
        product = weights[member, 0, tap, c] * Operation("permute", (seen, picks[member, c]))
        summed, middle = [i, member, j], [across, "member"]
    nest = Nest(
        out[y, x, c], product, summed, lambda total: clamped(total + bias[c]) if tile.clamps else total + bias[c]
    )
    schedule = (
        Schedule(nest)
        .split(vector, tile.lanes, "mask")
        .reorder(lines, f"{vector}_outer", *middle, along, run, f"{vector}_inner")
        .unroll(run)
        .vectorize(f"{vector}_inner")
    )
    return schedule.unroll(along) if tile.fixed else schedule
