"""Latent draws as functions of unconstrained arrays, and their log densities there."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ppl._src.analysis.ranges import REALS, Interval
from ppl._src.density.draws import log_total
from ppl._src.density.simulator import Draw
from ppl._src.errors import Refusal
from ppl._src.ir.markers import batched
from ppl._src.ir.primitives import is_float
from ppl._src.laws.continuous import abs_power
from ppl._src.laws.law import FromReals
from ppl._src.laws.multivariate import BALL, DIRICHLET
from ppl._src.laws.objects.description import Type
from ppl._src.laws.objects.from_reals import onto_circle, onto_interval, onto_simplex


def onto(interval: Interval, x: Type) -> FromReals:
    """A map onto an interval whose ends are known at trace time.

    The positive half-line is common enough to earn a short cut.
    """
    if interval[:2] == (0, math.inf):
        return FromReals(x.shape, jnp.exp, jnp.sum)
    return onto_interval(float(interval.low), float(interval.high), x)


def _onto_ball(x: Type) -> FromReals:
    """u / (1 + |u|^p)^(1/p), whose Jacobian is (1 + |u|^p)^(-1 - d/p)."""
    log_radius = lambda u, p: jnp.log1p(abs_power(u, p).sum(-1, keepdims=True)) / p
    return FromReals(
        x.shape,
        lambda u, p: u * jnp.exp(-log_radius(u, p)),
        lambda u, p: -(p + x.shape[-1]) * log_radius(u, p).sum(),
    )


def _with_parameters(free: FromReals) -> FromReals:
    return FromReals(free.shape, lambda u, *_: free(u), lambda u, *_: free.log_jacobian(u))


def from_reals(draw: Draw) -> FromReals:
    """The map for one call of the draw, before any `vmap` or loop."""
    law, support, equation = draw.law, draw.law.support, draw.equation
    x = Type(equation.outvars[0].aval.shape[len(equation.params["in_axes"]) :], draw.dtype)
    if support.from_reals:
        return support.from_reals
    if law is DIRICHLET:
        return _with_parameters(onto_simplex(x))
    if law is BALL:
        return _onto_ball(x)
    if law.discrete:
        raise Refusal(
            f"a `{law.name}` draw is discrete and not observed, and has too many values to sum out",
            draw.location,
            remedy="Observe it, or bound it with `ppl.truncate`.",
        )
    if support.manifold or law.atoms or not is_float(x):
        reason = f"no map is known from the real line onto the support of `{law.name}`"
        raise Refusal(reason, draw.location, remedy="Build the value from plain draws.")
    if ends := support.ends:

        def between(parameters: Sequence[Any]) -> FromReals:
            low, high = ends(*parameters)
            return onto_circle(low, high - low, x) if draw.is_angle else onto_interval(low, high, x)

        return FromReals(x.shape, lambda u, *p: between(p)(u), lambda u, *p: between(p).log_jacobian(u))
    return _with_parameters(onto(support.bounds(*[REALS] * len(equation.invars[1:])), x))


def unconstrained_shape(draw: Draw) -> tuple[int, ...]:
    mapped = len(draw.lengths) + len(draw.equation.params["in_axes"])
    return (*draw.shape[:mapped], *from_reals(draw).shape)


def constrained(draw: Draw, parameters: Sequence[Any], u: Any) -> tuple[Any, Any, Any]:
    """For one step of any loops around the draw: its value, its log density and the map's log-Jacobian."""
    law, free = draw.law, from_reals(draw)

    def one_call(u: jax.Array, *parameters: Any) -> tuple[Any, Any, Any]:
        if law.takes_floats:
            parameters = tuple(jnp.asarray(parameter, draw.dtype) for parameter in parameters)
        x = free(u, *parameters)
        return x, log_total(law, x, parameters), free.log_jacobian(u, *parameters)

    in_axes = tuple((0, *axes[1:]) for axes in draw.equation.params["in_axes"])
    x, log_density, log_jacobian = batched(one_call, in_axes)(u.astype(draw.dtype), *parameters)
    return x, jnp.sum(log_density), log_jacobian.sum()
