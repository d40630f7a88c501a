"""Laplace's method: the integrand is taken for the Gaussian that matches it at its mode.

    log integral = log integrand(mode) + n log(2 pi) / 2 - log det(minus its Hessian there) / 2

The mode is differentiated implicitly, as the root of the gradient, so the determinant's slope includes its
move.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ppl._src.density.integrate.discrete.grouping import gathered
from ppl._src.density.integrate.gaussian.factors import applied, cholesky, diagonal, divided
from ppl._src.density.integrate.numerical.hessian import Pattern
from ppl._src.density.integrate.numerical.integrand import Integrand
from ppl._src.density.integrate.numerical.sharing import Block
from ppl._src.density.integrate.numerical.sparse import Bordered
from ppl._src.density.integrate.numerical.switches import switching_steps
from ppl._src.errors import Refusal
from ppl._src.ir.program import Program
from ppl._src.laws.continuous import FLAT
from ppl._src.special.logarithms import LOG_ROOT_2_PI

MAX_STEPS = 200  # of Newton's method
_START = 0.02
_PROBES = np.array([-1e3, -30, -3, 3, 30, 1e3])


class _Newton(NamedTuple):
    """The best point so far, the log integrand there, the factor of its curvature, and the next step."""

    x: Any
    height: Any
    factor: Bordered
    step: Any
    damping: Any
    is_done: Any
    count: Any  # type: ignore[assignment]


class Peak(NamedTuple):
    """`fault` is NaN where no proper mode was found, -inf where the sample is impossible, and else zero."""

    mode: Any
    terms: list[Any]
    factor: Bordered
    fault: Any


class Laplace:
    def __init__(self, integrand: Integrand) -> None:
        for unknown in (unknown for unknown in integrand.unknowns if unknown.is_count):
            raise Refusal(
                "Laplace's method needs continuous draws, and this one is a count",
                unknown.location,
                remedy='Pass integrate="quadrature", or give the count an upper limit.',
            )
        self.integrand, self._pattern = integrand, Pattern(integrand)
        self._dtype = jnp.result_type(integrand.dtype, *(t.dtype for t in integrand.types))
        program = integrand.program
        traced = {var: x for var, x in program.constants.items() if isinstance(x, jax.core.Tracer)}
        self._fixed = program.given({var: lax.stop_gradient(x) for var, x in traced.items()})
        draws, starts = integrand.hiding.draws, [*self._pattern.starts, self._pattern.size]
        flat = [i for draw, a, b in zip(draws, starts, starts[1:]) if draw.law is FLAT for i in range(a, b)]
        self._flat = np.intersect1d(flat, self._pattern.dense).astype(np.int32)
        self._basis: Any = None
        if len(self._flat) > 1 and self._dtype.itemsize < 8:
            self._basis = self._whitening()

    def _whitening(self) -> Any:
        """A triangular basis for flat coefficients, in which their curvature is near the identity.

        No prior steadies them, so in float32 an uncentred covariate would leave its determinant no digits.
        """
        zeros, unit = jnp.zeros(self._pattern.size, self._dtype), jnp.eye(len(self._flat), dtype=self._dtype)
        slopes = jax.linearize(jax.grad(self._total(self._fixed)), zeros + _START)[1]
        curvature = -jax.vmap(lambda v: slopes(zeros.at[self._flat].set(v))[self._flat])(unit)
        basis = divided(cholesky(curvature * (1 + 1e-5 * unit)), unit, transposed=True)
        return jnp.where(jnp.isfinite(basis).all(), basis, unit)

    @property
    def _log_volume(self) -> Any:
        return 0 if self._basis is None else jnp.log(diagonal(self._basis)).sum()

    def _terms(self, program: Program) -> Callable[[Any], list[Any]]:
        def terms(x: Any) -> list[Any]:
            parts = zip(self._pattern.starts, self.integrand.types)
            if self._basis is not None:
                x = x.at[self._flat].set(applied(self._basis[None], x[self._flat][None])[0])
            return program(
                *(x[i : i + math.prod(t.shape)].reshape(t.shape).astype(t.dtype) for i, t in parts)
            )

        return terms

    def _total(self, program: Program) -> Callable[[Any], Any]:
        return lambda x: jnp.asarray(sum(map(jnp.sum, self._terms(program)(x))), self._dtype)

    def _solved(self, factor: Bordered, vector: Any) -> Any:
        return self._pattern.joined(*factor.coloured(*factor.whitened(*self._pattern.split(vector))))

    def _newton(self) -> _Newton:
        """A step that loses height is shortened. Where the integrand is not concave, steps are damped."""
        pattern, eps = self._pattern, float(jnp.finfo(self._dtype).eps)
        curvature = functools.partial(pattern.curvature, self._terms(self._fixed))

        def advance(state: _Newton) -> _Newton:
            x = state.x + state.step
            height, gradient = jax.value_and_grad(self._total(self._fixed))(x)
            factor = curvature(x).damped(state.damping).factor()
            step = self._solved(factor, gradient)
            gain, size = (step * gradient).sum(), jnp.abs(height) + pattern.size
            is_concave, is_undamped = jnp.isfinite(gain), state.damping == 0
            is_done = (is_undamped & (gain <= eps**0.5 / 10 + eps * size)) | ~jnp.isfinite(height)
            damping = jnp.where(
                is_concave, jnp.where(state.damping > 1e-4, state.damping / 8, 0), 10 * state.damping + 0.05
            )
            moved = _Newton(
                x, height, factor, jnp.where(is_concave, step, 0), damping, is_done, state.count + 1
            )
            stayed = state._replace(step=state.step / 4, count=state.count + 1)
            gains = (state.count == 0) | (jnp.isfinite(height) & (height >= state.height - 16 * eps * size))
            return jax.tree.map(functools.partial(jnp.where, gains), moved, stayed)

        # No element starts at zero, where a symmetric integrand has a saddle.
        start = _START + _START / 2 * jnp.cos(jnp.arange(pattern.size, dtype=self._dtype))
        zero, blank = jnp.zeros((), self._dtype), pattern.blank(self._dtype)
        first = _Newton(start, zero, blank, 0 * start, zero, jnp.array(False), jnp.int32(0))
        return lax.while_loop(lambda state: ~state.is_done & (state.count < MAX_STEPS), advance, first)

    def _is_impossible(self, start: Any) -> Any:
        """For a start at which the integrand is zero: whether no switch shows an edge to cross."""
        if self.integrand.has_fixed_support:
            return True
        steps = switching_steps(self._fixed)
        operands = self._terms(self._fixed.computing(var for step in steps for var in step.invars))

        def states(x: Any) -> list[Any]:
            values = iter(operands(x))
            return [reading(*(next(values) for _ in step.invars))[0] for step, reading in steps.items()]

        flips = lambda x: sum((a != b).sum() for a, b in zip(states(start + x), states(start)))
        return lax.map(flips, _PROBES.astype(self._dtype)).sum() == 0

    @functools.cached_property
    def peak(self) -> Peak:
        found, program = self._newton(), self.integrand.program
        is_zero = found.height == -jnp.inf  # there is then no mode, and no slope either

        def through_hessian(product: Callable[[Any], Any], vector: Any) -> Any:
            """The factor is that of the last step but one, so its answer is refined."""
            rough = lambda b: -self._solved(found.factor, b)
            solve = lambda product, b: (first := rough(b)) + rough(b - product(first))
            return jnp.where(
                is_zero,
                0,
                lax.custom_linear_solve(product, jnp.where(is_zero, 0, vector), solve, symmetric=True),
            )

        mode = lax.custom_root(
            jax.grad(self._total(program)), found.x + found.step, lambda _, x: x, through_hessian
        )
        curvature = self._pattern.curvature(self._terms(program), mode)
        unit = self._pattern.blank(self._dtype)
        factor = jax.tree.map(functools.partial(jnp.where, is_zero), unit, curvature).factor()
        # At a proper mode the curvature settles. On a ridge that rises for ever, it keeps falling.
        logs = zip(*(lax.stop_gradient(f).half_log_determinants() for f in (factor, found.factor)))
        is_proper = found.is_done & (sum(jnp.abs(a - b).max(initial=0) for a, b in logs) < 0.1)
        excuse = lax.cond(
            is_zero, lambda: jnp.asarray(self._is_impossible(found.x)), lambda: jnp.array(False)
        )
        fault = jnp.where(is_zero, jnp.where(excuse, -jnp.inf, jnp.nan), jnp.where(is_proper, 0, jnp.nan))
        return Peak(
            mode, self._terms(program)(mode), factor, (fault + self._pattern.fault).astype(self._dtype)
        )

    def total(self) -> Any:
        _, terms, factor, fault = self.peak
        local, border = factor.half_log_determinants()
        total = sum(term.sum() for term in terms) + self._pattern.size * LOG_ROOT_2_PI - local.sum() - border
        return (total + self._log_volume) * jnp.where(jnp.isnan(fault), jnp.nan, 1) + fault

    @functools.cached_property
    def _owners(self) -> list[Any]:
        """For each array of terms, the independent block of each, or -1."""
        program = self.integrand.program
        varying = program.descendants(program.inputs)
        found = []
        for index, var in enumerate(program.outputs):
            same = np.full((1,) * var.aval.ndim, 0 if var in varying else -1)
            own = self._pattern.blocks_of(index) if self._pattern.is_separable else None
            found.append(same if own is None else own)
        return found

    def _by_block(self, terms: list[Any]) -> Any:
        count = len(self._pattern.layout.table) if self._pattern.is_separable else 1
        return sum(gathered(term, term.shape, own, (count,)) for term, own in zip(terms, self._owners))

    def _summed(self, local: Any, border: Any) -> Any:
        return local if self._pattern.is_separable else (local.sum() + border)[None]

    def blocks(self) -> list[Block]:
        """Log densities that add up to the whole, each with the terms that went into it."""
        (_, terms, factor, fault), layout = self.peak, self._pattern.layout
        sizes = self._summed((layout.table >= 0).sum(1), len(layout.border))
        logs = (
            self._by_block(terms)
            + self._log_volume
            + sizes.astype(self._dtype) * LOG_ROOT_2_PI
            - self._summed(*factor.half_log_determinants())
        )
        # If one block is impossible, the modes of the others have not been sought.
        found = [Block(jnp.where(logs == -jnp.inf, logs, logs + 0 * fault), lambda: enumerate(self._owners))]
        for index, (term, own) in enumerate(zip(terms, self._owners)):
            places = jnp.where(own < 0, np.arange(term.size).reshape(term.shape), -1)
            found.append(Block(jnp.where(own < 0, term, 0), functools.partial(iter, [(index, places)])))
        return found

    def log_weights(self, key: Any) -> Any:
        """By block, the log ratio of the integrand to the Gaussian, at a draw and at its mirror image."""
        (mode, terms, factor, _), pattern = self.peak, self._pattern
        local, border = pattern.split(jax.random.normal(key, mode.shape, mode.dtype))
        offset = pattern.joined(*factor.coloured(local, border))
        squares = self._summed(jnp.square(local).sum(1), jnp.square(border).sum())
        falls = lambda x: self._by_block(
            [a - b for a, b in zip(self._terms(self.integrand.program)(x), terms)]
        )
        return jax.vmap(falls)(jnp.stack([mode + offset, mode - offset])) + squares / 2
