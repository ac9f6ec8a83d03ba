"""The public call, and the checks of its arguments."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from perflab.core.errors import ArgumentKindError, InputError
from perflab.diagnosis.displays import Diagnosis
from perflab.measure.timing import EFFORTS


def diagnose(
    function: Callable[..., Any],
    /,
    *arguments: object,
    flops: float | None = None,
    bytes: float | None = None,
    effort: str = "standard",
    timeout: float = 20.0,
    progress: bool = True,
) -> Diagnosis:
    """Say why a function is slow and how far it is from this machine's limit, and measure each remedy.

    The function runs in another process, on copies of the arguments.

    Args:
        function: A `numba.njit` function, or a plain Python or NumPy one.
        *arguments: What to call it with. Give them the sizes and the layouts that matter to you.
        flops: The operations in one call, in place of perflab's count.
        bytes: The least memory that one call must read and write, in place of perflab's count.
        effort: "quick", "standard" or "thorough". More rounds of timing can confirm smaller gains.
        timeout: The seconds after which a call is taken to hang. Compiling does not count.
        progress: False prints nothing.

    Returns:
        A `Diagnosis`, which shows as a report, and has `.findings`, `.loops` and `.faster`.

    Raises:
        InputError: The function does not compile, raises, crashes or hangs.

    Example:
        >>> import numba
        >>> @numba.njit
        ... def total(x):
        ...     result = 0.0
        ...     for value in x:
        ...         result += value
        ...     return result
        >>> report = perflab.diagnose(total, np.ones(10_000), progress=False)
        >>> report.loops[0].lanes, report.faster(np.ones(3))
        (1, 3.0)
    """
    # Numba's compiler passes take a while to import, and most programs never need them.
    from perflab.diagnosis.examination import examine

    if not callable(function):
        raise ArgumentKindError(
            f"diagnose takes a function, got {function!r:.60}. Write diagnose(f, x), and not diagnose(f(x))"
        )
    if not (isinstance(effort, str) and effort in EFFORTS):
        raise InputError(f"effort must be one of {', '.join(EFFORTS)}, got {effort!r}")
    for name, count in {"flops": flops, "bytes": bytes}.items():
        if count is not None and not (isinstance(count, Real) and 0 <= count < math.inf):
            raise InputError(f"{name} must be a number that is not negative, got {count!r}")
    if not (isinstance(timeout, Real) and 0 < timeout < 1e6):
        raise InputError(f"timeout must be a positive number of seconds, under a million, got {timeout!r}")
    return examine(function, arguments, flops, bytes, effort, float(timeout), progress)
