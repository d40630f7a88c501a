"""The inverting pass: runs a model backwards to its draws, and scores them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import masks
from ppl._src.analysis.layout import layout_of
from ppl._src.analysis.masks import NONE, Mask
from ppl._src.analysis.plates import summed_over
from ppl._src.density import lattice, redundancy
from ppl._src.density.diagnosis import checked_or_refused, require_scorable
from ppl._src.density.draws import Score, at_atom, atoms_of, collapsed_at, confine, has_infinity, score
from ppl._src.density.gradient_guard import guarded
from ppl._src.density.model import Model, is_elementwise
from ppl._src.errors import Refusal
from ppl._src.inversion.derivation import Derivation, Mode, Rule
from ppl._src.inversion.registry import rule_for
from ppl._src.inversion.solvers import SOLVERS
from ppl._src.inversion.terms import (
    Flags,
    Terms,
    any_of,
    blamed,
    collapsed,
    excusing,
    overwritten,
    per_element,
    plus,
)
from ppl._src.ir.compat import vary_like
from ppl._src.ir.primitives import is_float
from ppl._src.ir.program import Circuit, reachable
from ppl._src.ir.source import location_of
from ppl._src.ir.stage import numpy_promotion
from ppl._src.laws.law import ODD_FRACTION, Atom, Law, law_of

# A variable in the same plates, some terms, and flags for those that are masses if only some may be.
Share = tuple[Var, Any, Any]


class Density:
    """The density of a lifted model at one sample, if inversion recovers all the draws that it needs."""

    def __init__(
        self,
        model: Model,
        sample: Sequence[jax.Array],
        signs: Mapping[Var, int] | None = None,
        values: dict[Var, Any] | None = None,
    ) -> None:
        """`signs` picks one preimage at each fold. `values` are those of the run that drew the sample."""
        self._values = values
        self._sample, self._signs = sample, signs
        self._lineage = model.lineage
        self.program = model.circuit
        program, self.draws = self.program, self._lineage.draws
        self._plates = model.plates
        atoms = lattice.made_of_atoms(program, self.draws)
        atoms |= _moved_from(model, [draw.outvars[0] for draw in self.draws if law_of(draw).atoms])
        self._outputs = [
            _admitted(var, y, var in atoms) for var, y in zip(program.outputs, sample, strict=True)
        ]
        self._is_real = [
            is_float(y) and is_float(v.aval) and v not in atoms for v, y in zip(program.outputs, sample)
        ]
        # The sample is only as exact as the dtype that it came in.
        self._eps = max((float(jnp.finfo(y.dtype).eps) for y in sample if is_float(y)), default=0.0)
        self.checked: list[Mask] | None = None  # the elements that add nothing, once a derivation has run
        self.dtype = _result_dtype(program, self.draws)

    def started(self, seeds: Sequence[Any] | None = None) -> Derivation:
        """The derivation, run as far as it goes. `seeds` are added to the output elements' terms."""
        draws, for_draw = set(self.draws), functools.partial(confine, eps=self._eps)

        def rule_with_draws(equation: JaxprEqn) -> Rule | None:
            return for_draw if equation in draws else rule_for(equation)

        discrete = frozenset(d.outvars[0] for d in draws if law_of(d).discrete or law_of(d).support.manifold)
        mode = Mode(
            False,
            track_stand_ins=seeds is not None,
            places_terms=seeds is not None or any(map(_has_masses, map(law_of, draws))),
            signs=self._signs or {},
            discrete=discrete,
            checks_forward=True,
            on_lattice=lattice.made_of_atoms_alone(self.program, self.draws),
        )
        derivation = Derivation(self.program, rule_with_draws, mode, self._values, SOLVERS)
        for index, (var, (value, terms, outside)) in enumerate(zip(self.program.outputs, self._outputs)):
            derivation.observe(
                var,
                value,
                terms if seeds is None or seeds[index] is None else plus(terms, seeds[index]),
                outside,
            )
        derivation.run()
        return derivation

    @functools.cached_property
    def derivation(self) -> Derivation:
        return self.started()

    @property
    def _reals(self) -> list[Any]:
        """The outputs that may not be infinite. A flag on them would have later values repaired."""
        checked = self.checked or itertools.repeat(NONE)
        return [
            masks.select(mask, 0, y.astype(var.aval.dtype)) if is_real and mask is not masks.ALL else None
            for var, y, mask, is_real in zip(self.program.outputs, self._sample, checked, self._is_real)
        ]

    def _verdicts(self) -> list[tuple[Var, Any]]:
        """The terms of the elements that add nothing, for each output; or none."""
        if not self.checked:
            return []
        terms = redundancy.verdicts(self.derivation, self.checked, self._sample, self._eps)
        return [(v, jnp.broadcast_to(term, v.aval.shape)) for v, term in zip(self.program.outputs, terms)]

    @functools.cached_property
    def refusal(self) -> Refusal | None:
        """Why the derivation gives no density, if it gives none."""
        try:
            self._require_density(self.derivation)
            self._scores  # noqa: B018  (a derived law may refuse only once it is scored)
        except Refusal as refusal:
            return refusal
        return None

    @functools.cached_property
    def _scores(self) -> dict[JaxprEqn, Score]:
        return {draw: score(self.derivation, draw) for draw in self._scored(self.derivation)}

    def total(self) -> jax.Array:
        derivation = self.derivation
        if self.refusal:
            raise self.refusal
        if self._values or self._unguarded_flags(derivation) is None:
            return self._total()
        traced = [var for var, value in self.program.constants.items() if isinstance(value, jax.core.Tracer)]
        fixed = self.program.given(dict.fromkeys(traced))
        signs = self._signs

        def from_arrays(*arrays: Any) -> jax.Array:
            program = fixed.given(dict(zip(traced, arrays)))
            with numpy_promotion():
                density = Density(Model.of_sampler(program), arrays[len(traced) :], signs)
                density._require_density(density.derivation)
                return density._total()

        return guarded(from_arrays)(*(self.program.constants[var] for var in traced), *self._sample)

    def _total(self) -> jax.Array:
        derivation = self.derivation
        if self._needs_lattice_check(derivation):
            total = self._plates.total(zip(self.program.outputs, map(jnp.sum, self.per_element())))
        else:
            shares = [(draw.outvars[0], each.total()) for draw, each in self._scores.items()]
            reals = ((var, y) for var, y in zip(self.program.outputs, self._reals) if y is not None)
            shares += [(var, jnp.where(has_infinity(y), -jnp.inf, 0.0)) for var, y in reals]
            shares += [(var, term.sum()) for var, term in self._verdicts()]
            excused = self._is_impossible(derivation)
            total = self._plates.total((var, excusing(share, excused)) for var, share in shares)
            total += self._key_fault(derivation)
        total = jnp.asarray(total, self.dtype)
        return jnp.where(total == -jnp.inf, -jnp.inf, total)  # no gradient comes from an impossible sample

    def _unguarded_flags(self, derivation: Derivation) -> Flags:
        """Whether some value proved impossible after later code had already run on it; None if none can."""
        behind = set(derivation.graph.ancestry(derivation.unguarded))
        flags = (
            derivation.cells[draw.outvars[0]].outside for draw in self._scored(derivation) if draw in behind
        )
        return any_of(jnp.any(flag) for flag in flags if flag is not None)

    def _is_impossible(self, derivation: Derivation) -> Flags:
        return blamed(self._unguarded_flags(derivation), [*self._sample, *self.program.constants.values()])

    def per_element(self) -> list[jax.Array]:
        """A term for each output element."""
        return [terms for _, terms, _ in self.output_shares()]

    def shares(self) -> list[Share]:
        """Terms that add up to the total, at the least cost."""
        derivation = self.derivation
        if self._needs_lattice_check(derivation):
            return self.output_shares()
        shares = [
            (d.outvars[0], each.per_element(), _masses(derivation, d)) for d, each in self._scores.items()
        ]
        reals = ((var, y) for var, y in zip(self.program.outputs, self._reals) if y is not None)
        shares += [(var, jnp.where(jnp.isinf(y), -jnp.inf, 0.0), None) for var, y in reals]
        shares += [(var, term, None) for var, term in self._verdicts()]
        return [*shares, (self.program.inputs[0], self._key_fault(derivation), None)]

    @property
    def mixed_draws(self) -> list[JaxprEqn]:
        """The draws with atoms that lie on no lattice."""
        return [draw for draw in self.draws if law_of(draw).atoms]

    def atoms(self) -> list[Atom]:
        """The atoms on which each recovered value could lie."""
        return [
            atom
            for draw in self.mixed_draws
            if draw in self._scores
            for atom in atoms_of(self.derivation, draw)
        ]

    def key_of(self, var: Var) -> Var:
        """A draw's key, or any other variable itself."""
        return next((draw.invars[0] for draw in self.draws if var in draw.outvars), var)

    def output_shares(self) -> list[Share]:
        """The log density's terms, laid out as the outputs are.

        Each output element's terms travel to the one element of a draw that it reveals. So the transpose
        of that journey, which autodiff finds, takes the draws' scores back to the outputs.
        """

        def journey(seeds: list[Any]) -> tuple[list[jax.Array], Any]:
            derivation = self.started(seeds)
            self._require_density(derivation)
            draws = self._scored(derivation)
            cells = [derivation.cells[draw.outvars[0]] for draw in draws]
            arrived = [jnp.broadcast_to(collapsed(c.terms), c.aval.shape).astype(self.dtype) for c in cells]
            scores: list[Score] = [score(derivation, draw) for draw in draws]
            checks = masses = None
            if self._needs_lattice_check(derivation):
                discrete = [masks.select(s.mask, law_of(d).discrete, False) for d, s in zip(draws, scores)]
                sample = [value for value, _, _ in self._outputs]
                atoms = lattice.made_of_atoms(self.program, self.draws)
                checks = discrete, lattice.misses(derivation, atoms, sample, self._eps)
            if any(law_of(d).atoms or collapsed_at(derivation, d) is not None for d in draws):
                found = ((s.mask, _masses(derivation, draw)) for draw, s in zip(draws, scores))
                masses = [False if flags is None else flags & mask for mask, flags in found]
            excused = self._is_impossible(derivation)
            shares = [excusing(each.per_element(), excused) for each in scores]
            return arrived, (shares, checks, masses, self._key_fault(derivation))

        to_outputs: Callable[[Any], Any] = lambda arrays: [jnp.asarray(a, self.dtype) for a in arrays]
        if self._is_elementwise():
            scores, checks, masses, fault = journey([None])[1]
        else:
            outputs = zip(self.program.outputs, self._outputs)
            seeds = [vary_like(jnp.zeros_like(value, self.dtype), var.aval) for var, (value, _, _) in outputs]
            arrived, pull_back, (scores, checks, masses, fault) = jax.vjp(journey, seeds, has_aux=True)
            to_outputs = lambda arrays: pull_back(
                [lax.full_like(like, 0) + jnp.asarray(a, like.dtype) for a, like in zip(arrays, arrived)]
            )[0]
        terms = [term + fault for term in to_outputs(scores)]
        for index, (_, verdict) in enumerate(self._verdicts()):
            terms[index] += verdict
        off = [None if y is None else jnp.isinf(y) for y in self._reals]
        if checks is not None:
            triples = zip(off, to_outputs(checks[0]), checks[1])
            off = [any_of([infinite, (discrete > 0) & missed]) for infinite, discrete, missed in triples]
        flags = [None] * len(terms) if masses is None else [each > 0 for each in to_outputs(masses)]
        terms = [per_element((term,), outside, term.shape) for term, outside in zip(terms, off)]
        return list(zip(self.program.outputs, terms, flags))

    def _is_elementwise(self) -> bool:
        """Whether one draw's elements stay in their places on the way to one output."""
        if len(self.draws) != 1 or len(self.program.outputs) != 1:
            return False
        (var,) = self.draws[0].outvars
        after = self.program.descendants([var])
        steps = (e for e in self.program.equations if not after.isdisjoint(e.invars))
        return var.aval.size > 0 and all(
            is_elementwise(e) and e.outvars[0].aval.shape == var.aval.shape for e in steps
        )

    def _require_density(self, derivation: Derivation) -> None:
        self.checked = checked_or_refused(derivation, self.draws)
        require_scorable(derivation, self.draws)
        if self._plates.axes:
            self._plates.require_independent(
                self.draws, [derivation.given_count(d.outvars) for d in self.draws]
            )

    @property
    def is_one_to_one(self) -> bool:
        """Whether the sample shows every draw whole, and nothing else."""
        cells = self.derivation.cells
        is_whole = all(cells[draw.outvars[0]].given is masks.ALL for draw in self.draws)
        return not self.refusal and not self.checked and is_whole

    def _scored(self, derivation: Derivation) -> list[JaxprEqn]:
        return [draw for draw in self.draws if derivation.cells[draw.outvars[0]].given is not NONE]

    def _needs_lattice_check(self, derivation: Derivation) -> bool:
        return not self.checked and any(
            law_of(d).discrete and not derivation.cells[d.outvars[0]].only_moved for d in self.draws
        )

    def _key_fault(self, derivation: Derivation) -> Any:
        """NaN if traced `fold_in` data make two draws share a key, and else zero."""

        def value_of(var: Var, equation: JaxprEqn) -> Any:
            if not derivation.cells[var].top():
                raise Refusal(
                    "`fold_in` takes data that cannot be recovered from the sample", location_of(equation)
                )
            return derivation.cells[var].value

        collides = self._lineage.collides(value_of)
        return 0.0 if collides is None else summed_over(self._plates.axes, jnp.where(collides, jnp.nan, 0.0))


