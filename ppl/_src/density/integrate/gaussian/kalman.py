"""The Kalman filter, for independent series of the form

    y[t] = C s[t] + D e[t],    s[t + 1] = A s[t] + B e[t] + drift,

where e[t] is standard normal, and any coefficient may change with t. With s[t] ~ N(m, P) given the past,

    S = C P C' + D D',    K = (A P C' + B D') inverse(S),    y[t] ~ N(C m, S),
    m <- A m + K (y[t] - C m) + drift,    P <- (A - K C) P (A - K C)' + (B - K D) (B - K D)'.

P is a sum of squares, so a precise observation costs no accuracy. The part of it that comes from the first
state is kept as a factor, so that a diffuse start does not swamp the rest. Series with the same coefficients
share P.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ppl._src.density.integrate.gaussian import factors
from ppl._src.density.integrate.gaussian.factors import applied, diagonal, times
from ppl._src.ir.compat import vary_like, varying_axes
from ppl._src.ir.kernels import summed_in_one_kernel
from ppl._src.special.logarithms import LOG_ROOT_2_PI

_LONG = 64  # steps, from which on a small filter is compiled as one kernel
_ONE_BY_ONE = 8  # observations in a step; more are conditioned on together


class Coefficients(NamedTuple):
    """The model's arrays. Each leads with axes of series and of steps, of length one if they only repeat."""

    reading: Any  # C
    error: Any  # D
    transition: Any  # A
    shock: Any  # B
    drift: Any  # or None
    gaps: Any  # one for each absent observation; or None


def log_density(y: Any, start: Any, spread: Any, steps: Coefficients) -> Any:
    """The log density of y[series, step, observation].

    The first state is `start + spread @ e`; None is zero.
    """
    count, length, width = y.shape
    size = steps.transition.shape[-1]
    kinds = max(len(array) for array in (spread, *steps[:4], steps.gaps) if array is not None)
    mean = jnp.broadcast_to(jnp.zeros((), y.dtype) if start is None else start, (count, size))
    covariance = jnp.zeros((kinds, size, size), y.dtype)
    spread = None if spread is None else jnp.broadcast_to(spread, (kinds, *spread.shape[1:]))
    by_time = jax.tree.map(lambda array: array.swapaxes(0, 1), (y, steps))
    filtered = _in_scalars if size == width == 1 else _in_matrices
    return -0.5 * filtered(mean, covariance, spread, *by_time) - length * width * LOG_ROOT_2_PI


def _scan(advance: Callable[..., Any], state: Any, inputs: Any) -> Any:
    """Stacks what `advance(*state, *inputs)` emits. An input of length one is the same at every step."""
    arrays, structure = jax.tree.flatten(inputs)
    for array in jax.tree.leaves((arrays, state)):
        state = jax.tree.map(functools.partial(vary_like, aval=jax.typeof(array)), state)
    fixed = [array[0] if len(array) == 1 else None for array in arrays]

    # A gradient keeps only each step's state: storing the rest is slower than computing it again.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(state: Any, sliced: Any) -> Any:
        now = [part if always is None else always for always, part in zip(fixed, sliced)]
        return advance(*state, *jax.tree.unflatten(structure, now))

    scanned = [array if len(array) > 1 else None for array in arrays]
    return lax.scan(step, state, scanned, max(map(len, arrays)))[1]


def _in_scalars(mean: Any, variance: Any, spread: Any, y: Any, steps: Coefficients) -> Any:
    """With one state and one observation, all that needs the noise's weights is done before the loop:

    P <- (|A D - C B|^2 P + |B - r D|^2 |D|^2) / S,   where r = B.D / |D|^2.
    """
    c, d, a, b = (array[:, :, 0] for array in steps[:4])
    dot = lambda u, v: (u * v).sum(-1, keepdims=True)
    gaps = 0 if steps.gaps is None else steps.gaps
    # In units of the observation's own spread, products of two variances stay within a float's range.
    size = lax.stop_gradient(dot(d, d) + c * c * dot(b, b))
    scale = lax.rsqrt(jnp.where(size > 0, size, 1))
    y, c, d = y * scale, c * scale, d * scale
    own, common = dot(d, d) + gaps, dot(b, d)
    kept, fresh = _difference(a * d, c * b), _difference(b, common / jnp.where(own > 0, own, 1) * d)
    inputs = y, a, c, own, common, dot(kept, kept) + a * a * gaps, dot(fresh, fresh) * own, steps.drift
    # XLA runs a loop over true scalars much faster than one over arrays of one element.
    series = operator.itemgetter((..., 0, 0) if len(mean) == 1 else (..., 0))
    inputs = jax.tree.map(series, inputs)
    variance = variance if spread is None else dot(spread, spread)
    state, units = (series(mean), series(variance[..., 0])), 2 * jnp.log(series(scale))
    if _suits_one_kernel(len(mean), len(y), (state, inputs)):
        total = summed_in_one_kernel(lambda *args: (_scalar_terms(*args), ()), state, inputs)[0]
        return (total - len(y) * units.mean()).reshape(1)
    means, variances = _scan(_advance_scalars, state, inputs)
    return (_scalar_term(means, variances, *inputs) - units).sum(0).reshape(-1)


def _suits_one_kernel(count: int, length: int, arrays: Any) -> bool:
    return count == 1 and length >= _LONG and not varying_axes(map(jax.typeof, jax.tree.leaves(arrays)))


def _advance_scalars(mean: Any, variance: Any, *inputs: Any) -> Any:
    y, a, c, own, common, kept, fresh, drift = inputs
    total = c * c * variance + own
    gain = (a * c * variance + common) / total
    following = (a - gain * c) * mean + (gain * y if drift is None else gain * y + drift)
    return (following, (kept * variance + fresh) / total), (mean, variance)


