"""The eliminating pass: sums the labels out of a joint density, by the cheapest plan each time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl._src.analysis.owners import module_for
from ppl._src.density.integrate.discrete.enumeration import Enumeration
from ppl._src.density.integrate.discrete.markov import ForwardAlgorithm
from ppl._src.density.joint import Chosen, Factor, Integrator, Joint, Plan


class Link(NamedTuple):
    """The element of `target` into which each element of `source` went, or -1."""

    source: Factor
    owners: Any
    target: Factor


class Elimination:
    """The sums over a joint density's labels.

    Attributes:
      roots: the factors that are left.
      left: the labels that no plan could sum out. If there are none, the roots read no label.
      clashes: run-time flags of unsound sums.
    """

    def __init__(self, joint: Joint) -> None:
        self.roots, self.links, self.clashes = list(joint.factors), list[Link](), list(joint.clashes)
        self._plans: list[Plan] = []
        chained = {label for chain in joint.chains for label in chain.labels}
        waiting: list[Integrator] = [Enumeration(label) for label in joint.labels if label not in chained]
        waiting += map(ForwardAlgorithm, joint.chains)
        while plan := self._cheapest(waiting):
            waiting = [integrator for integrator in waiting if integrator.labels[0] not in plan.labels]
            self._follow(plan)
        self.left = [integrator.labels[0] for integrator in waiting]

    def sample(self, key: Any) -> Chosen:
        """One joint draw of the labels, given the data."""
        chosen: Chosen = {}
        for index, plan in enumerate(reversed(self._plans)):
            chosen |= plan.sample(jax.random.fold_in(key, index), chosen)
        return chosen

    def _cheapest(self, integrators: Sequence[Integrator]) -> Plan | None:
        reading = lambda each: [f for f in self.roots if not f.owners.keys().isdisjoint(each.labels)]
        ranked = sorted(integrators, key=lambda integrator: integrator.cost(reading(integrator)))
        return next(filter(None, (integrator.plan(reading(integrator)) for integrator in ranked)), None)

    def _follow(self, plan: Plan) -> None:
        """Puts the result in place of the terms that went into it."""
        own, owners, result = plan.labels, plan.owners, plan.result.trimmed()
        self._plans.append(plan)
        self.clashes += plan.clashes
        self.roots = [factor for factor in self.roots if factor not in owners] + [result]
        for factor, mine in owners.items():
            self.links.append(Link(factor, mine, result))
            if isinstance(mine, np.ndarray) and (mine >= 0).all():
                continue
            first = tuple(0 if label in own else slice(None) for label in factor.owners)
            xp, rest = (
                module_for(mine),
                ((label, o) for label, o in factor.owners.items() if label not in own),
            )
            kept = {label: xp.where(mine < 0, theirs, -1) for label, theirs in rest}
            left = Factor(
                jnp.where(mine < 0, factor.logs[first], 0), kept, factor.shape, factor.plate
            ).trimmed()
            places = np.arange(math.prod(factor.shape)).reshape(factor.shape)
            self.links.append(Link(factor, xp.where(mine < 0, places, -1), left))
            self.roots.append(left)
