"""The parameters that a notebook declares. A value given as text takes the type of the parameter's default."""

import ast
import contextlib
import json
import re
from dataclasses import dataclass
from datetime import date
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
        # YAML reads 2026-03-01 as a date.
        typed = self._converted(str(value) if isinstance(value, date) else value)
        if not _is_json(typed):
            raise InputError(f"parameter {self.name} must be a value that JSON can record, got {value!r}")
        return typed

    def _converted(self, value: Any) -> Any:
        if self.kind not in (list, tuple) or _is_none(value):
            return _as_kind(self.name, value, self.kind)
        written = _literal(value)
        is_list = isinstance(written, list | tuple)
        # Text such as 3.10,3.11 must not pass through numbers on its way to a list of text.
        if is_list and (self.element is not str or all(isinstance(part, str) for part in written)):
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
    except (ValueError, TypeError):
        default = ast.unparse(value)
    kind = _kind_of(value)
    element = _common_kind(value.elts) if isinstance(value, ast.List | ast.Tuple) else None
    if annotation:
        # Such as `list[int] | None`. It says more than the default does.
        text = re.sub(r"^(?:typing\.)?Optional\[(.*)\]$", r"\1", ast.unparse(annotation)).removesuffix(" | None")
        outer, _, inner = text.lower().partition("[")
        kind, element = _KINDS.get(outer, kind), _KINDS.get(inner.removesuffix("]").removesuffix(", ..."), element)
    return Parameter(ast.unparse(target), default if _is_json(default) else ast.unparse(value), kind, element)


def _kind_of(value: ast.expr) -> type | None:
    """As far as its syntax tells, as it does for `1 << 20` and `list(range(4))`."""
    match value:
        case ast.Constant(value=constant):
            return _KINDS.get(type(constant).__name__)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd(), operand=operand):
            return _kind_of(operand)
        case ast.BinOp(left=ast.List() | ast.Tuple() as left):
            return _kind_of(left)
        case ast.BinOp(left=left, op=operator, right=right):
            kind = _common_kind([left, right])
            return float if kind is int and isinstance(operator, ast.Div) else kind
        case ast.Call(func=ast.Name(id=name)):
            return _KINDS.get(name)
    return _KINDS_OF_SYNTAX.get(type(value))


def _common_kind(values: list[ast.expr]) -> type | None:
    kinds = set(map(_kind_of, values))
    if kinds == {int, float}:
        return float
    return kinds.pop() if len(kinds) == 1 else None


def _is_json(value: object) -> bool:
    """A run's notebook, its record and its labels all keep the parameters as JSON."""
    try:
        json.dumps(value, sort_keys=True)
    except TypeError:
        return False
    return True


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
