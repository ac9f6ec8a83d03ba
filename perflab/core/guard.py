"""Tells whether the objects that a function reads are still as they were.

Its users differ only in how they find those objects: a fused function by proxies, a whole model by watching each line
run, and a user's kernel, which must not be run, from the names in its code.
"""

from collections.abc import Callable, Collection
from functools import lru_cache
from itertools import chain
from operator import attrgetter, call, is_
from types import CellType, CodeType
from typing import Any, cast

Read = Callable[[Any], Any]
# Stands for a name that is not bound, or a cell that is empty.
ABSENT: Any = object()
# All that can be replaced in a function itself.
FUNCTION_PARTS = attrgetter("__code__"), attrgetter("__defaults__"), attrgetter("__kwdefaults__")
_NO_LABEL = "its own attributes"


def contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


class _Readings:
    """Each of the `values` is what `read(key)` gave. They are checked on every call, so no loop here is in Python."""

    def __init__(self) -> None:
        self.reads, self.keys, self.values, self.labels = list[Read](), list[Any](), list[Any](), list[str]()

    def take(self, read: Read, key: Any, label: str) -> Any:
        value = read(key)
        self.reads.append(read)
        self.keys.append(key)
        self.values.append(value)
        self.labels.append(label or _NO_LABEL)
        return value

    def now(self) -> list[Any]:
        return list(map(call, self.reads, self.keys))


class Guard:
    """Each thing is watched under a label, which names it to the user."""

    def __init__(self, immutable_types: Collection[type] = ()) -> None:
        self._immutable_types = immutable_types
        self._identical, self._equal = _Readings(), _Readings()
        self._collections, self._items, self._item_labels = list[Collection[Any]](), list[Any](), list[str]()

    def watch_object(self, read: Read, key: Any, label: str) -> Any:
        """`read(key)` must stay the same object, which is returned."""
        return self._identical.take(read, key, label)

    def watch_value(self, read: Read, key: Any, label: str) -> None:
        """`read(key)` must stay equal."""
        self._equal.take(read, key, label)

    def watch_items(self, collection: Collection[Any], label: str) -> list[Any]:
        """It must keep the same objects in the same order, which are returned."""
        self.watch_value(len, collection, label)
        items = list(collection)
        if items:
            self._collections.append(collection)
            self._items += items
            self._item_labels += [label or _NO_LABEL] * len(items)
        return items

    def change(self) -> str | None:
        """The label of something that has changed."""
        equal, identical = self._equal, self._identical
        if (now := equal.now()) != equal.values:
            return next(label for a, b, label in zip(now, equal.values, equal.labels, strict=True) if a != b)
        if label := self._replaced(identical.now(), identical.values, identical.labels):
            return label
        return self._replaced(list(chain.from_iterable(self._collections)), self._items, self._item_labels)

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys([*self._identical.labels, *self._equal.labels]))

    def compiled(self) -> Callable[[], bool]:
        """A test that nothing watched so far has changed. It is one expression, for calls of about a microsecond."""
        identical, equal = self._identical, self._equal
        scope = {"change": self.change, "is_": is_, "chain": chain, "held": self._collections, "items": self._items}
        readings = zip(
            identical.reads + equal.reads, identical.keys + equal.keys, identical.values + equal.values, strict=True
        )
        for number, (read, key, value) in enumerate(readings):
            scope |= {f"read{number}": read, f"key{number}": key, f"value{number}": value}
        exec(_test_of(len(identical.reads), len(equal.reads), bool(self._items)), scope)
        return cast(Callable[[], bool], scope.pop("holds"))

    def _replaced(self, now: list[Any], before: list[Any], labels: list[str]) -> str | None:
        if all(map(is_, now, before)):
            return None
        return next((label for a, b, label in zip(now, before, labels, strict=False) if not self.is_alike(a, b)), None)

    def is_alike(self, a: Any, b: Any) -> bool:
        """A number that is set again to the same value is no change. 1 is not 1.0, nor 0.0 -0.0."""
        if a is b:
            return True
        if type(a) is tuple and type(b) is tuple:
            return len(a) == len(b) and all(map(self.is_alike, a, b))
        return type(a) is type(b) and type(a) in self._immutable_types and a == b and repr(a) == repr(b)


_TEST = """
def holds():
    try:
        return {} or change() is None
    except AttributeError:  # what was read has been deleted
        return False
"""


@lru_cache(256)
def _test_of(identical: int, equal: int, has_items: bool) -> CodeType:
    tests = [f"read{n}(key{n}) {'is' if n < identical else '=='} value{n}" for n in range(identical + equal)]
    if has_items:
        tests.append("all(map(is_, chain(*held), items))")
    return compile(_TEST.format(" and ".join(tests) or "True"), "<guard>", "exec")
