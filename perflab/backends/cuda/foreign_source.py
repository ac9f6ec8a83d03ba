"""Someone else's CUDA, compiled as it is written or under a launch bound of our choosing. A file is only read."""

from __future__ import annotations

import importlib.util
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perflab.backends.cuda.nvcc import Nvcc
from perflab.backends.cuda.occupancy import capability
from perflab.backends.cuda.resources import Cubin, cubin_of, kernels_in, reporting_options
from perflab.backends.cuda.rtc import Compiled, RuntimeCompiler, include_folders
from perflab.backends.cuda.source import HEADERS
from perflab.backends.cuda.symbols import bare, demangled, matches, not_found
from perflab.core.errors import InputError

Compiler = Nvcc | RuntimeCompiler

# Through macros, so that it also reaches kernels and bounds that are spelled by a macro, or lie in a header.
_IMPOSED_BOUND = """#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __maxnreg__
#define __maxnreg__(...)
#undef __global__
#define __global__ __attribute__((global)) __attribute__((launch_bounds({})))
"""
_ARCHITECTURE_LIST = "#undef __CUDA_ARCH_LIST__\n#define __CUDA_ARCH_LIST__ {}\n"
# Taking a template's address instantiates it, and the PTX then has its mangled name.
_INSTANCE = "\n__device__ void* perflab_instance = (void*){};\n"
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


class Target(NamedTuple):
    """The source is compiled as for `virtual`, which sets `__CUDA_ARCH__`, and then assembled for `real`."""

    real: str
    virtual: str

    @property
    def option(self) -> str:
        """NVRTC takes it only if the two are the same."""
        if self.real == self.virtual:
            return f"-arch={self.real}"
        return f"-gencode=arch={self.virtual.replace('sm_', 'compute_')},code={self.real}"


@dataclass(frozen=True)
class ForeignSource:
    """`path` is only a name unless `is_file`. Relative paths in `options` start from `folder`.

    `built` has all the targets of the file's own build, which it may see in `__CUDA_ARCH_LIST__`.
    """

    path: Path
    text: str
    is_file: bool
    include: Sequence[Path] = ()
    options: Sequence[str] = ()
    folder: Path | None = None
    built: Sequence[Target] = ()

    def compile(
        self,
        compiler: Compiler,
        target: Target,
        bound: Sequence[int],
        defines: Sequence[str],
        kernel: str | None,
        with_code: bool = True,
    ) -> Cubin:
        """With no `bound`, each kernel keeps its own. With no `kernel`, each one that is instantiated is reported."""
        prelude = _IMPOSED_BOUND.format(", ".join(map(str, bound))) if bound else ""
        if target in self.built:
            listed = sorted({10 * capability(each.virtual) for each in self.built})
            prelude += _ARCHITECTURE_LIST.format(",".join(map(str, listed)))
        options = [target.option, *(f"-I{folder.absolute()}" for folder in self.include), *self.options]
        options += [] if {"-G", "--device-debug", "-lineinfo", "--generate-line-info"} & {*options} else ["-lineinfo"]

        def build(instance: str | None) -> Compiled:
            if isinstance(compiler, Nvcc):
                return self._by_nvcc(compiler, prelude, options, defines, instance)
            return self._by_nvrtc(compiler, prelude, options, defines, instance)

        compiled = build(None)
        symbols = kernels_in(compiled.log)
        names = {symbol: demangled(symbol) for symbol in symbols if matches(kernel, symbol)}
        if not names:
            is_template = kernel is not None and bare(kernel) in self._templates()
            if kernel is None or not (is_template and "<" in kernel):
                raise self._refusal(kernel, is_template, symbols)
            compiled = build(kernel)
            names = {compiled.symbols[0]: kernel}
        return cubin_of(compiled, target.real, compiler.version, names, with_code)

    def _by_nvcc(
        self, nvcc: Nvcc, prelude: str, options: Sequence[str], defines: Sequence[str], instance: str | None
    ) -> Compiled:
        path = self.path.absolute()
        # nvcc splits an option's value at each comma that is not escaped.
        flags = ["-x", "cu", *options, *("-D" + each.replace(",", "\\,") for each in defines)]
        flags += [f"--system-include={folder}" for folder in self._package_folders()]
        if self.is_file:
            text = f'#include "{path.as_posix()}"'
        else:
            text, flags = f'#line 1 "{self.path.as_posix()}"\n{self.text}', [*flags, f"-I{path.parent}"]
        with tempfile.TemporaryDirectory() as scratch:
            (header := Path(scratch, "perflab_bound.h")).write_text(prelude)
            if instance or not self.is_file:
                path = Path(scratch, "perflab_source.cu")
                path.write_text(text + (_INSTANCE.format(instance) if instance else ""), "utf-8", "surrogateescape")
            compiled = nvcc.compile(path, [*flags, "-include", str(header)], self.folder)
        return compiled._replace(symbols=tuple(re.findall(r"perflab_instance = (?:generic\()?([\w$]+)", compiled.ptx)))

    def _by_nvrtc(
        self, nvrtc: RuntimeCompiler, prelude: str, options: Sequence[str], defines: Sequence[str], instance: str | None
    ) -> Compiled:
        given = {_option_name(option) for option in options}
        usual = [option for option in reporting_options(nvrtc) if _option_name(option) not in given - {"ptxas-options"}]
        searched = [f"-I{folder}" for folder in (*self._package_folders(), *include_folders())]
        flags = [*usual, f"-I{self.path.parent}", *options, *searched, *(f"-D{each}" for each in defines)]
        text = f"{prelude}#line 1\n{self.text}"
        return nvrtc.compile(text, str(self.path), flags, [instance] if instance else [], _STAND_INS)

    def _package_folders(self) -> list[Path]:
        """Our own headers, and CuPy's, which a RawKernel may use."""
        cupy = importlib.util.find_spec("cupy") if "<cupy/" in self.text else None
        cupys = [Path(str(cupy.origin)).parent / "_core" / "include"] if cupy else []
        return [HEADERS, *cupys]

    def _templates(self) -> list[str]:
        """The names of kernel templates, here and in the user's own headers."""
        texts, seen = [(self.text, self.path.parent)], set()
        folders = [*self.include, *(Path(option[2:]) for option in self.options if option.startswith("-I"))]
        for text, home in texts:
            for name in re.findall(r'#\s*include\s*["<]([^">\n]+)', text):
                header = next((f / name for f in (home, *folders) if (f / name).is_file()), None)
                if header and header.resolve() not in seen:
                    seen.add(header.resolve())
                    texts.append((header.read_text(encoding="utf-8", errors="replace"), header.parent))
        code = _COMMENT_OR_LITERAL.sub(" ", "\n".join(text for text, _ in texts))
        heads = re.findall(r"\btemplate\s*<[^;{]*?__global__([^;{]*)", code)
        called = ([name for name in re.findall(r"(\w+)\s*\(", head) if name[:2] != "__"] for head in heads)
        return list(dict.fromkeys(next((n for n in names if not n.isupper()), names[0]) for names in called if names))

    def _refusal(self, kernel: str | None, is_template: bool, symbols: Sequence[str]) -> InputError:
        if is_template:
            return InputError(f"kernel={kernel!r} is a template: name it with its arguments, as in '{kernel}<float>'")
        names = [*sorted(map(demangled, symbols)), *(f"{name}<...>" for name in self._templates())]
        return not_found(kernel, self.path, names)


def _option_name(option: str) -> str:
    return option.lstrip("-").partition("=")[0]
