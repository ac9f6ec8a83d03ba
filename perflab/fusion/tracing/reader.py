"""Reads a function's bytecode, and that of all it calls, to learn what a trace of it would miss."""

import builtins
import dis
import inspect
import sys
from collections.abc import Mapping, Sequence
from enum import Enum
from functools import lru_cache, partial
from types import CellType, CodeType, DynamicClassAttribute, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from perflab.fusion.tracing.guards import ABSENT, Guard, Guards, is_immutable
from perflab.fusion.tracing.recorder import is_plain_array
from perflab.fusion.tracing.torch_rules import spelling_of

# A longer list is not worth reading on every call.
MAX_ITEMS = 1000
_LIBRARIES = sys.stdlib_module_names | {"numpy", "scipy", "torch", "cupy"}
_ATTRIBUTE_LOADS = "LOAD_ATTR", "LOAD_METHOD"
_STORES = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_NAME", "LOAD_BUILD_CLASS"}
# The methods of arrays, lists and dicts, and the functions and keyword of NumPy, that write in place.
_WRITERS = frozenset({
    "append", "at", "byteswap", "clear", "copyto", "extend", "fill", "fill_diagonal", "inplace", "insert", "out",
    "output", "overwrite_a", "overwrite_b", "overwrite_input", "overwrite_x", "nan_to_num", "partition", "place", "pop",
    "popitem", "put", "put_along_axis", "putmask", "remove", "resize", "reverse", "setdefault", "setfield", "setflags",
    "sort", "tofile", "update",
})  # fmt: skip
# Callables of these modules only compute, unless their names start so.
_IMPURE_PREFIXES = {
    "numpy": ("from", "gen", "get", "load", "memmap", "open", "save", "set"),
    "scipy": ("clarkson", "get", "register", "set", "skip"),
    "_operator": ("attr", "del", "i", "meth", "set"),
}
_PURE_SCIPY = "linalg", "signal", "ndimage", "special", "fft", "spatial.distance"
# Getting an attribute that is stored as one of these runs no code of the user's.
_PLAIN_DESCRIPTORS = FunctionType, classmethod, staticmethod, MemberDescriptorType, type(vars(Guard)["key"])


class Load(NamedTuple):
    """A variable and the attributes taken from it. If that is called there, `arguments` are positional ones."""

    is_global: bool
    name: str
    attributes: list[str]
    arguments: int | None


def is_library_code(function: Any) -> bool:
    module = str(getattr(function, "__module__", ""))
    return module.partition(".")[0] in _LIBRARIES or module.startswith(("perflab.api", "perflab.backends"))


def only_computes(function: Any) -> bool:
    """Whether it is a library's own callable, whose result depends on its arguments alone."""
    module, name = (str(getattr(function, each, "")) for each in ("__module__", "__name__"))
    library, _, package = module.partition(".")
    if library == "scipy" and (isinstance(function, type) or not package.startswith(_PURE_SCIPY)):
        return False
    is_random = "random" in module or "interpolative" in module
    return library in _IMPURE_PREFIXES and not is_random and not name.startswith(_IMPURE_PREFIXES[library])


def _positional_count(code: CodeType, steps: Sequence[dis.Instruction], at: int) -> int:
    """The names of a call's keywords come just before it."""
    named = steps[at - 1 - (steps[at - 1].opname == "PRECALL")]
    has_keywords = named.opname == "KW_NAMES" or steps[at].opname == "CALL_KW"
    return (steps[at].arg or 0) - (len(code.co_consts[named.arg or 0]) if has_keywords else 0)


