"""An integer-valued, non-decreasing function of a value: what rounding and thresholds have in common.

Y <= k exactly when X is below the k-th edge, so P(Y = k) is a difference of two tails of X.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from ppl._src.density.measures.measure import Measure, Values
from ppl._src.laws.law import Atom
from ppl._src.laws.logspace import Pair, either

EXACT_HALVES = 2**22  # up to here, float32 holds the edges of every integer's cell


@dataclasses.dataclass(frozen=True, eq=False)
class Stairs(Measure):
    """The law of a step function Y of x.

    `step(x, *known)` is Y. `edge(k, *known)` is the k-th edge, and whether it belongs to the k-th cell.

    With `top`, the measure is that of `top - Y`. If the k-th edge is `k + offset(k)`, what rounding takes
    from that sum is given back.
    """

    step: Callable[..., Any]
    edge: Callable[..., tuple[Any, Any]]
    known: Sequence[Var] = ()
    top: int | None = None
    offset: Callable[[Any], Any] | None = None
    parts_zero: bool = False  # its one edge parts zero from the other counts

    @property
    def own_parameters(self) -> Sequence[Var]:
        return self.known

    @property
    def real(self) -> Any:
        return self.parts[0].real

    def _known(self, at: Values) -> list[Any]:
        return [jnp.asarray(at[var], self.real) for var in self.known]

    def _turned(self, k: Any) -> Any:
        return k if self.top is None else self.top - k

    def _edge(self, k: Any, at: Values) -> tuple[Any, Any]:
        low, high = sorted(map(self._turned, self.bounds[:2]))
        edge, closed = self.edge(jnp.clip(k, low, max(low, high - 1)), *self._known(at))
        return jnp.where(k < low, -jnp.inf, jnp.where(k >= high, jnp.inf, edge)), closed

    def _up_to(self, edge: Any, closed: Any, at: Values) -> Pair:
        (part,) = self.parts
        if isinstance(closed, bool) or not part.has_atoms:
            return part.log_tails(edge, at, closed is False)
        return either(closed, part.log_tails(edge, at), part.log_tails(edge, at, True))

    def scored(self, y: Any, at: Values) -> Any:
        (part,), k = self.parts, self._turned(lax.stop_gradient(y).astype(self.real))
        low, high = sorted(map(self._turned, self.bounds[:2]))
        if high - low == 1:
            edge = self.edge(jnp.asarray(low, self.real), *self._known(at))
            lower, upper = part.log_tails_at_zero(at) if self.parts_zero else self._up_to(*edge, at)
            return jnp.where(k == low, lower, jnp.where(k == high, upper, -jnp.inf))
        (first, _), (last, _) = edges = [self._edge(k - 1, at), self._edge(k, at)]
        if self.offset is None:
            start, stop = (self._up_to(*edge, at) for edge in edges)
            return part.mass_between(first, last, start, stop, at)
        rests = self._rest(k, first, -1), self._rest(k, last, 0)
        (start, is_coarse), (stop, also) = (self._past(*edge, rest, at) for edge, rest in zip(edges, rests))
        return part.mass_between(first, last, start, stop, at, rests[1] - rests[0], is_coarse | also)

    def _rest(self, k: Any, edge: Any, shift: int) -> Any:
        """How far the true edge of the cell `k + shift` lies beyond the rounded one."""
        assert self.offset
        rest = lax.optimization_barrier(k - edge) + (self.offset(k + shift) + shift)
        return jnp.where((jnp.abs(k) > EXACT_HALVES) & (jnp.abs(rest) <= 2), rest, 0)

    def _past(self, edge: Any, closed: Any, rest: Any, at: Values) -> tuple[Pair, Any]:
        part: Any = self.parts[0]
        if isinstance(closed, bool) or not part.has_atoms:
            return part.log_tails_past(edge, rest, at, closed is False)
        (one, is_coarse), (other, _) = (part.log_tails_past(edge, rest, at, side) for side in (False, True))
        return either(closed, one, other), is_coarse

    def log_tails(self, y: Any, at: Values, strict: bool = False) -> Pair:
        k = jnp.ceil(y) - 1 if strict else jnp.floor(y)
        if self.offset is not None:
            edge, closed = self._edge(k, at)
            return self._past(edge, closed, self._rest(k, edge, 0), at)[0]
        if self.top is None:
            return self._up_to(*self._edge(k, at), at)
        return self._up_to(*self._edge(self.top - k - 1, at), at)[::-1]

    def atoms(self, y: Any, at: Values) -> list[Atom]:
        return [Atom(jnp.round(y.astype(self.real)), 0.0, True)]

    def support_point(self, at: Values) -> Any:
        x = self.parts[0].support_point(at).astype(self.real)
        return self._turned(self.step(x, *self._known(at))).astype(self.aval.dtype)
