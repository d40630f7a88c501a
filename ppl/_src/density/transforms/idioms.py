"""Spellings that only mean the same as another because of a draw's law, or because nothing else reads it."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax import lax, random
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun

from ppl._src.analysis.narrow import bind_elementwise
from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.gaussian.conditioning import are_correlated
from ppl._src.density.integrate.sums.terms import terms_at
from ppl._src.density.measures.finding import (
    is_private,
    pushforward,
)
from ppl._src.density.model import Model, is_elementwise
from ppl._src.ir.compat import vary_like
from ppl._src.ir.flatten import Builder
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import COMPARISONS, REARRANGING, body_of, is_float, is_key, ordered
from ppl._src.ir.program import Program, bind
from ppl._src.ir.rewriting import Offer
from ppl._src.laws import continuous
from ppl._src.laws.count_sums import COUNTS
from ppl._src.laws.derived import emit_draw
from ppl._src.laws.discrete import BERNOULLI
from ppl._src.laws.law import law_of

_TESTS = (*COMPARISONS, "eq", "ne")
_DIFFERENCES = [
    ({continuous.NORMAL}, {continuous.NORMAL, continuous.EXPONENTIAL}),
    (set(COUNTS), set(COUNTS)),
]
_TOTAL = ("add", "sub", "mul", "div", "neg", "copy", "sow", "convert_element_type", "exp", "logistic", "tanh")


def opened(model: Model, equation: JaxprEqn) -> Offer:
    """Inlines a call with a custom derivative, such as `relu`, if the way back to a draw is through it."""
    if not any(is_private(model, var, equation) for var in model.varying.intersection(equation.invars)):
        return None
    return model.rewrite(equation, jaxpr_as_fun(body_of(equation)), equation.invars)


def as_select(model: Model, equation: JaxprEqn) -> Offer:
    """Rewrites as a `select` a `cond` that draws nothing itself, but chooses between draws."""
    index, *operands = equation.invars
    if any(is_key(var.aval) for var in operands) or not any(
        is_private(model, var, equation) for var in operands
    ):
        return None

    def selected(index: Any, *values: Any) -> list[Any]:
        each = (jaxpr_as_fun(branch)(*values) for branch in equation.params["branches"])
        return [lax.select_n(index, *cases) for cases in zip(*each)]

    return model.rewrite(equation, selected, [index, *operands])


def equal_to(model: Model, equation: JaxprEqn) -> Offer:
    """A count equals k if it lies on neither side. A value with a density equals nothing, and is no NaN."""
    is_equal, aval = equation.primitive.name == "eq", equation.outvars[0].aval
    for x, limit in (equation.invars, equation.invars[::-1]):
        (low, high, is_integer), maker = model.ranges[x], model.graph.producer.get(x)
        noise = pushforward(model, x, model.cone(maker)) if maker and x in model.varying else None
        if (
            noise is None
            or None in model.readers[x]
            or (x is not limit and is_private(model, limit, equation))
        ):
            continue
        if (
            is_integer
            and high - low == math.inf
            and x is not limit
            and all(e.primitive.name in _TESTS for e in model.readers[x])
        ):
            if model.value_of(limit) == low:
                return model.rewrite(equation, lax.le if is_equal else lax.gt, [x, limit])
            between = lambda x, k: (x >= k) & (x <= k) if is_equal else (x < k) | (x > k)
            return model.rewrite(equation, between, [x, limit])
        is_plain = (
            not noise.has_atoms
            and all(step.primitive.name in _TOTAL for step in noise.map.steps)
            and not noise.map.obstacle
        )
        if (
            is_plain
            and set(model.readers[x]) != {equation}
            and (x is limit or limit not in model.downstream([x]))
        ):
            never = lambda value=is_equal == (x is limit): vary_like(jnp.full(aval.shape, value), aval)
            return model.rewrite(equation, never, [])
    return None


def flag_of_clip(model: Model, outer: JaxprEqn) -> Offer:
    """A value with a density is at or past one of `clip`'s limits exactly where the result is."""
    is_min = outer.primitive.name == "min"
    for var, second in (outer.invars, outer.invars[::-1]):
        inner = model.graph.maker(var, ["max" if is_min else "min"], ()) if model.only_reader(var) else None
        for x, first in (inner.invars, inner.invars[::-1]) if inner and var in model.varying else ():
            tests = [step for step in model.readers[x] if step and step.primitive.name in COMPARISONS]
            noise = pushforward(model, x, model.cone(inner, *tests))
            if not tests or noise is None or noise.has_atoms:
                continue
            edit, (low, high) = Edit(model, outer), (first, second) if is_min else (second, first)
            if model.ranges[low].high >= model.ranges[high].low:  # limits that cross would hide the tests
                second = edit.call(lambda c, low, high: jnp.where(low < high, c, jnp.nan), second, low, high)
            clipped = edit.call(lax.min if is_min else lax.max, var, second)
            for test in tests:
                smaller, larger, _ = ordered(test)
                limit = larger if smaller is x else smaller
                if not (at_low := model.are_equal(limit, low)) and not model.are_equal(limit, high):
                    return None
                compare = {
                    (True, True): lax.le,
                    (True, False): lax.gt,
                    (False, True): lax.lt,
                    (False, False): lax.ge,
                }
                edit.define(
                    test.outvars[0], edit.call(compare[at_low, smaller is x], outer.outvars[0], limit)
                )
            edit.define(outer.outvars[0], clipped)
            return edit.done()
    return None


