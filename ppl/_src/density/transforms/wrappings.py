"""`x mod P`: p(y) is the sum of the densities at y + k P. Waves such as `cos` are wrapped and then folded.

If x has constant bounds, the sum is finite. Otherwise it goes on until what is left is below rounding error.
The masses left are at most the tails of x; so are the densities left, times P, where the density falls all
the way out. That holds for an affine map of a law with one mode. A Cauchy's sum has a closed form.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.linearity import is_affine
from ppl._src.analysis.owners import SHORTCUT
from ppl._src.analysis.ranges import Interval
from ppl._src.density.measures.finding import (
    as_draw,
    pushforward,
)
from ppl._src.density.measures.measure import Measure, Values
from ppl._src.density.measures.pushforward import Pushforward
from ppl._src.density.model import Model
from ppl._src.density.refusals import no_cdf
from ppl._src.errors import Refusal
from ppl._src.ir.rewriting import Offer
from ppl._src.ir.source import location_of
from ppl._src.laws import continuous
from ppl._src.laws.law import Atom
from ppl._src.laws.logspace import log_add, log_sum
from ppl._src.normalise.idioms import around_mod

MAX_TURNS = 1024  # each way; a sum that has not converged by then is NaN
_BLOCK = 16  # turns each way, between checks

_ONE_MODE = {
    "normal",
    "cauchy",
    "laplace",
    "logistic",
    "gumbel",
    "t",
    "loggamma",
    "generalized_normal",
    "beta",
}
_ONE_MODE |= {
    "exponential",
    "gamma",
    "chisquare",
    "f",
    "maxwell",
    "wald",
    "uniform",
    "truncated_normal",
    "triangular",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Wrapped(Measure):
    """The law of x modulo a period. It has the period's sign, or with `keeps_sign` (`rem`) that of x."""

    period: Var
    keeps_sign: bool
    turns: range | None  # every k that can count, if they are few

    @property
    def own_parameters(self) -> Sequence[Var]:
        return [self.period]

    @property
    def obstacle(self) -> Refusal:
        return no_cdf()

    def support_point(self, at: Values) -> Any:
        return (jnp.fmod if self.keeps_sign else jnp.mod)(self.parts[0].support_point(at), at[self.period])

    def atoms(self, y: Any, at: Values) -> list[Atom]:
        return [Atom(jnp.round(y.astype(self.real)), 0.0, True)] if self.bounds.is_integer else []

    def scored(self, y: Any, at: Values) -> Any:
        period, y = jnp.asarray(at[self.period], self.real), y.astype(self.real)
        fault = jnp.where((period == 0) | jnp.isnan(period), jnp.nan, 0)
        share = y / period
        # Rounding may take a tiny negative x to the period itself.
        beyond = jnp.abs(share) >= 1 if self.keeps_sign else (share < 0) | (share > 1)
        beyond |= (share == 1) & self.bounds.is_integer
        y, width = jnp.where(beyond, 0, y), jnp.abs(period)
        if self.turns is not None:
            total = self._sum(y, width, jnp.arange(self.turns.start, self.turns.stop, dtype=self.real), 0, at)
        elif self.parts[0].base is continuous.CAUCHY and not self.keeps_sign:  # type: ignore[attr-defined]
            total = self._of_cauchy(y, width, at)
        else:
            total = self._series(y, width, at)
        return jnp.where(beyond, -jnp.inf, total) + fault

    def _sum(self, y: Any, width: Any, turns: Any, middle: Any, at: Values) -> Any:
        def term(turn: Any) -> Any:
            x = y + (middle + turn) * width
            score = self.parts[0].scored(x, at)
            # Zero is reached from both sides by counts, and by convention from above by a density.
            same_side = jnp.where(y == 0, self.bounds.is_integer | (x >= 0), (x < 0) == (y < 0))
            return jnp.where(same_side, score, -jnp.inf) if self.keeps_sign else score

        return log_sum(jax.vmap(term)(turns))

    def _series(self, y: Any, width: Any, at: Values) -> Any:
        (part,), steps = self.parts, jnp.arange(_BLOCK, dtype=self.real)
        half = jnp.full(self.aval.shape, -math.log(2), self.real)
        fixed = dict(zip(at, lax.stop_gradient(list(at.values()))))
        middle = lax.stop_gradient(jnp.round((part.quantile((half, half), fixed) - y) / width))

        def is_short(total: Any, done: Any) -> Any:
            below, above = (lax.stop_gradient(y + (middle + turn) * width) for turn in (-done, done - 1))
            lower, upper = part.log_tails(below, fixed, True)[0], part.log_tails(above, fixed)[1]
            if self.keeps_sign:  # the far side of zero does not count
                lower = jnp.where((y > 0) & (below <= 0), -jnp.inf, lower)
                upper = jnp.where((y < 0) & (above >= 0), -jnp.inf, upper)
            left = log_add(lower, upper)
            left -= 0 if self.bounds.is_integer else lax.stop_gradient(jnp.log(width))
            return left > lax.stop_gradient(total) + math.log(jnp.finfo(self.real).eps)

        @jax.checkpoint
        def block(state: tuple[Any, Any], done: Any) -> tuple[tuple[Any, Any], None]:
            def more() -> tuple[Any, Any]:
                turns = jnp.concatenate([done + steps, -done - steps - 1])
                total = log_add(state[0], self._sum(y, width, turns, middle, at))
                return total, is_short(total, done + _BLOCK)

            with jax.named_scope(SHORTCUT):
                return lax.cond(state[1].any(), more, lambda: state), None

        nothing = jnp.full_like(middle, -jnp.inf)
        starts = jnp.arange(0, MAX_TURNS, _BLOCK, dtype=self.real)
        (total, short), _ = lax.scan(block, (nothing, nothing < 0), starts)
        return jnp.where(short, jnp.nan, total)

    def _of_cauchy(self, y: Any, width: Any, at: Values) -> Any:
        """The log of the wrapped Cauchy density, which has a closed form:

        (1 - r^2) / (P ((1 - r)^2 + 4 r sin^2(pi (y - centre) / P))), where r = exp(-2 pi scale / P).
        """
        noise: Any = self.parts[0]
        zero = jnp.zeros(self.aval.shape, self.real)
        centre, slope = jax.jvp(
            lambda x: noise.map(x, {v: at[v] for v in noise.parameters}), [zero], [zero + 1]
        )
        rate = jnp.where(slope == 0, jnp.nan, 2 * math.pi * jnp.abs(slope) / width)
        gap = jnp.square(jnp.expm1(-rate)) + 4 * jnp.exp(-rate) * jnp.square(
            jnp.sin(math.pi * (y - centre) / width)
        )
        return jnp.log(-jnp.expm1(-2 * rate)) - jnp.log(gap) - jnp.log(width)


