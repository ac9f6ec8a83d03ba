"""Where a kernel whose lanes are filters writes: into the output if that is channels-last, else via scratch."""

from typing import NamedTuple

from perflab.backends.cpu.boxes import Box
from perflab.core.layout import round_up
from perflab.ops.conv.cpu.setting import Setting


class Results(NamedTuple):
    """`row` and `column` are the strides to write with. `box` copies scratch to the output."""

    box: Box | None
    row: int
    column: int
    scratch: int

    @staticmethod
    def of(setting: Setting, block: tuple[int, int, int], flat: bool = False, filter_step: int = 1) -> "Results":
        """`flat` asks that the block's pixels be evenly spaced from row to row."""
        rows, columns, filters = block
        _, channel, row, column = setting.strides.out
        evenly = not flat or rows == 1 or row == columns * column
        if (channel * filter_step == 1 or filters == 1) and evenly and not setting.converts:
            return Results(None, row, column, 0)
        pixel = round_up(filters, setting.lanes)
        box = Box(block, (columns * pixel, pixel, 1), (row, column, channel * filter_step))
        return Results(box, columns * pixel, pixel, rows * columns * pixel)

    def work(self, lanes: int, times: float) -> dict[str, float]:
        return self.box.work(lanes, times) if self.box else {}
