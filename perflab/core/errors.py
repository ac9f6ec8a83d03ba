"""The errors and warnings that perflab raises on purpose."""


class ArgumentKindError(TypeError, ValueError):
    """An option of the wrong kind, such as a size of 2.5. Callers may catch it either way."""


class ScheduleError(ValueError):
    """A loop nest or schedule that cannot be run."""


class FusionError(ValueError):
    """A function fused with `strict=True` would have fallen back to NumPy."""


class GpuUnavailableError(ValueError):
    """A call needs a GPU, and CuPy, the driver or the device is missing or broken."""


class CompileError(ValueError):
    """CUDA source that does not compile. The message is the compiler's."""


class WorkloadError(ValueError):
    """A workload that cannot be found or read."""


class WrongAnswerError(RuntimeError):
    """A contender disagreed with the reference, so it was not timed or registered."""


class SkippedLayerWarning(UserWarning):
    """A model has layers that a workload cannot represent."""


class CalibrationWarning(UserWarning):
    """A stored calibration was set aside, or a new one could not be stored."""
