"""y = a[1:] - a[:-1] along one axis, with the first or the last of a known: a cumulative sum, with ILDJ 0."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import masks
from ppl._src.analysis.masks import ALL
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.rules.moves import carried
from ppl._src.ir.graph import Graph
from ppl._src.ir.primitives import is_float


def _start(graph: Graph, part: Var, whole: Var) -> np.ndarray | None:
    """Where `part` lies in `whole`, of which it is a slice or, with a single slab, was joined into."""
    cut, joined = graph.maker(part, ["slice"]), graph.maker(whole, ["concatenate"])
    if cut and cut.invars[0] is whole and set(cut.params["strides"] or [1]) == {1}:
        return np.array(cut.params["start_indices"])
    if joined and len(joined.invars) == 2 and part in joined.invars:
        return np.subtract(whole.aval.shape, part.aval.shape) * joined.invars.index(part)
    return None


def solve(derivation: Derivation, equation: JaxprEqn) -> bool:
    graph, y = derivation.graph, derivation.cells[equation.outvars[0]]
    if equation.primitive.name != "sub" or y.given is not ALL or not is_float(y.aval):
        return False
    cut = next(filter(None, (graph.maker(var, ["slice"]) for var in equation.invars)), None)
    if cut is None or any(var.aval.shape != y.aval.shape for var in equation.invars):
        return False
    (var,) = cut.invars
    whole, lost = derivation.cells[var], np.subtract(var.aval.shape, y.aval.shape)
    first, second = (_start(graph, operand, var) for operand in equation.invars)
    if first is None or second is None or lost.sum() != 1 or (first + second != lost).any():
        return False
    axis, steps = int(lost.argmax()), y.value if first.any() else -y.value
    length, known = var.aval.shape[axis], np.flatnonzero(whole.known).tolist()
    if np.shape(whole.known) != tuple(np.where(lost, length, 1)) or known not in ([0], [length - 1]):
        return False
    if derivation.may_be_discrete([var]):
        return False
    reverse = known != [0]
    padding = [(int(not reverse), int(reverse), 0) if is_along else (0, 0, 0) for is_along in lost]
    _, terms, outside = carried(y, lambda array: lax.pad(array, np.zeros((), array.dtype), padding))
    end = lax.index_in_dim(whole.value, known[0], axis)
    x = lax.cumsum(jnp.concatenate([-steps, end] if reverse else [end, steps], axis), axis, reverse)
    if outside is not None and outside.ndim:
        outside = lax.cummax(outside.astype(jnp.int32), axis, reverse) > 0
    derivation.recover(
        equation, var, masks.without(ALL, whole.known), x, terms, outside, Wording("a cumulative sum")
    )
    return True
