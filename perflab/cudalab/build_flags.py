"""A compiler's options: the user's own, and a file's from `compile_commands.json`."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from perflab.core.arguments import is_sequence
from perflab.core.errors import ArgumentKindError, InputError
from perflab.cudalab.targets import TARGET_OPTIONS

_PATHS = {"-I", "--include-path", "-isystem", "--system-include", "-include", "--pre-include"}
_MACROS = {"-D", "--define-macro", "-U", "--undefine-macro"}
_FILES = {"-optf", "--options-file"}
# These say what to make and where to put it, which is ours to choose.
_PLACES = {"-o", "--output-file", "-odir", "--output-directory", "-keep-dir", "--keep-dir"}
_OUTPUTS = _PLACES | {"-x", "--x", "-MF", "--dependency-output", "-MT", "--dependency-target-name"}
_PRODUCTS = {"-c", "--compile", "-cubin", "--cubin", "-ptx", "--ptx", "-fatbin", "--fatbin", "-shared", "--shared"}
_DEPENDENCIES = {"--generate-dependencies-with-compile", "--generate-nonsystem-dependencies-with-compile"}
_PHASES = _PRODUCTS | _DEPENDENCIES | {"-MD", "-MMD", "-MP", "-keep", "--keep", "-dlto", "--dlink-time-opt"}
_FOR_OTHER_TOOLS = {"-Xcompiler", "--compiler-options", "-Xptxas", "--ptxas-options", "-Xcudafe", "-Xlinker"}
_OTHER_SETTINGS = {"-std", "--std", "-maxrregcount", "--maxrregcount", "-ccbin", "--compiler-bindir"}
_VALUED = TARGET_OPTIONS | _PATHS | _MACROS | _FILES | _OUTPUTS | _FOR_OTHER_TOOLS | _OTHER_SETTINGS
# What every CUDA compiler takes.
_PORTABLE = re.compile(r"-[IDU].|--?(std|use_fast_math|maxrregcount|fmad|ftz|prec-div|prec-sqrt|pre-include)\b")


class BuildFlags(NamedTuple):
    """`targets` has the options that name architectures, with their values. Relative paths start from `folder`."""

    options: tuple[str, ...] = ()
    targets: tuple[tuple[str, str], ...] = ()
    folder: Path | None = None

    def portable(self) -> BuildFlags:
        options = (re.sub(r"^--system-include=", "-I", option) for option in self.options)
        return self._replace(options=tuple(filter(_PORTABLE.match, options)))


def given_flags(options: Any) -> BuildFlags:
    """Text as a shell would split it, or a list of single options."""
    if isinstance(options, str):
        return _sorted_out(_words(options), Path.cwd())
    if options is not None and not (is_sequence(options) and all(isinstance(option, str) for option in options)):
        raise ArgumentKindError(f"options takes text or a list of text, got {options!r}")
    return _sorted_out(list(options or ()), Path.cwd())


def recorded_flags(database: Path, source: Path) -> BuildFlags:
    """Of the first entry for `source`. `database` is the file, or the folder that it is in."""
    database = database / "compile_commands.json" if database.is_dir() else database
    try:
        for entry in json.loads(database.read_bytes()):
            folder = (database.parent / entry["directory"]).absolute()
            if (folder / entry["file"]).resolve() == source.resolve():
                command = list(entry["arguments"]) if "arguments" in entry else _words(entry["command"])
                break
        else:
            raise LookupError
        first = next((at for at, word in enumerate(command) if word.startswith("-")), len(command))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{database} is not a compilation database ({error!r})") from None
    except LookupError:
        raise InputError(f"{database} has no entry for {source.resolve()}") from None
    words = [word for word in command[first:] if word != entry["file"] and not _is_path_of(word, folder, source)]
    flags = _sorted_out(words, folder)._replace(folder=folder if folder.is_dir() else None)
    return flags if any("nvcc" in Path(word).name for word in command[:first]) else flags.portable()


def _is_path_of(word: str, folder: Path, source: Path) -> bool:
    return word.endswith(source.name) and not word.startswith("-") and (folder / word).resolve() == source.resolve()


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text, posix=os.name == "posix")
    except ValueError as error:
        raise InputError(f"the options {text!r} cannot be split: {error}") from None


def _sorted_out(words: Sequence[str], folder: Path) -> BuildFlags:
    """Each option that is kept becomes one word, in a spelling that nvcc and NVRTC share."""
    options, targets = [], []
    for name, value in _pairs(words, folder):
        if name in TARGET_OPTIONS:
            targets.append((name, value or ""))
        elif name in ("-dc", "--device-c"):
            options.append("-rdc=true")
        elif name in _PATHS:
            spelling = "--system-include=" if "system" in name else "-I" if name[1] == "I" or "path" in name else None
            options.append(f"{spelling or '--pre-include='}{folder / (value or '')}")
        elif name in _MACROS:
            options.append(f"-{name.lstrip('-')[0].upper()}{value}")
        elif name not in _OUTPUTS | _PHASES:
            options.append(name if value is None else f"{name}={value}")
    return BuildFlags(tuple(options), tuple(targets))


def _pairs(words: Sequence[str], folder: Path, may_nest: bool = True) -> Iterator[tuple[str, str | None]]:
    """Each option with its value, however the two were joined. Files of options are read in place."""
    rest = iter(words)
    for word in rest:
        name, equals, value = word.partition("=")
        if word in _VALUED:
            equals, value = "=", next(rest, "")
        elif name not in _VALUED and word[:2] in ("-I", "-D", "-U"):
            name, equals, value = word[:2], "=", word[2:]
        if name in _FILES and may_nest:
            for file in value.split(","):
                yield from _pairs(_words((folder / file).read_text(errors="replace")), folder, may_nest=False)
        else:
            yield name, value if equals else None
