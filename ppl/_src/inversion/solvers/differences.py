"""y = a[1:] - a[:-1] along one axis, with the first or the last of a known: a cumulative sum, with ILDJ 0."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from ppl._src.analysis import masks
from ppl._src.analysis.masks import ALL
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.rules.moves import carried


def solve(derivation: Derivation, equation: JaxprEqn) -> bool:
    y = derivation.cells[equation.outvars[0]]
    if (
        equation.primitive.name != "sub"
        or y.given is not ALL
        or not jnp.issubdtype(y.aval.dtype, jnp.floating)
    ):
        return False
    later, earlier = (derivation.graph.maker(var, ["slice"]) for var in equation.invars)
    if later is None or earlier is None or later.invars[0] is not earlier.invars[0]:
        return False
    whole = derivation.cells[later.invars[0]]
    lost = np.subtract(whole.aval.shape, y.aval.shape)
    starts = [np.array(step.params["start_indices"]) for step in (later, earlier)]
    is_plain = all(
        set(step.params["strides"] or [1]) == {1} and step.outvars[0].aval.shape == y.aval.shape
        for step in (later, earlier)
    )
    if not is_plain or lost.sum() != 1 or (starts[0] + starts[1] != lost).any():
        return False
    axis, steps = int(lost.argmax()), y.value if starts[0].any() else -y.value
    known = np.flatnonzero(whole.known) if np.size(whole.known) == whole.aval.shape[axis] else ()
    if (
        np.shape(whole.known)[axis : axis + 1] != (whole.aval.shape[axis],)
        or len(known) != 1
        or 0 < known[0] < y.aval.shape[axis]
    ):
        return False
    reverse = bool(known[0])
    padding = [(int(not reverse), int(reverse), 0) if a == axis else (0, 0, 0) for a in range(len(lost))]
    _, terms, outside = carried(y, lambda array: lax.pad(array, np.zeros((), array.dtype), padding))
    end = lax.index_in_dim(whole.value, int(known[0]), axis)
    x = lax.cumsum(jnp.concatenate([-steps, end] if reverse else [end, steps], axis), axis, reverse)
    if outside is not None and outside.ndim:
        outside = lax.cummax(outside.astype(jnp.int32), axis, reverse) > 0
    if derivation.may_be_discrete(later.invars):
        return False
    derivation.recover(
        equation,
        later.invars[0],
        masks.without(ALL, whole.known),
        x,
        terms,
        outside,
        Wording("a cumulative sum"),
    )
    return True
