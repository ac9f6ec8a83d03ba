"""Judges ways of choosing a kernel by regret: the chosen kernel's time over the fastest kernel's."""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd


def regrets(results: pd.DataFrame, fixed_rule: Sequence[str] = ()) -> pd.DataFrame:
    """A row for each layer and policy, with the kernel that the policy picks, its time and its regret.

    A `fixed_rule` picks the first of its kernels that can run the layer.
    """
    ours = results[~results.peer]
    seconds = ours.pivot(index="layer", columns="contender", values="seconds").reindex(ours.layer.unique())
    counts = ours.groupby("layer")["count"].first()
    single = seconds.dropna(axis=1).mul(counts, axis=0).sum().idxmin()
    chosen = ours[ours.chosen].set_index("layer").contender
    rows = []
    for layer, times in seconds.iterrows():
        by_rule = [("fixed rule", name) for name in fixed_rule if name in times.dropna()][:1]
        for policy, kernel in [("cost model", chosen[layer]), *by_rule, ("best single kernel", single)]:
            time = times[kernel]
            rows.append((layer, counts[layer], policy, kernel, time, time / times.min()))
    return pd.DataFrame(rows, columns=["layer", "count", "policy", "kernel", "seconds", "regret"])


def geometric_mean(values: Collection[float]) -> float:
    return float(np.exp(np.log(np.asarray(values, float)).mean()))


def network_seconds(results: pd.DataFrame) -> dict[str, float]:
    """Each layer's time times its count, summed: for perflab's choices, and for each peer that ran them all."""
    totals = {}
    for name, rows in [("perflab", results[results.chosen]), *results[results.peer].groupby("contender")]:
        if len(rows) == results.chosen.sum():
            totals[name] = float((rows.seconds * rows["count"]).sum())
    return totals
