"""What to compute: one value per output point, optionally reduced over further axes."""

from __future__ import annotations

import keyword
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from perflab.core.errors import ScheduleError
from perflab.loops.index import Index, Lookup, Size, Variable


def check_name(name: str, kind: str) -> None:
    """Names reach generated source, which keeps those with a leading underscore for itself."""
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
        raise ScheduleError(f"{kind} name {name!r} must be a Python identifier")
    if name.startswith("_"):
        raise ScheduleError(f"{kind} name {name!r} must not start with an underscore")


def is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


def axis(name: str, extent: int | Index) -> Index:
    """Make a loop that counts from 0 up to `extent`. Add and scale axes to index a buffer.

    Args:
        name: What a schedule calls the loop.
        extent: The number of iterations.

    Example:
        >>> x, k = axis("x", 56), axis("k", 3)
        >>> element = Buffer("row", (113,))[2 * x + k]
    """
    check_name(name, "axis")
    if not (isinstance(extent, Index) or is_count(extent)):
        raise ScheduleError(f"axis {name!r}: extent must be a positive integer, got {extent!r}")
    return Index.of(Variable(name, Index.of(extent)))


class Value:
    """A floating-point expression, built with + - * / from buffer elements and numbers."""

    def __add__(self, other: Value | float) -> Value:
        return Operation("+", (self, as_value(other)))

    def __radd__(self, other: float) -> Value:
        return as_value(other) + self

    def __sub__(self, other: Value | float) -> Value:
        return Operation("-", (self, as_value(other)))

    def __rsub__(self, other: float) -> Value:
        return as_value(other) - self

    def __mul__(self, other: Value | float) -> Value:
        return Operation("*", (self, as_value(other)))

    def __rmul__(self, other: float) -> Value:
        return as_value(other) * self

    def __truediv__(self, other: Value | float) -> Value:
        return Operation("/", (self, as_value(other)))

    def __rtruediv__(self, other: float) -> Value:
        return as_value(other) / self

    def __neg__(self) -> Value:
        return self * -1.0


@dataclass(frozen=True)
class Number(Value):
    value: float

    def __str__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class Total(Value):
    """The running or finished sum of one output point."""

    def __str__(self) -> str:
        return "total"


