"""Each step's predicted and measured time in a whole model's pass.

    python -m benchmarks.step_prices models.py [NAME ...] [--all]

The file has `MODELS`, which maps each name to a function that builds the module, and the shape of its input. The exit
status is 1 if a step that takes over 5% of its pass is mispriced by more than a factor of two.
"""

import argparse
import runpy
import sys

import pandas as pd
import torch

import perflab
from perflab.lab.whole_model.experiment import time_steps
from perflab.measure.timing import Effort

LARGE_SHARE, MAX_FACTOR = 0.05, 2.0
EFFORT = Effort(rounds=30, seconds=0.0)


def priced_steps(module: torch.nn.Module, shape: tuple[int, ...]) -> pd.DataFrame:
    steps = time_steps(perflab.torch.optimize(module.eval(), progress=False), torch.randn(shape), EFFORT)
    steps["share"] = steps.seconds / steps.seconds.sum()
    steps["ratio"] = steps.seconds / steps.predicted
    steps["mispriced"] = (steps.share > LARGE_SHARE) & ((steps.ratio > MAX_FACTOR) | (steps.ratio < 1 / MAX_FACTOR))
    return steps


def report(name: str, steps: pd.DataFrame, shows_all: bool) -> None:
    in_torch = steps.kernel == "torch"
    print(
        f"{name}: {steps.seconds.sum() * 1e3:.2f} ms in {len(steps)} steps, of which torch has {in_torch.sum()} "
        f"for {steps.share[in_torch].sum():.0%}; ours were priced at {steps.predicted.sum() * 1e3:.2f} ms"
    )
    print(f"  {'share':>6} {'measured us':>11} {'predicted us':>12} {'ratio':>5}  step")
    for step in (steps if shows_all else steps[steps.share > LARGE_SHARE]).itertuples():
        times = f"{step.share:6.1%} {step.seconds * 1e6:11.1f} {step.predicted * 1e6:12.1f} {step.ratio:5.2f}"
        remark = "  MISPRICED" if step.mispriced else ""
        print(f"  {times}  {step.step}: {step.kernel} ({step.reason or step.fused}){remark}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", help="a Python file that defines MODELS")
    parser.add_argument("names", nargs="*", help="the models to time; by default all")
    parser.add_argument("--all", action="store_true", help="list the small steps too")
    arguments = parser.parse_args()
    models = runpy.run_path(arguments.file)["MODELS"]
    if unknown := [name for name in arguments.names if name not in models]:
        parser.error(f"{arguments.file} has no model {unknown[0]!r}; it has {', '.join(models)}")
    torch.set_num_threads(perflab.get_num_threads())
    mispriced = 0
    for name in arguments.names or models:
        build, shape = models[name]
        steps = priced_steps(build(), shape)
        report(name, steps, arguments.all)
        mispriced += steps.mispriced.sum()
    print(f"{mispriced} large step(s) mispriced by more than a factor of {MAX_FACTOR:g}")
    return int(mispriced > 0)


if __name__ == "__main__":
    sys.exit(main())
