"""What a sweep is given: a file of any kind, source text, one of CuPy's kernels, or a kernel in Python."""

import codecs
import os
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from perflab.backends.cuda.binaries import is_ptx
from perflab.core.errors import ArgumentKindError
from perflab.cudalab.python.loading import Found, in_file, in_object, is_python_kernel

MAX_NAME = 1024
_PYTHON_FILE = re.compile(r"(.+\.py)(?::(\w+))?")


class Input(NamedTuple):
    """`path` is only a name unless `is_file`. `kernel`, `options` and `prefers_nvrtc` are a CuPy kernel's own."""

    kind: Literal["source", "ptx", "binary", "python"]
    path: Path
    text: str = ""
    is_file: bool = True
    kernel: str | None = None
    options: tuple[str, ...] = ()
    prefers_nvrtc: bool = False
    python: Found | None = None


def input_of(source: Any, kernel: str | None = None) -> Input:
    """`kernel` picks among those of a Python file."""
    if isinstance(source, Input):
        return source
    if is_python_kernel(source):
        found = in_object(source)
        return Input("python", found.kernel.path, python=found)
    if isinstance(source, str) and is_source_text(source):
        return _text(source)
    if isinstance(source, str | os.PathLike):
        path, name = file_and_name(source)
        if path.suffix == ".py":
            return Input("python", path, python=in_file(path, name or kernel))
        return _file(path)
    if hasattr(source, "code") and hasattr(source, "options"):
        if not source.code:
            if file := getattr(source, "file_path", None) or getattr(source, "path", None):
                return _file(Path(file))
            raise ArgumentKindError("this CuPy kernel has no source: give the file that it was loaded from")
        name, is_nvrtc = getattr(source, "name", None), getattr(source, "backend", "nvrtc") == "nvrtc"
        # CuPy adds this option under either compiler.
        options = tuple(source.options) if is_nvrtc else (*source.options, "-ftz=true")
        return _text(source.code)._replace(kernel=name, options=options, prefers_nvrtc=is_nvrtc)
    raise ArgumentKindError(
        "source takes a path, CUDA source text or a cupy.RawKernel, or a kernel of triton.jit or numba.cuda.jit; "
        f"got a {type(source).__name__}"
    )


def file_and_name(source: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """Of FILE.py:NAME. Any other path has no name."""
    found = _PYTHON_FILE.fullmatch(os.fspath(source))
    return (Path(found[1]), found[2]) if found else (Path(source), None)


def is_source_text(source: str) -> bool:
    return len(source) > MAX_NAME or (bool(re.search(r"[\n{;]|__global__", source)) and not os.path.exists(source))


def _text(text: str) -> Input:
    if is_ptx(text):
        return Input("ptx", Path("source.ptx"), text, is_file=False)
    return Input("source", Path("source.cu"), text, is_file=False, prefers_nvrtc=True)


def _file(path: Path) -> Input:
    with path.open("rb") as file:
        head = file.read(4096)
    # As Windows saves "Unicode". The compilers do not read it, so they get the text.
    is_wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not is_wide and (b"\0" in head.rstrip(b"\0") or head.startswith(b"!<arch>")):
        return Input("binary", path)
    text = path.read_text("utf-16", "replace") if is_wide else path.read_text("utf-8-sig", "surrogateescape")
    if is_ptx(text) and "__global__" not in text:
        return Input("ptx", path, text.rstrip("\0"))
    return Input("source", path, text, is_file=not is_wide)
