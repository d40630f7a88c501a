"""Implicit derivatives of a gamma draw, of any order and at fixed cost.

A draw `z` moves with its shape `a` so that its quantile stays put: `dz/da = -(dP/da)(a, z) / pdf(z)`.
Two branches compute this. Each is differentiated in the coordinates that suit it, and only then is one
selected, so the other's overflow cannot leak into a derivative.
"""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._src.samplers import asymptotic, fraction
from ppl._src.special.elementary import log_ratio

# "path" moves the shape and the draw together at a fixed quantile. It equals a combination of the two
# partial derivatives, but for a large shape those cancel to many digits.
Direction = Literal["alpha", "sample", "path"]

# A branch's coordinates are the shape, then its own description of the draw.
_Function = Callable[..., Array]
# rates(direction, *coordinates) -> how fast each coordinate changes in that direction.
_Rates = Callable[..., tuple[Array, ...]]


def _asymptotic_branch(log_space: bool) -> tuple[_Function, _Rates]:
    def gradient(alpha: Array, t: Array, w: Array) -> Array:
        slope = 1 + (w / 2 + asymptotic.remainder(alpha, t))
        return slope * jnp.exp(-t) if log_space else slope

    def rates(direction: Direction, alpha: Array, t: Array, w: Array) -> tuple[Array, ...]:
        zero, one, z = jnp.zeros_like(alpha), jnp.ones_like(alpha), alpha * jnp.exp(t)
        if direction == "alpha":
            return one, -1 / alpha, -(1 + w) / alpha
        if direction == "sample":
            return (zero, one, jnp.exp(t)) if log_space else (zero, 1 / z, 1 / alpha)
        drift = asymptotic.remainder(alpha, t) - w / 2
        return one, (drift + (1 / 3) / alpha) / z, drift / alpha

    return gradient, rates


def _fraction_branch(log_space: bool, unroll: bool) -> tuple[_Function, _Rates]:
    def gradient(alpha: Array, sample: Array) -> Array:
        elasticity = fraction.elasticity(alpha, sample, log_space=log_space, unroll=unroll)
        return elasticity if log_space else elasticity / alpha * sample

    def rates(direction: Direction, alpha: Array, sample: Array) -> tuple[Array, ...]:
        zero, one = jnp.zeros_like(alpha), jnp.ones_like(alpha)
        if direction == "path":
            return one, gradient(alpha, sample) / alpha if log_space else gradient(alpha, sample)
        return (one, zero) if direction == "alpha" else (zero, one)

    return gradient, rates


def _derivative(
    function: _Function, rates: _Rates, directions: tuple[Direction, ...], *coordinates: Array
) -> Array:
    if not directions:
        return function(*coordinates)
    lower = functools.partial(_derivative, function, rates, directions[:-1])
    return jax.jvp(lower, coordinates, rates(directions[-1], *coordinates))[1]


def gamma_gradient(
    alpha: Array, sample: Array, *, log_space: bool, directions: tuple[Direction, ...]
) -> Array:
    """The gradient of a draw, differentiated further in each of `directions` in turn.

    The gradient is `dz/da`. In log space it is `a dlog(z)/da`, which stays in range for the tiniest shapes.
    """
    alpha, sample = jnp.broadcast_arrays(alpha, sample)
    if log_space:
        t = sample - log_ratio(alpha, jnp.ones_like(alpha))
        w = jnp.exp(t) - 1 + (1 / 3) / alpha
    else:
        t = log_ratio(sample, alpha)
        w = (3 * (sample - alpha) + 1) / alpha / 3  # The numerator is exact near the median.
    result = jnp.where(
        (alpha >= asymptotic.SMALLEST_SHAPE[alpha.dtype.name]) & (abs(t) < 1),
        _derivative(*_asymptotic_branch(log_space), directions, alpha, t, w),
        # Unrolled code runs faster, but its derivatives take too long to compile.
        _derivative(*_fraction_branch(log_space, unroll=not directions), directions, alpha, sample),
    )

    result = jnp.where(sample == np.inf, 0 if directions else jnp.where(alpha == np.inf, 1, sample), result)
    if log_space:
        return jnp.where(alpha >= 0, result, np.nan)
    # A draw that has underflowed stays at zero when its shape moves.
    result = jnp.where(sample < np.finfo(sample.dtype).tiny, 0, result)
    return jnp.where((alpha >= 0) & (sample >= 0), result, np.nan)
