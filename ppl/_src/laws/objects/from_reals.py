"""Maps from unconstrained arrays onto the domains, with Jacobians in the convention of their densities.

The libraries' own maps do not serve: distrax has none, and TFP's measures a simplex by its surface area.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl._src.laws.law import FromReals
from ppl._src.laws.objects.description import Function, Type


def is_infinite(end: Any) -> bool:
    return isinstance(end, float) and math.isinf(end)


def finite_ends(low: Any, high: Any) -> tuple[Any, Any, Any, Any]:
    has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
    return has_low, has_high, jnp.where(has_low, low, 0), jnp.where(has_high, high, 0)


def onto_interval(low: Any, high: Any, x: Type) -> FromReals:
    """The identity, `exp` or a sigmoid, according to which ends are finite."""

    def both(u: Any) -> tuple[Any, Any]:
        if is_infinite(low) and is_infinite(high):
            return u, jnp.zeros_like(u)
        has_low, has_high, a, b = finite_ends(low, high)
        closed, half_open = has_low & has_high, has_low ^ has_high
        width, distance = jnp.where(closed, b - a, 1), jnp.exp(jnp.where(half_open, u, 0))
        between = jnp.where(u > 0, b - width * jax.nn.sigmoid(-u), a + width * jax.nn.sigmoid(u))
        beyond = jnp.where(has_low, a + distance, b - distance)
        slope = jnp.log(width) + jax.nn.log_sigmoid(u) + jax.nn.log_sigmoid(-u)
        value = jnp.where(closed, between, jnp.where(half_open, beyond, u))
        return value.astype(x.dtype), jnp.where(closed, slope, jnp.where(half_open, u, 0))

    return FromReals(x.shape, lambda u: both(u)[0], lambda u: both(u)[1].sum())


def onto_circle(start: Any, period: Any, x: Type) -> FromReals:
    """Winds the line round an interval, so that a sampler can pass from one end to the other.

    The points that land on one value share its density, by weights that add up to 1.
    """

    def forward(u: Any) -> Any:
        return (start + period * jnp.mod(u / (2 * math.pi) + 0.5, 1)).astype(x.dtype)

    def log_jacobian(u: Any) -> Any:
        # The log of sigmoid(u + pi) - sigmoid(u - pi).
        weight = jax.nn.log_sigmoid(math.pi + u) + jax.nn.log_sigmoid(math.pi - u)
        return (weight + math.log(-math.expm1(-2 * math.pi)) + jnp.log(period / (2 * math.pi))).sum()

    return FromReals(x.shape, forward, log_jacobian)


def log_chances(u: Any) -> Any:
    return jax.nn.log_softmax(jnp.pad(u, [(0, 0)] * (u.ndim - 1) + [(0, 1)]))


def onto_simplex(x: Type) -> FromReals:
    """A map onto the simplex. The Jacobian is that of all coordinates but the last."""
    shape = (*x.shape[:-1], x.shape[-1] - 1)
    return FromReals(shape, lambda u: jnp.exp(log_chances(u)), lambda u: log_chances(u).sum())


def onto_log_simplex(x: Type) -> FromReals:
    """A map onto the log simplex, where a density is that of the differences from the last coordinate."""
    return FromReals((*x.shape[:-1], x.shape[-1] - 1), log_chances, lambda u: jnp.zeros((), u.dtype))


def diagonal(x: Any) -> Any:
    return jnp.diagonal(x, 0, -2, -1)


def _triangle(x: Type, offset: int) -> tuple[tuple[int, ...], Function]:
    """The shape of the entries on and below a diagonal, and the function that puts them in place."""
    rows, columns = np.tril_indices(x.shape[-1], offset)
    return (*x.shape[:-2], len(rows)), lambda u: jnp.zeros(x.shape, u.dtype).at[..., rows, columns].set(u)


def onto_cholesky(x: Type) -> FromReals:
    """A map onto Cholesky factors. The Jacobian is that of the lower triangle."""
    (shape, fill), identity = _triangle(x, 0), np.eye(x.shape[-1], dtype=bool)
    forward = lambda u: jnp.where(identity, jnp.exp(diagonal(fill(u)))[..., None], fill(u))
    return FromReals(shape, forward, lambda u: diagonal(fill(u)).sum())


def onto_correlation_cholesky(x: Type) -> FromReals:
    """A map onto the Cholesky factors of correlation matrices.

    Each row is `(u, 1)` scaled to unit length. The Jacobian is that of the entries below the diagonal.
    """
    (shape, fill), size = _triangle(x, -1), x.shape[-1]

    def forward(u: Any) -> Any:
        rows = fill(u) + jnp.eye(size, dtype=u.dtype)
        return rows / jnp.linalg.norm(rows, axis=-1, keepdims=True)

    powers = np.arange(2, size + 2, dtype=x.dtype)
    return FromReals(shape, forward, lambda u: (powers * jnp.log(diagonal(forward(u)))).sum())


def _outer_product(factor: FromReals, powers: np.ndarray, constant: float) -> FromReals:
    """`L @ L.T`, whose Jacobian is a constant times powers of the diagonal of L."""
    log_jacobian = lambda u: factor.log_jacobian(u) + (powers * jnp.log(diagonal(factor(u))) + constant).sum()
    return FromReals(factor.shape, lambda u: factor(u) @ factor(u).mT, log_jacobian)


def onto_positive_definite(x: Type) -> FromReals:
    return _outer_product(onto_cholesky(x), np.arange(x.shape[-1], 0, -1).astype(x.dtype), math.log(2))


def onto_correlation(x: Type) -> FromReals:
    return _outer_product(onto_correlation_cholesky(x), np.arange(x.shape[-1])[::-1].astype(x.dtype), 0.0)
