"""A value of any type as plain contents, which outlive the next call and can be compared part by part."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from perflab.backends.cuda.arrays import is_device_array
from perflab.core.errors import WrongAnswerError
from perflab.measure.inputs import host_array
from perflab.measure.timeit.memory import Array
from perflab.runtime.tensors import is_tensor

# A NumPy array of numbers, a list or a dict of contents, or any other object, which is compared by `==`.
Contents = Any
# The keys and indices that lead to one part of some contents.
Path = tuple[Any, ...]
_NUMBERS = int, float, complex, np.number, np.bool


def contents_of(value: Any, note_array: Callable[[Array], None]) -> Contents:
    """`note_array` is shown each array that is copied."""

    def of(part: object) -> Contents:
        return contents_of(part, note_array)

    if value is None or isinstance(value, str | bytes) or callable(value):
        return value
    if isinstance(value, _NUMBERS):
        number = np.asarray(value)
        return value if number.dtype.hasobject else number
    if (parts := _parts_of_container(value)) is not None:
        return of(parts)
    if is_tensor(value) or is_device_array(value) or hasattr(value, "__array__"):
        note_array(value)
        array = host_array(value)
        return array.copy("K") if array.dtype.kind in "biufc" else of(array.tolist())
    if isinstance(value, Mapping):
        return {key: of(part) for key, part in value.items()}
    if isinstance(value, Sequence):
        is_row = len(set(map(type, value))) == 1 and isinstance(value[0], _NUMBERS)
        # NumPy would make objects or floats of Python's largest integers.
        if is_row and (row := np.array(value)).dtype == np.asarray(value[0]).dtype != object:
            return row
        return list(map(of, value))
    if isinstance(value, Set):
        return set(value)
    if dataclasses.is_dataclass(value):
        return {field.name: of(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if type(value).__eq__ is not object.__eq__ and not hasattr(value, "__dict__"):
        return copy.deepcopy(value)
    # What pickle would store of it: the arguments that make it, and its state.
    return of(value.__reduce_ex__(4)[1:3])


def _parts_of_container(value: Any) -> object | None:
    """For the types that hold more than `np.asarray` would keep."""
    pandas, sparse = sys.modules.get("pandas"), sys.modules.get("scipy.sparse")
    if isinstance(value, np.ma.MaskedArray):
        return {"values": np.asarray(value.filled(0)), "mask": np.ma.getmaskarray(value)}
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    if pandas and isinstance(value, pandas.DataFrame):
        columns = [column.to_numpy() for _, column in value.items()]
        return {"index": value.index, "columns": value.columns, "values": columns}
    if pandas and isinstance(value, pandas.Series):
        return {"index": value.index, "values": value.to_numpy()}
    if sparse and sparse.issparse(value):
        rows = value.tocsr(copy=True)
        rows.sum_duplicates()
        rows.eliminate_zeros()
        return {"shape": rows.shape, "indptr": rows.indptr, "indices": rows.indices, "data": rows.data}
    if is_tensor(value) and value.layout != sys.modules["torch"].strided:
        return value.to_dense()
    if is_tensor(value) and value.is_leaf and value.grad is not None:
        return {"values": value.detach(), "grad": value.grad}
    return None


def unequal_numbers(who: str, got: Contents, expected: Contents, path: Path = ()) -> Iterator[tuple[Path, np.ndarray]]:
    """The arrays of `got` that are not exactly those expected. Any other difference is a `WrongAnswerError`."""
    if isinstance(got, np.ndarray) and isinstance(expected, np.ndarray):
        if not np.array_equal(got, expected):
            yield path, got
    elif _has_items(got) and _has_items(expected):
        # A list of rows is as good as a matrix.
        if len(got) != len(expected):
            raise WrongAnswerError(f"{at(who, path)} gave {len(got)} items, and the reference {len(expected)}")
        for place, (item, wanted) in enumerate(zip(got, expected, strict=True)):
            yield from unequal_numbers(who, _unboxed(item), _unboxed(wanted), (*path, place))
    elif isinstance(got, dict) and isinstance(expected, dict):
        if unmatched := [key for key in (*got, *expected) if (key in got) != (key in expected)]:
            raise WrongAnswerError(f"{at(who, path)} and the reference do not both have the key {unmatched[0]!r}")
        for key in expected:
            yield from unequal_numbers(who, got[key], expected[key], (*path, key))
    elif got is not expected and (np.ndarray in (type(got), type(expected)) or got != expected):
        raise WrongAnswerError(f"{at(who, path)} gave {_in_brief(got)}, and the reference {_in_brief(expected)}")


def part_at(contents: Contents, path: Path) -> Contents:
    for key in path:
        contents = contents[key]
    return _unboxed(contents)


def at(who: str, path: Path) -> str:
    """The subject of a message about one part."""
    return f"{who} at {''.join(f'[{key!r}]' for key in path)}" if path else who


def _has_items(contents: Contents) -> bool:
    return isinstance(contents, list) or (isinstance(contents, np.ndarray) and contents.ndim > 0)


def _unboxed(item: Contents) -> Contents:
    return np.asarray(item) if isinstance(item, np.generic) else item


def _in_brief(contents: Contents) -> str:
    if isinstance(contents, np.ndarray):
        return f"an array of shape {contents.shape}" if contents.ndim else str(contents)
    return f"{contents!r:.60}"
