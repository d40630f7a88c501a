"""A map of a draw that has atoms. It joins the draw's law, since an atom moves but takes no Jacobian."""

from __future__ import annotations

import dataclasses

from jax.extend.core import JaxprEqn

from ppl._src.density.model import Scope, is_elementwise
from ppl._src.ir.primitives import IDENTITIES
from ppl._src.laws.law import law_of


def mapped(scope: Scope, draw: JaxprEqn) -> bool:
    if law_of(draw).atoms is None:
        return False
    (var,), steps = draw.outvars, []
    while (
        (step := scope.only_reader(var))
        and is_elementwise(step)
        and step.outvars[0].aval.shape == var.aval.shape
    ):
        steps.append(step)
        (var,) = step.outvars
    if all(step.primitive.name in IDENTITIES for step in steps):
        return False
    cone = [draw, *steps]
    chain = scope.chain(var, cone, with_flag=True)
    return chain is not None and scope.draw(
        steps[-1], dataclasses.replace(chain, name=f"mapped {chain.name}"), cone
    )
