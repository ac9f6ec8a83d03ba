"""Integer index arithmetic, kept in one canonical form so that equal addresses compare equal."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any


@dataclass(frozen=True)
class Variable:
    """A loop counter, from 0 up to `extent`."""

    name: str
    extent: Index

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Size:
    """An integer passed at run time, with the range its caller promises."""

    name: str
    least: float
    most: float

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Quotient:
    numerator: Index
    divisor: int

    def __str__(self) -> str:
        numerator = str(self.numerator)
        return f"({numerator if numerator.isidentifier() else f'({numerator})'} // {self.divisor})"


@dataclass(frozen=True)
class Lookup:
    """An entry of an integer table."""

    table: str
    position: Index

    def __str__(self) -> str:
        return f"{self.table}[{self.position}]"


Atom = Variable | Size | Quotient | Lookup
Term = tuple[tuple[Atom, ...], int]


@dataclass(frozen=True)
class Index:
    """A sum of terms, each a product of atoms times an integer."""

    terms: tuple[Term, ...] = ()

    @staticmethod
    def of(value: Index | Atom | int) -> Index:
        if isinstance(value, Index):
            return value
        if isinstance(value, Atom):
            return Index((((value,), 1),))
        if isinstance(value, Integral):
            return _collect([((), int(value))])
        raise TypeError(f"an index is made of axes and integers, not {value!r}")

    def __add__(self, other: Index | int) -> Index:
        return _collect(self.terms + Index.of(other).terms)

    def __mul__(self, other: Index | int) -> Index:
        return _collect((a + b, m * n) for a, m in self.terms for b, n in Index.of(other).terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index | int) -> Index:
        return self + -Index.of(other)

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def floor_divide(self, divisor: int) -> Index:
        if all(factor % divisor == 0 for atoms, factor in self.terms if atoms):
            return _collect((atoms, factor // divisor) for atoms, factor in self.terms)
        least, most = self.bounds()
        if math.isfinite(most - least) and least // divisor == most // divisor:
            return Index.of(int(least // divisor))
        return Index.of(Quotient(self, divisor))

    def ceil_divide(self, divisor: int) -> Index:
        return (self + (divisor - 1)).floor_divide(divisor)

    @property
    def constant(self) -> int | None:
        """The value, when it is known before run time."""
        if any(atoms for atoms, _ in self.terms):
            return None
        return sum(factor for _, factor in self.terms)

    def atoms(self) -> Iterator[Atom]:
        """Every atom, those inside quotients and lookups included."""
        for atoms, _ in self.terms:
            for atom in atoms:
                yield atom
                if isinstance(atom, Quotient):
                    yield from atom.numerator.atoms()
                elif isinstance(atom, Lookup):
                    yield from atom.position.atoms()

    def mentions(self, name: str) -> bool:
        return any(isinstance(atom, Variable) and atom.name == name for atom in self.atoms())

    def substitute(self, values: Mapping[str, Index]) -> Index:
        def replace(atom: Atom) -> Index:
            if isinstance(atom, Quotient):
                return atom.numerator.substitute(values).floor_divide(atom.divisor)
            if isinstance(atom, Lookup):
                return Index.of(Lookup(atom.table, atom.position.substitute(values)))
            return values.get(atom.name, Index.of(atom))

        return Index.of(self._fold(replace))

    def evaluate(self, values: Mapping[str, int], read: Callable[[str, int], int]) -> int:
        def value(atom: Atom) -> int:
            if isinstance(atom, Quotient):
                return atom.numerator.evaluate(values, read) // atom.divisor
            if isinstance(atom, Lookup):
                return read(atom.table, atom.position.evaluate(values, read))
            return values[atom.name]

        return self._fold(value)

    def _fold(self, value: Callable[[Atom], Any]) -> Any:
        return sum(math.prod(map(value, atoms), start=factor) for atoms, factor in self.terms)

    def bounds(self) -> tuple[float, float]:
        """A range that holds every value this index can take."""
        least = most = 0.0
        for atoms, factor in self.terms:
            corners: list[float] = [factor]
            for atom in atoms:
                corners = [a * b if a and b else 0 for a in corners for b in _atom_bounds(atom)]
            least, most = least + min(corners), most + max(corners)
        return least, most

    def __str__(self) -> str:
        text = ""
        for atoms, factor in self.terms:
            parts = [str(abs(factor))] if abs(factor) != 1 or not atoms else []
            text += (" - " if factor < 0 else " + ") + " * ".join(parts + [str(atom) for atom in atoms])
        return text.removeprefix(" + ").strip() or "0"


def size(name: str, least: float = 0, most: float = math.inf) -> Index:
    return Index.of(Size(name, least, most))


def stride(name: str) -> Index:
    return size(name, least=-math.inf)


def lookup(table: str, position: Index) -> Index:
    return Index.of(Lookup(table, position))


def _collect(terms: Iterable[Term]) -> Index:
    totals: Counter[tuple[Atom, ...]] = Counter()
    for atoms, factor in terms:
        totals[tuple(sorted(atoms, key=str))] += factor
    kept = [term for term in totals.items() if term[1]]
    return Index(tuple(sorted(kept, key=lambda term: (term[1] < 0, not term[0], list(map(str, term[0]))))))


def _atom_bounds(atom: Atom) -> tuple[float, float]:
    match atom:
        case Variable(extent=extent):
            return 0, max(extent.bounds()[1] - 1, 0)
        case Size(least=least, most=most):
            return least, most
        case Quotient(numerator, divisor):
            least, most = (end // divisor if math.isfinite(end) else end for end in numerator.bounds())
            return least, most
    return -math.inf, math.inf
