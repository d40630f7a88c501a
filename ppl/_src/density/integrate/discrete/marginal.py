"""The density of a program with hidden labels."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.masks import NONE
from ppl._src.analysis.owners import module_for
from ppl._src.analysis.plates import Plates
from ppl._src.density.integrate.discrete.elimination import Elimination
from ppl._src.density.integrate.discrete.hidden import Hidden
from ppl._src.density.integrate.discrete.tables import tabulated
from ppl._src.density.inverted import Density, Share
from ppl._src.density.joint import Factor, Joint
from ppl._src.density.label import MAX_STATES, too_many_states
from ppl._src.density.model import Model
from ppl._src.density.singular import singular_step
from ppl._src.errors import Refusal
from ppl._src.inversion.terms import any_of
from ppl._src.ir.markers import draw_p
from ppl._src.ir.source import location_of
from ppl._src.ir.stage import program_of
from ppl._src.laws.law import Atom, law_of


class Marginal:
    """The marginal density over hidden labels, with those methods of `Density` that give numbers.

    `stalled` is the density that lacks the labels.
    """

    def __init__(self, stalled: Density, hidden: Hidden, sample: Sequence[Any]) -> None:
        self.hidden, self.dtype, self._sample = hidden, stalled.dtype, sample
        self._plates = Plates(stalled.program)
        self._outputs = stalled.program.outputs
        for label in hidden.drawn:
            self._plates.require_own(label.equation)

    @functools.cached_property
    def refusal(self) -> Refusal | None:
        try:
            self._summed  # noqa: B018
        except Refusal as refusal:
            return refusal
        return None

    @functools.cached_property
    def _summed(self) -> tuple[Joint, Elimination, Any]:
        return self._eliminated(by_output=False)

    def _eliminated(self, by_output: bool) -> tuple[Joint, Elimination, Any]:
        """The joint density, the sums over its labels, and NaN if those sums are unsound or else zero."""
        hidden, labels, plates = self.hidden, self.hidden.labels, list[Var]()

        def joint(*values: Any) -> list[Any]:
            assumed = {label.var: value for label, value in zip(labels, values)}
            density = hidden.assuming(assumed, self._sample)
            if density.refusal:
                raise density.refusal
            if refusal := self._singular(density):
                raise refusal
            shares = density.output_shares() if by_output else density.shares()
            shares += [(var, term, None) for var, term in hidden.priors(density.derivation, assumed)]
            own = dict(zip(density.program.outputs, self._outputs))
            plates.extend(own.get(var, density.key_of(var)) for var, _, _ in shares)
            flags = (False if is_mass is None else is_mass for _, _, is_mass in shares)
            return [*(jnp.asarray(term, self.dtype) for _, term, _ in shares), *flags]

        program = program_of(joint, *(label.var.aval for label in labels))[0]
        chained = {label for chain in hidden.chains for label in chain.labels}
        while True:
            found = tabulated(program, labels, plates, hidden.chains)
            if not (elimination := Elimination(found)).left:
                clash = any_of(elimination.clashes)
                return found, elimination, 0.0 if clash is None else jnp.where(clash, jnp.nan, 0.0)
            # Crossed groups entangle their labels. Each round takes one more array as a single label.
            loose = [label for label in elimination.left if label.size > 1 and label not in chained]
            least = min(loose, key=lambda label: label.size * math.log(label.count), default=None)
            tied = least and dataclasses.replace(least, tied=tuple(range(len(least.shape))))
            if tied is None or tied.count > MAX_STATES:
                raise too_many_states(elimination.left)
            labels = [tied if label is least else label for label in found.labels]

    def _singular(self, density: Density) -> Refusal | None:
        derivation, labels = density.derivation, [label.var for label in self.hidden.labels]
        inverted = {var for step in derivation.steps for var in step.equation.outvars}
        model = Model(self.hidden.circuit, [*self.hidden.circuit.inputs])
        for label in self.hidden.labels:
            model.ranges.narrow(label.var, label.span)
        return singular_step(model, labels, inverted, lambda var: derivation.cells[var].given is not NONE)

    def total(self) -> jax.Array:
        _, elimination, fault = self._summed
        roots = (root for root in elimination.roots if math.prod(root.shape))
        sums = ((root.plate, root.logs.sum() * (math.prod(root.shape) // root.logs.size)) for root in roots)
        total = jnp.asarray(self._plates.total(sums) + fault, self.dtype)
        return jnp.where(total == -jnp.inf, -jnp.inf, total)

    def shares(self) -> list[Share]:
        """Terms that add up to the total."""
        _, elimination, fault = self._summed
        shares = [(root.plate, jnp.broadcast_to(root.logs, root.shape), None) for root in elimination.roots]
        return [*shares, (self.hidden.circuit.inputs[0], fault, None)]

    def per_element(self, most_shared: int | None = None) -> list[jax.Array]:
        """A term for each output element. Those that share a label share a term, if they are not too many."""
        joint, elimination, fault = self._eliminated(by_output=True)
        outputs = joint.factors[: len(self._outputs)]
        counts: dict[Factor, Any] = {factor: np.ones(factor.shape, np.int32) for factor in outputs}
        for source, owners, target in (link for link in elimination.links if link.source in counts):
            size, xp = math.prod(target.shape), module_for(owners, counts[source])
            places = xp.broadcast_to(xp.where(owners < 0, size, owners), source.shape).ravel()
            options = {"length": size + 1} if xp is jnp else {"minlength": size + 1}
            added = xp.bincount(places, counts[source].ravel(), **options)[:size].reshape(target.shape)
            counts[target] = counts.get(target, 0) + added.astype(np.int32)
        shares = {}
        for root in (root for root in elimination.roots if root in counts):
            count = counts[root]
            if most_shared and not isinstance(count, jax.Array) and (count > most_shared).any():
                reason = "the outputs share a hidden label, so they are not independent"
                raise Refusal(reason, *(location_of(label.equation) for label in self.hidden.drawn[:3]))
            share = root.logs / jnp.maximum(count, 1).astype(self.dtype)
            shares[root] = jnp.where(count > most_shared, jnp.nan, share) if most_shared else share
        for source, owners, target in (link for link in reversed(elimination.links) if link.source in counts):
            share = jnp.where(owners < 0, 0, jnp.broadcast_to(shares[target], target.shape).ravel()[owners])
            shares[source] = shares.get(source, 0) + share
        return [jnp.broadcast_to(shares[factor] + fault, factor.shape) for factor in outputs]

    @property
    def mixed_draws(self) -> list[JaxprEqn]:
        return [e for e in self.hidden.circuit.equations if e.primitive is draw_p and law_of(e).atoms]

    def atoms(self) -> list[Atom]:
        """The mixed draws' atoms, as all labels run through their values together along a last axis."""
        labels = self._summed[0].labels

        def at(index: Any) -> list[Atom]:
            picked = ((label.var, jnp.asarray(label.values)[index % label.count]) for label in labels)
            return self.hidden.assuming(
                {v: jnp.broadcast_to(x, v.aval.shape) for v, x in picked}, self._sample
            ).atoms()

        return jax.vmap(at, out_axes=-1)(jnp.arange(max(label.count for label in labels)))

    def at_first_labels(self) -> Density:
        first = lambda label: jnp.broadcast_to(label.values[0], label.var.aval.shape)
        return self.hidden.assuming({label.var: first(label) for label in self.hidden.labels}, self._sample)

    def sampled(self, key: Any) -> tuple[Density, dict[JaxprEqn, Any]]:
        """The joint density at one draw of the labels given the sample, and each hidden draw's value."""
        chosen, values = self._summed[1].sample(key), {}
        for label, index in chosen.items():
            picked = jnp.take_along_axis(jnp.asarray(label.values), index[None], 0)[0]
            values[label.var] = jnp.broadcast_to(picked, label.var.aval.shape)
        density = self.hidden.assuming(values, self._sample)
        draws = (label.equation for label in self.hidden.drawn)
        return density, {draw: density.derivation.cells[draw.outvars[0]].value for draw in draws}
