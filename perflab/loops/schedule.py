"""In what order to compute a nest. Every method returns a new schedule, or refuses with the reason."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from perflab.core.errors import ScheduleError
from perflab.loops.index import Index, Variable
from perflab.loops.nest import Nest, is_count
from perflab.loops.order import Loop, LoopOrder, Mark, Split, Uneven
from perflab.loops.outline import outline
from perflab.loops.tree import Node, Range, Step, grow_tree

MAX_LANES = 64
# Compile time grows with the statements, to tens of seconds at this many.
MAX_STATEMENTS = 2048


@dataclass(frozen=True, init=False, repr=False)
class Schedule:
    """A nest with its loops arranged. At first they are serial: the output's axes, then the summed ones.

    Each method returns a new schedule, or raises `ScheduleError` with the reason. Printing one shows its loops.

    Args:
        nest: What to compute.

    Example:
        >>> y, x = axis("y", 4), axis("x", 56)
        >>> copy = Schedule(Nest(Buffer("out", (4, 56))[y, x], Buffer("image", (4, 56))[y, x]))
        >>> copy.loops
        ('y', 'x')
    """

    _order: LoopOrder

    def __init__(self, nest: Nest) -> None:
        if not isinstance(nest, Nest):
            raise TypeError(f"nest must be a Nest, got {type(nest).__name__}")
        loops = tuple(Loop(variable.name, variable in nest.summed_axes) for variable in nest.axes)
        object.__setattr__(self, "_order", LoopOrder(nest, loops))

    @property
    def nest(self) -> Nest:
        return self._order.nest

    @property
    def loops(self) -> tuple[str, ...]:
        """The loops' names, outermost first."""
        return tuple(loop.name for loop in self._order.loops)

    def split(self, loop: str, factor: int, uneven: Uneven = "tail") -> Schedule:
        """Replace `loop` by `{loop}_outer` around `{loop}_inner`, which counts to `factor`.

        `for x in range(56)` by 16 becomes, with each way to treat an uneven end:

            tail:  for x_outer in range(3): for x_inner in range(16): ...
                   for x_outer in range(1): for x_inner in range(8): ...
            mask:  for x_outer in range(4): for x_inner in range(16): if 16 * x_outer + x_inner < 56: ...

        Args:
            loop: The name of a loop that is not yet marked.
            factor: The iterations of the inner loop.
            uneven: "tail" or "mask".

        Example:
            >>> y, x = axis("y", 4), axis("x", 56)
            >>> copy = Schedule(Nest(Buffer("out", (4, 56))[y, x], Buffer("image", (4, 56))[y, x]))
            >>> copy.split("x", 16, "mask").loops
            ('y', 'x_outer', 'x_inner')
        """
        parent = self._serial_loop(loop, "split")
        if not is_count(factor):
            raise _refusal("split", loop, f"factor must be a positive integer, got {factor!r}")
        if uneven not in ("tail", "mask"):
            raise _refusal("split", loop, f"uneven must be 'tail' or 'mask', got {uneven!r}")
        split = Split(loop, f"{loop}_outer", f"{loop}_inner", int(factor), uneven)
        for name in (split.outer, split.inner):
            if name in self.nest.names:
                raise _refusal("split", loop, f"the name {name!r} is taken")
        loops, place = list(self._order.loops), self.loops.index(loop)
        loops[place : place + 1] = replace(parent, name=split.outer), replace(parent, name=split.inner)
        return self._with(loops, (*self._order.splits, split))._checked("split", loop)

    def reorder(self, *loops: str) -> Schedule:
        """Put the named loops in this order, in the places that they hold now. Any order is legal.

        Args:
            *loops: The names of some loops, outermost first.

        Example:
            >>> y, x = axis("y", 4), axis("x", 56)
            >>> copy = Schedule(Nest(Buffer("out", (4, 56))[y, x], Buffer("image", (4, 56))[y, x]))
            >>> copy.split("x", 16).reorder("x_outer", "y").loops
            ('x_outer', 'y', 'x_inner')
        """
        moved = [self._loop(name, "reorder") for name in loops]
        for name in loops:
            if loops.count(name) > 1:
                raise _refusal("reorder", name, "it is named twice")
        incoming = iter(moved)
        order = [next(incoming) if loop in moved else loop for loop in self._order.loops]
        return self._with(order, self._order.splits)._checked("reorder", ", ".join(loops))

    def vectorize(self, loop: str) -> Schedule:
        """Run all iterations of `loop` at once, one in each lane of a vector.

        Args:
            loop: The name of a loop that is not summed over, and has at most 64 iterations.

        Example:
            >>> y, x = axis("y", 4), axis("x", 56)
            >>> copy = Schedule(Nest(Buffer("out", (4, 56))[y, x], Buffer("image", (4, 56))[y, x]))
            >>> in_vectors = copy.split("x", 16).vectorize("x_inner")
        """
        marked = self._mark_independent(loop, "vector", "vectorize")
        axis = next((split.parent for split in self._order.ancestry(loop)), loop)
        moved = {axis: Index.of(next(v for v in self.nest.axes if v.name == axis)) + 1}
        for element in self.nest.elements:
            step = element.offset.substitute(moved) - element.offset
            if any(isinstance(atom, Variable) and atom.name == axis for atom in step.atoms()):
                raise _refusal("vectorize", loop, f"the lanes of {element} are not evenly spaced")
        return marked

    def unroll(self, loop: str) -> Schedule:
        """Write out every iteration of `loop`.

        Sums stay in registers when each output loop inside the first summed loop is unrolled or a vector.

        Args:
            loop: The name of a loop. A schedule may have up to 2,048 statements in all.

        Example:
            >>> y, x = axis("y", 4), axis("x", 56)
            >>> copy = Schedule(Nest(Buffer("out", (4, 56))[y, x], Buffer("image", (4, 56))[y, x]))
            >>> four_rows_at_once = copy.reorder("x", "y").unroll("y")
        """
        return self._mark(loop, "unrolled", "unroll")

    def parallel(self, loop: str) -> Schedule:
        """Share the iterations of `loop` among the threads.

        Args:
            loop: The name of a loop that is not summed over.

        Example:
            >>> y, x = axis("y", 4), axis("x", 56)
            >>> copy = Schedule(Nest(Buffer("out", (4, 56))[y, x], Buffer("image", (4, 56))[y, x]))
            >>> by_rows = copy.parallel("y")
        """
        return self._mark_independent(loop, "parallel", "parallelize")

    def __repr__(self) -> str:
        return outline(self._order)

    def _with(self, loops: Sequence[Loop], splits: tuple[Split, ...]) -> Schedule:
        schedule = Schedule(self.nest)
        object.__setattr__(schedule, "_order", LoopOrder(self.nest, tuple(loops), splits))
        return schedule

    def _loop(self, name: str, verb: str) -> Loop:
        if name not in self.loops:
            raise _refusal(verb, name, f"there is no such loop; the loops are {', '.join(self.loops)}")
        return self._order.loops[self.loops.index(name)]

    def _serial_loop(self, name: str, verb: str) -> Loop:
        loop = self._loop(name, verb)
        if loop.mark != "serial":
            raise _refusal(verb, name, f"it is already marked {loop.mark}")
        return loop

    def _mark_independent(self, name: str, mark: Mark, verb: str) -> Schedule:
        if self._serial_loop(name, verb).summed:
            raise _refusal(verb, name, "it is summed over, so its iterations all write the same output")
        for other in self._order.loops:
            if other.mark == mark:
                raise _refusal(verb, name, f"{other.name!r} is already the {mark} loop")
        return self._mark(name, mark, verb)

    def _mark(self, name: str, mark: Mark, verb: str) -> Schedule:
        target = self._serial_loop(name, verb)
        loops = [replace(loop, mark=mark) if loop == target else loop for loop in self._order.loops]
        return self._with(loops, self._order.splits)._checked(verb, name)

    def _checked(self, verb: str, name: str) -> Schedule:
        tree = tree_of(self)
        for node in _ranges(tree):
            extent = node.extent.constant
            if node.mark in ("unrolled", "vector") and extent is None:
                raise _refusal(verb, name, "its extent is known only at run time; split it first")
            if node.mark == "vector" and (extent or 0) > MAX_LANES:
                raise _refusal(verb, name, f"{extent} lanes are more than {MAX_LANES}; split it first")
        if (count := _statements(tree)) > MAX_STATEMENTS:
            raise _refusal(verb, name, f"that makes {count} statements, and the limit is {MAX_STATEMENTS}")
        return self


