"""Functions that saturate at both ends, each with the logs of a probability and of its complement."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from ppl._src.special.incomplete import beta_tails, gamma_tails
from ppl._src.special.logarithms import Pair, from_one_tail, probability_logs
from ppl._src.special.normal import log_normal_beyond


class Curve(NamedTuple):
    """The function is `low + (high - low) * s`, for the s whose `logs` are taken at `scale * x`."""

    name: str
    logs: Callable[..., Pair]
    low: float = 0.0
    high: float = 1.0
    scale: float = 1.0


def logistic_logs(z: Any) -> Pair:
    shared = jnp.log1p(jnp.exp(jnp.where(z < 0, z, -z)))
    return jnp.where(z < 0, z, 0) - shared, jnp.where(z < 0, 0, -z) - shared


def _symmetric(log_beyond: Callable[[Any], Any]) -> Callable[[Any], Pair]:
    def logs(z: Any) -> Pair:
        distance = jnp.where(jnp.isinf(z), 1, jnp.where(z < 0, -z, z))  # an infinite cut has no slope
        return from_one_tail(jnp.where(jnp.isinf(z), -math.inf, log_beyond(distance)), z < 0)

    return logs


def log_cauchy_beyond(t: Any) -> Any:
    """log P(X > t) for a standard Cauchy X.

    Far out, the tail is split as 1 / t times a ratio near 1, so that its slope does not underflow.
    """
    large, small = jnp.where(t > 1, t, 1), jnp.where(t > 1, 1, t)
    r = jnp.maximum(1 / large, 1e-9)
    far = jnp.log(jnp.arctan(r) / r / math.pi) - jnp.log(large)
    return jnp.where(t > 1, far, jnp.log(0.5 - jnp.arctan(small) / math.pi))


normal_logs = _symmetric(log_normal_beyond)
_gamma_logs = lambda a, x: gamma_tails(*jnp.broadcast_arrays(a, x, probability_logs(x)[0]))

CURVES = {
    "logistic": Curve("logistic", logistic_logs),
    "tanh": Curve("logistic", logistic_logs, -1.0, 1.0, 2.0),
    "ndtr": Curve("normal", normal_logs),
    "erf": Curve("normal", normal_logs, -1.0, 1.0, math.sqrt(2)),
    "erfc": Curve("normal", normal_logs, 2.0, 0.0, math.sqrt(2)),
    "atan": Curve("cauchy", _symmetric(log_cauchy_beyond), -math.pi / 2, math.pi / 2),
    "igamma": Curve("gamma", _gamma_logs),
    "igammac": Curve("gamma", _gamma_logs, 1.0, 0.0),
    "regularized_incomplete_beta": Curve(
        "beta", lambda a, b, x: beta_tails(*jnp.broadcast_arrays(a, b, *probability_logs(x)))
    ),
}
