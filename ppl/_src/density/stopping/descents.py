"""A walk that comes to its limit one step at a time, though it may leap away; and a line of descent.

A queue's busy period is such a walk. So is a branching process, if its members are taken one by one.
"""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Var

from ppl._src.analysis.flags import assuming, root_flag
from ppl._src.density.integrate.sums import terms
from ppl._src.density.integrate.sums.families import FAMILIES
from ppl._src.density.model import Model
from ppl._src.density.rows import Derive
from ppl._src.density.stopping.counts import Outcome
from ppl._src.density.stopping.repeats import SAMPLERS, as_member, totalled
from ppl._src.density.trails import Trail, extensions
from ppl._src.ir.primitives import COMPARISONS, ordered
from ppl._src.ir.program import Program
from ppl._src.laws.law import Law, law_of
from ppl._src.laws.passages import first_passage, passage_total
from ppl._src.normalise.accumulators import increment_of


def _total(outcome: Outcome, family: Law, start: int, scale: int, parameters: list[Var]) -> Var:
    lanes = outcome.loop.lanes

    def sampler(key: Any, k: Any, *own: Any) -> Any:
        k, *rest = (x.astype(float) for x in (jnp.broadcast_to(k, lanes), *own))
        return passage_total(SAMPLERS[family], start, scale, key, k, *rest)

    return outcome.draw(first_passage(family, start, scale), parameters, outcome.count_type(), sampler)


def walked(derive: Derive, outcome: Outcome, index: int, increment: Program, rises: bool, gap: Var) -> bool:
    """For a state that has this far to go."""
    loop, moves, (move,) = outcome.loop, Model(increment.pruned()), increment.outputs
    rows, span, way = loop.rows(increment), moves.ranges[move], -1 if rises else 1
    if (
        (span.high > 1 if rises else span.low < -1)
        or (found := as_member(rows)) is None
        or not found[0].discrete
    ):
        return False
    shift, factor, *parameters = outcome.calls(found[1], *rows.leaves)
    start, scale = (int(way * (outcome.value_of(var) or 0)) for var in (shift, factor))
    if abs(start) != 1 or start * scale >= 0:
        return False
    total = _total(outcome, found[0], start, scale, [gap, *parameters])
    less = lambda own, total, k: (-start * scale - own) * total - start * k.astype(total.dtype)
    steps, rest = (outcome.call(functools.partial(less, own), total, gap) for own in (0, 1))
    drawn = moves.draws()[0].outvars[0]
    coin = test.outvars[0] if (test := moves.only_reader(drawn, *COMPARISONS)) else drawn
    if_true = moves.is_flag(coin) and outcome.known(assuming(increment, {coin: True}))
    flags = {coin: outcome.value_of(if_true) == way * (start + scale)} if if_true else {}
    if index in loop.wanted:
        outcome.values[index] = outcome.call(
            lambda x, k: x - way * k.astype(x.dtype), loop.firsts[index], gap
        )
    others = [i for i in loop.wanted if i != index and not outcome.tally(i, flags, steps, total, rest)]
    return totalled(derive, outcome, others, steps, [loop.step.outputs[index]])


def _is_brood(program: Program, parents: Var) -> bool:
    """Whether the output is a draw from a closed family, whose size is in proportion to the parents."""
    model = Model(program.pruned())
    draw = model.graph.maker(model.uncast(program.outputs[0]), ["draw"], ())
    if (
        draw is None
        or model.draws() != [draw]
        or not (family := FAMILIES.get(law_of(draw)))
        or not callable(family.size)
    ):
        return False
    trail = extensions(model, Trail(draw, parents, terms.Form()), terms.affine(model, draw))[-1]
    factors = [factor for factor in trail.form.factors if law_of(draw).name == "binomial"]
    is_whole = all(power == 1 and model.ranges[var].is_integer for var, power, _ in factors)
    is_size = trail.end is draw.invars[1] and model.only_reader(trail.end) is draw
    return is_size and is_whole and not trail.form.is_shifted and draw.invars.count(trail.end) == 1


def died_out(derive: Derive, outcome: Outcome) -> bool:
    """Whether each step draws the next generation, until one is empty. If so, the outcome is filled in."""
    loop, step, inner = outcome.loop, outcome.loop.step, outcome.loop.inner
    (flag, goes_on), places = root_flag(inner, step.outputs[-1]), loop.tested()
    test = inner.graph.maker(flag, (*COMPARISONS, "eq", "ne"), ())
    if test is None or loop.bound is not None or len(places) != 1 or loop.memory(step, [flag]) != places:
        return False
    (index,), is_order = places, test.primitive.name in COMPARISONS
    parents, children = loop.states[index], inner.uncast(step.outputs[index])
    low, high, is_strict = ordered(test) if is_order else (*test.invars[::-1], test.primitive.name == "ne")
    if is_order and not goes_on:
        low, high, is_strict = high, low, not is_strict
    is_alive = (
        inner.value_of(low) == (not is_strict)
        if is_order
        else inner.value_of(low) == 0 and is_strict == goes_on
    )
    brood = step.computing([step.outputs[index]])
    if not (
        is_alive and inner.uncast(high) is children and loop.is_whole(index) and _is_brood(brood, parents)
    ):
        return False
    rows = loop.rows(brood, {index: outcome.call(lambda: jnp.ones(parents.aval.shape, parents.aval.dtype))})
    if parents.aval.shape != loop.lanes or (found := as_member(rows)) is None:
        return False
    founders = outcome.call(lambda k: jnp.maximum(k, 0), loop.firsts[index])
    born = _total(outcome, found[0], -1, 1, [founders, *outcome.calls(found[1], *rows.leaves)[2:]])
    for other in loop.wanted:
        name, increment = increment_of(step, loop.states[other], step.outputs[other]) or (None, None)
        added = increment and name == "add" and Model(increment).uncast(increment.outputs[0])
        if added is not parents and added is not children:
            return False
        count = (
            born if added is children else outcome.call(lambda n, k: n + k.astype(n.dtype), born, founders)
        )
        outcome.values[other] = outcome.call(lambda x, n: x + n.astype(x.dtype), loop.firsts[other], count)
    return True
