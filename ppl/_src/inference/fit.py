"""`fit`: maximum likelihood and posterior modes, with standard errors from the Hessian."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from ppl._src.inference.covariates import applied
from ppl._src.inference.failures import naming_failures
from ppl._src.inference.likelihood import likelihood_of, refuse_gaps
from ppl._src.inference.observations import missing
from ppl._src.inference.optimise import Descent, as_parameters, decaying_adam, descend, lbfgs, skipped_steps
from ppl._src.inference.running import as_key, compiled_quickly, require_count, warn
from ppl._src.inference.starting import FLOAT64_ADVICE, starting_points
from ppl._src.inference.target import Weights, simulator_of, target_of

Function = Callable[..., Any]

MAX_HESSIAN = 2000  # parameters; beyond this there are no standard errors
_NEWTON_STEPS = 8
_CLOSE = 0.05  # standard errors from the optimum


class Fit(NamedTuple):
    """An optimum. `values` and `standard_errors` are by name, or have the structure of `params`."""

    values: Any
    standard_errors: Any  # None with minibatches or over 2000 parameters; NaN if the optimum is not strict
    log_density: float  # the objective at the optimum; with minibatches, its mean for a row of late batches
    losses: np.ndarray  # the negative objective at each step


class _Optimum(NamedTuple):
    position: np.ndarray
    value: float
    factor: np.ndarray | None  # of the covariance, which is `factor @ factor.T`
    complaints: list[str]


def _polished(loss: Function, descent: Descent) -> _Optimum:
    """Newton's steps finish what L-BFGS leaves in a badly scaled problem, and measure what is left."""
    x = np.asarray(descent.params)
    if x.size > MAX_HESSIAN:
        return _Optimum(x, float(descent.losses[-1]), None, [])
    value_and_grad = jax.value_and_grad(loss)
    try:
        expansion = compiled_quickly(lambda x: (*value_and_grad(x), jax.hessian(loss)(x)), x)
    except TypeError:  # a `custom_vjp`, as in an ODE solver, has no forward mode
        expansion = compiled_quickly(lambda x: (*value_and_grad(x), jax.jacrev(jax.grad(loss))(x)), x)
    advice = f" {FLOAT64_ADVICE}" if x.dtype == np.float32 else ""
    found = None
    for _ in range(_NEWTON_STEPS):
        value, gradient, hessian = (np.asarray(array, float) for array in expansion(x))
        factor = _covariance_factor(hessian, float(np.finfo(x.dtype).eps))
        if found and (factor is None or not value <= found.value):
            break
        if factor is None:
            message = (
                "The Hessian is not positive definite at the end, so there are no standard errors. A"
                " parameter may be unidentified or on a boundary: try a prior, or another start."
            )
            return _Optimum(x, float(value), np.full_like(hessian, np.nan), [message + advice])
        distance = float(np.linalg.norm(gradient @ factor))
        message = f"The fit stopped {distance:.2g} standard errors from an optimum. Try more `num_steps`."
        found = _Optimum(x, float(value), factor, [message + advice] if distance > _CLOSE else [])
        x = (x - factor @ (gradient @ factor)).astype(x.dtype)
    assert found is not None
    if not found.complaints and not _is_bowl(loss, found):
        message = (
            "The optimum lies on a boundary of the parameters' support, so there are no standard errors."
        )
        return found._replace(factor=np.full_like(hessian, np.nan), complaints=[message])
    return found


def _is_bowl(loss: Function, optimum: _Optimum) -> bool:
    """Whether the loss is near enough to quadratic around the optimum.

    A tenth of a standard error should cost 0.005. Near a boundary, where the Hessian fades, far more.
    """
    x, steps = optimum.position, 0.1 * np.transpose(optimum.factor)  # type: ignore[arg-type]
    value_at = compiled_quickly(loss, x)
    return all(float(value_at((x + step).astype(x.dtype))) < optimum.value + 1 for step in (*steps, *-steps))


def _covariance_factor(hessian: np.ndarray, eps: float) -> np.ndarray | None:
    """A square root of the inverse Hessian.

    It is None unless the Hessian is positive definite beyond rounding, whatever the parameters' scales.
    """
    if not np.isfinite(hessian).all() or (np.diag(hessian) <= 0).any():
        return None
    scales = np.diag(hessian) ** -0.5
    eigenvalues, vectors = np.linalg.eigh(hessian * np.outer(scales, scales))
    return (
        scales[:, None] * vectors / np.sqrt(eigenvalues) if eigenvalues[0] > 16 * eps * len(scales) else None
    )


def _minimised(loss: Function, start: Any, optimizer: Any, key: Any, steps: int, progress: bool) -> Descent:
    if optimizer is None:
        return lbfgs(loss, start, steps)
    return descend(lambda x, *_: jax.value_and_grad(loss)(x), start, optimizer, key, steps, progress)


