"""Laws of what is counted until a walk ends: on a few states, or at a level that it cannot jump over."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax, random

from ppl._src.analysis.intervals import Interval
from ppl._src.laws.cdfs.steps import of_counts
from ppl._src.laws.law import Law, Support, counts, nearest_integer
from ppl._src.laws.logspace import Pair, log_add, log_sum
from ppl._src.special.logarithms import from_smaller

_DOUBLINGS = 31  # a count has this many bits


def log_product(left: Any, right: Any) -> Any:
    """The matrix product, in logs."""
    return log_sum(left[..., None] + right[..., None, :, :], -2)


def _onward(row: Any, matrix: Any) -> Any:
    return log_sum(row[..., None] + matrix, -2)


def log_visits(moves: Any, ends: Any) -> Any:
    """The sum of `moves ** k @ ends` over all k, in logs. No term is subtracted, so small ones stay exact."""

    @jax.checkpoint
    def doubled(state: Pair, _: None) -> tuple[Pair, None]:
        power, total = state
        return (log_product(power, power), log_add(total, log_product(power, total))), None

    ends = jnp.broadcast_to(ends, jnp.broadcast_shapes(moves.shape[:-2], ends.shape[:-2]) + ends.shape[-2:])
    return lax.scan(doubled, (moves, ends), length=_DOUBLINGS)[0][1]


def _after(count: Any, start: Any, moves: Any, ends: Any) -> Pair:
    """The log chances of each state after that many moves, and of having ended before."""
    count, rows = (
        count.astype(jnp.int32),
        jnp.broadcast_shapes(count.shape, start.shape[:-1], moves.shape[:-2]),
    )

    @jax.checkpoint
    def doubled(state: tuple[Any, ...], bit: Any) -> tuple[tuple[Any, ...], None]:
        (now, ended, power, ending), is_set = state, (count >> bit) & 1 == 1
        ended = jnp.where(is_set, log_add(ended, log_sum(now + ending, -1)), ended)
        now = jnp.where(is_set[..., None], _onward(now, power), now)
        ending = log_add(ending, log_sum(power + ending[..., None, :], -1))
        return (now, ended, log_product(power, power), ending), None

    ends = jnp.broadcast_to(ends, jnp.broadcast_shapes(ends.shape, moves.shape[:-1]))
    now = jnp.broadcast_to(start, jnp.broadcast_shapes((*rows, 1), ends.shape))
    first = now, jnp.full_like(now[..., 0], -jnp.inf), moves, ends
    return lax.scan(doubled, first, jnp.arange(_DOUBLINGS, dtype=jnp.int32))[0][:2]


def _chain_tails(count: Any, start: Any, moves: Any, ends: Any, eventually: Any) -> Pair:
    now, ended = _after(count + 1, start, moves, ends)
    return from_smaller(ended, log_sum(now + eventually, -1))


# P(n) = start @ moves ** n @ ends, all in logs. The last parameter is the sum of `moves ** n @ ends` over n.
CHAIN_LENGTH = Law(
    "length of a Markov chain",
    lambda count, start, moves, ends, _: log_sum(_after(count, start, moves, ends)[0] + ends, -1),
    counts(0, lambda *p: 2.0**_DOUBLINGS - 256),
    log_tails=of_counts(_chain_tails, 0, lambda *p: 2.0**_DOUBLINGS - 256),
    parameter_ranks=[1, 2, 1, 1],
)


def chain_length(shape: tuple[int, ...], key: Any, start: Any, moves: Any, ends: Any, eventually: Any) -> Any:
    """A draw from `CHAIN_LENGTH`. Ending is one more state, which is never left."""
    size = start.shape[-1]
    onward = jnp.broadcast_to(moves + eventually[..., None, :], (*shape, size, size))
    choices = jnp.concatenate([onward, jnp.broadcast_to(ends[..., None], (*shape, size, 1))], -1)

    def step(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        (key, own), now = random.split(state[0]), state[1]
        row = jnp.take_along_axis(choices, now[..., None, None], -2, mode="clip")[..., 0, :]
        now = jnp.where(now < size, random.categorical(own, row), now)
        return key, now, state[2] + (now < size)

    key, own = random.split(key)
    first = random.categorical(own, start + eventually, shape=shape)
    return lax.while_loop(lambda state: (state[1] < size).any(), step, (key, first, 0 * first))[2]


@functools.cache
def first_passage(family: Law, start: int, scale: int) -> Law:
    """The total of the draws, until steps of `start + scale * draw`, each at least -1, have gone down by k.

    The parameters are k, and those of one draw. Of the paths that are down by k after n steps, the share that
    are so for the first time is k / n.
    """
    steps = lambda total, k: (k + scale * total) * -start
    outside: Any = family.support.outside

    def log_mass(total: Any, k: Any, size: Any, *shared: Any) -> Any:
        n, is_there = jnp.maximum(steps(total, k), 1), k == 0
        logs = sum(family.addends(total, size * n, *shared)) + jnp.log(jnp.where(is_there, 1, k) / n)
        return jnp.where(is_there, 0, logs)

    def is_outside(total: Any, k: Any, size: Any, *shared: Any) -> Any:
        n = steps(total, k)
        return (n < k) | ((k == 0) & (total != 0)) | outside(total, size * jnp.maximum(n, 1), *shared)

    straight = lambda _, k, *p: -k * (1 + start) / scale
    support = Support(is_outside, straight, lambda *p: Interval(0, math.inf, True), nearest_integer)
    return Law(f"{family.name} total at a first passage", log_mass, support)


def passage_total(
    draw: Callable[..., Any], start: int, scale: int, key: Any, k: Any, size: Any, *p: Any
) -> Any:
    """A draw from `first_passage`. It takes k steps at once, since fewer cannot arrive."""

    def leap(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        (key, own), left = random.split(state[0]), state[1]
        found = jnp.where(left > 0, draw(own, size * left, *p, shape=left.shape), 0).astype(left.dtype)
        return key, left + start * left + scale * found, state[2] + found

    return lax.while_loop(lambda state: (state[1] > 0).any(), leap, (key, k, 0 * k))[2]
