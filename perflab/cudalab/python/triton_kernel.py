"""Compiles a Triton kernel as a launch would. All that uses Triton is here."""

import inspect
import io
import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompilationError
from triton.runtime import Autotuner, Heuristics, JITFunction, driver
from triton.runtime.cache import triton_key

from perflab.backends.cuda.binaries import read_cubin
from perflab.backends.cuda.launch import MAX_THREADS
from perflab.backends.cuda.occupancy import WARP, capability
from perflab.backends.cuda.resources import resources_in
from perflab.core.errors import InputError
from perflab.cudalab.findings import file_label
from perflab.cudalab.python.examples import Arguments, ExampleArray, is_array
from perflab.cudalab.python.kernel import Compilation, Configuration, PythonKernel, in_one_line

# Triton refuses a launch that needs more columns of tensor memory.
TENSOR_MEMORY_COLUMNS = 512
_LAUNCH_OPTIONS = "num_warps", "num_stages", "num_ctas", "maxnreg"


class _Driver:
    """Answers what a compile asks of the GPU."""

    def __init__(self, architecture: str) -> None:
        self._architecture = architecture

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", capability(self._architecture), WARP)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> None:
        return None


class TritonKernel(PythonKernel):
    language = "triton"

    def __init__(self, kernel: Any) -> None:
        # Autotuners and heuristics, from the outside in.
        self._wrappers = []
        while isinstance(kernel, Autotuner | Heuristics):
            self._wrappers.append(kernel)
            kernel = kernel.fn
        if not isinstance(kernel, JITFunction):
            hint = ". Unset TRITON_INTERPRET" if type(kernel).__name__ == "InterpretedFunction" else ""
            raise InputError(f"a {type(kernel).__name__} is not a kernel that Triton compiles{hint}")
        self._jitted = kernel
        # It hashes all of Triton. Done here, it is not done again in each fork.
        triton_key()
        super().__init__(kernel.fn, triton.__version__)

    def configurations(self, arguments: Arguments | None) -> Sequence[Configuration]:
        choices: list[tuple[Any, ...]] = [()]
        for tuner in (each for each in self._wrappers if isinstance(each, Autotuner)):
            choices = [(*chosen, config) for chosen in choices for config in tuner.configs]
        positional, keywords = arguments or Arguments()
        given = Arguments(_passed(positional), {name: _passed(value) for name, value in keywords.items()})
        found = {}
        for configs in choices:
            tuned = {name: value for config in configs for name, value in config.all_kwargs().items()}
            self._check(given, tuned)
            name = _named(tuned)
            found[name] = Configuration(name, partial(self._compile, given, configs, tuned))
        return list(found.values())

    def _check(self, given: Arguments, tuned: Mapping[str, object]) -> None:
        derived = [name for each in self._wrappers if isinstance(each, Heuristics) for name in each.values]
        if twice := [name for name in given.keywords if name in tuned]:
            raise InputError(f"arguments has {', '.join(twice)}, which the autotuner of {self.name} sets")
        keywords = [name for name in (*given.keywords, *tuned, *derived) if name in self.parameters]
        try:
            self.signature.bind(*given.positional, **dict.fromkeys(keywords))
        except TypeError as error:
            wanted = [name for name in self.parameters if name not in tuned and name not in derived]
            raise self.wrong_arguments(str(error), wanted) from None

    def _compile(
        self,
        given: Arguments,
        configs: Sequence[Any],
        tuned: Mapping[str, object],
        architecture: str,
        bound: tuple[int, ...],
    ) -> Compilation:
        keywords, compiled, report = self._launched(given, configs, architecture)
        metadata = compiled.metadata
        cubin = read_cubin(compiled.asm["cubin"], architecture)
        (kernel,) = cubin.kernels
        # The launch asks for the shared memory, so the assembler does not know of it.
        resources = resources_in(report)[kernel.symbol]._replace(shared_bytes=metadata.shared)
        cubin = cubin._replace(
            compiler=f"{self.compiler}, {cubin.compiler}", kernels=[kernel._replace(resources=resources)]
        )
        exceeds = ""
        if (metadata.tmem_size or 0) > TENSOR_MEMORY_COLUMNS:
            exceeds = "tensor memory"
        elif metadata.num_warps * WARP > MAX_THREADS:
            exceeds = "threads"
        options = [
            f"{name}={_spelled(value)}" for name, value in keywords.items() if name not in (*self.parameters, *tuned)
        ]
        return Compilation(cubin, ", ".join([*_specialised(compiled.src, tuned), *options]), exceeds)

    def _launched(
        self, given: Arguments, configs: Sequence[Any], architecture: str
    ) -> tuple[dict[str, object], Any, str]:
        """Runs Triton's own launch as far as the compile. Gives its keywords, its kernel and the assembler's report."""
        driver.set_active(_Driver(architecture))
        # A kernel from a cache has no report, and has the lines of whichever file first held its text.
        triton.knobs.cache.dir = tempfile.mkdtemp()
        triton.knobs.nvidia.dump_ptxas_log = True
        self._jitted.device_caches.clear()
        self._jitted.pre_run_hooks = []
        keywords = self._keywords(given, configs)
        with redirect_stdout(io.StringIO()) as printed:
            compiled = self._jitted.warmup(*given.positional, grid=(1,), **keywords)
        return keywords, compiled, printed.getvalue()

    def _keywords(self, given: Arguments, configs: Sequence[Any]) -> dict[str, object]:
        """Each wrapper adds to them, and sees what those outside it have added."""
        named = dict(zip(self.parameters, given.positional, strict=False))
        keywords, remaining = dict(given.keywords), iter(configs)
        for wrapper in self._wrappers:
            if isinstance(wrapper, Heuristics):
                for name, heuristic in wrapper.values.items():
                    keywords[name] = heuristic(named | keywords)
                continue
            config = next(remaining)
            keywords |= config.all_kwargs()
            # A hook can change the code only by setting the block of a tensor descriptor.
            if config.pre_hook and any(hasattr(each, "block_shape") for each in (named | keywords).values()):
                config.pre_hook(named | keywords)
        return keywords

    def explained(self, error: Exception) -> str:
        place, cause = "", error
        # An error in a function that the kernel calls is the cause of one at the call.
        while isinstance(cause, CompilationError):
            place = self._place(cause) or place
            if not isinstance(cause.__cause__, Exception):
                return in_one_line(f"{place}{cause.error_message or type(cause).__name__}")
            cause = cause.__cause__
        assembler = re.findall(r"^ptxas.*?(?:error|fatal)\s*: (.*)", str(cause), re.MULTILINE)
        return in_one_line(f"ptxas: {assembler[0]}" if assembler else f"{place}{type(cause).__name__}: {cause}")

    def _place(self, error: Any) -> str:
        """The error has the text of its function, and a line in that. The kernel's own file is searched for it."""
        functions = [
            self._jitted,
            *(each for each in self._jitted.__globals__.values() if isinstance(each, JITFunction)),
        ]
        function = next((each.fn for each in functions if each.src == error.src), None)
        if function is None or not hasattr(error.node, "lineno"):
            return ""
        lines, first = inspect.getsourcelines(function)
        decorators = len(lines) - len(error.src.splitlines())
        return f"{file_label(function.__code__.co_filename)}:{first + decorators + error.node.lineno - 1}: "


