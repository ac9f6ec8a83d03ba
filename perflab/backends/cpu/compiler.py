"""Compiles a Python function with Numba into a C-callable routine, and keeps the machine code on disk.

Numba's own cache misses edits to helpers in other files and refuses generated source. Here a routine is
one object file, named by a hash of everything that went into it and checked against a digest when read.
"""

import contextlib
import ctypes
import gc
import hashlib
import inspect
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import llvmlite
import llvmlite.binding as llvm
import numba

from perflab.backends.cpu.host import features
from perflab.core.files import cache_folder, write_atomically

Function = TypeVar("Function", bound=Callable[..., Any])
# A function and the types of its arguments.
Definition = tuple[Callable[..., int], Sequence[Any]]

# No reference counting and no exceptions, so the machine code needs nothing from the interpreter.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "forceinline": True}
_DIGEST_BYTES = 32
# All that a routine may call outside itself. The interpreter has already loaded these.
MATHS_LIBRARY = frozenset(name + single for name in ("sin", "cos", "tan", "pow") for single in ("", "f"))
_lock = threading.RLock()
_addresses: dict[str, int] = {}


class CompileLog:
    """What this process has compiled, as opposed to loaded from disk."""

    routines = 0
    seconds = 0.0


def inlined(function: Function, at_numba_level: bool = False) -> Function:
    """A helper that compiled code may call.

    Inlining at Numba's level saves a pass through LLVM, and suits a function called from one place.
    """
    inline = "always" if at_numba_level else "never"
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, inline=inline, **_OPTIONS)(function)


@inlined
def starts(length: int, step: int) -> range:
    """`range(0, length, step)`, less the exception for a step of 0, which a routine may not raise."""
    return range(0, length, max(step, 1))


def routine(function: Callable[..., int], argument_types: Sequence[Any]) -> int:
    """The address of `function` compiled for these types. A first argument that is a tuple is passed by its address.

    It may call helpers from this folder and from its own.
    """
    # A closure's constants are compiled in, so they are part of what the code is.
    constants = [getattr(cell.cell_contents, "__name__", cell.cell_contents) for cell in function.__closure__ or ()]
    identity = f"{function.__module__} {function.__qualname__} {constants} {argument_types} {source_digest(function)}"
    return cached_routine(function.__name__, identity, lambda: (function, argument_types))


def source_digest(function: Any) -> str:
    """Changes with any source file in the function's folder."""
    return folder_digest(Path(inspect.getfile(function)).parent)


def code_folder() -> Path:
    return cache_folder() / "code"


def cached_routine(name: str, identity: str, define: Callable[[], Definition]) -> int:
    """The address of a routine. `identity` must change whenever what `define` returns does."""
    symbol = _symbol(name, identity)
    if symbol in _addresses:
        return _addresses[symbol]
    with _lock, _interrupts_deferred():
        if symbol not in _addresses:
            path = code_folder() / f"{symbol}.bin"
            code = _read_checked(path)
            if code is None:
                code = _compile(*define(), symbol)
                with contextlib.suppress(OSError):
                    write_atomically(path, hashlib.sha256(code).digest() + code)
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _addresses[symbol] = _engine().get_function_address(symbol)
        return _addresses[symbol]


def is_compiled(name: str, identity: str) -> bool:
    """Whether `cached_routine` would find the code in this process or on disk."""
    symbol = _symbol(name, identity)
    return symbol in _addresses or os.path.exists(code_folder() / f"{symbol}.bin")


def _symbol(name: str, identity: str) -> str:
    return f"{name}_{hashlib.sha256(f'{identity} {_toolchain()}'.encode()).hexdigest()[:32]}"


def _read_checked(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def _compile(function: Callable[..., int], argument_types: Sequence[Any], symbol: str) -> bytes:
    started = time.perf_counter()
    with _collector_paused():
        compiled = numba.cfunc(numba.int64(*argument_types), **_OPTIONS)(function)
    module, entry = llvm.parse_assembly(compiled.inspect_llvm()), compiled.native_name
    if isinstance(argument_types[0], numba.types.BaseTuple):
        module.link_in(_reading_its_record(module.get_function(entry), symbol))
        entry = symbol
    # Only the entry point stays visible: every routine is loaded into one engine.
    for value in (*module.functions, *module.global_variables):
        if value.name == entry:
            value.name = symbol
        elif not value.is_declaration:
            value.linkage = "internal"
    machine = _target_machine()
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    needed = [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]
    if needed := [name for name in needed if name not in MATHS_LIBRARY]:
        raise RuntimeError(f"{function.__name__} must not raise or allocate, yet it needs {needed}")
    code = machine.emit_object(module)
    CompileLog.routines += 1
    CompileLog.seconds += time.perf_counter() - started
    return code


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Ctrl-C waits for the routine. LLVM calls back into Python, and an interrupt that lands there is lost."""
    handler, frames = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda number, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Numba makes so many objects that collecting takes a fifth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _reading_its_record(function: llvm.ValueRef, symbol: str) -> llvm.ModuleRef:
    """A caller of `function` that loads its first argument. Written in Python, it would compile the body twice."""
    record, *others = (str(argument.type) for argument in function.arguments)
    rest = "".join(f", {kind} %a{number}" for number, kind in enumerate(others))
    return llvm.parse_assembly(f"""
        declare i64 @"{function.name}"({record}{rest})
        define i64 @"{symbol}"(ptr %words{rest}) {{
            %record = load {record}, ptr %words
            %result = call i64 @"{function.name}"({record} %record{rest}) alwaysinline
            ret i64 %result
        }}
    """)


def _target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=features(), opt=3, reloc=relocation, jit=True
    )


@cache
def _engine() -> llvm.ExecutionEngine:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
    # Never freed: a worker thread may be inside this code when the interpreter exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


@cache
def _toolchain() -> str:
    versions = numba.__version__, llvmlite.__version__, llvm.get_process_triple(), llvm.get_host_cpu_name()
    return f"{versions} {features()} {folder_digest(Path(__file__).parent)}"


@cache
def folder_digest(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).hexdigest()


if hasattr(os, "register_at_fork"):
    # A child forked in the middle of another thread's compile would inherit locks that nobody releases.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
