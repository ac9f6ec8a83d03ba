"""All that perflab relies on in the private parts of Numba, CPython and NumPy.

Numba serves as a front end only: it types a function and writes plain LLVM IR. Its own driver would first load all
that it knows of NumPy, then optimise and assemble each helper, and each again within its caller. That is most of
the wait for a first call. It would also let NUMBA_OPT, NUMBA_CPU_NAME and their kind into code that is kept on disk.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from types import FunctionType
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from perflab.core.identity import loaded_digest

VERSIONS = f"Numba {numba.__version__}, llvmlite {llvmlite.__version__}, NumPy {np.__version__}, Python {sys.version}"
MISMATCH = (
    f"perflab relies on private parts of its libraries, which differ in this set: {VERSIONS}. "
    "It is known to work with Numba 0.68 and NumPy 2.4."
)

try:
    from numba.core import base, callconv, compiler, funcdesc, imputils, lowering, targetconfig, typed_passes, typing
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.typing import templates
except ImportError as error:
    raise ImportError(MISMATCH) from error

# Where the fields of any object, of a tuple and of an array lie, in 64-bit words.
TYPE = object.__basicsize__ // 8 - 1
LENGTH, ITEMS = TYPE + 1, tuple.__basicsize__ // 8
DATA, NDIM, SHAPE, STRIDES, _BASE, DTYPE = range(TYPE + 1, TYPE + 7)

# How the file name of generated source starts.
GENERATED = "<perflab"
# A hand-written loop has its own vectors, or works out indices. For LLVM to vectorise it, or to unroll it for a count
# that is not known, takes a quarter of the time to compile, and slows down those that are short.
AS_WRITTEN: list[list[Any]] = [
    ["llvm.loop.vectorize.width", ir.IntType(32)(1)],
    ["llvm.loop.interleave.count", ir.IntType(32)(1)],
    ["llvm.loop.unroll.runtime.disable"],
]

# Built-in functions, each with the function that compiled code calls in its place.
STAND_INS: dict[Any, Any] = {}
_DECLARED, _LOWERED = templates.Registry(), imputils.Registry()
_LINKED: dict[tuple[object, str], Any] = {}


def check_layouts() -> None:
    """Compiled code reads these fields directly, so it would crash if they had moved."""

    def word(address: int, index: int) -> int:
        return ctypes.c_int64.from_address(address + 8 * index).value

    array = np.zeros((3, 5))
    at, items = id(array), (None, array)
    found = word(at, TYPE), word(at, DATA), word(at, DTYPE), word(id(items), LENGTH), word(id(items), ITEMS + 1)
    expected = id(np.ndarray), array.ctypes.data, id(array.dtype), 2, at
    if found != expected or (word(at, NDIM) & 255, word(word(at, SHAPE), 1), word(word(at, STRIDES), 0)) != (2, 5, 40):
        raise ImportError(MISMATCH)


check_layouts()


class ValueType(types.Type):
    """A type whose values are single LLVM values of type `llvm`. Its name tells it from all others."""

    # Numba numbers types in the order in which it meets them, and `code_digest` must not see that.
    __slots__ = ("_code",)
    llvm: ir.Type

    def __init_subclass__(cls) -> None:
        register_model(cls)(_Model)


class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: ValueType) -> None:
        super().__init__(manager, kind, kind.llvm)


def define(function: Any, patterns: list[Any], result: Callable[..., Any], emit: Callable[..., Any]) -> None:
    """Give `function`, which may be an operator, a meaning for the arguments on which `result` is not None.

    `result` maps the arguments' types to the result's, and `emit(context, builder, signature, values)` writes the IR.
    """

    class Template(templates.AbstractTemplate):
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            returned = result(*arguments)
            return None if returned is None else returned(*arguments)

    _DECLARED.register_global(function, types.Function(Template))
    for pattern in patterns:
        _LOWERED.lower(function, *pattern)(emit)


def define_attributes(kind: type, result: Callable[[Any, str], Any], emit: Callable[..., Any]) -> None:
    """As `define` for attributes, with `emit(context, builder, type, value, name)`."""

    @_DECLARED.register_attr
    class Template(templates.AttributeTemplate):
        key, generic_resolve = kind, staticmethod(result)

    _LOWERED.lower_getattr_generic(kind)(emit)


class _Typing(typing.BaseContext):
    """Knows numbers, tuples and ranges. Any other Python function that it meets is compiled as a helper."""

    def init(self) -> None:
        """Leaves out what Numba implements by `overload`, for which it would start its own driver."""
        from numba.core.typing import builtins, collections  # noqa: F401

        def plain(*kinds: type) -> bool:
            return not any(hasattr(kind, "_overload_func") for kind in kinds)

        known, kept = templates.builtin_registry, templates.Registry()
        kept.functions, kept.attributes = [*filter(plain, known.functions)], [*filter(plain, known.attributes)]
        kept.globals = [(value, kind) for value, kind in known.globals if plain(*getattr(kind, "templates", ()))]
        self.install_registry(kept)

    def refresh(self) -> None:
        self.install_registry(_DECLARED)

    def resolve_value_type(self, value: Any) -> Any:
        if callable(value):
            value = STAND_INS.get(value, value)
        self.refresh()
        if isinstance(value, FunctionType) and self._get_global_type(value) is None:
            value = _helper(value, loaded_digest(value))
            self.refresh()
        # Numba would first ask whether it belongs to cffi or to its typed containers, and import those.
        return (callable(value) and self._get_global_type(value)) or super().resolve_value_type(value)

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        """Inference asks about every call again until nothing changes."""
        return None if keywords else _resolved(function, tuple(arguments))


@cache
def _resolved(function: Any, arguments: tuple[Any, ...]) -> Any:
    return typing.BaseContext.resolve_function_type(_target().typing_context, function, arguments, {})


class _Target(base.BaseContext):
    """No reference counts, and division by zero is not checked, so code needs nothing from the interpreter."""

    call_conv = property(callconv.CPUCallConv)
    target_data = llvmlite.binding.create_target_data("")

    def init(self) -> None:
        self.error_model = callconv.create_error_model("numpy", self)
        # Numba asks these for each operator and each variable.
        self.get_function, self.get_abi_sizeof = cache(super().get_function), cache(super().get_abi_sizeof)

    def load_additional_registries(self) -> None:
        from numba.cpython import builtins, iterators, numbers, rangeobj, tupleobj  # noqa: F401

        self.install_registry(_LOWERED)

    def codegen(self) -> None:
        """There is none: `compiler.py` assembles the IR."""


@cache
def _target() -> _Target:
    return _Target(_Typing(), "cpu")


class _Function:
    """A function in LLVM IR. `modules` maps its text, and that of each helper that it calls, to the Python function."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.function = function
        self.modules: dict[str, Any] = {}
        target, code = _target(), compiler.run_frontend(function)
        target.refresh()
        typed = typed_passes.type_inference_stage(target.typing_context, target, code, arguments, None)
        self.descriptor = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            code, *typed[:3], mangler=target.mangler, inline=True, noalias=False, abi_tags=()
        )
        with target.push_code_library(self), targetconfig.ConfigStack().enter(compiler.Flags()):
            lowering.Lower(target, self, self.descriptor, code).lower()

    def call(self, builder: ir.IRBuilder, values: Sequence[ir.Value]) -> ir.Value:
        signature = self.descriptor.restype(*self.descriptor.argtypes)
        status, result = _target().call_internal_no_propagate(builder, self.descriptor, signature, values)
        with builder.if_then(status.is_error):
            # Left undefined, so that the compiler refuses a routine from which this does not vanish.
            module, name = builder.module, "exceptions"
            builder.call(module.globals.get(name) or ir.Function(module, ir.FunctionType(ir.VoidType(), []), name), [])
        return result

    # Numba's lowering takes this class for a code library.
    create_ir_module = ir.Module

    def add_ir_module(self, module: ir.Module) -> None:
        marks = vars(module).get("loop_marks", {})
        if not self.function.__code__.co_filename.startswith(GENERATED):
            marks = dict.fromkeys(_latches(module), _loop(module, *AS_WRITTEN)) | marks
        for block, loop in marks.items():
            block.terminator.set_metadata("llvm.loop", loop)
        self.modules = {str(module): self.function} | self.modules


