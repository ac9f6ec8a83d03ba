"""Compiles a numba-cuda kernel as a launch would. All that uses numba-cuda is here."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numba_cuda
import numpy as np
from numba.cuda import codegen, dispatcher, types
from numba.cuda.core import sigutils
from numba.cuda.cudadrv import driver, nvvm
from numba.cuda.cudadrv.error import NvvmSupportError
from numba.cuda.np.numpy_support import from_dtype

from perflab.backends.cuda.binaries import read_cubin, read_ptx
from perflab.backends.cuda.nvcc import installed_nvccs
from perflab.backends.cuda.occupancy import capability
from perflab.backends.cuda.resources import Cubin
from perflab.core.errors import CompileError, InputError
from perflab.cudalab.findings import file_label
from perflab.cudalab.python.examples import Arguments, ExampleArray, is_array
from perflab.cudalab.python.kernel import Compilation, Configuration, PythonKernel, in_one_line
from perflab.cudalab.python.releases import NUMBA_CUDA

# Where `signatures_deferred` keeps the argument types that a kernel declares.
_DECLARED = "_perflab_signatures"
_LINES_FLAG = 'i32 {}, !"Debug Info Version"'
_SYMBOL = re.compile(r"'_Z\w+'")
_TERMINAL_STYLE = re.compile(r"\x1b\[[\d;]*m")


@contextmanager
def signatures_deferred() -> Iterator[None]:
    """A function with a signature is compiled where it is defined, which needs a GPU. In here that is put off."""

    def declare(kernel: Any, signature: object) -> None:
        vars(kernel).setdefault(_DECLARED, []).append(sigutils.normalize_signature(signature)[0])

    def close(function: Any) -> None:
        """A device function is compiled as usual, and from then on takes only the types that it declares."""
        function._can_compile = not function.overloads

    with patch.multiple(dispatcher.CUDADispatcher, compile=declare, disable_compile=close), _on_gpu("sm_80"):
        yield


@contextmanager
def _device_functions_forgotten() -> Iterator[None]:
    """They are kept by their types alone, though their code may be for one architecture."""
    compile_device, compiled = dispatcher.CUDADispatcher.compile_device, set()

    def noting(function: Any, *positional: object, **keywords: object) -> object:
        compiled.add(function)
        return compile_device(function, *positional, **keywords)

    try:
        with patch.object(dispatcher.CUDADispatcher, "compile_device", noting):
            yield
    finally:
        for function in compiled:
            function.overloads.clear()


@contextmanager
def _on_gpu(architecture: str) -> Iterator[None]:
    """Stands in for the device, and gives every function source lines."""
    major, minor = divmod(capability(architecture), 10)
    gpu = SimpleNamespace(compute_capability=(major, minor))
    context, compile_cuda = SimpleNamespace(device=gpu), dispatcher.compile_cuda

    def with_lines(*positional: object, **options: object) -> object:
        return compile_cuda(*positional, **options | {"lineinfo": not options["debug"]})

    with (
        patch.multiple(dispatcher, get_current_device=lambda: gpu, compile_cuda=with_lines),
        patch.object(codegen.devices, "get_context", lambda: context),
    ):
        yield


class NumbaKernel(PythonKernel):
    language = "numba-cuda"

    def __init__(self, kernel: Any) -> None:
        super().__init__(kernel.py_func, numba_cuda.__version__)
        if kernel.targetoptions.get("device"):
            raise InputError(f"{self.name} is a device function. Give a kernel that calls it")
        self._kernel = kernel
        try:
            nvvm.NVVM()
        except NvvmSupportError:
            raise NUMBA_CUDA.missing("NVVM") from None

    def configurations(self, arguments: Arguments | None) -> Sequence[Configuration]:
        """A kernel that declares its signatures is never compiled for other types."""
        declared = getattr(self._kernel, _DECLARED, [] if self._kernel._can_compile else self._kernel.signatures)
        signatures = declared or (arguments is None and self._kernel.signatures) or [self._types(arguments)]
        return [
            Configuration(self._spelled(each) if len(signatures) > 1 else "", partial(self._compile, tuple(each)))
            for each in signatures
        ]

    def _types(self, arguments: Arguments | None) -> tuple[Any, ...]:
        positional, keywords = arguments or Arguments()
        try:
            bound = self.signature.bind(*positional, **keywords)
        except TypeError as error:
            raise self.wrong_arguments(str(error), list(self.parameters)) from None
        bound.apply_defaults()
        return tuple(map(self._type_of, bound.args))

    def _type_of(self, value: Any) -> Any:
        if isinstance(value, types.Type):
            return value
        if isinstance(value, tuple) and not hasattr(value, "_make"):
            return types.BaseTuple.from_types([self._type_of(each) for each in value])
        is_plain_array = isinstance(value, np.ndarray) and value.dtype.name != "bfloat16"
        try:
            if is_plain_array or not (is_array(value) or hasattr(value, "data_ptr")):
                return self._kernel.typeof_pyval(value)
            array = value if isinstance(value, ExampleArray) else ExampleArray.of(value)
            element = types.bfloat16 if array.dtype_name == "bfloat16" else from_dtype(np.dtype(array.dtype_name))
        except Exception as error:
            raise InputError(f"arguments has a {type(value).__name__} that numba-cuda cannot take: {error}") from None
        layout = "C" if array.is_contiguous() else "F" if array.T.is_contiguous() else "A"
        return types.Array(element, array.ndim, layout)

    def _spelled(self, signature: Sequence[Any]) -> str:
        return ", ".join(f"{name}: {kind}" for name, kind in zip(self.parameters, signature, strict=False))

    def _compile(self, signature: tuple[Any, ...], architecture: str, bound: tuple[int, ...]) -> Compilation:
        options = dict(self._kernel.targetoptions)
        options["link"] = list(options.get("link") or ())
        if bound:
            options |= {"launch_bounds": bound, "max_registers": None}
        with _on_gpu(architecture), _device_functions_forgotten():
            library = dispatcher._Kernel(self.function, signature, **options).library
            cubin = self._assembled(library, architecture, options.get("max_registers"))
        (kernel,) = cubin.kernels
        declared = options.get("launch_bounds")
        min_blocks = declared[1] if isinstance(declared, tuple | list) and len(declared) > 1 else None
        cubin = cubin._replace(
            compiler=f"{self.compiler}, {cubin.compiler}", kernels=[kernel._replace(min_blocks=min_blocks)]
        )
        return Compilation(cubin, self._spelled(signature))

    def _assembled(self, library: Any, architecture: str, max_registers: int | None) -> Cubin:
        """A launch links with nvJitLink, or else has the driver assemble the PTX, which nvcc does here."""
        ptx = library.get_asm_str()
        # Neither tool reads the code of a later NVVM.
        release = tuple(map(int, re.findall(r"release (\d+)\.(\d+)", ptx)[0]))
        if _linker_release() >= release:
            # NVRTC compiles the arithmetic on 16-bit floats. The linker refuses modules that give this flag two ways.
            library._llvm_strs = [
                text.replace(_LINES_FLAG.format(2), _LINES_FLAG.format(1)) for text in library.llvm_strs
            ]
            return read_cubin(bytes(library.get_cubin().code), architecture, library._entry_name)
        able = [nvcc for nvcc in installed_nvccs() if nvcc.release >= release]
        if library._linking_files or not able:
            wheel = "nvidia-nvjitlink" if release[0] >= 13 else "nvidia-nvjitlink-cu12"
            raise CompileError(f"linking it needs an nvJitLink as new as NVVM. To install it: pip install -U {wheel}")
        target = re.findall(r"\.target\s+(sm_\w+)", ptx)[0]
        real = target if capability(target) == capability(architecture) else architecture
        options = ["-lineinfo", f"-maxrregcount={max_registers}"] if max_registers else ["-lineinfo"]
        (cubin,) = read_ptx(self.path, [ptx], library._entry_name, [real], lambda _: able[0], options)
        return cubin._replace(architecture=architecture)

    def explained(self, error: Exception) -> str:
        text = _SYMBOL.sub(self.name, _TERMINAL_STYLE.sub("", str(error)))
        if "ERROR_INVALID_OPTION" in text:
            return "the installed NVVM or nvJitLink does not take this architecture (ERROR_INVALID_OPTION)"
        place = re.search(r'File "([^"]+)", line (\d+)', text)
        lines = [line for line in text.splitlines() if line.strip() and not line.startswith("Failed in ")]
        where = f"{file_label(place[1])}:{place[2]}: " if place else ""
        cause = [line for line in lines if "error" in line or "fatal" in line][:1] if not place else []
        return in_one_line(where + " ".join(cause or _before_context(lines)) or type(error).__name__)


def _before_context(lines: Sequence[str]) -> Iterator[str]:
    """Numba follows its message with a listing, the overloads that it tried, and the passes that it was in."""
    for line in lines:
        if line.startswith(("File ", "During:", "There are ")):
            return
        yield line


def _linker_release() -> tuple[int, ...]:
    """That of nvJitLink. It is empty where there is none."""
    from cuda.bindings import nvjitlink

    return tuple(nvjitlink.version()) if driver._have_nvjitlink() else ()
