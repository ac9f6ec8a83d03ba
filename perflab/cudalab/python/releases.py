"""Which releases of Triton and numba-cuda are taken. Both are driven through parts that are not public."""

import re
from typing import NamedTuple

from perflab.core.errors import CompileError


class Releases(NamedTuple):
    """From `first` to `last`, as in the extras of pyproject.toml. `package` is as pip takes it."""

    name: str
    package: str
    first: tuple[int, int]
    last: tuple[int, int]

    @property
    def requirement(self) -> str:
        return f"{self.package}>={self.first[0]}.{self.first[1]},<{self.last[0]}.{self.last[1] + 1}"

    def missing(self, part: str = "") -> CompileError:
        needed = f"{part} for {self.name}" if part else self.name
        return CompileError(f'this kernel needs {needed}. To install it: pip install "{self.requirement}"')

    def check(self, installed: str) -> None:
        if not self.first <= tuple(map(int, re.findall(r"\d+", installed)[:2])) <= self.last:
            raise CompileError(
                f"perflab does not know how {self.name} {installed} compiles a kernel. "
                f'To install a release that it knows: pip install "{self.requirement}"'
            )


TRITON = Releases("Triton", "triton", (3, 5), (3, 9))
NUMBA_CUDA = Releases("numba-cuda", "numba-cuda[cu12]", (0, 30), (0, 30))