def mark_loop(builder: ir.IRBuilder, option: list[Any]) -> None:
    """Gives an option to the loop that this block ends. It goes on the branch back, which is yet to be written."""
    vars(builder.module).setdefault("loop_marks", {})[builder.block] = _loop(builder.module, option)


def _loop(module: ir.Module, *options: list[Any]) -> ir.MDValue:
    loop = ir.MDValue(module, (), str(len(module.metadata)))
    loop.operands = loop, *map(module.add_metadata, options)
    return loop


def _latches(module: ir.Module) -> Iterator[ir.Block]:
    """The blocks that branch back."""
    for function in module.functions:
        earlier = set()
        for block in function.blocks:
            earlier.add(block)
            if not earlier.isdisjoint(block.terminator.operands):
                yield block


@cache
def _helper(function: Callable[..., Any], digest: str) -> Callable[..., Any]:
    compiled = cache(lambda *arguments: _Function(function, arguments))

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        callee = compiled(*map(types.unliteral, signature.args))
        context.active_code_library.modules |= callee.modules
        return callee.call(builder, values)

    def result(*arguments: Any) -> Any:
        return compiled(*map(types.unliteral, arguments)).descriptor.restype

    define(result, [[types.VarArg(types.Any)]], result, emit)
    return result


@cache
def bound(method: Callable[..., Any], receiver: ValueType) -> types.Type:
    """The type of a method as an attribute of a value of the type `receiver`."""
    result = _helper(method, loaded_digest(method))

    class Template(templates.AbstractTemplate):
        key = staticmethod(result)

        def generic(self, arguments: Any, keywords: Any) -> Any:
            return typing.signature(result(receiver, *arguments), *arguments, recvr=receiver)

    return types.BoundFunction(Template, receiver)


