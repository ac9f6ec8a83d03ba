"""`python -m benchmarks.diagnose_figures [slow | good | KERNEL ...]`: what `diagnose` finds, and whether it is so.

Each row has the seconds that the diagnosis took, and the gain of `faster` as claimed and as timed again here.
"""

import sys
import time

import perflab
from benchmarks.loop_kernels import GOOD, SLOW, marked_causes

ELEMENTS = 60_000

if __name__ == "__main__":
    tables = {"slow": SLOW, "good": GOOD}
    for name in [each for word in sys.argv[1:] or tables for each in tables.get(word, [word])]:
        kernel, make = (SLOW | GOOD)[name]
        arguments, start = make(ELEMENTS), time.perf_counter()
        report = perflab.diagnose(kernel, *arguments, progress=False)
        seconds = time.perf_counter() - start
        timed = perflab.timeit([kernel, report.faster], *arguments).results.speedup.iloc[1]
        gains = ", ".join(f"{each.cause} {each.gain or float('nan'):.1f}" for each in report.findings)
        missed = marked_causes(kernel) - {(each.cause, each.line) for each in report.findings}
        print(
            f"{name}: {seconds:.1f} s, {report.share_of_limit or float('nan'):.0%} of {report.limit}, claimed "
            f"{report.speedup:.2f}, timed {timed:.2f}; {gains or 'no findings'}; missed {missed or 'none'}",
            flush=True,
        )
