"""Other ways to write a sum of draws."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.integrate.sums import terms
from ppl._src.density.measures.finding import is_private, pushforward
from ppl._src.density.model import Model
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.continuous import NORMAL
from ppl._src.laws.law import law_of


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


def product_of_terms(model: Model, product: JaxprEqn) -> Offer:
    """A product of positive draws, or of a choice between two known values, is the `exp` of a sum."""
    (x,), axes = product.invars, tuple(product.params["axes"])
    if x.aval.dtype.kind != "f" or model.is_flag(x) or not is_private(model, x, product):
        return None
    choice, power = (
        model.graph.maker(x, [name], ("copy", "convert_element_type")) for name in ("select_n", "exp")
    )
    if choice and len(choice.invars) == 3 and model.varying.isdisjoint(choice.invars[1:]):
        chosen = lambda flag, *cases: jnp.exp(lax.select_n(flag, *map(jnp.log, cases)).sum(axes)).astype(
            x.aval.dtype
        )
        return (
            model.rewrite(product, chosen, choice.invars)
            if all(model.ranges[v].high > 0 for v in choice.invars[1:])
            else None
        )
    if power:
        return model.rewrite(product, lambda logs: jnp.exp(logs.sum(axes)).astype(x.aval.dtype), power.invars)
    is_positive = (
        model.ranges[x].low >= 0 and model.graph.maker(x, ["draw"]) and not model.ranges[x].is_integer
    )
    return model.rewrite(product, lambda x: jnp.exp(jnp.log(x).sum(axes)), [x]) if is_positive else None
