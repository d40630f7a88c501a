"""`predictive`: running a simulator again, with what a posterior or the data have settled held fixed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl._src.density.simulator import Draw, Simulator
from ppl._src.errors import NoDensityError, refusing_with
from ppl._src.inference.checks import checking
from ppl._src.inference.conditioning import Conditioning, first_accepted, kept_where
from ppl._src.inference.covariates import Applied, applied, blanked
from ppl._src.inference.failures import naming_failures
from ppl._src.inference.fitted import Fit, report_of, study_of
from ppl._src.inference.forecast import Arrays, Forecast, Shape, continuing, fits_in, padding
from ppl._src.inference.identity import stored_labels
from ppl._src.inference.locality import IS_OWN, own_draws
from ppl._src.inference.observations import named_arrays, require_name, require_shape
from ppl._src.inference.results import DRAWS, DROPS_ROWS, Axes, as_result, group_of, groups_of, is_of_format_1
from ppl._src.inference.running import as_key, for_each_draw, require_count
from ppl._src.inference.tables import as_fitted
from ppl._src.inference.target import simulator_of
from ppl._src.ir.source import location_of_definition
from ppl._src.ir.stage import require_callable
from ppl._src.model.names import as_names, error_at

PRIOR_SAMPLES = 1000


def _noise(simulator: Simulator, observed: Arrays, stored: Mapping[Draw, Any]) -> set[Draw]:
    """The draws that serve one observation each, as they did in the fit, and show in no other name."""
    found: set[Draw] = set()
    for name in filter(simulator.names.__contains__, observed):
        # A group's effect looks like noise if one observation is predicted for each group.
        own = {
            d
            for d in own_draws(simulator, name) & stored.keys()
            if IS_OWN in stored[d].attrs or stored[d][0, 0].size >= observed[name].size
        }
        if simulator.type_of(name).size == 1:
            own = {draw for draw in stored if IS_OWN in stored[draw].attrs}
        sources = simulator.sources_besides([name])
        others = (var for other, var in (simulator.names | simulator.factors).items() if other != name)
        found |= own.difference(*map(sources.__getitem__, others))
    return found


def _kept(simulator: Simulator, posterior: Any, redraw: list[str], may_grow: bool) -> dict[Draw, str]:
    """The draws that the posterior holds and a prediction keeps, and their labels there."""
    stored, owners = group_of(posterior, DRAWS), simulator.owners
    labels = stored_labels(simulator, {label: getattr(posterior, DRAWS)[label].attrs for label in stored})
    arrays = {draw: getattr(posterior, DRAWS)[label] for draw, label in labels.items() if label in stored}
    noise = set() if may_grow else _noise(simulator, group_of(posterior, "observed_data"), arrays)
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
    kept = {draw: label for draw, label in kept.items() if draw not in noise}
    for draw, label in kept.items():
        shape = stored[label].shape[2:]
        if shape != draw.shape and not (may_grow and fits_in(shape, draw.shape) and _is_causal(draw, shape)):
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
        So is one that serves a single observation and shows in no other name. Or a `Fit`, whose values are
        taken as known; after a fit of `params`, the model takes those after its key.
      observed: values to continue from. Each may be shorter than the model's, and the rest is forecast.
      redraw: names whose own draws are made afresh even so, such as the effects of new groups.
      num_samples: draws for each chain. By default 1000 from the prior or a fit, or one for each of the
        posterior's.
      dims: names for the axes of each variable; by default the posterior's.
      coords: labels for the entries of each axis.
    """
    key = as_key(key, "predictive")
    report = report_of(posterior) if isinstance(posterior, Fit) else None
    if report:
        num_samples = PRIOR_SAMPLES if num_samples is None else num_samples
    if report and report.has_params:
        model, args, posterior = _at_params(model, posterior.values), as_fitted(args, report.layouts), None
    elif report:
        posterior = study_of(posterior).as_posterior()  # type: ignore[misc]
    stored = group_of(posterior, DRAWS)
    args = as_fitted(args, getattr(posterior, DRAWS).attrs) if stored else args
    given = applied(model, args, observed, "predictive")
    if posterior is not None and not stored:
        raise TypeError(
            f"Expected `posterior` to be an ArviZ result of ppl.infer.nuts or vi, with its group {DRAWS!r},"
            f" but got {type(posterior).__name__}."
        )
    chains, available = next(iter(stored.values())).shape[:2] if stored else (1, PRIOR_SAMPLES)
    count = available if num_samples is None else num_samples
    require_count("num_samples", count)
    fresh = [name.replace("/", ".") for name in as_names(redraw)]
    simulator = simulator_of(given, not is_of_format_1(posterior))
    axes, rows = Axes(simulator, dims, coords, posterior), np.arange(count) * available // count
    simulate = functools.partial(_simulated, key, (chains, count), rows, posterior, observed, fresh)
    values = simulate(given, simulator)
    if given.has_made_up_values or (
        given.has_gaps and stored and DROPS_ROWS in getattr(posterior, DRAWS).attrs
    ):
        values = blanked(
            values, simulate(given, simulator_of(given.filled, not is_of_format_1(posterior))), 2
        )
    dataset = axes.dataset({name: values[name] for name in simulator.names if name in values})
    if posterior is not None:
        sampled = getattr(posterior, DRAWS)
        dataset = dataset.assign_coords(chain=sampled.chain.values)
        dataset = dataset.assign_coords(draw=sampled.draw.values[rows]) if count <= available else dataset
    elif report:
        same = {
            name: x
            for name, x in report.observed.items()
            if name in values and values[name].shape[2:] == x.shape
        }
        posterior = as_result({"observed_data": axes.dataset(same, sampled=False)})
    else:
        return as_result({"prior_predictive": dataset})
    fitted = group_of(posterior, "observed_data")
    if fitted and all(name in values and values[name].shape[2:] == x.shape for name, x in fitted.items()):
        return checking(posterior, dataset, axes)
    return as_result(groups_of(posterior) | {"posterior_predictive": dataset})