@dataclass(frozen=True)
class Defined(Value):
    """One of a nest's definitions, computed once however often it is used."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Element(Value):
    """Where one of `margins` is not positive, it reads as zero and touches no memory: padding without a copy."""

    buffer: Buffer
    indices: tuple[Index, ...]
    margins: tuple[Index, ...] = ()

    @property
    def offset(self) -> Index:
        return sum((i * step for i, step in zip(self.indices, self.buffer.strides, strict=True)), Index())

    def __str__(self) -> str:
        return f"{self.buffer.name}[{', '.join(map(str, self.indices))}]"


@dataclass(frozen=True)
class Operation(Value):
    """`symbol` is one of + - * /, or names a function that the back end provides."""

    symbol: str
    operands: tuple[Value, ...]

    def __str__(self) -> str:
        if self.symbol.isidentifier():
            return f"{self.symbol}({', '.join(map(str, self.operands))})"
        parts = [f"({value})" if isinstance(value, Operation) else str(value) for value in self.operands]
        return f" {self.symbol} ".join(parts)


@dataclass(frozen=True)
class Choice(Value):
    """`chosen` where the run-time integer `flag` is not zero, else `otherwise`. Both are read."""

    flag: Index
    chosen: Value
    otherwise: Value

    def __str__(self) -> str:
        return f"({self.chosen} if {self.flag} else {self.otherwise})"


def as_value(value: Value | float) -> Value:
    if isinstance(value, Value):
        return value
    if isinstance(value, Real):
        return Number(float(value))
    raise TypeError(f"a value is made of buffer elements and numbers, not {value}")


def exp(value: Value | float) -> Value:
    """Raise e to a power, inside a nest.

    Args:
        value: An expression of buffers' elements, or a number.

    Example:
        >>> x = Buffer("x", (8,))[axis("i", 8)]
        >>> sigmoid = 1 / (1 + exp(0 - x))
    """
    return Operation("exp", (as_value(value),))


def maximum(a: Value | float, b: Value | float) -> Value:
    """Take the greater of two values, inside a nest. It is NaN if either is.

    Args:
        a: An expression of buffers' elements, or a number.
        b: Another.

    Example:
        >>> relu = maximum(Buffer("x", (8,))[axis("i", 8)], 0)
    """
    return Operation("maximum", (as_value(a), as_value(b)))


def parts_of(value: Value) -> Iterator[Value]:
    yield value
    if isinstance(value, Operation | Choice):
        for operand in value.operands if isinstance(value, Operation) else (value.chosen, value.otherwise):
            yield from parts_of(operand)


def at_point(value: Value, point: Mapping[str, Index]) -> Value:
    """`value` with each axis replaced by its entry in `point`."""
    match value:
        case Element(buffer, indices, margins):
            return Element(buffer, *(tuple(index.substitute(point) for index in part) for part in (indices, margins)))
        case Operation(symbol, operands):
            return Operation(symbol, tuple(at_point(operand, point) for operand in operands))
        case Choice(flag, chosen, otherwise):
            return Choice(flag, at_point(chosen, point), at_point(otherwise, point))
    return value


@dataclass(frozen=True, init=False)
class Buffer:
    """A named array. Index it with axes to get an element.

    Args:
        name: The keyword by which its array is passed.
        shape: Its lengths, in row-major order. An index that could leave them is refused.
        strides: In place of a shape, the steps in elements of a bare pointer. Only perflab's own kernels run those.

    Example:
        >>> y, x = axis("y", 8), axis("x", 56)
        >>> element = Buffer("image", (8, 58))[y, x + 2]
    """

    name: str
    shape: tuple[int, ...] | None
    strides: tuple[Index, ...]

    def __init__(self, name: str, shape: Sequence[int] | None = None, *, strides: Sequence[Index | int] = ()) -> None:
        check_name(name, "buffer")
        if not strides:
            if not isinstance(shape, Sequence) or not all(map(is_count, shape)):
                raise ScheduleError(f"buffer {name!r}: shape must hold positive integers, got {shape!r}")
            strides = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "shape", None if shape is None else tuple(shape))
        object.__setattr__(self, "strides", tuple(map(Index.of, strides)))

    def __getitem__(self, key: Index | int | tuple[Index | int, ...]) -> Element:
        indices = tuple(map(Index.of, key if isinstance(key, tuple) else (key,)))
        if len(indices) != len(self.strides):
            raise ScheduleError(f"buffer {self.name!r} takes {len(self.strides)} indices, got {len(indices)}")
        element = Element(self, indices)
        for index, length in zip(indices, self.shape or (), strict=False):
            least, most = index.bounds()
            if least < 0 or most >= length:
                raise ScheduleError(
                    f"{element} is out of bounds: {index} spans {least:g} to {most:g}, "
                    f"and {self.name!r} has shape {self.shape}"
                )
        return element


@dataclass(frozen=True, init=False)
class Nest:
    """What to compute: `output = epilogue(sum of value over the axes in sum_over)`, at every point of the output.

    Args:
        output: An element of a buffer, indexed by plain axes, each once.
        value: An expression of buffers' elements and numbers.
        sum_over: The axes to sum over.
        epilogue: A function from the finished sum to what is stored.
        max_over: In place of `sum_over`, the axes over which the greatest value is taken.

    Example:
        >>> i, j, k = axis("i", 4), axis("j", 8), axis("k", 16)
        >>> a, b, c = Buffer("a", (4, 16)), Buffer("b", (16, 8)), Buffer("c", (4, 8))
        >>> product = Nest(c[i, j], a[i, k] * b[k, j], sum_over=[k])
    """

    output: Element
    value: Value
    result: Value
    output_axes: tuple[Variable, ...]
    summed_axes: tuple[Variable, ...]
    definitions: tuple[tuple[Defined, Value], ...] = ()
    further_outputs: tuple[tuple[Element, Value], ...] = ()
    prefetches: tuple[Element, ...] = ()
    reduction: str = "sum"
    neutral: float = 0.0

    def __init__(
        self,
        output: Element,
        value: Value | float,
        sum_over: Sequence[Index] = (),
        epilogue: Callable[[Value], Value] | None = None,
        *,
        max_over: Sequence[Index] = (),
    ) -> None:
        if max_over:
            if sum_over:
                raise ScheduleError("a nest takes sum_over or max_over, and not both")
            sum_over = max_over
            reducing(self, "max", -math.inf)
        if not isinstance(output, Element):
            raise TypeError(f"output must be a buffer indexed by axes, such as out[y, x], got {output!r}")
        summed = (sum_over,) if isinstance(sum_over, Index) else sum_over
        total = Total() if summed else as_value(value)
        object.__setattr__(self, "output", output)
        object.__setattr__(self, "value", as_value(value))
        object.__setattr__(self, "result", as_value(epilogue(total)) if epilogue else total)
        object.__setattr__(self, "output_axes", tuple(_bare_axis(i, "output") for i in output.indices))
        object.__setattr__(self, "summed_axes", tuple(_bare_axis(i, f"{self.reduction}_over") for i in summed))
        self._check()

    @property
    def axes(self) -> tuple[Variable, ...]:
        return self.output_axes + self.summed_axes

    @property
    def elements(self) -> list[Element]:
        """Every element read or written, ending with `output`."""
        values = [self.value, self.result, *(part for pair in self.definitions + self.further_outputs for part in pair)]
        return [*(element for value in values for element in _elements(value)), *self.prefetches, self.output]

    @property
    def inputs(self) -> list[Buffer]:
        return list(dict.fromkeys(e.buffer for e in self.elements if e.buffer != self.output.buffer))

    @property
    def reads_output(self) -> bool:
        return self.output in self.elements[:-1]

    @property
    def tables(self) -> list[str]:
        return sorted({atom.table for i in self._indices() for atom in i.atoms() if isinstance(atom, Lookup)})

    @property
    def sizes(self) -> list[str]:
        return sorted({atom.name for i in self._indices() for atom in i.atoms() if isinstance(atom, Size)})

    @property
    def names(self) -> list[str]:
        buffers = [buffer.name for buffer in (*self.inputs, self.output.buffer)]
        return [*buffers, *self.tables, *self.sizes, *(variable.name for variable in self.axes)]

    def _indices(self) -> list[Index]:
        parts = [*parts_of(self.value), *parts_of(self.result)]
        flags = [part.flag for part in parts if isinstance(part, Choice)]
        return [
            *flags,
            *(i for e in self.elements for i in (e.offset, *e.margins)),
            *(variable.extent for variable in self.axes),
        ]

    def _check(self) -> None:
        for element in self.elements:
            if element.buffer == self.output.buffer and element != self.output:
                raise ScheduleError(f"{element} is read while {self.output} is written, so order would matter")
        for name in self.names:
            if self.names.count(name) > 1:
                raise ScheduleError(f"the name {name!r} is used for two axes or buffers")
        for value, allowed in ((self.value, self.axes), (self.result, self.output_axes)):
            for element in _elements(value):
                for atom in element.offset.atoms():
                    if isinstance(atom, Variable) and atom not in allowed:
                        reason = "is over by the epilogue" if atom in self.axes else "is not a loop of this nest"
                        raise ScheduleError(f"{element} uses axis {atom.name!r}, which {reason}")


def elementwise_nest(definitions: Sequence[tuple[Defined, Value]], outputs: Sequence[tuple[Element, Value]]) -> Nest:
    """A nest with no sum and several outputs. At each point, all definitions come before any write."""
    nest = Nest(*outputs[0])
    object.__setattr__(nest, "definitions", tuple(definitions))
    object.__setattr__(nest, "further_outputs", tuple(outputs[1:]))
    return nest


def reducing(
    nest: Nest,
    reduction: str,
    neutral: float,
    definitions: Sequence[tuple[Defined, Value]] = (),
    saved: Sequence[tuple[Element, Value]] = (),
) -> Nest:
    """By "sum", "compensated_sum", "max" or "min". Each term first computes `definitions`, and writes `saved`."""
    vars(nest).update(reduction=reduction, neutral=neutral, definitions=(*definitions,), further_outputs=(*saved,))
    return nest


def prefetching(nest: Nest, *elements: Element) -> Nest:
    """Each innermost step also asks for `elements`, and does not wait for them."""
    object.__setattr__(nest, "prefetches", elements)
    return nest


def _elements(value: Value) -> list[Element]:
    return [part for part in parts_of(value) if isinstance(part, Element)]


def _bare_axis(index: Index, role: str) -> Variable:
    atom = next(Index.of(index).atoms(), None)
    if not isinstance(atom, Variable) or index != Index.of(atom):
        raise ScheduleError(f"{role} takes plain axes, got {index}")
    return atom
