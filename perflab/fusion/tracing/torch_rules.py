"""What is fused on tensors: only what is known to give torch's answer and torch's type. The rest is left to torch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from perflab.fusion.torch_formulas import FORMULAS
from perflab.fusion.tracing import functions
from perflab.fusion.tracing.functions import IN_PLACE, OPERATORS, Rule
from perflab.fusion.tracing.indexing import get_item
from perflab.fusion.tracing.memory import Array, Memory
from perflab.fusion.tracing.nested import leaves, mapped
from perflab.fusion.tracing.proxy import Method
from perflab.fusion.tracing.recorder import BOOL, COMPARISONS, Node
from perflab.fusion.tracing.reductions import REDUCTIONS, reduced

_ARITHMETIC = {"add", "subtract", "multiply", "negative", "absolute"}
_ALIKE_FOR_INTEGERS = COMPARISONS | _ARITHMETIC | {"bitwise_and", "bitwise_or", "bitwise_xor", "invert"}
_ALIKE_FOR_FLOATS = _ALIKE_FOR_INTEGERS | {"divide", "floor_divide", "remainder", "power"}
_TORCH_MODULES = "torch", "torch.nn.functional", "torch._C._nn", "torch._C._special"


class _Term:
    """A node with the arithmetic that `FORMULAS` are written in."""

    def __init__(self, memory: Memory, node: Node) -> None:
        self.memory, self.node = memory, node

    def computed(self, function: str, *arguments: Any) -> _Term:
        """A step in this term's type, under NumPy's name for it."""
        values, dtype = [each.node if type(each) is _Term else each for each in arguments], self.node.dtype
        if not all(type(value) in (Node, int, float) for value in values):
            raise TypeError
        types = [BOOL if function == "where" else dtype, *[dtype] * (len(values) - 1)]
        return _Term(self.memory, self.memory.apply(function, values, types, BOOL if function == "greater" else dtype))

    def __add__(self, other: Any) -> _Term:
        return self.computed("add", self, other)

    def __sub__(self, other: Any) -> _Term:
        return self.computed("subtract", self, other)

    def __mul__(self, other: Any) -> _Term:
        return self.computed("multiply", self, other)

    def __truediv__(self, other: Any) -> _Term:
        return self.computed("divide", self, other)


def _check_floats(values: Sequence[Any]) -> None:
    """Every tensor must have one floating-point type, which is then the result's."""
    if {each.dtype.name for each in values if type(each) is Array} not in ({"float32"}, {"float64"}):
        raise TypeError


def _formula(formula: Callable[..., Any], memory: Memory, *args: Any, inplace: bool = False, **kwargs: Any) -> Array:
    tensors = [leaf for leaf in leaves((args, kwargs)) if type(leaf) is Array]
    _check_floats(tensors[1:] if formula is _where else tensors)
    terms = {id(each): _Term(memory, node) for each, node in zip(tensors, memory.read_all(tensors), strict=True)}
    args, kwargs = mapped(lambda leaf: terms.get(id(leaf), leaf), (args, kwargs))
    result = formula(*args, **kwargs)
    if inplace or type(result) is not _Term or result in terms.values():
        raise TypeError
    return memory.new(result.node)


def _where(condition: _Term, chosen: Any, otherwise: Any) -> _Term:
    if condition.node.dtype != BOOL:
        raise TypeError
    return (chosen if type(chosen) is _Term else otherwise).computed("where", condition, chosen, otherwise)


def _softmax(x: _Term, dim: int, _stacklevel: int = 3, dtype: None = None) -> _Term:
    def over_dim(function: Any, term: _Term) -> _Term:
        return _Term(x.memory, reduced(function, x.memory, term.node, dim)[0])

    # The third argument of the method, and of `torch.softmax`, is the type.
    if dtype or type(_stacklevel) is not int or type(dim) is not int or not x.node.shape:
        raise TypeError
    powers = x.computed("exp", x - over_dim(np.max, x))
    return powers / over_dim(np.sum, powers)


def _reduction(function: Any, memory: Memory, x: Array, dim: Any = None, keepdim: bool = False, **rest: Any) -> Array:
    dim, keepdim = rest.pop("axis", dim), rest.pop("keepdims", keepdim)
    _check_floats([x])
    if dim in ((), []) or type(dim) is bool or 0 in x.shape or not x.shape:
        raise TypeError
    options = {}
    if function in (np.var, np.std):
        # Unlike NumPy's, these are unbiased unless told otherwise.
        options["ddof"] = rest.pop("correction") if "correction" in rest else int(rest.pop("unbiased", True))
    if rest:
        raise TypeError
    return REDUCTIONS[function](memory, x, tuple(dim) if type(dim) is list else dim, keepdims=keepdim, **options)


