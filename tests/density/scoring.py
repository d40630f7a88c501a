"""Checks a sampler of one parameter against a reference, at several points in one compiled call."""

import jax
import numpy as np

import ppl
from tests.inversion.oracles import assert_close


def check(sampler, reference, points, parameter=0.7, tolerance=1e-9, transform=ppl.log_prob):
    """Values, and slopes in the parameter. At an impossible point the slope must be zero."""
    both = jax.value_and_grad(lambda a, y: transform(sampler)(y, a))
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *points)
    values, slopes = jax.jit(jax.vmap(both, (None, 0)))(parameter, stacked)
    with np.errstate(all="ignore"):
        at = lambda a: np.array([np.sum(reference(y, a)) for y in points])
        expected, change = at(parameter), (at(parameter + 1e-6) - at(parameter - 1e-6)) / 2e-6
    assert_close(values, expected, tolerance)
    assert_close(slopes, np.where(np.isfinite(expected), change, 0), 1e-5)


def keyed(function):
    """Hands a sampler an iterator of keys."""
    return lambda key, *args: function(iter(jax.random.split(key, 8)), *args)
