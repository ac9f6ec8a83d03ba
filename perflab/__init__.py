"""perflab: readable kernels, chosen by predicted cost."""

from perflab.api.conv import Conv2d, conv2d
from perflab.api.explain import explain
from perflab.api.planner import get_num_threads, set_num_threads
from perflab.api.upsample import upsample_trilinear, upsample_trilinear_backward
from perflab.bench.records import load_results
from perflab.core.errors import CalibrationWarning
from perflab.core.version import VERSION as __version__
from perflab.dispatch.plan import Candidate, Plan
from perflab.studies.calibration import calibrate

__all__ = [
    "CalibrationWarning",
    "Candidate",
    "Conv2d",
    "Plan",
    "__version__",
    "calibrate",
    "conv2d",
    "explain",
    "get_num_threads",
    "load_results",
    "set_num_threads",
    "upsample_trilinear",
    "upsample_trilinear_backward",
]