def fit(
    model: Function,
    key: Any,
    *args: Any,
    observed: Any,
    prior: bool = True,
    centre: str | Iterable[str] = (),
    init: Any = None,
    params: Any = None,
    batch_size: int | None = None,
    optimizer: Any = None,
    num_steps: int = 2000,
    progress: bool = True,
) -> Fit:
    """Maximises the posterior density, or the likelihood.

    By default the unknowns are the latent draws of `model(key, *args)`. With `params`, they are that pytree
    instead: the model is `model(key, params, *args)`, and the observed values must reveal all its draws.

    Args:
      model: a simulator.
      key: a PRNG key, for the starting point and the minibatches.
      *args: the model's other arguments.
      observed: data by name.
      prior: if false, gives maximum likelihood: the latent draws supply only their supports.
      centre: names whose own density is maximised, in place of that of the draws they are made from.
      init: starting values for some names.
      params: starting values of the parameters to fit by maximum likelihood.
      batch_size: rows for each step; needs `params`. The model then simulates one row, and the observed
        values and array arguments have a leading axis of rows.
      optimizer: one of optax's. By default L-BFGS, or with minibatches Adam at a rate that decays from 0.003.
      num_steps: the number of steps; for L-BFGS, the most.
      progress: whether to show a progress bar, for any optimizer but L-BFGS.
    """
    key = as_key(key, "fit")
    require_count("num_steps", num_steps)
    named: Function
    if params is None:
        if batch_size is not None:
            raise ValueError(
                "`batch_size` needs `params`, and a model of one row: `model(key, params, *args)`."
            )
        if centre and not prior:
            raise ValueError("`centre` only changes the prior's density, so it has no use with prior=False.")
        given = applied(model, args, observed, "fit")
        target = target_of(given, simulator_of(given), observed, centre, Weights(prior, False))
        for name, value in target.observed.items():
            refuse_gaps(name, missing(value) & target.conditioning.given[name])
        with naming_failures(program := target.simulator.program):
            (start,), _, _ = starting_points(target, key, 1, init)
        loss, named = lambda x: -target.log_density(x), target.settled
    else:
        if centre or init is not None:
            raise ValueError(
                "`centre` and `init` refer to latent draws, which a fit of `params` has none of."
            )
        params = as_parameters(params)
        if batch_size is not None:
            require_count("batch_size", batch_size)
        likelihood, data, arrays, program = likelihood_of(
            model, params, args, observed, batch_size is not None
        )
        if batch_size is not None:
            optimizer = decaying_adam(3e-3, num_steps) if optimizer is None else optimizer
            step = _on_a_batch(likelihood, batch_size)
            with naming_failures(program):
                params, losses = descend(step, params, optimizer, key, num_steps, progress, (data, arrays))
            warn(skipped_steps(losses, "Try a lower learning rate, or a model whose support is fixed."))
            return Fit(params, None, -float(np.nanmean(losses[-1 - num_steps // 20 :])), losses)
        start, named = ravel_pytree(params)
        loss = lambda x: -likelihood(named(x), data, arrays)
    with naming_failures(program):
        descent = _minimised(loss, np.asarray(start), optimizer, key, num_steps, progress)
        optimum = _polished(loss, descent)
    warn(optimum.complaints)
    return Fit(*_with_errors(named, optimum), -optimum.value, descent.losses)


def _on_a_batch(likelihood: Function, size: int) -> Function:
    def loss(params: Any, key: Any, rows: Any) -> jax.Array:
        count = len(jax.tree.leaves(rows)[0])
        if size < count:
            chosen = jax.random.randint(key, (size,), 0, count)
            rows = jax.tree.map(lambda array: array[chosen], rows)
        return -jax.vmap(likelihood, (None, 0, 0))(params, *rows).mean()

    return jax.value_and_grad(loss)


def _with_errors(named: Function, optimum: _Optimum) -> tuple[Any, Any]:
    """The values at the optimum, and their standard errors by the delta method."""
    x, factor = optimum.position, optimum.factor
    if factor is None:
        return named(x), None

    def floating(x: Any) -> Any:
        return jax.tree.map(lambda value: value.astype(jnp.result_type(value, 1.0)), named(x))

    def errors(slopes: Any) -> Any:
        return jax.tree.map(lambda s: jnp.linalg.norm(s @ factor.astype(s.dtype), axis=-1), slopes)

    try:
        return compiled_quickly(lambda x: (named(x), errors(jax.jacfwd(floating)(x))), x)(x)
    except TypeError:  # a `custom_vjp` again
        return compiled_quickly(lambda x: (named(x), errors(jax.jacrev(floating)(x))), x)(x)
