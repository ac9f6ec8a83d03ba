"""Compiles a CUDA kernel as it is written and under several launch bounds, and reports what each does to it."""

from __future__ import annotations

import math
import os
import re
import shlex
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perflab.backends.cuda import device
from perflab.backends.cuda.binaries import read_binary, read_ptx
from perflab.backends.cuda.foreign_source import Compiler, ForeignSource, Target
from perflab.backends.cuda.launch import MAX_THREADS
from perflab.backends.cuda.nvcc import Nvcc
from perflab.backends.cuda.occupancy import plain_architecture
from perflab.backends.cuda.symbols import KernelNotFoundError
from perflab.core.arguments import integer, is_sequence
from perflab.core.errors import CompileError, InputError
from perflab.cudalab.build_flags import BuildFlags, given_flags, recorded_flags
from perflab.cudalab.builds import USUAL_BOUNDS, Build, Launch, records_of
from perflab.cudalab.compilers import assembler, compilers, compilers_for_target, explained
from perflab.cudalab.findings import file_label
from perflab.cudalab.inputs import Input, input_of
from perflab.cudalab.python.building import python_builds
from perflab.cudalab.python.loading import Found
from perflab.cudalab.python.triton_files import with_launch_memory
from perflab.cudalab.records import BoundRecord, check_replaceable, write_bound_records
from perflab.cudalab.tables import bounds_table
from perflab.cudalab.targets import as_built, built_targets, with_known_limits
from perflab.cudalab.timing import Runner, timed, users_call

if TYPE_CHECKING:
    import pandas as pd

# Among bounds, it stands for the kernel's own.
WRITTEN = "written"
# For a source whose options name no architecture.
USUAL_ARCHITECTURE = "sm_80"


