"""`flag * x` is `where(flag, x, 0)`: a factor that may vanish gives the product an atom at zero."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.masks import ALL
from ppl._src.analysis.sparsity import nonzero
from ppl._src.density.inverted import Density
from ppl._src.density.measures.finding import is_private
from ppl._src.density.model import Model
from ppl._src.density.transforms.atoms import last_maps
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import is_float
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.law import law_of

SPREADING = ("broadcast_in_dim", "reshape", "squeeze")
_PRODUCTS = ("mul", "dot_general")
_KEEPING_ZERO = ("div", "neg", "abs", "sqrt", "square", "convert_element_type", "copy", "transpose")


def _may_vanish(model: Model, var: Var) -> bool:
    """Whether the variable is exactly zero for some values of a flag or a label."""
    maker = model.graph.producer.get(var)
    if model.is_flag(var) or maker is None or model.graph.is_static(var):
        return model.is_flag(var)
    name = maker.primitive.name
    if (maker.primitive is draw_p or name in ("add", "sub")) and model.ranges[var].is_integer:
        return model.ranges[var].low <= 0 <= model.ranges[var].high
    if name in ("add", "reduce_sum", "cumsum"):
        return all(_may_vanish(model, operand) for operand in maker.invars)
    if maker.primitive is draw_p:
        return law_of(maker).atoms is not None and model.ranges[var].low <= 0 <= model.ranges[var].high
    if name in (*_PRODUCTS, *_KEEPING_ZERO, *SPREADING):
        return any(_may_vanish(model, operand) for operand in maker.invars[: 1 + (name in _PRODUCTS)])
    if name == "select_n":
        # A test of a real number for zero only guards a gradient, and one of the kept case rules zero out.
        test = model.graph.maker(maker.invars[0], ["eq"])
        if test and is_float(test.invars[0].aval):
            return False
        is_tested = (
            test and model.value_of(test.invars[1]) == 0 and model.are_equal(test.invars[0], maker.invars[1])
        )
        cases = maker.invars[2 if is_tested else 1 :]
        return any(model.value_of(case) == 0 or _may_vanish(model, case) for case in cases)
    return name in ("gather", "dynamic_slice") and nonzero(model.graph, maker.invars[0]) is not ALL


def _gated_noise(model: Model, equation: JaxprEqn) -> tuple[Var, Var] | None:
    """A product's operands as a factor that may vanish, and the noise that it then hides."""
    orders = sorted([equation.invars, equation.invars[::-1]], key=lambda pair: model.is_flag(pair[1]))
    for factor, x in orders:
        has_result_type = x.aval.shape == equation.outvars[0].aval.shape and x.aval.dtype == factor.aval.dtype
        if has_result_type and _may_vanish(model, factor) and is_private(model, x, equation):
            return factor, x
    return None


def gate(model: Model, equation: JaxprEqn) -> Offer:
    """`flag * x` has an atom at zero."""
    if (found := _gated_noise(model, equation)) is None:
        return None
    factor, x = found
    if model.is_flag(factor):
        return model.rewrite(equation, functools.partial(gated, is_flag=True), [model.uncast(factor), x])
    return model.rewrite(equation, gated, found)


def gated(factor: Any, x: Any, is_flag: bool = False) -> Any:
    """The product, as a choice between zero and an invertible map of x."""
    scaled = x if is_flag else jnp.where(factor == 0, jnp.ones_like(factor), factor) * x
    return jnp.where(factor.astype(bool), scaled, jnp.zeros_like(x))


def hides_an_atom(model: Model, density: Density) -> bool:
    """Whether inversion divided by a factor that discrete draws may make zero, on its way from the sample.

    Where later steps mix the elements, no law has the atom, and that zero is a fault.
    """
    flags = model.downstream(draw.outvars[0] for draw in density.draws if law_of(draw).discrete)
    products = {maker: None for var in flags if (maker := model.graph.maker(var, ["mul"], ()))}
    ends = ([e, *last_maps(model, e.outvars[0])][-1] for e in products if _gated_noise(model, e))
    return any(density.derivation.cells[end.outvars[0]].only_moved for end in ends)
