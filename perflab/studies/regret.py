"""Judges ways of choosing a kernel by regret: the chosen kernel's time over the fastest kernel's."""

from collections.abc import Collection

import numpy as np
import pandas as pd

# What one might write by hand: the most specialised technique that can run the layer.
FIXED_RULE = "depthwise_generic", "gemm_1x1", "winograd_f4", "gemm_im2col"


def fixed_rule(eligible: Collection[str]) -> str:
    return next(name for name in FIXED_RULE if name in eligible)


def regrets(results: pd.DataFrame) -> pd.DataFrame:
    """A row for each layer and policy, with the kernel that the policy picks, its time and its regret."""
    ours = results[~results.peer]
    seconds = ours.pivot(index="layer", columns="contender", values="seconds").reindex(ours.layer.unique())
    counts = ours.groupby("layer")["count"].first()
    single = seconds.dropna(axis=1).mul(counts, axis=0).sum().idxmin()
    chosen = ours[ours.chosen].set_index("layer").contender
    rows = []
    for layer, times in seconds.iterrows():
        picks = {
            "cost model": chosen[layer],
            "fixed rule": fixed_rule(times.dropna().index),
            "best single kernel": single,
        }
        for policy, kernel in picks.items():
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
