"""The joint density of a sample and some hidden values, as a program that maps their coordinates to terms."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from ppl._src.analysis.masks import NONE
from ppl._src.analysis.ranges import REALS, Ranges
from ppl._src.density import supports
from ppl._src.density.integrate.discrete.marginal import Marginal
from ppl._src.density.integrate.numerical import coordinates
from ppl._src.density.integrate.numerical.atoms import (
    moving_with,
    recovered,
    require_still_atoms,
    sliding_atom,
)
from ppl._src.density.inverted import Density
from ppl._src.density.pipeline import density_of
from ppl._src.density.simulator import Draw, Simulator
from ppl._src.errors import Location, Refusal
from ppl._src.ir.graph import Graph
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import is_float
from ppl._src.ir.program import Program, run
from ppl._src.ir.source import location_of
from ppl._src.ir.stage import program_of
from ppl._src.laws.law import ODD_FRACTION, WEIGHT
from ppl._src.laws.objects.description import Type

_PROBES = np.array([0, 1, 2, 3, 5, 9, 30, 0.3, -0.3, -1, -2, -3, -5, -9, -30])


class Unknown(NamedTuple):
    """An array of coordinates to integrate over."""

    type: jax.ShapeDtypeStruct
    is_count: bool
    name: str
    location: Location | None

    @property
    def stand_in(self) -> float:
        return 1.0 if self.is_count else ODD_FRACTION


@dataclasses.dataclass(frozen=True)
class Hiding:
    """What is integrated over: some `draws`, and the elements of some names that `gaps` mark.

    Attributes:
      sample: a value for each name that is scored. It holds anything in a gap.
      places: for some names, the flat places of the elements that the program itself returns.
    """

    simulator: Simulator
    sample: Mapping[str, Any]
    draws: Sequence[Draw] = ()
    gaps: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    places: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def unknowns(self) -> list[Unknown]:
        found = [Unknown(coordinates.type_of(d), d.law.discrete, d.law.name, d.location) for d in self.draws]
        for name, mask in self.gaps.items():
            var, shape = self.simulator.names[name], mask.shape if mask.all() else (int(mask.sum()),)
            dtype = (
                jnp.promote_types(var.aval.dtype, jnp.float32)
                if is_float(var.aval)
                else jnp.result_type(float)
            )
            is_count, where = self._ranges[var].is_integer, location_of(self._ranges.graph.producer[var])
            found.append(
                Unknown(jax.ShapeDtypeStruct(shape, dtype), is_count, "state" if mask.all() else "gap", where)
            )
        return found

    @functools.cached_property
    def _ranges(self) -> Ranges:
        return Ranges(Graph(self.simulator.program))

    @functools.cached_property
    def _fed(self) -> Program:
        """Maps a key and the draws' coordinates to the scored names, the priors, and weights of those."""
        simulator = self.simulator

        def sampler(key: Any, *arrays: Any) -> list[Any]:
            own, spare = jax.random.split(key)
            found = simulator.run(own, dict(zip(self.draws, arrays)), coordinates.placed)
            priors = [found.reports[draw] for draw in self.draws]
            keys = (jax.random.fold_in(spare, index) for index in range(len(priors)))
            weights = [draw_p.bind(k, prior, mark=WEIGHT, in_axes=())[0] for k, prior in zip(keys, priors)]
            return [*(found.values[simulator.names[name]] for name in self.sample), *priors, *weights]

        types = (unknown.type for unknown in self.unknowns[: len(self.draws)])
        return program_of(sampler, jax.eval_shape(jax.random.key, 0), *types)[0]

    def _part(self, index: int) -> Sequence[Var]:
        edges = np.cumsum([0, len(self.sample), len(self.draws), len(self.draws)])
        return self._fed.outputs[edges[index] : edges[index + 1]]

    def _forward(self, outputs: Iterable[Var], arrays: Sequence[Any]) -> list[Any]:
        return self._fed.computing(outputs)(jax.random.key(0), *arrays[: len(self.draws)])

    def guides(self, *arrays: Any) -> list[Any]:
        """For each unknown, its prior; or a wide stand-in, by which to judge where a NaN may be ignored."""
        return [*self._forward(self._part(1), arrays), *(-jnp.abs(u) / 3 for u in arrays[len(self.draws) :])]

    def _filled(self, name: str, u: Any) -> tuple[Any, Any]:
        """A name's value with its gaps filled in, and the log-Jacobian of each."""
        var, mask = self.simulator.names[name], self.gaps[name]
        span, flat, places = self._ranges[var], jnp.ravel(self.sample[name]), np.flatnonzero(mask)
        if span.is_integer and not np.isfinite(span.low):
            raise Refusal("a whole number that would be summed over has no known least value")
        if span.is_integer:
            x, slopes = jnp.round(u) + span.low, jnp.ones_like(u)
        elif span[:2] == REALS[:2] or mask.all():
            shown = np.flatnonzero(~mask)  # the search starts from a neighbour's value
            near = shown[np.maximum(np.searchsorted(shown, places) - 1, 0)] if shown.size else None
            x, slopes = u if near is None else u + flat[near], jnp.ones_like(u)
        else:
            x, slopes = jax.jvp(supports.onto(span, Type(u.shape, u.dtype)), [u], [jnp.ones_like(u)])
        dtype = jnp.result_type(flat, var.aval.dtype)
        value = x if mask.all() else flat.astype(dtype).at[places].set(x.astype(dtype)).reshape(mask.shape)
        return value, jnp.log(jnp.abs(slopes))

    def assuming(self, *arrays: Any) -> tuple[Density | Marginal, list[Any]]:
        """The exact density at these coordinates, and their own terms that it does not include."""
        fed, count = self._fed, len(self.draws)
        keyed = fed.descendants(fed.inputs[:1])
        # A prior that depends on the noise needs that recovered, so the engine must compute it.
        weights = [weight for prior, weight in zip(self._part(1), self._part(2)) if prior in keyed]
        weights = weights if not keyed.isdisjoint(self._part(0)) else list(self._part(2))  # it needs one draw
        apart = [prior for prior, weight in zip(self._part(1), self._part(2)) if weight not in weights]
        own = self._forward(apart, arrays)
        filled = {name: self._filled(name, u) for name, u in zip(self.gaps, arrays[count:])}
        sample = [filled[name][0] if name in filled else value for name, value in self.sample.items()]
        sample += [jnp.zeros(weight.aval.shape, weight.aval.dtype) for weight in weights]
        given = dict(zip(fed.inputs[1:], arrays))
        density = density_of(fed.computing([*self._part(0), *weights]).given(given), sample)
        require_still_atoms(density, [var for var, draw in zip(given, self.draws) if not draw.law.discrete])
        checked = dict(zip(self.sample, density.checked or ())) if isinstance(density, Density) else {}
        if any(checked.get(name, NONE) is not NONE for name in self.gaps):
            raise Refusal("a value that would be integrated over has no noise of its own")
        return density, [*own, *(jacobian for _, jacobian in filled.values())]


