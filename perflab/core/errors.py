"""The errors and warnings that perflab raises on purpose."""

import contextlib
import site
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path


class _OneMessage(Exception):
    def _render_traceback_(self) -> list[str]:
        """What IPython shows: the message, and the user's own line. The frames inside perflab would only bury them."""
        lines = [f"{type(self).__name__}: {self}", *getattr(self, "__notes__", ())]
        line = _users_line(self.__cause__) or _users_line(self)
        return [*lines, f"  in: {line}"] if line else lines


def _users_line(error: BaseException | None) -> str | None:
    """The last line of the traceback that is not perflab's, Python's own or an installed library's."""
    installed = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    folders = str(Path(__file__).parents[1]), *installed
    frames = traceback.extract_tb(error.__traceback__) if error else []
    own = [frame.line for frame in frames if not any(map(Path(frame.filename).is_relative_to, folders))]
    return next(filter(None, reversed(own)), None)


class InputError(_OneMessage, ValueError):
    """An argument, a file or a setting is at fault, and the message says how. Any other ValueError is our bug."""


@contextlib.contextmanager
def as_input_error(failure: str) -> Iterator[None]:
    """Whatever a user's own code raises inside this becomes one message, which opens with `failure`."""
    try:
        yield
    except (_OneMessage, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        first_line = str(error).strip().partition("\n")[0]
        raise InputError(f"{failure}. {type(error).__name__}: {first_line}") from error


class ArgumentKindError(TypeError, InputError):
    """An option of the wrong kind, such as a size of 2.5. Callers may catch it either way."""


class MissingFileError(InputError, FileNotFoundError):
    """A file that the user named is not there. Callers may catch it either way."""


class ScheduleError(InputError):
    """A loop nest or schedule that cannot be run."""


class FusionError(InputError):
    """A function fused with `strict=True` would have fallen back to NumPy."""


class GpuUnavailableError(InputError):
    """A call needs a GPU, and CuPy, the driver or the device is missing or broken."""


class CompileError(InputError):
    """CUDA source that does not compile. The message is the compiler's."""


class WorkloadError(InputError):
    """A workload that cannot be found or read."""


class WrongAnswerError(_OneMessage, RuntimeError):
    """A contender disagreed with the reference, so it was not timed or registered."""


class BusyHostWarning(UserWarning):
    """Other work had a share of the cores while a calibration or the machine's peak was measured."""


class SkippedLayerWarning(UserWarning):
    """A model has layers that a workload cannot represent, or a table has numbers that were not read."""


class CalibrationWarning(UserWarning):
    """A stored calibration was set aside in whole or in part, or a new one could not be stored."""


class TuningWarning(UserWarning):
    """A tuning does not cover a call or a candidate, or could not be read or stored."""
