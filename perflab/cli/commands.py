"""What each command does. Heavy libraries are imported by the commands that need them."""

import contextlib
import json
import shlex
import sys
from argparse import Namespace
from itertools import chain
from pathlib import Path

from perflab.backends.cuda.specs import published_gpu
from perflab.cli import printing
from perflab.core.arguments import did_you_mean
from perflab.core.errors import InputError
from perflab.core.operation import OPERATIONS
from perflab.cudalab import baseline
from perflab.dispatch.rates import Calibration, calibration_path, check_replaceable, store_calibration
from perflab.figures.tables import printable
from perflab.measure import calibration, comparison
from perflab.measure.checking import check_kernels
from perflab.measure.cluster import connect
from perflab.measure.gate import gate as run_gate
from perflab.measure.sweeps import benchmark
from perflab.runtime import planner, state
from perflab.workloads.workload import Workload, load_workload


def run(options: Namespace) -> int:
    """Run notebooks through papermill, and write an offline report."""
    from perflab.report.execution import stopping_on_signals
    from perflab.report.runner import read_parameter_file, run_notebooks

    parameters = (read_parameter_file(options.file) if options.file else {}) | dict(options.pairs)
    if len(grid := {name: values for name, *values in options.grid}) < len(options.grid):
        raise InputError("--grid names a parameter twice; give all its values after one name")
    if both := [name for name, _ in options.pairs if name in grid]:
        raise InputError(f"{both[0]} is set by both -p and --grid; give all its values after --grid")
    with stopping_on_signals():
        failures = run_notebooks(options.notebooks, parameters, options.out, grid)
    for name, error in failures.items():
        print(f"error: notebook {name} failed: {error}", file=sys.stderr)
    print(options.out / "index.html")
    return int(bool(failures))


def new(options: Namespace) -> int:
    """Write a notebook of your own, which times a few functions over sizes."""
    from perflab.report.starter import write_starter

    path = write_starter(options.name)
    print(f"Wrote {path}. Put your functions in it, and then run: perflab run {shlex.quote(str(path))}")
    return 0


def lab(options: Namespace) -> int:
    """Open the notebooks in JupyterLab."""
    from perflab.cli.launch import open_lab

    open_lab(options.jupyter)


def calibrate(options: Namespace) -> int:
    """Measure this machine and store its cost model."""
    path = options.out or calibration_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    if options.out:
        check_replaceable(path)
    result = Calibration({}, {})
    for number, threads in enumerate(options.threads or [None]):
        if number and options.device == "cuda":
            break
        with state.thread_count(threads):
            fresh = calibration.measure_calibration("cpu" if number else options.device, progress=True)
        if options.out:
            result = result.updated(fresh)
            result.write(path)
        else:
            store_calibration(fresh, state.all_kernels())
    print(f"Wrote {path}")
    return 0


def explain(options: Namespace) -> int:
    """Show the plan for each layer of a workload. Runs no kernel."""
    layers, gpu = _workload(options).layers, options.gpu and published_gpu(options.gpu)
    if options.layer not in (None, *(names := [layer.name for layer in layers])):
        raise InputError(f"--layer {options.layer!r} is not in the workload.{did_you_mean(options.layer, names)}")
    layers = tuple(layer for layer in layers if options.layer in (None, layer.name))
    with state.thread_count(options.threads):
        plans = [(layer, planner.plan_for(layer.problem, options.kernel, options.device, gpu=gpu)) for layer in layers]
    if options.json:
        rows = [{"layer": layer.name, "count": layer.count, **plan.to_dict(options.show)} for layer, plan in plans]
        print(json.dumps(rows, indent=1))
    else:
        shown = (f"{plan}\n\n{plan[plan.chosen].listing()}" if options.show else plan for _, plan in plans)
        print("\n\n".join(f"{printable(layer.name)}: {text}" for layer, text in zip(layers, shown, strict=True)))
    return 0


def bench(options: Namespace) -> int:
    """Check, then time, every candidate on each layer of a workload."""
    workload = _workload(options)
    out = options.out or Path(f"{workload.name}.jsonl")
    with connect(options.scheduler) if options.scheduler else contextlib.nullcontext() as client:
        peers = not options.no_peers
        results = benchmark(
            workload,
            out=out,
            effort=options.effort,
            threads=options.threads,
            device=options.device,
            peers=peers,
            client=client,
        )
    printing.print_results(results)
    print(f"Raw samples are in {out}")
    return 0


def compare(options: Namespace) -> int:
    """Say in Markdown whether a new run is slower. Exit 0: no regression. 1: regression. 2: could not compare."""
    return _reported(baseline.compare(options.old, options.new, options.threshold))


def gate(options: Namespace) -> int:
    """Time two trees side by side, and say in Markdown whether the new one is slower. Exits as compare does."""
    settings = {name: getattr(options, name) for name in ("old", "new", "threshold", "seconds", "timeout", "out")}
    result = run_gate(options.target, **settings)
    print(f"Wrote old.jsonl, new.jsonl and summary.md in {options.out}", file=sys.stderr)
    return _reported(result)


def _reported(result: comparison.Comparison) -> int:
    print(result.markdown(), end="")
    return {"no regression": 0, "regression": 1, "could not compare": 2}[result.verdict]


def doctor(options: Namespace) -> int:
    """Describe this machine, measure its peak and bandwidths, and check every kernel against the reference."""
    printing.print_machine()
    failures = 0
    for check in chain(*map(check_kernels, OPERATIONS.values())):
        print(f"{'ok' if check.passed else 'FAILED':7}{check.operation} {check.kernel}: {check.detail}", flush=True)
        failures += not check.passed
    return int(failures > 0)


def _workload(options: Namespace) -> Workload:
    return load_workload(options.workload, batch=options.batch, layout=options.layout, dtype=options.dtype)
