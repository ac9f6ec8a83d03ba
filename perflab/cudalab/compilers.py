"""Which compiler takes a source, and what to say when none can."""

import shutil
from collections.abc import Sequence

from perflab.backends.cuda.foreign_source import Compiler, Target
from perflab.backends.cuda.nvcc import INSTALL_NVCC, INSTALL_NVCC_12, Nvcc, installed_nvccs, nvcc_at, remedy
from perflab.backends.cuda.occupancy import ARCHITECTURES, capability, plain_architecture
from perflab.backends.cuda.rtc import has_nvrtc, nvrtc
from perflab.core.errors import CompileError, InputError


def compilers(choice: object = None, prefers_nvrtc: bool = False) -> list[Compiler]:
    """In the order to try them. `choice` is "nvcc", "nvrtc", the path of an nvcc, or None for any."""
    name = "auto" if choice is None else str(choice)
    if name.lower() == "nvrtc":
        return [nvrtc()]
    if name.lower() not in ("auto", "nvcc"):
        if not (program := shutil.which(name)):
            raise InputError(f"compiler takes nvcc, nvrtc or the path of an nvcc, got {name!r}")
        return [nvcc_at(program)]
    found: list[Compiler] = [*installed_nvccs()]
    if name.lower() == "auto" and has_nvrtc():
        found.insert(0 if prefers_nvrtc else len(found), nvrtc())
    if not found:
        raise CompileError(f"there is no nvcc on the path or among the installed packages. {_install()}")
    return found


def supported_architectures(among: Sequence[Compiler]) -> list[str]:
    return [name for name in ARCHITECTURES if any(capability(name) in each.capabilities() for each in among)]


def compilers_for(architecture: object, among: Sequence[Compiler]) -> list[Compiler]:
    """Those that have the architecture, and of several nvccs only the first."""
    supported, name = supported_architectures(among), str(architecture)
    if plain_architecture(name) not in supported:
        versions = " and ".join(dict.fromkeys(each.version for each in among))
        older = f". {_install(name)}" if name == "sm_70" else ""
        raise InputError(
            f"architecture {architecture!r} is not supported. With {versions} these are: {', '.join(supported)}{older}"
        )
    able = [each for each in among if capability(name) in each.capabilities()]
    first = next((each for each in able if isinstance(each, Nvcc)), None)
    return [each for each in able if each is first or not isinstance(each, Nvcc)]


def compilers_for_target(target: Target, among: Sequence[Compiler]) -> list[Compiler]:
    """Only nvcc compiles for one architecture and assembles for another."""
    if target.real == target.virtual:
        return compilers_for(target.real, among)
    able = [each for each in among if isinstance(each, Nvcc) and capability(target.virtual) in each.capabilities()]
    if not able:
        raise InputError(f"{target.option} needs an nvcc that has both architectures. {_to_use_nvcc(target.virtual)}")
    return compilers_for(target.real, able)


def assembler(choice: object, architecture: str) -> Nvcc:
    """For PTX, which NVRTC does not read."""
    nvcc = compilers_for(architecture, compilers("nvcc" if choice in (None, "auto") else choice))[0]
    if not isinstance(nvcc, Nvcc):
        raise InputError("NVRTC does not read PTX: choose nvcc")
    return nvcc


def explained(failures: Sequence[tuple[Compiler, CompileError]], architecture: str) -> CompileError:
    """The error of nvcc if it was tried, since NVRTC also refuses valid code, and the command that would help."""
    compiler, error = next((each for each in failures if isinstance(each[0], Nvcc)), failures[0])
    if isinstance(compiler, Nvcc):
        hint = remedy(str(error), compiler.major)
    else:
        limits = f"{compiler.version} compiles only self-contained device code; host code and its headers need nvcc."
        hint = f"{limits} {_to_use_nvcc(architecture, str(error))}"
    return CompileError(f"{error}\n{hint}" if hint else str(error))


def _to_use_nvcc(architecture: str, log: str = "") -> str:
    if any(capability(architecture) in nvcc.capabilities() for nvcc in installed_nvccs()):
        return "Choose it as the compiler."
    return _install(architecture, log)


def _install(architecture: str = "sm_80", log: str = "") -> str:
    if capability(architecture) < 75:
        return f"nvcc 13 has no {architecture}. To install nvcc 12: {INSTALL_NVCC_12}"
    # So that one command is enough.
    wheel = (remedy(log) or "").partition(": pip install")[2]
    return f"To install it: {INSTALL_NVCC}{wheel * (wheel not in INSTALL_NVCC)}"
