"""What a fit integrated out, as the data see it: the mode, the spread about it, and how Gaussian it is.

To see a value v, the joint log density is tilted by `a v - b (v - mode)^2 / 2`. The slope of its peak in a is
then v at the mode, and that of its Hessian's log-determinant in b is the variance of v.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl._src.density.integrate.numerical.integral import LAPLACE, Method
from ppl._src.density.integrate.numerical.laplace import Laplace
from ppl._src.density.noise import guess_noise
from ppl._src.density.simulator import Draw, Placer, Run
from ppl._src.errors import NoDensityError, refusing_with
from ppl._src.inference.compiling import compiled, compiled_quickly
from ppl._src.inference.conditioning import Conditioning
from ppl._src.ir.primitives import is_float
from ppl._src.ir.stage import numpy_promotion
from ppl._src.laws.continuous import FLAT, NORMAL

Seen = str | Draw  # a name, or the value of a draw


@dataclasses.dataclass(frozen=True)
class Effects:
    """A model at its fitted parameters, which are the `feeds`, given its observed `values`."""

    conditioning: Conditioning
    feeds: Mapping[Draw, Any]
    place: Placer | None
    values: Mapping[str, Any]

    @functools.cached_property
    def hidden(self) -> list[Draw]:
        """The continuous draws behind the data that are neither parameters nor noise."""
        simulator, given = self.conditioning.simulator, self.conditioning.given
        behind = frozenset().union(*(simulator.sources[simulator.names[name]] for name in given))
        behind = behind.difference(
            self.feeds, *(guess.draws for guess in guess_noise(simulator, given, (), True).values())
        )
        return [draw for draw in simulator.draws if draw in behind and not draw.law.discrete]

    def names_of(self, draws: Sequence[Draw]) -> list[str]:
        """The names in which these draws first show, if the data leave nothing else in them unknown."""
        simulator, given = self.conditioning.simulator, self.conditioning.given
        sources, owners = simulator.sources_besides(given), {simulator.owners[draw] for draw in draws}
        is_settled = lambda var: is_float(var.aval) and sources[var] <= {*self.feeds, *self.hidden}
        return [
            name
            for name, var in simulator.names.items()
            if name in owners and name not in given and is_settled(var)
        ]

    @property
    def flat(self) -> list[Draw]:
        return [draw for draw in self.hidden if draw.law is FLAT]

    def by_default(self) -> list[Seen]:
        """The named effects; or else the hidden normals themselves."""
        return [*(self.names_of(self.hidden) or (draw for draw in self.hidden if draw.law is NORMAL))]

    def _plan(
        self, kept: Sequence[Draw] = (), tilt: Callable[[Run], Sequence[Any]] = lambda _: ()
    ) -> Laplace:
        conditioning = dataclasses.replace(self.conditioning, method=Method(LAPLACE))
        with refusing_with(NoDensityError, None), numpy_promotion():
            plan = getattr(
                conditioning.density(self.feeds, self.place, self.values, kept=kept, tilt=tilt), "plan", None
            )
        if not isinstance(plan, Laplace):
            raise ValueError("The fit has no hidden continuous draws that its data leave unknown.")
        return plan

    def moments(self, wanted: Sequence[Seen]) -> Moments:
        simulator = self.conditioning.simulator
        shapes = [each.shape if isinstance(each, Draw) else simulator.type_of(each).shape for each in wanted]
        edges = np.cumsum([0, *map(math.prod, shapes)])
        cut = lambda flat: [
            flat[a:b].reshape(shape + flat.shape[1:]) for a, b, shape in zip(edges, edges[1:], shapes)
        ]

        def peak(linear: Any, square: Any, centre: Any) -> Any:
            def tilt(run: Run) -> list[Any]:
                values = (
                    run.reports[x] if isinstance(x, Draw) else run.values[simulator.names[x]] for x in wanted
                )
                return [
                    a * v - b * (v - c) ** 2 / 2
                    for v, a, b, c in zip(values, *map(cut, (linear, square, centre)))
                ]

            with numpy_promotion():
                _, terms, factor, fault = self._plan([x for x in wanted if isinstance(x, Draw)], tilt).peak
                halves = factor.half_log_determinants()
                return (1 + 0 * fault) * jnp.stack([sum(map(jnp.sum, terms)), 2 * sum(map(jnp.sum, halves))])

        def slopes(linear: Any, centre: Any) -> tuple[Any, Any]:
            by_linear, by_square = jax.jacrev(peak, (0, 1))(linear, 0 * linear, centre)
            return by_linear[0], by_square[1]

        zeros = np.zeros(edges[-1], jnp.result_type(float))
        at = compiled_quickly(slopes, zeros, zeros)
        modes = np.asarray(at(zeros, zeros)[0])
        return Moments(
            modes,
            np.sqrt(np.asarray(at(zeros, modes)[1])),
            cut,
            lambda a: np.asarray(at(a.astype(zeros.dtype), modes)[0]),
        )

    def laplace_error(self, key: Any, count: int) -> dict[str, float]:
        """By importance sampling from Laplace's Gaussian, in mirrored pairs, and block by block."""

        def log_weights(keys: Any) -> Any:
            plan = self._plan()
            with numpy_promotion():
                plan.peak  # noqa: B018  (it is found once, outside the loop)
                return jax.lax.map(plan.log_weights, keys)

        keys = jax.random.split(key, max(count // 2, 2))
        logs = np.asarray(compiled(log_weights, keys)(keys), float)
        weights = np.exp(logs - (top := logs.max((0, 1))))
        pairs = weights.mean(1)
        return {
            "correction": float((top + np.log(pairs.mean(0))).sum()),
            "std_error": float(np.sqrt((pairs.var(0, ddof=1) / pairs.mean(0) ** 2).sum() / len(pairs))),
            "effective_samples": float((weights.sum((0, 1)) ** 2 / np.square(weights).sum((0, 1))).min()),
        }


@dataclasses.dataclass(frozen=True)
class Moments:
    """Flat vectors, which `cut` makes into the wanted arrays. `tilted(a)` gives the modes under a tilt."""

    modes: np.ndarray
    spreads: np.ndarray
    cut: Callable[[np.ndarray], list[np.ndarray]]
    tilted: Callable[[np.ndarray], np.ndarray]

    def factor(self) -> np.ndarray:
        """A square root of the covariance, which is the slope of the modes in the tilt."""
        factor = np.diag(np.nan_to_num(self.spreads.astype(float), nan=1))
        for least in (1e-6, 0):  # the second pass, along the axes of the first, resolves strong correlations
            tilts = np.linalg.inv(factor)
            slopes = (
                np.array([self.tilted(0.3 * a) - self.tilted(-0.3 * a) for a in tilts], float) @ tilts.T / 0.6
            )
            eigenvalues, vectors = np.linalg.eigh(np.nan_to_num(slopes + slopes.T) / 2)
            factor = factor @ vectors * np.sqrt(eigenvalues.clip(least))
        return factor + 0 * self.spreads[:, None]
