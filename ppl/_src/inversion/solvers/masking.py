"""Which known arrays may be masks, or weights under a mask, when their values are not known at trace time.

A network that has no masks must be refused, not give NaN. So an order is left to be checked at run time only
if the program shows a mask being applied, or has the form of an autoregressive layer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import axes
from ppl._src.analysis.masks import ALL, NONE
from ppl._src.analysis.precedence import Pattern
from ppl._src.analysis.sparsity import nonzero
from ppl._src.inversion.derivation import Derivation
from ppl._src.ir.primitives import CUMULATIVE, IDENTITIES, NETWORK, READING, REARRANGING, is_float

MAX_LEVELS = 4096
MIXING = {*NETWORK, *CUMULATIVE}
_KEEP_ZEROS = {*IDENTITIES, *REARRANGING, *READING, "convert_element_type", "div", "neg"}
_MAX_DEPTH = 12  # equations looked back through


def is_masked(derivation: Derivation, var: Var, depth: int = _MAX_DEPTH) -> bool | None:
    """Whether the program shows that the array has zeros, or is made with a mask; None if it cannot tell."""
    graph = derivation.graph
    if graph.is_static(var):
        return not graph.static(var).all()
    if var.aval.size == 1:
        return False
    if not is_float(var.aval):
        return True
    if var in derivation.mode.outer:
        return is_masked(*derivation.mode.outer[var], depth)
    if (step := graph.producer.get(var)) is None or not depth:
        return None
    name, of = step.primitive.name, functools.partial(is_masked, derivation, depth=depth - 1)
    if name in _KEEP_ZEROS:
        return of(step.invars[0])
    if name == "sub" and graph.is_static(step.invars[0]) and (graph.static(step.invars[0]) == 1).all():
        return of(step.invars[1]) is not False
    if name not in ("mul", "select_n", "concatenate", "stack"):
        return False
    found = list(map(of, step.invars[name == "select_n" :]))
    is_of_matrices = (
        name == "mul" and None in found and all(v.aval.shape == var.aval.shape for v in step.invars)
    )
    return True if any(found) or (is_of_matrices and var.aval.ndim > 1) else None if None in found else False


def is_a_transformer(equations: Sequence[JaxprEqn], direct: set[Var], size: int) -> bool:
    """Whether a network gives two or more numbers for each element, and they do more than shift it.

    `direct` are the variables that the elements reach without passing through the network.
    """
    after: dict[Var, set[JaxprEqn]] = {}  # the last layers behind each variable
    inner, acts = set[JaxprEqn](), False
    for step in equations:
        behind = {layer for var in step.invars for layer in after.get(var, ())}
        if step.primitive.name in NETWORK:
            inner, behind = inner | behind, {step}
        elif step.primitive.name not in ("add", "sub") and not direct.isdisjoint(step.invars):
            acts |= any(after.get(var) and var not in direct for var in step.invars)
        after.update(dict.fromkeys(step.outvars, behind))
    last = (step for step in equations if step.primitive.name in NETWORK and step not in inner)
    return acts and sum(step.outvars[0].aval.size for step in last) >= 2 * size


class Masks:
    """The patterns of a derivation's known arrays: as they are sure to be, may be, and turn out to be."""

    def __init__(
        self,
        derivation: Derivation,
        value_of: Callable[[Var], Any],
        is_trusted: bool,
        unknown: Container[Var],
    ) -> None:
        """If `is_trusted`, arrays of which the program shows nothing may have been masked beforehand."""
        self._derivation, self._is_trusted, self._unknown = derivation, is_trusted, unknown
        self._value_of = lambda var: lax.stop_gradient(value_of(var))

    def sure(self, var: Var) -> Pattern:
        derivation = self._derivation
        while var in derivation.mode.outer and derivation.mode.outer[var][1].aval.shape == var.aval.shape:
            derivation, var = derivation.mode.outer[var]
        found = nonzero(derivation.graph, var)
        return Pattern(found, ~found if derivation.graph.is_static(var) else ALL)

    def hopeful(self, var: Var) -> Pattern:
        """As if every traced mask hid everything."""
        shown, sure = is_masked(self._derivation, var), self.sure(var)
        is_fixed = self._derivation.graph.is_static(var) or var in self._unknown or sure.nonzero is not ALL
        return (
            Pattern(NONE, NONE) if not is_fixed and (self._is_trusted if shown is None else shown) else sure
        )

    def actual(self, var: Var) -> Pattern:
        graph, shown = self._derivation.graph, is_masked(self._derivation, var)
        if graph.is_static(var) or shown is False or var in self._unknown:
            return self.sure(var)
        if spread := graph.maker(var, ["broadcast_in_dim"]):  # the mask is the same in every row
            places = spread.params["broadcast_dimensions"]
            sizes = dict(zip(places, spread.invars[0].aval.shape))
            shape = [sizes.get(axis, 1) for axis in range(var.aval.ndim)]
            found = lax.broadcast_in_dim(self._value_of(spread.invars[0]), shape, places) != 0
        else:
            found = jnp.asarray(self._value_of(var)) != 0
        # A dense layer that starts at zero would have an order, but not its gradient.
        return Pattern(found if shown else found | ~found.any(), ~found)


def in_order(advance: Callable[[Any], Any], shape: Sequence[int]) -> Any:
    """Each element's level, from one; or zeros if there is a cycle.

    `advance` gives each element the greatest level among those that it reads. If it is static this runs now,
    and otherwise as a loop. Levels have the given shape, unless masks differ from row to row.
    """
    step = lambda count, levels: (count + 1, np.ones(levels.shape, np.int32) + advance(levels))
    # After k steps the levels below k are final. With none at k - 1, those at k never will be.
    has_gap = lambda count, levels: ~(levels == count - 1).any()
    goes_on = lambda count, levels: (levels.max() == count) & ~has_gap(count, levels) & (count <= MAX_LEVELS)
    state = step(1, np.ones(shape, np.int32))
    if isinstance(state[1], np.ndarray | np.generic):
        while goes_on(*state):
            state = step(*state)
    else:
        state = lax.while_loop(lambda state: goes_on(*state), lambda state: step(*state), state)
    count, levels = state
    return levels * (levels.max() < count)


def event_shape(derivation: Derivation, equations: Sequence[JaxprEqn], x: Var) -> list[int]:
    """The shape of x, with length one along axes whose rows the equations keep apart."""
    is_row = lambda axis: axes.followed(equations, derivation.graph, {x: axis}) is not None
    return [1 if size == 1 or is_row(axis) else size for axis, size in enumerate(x.aval.shape)]
