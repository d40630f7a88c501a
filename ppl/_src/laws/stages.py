"""The time to pass through exponential stages of unlike lengths.

Its density is a divided difference of `exp` at the stages' rates. That is found for a tiny time, where it is
the `exp` of their mean, and then for times that double. Nothing cancels, so rates may be close or equal.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ppl._src.laws.cdfs.building import piecewise
from ppl._src.laws.law import Law, positive
from ppl._src.laws.logspace import Pair, log_sum
from ppl._src.special.logarithms import from_smaller

MAX_STAGES = 24
_DOUBLINGS = {"float32": 30, "float64": 56}


def _mean_decays(decays: Any) -> Any:
    """For each j: the log mean of `exp(-w @ decays[:j + 1])`, over weights that are uniform on a simplex."""
    size, doublings = decays.shape[-1], _DOUBLINGS[decays.dtype.name]
    first, middle, last = np.ogrid[:size, :size, :size]
    is_within = (first <= middle) & (middle <= last)
    ways = np.where(
        is_within, np.vectorize(math.comb)(abs(last - first), abs(middle - first)) / 2.0 ** (last - first), 1
    )
    shares = np.where(is_within, np.log(ways), -np.inf).astype(decays.dtype)
    spans = (is_within / np.maximum(last - first + 1, 1)).astype(decays.dtype)

    @jax.checkpoint
    def doubled(logs: Any, _: None) -> tuple[Any, None]:
        """While its terms are near one, the mean is held by its distance from that."""
        terms = logs[..., None] + logs[..., None, :, :]
        less = (np.exp(shares) * jnp.expm1(terms)).sum(-2)
        is_near = less > -0.5
        return jnp.where(is_near, jnp.log1p(jnp.where(is_near, less, 0)), log_sum(shares + terms, -2)), None

    start = -(spans * decays[..., None, :, None]).sum(-2) * 2.0**-doublings
    return lax.scan(doubled, start, length=doublings)[0][..., 0, :]


def _stages_passed(x: Any, scales: Any) -> tuple[Any, Any, Any]:
    """The log chance that each number of stages is over by time x; the stages' count; and their scales.

    Those that take no time are left out.
    """
    scales = jnp.take_along_axis(scales, jnp.argsort(scales == 0, -1, stable=True), -1)
    is_real, scales = scales != 0, jnp.where(scales == 0, 1, scales)
    decays = jnp.where(is_real, x[..., None] / scales, 1)
    around = lambda array, before, after: jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(before, after)])
    factorials = np.array([math.lgamma(n + 1) for n in range(scales.shape[-1] + 1)], x.dtype)
    logs = around(jnp.log(decays).cumsum(-1), 1, 0) - factorials
    return (
        logs + _mean_decays(around(jnp.where(is_real, decays, 0), 0, 1)),
        is_real.sum(-1)[..., None],
        scales,
    )


def _log_density(x: Any, scales: Any) -> Any:
    logs, count, scales = _stages_passed(jnp.maximum(x, jnp.finfo(x.dtype).tiny), scales)
    last = jnp.where(np.arange(1, logs.shape[-1]) == count, logs[..., :-1] - jnp.log(scales), 0).sum(-1)
    return jnp.where((count[..., 0] == 0) & (x != 0), -jnp.inf, last)


def _tails(x: Any, scales: Any) -> Pair:
    logs, count, _ = _stages_passed(x, scales)
    passed = np.arange(logs.shape[-1])
    return from_smaller(
        jnp.where(passed == count, logs, 0).sum(-1), log_sum(jnp.where(passed < count, logs, -jnp.inf), -1)
    )


# The parameter holds the stages' means, of which some may be zero.
STAGES = Law(
    "sum of unlike exponentials",
    _log_density,
    positive(lambda scales: (scales != 0).sum(-1) > 1),
    lambda scales: (scales < 0).any(-1),
    log_tails=piecewise(_tails, lambda x, scales: (x <= 0, x == jnp.inf)),
    collapses=lambda scales: (scales == 0).all(-1),
    parameter_ranks=[1],
)
