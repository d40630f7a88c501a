"""The least or greatest of independent values. If one of them is known, that is censoring.

For a minimum, p(y) is the sum over i of p_i(y) times the product over j != i of P(X_j > y). Where y is an
atom of some X_i only the masses count, and a tie goes to the earliest. If the program also says which
value won, as `(minimum(t, c), t < c)` and `argmin` do, the sum has only that term.

Each random operand must be an elementwise function of a draw of its own, with a distribution function.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.draws import at_atom
from ppl._src.density.measures.finding import (
    as_draw,
    part_of,
)
from ppl._src.density.measures.measure import Fixed, Measure, Values
from ppl._src.density.model import Cone, Model
from ppl._src.density.transforms.columns import Columns, are_independent, columns_of
from ppl._src.density.transforms.frailty import with_frailty
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.law import Atom
from ppl._src.laws.logspace import Pair, log_add, log_sum
from ppl._src.special.logarithms import from_smaller


def _before(blocks: Sequence[Any]) -> list[Any]:
    """For each column of some blocks that stand side by side, the sum of the columns before it."""
    sums, total = list[Any](), 0.0
    for block in blocks:
        if block.shape[-1] == 1:
            sums.append(total)
        else:
            shifted = jnp.concatenate([jnp.zeros_like(block[..., :1]), block[..., :-1]], -1)
            sums.append(total + jnp.cumsum(shifted, -1))
        total += block.sum(-1, keepdims=True)
    return sums


def _after(blocks: Sequence[Any]) -> list[Any]:
    flipped = lambda arrays: [a[..., ::-1] if np.shape(a)[-1:] > (1,) else a for a in arrays[::-1]]
    return flipped(_before(flipped(blocks)))


def _total(blocks: Sequence[Any]) -> Any:
    return log_add(*(block[..., 0] if block.shape[-1] == 1 else log_sum(block, -1) for block in blocks))


@dataclasses.dataclass(frozen=True, eq=False)
class Extremum(Measure):
    """The law of a minimum or maximum. `flag`, if given, holds the winning column's entry of `codes`."""

    columns: Sequence[Columns]
    largest: bool
    flag: Var | None = None
    codes: Sequence[int] = ()

    @property
    def own_parameters(self) -> Sequence[Var]:
        return [self.flag] if self.flag else []

    @property
    def holds_a_flag(self) -> bool:
        return self.flag is not None

    @property
    def has_atoms(self) -> bool:
        """An infinite time never beats one that has a density."""
        never = (-math.inf if self.largest else math.inf,) * 2
        with_atoms = [part for part in self.parts if part.has_atoms]
        if len(with_atoms) < len(self.parts) and all(part.atom_bounds[:2] == never for part in with_atoms):
            return False
        return super().has_atoms

    def _best(self, values: Sequence[Any]) -> Any:
        each = jnp.concatenate([column.collect(x) for column, x in zip(self.columns, values)], -1)
        return each.max(-1) if self.largest else each.min(-1)

    def _tails(self, y: Any, at: Values, ties_lose: bool) -> list[Pair]:
        """For each column, the logs of its chances to beat y and to lose to it."""
        found = (c.part.log_tails(c.spread(y), at, ties_lose != self.largest) for c in self.columns)
        pairs = [tuple(map(column.collect, pair)) for column, pair in zip(self.columns, found)]
        return [pair[::-1] if self.largest else pair for pair in pairs]  # type: ignore[misc]

    def chosen(self, at: Values) -> list[Any]:
        if self.flag is None:
            return [True] * len(self.columns)
        codes = np.split(np.array(self.codes), np.cumsum([column.count for column in self.columns])[:-1])
        return [at[self.flag][..., None].astype(int) == own for own in codes]

    def _atoms(self, y: Any, at: Values) -> list[list[Atom]]:
        found = (column.part.atoms(column.spread(y), at) for column in self.columns)
        return [
            [Atom(c.collect(a.place), c.collect(a.size), c.collect(a.present) & chosen) for a in atoms]
            for c, atoms, chosen in zip(self.columns, found, self.chosen(at))
        ]

    def atoms(self, y: Any, at: Values) -> list[Atom]:
        y, nearest = jnp.broadcast_to(y, self.aval.shape), []
        for atom in (atom for own in self._atoms(y, at) for atom in own):
            if atom.place.shape[-1] > 1:
                index = jnp.argmax(at_atom(y[..., None], [atom])[0], -1, keepdims=True)
                atom = Atom(*(jnp.take_along_axis(array, index, -1) for array in atom))
            nearest.append(Atom(*(array[..., 0] for array in atom)))
        return nearest

    def scored(self, y: Any, at: Values) -> Any:
        if len(self.parts) == 2 and not any(column.axes for column in self.columns):
            known, random = sorted(self.parts, key=lambda part: bool(part.draws))
            if isinstance(known, Fixed) and not random.has_atoms:
                return self._censored(y, known, random, at)
        is_atom, real = at_atom(y.astype(self.real), self.atoms(y, at))
        is_mass = [at_atom(real[..., None], own)[0] for own in self._atoms(y, at)]
        y = y if self.bounds.is_integer else real.astype(y.dtype)
        lenient = strict = [pair[1] for pair in self._tails(real, at, True)]
        if sum(column.count for column in self.columns if column.part.has_atoms) > 1:
            strict = [pair[1] for pair in self._tails(real, at, False)]
        elif self.flag is not None:
            owns = (column.collect(column.part.scored(column.spread(y), at)) for column in self.columns)
            return functools.reduce(
                jnp.add, (jnp.where(*each).sum(-1) for each in zip(self.chosen(at), owns, lenient))
            )
        terms, rivals = [], zip(_before(strict), _before(lenient), _after(lenient))
        for column, mass, (firmly, before, after) in zip(self.columns, is_mass, rivals):
            own = column.collect(column.part.scored(column.spread(y), at))
            terms.append(own + after + (before if strict is lenient else jnp.where(mass, firmly, before)))
        if self.flag is not None:
            picked = (jnp.where(chosen, term, 0).sum(-1) for chosen, term in zip(self.chosen(at), terms))
            return functools.reduce(jnp.add, picked)
        if self.has_atoms and not self.bounds.is_integer:
            terms = [jnp.where(is_atom[..., None] & ~mass, -jnp.inf, t) for mass, t in zip(is_mass, terms)]
        return _total(terms)

    def _censored(self, y: Any, known: Measure, random: Measure, at: Values) -> Any:
        """The log density of one continuous value and one limit, where only one term of the sum can count."""
        (atom,) = known.atoms(y, at)
        is_limit = is_near = at_atom(y, [atom])[0]
        impossible = ((y < atom.place) if self.largest else (y > atom.place)) & ~is_near
        if self.flag is not None:
            is_limit = self.chosen(at)[self.parts[1] is known][..., 0]
            impossible |= is_limit & ~is_near & ~jnp.isnan(y)
        return random.censored(y, atom.place, is_limit & ~jnp.isnan(y), impossible, int(not self.largest), at)

    def log_tails(self, y: Any, at: Values, strict: bool = False) -> Pair:
        wins, losses = zip(*self._tails(jnp.broadcast_to(y, self.aval.shape), at, strict != self.largest))
        some_wins = _total([win + before for win, before in zip(wins, _before(losses))])
        all_lose = functools.reduce(jnp.add, (loss.sum(-1) for loss in losses))
        return from_smaller(all_lose, some_wins) if self.largest else from_smaller(some_wins, all_lose)

    def support_point(self, at: Values) -> Any:
        return self._best([part.support_point(at) for part in self.parts]).astype(self.aval.dtype)

    def quantile(self, wanted: Pair, at: Values) -> Any:
        if sum(c.count for c in self.columns if not isinstance(c.part, Fixed)) > 1:
            return super().quantile(wanted, at)
        wanted = tuple(jnp.broadcast_to(tail, self.aval.shape) for tail in wanted)  # type: ignore[assignment]
        return self._best(
            [c.part.quantile((c.spread(wanted[0]), c.spread(wanted[1])), at) for c in self.columns]
        )

    def ends(self, at: Values) -> Pair:
        lows, highs = zip(*(part.ends(at) for part in self.parts))
        return self._best(lows), self._best(highs)


