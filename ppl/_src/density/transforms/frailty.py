"""Censored times whose hazards share a hidden gamma factor g.

Given g, each time adds log(g h) if it is seen, and takes away g H, where h and H are its hazard and its
cumulative hazard at g = 1. So the seen times and the sum of H update the gamma, as counts and exposures do.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.intervals import POSITIVE
from ppl._src.density.draws import at_atom
from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.conjugate.pooling import gamma_posterior, group_sums
from ppl._src.density.integrate.conjugate.powers import as_gamma, concentration, set_to_one
from ppl._src.density.integrate.conjugate.ratios import ratios_over
from ppl._src.density.integrate.sums.terms import known_operands
from ppl._src.density.measures.measure import Fixed, Measure, Size, Values
from ppl._src.density.measures.pushforward import Pushforward
from ppl._src.density.model import Model
from ppl._src.ir.editor import Replacement
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.continuous import EXPONENTIAL
from ppl._src.laws.law import Atom, Law
from ppl._src.laws.logspace import Pair


@dataclasses.dataclass(frozen=True, eq=False)
class Hazard(Measure):
    """A rising map of an exponential, without the factor exp(-H) of its density and its survival."""

    def support_point(self, at: Values) -> Any:
        return self.parts[0].support_point(at)

    def scored(self, y: Any, at: Values) -> Any:
        part: Any = self.parts[0]
        back = part.map.inverse(y, part.only_own(at))
        return jnp.where(back.outside | (back.x < 0), -jnp.inf, back.ildj)

    def log_tails(self, y: Any, at: Values, strict: bool = False) -> Pair:
        part: Any = self.parts[0]
        rises = part.map.image_of((0.0, jnp.inf), part.only_own(at)).increasing
        return jnp.full(self.aval.shape, -jnp.inf, self.real), jnp.where(
            rises, jnp.zeros(self.aval.shape, self.real), jnp.nan
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Frail(Measure):
    """Its part is the law of the least time at g = 1. `groups` numbers the gammas of some of its columns."""

    gamma: JaxprEqn
    shape: Var
    groups: Mapping[int, Var]
    factors: Sequence[Var]  # of the hazards, which must be positive
    flag: Var | None = None

    @property
    def own_parameters(self) -> Sequence[Var]:
        return [self.shape, *self.groups.values(), *filter(None, [self.flag])]

    @property
    def draws(self) -> list[JaxprEqn]:
        return [*super().draws, self.gamma]

    @property
    def holds_a_flag(self) -> bool:
        return self.flag is not None

    @property
    def _least(self) -> Any:
        least: Any = self.parts[0]
        bare = lambda part: Hazard(part.name, part.aval, part.bounds, [part])
        columns = [
            c._replace(part=bare(c.part)) if i in self.groups else c for i, c in enumerate(least.columns)
        ]
        return dataclasses.replace(least, columns=columns, parts=[c.part for c in columns], flag=self.flag)

    def support_point(self, at: Values) -> Any:
        return self._least.support_point(at)

    def atoms(self, y: Any, at: Values) -> list[Atom]:
        return self._least.atoms(y, at)

    def scored(self, y: Any, at: Values) -> Any:
        """The whole array's log density."""
        least, a = self._least, jnp.asarray(at[self.shape], self.real)
        seen = (
            least.chosen(at)
            if self.flag
            else [~at_atom(y, self.atoms(y, at))[0][..., None]] * len(least.columns)
        )
        events = exposure = jnp.zeros_like(a)
        for index, groups in self.groups.items():
            column = least.columns[index]
            hazards, groups = (
                column.collect(-column.part.parts[0].log_tails(column.spread(y), at)[1]),
                column.collect(at[groups]),
            )
            events += group_sums(jnp.broadcast_to(seen[index], hazards.shape).astype(self.real), groups, a)
            exposure += group_sums(hazards, groups, a)
        is_endless = exposure == jnp.inf
        mean, ratio = gamma_posterior(a, events, exposure := jnp.where(is_endless, 1, exposure))
        pooled = jnp.where(is_endless, -jnp.inf, events * jnp.log(mean) - mean * exposure + ratio)
        faults = sum(jnp.where(at[var] > 0, 0, jnp.nan).sum() for var in (self.shape, *self.factors))
        return least.scored(y, at).sum() + pooled.sum() + faults

    def law(self, operands: Sequence[Var | Size]) -> Law:
        law, total = super().law(operands), lambda x, *p: self.scored(x, dict(zip(operands, p)))
        support = dataclasses.replace(law.support, outside=lambda *xs: total(*xs) == -jnp.inf)
        return dataclasses.replace(
            law, log_density=total, support=support, event_rank=self.aval.ndim, log_tails=None
        )


def with_frailty(model: Model, least: Any, offer: Callable[[Measure, Measure], Offer]) -> Offer:
    """The offer for a least time, with any gamma that only its hazards read integrated out.

    `offer` takes the measure, and that of the time if the gamma is given.
    """
    parts = {
        part.draw: index
        for index, part in enumerate(least.parts)
        if isinstance(part, Pushforward) and part.base is EXPONENTIAL
    }
    is_told = least.flag or sum(c.count for c in least.columns if not isinstance(c.part, Fixed)) == 1
    behind = model.graph.ancestry(var for index in parts.values() for var in least.parts[index].parameters)
    for hidden in filter(None, (as_gamma(model, step) for step in behind if is_told and not least.largest)):
        pairs = ratios_over(model, hidden)
        fits = lambda top, least=least: (
            top.draw in parts
            and top.form.exponent > 0
            and top.end.aval.shape == top.start.aval.shape
            and set(top.steps) <= set(least.parts[parts[top.draw]].map.steps)
        )
        if not pairs or not all(fits(top) for _, top in pairs):
            continue
        edit = Edit(model, hidden.draw)
        set_to_one(edit, hidden)
        shape = edit.call(
            lambda a, like=hidden.start.aval: jnp.broadcast_to(a, like.shape), concentration(edit, hidden)
        )
        groups = {parts[top.draw]: edit.numbers(trail) for trail, top in pairs}
        first, columns, factors = edit.done(), list(least.columns), list[Var]()
        for _, top in pairs:
            part, own = (
                least.parts[parts[top.draw]],
                [var for var in known_operands(top) if model.ranges[var].low < 0],
            )
            own = [var for var in own if var in part.map.intervals]
            positive = dataclasses.replace(
                part.map, intervals=part.map.intervals | dict.fromkeys(own, POSITIVE)
            )
            columns[parts[top.draw]] = columns[parts[top.draw]]._replace(
                part=dataclasses.replace(part, map=positive)
            )
            factors += own
        least = dataclasses.replace(least, columns=columns, parts=[column.part for column in columns])
        whole = Frail(
            f"{least.name}, with a shared gamma",
            least.aval,
            least.bounds,
            [dataclasses.replace(least, flag=None)],
            hidden.draw,
            shape,
            groups,
            factors,
        )
        if isinstance(second := offer(whole, least), Replacement):
            return Replacement([*first.equations, *second.equations], {**first.constants, **second.constants})
        return second
    return offer(least, least)
