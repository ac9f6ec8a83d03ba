"""Copies a block of three axes from one order to another, by shuffles in registers wherever the strides allow.

Each routine has the contract of those in `boxes.py`, which serve here too. Elements are moved as unsigned integers, so
all types of one size share their machine code. None reads beyond the first and the last element of its source.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir
from numba import types

from perflab.backends.cpu.boxes import copy_runs, copy_strided
from perflab.backends.cpu.compiler import Routine
from perflab.backends.cpu.machine import address_of
from perflab.backends.cpu.records import routine
from perflab.backends.cpu.types import I64, Emitter, Pointer, PointerType, primitive
from perflab.backends.cpu.vectors import lanes_of, load, prefetch, read_lanes, store, transpose, write_lanes
from perflab.core.kernel import Work
from perflab.core.layout import Shape, ceil_divide

# A square of more lanes would not fit the registers, and few processors shuffle bytes across a whole vector.
MAX_SHUFFLED_LANES = 16
# A square that is less full than this costs more than moving its elements one at a time.
LEAST_SQUARE_SHARE = 0.15
# The processor's own prefetcher does not get ahead of short rows that are taken in bursts, so a copy asks for them.
ELEMENTS_AHEAD = 1024


class Copy(NamedTuple):
    """`axes` are the block's, in the order that `function` wants them. `reads`, `writes` and `flips` are in that order.

    An axis that is flipped is taken from its far end, with its strides negated. `work` is that of a whole block.
    """

    function: Callable[..., int]
    source: PointerType
    target: PointerType
    axes: Shape
    reads: Shape
    writes: Shape
    flips: tuple[bool, ...]
    work: Work

    def routine(self) -> Routine:
        return routine(self.function, self.source, self.target, self.axes, self.reads, self.writes)


def plan_copy(
    extents: Shape, reads: Sequence[int], writes: Sequence[int], itemsize: int, vector_bytes: int, counts: bool = False
) -> Copy:
    """Strides count elements. If it `counts`, the source has no memory: each element is its own offset from zero."""
    extents = tuple(extent if step else 1 for extent, step in zip(extents, writes, strict=True))
    moving = [axis for axis in range(3) if extents[axis] > 1] or [0]
    write = min(moving, key=lambda axis: abs(writes[axis]))
    read = min((axis for axis in moving if reads[axis]), key=lambda axis: abs(reads[axis]), default=write)
    flips = [writes[axis] < 0 if axis == write else axis == read and reads[axis] < 0 for axis in range(3)]
    reads, writes = ([-n if flip else n for n, flip in zip(steps, flips, strict=True)] for steps in (reads, writes))

    def copy(function: Callable[..., int], inner: Shape, work: Work, source_lanes: int, target_lanes: int) -> Copy:
        others = sorted({0, 1, 2} - {*inner}, key=lambda axis: -abs(writes[axis]))
        axes = (*others, *inner)
        source, target = (PointerType(f"uint{8 * itemsize}", lanes) for lanes in (source_lanes, target_lanes))
        ordered_reads, ordered_writes = (tuple(steps[axis] for axis in axes) for steps in (reads, writes))
        ordered_flips = tuple(flips[axis] for axis in axes)
        return Copy(function, source, target, axes, ordered_reads, ordered_writes, ordered_flips, work)

    def in_vectors(axis: int, lanes: int, operations: float) -> Work:
        rows = elements / extents[axis]
        return {"copied runs": rows, "copied vectors": rows * ceil_divide(extents[axis], lanes) * operations}

    elements, whole = math.prod(extents), vector_bytes // itemsize
    lanes = min(whole, MAX_SHUFFLED_LANES)
    # A zip of n fields takes n shuffles for each vector, so beyond this a square is cheaper.
    most_fields = max(lanes // 2, 4)
    if counts:
        return copy(copy_counting, (write,), in_vectors(write, whole, 1), whole, whole)
    if writes[write] == 1:
        fields, spacing = extents[write], reads[write]
        # Along this axis the target runs on, from one group of fields to the next.
        onward = next((axis for axis in moving if axis != write and writes[axis] == fields), None)
        if onward is not None and reads[onward] == 0 and extents[onward] >= 4 * whole:
            work = {"copied elements": elements * whole / extents[onward], "copied vectors": elements / whole}
            return copy(copy_repeating, (onward, write), work, whole, whole)
        if onward is not None and reads[onward] == 1 and fields <= most_fields:
            return copy(copy_zipping, (write, onward), in_vectors(onward, lanes, fields / 2), lanes, fields * lanes)
        if spacing == 1:
            return copy(copy_runs, (write,), in_vectors(write, whole, 1), whole, whole)
        if spacing == -1:
            return copy(copy_reversing, (write,), in_vectors(write, lanes, 1), lanes, lanes)
        if 2 <= spacing <= most_fields and 2 * extents[write] >= lanes:
            inner = (write,) if read == write else (read, write)
            return copy(copy_unzipping, inner, in_vectors(write, lanes, spacing / 2), spacing * lanes, lanes)
        if read != write and reads[read] == 1:
            squares = extents[3 - read - write] * ceil_divide(extents[read], lanes) * ceil_divide(fields, lanes)
            if elements >= LEAST_SQUARE_SHARE * squares * lanes**2:
                # Narrow vectors take about half the time.
                vectors = squares * lanes if lanes == whole else squares * lanes / 2
                return copy(copy_squares, (write, read), {"transposed vectors": vectors}, lanes, lanes)
    along = write if extents[write] >= lanes else max(moving, key=extents.__getitem__)
    work = {"copied runs": elements / extents[along], "copied elements": elements}
    return copy(copy_strided, (along,), work, lanes, lanes)


def copy_squares(source: Pointer, target: Pointer, extents: Shape, reads: Shape, writes: Shape) -> int:
    """For a last axis that is contiguous in the source, and a middle one that is in the target.

    It goes in bands along the side whose lines lie further apart. If that is the target, it asks for the next band
    meanwhile, since stores wait for their lines one at a time.
    """
    lanes, (planes, rows, length) = lanes_of(source), extents
    follows_source = abs(reads[1]) >= abs(writes[2])
    bands, band = (rows, length) if follows_source else (length, rows)
    apart, close = (reads[1], writes[2]) if follows_source else (writes[2], reads[1])
    for plane in range(planes):
        first_read, first_write = source + plane * reads[0], target + plane * writes[0]
        for start in range(0, bands, lanes):
            # After the last band comes the first again, in the block that lies further along it.
            coming, further = (start + lanes, 0) if start + lanes < bands else (0, band)
            for along in range(0, band, lanes):
                if not follows_source and abs(apart) > 4 * lanes:
                    for line in range(coming, min(coming + lanes, bands)):
                        prefetch(first_write, line * apart + further + along)
                row, i = (start, along) if follows_source else (along, start)
                # A square at the edge moves back to be whole, and copies some elements again.
                row, i = max(min(row, rows - lanes), 0), max(min(i, length - lanes), 0)
                read, write = first_read + (row * reads[1] + i), first_write + (i * writes[2] + row)
                if start == 0 and close <= 4 * lanes:
                    _ask_ahead(write if follows_source else read, close, lanes)
                transpose(read, reads[1], write, writes[2], rows - row, length - i)
    return 0


def copy_unzipping(source: Pointer, target: Pointer, extents: Shape, reads: Shape, writes: Shape) -> int:
    """For a last axis with a small step in the source, whose vectors are that many times as wide as the target's.

    Rows that lie between each other's elements, as the channels of pixels do, share their loads.
    """
    lanes, (planes, rows, length) = lanes_of(target), extents
    spacing = lanes_of(source) // lanes
    fields = rows if reads[1] == 1 and rows <= spacing else 1
    # A vector's loads cover the gap after its last element, and after the very last there may be no memory.
    whole = (length if fields == spacing else length - 1) & -lanes
    for plane in range(planes):
        for row in range(1 if fields == rows else rows):
            read, write = source + (plane * reads[0] + row * reads[1]), target + (plane * writes[0] + row * writes[1])
            for i in range(0, whole, lanes):
                _store_fields(write + i, writes[1], load(read, i * spacing), fields)
            if whole < length:
                left = length - whole
                last = load(read, whole * spacing, (left - 1) * spacing + fields)
                _store_fields(write + whole, writes[1], last, fields, left)
    return 0


def copy_zipping(source: Pointer, target: Pointer, extents: Shape, reads: Shape, writes: Shape) -> int:
    """For a few rows that take turns in a target with no gaps. Its vectors are that many times the source's."""
    lanes, (planes, _, length) = lanes_of(source), extents
    fields, whole = lanes_of(target) // lanes, length & -lanes
    for plane in range(planes):
        read, write = source + plane * reads[0], target + plane * writes[0]
        for i in range(0, whole, lanes):
            _ask_ahead(write + i * fields, fields, lanes)
            store(write, i * fields, _load_fields(read + i, reads[1], write))
        if whole < length:
            left = length - whole
            store(write, whole * fields, _load_fields(read + whole, reads[1], write, left), left * fields)
    return 0


