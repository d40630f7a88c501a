"""Totals of fresh terms, over a number of steps that tells nothing about them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import random
from jax.extend.core import Var

from ppl._src.analysis.flags import root_flag
from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.conjugate.gamma_poisson import gamma_poisson
from ppl._src.density.integrate.sums import terms
from ppl._src.density.integrate.sums.families import FAMILIES, sizes_of
from ppl._src.density.model import Model
from ppl._src.density.rows import Derive, Rows
from ppl._src.density.stopping.accepted import odds_of
from ppl._src.density.stopping.counts import Outcome
from ppl._src.density.stopping.records import record
from ppl._src.density.trails import extensions
from ppl._src.density.transforms.idioms import coin, exponential
from ppl._src.ir.primitives import COMPARISONS, ordered
from ppl._src.ir.program import Program
from ppl._src.ir.rewriting import History, Phase, Rewrite, sweep
from ppl._src.laws.continuous import EXPONENTIAL, GAMMA, NORMAL
from ppl._src.laws.discrete import BINOMIAL, BINOMIAL_OF_LOGS, COINS, GAMMA_POISSON, POISSON
from ppl._src.laws.law import Law, law_of

_SPELLINGS = Phase(
    "push forward: spellings of a law",
    [Rewrite(["log", "log1p"], exponential), Rewrite(COMPARISONS, coin), Rewrite(["draw"], gamma_poisson)],
)
SAMPLERS: dict[Law, Any] = {
    GAMMA: random.gamma,
    POISSON: random.poisson,
    BINOMIAL: random.binomial,
    COINS: lambda key, n, p, shape: random.binomial(key, n, jnp.clip(p, 0, 1), shape),
    BINOMIAL_OF_LOGS: lambda key, n, log, _, shape: random.binomial(key, n, jnp.exp(log), shape),
    GAMMA_POISSON: lambda key, a, c, shape: random.poisson(
        random.fold_in(key, 0), c * random.gamma(random.fold_in(key, 1), a, shape)
    ),
    NORMAL: random.normal,
}


def as_member(rows: Rows) -> tuple[Law, Program] | None:
    """If the rows are `start + scale * draw`: the law of a sum of such draws, and a program from the leaves.

    That gives the start, the scale and the law's parameters, of which the first is the size. An exponential
    or a normal has none.
    """
    model = Model.of_sampler(rows.sampler)
    sweep(model, _SPELLINGS, History())
    if len(draws := model.draws()) != 1:
        return None
    (draw,), law = draws, law_of(draws[0])
    term, family = extensions(model, terms.start(draw), terms.affine(model, draw))[-1], FAMILIES.get(law)
    if (
        term.end is not model.outputs[0]
        or term.form.masks
        or term.form.fold
        or (family.law if family else law) not in SAMPLERS
    ):
        return None
    edit, dtype = Edit(model, draw), term.end.aval.dtype
    found = [
        terms.offset(edit, term) or edit.call(lambda: jnp.zeros((), dtype)),
        terms.factor_of(edit, term.form, dtype),
    ]
    if family and law is not EXPONENTIAL:
        found[1] = edit.call(lambda x: x * family.unit, found[1]) if family.unit > 1 else found[1]
        found += [
            *sizes_of(model, edit, term, family, dtype),
            *(edit.parameter(draw, place) for place in family.shared),
        ]
        if len(found) > 3 + len(family.shared):
            return None
    model.apply(dataclasses.replace(edit.done(), pinned=found))
    model.returning(found)
    return family.law if family else law, dataclasses.replace(model.program, inputs=model.inputs[1:])


def totalled(
    derive: Derive, outcome: Outcome, indices: Sequence[int], steps: Var, apart: Sequence[Var] = ()
) -> bool:
    """Sets those states, if each adds up draws that neither the others nor the values `apart` read."""
    loop = outcome.loop
    drawn = lambda program: {
        step
        for step in program.pruned().equations
        if step.primitive.name in ("draw", "scan", "cond", "while")
    }
    taken = drawn(loop.step.computing(apart))
    for index in indices:
        name, increment = loop.increment(index) or (None, None)
        if increment is None or name != "add" or not taken.isdisjoint(drawn(increment)):
            return False
        taken |= drawn(increment)
        rows, aval = loop.rows(increment), loop.states[index].aval.update(weak_type=False)
        if found := as_member(rows):
            law, (start, scale, *parameters) = found[0], outcome.calls(found[1], *rows.leaves)
        elif Model(increment).is_flag(increment.outputs[0]) and aval.shape == loop.lanes:
            law, (start, scale, size) = (
                BINOMIAL_OF_LOGS,
                outcome.calls(lambda: [jnp.asarray(n) for n in (0, 1, 1)]),
            )
            parameters = [
                size,
                *outcome.calls(
                    functools.partial(odds_of, derive, rows.then(lambda _, x: x != 0)), *rows.leaves
                ),
            ]
        else:
            return False
        count = outcome.call(
            lambda n, rank=aval.ndim: n.reshape(n.shape + (1,) * (rank - n.ndim)) if n.ndim else n, steps
        )
        if law is NORMAL:
            parameters, scale = [], outcome.call(lambda s, n: s * jnp.sqrt(n.astype(s.dtype)), scale, count)
        elif parameters and not outcome.is_sure(outcome.call(lambda size: size == 1, parameters[0])):
            parameters[0] = outcome.call(jnp.multiply, parameters[0], count)
        else:
            parameters[:1] = [count]
        sampler = lambda key, *p, law=law, shape=aval.shape: SAMPLERS[law](
            key, *(x.astype(float) for x in p), shape=shape
        )
        value = outcome.draw(law, parameters, aval, sampler)
        for function, *operands in (
            (jnp.multiply, scale),
            (lambda x, start, n: x + start * n.astype(x.dtype), start, count),
            (jnp.add, loop.firsts[index]),
        ):
            is_idle = outcome.is_sure(
                outcome.call(lambda x, neutral=function is jnp.multiply: x == neutral, operands[0])
            )
            value = value if is_idle else outcome.call(function, value, *operands)
        outcome.values[index] = value
    return True


def repeated(derive: Derive, outcome: Outcome) -> bool:
    """Whether the loop counts up to a limit that it is given. If so, the outcome is filled in."""
    loop = outcome.loop
    step, graph = loop.step, loop.inner.graph
    test = graph.maker(root_flag(loop.inner, step.outputs[-1])[0], COMPARISONS, ())
    if (
        test is None
        or not root_flag(loop.inner, step.outputs[-1])[1]
        or loop.bound is not None
        or (counter := loop.inner.uncast(ordered(test)[0])) not in step.outputs
    ):
        return False
    index, limit = step.outputs.index(counter), outcome.known(step.computing([ordered(test)[1]]))
    name, increment = loop.increment(index) or (None, None)
    stride = (
        outcome.known(increment) if increment and name == "add" and counter.aval.dtype.kind == "i" else None
    )
    if not (
        limit and stride and outcome.is_sure(outcome.call(lambda x: x == 1, stride))
    ) or not loop.tests_first(index):
        return False
    first, model = loop.firsts[index], loop.model
    given = dict(zip(step.inputs, loop.equation.invars)).get(loop.inner.uncast(ordered(test)[1]))
    origin = given and model.uncast(given)
    if (
        origin
        and ordered(test)[2]
        and model.value_of(first) == 0
        and model.ranges[origin].is_integer
        and model.ranges[origin].low >= 0
    ):
        steps = origin
    else:
        ahead = lambda limit, first: jnp.maximum(
            jnp.ceil(limit - first) if ordered(test)[2] else jnp.floor(limit - first) + 1, 0
        )
        steps = outcome.call(ahead, limit, first)
    plain = [i for i in loop.wanted if outcome.tally(i, {}, steps, steps)]
    if (found := loop.increment(last := loop.wanted[-1]) if loop.wanted else None) and found[0] in (
        "max",
        "min",
    ):
        return set(loop.wanted) == {*plain, last} and record(derive, outcome, last, steps)
    return totalled(derive, outcome, [i for i in loop.wanted if i not in plain], steps)
