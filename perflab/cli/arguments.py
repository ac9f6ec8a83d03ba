"""The commands' arguments."""

import argparse
from collections.abc import Callable
from pathlib import Path

from perflab.cli import commands
from perflab.cli.bounds import add_bounds_arguments, bounds
from perflab.cli.values import count
from perflab.core.layout import FLOAT_TYPES, LAYOUTS
from perflab.core.version import VERSION
from perflab.measure.comparison import DEFAULT_THRESHOLD
from perflab.measure.timing import EFFORTS


def parser() -> argparse.ArgumentParser:
    # No abbreviations: a later flag would change what one of them means.
    root = argparse.ArgumentParser("perflab", description="Kernels, dispatch and benchmarks.", allow_abbrev=False)
    root.add_argument("--version", action="version", version=f"perflab {VERSION}")
    subparsers = root.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        added = subparsers.add_parser(
            function.__name__, help=function.__doc__, description=function.__doc__, allow_abbrev=False
        )
        added.set_defaults(command=function)
        return added

    command(commands.new).add_argument("name", metavar="NAME", help="the new file is NAME.ipynb")

    run = command(commands.run)
    run.add_argument(
        "notebooks", nargs="*", metavar="NOTEBOOK", help="a bundled name or an .ipynb file (default: all bundled)"
    )
    run.add_argument(
        "-p", dest="pairs", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="set a parameter"
    )
    run.add_argument(
        "-g",
        "--grid",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="run once for each of these values, and for each combination if it is repeated",
    )
    run.add_argument(
        "-f", dest="file", type=Path, metavar="PARAMS.yaml", help="read parameters from a file; -p overrides it"
    )
    run.add_argument(
        "--out", type=Path, default=Path("reports"), metavar="DIR", help="where to write (default: reports)"
    )

    command(commands.lab).add_argument("jupyter", nargs="*", metavar="-- ARG", help="passed on to JupyterLab")

    calibrate = command(commands.calibrate)
    calibrate.add_argument(
        "--threads", type=count, nargs="+", metavar="N", help="thread counts (default: the current one)"
    )
    calibrate.add_argument(
        "--out", type=Path, metavar="FILE", help="write here, and leave the stored calibration alone"
    )
    calibrate.add_argument("--device", metavar="D", help="only cpu or only cuda (default: both, if there is a GPU)")

    explain, bench = command(commands.explain), command(commands.bench)
    for shared in (explain, bench):
        shared.add_argument(
            "workload", metavar="WORKLOAD", help="a bundled name, such as resnet50, a CSV file or an ONNX file"
        )
        shared.add_argument("--batch", type=count, metavar="N", help="replace the workload's batch size")
        shared.add_argument("--layout", choices=LAYOUTS, default="channels_last", help="default: channels_last")
        shared.add_argument("--dtype", choices=FLOAT_TYPES, default="float32", help="default: float32")
        shared.add_argument("--threads", type=count, metavar="N", help="default: all usable cores")
        shared.add_argument("--device", metavar="D", help="cpu or cuda")
    explain.add_argument(
        "--gpu", metavar="NAME", help="plan as if this GPU were here, such as H100; times are modelled"
    )
    explain.add_argument("--layer", metavar="NAME", help="only this layer")
    explain.add_argument("--kernel", metavar="NAME", help="choose this one, such as 'gemm_im2col[mr=4]'")
    explain.add_argument("--show", action="store_true", help="add the chosen kernel's parameters and code")
    explain.add_argument("--json", action="store_true", help="print a JSON list of plans")
    bench.add_argument(
        "--out", type=Path, metavar="FILE", help="add the results to this file (default: WORKLOAD.jsonl)"
    )
    bench.add_argument("--effort", choices=EFFORTS, default="standard", help="default: standard")
    bench.add_argument("--no-peers", action="store_true", help="leave out torch and ONNX Runtime")

    bench.add_argument("--scheduler", metavar="ADDRESS", help="share the layers among this Dask cluster's hosts")

    compare = command(commands.compare)
    for name in ("old", "new"):
        compare.add_argument(name, type=Path, metavar=name.upper(), help="a results file (its last run), or a sweep")
    compare.add_argument(
        "--threshold",
        type=float,
        help=f"the least slowdown that counts (default: the gate's own, or else {DEFAULT_THRESHOLD})",
    )

    gate = command(commands.gate)
    gate.add_argument("target", metavar="TARGET", help="a Python file of bench_* functions, or a workload")
    for name in ("old", "new"):
        gate.add_argument(f"--{name}", required=True, metavar="DIR", help=f"the tree that the {name} side imports from")
    gate.add_argument(
        "--threshold",
        type=float,
        default=DEFAULT_THRESHOLD,
        help="the least slowdown that counts (default: %(default)s)",
    )
    gate.add_argument("--seconds", type=float, default=50, metavar="S", help="give up after this long (default: 50)")
    gate.add_argument(
        "--timeout", type=float, default=60, metavar="S", help="the most that a set-up or a call may take (default: 60)"
    )
    gate.add_argument(
        "--out", type=Path, default=Path("reports/gate"), metavar="DIR", help="where to write (default: reports/gate)"
    )

    add_bounds_arguments(command(bounds))
    command(commands.doctor)
    return root
