"""The forward algorithm: a'(after) = log sum over `before` of exp(a(before) + the terms of the step)."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ppl._src.analysis.owners import module_for
from ppl._src.density.integrate.discrete.grouping import at_chosen, gathered, other_owners
from ppl._src.density.joint import Chosen, Factor, Plan
from ppl._src.density.label import MAX_STATES, Label, MarkovChain, too_many_states
from ppl._src.laws.logspace import finite_peak, log_add, log_sum


def _joint(state: Any, factors: Sequence[Any]) -> tuple[Any, Any]:
    """One step's terms that depend on the state before it, with that state's own; and those that do not."""
    factors = sorted(factors, key=jnp.size)
    paired = functools.reduce(jnp.add, (logs for logs in factors if len(logs) > 1), state[:, None])
    return paired, sum(logs[0] for logs in factors if len(logs) == 1)


def _befores(first: Any, afters: Any, reverse: bool) -> Any:
    return jnp.concatenate([afters[1:], first[None]] if reverse else [first[None], afters[:-1]])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _filtered(length: int, reverse: bool, first: Any, timed: list[Any], fixed: list[Any]) -> tuple[Any, Any]:
    """The state after each step, and what was taken from it: float32 needs it kept near zero."""

    def step(state: Any, terms: list[Any]) -> tuple[Any, Any]:
        paired, after = _joint(state, [*terms, *fixed])
        following = jnp.broadcast_to(log_sum(paired) + after, state.shape)
        peak = finite_peak(following.max(0))
        return following - peak, (following - peak, peak)

    return lax.scan(step, first, timed, length, reverse)[1]


@_filtered.defjvp
def _filtered_jvp(length: int, reverse: bool, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """The filter's derivative. Its weights are computed for all steps at once, so XLA can fuse the loop."""
    (first, timed, fixed), (first_change, timed_changes, fixed_changes) = primals, tangents
    afters, peaks = _filtered(length, reverse, *primals)

    def linearised(state: Any, terms: list[Any], changes: list[Any]) -> tuple[Any, Any]:
        paired = _joint(state, [*terms, *fixed])[0]
        weights = jnp.exp(paired - finite_peak(paired.max(0)))
        weights /= jnp.maximum(weights.sum(0), 0.5)  # the sum is at least 1, unless it is 0
        pushes = [(weights * c).sum(0) if len(c) > 1 else c[0] for c in (*changes, *fixed_changes)]
        return weights, functools.reduce(jnp.add, pushes)

    def step(change: Any, sliced: tuple[Any, Any]) -> tuple[Any, Any]:
        return (jnp.broadcast_to((change[:, None] * sliced[0]).sum(0) + sliced[1], change.shape),) * 2

    steps = jax.vmap(linearised)(_befores(first, afters, reverse), timed, timed_changes)
    return (afters, peaks), (lax.scan(step, first_change, steps, reverse=reverse)[1], jnp.zeros_like(peaks))