def _at_params(model: Callable[..., Any], params: Any) -> Callable[..., Any]:
    require_callable(model, "infer.predictive")
    bound = lambda key, *args: model(key, params, *args)
    bound.__wrapped__ = model  # type: ignore[attr-defined]
    return bound


def _simulated(
    key: Any,
    shape: Shape,
    rows: np.ndarray,
    posterior: Any,
    observed: Any,
    fresh: list[str],
    model: Applied,
    simulator: Simulator,
) -> Arrays:
    """Every name, by chain and draw. `rows` are the posterior's draws that are used."""
    for name in fresh:
        require_name(name, simulator.names)
    stored = group_of(posterior, DRAWS)
    forecast = Forecast(simulator, named_arrays(observed, simulator.names, "observed"), posterior)
    kept = _kept(simulator, posterior, fresh, may_grow=bool(forecast.data))
    grown = [draw for draw, label in kept.items() if stored[label].shape[2:] != draw.shape]
    held = [name for name in simulator.names if name in stored and name not in (*fresh, *forecast.data)]
    held = [name for name in held if simulator.sources[simulator.names[name]]]  # else it was intervened on
    for name in held:
        require_shape(name, stored[name][0, 0], simulator.type_of(name).shape, "fitted")
    arrays = jax.tree.map(lambda array: array[:, rows], (stored, forecast.imputed))

    is_longer = bool(forecast.data) and forecast.is_as_fitted and forecast.is_longer
    # The fit's own terms are summed over what it integrated out, and a forecast's are given its draws.
    is_comparable = not held and not any(draw.is_label for draw in kept) and not forecast.has_imputed_counts

    def feeds_of(draws: Mapping[str, Any]) -> dict[Draw, Any]:
        feeds: dict[Draw, Any] = {}
        for draw, label in kept.items():
            value, widths = draws[label], padding(draws[label].shape, draw.shape)
            feeds[draw] = (value, None)
            if draw in grown:
                feeds[draw] = jnp.pad(value, widths, "edge"), np.pad(np.ones(value.shape, bool), widths)
        return feeds

    def afresh(key: Any, row: Any) -> tuple[Any, ...]:
        amendments = {name: lambda made, name=name: row[0][name].astype(made.dtype) for name in held}
        run = simulator.run(key, feeds_of(row[0]), kept_where, amendments)
        return {name: run.values[var] for name, var in simulator.names.items()}, True, {}

    def continued(conditioning: Conditioning) -> tuple[Arrays, np.ndarray, Arrays]:
        simulate = continuing(conditioning, kept, grown, forecast.is_as_fitted, is_longer and is_comparable)
        given = lambda row: forecast.values(row[1]) | {name: row[0][name] for name in held}
        return for_each_draw(lambda key, row: simulate(key, feeds_of(row[0]), given(row)), key, shape, arrays)

    with (
        refusing_with(NoDensityError, location_of_definition(model)),
        jax.disable_jit(False),
        naming_failures(simulator.program),
    ):
        if forecast.data:
            known = forecast.known | {name: np.ones(simulator.type_of(name).shape, bool) for name in held}
            values, possible, terms = first_accepted(simulator, [known], continued, sums_labels=False)
        else:
            values, possible, terms = for_each_draw(afresh, key, shape, arrays)
    if not possible.all():
        raise ValueError(
            f"The observed values of {list(forecast.data)} are outside the model's support in"
            f" {(~possible).sum()} of {possible.size} draws, so they cannot be continued."
        )
    if is_longer:
        forecast.require_same_past(values, terms, rows, grown)
    return values
