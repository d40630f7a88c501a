"""The posterior as a log density of one unconstrained vector, and the way back to the model's names."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl._src.analysis.ranges import REALS, Interval, Ranges
from ppl._src.density import supports
from ppl._src.density.integrate.discrete.marginal import Marginal
from ppl._src.density.integrate.numerical.integral import EXACT, Integral, Method, method_of
from ppl._src.density.inverted import Density
from ppl._src.density.simulator import Draw, Placer, Simulator
from ppl._src.errors import Location, NoDensityError, Refusal, refusing_with
from ppl._src.inference.compiling import compiled_quickly
from ppl._src.inference.conditioning import Conditioning, first_accepted, kept_where, partly
from ppl._src.inference.covariates import Applied, blanked
from ppl._src.inference.locality import own_draws
from ppl._src.inference.naming import named_program
from ppl._src.inference.observations import missing, named_arrays, require_name, require_shape, trailing
from ppl._src.ir.caching import check_integers
from ppl._src.ir.graph import Graph
from ppl._src.ir.source import location_of, location_of_definition
from ppl._src.ir.stage import numpy_promotion
from ppl._src.laws.continuous import FLAT
from ppl._src.laws.law import Atom, FromReals
from ppl._src.laws.objects.description import Type
from ppl._src.model.names import as_names, error_at
from ppl._src.simplify.passes import simplified

MISSING = "_missing"  # ends the name of an observed value's missing elements
_MAX_PLANS = 9  # for missing values; each costs a derivation
_TRIAL_POSITIONS = 12  # at which missing covariates are shown not to count


class Weights(NamedTuple):
    """Which terms count, besides the likelihood and the factors."""

    prior: bool = True
    jacobian: bool = True


class Record(NamedTuple):
    """What one position stands for."""

    values: dict[str, Any]  # the names that are not observed, and the observed ones' missing elements
    draws: dict[str, Any]  # the underlying draws by label: all that `predictive` needs


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _MixedDraws:
    """The lines of the scored draws that have atoms. It is static, so a traced function can return it."""

    locations: tuple[Location | None, ...]


class Target:
    """The position holds the latent draws, then the free elements of given names: centred ones, and gaps.

    With `as_they_are`, centred values stand in the position unmapped.
    """

    def __init__(
        self,
        conditioning: Conditioning,
        observed: Mapping[str, np.ndarray],
        weights: Weights,
        as_they_are: bool,
    ) -> None:
        self.conditioning, self.simulator = conditioning, conditioning.simulator
        self.observed, self._weights = observed, weights
        self.filled: Target | None = None  # the same, with the covariates of dropped rows filled in
        self.latent = self._latent()
        self.centred = [name for name in conditioning.given if name not in observed]
        self._gaps = {name: missing(value) & conditioning.given[name] for name, value in observed.items()}
        self._free = {name: self._gap_map(name) for name, gaps in self._gaps.items() if gaps.any()}
        self._free |= {name: self._centred_map(name, as_they_are) for name in self.centred}
        self.shapes: dict[Draw | str, tuple[int, ...]] = {
            **{draw: supports.unconstrained_shape(draw) for draw in self.latent},
            **{name: free.shape for name, free in self._free.items()},
        }
        edges = list(itertools.accumulate(map(math.prod, self.shapes.values()), initial=0))
        self.windows = dict(zip(self.shapes, map(slice, edges, edges[1:])))
        self.size, self.dtype = edges[-1], jnp.result_type(float)
        self.method, self.shows_noise = EXACT, False  # until the density has been derived
        self._scored = jax.jit(simplified(self._score))
        _, mixed = self._scored.eval_shape(self.position_type)  # any refusal comes now, and the trace is kept
        if mixed.locations:
            self._require_still_atoms(mixed.locations[0])

    def log_density(self, position: Any) -> jax.Array:
        return (self.filled or self)._scored(position)[0]

    def _require_still_atoms(self, where: Location | None) -> None:
        """Refuses observations that may lie on an atom which the position moves.

        The posterior has mass just where a moving atom meets an observation, which no gradient finds.
        """
        if self._free:
            name = next(iter(self._free))
            reason = f"{name!r} may be censored or have other atoms, so the sampler cannot move it directly"
            raise Refusal(reason, where, remedy="Fill in the missing elements, and leave it out of `centre`.")

        def atoms(position: Any) -> list[Atom]:
            with numpy_promotion():
                return self._density(position)[0].atoms()

        positions = np.random.default_rng(0).uniform(-1, 1, (2, self.size)).astype(self.dtype)
        with jax.core.eval_context():
            found = jax.tree.map(np.asarray, compiled_quickly(jax.vmap(atoms), positions)(positions))
        if any(
            (present.all(0) & ((place[0] < place[1]) | (place[0] > place[1]))).any()
            for place, _, present in found
        ):
            reason = "an observed value has an atom, such as a censoring limit, whose place is itself unknown"
            raise Refusal(reason, where, remedy="Give the limit as data, or draw one for each observation.")

    @property
    def position_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.size,), self.dtype)

    def _latent(self) -> list[Draw]:
        simulator, latent = self.simulator, self.conditioning.latent
        if not self.observed and not simulator.factors:  # the posterior is the prior
            noise = frozenset().union(*self.conditioning.noise.values())
            latent = [d for d in simulator.draws if d in latent or not (d.law.discrete or d in noise)]
        return latent

    def _range_of(self, name: str) -> Interval:
        interval = Ranges(Graph(self.simulator.program))[self.simulator.names[name]]
        if (
            interval.is_integer
            or not jnp.issubdtype(self.simulator.type_of(name).dtype, jnp.floating)
            or any(draw.law.discrete or draw.law.support.manifold for draw in self.conditioning.noise[name])
        ):
            raise Refusal(
                f"{name!r} is discrete or lies on a manifold, so the sampler cannot move it directly",
                *(draw.location for draw in self.conditioning.noise[name]),
                remedy="Fill in the missing elements."
                if name in self.observed
                else "Leave it out of `centre`.",
            )
        return interval

    def _centred_map(self, name: str, as_it_is: bool) -> FromReals:
        aval = self.simulator.type_of(name)
        return supports.onto(REALS if as_it_is else self._range_of(name), Type(aval.shape, aval.dtype))

    def _gap_map(self, name: str) -> FromReals:
        interval, value = self._range_of(name), self.observed[name]
        x = Type((int(self._gaps[name].sum()),), self.simulator.type_of(name).dtype)
        present = value[np.isfinite(value)]
        if interval[:2] != REALS[:2] or not present.size:
            return supports.onto(interval, x)
        centre, spread = float(present.mean()), float(present.std()) or 1.0  # so that chains start nearby
        return FromReals(x.shape, lambda u: centre + spread * u, lambda u: u.size * math.log(spread))

    def owner_at(self, index: int) -> str:
        """The name behind one coordinate of the position."""
        part = next(part for part, window in self.windows.items() if window.start <= index < window.stop)
        return part if isinstance(part, str) else self.simulator.owners[part]

    def without(self, draws: Collection[Draw]) -> Target:
        """The posterior with these latent draws integrated out exactly."""
        conditioning = dataclasses.replace(self.conditioning, integrated=frozenset(draws))
        return Target(conditioning, self.observed, self._weights, False)

    def split(self, position: Any) -> dict[Draw | str, Any]:
        return {part: position[window].reshape(self.shapes[part]) for part, window in self.windows.items()}

    def joined(self, parts: Mapping[Any, Any]) -> jax.Array:
        return jnp.concatenate([jnp.ravel(parts[part]).astype(self.dtype) for part in self.windows])

    def _parts(self, position: Any) -> tuple[dict[Draw, Any], dict[str, Any], Any]:
        """The latent draws' unconstrained arrays, the given values, and the log-Jacobian of those."""
        parts = self.split(position)
        values: dict[str, Any] = {
            name: np.where(missing(x), 0, x).astype(x.dtype) for name, x in self.observed.items()
        }
        log_jacobian = 0.0
        for name, free in self._free.items():
            u = parts[name].astype(self.simulator.type_of(name).dtype)
            log_jacobian += free.log_jacobian(u)
            if name in self.centred:
                values[name] = free(u)
            else:
                filled = (
                    jnp.ravel(values[name]).astype(u.dtype).at[np.flatnonzero(self._gaps[name])].set(free(u))
                )
                values[name] = filled.reshape(values[name].shape)
        return {draw: parts[draw] for draw in self.latent}, values, log_jacobian

    def place(self, draw: Draw, operands: Sequence[Any], u: Any) -> tuple[Any, Any]:
        x, prior, jacobian = supports.constrained(draw, operands[1:], u)
        terms = [term for term, counts in zip((prior, jacobian), self._weights) if counts]
        return x, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(prior)

    def assumed(self, position: Any) -> tuple[dict[Draw, Any], Placer, dict[str, Any]]:
        """The arguments of `Conditioning.density` at a position."""
        feeds, values, _ = (self.filled or self)._parts(position)
        return feeds, self.place, values

    def _density(self, position: Any) -> tuple[Density | Marginal | Integral, Any]:
        feeds, values, log_jacobian = self._parts(position)
        return self.conditioning.density(feeds, self.place, values), log_jacobian

    def _score(self, position: Any) -> tuple[jax.Array, _MixedDraws]:
        with numpy_promotion():
            density, log_jacobian = self._density(position)
            self.method = method_of(density)
            noise = frozenset().union(*self.conditioning.noise.values())
            self.shows_noise = (
                isinstance(density, Density) and noise <= self.conditioning.recovered(density, None).keys()
            )
            mixed = _MixedDraws(tuple(map(location_of, density.mixed_draws)))
            total = density.total() + (log_jacobian if self._weights.jacobian else 0.0)
            return jnp.where(jnp.isfinite(total), total, -jnp.inf).astype(self.dtype), mixed

    def terms(self, position: Any) -> tuple[dict[str, Any], dict[int, Any], dict[str, Any]]:
        """A log term for each known element of the given names, latent draw (by number) and factor."""
        return self._terms(self._density(position)[0])

    def _terms(self, density: Any) -> tuple[dict[str, Any], dict[int, Any], dict[str, Any]]:
        with numpy_promotion():
            terms = iter(density.per_element())
        groups = self.conditioning.given, [draw.number for draw in self.latent], self.simulator.factors
        return tuple({key: next(terms) for key in group} for group in groups)  # type: ignore[return-value]

    def record_and_log_likelihood(self, position: Any, key: Any) -> tuple[Record, dict[str, Any]]:
        """Both from one derivation."""
        density = self._density(position)[0]
        return self.record(position, key, density), self._log_likelihood(density)

    def _log_likelihood(self, density: Any) -> dict[str, Any]:
        """A term for each observation that is present: an element, or a vector that is drawn as one."""
        terms, pointwise = self._terms(density)[0], {}
        for name, value in self.observed.items():
            present, known = ~missing(value), self.conditioning.given[name]
            first, *others = self.conditioning.noise[name]
            rank = first.law.event_rank if not others and first.shape == value.shape else 0
            events = present.all(tuple(range(-rank, 0)))
            if present.all():
                pointwise[name] = terms[name].sum(range(-rank, 0))
            elif events.any():
                flat = (
                    jnp.zeros(value.size, terms[name].dtype)
                    .at[np.flatnonzero(known)]
                    .set(terms[name].ravel())
                )
                pointwise[name] = flat.reshape(value.shape).sum(range(-rank, 0))[events]
        return pointwise

    def record(self, position: Any, key: Any, density: Any = None) -> Record:
        """What a position stands for. The key makes the draws that lie downstream of the data."""
        simulator, conditioning = self.simulator, self.conditioning
        latent, given, _ = self._parts(position)
        summed = conditioning.summed
        density = density or conditioning.density(latent, self.place, given, weigh=bool(summed))
        has_labels = bool(summed) or isinstance(density, Marginal)
        key, for_labels = jax.random.split(key) if has_labels else (key, None)
        noise = conditioning.recovered(density, for_labels)
        if not noise.keys() >= set(summed):  # a prediction needs the labels that the data share
            noise = conditioning.recovered(
                conditioning.density(latent, self.place, given, kept=summed), for_labels
            )

        def place(draw: Draw, operands: Sequence[Any], feed: Any) -> tuple[Any, Any]:
            if draw in noise:
                return kept_where(draw, operands, feed)
            return (supports.constrained(draw, operands[1:], feed)[0],) * 2

        feeds = latent | {draw: partly(draw, *found) for draw, found in noise.items()}
        with numpy_promotion():
            run = simulator.run(key, feeds, place, conditioning.amendments(given))
        left_out = conditioning.undetermined(noise)
        made = {name: run.values[var] for name, var in simulator.names.items() if name not in left_out}
        values = {name: value for name, value in made.items() if name not in self.observed}
        for name, value in self.observed.items():
            if name in made and missing(value).any():
                values[name + MISSING] = jnp.ravel(made[name])[np.flatnonzero(missing(value))]
        draws = {
            simulator.labels[draw]: run.reports[draw] for draw in (*self.latent, *summed) if draw in feeds
        }
        for name in self.centred:
            if conditioning.noise[name] <= noise.keys():
                draws |= {simulator.labels[draw]: run.reports[draw] for draw in conditioning.noise[name]}
            else:
                draws[name] = made[name]
        return Record(values, draws)

    def settled(self, position: Any) -> dict[str, Any]:
        """The recorded values that the position alone decides: of missing elements, the latent ones."""
        simulator, given = self.simulator, self.conditioning.given
        placed = frozenset(self.latent).union(*(self.conditioning.noise[n] for n in given if given[n].all()))
        sources = simulator.sources_besides([name for name in given if given[name].all()])
        wanted = {name for name, var in simulator.names.items() if sources[var] <= placed}
        values = self.record(position, jax.random.key(0)).values
        found = {name: value for name, value in values.items() if name in wanted}
        if self.filled:
            others = self.filled.settled(position)
            found = blanked(found, {name: others[name] for name in found})
        filled = self._parts(position)[1]
        return found | {name + MISSING: filled[name][gaps] for name, gaps in self._gaps.items() if gaps.any()}


