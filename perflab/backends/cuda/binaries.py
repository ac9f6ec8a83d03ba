"""The kernels of something already built: PTX, a cubin, a fatbin, an object, a library or a program."""

from __future__ import annotations

import math
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from perflab.backends.cuda.calls import CallGraph
from perflab.backends.cuda.nvcc import Nvcc, cuobjdump, programs
from perflab.backends.cuda.occupancy import ARCHITECTURES, capability, plain_architecture
from perflab.backends.cuda.resources import (
    BuiltKernel,
    Cubin,
    Resources,
    cubin_of,
    kernels_in,
    machine_code,
    missing_functions,
)
from perflab.backends.cuda.sass import Address, MachineCode
from perflab.backends.cuda.symbols import KernelNotFoundError, demangled, matches, not_found
from perflab.core.errors import CompileError, InputError

# From this version on, as CUDA counts them, the assembler lists the instructions that are spills.
LISTS_SPILLS = 129
_KERNEL = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:\S+ SHARED:(\d+) [^\n]*CONSTANT\[0\]")
_TARGET = re.compile(r"^\s*\.target\s+(sm_\d+[af]?)", re.MULTILINE)

# Gives the nvcc that assembles for an architecture.
Assembler = Callable[[str], Nvcc]


def is_ptx(text: str) -> bool:
    return bool(re.search(r"^\s*\.version\s+\d", text, re.MULTILINE) and _TARGET.search(text))


def read_ptx(
    name: Path,
    texts: Sequence[str],
    kernel: str | None,
    architectures: Sequence[str] | None,
    assembler: Assembler,
    options: Sequence[str],
) -> list[Cubin]:
    """Assembled for `architectures`, or else for its own target. The driver would do the same as it loads."""
    cubins, everything = [], []
    with tempfile.TemporaryDirectory() as scratch:
        for text in texts:
            (path := Path(scratch, name.stem + ".ptx")).write_text(text, encoding="utf-8", errors="surrogateescape")
            own = _TARGET.findall(text)[0]
            for architecture in architectures or [own if capability(own) >= 75 else "sm_80"]:
                nvcc = assembler(architecture)
                compiled = nvcc.compile(path, [f"-arch={architecture}", *options])
                everything += (symbols := kernels_in(compiled.log))
                names = {symbol: demangled(symbol) for symbol in symbols if matches(kernel, symbol)}
                cubins.append(cubin_of(compiled, architecture, nvcc.version, names))
    return _with_kernels(cubins, kernel, name, everything)


def read_binary(
    path: Path, kernel: str | None, architectures: Sequence[str] | None, assembler: Assembler
) -> list[Cubin]:
    """Its machine code for `architectures`, or for all that it has. With none at all, its PTX is assembled."""
    with tempfile.TemporaryDirectory() as scratch:
        files = _extracted(path, "elf", Path(scratch))
        if not files:
            texts = [file.read_text(errors="replace") for file in _extracted(path, "ptx", Path(scratch))]
            if not texts:
                raise KernelNotFoundError(f"{path} has no CUDA device code")
            return read_ptx(path, texts, kernel, architectures, assembler, ())
        chosen = _chosen(path, sorted({*map(_architecture, files)}, key=capability), architectures)
        files = sorted((f for f in files if _architecture(f) in chosen), key=lambda f: chosen.index(_architecture(f)))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            read = list(pool.map(partial(_read_cubin, kernel=kernel), files))
    return _with_kernels([cubin for cubin, _ in read], kernel, path, [s for _, symbols in read for s in symbols])


def read_cubin(binary: bytes, architecture: str, kernel: str | None = None) -> Cubin:
    """Of machine code that is in memory."""
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, f"kernel.{architecture}.cubin")).write_bytes(binary)
        return _read_cubin(path, kernel)[0]


def _with_kernels(cubins: list[Cubin], kernel: str | None, path: Path, symbols: Sequence[str]) -> list[Cubin]:
    if not symbols:
        raise KernelNotFoundError(f"{path} has no CUDA kernels")
    if not any(cubin.kernels for cubin in cubins):
        raise not_found(kernel, path, sorted({*map(demangled, symbols)}))
    return cubins


def _extracted(path: Path, kind: str, folder: Path) -> list[Path]:
    try:
        printed = cuobjdump(f"--extract-{kind}", "all", path.absolute(), folder=folder)
    except CompileError as error:
        if not programs("cuobjdump"):
            raise
        if "does not contain device code" in str(error):
            return []
        raise InputError(f"{path} is neither text nor a binary with CUDA device code ({error})") from None
    files = folder.glob("*.cubin" if kind == "elf" else "*.ptx")
    return sorted(files, key=lambda file: printed.find(f" {file.name}"))


