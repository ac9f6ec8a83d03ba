"""A view that is moved to another layout has the same elements, and is seldom refused if strides could give them."""

import numpy as np

from perflab.network.placement import Inexpressible, Placement, moved
from perflab.network.values import steps_of


def numbered(shape, order):
    """Each element is its own offset in memory."""
    return np.arange(np.prod(shape)).reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def random_view(rng, array):
    for _ in range(rng.integers(1, 5)):
        axis = rng.integers(array.ndim)
        divisors = [n for n in range(1, array.size + 1) if array.size % n == 0]
        options = [
            array.transpose(rng.permutation(array.ndim)),
            array.reshape(rng.choice(divisors), -1),
            array.reshape(*array.shape[:axis], -1),
            array[(*[slice(None)] * axis, slice(rng.integers(array.shape[axis]), None, rng.choice([1, 2, -1])))],
            np.broadcast_to(array, (2, *array.shape)),
        ]
        chosen = options[rng.integers(len(options))]
        array = chosen if np.may_share_memory(chosen, array) else array
    return array


def is_strided(offsets):
    return all(len(np.unique(np.diff(offsets, axis=axis))) <= 1 for axis in range(offsets.ndim))


def test_views_keep_their_elements_in_every_layout_that_can_express_them():
    rng, expressed, refused, missed = np.random.default_rng(0), 0, 0, 0
    for _ in range(1500):
        shape = tuple(rng.integers(1, 5, rng.integers(1, 5)).tolist())
        old, new = (numbered(shape, rng.permutation(len(shape))) for _ in range(2))
        view = random_view(rng, old)
        expected = new.ravel()[np.argsort(old.ravel())][view]
        traced = Placement(view.shape, steps_of(view), int(view.flat[0]))
        try:
            found = moved(traced, Placement(shape, steps_of(old)), Placement(shape, steps_of(new)))
        except Inexpressible:
            refused += 1
            missed += is_strided(expected)
        else:
            expressed += 1
            np.testing.assert_array_equal(found.of(new), expected)
    assert expressed > 1000 and refused > 50
    # A few short views that cross the ends of axes are evenly spaced by chance.
    assert missed < refused / 10
