"""The causes of a slow function, in words, and the plain records that pass between the worker and its caller."""

import inspect
from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple


class Cause(StrEnum):
    """Their remedies are applied in this order, since the first ones move loops that the later ones work on."""

    STRIDED = "strided access"
    ONE_THREAD = "one thread"
    FLOAT64 = "float64"
    MATHS = "scalar maths"
    REDUCTION = "reduction"
    LAYOUT = "unknown layout"
    NEGATIVE_INDEX = "negative index"
    DIVISION = "division check"
    BOUNDS = "bounds check"
    ALLOCATION = "allocation"
    TEMPORARIES = "temporaries"
    INTERPRETER = "interpreter"


# What a remedy changes, other than the time. Those that are not here change nothing.
CHANGES = {
    Cause.STRIDED: "a sum over both of the swapped loops takes its terms in another order",
    Cause.ONE_THREAD: (
        "it runs on Numba's threads, which a forked process may not use; sums take their terms in another order, "
        "and a division by zero in that loop raises no error"
    ),
    Cause.FLOAT64: "those lines compute with the precision and the range of float32",
    Cause.MATHS: "those functions are within 4 ulp, and may differ from the C library's in the last bits",
    Cause.REDUCTION: "floating-point sums and products are taken in another order, and so round differently",
    Cause.DIVISION: "a division by zero raises no error: it gives inf or nan, or 0 for integers",
    Cause.BOUNDS: "an index out of bounds raises no error, and reaches other memory",
    Cause.TEMPORARIES: "sums are taken in another order, and functions such as exp are within 4 ulp",
    Cause.INTERPRETER: "integers wrap at 64 bits, indices are not checked, and globals are read once",
}


class Place(NamedTuple):
    file: str
    line: int


class Function(NamedTuple):
    """Names a Python function in any process."""

    name: str
    start: Place

    @staticmethod
    def of(function: Callable[..., object]) -> "Function":
        code = getattr(inspect.unwrap(function), "__code__", None)
        start = Place(code.co_filename, code.co_firstlineno) if code else Place("", 0)
        return Function(getattr(function, "__name__", type(function).__name__), start)


class Advice(NamedTuple):
    """`why` a line is slow, the `remedy` in words, and any `edit` as code."""

    why: str
    remedy: str
    edit: str = ""


class Site(NamedTuple):
    """A line at which a cause may lie."""

    place: Place
    advice: Advice


class Remedy(NamedTuple):
    """One change to a function, for a cause at some of its lines.

    One that `is_proven` holds for every input. Any other is an edit, for the user to judge and to make. It may still be
    measured: by compiling it if it `is_compiled`, or by passing some arguments with their axes in other `orders`.
    One that `needs_gain` is no finding unless a gain is measured.
    """

    cause: Cause
    function: Function
    sites: tuple[Site, ...]
    is_proven: bool = True
    is_compiled: bool = True
    orders: tuple[tuple[int, tuple[int, ...]], ...] = ()
    needs_gain: bool = True

    @property
    def can_be_measured(self) -> bool:
        return self.is_compiled or bool(self.orders)

    @property
    def places(self) -> set[Place]:
        return {site.place for site in self.sites}


Remedies = frozenset[Remedy]


class Work(NamedTuple):
    """What one call does. `method` says how it was counted, and `threads` is how many it runs on."""

    operations: int
    bytes: int
    method: str
    threads: int = 1
