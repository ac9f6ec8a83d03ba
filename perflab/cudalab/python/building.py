"""Compiles every configuration of a kernel in Python, under each bound, for every architecture."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from perflab.backends.cuda.occupancy import ARCHITECTURES, plain_architecture
from perflab.backends.cuda.resources import BuiltKernel, Cubin, Resources
from perflab.core.errors import CompileError, InputError
from perflab.cudalab.builds import Build
from perflab.cudalab.python.examples import Arguments, arguments_of
from perflab.cudalab.python.forks import Crash, in_forks
from perflab.cudalab.python.kernel import Compilation, Configuration, PythonKernel, literal
from perflab.cudalab.python.loading import Found


class _Job(NamedTuple):
    defines: str
    configuration: Configuration
    architecture: str
    bound: tuple[int, ...]


def python_builds(
    found: Found,
    examples: object,
    architectures: Sequence[str],
    settings: Sequence[Sequence[str]],
    variants: Sequence[tuple[int, ...]],
) -> list[Build]:
    """Each of `settings` has keywords for the launch, as NAME=VALUE. A compile that fails is a build that says so."""
    if unknown := [name for name in architectures if plain_architecture(name) not in ARCHITECTURES]:
        raise InputError(f"architecture {unknown[0]!r} is not supported. These are: {', '.join(ARCHITECTURES)}")
    kernel = found.kernel
    examples = found.examples if examples is None else examples
    arguments = None if examples is None else arguments_of(examples, found.names)
    jobs = [
        _Job(" ".join(setting), configuration, architecture, bound)
        for setting in settings
        for configuration in kernel.configurations(_with_keywords(arguments, setting))
        for architecture in architectures
        # The kernel as written is always compiled, since advice is a change from it.
        for bound in dict.fromkeys([*variants, ()])
    ]
    outcomes = in_forks([partial(_attempt, kernel, job) for job in jobs])
    builds = [_build(kernel, job, outcome, job.bound in variants) for job, outcome in zip(jobs, outcomes, strict=True)]
    if all(build.error for build in builds):
        reasons = dict.fromkeys(build.error for build in builds)
        raise CompileError("\n".join([f"{kernel.name} does not compile for {', '.join(architectures)}:", *reasons]))
    return builds


def _with_keywords(arguments: Arguments | None, setting: Sequence[str]) -> Arguments | None:
    if not setting:
        return arguments
    positional, keywords = arguments or Arguments()
    swept = {name: literal(value) if equals else True for name, equals, value in (w.partition("=") for w in setting)}
    return Arguments(positional, {**keywords, **swept})


def _attempt(kernel: PythonKernel, job: _Job) -> Compilation | str:
    try:
        return job.configuration.compile(job.architecture, job.bound)
    except Exception as error:
        return kernel.explained(error)


def _build(kernel: PythonKernel, job: _Job, outcome: Compilation | Crash | str, is_shown: bool) -> Build:
    """The kernel's name replaces its symbol, which changes from one compile to the next."""
    error = ""
    if not isinstance(outcome, Compilation):
        error = outcome.reason if isinstance(outcome, Crash) else outcome
        nothing = BuiltKernel("", "", Resources(0, 0, None, None, 0), None, None, None, ())
        outcome = Compilation(Cubin(job.architecture, kernel.compiler, b"", [nothing]), "")
    named = [each._replace(symbol=kernel.name, name=kernel.name) for each in outcome.cubin.kernels]
    return Build(
        outcome.cubin._replace(kernels=named),
        job.defines,
        bound=job.bound,
        is_shown=is_shown,
        language=kernel.language,
        configuration=job.configuration.name,
        signature=outcome.signature,
        exceeds=outcome.exceeds,
        error=error,
    )
