"""Text for the terminal."""

from __future__ import annotations

import os
import tempfile
from typing import TYPE_CHECKING

from perflab.backends.cpu.compiler import code_folder
from perflab.backends.cpu.host import host_target, usable_cores
from perflab.backends.cpu.pool import current_target
from perflab.backends.cuda import device
from perflab.backends.cuda.rtc import nvrtc
from perflab.core.errors import CompileError
from perflab.core.target import Target
from perflab.dispatch.rates import Calibration, path_in_use
from perflab.figures.tables import printable
from perflab.measure.limits import level_of, measure_limits
from perflab.measure.records import library_versions
from perflab.runtime import state

if TYPE_CHECKING:
    import pandas as pd

_NAME_WIDTH = 15


def print_results(results: pd.DataFrame) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from perflab.measure.regret import network_seconds

    peers = list(results[results.peer].contender.unique())
    table = Table("layer", "chosen", box=None)
    for heading in ("us", "of limit", "regret", *(f"{peer} us" for peer in peers)):
        table.add_column(heading, justify="right")
    for layer, rows in results.groupby("layer", sort=False):
        chosen, times = rows[rows.chosen].iloc[0], rows.set_index("contender").seconds
        figures = (
            f"{chosen.seconds * 1e6:,.1f}",
            f"{chosen.share_of_limit:.0%}",
            f"{chosen.seconds / rows[~rows.peer].seconds.min():.2f}",
        )
        table.add_row(
            Text(printable(layer)), chosen.contender, *figures, *(f"{times[peer] * 1e6:,.1f}" for peer in peers)
        )
    Console(width=None if os.isatty(1) else 200).print(table)
    totals = ", ".join(f"{name} {seconds * 1e3:.2f} ms" for name, seconds in network_seconds(results).items())
    print(f"All layers, each call timed from Python: {totals}")
    if results.busy.any():
        print("The host was busy, so the limits read too low.")
    elif (results.share_of_limit > 1).any():
        print("A kernel that does fewer products than the limit counts, as Winograd does, can pass 100%.")
    for row in results.drop_duplicates("host").itertuples():
        print(
            f"Measured on {printable(row.host)}, {row.machine['name']}, {row.threads} thread(s): peak "
            f"{row.limits['flops'] / 1e9:.0f} GFLOP/s, memory {row.limits['memory_bandwidth'] / 1e9:.0f} GB/s"
        )


def print_machine() -> None:
    target, own = current_target(), state.own_calibration()
    caches = ", ".join(
        f"L{n} {size >> 10} KiB" for n, size in enumerate((target.l1_bytes, target.l2_bytes, target.l3_bytes), 1)
    )
    counts = ", ".join(map(str, sorted(own.rates))) if own else ""
    facts = {
        "Versions": ", ".join(f"{name} {version}" for name, version in library_versions().items()),
        "CPU": f"{target.name}, {target.registers} registers of {target.vector_bytes * 8} bits",
        "CPU caches": caches,
        "Threads": f"{target.threads}, on {usable_cores()} usable core(s)",
        **_limits(target),
        "Compiled code": f"{code_folder()} ({_code_cache_state()})",
        "Calibration": f"{path_in_use()}, for {counts} thread(s)"
        if counts
        else "none, so default rates are used; run `perflab calibrate`",
        "GPU": _gpu_state(own),
        "NVRTC": _nvrtc_state(),
    }
    for name, fact in facts.items():
        print(f"{name + ':':{_NAME_WIDTH}}{fact}")


def _limits(target: Target) -> dict[str, str]:
    """On one thread, and on all. A cache's bandwidth is that for a working set of about half its size."""
    peaks, bandwidths = [], []
    for each in (host_target(threads) for threads in dict.fromkeys([1, target.threads])):
        limits, threads = measure_limits(each), f"on {each.threads} thread(s)"
        caches = each.l1_bytes * each.threads, each.l2_bytes * each.threads, each.l3_bytes
        sizes = *(size // 2 for size in caches), max(limits.bandwidth)
        levels = {level_of(size, each): limits.bandwidth_at(size) for size in sizes}
        peaks.append(f"{limits.flops / 1e9:.0f} GFLOP/s in float32 {threads}")
        bandwidths.append(", ".join(f"{level} {rate / 1e9:.0f} GB/s" for level, rate in levels.items()) + f" {threads}")
    next_line = "\n" + " " * _NAME_WIDTH
    return {"Peak": next_line.join(peaks), "Bandwidth": next_line.join(bandwidths)}


def _gpu_state(own: Calibration | None) -> str:
    if reason := device.why_unavailable():
        return f"not used: {reason}"
    gpu = device.current().gpu
    calibrated = own and own.gpu and own.gpu.covers(gpu)
    return "; ".join(
        [
            f"{gpu.name}, {gpu.architecture}, {gpu.multiprocessors} multiprocessors, {gpu.memory_bytes >> 20:,} MiB",
            "calibrated" if calibrated else "not calibrated, so host arrays stay on the CPU",
            *["cuBLAS does not load"] * (not gpu.has_cublas),
        ]
    )


def _nvrtc_state() -> str:
    try:
        return nvrtc().version
    except CompileError as error:
        return str(error)


def _code_cache_state() -> str:
    try:
        code_folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=code_folder()).close()
    except OSError as error:
        return f"not writable, so each process compiles afresh: {error.strerror}"
    return f"{len(list(code_folder().glob('*.bin')))} routines"