def across_lanes(schedule: Schedule, loop: str) -> Schedule:
    """`vectorize`, of a summed loop too. Each lane then keeps a total, and the back end combines them at the end."""
    return schedule._mark(loop, "vector", "vectorize")


def summed_lanes(schedule: Schedule) -> int:
    """The width of the summed loop that is a vector, or 0."""
    names = [loop.name for loop in schedule._order.loops if loop.summed and loop.mark == "vector"]
    return next(
        (node.extent.constant or 0 for name in names for node in _ranges(tree_of(schedule)) if node.name == name), 0
    )


def tree_of(schedule: Schedule) -> tuple[Node, ...]:
    return grow_tree(schedule._order)


def _refusal(verb: str, loop: str, reason: str) -> ScheduleError:
    return ScheduleError(f"cannot {verb} loop {loop!r}: {reason}")


def _ranges(nodes: Sequence[Node]) -> Iterator[Range]:
    for node in nodes:
        if isinstance(node, Range):
            yield node
        if not isinstance(node, Step):
            yield from _ranges(node.body)


def _statements(nodes: Sequence[Node]) -> int:
    count = 0
    for node in nodes:
        copies = node.extent.constant if isinstance(node, Range) and node.mark == "unrolled" else 1
        count += 1 if isinstance(node, Step) else (copies or 0) * _statements(node.body)
    return count
