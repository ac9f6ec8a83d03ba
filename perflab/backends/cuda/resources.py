"""What a compiled kernel uses: from the assembler's report, and from its machine code."""

import contextlib
import math
import re
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from perflab.backends.cuda.nvcc import programs, run_tool
from perflab.backends.cuda.rtc import Compiled, RuntimeCompiler
from perflab.backends.cuda.sass import MachineCode, listings
from perflab.core.errors import CompileError


def reporting_options(nvrtc: RuntimeCompiler) -> list[str]:
    """CuPy's own, so that the figures are those of the code that it would run.

    From 12.9 on NVRTC has a cache, and a cached compile prints no report.
    """
    return ["--std=c++17", "-ftz=true", "--ptxas-options=-v", *["--no-cache"] * (nvrtc.release >= (12, 9))]


class Resources(NamedTuple):
    """The spills are None in a binary that does not tell them from its other uses of the stack."""

    registers: int
    stack_bytes: int
    spill_store_bytes: int | None
    spill_load_bytes: int | None
    shared_bytes: int


class BuiltKernel(NamedTuple):
    symbol: str
    name: str
    resources: Resources
    bound: int | None
    min_blocks: int | None
    code: MachineCode | None


class Cubin(NamedTuple):
    """Machine code for one architecture, and those of its kernels that were asked for."""

    architecture: str
    compiler: str
    binary: bytes
    kernels: list[BuiltKernel]


def resources_in(log: str) -> dict[str, Resources]:
    """By each kernel's mangled name."""
    found = {}
    for symbol, report in re.findall(r"entry function '([^']+)'(.*?)(?=entry function '|\Z)", log, re.DOTALL):
        registers = re.search(r"Used (\d+) registers", report)
        frame = re.search(
            rf"for {re.escape(symbol)}\s[^\n]*?(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill",
            report,
        )
        if not (registers and frame):
            raise CompileError(f"the compiler did not report what {symbol} uses:\n{log}")
        shared = re.search(r"(\d+) bytes smem", report)
        stack, stores, loads = map(int, frame.groups())
        found[symbol] = Resources(int(registers[1]), stack, stores, loads, int(shared[1]) if shared else 0)
    return found


def disassembled(binary: bytes, *options: str) -> str | None:
    """None if no disassembler here reads it. Version 13 refuses sm_70."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.cubin"
        path.write_bytes(binary)
        for program in programs("nvdisasm"):
            with contextlib.suppress(OSError, CompileError):
                return run_tool([program, "--print-code", *options, path])
    return None


def machine_code(binary: bytes, symbols: Collection[str], *options: str) -> dict[str, MachineCode]:
    """With source lines, if it was built with them. Empty without a disassembler."""
    assembly = disassembled(binary, "--print-line-info-inline", *options) if symbols else None
    return {symbol: MachineCode(text) for symbol, text in listings(assembly or "").items() if symbol in symbols}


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
    used, bounds = resources_in(compiled.log), declared_bounds(compiled.ptx)
    code = machine_code(compiled.binary, names) if with_code else {}
    kernels = [
        BuiltKernel(symbol, name, used[symbol], *bounds.get(symbol, (None, None)), code.get(symbol))
        for symbol, name in names.items()
    ]
    return Cubin(architecture, compiler, compiled.binary, kernels)
