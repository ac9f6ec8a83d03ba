"""Products of two stacks of matrices, and attention, against their references."""

import math

import numpy as np
import pytest

from perflab.core.errors import InputError
from perflab.core.problem import Spec
from perflab.ops.product.op import attention, attention_reference, product
from perflab.ops.product.problem import AttentionOptions, AttentionProblem
from tests.helpers import guarded, randn

MACHINES = [({}, np.float32), ({"vector_bytes": 32, "registers": 16, "l1_bytes": 8192}, np.float64)]


def lying(array, rng):
    """The same values with the axes in any order in memory, against a guard page at either end."""
    order = rng.permutation(array.ndim)
    return guarded(np.ascontiguousarray(array.transpose(order)), rng.random() < 0.5).transpose(np.argsort(order))


def expected_attention(arrays, options):
    return attention_reference(AttentionProblem.of_arguments(*map(Spec.of, arrays), options), *arrays)


@pytest.mark.slow
@pytest.mark.parametrize(("changes", "dtype"), MACHINES)
def test_products_in_any_order(machine, changes, dtype):
    machine(**changes)
    rng = np.random.default_rng(0)
    for batch, m, n, k in [
        ((2, 3), 19, 67, 261),
        ((2,), 19, 64, 2400),
        ((), 67, 3, 5),
        ((3,), 1, 1, 1),
        ((1,), 530, 64, 7),
    ] * 2:
        left, right = (lying(randn(*batch, *size, dtype=dtype), rng) for size in ((m, k), (k, n)))
        out = lying(np.full((*batch, m, n), np.nan, dtype), rng)
        np.testing.assert_allclose(product(left, right, out=out), left @ right, atol=5e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("changes", "dtype"), MACHINES)
def test_attention_in_any_order(machine, changes, dtype):
    machine(**changes)
    rng = np.random.default_rng(0)
    for mask_shape in None, (67, 131), (1, 131), (67, 1):
        for is_causal in False, True:
            sizes = (67, 5), (131, 5), (131, 19)
            arrays = [lying(randn(2, *size, dtype=dtype) * 3, rng) for size in sizes]
            if mask_shape:
                arrays.append(np.broadcast_to(lying(randn(*mask_shape, dtype=dtype), rng), (2, 67, 131)))
            options, out = AttentionOptions(0.7, is_causal), lying(np.full((2, 67, 19), np.nan, dtype), rng)
            expected = expected_attention(arrays, options)
            np.testing.assert_allclose(attention(*arrays, options=options, out=out), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("zeroes_blind_queries", [False, True])
def test_attention_with_hidden_keys_and_values_that_are_not_finite(zeroes_blind_queries):
    query, key, value, mask = randn(67, 5), randn(401, 5), randn(401, 19), np.zeros((67, 401), np.float32)
    mask[0], mask[1, :400], mask[2, 1:], mask[3] = -math.inf, -math.inf, -math.inf, np.finfo(np.float32).min
    mask[4, 300], mask[5, 7], query[6, 0] = math.nan, math.inf, math.nan
    options = AttentionOptions(1.0, zeroes_blind_queries=zeroes_blind_queries)
    got = attention(query, key, value, mask, options=options)
    np.testing.assert_allclose(got, expected_attention([query, key, value, mask], options), atol=1e-5)
    assert np.isnan(got).all(1).tolist()[:8] == [not zeroes_blind_queries, False, False, False, True, True, True, False]


def test_matrices_that_do_not_fit_are_refused():
    with pytest.raises(InputError, match="do not fit"):
        product(randn(2, 3, 4), randn(2, 5, 6))
    with pytest.raises(TypeError, match="all be float32"):
        product(randn(3, 4), randn(4, 6, dtype=np.float64))
