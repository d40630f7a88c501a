"""`fit`: maximum likelihood and posterior modes, with hidden draws integrated out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from ppl._src.density.integrate.numerical.integral import EXACT, Method
from ppl._src.errors import NoDensityError
from ppl._src.inference.compiling import compiled_quickly
from ppl._src.inference.conditioning import Conditioning
from ppl._src.inference.covariates import Applied, applied
from ppl._src.inference.effects import Effects
from ppl._src.inference.estimates import flat_floats, labels_of, shaped_like
from ppl._src.inference.failures import naming_failures
from ppl._src.inference.fitted import Fit, Study, report_of
from ppl._src.inference.likelihood import likelihood_of, position_of
from ppl._src.inference.observations import missing
from ppl._src.inference.optimise import as_parameters, decaying_adam, descend
from ppl._src.inference.optimum import Loss, Objective, Optimum, optimised, polished
from ppl._src.inference.predictive import predictive
from ppl._src.inference.reporting import at_optimum, reported, reported_by_batches
from ppl._src.inference.results import group_of, posterior_at
from ppl._src.inference.running import as_key, require_count, warn
from ppl._src.inference.spreads import maximised_effects
from ppl._src.inference.starting import starting_points
from ppl._src.inference.tables import layouts_of
from ppl._src.inference.target import Target, Weights, simulator_of, target_of
from ppl._src.laws.continuous import FLAT
from ppl._src.model.names import as_names

Function = Callable[..., Any]


def fit(
    model: Function,
    key: Any,
    *args: Any,
    observed: Any,
    prior: bool = True,
    centre: str | Iterable[str] = (),
    init: Any = None,
    params: Any = None,
    integrate: str | None = None,
    effects: str | Iterable[str] = (),
    batch_size: int | None = None,
    optimizer: Any = None,
    num_steps: int = 2000,
    progress: bool = True,
) -> Fit:
    """Maximises the posterior density, or the likelihood.

    By default the unknowns are the latent draws of `model(key, *args)`. With `params`, they are that pytree
    instead: the model is `model(key, params, *args)`, and all its hidden draws are integrated out.

    Args:
      model: a simulator.
      key: a PRNG key, for the starting point and the minibatches.
      *args: the model's other arguments.
      observed: data by name.
      prior: if false, gives maximum likelihood: the latent draws supply only their supports.
      centre: names whose own density is maximised, in place of that of the draws they are made from.
      init: starting values for some names.
      params: starting values of the parameters to fit by maximum likelihood.
      integrate: for draws that have no closed form, "quadrature", which is the default, or "laplace".
      effects: without `params`, the names whose draws are integrated out. Flat coefficients among them give
        REML.
      batch_size: rows for each step; needs `params`. The model then simulates one row, and the observed
        values and array arguments have a leading axis of rows.
      optimizer: one of optax's. By default L-BFGS, or with minibatches Adam at a rate that decays from 0.003.
      num_steps: the number of steps; for L-BFGS, the most.
      progress: whether to show a progress bar, for any optimizer but L-BFGS.
    """
    key = as_key(key, "fit")
    require_count("num_steps", num_steps)
    method, effects = Method.at_least_quadrature(integrate), as_names(effects)
    search = functools.partial(_searched, optimizer, key, num_steps, progress)
    if params is None:
        if batch_size is not None:
            raise ValueError(
                "`batch_size` needs `params`, and a model of one row: `model(key, params, *args)`."
            )
        if centre and not prior:
            raise ValueError("`centre` only changes the prior's density, so it has no use with prior=False.")
        given = applied(model, args, observed, "fit")
        target = _target(given, observed, centre, prior, method, effects, bool(integrate or effects))
        found = _of_draws(model, args, target, key, init, prior, search)
    elif centre or init is not None or effects:
        raise ValueError(
            "`centre`, `init` and `effects` refer to latent draws, which a fit of `params` has none of."
        )
    elif batch_size is None:
        found = _of_params(model, args, params, observed, method, search)
    else:
        require_count("batch_size", batch_size)
        likelihood = likelihood_of(model, start := as_parameters(params), args, observed, method, by_row=True)
        optimizer = decaying_adam(3e-3, num_steps) if optimizer is None else optimizer
        with naming_failures(likelihood.program):
            step, rows = _on_a_batch(likelihood.score, batch_size), (likelihood.data, likelihood.arrays)
            descent = descend(step, start, optimizer, key, num_steps, progress, rows)
        found = reported_by_batches(descent, labels_of(params, "params"), likelihood, args)
    warn(list(report_of(found).notes))
    return found


def _searched(
    optimizer: Any, key: Any, steps: int, progress: bool, objective: Objective, start: np.ndarray
) -> tuple[Optimum, Any]:
    if optimizer is None:
        return optimised(objective, start, steps)
    step = lambda x, _, data: jax.value_and_grad(objective.loss.function)(x, data)
    x, losses = descend(step, start, optimizer, key, steps, progress, objective.data)
    return polished(objective, np.asarray(x)), losses


def _target(
    model: Applied,
    observed: Any,
    centre: Any,
    prior: bool,
    method: Method,
    effects: Sequence[str],
    is_asked: bool,
) -> Target:
    """Unless integration is asked for, it is the last resort: for a hidden count, or for a gap."""
    make = functools.partial(target_of, model, simulator_of(model), observed, centre, Weights(prior, False))
    integrating = functools.partial(make, method=method, effects=effects, moves_gaps=False)
    if is_asked:
        return integrating()
    try:
        target = make()
    except NoDensityError as error:
        try:
            return integrating()
        except NoDensityError:
            raise error from error.__cause__
    has_gaps = any(
        (missing(value) & target.conditioning.given[name]).any() for name, value in target.observed.items()
    )
    return integrating() if has_gaps else target


def _of_params(
    model: Function, args: Sequence[Any], params: Any, observed: Any, method: Method, search: Function
) -> Fit:
    start = as_parameters(params)
    likelihood = likelihood_of(model, start, args, observed, method, by_row=False)
    assert likelihood.loss
    objective = Objective(
        likelihood.loss, jax.device_put(likelihood.data, may_alias=False), likelihood.method == EXACT
    )
    with naming_failures(likelihood.program):
        optimum, losses = search(objective, position_of(start))
    values = jax.device_put(shaped_like(start, optimum.position))
    estimates = at_optimum(optimum).through(values, labels_of(params, "params"), None)

    def effects() -> Effects:
        simulator = simulator_of(lambda key: likelihood.model(key, values))
        given = {name: ~missing(value) for name, value in likelihood.observed.items()}
        return Effects(Conditioning(simulator, given, {}), {}, None, likelihood.observed)

    study = Study(
        objective, optimum, functools.partial(shaped_like, start), effects, _simulating(model, args)
    )
    facts: dict[str, Any] = {
        "method": likelihood.method,
        "observed": likelihood.observed,
        "layouts": layouts_of(args),
    }
    return reported(
        study,
        losses,
        estimates,
        np.arange(optimum.position.size),
        is_likelihood=True,
        has_params=True,
        **facts,
    )


def _of_draws(
    model: Function, args: Sequence[Any], target: Target, key: Any, init: Any, prior: bool, search: Function
) -> Fit:
    simulator = target.simulator
    with naming_failures(simulator.program):
        loss = Loss(lambda x, _: -target.log_density(x), np.zeros(target.size, target.dtype), ())
        evaluate = lambda x: tuple(-np.asarray(a) for a in loss.value_and_grad(x, ()))
        (start,), _, _ = starting_points(target, key, 1, init, evaluate)
        optimum, losses = search(objective := Objective(loss, (), target.method == EXACT), start)
        position = optimum.position.astype(target.dtype)
        values, slopes = _with_slopes(target.settled, position, optimum.factor is not None)
    estimates = at_optimum(optimum).through(values, labels_of(values, ""), slopes)
    effects, draws = Effects((target.filled or target).conditioning, *target.assumed(position)), {}
    if effects.flat and target.conditioning.integrated:
        names = sorted(effects.names_of(effects.flat))
        moments = effects.moments([*names, *effects.flat])
        modes = jax.device_put(moments.cut(moments.modes))
        named, draws = dict(zip(names, modes)), dict(zip(effects.flat, modes[len(names) :]))
        estimates = estimates.joined(named, moments.factor()[: sum(x.size for x in named.values())])
    owners = {*target.centred, *(simulator.owners[draw] for draw in (*target.latent, *draws))}
    shown = owners if not owners.isdisjoint(estimates.values) else estimates.values
    rows = np.flatnonzero(
        [name in shown for name in sorted(estimates.values) for _ in range(estimates.values[name].size)]
    )
    as_posterior = functools.partial(posterior_at, target, position, draws, args)
    return reported(
        Study(objective, optimum, target.settled, lambda: effects, _simulating(model, args), as_posterior),
        losses,
        estimates,
        rows,
        maximised_effects(simulator, target.latent, target.observed),
        restricted=sum(x.size for x in draws.values()),
        is_likelihood=not prior or all(draw.law is FLAT for draw in target.latent),
        has_params=False,
        method=target.method,
        observed=target.observed,
        layouts={},
    )


def _with_slopes(named: Function, x: np.ndarray, are_wanted: bool) -> tuple[Any, np.ndarray]:
    """The values at a position, and their Jacobian. If that is not wanted, a stand-in that takes no room."""
    if not are_wanted:
        values = compiled_quickly(named, x)(x)
        return values, np.broadcast_to(1.0, (sum(value.size for value in values.values()), x.size))
    both = lambda mode: compiled_quickly(lambda x: (named(x), mode(lambda x: flat_floats(named(x)))(x)), x)(x)
    try:
        values, slopes = both(jax.jacfwd)
    except TypeError:  # a `custom_vjp` has no forward mode
        values, slopes = both(jax.jacrev)
    return values, np.asarray(slopes, float)


def _simulating(model: Function, args: Sequence[Any]) -> Function:
    return lambda fit, key, count: group_of(
        predictive(model, key, *args, posterior=fit, num_samples=count), "posterior_predictive"
    )


def _on_a_batch(likelihood: Function, size: int) -> Function:
    def loss(params: Any, key: Any, rows: Any) -> jax.Array:
        count = len(jax.tree.leaves(rows)[0])
        if size < count:
            chosen = jax.random.randint(key, (size,), 0, count)
            rows = jax.tree.map(lambda array: array[chosen], rows)
        return -jax.vmap(likelihood, (None, 0, 0))(params, *rows).mean()

    return jax.value_and_grad(loss)
