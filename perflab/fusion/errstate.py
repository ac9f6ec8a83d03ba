"""Whether NumPy would act on a floating-point error here. A compiled loop cannot, so it must not run then."""

import numpy as np

# Each `np.errstate` and `np.seterr` sets this to a new object, which is much quicker to compare than `np.geterr()`.
from numpy._core.umath import _extobj_contextvar

error_state = _extobj_contextvar.get


class Latest:
    """The last state that was found only to ignore errors, or to warn of them."""

    harmless: object = None


def raises_on_errors() -> bool:
    if error_state() is Latest.harmless:
        return False
    if {*np.geterr().values()} <= {"ignore", "warn"}:
        Latest.harmless = error_state()
        return False
    return True
