"""The `bounds` command."""

import argparse
import json
import os
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from perflab.backends.cuda.symbols import KernelNotFoundError
from perflab.cli.values import count, counts, names
from perflab.cudalab.advice import advise
from perflab.cudalab.baseline import compare_sweeps
from perflab.cudalab.inputs import file_and_name
from perflab.cudalab.records import BoundRecord, check_replaceable, read_bound_records, write_bound_records
from perflab.cudalab.sweep import WRITTEN, Request, macros, sweep
from perflab.cudalab.tables import (
    bounds_cells,
    bounds_rows,
    configuration_cells,
    configuration_notes,
    other_findings,
    specialisation,
)
from perflab.figures.tables import printable


def add_bounds_arguments(bounds: argparse.ArgumentParser) -> None:
    add = bounds.add_argument
    add("sources", nargs="+", metavar="FILE", help="CUDA source, PTX or a binary; or FILE.py:NAME, of Triton or numba")
    add("--arguments", metavar="TEXT", help="for FILE.py:NAME, as 'float16[64, 32], 512' (default: its NAME_arguments)")
    add("--kernel", metavar="NAME", help="as in C++, such as 'ns::scale<float>' (default: every kernel)")
    add("--arch", type=names, default=[], metavar="A,B", help="default: those of the build, or else sm_80")
    add("--bounds", type=_bounds, metavar="N,M", help=f"default: {WRITTEN} (its own), 1024, 512, 256, the block size")
    add("--min-blocks", type=counts, metavar="N,M", help="the bound's second argument: blocks per multiprocessor")
    add("--block-size", type=_sides, metavar="N", help="the block that you launch, such as 256 or 32x32")
    add("-D", dest="defines", action="append", default=[], metavar="NAME=VALUE", help="repeat a name to sweep it")
    add("-I", dest="include", action="append", default=[], metavar="DIR", help="a folder of headers")
    add("--compiler", metavar="NAME", help="nvcc, nvrtc or the path of an nvcc (default: nvcc, if there is one)")
    add("--options", action="append", default=[], metavar="TEXT", help="for the compiler, such as --use_fast_math")
    add("--compile-commands", type=Path, metavar="PATH", help="take each file's options from compile_commands.json")
    add("--dynamic-shared-bytes", type=int, default=0, metavar="N", help="what the launch asks for")
    add("--out", type=Path, metavar="FILE", help="record the sweep here")
    add("--baseline", type=Path, metavar="OLD.jsonl", help="exit 1 if a kernel is worse than there, or cannot launch")
    add("--json", action="store_true", help="print a JSON list of rows")


def with_options_as_values(words: list[str]) -> list[str]:
    """A compiler's options start with a dash, and argparse would take them for our own, unless a space comes first."""
    is_value = [
        words[at - 1 : at] == ["--options"] or words[at - 2 : at] == ["-p", "options"] for at in range(len(words))
    ]
    return [" " * hidden + word for word, hidden in zip(words, is_value, strict=True)]


def bounds(options: Namespace) -> int:
    """Show what launch bounds do to a CUDA kernel's registers, spills and occupancy. Needs no GPU."""
    baseline = options.baseline and read_bound_records(options.baseline)
    if options.out:
        check_replaceable(options.out)
    records = _swept(options)
    if options.out:
        write_bound_records(options.out, records)
    if options.json:
        print(json.dumps(bounds_rows(records), indent=1))
    elif not baseline:
        print_bounds(records)
    if not baseline:
        return 0
    result = compare_sweeps(baseline, records)
    print(result.markdown(), end="", file=sys.stderr if options.json else sys.stdout)
    return {"no regression": 0, "regression": 1, "could not compare": 2}[result.verdict]


def print_bounds(records: Sequence[BoundRecord]) -> None:
    has_several_sources = len({record.source for record in records}) > 1
    # A table has a kernel's bounds, or for Triton its configurations.
    tables: dict[tuple[str, ...], list[BoundRecord]] = {}
    for record in records:
        setting = "" if record.language == "triton" else record.setting
        tables.setdefault((record.source, record.kernel, record.arch, setting), []).append(record)
    for (source, kernel, architecture, setting), rows in tables.items():
        title = f"{kernel} on {architecture} {setting}".strip()
        compiler = min(rows, key=lambda record: bool(record.error)).compiler
        print(printable(f"{source}: {title}, by {compiler}" if has_several_sources else f"{title}, by {compiler}"))
        if rows[0].language == "triton":
            _print_table([configuration_cells(record) for record in rows])
            notes = configuration_notes(rows)
        else:
            _print_table([bounds_cells(record) for record in rows])
            notes = [str(advise(rows)), *other_findings(rows)]
        print(*map(printable, (*notes, *specialisation(rows))), sep="\n", end="\n\n")


def _print_table(rows: Sequence[Mapping[str, str]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None)
    for heading in rows[0]:
        table.add_column(heading, justify="left" if heading in ("configuration", "limited by") else "right")
    for row in rows:
        table.add_row(*map(printable, row.values()))
    Console(width=None if os.isatty(1) else 200, markup=False, highlight=False).print(table)


def _swept(options: Namespace) -> list[BoundRecord]:
    request = Request(
        options.kernel,
        options.arch or None,
        options.bounds or None,
        options.min_blocks,
        options.block_size,
        macros(options.defines),
        options.include,
        " ".join(options.options),
        options.compiler,
        options.compile_commands,
        options.dynamic_shared_bytes,
        options.arguments,
    )
    sources = list(dict.fromkeys(options.sources))
    records, refusals = [], []
    files = {file_and_name(source)[0] for source in sources}
    for source in sources:
        file, name = file_and_name(source)
        shares_name = [other.name for other in files].count(file.name) > 1
        label = source.removesuffix(f":{name}") if name else source
        try:
            records += [replace(record, source=label) if shares_name else record for record in sweep(source, request)]
        except KernelNotFoundError as error:
            refusals.append(error)  # of a project's files, some hold only host code
    if not records:
        raise refusals[0]
    return records


def _bounds(text: str) -> list[int | str]:
    return [part if part == WRITTEN else count(part) for part in names(text)]


def _sides(text: str) -> list[int]:
    return counts(text.lower().replace("x", ","))
