"""A loop that moves among a few states until it is absorbed, as in the gambler's ruin.

The states are found by running the step, and the chances of moving between them come from the pipeline. Any
chance of a state that was not found makes the density NaN.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jax.extend.core import Var

from ppl._src.density.label import count_of
from ppl._src.density.model import Model
from ppl._src.density.rows import PROBES, Derive, made_up
from ppl._src.density.stopping.counts import Outcome
from ppl._src.density.stopping.view import Stopping
from ppl._src.errors import Cause, Refusal
from ppl._src.ir.primitives import is_float
from ppl._src.ir.program import Program
from ppl._src.laws.discrete import tabled
from ppl._src.laws.logspace import log_add, log_sum
from ppl._src.laws.passages import CHAIN_LENGTH, chain_length, log_product, log_visits
from ppl._src.normalise.accumulators import increment_of

MAX_STATES = 128
_MOST_TERMS = 2**26  # in one product of matrices, over all lanes
_TRIES = 2048  # from each state, over all lanes
_FINDING = 2  # the first probes, which give valid probabilities; the others must show nothing new
State = tuple[int, ...]  # the elements of one lane's states, and then whether it goes on


class _Chain:
    """`step` gives the states at some `places`, whether the loop goes on, and whether the move counts."""

    def __init__(self, loop: Stopping, places: Sequence[int], step: Program) -> None:
        self.loop, self.places, self.lanes = loop, places, loop.lanes
        self.holders = {i: Var(loop.states[i].aval) for i in places}
        self.rows = loop.rows(step, self.holders)
        self.leaves = [var for var in self.rows.leaves if var not in self.holders.values()]

    def packed(self, *values: Any) -> Any:
        return jnp.concatenate([x.reshape(*self.lanes, -1).astype(jnp.int32) for x in values], -1)

    def unpacked(self, state: Any) -> list[Any]:
        avals, state = [var.aval for var in self.holders.values()], jnp.asarray(state)
        state = jnp.broadcast_to(state, (*self.lanes, state.shape[-1]))
        parts = jnp.split(state, np.cumsum([aval.size // math.prod(self.lanes) for aval in avals]), -1)
        return [x.reshape(aval.shape).astype(aval.dtype) for x, aval in zip(parts, avals)]

    def operands(self, state: Any, leaves: Sequence[Any]) -> list[Any]:
        given = dict(zip([*self.leaves, *self.holders.values()], [*leaves, *self.unpacked(state)]))
        return [given[var] for var in self.rows.leaves]

    def starts(self) -> set[State] | None:
        """With either verdict of the first test, unless that is known at trace time."""
        model, firsts = self.loop.model, [self.loop.firsts[i] for i in self.places]
        choices = []
        for var in firsts:
            span = model.ranges[var]
            if not span.is_integer:
                return None
            if model.graph.is_static(var):
                own = np.asarray(model.graph.static(var), int).reshape(math.prod(self.lanes), -1)
                choices.append(set(map(tuple, own.tolist())))
            elif var.aval.shape == self.lanes and count_of(span) <= MAX_STATES:
                choices.append({(x,) for x in range(int(span.low), int(span.high) + 1)})
            else:
                return None
        if math.prod(map(len, choices)) > MAX_STATES:
            return None
        return {sum(parts, ()) for parts in itertools.product(*choices)}

    def explored(self) -> list[State] | None:
        """Every state that can be reached; None if they are too many, or the arguments decide which."""
        loop, key = self.loop, self.rows.sampler.inputs[0].aval
        limits = [outer for var, outer in zip(loop.goes.inputs, loop.consts) if var in loop.read_by_test]
        if (starts := self.starts()) is None or not all(map(loop.model.graph.is_static, limits)):
            return None

        def begun(state: Any) -> Any:
            given = {len(loop.consts) + i: x for i, x in zip(self.places, self.unpacked(state))}
            operands = (given.get(i, loop.known(var)) for i, var in enumerate(loop.equation.invars))
            return self.packed(*given.values(), *loop.goes(*operands))

        def moved(state: Any, scale: Any) -> Any:
            operands = self.operands(state, made_up(loop.model, self.leaves, scale))
            keys = random.split(random.key(0, dtype=key.dtype), -(-_TRIES // math.prod(self.lanes)))
            return jax.vmap(lambda key: self.packed(*self.rows.sampler(key, *operands)[:-1]))(keys)

        distinct = lambda rows: set(
            map(tuple, np.unique(np.reshape(rows, (-1, rows.shape[-1])), axis=0).tolist())
        )
        with jax.core.eval_context():
            onward = jax.jit(jax.vmap(moved, (None, 0)))
            found = sorted(
                distinct(np.asarray(jax.jit(jax.vmap(begun))(np.array([(*s, 1) for s in starts]))))
            )
            others = set[State]()
            for state in (state for state in found if state[-1]):
                reached = np.asarray(onward(np.array(state), PROBES[PROBES > 0]))
                found += sorted(distinct(reached[:_FINDING]).difference(found))
                others |= distinct(reached[_FINDING:])
                if len(others.union(found)) > MAX_STATES:
                    return None
        ends = sum(not state[-1] for state in found)
        return sorted(found, key=lambda s: -s[-1]) if others <= set(found) and 0 < ends < len(found) else None

    def moves(self, derive: Derive, states: np.ndarray, *leaves: Any) -> list[Any]:
        """The log chances of the moves that do not count, and of those that do. None leaves a last state."""
        size = len(states)

        def code(_: Any, *outputs: Any) -> Any:
            is_state = (self.packed(*outputs[:-1])[..., None, :] == states).all(-1)
            place = (is_state * np.arange(1, size + 1, dtype=np.int32)).sum(-1)
            return jnp.where(place > 0, place + size * jnp.asarray(outputs[-1], place.dtype), 0)

        rows = self.rows.then(code)
        table = lambda state: rows.table(derive, range(2 * size + 1), *self.operands(state, leaves))
        logs = jax.vmap(table, out_axes=-2)(states[states[:, -1] == 1])
        if (terms := math.prod(logs.shape[:-2]) * size**3) > _MOST_TERMS:
            reason = f"a loop among {size} states takes {terms:,} terms, and the limit is {_MOST_TERMS:,}"
            raise Refusal(reason, cause=Cause.TOO_LARGE)
        logs = logs[..., 1:] + jnp.where(logs[..., :1] == -jnp.inf, 0, jnp.nan)
        rest = [(0, 0)] * len(self.lanes) + [(0, size - logs.shape[-2]), (0, 0)]
        return jnp.split(jnp.pad(logs, rest, constant_values=-jnp.inf), 2, -1)


def _counted(outcome: Outcome, counters: Sequence[int]) -> Program | None:
    """The step, and after its outputs whether it adds to the one count that is kept."""
    loop = outcome.loop
    found = [increment_of(loop.step, loop.states[i], loop.step.outputs[i]) for i in counters]
    increments = [own[1] for own in found if own and own[0] == "add"]
    if len(increments) < len(counters):
        return None
    if all(map(outcome.known, increments)):
        always = Var(loop.step.outputs[-1].aval)
        constants = loop.step.constants | {always: np.ones(loop.lanes, bool)}
        return Program(loop.step.inputs, loop.step.equations, (*loop.step.outputs, always), constants)
    program, (flag,) = increments[0], increments[0].outputs
    is_one = len(counters) == 1 and Model(program).is_flag(flag) and flag.aval.shape == loop.lanes
    return program.computing([*loop.step.outputs, flag]) if is_one else None


def absorbed(derive: Derive, outcome: Outcome) -> bool:
    """Whether the loop is of this kind. If so, the outcome is filled in."""
    loop, step = outcome.loop, outcome.loop.step
    places = loop.memory(step, step.outputs[-1:], loop.tested())
    counters = [i for i in loop.wanted if i not in places and not loop.is_fresh(step, step.outputs[i])]
    places = sorted({*places, *loop.wanted}.difference(counters))
    if loop.bound is not None or not places or (whole := _counted(outcome, counters)) is None:
        return False
    is_whole = lambda i: not is_float(loop.states[i].aval) or loop.is_whole(i)
    is_own = lambda i: loop.states[i].aval.shape[: len(loop.lanes)] == loop.lanes and is_whole(i)
    if not all(map(is_own, places)) or not set(loop.states_behind(whole, whole.outputs[-1:])) <= set(places):
        return False
    chain = _Chain(loop, places, whole.computing([*(whole.outputs[i] for i in places), *whole.outputs[-2:]]))
    if (found := chain.explored()) is None:
        return False
    states, counts_steps = np.array(found, np.int32), whole.outputs[-1] in whole.constants
    going, shown = int(states[:, -1].sum()), [i for i in places if i in loop.wanted]

    def tables(idle: Any, counting: Any, *now: Any) -> list[Any]:
        start = jnp.where((chain.packed(*now)[..., None, :] == states).all(-1), 0, -jnp.inf).astype(
            idle.dtype
        )
        stays = jnp.where(np.eye(len(states), dtype=bool), 0, -jnp.inf).astype(idle.dtype)
        between = stays if counts_steps else log_visits(idle, stays)
        ends = [between[..., going:], log_visits(log_add(idle, counting), stays[:, going:])]
        ends = ends if shown else [log_sum(logs, -1)[..., None] for logs in ends]
        moves = counting if counts_steps else log_product(between, counting)
        return [start, moves, *ends, log_sum(start[..., None] + ends[1], -2)]

    logs = outcome.calls(functools.partial(chain.moves, derive, states), *chain.leaves)
    now = [*(loop.firsts[i] for i in places), outcome.call(loop.goes, *loop.equation.invars)]
    start, moves, *ends, chances = outcome.calls(tables, *logs, *now)
    if (size := chances.aval.shape[-1]) > 1:
        pick = lambda key, logs: random.categorical(key, logs, shape=loop.lanes)
        last = outcome.draw(tabled(size), [chances], outcome.count_type(), pick)
        ends = [outcome.call(_given_the_end, var, chances, last) for var in ends]
    else:
        last, ends = (
            outcome.call(lambda: jnp.zeros((), int)),
            [outcome.call(lambda x: x[..., 0], v) for v in ends],
        )
    values = outcome.calls(lambda last: chain.unpacked(jnp.asarray(states[going:])[last]), last)
    outcome.values.update((i, var) for i, var in zip(places, values) if i in shown)
    if not counters:
        return True
    sampler = functools.partial(chain_length, loop.lanes)
    count = outcome.draw(CHAIN_LENGTH, [start, moves, *ends], outcome.count_type(), sampler)
    if counts_steps:
        return all(outcome.tally(i, {}, count, count) for i in counters)
    outcome.values[counters[0]] = outcome.call(
        lambda x, n: x + n.astype(x.dtype), loop.firsts[counters[0]], count
    )
    return True


def _given_the_end(logs: Any, chances: Any, last: Any) -> Any:
    is_last = last[..., None] == np.arange(chances.shape[-1])
    given = logs - jnp.where(chances == -jnp.inf, 0, chances)[..., None, :]
    return jnp.where(is_last[..., None, :], given, 0).sum(-1)
