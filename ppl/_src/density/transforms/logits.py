"""`uniform < p` is `logistic < logit(p)`, where the logit keeps the digits that p has lost."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var

from ppl._src.density.integrate.conjugate.powers import is_unit_uniform
from ppl._src.density.model import Model
from ppl._src.density.transforms.gates import SPREADING
from ppl._src.density.transforms.links import from_logs
from ppl._src.ir.flatten import Builder
from ppl._src.ir.primitives import COMPARISONS
from ppl._src.ir.program import bind
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.continuous import LOGISTIC
from ppl._src.laws.derived import emit_draw
from ppl._src.simplify.blends import Blend


def compared_as_logits(model: Model, draw: JaxprEqn) -> Offer:
    """A unit uniform that is only compared with probabilities is a logistic, compared with their logits."""
    if not is_unit_uniform(model, draw):
        return None
    seen = model.downstream(draw.outvars, lambda step: step.primitive.name in SPREADING)
    readers = [step for var in seen for step in model.readers[var]]
    questions = [step for step in readers if not step or step.primitive.name not in SPREADING]
    asks = lambda step: step.primitive.name in COMPARISONS or _is_search(step)
    if not all(step and asks(step) and sum(var in seen for var in step.invars) == 1 for step in questions):
        return None
    builder, where, values = Builder(), draw.source_info, dict[Var, Var]()
    made = {draw.outvars[0]: emit_draw(builder, LOGISTIC, draw.invars[:1], [], draw.outvars[0].aval, where)}
    for step in filter(None, readers):
        for limit in (var for var in step.invars if var not in seen and var not in made):
            if not (logits := from_logs(model, builder, limit, _logit, where, True)):
                return None
            made[limit] = logits[0]
        (result,) = builder.call(lambda *xs, step=step: bind(step, xs), [made[v] for v in step.invars], where)
        (values if step in questions else made)[step.outvars[0]] = result
    return model.define(builder, values) if values else None


def _is_search(step: JaxprEqn) -> bool:
    return step.primitive.name == "lookup" and step.params["mark"].name == "searchsorted"


def _logit(log: Any, rest: Any, blend: Blend) -> Sequence[Any]:
    return [log - rest]
