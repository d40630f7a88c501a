"""Polar forms of draws.

For an exponential E and an angle that is uniform over a turn, sqrt(2 E) times its cosine and its sine are two
independent normals. That is the method of Box and Muller.
"""

from __future__ import annotations

import itertools
import math
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.layout import Layout, layout_of
from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.conjugate.powers import Power, as_gamma, number, powers, set_to_one
from ppl._src.density.integrate.sums import terms
from ppl._src.density.model import Model
from ppl._src.density.trails import MOVES, Trail, arrivals_of, extensions
from ppl._src.ir.program import bind
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.continuous import CHI_SQUARE, GAMMA, LOG_GAMMA, NORMAL, UNIFORM
from ppl._src.laws.law import law_of

_SPREADING = ("broadcast_in_dim", "reshape", "copy")


def along_each_axis(model: Model, product: JaxprEqn) -> Offer:
    """`r * stack([cos(a), sin(a)])` is `stack([r * cos(a), r * sin(a)])`."""
    graph, shape = model.graph, product.outvars[0].aval.shape
    for scale, waves in (product.invars, product.invars[::-1]):
        joined, source = graph.maker(waves, ("concatenate", "stack")), graph.origin(scale, _SPREADING)
        legs = [graph.maker(var, ("cos", "sin"), _SPREADING) for var in joined.invars] if joined else []
        if not joined or not all(legs) or waves.aval.shape != shape or source not in model.varying:
            continue
        pairs = [(leg.outvars[0], var) for leg, var in zip(legs, joined.invars) if leg]
        if any(
            wave.aval.shape != source.aval.shape or var.aval.size != wave.aval.size for wave, var in pairs
        ):
            continue
        forward = lambda step, *arrays: cast(Layout, layout_of(step, graph)).forward(arrays, -1)
        numbers = spread = np.arange(source.aval.size).reshape(source.aval.shape)
        for step in graph.ancestry([scale], [source]):
            spread = forward(step, spread)
        if (forward(joined, *(numbers.reshape(var.aval.shape) for _, var in pairs)) == spread).all():
            apart = lambda r, *own, joined=joined: bind(
                joined, [(r * x).reshape(v.aval.shape) for x, v in zip(own, joined.invars)]
            )
            return model.rewrite(product, apart, [source, *(wave for wave, _ in pairs)])
    return None


def scaled_after(model: Model, draw: JaxprEqn) -> Offer:
    """`(c * r) * cos(a)` is `c * (r * cos(a))`, whose radius is seen to keep its sign."""
    trail = extensions(model, terms.start(draw), terms.affine(model, draw))[-1]
    form, legs = trail.form, model.readers[trail.end]
    if not model.ranges[trail.end].low < 0 <= model.ranges[trail.start].low or form.is_shifted or form.masks:
        return None
    others = [
        var for e in legs if e and e.primitive.name == "mul" for var in e.invars if var is not trail.end
    ]
    waves = [wave.primitive.name for var in others if (wave := model.graph.maker(var, ("cos", "sin")))]
    if sorted(waves) != ["cos", "sin"] or len(legs) != 2 or trail.end.aval.dtype != trail.start.aval.dtype:
        return None
    edit = Edit(model, legs[0])
    for leg, wave in zip(legs, others):
        edit.define(leg.outvars[0], terms.scaled(edit, edit.call(lax.mul, trail.start, wave), form))
    return edit.done()


def radius(model: Model, hypot: JaxprEqn) -> Offer:
    """`hypot(r * cos(a), r * sin(a))` is `abs(r)`."""
    products = [model.graph.maker(var, ["mul"]) for var in hypot.invars]
    legs = [
        [(r, wave) for r, x in (p.invars, p.invars[::-1]) if (wave := model.graph.maker(x, ("cos", "sin")))]
        for p in products
        if p
    ]
    for (r, one), (s, other) in itertools.product(*legs) if len(legs) == 2 else ():
        if r is s and one.invars == other.invars and one.primitive is not other.primitive:
            return model.rewrite(
                hypot, lambda r: jnp.broadcast_to(jnp.abs(r), hypot.outvars[0].aval.shape), [r]
            )
    return None


def _is_exponential(model: Model, draw: JaxprEqn) -> bool:
    law = law_of(draw)
    return law not in (GAMMA, LOG_GAMMA, CHI_SQUARE) or number(model, draw.invars[1]) == (
        2 if law is CHI_SQUARE else 1
    )


def _turn_behind(model: Model, angle: Var) -> JaxprEqn | None:
    """The uniform draw that only this angle reads, if constants stretch it over one turn."""
    for draw in (step for step in model.cone(model.graph.producer[angle]) if model.is_draw(step, UNIFORM)):
        trail, ends = (
            extensions(model, terms.start(draw), terms.affine(model, draw))[-1],
            [number(model, v) for v in draw.invars[1:]],
        )
        factors = [(model.value_of(factor.var), factor.power) for factor in trail.form.factors]
        if trail.end is angle and not trail.form.masks and None not in (*ends, *(c for c, _ in factors)):
            width = (ends[1] - ends[0]) * math.prod(c**power for c, power in factors)  # type: ignore[operator]
            return (
                draw
                if math.isclose(abs(width), 2 * math.pi, rel_tol=4 * jnp.finfo(angle.aval.dtype).eps)
                else None
            )
    return None


def box_muller(model: Model, draw: JaxprEqn) -> Offer:
    def wave_of(trail: Trail, reader: JaxprEqn) -> JaxprEqn | None:
        others = [var for var in reader.invars if var is not trail.end]
        is_radius = trail.form == Power(0.5) and all(
            step.outvars[0].aval.shape == trail.start.aval.shape and step.primitive.name not in MOVES
            for step in trail.steps
        )
        is_leg = (
            is_radius
            and reader.primitive.name == "mul"
            and others
            and others[0].aval.shape == trail.start.aval.shape
        )
        return (
            model.graph.maker(others[0], ("cos", "sin"), ())
            if is_leg and model.only_reader(others[0])
            else None
        )

    if (start := as_gamma(model, draw)) is None or not _is_exponential(model, draw):
        return None
    arrivals = arrivals_of(model, start, powers(model), lambda *at: wave_of(*at) is not None)
    waves = [wave for arrival in arrivals if (wave := wave_of(*arrival))]
    if (
        not waves
        or len({wave.primitive for wave in waves}) < len(waves)
        or set(model.readers[waves[0].invars[0]]) != set(waves)
    ):
        return None
    if (turn := _turn_behind(model, waves[0].invars[0])) is None or not model.in_same_plates(draw, turn):
        return None
    edit = Edit(model, waves[0])
    set_to_one(edit, start)
    for index, wave in enumerate(waves):
        z = edit.draw(NORMAL, [draw, turn], [], wave.outvars[0].aval, index)
        edit.define(wave.outvars[0], edit.call(lambda z: z * math.sqrt(0.5), z))
    return edit.done()
