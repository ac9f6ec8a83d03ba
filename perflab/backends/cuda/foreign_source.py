"""Someone else's CUDA file, compiled under a launch bound of our choosing. The file itself is only read."""

from __future__ import annotations

import ctypes
import ctypes.util
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from perflab.backends.cuda.resources import REPORTING_OPTIONS, resources_in
from perflab.backends.cuda.rtc import Compiled, include_folders, nvrtc
from perflab.backends.cuda.source import HEADERS
from perflab.core.arguments import did_you_mean
from perflab.core.errors import CompileError, InputError

# Through macros, so that it also reaches kernels and bounds that are spelled by a macro, or lie in a header.
_IMPOSED_BOUND = """#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __maxnreg__
#define __maxnreg__(...)
#undef __global__
#define __global__ __attribute__((global)) __attribute__((launch_bounds({})))
#line 1
"""
# NVRTC has no standard library. It has the device's part built in, or in cuda/std, and the rest serves host code.
_EMPTY_HEADERS = """algorithm assert.h cassert chrono cmath cstddef cstdio cstdlib cstring ctime cuda.h cuda_runtime.h
cuda_runtime_api.h device_launch_parameters.h iostream math.h memory random stddef.h stdio.h stdlib.h string string.h
time.h vector"""
_BORROWED = "#include <cuda/std/{}>\nnamespace std {{ using namespace cuda::std; }}\n"
_FLOAT_LIMITS = "".join(
    f"#define {prefix}_{name} {float(getattr(np.finfo(dtype), field)).hex()}{suffix}\n"
    for prefix, dtype, suffix in (("FLT", "float32", "f"), ("DBL", "float64", ""))
    for name, field in (("MAX", "max"), ("MIN", "tiny"), ("EPSILON", "eps"))
)
_STAND_INS = {
    **dict.fromkeys(_EMPTY_HEADERS.split(), ""),
    **dict.fromkeys(("cfloat", "float.h"), "#pragma once\n" + _FLOAT_LIMITS),
    **{name: _BORROWED.format(name) for name in ("climits", "cstdint", "limits", "type_traits", "utility")},
    **{f"{name}.h": _BORROWED.format(f"c{name}") for name in ("limits", "stdint")},
}
_COMMENT_OR_LITERAL = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL)


class ForeignSource:
    def __init__(self, path: Path, include: Sequence[Path]) -> None:
        self.path = path
        self._text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
        if "\0" in self._text:
            raise InputError(f"{path} is not UTF-8 text")
        if missing := [str(folder) for folder in include if not folder.is_dir()]:
            raise InputError(f"include has no such folder: {', '.join(missing)}")
        self._includes = [f"-I{folder}" for folder in (path.parent, *include, HEADERS, *include_folders())]

    def compile(
        self, architecture: str, bound: Sequence[int], defines: Sequence[str], kernel: str | None
    ) -> tuple[Compiled, dict[str, str]]:
        """The code, and the C++ name of each kernel that `kernel` matches, by mangled name. None matches all."""
        options = [*REPORTING_OPTIONS, f"-arch={architecture}", *self._includes, *(f"-D{each}" for each in defines)]
        prelude = _IMPOSED_BOUND.format(", ".join(map(str, bound)))
        compiled = self._without_host_code(prelude, options)
        found = {symbol: demangled(symbol) for symbol in resources_in(compiled.log)}
        if matches := {s: name for s, name in found.items() if kernel is None or _matches(kernel, s, name)}:
            return compiled, matches
        templates = self._templates()
        if kernel and "<" in kernel and _bare(kernel) in templates:
            compiled = nvrtc().compile(prelude + self._text, str(self.path), options, [kernel], _STAND_INS)
            return compiled, {compiled.symbols[0]: kernel}
        names = [*sorted(found.values()), *(f"{name}<...>" for name in templates)]
        if kernel and _bare(kernel) in templates:
            raise InputError(f"kernel={kernel!r} is a template: name it with its arguments, as in '{kernel}<float>'")
        wanted = f"kernel={kernel!r} is not in" if kernel else "name a kernel to compile in"
        raise InputError(
            f"{wanted} {self.path}.{did_you_mean(kernel or '', names)} Kernels found: {', '.join(names) or 'none'}"
        )

    def _without_host_code(self, prelude: str, options: Sequence[str]) -> Compiled:
        """NVRTC refuses host functions, and says where they are. They are blanked, which keeps the line numbers."""
        while True:
            try:
                return nvrtc().compile(prelude + self._text, str(self.path), options, (), _STAND_INS)
            except CompileError as error:
                before, pattern = (
                    self._text,
                    rf"^{re.escape(str(self.path))}\((\d+)\): error.*host.* function.*JIT mode",
                )
                for line in re.findall(pattern, str(error), re.MULTILINE):
                    self._text = _without_function(self._text, int(line))
                if self._text == before:
                    raise

    def _templates(self) -> list[str]:
        heads = re.findall(r"\btemplate\s*<[^;{]*?__global__([^;{]*)", _COMMENT_OR_LITERAL.sub(" ", self._text))
        called = ([name for name in re.findall(r"(\w+)\s*\(", head) if name[:2] != "__"] for head in heads)
        return list(dict.fromkeys(next((n for n in names if not n.isupper()), names[0]) for names in called if names))


@lru_cache(256)
def demangled(symbol: str) -> str:
    """Without the return type and the parameters. Where there is no C++ library to ask, it is left mangled."""
    try:
        demangle = ctypes.CDLL(ctypes.util.find_library("stdc++") or "libstdc++.so.6")["__cxa_demangle"]
    except (OSError, AttributeError):
        return symbol
    demangle.restype = ctypes.c_char_p
    name = demangle(symbol.encode(), None, None, None) if symbol.startswith("_Z") else None
    if not name:
        return symbol
    text, depth = name.decode().removeprefix("void ").replace("(anonymous namespace)::", ""), 0
    for at, character in enumerate(text):
        depth += (character == "<") - (character == ">")
        if character == "(" and not depth:
            return text[:at]
    return text


def _matches(wanted: str, symbol: str, name: str) -> bool:
    """Namespaces may be left out, and so may a template's arguments."""
    forms = "".join(name.split()), name.partition("<")[0]
    return wanted == symbol or any(f"::{form}".endswith("::" + "".join(wanted.split())) for form in forms)


def _bare(name: str) -> str:
    return name.partition("<")[0].rpartition("::")[2].strip()


def _blanked(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


def _without_function(text: str, line: int) -> str:
    """Blanks the declaration or definition that is named on `line`."""
    code = _COMMENT_OR_LITERAL.sub(lambda found: _blanked(found[0]), text)
    code = re.sub(r"^\s*#(?:.*\\\n)*.*", lambda found: _blanked(found[0])[:-1] + ";", code, flags=re.MULTILINE)
    at = sum(len(earlier) + 1 for earlier in code.split("\n")[: line - 1])
    start, depth = max(code.rfind(mark, 0, at) for mark in ";{}") + 1, 0
    for end in range(at, len(code)):
        depth += (code[end] in "({") - (code[end] in ")}")
        if not depth and code[end] in ";}":
            return text[:start] + _blanked(text[start : end + 1]) + text[end + 1 :]
    return text