@global_compiler_lock
def translate(function: Callable[..., int], arguments: Sequence[Any], symbol: str) -> dict[str, Any]:
    """Modules of LLVM IR, the first with a C function `symbol`. That takes each tuple by its address."""
    try:
        callee = _Function(function, tuple(arguments))
    except Exception:
        _check_front_end()
        raise
    kinds = [_target().get_value_type(argument) for argument in arguments]
    by_address = [isinstance(argument, types.BaseTuple) for argument in arguments]
    passed = [kind.as_pointer() if indirect else kind for kind, indirect in zip(kinds, by_address, strict=True)]
    entry = ir.Function(ir.Module(), ir.FunctionType(ir.IntType(64), passed), symbol)
    builder = ir.IRBuilder(entry.append_basic_block())
    values = [
        builder.load(value) if indirect else value for value, indirect in zip(entry.args, by_address, strict=True)
    ]
    builder.ret(_target().cast(builder, callee.call(builder, values), callee.descriptor.restype, types.int64))
    return {str(entry.module): None} | callee.modules


def _check_front_end() -> None:
    """Tells a Numba that differs from a mistake in the function."""
    try:
        _Function(lambda count: starts(count, 2), (types.int64,))
    except Exception as error:
        raise RuntimeError(MISMATCH) from error


def link_module(context: Any, name: str, make: Callable[[], llvmlite.binding.ModuleRef]) -> None:
    """Links a module into the function that Numba's own driver is lowering. `make` is called once for a `name`."""
    key = context.codegen(), name
    if key not in _LINKED:
        library = context.codegen().create_library(name)
        library.add_llvm_module(make())
        _LINKED[key] = library
    context.add_linking_libs([_LINKED[key]])


def starts(length: int, step: int) -> range:
    """`range(0, length, step)`, less the exception for a step of 0, which a routine may not raise."""
    return range(0, length, max(step, 1))
