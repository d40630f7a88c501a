"""A draw that is only compared, but by way of different maps, is compared as it is with other limits."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ppl._src.density.model import Model
from ppl._src.ir.primitives import COMPARISONS, ordered
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.law import Reference, law_of, safe_log

_UNDONE = ("add", "sub", "mul", "div", "neg", "abs", "exp", "copy")


def _is_below(step: JaxprEqn, position: int, is_strict: bool, x: Any, limit: Any, other: Any = None) -> Any:
    """Whether the step's result is below the limit. After a product with zero, ties have mass."""
    name, (below, above) = (
        step.primitive.name,
        (jnp.less, jnp.greater) if is_strict else (jnp.less_equal, jnp.greater_equal),
    )
    if name in ("mul", "div"):
        edge = limit * other if name == "div" else limit / jnp.where(other == 0, 1, other)
        scaled = jnp.where(jnp.signbit(other), above(x, edge), below(x, edge))
        return scaled if name == "div" else jnp.where(other == 0, below(0, limit), scaled)
    if name == "sub":
        return above(x, other - limit) if position else below(x, limit + other)
    if name == "abs":
        return below(x, limit) & above(x, -limit)
    if name == "exp":
        return below(x, safe_log(jnp.maximum(limit, 0)))
    return above(x, -limit) if name == "neg" else below(x, limit - other if name == "add" else limit)


def moved_to_limit(model: Model, draw: JaxprEqn) -> Offer:
    """Undoes the last step before one of the comparisons."""
    if not model.is_draw(draw) or law_of(draw).reference is not Reference.VOLUME or law_of(draw).collapses:
        return None
    random = lambda step: [var for var in step.invars if var in model.varying]
    is_undone = lambda step: (
        step.primitive.name in _UNDONE
        and len(random(step)) == 1
        and step.outvars[0].aval.shape == draw.outvars[0].aval.shape
        and (step.primitive.name != "div" or step.invars[0] in model.varying)
    )
    values = model.downstream(draw.outvars, is_undone)
    tests = [e for var in values for e in model.readers[var] if not e or e.outvars[0] not in values]
    if not all(e and e.primitive.name in COMPARISONS and len(random(e)) == 1 for e in tests):
        return None
    if len(compared := {random(test)[0]: test for test in tests}) < 2:
        return None
    value = max(compared, key=lambda var: model.rank[model.graph.producer[var]])
    test, step = compared[value], model.graph.producer[value]
    (x,), (smaller, larger, is_strict) = random(step), ordered(test)

    def answer(*operands: Any) -> Any:
        is_below = _is_below(step, step.invars.index(x), is_strict == (value is smaller), *operands)
        return is_below if value is smaller else ~is_below

    others = [var for var in step.invars if var is not x]
    return model.rewrite(test, answer, [x, larger if value is smaller else smaller, *others])
