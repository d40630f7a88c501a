"""Proportions with a pivot: a softmax with one known logit and one output dropped, or e / (c + sum(e)).

With y0 = 1 - sum(y) the pivot's share, x = c y / y0 and the ILDJ is n log|c| - (n + 1) log|y0|. For a
softmax the logits are the pivot's plus log(y / y0), and the ILDJ is minus the sum of log y over all shares.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import nn
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import axes, masks
from ppl._src.analysis.masks import ALL, NONE
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.rules.formula import log_abs
from ppl._src.inversion.terms import any_of, collapsed, plus
from ppl._src.ir.graph import COPIES


def _summed(derivation: Derivation, division: JaxprEqn) -> tuple[int, Var | None] | None:
    """For `e / (c + e.sum(axis, keepdims=True))`: the axis, and c if there is one."""
    graph, (parts, whole) = derivation.graph, division.invars
    offset, spreading = None, ("broadcast_in_dim", "reshape", *COPIES)
    if addition := graph.maker(whole, ["add"], spreading):
        offset, whole = sorted(addition.invars, key=lambda var: not derivation.cells[var].top())
        if not derivation.cells[offset].top() or offset.aval.size > 1:
            return None
    total = graph.maker(whole, ["reduce_sum"], spreading)
    if (
        total is None
        or graph.origin(total.invars[0]) is not graph.origin(parts)
        or len(total.params["axes"]) != 1
    ):
        return None
    (axis,), start = total.params["axes"], graph.origin(parts)
    steps = graph.ancestry(division.outvars, {start, offset})
    others = (a for a, size in enumerate(start.aval.shape) if a != axis and size > 1)
    aligned = all(
        (axes.followed(steps, graph, {start: a}) or {}).get(division.outvars[0]) == a for a in others
    )
    return (axis, offset) if aligned and start.aval.shape == division.outvars[0].aval.shape else None


def _logits(derivation: Derivation, parts: Var, axis: int) -> Var | None:
    """The operand of `exp`, without the maximum that a softmax subtracts along the axis."""
    graph = derivation.graph
    if (exponential := graph.maker(parts, ["exp"])) is None:
        return None
    shift = graph.maker(exponential.invars[0], ["sub"])
    is_shift = shift and not derivation.cells[shift.invars[1]].top()
    if shift and is_shift and not axes.varies_along(graph, graph.origin(shift.invars[1]), axis):
        return shift.invars[0] if shift.invars[0].aval.shape == parts.aval.shape else None
    return exponential.invars[0]


def _lone_place(mask: masks.Mask, axis: int) -> int | None:
    """The index along the axis at which alone the mask is true, the same in every row."""
    is_lone = np.ndim(mask) and mask.size == mask.shape[axis] and mask.sum() == 1
    return int(mask.argmax()) if is_lone else None


def solve(derivation: Derivation, equation: JaxprEqn) -> bool:
    if equation.primitive.name != "div" or (found := _summed(derivation, equation)) is None:
        return False
    (axis, offset), parts, y = found, equation.invars[0], derivation.cells[equation.outvars[0]]
    if derivation.may_be_discrete([parts]):
        return False
    flags = None if y.outside is None else masks.select(y.given, y.outside, False)
    flags = None if flags is None else jnp.broadcast_to(flags, y.aval.shape).any(axis, keepdims=True)
    size, shares = y.aval.shape[axis], masks.select(y.given, y.value, 0)
    rest = 1 - shares.sum(axis, keepdims=True)
    if offset is not None:
        if y.given is not ALL or derivation.cells[parts].known is not NONE:
            return False
        c, outside = jnp.reshape(derivation.cells[offset].value, ()), rest == 0
        c, rest = jnp.where(c == 0, jnp.nan, c), jnp.where(outside, 1, rest)
        terms = plus(y.terms, log_abs(c) - (size + 1) / size * log_abs(rest))
        wording = Wording("c y / (1 - sum y)", "n log|c| - (n + 1) log|1 - sum y|")
        derivation.give(equation, 0, ALL, c * shares / rest, terms, any_of([flags, outside]), wording)
        return True

    logits, dropped = _logits(derivation, parts, axis), _lone_place(~y.given, axis)
    if logits is not None and y.given is ALL and derivation.mode.has_surplus:
        # The shares give the logits up to a shift, which is then one more unknown.
        shifted = lambda v: jnp.exp(v - jnp.log(jnp.exp(v).sum(axis, keepdims=True)))
        derivation.expand(equation, shifted, [logits])
        return True
    pivot = None if logits is None else _lone_place(derivation.cells[logits].known, axis)
    if logits is None or pivot is None or dropped is None:
        return False
    shares = masks.select(y.given, shares, rest)
    outside = (shares <= 0).any(axis, keepdims=True)
    logs = jnp.log(jnp.where(outside, 1 / size, shares))
    if derivation.forward_values is not None:
        logs, outside = nn.log_softmax(derivation.forward_values[logits], axis), jnp.zeros_like(outside)
    at_pivot = lambda array: jnp.take(array, np.array([pivot]), axis)
    order = np.where(np.arange(size) == dropped, pivot, np.arange(size))  # the pivot's terms move to the gap
    before = jnp.take(jnp.broadcast_to(collapsed(y.terms), y.aval.shape), order, axis)
    x = at_pivot(derivation.cells[logits].value) + logs - at_pivot(logs)
    terms = (before - logs.sum(axis, keepdims=True) / (size - 1),)
    mask, wording = (
        masks.without(ALL, derivation.cells[logits].known),
        Wording("c + log(y / y at the pivot)", "-sum log y"),
    )
    derivation.recover(equation, logits, mask, x, terms, any_of([flags, outside]), wording)
    return True
