"""What a notebook's kernel hands to `perflab run`: the samples that the notebook's own calls took."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from perflab.measure.records import Measurement, append_measurements

# `perflab run` sets this in its kernels, to the file that collects the run's samples.
SAMPLES_FILE = "PERFLAB_REPORT_SAMPLES"


def is_in_report() -> bool:
    return SAMPLES_FILE in os.environ


def report_samples(measurements: Iterable[Measurement]) -> None:
    """A public call that measures ends with this. Where perflab itself made that call, the samples are only a step."""
    caller = sys._getframe(2).f_globals.get("__name__", "")
    if is_in_report() and not caller.startswith("perflab."):
        append_measurements(Path(os.environ[SAMPLES_FILE]), measurements)
