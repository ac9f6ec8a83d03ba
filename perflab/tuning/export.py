"""Writes a tuning as a Python module: the code that prices and covers a call, the fitted numbers, and `choose`."""

import ast
import inspect
import json
import re
import sys
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from perflab.core.errors import InputError, TuningWarning
from perflab.core.example import REFERENCE
from perflab.core.files import write_atomically
from perflab.core.identity import globals_read, is_library
from perflab.core.operation import Libraries
from perflab.dispatch import choice, coverage, fingerprints
from perflab.dispatch.tunings import Tuned
from perflab.runtime.foreign import Variant, label, signature_of
from perflab.tuning.stamp import check_replaceable, stamped

_MODULE = '''"""`choose` names the fastest candidate for a call. perflab wrote this module from a tuning."""

import functools
import json
import warnings
{shared_code}

OPERATION = {name!r}
MEASURED_ON = {measured_on!r}
WRITES = {writes!r}


def choose{signature}:
    """The name of a candidate. It is "reference" for a call unlike those that the others were checked on."""
    return _choose({arguments})


def _choose(arguments):
    kind, found = describe(arguments)
    if kind not in _MODELS:
        return "reference"
    trusted = _trusted(kind, tuple((found | details(arguments, WRITES)).items()), *map(type, found.values()))
    work = tuple(
        (name, tuple(as_counts(ask(work, arguments, parameters)).items()) if work else ())
        for name, (parameters, rejects, work) in CANDIDATES.items()
        if name in trusted and not (rejects and ask(rejects, arguments, parameters))
    )
    if not work:
        return "reference"
    return _fastest(kind, tuple(item for item in found.items() if item[0] in _MODELS[kind]["axes"]), work)


@functools.lru_cache(4096)
def _trusted(kind, facts, *types):
    """The types keep 2 and 2.0 apart in the cache."""
    if outside(_MODELS[kind], {{name: value for name, value in facts if not isinstance(value, str)}}):
        return set()
    return set(checked_on(_CHECKED[kind], dict(facts))) - _lapsed()


@functools.cache
def _lapsed():
    lapsed = set()
    for names, libraries in _LIBRARIES:
        if others := changed(libraries):
            lapsed.update(names)
            warnings.warn(f"{{OPERATION}} was tuned with another {{min(others, key=len)}}, and drops: {{names}}")
    return lapsed


@functools.lru_cache(4096)
def _fastest(kind, found, work):
    priced = prices(_MODELS[kind], dict(found), {{name: dict(counts) for name, counts in work}})
    return min(priced, key=lambda name: sum(priced[name].values()))

{definitions}
# Each candidate's parameters, `rejects` and `work`.
CANDIDATES = {{
{candidates}}}
_MODELS, _CHECKED, _LIBRARIES = json.loads(
{data}
)
'''


def export_choice(path: Path, name: str, writes: Sequence[str], variants: Sequence[Variant], tuned: Tuned) -> None:
    """`variants` are those that may be chosen, with the reference first."""
    check_replaceable(path)
    copier, entries = _Copier(), {}
    for variant in variants:
        try:
            helpers = [copier.spelled(helper) for helper in (variant.rejects, variant.work)]
            spell = copier.spelled if variant.rejects or variant.work else lambda value: repr(label(value))
            parameters = ", ".join(f"{key!r}: {spell(value)}" for key, value in variant.parameters.items())
            entries[variant.name] = f"    {variant.name!r}: ({{{parameters}}}, {', '.join(helpers)}),\n"
        except InputError as error:
            warnings.warn(f"{variant.name} is left out of {path}: {error}", TuningWarning, stacklevel=3)
    models = {
        kind: {**model, "candidates": {key: fitted for key, fitted in model["candidates"].items() if key in entries}}
        for kind, model in tuned.models.items()
    }
    parameters_of_call = signature_of(variants[0].function).parameters
    data = json.dumps([models, tuned.checked, _by_libraries(entries, tuned)], separators=(",", ":"))
    text = _MODULE.format(
        shared_code="\n\n\n".join(map(_code_of, (choice, coverage, fingerprints))),
        name=name,
        writes=tuple(writes),
        measured_on=tuned.measured_on,
        signature=inspect.Signature([copier.plain(parameter) for parameter in parameters_of_call.values()]),
        arguments=f"{{{', '.join(f'{key!r}: {key}' for key in parameters_of_call)}}}",
        definitions="".join(f"\n{definition}\n\n" for definition in copier.definitions),
        candidates="".join(entries.values()),
        data="\n".join(f"    {data[start : start + 108]!r}" for start in range(0, len(data), 108)),
    )
    write_atomically(path, stamped(text).encode())


