"""Records: Python objects that compiled code reads in place, as a run of 64-bit words.

A record is a NamedTuple or a `Record`. Its fields are the public attributes that are integers, tuples of integers,
arrays, routines, lists of routines, or other records. Compiled code does not see the rest. The integers of its class
are compiled in as constants, and the methods that are marked `@compiled` can be called.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir
from numba import types

from perflab.backends.cpu import internals
from perflab.backends.cpu.compiler import Routine
from perflab.backends.cpu.types import I64, INTEGERS, PointerType
from perflab.core.identity import loaded_digest

Method = TypeVar("Method")
# Called when a record's class is defined, as it is again on reloading a kernel's module. What was built is then stale.
ON_NEW_CODE: list[Callable[[], None]] = []


class Record:
    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)

    def __init_subclass__(cls) -> None:
        for forget in ON_NEW_CODE:
            forget()


def compiled(method: Method) -> Method:
    """Marks a record's method that runs as machine code."""
    vars(method)["compiled"] = True
    return method


def routine(function: Callable[..., int], *arguments: Any) -> Routine:
    """`function` for arguments like these, each given by example or by its type. It takes a tuple by its address."""

    def kinds() -> list[Any]:
        return list(map(type_of, arguments))

    return Routine(function.__name__, lambda: f"{loaded_digest(function)} {kinds()}", lambda: (function, kinds()))


class RecordType(internals.ValueType):
    llvm = I64.as_pointer()

    def __init__(self, record: Any) -> None:
        self.fields = {name: type_of(value) for name, value in _fields(record)}
        self.members = {name: getattr(record.__class__, name) for name in _members(record.__class__)}
        members = {name: loaded_digest(m) if callable(m) else m for name, m in self.members.items()}
        super().__init__(f"record_{hashlib.sha256(f'{self.fields} {members}'.encode()).hexdigest()[:32]}")


def type_of(value: Any) -> Any:
    if _is_record(value):
        return RecordType(value)
    if isinstance(value, tuple):
        return types.UniTuple(types.int64, len(value))
    if isinstance(value, np.ndarray | list):
        return INTEGERS if isinstance(value, list) else PointerType(value.dtype)
    return value if isinstance(value, types.Type) else types.int64


def words_of(record: Any) -> Iterator[Any]:
    """What each word stands for: an integer, a routine, an array or a list."""
    for _, value in _fields(record):
        yield from words_of(value) if _is_record(value) else value if isinstance(value, tuple) else [value]


def _is_record(value: Any) -> bool:
    return isinstance(value, Record) or hasattr(value, "_fields")


def _fields(record: Any) -> Sequence[tuple[str, Any]]:
    def is_word(value: Any) -> bool:
        return hasattr(type(value), "__index__")

    return [
        (name, value)
        for name, value in (vars(record) if isinstance(record, Record) else record._asdict()).items()
        if name[0] != "_"
        and (_is_record(value) or all(map(is_word, value if isinstance(value, tuple | list) else [value])))
    ]


@cache
def _members(kind: type) -> list[str]:
    return [name for name in dir(kind) if type(member := getattr(kind, name)) is int or hasattr(member, "compiled")]


def _length(kind: Any) -> int:
    return sum(map(_length, kind.fields.values())) if isinstance(kind, RecordType) else getattr(kind, "count", 1)


def _attribute_type(record: RecordType, name: str) -> Any:
    if callable(member := record.members.get(name)):
        return internals.bound(member, record)
    return record.fields.get(name) if member is None else types.int64


def _attribute(context: Any, builder: ir.IRBuilder, record: RecordType, words: ir.Value, name: str) -> ir.Value:
    if name in record.members:
        return I64(record.members[name])
    before = list(record.fields.values())[: list(record.fields).index(name)]
    address, kind = builder.gep(words, [I64(sum(map(_length, before)))]), record.fields[name]
    if isinstance(kind, RecordType):
        return address
    value = builder.load(builder.bitcast(address, context.get_value_type(kind).as_pointer()))
    # No store changes a record, so LLVM may move this load out of any loop.
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


internals.define_attributes(RecordType, _attribute_type, _attribute)
