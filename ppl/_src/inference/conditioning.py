"""A model with some named values given: their density once the latent draws are placed, and their noise."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from ppl._src.analysis.masks import ALL, NONE
from ppl._src.density.integrate.discrete.marginal import Marginal
from ppl._src.density.integrate.numerical.integral import Integral, Method, density_by
from ppl._src.density.inverted import Density
from ppl._src.density.log_prob import staged_sampler
from ppl._src.density.noise import guess_noise
from ppl._src.density.pipeline import density_of
from ppl._src.density.simulator import Draw, Placer, Run, Simulator
from ppl._src.errors import Cause, Refusal
from ppl._src.inference.locality import own_draws
from ppl._src.ir.markers import Mark, draw_p
from ppl._src.ir.primitives import COMPARISONS
from ppl._src.ir.rewriting import History
from ppl._src.ir.stage import numpy_promotion
from ppl._src.laws.law import WEIGHT
from ppl._src.model.joint import factor_draw

T = TypeVar("T")

MAX_GUESSES = 4  # at the noise; each costs a derivation


@dataclasses.dataclass(frozen=True)
class Conditioning:
    """`given` marks each given name's known elements. What they depend on is latent, unless it is `noise`.

    Nor is a draw that is `integrated`, which the `method` may help with.
    """

    simulator: Simulator
    given: Mapping[str, np.ndarray]
    noise: Mapping[str, frozenset[Draw]]
    sums_labels: bool = True
    integrated: frozenset[Draw] = frozenset()
    method: Method | None = None

    @property
    def latent(self) -> list[Draw]:
        return [draw for draw in self._upstream() if not (self.sums_labels and draw.is_label)]

    @property
    def summed(self) -> list[Draw]:
        """The labels that the density sums out."""
        return [draw for draw in self._upstream() if self.sums_labels and draw.is_label]

    def _upstream(self) -> list[Draw]:
        """The latent draws upstream of the data. Any other draw can be made afterwards, exactly."""
        simulator = self.simulator
        evidence = [*(simulator.names[name] for name in self.given), *simulator.factors.values()]
        upstream = frozenset().union(*(simulator.sources[var] for var in evidence))
        upstream = upstream.difference(self.integrated, *self.noise.values())
        return [draw for draw in simulator.draws if draw in upstream]

    def known_part(self, name: str, value: Any) -> Any:
        mask = self.given[name]
        return value if mask.all() else jnp.ravel(value)[np.flatnonzero(mask)]

    def density(
        self,
        feeds: Mapping[Draw, Any],
        place: Placer | None,
        values: Mapping[str, Any],
        weigh: bool = True,
        kept: Sequence[Draw] = (),
        tilt: Callable[[Run], Sequence[Any]] = lambda _: (),
        history: History | None = None,
    ) -> Density | Marginal | Integral:
        """The density of the given names; then, if `weigh`, of a term for each fed draw and each factor.

        `place` reports a draw's term. The terms may depend on the noise, so the engine computes them too.
        The `kept` labels are read once more, so that no rewrite makes them part of another draw.
        `tilt` gives more arrays of terms.
        """
        simulator = self.simulator

        def sampler(key: Any) -> list[Any]:
            own, spare = jax.random.split(key)
            placer = lambda draw, operands, feed: (
                (draw.sample(operands),) * 2 if draw in kept else place(draw, operands, feed)  # type: ignore[misc]
            )
            run = simulator.run(own, {**feeds, **dict.fromkeys(kept)}, placer)
            weights = [
                *(run.reports[draw] for draw in feeds),
                *map(run.values.get, simulator.factors.values()),
            ]
            terms = [factor_draw(jax.random.fold_in(spare, i), w) for i, w in enumerate(weights * weigh)]
            arrays = {draw.number: 0.0 * run.reports[draw] for draw in kept}
            for number, array in (arrays | dict(enumerate(tilt(run), len(simulator.draws)))).items():
                terms += draw_p.bind(
                    jax.random.fold_in(spare, len(weights) + number), array, mark=WEIGHT, in_axes=()
                )
            return [
                *(self.known_part(name, run.values[simulator.names[name]]) for name in self.given),
                *terms,
            ]

        with numpy_promotion():
            program, shapes = staged_sampler(sampler, (), {})
            sample = [jnp.asarray(self.known_part(name, values[name])) for name in self.given]
            sample += [jnp.zeros(term.shape, term.dtype) for term in shapes[len(sample) :]]
            if self.method:
                return density_by(self.method, program, sample)
            # A gap in a series is sampled, not integrated out, so that the posterior has its draws.
            integrates = bool(self.integrated) or all(mask.all() for mask in self.given.values())
            return density_of(program, sample, integrates, history)

    def recovered(self, density: Density | Marginal | Integral, key: Any) -> dict[Draw, tuple[Any, Any]]:
        """The value of each draw that the given values reveal, and a mask of the revealed elements.

        Labels that were summed out are drawn with the key, given everything else.
        """
        if isinstance(density, Integral):
            return {}
        by_mark = {}
        with numpy_promotion():
            if isinstance(density, Marginal):
                density, labels = density.sampled(key)
                by_mark = {_mark_of(draw): (value, ALL) for draw, value in labels.items()}
            cells = density.derivation.cells
        for draw in (draw for draw in density.draws if cells[draw.outvars[0]].given is not NONE):
            by_mark[_mark_of(draw)] = cells[draw.outvars[0]].value, cells[draw.outvars[0]].given
        return {draw: by_mark[draw.mark] for draw in self.simulator.draws if draw.mark in by_mark}

    def undetermined(self, recovered: Mapping[Draw, Any]) -> set[str]:
        """The names that need noise which the given values hide, as `abs(mu + noise)` hides its sign."""
        noise = (self.noise[name] for name, mask in self.given.items() if mask.any())
        hidden = frozenset(self.summed).union(self.integrated, *noise).difference(recovered)
        complete = {name for name, mask in self.given.items() if mask.all()}
        # Where each element has noise of its own, a gap can be drawn without knowing the others'.
        behind = lambda name: hidden & self.simulator.sources_besides(complete)[self.simulator.names[name]]
        partial = [name for name in self.given if hidden and name not in complete]
        complete |= {name for name in partial if behind(name) <= own_draws(self.simulator, name)}
        sources = self.simulator.sources_besides(complete) if hidden else None
        names = self.simulator.names.items()
        return {name for name, var in names if sources and hidden & sources[var]} - complete

    def amendments(self, values: Mapping[str, Any]) -> dict[str, Callable[[Any], Any]]:
        """What makes a forward run show the given values exactly."""

        def amendment(name: str) -> Callable[[Any], Any]:
            return lambda made: jnp.where(
                self.given[name], jnp.asarray(values[name]).astype(made.dtype), made
            )

        return {name: amendment(name) for name in self.given}


def _mark_of(draw: JaxprEqn) -> Mark:
    return draw.params["mark"].restates or draw.params["mark"]


def kept_where(draw: Draw, operands: Any, feed: tuple[Any, Any]) -> tuple[Any, Any]:
    """Places a value where a mask says so, and samples the rest. A mask of None keeps it all."""
    value, mask = feed
    value = jnp.asarray(value, draw.dtype)
    value = value if mask is None else jnp.where(mask, value, draw.sample(operands))
    return value, value


def partly(draw: Draw, value: Any, mask: Any) -> tuple[Any, Any]:
    """A feed for `kept_where`."""
    return value, None if np.all(mask) else np.broadcast_to(mask, draw.shape)


def _guesses(simulator: Simulator, names: list[str]) -> Iterator[dict[str, frozenset[Draw]]]:
    """The best guess, others that each do without one name's draws from it, and a wider one."""
    best = guess_noise(simulator, names, ())
    narrow, own = {name: guess.draws for name, guess in best.items()}, simulator.sources_besides(names)
    # Where the data lose information, several draws may be hidden in each element.
    is_noise = lambda draw, name: (
        simulator.owners[draw] in names
        and (draw.law.discrete or math.prod(draw.shape) >= simulator.type_of(name).size or not narrow[name])
    )
    wider = {
        name: narrow[name].union(d for d in own[simulator.names[name]] if is_noise(d, name)) for name in names
    }
    # To move a draw that is compared with a limit would put walls in the posterior.
    tests = (step for step in simulator.program.equations if step.primitive.name in COMPARISONS)
    tested = {
        draw
        for step in tests
        for var in step.invars
        for draw in simulator.sources[var]
        if not draw.law.discrete
    }
    has_walls = any(tested & (wider[name] - narrow[name]) for name in names)
    yield from [wider, narrow] if has_walls else [narrow]
    for guess in list(best.values())[::-1][: MAX_GUESSES - 1]:
        other = guess_noise(simulator, names, guess.draws)
        if all(new.draws and new.cost.named <= best[name].cost.named for name, new in other.items()):
            yield {name: new.draws for name, new in other.items()}
    if wider != narrow and not has_walls:
        yield wider


