"""Other ways to write a sum of draws."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.layout import layout_of
from ppl._src.analysis.masks import ALL
from ppl._src.analysis.narrow import bind_elementwise
from ppl._src.density.cancellation import Accumulated
from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.sums import terms
from ppl._src.density.integrate.sums.summation import AlongAxes
from ppl._src.density.measures.finding import is_private, pushforward
from ppl._src.density.model import Model, is_elementwise
from ppl._src.ir.primitives import ELEMENTWISE
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.continuous import NORMAL
from ppl._src.laws.law import law_of

REDUCTIONS = {
    "cumsum": lax.reduce_sum,
    "cumprod": lax.reduce_prod,
    "cummin": lax.reduce_min,
    "cummax": lax.reduce_max,
}


def _is_summable(model: Model, var: Var, reader: JaxprEqn) -> bool:
    """Whether only the reader sees its draws. Plain normals have an integrator of their own."""
    noise = pushforward(model, var, model.cone(reader))
    if noise is None or noise.base is not NORMAL or reader.invars.count(var) > 1:
        return noise is not None
    return not any(term.form.fold is None for term in terms.terms_at(model, var, reader))


def product_with_weights(model: Model, dot: JaxprEqn) -> Offer:
    """`x @ weights`, or `groups @ x` for a constant matrix that has each term in one group."""
    (summed, batch), (result,) = dot.params["dimension_numbers"], dot.outvars
    for side, x in enumerate(dot.invars):
        weights, axes = dot.invars[1 - side], (*batch[side], *summed[side])
        others = (*batch[1 - side], *summed[1 - side])
        if not summed[side] or not _is_summable(model, x, dot):
            continue
        free = [axis for axis in range(x.aval.ndim) if axis not in axes]
        if weights.aval.ndim == len(others) and list(batch[side]) == list(range(len(batch[side]))):

            def by_terms(x: Any, *w: Any, side: int = side, axes: Any = axes, others: Any = others) -> Any:
                x = x.astype(result.aval.dtype)
                if not w:
                    return jnp.square(x).sum(tuple(summed[side]))
                order = np.argsort(axes)
                spread = lax.broadcast_in_dim(
                    w[0].transpose([others[i] for i in order]), x.shape, sorted(axes)
                )
                return (x * spread.astype(x.dtype)).sum(tuple(summed[side]))

            if weights is not x or axes == others:
                return model.rewrite(dot, by_terms, list(dict.fromkeys([x, weights])))
        elif (
            not free
            and not batch[side]
            and x.aval.ndim == 1
            and weights.aval.ndim == 2
            and model.graph.is_static(weights)
        ):
            matrix = np.moveaxis(model.graph.static(weights), others[0], 0)
            if (matrix != 0).sum(1).max() <= 1:
                groups, own = (matrix != 0).argmax(1), matrix.sum(1).astype(result.aval.dtype)
                by_groups = lambda x, groups=groups, own=own: (
                    jnp.zeros(result.aval.shape, own.dtype).at[groups].add(x * own)
                )
                return model.rewrite(dot, by_groups, [x])
    return None


def length(model: Model, hypot: JaxprEqn) -> Offer:
    """The `hypot` of two normals."""
    pairs = (terms.terms_at(model, var, hypot) for var in hypot.invars)
    if not all(any(law_of(term.draw) is NORMAL for term in own) for own in pairs):
        return None
    return model.rewrite(hypot, lambda a, b: jnp.sqrt(jnp.square(a) + jnp.square(b)), hypot.invars)


def _product_of_choices(model: Model, product: JaxprEqn, choice: JaxprEqn) -> Offer:
    summation, dtype = AlongAxes(model, product), product.outvars[0].aval.dtype
    flag, *cases = choice.invars
    if flag.aval.shape != summation.operand.aval.shape:
        return None
    if all(model.ranges[var].low > 0 for var in cases):
        by_logs = lambda flag, *cases: jnp.exp(lax.select_n(flag, *map(jnp.log, cases)).sum(summation.axes))
        return model.rewrite(product, lambda *xs: by_logs(*xs).astype(dtype), choice.invars)
    if not all(map(summation.is_alike, cases)):
        return None

    def by_powers(flag: Any, other: Any, chosen: Any) -> Any:
        count = flag.astype(jnp.int32).sum(summation.axes)
        value = chosen.astype(dtype) ** count * other.astype(dtype) ** (summation.most - count)
        return checkpoint_name(value, Accumulated(summation.most))

    edit = Edit(model, product)
    edit.define(
        product.outvars[0], edit.call(by_powers, flag, *(summation.one(edit, edit.narrow(v)) for v in cases))
    )
    return edit.done()


def product_of_terms(model: Model, product: JaxprEqn) -> Offer:
    """A product of positive draws, or of a choice between two known values, follows from a sum."""
    (x,), axes = product.invars, tuple(product.params["axes"])
    if x.aval.dtype.kind != "f" or model.is_flag(x) or not is_private(model, x, product):
        return None
    choice, power = (
        model.graph.maker(x, [name], ("copy", "convert_element_type")) for name in ("select_n", "exp")
    )
    if choice and len(choice.invars) == 3 and model.varying.isdisjoint(choice.invars[1:]):
        return _product_of_choices(model, product, choice)
    if power:
        return model.rewrite(product, lambda logs: jnp.exp(logs.sum(axes)).astype(x.aval.dtype), power.invars)
    is_positive = (
        model.ranges[x].low >= 0 and model.graph.maker(x, ["draw"]) and not model.ranges[x].is_integer
    )
    return model.rewrite(product, lambda x: jnp.exp(jnp.log(x).sum(axes)), [x]) if is_positive else None


def sum_of_parts(model: Model, total: JaxprEqn) -> Offer:
    """A sum over arrays that were joined is the sum of their sums. Elementwise steps may lie between."""
    (var,), axes, steps = total.invars, tuple(total.params["axes"]), list[tuple[JaxprEqn, Var]]()
    while (step := model.graph.producer.get(var)) and model.only_reader(var) and is_elementwise(step):
        random = [operand for operand in step.invars if operand in model.varying]
        if len(random) != 1 or random[0].aval.shape != var.aval.shape:
            return None
        steps, var = [(step, random[0]), *steps], random[0]
    joined = model.graph.maker(var, ("concatenate", "stack"), ())
    axis = joined and joined.params.get("dimension", joined.params.get("axis"))
    if joined is None or axis not in axes or not model.only_reader(var):
        return None
    known = [operand for step, own in steps for operand in step.invars if operand is not own]
    layout = layout_of(joined, model.graph)
    assert layout

    def summed(*values: Any) -> Any:
        sums, given = [], dict(zip(known, values))
        for index, x in enumerate(values[len(known) :]):
            back = layout.backward(index, ALL)[1]
            part = lambda array, back=back: (
                back(jnp.broadcast_to(array, var.aval.shape)) if array.size > 1 else array.reshape(())
            )
            for step, own in steps:
                x = bind_elementwise(
                    step, [x if v is own else part(given[v]) for v in step.invars], spread=False
                )
            own_axes = (
                [a - (a > axis) for a in axes if a != axis] if joined.primitive.name == "stack" else axes
            )
            sums.append(lax.reduce_sum(x, tuple(own_axes)) if own_axes else x)
        return functools.reduce(jnp.add, sums)

    is_plain = all(step.primitive.name in ELEMENTWISE or step.primitive.name == "copy" for step, _ in steps)
    return model.rewrite(total, summed, [*known, *joined.invars]) if is_plain else None


def last_total(model: Model, running: JaxprEqn) -> Offer:
    """One element of a running result is the result of the elements up to it."""
    (x,), axis = running.invars, running.params["axis"]
    cut = model.only_reader(running.outvars[0], "slice")
    if cut is None or cut.outvars[0].aval.shape[axis] != 1 or running.params["reverse"]:
        return None
    reduced, params = REDUCTIONS[running.primitive.name], cut.params
    window = [
        slice(*ends)
        for ends in zip(
            params["start_indices"], params["limit_indices"], params["strides"] or [1] * x.aval.ndim
        )
    ]
    window[axis] = slice(params["start_indices"][axis] + 1)
    return model.rewrite(cut, lambda x: jnp.expand_dims(reduced(x[tuple(window)], (axis,)), axis), [x])
