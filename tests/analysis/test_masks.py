"""Compressed masks behave as the dense boolean arrays that they stand for."""

import itertools

import numpy as np

from ppl._src.analysis import masks

SHAPE = (2, 3)
DENSE = [np.reshape(bits, SHAPE) for bits in itertools.product([False, True], repeat=6)]


def test_set_operations():
    for a, b in itertools.product(DENSE, DENSE[::3]):
        one, other = masks.tidy(a), masks.tidy(b)
        for operation, expected in ((masks.both, a & b), (masks.either, a | b), (masks.without, a & ~b)):
            found = operation(one, other)
            assert (masks.broadcast(found, SHAPE) == expected).all()
            assert masks.count(found, SHAPE) == expected.sum()
            assert (found is masks.ALL, found is masks.NONE) == (expected.all(), not expected.any())


def test_constant_axes_are_not_stored():
    assert masks.tidy(np.broadcast_to([True, False, True], (2**40, 3))).shape == (1, 3)
    assert masks.tidy(np.array([[True] * 3, [False] * 3])).shape == (2, 1)
