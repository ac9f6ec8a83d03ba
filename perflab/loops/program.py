"""The lowered form: plain loops over vector statements. A scalar is a vector of one lane."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from perflab.loops.index import Index
from perflab.loops.nest import Nest


@dataclass(frozen=True)
class Lanes:
    """A vector of `width` lanes, of which the first `min(limits)` are active."""

    width: int = 1
    limits: tuple[Index, ...] = ()


@dataclass(frozen=True)
class Access:
    """Lane n is `buffer[offset + n * step]`. Inactive lanes touch no memory."""

    buffer: str
    offset: Index
    step: Index
    lanes: Lanes


@dataclass(frozen=True)
class Splat:
    """In the type of the buffer that it is `like`."""

    value: float
    width: int
    like: str


@dataclass(frozen=True)
class Register:
    name: str


@dataclass(frozen=True)
class Apply:
    """One of + - * /, or "fma" (`a * b + c`, rounded once), or a function that the back end provides."""

    symbol: str
    operands: tuple[Expression, ...]


@dataclass(frozen=True)
class Select:
    flag: Index
    chosen: Expression
    otherwise: Expression


@dataclass(frozen=True)
class Masked:
    """`active` in the active lanes, and `otherwise` in the rest."""

    active: Expression
    otherwise: Expression
    lanes: Lanes


Expression = Access | Splat | Register | Apply | Select | Masked


@dataclass(frozen=True)
class Assign:
    register: Register
    value: Expression


@dataclass(frozen=True)
class Store:
    target: Access
    value: Expression


@dataclass(frozen=True)
class Prefetch:
    """A hint to bring an element towards the core. It need not exist."""

    target: Access


@dataclass(frozen=True)
class Visit:
    """Marks where a point of the nest is computed, as (first lane, step) per axis. It emits no code."""

    point: Mapping[str, tuple[Index, Index]]
    lanes: Lanes


@dataclass(frozen=True)
class For:
    name: str
    extent: Index
    parallel: bool
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class IfPositive:
    room: Index
    body: tuple[Statement, ...]


Statement = Assign | Store | Prefetch | Visit | For | IfPositive


@dataclass(frozen=True)
class Program:
    nests: tuple[Nest, ...]
    body: tuple[Statement, ...]

    @property
    def nest(self) -> Nest:
        return self.nests[-1]


def walk(statements: Sequence[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if isinstance(statement, For | IfPositive):
            yield from walk(statement.body)
