"""How a `Tails` is put together from a formula that holds only inside the support."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from ppl._src.density.law import ODD_FRACTION, Tails
from ppl._src.inversion.rules.arithmetic import LOG_2

INF = math.inf
Function = Callable[..., Any]
Pair = tuple[Any, Any]  # the logs of the lower tail and of the upper


def log_complement(log_p: Any) -> Any:
    """log(1 - exp(log_p)), which is -inf with no slope where the chance is 1."""
    certain, likely = log_p >= 0, log_p > -LOG_2
    near, far = jnp.where(likely & ~certain, log_p, -1), jnp.where(likely, -1, log_p)
    return jnp.where(certain, -INF, jnp.where(likely, jnp.log(-jnp.expm1(near)), jnp.log1p(-jnp.exp(far))))


def from_one_tail(log_tail: Any, is_lower: Any) -> Pair:
    rest = log_complement(log_tail)
    return jnp.where(is_lower, log_tail, rest), jnp.where(is_lower, rest, log_tail)


def from_smaller(lower: Any, upper: Any) -> Pair:
    """For two forms that each keep their digits only while they are the smaller."""
    return from_one_tail(jnp.where(lower < upper, lower, upper), lower < upper)


def piecewise(
    inside: Callable[..., Pair],
    beyond: Callable[..., Pair] = lambda x, *p: (x == -INF, x == INF),
    point: Function = lambda *p: ODD_FRACTION,
    inverse: Function | None = None,
) -> Tails:
    """`beyond(x, *p)` flags where the lower tail is 0 and where it is 1. There `inside` sees `point(*p)`."""

    def tail(side: int, x: Any, *p: Any) -> Any:
        below, above = beyond(x, *p)
        value = inside(jnp.where(below | above, point(*p), x), *p)[side]
        return jnp.where(below, (-INF, 0)[side], jnp.where(above, (0, -INF)[side], value))

    return Tails(functools.partial(tail, 0), functools.partial(tail, 1), inverse)


def on_positives(inside: Callable[..., Pair], inverse: Function | None = None) -> Tails:
    return piecewise(inside, lambda x, *p: (x <= 0, x == INF), inverse=inverse)


def symmetric(log_beyond: Function, distance: Function | None = None) -> Tails:
    """`log_beyond(t, *p)` is the log of the tail past t >= 0, and `distance(log_tail, *p)` undoes it."""

    def inside(x: Any, *p: Any) -> Pair:
        far = log_beyond(jnp.where(x < 0, -x, x), *p)
        near = jnp.log1p(-jnp.exp(far))
        return jnp.where(x < 0, far, near), jnp.where(x < 0, near, far)

    def inverse(lower: Any, upper: Any, *p: Any) -> Any:
        assert distance is not None
        log_tail = jnp.where(lower < upper, lower, upper)
        t = jnp.where(log_tail == -INF, INF, distance(jnp.where(log_tail == -INF, -1, log_tail), *p))
        return jnp.where(lower < upper, -t, t)

    return piecewise(inside, inverse=inverse if distance else None)
