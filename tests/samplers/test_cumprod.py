import itertools

import jax
import numpy as np
import pytest

from ppl._src.samplers.cumprod import cumprod


def test_runs_along_the_last_axis():
    x = np.random.default_rng(0).normal(size=(3, 5))
    np.testing.assert_allclose(cumprod(x), np.cumprod(x, -1), rtol=1e-14)
    np.testing.assert_allclose(jax.vmap(cumprod, 1, 1)(x), np.cumprod(x, 0), rtol=1e-14)
    np.testing.assert_array_equal(cumprod(np.array([2, 3, 4])), [2, 6, 24])
    assert cumprod(np.ones((2, 0))).shape == (2, 0)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_derivatives_at_zeros(order):
    x = np.array([2.0, 0.0, -3.0, 0.0, 5.0], np.float32)
    derivative = cumprod
    for jacobian in (jax.jacrev, jax.jacfwd, jax.jacrev)[:order]:
        derivative = jacobian(derivative)
    # Differentiating a product in distinct factors leaves the product of the others.
    expected = np.zeros((5,) * (order + 1))
    for end in range(5):
        for factors in itertools.permutations(range(end + 1), order):
            expected[(end, *factors)] = np.prod(np.delete(x[: end + 1], factors))
    np.testing.assert_array_equal(jax.jit(derivative)(x), expected)


def test_a_scalar_is_an_error():
    with pytest.raises(ValueError, match="is a scalar"):
        cumprod(2.0)