class _Joint(NamedTuple):
    """Terms, and which are masses; the places of atoms; the values of draws, and of those with atoms."""

    terms: list[Any]
    flags: list[Any]
    places: list[Any]
    values: list[Any]
    massive: list[Any]


class Integrand:
    """The terms of a `Hiding`'s joint density. With `by_output`, the first are those of the scored names.

    Attributes:
      whole: maps the coordinates to the terms.
      program: the same, once what does not depend on them has been worked out.
      has_fixed_support: the coordinates move no value that is scored, so no edge of the support.
    """

    def __init__(self, hiding: Hiding, by_output: bool = False) -> None:
        self.hiding, self.unknowns = hiding, hiding.unknowns
        self.types = [unknown.type for unknown in self.unknowns]

        def joint(*arrays: Any) -> _Joint:
            density, own = hiding.assuming(*arrays)
            self.dtype, self.mixed_draws = density.dtype, density.mixed_draws
            if isinstance(density, Density):
                shares = density.output_shares() if by_output else density.shares()
                terms, flags = [term for _, term, _ in shares], [flag for _, _, flag in shares]
            else:
                terms = density.per_element() if by_output else [term for _, term, _ in density.shares()]
                flags = [None] * len(terms)
            return _Joint(
                [jnp.asarray(term, self.dtype) for term in (*terms, *own)],
                [False if flag is None else flag for flag in (*flags, *[None] * len(own))],
                [atom.place for atom in density.atoms()] if self.mixed_draws else [],
                recovered(density, bool) if isinstance(density, Density) else [*arrays],
                recovered(density, lambda law: law.discrete or bool(law.atoms)) if hiding.gaps else [],
            )

        program, shapes = program_of(joint, *self.types)
        terms, flags, places, values, massive = jax.tree.unflatten(
            jax.tree.structure(shapes), program.outputs
        )
        reals = [var for var, unknown in zip(program.inputs, self.unknowns) if not unknown.is_count]
        if not (moving := moving_with(program, reals)).isdisjoint(places):
            raise sliding_atom(location_of(self.mixed_draws[0]))
        gaps = (var for var in program.inputs[len(hiding.draws) :] if var in reals)
        if not program.descendants(gaps, lambda step: step.outvars[0].aval.dtype != bool).isdisjoint(massive):
            raise Refusal("a value that would be integrated over has atoms", self.unknowns[-1].location)
        self.has_fixed_support = moving.isdisjoint(values)
        if program.descendants(program.inputs).isdisjoint(flags):
            self.whole = program.computing(terms)
        else:
            self.whole = self._masses_first(program.computing([*terms, *flags]))
        self.program = settled(self.whole)

    def _masses_first(self, program: Program) -> Program:
        """Where some coordinates give an observation mass, a density there counts for nothing.

        Probes show which observations have mass. If they missed one, the result is NaN.
        """
        count = len(program.outputs) // 2

        def has_mass(levels: Any) -> list[Any]:
            found = program(*(jnp.full(t.shape, x, t.dtype) for t, x in zip(self.types, levels)))
            return [flag & (term > -jnp.inf) for term, flag in zip(found, found[count:])]

        shuffle = np.random.default_rng(0).permutation
        probes = [np.concatenate([_PROBES, *(shuffle(_PROBES) for _ in range(3))]) for _ in self.types]
        massive = [flags.any(0) for flags in lax.map(has_mass, probes)]

        def terms(*arrays: Any) -> list[Any]:
            found = program(*arrays)
            return [
                jnp.where((flag == has) | ~(term > -jnp.inf), term, jnp.where(has, -jnp.inf, jnp.nan))
                for term, flag, has in zip(found, found[count:], massive)
            ]

        return program_of(terms, *self.types)[0]

    def at_stand_ins(self) -> Density | Marginal:
        return self.hiding.assuming(*(jnp.full_like(u.type, u.stand_in) for u in self.unknowns))[0]


def settled(program: Program) -> Program:
    """The steps that depend on the inputs. The others are run now, so that no loop repeats them."""
    varying, values, graph = program.descendants(program.inputs), dict(program.constants), Graph(program)
    kept = [step for step in program.equations if not varying.isdisjoint(step.invars)]
    read = {
        var: None
        for var in (*(v for step in kept for v in step.invars), *program.outputs)
        if var not in varying
    }
    # Indices and masks stay known at trace time, since they show which elements a term reads.
    is_index = lambda var: graph.is_static(var) and var.aval.dtype.kind in "biu"
    values |= {var: graph.static(var) for var in read if var not in values and is_index(var)}
    run(graph.ancestry(read, values), values)
    return Program(program.inputs, tuple(kept), program.outputs, {var: values[var] for var in read})
