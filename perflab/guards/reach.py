"""Everything outside its own variables that a running function can get at, put under guard before it does.

Python gets at an object by a global's name, a closure, an attribute's name or an item. So as each line is about to run,
its names are followed from every object that has been reached so far, and containers are followed whole. That takes in
more than the line will use, and never less.
"""

import contextlib
import gc
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Set
from contextvars import ContextVar
from functools import partial
from operator import call
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any
from weakref import ReferenceType

import numpy as np

from perflab.core.guard import ABSENT, FUNCTION_PARTS, Guard, contents_of
from perflab.core.identity import is_library
from perflab.guards.bytecode import Line
from perflab.guards.known import CONTAINER_TYPES, REFLECTIVE, WRAPPER_TYPES, Known, is_compiled

OWN = "the attribute "
_ARRAY_FUNCTION = type(np.sum)


class Reach:
    """`inside` guards the objects whose ids are `private`, and `outside` the rest.

    `unknown` is the label of the first thing that cannot be guarded, and nothing is followed after it. An object with
    no label is the function's owner.
    """

    # Attributes that hold further attributes. They are followed whether or not they are named.
    tables: tuple[str, ...] = ()

    def __init__(self, known: Known, private: Set[int] = frozenset()) -> None:
        self.known, self._private = known, private
        self.inside, self.outside = Guard(known.immutable_types), Guard(known.immutable_types)
        self.unknown: str | None = None
        self._reached: dict[int, Any] = {}
        self._queue: list[tuple[Any, str]] = []
        self._bindings: dict[tuple[int, str], Any] = {}
        # What is to be followed once a name is used, once some code runs, or once names are worked out at run time.
        self._used: set[str | CodeType] = set()
        self._waiting: dict[str | CodeType, list[Callable[[], None]]] = defaultdict(list)

    def add(self, value: Any, label: str) -> None:
        self._queue.append((value, label))
        self._follow()

    def overlooks(self, code: CodeType) -> bool:
        """Whether its own lines need not be seen. What it calls still is."""
        return False

    def enter(self, code: CodeType) -> None:
        self._use(code)
        self._follow()

    def run(self, line: Line, namespace: dict[str, Any], builtins: dict[str, Any]) -> None:
        """`namespace` has the line's globals."""
        for name in line.attributes:
            self._use(name)
        named = [self._follow_path(path, namespace, builtins) for path in line.paths]
        for name in line.imports:
            self._follow_import(name, namespace)
        self._follow()
        if line.reflective:
            self.reflect_on(named)

    def use_names(self, names: Iterable[Any]) -> None:
        for name in names:
            if type(name) is str:
                self._use(name)
        self._follow()

    def reflect_on(self, values: list[Any]) -> None:
        """A line that works out a name has these at hand: a string may be that name, and a module its holder."""
        self._use(_REFLECTION)
        for value in values:
            if isinstance(value, ModuleType):
                self._use(f"{_REFLECTION} in {id(value)}")
        self.use_names(values)

    def _follow_path(self, path: tuple[str, ...], namespace: dict[str, Any], builtins: dict[str, Any]) -> Any:
        """A module that is only passed through, as in `torch.relu`, gives up that one name."""
        label, *attributes = path
        value = self._bound(self.outside, namespace, label, label)
        value = builtins.get(label) if value is ABSENT else value
        for name in attributes:
            if not isinstance(value, ModuleType):
                break
            found = self._bound(self.outside, vars(value), name, f"{label}.{name}")
            if found is ABSENT:
                break
            value, label = found, f"{label}.{name}"
        self._queue.append((value, label))
        return value

    def _follow_import(self, name: str, namespace: dict[str, Any]) -> None:
        with contextlib.suppress(ImportError):
            name = importlib.util.resolve_name(name, namespace.get("__package__"))
        for each in (name, name.partition(".")[0]):
            self._queue.append((self._bound(self.outside, sys.modules, each, f"the module {each}"), each))

    def _bound(self, guard: Guard, namespace: Mapping[str, Any], name: str, label: str) -> Any:
        """What the name means, which is guarded from now on."""
        if (id(namespace), name) not in self._bindings:
            self._bindings[id(namespace), name] = namespace
            guard.watch_object(namespace.get, name, label)
            if namespace.get(name) is None:
                guard.watch_object(namespace.__contains__, name, label)
        return namespace.get(name, ABSENT)

    def _use(self, key: str | CodeType) -> None:
        self._used.add(key)
        for action in self._waiting.pop(key, ()):
            action()

    def _when(self, key: str | CodeType, action: Callable[[], None]) -> None:
        if key in self._used:
            action()
        else:
            self._waiting[key].append(action)

    def _follow(self) -> None:
        while self._queue and self.unknown is None:
            value, label = self._queue.pop()
            if type(value) not in self.known.immutable_types and id(value) not in self._reached:
                self._reached[id(value)] = value
                if not self._open(value, label):
                    self.unknown = label

    def _open(self, value: Any, label: str) -> bool:
        """Guards it and queues what it holds. False if it has state or behaviour that cannot be seen."""
        kind = type(value)
        if issubclass(kind, type):
            return self._open_class(value, label)
        if any(value is each for each in REFLECTIVE):
            self._use(_REFLECTION)
        elif any(value is each for each in self.known.settings):
            self.outside.watch_value(call, value, label)
        elif kind is _ARRAY_FUNCTION:
            self._queue.append((value.__wrapped__, label))
        elif kind is FunctionType:
            self._when(value.__code__, partial(self._open_function, value, label))
            self._open_namespace(value, vars(value), label)
        elif self.known.has(value):
            pass
        elif kind in (BuiltinFunctionType, MethodWrapperType) and not isinstance(value.__self__, ModuleType | None):
            self._queue.append((value.__self__, label))
            self._use(value.__name__)
        elif kind is np.ndarray and not value.dtype.hasobject:
            self.outside.watch_value(_array_state, value, label)
        elif kind in _REFERENCES:
            self._queue.append((self.outside.watch_object(_REFERENCES[kind], value, label), label))
        else:
            return self._open_instance(value, label)
        return True

    def _open_function(self, function: FunctionType, label: str) -> None:
        for read in FUNCTION_PARTS:
            self._queue.append((self.outside.watch_object(read, function, label), f"a default of {label}"))
        self._queue += zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)

    def _open_class(self, kind: type, label: str) -> bool:
        if any(kind is each for each in REFLECTIVE):
            self._use(_REFLECTION)
        if is_compiled(kind):
            return self.known.has(kind)
        self._queue += [(each, label) for each in (*kind.__bases__, type(kind))]
        self._open_namespace(kind, vars(kind), kind.__name__)
        return True

    def _open_instance(self, value: Any, label: str) -> bool:
        kind, guard = type(value), self._guard_of(value)
        if any(is_compiled(base) and base not in self.known.state_types for base in kind.__mro__):
            return False
        if not is_compiled(kind):
            self._queue.append((guard.watch_object(type, value, label), label))
        if issubclass(kind, WRAPPER_TYPES):
            self._queue += [(each, label) for each in gc.get_referents(value)]
        if issubclass(kind, CONTAINER_TYPES):
            self._open_container(value, label)
        slots = (each for base in kind.__mro__ for each in vars(base).items() if _is_slot(*each))
        for name, slot in slots:
            inner = _within(label, name)
            self._queue.append((guard.watch_object(partial(_in_slot, slot), value, inner), inner))
        if kind.__dictoffset__ and kind not in CONTAINER_TYPES and kind not in WRAPPER_TYPES:
            namespace = guard.watch_object(partial(object.__getattribute__, value), "__dict__", label)
            self._open_namespace(value, namespace, label)
        return True

    def _open_container(self, container: Any, label: str) -> None:
        guard = self._guard_of(container)
        if not isinstance(container, dict):
            self._queue += [(item, label) for item in guard.watch_items(container, label)]
        elif not dict.__len__(container):
            guard.watch_value(dict.__len__, container, label)
        else:
            # A subclass's own methods might compute the items.
            base: Any = next(each for each in CONTAINER_TYPES if isinstance(container, each))
            keys, values = guard.watch_items(base.keys(container), label), base.values(container)
            for key, value in zip(keys, guard.watch_items(values, label), strict=True):
                self._queue += [(key, label), (value, _within(label, key) if type(key) is str else label)]

    def _open_namespace(self, holder: Any, namespace: Mapping[str, Any], label: str) -> None:
        guard = self._guard_of(holder)
        # A name that it lacks may be added later, and hide the class's.
        guard.watch_value(len, namespace, label)
        # A library's module leads to all manner of things, so only a name that is worked out beside it opens it.
        is_vast = isinstance(holder, ModuleType) and is_library(namespace.get("__file__"))
        any_name = f"{_REFLECTION} in {id(holder)}" if is_vast else _REFLECTION

        def follow(name: str) -> None:
            inner = label if name in self.tables else _within(label, name)
            self._queue.append((self._bound(guard, namespace, name, inner), inner))

        for name, value in list(namespace.items()):
            action, is_special = partial(follow, name), str(name).startswith("__")
            self._when(name, action)
            is_method = isinstance(holder, type) and (callable(value) or hasattr(type(value), "__get__"))
            if name in self.tables:
                action()
            elif is_method and (codes := _codes_of(value)):
                # Python calls a special method with no name in sight.
                for code in codes:
                    self._when(code, action)
            elif is_special and is_method:
                action()
            elif not (is_special or (is_method and not callable(value))):
                self._when(any_name, action)

    def _guard_of(self, holder: Any) -> Guard:
        return self.inside if id(holder) in self._private else self.outside


def _within(label: str, name: str) -> str:
    return f"{label}.{name}" if label else f"{OWN}{name}"


def _codes_of(method: Any) -> list[CodeType]:
    """The code that runs when this member of a class is used, if it is written in Python."""
    is_wrapped = isinstance(method, property | classmethod | staticmethod)
    return [
        each.__code__ for each in (gc.get_referents(method) if is_wrapped else [method]) if type(each) is FunctionType
    ]


def _array_state(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.strides, array.dtype, array.tobytes()


def _is_slot(name: str, member: Any) -> bool:
    return type(member) is MemberDescriptorType and not name.startswith("__")


def _in_slot(slot: MemberDescriptorType, holder: Any) -> Any:
    try:
        return slot.__get__(holder)
    except AttributeError:
        return ABSENT


# No attribute has this name.
_REFLECTION = "any name"
_REFERENCES: dict[type, Callable[[Any], Any]] = {
    CellType: contents_of,
    ReferenceType: call,
    ContextVar: lambda variable: variable.get(ABSENT),
}
