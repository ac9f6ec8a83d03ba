"""Finds a kernel in Python: in an object, or in a file by its name."""

import importlib.util
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from perflab.backends.cuda.symbols import not_found
from perflab.core.errors import InputError
from perflab.core.files import read_named
from perflab.cudalab.python.kernel import PythonKernel
from perflab.cudalab.python.releases import NUMBA_CUDA, TRITON

_TRITON = {("triton", "KernelInterface")}
_NUMBA = {("numba", "CUDADispatcher"), ("numba", "FakeCUDAKernel")}
_NUMBA_LAUNCHES = {("numba", "_LaunchConfiguration"), ("numba", "ForAll")}


class Found(NamedTuple):
    """`names` are the globals that text may use. `examples` are those that the kernel's file keeps for it, if any."""

    kernel: PythonKernel
    names: Mapping[str, object]
    examples: object = None


def is_python_kernel(value: object) -> bool:
    return bool(_classes(value) & {*_TRITON, *_NUMBA, *_NUMBA_LAUNCHES})


def _classes(value: object) -> set[tuple[str, str]]:
    """The package and name of each that it is an instance of. So neither compiler is imported to tell its kernels."""
    return {(each.__module__.partition(".")[0], each.__name__) for each in type(value).__mro__}


def in_object(value: object) -> Found:
    kernel: PythonKernel
    if _classes(value) & _TRITON:
        TRITON.check(sys.modules["triton"].__version__)
        from perflab.cudalab.python.triton_kernel import TritonKernel

        kernel = TritonKernel(value)
    elif type(value).__name__ == "FakeCUDAKernel":
        raise InputError("the simulator's kernels are not compiled. Unset NUMBA_ENABLE_CUDASIM")
    elif _classes(value) & _NUMBA_LAUNCHES:
        raise InputError("give the kernel without its [blocks, threads], and the threads as block_size")
    else:
        kernel = _numba_kernels().NumbaKernel(value)
    return Found(kernel, kernel.function.__globals__)


def _numba_kernels() -> ModuleType:
    """Numba has an older CUDA target of its own, which numba-cuda replaces."""
    if not importlib.util.find_spec("numba_cuda"):
        raise NUMBA_CUDA.missing()
    NUMBA_CUDA.check(importlib.import_module("numba_cuda").__version__)
    return importlib.import_module("perflab.cudalab.python.numba_kernel")


def in_file(path: Path, name: str | None) -> Found:
    """The file is run, as an import would run it. With no `name`, it must have just one kernel."""
    with _as_users_code(path):
        try:
            names = _run(path)
        except Exception as error:
            if type(error).__name__ != "CudaSupportError":
                raise
            with _numba_kernels().signatures_deferred():
                names = _run(path)
    kernels = [key for key, value in names.items() if is_python_kernel(value)]
    if name is None and len(kernels) == 1:
        name = kernels[0]
    if name is None or name not in kernels:
        raise InputError(str(not_found(name, path, kernels)))
    examples = names.get(f"{name}_arguments")
    with _as_users_code(path):
        examples = examples() if callable(examples) else examples
    return Found(in_object(names[name]).kernel, names, examples)


def _run(path: Path) -> dict[str, object]:
    """Its text is read each time, since bytecode can miss a quick edit."""
    file = path.absolute()
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    package = ".".join(file.parent.relative_to(root).parts)
    module = ModuleType(f"{package}.{file.stem}" if package else f"_perflab_{file.stem}")
    module.__file__, module.__package__ = str(file), package
    earlier, search_path = set(sys.modules), list(sys.path)
    sys.path.insert(0, str(root))
    sys.modules.setdefault(module.__name__, module)
    try:
        exec(compile(read_named(path), file, "exec", dont_inherit=True), vars(module))
    finally:
        sys.path[:] = search_path
        # Another tree's file, as in a gate, must get its own neighbours. Installed packages stay loaded.
        is_importable = root.resolve() in (Path(folder).resolve() for folder in search_path)
        for name in sys.modules.keys() - earlier:
            own = root.joinpath(*name.split("."))
            origin = getattr(sys.modules[name], "__file__", None)
            is_neighbour = origin in (f"{own}.py", str(own / "__init__.py"))
            if name == module.__name__ or (is_neighbour and not is_importable):
                del sys.modules[name]
    return vars(module)


@contextmanager
def _as_users_code(path: Path) -> Iterator[None]:
    """Whatever it raises is one message, with its line."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            raise TRITON.missing() from None
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == str(path.absolute())]
        place = f", line {frames[-1].lineno}," if frames else ""
        raise InputError(f"{path}{place} fails when it is imported: {type(error).__name__}: {error}") from None
