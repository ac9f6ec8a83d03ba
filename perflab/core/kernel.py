"""A kernel as dispatch sees it, and the executable that it builds."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from perflab.core.errors import InputError
from perflab.core.identity import Snapshot, code_digest, source_digest

Work = Mapping[str, float]


class Parameter(NamedTuple):
    """`value` is the one in force: the kernel's own choice for this problem and machine, unless the caller set it."""

    value: int
    values: tuple[int, ...]
    meaning: str


class Routine(Protocol):
    """A piece of compiled code: a task, a microkernel or a CUDA kernel."""

    @property
    def name(self) -> str: ...
    def source(self) -> str: ...
    def machine_code(self) -> str: ...


class Packing(NamedTuple):
    """Turns an input, or None for one that was left out, into the form that a kernel reads.

    Equal keys give equal results.
    """

    key: Hashable
    pack: Callable[[Any], Any]


class Executable(NamedTuple):
    """`run(*inputs, *outputs)` computes, once the input at each place in `packings` has been packed.

    If it returns a true value, the executable that `fallback` gives must redo the outputs.
    """

    run: Callable[..., Any]
    routines: Sequence[Routine] = ()
    packings: Mapping[int, Packing] = MappingProxyType({})
    fallback: Callable[[], Executable] | None = None


@dataclass(frozen=True)
class Kernel:
    """One technique for one operation.

    Each function takes a problem and a `Target`, or a `Gpu` if `device` is "cuda". `work` counts what the busiest
    thread does, by named term. `build` also takes the strides in elements of each input and output (None for an input
    that was left out), and gives an `Executable`. `rejects` gives the reason that it cannot run the problem, or None.
    These three take as keywords those of the `parameters` that the caller has set.

    A kernel that is not `repeatable` runs only when named. `rates` stand in place of the calibration's. `code` is
    the function or class that it is made from, if `build` is a wrapper that kernels share, or a `Snapshot` of a user's.
    """

    name: str
    summary: str
    work: Callable[..., Work]
    build: Callable[..., Executable]
    rejects: Callable[..., str | None] = lambda problem, target, **parameters: None
    parameters: Callable[[Any, Any], Mapping[str, Parameter]] = lambda problem, target: {}
    device: str = "cpu"
    repeatable: bool = True
    rates: Work | None = field(default=None, compare=False)
    code: Any = None

    @property
    def digest(self) -> str:
        """Of its code. Rates and samples hold only for the code that they were measured on."""
        if isinstance(self.code, Snapshot):
            return self.code.digest
        code = self.code or self.build
        module = getattr(getattr(code, "func", code), "__module__", None) or ""
        return (
            source_digest(module)
            if module.startswith(("perflab.ops.", "perflab.fusion."))
            else code_digest(code, self.work)
        )

    def tuned(self, text: str, problem: Any, target: Any) -> Kernel:
        """With the parameters that a name such as "direct[mr=4,kc=128]" sets."""
        known, chosen = self.parameters(problem, target), {}
        if not text.endswith("]"):
            raise InputError(f"kernel={text!r} must have the form name[parameter=value,...]")
        for part in text[len(self.name) + 1 : -1].split(","):
            name, _, value = (word.strip() for word in part.partition("="))
            if name not in known or name in chosen:
                raise InputError(
                    f"kernel={text!r} cannot set {name!r}. "
                    f"The parameters, each to be set once, are: {', '.join(known) or 'none'}"
                )
            allowed = sorted({known[name].value, *known[name].values})
            if not (re.fullmatch(r"[0-9]{1,12}", value) and int(value) in allowed):
                raise InputError(f"kernel={text!r}: for this problem, {name} must be one of {allowed}")
            chosen[name] = int(value)
        in_force = {name: each._replace(value=chosen.get(name, each.value)) for name, each in known.items()}
        return replace(
            self,
            name=spelled(self.name, {name: chosen[name] for name in known if name in chosen}),
            work=partial(self.work, **chosen),
            build=partial(self.build, **chosen),
            rejects=partial(self.rejects, **chosen),
            parameters=lambda problem, target: in_force,
        )


def spelled(name: str, parameters: Mapping[str, Any]) -> str:
    """As in "direct[mr=4,kc=128]"."""
    return f"{name}[{','.join(f'{key}={value}' for key, value in parameters.items())}]" if parameters else name


def plain_name(text: str) -> str:
    """A kernel's name without its parameters."""
    return text.partition("[")[0]