def _is_affine(noise: Pushforward) -> bool:
    own = {noise.map.source, *(step.outvars[0] for step in noise.map.steps)}
    return all(is_affine(step, own) for step in noise.map.steps)


def wrapped(model: Model, equation: JaxprEqn) -> Offer:
    """Rewrites `mod` or `rem` of a draw as a draw from the wrapped law."""
    (x, period), keeps_sign, cone = equation.invars, equation.primitive.name == "rem", model.cone(equation)
    part, (result,), widths = pushforward(model, x, cone), equation.outvars, model.ranges[period]
    if part is None or x.aval.shape != result.aval.shape:
        return None
    is_integer, turns, (low, high, _) = part.bounds.is_integer and widths.is_integer, None, part.bounds
    if part.has_atoms and not is_integer:
        return None
    least, most = max(widths.low, -widths.high), max(widths.high, -widths.low)
    if least > 0 and (high - low if least == most else 3 * max(-low, high)) / least < MAX_TURNS:
        ends = [end / width for end in (low, high) for width in (least, most)]
        turns = range(math.floor(min(ends)), math.floor(max(ends)) + 2)
    elif not is_integer and not (part.base.name in _ONE_MODE and _is_affine(part)):
        reason = "a wrapping has endless preimages, and their sum has no known error bound"
        remedy = "Wrap an affine map of a law with one mode, or a draw with constant bounds."
        return Refusal(reason, location_of(equation), remedy=remedy)
    top = most - is_integer
    bounds = Interval(-top if low < 0 else 0, top if high > 0 else 0, is_integer)
    if not keeps_sign:
        bounds = Interval(-top if widths.low < 0 else 0, top if widths.high > 0 else 0, is_integer)
    measure = Wrapped(f"{part.name} wrapped", result.aval, bounds, [part], period, keeps_sign, turns)
    return as_draw(model, equation, measure, cone, [part] if turns is None else [])


def wave(model: Model, equation: JaxprEqn) -> Offer:
    """Rewrites `sin`, `cos` or `tan` of a draw that may span more than one of their branches."""
    (x,), name = equation.invars, equation.primitive.name
    low, high, _ = model.ranges[x]
    first = 0 if name == "cos" else -math.pi / 2
    turns = [(end + inward - first) / math.pi for end, inward in ((low, 1e-6), (high, -1e-6))]
    part = pushforward(model, x, model.cone(equation))
    if (
        part is None
        or part.has_atoms
        or (math.isfinite(high - low) and len(set(map(math.floor, turns))) == 1)
    ):
        return None
    # The new operand's range is one branch, so the new step is not rewritten again.
    if name == "tan":
        return around_mod(model, equation, x, math.pi / 2, math.pi, lambda x: jnp.tan(x - math.pi / 2))
    shift = math.pi if name == "cos" else math.pi / 2
    return around_mod(model, equation, x, shift, 2 * math.pi, lambda x: jnp.cos(jnp.abs(x - math.pi)))
