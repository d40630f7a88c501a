"""`vi`: the member of a family that is nearest to the posterior, by reparameterised gradients of the ELBO."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl._src.density.sampled import sample_and_log_prob
from ppl._src.density.simulator import Simulator
from ppl._src.inference.covariates import Applied, applied
from ppl._src.inference.extra import optional
from ppl._src.inference.failures import naming_failures
from ppl._src.inference.looped import Looped
from ppl._src.inference.naming import named_values
from ppl._src.inference.observations import require_name
from ppl._src.inference.optimise import as_parameters, decaying_adam, descend, lbfgs, skipped_steps
from ppl._src.inference.results import Axes, as_result, posterior_groups, recorder
from ppl._src.inference.running import as_key, for_each_draw, require_count, seeded, warn
from ppl._src.inference.starting import FLOAT64_ADVICE, starting_points
from ppl._src.inference.target import Target, simulator_of, target_of
from ppl._src.model.names import error_at
from ppl._src.special.logarithms import LOG_ROOT_2_PI

Function = Callable[..., Any]

GAUSSIANS = ("mean_field", "full_rank")
_FIXED_PAIRS = 8  # of opposite draws, on which the first, deterministic fit is made
_FIRST_SCALE = 0.01
_FIRST_STEPS = 300


class Approximation(NamedTuple):
    result: Any  # draws from the fitted guide, as one chain of ArviZ's result
    params: Any  # the guide's; for a Gaussian, `mean` and `scale` in the space of `log_density`
    elbo: np.ndarray  # an estimate at each step


class _Family(NamedTuple):
    target: Target
    start: Any
    draw: Function  # (key, params) -> a position
    loss_and_gradient: Function  # (params, key) -> one particle's
    apply: Function | None  # (params, update) -> params


def _gaussian(target: Target, key: Any, full_rank: bool, init: Any) -> _Family:
    """The Gaussian family of guides.

    Steps are taken in the coordinates that the current guide whitens, so no scale needs tuning.
    """
    size, dtype = target.size, target.dtype
    times = jnp.matmul if full_rank else jnp.multiply
    diagonal = jnp.diag if full_rank else lambda scale: scale
    entropy = lambda scale: jnp.log(diagonal(scale)).sum() + size * (LOG_ROOT_2_PI + 0.5)
    noise = lambda key: jax.random.normal(key, (size,), dtype)

    def apply(params: Any, update: Any) -> Any:
        stretch = jnp.exp(diagonal(update["scale"]))
        if full_rank:  # a row has many entries, which must not add up to a long step
            stretch = jnp.diag(stretch) + jnp.tril(update["scale"], -1) / size**0.5
        return {
            "mean": params["mean"] + times(params["scale"], update["mean"]),
            "scale": times(params["scale"], stretch),
        }

    def loss_and_gradient(params: Any, key: Any) -> Any:
        z = noise(key)
        value, slope = looped.value_and_gradient(params["mean"] + times(params["scale"], z))
        # With the guide's own slope, z, the estimate has no variance where the guide is exact.
        pull = -times(slope, params["scale"]) - z
        gradient = {"mean": pull, "scale": jnp.tril(jnp.outer(pull, z)) if full_rank else pull * z}
        return -value - entropy(params["scale"]) - (z @ z - size) / 2, gradient

    looped = Looped(target)
    mean, scale = _first_fit(looped, key, init)
    start = {"mean": mean, "scale": np.diag(scale) if full_rank else scale}
    return _Family(
        target, start, lambda key, p: p["mean"] + times(p["scale"], noise(key)), loss_and_gradient, apply
    )


def _first_fit(looped: Looped, key: Any, init: Any) -> tuple[np.ndarray, np.ndarray]:
    """Mean-field on fixed draws, by L-BFGS: it crosses long distances, and unlike a mode avoids funnels."""
    target, log_density = looped.target, looped.log_density
    (mean,), _, _ = starting_points(target, key, 1, init)
    half = seeded(key).standard_normal((_FIXED_PAIRS, target.size))
    fixed = (np.concatenate([half, -half]) / np.sqrt(np.mean(half**2, 0))).astype(target.dtype)
    loss = lambda x: -jax.vmap(log_density)(x[0] + jnp.exp(x[1]) * fixed).mean() - x[1].sum()
    mean, log_scale = lbfgs(
        loss, np.stack([mean, np.full_like(mean, np.log(_FIRST_SCALE))]), _FIRST_STEPS
    ).params
    return mean, np.exp(log_scale)


def _program(model: Applied, simulator: Simulator, observed: Any, guide: Applied, params: Any) -> _Family:
    params = as_parameters(params)
    staged = simulator_of(lambda key: guide(key, params))
    for name in staged.names:
        require_name(name, simulator.names)
        if (shape := staged.type_of(name).shape) != (expected := simulator.type_of(name).shape):
            raise ValueError(
                f"The guide makes {name!r} with shape {shape}, but the model with shape {expected}."
            )
    for draw in (draw for draw in staged.draws if draw.law.discrete):
        message = f"The guide has a discrete `{draw.law.name}` draw, which has no reparameterised gradient."
        raise error_at(message, draw.location)
    target = target_of(model, simulator, observed, list(staged.names), as_they_are=True)
    if left := [target.owner_at(w.start) for part, w in target.windows.items() if part not in staged.names]:
        raise ValueError(
            f"The guide must make every unknown that the data depend on, but it leaves out {left}. Name each"
            " latent draw in the model and in the guide, and fill in missing values that others depend on."
        )
    sampler = lambda key, params: named_values(lambda key: guide(key, params), key)[0]
    sampler.__wrapped__ = guide  # type: ignore[attr-defined]
    scored = sample_and_log_prob(sampler)

    def loss(params: Any, key: Any) -> jax.Array:
        values, density = scored(key, params)
        return density - target.log_density(target.joined(values))

    return _Family(
        target, params, lambda key, p: target.joined(sampler(key, p)), jax.value_and_grad(loss), None
    )


def _still_rising(elbo: np.ndarray) -> list[str]:
    """A warning if the ELBO's last quarter lies above its third.

    It compares medians, since the estimates have heavy tails.
    """
    earlier, later = (part[np.isfinite(part)] for part in np.array_split(elbo, 4)[2:])
    if min(len(earlier), len(later)) < 10:
        return ["There were too few steps to tell whether the ELBO has settled. Raise `num_steps`."]
    gain, noise = np.median(later) - np.median(earlier), np.std(later) / np.sqrt(len(later))
    if gain < max(1.0, 6 * noise):
        return []
    return [f"The ELBO rose by {gain:.3g} in the last half. Try more `num_steps`, or a higher learning rate."]


def vi(
    model: Function,
    key: Any,
    *args: Any,
    observed: Any = None,
    guide: str | Function = "mean_field",
    params: Any = None,
    centre: str | Iterable[str] = (),
    init: Any = None,
    optimizer: Any = None,
    num_steps: int = 3000,
    num_particles: int = 8,
    num_samples: int = 1000,
    dims: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
    log_likelihood: bool = True,
    progress: bool = True,
) -> Approximation:
    """Fits a guide to the posterior of `model(key, *args)`, and returns `(result, params, elbo)`.

    Args:
      model: a simulator.
      key: a PRNG key.
      *args: the model's other arguments.
      observed: data by name.
      guide: "mean_field" or "full_rank", for a Gaussian in the space of `log_density`. Or a sampling program
        `guide(key, params, *args)` that names the model's unknowns; its density is derived.
      params: the starting parameters of a guide that is a program.
      centre: for a Gaussian guide, as for `nuts`.
      init: for a Gaussian guide, starting values for some names.
      optimizer: one of optax's. By default Adam, at a rate that decays from 0.05.
      num_steps: the number of steps.
      num_particles: draws for each step's gradient.
      num_samples: draws in the result.
      dims: names for the axes of each variable.
      coords: labels for the entries of each axis.
      log_likelihood: whether to store a term for each observation and draw.
      progress: whether to show a progress bar.
    """
    key = as_key(key, "vi")
    counts = {"num_steps": num_steps, "num_particles": num_particles, "num_samples": num_samples}
    for name, count in counts.items():
        require_count(name, count)
    for package in ("optax", "arviz", "tqdm"):
        optional(package)
    given = applied(model, args, observed, "vi")
    simulator = simulator_of(given)
    axes, (starting, training, sampling, recording) = Axes(simulator, dims, coords), jax.random.split(key, 4)
    if callable(guide):
        if params is None or centre or init is not None:
            raise ValueError(
                "A guide that is a program needs `params`, and takes neither `centre` nor `init`."
            )
        family = _program(given, simulator, observed, Applied(guide, args, 2), params)
    elif guide in GAUSSIANS and params is None:
        with naming_failures(simulator.program):
            family = _gaussian(
                target_of(given, simulator, observed, centre), starting, guide == "full_rank", init
            )
    else:
        raise ValueError(
            f"Expected guide to be a function with `params`, or one of {GAUSSIANS}, but got {guide!r}."
        )

    def averaged(params: Any, key: Any, _: Any) -> Any:
        each = jax.vmap(family.loss_and_gradient, (None, 0))(params, jax.random.split(key, num_particles))
        return jax.tree.map(lambda array: array.mean(0), each)

    optimizer = decaying_adam(0.05, num_steps) if optimizer is None else optimizer
    with naming_failures(simulator.program):
        params, losses = descend(
            averaged, family.start, optimizer, training, num_steps, progress, apply=family.apply
        )
    cause = "The guide may reach outside the model's support."
    cause += f" {FLOAT64_ADVICE}" if family.target.dtype == np.float32 else ""
    warn(skipped_steps(losses, cause) + _still_rising(-losses))
    positions = for_each_draw(lambda key, _: family.draw(key, params), sampling, (1, num_samples), ())
    record, pointwise = recorder(family.target, recording, (1, num_samples), log_likelihood)(positions)
    groups = posterior_groups(family.target, record, pointwise, axes, args)
    return Approximation(as_result(groups), params, -losses)