def copy_reversing(source: Pointer, target: Pointer, extents: Shape, reads: Shape, writes: Shape) -> int:
    """For a last axis that runs backwards in the source."""
    lanes, (planes, rows, length) = lanes_of(source), extents
    whole = length & -lanes
    for plane in range(planes):
        for row in range(rows):
            read, write = source + (plane * reads[0] + row * reads[1]), target + (plane * writes[0] + row * writes[1])
            for i in range(0, whole, lanes):
                store(write, i, _reversed(load(read, 1 - lanes - i)))
            for i in range(whole, length):
                write[i] = read[-i]
    return 0


def copy_repeating(source: Pointer, target: Pointer, extents: Shape, reads: Shape, writes: Shape) -> int:
    """For rows that are all the same, in a target with no gaps. Once they fill whole vectors, those are copied on."""
    lanes, (planes, rows, length) = lanes_of(target), extents
    period, total = lanes * length, rows * length
    for plane in range(planes):
        read, write = source + plane * reads[0], target + plane * writes[0]
        for row in range(min(rows, lanes)):
            for i in range(length):
                write[row * length + i] = read[i * reads[2]]
        for i in range(period, total, lanes):
            store(write, i, load(write, i - period), total - i)
    return 0


def copy_counting(source: Pointer, target: Pointer, extents: Shape, reads: Shape, writes: Shape) -> int:
    """Writes the offset in elements of each place in the source, which is never read. The target's rows are dense."""
    lanes, (planes, rows, length) = lanes_of(target), extents
    first = address_of(source) // (address_of(source + 1) - address_of(source))
    for plane in range(planes):
        for row in range(rows):
            write = target + (plane * writes[0] + row * writes[1])
            numbers = _lane_numbers(target) * reads[2] + (first + plane * reads[0] + row * reads[1])
            for i in range(0, length, lanes):
                store(write, i, numbers + i * reads[2], length - i)
    return 0


