"""Reads the manual's examples, and follows them.

An example is a run of blocks that share a folder and a namespace. A page's first block starts one. So does a block
that imports an optional package which the example so far has not, so that the blocks before it run without that.

- A block whose first line is a comment with a file's name is saved as that file.
- A `python` block is executed. One marked `python hardware` needs a real GPU.
- The commands of a block marked `sh run` are executed. All others are too slow, or need the reader's own project.
"""

import re
import shlex
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from perflab.backends.cuda.rtc import has_nvrtc

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OPTIONAL = {"cupy", "monai", "onnx", "torch", "triton"}
BLOCK = re.compile(r"^```([^\n]*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    language: str
    marks: tuple[str, ...]
    code: str
    line: int

    @property
    def file(self):
        named = re.match(r"(?:#|//) ([\w/]+\.(?:py|cu))\n", self.code)
        return named and named[1]

    @property
    def optional_packages(self):
        return OPTIONAL.intersection(re.findall(r"^(?:import|from) (\w+)", self.code, re.MULTILINE))


@dataclass
class Example:
    page: Path
    blocks: list[Block] = field(default_factory=list)

    @property
    def optional_packages(self):
        return {name for block in self.blocks for name in block.optional_packages}

    @property
    def needs_hardware(self):
        return any("hardware" in block.marks for block in self.blocks)

    def __str__(self):
        return "-".join([self.page.stem, *sorted(self.optional_packages)])


def blocks_of(page):
    text = page.read_text("utf-8")
    for match in BLOCK.finditer(text):
        language, *marks = match[1].split() or [""]
        yield Block(language, tuple(marks), match[2], text.count("\n", 0, match.start(2)))


def examples_of(page):
    examples = []
    for block in blocks_of(page):
        if block.language == "python" or block.file or "run" in block.marks:
            if not examples or block.optional_packages - examples[-1].optional_packages:
                examples.append(Example(page))
            examples[-1].blocks.append(block)
    return examples


def commands_in(script):
    """The words of each command, up to any pipe."""
    lines = script.replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line.partition(" | ")[0], comments=True))]


def follow(example):
    """Does what the example says in the current folder, and gives the names that its Python defined."""
    for package in example.optional_packages:
        pytest.importorskip(package)
    if any(block.language == "cuda" for block in example.blocks) and not has_nvrtc():
        pytest.skip("needs NVRTC")
    folder, names = Path.cwd(), {"__name__": "__main__"}
    for block in example.blocks:
        if block.file:
            (folder / block.file).parent.mkdir(exist_ok=True)
            (folder / block.file).write_text(block.code)
        elif block.language == "sh":
            for words in commands_in(block.code):
                command = [sys.executable, "-m", *words] if words[0] == "perflab" else words
                done = subprocess.run(command, capture_output=True, text=True)
                assert done.returncode == 0, f"{words}\n{done.stdout}\n{done.stderr}"
        else:
            # A function needs a file for its source, and a traceback should give the page's line numbers.
            path = folder / f"{example.page.stem}_{block.line}.py"
            path.write_text("\n" * block.line + block.code.replace("tune(seconds=60", "tune(seconds=1"))
            exec(compile(path.read_text(), path, "exec"), names)
    return names


EXAMPLES = [example for page in PAGES for example in examples_of(page)]
