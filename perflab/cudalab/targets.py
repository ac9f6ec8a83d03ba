"""The architectures that a build's options name, read as nvcc reads them."""

import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from perflab.backends.cuda import device
from perflab.backends.cuda.foreign_source import Compiler, Target
from perflab.backends.cuda.occupancy import ARCHITECTURES, capability, plain_architecture

_ARCH, _CODE = {"-arch", "--gpu-architecture"}, {"-code", "--gpu-code"}
_GENCODE, _CLANGS = {"-gencode", "--generate-code"}, {"--cuda-gpu-arch", "--offload-arch"}
TARGET_OPTIONS = _ARCH | _CODE | _GENCODE | _CLANGS
_NAME = re.compile(r"(sm|compute|lto)_(\d+[af]?)")


class _Image(NamedTuple):
    target: Target
    is_machine_code: bool


def built_targets(options: Sequence[tuple[str, str]], compiler: Compiler) -> list[Target]:
    """One for each architecture that gets machine code. If none does, those whose PTX the driver would assemble."""
    pairs: list[tuple[str, str]] = []
    for name, value in options:
        if name in _GENCODE:
            arch = re.search(r"arch=(\w+)", value)
            pairs.append((arch[1], value.replace(arch[0], "")) if arch else ("", value))
        elif name in _CLANGS:
            pairs += [(each, each) for each in value.split(",")]
    # nvcc takes the last -arch, and every -code.
    if archs := [value for name, value in options if name in _ARCH]:
        codes = " ".join(value for name, value in options if name in _CODE)
        pairs += [(arch, codes or arch) for arch in _spelled_out(archs[-1], compiler)]

    images = [image for arch, codes in pairs for image in _images(arch, codes)]
    targets = [image.target for image in images if image.is_machine_code] or [image.target for image in images]
    # Of two images for one architecture, the one from the later PTX stands for both.
    latest = {target.real: target for target in sorted(targets, key=lambda target: capability(target.virtual))}
    return [latest[real] for real in dict.fromkeys(target.real for target in targets)]


def with_known_limits(targets: Sequence[Target]) -> list[Target]:
    """If none is known they all stay, and the error then names them."""
    known = [target for target in targets if plain_architecture(target.real) in ARCHITECTURES]
    if known and (unknown := [target.real for target in targets if target not in known]):
        warnings.warn(f"the code for {', '.join(unknown)} is left out: its limits are not known", stacklevel=2)
    return known or list(targets)


def as_built(architecture: str, built: Sequence[Target]) -> Target:
    """The build's own target for an architecture that was asked for, if it has one."""
    exact = [target for target in built if target.real == architecture]
    suffixed = [target for target in built if plain_architecture(target.real) == architecture]
    return [*exact, *suffixed, Target(architecture, architecture)][0]


def _images(arch: str, codes: str) -> list[_Image]:
    source = _NAME.fullmatch(arch)
    images = []
    for kind, number in _NAME.findall(codes):
        virtual = source[2] if source else number
        # PTX for a family makes machine code for that family, whether or not `code` says so.
        real = f"{number}f" if virtual.endswith("f") and number.isdigit() else number
        images.append(_Image(Target(f"sm_{real}", f"sm_{virtual}"), kind != "compute"))
    return images


def _spelled_out(arch: str, compiler: Compiler) -> list[str]:
    numbers = sorted(compiler.capabilities())
    if arch == "all":
        return [f"sm_{number}" for number in numbers]
    if arch == "all-major":
        return [f"sm_{number}" for number in numbers if number % 10 == 0 or number == numbers[0]]
    if arch != "native":
        return [arch]
    if reason := device.why_unavailable():
        warnings.warn(f"-arch=native is left out, since it needs a GPU: {reason}", stacklevel=2)
        return []
    return [device.current().gpu.architecture]
