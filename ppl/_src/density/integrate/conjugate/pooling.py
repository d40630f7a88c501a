"""Laws of an array whose elements fall into groups, each of which shared one hidden value.

Such a law's parameters are the hidden draw's own, then each element's group, then any others of the elements.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.scipy.special import gammaln

from ppl._src.ir.primitives import is_float
from ppl._src.laws.continuous import log_beta
from ppl._src.laws.law import Law, Support


def log_multisets(a: Any, count: Any) -> Any:
    """log(Gamma(a + count) / (Gamma(a) count!)), with no cancellation when either is large."""
    a, count = jnp.broadcast_arrays(a, count)
    return -log_beta(a, count + 1) - jnp.log(a + count)


def log_rising(a: Any, count: Any) -> Any:
    """log(Gamma(a + count) / Gamma(a))."""
    return log_multisets(a, count) + gammaln(count + 1)


def group_sums(values: Any, groups: Any, like: Any) -> Any:
    """The sum of each group's values, in the shape of `like`."""
    if like.size == 1:
        return values.sum().reshape(like.shape)
    groups = jnp.broadcast_to(groups, values.shape)
    sums = jnp.zeros(like.size, values.dtype).at[groups].add(values, wrap_negative_indices=False)
    return sums.reshape(like.shape)


def log_gamma_mixture(a: Any, powers: Any, log_one_plus_rates: Any) -> Any:
    """log E[g**powers * exp(-g * rates)] for g ~ Gamma(a), summed over the groups."""
    return (log_rising(a, powers) - (a + powers) * log_one_plus_rates).sum()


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
