"""Laws of an array whose elements fall into groups, each of which shared one hidden value.

Such a law's parameters are the hidden draw's own, then each element's group, then any others of the elements.

The gamma functions in a conjugate law's usual form cancel when counts or shapes are large. So each is
scored as p(y) = p(y | t) p(t) / p(t | y) at the posterior mean t, where all three are near their peaks.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from ppl._src.ir.primitives import is_float
from ppl._src.laws.law import Law, Support
from ppl._src.special.saddle import deviance, log_gamma_peak


def group_sums(values: Any, groups: Any, like: Any) -> Any:
    """The sum of each group's values, in the shape of `like`."""
    if like.size == 1:
        return values.sum().reshape(like.shape)
    groups = jnp.broadcast_to(groups, values.shape)
    sums = jnp.zeros(like.size, values.dtype).at[groups].add(values, wrap_negative_indices=False)
    return sums.reshape(like.shape)


def gamma_posterior(a: Any, shapes: Any, rates: Any) -> tuple[Any, Any]:
    """For a Gamma(a) to which the data add these shapes and rates: its mean t, and log p(t) / p(t | y)."""
    mean, excess = (a + shapes) / (1 + rates), shapes / (1 + rates) - a * (rates / (1 + rates))
    return mean, log_gamma_peak(a) - log_gamma_peak(a + shapes) - deviance(a, mean, excess)


def dirichlet_posterior(alpha: Any, tallies: Any) -> tuple[Any, Any]:
    """The same for a Dirichlet, along the last axis. The mean comes as logs."""
    alpha, tallies = jnp.broadcast_arrays(alpha, tallies)
    prior, count = alpha.sum(-1, keepdims=True), tallies.sum(-1, keepdims=True)
    total, parts = prior + count, alpha + tallies
    mean, excess = parts / total, tallies * (prior / total) - alpha * (count / total)
    terms = log_gamma_peak(alpha) - log_gamma_peak(parts) - deviance(alpha, prior * mean, excess)
    ratio = terms.sum(-1) + (log_gamma_peak(total) - log_gamma_peak(prior))[..., 0]
    is_most = mean > 0.6
    others = jnp.where(is_most, 0, parts).sum(-1, keepdims=True)
    return jnp.where(is_most, -jnp.log1p(others / parts), jnp.log(mean)), ratio


def of_groups(values: Any, groups: Any) -> Any:
    """Each element's group's value."""
    return values.reshape(()) if values.size == 1 else values.ravel().at[groups].get(mode="clip")


def pooled_law(
    name: str,
    log_density: Callable[..., Any],
    support: Support,
    invalid: Callable[..., Any],
    groups_at: int = 1,
) -> Callable[[int], Law]:
    """The law for each rank of array. `support` flags elements; the two functions answer for the array."""

    def in_floats(function: Callable[..., Any]) -> Callable[..., Any]:
        def converted(x: Any, *p: Any) -> Any:
            reals = [a for a in (*p, *([] if support.snap else [x])) if is_float(a)]
            dtype = jnp.result_type(jnp.float32, *reals)
            return function(
                x.astype(dtype), *(a if i == groups_at else a.astype(dtype) for i, a in enumerate(p))
            )

        return converted

    flag = support.outside
    outside = flag and in_floats(lambda x, *p: flag(x, *p).any())
    whole = dataclasses.replace(support, outside=outside)
    is_invalid = lambda *p: invalid(*p) | (p[groups_at] < 0).any()  # an index was out of bounds
    return functools.cache(
        lambda rank: Law(name, in_floats(log_density), whole, is_invalid, rank, takes_floats=False)
    )
