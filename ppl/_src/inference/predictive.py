"""`predictive`: running a simulator again, with what a posterior or the data have settled held fixed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl._src.errors import NoDensityError, Refusal, refusing_with
from ppl._src.inference.conditioning import Conditioning, first_accepted, kept_where, partly
from ppl._src.inference.observations import missing, named_arrays, require_name, require_shape
from ppl._src.inference.results import DRAWS, Axes, as_result, group_of, groups_of, is_of_format_1
from ppl._src.inference.running import as_key, for_each_draw, require_count
from ppl._src.inference.simulator import Draw, Simulator
from ppl._src.inference.target import MISSING, simulator_of
from ppl._src.ir.source import location_of_definition
from ppl._src.ir.stage import numpy_promotion
from ppl._src.model.names import as_names, error_at

PRIOR_SAMPLES = 1000

Arrays = dict[str, np.ndarray]
Shape = tuple[int, ...]


def _fits_in(small: Shape, large: Shape) -> bool:
    return len(small) == len(large) and all(a <= b for a, b in zip(small, large))


def _padding(small: Shape, large: Shape) -> list[tuple[int, int]]:
    return [(0, b - a) for a, b in zip(small, large)]


def _extended(name: str, value: np.ndarray, shape: Shape) -> np.ndarray:
    """The start of a series, with the rest marked as missing."""
    if value.shape == shape or not _fits_in(value.shape, shape):
        require_shape(name, value, shape)
        return value
    return np.pad(value.astype(float), _padding(value.shape, shape), constant_values=np.nan)


def _kept(simulator: Simulator, stored: Arrays, redraw: list[str], may_grow: bool) -> dict[Draw, str]:
    """The draws that the posterior holds, and their labels."""
    labels, owners = simulator.labels, simulator.owners
    for label in stored.keys() - labels.values() - simulator.names.keys():
        owner, law, *_ = [*label.split("~"), ""]
        sources = simulator.sources[simulator.names[owner]] if owner in simulator.names else ()
        if owner not in redraw and any(d.mark.name == law and labels[d] not in stored for d in sources):
            raise ValueError(
                f"This model makes or names the draws behind {owner!r} otherwise than the fitted one did."
                " Fit and predict with models that name the same values."
            )
    if stored and stored.keys().isdisjoint([*labels.values(), *simulator.names]):
        raise ValueError(f"The model has none of the posterior's draws, which are {list(stored)}.")
    kept = {draw: label for draw, label in labels.items() if label in stored and owners[draw] not in redraw}
    for draw, label in kept.items():
        shape = stored[label].shape[2:]
        if shape != draw.shape and not (may_grow and _fits_in(shape, draw.shape) and _is_causal(draw, shape)):
            raise error_at(
                f"The draw behind {owners[draw]!r} has shape {draw.shape}, but had shape {shape} in the fit.",
                draw.location,
                remedy=f"For new units pass redraw=[{owners[draw]!r}]; to continue a series pass `observed`.",
            )
    return kept


def _is_causal(draw: Draw, shape: Shape) -> bool:
    """Whether new elements can be drawn without regard to the kept ones: whole events only."""
    rank = draw.law.event_rank
    return not rank or shape[-rank:] == draw.shape[-rank:]


class _Forecast:
    """The observed values, completed by the posterior where the fit had to impute them."""

    def __init__(self, simulator: Simulator, observed: Arrays, posterior: Any) -> None:
        fitted, values = group_of(posterior, "observed_data"), group_of(posterior, "posterior")
        self.data = {name: _extended(name, x, simulator.type_of(name).shape) for name, x in observed.items()}
        self.known = {name: ~missing(value) for name, value in self.data.items()}
        self.imputed: Arrays = {}
        self.is_as_fitted = True
        self._places: dict[str, np.ndarray] = {}
        for name, value in self.data.items():
            old = fitted.get(name)
            corner = tuple(map(slice, () if old is None else old.shape))
            if (
                old is None
                or not _fits_in(old.shape, value.shape)
                or not np.array_equal(value[corner], old, True)
            ):
                self.is_as_fitted = False
                continue
            self.is_as_fitted &= bool(self.known[name].sum() == (~missing(old)).sum())
            if name + MISSING in values:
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


def _continuing(
    conditioning: Conditioning, kept: Mapping[Draw, str], grown: list[Draw], is_as_fitted: bool
) -> Callable[..., Any]:
    """`(key, feeds, given values)` -> every name, and whether the given values are possible."""
    simulator, latent = conditioning.simulator, conditioning.latent
    for draw in latent:
        if draw not in kept or (draw in grown and not is_as_fitted):
            raise error_at(
                f"The observed values depend on the draw behind {simulator.owners[draw]!r}, which has not"
                " been inferred from them.",
                draw.location,
                remedy="Pass the `posterior` that was fitted to these values.",
            )

    def simulate(key: Any, feeds: dict[Draw, Any], given: dict[str, Any]) -> tuple[Any, Any]:
        # The past does not read the padding of a latent series, so any possible value serves there.
        padded = {draw: (feeds[draw][0], None) for draw in latent}
        density = conditioning.density(padded, kept_where, given, weigh=False)
        with numpy_promotion():
            possible = jnp.isfinite(density.total())
        noise = conditioning.recovered(density, key)
        left_out = conditioning.undetermined(noise)
        for name in left_out.intersection(given):
            reason = f"the observed part of {name!r} does not reveal its noise, which the rest may depend on"
            raise Refusal(reason, *(draw.location for draw in conditioning.noise[name]))
        feeds = feeds | {draw: partly(draw, *found) for draw, found in noise.items()}
        run = simulator.run(key, feeds, kept_where, conditioning.amendments(given))
        return {
            name: run.values[var] for name, var in simulator.names.items() if name not in left_out
        }, possible

    return simulate


def predictive(
    model: Callable[..., Any],
    key: Any,
    *args: Any,
    posterior: Any = None,
    observed: Any = None,
    redraw: str | Iterable[str] = (),
    num_samples: int | None = None,
    dims: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
) -> Any:
    """Simulates every named value of `model(key, *args)`, and returns ArviZ's result.

    Without `posterior`, the values are in the group `prior_predictive`. With it, the result holds the
    posterior's groups and `posterior_predictive`. Factors are ignored.

    Args:
      model: the fitted simulator, or one that names the same values, such as an intervention on it.
      key: a PRNG key.
      *args: the model's other arguments, which may be new covariates or a longer horizon.
      posterior: a result of `nuts` or `vi`. Its underlying draws are kept, and all others are made afresh.
      observed: values to continue from. Each may be shorter than the model's, and the rest is forecast.
      redraw: names whose own draws are made afresh even so, such as the effects of new groups.
      num_samples: draws for each chain. By default 1000 from the prior, or one for each of the posterior's.
      dims: names for the axes of each variable.
      coords: labels for the entries of each axis.
    """
    key, simulator = (
        as_key(key, "predictive"),
        simulator_of(model, args, "predictive", not is_of_format_1(posterior)),
    )
    axes, stored = Axes(simulator, dims, coords), group_of(posterior, DRAWS)
    if posterior is not None and not stored:
        raise TypeError(
            f"Expected `posterior` to be an ArviZ result of ppl.infer.nuts or vi, with its group {DRAWS!r},"
            f" but got {type(posterior).__name__}."
        )
    chains, available = next(iter(stored.values())).shape[:2] if stored else (1, PRIOR_SAMPLES)
    count = available if num_samples is None else num_samples
    require_count("num_samples", count)
    fresh = [name.replace("/", ".") for name in as_names(redraw)]
    for name in fresh:
        require_name(name, simulator.names)
    forecast = _Forecast(simulator, named_arrays(observed, simulator.names, "observed"), posterior)
    kept = _kept(simulator, stored, fresh, may_grow=bool(forecast.data))
    grown = [draw for draw, label in kept.items() if stored[label].shape[2:] != draw.shape]
    held = [name for name in simulator.names if name in stored and name not in (*fresh, *forecast.data)]
    held = [name for name in held if simulator.sources[simulator.names[name]]]  # else it was intervened on
    for name in held:
        require_shape(name, stored[name][0, 0], simulator.type_of(name).shape, "fitted")
    rows = np.arange(count) * available // count
    arrays = jax.tree.map(lambda array: array[:, rows], (stored, forecast.imputed))

    def feeds_of(draws: Mapping[str, Any]) -> dict[Draw, Any]:
        feeds: dict[Draw, Any] = {}
        for draw, label in kept.items():
            value, padding = draws[label], _padding(draws[label].shape, draw.shape)
            feeds[draw] = (value, None)
            if draw in grown:
                feeds[draw] = jnp.pad(value, padding, "edge"), np.pad(np.ones(value.shape, bool), padding)
        return feeds

    def afresh(key: Any, row: Any) -> tuple[dict[str, Any], Any]:
        amendments = {name: lambda made, name=name: row[0][name].astype(made.dtype) for name in held}
        run = simulator.run(key, feeds_of(row[0]), kept_where, amendments)
        return {name: run.values[var] for name, var in simulator.names.items()}, True

    def continued(conditioning: Conditioning) -> tuple[Arrays, np.ndarray]:
        simulate = _continuing(conditioning, kept, grown, forecast.is_as_fitted)
        given = lambda row: forecast.values(row[1]) | {name: row[0][name] for name in held}
        return for_each_draw(lambda key, row: simulate(key, feeds_of(row[0]), given(row)), key, shape, arrays)

    shape = (chains, count)
    with refusing_with(NoDensityError, location_of_definition(model)), jax.disable_jit(False):
        if forecast.data:
            known = forecast.known | {name: np.ones(simulator.type_of(name).shape, bool) for name in held}
            values, possible = first_accepted(simulator, [known], continued, sums_labels=False)
        else:
            values, possible = for_each_draw(afresh, key, shape, arrays)
    if not possible.all():
        raise ValueError(
            f"The observed values of {list(forecast.data)} are outside the model's support in"
            f" {(~possible).sum()} of {possible.size} draws, so they cannot be continued."
        )
    dataset = axes.dataset({name: values[name] for name in simulator.names if name in values})
    if posterior is None:
        return as_result({"prior_predictive": dataset})
    return as_result(groups_of(posterior) | {"posterior_predictive": dataset})