def _plans(observed: Mapping[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
    """Which elements count as known, where those that are missing then become latent. Fewest first."""
    options = []
    for value in observed.values():
        masks = [~missing(value), ~trailing(missing(value)), np.ones(value.shape, bool)]
        options.append(list({mask.tobytes(): mask for mask in masks}.values()))
    plans = sorted(itertools.islice(itertools.product(*options), 1000), key=lambda p: sum(m.sum() for m in p))
    plans = [*plans[:-1][: _MAX_PLANS - 1], tuple(masks[-1] for masks in options)]
    return [dict(zip(observed, plan)) for plan in plans]


def simulator_of(model: Callable[[Any], Any], normalises: bool = True) -> Simulator:
    with refusing_with(NoDensityError, location_of_definition(model)):
        simulator = Simulator(*named_program(model), normalises)
    check_integers(model, jax.eval_shape(jax.random.key, 0))
    return simulator


def _is_one_draw(simulator: Simulator, name: str) -> bool:
    return any(draw.equation.outvars[0] is simulator.names[name] for draw in simulator.draws)


def target_of(
    model: Applied,
    simulator: Simulator,
    observed: Any,
    centre: Any = (),
    weights: Weights = Weights(),  # noqa: B008
    as_they_are: bool = False,
    method: Method | None = None,
    effects: Sequence[str] = (),
    moves_gaps: bool = True,
) -> Target:
    """With a `method`, the `effects` are integrated out, and so is what no sampler can move."""
    options = observed, as_names(centre), weights, as_they_are, method, effects, moves_gaps
    target = _accepted(model, simulator, *options)
    if model.has_gaps:
        low, filled = (_accepted(model, simulator_of(m), *options) for m in (model.filled_low, model.filled))
        radii = np.geomspace(0.03, 3, _TRIAL_POSITIONS)[:, None]
        positions = (radii * np.random.default_rng(0).uniform(-1, 1, (len(radii), target.size))).astype(
            target.dtype
        )
        scores = (compiled_quickly(each.log_density, each.position_type) for each in (target, low, filled))
        plain, least, greatest = (np.array(list(map(score, positions))) for score in scores)
        target.filled = filled if model.drops_rows(plain, least, greatest, target.observed) else None
    return target


def _integrated(
    simulator: Simulator, effects: Sequence[str], data: Mapping[str, np.ndarray]
) -> frozenset[Draw]:
    """The effects' draws, the counts, and beside effects the unnamed draws that serve one observation."""
    names = [name.replace("/", ".") for name in effects]
    for name in names:
        require_name(name, simulator.names)
        if name in data or name not in simulator.owners.values():
            why = "is observed" if name in data else "has no draw of its own: it follows from other names"
            raise ValueError(f"{name!r} {why}, so it cannot be among the `effects`.")
    own = {d for name in data if names for d in own_draws(simulator, name) if simulator.owners[d] == name}
    is_count = lambda draw: draw.law.discrete and not draw.is_label
    return frozenset(d for d in simulator.draws if simulator.owners[d] in names or d in own or is_count(d))


def _accepted(
    model: Applied,
    simulator: Simulator,
    observed: Any,
    centre: Any,
    weights: Weights,
    as_they_are: bool,
    method: Method | None,
    effects: Sequence[str],
    moves_gaps: bool,
) -> Target:
    data = named_arrays(observed, simulator.names, "observed")
    for name, value in data.items():
        require_shape(name, value, simulator.type_of(name).shape)
    centred = {}
    for name in (name.replace("/", ".") for name in as_names(centre)):
        require_name(name, simulator.names)
        if name in data:
            raise ValueError(f"{name!r} is observed, so it cannot also be sampled.")
        if as_they_are or not _is_one_draw(simulator, name):
            centred[name] = np.ones(simulator.type_of(name).shape, bool)
    attempt = functools.partial(Target, observed=data, weights=weights, as_they_are=as_they_are)
    with refusing_with(NoDensityError, location_of_definition(model)), jax.disable_jit(False):
        plans = [plan | centred for plan in _plans(data)[: None if moves_gaps else 1]]
        integrated = _integrated(simulator, effects, data) if method else frozenset()
        target = first_accepted(simulator, plans, attempt, integrated=integrated, method=method)
    behind = frozenset().union(*(simulator.sources[simulator.names[name]] for name in data))
    informed = frozenset(target.conditioning.latent).union(behind, *target.conditioning.noise.values())
    for draw in simulator.draws:
        if draw.law is FLAT and draw not in informed:
            message = (
                f"The posterior is improper: no data depend on the flat prior of {simulator.owners[draw]!r}."
            )
            raise error_at(message, draw.location, remedy="Give it a proper prior.")
    if not target.size:
        raise ValueError("The model has nothing to infer: the observed values depend on no unobserved draw.")
    return target