def _passed(value: Any) -> Any:
    """A launch takes tensors and Python's own numbers."""
    if isinstance(value, tuple):
        items = [_passed(each) for each in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if isinstance(value, np.generic):
        return value.item()
    return ExampleArray.of(value) if is_array(value) else value


def _named(tuned: Mapping[str, object]) -> str:
    """The name does not depend on the order of the configurations, nor on that of their keys."""
    names = sorted(name for name in tuned if name not in _LAUNCH_OPTIONS)
    names += [name for name in _LAUNCH_OPTIONS if name in tuned and (name, tuned[name]) != ("num_ctas", 1)]
    return " ".join(f"{name}={_spelled(tuned[name])}" for name in names)


def _spelled(value: object) -> str:
    """With no address in it, and no space."""
    if isinstance(value, triton.language.constexpr):
        return _spelled(value.value)
    if isinstance(value, tuple | list):
        return f"({','.join(map(_spelled, value))})"
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", str(value))


def _specialised(source: Any, tuned: Mapping[str, object]) -> list[str]:
    """Each argument's type or value, as Triton took it."""

    def described(path: tuple[int, ...], kind: str | tuple[Any, ...]) -> str:
        if isinstance(kind, tuple):
            return f"({', '.join(described((*path, at), each) for at, each in enumerate(kind))})"
        if kind == "constexpr":
            return _spelled(source.constants[path])
        if not source.attrs.get(path):
            return kind
        return f"{kind} aligned" if kind.startswith("*") else f"{kind} multiple of 16"

    return [
        f"{name}{'=' if kind == 'constexpr' else ': '}{described((at,), kind)}"
        for at, (name, kind) in enumerate(source.signature.items())
        if name not in tuned
    ]
