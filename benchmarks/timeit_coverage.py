"""`python -m benchmarks.timeit_coverage [TRIALS]`: how often the interval holds 1 for two copies of a function."""

import argparse

import numpy as np

import perflab

rng = np.random.default_rng(0)
# Each trial compiles both copies afresh, and has arguments of its own.
CASES = {
    "a + b on integers": ("lambda a, b: a + b", lambda: (1, 2)),
    "sum of 1,000 floats": ("lambda x: x.sum()", lambda: (rng.random(1000),)),
    "sort of 10,000 in place": ("lambda x: x.sort()", lambda: (rng.random(10_000),)),
    "exp of 1,000,000": ("lambda x: np.exp(x)", lambda: (rng.random(1_000_000),)),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", type=int, nargs="?", default=100)
    trials = parser.parse_args().trials
    for name, (source, arguments) in CASES.items():
        rows = [perflab.timeit([eval(source), eval(source)], *arguments()).results.iloc[1] for _ in range(trials)]
        held = sum(row.speedup_low <= 1 <= row.speedup_high for row in rows)
        reach = np.median([row.speedup_high / row.speedup - 1 for row in rows])
        seconds = np.median([row.seconds for row in rows])
        print(f"{name}, {seconds * 1e6:,.2f} us: {held} of {trials} held 1, typically ±{reach:.1%}", flush=True)
