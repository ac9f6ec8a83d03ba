"""The `bounds` command."""

import argparse
import json
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from perflab.backends.cuda.symbols import KernelNotFoundError
from perflab.cli.values import count, counts, names
from perflab.cudalab.advice import advise
from perflab.cudalab.baseline import compare_sweeps
from perflab.cudalab.records import BoundRecord, check_replaceable, grouped, read_bound_records, write_bound_records
from perflab.cudalab.sweep import WRITTEN, Request, macros, sweep
from perflab.cudalab.tables import bounds_cells, bounds_rows, other_findings
from perflab.figures.tables import printable


def add_bounds_arguments(bounds: argparse.ArgumentParser) -> None:
    add = bounds.add_argument
    add("sources", nargs="+", metavar="FILE", help="CUDA source; or PTX, a cubin, an object or a library, as built")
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
    from rich.console import Console
    from rich.table import Table

    console = Console(width=None if os.isatty(1) else 200, markup=False, highlight=False)
    has_several_sources = len({record.source for record in records}) > 1
    for rivals in grouped(records):
        cells, first = [bounds_cells(record) for record in rivals], rivals[0]
        table = Table(box=None)
        for heading in cells[0]:
            table.add_column(heading, justify="left" if heading == "limited by" else "right")
        for each in cells:
            table.add_row(*each.values())
        title = f"{first.source}: " * has_several_sources + f"{first.kernel} on {first.arch} {first.defines}".strip()
        print(printable(f"{title}, by {first.compiler}"))
        console.print(table)
        print(*map(printable, (str(advise(rivals)), *other_findings(rivals))), sep="\n", end="\n\n")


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
    )
    sources = list(dict.fromkeys(options.sources))
    records, refusals = [], []
    for source in sources:
        shares_name = [Path(other).name for other in sources].count(Path(source).name) > 1
        try:
            records += [replace(record, source=source) if shares_name else record for record in sweep(source, request)]
        except KernelNotFoundError as error:
            refusals.append(error)  # of a project's files, some hold only host code
    if not records:
        raise refusals[0]
    return records


def _bounds(text: str) -> list[int | str]:
    return [part if part == WRITTEN else count(part) for part in names(text)]


def _sides(text: str) -> list[int]:
    return counts(text.lower().replace("x", ","))
