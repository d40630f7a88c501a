"""A map of a draw that has atoms. It joins the draw's law, since an atom moves but takes no Jacobian."""

from __future__ import annotations

import dataclasses

from jax.extend.core import JaxprEqn, Var

from ppl._src.density.measures.finding import (
    as_draw,
    pushforward,
)
from ppl._src.density.model import Model, is_elementwise
from ppl._src.density.trails import Trail, extensions
from ppl._src.ir.primitives import IDENTITIES
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.law import law_of


def last_maps(model: Model, var: Var) -> list[JaxprEqn]:
    """The elementwise steps after a variable, for as long as each value has one reader."""
    keeps_shape = lambda step, *_: (
        (is_elementwise(step) and step.outvars[0].aval.shape == var.aval.shape) or None
    )
    return list(extensions(model, Trail(model.graph.producer[var], var, True), keeps_shape)[-1].steps)


def mapped(model: Model, draw: JaxprEqn) -> Offer:
    steps = last_maps(model, draw.outvars[0]) if law_of(draw).atoms else []
    if all(step.primitive.name in IDENTITIES for step in steps):
        return None
    cone = [draw, *steps]
    image = pushforward(model, steps[-1].outvars[0], cone, with_flag=True)
    if image is None:
        return None
    return as_draw(model, steps[-1], dataclasses.replace(image, name=f"mapped {image.name}"), cone)
