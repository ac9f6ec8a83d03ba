"""What a sweep needs of a kernel in Python, whichever compiler takes it."""

import ast
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FunctionType
from typing import ClassVar, NamedTuple

from perflab.backends.cuda.resources import Cubin
from perflab.core.errors import InputError
from perflab.cudalab.python.examples import Arguments
from perflab.cudalab.records import Language

MAX_ERROR = 400


class Compilation(NamedTuple):
    """`signature` says what the kernel was specialised for. `exceeds` names a limit of the launch that it is over."""

    cubin: Cubin
    signature: str
    exceeds: str = ""


class Configuration(NamedTuple):
    """One of the kernels that a launch may run. `compile` takes an architecture and a bound, and runs in a fork."""

    name: str
    compile: Callable[[str, tuple[int, ...]], Compilation]


class PythonKernel(ABC):
    language: ClassVar[Language]

    def __init__(self, function: FunctionType, version: str) -> None:
        self.function = function
        self.name = function.__name__
        self.signature = inspect.signature(function)
        self.parameters = self.signature.parameters
        self.compiler = f"{self.language} {version}"

    @property
    def path(self) -> Path:
        return Path(self.function.__code__.co_filename)

    def wrong_arguments(self, fault: str, wanted: Sequence[str]) -> InputError:
        return InputError(
            f"{self.name} needs an example for each of ({', '.join(wanted)}): {fault}. Give them as arguments, such as "
            f'--arguments "float32[64, 32], 512", or in its file as {self.name}_arguments'
        )

    @abstractmethod
    def configurations(self, arguments: Arguments | None) -> Sequence[Configuration]:
        """For a launch with these arguments, if any are given. Those that do not suit the kernel are refused."""

    @abstractmethod
    def explained(self, error: Exception) -> str:
        """Why a compile failed, in one line."""


def in_one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= MAX_ERROR else f"{line[: MAX_ERROR - 1]}…"


def literal(text: str) -> object:
    """The value that the text spells, or else the text."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
