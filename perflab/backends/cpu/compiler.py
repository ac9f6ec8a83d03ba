"""Compiles a Python function into a C-callable routine, and keeps the machine code on disk.

Numba's own cache misses edits to helpers in other files and refuses generated source. Here a routine is one object
file, named by a hash of the code as this process has loaded it, and checked against a digest when read.
"""

import contextlib
import ctypes
import gc
import hashlib
import inspect
import linecache
import os
import signal
import textwrap
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from perflab.backends.cpu.host import features
from perflab.backends.cpu.internals import GENERATED, VERSIONS, translate
from perflab.core.files import PACKAGE, cache_folder, write_atomically
from perflab.core.identity import without_prose

# A function and the types of its arguments.
Definition = tuple[Callable[..., int], Sequence[Any]]

# Room for some thousands of routines. The folder is checked at a process's first compile, and now and then after it.
MAX_CACHE_BYTES = 32 << 20
_COMPILES_BETWEEN_EVICTIONS = 32
_DISK_BLOCK = 4096
_DIGEST_BYTES = 32
# All that a routine may call outside itself. The interpreter has already loaded these.
MATHS_LIBRARY = frozenset(name + single for name in ("sin", "cos", "tan", "pow") for single in ("", "f"))
_lock = threading.RLock()
_addresses: dict[str, int] = {}


class CompileLog:
    """What this process has compiled, as opposed to loaded from disk."""

    routines = 0
    seconds = 0.0


class Routine:
    """A function as machine code. Nothing is loaded or compiled until `int` asks for its address.

    `identity` gives a text that must change whenever what `define` returns does.
    """

    def __init__(self, name: str, identity: Callable[[], str], define: Callable[[], Definition]) -> None:
        self.name, self._identity, self._define = name, identity, define

    @cached_property
    def symbol(self) -> str:
        return f"{self.name}_{hashlib.sha256(f'{self._identity()} {_toolchain()}'.encode()).hexdigest()[:32]}"

    def __index__(self) -> int:
        if self.symbol not in _addresses:
            with _lock, _interrupts_deferred():
                if self.symbol not in _addresses:
                    code = _read_checked(self._path()) or self._compile()
                    _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
                    _engine().finalize_object()
                    _addresses[self.symbol] = _engine().get_function_address(self.symbol)
        return _addresses[self.symbol]

    def is_compiled(self) -> bool:
        return self.symbol in _addresses or os.path.exists(self._path())

    def source(self) -> str:
        """The function, and then each that is inlined into it."""
        functions = dict.fromkeys(translate(*self._define(), self.symbol).values())
        return "\n\n".join(textwrap.dedent(inspect.getsource(function)) for function in functions if function)

    def machine_code(self) -> str:
        """Compiling again gives the same instructions."""
        with _lock, _interrupts_deferred():
            return _target_machine().emit_assembly(self._optimised())

    def _path(self) -> Path:
        return code_folder() / f"{self.symbol}.bin"

    def _compile(self) -> bytes:
        started = time.perf_counter()
        code = _target_machine().emit_object(self._optimised())
        with contextlib.suppress(OSError):
            # After an edit to the compiler itself, there is no telling which version of it has run.
            if _compiler_digest() == _COMPILER:
                write_atomically(self._path(), hashlib.sha256(code).digest() + code)
            if CompileLog.routines % _COMPILES_BETWEEN_EVICTIONS == 0:
                _evict()
        CompileLog.routines += 1
        CompileLog.seconds += time.perf_counter() - started
        return code

    def _optimised(self) -> llvm.ModuleRef:
        with _collector_paused():
            module, *callees = map(llvm.parse_assembly, translate(*self._define(), self.symbol))
        for callee in callees:
            module.link_in(callee)
        machine = _target_machine()
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        # Only the entry point stays visible: every routine is loaded into one engine.
        for value in (*module.functions, *module.global_variables):
            if value.name != self.symbol and not value.is_declaration:
                value.linkage = "internal"
        passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
        passes.getModulePassManager().run(module, passes)
        needed = {f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")}
        if needed := needed - MATHS_LIBRARY:
            raise RuntimeError(f"{self.name} must not raise or allocate, yet it needs {needed}")
        return module


def from_source(source: str, name: str, scope: dict[str, Any]) -> Callable[..., int]:
    """The function `name` in generated source, which `inspect` and tracebacks can then show."""
    file, scope = f"{GENERATED} {name} {hash(source):x}>", {"__name__": __name__, **scope}
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    exec(compile(source, file, "exec"), scope)
    return scope[name]


def code_folder() -> Path:
    return cache_folder() / "code"


def _evict() -> None:
    """The least recently used go first. A process that finds its file gone compiles the routine again."""
    files = []
    for path in code_folder().iterdir():
        with contextlib.suppress(OSError):
            files.append(((status := path.stat()).st_mtime, max(status.st_size, _DISK_BLOCK), path))
    room = MAX_CACHE_BYTES
    for _, size, path in sorted(files, reverse=True):
        if (room := room - size) < 0:
            path.unlink(missing_ok=True)


def _read_checked(path: Path) -> bytes:
    """Nothing, if the file is missing or damaged."""
    content = b""
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        os.utime(path)
    digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else b""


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
    llvm.initialize_native_asmparser()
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
    return hashlib.sha256("\0".join(map(without_prose, paths)).encode()).hexdigest()


_COMPILER = _compiler_digest()

if hasattr(os, "register_at_fork"):
    # A child forked in the middle of another thread's compile would inherit locks that nobody releases.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
