"""The orders of its axes in which a tensor of a pass may lie."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from perflab.core.layout import Layout, Shape, dense_strides
from perflab.fusion.walk import strides_in_order
from perflab.network.placement import Inexpressible, Placement
from perflab.network.values import Value


def possible_steps(root: Value, uses: Sequence[Value], layout: Layout) -> Iterator[Shape]:
    """Those that can express all its `uses`, the likeliest first. Its own steps are always among them.

    The others move a run of neighbouring axes innermost, as channels-last moves the channels.
    """
    rank = len(root.shape)
    candidates = [dense_strides(root.shape, layout), root.steps] if rank in (4, 5) else [root.steps]
    moving = root.placement().order
    single = [axis for axis in range(rank) if axis not in moving]
    for order in (moving, sorted(moving)):
        for start, end in combinations(range(len(order) + 1), 2):
            candidates.append(strides_in_order(root.shape, [*single, *order[:start], *order[end:], *order[start:end]]))
    views = [value for value in uses if value.base]
    for steps in dict.fromkeys(candidates):
        try:
            for view in views:
                view.placement(steps)
        except Inexpressible:
            continue
        yield steps


def steps_for_images(root: Value, uses: Sequence[Value], images: Sequence[Value], layout: Layout) -> Shape:
    """The steps that put the most of its `images` in this layout, and the fewest of the rest in none."""
    best, least = root.steps, (len(images) + 1, 0)
    for steps in possible_steps(root, uses, layout):
        found = [_layouts_of(image.placement(steps)) for image in images]
        misfits = sum(not each for each in found), sum(layout not in each for each in found)
        if misfits == (0, 0):
            return steps
        if misfits < least:
            best, least = steps, misfits
    return best


def one_for_each_inner_axis(root: Value, uses: Sequence[Value], layout: Layout) -> list[Shape]:
    found: dict[Shape, Shape] = {}
    for steps in (root.steps, *possible_steps(root, uses, layout)):
        found.setdefault(tuple(Placement(root.shape, steps).order[-1:]), steps)
    return list(found.values())


def _layouts_of(image: Placement) -> list[Layout]:
    """Kernels take vectors along the channels, or along the last axis of the pixels."""
    order = [axis for axis in image.order if image.steps[axis]]
    pixels = [axis for axis in order if axis > 1]
    if not pixels or order[-1] == max(pixels):
        return ["channels_first"] if pixels and 1 in order else ["channels_first", "channels_last"]
    return ["channels_last"] if order[-1] == 1 else []
