"""Inverses of monotone functions that have no closed form."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from ppl._src.analysis.owners import SHORTCUT


class Monotone(NamedTuple):
    """An elementwise `function(x, *known)` that is strictly monotone in x between `low` and `high`."""

    function: Callable[..., jax.Array]
    low: float
    high: float
    increasing: bool
    by_newton: bool = False  # quicker; but where the function is flat to rounding, it stops anywhere

    def slope(self, x: jax.Array, *known: jax.Array) -> jax.Array:
        return jax.jvp(lambda at: self.function(at, *known), (x,), (jnp.ones_like(x),))[1]


def _flip_negatives(bits: jax.Array) -> jax.Array:
    """Turns a float's bits into an integer that sorts as the float does, and back."""
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def search(monotone: Monotone, y: jax.Array, known: tuple[jax.Array, ...]) -> jax.Array:
    """Each step halves the number of floats left in a bracket, or is a step of Newton's that stays in it."""
    limits = jnp.finfo(y.dtype)
    integer = jnp.dtype(f"int{limits.bits}")
    as_float = lambda rank: lax.bitcast_convert_type(_flip_negatives(rank), y.dtype)
    as_rank = lambda x: _flip_negatives(lax.bitcast_convert_type(x, integer))

    def narrow(state: tuple[Any, ...]) -> tuple[Any, ...]:
        # The value comes from the step before, or XLA might round it differently for each end of the bracket.
        count, low, high, at, value, correction = state
        is_short = value < y if monotone.increasing else value > y
        # A NaN is an overflow towards one end, so the root lies towards zero from it.
        go_up = jnp.where(jnp.isnan(value), at < 0, is_short) | (count == 0)
        low, high = jnp.where(go_up, at, low), jnp.where(go_up, high, at)
        following = (low & high) + ((low ^ high) >> 1)
        if monotone.by_newton:
            low = jnp.where((value == y) & jnp.isfinite(y), at - 1, low)
            guess = as_rank(as_float(at) - correction)
            guess = jnp.where(guess != at, guess, jnp.where(go_up, at + 1, at - 1))
            # Only within a few powers of two; and halving takes over in the end, which bounds the steps.
            is_near = ((high >> 1) - (low >> 1) < 2 ** (limits.nmant + 1)) & (count < limits.bits // 2)
            following = jnp.where(is_near & (low < guess) & (guess < high), guess, following)
            following = jnp.where(low + 1 < high, following, high)
        x = as_float(following)
        value = monotone.function(x, *known).astype(y.dtype)
        if monotone.by_newton:
            correction = ((value - y) / monotone.slope(x, *known)).astype(y.dtype)
        return count + 1, low, high, following, value, correction

    finite = lambda end: min(max(end, float(limits.min)), float(limits.max))
    low, high = (as_rank(jnp.full_like(y, finite(end))) for end in (monotone.low, monotone.high))
    # Halving alone takes a known number of steps, so devices that share the array need not confer.
    is_open = lambda state: (state[1] + 1 < state[2]).any() if monotone.by_newton else state[0] <= limits.bits
    unknown = jnp.full_like(y, jnp.nan)
    with jax.named_scope(SHORTCUT):
        return as_float(lax.while_loop(is_open, narrow, (0, low, high, low, unknown, unknown))[2])


def first_float(holds: Callable[[jax.Array], jax.Array], like: jax.Array) -> jax.Array:
    """For each element, the least finite float from which a condition holds, or else the greatest."""
    step = Monotone(lambda x: holds(x).astype(like.dtype), -math.inf, math.inf, increasing=True)
    return search(step, jnp.ones_like(like), ())


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def root(monotone: Monotone, y: jax.Array, *known: jax.Array) -> jax.Array:
    """An x at which the function is y; or else, to the last bit, the x at which it passes y."""
    x = search(monotone, y, known)
    value = monotone.function(x, *known)
    overflows = (
        jnp.isinf(value) & jnp.isfinite(y) & (monotone.low < x) & (x < monotone.high)
    )  # before the root
    return jnp.where(jnp.isnan(y) | jnp.isnan(value) | overflows, jnp.nan, x)


def _root_jvp(monotone: Monotone, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    x, known = root(monotone, *primals), primals[1:]
    change = jnp.zeros_like(x) if isinstance(tangents[0], SymbolicZero) else tangents[0]
    for i, tangent in enumerate(tangents[1:]):
        if not isinstance(tangent, SymbolicZero):
            varied = lambda value, i=i: monotone.function(x, *known[:i], value, *known[i + 1 :])
            change -= jax.jvp(varied, (known[i],), (tangent,))[1]
    return x, change / monotone.slope(x, *known)


root.defjvp(_root_jvp, symbolic_zeros=True)
