"""Beta and Dirichlet draws, as gamma draws normalised in log space."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._src.samplers.bits import make_streams
from ppl._src.samplers.primitives import draw_gamma
from ppl._src.samplers.shapes import promote_shapes


def _log_weights(key: Array, alpha: Array, shape: tuple[int, ...], axis: int) -> Array:
    """Log gamma draws with the concentrations along `axis`, finite for every `alpha` in `[0, inf]`."""
    info = np.finfo(alpha.dtype)
    # log(z) is about -Exp(1) / alpha, which stays finite from here up.
    floor = 256 * info.tiny
    # Far above the floor the law is already a choice of one vertex, with odds that a common factor leaves
    # alone. So concentrations that are all tiny are lifted clear of the floor together.
    largest = lax.stop_gradient(alpha).max(axis, keepdims=True, initial=info.tiny)
    lifted = alpha * jnp.maximum(1, np.sqrt(floor) / largest)
    bounded = jnp.where(lifted < floor, floor, jnp.where(lifted > info.max, info.max / 2, lifted))
    logs = draw_gamma(make_streams(key, shape), jnp.where(alpha < 0, np.nan, bounded), log_space=True)
    # Such a weight normalises to exactly 0 or 1, but its tangent could overflow and make 0 * inf.
    return jnp.where(logs < -1e4 / info.eps, lax.stop_gradient(logs), logs)


def draw_dirichlet(key: Array, alpha: Array, batch_shape: tuple[int, ...]) -> Array:
    """Points of the simplex, of shape `batch_shape + alpha.shape[-1:]`."""
    logs = _log_weights(key, alpha, batch_shape + alpha.shape[-1:], axis=-1)
    weights = jnp.exp(logs - lax.stop_gradient(logs).max(-1, keepdims=True, initial=-np.inf))
    return weights / weights.sum(-1, keepdims=True)


def draw_beta(key: Array, a: Array, b: Array, shape: tuple[int, ...]) -> Array:
    """Beta draws of the given shape."""
    pair = jnp.stack(jnp.broadcast_arrays(*promote_shapes(a, b, shape=shape)))
    log_a, log_b = _log_weights(key, pair, (2, *shape), axis=0)
    # A sigmoid, in a form whose derivative keeps its digits at both ends.
    a_wins = log_a > log_b
    odds = jnp.exp(jnp.where(a_wins, log_b - log_a, log_a - log_b))
    smaller = odds / (1 + odds)
    return jnp.where(a_wins, 1 - smaller, smaller)
