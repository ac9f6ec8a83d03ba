"""The `bounds` command."""

import argparse
import json
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from perflab.cli.printing import plain
from perflab.cli.values import counts, names
from perflab.cudalab.records import advice, bounds_cells, bounds_rows, write_bound_records
from perflab.cudalab.sweep import sweep


def add_bounds_arguments(bounds: argparse.ArgumentParser) -> None:
    add = bounds.add_argument
    add("source", type=Path, metavar="FILE.cu", help="it is read, and never changed")
    add("--kernel", metavar="NAME", help="as in C++, such as 'ns::scale<float>' (default: every kernel)")
    add("--arch", type=names, default=["sm_80"], metavar="A,B", help="architectures (default: sm_80)")
    add("--bounds", type=counts, default=[1024, 512, 256], metavar="N,M", help="default: 1024,512,256")
    add("--min-blocks", type=counts, metavar="N,M", help="the bound's second argument: blocks per multiprocessor")
    add("-D", dest="defines", action="append", default=[], metavar="NAME=VALUE", help="repeat a name to sweep it")
    add("-I", dest="include", action="append", default=[], metavar="DIR", help="a folder of headers")
    add("--dynamic-shared-bytes", type=int, default=0, metavar="N", help="what the launch asks for")
    add("--out", type=Path, metavar="FILE", help="record the sweep here")
    add("--json", action="store_true", help="print a JSON list of rows")


def bounds(options: Namespace) -> int:
    """Show what launch bounds do to a CUDA kernel's registers, spills and occupancy. Needs no GPU."""
    defines: dict[str, list[str | None]] = {}
    for name, equals, value in (setting.partition("=") for setting in options.defines):
        defines.setdefault(name, []).append(value if equals else None)
    choices = options.arch, options.bounds, options.min_blocks
    records = sweep(options.source, options.kernel, *choices, defines, options.include, options.dynamic_shared_bytes)
    if options.out:
        write_bound_records(options.out, records)
    if options.json:
        print(json.dumps(bounds_rows(records), indent=1))
    else:
        print_bounds(bounds_rows(records))
    return 0


def print_bounds(rows: list[dict[str, Any]]) -> None:
    from rich.console import Console
    from rich.table import Table

    console = Console(width=None if os.isatty(1) else 200, markup=False, highlight=False)
    for group in dict.fromkeys((row["kernel"], row["arch"], row["defines"]) for row in rows):
        rivals = [row for row in rows if (row["kernel"], row["arch"], row["defines"]) == group]
        cells = [bounds_cells(row) for row in rivals]
        table = Table(box=None)
        for heading in cells[0]:
            table.add_column(heading, justify="left" if heading == "limited by" else "right")
        for each in cells:
            table.add_row(*each.values())
        print(plain(f"{group[0]} on {group[1]} {group[2]}".strip()) + f", by {rivals[0]['compiler']}")
        console.print(table)
        print(advice(rivals) + "\n")
