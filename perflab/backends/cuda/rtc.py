"""Compiles CUDA text with no GPU and no toolkit. NVRTC and ROCm's hiprtc have one C interface, under two prefixes."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from perflab.core.errors import CompileError


class Compiled(NamedTuple):
    """`symbols` has the mangled name of each expression asked for."""

    log: str
    binary: bytes
    symbols: tuple[str, ...]
    ptx: str


class RuntimeCompiler:
    def __init__(self, path: str | Path, prefix: str = "nvrtc") -> None:
        self._library, self._prefix = ctypes.CDLL(str(path)), prefix
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("Version", ctypes.byref(major), ctypes.byref(minor))
        self.release, self.version = (major.value, minor.value), f"{prefix.upper()} {major.value}.{minor.value}"

    def capabilities(self) -> list[int]:
        count = ctypes.c_int()
        self._call("GetNumSupportedArchs", ctypes.byref(count))
        numbers = (ctypes.c_int * count.value)()
        self._call("GetSupportedArchs", numbers)
        return list(numbers)

    def compile(
        self,
        text: str,
        name: str,
        options: Sequence[str],
        expressions: Sequence[str] = (),
        headers: Mapping[str, str] | None = None,
    ) -> Compiled:
        """`expressions` name kernels in C++, and instantiate those that are templates. `headers` maps names to text."""
        program, headers = ctypes.c_void_p(), headers or {}
        included = len(headers), _strings(list(headers.values())), _strings(list(headers))
        self._call("CreateProgram", ctypes.byref(program), _encoded(text), _encoded(name), *included)
        try:
            for expression in expressions:
                self._call("AddNameExpression", program, _encoded(expression))
            # NVRTC 12.4 leaves its thread in the C locale, where open() would read ASCII.
            with ThreadPoolExecutor(1) as aside:
                compiling = aside.submit(self._function("CompileProgram"), program, len(options), _strings(options))
            log = self._fetched(program, "ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
            if status := compiling.result():
                raise CompileError(log or f"{self.version} failed with status {status}")
            symbols = []
            for expression in expressions:
                symbol = ctypes.c_char_p()
                self._call("GetLoweredName", program, _encoded(expression), ctypes.byref(symbol))
                symbols.append((symbol.value or b"").decode())
            if self._prefix != "nvrtc":
                return Compiled(log, self._fetched(program, "Code"), tuple(symbols), "")
            ptx = self._fetched(program, "PTX").rstrip(b"\0").decode(errors="replace")
            return Compiled(log, self._fetched(program, "CUBIN"), tuple(symbols), ptx)
        finally:
            self._call("DestroyProgram", ctypes.byref(program))

    def _fetched(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{what}Size", program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value + 1)
        if size.value:
            self._call(f"Get{what}", program, content)
        return content.raw[: size.value]

    def _function(self, name: str) -> Any:
        return getattr(self._library, self._prefix + name)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := self._function(name)(*arguments):
            raise CompileError(f"{self._prefix}{name} failed with status {status}")


def include_folders() -> list[str]:
    """Of the CUDA runtime's headers, and of the C++ library's."""
    from cuda.pathfinder import find_nvidia_header_directory

    return [*filter(None, map(find_nvidia_header_directory, ("cudart", "cccl")))]


@cache
def nvrtc() -> RuntimeCompiler:
    """The one that CuPy loads, since it asks the same library."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        return RuntimeCompiler(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (RuntimeError, OSError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise CompileError(f"NVRTC does not load ({reason}). It exists only for Linux and Windows") from None


def has_nvrtc() -> bool:
    try:
        nvrtc()
    except CompileError:
        return False
    return True


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _strings(values: Sequence[str]) -> Any:
    return (ctypes.c_char_p * len(values))(*map(_encoded, values)) if values else None
