"""Linear steps that add elements up, taken in logs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax, nn
from jax.extend.core import JaxprEqn

from ppl._src.ir.program import bind
from ppl._src.special.logarithms import Pair, from_smaller

SUMS = ("reduce_sum", "cumsum", "dot_general")


def log_sum_by(step: JaxprEqn, place: int, logs: Any, total: Callable[[Any], Any]) -> Any:
    """log(total(exp(logs))), where `total` sums as the step does over its operand at `place`.

    It is -inf where the terms are all far below the greatest along their axes.
    """
    name = step.primitive.name
    if name == "dot_general":
        axes = step.params["dimension_numbers"][0][place]
    else:
        axes = step.params["axes"] if name == "reduce_sum" else (step.params["axis"],)
    peak = lax.stop_gradient(jnp.max(logs, tuple(axes), keepdims=True))
    peak = jnp.where(jnp.isfinite(peak), peak, 0)
    sums = total(jnp.exp(logs - peak))
    if name == "dot_general":
        other = step.invars[1 - place].aval
        own = step.params["dimension_numbers"][0][1 - place]
        ones = jnp.ones([1 if axis in own else n for axis, n in enumerate(other.shape)], other.dtype)
        peak = bind(step, [peak, ones][:: 1 - 2 * place])[0]
    elif name == "reduce_sum":
        peak = peak.squeeze(axes)
    is_held = sums > jnp.finfo(sums.dtype).tiny ** 0.5
    return jnp.where(is_held, peak + jnp.log(jnp.where(is_held, sums, 1)), -jnp.inf)


def floored(logs: Any, total: Callable[[Any], Any]) -> Any:
    """JAX's sums in logs have no slope at -inf, so a floor stands in for it."""
    floor = jnp.finfo(logs.dtype).min / 4
    found = total(jnp.where(logs < floor, floor, logs))
    return jnp.where(found < floor / 2, -jnp.inf, found)


def running_shares(logs: Any, axis: int, reverse: bool) -> Pair:
    """The logs of the running sum of shares, and of what is yet to come."""
    running = lambda backwards: floored(logs, lambda x: lax.cumlogsumexp(x, axis, backwards))
    is_last = lax.broadcasted_iota(int, logs.shape, axis) == (0 if reverse else logs.shape[axis] - 1)
    rest = jnp.where(is_last, -jnp.inf, jnp.roll(running(not reverse), 1 if reverse else -1, axis))
    return from_smaller(running(reverse), rest)


def shares_between(logs: Any, axis: int, start: int, stop: int) -> Pair:
    """The logs of the sum of some shares, and of that of the others."""
    places = lax.broadcasted_iota(int, logs.shape, axis)
    is_in = (places >= start) & (places < stop)
    part = lambda mask: floored(jnp.where(mask, logs, -jnp.inf), lambda x: nn.logsumexp(x, axis))
    return from_smaller(part(is_in), part(~is_in))
