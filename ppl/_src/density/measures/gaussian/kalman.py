"""The Kalman filter, for independent series of the form

    y[t] = C s[t] + D e[t],    s[t + 1] = A s[t] + B e[t] + drift,

where e[t] is standard normal, and any coefficient may change with t. With s[t] ~ N(m, P) given the past,

    S = C P C' + D D',    K = (A P C' + B D') inverse(S),    y[t] ~ N(C m, S),
    m <- A m + K (y[t] - C m) + drift,    P <- (A - K C) P (A - K C)' + (B - K D) (B - K D)'.

P is a sum of squares, so a diffuse start or a precise observation costs no accuracy. Series with the same
coefficients share P.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ppl._src.density.measures.gaussian import factors
from ppl._src.density.measures.gaussian.factors import applied, diagonal, plus_diagonal, times
from ppl._src.inversion.rules.normal_tail import LOG_ROOT_2_PI
from ppl._src.staging.compat import vary_like


class Step(NamedTuple):
    """Each has a leading axis of series and then one of steps, of length one if it only repeats."""

    reading: Any  # C
    error: Any  # D
    transition: Any  # A
    shock: Any  # B
    drift: Any  # or None
    gaps: Any  # one for each absent observation; or None


def log_density(y: Any, start: Any, spread: Any, steps: Step) -> Any:
    """For y[series, step, observation]. The first state is `start + spread @ e`."""
    count, length, width = y.shape
    kinds = max(len(array) for array in (spread, *steps[:4], steps.gaps) if array is not None)
    mean = jnp.zeros((count, spread.shape[1]), y.dtype) if start is None else start
    covariance = jnp.broadcast_to(times(spread, spread.mT), (kinds, *mean.shape[1:] * 2))
    state = mean, covariance
    for array in jax.tree.leaves((y, spread, steps)):
        state = jax.tree.map(lambda part, like=array: vary_like(part, jax.typeof(like)), state)
    changes = [array is not None and array.shape[1] > 1 for array in steps]
    fixed = [None if array is None or varies else array[:, 0] for array, varies in zip(steps, changes)]
    scanned = [array.swapaxes(0, 1) if varies else None for array, varies in zip(steps, changes)]

    # A gradient keeps only each step's state: storing the rest is slower than computing it again.
    @jax.checkpoint
    def advance(state: Any, inputs: Any) -> Any:
        step = Step(*(now if always is None else always for always, now in zip(fixed, inputs[1])))
        return _advance(*state, inputs[0], step)

    squares, pivots, variances = lax.scan(advance, state, (y.swapaxes(0, 1), scanned))[1]
    is_lost = _is_singular(*lax.stop_gradient((pivots, pivots if variances is None else variances, steps)))
    total = -0.5 * (squares.sum(0) + jnp.log(pivots).sum((0, 2))) - length * width * LOG_ROOT_2_PI
    return jnp.where(is_lost, jnp.nan, total)


def _own_covariance(step: Step) -> Any:
    covariance = times(step.error, step.error.mT)
    return covariance if step.gaps is None else plus_diagonal(covariance, step.gaps)


def _advance(mean: Any, covariance: Any, y: Any, step: Step) -> Any:
    seen = times(covariance, step.reading.mT)
    variance = times(step.reading, seen) + _own_covariance(step)
    cross = times(step.transition, seen) + times(step.shock, step.error.mT)
    surprise = y - applied(step.reading, mean)
    if y.shape[-1] == 1:
        gain, results = (
            cross / variance,
            (jnp.square(surprise[:, 0]) / variance[:, 0, 0], variance[:, 0], None),
        )
    else:
        lower = factors.cholesky(variance)
        gain = factors.divided(lower, factors.divided(lower, cross.mT), transposed=True).mT
        squares = jnp.square(factors.solved(lower, surprise)).sum(-1)
        results = squares, jnp.square(diagonal(lower)), diagonal(variance)
    mean = applied(step.transition, mean) + applied(gain, surprise)
    kept, fresh = step.transition - times(gain, step.reading), step.shock - times(gain, step.error)
    covariance = times(times(kept, covariance), kept.mT) + times(fresh, fresh.mT)
    return (mean if step.drift is None else mean + step.drift, covariance), results


def _is_singular(pivots: Any, variances: Any, steps: Step) -> Any:
    """Whether some observation follows from earlier ones, up to rounding.

    It cannot follow from earlier steps if its own step's noise has full rank. Else rounding is judged by the
    largest variance of the series, since what is left of that may last for many steps.
    """
    own = _own_covariance(steps)
    flat = own.reshape(-1, *own.shape[2:])
    is_bare = factors.is_singular(factors.cholesky(flat), diagonal(flat)).reshape(own.shape[:2]).T
    rounding = 8 * pivots.shape[-1] * float(jnp.finfo(pivots.dtype).eps)
    scale = jnp.where(is_bare[..., None], variances.max(0), variances)
    is_lost = ~(pivots > rounding * scale)
    return (is_lost if steps.gaps is None else is_lost & (steps.gaps.swapaxes(0, 1) == 0)).any((0, 2))
