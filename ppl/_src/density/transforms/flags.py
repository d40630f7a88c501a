"""A flag that says which of several values a draw took, as the event flag of a survival time does.

The pair has one joint density. All of it goes to the value, and the flag is a draw that weighs nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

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


def with_flag(
    model: Model,
    value: JaxprEqn,
    flag: JaxprEqn,
    given: Callable[[Var | None], Measure],
    count: int,
    cone: Cone,
    needs: Sequence[Measure],
) -> Offer:
    """Replaces both equations. `given` makes the value's measure from the flag, which has `count` values."""
    alone, where = given(None), value.source_info

    def replace() -> Replacement:
        builder, keys = Builder(), [draw.invars[0] for draw in alone.draws]
        (first,), (second,) = (builder.call(lambda *k, i=i: subkey(k, i), keys, where) for i in range(2))
        support = counts(0, lambda: count - 1, lambda: count - 1)
        law = Law("flag", lambda x: 0.0 * x.astype(alone.real), support, takes_floats=False)
        which = emit_draw(builder, law, [first], [], flag.outvars[0].aval, flag.source_info)
        drawn = emitted(model, builder, given(which), where, [second])
        return model.define(builder, {flag.outvars[0]: which, value.outvars[0]: drawn})

    return if_sound(alone, cone, needs, replace) if flag.outvars[0].aval.shape == alone.aval.shape else None