def _spread(function: Any, memory: Memory, x: Array, dim: Any = None, **options: Any) -> Array:
    """Its third argument is not `keepdim`."""
    return _reduction(function, memory, x, dim, **options)


def _operate(function: Any, memory: Memory, *inputs: Any) -> Array:
    if not all(type(each) in (Array, int, float, bool) for each in inputs):
        raise TypeError
    if function is operator.truediv and type(inputs[0]) is not Array and inputs[0] != 1:
        # torch multiplies by the reciprocal, which rounds twice.
        return _operate(operator.mul, memory, _operate(function, memory, 1, inputs[1]), inputs[0])
    result = functions.operate(function, memory, *inputs)
    if not _is_alike(OPERATORS[function].__name__, inputs, result.dtype):
        raise TypeError
    return result


def _operate_in_place(function: Any, memory: Memory, target: Array, other: Any) -> Array:
    """Only on a tensor that torch has not seen, and that has no views: torch counts writes, and refuses overlaps."""
    if not target.node:
        raise TypeError
    return functions.write_result(memory, _operate(function, memory, target, other), target)


def _is_alike(function: str, values: Sequence[Any], dtype: np.dtype) -> bool:
    """torch computes in the type of the tensors that have axes, but keeps scalars wider than float16."""
    tensors = [value for value in values if type(value) is Array]
    if function in COMPARISONS:
        dtype = np.result_type(*(value.dtype if type(value) is Array else value for value in values))
    if dtype not in [each.dtype for each in [each for each in tensors if each.shape] or tensors]:
        return False
    if function == "subtract" and any(type(each) is bool or getattr(each, "dtype", None) == BOOL for each in values):
        return False
    if dtype.kind == "f":
        return dtype.itemsize > 2 and function in _ALIKE_FOR_FLOATS
    fits = all(np.iinfo(dtype).min <= value <= np.iinfo(dtype).max for value in values if type(value) is int)
    return fits and function in _ALIKE_FOR_INTEGERS


def _ufunc(ufunc: np.ufunc, memory: Memory, *inputs: Any) -> Array:
    """NumPy computes on the tensor's memory, and torch wraps the result, unless it is of bools."""
    if memory.on_gpu or len(inputs) != ufunc.nin or ufunc.nout > 1:
        raise TypeError
    result = functions.apply_ufunc(ufunc, memory, *inputs)
    if result.dtype == BOOL:
        raise TypeError
    return result


def _get_item(memory: Memory, x: Array, index: Any) -> Any:
    if any(type(item) not in (int, type(None), type(...)) for item in leaves(index)):
        raise TypeError
    tensor = memory.public(x)[index]
    view = get_item(memory, x, index)
    view.tensor = tensor
    return view


_FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: formula for name, formula in FORMULAS.items() if name not in ("clone", "contiguous", "dropout", "rsub")},
    **{f"special_{name}": FORMULAS[name] for name in ("erf", "erfc", "expm1", "log1p")},
    "special_expit": FORMULAS["sigmoid"],
    "special_ndtr": lambda x: x.computed("ndtr", x),
    "where": _where,
    # The third argument of `F.elu` is `inplace`, and not the operator's `scale`.
    "elu": lambda x, alpha=1: FORMULAS["elu"](x, alpha),
}
_ELEMENTWISE: dict[str, Rule] = {
    **{name: partial(_formula, formula) for name, formula in _FORMULAS.items()},
    "pow": lambda memory, input, exponent: _operate(operator.pow, memory, input, exponent),
}
_OTHERS: dict[str, Rule] = {
    **{name: partial(_reduction, getattr(np, name)) for name in ("sum", "mean", "amax", "amin")},
    **{name: partial(_spread, getattr(np, name)) for name in ("var", "std")},
    **{name: partial(_reduction, getattr(np, name)) for name in ("argmax", "argmin")},
    "softmax": partial(_formula, _softmax),
}


def rule_for(function: Any) -> tuple[Rule | None, bool]:
    """The rule for a hashable function, and whether it is elementwise."""
    if function in OPERATORS:
        return partial(_operate, function), True
    if function in IN_PLACE:
        return partial(_operate_in_place, IN_PLACE[function]), True
    if function is operator.getitem:
        return _get_item, False
    if type(function) is np.ufunc:
        return partial(_ufunc, function), True
    name = ""
    if type(function) is Method and function.name != "where":
        name = function.name
    elif function is np.clip or getattr(function, "__module__", None) in _TORCH_MODULES:
        name = getattr(function, "__name__", "")
    return (_ELEMENTWISE[name], True) if name in _ELEMENTWISE else (_OTHERS.get(name), False)
