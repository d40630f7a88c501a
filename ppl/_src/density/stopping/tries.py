"""Independent tries until one is accepted. Their number is geometric, and tells nothing of the last value."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import random
from jax.extend.core import Var

from ppl._src.analysis.flags import root_flag
from ppl._src.density.rows import Derive, Rows, rows_behind
from ppl._src.density.stopping.accepted import accepted, odds_of
from ppl._src.density.stopping.counts import Outcome
from ppl._src.density.stopping.repeats import totalled
from ppl._src.density.stopping.view import Stopping
from ppl._src.errors import Refusal
from ppl._src.laws.discrete import BERNOULLI_OF_LOGS, GEOMETRIC_OF_LOGS


def _joined(lanes: tuple[int, ...], *values: Any) -> Any:
    return values[0] if len(values) == 1 else jnp.concatenate([x.reshape(*lanes, -1) for x in values], -1)


def _kept(derive: Derive, outcome: Outcome, rows: Rows, stops: bool, may_be_empty: bool) -> Var:
    """For rows of some values and whether the loop goes on: those values, given whether it `stops`."""
    tries = rows.then(lambda _, *xs: (_joined(rows.shape, *xs[:-1]), ~xs[-1] if stops else xs[-1]))
    law, sampler = accepted(derive, tries, may_be_empty)
    keys = [draw.invars[0] for draw in rows.draws]
    return outcome.draw(law, tries.leaves, tries.sampler.outputs[0].aval, lambda *xs: sampler(*xs)[0], keys)


def _first_try(loop: Stopping, places: Sequence[int]) -> Rows | None:
    """A try that only the loop reads, made before it: as rows of some states, and whether it begins."""
    model, read = loop.model, loop.read_by_test
    firsts = list(dict.fromkeys(loop.firsts[i] for i in (*places, *loop.tested())))
    if model.varying.isdisjoint(firsts) or any(
        var.aval.shape[: len(loop.lanes)] != loop.lanes for var in firsts
    ):
        return None
    rows = rows_behind(model, firsts, loop.lanes, [loop.equation])
    consts = list(dict.fromkeys(outer for var, outer in zip(loop.goes.inputs, loop.consts) if var in read))

    def begun(_: Any, *values: Any) -> list[Any]:
        given = dict(zip([*firsts, *consts], values))
        return [*(given[loop.firsts[i]] for i in places), *loop.goes(*map(given.get, loop.equation.invars))]

    is_drawn = rows and all(loop.firsts[i] in model.varying for i in places)
    return rows.then(begun, *consts) if rows and is_drawn and not set(firsts) & set(loop.consts) else None


def redrawn(derive: Derive, outcome: Outcome) -> bool:
    """Whether the loop is of this kind. If so, the outcome is filled in."""
    loop = outcome.loop
    step, inner, lanes = loop.step, loop.inner, loop.lanes
    if not loop.is_fresh(step, step.outputs[-1]):
        return False
    flag, goes_on = root_flag(inner, step.outputs[-1])
    fresh = [i for i in loop.wanted if loop.is_fresh(step, step.outputs[i])]
    verdicts = [i for i in fresh if root_flag(inner, step.outputs[i])[0] is flag]
    places = [i for i in fresh if i not in verdicts]
    counts = [i for i in loop.wanted if i not in fresh]
    if not all(map(loop.increment, counts)) or loop.bound == 0:
        return False
    if len({loop.states[i].aval.dtype for i in places}) > 1:
        reason = "a loop redraws values of several dtypes"
        raise Refusal(
            reason, remedy="Give them one dtype, or draw after the loop those that its test does not read."
        )
    rows, first = (
        loop.rows(step.computing([*(step.outputs[i] for i in places), step.outputs[-1]])),
        _first_try(loop, places),
    )
    if first:
        odds = outcome.calls(functools.partial(odds_of, derive, first), *first.leaves)
        coin = lambda key, log, _: random.bernoulli(key, jnp.exp(log), lanes)
        goes = outcome.draw(
            BERNOULLI_OF_LOGS, odds, step.outputs[-1].aval, coin, [d.invars[0] for d in first.draws]
        )
    else:
        goes = outcome.call(loop.goes, *loop.equation.invars)
    fails, succeeds = outcome.calls(functools.partial(odds_of, derive, rows), *rows.leaves)
    waits = lambda key, log, _: random.geometric(key, jnp.exp(log), lanes)
    steps, has_stopped = outcome.bounded(
        outcome.draw(GEOMETRIC_OF_LOGS, [succeeds, fails], outcome.count_type(), waits)
    )
    is_sure, wide = (
        outcome.is_sure(goes),
        lambda flag, x: flag.reshape(flag.shape + (1,) * (x.ndim - flag.ndim)),
    )
    chosen = lambda flag, x, y: outcome.call(lambda flag, x, y: jnp.where(wide(flag, x), x, y), flag, x, y)
    for index in verdicts:
        is_negated = root_flag(inner, step.outputs[index], True)[1] == goes_on
        shown = outcome.call(lambda x, is_negated=is_negated: ~x if is_negated else x, has_stopped)
        outcome.values[index] = (
            shown if is_sure else chosen(goes, shown, outcome.call(lambda x: x != 0, loop.firsts[index]))
        )
    if places:
        value = _kept(derive, outcome, rows, True, loop.bound is not None)
        if loop.bound is not None:
            value = chosen(has_stopped, value, _kept(derive, outcome, rows, False, True))
        if not is_sure:
            before = (
                _kept(derive, outcome, first, True, True)
                if first
                else outcome.call(functools.partial(_joined, lanes), *(loop.firsts[i] for i in places))
            )
            value = chosen(goes, value, before)
        sizes = (loop.states[i].aval.size // math.prod(lanes) for i in places)
        for index, ends in zip(places, itertools.pairwise(itertools.accumulate(sizes, initial=0))):
            part = lambda x, ends=ends, shape=loop.states[index].aval.shape: x[..., slice(*ends)].reshape(
                shape
            )
            outcome.values[index] = outcome.call(part, value) if len(places) > 1 else value
    steps, last = outcome.started(steps, goes), outcome.started(has_stopped, goes)
    random_terms = [index for index in counts if not outcome.tally(index, {flag: not goes_on}, steps, last)]
    return totalled(derive, outcome, random_terms, steps, [flag, *(step.outputs[i] for i in places)])