def _code_of(module: ModuleType) -> str:
    """Without its docstring, and without its imports from the other modules that are copied."""
    code = inspect.getsource(module).split('"""', 2)[2].strip()
    return re.sub(r"^from perflab\..*\n\n", "", code, flags=re.MULTILINE)


def _by_libraries(names: Iterable[str], tuned: Tuned) -> list[tuple[list[str], Libraries]]:
    """Candidates that depend on the same libraries, with those. Each depends on the reference's too."""
    groups: dict[str, tuple[list[str], Libraries]] = {}
    for name in names:
        if name != REFERENCE:
            libraries = tuned.loaded | tuned.libraries.get(REFERENCE, {}) | tuned.libraries.get(name, {})
            groups.setdefault(json.dumps(libraries, sort_keys=True), ([], libraries))[0].append(name)
    return list(groups.values())


class _Code(str):
    __repr__ = str.__str__


class _Copier:
    """Turns values into code. A user's function is copied, with the constants, modules and functions that it names."""

    def __init__(self) -> None:
        self.definitions: list[str] = []
        self._copied: dict[FunctionType, str] = {}

    def plain(self, parameter: inspect.Parameter) -> inspect.Parameter:
        default = parameter.default if parameter.default is parameter.empty else _Code(self.spelled(parameter.default))
        return parameter.replace(annotation=parameter.empty, default=default)

    def spelled(self, value: Any) -> str:
        if isinstance(value, np.generic):
            return self.spelled(value.item())
        if isinstance(value, np.dtype):
            return f"{self.spelled(np)}.dtype({value.str!r})"
        if type(value) is float:
            return repr(value) if np.isfinite(value) else f"float('{value}')"
        if isinstance(value, int | str | bytes | complex | range | None) and type(value).__module__ == "builtins":
            return repr(value)
        if type(value) is dict:
            return repr({_Code(self.spelled(key)): _Code(self.spelled(item)) for key, item in value.items()})
        if type(value) in (tuple, list, set, frozenset):
            return repr(type(value)(_Code(self.spelled(item)) for item in value))
        if isinstance(value, ModuleType) and is_library(getattr(value, "__file__", None)):
            return f"__import__({value.__name__!r}, fromlist=['_'])"
        if isinstance(value, FunctionType) and not is_library(value.__code__.co_filename):
            return f"{self._copy(value)}()"
        home, name = sys.modules.get(getattr(value, "__module__", None) or ""), getattr(value, "__name__", "")
        if home and getattr(home, name, None) is value:
            return f"{self.spelled(home)}.{name}"
        raise InputError(f"{value!r:.80} cannot be written into a module")

    def _copy(self, function: FunctionType) -> str:
        """The name of a function that returns it."""
        if function not in self._copied:
            node, self._copied[function] = self._tree(function), ""
            named = {
                name: function.__globals__[name] for name in globals_read(function) if name in function.__globals__
            }
            named |= inspect.getclosurevars(function).nonlocals
            try:
                lines = [f"{name} = {self.spelled(value)}" for name, value in named.items() if value is not function]
            finally:
                del self._copied[function]
            own = ast.unparse(node)
            lines += [f"return {own}"] if isinstance(node, ast.Lambda) else [own, f"return {node.name}"]
            self._copied[function] = f"_copy_{len(self.definitions)}"
            self.definitions.append(f"def {self._copied[function]}():\n" + textwrap.indent("\n".join(lines), "    "))
        if not self._copied[function]:
            raise InputError(f"{function.__name__} is called by a function that it calls")
        return self._copied[function]

    def _tree(self, function: FunctionType) -> ast.Lambda | ast.FunctionDef:
        """Without its annotations and decorators, and with its defaults as values."""
        try:
            tree = ast.parse("".join(inspect.findsource(function)[0]))
        except (OSError, SyntaxError):
            raise InputError(f"the source of {function.__name__} is not in a file or a notebook's cell") from None
        code = function.__code__
        spans = [((line, start), (end_line, end)) for line, end_line, start, end in code.co_positions() if end]

        def is_it(node: Any) -> bool:
            if isinstance(node, ast.FunctionDef):
                lines = [node.lineno, *(decorator.lineno for decorator in node.decorator_list)]
                return node.name == code.co_name and code.co_firstlineno in lines
            if not (isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno):
                return False
            first, last = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
            return all(first <= start and end <= last for start, end in spans)

        if not (found := [node for node in ast.walk(tree) if is_it(node)]):
            raise InputError(f"the file of {function.__name__} has changed since it was loaded")
        node: Any = found[0]
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        signature = inspect.Signature(list(map(self.plain, parameters)))
        node.args = ast.parse(f"def f{signature}: pass").body[0].args  # type: ignore[attr-defined]
        node.decorator_list, node.returns = [], None
        return node