def guarded_case(model: Model, equation: JaxprEqn) -> Offer:
    """In `where(ok, f(where(ok, x, 1)), y)`, the inner choice only guards a gradient."""
    choice, *cases = equation.invars
    onward = list(equation.outvars)
    while (step := model.only_reader(onward[-1])) and is_elementwise(step):
        if (
            step.primitive.name == "select_n"
            and step.invars[0] is choice
            and len(step.invars) == len(equation.invars)
        ):
            kept = cases[step.invars.index(onward[-1]) - 1]
            is_cut = pushforward(
                model, kept, model.cone(equation, step, *filter(None, [model.graph.producer.get(choice)]))
            )
            return model.define(Builder(), {equation.outvars[0]: kept}) if is_cut else None
        onward.append(step.outvars[0])
    return None


def difference(model: Model, equation: JaxprEqn) -> Offer:
    """`a > b` is `a - b > 0`, which may be one draw."""
    sides, compare = equation.invars, getattr(lax, equation.primitive.name)
    if not model.varying.issuperset(sides) or sides[0].aval.shape != sides[1].aval.shape:
        return None
    kinds = [{law_of(term.draw) for term in terms_at(model, var, equation)} for var in sides]
    has_a_law = any(a & kinds[0] and b & kinds[1] for pair in _DIFFERENCES for a, b in (pair, pair[::-1]))
    if not (has_a_law or (is_float(sides[0].aval) and are_correlated(model, *sides))):
        return None
    return model.rewrite(equation, lambda a, b: compare(a - b, jnp.zeros((), a.dtype)), sides)


def scaled_power(model: Model, power: JaxprEqn) -> Offer:
    """`(c * x) ** p` is `sign(c) ** p * (|c| * x) ** p` for a positive x, and so no fold."""
    (x, exponent), factors = power.invars, list[tuple[JaxprEqn, Var]]()
    base = x
    while model.ranges[base].low < 0 and (step := model.graph.maker(base, ["mul", "div", "neg", "copy"], ())):
        random = [var for var in step.invars if var in model.varying]
        is_scaled = len(random) == 1 and (step.primitive.name != "div" or random[0] is step.invars[0])
        if not (
            is_scaled and model.only_reader(base) and random[0].aval.shape == power.outvars[0].aval.shape
        ):
            return None
        factors, base = [(step, random[0]), *factors], random[0]
    if not factors or model.ranges[base].low < 0 or not is_float(base.aval):
        return None
    edit, raised = Edit(model, power), lambda x, p: bind_elementwise(power, [x, p], spread=False)
    scale = edit.call(lambda: jnp.ones((), x.aval.dtype))
    for step, own in factors:
        operands = (scale if var is own else edit.narrow(var) for var in step.invars)
        scale = edit.call(lambda *xs, step=step: bind_elementwise(step, xs, spread=False), *operands)
    sizes = edit.call(lambda c, x: jnp.abs(c) * x, scale, base)
    parts = (edit.call(raised, var, exponent) for var in (edit.call(jnp.sign, scale), sizes))
    edit.define(power.outvars[0], edit.call(jnp.multiply, *parts))
    return edit.done()