@lru_cache(1024)
def scanned(code: CodeType) -> tuple[list[Load], set[str], set[str]]:
    """Its loads, its words (attributes, keywords, "branch", "is", "in place", "store"), and the cells it sets."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    # A call's text starts where its function's does.
    starts = [(each.positions.lineno, each.positions.col_offset) if each.positions else None for each in steps]
    calls = [at for at, each in enumerate(steps) if each.opname in ("CALL", "CALL_KW")]
    # In `f(a).g()` both start there, and the first is the one that calls the name.
    counts = {starts[at]: _positional_count(code, steps, at) for at in reversed(calls)}
    loads, words, cells = list[Load](), set[str](), set[str]()
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_loads, inner_words, inner_cells = scanned(constant)
            loads, words, cells = loads + inner_loads, words | inner_words, cells | inner_cells
        words |= {*_WRITERS, "raise"}.intersection(constant if type(constant) is tuple else [constant])
    for at, step in enumerate(steps):
        operation = step.opname
        if operation in _ATTRIBUTE_LOADS:
            words.add(step.argval)
        elif operation in _STORES:
            words.add("store")
        elif operation in ("STORE_DEREF", "DELETE_DEREF"):
            cells.add(step.argval)
        elif operation in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR") or (
            operation == "BINARY_OP" and step.argrepr.endswith("=")
        ):
            words.add("in place")
        elif "_IF_" in operation or operation in ("FOR_ITER", "PUSH_EXC_INFO"):
            words.add("branch")
        elif operation == "IS_OP" and (steps[at - 1].opname != "LOAD_CONST" or step.is_jump_target):
            words.add("is")
        elif operation in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in operation:
            end = at + 1
            while steps[end].opname in _ATTRIBUTE_LOADS and not steps[end].is_jump_target:
                end += 1
            *others, name = step.argval if type(step.argval) is tuple else [step.argval]
            attributes = [each.argval for each in steps[at + 1 : end]]
            loads += [Load(False, other, [], None) for other in others]
            loads.append(Load(operation == "LOAD_GLOBAL", name, attributes, counts.get(starts[at])))
    return loads, words, cells


class Reader:
    """What a call of `function` can reach. Each finding is the first of its kind, in words, or None.

    `volatile` may change with no guard to see it. `effect` may be seen outside the call, so the function must
    not run twice. `obstacle` would tell a tracer from an array. "torch" is among the `words` if it names a function
    of torch's.
    """

    def __init__(self, function: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> None:
        self.volatile: str | None = None
        self.effect: str | None = None
        self.obstacle: str | None = None
        self.words: set[str] = set()
        self._root, self._guards, self._seen, self._mutable = function, list[Guard](), dict[Any, Any](), ""
        self._visit(function, "the function", 0, args, kwargs or {})
        self.writes = "in place" in self.words or not _WRITERS.isdisjoint(self.words)
        if self.writes and self._mutable:
            self._affects(f"a possible write to {self._mutable}")
        if special := next((word for word in self.words if word.startswith("__")), None):
            self._affects(f"a use of {special}")
        if {"errstate", "raise"} <= self.words:
            self._affects("floating-point errors that raise")
        if "is" in self.words:
            self.volatile = self.volatile or "an identity test"
            if any(is_plain_array(a) and (id(a),) in self._seen for a in (*args, *(kwargs or {}).values())):
                self.obstacle = "an identity test on an argument that it also reaches another way"

    @property
    def guards(self) -> Guards:
        found = {(guard.label, id(guard.value)): guard for guard in self._guards}
        return Guards(() if self.volatile else tuple(found.values()), self.volatile)

    def _affects(self, effect: str) -> None:
        self.effect, self.volatile = self.effect or effect, self.volatile or effect

    def _guard(self, holder: object, name: str, label: str) -> Any:
        """`holder` is a dict, or has the attribute."""
        read: Any = holder.get if isinstance(holder, dict) else partial(getattr, holder)
        self._guards.append(Guard(read, name, read(name, ABSENT), label))
        return self._guards[-1].value

    def _visit(
        self, value: Any, label: str, count: int | None = None, args: Sequence[Any] = (), kwargs: Any = None
    ) -> None:
        """The function may do anything with `value`. If it just calls it, `count` is the number of arguments."""
        if hasattr(type(value), "is_fused_function"):
            value = value.__wrapped__
        kind, kwargs = type(value), kwargs or {}
        module, name = (str(getattr(value, each, "")) if callable(value) else "" for each in ("__module__", "__name__"))
        library = module.partition(".")[0]
        if library == "torch" and not isinstance(value, type):
            self.words.add("torch")
        if kind is np.ufunc or library in ("numpy", "scipy") or value is isinstance:
            self.words.add(name)
            # An argument after the inputs may be an output.
            inputs = value.nin if kind is np.ufunc else 3 if name in ("where", "clip", "select", "full_like") else 2
            if kind is not type and (count is None or count > inputs):
                self.words.add("out")
        if (is_immutable(value) and kind is not tuple) or (key := (id(value), *map(id, args))) in self._seen:
            return
        self._seen[key] = value, args
        is_pure = callable(value) and (only_computes(value) or spelling_of(value) is not None)
        if is_pure and kind is not type and getattr(sys.modules.get(module), name, None) is value and not args:
            return
        if kind is FunctionType and (value is self._root or not is_library_code(value)):
            return self._function(value, args, kwargs)
        self.volatile = self.volatile or (None if kind is tuple else label)
        parts: Any = [each for each in (*args, *kwargs.values()) if not is_plain_array(each)]
        if kind is MethodType:
            return self._visit(value.__func__, label, count, [value.__self__, *args], kwargs)
        elif kind is partial:
            parts += [value.func, *value.args, *value.keywords.values()]
        elif is_plain_array(value) and value.dtype != object:
            self._mutable = label
        elif (kind in (list, dict) or isinstance(value, tuple)) and len(value) <= MAX_ITEMS:
            self._mutable = self._mutable if isinstance(value, tuple) else label
            parts += value.items() if kind is dict else value
        elif isinstance(value, Enum):
            parts += [value.value]
        elif any(value is f for f in (type, id, dir, vars, eval, exec, locals)):
            self.obstacle = f"a use of {name}"
        elif is_pure:
            pass
        elif count is not None and type(method := inspect.getattr_static(kind, "__call__", None)) is FunctionType:
            return self._visit(method, label, count, [value, *args], kwargs)
        elif not (kind is type and issubclass(value, tuple)):
            self._affects(f"a possible side effect of {label}")
        for part in parts:
            self._visit(part, label)

    def _function(self, function: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        title = function.__name__
        code = self._guard(function, "__code__", f"the code of {title}")
        positional = code.co_varnames[: code.co_argcount]
        named = code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]
        known: dict[str, Any] = {}
        if function.__defaults__:
            defaults = self._guard(function, "__defaults__", f"the defaults of {title}")
            known |= zip(positional[::-1], defaults[::-1], strict=False)
        for name in function.__kwdefaults__ or ():
            defaults = self._guard(function, "__kwdefaults__", f"the keyword defaults of {title}")
            known[name] = self._guard(defaults, name, f"the default of {name}")
        given = dict(zip(positional, args, strict=False)) | {n: v for n, v in kwargs.items() if n in named}
        # An array among the arguments is traced, and so is no concern here.
        known |= {name: None if is_plain_array(value) else value for name, value in given.items()}
        for value in (*args[len(positional) :], *(v for n, v in kwargs.items() if n not in named)):
            self._visit(None if is_plain_array(value) else value, "an argument")
        for name in vars(function).keys() - {"__wrapped__"}:
            self.volatile = self.volatile or f"{title}.{name}"
            self._visit(vars(function)[name], f"{title}.{name}")

        loads, words, stored = scanned(code)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self.words |= words
        if "store" in words or not stored.isdisjoint(cells):
            self._affects(f"state that {title} keeps or imports")
        for is_global, name, attributes, count in loads:
            if is_global:
                value = self._guard(function.__globals__, name, f"{title}'s global {name}")
                value = getattr(builtins, name, ABSENT) if value is ABSENT else value
            elif name in cells and cells[name] != CellType():
                value = self._guard(cells[name], "cell_contents", f"{title}'s closed-over {name}")
            else:
                value = ABSENT if name in cells else known.get(name)
            self._follow(value, name, attributes, count)

    def _follow(self, value: Any, label: str, attributes: Sequence[str], count: int | None) -> None:
        """Of an object such as `self`, only the attribute that is taken is reached."""
        for name in attributes:
            if type(value) is ModuleType:
                value = self._guard(vars(value), name, label := f"{label}.{name}")
                continue
            if is_immutable(value) or type(value) in (np.ndarray, list, dict, FunctionType):
                return self._visit(value, label, 0)
            self.volatile = self.volatile or label
            label, stored = f"{label}.{name}", inspect.getattr_static(value, name, ABSENT)
            if isinstance(stored, property | DynamicClassAttribute):
                return self._visit(stored.fget, label, 1, [value])
            is_fused = hasattr(type(stored), "is_fused_function")
            is_plain = is_fused or isinstance(stored, _PLAIN_DESCRIPTORS) or not hasattr(type(stored), "__get__")
            if stored is ABSENT or not is_plain:
                return self._visit(value, label)
            value = getattr(value, name, ABSENT)
            value = MethodType(stored, value.__self__) if is_fused and type(value) is MethodType else value
        self._visit(value, label, count)
