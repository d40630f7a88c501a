"""`where(x > c, h(x), d)`: a value is kept on one side of a limit, and replaced by a known one on the other.

There is an atom at d, whose mass is that of the other side. Elsewhere the density is that of h(x), where
x lies on the kept side. x must be continuous, with a distribution function, and h one-to-one.
The test may also be on |x|, as for a dead zone.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.intervals import Interval
from ppl._src.density.draws import at_atom
from ppl._src.density.measures.finding import (
    as_draw,
    fixed,
    pushforward,
)
from ppl._src.density.measures.maps import Map
from ppl._src.density.measures.measure import Measure, Values
from ppl._src.density.measures.pushforward import Pushforward
from ppl._src.density.model import Model
from ppl._src.density.refusals import no_cdf
from ppl._src.density.transforms.flags import with_flag
from ppl._src.errors import Refusal
from ppl._src.ir.primitives import COMPARISONS, ordered
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.law import ULPS, Atom
from ppl._src.laws.logspace import Pair, either, log_add, log_between
from ppl._src.special.logarithms import from_smaller


@dataclasses.dataclass(frozen=True, eq=False)
class Cut(Measure):
    """The parts are x, h(x) and d. `flag`, if the program reads it again, is `kept_code` where x is kept."""

    limit: Var
    keeps_above: bool
    outer: Map
    kept_code: bool
    is_two_sided: bool  # it is |x| that is compared
    flag: Var | None = None

    @property
    def own_parameters(self) -> Sequence[Var]:
        return [self.limit, *filter(None, [self.flag])]

    @property
    def holds_a_flag(self) -> bool:
        return self.flag is not None

    @property
    def atom_bounds(self) -> Interval:
        return self.parts[2].bounds

    @property
    def obstacle(self) -> Refusal | None:
        if self.is_two_sided or self.flag:
            return no_cdf()
        return self.outer.obstacle

    def log_tails(self, y: Any, at: Values, strict: bool = False) -> Pair:
        (compared, kept, known), limit = self.parts, jnp.asarray(at[self.limit], self.real)
        own, (low, high) = {var: at[var] for var in kept.parameters}, compared.ends(at)
        x, increasing = jnp.broadcast_to(y, self.aval.shape), True
        if self.outer.steps:
            ends = (jnp.maximum(limit, low), high) if self.keeps_above else (low, jnp.minimum(limit, high))
            image, back = self.outer.image_of(ends, own), self.outer.inverse(x, own)
            increasing, middle = image.increasing, sum(jnp.nan_to_num(end) / 2 for end in image.ends)
            x = jnp.where(back.outside, jnp.where((y > middle) == increasing, jnp.inf, -jnp.inf), back.x)
        is_kept = (x > limit) == self.keeps_above
        edge, here = (
            compared.log_tails(limit, at),
            compared.log_tails(jnp.where(is_kept | jnp.isnan(x), x, limit), at),
        )
        sides = (log_between(edge, here), here[1]) if self.keeps_above else (here[0], log_between(here, edge))
        pairs = zip(either(increasing, sides, sides[::-1]), known.log_tails(y, at, strict))
        return from_smaller(*(log_add(side, edge[not self.keeps_above] + atom) for side, atom in pairs))

    def atoms(self, y: Any, at: Values) -> list[Atom]:
        (atom,) = self.parts[2].atoms(y, at)
        return [atom._replace(present=at[self.flag] != self.kept_code) if self.flag else atom]

    def support_point(self, at: Values) -> Any:
        return jnp.broadcast_to(self.parts[2].support_point(at), self.aval.shape)

    def scored(self, y: Any, at: Values) -> Any:
        compared, kept, known = self.parts
        is_atom = at[self.flag] != self.kept_code if self.flag else at_atom(y, self.atoms(y, at))[0]
        limit = at[self.limit]
        log_tails = compared.log_tails(limit, at)
        if self.is_two_sided:
            mirrored = compared.log_tails(-limit, at)
            log_tails = log_between(mirrored, log_tails), jnp.minimum(log_add(mirrored[0], log_tails[1]), 0)
        mass = log_tails[0 if self.keeps_above else 1] + known.scored(y, at)
        y = jnp.where(is_atom, lax.stop_gradient(kept.support_point(at)), y)
        own = {var: at[var] for var in kept.parameters}
        x = self.outer.inverse(y, own).x if self.outer.steps else y
        side = jnp.where(x < 0, -1, 1) if self.is_two_sided else 1
        x, (edge, size) = side * x, self.outer.with_size(side * limit, jnp.abs(limit), own)
        is_near = jnp.abs(y - edge) <= ULPS * jnp.finfo(y.dtype).eps * size
        is_beyond = ((x < limit) if self.keeps_above else (x > limit)) & ~is_near
        return jnp.where(is_atom, mass, jnp.where(is_beyond, -jnp.inf, kept.scored(y, at)))


def _from(noise: Pushforward, var: Var, model: Model) -> Map | None:
    """The pushforward's steps after the variable, if all of the draw passes through it."""
    before, after, steps = {noise.map.source}, {var}, []
    for step in noise.map.steps:
        if not after.isdisjoint(step.invars):
            if not (before - after).isdisjoint(step.invars):
                return None
            steps.append(step)
            after.update(step.outvars)
        before.update(step.outvars)
    if var not in before or noise.map.result not in after:
        return None
    return noise.map.tail(var, model.ranges[var], steps)


def cut(model: Model, equation: JaxprEqn) -> Offer:
    choice, *cases = equation.invars
    comparison, (result,) = model.graph.maker(choice, COMPARISONS, ()), equation.outvars
    if comparison is None or choice.aval.shape != result.aval.shape:
        return None
    cone, (smaller, larger, _) = model.cone(equation, comparison), ordered(comparison)
    for kept_code in (True, False):
        kept = pushforward(model, cases[kept_code], cone)
        if kept is None or kept.has_atoms:
            continue
        for side, limit in ((smaller, larger), (larger, smaller)):
            fold = model.graph.maker(side, ["abs"], ())
            x = fold.invars[0] if fold and _from(kept, side, model) is None else side
            compared, outer = pushforward(model, x, cone), _from(kept, x, model)
            if compared is None or outer is None or compared.draw is not kept.draw:
                continue
            keeps_above, (low, high, _) = (side is larger) == kept_code, model.ranges[x]
            if x is side:
                low, high = (
                    (max(low, model.ranges[limit].low), high)
                    if keeps_above
                    else (low, min(high, model.ranges[limit].high))
                )
            outer = outer.tail(x, Interval(low, high), outer.steps)
            parts = [compared, kept, fixed(model, cases[not kept_code])]
            name = f"{kept.name} cut at a limit"
            measure = Cut(
                name,
                result.aval,
                model.ranges[result],
                parts,
                limit,
                keeps_above,
                outer,
                kept_code,
                x is not side,
            )
            if model.only_reader(choice):
                return as_draw(model, equation, measure, cone, [compared])
            return with_flag(model, equation, choice, measure, cone, [compared])
    return None
