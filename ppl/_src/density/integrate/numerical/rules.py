"""What a rule of quadrature is, and how its result gets derivatives.

A rule first searches for nodes, in loops that autodiff never sees. The slope of a log integral is then the
mean of the log integrand's slopes over those nodes, and that formula is differentiated in its turn.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from ppl._src.analysis.owners import SHORTCUT
from ppl._src.ir.markers import hoist
from ppl._src.ir.summing import dynamic_sum

Function = Callable[..., Any]

AT_ONCE = 2**19  # numbers in an array that holds several nodes' terms
_CUSP = 40  # covers a peak that is 1e5 times narrower than the gap
TOLERANCES = {4: 1e-5, 8: 1e-8}  # by the bytes of a float


def tolerance_for(dtype: Any, asked: float | None) -> float:
    return asked or TOLERANCES[np.dtype(dtype).itemsize]


class Functions(NamedTuple):
    """They take and give an entry for each block. `flip` and `level` are those of `Switches`."""

    log_integrand: Function
    guide: Any = None
    flip: Any = None
    level: Any = None


class Search(NamedTuple):
    """The log integrals, and the rule's own record of its nodes.

    Where the integrand has a jump or a kink of no known cause, its motion is missing from a derivative.
    """

    value: Any
    nodes: Any
    lacks_slope: Any = False
    lacks_curvature: Any = False


@dataclasses.dataclass(frozen=True)
class Rule(abc.ABC):
    """For `count` blocks. `work` is about the size of the largest array that one node needs."""

    count: int
    dtype: Any
    tolerance: float
    work: int

    @abc.abstractmethod
    def search(self, functions: Functions) -> Search: ...

    @abc.abstractmethod
    def total(self, functions: Functions, nodes: Any, shift: Any) -> Any:
        """The integral of `exp(log_integrand - shift)`."""

    @property
    def point(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.count,), self.dtype)

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.dtype).eps)

    def allowed(self, log_integral: Any) -> Any:
        """The relative error that may be left: the tolerance, and the rounding of the log itself."""
        return self.tolerance + 8 * self.eps * jnp.where(jnp.isfinite(log_integral), jnp.abs(log_integral), 0)

    def over(self, function: Function, *points: Any) -> Any:
        """Maps a function over nodes: at once if that takes little memory."""
        if len(points[0]) * self.work <= AT_ONCE:
            return jax.vmap(function)(*points)
        return lax.map(lambda point: function(*point), points)

    def summed(self, function: Function, points: Any, counts: Any, weights: Any, shift: Any) -> Any:
        """The sum of `weights * exp(function - shift)` over the nodes that count."""
        term = lambda point, counts, weight: (
            weight * jnp.exp(jnp.where(counts, function(point) - shift, -jnp.inf))
        )
        if len(points) * self.work <= AT_ONCE:
            return jax.vmap(term)(points, counts, weights).sum(0)
        return dynamic_sum(lambda i: [term(points[i], counts[i], weights[i])], len(points))[0]

    def log_integral(self, functions: Functions) -> Any:
        number = jax.ShapeDtypeStruct((self.count,), np.int32)
        examples = [self.point], [self.point], [self.point] * 2, [self.point, number]
        traced = {i: hoist(f, *types) for i, (f, types) in enumerate(zip(functions, examples)) if f}
        captured = {i: values for i, (_, values) in traced.items()}
        bodies = {i: body for i, (body, _) in traced.items()}
        bound = functools.partial(_bound, bodies)
        functions = bound(lax.stop_gradient(captured))
        with jax.named_scope(SHORTCUT):  # blocks share loops, but no block's result depends on another
            found = self.search(functions)
        total = lambda values, *rest: self.total(bound(values), *rest)
        return _with_slopes(total, bool(functions.level), captured, found)


def _bound(bodies: Mapping[int, Function], captured: Mapping[int, Sequence[Any]]) -> Functions:
    return Functions(**{Functions._fields[i]: functools.partial(f, *captured[i]) for i, f in bodies.items()})


@functools.partial(jax.custom_jvp, nondiff_argnums=[0, 1])
def _with_slopes(total: Function, has_edges: bool, captured: Any, found: Search) -> Any:
    return found.value


@functools.partial(_with_slopes.defjvp, symbolic_zeros=True)
def _slopes(total: Function, has_edges: bool, primals: Any, tangents: Any) -> tuple[Any, Any]:
    value, found = _with_slopes(total, has_edges, *primals), primals[1]
    tree: Any
    leaves, tree = jax.tree.flatten(primals[0])
    moving = {i: t for i, t in enumerate(jax.tree.leaves(tangents[0])) if not isinstance(t, SymbolicZero)}
    shift = jnp.where(jnp.isfinite(value), value, 0)
    at = lambda moved: total(
        tree.unflatten(moved.get(i, x) for i, x in enumerate(leaves)), found.nodes, shift
    )
    mass, slope = jax.jvp(at, [{i: leaves[i] for i in moving}], [moving])
    if has_edges or value.dtype.itemsize < 8:  # else the mass is 1 to many digits, and need not be summed
        slope /= jnp.where(mass == 0, 1, mass)
    is_lost = jnp.isnan(value) | found.lacks_slope | (jnp.isnan(mass) if has_edges else False)
    slope *= jnp.where(value == -jnp.inf, 0, _one(shift, found.lacks_curvature))
    # What moves a jump may have no other way to the result, so the NaN goes to every operand.
    everything = sum(jnp.sum(tangent).astype(value.dtype) for tangent in moving.values())
    is_lost &= value != -jnp.inf
    return value, slope + jnp.where(is_lost, jnp.nan, 0) * jnp.where(is_lost, everything, 0)


@jax.custom_jvp
def _one(x: Any, has_no_slope: Any) -> Any:
    return jnp.ones_like(x)


_one.defjvps(lambda dx, _, x, has_no_slope: dx * jnp.where(has_no_slope, jnp.nan, 0), None)


def bounds_between(points: Any, logs: Any) -> Any:
    """For each gap along the first axis, about the most that the logs can be there.

    A narrow peak shows by its sides. If they are concave, it lies below their lines. If they are convex, as
    those of a heavy tail are, its height is a multiple of how much they sag.
    """
    widths = jnp.diff(points, axis=0)
    slopes = jnp.diff(logs, axis=0) / widths
    sags = jnp.diff(slopes, axis=0) * widths[1:] * widths[:-1] / (widths[1:] + widths[:-1])
    sags = jnp.pad(jnp.where(jnp.isfinite(sags) & (sags > 0.1), sags, 0), [(1, 1), (0, 0)])
    slopes = jnp.pad(slopes, [(1, 1), (0, 0)], constant_values=jnp.nan)
    known = lambda line: jnp.where(jnp.isfinite(line), line, jnp.inf)
    lines = jnp.minimum(known(logs[:-1] + slopes[:-2] * widths), known(logs[1:] - slopes[2:] * widths))
    cusps = jnp.maximum(logs[:-1], logs[1:]) + _CUSP * jnp.maximum(sags[:-1], sags[1:])
    return jnp.maximum(cusps, jnp.where(lines == jnp.inf, -jnp.inf, lines))


def log_sum(logs: Any) -> Any:
    """`logsumexp` along the first axis, for code that is not differentiated."""
    top = jnp.nan_to_num(logs.max(0), neginf=0)
    return top + jnp.log(jnp.exp(logs - top).sum(0))
