"""`python -m benchmarks.gpu_summary FOLDER`: writes summary.txt, with a table of each of the GPU check's records."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from benchmarks import gpu_tests
from benchmarks.gpu_record import BOUNDS_FILE
from perflab.cudalab.tables import load_bounds
from perflab.measure.records import as_table, latest_run, read_measurements

MAX_LISTED_TESTS = 25


def summary(folder: Path) -> Iterator[str]:
    """Of each record that is there, however much of it."""
    if (notice := folder / "REHEARSAL.txt").exists():
        yield notice.read_text().strip()
    if outcomes := gpu_tests.outcomes(folder):
        yield _tests(outcomes)
    if (scaling := folder / "scaling.csv").exists():
        yield f"{scaling.name}\n{_by_threads(scaling)}"
    for path in sorted(folder.glob("*.jsonl")):
        yield f"{path.name}\n{_before_and_after(path) if path.name == BOUNDS_FILE else _against_peers(path)}"


def _tests(outcomes: dict[str, str]) -> str:
    counts = ", ".join(f"{count} {outcome}" for outcome, count in Counter(outcomes.values()).most_common())
    kinds = "failed", gpu_tests.STARTED, "skipped"
    listed = [f"{kind}: {test}" for kind in kinds for test, outcome in outcomes.items() if outcome == kind]
    return "\n".join([f"{gpu_tests.OUTCOMES}: {counts}", *listed[:MAX_LISTED_TESTS]])


def _by_threads(path: Path) -> str:
    table = pd.read_csv(path).pivot_table(["perflab_ms", "torch_ms"], "case", "threads", sort=False)
    return str(table.to_string(float_format="%.3g"))


def _against_peers(path: Path) -> str:
    """Our fastest kernel on each layer. The peer of a conv is cuDNN, through torch."""
    if not (run := latest_run(read_measurements(path))):
        return "nothing was measured"
    table = as_table(run).sort_values("seconds").set_index("layer")
    ours, peers = (table[table.peer == is_peer].groupby(level=0).head(1) for is_peer in (False, True))
    copying = ours.least_bytes / ours.limits.map(lambda limits: limits["memory_bandwidth"])
    columns = {
        "fastest": ours.contender,
        "us": ours.seconds * 1e6,
        "chosen, us": table[table.chosen].seconds * 1e6,
        "peer": peers.contender,
        "lead": peers.seconds / ours.seconds,
        "of copy bandwidth": copying / ours.seconds,
    }
    in_order = [layer for layer in dict.fromkeys(m.layer for m in run) if layer in ours.index]
    return str(ours[[]].assign(**columns).loc[in_order].round(2).to_string(na_rep="-"))


def _before_and_after(path: Path) -> str:
    table = load_bounds(path)
    table = table.assign(offsets=table.defines.str.rpartition("OFFSET=")[2], us=table.seconds * 1e6)
    before, after = (table[table[column]].set_index(["kernel", "offsets"]) for column in ("as_written", "recommended"))
    columns = {"written": before.bound, "before, us": before.us, "advised": after.bound, "after, us": after.us}
    return str(after[[]].assign(**columns).round(1).to_string(na_rep="-"))


def main(arguments: Sequence[str]) -> None:
    folder = Path(*arguments)
    with (folder / "summary.txt").open("w") as file:
        for table in summary(folder):
            print(table, end="\n\n", file=file, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
