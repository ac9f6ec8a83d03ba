"""Our vector maths as calls on one number, for loops that Numba compiles with its own driver.

A call goes to a function of one lane, which names its wider versions in an attribute. LLVM's vectoriser calls the one
that suits the loop. All are linked into the caller, so they are in Numba's cache too. They are a module of their own,
which the caller's `fastmath` does not reach.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from perflab.backends.cpu.host import host_target
from perflab.backends.cpu.internals import link_module, translate
from perflab.backends.cpu.maths.library import FUNCTIONS
from perflab.backends.cpu.types import Emitter, Pointer, PointerType, Vector
from perflab.backends.cpu.vectors import load, store

_LLVM_NAMES = {"float32": "float", "float64": "double"}
# These let LLVM call it for lanes that a condition leaves out.
_PURE = "noinline nounwind willreturn nosync speculatable memory(none)"
_WRAPPER = """
declare i64 @{symbol}_in_place(ptr)
define {kind} @{symbol}({kind} %x) {attributes} {{
  %slot = alloca {kind}
  store {kind} %x, ptr %slot
  %status = call i64 @{symbol}_in_place(ptr %slot) alwaysinline
  %y = load {kind}, ptr %slot
  ret {kind} %y
}}
"""


def vector_call(name: str) -> Any:
    """The function `name` of a float32 or a float64, as an intrinsic for Numba."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        element = str(signature.return_type)
        symbol = _symbol(name, element, 1)
        link_module(context, symbol, partial(_module, name, element))
        return Emitter(context, builder, signature).call(symbol, values[0].type, values[0])

    def typed(context: Any, x: types.Type) -> Any:
        return (x(x), emit) if x in (types.float32, types.float64) else None

    return intrinsic(typed)


def _symbol(name: str, element: str, lanes: int) -> str:
    return f"perflab_{name}_{element}x{lanes}"


def _module(name: str, element: str) -> llvm.ModuleRef:
    widest = host_target().lanes(np.dtype(element))
    symbols = {1 << power: _symbol(name, element, 1 << power) for power in range(widest.bit_length())}
    module = llvm.parse_assembly(_wrappers(symbols, _LLVM_NAMES[element]))
    for lanes, symbol in symbols.items():
        texts = translate(_in_place(FUNCTIONS[name]), [PointerType(element, lanes)], f"{symbol}_in_place")
        body, *callees = map(llvm.parse_assembly, texts)
        for callee in callees:
            body.link_in(callee)
        module.link_in(body)
        for value in (*module.functions, *module.global_variables):
            if not (value.is_declaration or value.name in symbols.values() or value.name.startswith("llvm.")):
                value.linkage = "internal"
    return module


def _wrappers(symbols: dict[int, str], scalar: str) -> str:
    """The functions that take and give values. Nothing calls the wide ones yet, so they are marked as used."""
    wide = {lanes: symbol for lanes, symbol in symbols.items() if lanes > 1}
    variants = ",".join(f"_ZGV_LLVM_N{lanes}v_{symbols[1]}({symbol})" for lanes, symbol in wide.items())
    attributes = f'{_PURE} "vector-function-abi-variant"="{variants}"'
    texts = [_WRAPPER.format(symbol=symbols[1], kind=scalar, attributes=attributes)]
    for lanes, symbol in wide.items():
        texts.append(_WRAPPER.format(symbol=symbol, kind=f"<{lanes} x {scalar}>", attributes=_PURE))
    used = ", ".join(f"ptr @{symbol}" for symbol in wide.values())
    texts.append(f'@llvm.compiler.used = appending global [{len(wide)} x ptr] [{used}], section "llvm.metadata"')
    return "\n".join(texts)


def _in_place(function: Callable[[Vector], Vector]) -> Callable[[Pointer], int]:
    def apply(values: Pointer) -> int:
        store(values, 0, function(load(values, 0)))
        return 0

    return apply
