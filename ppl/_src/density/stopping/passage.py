"""Steps until a running total passes a limit.

With coins, the failures on the way are negative binomial. With exponential gaps, the steps that fall short
are Poisson, and the overshoot is one more gap. With gamma gaps, n steps fall short if their gamma sum does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax.numpy as jnp
from jax import lax, random
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.flags import root_flag
from ppl._src.density.model import Model
from ppl._src.density.rows import Derive, Rows, rows_behind
from ppl._src.density.stopping.accepted import odds_of
from ppl._src.density.stopping.counts import Outcome
from ppl._src.density.stopping.descents import walked
from ppl._src.density.stopping.repeats import as_member
from ppl._src.ir.primitives import COMPARISONS, ordered
from ppl._src.ir.program import Program
from ppl._src.laws.continuous import EXPONENTIAL, GAMMA
from ppl._src.laws.count_sums import RENEWALS
from ppl._src.laws.discrete import FAILURES_OF_LOGS, POISSON


def gamma_gaps(rows: Rows) -> Program | None:
    """`as_member`, for rows that are gammas."""
    found = as_member(rows)
    return found[1] if found and found[0] is GAMMA else None


def renewals(draw: Callable[..., Var], room: Var, shape: Sequence[Var], aval: Any) -> Var:
    """The number of gaps of unit scale that fit in the room. `draw` is as in `Outcome`."""
    if not shape:
        return draw(POISSON, [room], aval, lambda key, room: random.poisson(key, room, aval.shape))

    def sampler(key: Any, a: Any, room: Any) -> Any:
        def step(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
            key, own = random.split(state[0])
            total = state[1] + random.gamma(own, a, aval.shape, room.dtype)
            return key, total, state[2] + (total < room)

        start = key, jnp.zeros(aval.shape, room.dtype), jnp.zeros(aval.shape, aval.dtype)
        return lax.while_loop(lambda state: (state[1] < room).any(), step, start)[2]

    return draw(RENEWALS, [*shape, room], aval, sampler)


def passed(derive: Derive, outcome: Outcome) -> bool:
    """Whether the loop is of this kind. If so, the outcome is filled in."""
    loop = outcome.loop
    step, inner = loop.step, loop.inner
    flag, goes_on = root_flag(inner, step.outputs[-1])
    if (test := inner.graph.maker(flag, (*COMPARISONS, "eq", "ne"), ())) is None:
        return False
    totals, sides = ([*map(inner.uncast, variables)] for variables in (step.outputs[:-1], test.invars))
    side = next(
        (side for side, var in enumerate(sides) if var in totals and loop.increment(totals.index(var))), None
    )
    if side is None or (limit := outcome.known(step.computing([test.invars[1 - side]]))) is None:
        return False
    index = totals.index(sides[side])
    (name, increment), first = cast(tuple[str, Program], loop.increment(index)), loop.firsts[index]
    if name not in ("add", "mul") or first.aval.shape != loop.lanes:
        return False
    moves = Model(increment)
    if name == "add" and moves.ranges[increment.outputs[0]].is_integer:
        return _by_whole_steps(derive, outcome, index, increment, test, side, goes_on, limit)
    if test.primitive.name not in COMPARISONS:
        return False
    scaled = jnp.log if name == "mul" else lambda x: x
    rows = loop.rows(increment).then(lambda _, x: scaled(x))
    if (gaps := gamma_gaps(rows)) is None:
        return False
    start, scale, *shape = outcome.calls(gaps, *rows.leaves)
    if not outcome.is_sure(outcome.call(lambda x: x == 0, start)):
        return False
    rises = (ordered(test)[0] is test.invars[side]) == goes_on
    before = rows_behind(loop.model, [first], loop.lanes, [loop.equation])
    if before:
        # A first gap that is drawn before the loop is one more of the same.
        before = before.then(lambda _, x: scaled(x))
        own = gamma_gaps(before)
        origin, *others = outcome.calls(own, *before.leaves) if own else [None]
        if origin is None or not outcome.are_equal(others, [scale, *shape]) or not loop.tests_first(index):
            return False
        outcome.keys += [draw.invars[0] for draw in before.draws]
    else:
        origin = outcome.call(scaled, first)
    ahead = lambda limit, origin: jnp.maximum(
        scaled(limit.astype(origin.dtype)) - origin if rises else origin - scaled(limit.astype(origin.dtype)),
        0,
    )
    distance = outcome.call(ahead, limit, origin)
    room = outcome.call(lambda d, c: jnp.where((c > 0) == rises, d / jnp.abs(c), jnp.nan), distance, scale)
    short = renewals(outcome.draw, room, shape, outcome.count_type())
    steps, has_stopped = outcome.bounded(short if before else outcome.call(lambda n: n + 1, short))
    goes = (
        outcome.call(lambda: jnp.ones(loop.lanes, bool))
        if before
        else outcome.call(loop.goes, *loop.equation.invars)
    )
    if before:
        has_stopped = outcome.call(lambda stopped, n: stopped & (n > 0), has_stopped, steps)
    if index in loop.wanted:
        if shape or loop.bound is not None or (not outcome.is_sure(goes) and not loop.tests_first(index)):
            return False
        gap = outcome.draw(
            EXPONENTIAL, [], first.aval, lambda key: random.exponential(key, loop.lanes, first.aval.dtype)
        )
        last = outcome.call(
            lambda origin, d, c, gap: origin + (d if rises else -d) + c * gap, origin, distance, scale, gap
        )
        last = outcome.call(jnp.exp, last) if name == "mul" else last
        outcome.values[index] = last if outcome.is_sure(goes) else outcome.call(jnp.where, goes, last, first)
    # Ties have no mass, so any comparison of the total with its limit says whether the loop stops.
    same = (e for e in inner.readers[test.invars[side]] if e and e.primitive.name in COMPARISONS)
    is_same = lambda e: any(inner.are_equal(var, test.invars[1 - side]) for var in e.invars)
    flags = {e.outvars[0]: (ordered(e)[0] is test.invars[side]) != rises for e in same if is_same(e)}
    steps, last = outcome.started(steps, goes), outcome.started(has_stopped, goes)
    return all(outcome.tally(other, flags, steps, last) for other in loop.wanted if other != index)


def _by_whole_steps(
    derive: Derive,
    outcome: Outcome,
    index: int,
    increment: Program,
    test: JaxprEqn,
    side: int,
    goes_on: bool,
    limit: Var,
) -> bool:
    loop, moves, name = outcome.loop, Model(increment.pruned()), test.primitive.name
    span, first = moves.ranges[increment.outputs[0]], loop.firsts[index]
    if loop.bound is not None or not loop.tests_first(index) or not moves.draws():
        return False
    if name in COMPARISONS:
        smaller, _, is_strict = ordered(test)
        falls, must_pass = (smaller is test.invars[side]) != goes_on, is_strict != goes_on
    elif goes_on != (name == "ne"):
        return False
    elif span.low < 0 < span.high:
        falls = outcome.is_sure(outcome.call(jnp.greater, first, limit))
        if not (falls or outcome.is_sure(outcome.call(jnp.less, first, limit))):
            return False
    else:
        falls = span.high <= 0

    def successes(limit: Any, first: Any) -> Any:
        gap = (first - limit if falls else limit - first).astype(float)
        if name not in COMPARISONS:
            return jnp.where((gap < 0) | (gap != jnp.floor(gap)), jnp.nan, gap)
        return jnp.maximum(jnp.floor(gap) + 1 if must_pass else jnp.ceil(gap), 0)

    if not span.within(*((-1, 0) if falls else (0, 1))):
        return walked(derive, outcome, index, increment, not falls, outcome.call(successes, limit, first))
    rows = loop.rows(increment).then(lambda _, x: x != 0)

    def sampler(key: Any, needed: Any, success: Any, failure: Any) -> Any:
        one, other = random.split(key)
        return random.poisson(other, random.gamma(one, needed, loop.lanes) * jnp.exp(failure - success))

    needed, odds = (
        outcome.call(successes, limit, first),
        outcome.calls(functools.partial(odds_of, derive, rows), *rows.leaves),
    )
    failures = outcome.draw(FAILURES_OF_LOGS, [needed, *odds], outcome.count_type(), sampler)
    needed = outcome.call(lambda x: x.astype(failures.aval.dtype), needed)
    steps = outcome.call(jnp.add, failures, needed)
    coin = increment.outputs[0]
    if falls and (negation := moves.graph.maker(coin, ["sub", "neg"], ())):
        coin = negation.invars[-1]
    flags = dict([root_flag(moves, coin)]) if moves.is_flag(coin) else {}
    return all(outcome.tally(other, flags, steps, needed, failures) for other in loop.wanted)
