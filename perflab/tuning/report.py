"""From a tuning's findings to its model, its results, and its scores on sizes that the fit did not see."""

from __future__ import annotations

import html
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Any

from perflab.core.kernel import plain_name
from perflab.dispatch.choice import Model, prices
from perflab.dispatch.tunings import Tuned
from perflab.figures.tables import listed
from perflab.measure.paired import CONFIDENCE
from perflab.measure.records import Measurement, library_versions
from perflab.runtime.state import get_num_threads
from perflab.tuning.findings import Findings, Trial
from perflab.tuning.fitting import fit_models
from perflab.tuning.regions import checked_regions
from perflab.tuning.scores import ENOUGH_SIZES, Scores, regret, speedup
from perflab.tuning.sizes import spelled
from perflab.tuning.subjects import Layers, Subject

if TYPE_CHECKING:
    import plotly.graph_objects as go

HOLD_OUT_ONE_IN = 4
# The summary names at most so many of the chosen candidates.
MAX_NAMED = 6


class Tuning(Scores):
    """What `tune` found. Printing it gives the summary.

    Attributes:
        speedup, speedup_interval: How many times faster the chosen candidate is than the `baseline` at a typical size:
            a trimmed geometric mean over the held-out sizes, and its 95% interval. With under four of those it is over
            all sizes, and with under four sizes over the rounds.
        regret: The geometric mean, over the held-out sizes, of the chosen candidate's time over the fastest one's.
        best_single, single_regret: The best candidate to run always, and its regret.
        failures: The reason for each candidate that is never chosen.
        results: The samples, as `load_results` gives them.

    Example:
        tuning = softmax.tune()
        tuning.speedup, tuning.results.groupby("contender").seconds.min()
    """

    def times(self, size: str | None = None) -> go.Figure:
        """Time against the named `size`, with the others at their middle, and the crossovers.

        Example:
            tuning.times("rows").write_html("times.html")
        """
        return _figures().times(self, size)

    def winners(self, x: str | None = None, y: str | None = None) -> go.Figure:
        """The fastest candidate over the two sizes named `x` and `y`. With only one size, this is `times`.

        Example:
            tuning.winners("rows", "columns")
        """
        return _figures().winners(self, x, y)

    def effect(self, parameter: str | None = None) -> go.Figure:
        """What the value of the named `parameter` does to the time.

        Example:
            tuning.effect("block")
        """
        return _figures().effect(self, parameter)

    def predictions(self) -> go.Figure:
        """Predicted against measured time, on the held-out sizes.

        Example:
            tuning.predictions().show()
        """
        return _figures().predictions(self)

    def summary(self) -> list[str]:
        """The sentences that printing it gives.

        Example:
            print(" ".join(tuning.summary()))
        """
        wins = Counter(m.contender for m in self.measurements if m.chosen)
        shares = [f"{name} at {count / wins.total():.0%}" for name, count in wins.most_common(MAX_NAMED)]
        if others := len(wins) - len(shares):
            shares.append(f"{others} others at the rest")
        sizes = len({m.layer for m in self.measurements})
        low, high = self.speedup_interval
        interval = f"{CONFIDENCE:.0%} interval: {low:.2f} to {high:.2f}"
        lines = [
            f"{self.name} was tuned on {sizes} sizes, and chooses {listed(shares)} of them.",
            f"At a typical size it is {self.speedup:.2f} times as fast as {self.baseline} "
            f"({interval if high < math.inf else 'too few samples for an interval'}).",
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


def _figures() -> ModuleType:
    """Importing plotly is slow."""
    from perflab.tuning import figures

    return figures


def conclude(
    subject: Subject, findings: Findings, code: Mapping[str, str], labels: Mapping[str, Any] | None
) -> tuple[Tuned, Tuning]:
    """The model is scored on sizes that it was fitted without, and is then fitted again on all of them."""
    tried = dict.fromkeys(name for trial in findings.trials for name in (*trial.work, *trial.rejected))
    names = [name for name in tried if name not in findings.failures]
    trials = _merged(findings.trials, names)
    held_out = _held_out(subject, list(trials))
    blind = fit_models([trial for size, trial in trials.items() if size not in held_out], names) if held_out else {}
    models = fit_models(list(trials.values()), names, len(trials) >= subject.sizes.count)
    predicted = {size: _predicted(blind if size in held_out else models, trial) for size, trial in trials.items()}
    chosen = {
        size: min(times, key=times.__getitem__, default=trials[size].baseline) for size, times in predicted.items()
    }

    singles = {name: regret([(trials[size], name) for size in held_out or trials]) for name in names}
    best_single = min(singles, key=singles.__getitem__)
    scored = held_out if len(held_out) >= ENOUGH_SIZES else trials
    estimate, low, high = speedup(findings.trials, {size: chosen[size] for size in scored})
    machines = " and ".join(sorted({trial.machine["name"] for trial in trials.values()}))
    measurements = [
        Measurement(
            run=findings.journal.run,
            workload=subject.name,
            layers=len(trials),
            layer=size,
            operation=subject.name,
            problem=trial.problem,
            problem_fields=trial.point,
            contenders=len(trial.rounds),
            contender=name,
            parameters=trial.parameters.get(name),
            chosen=name == chosen[size],
            held_out=size in held_out,
            predicted_seconds=predicted[size].get(name),
            relative_error=trial.errors[name],
            compile_seconds=max(trial.first_seconds[name] - trial.times[name], 0.0),
            rounds=rounds,
            threads=get_num_threads(),
            host=trial.host,
            machine=trial.machine,
            versions=library_versions(),
            source_hash=code.get(name) or code[plain_name(name)],
            labels=labels,
        )
        for size, trial in trials.items()
        for name, rounds in trial.rounds.items()
    ]
    tuning = Tuning(
        name=subject.name,
        baseline="the untuned choice" if isinstance(subject, Layers) else "the reference",
        speedup=estimate,
        speedup_interval=(low, high),
        regret=regret([(trials[size], chosen[size]) for size in held_out]),
        best_single=best_single,
        single_regret=singles[best_single],
        failures=dict(findings.failures),
        notes=tuple(_notes(trials, names, findings)),
        measured_on=f"measured on {machines}",
        sizes=subject.sizes,
        measurements=measurements,
    )
    tuned = Tuned(
        measured_on=machines,
        code=code,
        failures=findings.failures,
        models=models,
        checked=checked_regions(findings.trials, names),
        loaded=findings.loaded,
        returns_none=[kind for kind in models if all(t.returns_none for t in findings.trials if t.kind == kind)],
    )
    return tuned, tuning


def _held_out(subject: Subject, sizes: Sequence[str]) -> list[str]:
    """A layer's model says nothing of any other layer, so none of those is held out."""
    if isinstance(subject, Layers):
        return []
    planned = {spelled(point) for point in (*subject.sizes.awkward(), *subject.sizes.ladders())}
    scattered = [size for size in sizes if size not in planned]
    return list(scattered if len(scattered) >= 2 * HOLD_OUT_ONE_IN else sizes)[1::HOLD_OUT_ONE_IN]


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


def _notes(trials: Mapping[str, Trial], names: Sequence[str], findings: Findings) -> list[str]:
    notes = []
    for name in names:
        if all(name in trial.rejected for trial in trials.values()):
            notes.append(f"{name} ran on no size: {next(iter(trials.values())).rejected[name]}.")
        elif dropped := sum(name not in trial.rounds and name in trial.estimates for trial in trials.values()):
            notes.append(f"{name} was too slow to be worth running at {dropped} size(s).")
    if missed := [size for size in map(spelled, findings.sizes.awkward()) if size not in {*trials, *findings.absent}]:
        notes.append(f"There was no time for {len(missed)} of the sizes that it tries first, such as {missed[-1]}.")
    return notes
