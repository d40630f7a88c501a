import numpy as np
import pytest

from ppl._src.samplers.shapes import promote_shapes


def test_pads_without_broadcasting():
    row, scalar = promote_shapes(np.arange(3), 2.0, shape=(4, 3))
    np.testing.assert_array_equal(row, np.array([[0, 1, 2]]), strict=True)
    assert scalar.shape == (1, 1)
    assert [x.shape for x in promote_shapes(np.ones((2, 1)), np.ones(5))] == [(2, 1), (1, 5)]
    assert promote_shapes() == []


def test_shapes_that_do_not_broadcast_are_an_error():
    with pytest.raises(ValueError, match=r"\[\(3,\)\] and shape=\(2,\) do not broadcast"):
        promote_shapes(np.ones(3), shape=(2,))
