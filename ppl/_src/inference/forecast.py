"""Continuing observed series, from the draws and the noise that their past has settled."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ppl._src.density.simulator import Draw, Simulator
from ppl._src.errors import Refusal
from ppl._src.inference.conditioning import Conditioning, kept_where, partly
from ppl._src.inference.observations import missing, require_shape
from ppl._src.inference.results import group_of
from ppl._src.inference.running import warn
from ppl._src.inference.target import MISSING
from ppl._src.ir.graph import Graph
from ppl._src.ir.stage import numpy_promotion
from ppl._src.model.names import error_at

_SLACK = 1e-3  # for rounding, in comparing the fit's past with the longer model's

Arrays = dict[str, np.ndarray]
Shape = tuple[int, ...]


def fits_in(small: Shape, large: Shape) -> bool:
    return len(small) == len(large) and all(a <= b for a, b in zip(small, large))


def padding(small: Shape, large: Shape) -> list[tuple[int, int]]:
    return [(0, b - a) for a, b in zip(small, large)]


def _extended(name: str, value: np.ndarray, shape: Shape) -> np.ndarray:
    """The start of a series, with the rest marked as missing."""
    if value.shape == shape or not fits_in(value.shape, shape):
        require_shape(name, value, shape)
        return value
    return np.pad(value.astype(float), padding(value.shape, shape), constant_values=np.nan)


class Forecast:
    """The observed values, completed by the posterior where the fit had to impute them."""

    def __init__(self, simulator: Simulator, observed: Arrays, posterior: Any) -> None:
        fitted, values = group_of(posterior, "observed_data"), group_of(posterior, "posterior")
        self.data = {name: _extended(name, x, simulator.type_of(name).shape) for name, x in observed.items()}
        self.known = {name: ~missing(value) for name, value in self.data.items()}
        self.imputed: Arrays = {}
        self.is_as_fitted, self.is_longer, self.has_imputed_counts = True, False, False
        self._places: dict[str, np.ndarray] = {}
        self._posterior, self._simulator = posterior, simulator
        for name, value in self.data.items():
            old = fitted.get(name)
            corner = tuple(map(slice, () if old is None else old.shape))
            if (
                old is None
                or not fits_in(old.shape, value.shape)
                or not np.array_equal(value[corner], old, True)
            ):
                self.is_as_fitted = False
                continue
            self.is_as_fitted &= bool(self.known[name].sum() == (~missing(old)).sum())
            self.is_longer |= old.shape != value.shape
            if name + MISSING in values and np.isfinite(values[name + MISSING]).all():
                self.has_imputed_counts |= bool((values[name + MISSING].astype(float) % 1 == 0).all())
                self.imputed[name] = values[name + MISSING]
                self._places[name] = np.ravel_multi_index(np.nonzero(missing(old)), value.shape)
                self.known[name].flat[self._places[name]] = True

    def values(self, imputed: Mapping[str, Any]) -> dict[str, Any]:
        values: dict[str, Any] = {
            name: np.nan_to_num(x, posinf=np.inf, neginf=-np.inf) for name, x in self.data.items()
        }
        for name, places in self._places.items():
            flat = jnp.ravel(values[name])
            values[name] = flat.at[places].set(imputed[name].astype(flat.dtype)).reshape(values[name].shape)
        return values

    def require_same_past(self, run: Arrays, terms: Arrays, rows: np.ndarray, grown: Sequence[Draw]) -> None:
        """Refuses a longer program in which the kept draws mean something else than they did in the fit.

        The evidence is the log likelihood of the fitted data, in `terms`; or else the names behind them.
        """
        simulator, fitted = self._simulator, group_of(self._posterior, "observed_data")
        stored = group_of(self._posterior, "log_likelihood")
        changed, is_checked = list[str](), False
        for name in terms.keys() & stored.keys():
            shape = fitted[name].shape
            present = np.pad(~missing(fitted[name]), padding(shape, self.data[name].shape))[self.known[name]]
            now, then = (x.reshape(*x.shape[:2], -1) for x in (terms[name], stored[name][:, rows]))
            gap = np.abs(now[..., present].sum(-1) - then.sum(-1)) - _SLACK * (50 + np.abs(then).sum(-1))
            changed, is_checked = changed + [name] * bool(np.median(gap) > 0), True
        behind = {
            v
            for e in Graph(simulator.program).ancestry(map(simulator.names.get, self.data))
            for v in e.outvars
        }
        for name, then in {} if is_checked else group_of(self._posterior, "posterior").items():
            if (
                simulator.names.get(name) in behind
                and name in run
                and fits_in(then.shape[2:], run[name].shape[2:])
            ):
                then = then[:, rows].astype(float)
                now = run[name][tuple(map(slice, then.shape))]
                is_same = np.allclose(now, then, _SLACK, _SLACK * np.nanstd(then), equal_nan=True)
                changed += [name] * (not is_same)
                is_checked |= not simulator.sources[simulator.names[name]].isdisjoint(grown)
        places = [draw.location for draw in grown]
        if changed:
            raise error_at(
                f"The longer model does not reproduce the fitted past of {changed[0]!r}.",
                *places,
                remedy="A longer horizon must only add to the end of each draw and each covariate. Draw"
                " noise in the series' own shape, with no `reshape`, and do not rescale time by its length.",
            )
        if not is_checked and any(not draw.lengths for draw in grown):
            warn(["The forecast could not be checked against the fitted past. Name the hidden series."], 5)


def continuing(
    conditioning: Conditioning, kept: Mapping[Draw, str], grown: list[Draw], is_as_fitted: bool, scores: bool
) -> Callable[..., Any]:
    """`(key, feeds, given values)` -> every name, whether the given values are possible, and their terms."""
    simulator, latent = conditioning.simulator, conditioning.latent
    for draw in latent:
        if draw not in kept or (draw in grown and not is_as_fitted):
            raise error_at(
                f"The observed values depend on the draw behind {simulator.owners[draw]!r}, which has not"
                " been inferred from them.",
                draw.location,
                remedy="Pass the `posterior` that was fitted to these values.",
            )

    def simulate(key: Any, feeds: dict[Draw, Any], given: dict[str, Any]) -> tuple[Any, ...]:
        # The past does not read the padding of a latent series, so any possible value serves there.
        padded = {draw: (feeds[draw][0], None) for draw in latent}
        density = conditioning.density(padded, kept_where, given, weigh=False)
        with numpy_promotion():
            possible = jnp.isfinite(density.total())
            terms = dict(zip(conditioning.given, density.per_element())) if scores else {}
        noise = conditioning.recovered(density, key)
        left_out = conditioning.undetermined(noise)
        for name in left_out.intersection(given):
            reason = f"the observed part of {name!r} does not reveal its noise, which the rest may depend on"
            raise Refusal(reason, *(draw.location for draw in conditioning.noise[name]))
        feeds = feeds | {draw: partly(draw, *found) for draw, found in noise.items()}
        run = simulator.run(key, feeds, kept_where, conditioning.amendments(given))
        return (
            {name: run.values[var] for name, var in simulator.names.items() if name not in left_out},
            possible,
            terms,
        )

    return simulate
