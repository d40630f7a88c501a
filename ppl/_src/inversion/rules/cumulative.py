"""The rule for running sums, products and log-sum-exps: y[i] = y[i - 1] op x[i], solved for x[i]."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from ppl._src.analysis import masks
from ppl._src.analysis.masks import ALL, NONE
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.forward import Cells
from ppl._src.inversion.rules.arithmetic import ADD, MUL
from ppl._src.inversion.rules.exponential import LOGADDEXP
from ppl._src.inversion.rules.formula import Application, apply
from ppl._src.inversion.terms import any_of
from ppl._src.ir.markers import LibraryPrimitive

# The formula and primitive of one step, and the value that comes before the first element.
OPERATIONS = {
    "cumsum": (ADD, lax.add_p, 0),
    "cumprod": (MUL, lax.mul_p, 1),
    "cumlogsumexp": (LOGADDEXP, LibraryPrimitive("logaddexp", jnp.logaddexp), -math.inf),
}


def wording(name: str) -> Wording:
    formula = OPERATIONS[name][0]
    return Wording(f"{formula.inverse_text}, with c the y before", formula.ildj_text)


def invert(derivation: Derivation, equation: JaxprEqn, inputs: Cells, outputs: Cells) -> None:
    (x,), (y,), name = inputs, outputs, equation.primitive.name
    formula, primitive, first = OPERATIONS[name]
    axis, shift = equation.params["axis"], (-1, 1, 0) if equation.params["reverse"] else (1, -1, 0)
    shape, dtype = y.aval.shape, y.aval.dtype
    padding = [shift if i == axis else (0, 0, 0) for i in range(len(shape))]

    def before(array: Any, fill: Any) -> Any:
        return lax.pad(jnp.broadcast_to(array, shape), np.asarray(fill, array.dtype), padding)

    mask = masks.without(y.given, x.known)
    if y.known is not ALL:
        earlier = np.roll(masks.broadcast(y.known, shape), shift[0], axis)
        np.moveaxis(earlier, axis, 0)[min(shift[0], 0)] = True
        mask = masks.both(mask, masks.tidy(earlier))
    if mask is NONE:
        return
    if dtype.kind == "c" or (name == "cumprod" and not jnp.issubdtype(dtype, jnp.floating)):
        derivation.decline(
            equation, f"`{name}` of {dtype} values", "Do this step in real floating-point numbers."
        )
        return
    outside = None if y.outside is None else any_of([y.outside, before(y.outside, False)])
    exact = derivation.forward_values and derivation.forward_values[equation.invars[0]]
    use = Application(formula, primitive, (), 0)
    solved = apply(
        use, y.value, [before(y.value, first)], y.terms, outside, None if mask is ALL else mask, exact
    )
    derivation.give(equation, 0, mask, *solved, wording(name))
