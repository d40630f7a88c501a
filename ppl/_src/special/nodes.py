"""Integrals and sums of log-concave functions, to rounding error, from a fixed number of nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from ppl._src.special.logarithms import Pair

# The first and last v of the trapezoidal rule in `s = exp(v - exp(-v))`, and its count of nodes.
_RULES = {"float32": (-2.75, 3.5, 26), "float64": (-3.5, 4.125, 62)}
# For a sum: the nodes on each side of the mode, and the fewest of them in a standard deviation.
_WINDOWS = {"float32": (24, 1.5), "float64": (64, 2.5)}
_LARGEST_COUNT = 1e15


def of_one_type(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives its arguments one type, so that every law shares one trace for each shape."""
    jitted = jax.jit(function)

    @functools.wraps(function)
    def call(*arrays: Any) -> Any:
        dtype = jnp.result_type(*arrays)
        return jitted(*jnp.broadcast_arrays(*(jnp.asarray(array, dtype) for array in arrays)))

    return call


def with_forward_slopes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Takes slopes in forward mode, so that a gradient stores one array for each and none for each node."""
    wrapped = jax.custom_jvp(function)

    def jvp(primals: Any, tangents: Any) -> Any:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def along(direction: Any) -> Any:
            return jax.jvp(
                function, primals, tuple(jnp.zeros_like(p) + d for p, d in zip(primals, direction))
            )

        directions = np.eye(len(primals), dtype=primals[0].dtype)[moving]
        value, slopes = jax.vmap(along, out_axes=(None, 0))(directions)
        return value, sum(slope * tangents[i] for slope, i in zip(slopes, moving))

    wrapped.defjvp(jvp, symbolic_zeros=True)
    return wrapped


def log_integral(log_integrand: Callable[[Any], Any], slope: Any, root_of_curvature: Any) -> Any:
    """The log integral over s > 0 of a function whose log leaves 0 with this slope and curvature."""
    first, last, count = _RULES[slope.dtype.name]
    v, step = np.linspace(first, last, count, retstep=True)
    nodes = np.exp(v - np.exp(-v))
    rule = np.stack([nodes, step * nodes * (1 + np.exp(-v))], 1).astype(slope.dtype)
    pace = lax.stop_gradient(jnp.hypot(slope, root_of_curvature))
    add = lambda total, node: (total + node[1] * jnp.exp(log_integrand(node[0] / pace)), None)
    return jnp.log(lax.scan(add, jnp.zeros_like(pace), rule)[0]) - jnp.log(pace)


def peak_of(log_ratio: Callable[[Any], Any], low: Any, high: Any) -> Pair:
    """The mode and the spread of terms on the integers, whose falling `log_ratio(k)` is from k to k + 1."""

    def halved(_: Any, ends: Pair) -> Pair:
        middle = (ends[0] + ends[1]) / 2
        rises = log_ratio(low + jnp.expm1(middle)) > 0
        return jnp.where(rises, middle, ends[0]), jnp.where(rises, ends[1], middle)

    reach = jnp.log1p(jnp.clip(high - low, 0, _LARGEST_COUNT))
    mode = jnp.round(low + jnp.expm1(lax.fori_loop(0, 32, halved, (0 * reach, reach))[0]))
    fall = -jax.jvp(log_ratio, [mode], [jnp.ones_like(mode)])[1]
    return lax.stop_gradient((jnp.clip(mode, low, high), jnp.where(fall > 0, lax.rsqrt(fall), 0)))


def log_series(log_term: Callable[[Any], Any], low: Any, high: Any, peak: Pair) -> Any:
    """The log sum from `low` to `high` of terms that are smooth in their index, as gamma functions are.

    Wide terms are taken at a stride. By Poisson's summation formula, that errs by less than rounding.
    """
    (mode, spread), (reach, density) = peak, _WINDOWS[low.dtype.name]
    stride = jnp.maximum(jnp.floor(spread / density), 1)

    def add(state: Pair, step: Any) -> tuple[Pair, None]:
        k = mode + step * stride
        is_in = (k >= low) & (k <= high)
        term = jnp.where(is_in, log_term(jnp.where(is_in, k, mode)), -jnp.inf)
        top = lax.stop_gradient(jnp.maximum(state[0], term))
        return (top, state[1] * jnp.exp(state[0] - top) + jnp.exp(term - top)), None

    start = jnp.full_like(mode, jnp.finfo(mode.dtype).min), jnp.zeros_like(mode)
    top, total = lax.scan(add, start, jnp.arange(-reach, reach + 1, dtype=mode.dtype))[0]
    return jnp.where(total == 0, -jnp.inf, top + jnp.log(jnp.where(total == 0, 1, total) * stride))