def extremum(model: Model, result: Var, largest: bool, columns: Sequence[Columns]) -> Extremum:
    parts = [column.part for column in columns]
    random = " and ".join(dict.fromkeys(part.name for part in parts if part.draws))
    name = f"{'greatest' if largest else 'least'} of {random}"
    if len(parts) > sum(column.count for column in columns if column.part.draws) == 1:
        name = f"{random} censored from {'below' if largest else 'above'}"
    return Extremum(name, result.aval, model.ranges[result], parts, columns, largest)


def _draw(model: Model, equation: JaxprEqn, measure: Extremum, cone: Cone, only_frail: bool = False) -> Offer:
    if not are_independent(measure.columns):
        return None
    offer = lambda whole, plain: (
        None
        if only_frail and whole is plain
        else as_draw(model, equation, whole, [equation] if whole is not plain else cone, plain.parts)
    )
    return with_frailty(model, measure, offer)


def of_operands(model: Model, equation: JaxprEqn, only_frail: bool = False) -> Offer:
    """Rewrites `max` or `min` as a draw from an `Extremum`. Nested calls of one kind are taken together."""
    name, (result,) = equation.primitive.name, equation.outvars
    operands, tree = list(equation.invars), [equation]
    if (outer := model.only_reader(result, name)) and _joins(model, outer, result):
        return None
    for var in operands:
        if (
            (maker := model.graph.maker(var, [name], ()))
            and model.only_reader(var)
            and _joins(model, equation, var)
        ):
            tree.append(maker)
            operands.extend(maker.invars)
    inner, cone, shape = {step.outvars[0] for step in tree}, model.cone(*tree), result.aval.shape
    columns = [Columns(part_of(model, var, cone, shape), shape) for var in operands if var not in inner]
    return _draw(model, equation, extremum(model, result, name == "max", columns), cone, only_frail)


def _joins(model: Model, outer: JaxprEqn, var: Var) -> bool:
    return var.aval.shape == outer.outvars[0].aval.shape


def along_axes(model: Model, equation: JaxprEqn) -> Offer:
    """Rewrites `reduce_max` or `reduce_min` as a draw from an `Extremum`."""
    columns, cone = columns_of(model, equation.invars[0], equation.params["axes"], [equation])
    return _draw(
        model,
        equation,
        extremum(model, equation.outvars[0], equation.primitive.name == "reduce_max", columns),
        cone,
    )
