"""Calls that are not worth fusing. One is decided, and those like it then go straight to the function."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from perflab.backends.cuda.arrays import is_device_array
from perflab.fusion.tracing.guards import ABSENT, Guards, is_number
from perflab.fusion.tracing.trace import Refusal
from perflab.runtime.tensors import is_plain_tensor, is_tensor

Kind = tuple[object, ...]
# An expression, and what goes in each of its gaps.
Test = tuple[Any, ...]


def kind_of(values: Sequence[Any], keywords: Iterable[str]) -> Kind:
    """The same for calls that differ only in their numbers' values."""
    kind: list[object] = [*keywords]
    for value in values:
        kind.append(value if type(value) in (bool, str) else value.__code__ if _is_function(value) else type(value))
        if isinstance(value, np.ndarray) or is_device_array(value):
            kind += value.shape, value.strides, value.dtype
        elif is_plain_tensor(value) and not value.is_nested:
            kind += value.shape, value.dtype, value.is_cpu
    return tuple(kind)


@dataclass
class Verdict:
    """The calls that it `covers` go to `function`. Since they are only alike, it lapses after so many `calls`.

    `refusal` is why, or None if compiling would not yet pay. On tensors, `conduct` says what to do on a failure.
    """

    covers: Callable[..., bool]
    calls: int
    refusal: Refusal | None
    function: Callable[..., Any]
    conduct: Any


def covering(
    values: Sequence[Any], keywords: Sequence[str], is_off: bool, guards: Guards, any_size: bool, writes: bool
) -> Callable[..., bool]:
    """Whether other `(values, keywords, is_off)` are like these, and the `guards` hold but for numbers' values."""
    tests: list[Test] = [("is_off is {}", is_off), ("len(values) == {}", len(values))]
    tests.append(("[*keywords] == {}", [*keywords]) if keywords else ("not keywords",))
    telling = max(filter(is_plain_tensor, values), key=lambda t: (_needs_gradients(t), t.numel()), default=None)
    for place, value in enumerate(values):
        tests.append((f"type(value := values[{place}]) is {{}}", type(value)))
        tests += _alike_tensor(value, any_size) if value is telling is not None else _alike(value)
        if writes and value is not telling and is_plain_tensor(value):
            # In another type a step may need NumPy, and there would be no copy to start again from.
            tests.append(("value.dtype is {}", value.dtype))
    for read, key, value, _ in guards.guards:
        test, known = ("type({}({}, {})) is {}", type(value)) if is_number(value) else ("{}({}, {}) is {}", value)
        tests.append((test, read, key, ABSENT, known))
    if any(map(is_tensor, values)):
        torch = sys.modules["torch"]._C
        tests.append(("not ({}() or {}())", torch._is_tracing, torch._len_torch_dispatch_stack))
        tests.append(("{}._current_level < 0", sys.modules["torch"].autograd.forward_ad))
    return _all_of(tests)


def _alike(value: Any) -> list[Test]:
    """Among values of one type. An array may be up to twice as large."""
    if type(value) in (bool, str):
        return [("value == {}", value)]
    if _is_function(value):
        return [("value.__code__ is {}", value.__code__)]
    if isinstance(value, np.ndarray):
        return [("value.dtype == {} and value.size <= {}", value.dtype, 2 * value.size)]
    return []


def _alike_tensor(value: Any, any_size: bool) -> list[Test]:
    """Each question to a tensor is slow, so just one is asked, and only what the verdict may turn on."""
    torch = sys.modules["torch"]
    if _needs_gradients(value):
        return [("value.requires_grad and {}()", torch.is_grad_enabled)]
    tests: list[Test] = [("value.dtype is {} and value.is_cpu is {}", value.dtype, value.is_cpu)]
    if value.layout is not torch.strided or value.is_nested:
        return [*tests, ("(value.layout, value.is_nested) == {}", (value.layout, value.is_nested))]
    return tests if any_size else [*tests, ("value.numel() <= {}", 2 * value.numel())]


def _needs_gradients(tensor: Any) -> bool:
    return tensor.requires_grad and sys.modules["torch"].is_grad_enabled()


def _all_of(tests: Sequence[Test]) -> Callable[..., bool]:
    """One expression and no loop: this is most of what a call that cannot gain pays for being decorated."""
    scope = {f"known{n}": known for n, known in enumerate(known for test in tests for known in test[1:])}
    return eval(_compiled(" and ".join(test[0] for test in tests).format(*scope)), scope)


def _is_function(value: Any) -> bool:
    return type(value) is FunctionType


@lru_cache(256)
def _compiled(test: str) -> CodeType:
    return compile(f"lambda values, keywords, is_off: {test}", "<verdict>", "eval")
