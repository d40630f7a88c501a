"""Logarithms and exponentials that put no NaN in a gradient at the ends of their ranges."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ppl._src.special import quick
from ppl._src.special.smooth import smooth

LOG_2 = math.log(2)
LOG_ROOT_2_PI = math.log(2 * math.pi) / 2
Pair = tuple[Any, Any]  # the logs of a lower tail and of the upper


@smooth
def log1p(x: Any) -> Any:
    """log(1 + x). XLA's own loses two digits of float64 near -0.41, so that stretch is doubled first."""
    if jnp.result_type(x) != jnp.float64:
        return jnp.log1p(x)
    doubled = x < -0.29
    return quick.log1p(jnp.where(doubled & (x > -0.5), 2 * x + 1, x)) - jnp.where(
        doubled & (x > -0.5), LOG_2, 0
    )


def times_log(factor: Any, x: Any) -> jax.Array:
    """`factor * log(x)`, which is 0 when both are. At x = 0 it has no slope, so that no gradient is NaN."""
    at_zero = jnp.where(factor == 0, 0, -math.inf * jnp.sign(lax.stop_gradient(factor)))
    return jnp.where(x == 0, at_zero, factor * jnp.log(jnp.where(x == 0, 1, x)))


def flat_past_overflow(
    function: Callable[[Any], Any], slope: Callable[[Any, Any], Any]
) -> Callable[[Any], Any]:
    """The function, with the derivative `slope(x, value)` until it overflows, and none after that."""
    flattened = jax.custom_jvp(function)

    def jvp(dx: Any, value: Any, x: Any) -> Any:
        overflows = jnp.isinf(value)
        return dx * jnp.where(overflows, 0, slope(jnp.where(overflows, 0, x), value))

    flattened.defjvps(jvp)
    return flattened


bounded_exp = flat_past_overflow(lambda x: jnp.exp(x), lambda x, value: value)


@smooth
def log_sigmoids(t: Any) -> Pair:
    """log sigmoid(t) and log sigmoid(-t), from one exponential and one logarithm."""
    gap = quick.log1p(jnp.exp(jnp.where(t < 0, t, -t)))
    return jnp.where(t < 0, t, 0) - gap, jnp.where(t < 0, 0, -t) - gap


def log_sigmoid(t: Any) -> Any:
    """log sigmoid(t), smooth at zero. Its slope reuses the one exponential, unlike that of `jax.nn`."""
    return log_sigmoids(t)[0]


def log_complement(log_p: Any) -> Any:
    """log(1 - exp(log_p)), which is -inf with no slope where the chance is 1."""
    certain, likely = log_p >= 0, smooth(jnp.greater)(log_p, -1.25)
    p = jnp.exp(jnp.where(likely, -1, log_p))
    rest = jnp.where(likely, -jnp.expm1(jnp.where(likely & ~certain, log_p, -1)), 1 - p)
    rounding = lax.stop_gradient(jnp.where(likely, 0, (1 - rest - p) / rest))
    return jnp.where(certain, -math.inf, quick.log(rest) + rounding)


def from_one_tail(log_tail: Any, is_lower: Any) -> Pair:
    rest = log_complement(log_tail)
    return jnp.where(is_lower, log_tail, rest), jnp.where(is_lower, rest, log_tail)


@smooth
def from_smaller(lower: Any, upper: Any) -> Pair:
    """The log CDF and log survival, from forms that each keep their digits only while the smaller."""
    return from_one_tail(jnp.where(lower < upper, lower, upper), lower < upper)


def probability_logs(p: Any) -> Pair:
    """The logs of p and 1 - p. Each is -inf, with no slope, where that is not positive."""
    log = jnp.where(p <= 0, -math.inf, jnp.log(jnp.where(p <= 0, 1, p)))
    return log, jnp.where(p >= 1, -math.inf, log1p(-jnp.where(p >= 1, 0, p)))


@smooth
def exponential_logs(log_hazard: Any) -> Pair:
    """The logs of exp(-h) and 1 - exp(-h), from that of h."""
    hazard, is_tiny = bounded_exp(log_hazard), log_hazard < -10
    tiny = jnp.where(is_tiny, hazard, 0)
    return -hazard, jnp.where(
        is_tiny, log_hazard - tiny * (0.5 - tiny / 24), log_complement(-jnp.where(is_tiny, 1, hazard))
    )
