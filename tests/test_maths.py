"""`perflab.maths` in a user's own loop."""

import re

import numba
import numpy as np
import pytest

import perflab

NAMES = "exp", "log", "tanh", "erf", "sin", "cos"


def values(dtype):
    rng = np.random.default_rng(0)
    anywhere = np.frombuffer(rng.bytes(2000 * np.dtype(dtype).itemsize), dtype)
    return np.concatenate([anywhere, rng.normal(0, 5, 2000), [0, -0.0, np.inf, -np.inf, np.nan, 1e30]], dtype=dtype)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [*((name, np.float32) for name in NAMES), ("log", np.float64)])
def test_within_4_ulp_and_vectorised(name, dtype):
    function = getattr(perflab.maths, name)

    # These flags would ruin the argument's reduction if they reached it.
    @numba.njit(fastmath={"reassoc", "nsz", "arcp", "contract"})
    def loop(x, out):
        for i in range(len(x)):
            out[i] = function(x[i])

    x = values(dtype)
    got, alone = np.empty_like(x), np.empty_like(x)
    loop(x, got)
    for at in range(len(x)):
        loop(x[at : at + 1], alone[at : at + 1])
    np.testing.assert_array_equal(alone, got)
    with np.errstate(all="ignore"):
        exact = function(x.astype(np.float64)).astype(dtype)
    is_finite = np.isfinite(exact)
    np.testing.assert_array_equal(got[~is_finite], exact[~is_finite])
    np.testing.assert_array_max_ulp(got[is_finite], exact[is_finite], 4)
    assert re.search(rf"call .*<\d+ x \w+> @perflab_{name}", loop.inspect_llvm(loop.signatures[0]))


@pytest.mark.slow
def test_integers_and_arrays():
    x = np.linspace(1, 2, 12, dtype=np.float32).reshape(3, 4).T
    whole, array = numba.njit(lambda x: (perflab.maths.log(3), perflab.maths.log(x)))(x)
    assert whole == pytest.approx(np.log(3), rel=1e-15) and array.dtype == np.float32
    np.testing.assert_allclose(array, np.log(x), rtol=1e-6)


def test_outside_numba_it_is_numpys():
    assert perflab.maths.exp(np.float32(1)) == np.exp(np.float32(1))
    assert perflab.maths.sin(np.int8(1)) == np.sin(1.0)
    with pytest.raises(TypeError):
        perflab.maths.exp(1j)
