"""perflab: readable kernels, chosen by predicted cost."""

from perflab.api.conv import Conv2d, conv2d
from perflab.api.explain import explain
from perflab.api.fuse import fuse, fusion_disabled
from perflab.api.planner import get_num_threads, set_num_threads
from perflab.api.upsample import upsample_trilinear, upsample_trilinear_backward
from perflab.bench.bound_records import load_bounds
from perflab.bench.records import load_results
from perflab.core.errors import (
    ArgumentKindError,
    CalibrationWarning,
    CompileError,
    FusionError,
    GpuUnavailableError,
    InputError,
    ScheduleError,
    SkippedLayerWarning,
    WorkloadError,
    WrongAnswerError,
)
from perflab.core.version import VERSION as __version__
from perflab.dispatch.plan import Candidate, Plan
from perflab.studies.bounds import launch_bounds
from perflab.studies.calibration import calibrate
from perflab.studies.comparison import compare
from perflab.studies.registration import register, unregister
from perflab.studies.sweeps import benchmark
from perflab.workloads.workload import load_workload

__all__ = [
    "ArgumentKindError",
    "CalibrationWarning",
    "Candidate",
    "CompileError",
    "Conv2d",
    "FusionError",
    "GpuUnavailableError",
    "InputError",
    "Plan",
    "ScheduleError",
    "SkippedLayerWarning",
    "WorkloadError",
    "WrongAnswerError",
    "__version__",
    "benchmark",
    "calibrate",
    "compare",
    "conv2d",
    "explain",
    "fuse",
    "fusion_disabled",
    "get_num_threads",
    "launch_bounds",
    "load_bounds",
    "load_results",
    "load_workload",
    "register",
    "set_num_threads",
    "unregister",
    "upsample_trilinear",
    "upsample_trilinear_backward",
]


def __getattr__(name: str) -> object:
    """`perflab.torch` is imported on first use, because it loads PyTorch."""
    if name == "torch":
        import perflab.torch

        return perflab.torch
    raise AttributeError(f"module 'perflab' has no attribute {name!r}")
