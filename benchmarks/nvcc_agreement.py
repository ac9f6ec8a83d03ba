"""Checks our figures against nvcc's own, on any files: python -m benchmarks.nvcc_agreement FILE... [-- OPTION...]"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import perflab
from perflab.backends.cuda.nvcc import installed_nvccs

FIELDS = ["registers", "stack_bytes", "spill_store_bytes", "spill_load_bytes", "shared_bytes"]


def nvcc(*arguments):
    """What it prints."""
    command = [installed_nvccs()[0].program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr


def reported(log):
    """The FIELDS of each kernel, whose report goes on to the functions that it calls."""

    def total(what, report):
        return sum(map(int, re.findall(rf"(\d+) {what}", report)))

    names = "registers", "bytes stack frame", "bytes spill stores", "bytes spill loads", "bytes smem"
    return sorted([total(name, report) for name in names] for report in log.split("entry function '")[1:])


def figures(table):
    return sorted(table[FIELDS].to_numpy().tolist())


def verdict(path, options):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "own.cubin")
        try:
            expected = reported(nvcc("-cubin", "-arch=sm_80", "-Xptxas", "-v", *options, path, "-o", cubin))
        except subprocess.CalledProcessError:
            return "nvcc does not compile it"
        if not expected:
            return "it instantiates no kernel"
        try:
            table = perflab.launch_bounds(path, bounds=["written", 256], options=options, compiler="nvcc")
            ways = {"source": table[table.as_written], "cubin": perflab.launch_bounds(cubin)}
        except perflab.InputError as error:
            return f"REFUSED: {error}"
    differing = [way for way, rows in ways.items() if figures(rows) != expected]
    outcome = f"DIFFERS from {' and '.join(differing)}" if differing else "equal"
    return f"{outcome}: {len(expected)} kernel(s), of which {sum(row[2] > 0 for row in expected)} spill"


if __name__ == "__main__":
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    for name in sys.argv[1:split]:
        print(f"{name}: {verdict(name, sys.argv[split + 1 :])}", flush=True)
