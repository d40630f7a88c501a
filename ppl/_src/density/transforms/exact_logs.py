"""The program's own logs and complements of a probability, as in a factor's weight, keep their digits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ppl._src.density.model import Model, is_computed
from ppl._src.density.transforms.gates import SPREADING
from ppl._src.density.transforms.links import SAME, finished_log, from_logs
from ppl._src.ir import compat
from ppl._src.ir.flatten import Builder
from ppl._src.ir.markers import draw_p
from ppl._src.ir.rewriting import Offer
from ppl._src.simplify.blends import Blend
from ppl._src.simplify.chances import may_saturate, steps_behind
from ppl._src.special.smooth import SMOOTH

_SCALING = (*SAME, *SPREADING, "mul", "div", "concatenate", "stack")


def exact_log(model: Model, equation: JaxprEqn) -> Offer:
    """`log(p)` or `log1p(-p)`, unless the way back to a draw may lead through it."""
    (var,), (result,), builder = equation.invars, equation.outvars, Builder()
    if SMOOTH in compat.name_stack_of(equation)[0] and model.graph.is_static(var):
        return None  # a prior's constant, which its own formula keeps exact
    if not may_saturate(steps_behind(model.graph, var), only_curves=True):
        return None
    if _leads_back(model, equation):
        return None

    def finish(log: Any, rest: Any, blend: Blend) -> Sequence[Any] | None:
        if not blend.numbers and blend.valid is not True:
            return None
        return finished_log(log, rest, blend)

    operand = var
    if equation.primitive.name == "log1p":
        if (negation := model.graph.maker(var, ["neg"], SAME)) is None:
            return None
        operand = negation.invars[0]
    flipped = lambda log, rest, blend: finish(rest, log, blend)
    made = from_logs(
        model, builder, operand, finish if operand is var else flipped, equation.source_info, True
    )
    return model.define(builder, {result: made[0]}) if made else None


def exact_complement(model: Model, equation: JaxprEqn) -> Offer:
    """`1 - p` as a factor of a law's parameter, such as a beta's shape, keeps its digits however small."""
    (one, var), (result,), builder = equation.invars, equation.outvars, Builder()
    if model.graph.origin(one, (*SAME, *SPREADING)) in model.graph.producer:
        return None  # finding its value would cost compilations
    if model.value_of(one) != 1 or var.aval.shape != result.aval.shape or _leads_back(model, equation):
        return None
    scaled = model.downstream([result], lambda step: step.primitive.name in _SCALING)
    if not any(step and step.primitive is draw_p for each in scaled for step in model.readers[each]):
        return None
    finish = lambda _, rest, blend: [jnp.exp(rest)] if blend.is_probability and blend.valid is True else None
    made = from_logs(model, builder, var, finish, equation.source_info, True)
    return model.define(builder, {result: made[0]}) if made else None


def _leads_back(model: Model, equation: JaxprEqn) -> bool:
    """Whether the way back from the sample to a draw may pass through the step."""
    reached = model.downstream(equation.outvars, is_computed)
    return not model.varying.isdisjoint(equation.invars) and not reached.keys().isdisjoint(model.outputs)