def _moved_from(model: Model, variables: Sequence[Var]) -> set[Var]:
    """The variables, and the arrays into which their elements are put as they are."""

    def onward(var: Var) -> Iterator[Var]:
        for step in filter(None, model.readers[var]):
            if step.primitive.name == "scan":
                loop = model.loop(step)
                body = Model(loop.body, [])
                moved = _moved_from(body, [inner for inner in loop.xs if loop.outer[inner] is var])
                yield from (outer for outer, inner in loop.stacks.items() if inner in moved)
            elif layout_of(step, model.graph):
                yield step.outvars[0]

    return set(reachable(variables, onward))


def _has_masses(law: Law) -> bool:
    return bool(law.discrete or law.atoms or law.collapses or law.support.manifold)


def _masses(derivation: Derivation, draw: JaxprEqn) -> Any:
    x = derivation.cells[draw.outvars[0]].value
    return at_atom(x, atoms_of(derivation, draw))[0] if law_of(draw).atoms else collapsed_at(derivation, draw)


def _admitted(var: Var, y: jax.Array, is_of_atoms: bool) -> tuple[jax.Array, Terms, Flags]:
    """An output's value in the program's dtype, with its first terms and flags."""
    value = y.astype(var.aval.dtype)
    if jnp.issubdtype(value.dtype, jnp.inexact):
        if is_of_atoms or not is_float(y):  # the log of a count may well be infinite
            return value, (), None
        return overwritten(jnp.isinf(value), ODD_FRACTION, value), (), None
    if y.dtype == value.dtype:
        return value, (), None
    changed = (value.astype(y.dtype) != y) | ((value < 0) != (y < 0))
    return value, (jnp.where(jnp.isnan(y), jnp.nan, 0.0),) if is_float(y) else (), changed


def _result_dtype(program: Circuit, draws: Sequence[JaxprEqn]) -> Any:
    parameters = [var for draw in draws if law_of(draw).discrete for var in draw.invars[1:]]
    avals = [var.aval for var in (*program.outputs, *(draw.outvars[0] for draw in draws), *parameters)]
    dtypes = {aval.dtype for aval in avals if is_float(aval) and not aval.weak_type}
    return jnp.result_type(jnp.float32, *dtypes) if dtypes else jnp.result_type(float)
