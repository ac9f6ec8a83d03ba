"""Compiles a Python function into a C-callable routine, and keeps the machine code on disk.

Numba's own cache misses edits to helpers in other files and refuses generated source. Here a routine is one object
file, named by a hash of the code as this process has loaded it, and checked against a digest when read.
"""

import contextlib
import ctypes
import gc
import hashlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from perflab.backends.cpu.host import features
from perflab.backends.cpu.internals import VERSIONS, translate
from perflab.core.files import PACKAGE, cache_folder, write_atomically
from perflab.core.identity import loaded_digest

# A function and the types of its arguments.
Definition = tuple[Callable[..., int], Sequence[Any]]

_DIGEST_BYTES = 32
# All that a routine may call outside itself. The interpreter has already loaded these.
MATHS_LIBRARY = frozenset(name + single for name in ("sin", "cos", "tan", "pow") for single in ("", "f"))
_lock = threading.RLock()
_addresses: dict[str, int] = {}


class CompileLog:
    """What this process has compiled, as opposed to loaded from disk."""

    routines = 0
    seconds = 0.0


def routine(function: Callable[..., int], argument_types: Sequence[Any]) -> int:
    """The address of `function` compiled for these types, with the Python functions that it calls inlined."""
    identity = f"{loaded_digest(function)} {argument_types}"
    return cached_routine(function.__name__, identity, lambda: (function, argument_types))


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
                code = _compile(define, symbol)
                with contextlib.suppress(OSError):
                    # After an edit to the compiler itself, there is no telling which version of it has run.
                    if _compiler_digest() == _COMPILER:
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


def _compile(define: Callable[[], Definition], symbol: str) -> bytes:
    started = time.perf_counter()
    code = _target_machine().emit_object(_optimised(define, symbol))
    CompileLog.routines += 1
    CompileLog.seconds += time.perf_counter() - started
    return code


def _optimised(define: Callable[[], Definition], symbol: str) -> llvm.ModuleRef:
    with _collector_paused():
        module, *callees = map(llvm.parse_assembly, translate(*define(), symbol))
    for callee in callees:
        module.link_in(callee)
    machine = _target_machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    # Only the entry point stays visible: every routine is loaded into one engine.
    for value in (*module.functions, *module.global_variables):
        if value.name != symbol and not value.is_declaration:
            value.linkage = "internal"
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    needed = [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]
    if needed := [name for name in needed if name not in MATHS_LIBRARY]:
        raise RuntimeError(f"{symbol} must not raise or allocate, yet it needs {needed}")
    return module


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
    return f"{VERSIONS} {llvm.get_process_triple()} {llvm.get_host_cpu_name()} {features()} {_COMPILER}"


def _compiler_digest() -> str:
    """Of the files that give a routine's code its meaning, though it does not name them."""
    paths = (path for folder in ("backends/cpu", "loops") for path in sorted((PACKAGE / folder).rglob("*.py")))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


_COMPILER = _compiler_digest()

if hasattr(os, "register_at_fork"):
    # A child forked in the middle of another thread's compile would inherit locks that nobody releases.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