class Forward:
    """The forward algorithm over the terms of one Markov chain.

    A state's axes are time, and then independent chains.

    A table has `lead` axes for other labels, then an axis for each state, then axes that broadcast to the
    chains. One in `by_step` has each state twice, before the step and after it, and has time too.
    """

    def __init__(
        self,
        at_start: Sequence[Any],
        by_step: Sequence[Any],
        lead: int,
        chain: MarkovChain,
    ) -> None:
        shape, states = chain.states[0].before.shape, len(chain.states)
        counts, self._moves = (tuple(label.count for label in chain.labels[side::3]) for side in range(2))
        self._chain, self._counts, self._length, self._reverse = chain, counts, shape[0], chain.reverse

        def joint(logs: Any, sides: int) -> Any:
            """The log terms with one leading axis for all the states on each side of a step."""
            logs = jnp.moveaxis(logs, range(lead, lead + sides * states), range(sides * states))
            each = (logs.shape[side * states : (side + 1) * states] for side in range(sides))
            wide = [whole if math.prod(own) > 1 else own for own, whole in zip(each, (counts, self._moves))]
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

    def _states(self) -> tuple[Any, Any]:
        return _filtered(self._length, self._reverse, self._first, self._timed, self._fixed)

    def total(self) -> Any:
        states, peaks = self._states()
        return log_sum(states[0 if self._reverse else -1]) + peaks.sum(0)

    def sample(self, key: Any) -> list[Sequence[Any]]:
        """Each state's values before every step, after it, and at the start."""
        afters = self._states()[0]
        last, states = afters[0 if self._reverse else -1], _befores(self._first, afters, self._reverse)
        keys = jax.random.split(key, self._length + 1)

        def back(after: Any, sliced: Any) -> tuple[Any, Any]:
            key, state, terms = sliced
            paired = jnp.broadcast_to(_joint(state, [*terms, *self._fixed])[0], (len(state), *state.shape))
            before = jax.random.categorical(key, jnp.take_along_axis(paired, after[None, None], 1)[:, 0], 0)
            return before, (before, after)

        final = jax.random.categorical(keys[0], last, 0)
        start, paths = lax.scan(back, final, (keys[1:], states, self._timed), reverse=not self._reverse)
        return [jnp.unravel_index(path, self._counts) for path in (*paths, start)]


class Trapped(Forward):
    """For two states, of which one is never left. A path is when it falls in, so the loops only add."""

    def total(self) -> Any:
        trap, shape = self._chain.states[0].trap, (self._length, *self._first.shape[1:])
        assert trap is not None

        def terms(before: int, after: int) -> Any:
            tables = [*self._timed, *(logs[None] for logs in self._fixed)]
            each = (logs[:, before % logs.shape[1], after % logs.shape[2]] for logs in tables)
            return jnp.broadcast_to(functools.reduce(jnp.add, each), shape)

        def sums(first: Any, steps: Any, reverse: bool) -> tuple[Any, Any]:
            return lax.scan(lambda total, step: (total + step, total), first, steps, reverse=reverse)

        never, until = sums(self._first[1 - trap], terms(1 - trap, 1 - trap), self._reverse)
        always, since = sums(jnp.zeros_like(never), terms(trap, trap), not self._reverse)
        return log_add(log_sum(until + terms(1 - trap, trap) + since), never, self._first[trap] + always)


class Counting(Forward):
    """For a chain with counters. Few states lead to each, so a step costs only as much as the states."""

    @functools.cached_property
    def _ways(self) -> np.ndarray:
        """For each state, the flat pairs of an earlier state and a move that lead to it; or -1."""
        places, states = (
            np.indices((*self._counts, *self._moves)).reshape(2, len(self._counts), -1),
            self._chain.states,
        )
        lands = [b + a + int(s.after.span.low) if s.is_counter else a for s, b, a in zip(states, *places)]
        pairs = np.flatnonzero(np.all([(x >= 0) & (x < count) for x, count in zip(lands, self._counts)], 0))
        lands = np.ravel_multi_index([x[pairs] for x in lands], self._counts)
        order = np.argsort(lands, kind="stable")
        turns = np.arange(order.size) - np.searchsorted(lands[order], lands[order])
        ways = np.full((math.prod(self._counts), turns.max() + 1), -1)
        ways[lands[order], turns] = pairs[order]
        return ways

    def _arriving(self, state: Any, terms: list[Any]) -> Any:
        paired = functools.reduce(jnp.add, [*terms, *self._fixed], state[:, None])
        paired = jnp.broadcast_to(paired, (len(state), math.prod(self._moves), *state.shape[1:])).reshape(
            -1, *state.shape[1:]
        )
        return jnp.concatenate([paired, jnp.full_like(paired[:1], -jnp.inf)])[self._ways]

    def _states(self) -> tuple[Any, Any]:
        @jax.checkpoint
        def step(state: Any, terms: list[Any]) -> tuple[Any, Any]:
            following = log_sum(self._arriving(state, terms), 1)
            peak = finite_peak(following.max(0))
            return following - peak, (following - peak, peak)

        return lax.scan(step, self._first, self._timed, self._length, self._reverse)[1]

    def sample(self, key: Any) -> list[Sequence[Any]]:
        afters, keys = self._states()[0], jax.random.split(key, self._length + 1)

        def back(after: Any, sliced: Any) -> tuple[Any, Any]:
            key, state, terms = sliced
            way = jax.random.categorical(
                key, jnp.take_along_axis(self._arriving(state, terms), after[None, None], 0)[0], 0
            )
            before, move = jnp.divmod(
                jnp.asarray(self._ways)[after, way].astype(after.dtype), math.prod(self._moves)
            )
            return before, (before, move)

        final = jax.random.categorical(keys[0], afters[0 if self._reverse else -1], 0)
        steps = keys[1:], _befores(self._first, afters, self._reverse), self._timed
        start, paths = lax.scan(back, final, steps, reverse=not self._reverse)
        return list(map(jnp.unravel_index, (*paths, start), (self._counts, self._moves, self._counts)))


