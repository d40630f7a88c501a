"""Arrival times, `cumsum` of positive gaps, that are seen only up to a closing time.

Once one has passed it, so have all the later ones. So each time may be reckoned from the one that was seen
before it, or from the closing time. If only their number is seen, that is a count of renewals.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.axes import varies_along
from ppl._src.analysis.flags import root_flag
from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.sums import terms
from ppl._src.density.measures.finding import pushforward
from ppl._src.density.model import Model
from ppl._src.density.rows import rows_behind
from ppl._src.density.stopping.passage import gamma_gaps, renewals
from ppl._src.density.trails import Trail, extensions
from ppl._src.ir.primitives import COMPARISONS, is_float, ordered
from ppl._src.ir.rewriting import Offer


def _times(model: Model, cumsum: JaxprEqn) -> Trail:
    """The steps after the running sum that shift and scale all of it alike."""
    advance, axis = terms.affine(model, cumsum), cumsum.params["axis"]

    def alike(step: JaxprEqn, position: int, form: terms.Form) -> terms.Form | None:
        others = (var for i, var in enumerate(step.invars) if i != position)
        is_plain = step.primitive.name in ("add", "sub", "mul", "div", "copy", "sow")
        is_alike = not any(varies_along(model.graph, var, axis) for var in others)
        after = advance(step, position, form) if is_plain and is_alike else None
        return after if after and not after.masks else None

    return extensions(model, terms.start(cumsum), alike)[-1]


def _closing(
    model: Model, times: Var
) -> tuple[Var, dict[JaxprEqn, bool], JaxprEqn | None, Var | None] | None:
    """The closing time; the tests, with their values before it; the step that shows times; and its fill."""
    readers = model.readers[times]
    tests = {e: ordered(e)[0] is times for e in readers if e and e.primitive.name in COMPARISONS}
    shown, *others = [e for e in readers if e not in tests] or [None]
    limits = [
        var
        for e in (*tests, *[shown] * bool(shown and shown.primitive.name == "min"))
        for var in e.invars
        if var is not times
    ]
    if others or None in readers or not limits or not all(model.are_equal(limits[0], var) for var in limits):
        return None
    if any(step.outvars[0].aval.shape != times.aval.shape for step in readers):
        return None
    if shown is None or shown.primitive.name == "min":
        return limits[0], tests, shown, None
    if shown.primitive.name not in ("select_n", "mul") or shown.invars.count(times) != 1:
        return None
    place, is_product = shown.invars.index(times), shown.primitive.name == "mul"
    flag, value = root_flag(model, shown.invars[1 - place if is_product else 0], is_product or place == 2)
    if tests.get(model.graph.producer.get(flag)) != value:
        return None
    return limits[0], tests, shown, times if is_product else shown.invars[3 - place]


def _presumed_sign(model: Model, cumsum: JaxprEqn, times: Trail) -> int:
    """Whether the times rise or fall."""
    (gaps,) = cumsum.invars
    own = (
        terms.presumed_sign(model, term.form) * (-1 if model.ranges[term.start].high <= 0 else 1)
        for term in terms.terms_at(model, gaps, cumsum)
    )
    return terms.presumed_sign(model, times.form) * (-1 if model.ranges[gaps].high <= 0 else next(own, 1))


def until_closing(model: Model, cumsum: JaxprEqn) -> Offer:
    (gaps,), axis, trail = cumsum.invars, cumsum.params["axis"], _times(model, cumsum)
    noise = (
        pushforward(model, gaps, model.cone(cumsum))
        if is_float(gaps.aval) and not cumsum.params["reverse"]
        else None
    )
    if noise is None or noise.has_atoms or (found := _closing(model, trail.end)) is None:
        return None
    (limit, tests, shown, fill), edit, shape = found, Edit(model, cumsum), gaps.aval.shape
    if (
        varies_along(model.graph, limit, axis)
        or limit in model.downstream([gaps])
        or (fill and fill is not trail.end and fill in model.downstream([gaps]))
    ):
        return None
    row = lambda x: lax.index_in_dim(x, 0, axis, False) if x.ndim else x
    dtype, kept = gaps.aval.dtype, shape[:axis] + shape[axis + 1 :]
    start = terms.offset(edit, trail) or edit.call(lambda: jnp.zeros((), dtype))
    start, limit = (edit.call(row, var) for var in (start, edit.narrow(limit)))
    if shown is None:
        rows = rows_behind(model, [gaps], shape)
        if rows is None or axis not in rows.alike or (program := gamma_gaps(rows)) is None:
            return None
        _, scale, *a = edit.calls(program, *rows.leaves)
        if model.ranges[gaps].low > 0 or any(
            term.form.is_shifted for term in terms.terms_at(model, gaps, cumsum)
        ):
            return None
        scale, may_fall = terms.scaled(edit, scale, trail.form), _presumed_sign(model, cumsum, trail) < 0
        if not may_fall:
            scale = edit.call(lambda c: jnp.where(c > 0, c, jnp.nan), scale)
        room = edit.call(
            lambda c, start, limit: jnp.maximum((limit - start) / row(c), 0), scale, start, limit
        )
        draw = lambda law, parameters, aval, _: edit.draw(law, rows.draws, parameters, aval)
        count = renewals(
            draw,
            room,
            [edit.call(row, var) for var in a],
            gaps.aval.update(shape=kept, dtype=jnp.result_type(int), weak_type=False),
        )
        places = lambda: lax.broadcasted_iota(count.aval.dtype, shape, axis)
        is_before = edit.call(lambda n: jnp.expand_dims(n, axis) > places(), count)
        is_before = (
            edit.call(lambda is_early, c: is_early == (c > 0), is_before, scale) if may_fall else is_before
        )
    elif _presumed_sign(model, cumsum, trail) <= 0:
        return None
    else:
        own = [
            term
            for term in terms.terms_at(model, gaps, cumsum)
            if term.draw is noise.draw and not term.form.is_shifted and not term.form.masks
        ]
        sign = terms.factor_of(edit, trail.form, dtype)
        if model.ranges[gaps].low < 0:
            if not own or (own[0].form.fold is None and model.ranges[own[0].start].low < 0):
                return None
            sign = edit.call(jnp.multiply, sign, terms.factor_of(edit, own[0].form, dtype))
        # The gaps must be positive, which may be known only at run time.
        scaled = edit.call(
            lambda x, sign: x * jnp.where(sign > 0, 1, jnp.nan).astype(dtype),
            terms.scaled(edit, gaps, trail.form),
            sign,
        )
        fills = (
            [] if fill is None else [edit.call(lambda: jnp.zeros((), dtype)) if fill is trail.end else fill]
        )
        seen, is_before = edit.calls(lambda *xs: _looped(axis, *xs), scaled, start, limit, *fills)
        edit.define(shown.outvars[0], seen)
    for test, value in tests.items():
        edit.define(test.outvars[0], is_before if value else edit.call(jnp.logical_not, is_before))
    return edit.done()


def _looped(axis: int, gaps: Any, start: Any, limit: Any, *fill: Any) -> tuple[Any, Any]:
    """The times as they are seen, and whether each is before the limit."""
    in_time = [
        jnp.moveaxis(x, axis, 0) if axis else x
        for x in (gaps, *(jnp.broadcast_to(x, gaps.shape) for x in fill))
    ]
    start, limit = (jnp.broadcast_to(x, in_time[0].shape[1:]).astype(gaps.dtype) for x in (start, limit))

    def step(last: Any, now: list[Any]) -> tuple[Any, tuple[Any, Any]]:
        time = last + now[0]
        seen = lax.select(time < limit, time, now[1]) if fill else jnp.minimum(time, limit)
        is_before = seen != now[1] if fill else seen < limit
        return jnp.where(is_before, seen, limit) if fill else seen, (seen, is_before)

    seen, is_before = lax.scan(step, start, in_time)[1]
    return jnp.moveaxis(seen, 0, axis), jnp.moveaxis(is_before, 0, axis)


def searched(model: Model, lookup: JaxprEqn) -> Offer:
    """`searchsorted` among rising times counts those before the limit."""
    mark, (result,) = lookup.params["mark"], lookup.outvars
    if mark.name != "searchsorted" or lookup.params["in_axes"] or result.aval.shape:
        return None
    for cumsum in (e for e in model.private([lookup], bool) if e.primitive.name == "cumsum"):
        times, (gaps,) = _times(model, cumsum), cumsum.invars
        own = terms.terms_at(model, gaps, cumsum)
        rises = any(model.ranges[term.start].low >= 0 and not term.form.is_shifted for term in own)
        if times.end is lookup.invars[0] and rises and _presumed_sign(model, cumsum, times) > 0:
            is_before = jnp.less if mark.meaning["side"] == "left" else jnp.less_equal
            counted = lambda *xs, is_before=is_before: is_before(*xs).sum(dtype=result.aval.dtype)
            return model.rewrite(lookup, counted, lookup.invars)
    return None
