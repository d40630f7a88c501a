"""Rules for calls that carry a user's own rule."""

from __future__ import annotations

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ppl._src.analysis.masks import ALL, NONE
from ppl._src.errors import Refusal
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.forward import Cells
from ppl._src.inversion.terms import Flags, any_of, collapsed, plus
from ppl._src.ir.primitives import body_of
from ppl._src.ir.source import location_of


def open_call(derivation: Derivation, equation: JaxprEqn, inputs: Cells, outputs: Cells) -> None:
    """Opens a call that lies on the way back. One that only runs forward stays intact, with its rule."""
    if derivation.unconsumed(equation):
        derivation.expand(equation, body_of(equation))


def invert_custom(derivation: Derivation, equation: JaxprEqn, inputs: Cells, outputs: Cells) -> None:
    """Asks the mark's `meaning(operands, outputs, exact)` for `{operand number: (value, terms, flags)}`."""
    mark, in_axes = equation.params["mark"], equation.params["in_axes"]
    unknown = [i for i, cell in enumerate(inputs) if not cell.top()]
    wording = f"the custom inverse of `{mark.name}`"
    derivation.decline(equation, f"{wording} needs all of the outputs, and cannot use part of an argument")
    if any(cell.given is not ALL for cell in outputs) or any(inputs[i].known is not NONE for i in unknown):
        return
    values = [cell.value if cell.top() else None for cell in inputs]
    exact = derivation.forward_values and [derivation.forward_values[var] for var in equation.invars]
    solve = mark.meaning
    for axes in reversed(in_axes):
        solve = jax.vmap(solve, (list(axes), 0, list(axes) if exact else None))
    try:
        solved = solve(values, [cell.value for cell in outputs], exact)
    except Refusal as refusal:
        refusal.locations = refusal.locations or list(filter(None, [location_of(equation)]))
        derivation.declined[equation] = refusal
        return
    if any(axes[i] is None for i in solved for axes in in_axes):
        derivation.decline(equation, f"`vmap` passes one unknown value to several calls of `{mark.name}`")
        return
    size, wanted = sum(inputs[i].aval.size for i in solved), sum(cell.aval.size for cell in outputs)
    if size != wanted:
        derivation.decline(equation, f"{wording} recovers {size} numbers from {wanted}")
        return

    shares = _handed_over(outputs, [solved[i][0].shape for i in solved], len(in_axes))
    tracked = [cell.outside for cell in inputs] if derivation.mode.track_stand_ins else []
    for (i, (value, ildj, beyond)), (carried, outside) in zip(solved.items(), shares):

        def placed(array: Any, i: int = i, shape: Any = value.shape) -> Any:
            array = jnp.broadcast_to(array, shape)
            for depth, axes in reversed(list(enumerate(in_axes))):
                array = jnp.moveaxis(array, depth, depth + axes[i])
            return array

        outside = any_of([outside, beyond, *(jnp.any(flag) for flag in tracked if flag is not None)])
        terms = plus((), placed(ildj + carried))
        flags = None if outside is None else placed(outside)
        derivation.give(equation, i, ALL, placed(value), terms, flags, Wording(wording, "custom"))


def _handed_over(outputs: Cells, shapes: list[Any], depth: int) -> list[tuple[Any, Flags]]:
    """Deals the outputs' terms and flags to the recovered elements, in order, within each mapped call."""

    def deal(arrays: list[Any]) -> list[Any]:
        rows = [
            jnp.broadcast_to(a, c.aval.shape).reshape(*c.aval.shape[:depth], -1)
            for a, c in zip(arrays, outputs)
        ]
        stops = itertools.accumulate(math.prod(shape[depth:]) for shape in shapes)
        parts = jnp.split(jnp.concatenate(rows, -1), list(stops)[:-1], -1)
        return [part.reshape(shape) for part, shape in zip(parts, shapes)]

    terms = deal([collapsed(cell.terms) for cell in outputs])
    if all(cell.outside is None for cell in outputs):
        return [(term, None) for term in terms]
    return list(zip(terms, deal([False if cell.outside is None else cell.outside for cell in outputs])))
