"""Tries whose chance of stopping moves with states that hold no draw, as a hazard does with age."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax, random
from jax.extend.core import Var

from ppl._src.analysis.flags import assuming, root_flag
from ppl._src.analysis.intervals import Interval
from ppl._src.density.rows import Derive
from ppl._src.density.stopping.accepted import odds_of
from ppl._src.density.stopping.counts import Outcome
from ppl._src.ir.primitives import is_key
from ppl._src.ir.program import Program, trace
from ppl._src.laws.cdfs.steps import of_counts
from ppl._src.laws.law import Law, Support, nearest_integer
from ppl._src.laws.logspace import Pair, log_add
from ppl._src.special.logarithms import from_smaller

_RUN = 32
MAX_TRIES = _RUN**2  # a longer wait scores NaN
# (states, *parameters) -> the logs of the chances to go on and to stop, and the states if it goes on
Advance = Callable[..., tuple[Pair, list[Any]]]


def _waited(advance: Advance, count: int, lanes: tuple[int, ...], n: Any, *operands: Any) -> list[Any]:
    """The log chances of stopping at try n, by then, and later. The first `count` operands are the states."""
    n, real = jnp.broadcast_to(n, lanes), jnp.result_type(float)
    wide = lambda flag, x: (
        flag.reshape(lanes + (1,) * (x.ndim - len(lanes))) if x.shape[: len(lanes)] == lanes else flag.any()
    )

    def step(carry: tuple[list[Any], list[Any]], turn: Any) -> tuple[Any, None]:
        (_, stopped, going), states = carry
        (goes, stops), following = advance(states, *operands[count:])
        logs = [going + stops, log_add(stopped, going + stops), going + goes]
        logs = [jnp.where(turn <= n, new.astype(real), old) for new, old in zip(logs, carry[0])]
        return (logs, [jnp.where(wide(turn < n, x), x, old) for x, old in zip(following, states)]), None

    @jax.checkpoint
    def run(carry: Any, turns: Any) -> tuple[Any, None]:
        return lax.cond((turns[0] <= n).any(), lambda: lax.scan(step, carry, turns)[0], lambda: carry), None

    start = [jnp.full(lanes, log, real) for log in (-jnp.inf, -jnp.inf, 0)], list(operands[:count])
    logs = lax.scan(run, start, 1 + jnp.arange(MAX_TRIES).reshape(_RUN, _RUN))[0][0]
    is_past = n > MAX_TRIES
    beyond = jnp.where(logs[2] == -jnp.inf, -jnp.inf, jnp.nan)
    return [jnp.where(is_past, beyond, logs[0]), logs[1], jnp.where(is_past, beyond, logs[2])]


def _sampled(advance: Advance, count: int, lanes: tuple[int, ...], key: Any, *operands: Any) -> Any:
    def step(carry: tuple[Any, Any, Any, list[Any]]) -> tuple[Any, Any, Any, list[Any]]:
        (key, own), (_, going, tries, states) = random.split(carry[0]), carry
        (goes, _), following = advance(states, *operands[count:])
        return key, going & random.bernoulli(own, jnp.exp(goes), lanes), tries + going, following

    start = key, jnp.ones(lanes, bool), jnp.zeros(lanes, int), list(operands[:count])
    return lax.while_loop(lambda carry: carry[1].any(), step, start)[2]


def outlived(derive: Derive, outcome: Outcome) -> bool:
    """Whether the loop is of this kind. If so, the outcome is filled in."""
    loop, step = outcome.loop, outcome.loop.step
    flag, goes_on = root_flag(loop.inner, step.outputs[-1])
    going = assuming(step, {flag: goes_on})
    places = loop.memory(going, [flag])
    onward: Program = going.computing([going.outputs[i] for i in places])
    is_sure = onward.descendants(var for var in onward.inputs if is_key(var.aval)).isdisjoint(onward.outputs)
    if loop.bound is not None or not places or not is_sure or flag not in loop.inner.varying:
        return False
    holders = {i: Var(loop.states[i].aval) for i in places}
    rows, moves = (loop.rows(program, holders) for program in (step.computing(step.outputs[-1:]), onward))
    leaves = [var for var in dict.fromkeys([*rows.leaves, *moves.leaves]) if var not in holders.values()]

    def advance(states: Sequence[Any], *values: Any) -> tuple[Pair, list[Any]]:
        given = dict(zip([*holders.values(), *leaves], [*states, *values]))
        following = moves.sampler.pruned()(None, *map(given.get, moves.leaves))
        return odds_of(derive, rows, *map(given.get, rows.leaves)), list(following)

    parameters = [*(loop.firsts[i] for i in places), *leaves]
    trace(lambda *xs: advance(xs[: len(places)], *xs[len(places) :]), *(var.aval for var in parameters))
    waited = functools.partial(_waited, advance, len(places), loop.lanes)
    law = Law(
        "tries at a changing hazard",
        lambda n, *p: waited(n, *p)[0],
        Support(
            lambda n, *p: n < 1, lambda n, *p: 1, lambda *p: Interval(1, math.inf, True), nearest_integer
        ),
        takes_floats=False,
        log_tails=of_counts(lambda n, *p: from_smaller(*waited(n, *p)[1:]), 1),
        depth=1,
    )
    sampler = functools.partial(_sampled, advance, len(places), loop.lanes)
    goes = outcome.call(loop.goes, *loop.equation.invars)
    steps, last = (
        outcome.started(var, goes)
        for var in outcome.bounded(outcome.draw(law, parameters, outcome.count_type(), sampler))
    )
    return all(outcome.tally(index, {flag: not goes_on}, steps, last) for index in loop.wanted)
