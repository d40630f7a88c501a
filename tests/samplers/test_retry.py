"""Every layout of the retry loop returns each element's first accepted attempt."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ppl._src.samplers.retry import rejection_mark, sample_by_rejection


def attempt(number, position, failures):
    """Fails `failures` times, then tells which element and attempt it is."""
    return jnp.where(number < failures, rejection_mark(failures.dtype), 100.0 * position + number)


@pytest.mark.parametrize("size, longest_lane", [(256, 16), (257, 16), (40_001, 1), (40_001, 16), (2**17, 16)])
def test_first_accepted_attempt(size, longest_lane):
    run = jax.jit(lambda *operands: sample_by_rejection(attempt, *operands, longest_lane=longest_lane))
    position, rng = np.arange(size), np.random.default_rng(0)
    only_last = 5 * (position == size - 1)
    for failures in (np.zeros(size), only_last, rng.geometric(0.95, size) - 1, rng.integers(1, 4, size)):
        np.testing.assert_array_equal(run(position, failures.astype(float)), 100 * position + failures)
