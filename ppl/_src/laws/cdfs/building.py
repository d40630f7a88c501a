"""How a `LogTails` is put together from a formula that holds only inside the support."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from ppl._src.laws.law import ODD_FRACTION, LogTails
from ppl._src.special.logarithms import Pair, log1p
from ppl._src.special.smooth import smooth

INF = math.inf
Function = Callable[..., Any]


def piecewise(
    inside: Callable[..., Pair],
    beyond: Callable[..., Pair] = lambda x, *p: (x == -INF, x == INF),
    point: Function = lambda *p: ODD_FRACTION,
    inverse: Function | None = None,
) -> LogTails:
    """A `LogTails` from a formula that holds inside the support.

    `beyond(x, *p)` flags where the lower tail is 0 and where it is 1. There `inside` sees `point(*p)`.
    """

    def tail(side: int, x: Any, *p: Any) -> Any:
        below, above = beyond(x, *p)
        value = inside(jnp.where(below | above, point(*p), x), *p)[side]
        return jnp.where(below, (-INF, 0)[side], jnp.where(above, (0, -INF)[side], value))

    return LogTails(functools.partial(tail, 0), functools.partial(tail, 1), inverse)


def on_positives(inside: Callable[..., Pair], inverse: Function | None = None) -> LogTails:
    return piecewise(inside, lambda x, *p: (x <= 0, x == INF), inverse=inverse)


def symmetric(log_beyond: Function, distance: Function | None = None) -> LogTails:
    """The `LogTails` of a law that is symmetric about zero.

    `log_beyond(t, *p)` is the log of the tail past t >= 0, and `distance(log_tail, *p)` undoes it.
    """

    @smooth
    def inside(x: Any, *p: Any) -> Pair:
        far = log_beyond(jnp.where(x < 0, -x, x), *p)
        near = log1p(-jnp.exp(far))
        return jnp.where(x < 0, far, near), jnp.where(x < 0, near, far)

    def inverse(lower: Any, upper: Any, *p: Any) -> Any:
        assert distance is not None
        log_tail = jnp.where(lower < upper, lower, upper)
        t = jnp.where(log_tail == -INF, INF, distance(jnp.where(log_tail == -INF, -1, log_tail), *p))
        return jnp.where(lower < upper, -t, t)

    return piecewise(inside, inverse=inverse if distance else None)