def product_of_exponentials(model: Model, equation: JaxprEqn) -> Offer:
    """`exp(a) * exp(b)` is `exp(a + b)`, which may be one lognormal."""
    makers, cone = [model.graph.maker(var, ["exp"]) for var in equation.invars], model.cone(equation)
    logs = [maker.invars[0] for maker in makers if maker]
    noises = [pushforward(model, var, cone) for var in logs]
    if len(logs) < 2 or not all(noise and noise.base is continuous.NORMAL for noise in noises):
        return None
    combined = jnp.add if equation.primitive.name == "mul" else jnp.subtract
    return model.rewrite(equation, lambda a, b: jnp.exp(combined(a, b)), logs)


def exponential(model: Model, equation: JaxprEqn) -> Offer:
    """`log(u)` and `log1p(-u)` of a uniform are minus an exponential, whose far tail does not round away."""
    (var,), is_log = equation.invars, equation.primitive.name == "log"
    flip = model.graph.maker(var, ["sub" if is_log else "neg"], ())
    if flip and model.only_reader(var) and (not is_log or model.value_of(flip.invars[0]) == 1):
        var = flip.invars[-1]
    elif not is_log:
        return None
    draw, aval = model.graph.producer.get(var), equation.outvars[0].aval
    if not (
        draw and draw.primitive is draw_p and law_of(draw) is continuous.UNIFORM and model.only_reader(var)
    ):
        return None
    if [model.value_of(end) for end in draw.invars[1:]] != [0, 1] or var.aval.shape != aval.shape:
        return None
    builder, where = Builder(), draw.source_info
    made = emit_draw(builder, continuous.EXPONENTIAL, draw.invars[:1], [], aval, where)
    return model.define(builder, {equation.outvars[0]: builder.call(lax.neg, [made], where)[0]})


def coin(model: Model, comparison: JaxprEqn) -> Offer:
    """`uniform < p` is `bernoulli(p)`, whose values can be summed out."""
    (smaller, larger, _), (result,) = ordered(comparison), comparison.outvars
    makers = (model.graph.producer.get(var) for var in (smaller, larger) if model.only_reader(var))
    draws = [e for e in makers if e and model.is_draw(e, continuous.UNIFORM)]
    draws = [e for e in draws if not e.params["in_axes"] or not any(v.aval.shape for v in e.invars[1:])]
    if not (draws := [draw for draw in draws if draw.outvars[0].aval.shape == result.aval.shape]):
        return None
    draw = min(draws, key=model.rank.__getitem__)
    (u,), (key, *ends), builder, where = draw.outvars, draw.invars, Builder(), comparison.source_info
    chance = larger if smaller is u else smaller
    if [model.value_of(end) for end in ends] != [0, 1]:
        share = lambda x, low, high: jnp.where(high > low, (x - low) / (high - low), jnp.nan)
        (chance,) = builder.call(share, [chance, *ends], where)
    sampler = lambda key, p: [random.bernoulli(key.ravel()[0], p.astype(u.aval.dtype), u.aval.shape)]
    below = emit_draw(builder, BERNOULLI, [key], [chance], result.aval, where, sampler)
    return model.define(
        builder, {result: below if smaller is u else builder.call(lax.bitwise_not, [below], where)[0]}
    )


def moved_exponent(model: Model, equation: JaxprEqn) -> Offer:
    """A rate `exp(x)[i]` is `exp(x[i])`, which keeps its log in sight."""
    for position, var in enumerate(equation.invars):
        power, rest = model.graph.maker(var, ["exp"], REARRANGING), equation.invars[1 - position]
        if (
            power
            and var not in power.outvars
            and var not in model.varying
            and not model.graph.is_static(var)
            and is_private(model, rest, equation)
        ):
            moves = Program(power.outvars, tuple(model.graph.ancestry([var], power.outvars)), (var,), {})
            stepped = lambda x, rest, moves=moves, at=position: bind(
                equation, [jnp.exp(moves(x)[0]), rest][:: 1 - 2 * at]
            )
            return model.rewrite(equation, stepped, [power.invars[0], rest])
    return None
