"""The forward algorithm: a'(after) = log sum over `before` of exp(a(before) + the terms of the step)."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ppl._src.density.logspace import finite_peak, log_sum


class Forward:
    """`shape` is that of a state at every step: time, and then independent chains.

    A table has `lead` axes for other labels, then an axis for each state, then axes that broadcast to the
    chains. One in `by_step` has each state twice, before the step and after it, and has time too.
    """

    def __init__(
        self,
        at_start: Sequence[Any],
        by_step: Sequence[Any],
        lead: int,
        counts: tuple[int, ...],
        shape: tuple[int, ...],
        reverse: bool,
    ) -> None:
        self._counts, self._length, self._reverse = counts, shape[0], reverse
        states = len(counts)

        def joint(logs: Any, sides: int) -> Any:
            """With one axis for all the states on each side, ahead of the others."""
            logs = jnp.moveaxis(logs, range(lead, lead + sides * states), range(sides * states))
            each = (logs.shape[side * states : (side + 1) * states] for side in range(sides))
            wide = [counts if math.prod(own) > 1 else own for own in each]
            rest = logs.shape[sides * states :]
            return jnp.broadcast_to(logs, (*sum(wide, ()), *rest)).reshape(*map(math.prod, wide), *rest)

        # Terms are kept apart by what they vary with, so that no table is larger than it must be.
        kinds: dict[tuple[bool, ...], Any] = {}
        for logs in (jnp.moveaxis(joint(logs, 2), 2 + lead, 0) for logs in by_step):
            kind = tuple(size > 1 for size in logs.shape[:3])
            kinds[kind] = kinds[kind] + logs if kind in kinds else logs
        self._timed = [logs for kind, logs in kinds.items() if kind[0]]
        self._fixed = [logs[0] for kind, logs in kinds.items() if not kind[0]]
        first = functools.reduce(jnp.add, (joint(logs, 1) for logs in at_start))
        rest = jnp.broadcast_shapes(first.shape[1:], shape[1:], *(logs.shape[3:] for logs in kinds.values()))
        dtype = jnp.result_type(first, *kinds.values())
        self._first = jnp.broadcast_to(first, (math.prod(counts), *rest)).astype(dtype)
        for logs in kinds.values():  # gives it their type under `shard_map`
            self._first += jnp.zeros_like(logs, shape=()) if jax.typeof(logs).mat.varying else 0

    def _joint(self, state: Any, terms: Sequence[Any]) -> tuple[Any, Any]:
        """The terms that depend on the state before, with its own; and those that do not."""
        tables = sorted([*terms, *self._fixed], key=jnp.size)
        paired = functools.reduce(jnp.add, (logs for logs in tables if len(logs) > 1), state[:, None])
        return paired, sum(logs[0] for logs in tables if len(logs) == 1)

    def _step(self, state: Any, terms: Sequence[Any]) -> tuple[Any, Any]:
        """The state is kept near zero, or float32 would lose its differences in a long series."""
        paired, after = self._joint(state, terms)
        following = jnp.broadcast_to(log_sum(paired) + after, state.shape)
        peak = finite_peak(following.max(0))
        return following - peak, peak

    def total(self) -> Any:
        last, peaks = lax.scan(self._step, self._first, self._timed, self._length, self._reverse)
        return log_sum(last) + peaks.sum(0)

    def sample(self, key: Any) -> list[Sequence[Any]]:
        """Each state's values before every step, after it, and at the start."""
        remember = lambda state, terms: (self._step(state, terms)[0], state)
        last, states = lax.scan(remember, self._first, self._timed, self._length, self._reverse)
        keys = jax.random.split(key, self._length + 1)

        def back(after: Any, sliced: Any) -> tuple[Any, Any]:
            key, state, terms = sliced
            paired = jnp.broadcast_to(self._joint(state, terms)[0], (len(state), *state.shape))
            before = jax.random.categorical(key, jnp.take_along_axis(paired, after[None, None], 1)[:, 0], 0)
            return before, (before, after)

        final = jax.random.categorical(keys[0], last, 0)
        start, paths = lax.scan(back, final, (keys[1:], states, self._timed), reverse=not self._reverse)
        return [jnp.unravel_index(path, self._counts) for path in (*paths, start)]