def _ask_ahead(start: Pointer, vectors: int, lanes: int) -> None:
    for vector in range(vectors):
        prefetch(start, ELEMENTS_AHEAD + vector * lanes)


@primitive(lambda pointer, step, zipped, fields, count=None: types.none)
def _store_fields(
    e: Emitter, pointer: ir.Value, step: ir.Value, zipped: ir.Value, fields: ir.Value, count: ir.Value | None = None
) -> None:
    """Deals the lanes of `zipped` out to vectors, and stores the first `fields` of those `step` apart."""
    spacing = zipped.type.count // e.types[0].lanes
    for field in range(spacing):
        with e.builder.if_then(e.builder.icmp_signed("<", I64(field), fields)):
            vector = e.shuffle(zipped, zipped, list(range(field, zipped.type.count, spacing)))
            write_lanes(e, pointer, e.builder.mul(step, I64(field)), vector, count)


@primitive(lambda pointer, step, like, count=None: like.vector)
def _load_fields(
    e: Emitter, pointer: ir.Value, step: ir.Value, like: ir.Value, count: ir.Value | None = None
) -> ir.Value:
    """Vectors that lie `step` apart, with their lanes taken in turn to fill one as wide as those of `like`."""
    lanes, width = e.types[0].lanes, e.result.lanes
    fields, zipped = width // lanes, e.result.llvm(None)
    for field in range(fields):
        vector = read_lanes(e, pointer, e.builder.mul(step, I64(field)), lanes, count)
        spread = e.shuffle(vector, vector, [lane // fields for lane in range(width)])
        zipped = e.shuffle(zipped, spread, [width + lane if lane % fields == field else lane for lane in range(width)])
    return zipped


@primitive(lambda vector: vector)
def _reversed(e: Emitter, vector: ir.Value) -> ir.Value:
    return e.shuffle(vector, vector, list(reversed(range(e.result.lanes))))


@primitive(lambda pointer: pointer.vector)
def _lane_numbers(e: Emitter, pointer: ir.Value) -> ir.Value:
    return e.result.llvm(list(range(e.result.lanes)))
