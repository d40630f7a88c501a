"""Rules for equations that move elements about."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from ppl._src.analysis import masks
from ppl._src.analysis.layout import Transport, on_element_numbers
from ppl._src.analysis.masks import ALL, NONE
from ppl._src.inversion.cell import InverseAndILDJ
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.diagnosis import SUPPLY_YOURSELF
from ppl._src.inversion.forward import Cells
from ppl._src.inversion.terms import Flags, Terms, collapsed, plus
from ppl._src.ir.compat import vary_like
from ppl._src.ir.graph import evaluate
from ppl._src.ir.primitives import is_float
from ppl._src.ir.program import bind

WORDING = Wording("move back")


def carried(y: InverseAndILDJ, fetch: Transport) -> tuple[Any, Terms, Flags]:
    """A cell's value, terms and flags after a move. What is the same for every element stays put."""
    move = lambda array: fetch(jnp.broadcast_to(array, y.aval.shape)) if np.ndim(array) else array
    uniform = plus((), *(term.reshape(()) for term in y.terms if term.size == 1))
    varied = tuple(term for term in y.terms if term.size != 1)
    terms = plus(uniform, move(collapsed(varied))) if varied else uniform
    return fetch(jnp.asarray(y.value)), terms, None if y.outside is None else move(y.outside)


def invert(derivation: Derivation, equation: JaxprEqn, inputs: Cells, outputs: Cells) -> None:
    y, layout = outputs[0], derivation.layout(equation)
    if y.given is NONE:
        return
    if layout is None:
        _invert_without_static_layout(derivation, equation, inputs, y)
        return
    for index in layout.operands:
        known = derivation.cells[equation.invars[index]].known  # afresh: one variable may be two operands
        if known is not ALL:
            revealed, fetch = layout.backward(index, y.given)
            if (mask := masks.without(revealed, known)) is not NONE:
                derivation.give(equation, index, mask, *carried(y, fetch), WORDING, y.only_moved)


def _invert_without_static_layout(
    derivation: Derivation, equation: JaxprEqn, inputs: Cells, y: InverseAndILDJ
) -> None:
    name = equation.primitive.name
    if name == "gather" and inputs[1].top() and inputs[0].aval.size == y.aval.size:
        if y.given is ALL and inputs[0].known is NONE:
            _invert_permutation(derivation, equation, inputs[1].value, y)
    elif name.startswith("reduce"):
        derivation.decline(equation, f"`{name}` combines several unknown elements", SUPPLY_YOURSELF)
    elif name == "select_n" and not inputs[0].top():
        derivation.decline(
            equation, "`select_n` ends a map in pieces that is not shown one-to-one", SUPPLY_YOURSELF
        )
    else:
        reason = f"`{name}` picks its elements by values that are not known at trace time"
        derivation.decline(
            equation, reason, "Use a NumPy array for the indices or mask, closed over by the function."
        )


def _invert_permutation(derivation: Derivation, equation: JaxprEqn, indices: Any, y: InverseAndILDJ) -> None:
    """A gather by traced indices that keeps the size. It is NaN unless they take every element once."""
    aval = equation.invars[0].aval
    numbers = jnp.arange(aval.size, dtype=jnp.int32)
    sources = bind(on_element_numbers(equation), [vary_like(numbers.reshape(aval.shape), aval), indices])[0]
    places = jnp.full(aval.size, -1).at[sources.ravel()].set(numbers, wrap_negative_indices=False)
    fault = jnp.any(places < 0)
    places = places.reshape(aval.shape)
    fetch = lambda array: array.ravel().at[places].get(mode="clip", wrap_negative_indices=False)
    value, terms, outside = carried(y, fetch)
    if not derivation.mode.places_terms:
        terms = carried(y, lambda array: array.reshape(aval.shape))[1]
    if is_float(aval):
        value += jnp.where(fault, jnp.nan, 0.0)
    terms = plus(terms, jnp.where(fault, jnp.nan, 0.0))
    derivation.give(equation, 0, ALL, value, terms, outside, Wording("undo the permutation"), y.only_moved)


# Each scatter's operation, and the value that leaves an element as it is.
SCATTERS: dict[str, tuple[Callable[..., Any], int]] = {
    "scatter-add": (lax.add, 0),
    "scatter-sub": (lax.sub, 0),
    "scatter-mul": (lax.mul, 1),
}


def invert_scatter(derivation: Derivation, equation: JaxprEqn, inputs: Cells, outputs: Cells) -> None:
    """`x.at[i].add(u)` is `x + zeros.at[i].add(u)`, and `x + zeros.at[i].set(u)` if no index repeats."""
    name, params = equation.primitive.name, equation.params
    combine, neutral = SCATTERS[name]
    if has_distinct_indices(derivation, equation):

        def separated(x: Any, indices: Any, updates: Any) -> Any:
            placed = lax.scatter(
                lax.full_like(x, neutral), indices, updates, params["dimension_numbers"], mode=params["mode"]
            )
            return combine(x, placed)

        derivation.expand(equation, separated)
    elif inputs[1].top() and inputs[2].top():
        merge = lax.mul if neutral else lax.add
        derivation.expand(
            equation, lambda x, *rest: merge(x, bind(equation, [lax.full_like(x, neutral), *rest])[0])
        )
    else:
        derivation.decline(equation, f"`{name}` may pile unknown values onto one element", SUPPLY_YOURSELF)


def has_distinct_indices(derivation: Derivation, equation: JaxprEqn) -> bool:
    target, indices, updates = equation.invars
    if not derivation.graph.is_static(indices):
        return False
    placing = on_element_numbers(
        equation.replace(primitive=lax.scatter_p, params=equation.params | {"update_jaxpr": None})
    )
    operands = [
        np.zeros(target.aval.shape, np.int32),
        derivation.graph.static(indices),
        np.ones(updates.aval.shape, np.int32),
    ]
    return int(np.sum(np.asarray(evaluate(placing, operands)[0]))) == updates.aval.size
