"""torch's elementwise operators in NumPy's terms, for a fused function and for a whole model.

Each takes the operator's own arguments. A tensor is anything with arithmetic and `.computed(name, *arguments)`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

Term = Any


def _step(function: str, *arguments: Any) -> Term:
    """The last tensor gives the type, since the first of `where` is its condition."""
    return [each for each in arguments if not isinstance(each, int | float)][-1].computed(function, *arguments)


def _clamp(x: Term, min: Any = None, max: Any = None) -> Term:
    x = x if min is None else _step("maximum", x, min)
    return x if max is None else _step("minimum", x, max)


def _scaled(x: Any, factor: Any) -> Any:
    if isinstance(x, int | float):
        return x * factor
    return x if factor == 1 else _step("multiply", x, factor)


def _if_positive(x: Term, chosen: Term, otherwise: Term) -> Term:
    return _step("where", _step("greater", x, 0), chosen, otherwise)


def _gelu(x: Term, approximate: str = "none") -> Term:
    return _step("gelu_tanh" if approximate == "tanh" else "gelu", x)


def _softplus(x: Term, beta: float = 1, threshold: float = 20) -> Term:
    return _if_positive(x * beta - threshold, x, _step("log1p", _step("exp", x * beta)) / beta)


def _elu(x: Term, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Term:
    return _scaled(_if_positive(x, x, _step("expm1", _scaled(x, input_scale)) * alpha), scale)


def _power(x: Any, exponent: Any) -> Term | None:
    return _step("square", x) if exponent == 2 else x * x * x if exponent == 3 else None


def _gelu_in_numpy(x: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr

    return x * ndtr(x)


# The steps that NumPy lacks, in its terms. A compiled loop has one function for each.
ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "gelu": _gelu_in_numpy,
    "gelu_tanh": lambda x: x / (1 + np.exp((x + x * x * x * 0.044715) * (-2 * math.sqrt(2 / math.pi)))),
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) * (1 / 6),
    "mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
    "silu": lambda x: x / (1 + np.exp(-x)),
}

_AS_IN_NUMPY = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "square", "reciprocal", "erf", "erfc"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "ceil", "trunc"),
)
_RENAMED = {"sigmoid": "expit", "neg": "negative", "abs": "absolute", "mul": "multiply"}
_RENAMED |= {name: f"arc{name[1:]}" for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2")}

# A rule gives None for arguments that it does not cover.
FORMULAS: dict[str, Callable[..., Term | None]] = {
    **{name: partial(_step, name) for name in (*_AS_IN_NUMPY, "maximum", "minimum", "hardswish", "silu", "mish")},
    **{name: partial(_step, function) for name, function in _RENAMED.items()},
    "add": lambda x, other, alpha=1: _step("add", x, _scaled(other, alpha)),
    "sub": lambda x, other, alpha=1: _step("subtract", x, _scaled(other, alpha)),
    "rsub": lambda x, other, alpha=1: _step("subtract", other, _scaled(x, alpha)),
    "div": lambda x, other, rounding_mode=None: None if rounding_mode else _step("divide", x, other),
    "rsqrt": lambda x: _step("reciprocal", _step("sqrt", x)),
    "pow": _power,
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min),
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "relu": lambda x: _clamp(x, 0),
    "relu6": lambda x: _clamp(x, 0, 6),
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) * (1 / 6),
    "leaky_relu": lambda x, negative_slope=0.01: _if_positive(x, x, x * negative_slope),
    "gelu": _gelu,
    "elu": _elu,
    "softplus": _softplus,
    "clone": lambda x, memory_format=None: x,
    "contiguous": lambda x, memory_format=None: x,
    "dropout": lambda x, p, train: None if train else x,
}


def parametric_relu(x: Term, slopes: Any) -> Term:
    return _if_positive(x, x, x * slopes)
