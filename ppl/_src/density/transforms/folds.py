"""A map that sends x and -x to one value: p(y) = the sum of the densities of both preimages.

Applies to `abs`, even powers, `cosh`, `hypot`, and `pow` with an exponent that may turn out to be even,
when the operand may have either sign. The operand must be an elementwise function of a draw that nothing
else reads.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from ppl._src.analysis.linearity import is_affine
from ppl._src.analysis.owners import SHORTCUT
from ppl._src.density.draws import at_atom
from ppl._src.density.measures.finding import (
    as_draw,
    pushforward,
)
from ppl._src.density.measures.maps import Map
from ppl._src.density.measures.measure import Measure, Values
from ppl._src.density.measures.pushforward import Pushforward, with_jacobian
from ppl._src.density.model import Model
from ppl._src.inversion.rules.elementwise import branch_of, formulas_for
from ppl._src.inversion.rules.formula import Formula
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.continuous import CAUCHY, LAPLACE, LOGISTIC, NORMAL, STUDENT
from ppl._src.laws.law import ODD_FRACTION, Atom
from ppl._src.laws.logspace import Pair, certain, either, log_add, log_between
from ppl._src.special.logarithms import LOG_2, from_smaller
from ppl._src.special.quick import has_many

FOLDS = ("abs", "square", "integer_pow", "pow", "cosh", "hypot")
_EVEN_LAWS = NORMAL, CAUCHY, LAPLACE, LOGISTIC, STUDENT


@dataclasses.dataclass(frozen=True, eq=False)
class Folded(Measure):
    """The law of a folded value. Its one part is the fold's operand; `whole` goes on through the fold."""

    whole: Pushforward
    fold: Map
    formula: Formula

    @property
    def own_parameters(self) -> Any:
        return self.whole.parameters

    def support_point(self, at: Values) -> Any:
        return self.whole.support_point(at)

    def _mirrors(self, at: Values) -> Any:
        known = {**self.fold.constants, **at}
        others = [known[var] for var in self.fold.steps[0].invars if var is not self.fold.source]
        return self.formula.mirror(*others)  # type: ignore[misc]

    def scored(self, y: Any, at: Values) -> Any:
        """A smooth fold has a pole at its vertex. That must put no NaN in the gradient of a mixture."""
        if self.fold.steps[0].primitive.name in ("abs", "pow") or self.bounds.is_integer:
            return self._scored(y, at)
        (part,), fixed = self.parts, dict(zip(at, lax.stop_gradient(list(at.values()))))
        vertex, elsewhere = (self.fold(x, self.only_own(fixed)) for x in (0.0, ODD_FRACTION))
        is_pole = (y == vertex) & ~at_atom(y, self.atoms(y, fixed))[0]
        if self._is_nested(at):
            terms = self._scored_together(jnp.where(is_pole, elsewhere, y), at, is_pole)
            return jnp.where(is_pole & (terms > -jnp.inf), jnp.inf, terms)
        height = part.scored(jnp.zeros(self.aval.shape, self.real), fixed)
        pole = jnp.where(height == -jnp.inf, height, height + jnp.inf)
        return jnp.where(is_pole, pole, self._scored(jnp.where(is_pole, elsewhere, y), at))

    @property
    def _is_symmetric(self) -> bool:
        """Whether the operand is a multiple of a draw whose law is even."""
        own = {self.whole.map.source, *(step.outvars[0] for step in self.whole.map.steps)}
        scales = lambda step: step.primitive.name in ("mul", "div", "neg", "copy") and is_affine(step, own)
        return self.whole.base in _EVEN_LAWS and all(map(scales, self.whole.map.steps[:-1]))

    def _is_nested(self, at: Values) -> bool:
        return self.whole.is_nested and self._mirrors(at) is True

    def _scored_together(self, y: Any, at: Values, at_vertex: Any = False) -> Any:
        """One copy of the operand's code serves both preimages, so code grows only with the depth."""
        back = self.fold.inverse(y, self.only_own(at), positive=True)
        x = jnp.where(at_vertex, 0, back.x)
        both = jax.vmap(lambda x: self.parts[0].scored(x, at))(jnp.stack([x, -x]))
        return with_jacobian(log_add(*both), back)

    def _scored(self, y: Any, at: Values) -> Any:
        (part,) = self.parts
        if self._is_nested(at):
            return self._scored_together(y, at)
        if not part.has_atoms:
            on_side = lambda sign: self.whole.scored(y, at, {self.fold.result: sign})
            both, mirrors = lambda: log_add(on_side(1), on_side(-1)), self._mirrors(at)
            if mirrors is True and self._is_symmetric:
                return on_side(1) + LOG_2
            if mirrors is True or not has_many(self.aval):
                return both()
            with jax.named_scope(SHORTCUT):  # few exponents are even numbers
                return lax.cond(jnp.any(mirrors), both, lambda: on_side(1))
        # The fold's slope may be infinite at an atom, which takes no Jacobian.
        is_mass, own = at_atom(y, self.atoms(y, at))[0], self.only_own(at)
        plain = jnp.where(is_mass, lax.stop_gradient(self.fold(ODD_FRACTION, own)), y)
        back, masses, densities = self.fold.inverse(plain, own, positive=True), [], []
        for side, counts in ((1, True), (-1, self._mirrors(at))):
            is_atom, x = jnp.zeros(self.aval.shape, bool), side * back.x
            for atom, image in self._images(y, side, at):
                hit = at_atom(y, [image])[0]
                is_atom, x = is_atom | hit, jnp.where(hit, atom.place, x)
            score = part.scored(x, at)
            masses.append(jnp.where(is_atom, score, -jnp.inf))
            is_plain = counts & ~back.outside & ~is_atom & ~at_atom(x, part.atoms(x, at))[0]
            densities.append(jnp.where(is_plain & (score != -jnp.inf), score + back.ildj, -jnp.inf))
        return jnp.where(is_mass | self.bounds.is_integer, log_add(*masses), log_add(*densities))

    def _images(self, y: Any, side: int, at: Values) -> list[tuple[Atom, Atom]]:
        """The operand's atoms on one side of zero that y may come from, each with its image.

        The fold's inverse loses digits near zero, so it only finds the candidates.
        """
        back, pairs = self.fold.inverse(y, self.only_own(at), positive=True, nearest=True), []
        for atom in self.parts[0].atoms(lax.stop_gradient(side * back.x), at):
            image = self.fold.with_size(atom.place, atom.size + jnp.abs(atom.place), self.only_own(at))
            pairs.append((atom, Atom(*image, atom.present & ((atom.place < 0) == (side < 0)))))
        return pairs

    def atoms(self, y: Any, at: Values) -> list[Atom]:
        return [image for side in (1, -1) if self.has_atoms for _, image in self._images(y, side, at)]

    def log_tails(self, y: Any, at: Values, strict: bool = False) -> Pair:
        (part,), own = self.parts, self.only_own(at)
        back = self.fold.inverse(y, own, positive=True)
        near, far = (lax.stop_gradient(self.fold(x, own)) for x in (0.0, jnp.inf))
        rises, mirrors = near < far, self._mirrors(at)

        def within(is_strict: bool) -> Pair:
            if self.whole.is_nested:
                start, stop = zip(*jax.vmap(lambda x: part.log_tails(x, at))(jnp.stack([-back.x, back.x])))
            else:
                start, stop = (
                    part.log_tails(-back.x, at, not is_strict),
                    part.log_tails(back.x, at, is_strict),
                )
            return from_smaller(log_between(start, stop), log_add(start[0], stop[1]))

        inner = within(strict)
        found = either(rises, inner, (within(not strict) if part.has_atoms else inner)[::-1])
        found = either(back.outside & ~jnp.isnan(y), certain(y == jnp.inf, self.real), found)
        # An odd or fractional power is no fold, and is only known here on one side of zero.
        is_sound = mirrors is True or mirrors | (part.log_tails(jnp.zeros_like(y), at, True)[0] == -jnp.inf)
        return either(is_sound, found, (jnp.nan, jnp.nan))


def folded(model: Model, equation: JaxprEqn, with_atoms: bool = True) -> Offer:
    (result,), cone = equation.outvars, model.cone(equation)
    whole = pushforward(model, result, cone)
    own = whole and {whole.map.source, *(step.outvars[0] for step in whole.map.steps)}
    moving = [i for i, var in enumerate(equation.invars) if own and var in own]
    if whole is None or len(moving) != 1 or (whole.has_atoms and not with_atoms):
        return None
    operand, formula = equation.invars[moving[0]], formulas_for(equation)[moving[0]]
    if not formula or not formula.mirror or branch_of(model.ranges, equation, moving[0], formula):
        return None
    part = pushforward(model, operand, cone)
    if part is None or part.draw is not whole.draw:
        return None
    fold = whole.map.tail(operand, model.ranges[operand], [equation])
    name = f"{part.name} folded by {equation.primitive.name}"
    return as_draw(
        model, equation, Folded(name, result.aval, model.ranges[result], [part], whole, fold, formula), cone
    )