def _without_noise(
    simulator: Simulator, noise: Mapping[str, frozenset[Draw]], may_follow: bool = True
) -> Refusal | None:
    """A name needs no noise if it follows from the other given ones, and they are discrete."""
    own = simulator.sources_besides(noise)
    for name in (
        name
        for name, draws in noise.items()
        if not draws and (own[simulator.names[name]] or not any(noise.values()) or not may_follow)
    ):
        return Refusal(
            f"{name!r} has no noise of its own that can be solved for: it may follow from other given"
            " values, or from fewer random numbers than it has elements",
            remedy="Add measurement noise with the data's shape, or leave this value unobserved.",
        )
    return None


def first_accepted(
    simulator: Simulator,
    plans: list[dict[str, np.ndarray]],
    attempt: Callable[[Conditioning], T],
    **options: Any,
) -> T:
    """Tries each plan of known elements, for each guess at the noise. Else raises the first's refusal.

    The `options` are those of `Conditioning`.
    """
    refusals: list[Refusal] = []
    for noise in _guesses(simulator, list(plans[0])):
        if not options.get("integrated") and (lacking := _without_noise(simulator, noise)):
            refusals += [lacking] * len(plans)
            continue
        for given in plans:
            try:
                return attempt(Conditioning(simulator, given, noise, **options))
            except Refusal as refusal:
                is_surplus = refusal.cause is Cause.REDUNDANT
                refusals.append(_without_noise(simulator, noise, not is_surplus) or refusal)
    raise refusals[len(plans) - 1]
