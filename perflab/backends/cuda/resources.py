"""What a compiled kernel uses: from the assembler's report, and from its machine code."""

import contextlib
import math
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from perflab.backends.cuda.calls import CallGraph
from perflab.backends.cuda.nvcc import cuobjdump, programs, run_tool
from perflab.backends.cuda.rtc import Compiled, RuntimeCompiler
from perflab.backends.cuda.sass import MachineCode, listings
from perflab.backends.cuda.symbols import demangled
from perflab.core.errors import CompileError

_ENTRY = re.compile(r"Compiling entry function '([^']+)'")
_FRAME = re.compile(
    r"properties for (\S+)\s[^\n]*?(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
)
# The field of an ELF header that marks code which is still to be linked.
_ELF_TYPE, _RELOCATABLE = slice(16, 18), b"\1\0"


def reporting_options(nvrtc: RuntimeCompiler) -> list[str]:
    """CuPy's own, so that the figures are those of the code that it would run.

    From 12.9 on NVRTC has a cache, and a cached compile prints no report.
    """
    return ["--std=c++17", "-ftz=true", "--ptxas-options=-v", *["--no-cache"] * (nvrtc.release >= (12, 9))]


class Resources(NamedTuple):
    """Of a kernel and all that it calls. The spills are None in a binary that does not tell them from other stack."""

    registers: int
    stack_bytes: int
    spill_store_bytes: int | None
    spill_load_bytes: int | None
    shared_bytes: int


class _Frame(NamedTuple):
    """The assembler's report on one function alone."""

    stack_bytes: int
    spill_store_bytes: int
    spill_load_bytes: int


class BuiltKernel(NamedTuple):
    """`missing_functions` are those that it calls in other files, which `resources` cannot count."""

    symbol: str
    name: str
    resources: Resources
    bound: int | None
    min_blocks: int | None
    code: MachineCode | None
    missing_functions: tuple[str, ...]


class Cubin(NamedTuple):
    """Machine code for one architecture, and those of its kernels that were asked for."""

    architecture: str
    compiler: str
    binary: bytes
    kernels: list[BuiltKernel]


def kernels_in(log: str) -> list[str]:
    """Their mangled names."""
    return _ENTRY.findall(log)


def resources_in(log: str, graph: CallGraph | None = None) -> dict[str, Resources]:
    """By each kernel's mangled name. Functions that were compiled apart from their kernels need the `graph`."""
    found, everywhere, graph = {}, _frames(log), graph or CallGraph("")
    _, *parts = _ENTRY.split(log)
    for symbol, report in zip(parts[::2], parts[1::2], strict=True):
        used, frames = re.search(r"Used (\d+) registers", report), _frames(report)
        if not (used and symbol in frames):
            raise CompileError(f"the compiler did not report what {symbol} uses:\n{log}")
        # A kernel's report goes on to its copies of functions. One that was compiled apart may be reported anywhere.
        own = frames.pop(symbol)
        copies = [frame for name, frame in frames.items() if name not in graph.frames]
        callees = graph.called_by(symbol)
        counted = [own, *copies, *(everywhere[name] for name in callees if name in everywhere)]

        # Where the copies recurse, the assembler's total leaves them out.
        stack = _bytes_of("cumulative stack size", report)
        if stack <= own.stack_bytes:
            stack = own.stack_bytes + sum(frame.stack_bytes for frame in copies)
        found[symbol] = Resources(
            registers=max([int(used[1]), *(graph.registers[name] for name in callees)]),
            stack_bytes=max(stack, graph.stack_bytes(symbol)),
            spill_store_bytes=sum(frame.spill_store_bytes for frame in counted),
            spill_load_bytes=sum(frame.spill_load_bytes for frame in counted),
            shared_bytes=_bytes_of("smem", report),
        )
    return found


def _frames(report: str) -> dict[str, _Frame]:
    return {name: _Frame(*map(int, sizes)) for name, *sizes in _FRAME.findall(report)}


def _bytes_of(what: str, report: str) -> int:
    found = re.search(rf"(\d+) bytes {what}", report)
    return int(found[1]) if found else 0


def _call_graph(compiled: Compiled) -> CallGraph:
    """Most compiles keep no function apart from its kernels, and their graph is known to be empty."""
    functions = _frames(compiled.log).keys() - kernels_in(compiled.log)
    has_own_section = any(f".text.{name}\0".encode() in compiled.binary for name in functions)
    if not (has_own_section or compiled.binary[_ELF_TYPE] == _RELOCATABLE):
        return CallGraph("")
    with _as_file(compiled.binary) as path:
        return CallGraph(cuobjdump("--dump-elf", path))


def missing_functions(symbol: str, graph: CallGraph) -> tuple[str, ...]:
    return tuple(map(demangled, graph.missing_from(symbol)))


@contextlib.contextmanager
def _as_file(binary: bytes) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.cubin"
        path.write_bytes(binary)
        yield path


def disassembled(binary: bytes, *options: str) -> str | None:
    """None if no disassembler here reads it. Version 13 refuses sm_70."""
    with _as_file(binary) as path:
        for program in programs("nvdisasm"):
            with contextlib.suppress(OSError, CompileError):
                return run_tool([program, "--print-code", *options, path])
    return None


def machine_code(binary: bytes, symbols: Collection[str], graph: CallGraph, *options: str) -> dict[str, MachineCode]:
    """With source lines, if it was built with them. Empty without a disassembler."""
    assembly = disassembled(binary, "--print-line-info-inline", *options) if symbols else None
    texts = listings(assembly or "")
    return {
        symbol: MachineCode(texts[symbol], {name: texts[name] for name in graph.called_by(symbol)})
        for symbol in symbols
        if symbol in texts
    }


def declared_bounds(ptx: str) -> dict[str, tuple[int | None, int | None]]:
    """The threads and the least blocks of each kernel's launch bound, by its mangled name."""
    found = {}
    for symbol, head in re.findall(r"\.entry\s+([^\s(]+)([^{;]*)\{", re.sub(r"\.pragma[^;]*;", "", ptx)):
        sides = re.search(r"\.(?:max|req)ntid\s+(\d+(?:\s*,\s*\d+)*)", head)
        least = re.search(r"\.minnctapersm\s+(\d+)", head)
        found[symbol] = sides and math.prod(map(int, sides[1].split(","))), least and int(least[1])
    return found


def cubin_of(
    compiled: Compiled, architecture: str, compiler: str, names: Mapping[str, str], with_code: bool = True
) -> Cubin:
    """`names` has the kernels that are wanted: the name to give each, by its mangled name."""
    graph = _call_graph(compiled)
    used, bounds = resources_in(compiled.log, graph), declared_bounds(compiled.ptx)
    code = machine_code(compiled.binary, names, graph) if with_code else {}
    kernels = [
        BuiltKernel(
            symbol,
            name,
            used[symbol],
            *bounds.get(symbol, (None, None)),
            code.get(symbol),
            missing_functions(symbol, graph),
        )
        for symbol, name in names.items()
    ]
    return Cubin(architecture, compiler, compiled.binary, kernels)
