"""Spellings that only mean the same as another because of a draw's law, or because nothing else reads it."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax import lax, random
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from ppl._src.density.measures.finding import (
    is_private,
    pushforward,
)
from ppl._src.density.model import Model
from ppl._src.ir.flatten import Builder
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import body_of, is_key, ordered
from ppl._src.ir.rewriting import Offer
from ppl._src.laws import continuous
from ppl._src.laws.derived import emit_draw
from ppl._src.laws.discrete import BERNOULLI
from ppl._src.laws.law import law_of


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


def equal_to_least(model: Model, equation: JaxprEqn) -> Offer:
    """`count == 0` is `count <= 0`."""
    for x, limit in (equation.invars, equation.invars[::-1]):
        low, high, is_integer = model.ranges[x]
        if (
            is_integer
            and high == math.inf
            and model.value_of(limit) == low
            and is_private(model, x, equation)
        ):
            return model.rewrite(equation, lax.le if equation.primitive.name == "eq" else lax.gt, [x, limit])
    return None


def difference_of_normals(model: Model, equation: JaxprEqn) -> Offer:
    """`a > b` is `a - b > 0`, which may be one normal."""
    cone = model.cone(equation)
    sides = [pushforward(model, var, cone) for var in equation.invars]
    if not all(side and side.base is continuous.NORMAL for side in sides) or sides[0].draw is sides[1].draw:  # type: ignore[union-attr]
        return None
    compare = getattr(lax, equation.primitive.name)
    return model.rewrite(equation, lambda a, b: compare(a - b, jnp.zeros((), a.dtype)), equation.invars)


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