@dataclasses.dataclass(frozen=True)
class ForwardAlgorithm:
    """The integrator of a Markov chain. It goes after the labels that can be enumerated."""

    chain: MarkovChain

    @property
    def labels(self) -> Sequence[Label]:
        return self.chain.labels

    def cost(self, factors: Sequence[Factor]) -> tuple[int, ...]:
        return (1,)

    def plan(self, factors: Sequence[Factor]) -> Plan | None:
        chain, clashes = self.chain, []
        befores, afters, starts = (chain.labels[i::3] for i in range(3))
        steps, rows = befores[0].shape, starts[0].shape
        size, places, by_row = math.prod(rows), {}, {}
        if math.prod(label.count for label in (*befores, *afters)) > MAX_STATES:
            raise too_many_states(befores)
        for factor in factors:
            own = [factor.owners[label] for label in chain.labels if label in factor.owners]
            xp = module_for(*own)
            places[factor] = mine = functools.reduce(xp.maximum, own)
            by_row[factor] = xp.where(mine < 0, -1, mine % size)
            clash = functools.reduce(xp.logical_or, (((o >= 0) & (o != mine)).any() for o in own))
            if xp is np and clash:
                return None
            clashes += [clash] if xp is jnp else []
            if not factor.owners.keys().isdisjoint(starts) and not factor.owners.keys().isdisjoint(
                [*befores, *afters]
            ):
                return None
        if (found := other_owners(by_row, chain.labels, rows)) is None:
            return None
        others, clashes = found[0], clashes + found[1]
        at_start, by_step = list[Any](), list[Any]()
        for factor, mine in places.items():
            is_start = not factor.owners.keys().isdisjoint(starts)
            axes, shape = ([*others, *starts], rows) if is_start else ([*others, *befores, *afters], steps)
            (at_start if is_start else by_step).append(gathered(factor.on(axes), factor.shape, mine, shape))
        kind = Counting if any(state.is_counter for state in chain.states) else Forward
        kind = Trapped if [state.trap is not None for state in chain.states] == [True] else kind
        forward = lambda first, rest, lead: kind(first, rest, lead, chain)
        total = forward(at_start, by_step, len(others)).total()
        result = Factor(total, others, rows, next(iter(places)).plate)

        def sample(key: Any, chosen: Chosen) -> Chosen:
            first, rest = (
                [at_chosen(logs, 0, others, chosen) for logs in some] for some in (at_start, by_step)
            )
            paths = forward(first, rest, 0).sample(key)
            return {
                label: x for own, path in zip((befores, afters, starts), paths) for label, x in zip(own, path)
            }

        return Plan(chain.labels, by_row, result, sample, clashes)
