"""From a tuning's findings to its model, its results, and its regret on sizes that the fit did not see."""

from __future__ import annotations

import html
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from perflab.dispatch.choice import Model, prices
from perflab.measure.records import Measurement, as_table, library_versions
from perflab.runtime.foreign import label
from perflab.runtime.state import get_num_threads
from perflab.tuning.findings import Findings, Trial
from perflab.tuning.fitting import fit_models
from perflab.tuning.problem import REFERENCE
from perflab.tuning.regions import checked_regions
from perflab.tuning.rig import Subject
from perflab.tuning.sizes import Sizes, spelled
from perflab.tuning.store import Tuned

if TYPE_CHECKING:
    import pandas as pd
    import plotly.graph_objects as go

HOLD_OUT_ONE_IN = 4


@dataclass(frozen=True, eq=False, repr=False)
class Tuning:
    """A regret is the geometric mean, over the held-out sizes, of a choice's time over the fastest candidate's.

    `regret` is the model's, and `single_regret` that of always running `best_single`. `failures` are never chosen.
    """

    name: str
    regret: float
    best_single: str
    single_regret: float
    failures: dict[str, str]
    notes: tuple[str, ...]
    measured_on: str
    sizes: Sizes
    measurements: Sequence[Measurement]

    @cached_property
    def results(self) -> pd.DataFrame:
        """As `load_results` gives them, with a column for each size and each parameter."""
        return as_table(self.measurements)

    def times(self, size: str | None = None) -> go.Figure:
        """Time against one size, with the others at their middle, and the crossovers."""
        return _figures().times(self, size)

    def winners(self, x: str | None = None, y: str | None = None) -> go.Figure:
        """The fastest candidate over two sizes. With only one, this is `times`."""
        return _figures().winners(self, x, y)

    def effect(self, parameter: str | None = None) -> go.Figure:
        """What a parameter's value does to the time."""
        return _figures().effect(self, parameter)

    def predictions(self) -> go.Figure:
        """Predicted against measured time, on the held-out sizes."""
        return _figures().predictions(self)

    def summary(self) -> list[str]:
        chosen = [m for m in self.measurements if m.chosen]
        wins = {name: sum(m.contender == name for m in chosen) for name in dict.fromkeys(m.contender for m in chosen)}
        shares = ", ".join(f"{name} at {wins[name] / len(chosen):.0%}" for name in sorted(wins, key=lambda n: -wins[n]))
        lines = [
            f"{self.name} was tuned on {len({m.layer for m in self.measurements})} sizes, and chooses {shares} of them."
        ]
        if held_out := len({m.layer for m in self.measurements if m.held_out}):
            lines.append(
                f"On {held_out} held-out sizes its regret is {self.regret:.3f}, "
                f"against {self.single_regret:.3f} for always running {self.best_single}."
            )
        return [*lines, *(f"Never chosen: {reason}." for reason in self.failures.values()), *self.notes]

    def __repr__(self) -> str:
        return "\n".join([*self.summary(), f"Times {self.measured_on}."])

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(repr(self)).replace(chr(10), '<br>')}</p>"


def _figures() -> Any:
    """Importing plotly is slow."""
    from perflab.tuning import figures

    return figures


