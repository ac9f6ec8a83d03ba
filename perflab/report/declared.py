"""The parameters that a notebook declares. A value given as text takes the type of the parameter's default."""

import ast
import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
from IPython.core.inputtransformer2 import TransformerManager

from perflab.core.errors import InputError
from perflab.lab.base import parameters

_KINDS: dict[str, type] = {kind.__name__: kind for kind in (bool, int, float, str, list, tuple, dict)}
_KINDS_OF_SYNTAX = {ast.List: list, ast.ListComp: list, ast.Tuple: tuple, ast.Dict: dict, ast.JoinedStr: str}


@dataclass(frozen=True)
class Parameter:
    """`default` is its source text if it is no literal. `kind`, and `element` for a list, are None where unknown."""

    name: str
    default: Any
    kind: type | None
    element: type | None

    def typed(self, value: Any) -> Any:
        """`value` is text from the command line, or anything from a file of parameters."""
        if self.kind not in (list, tuple) or _is_none(value):
            return _as_kind(self.name, value, self.kind)
        written = _literal(value)
        if isinstance(written, list | tuple):
            return self.kind(_as_kind(self.name, part, self.element) for part in written)
        return self.kind(parameters.several(self.name, value, lambda name, part: _as_kind(name, part, self.element)))


def declared_parameters(source: Path) -> dict[str, Parameter]:
    """The assignments of the cell tagged `parameters`. Nothing is run."""
    cells = (cell for cell in nbformat.read(source, 4).cells if "parameters" in cell.metadata.get("tags", ()))
    code = next((cell.source for cell in cells if cell.cell_type == "code"), "")
    try:
        statements = ast.parse(TransformerManager().transform_cell(code)).body
    except SyntaxError as error:
        raise InputError(f"the parameters cell of {source} is not Python: {error.msg}, line {error.lineno}") from None
    found = []
    for statement in statements:
        match statement:
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
                found += [_parameter(*pair) for pair in zip(targets, values, strict=False)]
            case ast.Assign(targets=targets, value=value):
                found += [_parameter(target, value) for target in targets]
            case ast.AnnAssign(target=target, annotation=annotation, value=ast.expr() as value):
                found.append(_parameter(target, value, annotation))
    return {each.name: each for each in found if each.name.isidentifier()}


def _parameter(target: ast.expr, value: ast.expr, annotation: ast.expr | None = None) -> Parameter:
    try:
        default = ast.literal_eval(value)
        # A record and a label are JSON, so a default that JSON cannot hold is kept as its source too.
        json.dumps(default)
        kind = _KINDS.get(type(default).__name__)
    except (ValueError, TypeError):
        default, kind = ast.unparse(value), _KINDS_OF_SYNTAX.get(type(value))
    elements = {type(each) for each in default} if isinstance(default, list | tuple) else set()
    element = _KINDS.get(elements.pop().__name__) if len(elements) == 1 else None
    if annotation and not kind:
        # Such as `list[int] | None`, which types a parameter whose default is None.
        outer, _, inner = ast.unparse(annotation).removesuffix(" | None").partition("[")
        kind, element = _KINDS.get(outer), _KINDS.get(inner.removesuffix("]").removesuffix(", ..."))
    return Parameter(ast.unparse(target), default, kind, element)


def _as_kind(name: str, value: Any, kind: type | None) -> Any:
    if _is_none(value):
        return None
    if kind is str:
        return str(value) if isinstance(value, int | float) else value
    if kind is bool:
        return parameters.flag(name, value)
    written = _literal(value)
    if kind in (int, float):
        # A scale or a stride is often one number by default, and one for each axis otherwise.
        if isinstance(written, list | tuple):
            return type(written)(parameters.number(name, part, kind) for part in written)
        return parameters.number(name, value, kind)
    if kind and not isinstance(written, (list, tuple) if kind in (list, tuple) else kind):
        raise InputError(f"parameter {name} must be a {kind.__name__}, written as in Python, got {value!r}")
    return kind(written) if kind else written


def _is_none(value: Any) -> bool:
    return value is None or value == "None"


def _literal(value: Any) -> Any:
    """Text that is a Python literal becomes its value."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        if isinstance(value, str) and not isinstance(parsed := ast.literal_eval(value), complex | bytes | set):
            return parsed
    return value