def _scalar_term(mean: Any, variance: Any, y: Any, _: Any, c: Any, own: Any, *rest: Any) -> Any:
    total = c * c * variance + own
    return jnp.square(y - c * mean) / total + jnp.log(total)


def _scalar_terms(state: Any, inputs: Any) -> Any:
    return _scan(lambda *now: (_advance_scalars(*now)[0], _scalar_term(*now)), state, inputs)


def _difference(x: Any, y: Any) -> Any:
    """`x - y`, or zero if that is only rounding error, so that a singular step has no variance at all."""
    return jnp.where(jnp.abs(x - y) <= 4 * jnp.finfo(x.dtype).eps * jnp.abs(x), 0, x - y)


def _in_matrices(mean: Any, covariance: Any, spread: Any, y: Any, steps: Coefficients) -> Any:
    """Works on the rows [C; A] and [D; B] together. Each absent observation gets a draw of its own."""
    width, error = y.shape[-1], steps.error
    if steps.gaps is not None:
        error = _joined([error, steps.gaps[..., None] * jnp.eye(width, dtype=y.dtype)], -1)
    shock = jnp.pad(steps.shock, [(0, 0)] * 3 + [(0, error.shape[-1] - steps.shock.shape[-1])])
    inputs = y, _joined([steps.reading, steps.transition], -2), _joined([error, shock], -2), steps.drift
    state, widest = (
        (mean, covariance, spread),
        max(inputs[2].shape[2:] + (() if spread is None else spread.shape[2:])),
    )
    if widest <= factors.UNROLLED and _suits_one_kernel(len(mean), len(y), (state, inputs)):
        total, (pivots, sizes) = summed_in_one_kernel(_terms, state, inputs)
    else:
        squares, pivots, sizes = _scan(_advance, state, inputs)
        logs = jnp.log(pivots.ravel()).reshape(pivots.shape)  # XLA vectorises along the last axis only
        total = squares.sum(0) + logs.sum((0, 2))
    is_lost = _is_singular(
        *lax.stop_gradient((pivots, sizes, error)), steps.gaps is not None and steps.gaps > 0
    )
    return jnp.where(is_lost, jnp.nan, total)


def _terms(state: Any, inputs: Any) -> tuple[Any, Any]:
    def advance(*now: Any) -> Any:
        following, (squares, pivots, sizes) = _advance(*now)
        return following, (squares + jnp.log(pivots).sum(-1), (pivots, sizes))

    return _scan(advance, state, inputs)


def _joined(arrays: Sequence[Any], axis: int) -> Any:
    leading = jnp.broadcast_shapes(*(array.shape[:2] for array in arrays))
    return jnp.concatenate([jnp.broadcast_to(array, (*leading, *array.shape[2:])) for array in arrays], axis)


def _advance(mean: Any, covariance: Any, spread: Any, y: Any, rows: Any, noise: Any, drift: Any) -> Any:
    """Takes each observation's share out of the rows below it. Those that are left give the next state."""
    width = y.shape[-1]
    chunk = 1 if width <= _ONE_BY_ONE else width
    means, start = applied(rows, mean), rows[..., :0] if spread is None else times(rows, spread)
    # A factor loses half as many digits as the variance that it stands for.
    weight = float(jnp.finfo(y.dtype).eps) ** 0.5 if chunk == 1 else 1
    sizes = (times(rows, covariance) * rows).sum(-1) + (noise**2).sum(-1) + weight * (start**2).sum(-1)
    squares: Any = 0
    pivots: list[Any] = []
    for first in range(0, width, chunk):
        pairs = (times(rows, covariance), rows), (noise, noise), (start, start)
        joint: Any = sum(times(left, right[:, :chunk].mT) for left, right in pairs if left.size)
        variance, cross = joint[:, :chunk], joint[:, chunk:]
        surprise = y[:, first : first + chunk] - means[:, :chunk]
        if chunk == 1:
            gain, pivot, square = cross / variance, variance[:, 0], surprise**2 / variance[:, 0]
        else:
            lower = factors.cholesky(variance)
            gain = factors.divided(lower, factors.divided(lower, cross.mT), transposed=True).mT
            pivot, square = diagonal(lower) ** 2, factors.solved(lower, surprise) ** 2
        squares, pivots = squares + square.sum(-1), [*pivots, pivot]
        means = means[:, chunk:] + applied(gain, surprise)
        rows, start, noise = (each[:, chunk:] - times(gain, each[:, :chunk]) for each in (rows, start, noise))
    covariance = times(times(rows, covariance), rows.mT) + times(noise, noise.mT)
    state = means if drift is None else means + drift, covariance, None if spread is None else start
    return state, (squares, jnp.concatenate(pivots, -1), lax.stop_gradient(sizes[:, :width]))


def _is_singular(pivots: Any, sizes: Any, error: Any, is_absent: Any) -> Any:
    """Whether some observation follows from earlier ones, up to rounding.

    It cannot follow from earlier steps if its own step's noise has full rank. Else rounding is judged by the
    largest variance of the series, since what is left of that may last for many steps.
    """
    own = times(error, error.mT).reshape(-1, *pivots.shape[-1:] * 2)
    is_bare = factors.is_singular(factors.cholesky(own), diagonal(own)).reshape(*error.shape[:2], 1)
    rounding = 8 * pivots.shape[-1] * float(jnp.finfo(pivots.dtype).eps)
    largest = jnp.where(is_absent, 0, sizes).max(0)
    return ~(is_absent | (pivots > rounding * jnp.where(is_bare, largest, sizes))).all((0, 2))
