"""One draw and elementwise steps that nothing else reads: the measure that every transform starts from.

Its density is the engine's. For a monotone map g, P(g(X) <= y) is a tail of X at the preimage of y. An
atom of X moves to its image, and takes no Jacobian.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.intervals import Interval
from ppl._src.analysis.linearity import is_affine
from ppl._src.density.draws import (
    at_atom,
    for_each_call,
    log_tails_of,
    spread_atoms,
    support_point_of_draw,
)
from ppl._src.density.inverted import Density
from ppl._src.density.measures.maps import Map, Preimage
from ppl._src.density.measures.measure import Measure, Size, Values, log_chance_within
from ppl._src.density.model import Model
from ppl._src.density.refusals import no_cdf
from ppl._src.errors import Refusal
from ppl._src.ir.compat import vary_like
from ppl._src.ir.primitives import is_float
from ppl._src.ir.program import Program, bind, run
from ppl._src.ir.source import location_of
from ppl._src.laws.continuous import LOGISTIC
from ppl._src.laws.discrete import FAILURES, FAILURES_OF_LOGS, GAMMA_POISSON, POISSON, POISSON_OF_LOG
from ppl._src.laws.law import ODD_FRACTION, Atom, Law, law_of
from ppl._src.laws.logspace import Pair, certain, either
from ppl._src.laws.quantiles import searched

_WITH_EXACT_ZERO = POISSON, POISSON_OF_LOG, GAMMA_POISSON, FAILURES, FAILURES_OF_LOGS
_RESOLVED = 1000  # roundings of the draw, in a step that keeps three digits


def with_jacobian(log_density: Any, back: Preimage) -> Any:
    is_impossible = (back.outside | (log_density == -jnp.inf)) & ~jnp.isnan(log_density)
    return jnp.where(is_impossible, -jnp.inf, log_density + back.ildj)


@dataclasses.dataclass(frozen=True, eq=False)
class Pushforward(Measure):
    """The law of an elementwise map of one draw.

    The map's constants and intervals cover the draw's parameters too.
    """

    draw: JaxprEqn
    map: Map

    @property
    def base(self) -> Law:
        return law_of(self.draw)

    @property
    def draws(self) -> list[JaxprEqn]:
        return [self.draw]

    @property
    def own_parameters(self) -> Sequence[Var]:
        return [var for var in self.map.intervals if var is not self.map.source]

    @property
    def has_atoms(self) -> bool:
        return self.base.discrete or self.base.atoms is not None

    @property
    def atom_bounds(self) -> Interval:
        return self.base.atom_bounds if self.base.atoms and self.map.is_identity else self.bounds

    @property
    def is_discrete(self) -> bool:
        return self.base.discrete

    @property
    def holds_a_flag(self) -> bool:
        return self.base.holds_a_flag

    @property
    def real(self) -> Any:
        return self.map.dtype

    @property
    def obstacle(self) -> Refusal | None:
        if self.base.log_tails is None:
            return no_cdf(location_of(self.draw))
        return self.map.obstacle

    def operands(self, at: Values) -> list[Any]:
        """The draw's parameters."""
        return [
            jnp.asarray(at[var] if var in at else self.map.constants[var]) for var in self.draw.invars[1:]
        ]

    @property
    def placing(self) -> list[Var]:
        return self.map.known if self.has_atoms else []

    def _for_each_call(self, function: Any, x: Any, at: Values) -> Any:
        x = jnp.broadcast_to(x, self.aval.shape)
        return for_each_call(function, self.draw.params["in_axes"], x, self.operands(at))

    def support_point(self, at: Values) -> Any:
        return self._mapped(support_point_of_draw(self.draw, self.operands(at)), at)

    @property
    def is_sampled(self) -> bool:
        return True

    def sample(self, key: Any, at: Values) -> Any:
        own = self.draw.invars[0].aval
        keys = vary_like(jax.random.split(key, own.shape), own)
        return self._mapped(bind(self.draw, [keys, *self.operands(at)])[0], at)

    def _mapped(self, x: Any, at: Values) -> Any:
        x = vary_like(x, self.map.source.aval)
        values = {**self.map.constants, **self.only_own(at), self.map.source: x}
        run(self.map.steps, values)
        return values[self.map.result]

    def scored(self, y: Any, at: Values, signs: Mapping[Var, int] | None = None) -> Any:
        y = jnp.broadcast_to(y, self.aval.shape)
        if self.base.atoms:
            return self._scored_among_atoms(y, at)
        if self.is_nested and not signs:
            return self._scored_once(y, at)
        if self.has_atoms and any(Size(var) in at for var in self.placing):
            y = at_atom(y, self.atoms(y, at))[1].astype(y.dtype)
        constants = {**self.map.constants, **{var: at[var] for var in self.parameters}}
        program = Program((self.draw.invars[0],), (self.draw, *self.map.steps), (self.map.result,), constants)
        return Density(Model.of_sampler(program), [y], signs).per_element()[0].astype(self.real)

    @property
    def is_nested(self) -> bool:
        """Whether it maps a continuous law that was itself derived from a derived one."""
        return self.base.depth > 1 and self.base.support.is_implicit and not self.has_atoms

    def _scored_once(self, y: Any, at: Values) -> Any:
        """The engine would score the draw twice, once to find its support, and so at every depth."""
        back = self.map.inverse(y, self.only_own(at))
        own = self._for_each_call(self.base.log_density, back.x.astype(self.map.source.aval.dtype), at)
        return with_jacobian(own, back).astype(self.real)

    def _scored_among_atoms(self, y: Any, at: Values) -> Any:
        score = lambda x: self._for_each_call(self.base.log_density, x.astype(self.map.source.aval.dtype), at)
        if self.map.is_identity:
            return score(y)
        is_atom, source = self._found(y, at)
        back = self.map.inverse(
            jnp.where(is_atom, lax.stop_gradient(self.support_point(at)), y), self.only_own(at)
        )
        x = jnp.where(is_atom, source, back.x)
        is_atom |= at_atom(x, self._base_atoms(x, at))[0] & ~back.outside
        own, ildj = score(x), jnp.where(is_atom, 0, back.ildj)
        is_end = jnp.isinf(own) & (own == -ildj)  # a zero meets a pole, at a point that holds no mass
        return jnp.where((back.outside & ~is_atom) | is_end, -jnp.inf, own + ildj)

    def _base_atoms(self, x: Any, at: Values) -> list[Atom]:
        def of_one_call(x: Any, *parameters: Any) -> list[Atom]:
            if self.base.atoms:
                return spread_atoms(self.base, x, *parameters)
            place = self.base.support.snap(jnp.where(jnp.isfinite(x), x, 0), *parameters)  # type: ignore[misc]
            outside = self.base.support.outside
            typed = place.astype(self.map.source.aval.dtype) if not self.base.takes_floats else place
            possible = (typed == place) & ~(
                outside(typed, *parameters) if outside else jnp.zeros(x.shape, bool)
            )
            place = place.astype(x.dtype)
            return [
                Atom(place, jnp.abs(place) * (not self.map.intervals[self.map.source].is_integer), possible)
            ]

        return self._for_each_call(of_one_call, x.astype(self.real), at)

    def _images(self, y: Any, at: Values) -> list[tuple[Atom, Atom]]:
        """The atoms of the draw that y may come from, each with its image."""
        own = self.only_own(at)
        near = lax.stop_gradient(self.map.inverse(y, own, nearest=True).x) if not self.map.is_identity else y
        pairs = []
        for atom in self._base_atoms(near, at):
            size = jnp.maximum(atom.size, jnp.abs(atom.place)) if not self.map.is_identity else atom.size
            pairs.append(
                (atom, Atom(*lax.stop_gradient(self.map.with_size(atom.place, size, own)), atom.present))
            )
        return pairs

    def _found(self, y: Any, at: Values) -> tuple[Any, Any]:
        """Whether y is an atom, and the value of the draw that makes it."""
        is_atom, source = jnp.zeros(self.aval.shape, bool), jnp.zeros((), self.real)
        for atom, image in self._images(y, at):
            hit = at_atom(y, [image])[0]
            is_atom, source = is_atom | hit, jnp.where(hit, atom.place, source)
        return is_atom, source

    def atoms(self, y: Any, at: Values) -> list[Atom]:
        return [image for _, image in self._images(y, at)] if self.has_atoms else []

    def _base_ends(self, at: Values) -> Pair:
        low, high, _ = self.map.intervals[self.map.source]
        if (ends := self.base.support.ends) is None:
            return low, high
        spread = lambda x, *p: [jnp.broadcast_to(end, x.shape).astype(x.dtype) for end in ends(*p)]
        if not self.draw.params["in_axes"]:
            return ends(*self.operands(at))
        return tuple(self._for_each_call(spread, jnp.zeros((), self.real), at))  # type: ignore[return-value]

    def ends(self, at: Values) -> Pair:
        if self.map.is_identity or self.map.obstacle:
            return self.bounds[:2] if not self.map.is_identity else self._base_ends(at)
        first, last = self.map.image_of(self._base_ends(at), self.only_own(at)).ends
        return jnp.minimum(first, last), jnp.maximum(first, last)

    def _base_log_tails(self, x: Any, at: Values, strict: bool) -> Pair:
        x = jnp.broadcast_to(x, self.aval.shape)
        return log_tails_of(
            self.base, self.draw.params["in_axes"], strict and self.has_atoms, x, self.operands(at)
        )

    @property
    def has_exact_zero(self) -> bool:
        is_plain = all(step.primitive.name in ("copy", "convert_element_type") for step in self.map.steps)
        return is_plain and self.base in _WITH_EXACT_ZERO

    def log_tails(self, y: Any, at: Values, strict: bool = False) -> Pair:
        return self.log_tails_past(y, None, at, strict)[0]

    def log_tails_past(self, y: Any, rest: Any, at: Values, strict: bool) -> tuple[Pair, Any]:
        """The tails at `y + rest`, a sum that would round; and whether it rounds at the draw as well."""
        y = jnp.asarray(y, self.real)
        if self.map.is_identity:
            return self._base_log_tails(y, at, strict), rest is not None and rest != 0
        image, back = (
            self.map.image_of(self._base_ends(at), self.only_own(at)),
            self.map.inverse(y, self.only_own(at)),
        )
        x, outside = back.x, back.outside
        for var, side in image.poles.items():
            outside |= side * back.trail[var] < 0
        if self.has_atoms:
            is_atom, source = self._found(y, at)
            x, outside = jnp.where(is_atom, source, x), outside & ~is_atom
        is_coarse: Any = False
        if rest is not None:
            step = jnp.where(image.increasing, rest, -rest) * jnp.exp(jnp.where(rest == 0, 0, back.ildj))
            is_coarse = (rest != 0) & (jnp.abs(step) < _RESOLVED * jnp.finfo(self.real).eps * jnp.abs(x))
            x += step
        rising = self._base_log_tails(x, at, strict)
        falling = (self._base_log_tails(x, at, not strict) if self.has_atoms else rising)[::-1]
        if isinstance(image.increasing, bool):
            found = rising if image.increasing else falling
        else:
            found = either(image.increasing, rising, falling)
        most = jnp.finfo(self.real).max
        first, last = (jnp.clip(end, -most, most) / 2 for end in image.ends)
        found = either(outside & ~jnp.isnan(y), certain(y > first + last, self.real), found)
        if self.has_atoms:
            is_below = jnp.where(is_atom, not strict, self.map(self._base_ends(at)[0], self.only_own(at)) < y)
            found = either(image.is_point & ~jnp.isnan(y), certain(is_below, self.real), found)
        return either(image.fault, (jnp.nan, jnp.nan), found), is_coarse

    def closed_mass(self, first: Any, last: Any, wider: Any, start: Pair, stop: Pair, at: Values) -> Any:
        """A logistic's cell of width w has the mass F(last) S(first) (1 - exp(-w)), under any affine map."""
        own = {self.map.source, *(step.outvars[0] for step in self.map.steps)}
        is_line = all(is_affine(step, own) and is_float(step.outvars[0].aval) for step in self.map.steps)
        if self.base is not LOGISTIC or not is_line:
            return None
        rate = jnp.exp(self.map.inverse(ODD_FRACTION, self.only_own(at)).ildj)
        return stop[0] + start[1] + log_chance_within(first, last, wider, rate)

    def quantile(self, wanted: Pair, at: Values) -> Any:
        if self.map.is_identity:
            return self._base_quantile(wanted, at)
        image = self.map.image_of(self._base_ends(at), self.only_own(at))
        if self.has_atoms and image.increasing is not True:
            # A falling map turns the least value of a flat stretch into its greatest.
            lower, upper = wanted
            nudge = 16 * jnp.finfo(self.real).eps * jnp.isfinite(lower + upper)
            falling = (
                upper + nudge * jnp.maximum(1, -upper).clip(max=1e3),
                lower - nudge * (-lower).clip(1, 1e3),
            )
        else:
            falling = wanted[::-1]
        x = self._base_quantile(either(image.increasing, wanted, falling), at)
        return jnp.where(image.fault, jnp.nan, self.map(x, self.only_own(at)))

    def _base_quantile(self, wanted: Pair, at: Values) -> Any:
        lower, upper = (jnp.broadcast_to(tail, self.aval.shape).astype(self.real) for tail in wanted)
        assert self.base.log_tails
        if (inverse := self.base.log_tails.inverse) is None:
            is_integer = self.map.intervals[self.map.source].is_integer
            return searched(
                lambda x: self._base_log_tails(x, at, False), (lower, upper), is_integer, self.has_atoms
            )

        def of_one_call(both: Any, *parameters: Any) -> Any:
            typed = [p.astype(self.real) if self.base.takes_floats else p for p in parameters]
            return inverse(both[..., 0], both[..., 1], *typed) + self.base.fault(*typed)

        both = jnp.stack([lower, upper], -1)
        return for_each_call(of_one_call, self.draw.params["in_axes"], both, self.operands(at)).astype(
            self.real
        )


def working_dtype(draw: JaxprEqn, steps: Sequence[JaxprEqn]) -> Any:
    """The dtype of the last float among the draw and its steps, or else of the draw's parameters."""
    floats = [var.aval.dtype for e in (draw, *steps) for var in e.outvars if is_float(var.aval)][-1:]
    floats = floats or [
        var.aval.dtype for var in draw.invars[1:] if is_float(var.aval) and not var.aval.weak_type
    ]
    return jnp.result_type(jnp.float32, *floats) if floats else jnp.result_type(float)
