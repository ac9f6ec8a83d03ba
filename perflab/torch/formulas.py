"""torch's elementwise operators as terms. Each takes the operator's own arguments, with terms for its tensors."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from perflab.network.values import Term


def _clamp(x: Term, min: Any = None, max: Any = None) -> Term:
    x = x if min is None else Term("maximum", x, min)
    return x if max is None else Term("minimum", x, max)


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else Term("multiply", x, factor)


def _if_positive(x: Term, chosen: Term, otherwise: Term) -> Term:
    return Term("where", Term("greater", x, 0), chosen, otherwise)


def _gelu(x: Term, approximate: str = "none") -> Term:
    if approximate == "tanh":
        return x * 0.5 * (Term("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (Term("erf", x * math.sqrt(0.5)) + 1)


def _softplus(x: Term, beta: float = 1, threshold: float = 20) -> Term:
    return _if_positive(x * beta - threshold, x, Term("log1p", Term("exp", x * beta)) / beta)


def _elu(x: Term, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Term:
    return _scaled(_if_positive(x, x, Term("expm1", _scaled(x, input_scale)) * alpha), scale)


def _power(x: Any, exponent: Any) -> Term | None:
    return Term("square", x) if exponent == 2 else x * x * x if exponent == 3 else None


_AS_IN_NUMPY = "exp", "expm1", "log", "log1p", "sqrt", "tanh", "erf", "sin", "cos", "square", "reciprocal"
_RENAMED = {"sigmoid": "expit", "neg": "negative", "abs": "absolute", "mul": "multiply"}

# A rule gives None for arguments that it does not cover.
FORMULAS: dict[str, Callable[..., Term | None]] = {
    **{name: partial(Term, name) for name in (*_AS_IN_NUMPY, "maximum", "minimum")},
    **{name: partial(Term, function) for name, function in _RENAMED.items()},
    "add": lambda x, other, alpha=1: Term("add", x, _scaled(other, alpha)),
    "sub": lambda x, other, alpha=1: Term("subtract", x, _scaled(other, alpha)),
    "rsub": lambda x, other, alpha=1: Term("subtract", other, _scaled(x, alpha)),
    "div": lambda x, other, rounding_mode=None: None if rounding_mode else Term("divide", x, other),
    "rsqrt": lambda x: Term("reciprocal", Term("sqrt", x)),
    "pow": _power,
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min),
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "relu": lambda x: _clamp(x, 0),
    "relu6": lambda x: _clamp(x, 0, 6),
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) * (1 / 6),
    "hardswish": lambda x: x * _clamp(x + 3, 0, 6) * (1 / 6),
    "leaky_relu": lambda x, negative_slope=0.01: _if_positive(x, x, x * negative_slope),
    "silu": lambda x: x / (Term("exp", Term("negative", x)) + 1),
    "mish": lambda x: x * Term("tanh", Term("log1p", Term("exp", x))),
    "gelu": _gelu,
    "elu": _elu,
    "softplus": _softplus,
    "clone": lambda x, memory_format=None: x,
    "contiguous": lambda x, memory_format=None: x,
    "dropout": lambda x, p, train: None if train else x,
}


def parametric_relu(x: Term, slopes: Any) -> Term:
    return _if_positive(x, x, x * slopes)