def _architecture(cubin: Path) -> str:
    return re.findall(r"sm_\d+[af]?", cubin.name)[-1]


def _chosen(path: Path, built: Sequence[str], wanted: Sequence[str] | None) -> list[str]:
    known = [name for name in built if plain_architecture(name) in ARCHITECTURES]
    if wanted is None:
        if not known:
            raise InputError(f"{path} is built for {', '.join(built)}; perflab knows {', '.join(ARCHITECTURES)}")
        if unknown := [name for name in built if name not in known]:
            warnings.warn(f"the code for {', '.join(unknown)} is left out: its limits are not known", stacklevel=2)
        return known
    if absent := [name for name in wanted if name not in {*known, *map(plain_architecture, known)}]:
        raise InputError(f"{path} has no machine code for {', '.join(absent)}. It is built for {', '.join(built)}")
    return [own for name in wanted for own in known if name in (own, plain_architecture(own))]


def _read_cubin(path: Path, kernel: str | None) -> tuple[Cubin, list[str]]:
    """It, and the mangled names of all its kernels."""
    architecture = _architecture(path)
    usage = {symbol: (int(n), int(size)) for symbol, n, size in _KERNEL.findall(cuobjdump("-res-usage", path))}
    wanted = [symbol for symbol in usage if matches(kernel, symbol)]
    if not wanted:
        return Cubin(architecture, "", b"", []), list(usage)
    dump = cuobjdump("--dump-elf", path)
    graph = CallGraph(dump)
    attributes = dict(re.findall(r"^\.nv\.info\.(\S+)$(.*?)(?=^\S|\Z)", dump, re.DOTALL | re.MULTILINE))
    version = max((int(n, 16) for n in re.findall(r"CUDA_API_VERSION\s[^\n]*\s+Value:\s+(\w+)", dump)), default=0)
    lists_spills = version >= LISTS_SPILLS or "SpillRefill" in dump
    # A linked kernel that has shared memory holds the multiprocessor's reserve too, from sm_90 on.
    is_padded = capability(architecture) >= 90 and graph.is_linked
    reserve = ARCHITECTURES[plain_architecture(architecture)].reserved_shared_bytes * is_padded
    needed = {name for symbol in wanted for name in (symbol, *graph.called_by(symbol))}
    only = ["--cuda-function-index", ",".join(str(graph.indices[name]) for name in needed)] if kernel else []
    code = machine_code(path.read_bytes(), wanted, graph, *only)

    kernels = []
    for symbol in wanted:
        (registers, shared), own, callees = usage[symbol], attributes.get(symbol, ""), graph.called_by(symbol)
        registers = max([registers, *(graph.registers[name] for name in callees)])
        stack = graph.stack_bytes(symbol) + (code[symbol].recursion_bytes if symbol in code else 0)
        sections = {"": own} | {name: attributes.get(name, "") for name in callees}
        spills = _spills(sections, code.get(symbol)) if lists_spills or not stack else (None, None)
        sides = re.search(r"EIATTR_(?:MAX_THREADS|REQNTID)\s[^\n]*\s+Value:([^\n]*)", own)
        bound = math.prod(int(side, 16) for side in sides[1].split()) if sides else None
        resources = Resources(registers, stack, *spills, shared - reserve if shared >= reserve else shared)
        missing = missing_functions(symbol, graph)
        kernels.append(BuiltKernel(symbol, demangled(symbol), resources, bound, None, code.get(symbol), missing))
    compiler = f"ptxas {version // 10}.{version % 10}" if version else "ptxas"
    return Cubin(architecture, compiler, path.read_bytes(), kernels), list(usage)


def _spills(attributes: Mapping[str, str], code: MachineCode | None) -> tuple[int | None, int | None]:
    """Bytes stored and loaded, from the attributes of each section of the code."""
    addresses = {
        Address(section, int(offset, 16))
        for section, text in attributes.items()
        for offset in re.findall(r"SpillRefill\s*:\s*Offset\s*:\s*(\w+)", text)
    }
    if not code:
        return (None, None) if addresses else (0, 0)
    addresses |= code.register_saves
    return code.bytes_moved("STL", addresses), code.bytes_moved("LDL", addresses)
