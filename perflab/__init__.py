"""perflab: readable kernels, chosen by predicted cost."""

from perflab import maths
from perflab.backends.cuda.device import release_graph_memory
from perflab.core.errors import (
    ArgumentKindError,
    BusyHostWarning,
    CalibrationWarning,
    CompileError,
    FusionError,
    GpuUnavailableError,
    InputError,
    MissingFileError,
    ScheduleError,
    SkippedLayerWarning,
    TuningWarning,
    WorkloadError,
    WrongAnswerError,
)
from perflab.core.version import VERSION as __version__
from perflab.cudalab.baseline import compare
from perflab.cudalab.sweep import launch_bounds
from perflab.cudalab.tables import load_bounds
from perflab.diagnosis.call import diagnose
from perflab.diagnosis.displays import Diagnosis
from perflab.dispatch.plan import Candidate, Plan
from perflab.figures.findings import finding
from perflab.fusion.fuse import fuse
from perflab.fusion.refusals import fusion_disabled
from perflab.measure.calibration import calibrate
from perflab.measure.gate import gate
from perflab.measure.loading import load_results
from perflab.measure.sweeps import benchmark
from perflab.measure.timeit.call import timeit
from perflab.measure.timeit.outcome import Timing
from perflab.ops.conv.op import Conv1d, Conv2d, Conv3d, conv1d, conv2d, conv3d
from perflab.ops.conv.transposed_op import conv_transpose2d, conv_transpose3d
from perflab.ops.upsample.interpolate_op import interpolate, interpolate_argmax
from perflab.ops.upsample.op import upsample_trilinear, upsample_trilinear_backward
from perflab.ops.upsample.zoom_op import resample, zoom
from perflab.runtime.explain import explain
from perflab.runtime.state import get_num_threads, set_num_threads
from perflab.tuning.operation import operation
from perflab.tuning.report import Tuning
from perflab.tuning.shipped import add_tuning_calls, register, unregister
from perflab.workloads.workload import load_workload

add_tuning_calls()

__all__ = [
    "ArgumentKindError",
    "BusyHostWarning",
    "CalibrationWarning",
    "Candidate",
    "CompileError",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "Diagnosis",
    "FusionError",
    "GpuUnavailableError",
    "InputError",
    "MissingFileError",
    "Plan",
    "ScheduleError",
    "SkippedLayerWarning",
    "Timing",
    "Tuning",
    "TuningWarning",
    "WorkloadError",
    "WrongAnswerError",
    "__version__",
    "benchmark",
    "calibrate",
    "compare",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose2d",
    "conv_transpose3d",
    "diagnose",
    "explain",
    "finding",
    "fuse",
    "fusion_disabled",
    "gate",
    "get_num_threads",
    "interpolate",
    "interpolate_argmax",
    "launch_bounds",
    "load_bounds",
    "load_results",
    "load_workload",
    "maths",
    "operation",
    "register",
    "release_graph_memory",
    "resample",
    "set_num_threads",
    "timeit",
    "unregister",
    "upsample_trilinear",
    "upsample_trilinear_backward",
    "zoom",
]


def __getattr__(name: str) -> object:
    """`perflab.torch` is imported on first use, because it loads PyTorch."""
    if name == "torch":
        import perflab.torch

        return perflab.torch
    raise AttributeError(f"module 'perflab' has no attribute {name!r}")
