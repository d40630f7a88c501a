"""Draws what was integrated out from its exact conditional law, given a position and the data.

Gaussian draws. Let w be all the standard normals behind the data, noise included, and f(m) the log density
of the data when w has mean m. If w0 is a draw from the prior, then w0 + f'(w0) is one from the conditional.
That is Matheron's rule; for a series it is the simulation smoother of Durbin and Koopman.

Conjugate draws. In its sampler's coordinate u, a gamma's log conditional is a u - b exp(u), and a beta's is
a u - (a + b) softplus(u). A Dirichlet's is the same, with a sum over a and u. Two derivatives of the joint
density give a and b.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax, nn
from jax.extend.core import JaxprEqn

from ppl._src.density.integrate.gaussian.opening import is_normal, standardised
from ppl._src.density.simulator import Draw
from ppl._src.inference.target import Target
from ppl._src.ir.markers import draw_p
from ppl._src.ir.program import Program, bind
from ppl._src.ir.stage import numpy_promotion
from ppl._src.laws.continuous import BETA
from ppl._src.laws.multivariate import DIRICHLET
from ppl._src.samplers.distributions import loggamma


def in_normals(draw: Draw) -> Program | None:
    """The draw as a program of standard normal draws, if it is one."""
    equation = draw.equation
    if is_normal(equation):
        return Program(tuple(equation.invars), (equation,), tuple(equation.outvars), {})
    return standardised(equation)


class Gaussian:
    """`programs` are the draws that are integrated out, and the noise of the data that they reach."""

    def __init__(self, whole: Target, rest: Target, draws: Collection[Draw]) -> None:
        self._whole, self._rest = whole, rest
        self._programs = {draw: program for draw in draws if (program := in_normals(draw))}

    def _normals(self, draw: Draw) -> list[JaxprEqn]:
        return [step for step in self._programs[draw].equations if step.primitive is draw_p]

    def _place(self, is_random: bool, draw: Draw, operands: Sequence[Any], feed: Any) -> tuple[Any, Any]:
        """The feed of a Gaussian draw holds the means of its normals, or else their values."""
        if draw not in self._programs:
            return self._rest.place(draw, operands, feed)
        means = dict(zip(self._normals(draw), feed))

        def binder(step: JaxprEqn, operands: list[Any]) -> list[Any]:
            if step not in means:
                return bind(step, operands)
            return [means[step] + bind(step, operands)[0] if is_random else means[step]]

        (value,) = self._programs[draw](*operands, binder=binder)
        return value, jnp.zeros((), value.dtype) if is_random else value

    def __call__(self, key: Any, position: Any) -> dict[Draw, Any]:
        rest, draws = self._rest, list(self._programs)
        feeds, _, values = rest.assumed(position)
        types = [[(d.lengths, step.outvars[0].aval) for step in self._normals(d)] for d in draws]
        keys = iter(jax.random.split(key, sum(map(len, types))))
        prior = [[jax.random.normal(next(keys), (*n, *x.shape), x.dtype) for n, x in own] for own in types]

        def log_density(means: Any) -> Any:
            shifted, place = feeds | dict(zip(draws, means)), functools.partial(self._place, True)
            with numpy_promotion():
                return rest.conditioning.density(shifted, place, values, weigh=False).total()

        # A second move would be zero but for rounding, which it takes out.
        move = lambda _, normals: jax.tree.map(jnp.add, normals, jax.grad(log_density)(normals))
        normals = lax.fori_loop(0, 2 if rest.dtype == jnp.float32 else 1, move, prior)
        fed, place = feeds | dict(zip(draws, normals)), functools.partial(self._place, False)
        with numpy_promotion():
            run = rest.simulator.run(key, fed, place, rest.conditioning.amendments(values))
        return {draw: run.reports[draw] for draw in draws if draw in self._whole.latent}


@dataclasses.dataclass(frozen=True)
class Conjugate:
    whole: Target
    rest: Target
    draw: Draw

    def parameters(self, position: Any, u: Any) -> tuple[Any, Any]:
        """a and b, which lose the fewest digits if u is near the mode."""
        joint = lambda u: self.whole.log_density(
            self.whole.joined(self.rest.split(position) | {self.draw: u})
        )
        slope, curvature = jax.jvp(jax.grad(joint), [u], [jnp.ones_like(u)])
        if self.draw.law is BETA:
            return slope - curvature / nn.sigmoid(-u), -slope - curvature / nn.sigmoid(u)
        if self.draw.law is DIRICHLET:
            odds, total = nn.logsumexp(u, -1, keepdims=True), lambda x: x.sum(-1, keepdims=True)
            b = -total(slope) - total(curvature) / nn.sigmoid(odds)
            return slope - curvature / nn.sigmoid(-odds), jnp.broadcast_to(b, u.shape)
        return slope - curvature, -curvature * jnp.exp(-u)

    def __call__(self, key: Any, position: Any) -> dict[Draw, Any]:
        def nearer(_: Any, state: Any) -> Any:
            a, b = self.parameters(position, state[0])
            return jnp.where((a > 0) & (b > 0), jnp.log(a / b), state[0] - jnp.sign(b - a) * 4), a, b

        zeros, keys = jnp.zeros(self.whole.shapes[self.draw], self.whole.dtype), jax.random.split(key)
        _, a, b = lax.fori_loop(0, 3 if zeros.dtype == jnp.float32 else 2, nearer, (zeros,) * 3)
        b = b[..., :1] if self.draw.law is DIRICHLET else b
        below = loggamma(keys[1], b, dtype=b.dtype) if self.draw.law in (BETA, DIRICHLET) else jnp.log(b)
        return {self.draw: loggamma(keys[0], a, dtype=a.dtype) - below}
