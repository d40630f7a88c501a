"""Statistics of a sample: a count among picks without replacement, and the spread of normals."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ppl._src.analysis.narrow import run_narrow
from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.sums import terms
from ppl._src.density.integrate.sums.summation import AlongAxes
from ppl._src.density.model import Model, is_elementwise
from ppl._src.density.trails import extensions
from ppl._src.ir.program import Program
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.continuous import CHI_SQUARE, NORMAL
from ppl._src.laws.discrete import log_binomial, tabled
from ppl._src.laws.law import law_of

_SPREADING = ("broadcast_in_dim", "reshape", "copy", "convert_element_type")


def _hypergeometric(marked: Any, size: int, picks: int) -> Any:
    """The log mass of each count. The binomial chances cancel, and keep each term small."""
    k, share = jnp.arange(picks + 1, dtype=float), min(picks, size - 0.5) / size
    marked, logs = marked.astype(float)[..., None], (math.log(share), math.log1p(-share))
    left, others = marked - k, size - marked - (picks - k)
    ways = log_binomial(k, jnp.maximum(left, 0), *logs) + log_binomial(
        picks - k, jnp.maximum(others, 0), *logs
    )
    return jnp.where((left < 0) | (others < 0), -jnp.inf, ways - log_binomial(k[-1], size - k[-1], *logs))


def without_replacement(model: Model, draw: JaxprEqn) -> Offer:
    """A count of flags that each follow from one pick."""
    (picks,), law = draw.outvars, law_of(draw)
    is_plain = (
        model.is_draw(draw) and law.support.holds_items and law.event_rank == 1 and len(draw.invars) == 2
    )
    if not is_plain or draw.invars[1].aval.ndim != 1:
        return None
    is_spread = lambda e: (
        e.primitive.name == "broadcast_in_dim" and e.outvars[0].aval.size == e.invars[0].aval.size
    )
    reached = model.downstream(
        [picks], lambda e: is_elementwise(e) or is_spread(e) or e.primitive.name in ("slice", "gather")
    )
    steps = sorted({model.graph.producer[var] for var in reached} - {draw}, key=model.rank.__getitem__)
    total, *others = {e for var in reached for e in model.readers[var] if e not in steps}
    if (
        others
        or not total
        or total.primitive.name != "reduce_sum"
        or not model.is_flag(flags := total.invars[0])
    ):
        return None
    is_read = any(e.primitive.name == "gather" and e.invars[0] in reached for e in steps)
    repeats = (v in reached and v.aval.size < e.outvars[0].aval.size for e in steps for v in e.invars)
    if (
        is_read
        or any(repeats)
        or sum(e.primitive.name == "slice" for e in steps) > 1
        or flags.aval.shape[:-1] != picks.aval.shape[:-1]
    ):
        return None
    if tuple(total.params["axes"]) != (picks.aval.ndim - 1,) or flags.aval.size > picks.aval.size:
        return None
    edit, known = (
        Edit(model, total),
        list(dict.fromkeys(v for e in steps for v in e.invars if v not in reached)),
    )
    program, tables = (
        Program((picks, *known), tuple(steps), (flags,), {}),
        {e.invars[0] for e in steps if e.primitive.name == "gather"},
    )

    def table(items: Any, *values: Any) -> list[Any]:
        (each,) = jax.vmap(
            lambda item: run_narrow(program, [item.reshape((1,) * picks.aval.ndim), *values], [])
        )(items)
        return (
            [_hypergeometric(each.sum(0)[..., 0], len(items), flags.aval.shape[-1])]
            if each.shape[-1] == 1
            else []
        )

    if not (
        logs := edit.calls(
            table, draw.invars[1], *(var if var in tables else edit.narrow(var) for var in known)
        )
    ):
        return None
    edit.define(
        total.outvars[0], edit.draw(tabled(flags.aval.shape[-1] + 1), [draw], logs, total.outvars[0].aval)
    )
    return edit.done()


def about_the_mean(model: Model, deviations: JaxprEqn) -> Offer:
    """For normals that are alike, the sum of squares about their mean is a chi-square, and independent."""
    (x, mean), graph = deviations.invars, model.graph
    share = graph.maker(mean, ["div"], _SPREADING)
    total = share and graph.maker(share.invars[0], ["reduce_sum"], _SPREADING)
    square = model.only_reader(deviations.outvars[0], "square", "integer_pow")
    if not (share and total and square) or total.invars[0] is not x or square.params.get("y", 2) != 2:
        return None
    summation, squares = AlongAxes(model, total), model.only_reader(square.outvars[0], "reduce_sum")
    is_total = lambda e: e and e.primitive.name == "reduce_sum" and tuple(e.params["axes"]) == summation.axes
    is_aligned = mean.aval.size == 1 or mean.aval.shape == tuple(
        1 if a in summation.axes else n for a, n in enumerate(x.aval.shape)
    )
    if (
        not (squares and is_total(squares) and is_aligned)
        or model.value_of(share.invars[1]) != summation.most
        or summation.most < 2
    ):
        return None
    draws = (step for step in model.cone(graph.producer[x]) if model.is_draw(step, NORMAL))
    term = next(
        (t for d in draws for t in extensions(model, terms.start(d), terms.affine(model, d)) if t.end is x),
        None,
    )
    if term is None or term.form.fold or not all(map(summation.is_alike, terms.known_operands(term))):
        return None
    if not all(step is deviations or is_total(step) for step in model.readers[x]):
        return None
    edit, aval = Edit(model, squares), squares.outvars[0].aval
    edit.define(term.start, edit.draw(NORMAL, [term.draw], [], term.start.aval, 0))
    spread = edit.draw(
        CHI_SQUARE, [term.draw], [edit.call(lambda: jnp.asarray(summation.most - 1, aval.dtype))], aval, 1
    )
    scale = summation.one(edit, terms.factor_of(edit, term.form, aval.dtype))
    edit.define(squares.outvars[0], edit.call(lambda s, x: jnp.square(s) * x, scale, spread))
    return edit.done()
