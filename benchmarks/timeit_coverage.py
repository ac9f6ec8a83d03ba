"""`python -m benchmarks.timeit_coverage [CASE ...]`: how often the interval holds 1 for two copies of a function."""

import sys

import numpy as np

import perflab

TRIALS = 60
rng = np.random.default_rng(0)
# Each trial compiles both copies afresh, and has arguments of its own.
CASES = {
    "add": ("lambda a, b: a + b", lambda: (1, 2)),
    "sum": ("lambda x: x.sum()", lambda: (rng.random(1000),)),
    "sort": ("lambda x: x.sort()", lambda: (rng.random(10_000),)),
    "exp": ("lambda x: np.exp(x)", lambda: (rng.random(1_000_000),)),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        source, arguments = CASES[name]
        rows = [perflab.timeit([eval(source), eval(source)], *arguments()).results.iloc[1] for _ in range(TRIALS)]
        held = sum(row.speedup_low <= 1 <= row.speedup_high for row in rows)
        reach = np.median([row.speedup_high / row.speedup - 1 for row in rows])
        seconds = np.median([row.seconds for row in rows])
        print(f"{name}, {seconds * 1e6:,.2f} us: {held} of {TRIALS} held 1, typically ±{reach:.1%}", flush=True)