def conclude(
    subject: Subject, findings: Findings, code: Mapping[str, str], labels: Mapping[str, Any] | None
) -> tuple[Tuned, Tuning]:
    """The model is scored on sizes that it was fitted without, and is then fitted again on all of them."""
    names = [variant.name for variant in subject.variants if variant.name not in findings.failures]
    trials = _merged(findings.trials, names)
    planned = {spelled(point) for point in (*subject.sizes.awkward(), *subject.sizes.ladders())}
    scattered = [name for name in trials if name not in planned]
    held_out = set((scattered if len(scattered) >= 2 * HOLD_OUT_ONE_IN else list(trials))[1::HOLD_OUT_ONE_IN])
    seen = [trial for name, trial in trials.items() if name not in held_out]
    blind = fit_models(seen, names)
    models = fit_models(list(trials.values()), names, len(trials) >= subject.sizes.count)
    predicted = {name: _predicted(blind if name in held_out else models, trial) for name, trial in trials.items()}
    chosen = {name: min(times, key=times.__getitem__, default=REFERENCE) for name, times in predicted.items()}

    tested = [name for name in trials if name in held_out]
    singles = {name: _regret([(trials[size], name) for size in tested or trials]) for name in names}
    best_single = min(singles, key=singles.__getitem__)
    machines = " and ".join(sorted({trial.machine["name"] for trial in trials.values()}))
    parameters = {
        variant.name: {key: label(v) for key, v in variant.parameters.items()} for variant in subject.variants
    }
    measurements = [
        Measurement(
            run=findings.journal.run, workload=subject.name, layers=len(trials), layer=size, operation=subject.name,
            problem=trial.problem, problem_fields=trial.point, contenders=len(trial.rounds), contender=name,
            parameters=parameters[name], chosen=name == chosen[size], held_out=size in held_out,
            predicted_seconds=predicted[size].get(name), relative_error=trial.errors[name],
            compile_seconds=max(trial.first_seconds[name] - trial.times[name], 0.0), rounds=rounds,
            threads=get_num_threads(), host=trial.host, machine=trial.machine, versions=library_versions(),
            source_hash=code[name], labels=labels,
        )
        for size, trial in trials.items()
        for name, rounds in trial.rounds.items()
    ]  # fmt: skip
    tuning = Tuning(
        subject.name, _regret([(trials[size], chosen[size]) for size in tested]), best_single, singles[best_single],
        dict(findings.failures), tuple(_notes(trials, names, findings)), f"measured on {machines}", subject.sizes,
        measurements,
    )  # fmt: skip
    checked = checked_regions(findings.trials, names)
    return Tuned(machines, code, findings.failures, models, checked, loaded=findings.loaded), tuning


def _merged(trials: Sequence[Trial], names: Sequence[str]) -> dict[str, Trial]:
    """One for each size, with the rounds of all its passes, and with nothing of the candidates that failed."""
    merged: dict[str, Trial] = {}
    for trial in trials:
        earlier = merged.get(spelled(trial.point), replace(trial, rounds={}))
        rounds = {name: earlier.rounds.get(name, []) + trial.rounds.get(name, []) for name in names}
        merged[spelled(trial.point)] = replace(
            trial,
            rounds={name: each for name, each in rounds.items() if each},
            work={name: work for name, work in trial.work.items() if name in names},
            errors=trial.errors | earlier.errors,
            first_seconds=trial.first_seconds | earlier.first_seconds,
        )
    return merged


def _predicted(models: Mapping[str, Model], trial: Trial) -> dict[str, float]:
    priced = prices(models[trial.kind], trial.numbers, trial.work) if trial.kind in models else {}
    return {name: sum(terms.values()) for name, terms in priced.items()}


def _regret(choices: Sequence[tuple[Trial, str]]) -> float:
    """Where a candidate rejects a size, the reference runs in its place."""
    ratios = [(t.estimates | t.times).get(name, t.times[REFERENCE]) / min(t.times.values()) for t, name in choices]
    return statistics.geometric_mean(ratios) if ratios else math.nan


def _notes(trials: Mapping[str, Trial], names: Sequence[str], findings: Findings) -> list[str]:
    notes = []
    for name in names:
        if all(name in trial.rejected for trial in trials.values()):
            notes.append(f"{name} ran on no size: {next(iter(trials.values())).rejected[name]}.")
        elif dropped := sum(name not in trial.rounds and name in trial.estimates for trial in trials.values()):
            notes.append(f"{name} was too slow to be worth running at {dropped} size(s).")
    if missed := [size for size in map(spelled, findings.sizes.awkward()) if size not in {*trials, *findings.absent}]:
        notes.append(f"There was no time for {len(missed)} of the sizes that `check` tries, such as {missed[-1]}.")
    return notes
