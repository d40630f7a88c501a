"""A flag that says which of several values a draw took, as the event flag of a survival time does.

The pair has one joint density. All of it goes to the value, and the flag is a draw that weighs nothing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.measures.finding import (
    emitted,
    if_sound,
)
from ppl._src.density.measures.measure import Measure
from ppl._src.density.model import Cone, Model
from ppl._src.ir.editor import Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.derived import emit_draw, subkey
from ppl._src.laws.law import Law, counts


def flag_law(codes: Sequence[int], dtype: Any) -> Law:
    support = counts(min(codes), lambda: max(codes), lambda: max(codes))
    has_gaps = len(set(codes)) <= max(codes) - min(codes)
    weight = lambda x: jnp.where(jnp.isin(x, np.array(codes)), 0, -jnp.inf) if has_gaps else 0
    return Law("flag", lambda x: 0.0 * x.astype(dtype) + weight(x), support, takes_floats=False)


def flagged(
    model: Model, builder: Builder, measure: Any, codes: Sequence[int], aval: Any, where: Any
) -> tuple[Var, Var]:
    """Draws a flag that has one of these codes, and then a value from the measure with that `flag`."""
    keys = list(dict.fromkeys(draw.invars[0] for draw in measure.draws))
    (first,), (second,) = (builder.call(lambda *k, i=i: subkey(k, i), keys, where) for i in range(2))
    flag = emit_draw(builder, flag_law(codes, measure.real), [first], [], aval, where)
    return flag, emitted(model, builder, dataclasses.replace(measure, flag=flag), where, [second])


def with_flag(
    model: Model, value: JaxprEqn, flag: Var, measure: Measure, cone: Cone, needs: Sequence[Measure]
) -> Offer:
    """Replaces the step's result, and a flag of the same shape that says yes or no."""

    def replace() -> Replacement:
        builder = Builder()
        drawn = flagged(model, builder, measure, (0, 1), flag.aval, value.source_info)
        return model.define(builder, dict(zip((flag, *value.outvars), drawn)))

    return if_sound(measure, cone, needs, replace) if flag.aval.shape == measure.aval.shape else None