def launch_bounds(
    source: Any,
    kernel: str | None = None,
    *,
    arguments: Any = None,
    architectures: Any = None,
    bounds: Any = USUAL_BOUNDS,
    min_blocks: Any = None,
    block_size: Any = None,
    defines: Mapping[str, Any] | None = None,
    include: Any = (),
    options: str | Sequence[str] = (),
    compiler: str | os.PathLike[str] | None = None,
    compile_commands: str | os.PathLike[str] | None = None,
    dynamic_shared_bytes: int = 0,
    run: Callable[[Any, int], Any] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> pd.DataFrame:
    """Compile a CUDA kernel under several launch bounds, and give the registers, spills and occupancy of each.

    No GPU is needed, and the source is not changed. `architectures`, `bounds`, `min_blocks` and each value in `defines`
    take one value or a list, and every combination is compiled. A Triton kernel sets its own bound, so it has a row for
    each of its autotuner's configurations instead.

    nvcc gets your options and `-lineinfo`. NVRTC gets CuPy's (`--std=c++17 -ftz=true`), and stand-ins for the usual
    standard headers. A `RawKernel` brings its own name, options and backend. Unless you choose a compiler, the other is
    tried when the first fails, with a warning. Headers that pip installed are found. Of `compile_commands`, the file's
    first entry is read, and the compiler that it names is not run. From an entry for clang, or for NVRTC, only headers,
    defines, the standard and maths options carry over.

    `-arch`, `-code` and `-gencode` are read as nvcc reads them. Each architecture that gets machine code has a row, or
    if none does, each that gets PTX. Of two images for one architecture, the one from the later PTX counts. What
    perflab has no limits for is left out with a warning, as is `-arch=native` without a GPU. `architectures` picks
    among the build's, so sm_90 picks its sm_90a, and may name others.

    A kernel's figures take in every function that it calls, by name or through a pointer. Spills are their sum, with
    the registers that a function saves for its caller. The stack is that of the deepest chain of calls, in which each
    function counts once, and registers are the most that any needs. Under `-rdc` a function in another file cannot be
    counted, and the row names it: give the linked library in place of the source.

    A binary does not hold the bound's second argument, and has source lines only if it was built with `-lineinfo`. One
    that holds only PTX is assembled. Spills are counted from the marks that CUDA 12.9 and later leave. With no marks,
    or no disassembler, a kernel that uses its stack has null spills. A cubin or PTX from Triton needs the `.json` file
    that Triton's cache keeps beside it, or `dynamic_shared_bytes`. A lone cubin built with `TRITON_DISABLE_LINE_INFO`
    cannot be told from CUDA's, so give the Python kernel where you can.

    Args:
        source: A CUDA file, source text or a `cupy.RawKernel`; or PTX, a cubin, an object or a library, which are
            reported as built; or a kernel of Triton or numba-cuda, as itself or as "FILE.py:NAME".
        kernel: A C++ or mangled name. By default each kernel is reported.
        arguments: For a kernel of Triton or numba-cuda, examples of what a launch passes: a tuple, which may end with
            a mapping of keywords; a mapping by name; or text such as "float16[64, 32], 512, BLOCK=64". NumPy arrays
            and CPU tensors will do. Triton specialises on their alignment and on their integers, as in a launch.
        architectures: Such as "sm_80,sm_90". By default they are those of the build, or else sm_80.
        bounds: The most threads in a block. The default also gives a row for the kernel as written, and one for
            `block_size`.
        min_blocks: The second argument of `__launch_bounds__`.
        block_size: The block that you launch. Occupancy is taken at it, and no bound below it is advised.
        defines: Macros, by name. For Triton, keywords of the launch, such as constexprs and `num_warps`.
        include: Folders of headers.
        options: For the compiler, as text or a list.
        compiler: "nvcc", "nvrtc" or the path of an nvcc.
        compile_commands: A compile_commands.json, or its folder, that gives the file's options and architectures.
        dynamic_shared_bytes: The shared memory that the launch asks for, which counts against occupancy.
        run: On a GPU, `run(kernel, threads)` launches a CuPy kernel and returns its output. The variants are then
            checked against each other and timed.
        out: A file to record the sweep in, for `load_bounds` and `compare`.

    Returns:
        A DataFrame with a row for each way that each kernel was compiled. `fits` says whether it can be launched.

    Example:
        >>> source = "__global__ void scale(float* x) { x[threadIdx.x] *= 2; }"
        >>> table = perflab.launch_bounds(source, architectures="sm_80", bounds=[1024, 256])
        >>> table.bound.tolist()
        [1024, 256]
    """
    if out is not None:
        check_replaceable(Path(out))
    if is_sequence(bounds) and tuple(bounds) == USUAL_BOUNDS:
        bounds = None
    request = Request(
        kernel=kernel,
        architectures=architectures,
        bounds=bounds,
        min_blocks=min_blocks,
        block_size=block_size,
        defines=defines or {},
        include=include,
        options=options,
        compiler=compiler,
        compile_commands=compile_commands,
        dynamic_shared_bytes=dynamic_shared_bytes,
        arguments=arguments,
    )
    records = sweep(source, request, None if run is None else partial(users_call, run))
    if out is not None:
        write_bound_records(Path(out), records)
    return bounds_table(records)


@dataclass(frozen=True)
class Request:
    """The arguments of `launch_bounds`, as they were given. No `bounds` is the kernel as written and the usual ones."""

    kernel: str | None = None
    architectures: Any = None
    bounds: Any = None
    min_blocks: Any = None
    block_size: Any = None
    defines: Mapping[str, Any] = field(default_factory=dict)
    include: Any = ()
    options: Any = ()
    compiler: Any = None
    compile_commands: Any = None
    dynamic_shared_bytes: int = 0
    arguments: Any = None


def sweep(source: Any, request: Request, runner: Runner | None = None) -> list[BoundRecord]:
    given = input_of(source, request.kernel)
    request = replace(
        request,
        kernel=request.kernel or given.kernel,
        block_size=None if request.block_size is None else _block_threads(request.block_size),
        dynamic_shared_bytes=integer("dynamic_shared_bytes", request.dynamic_shared_bytes, 0),
    )
    if given.python and runner:
        raise InputError("run launches CUDA C++ kernels only. Time a kernel in Python with its own launch")
    if request.arguments is not None and not given.python:
        raise InputError(f"arguments is for a kernel of Triton or numba-cuda, and {given.path} is not one")
    here = device.current().gpu.architecture if runner else None
    # A variant that is run is loaded by CuPy, so its own compiler is the one sure to suit the driver.
    given = given._replace(prefers_nvrtc=given.prefers_nvrtc or bool(runner))
    if given.python:
        builds = _from_python(given.python, request)
    else:
        builds = _compiled(given, request) if given.kind == "source" else _as_built(given, request)
    targets = list(dict.fromkeys(plain_architecture(build.cubin.architecture) for build in builds))
    if runner and here not in targets:
        raise InputError(f"run needs this GPU's architecture, {here}, among architectures={targets}")

    launch = Launch(request.block_size, request.dynamic_shared_bytes)
    if given.python and given.python.kernel.language == "triton":
        launch = Launch(None, 0)
    # A kernel that a library holds twice, as it may a template's instance, comes once if the two are alike.
    made = records_of(file_label(str(given.path)), builds, launch)
    rows = {record: (build, symbol) for record, build, symbol in made}
    for kernel, missing in dict.fromkeys((r.kernel, r.missing_functions) for r in rows if r.missing_functions):
        warnings.warn(f"the figures of {kernel} leave out {', '.join(missing)}, in another file", stacklevel=3)
    calls = {
        record: runner(record, build.cubin.binary, symbol)
        for record, (build, symbol) in rows.items()
        if runner and plain_architecture(record.arch) == here and record.can_launch
    }
    with_times = timed(calls) if calls else {}
    return [with_times.get(record, record) for record in rows]


def _compiled(given: Input, request: Request) -> list[Build]:
    variants = _variants(request)
    settings = _all_settings(request)
    include = [Path(folder) for folder in (request.include if is_sequence(request.include) else [request.include])]
    if missing := [str(folder) for folder in include if not folder.is_dir()]:
        raise InputError(f"include has no such folder: {', '.join(missing)}")
    own = given_flags([*given.options, *given_flags(request.options).options])
    recorded = recorded_flags(Path(request.compile_commands), given.path) if request.compile_commands else BuildFlags()
    available = compilers(request.compiler, given.prefers_nvrtc)
    # The options are those of an nvcc, so what "all" means is for an nvcc to say.
    reader = next((each for each in available if isinstance(each, Nvcc)), available[0])
    built = built_targets(given_flags(request.options).targets or recorded.targets, reader)
    targets = _targets(request, built) or [Target(USUAL_ARCHITECTURE, USUAL_ARCHITECTURE)]
    candidates = {target: compilers_for_target(target, available) for target in targets}

    def source_for(compiler: Compiler) -> ForeignSource:
        options = *(recorded if isinstance(compiler, Nvcc) else recorded.portable()).options, *own.options
        return ForeignSource(given.path, given.text, given.is_file, include, options, recorded.folder, built)

    builds = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for (target, able), setting in product(candidates.items(), settings):
            failures: list[tuple[Compiler, CompileError]] = []
            for compiler in able:
                try:
                    builds += _each_variant(pool, source_for(compiler), compiler, target, setting, variants, request)
                    break
                except CompileError as error:
                    failures.append((compiler, error))
                except KernelNotFoundError:
                    if not failures:  # or else the first compiler's error is the cause
                        raise
            else:
                raise explained(failures, target.real) from None
            for failed, reason in failures:
                warnings.warn(f"{failed.version} failed, so {compiler.version} was used: {_gist(reason)}", stacklevel=4)
    return builds


def _each_variant(
    pool: Executor,
    source: ForeignSource,
    compiler: Compiler,
    target: Target,
    setting: Sequence[str],
    variants: Sequence[tuple[int, ...]],
    request: Request,
) -> list[Build]:
    """The kernel as written is always compiled, since advice is a change from it."""
    jobs = {
        bound: pool.submit(source.compile, compiler, target, bound, setting, request.kernel, bound in variants)
        for bound in dict.fromkeys([*variants, ()])
    }
    described, builds = (" ".join(setting), shlex.join(source.options)), []
    try:
        # Its own bound may be the one thing that does not compile, as when the build defines a macro in it.
        if isinstance(error := jobs[()].exception(), CompileError) and len(jobs) > 1:
            del jobs[()]
        builds = [Build(job.result(), *described, bound, bound in variants) for bound, job in jobs.items()]
    finally:
        for job in jobs.values():
            job.cancel()
    if error:
        warnings.warn(f"it compiles only under a bound of ours, and not as written: {_gist(error)}", stacklevel=5)
    return builds


def _gist(error: BaseException) -> str:
    lines = str(error).splitlines() or [""]
    return next((line for line in lines if "error" in line), lines[0])


def _from_python(found: Found, request: Request) -> list[Build]:
    unused = {name: getattr(request, name) for name in ("include", "options", "compiler", "compile_commands")}
    variants = _variants(request)
    if found.kernel.language == "triton":
        # Its launch has the block and the shared memory that it was compiled for.
        unused |= {name: getattr(request, name) for name in ("min_blocks", "block_size", "dynamic_shared_bytes")}
        unused["bounds"] = request.bounds is not None and variants != [()]
        variants = [()]
    if given := [name for name, value in unused.items() if value]:
        without = " and ".join(given)
        warnings.warn(f"{found.kernel.language} compiles {found.kernel.name} without the {without} given", stacklevel=4)
    architectures = [target.real for target in _targets(request, [])] or [USUAL_ARCHITECTURE]
    return python_builds(found, request.arguments, architectures, _all_settings(request), variants)


def _as_built(given: Input, request: Request) -> list[Build]:
    flags = given_flags(request.options)
    for_source = {
        "bounds": request.bounds is not None and _variants(request) != [()],
        "min_blocks": request.min_blocks,
        "defines": request.defines,
        "include": request.include,
        "compile_commands": request.compile_commands,
        "options": given.kind == "binary" and flags.options,
    }
    if unused := [name for name, value in for_source.items() if value]:
        warnings.warn(f"{given.path} is reported as built, without the {' and '.join(unused)} given", stacklevel=4)
    built = built_targets(flags.targets, compilers(request.compiler)[0]) if flags.targets else []
    targets = [target.real for target in _targets(request, built)] or None
    nvcc = partial(assembler, request.compiler)
    if given.kind == "binary":
        builds = [Build(cubin) for cubin in read_binary(given.path, request.kernel, targets, nvcc)]
    else:
        cubins = read_ptx(given.path, [given.text], request.kernel, targets, nvcc, flags.options)
        builds = [Build(cubin, options=shlex.join(flags.options)) for cubin in cubins]
    return [with_launch_memory(build, given.path, given.text, request.dynamic_shared_bytes) for build in builds]


def _targets(request: Request, built: Sequence[Target]) -> list[Target]:
    """Those asked for, or else those of the build."""
    if request.architectures is None:
        return with_known_limits(built)
    names = [name.strip() for each in _listed("architectures", request.architectures) for name in str(each).split(",")]
    return [as_built(name, built) for name in dict.fromkeys(names)]


def _variants(request: Request) -> list[tuple[int, ...]]:
    """The arguments of each bound to impose. None at all is the kernel as written."""
    if request.bounds is None:
        bounds = [WRITTEN, *sorted({*USUAL_BOUNDS, request.block_size or MAX_THREADS}, reverse=True)]
    else:
        bounds = _listed("bounds", request.bounds)
    leasts = [() if n is None else (integer("min_blocks", n, 1),) for n in _listed("min_blocks", request.min_blocks)]
    pairs = (() if bound == WRITTEN else (_threads("bounds", bound), *least) for bound in bounds for least in leasts)
    return list(dict.fromkeys(pairs))


def _block_threads(block: Any) -> int:
    """A count, or a block's sides."""
    sides = [integer("block_size", side, 1, block) for side in (block if is_sequence(block) else [block])]
    return _threads("block_size", math.prod(sides))


def _threads(name: str, count: object) -> int:
    if (threads := integer(name, count, 1)) > MAX_THREADS:
        raise InputError(f"{name} counts the threads of a block, which has at most {MAX_THREADS}; got {count!r}")
    return threads


def _listed(name: str, values: Any) -> list[Any]:
    listed = list(dict.fromkeys(values)) if is_sequence(values) or isinstance(values, range) else [values]
    if not listed:
        raise InputError(f"{name} is empty")
    return listed


def _all_settings(request: Request) -> list[tuple[str, ...]]:
    return list(product(*(_settings(name, values) for name, values in request.defines.items())))


def _settings(name: str, values: Any) -> list[str]:
    if not re.fullmatch(r"[A-Za-z_]\w*", str(name)):
        raise InputError(f"defines has {name!r}, which is not a macro's name")
    return [name if v is None else f"{name}={int(v) if isinstance(v, bool) else v}" for v in _listed(name, values)]


def macros(settings: Sequence[str]) -> dict[str, list[str | None]]:
    """From words such as NAME=VALUE. A name that is repeated is swept."""
    defines: dict[str, list[str | None]] = {}
    for name, equals, value in (setting.partition("=") for setting in settings):
        defines.setdefault(name, []).append(value if equals else None)
    return defines
