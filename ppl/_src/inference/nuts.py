"""`nuts` and `log_density`: a simulator's posterior, sampled or handed to another sampler."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppl._src.density.integrate.numerical.integral import EXACT, Method
from ppl._src.density.simulator import Simulator
from ppl._src.inference.chains import CHAIN_METHODS, Settings, chain_sampler
from ppl._src.inference.collapsing import Collapse, collapse_of
from ppl._src.inference.compiling import compiled
from ppl._src.inference.covariates import Applied, applied
from ppl._src.inference.diagnostics import complaints
from ppl._src.inference.extra import optional
from ppl._src.inference.failures import naming_failures
from ppl._src.inference.looped import Looped
from ppl._src.inference.results import Axes, as_result, posterior_groups, recorder
from ppl._src.inference.running import as_key, over_draws, require_count, warn
from ppl._src.inference.starting import CANDIDATES, starting_points
from ppl._src.inference.target import Target, simulator_of, target_of
from ppl._src.model.names import as_names

Function = Callable[..., Any]


def nuts(
    model: Function,
    key: Any,
    *args: Any,
    observed: Any = None,
    num_chains: int = 4,
    num_warmup: int | None = None,
    num_samples: int = 1000,
    centre: str | Iterable[str] = (),
    integrate: str | None = None,
    effects: str | Iterable[str] = (),
    collapse: bool | None = None,
    init: Any = None,
    target_accept: float = 0.8,
    max_tree_depth: int = 10,
    dense_mass: bool | None = None,
    chain_method: str = "auto",
    dims: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
    log_likelihood: bool = True,
    progress: bool = True,
) -> Any:
    """Samples the posterior of `model(key, *args)` with the No-U-Turn sampler, and returns ArviZ's result.

    Args:
      model: a simulator that names its variables by sites, or by returning a dictionary.
      key: a PRNG key.
      *args: the model's other arguments.
      observed: data by name. NaN or a mask marks missing elements.
      num_chains: how many chains to run.
      num_warmup: each chain's steps of adaptation, which are discarded. By default 400, or 1000 if the chains
        have not settled by then.
      num_samples: each chain's draws.
      centre: names to sample directly, in place of the draws that they are made from.
      integrate: "quadrature" or "laplace", for hidden draws that have no closed form: the `effects`, counts
        with no upper limit, and gaps.
      effects: names whose draws are integrated out, and so are left out of the result.
      collapse: whether to integrate out Gaussian effects, latent series or a conjugate draw, and to draw them
        afterwards from their exact conditionals. By default it does so where that should be quicker.
      init: starting values for some names, optionally with a leading axis of chains; or positions in the
        space of `log_density`. By default each chain takes the best of 20 random points.
      target_accept: the acceptance rate to adapt to. A higher one gives smaller steps.
      max_tree_depth: a transition takes at most `2 ** max_tree_depth` steps.
      dense_mass: whether to adapt to all correlations, or to scales alone. By default it adapts to all in up
        to 64 dimensions, and in up to 2,000 to the 8 strongest directions.
      chain_method: "auto" shares the chains among a CPU's cores, or among accelerators, on each of which they
        are vectorised. "vectorised" and "sequential" use one device.
      dims: names for the axes of each variable.
      coords: labels for the entries of each axis.
      log_likelihood: whether to store a term for each observation and draw, as `az.loo` needs.
      progress: whether to show a progress bar.

    Raises:
      NoDensityError: if the observed values cannot be solved for their noise, or a latent draw is discrete.
    """
    key = as_key(key, "nuts")
    for name, count in {"num_chains": num_chains, "num_samples": num_samples}.items():
        require_count(name, count)
    if num_warmup is not None:
        require_count("num_warmup", num_warmup, 0)
    require_count("max_tree_depth", max_tree_depth)
    if not 0 < target_accept < 1:
        raise ValueError(f"Expected target_accept to lie between 0 and 1, but got {target_accept!r}.")
    if chain_method not in CHAIN_METHODS:
        raise ValueError(f"Expected chain_method to be one of {CHAIN_METHODS}, but got {chain_method!r}.")
    for package in ("blackjax", "arviz", "tqdm"):
        optional(package)
    given = applied(model, args, observed, "nuts")
    simulator = simulator_of(given)
    axes, target = (
        Axes(simulator, dims, coords),
        _target(given, simulator, observed, centre, integrate, effects),
    )
    settings = Settings(
        num_warmup, num_samples, target_accept, max_tree_depth, dense_mass, chain_method, init is None
    )
    starting, sampling, completing, recording = jax.random.split(key, 4)
    with naming_failures(simulator.program):
        looped = Looped(target)
        plan = None if collapse is False else collapse_of(looped, bool(collapse))
        plan, points = _started(looped, plan, starting, num_chains, init)
        sampled = (plan.looped if plan else looped).value_and_gradient
        # XLA compiles each of these while the next is derived.
        sample, shape = chain_sampler(sampled, sampling, points, settings), (num_chains, num_samples)
        complete = plan and over_draws(plan.completed, completing, shape, plan.looped.target.position_type)
        record = recorder(target, recording, shape, log_likelihood)
        stats, gaps = sample(progress)
        positions = complete(stats.pop("position")) if complete else stats.pop("position")
        values, pointwise = record(positions)
        groups = posterior_groups(target, values, pointwise, axes, args)
    stats["reached_max_treedepth"] = stats["tree_depth"] >= max_tree_depth
    warn(complaints(groups["posterior"], stats, settings, points[0].shape[1], gaps))
    groups["posterior"].attrs |= {} if target.method == EXACT else {"ppl_integrate": target.method}
    groups["posterior"].attrs |= {"ppl_collapsed": ", ".join(plan.labels)} if plan else {}
    return as_result(groups | {"sample_stats": Axes(simulator, None, None).dataset(stats)})


def _started(
    looped: Looped, plan: Collapse | None, key: Any, count: int, init: Any
) -> tuple[Collapse | None, Any]:
    """The plan if it has a start, and the first points. Without a plan, a failure is explained best."""

    def points_of(looped: Looped, init: Any) -> Any:
        evaluate = compiled(looped.value_and_gradient, looped.target.position_type, calls=count * CANDIDATES)
        return starting_points(looped.target, key, count, init, evaluate)

    if plan:
        first = None if init is None else plan.restricted(points_of(looped, init)[0])
        with contextlib.suppress(ValueError):
            return plan, points_of(plan.looped, first)
    return None, points_of(looped, init)


def _target(
    model: Applied, simulator: Simulator, observed: Any, centre: Any, integrate: str | None, effects: Any
) -> Target:
    method = Method(integrate) if integrate is not None or effects else None
    return target_of(model, simulator, observed, centre, method=method, effects=as_names(effects))


class LogDensity(NamedTuple):
    """A posterior on an unconstrained vector."""

    log_density: Function  # position -> the log joint density, Jacobians included; -inf if it is not finite
    initial_position: jax.Array
    constrain: Function  # (position, key=None) -> the values by name


def log_density(
    model: Function,
    *args: Any,
    observed: Any = None,
    centre: str | Iterable[str] = (),
    integrate: str | None = None,
    effects: str | Iterable[str] = (),
    init: Any = None,
) -> LogDensity:
    """The posterior of `model(key, *args)` for any sampler: `(log_density, initial_position, constrain)`.

    Both functions take one flat vector, and compose with `jit`, `vmap` and `grad`. Names that need a draw
    downstream of the data, such as a prediction, are in `constrain`'s result only if it is given a key. The
    other arguments are those of `nuts`.
    """
    given = applied(model, args, observed, "log_density")
    target = _target(given, simulator_of(given), observed, centre, integrate, effects)
    with naming_failures(target.simulator.program):
        (position,), _, _ = starting_points(target, jax.random.key(0), 1, init)

    def checked(position: Any) -> jax.Array:
        position = jnp.asarray(position, target.dtype)
        if position.shape != (target.size,):
            raise ValueError(
                f"Expected a position of shape ({target.size},), but got {position.shape}."
                " Use `jax.vmap` for many."
            )
        return position

    @jax.jit
    def constrain(position: Any, key: Any = None) -> dict[str, jax.Array]:
        return (
            target.settled(checked(position)) if key is None else target.record(checked(position), key).values
        )

    return LogDensity(
        lambda position: target.log_density(checked(position)), jnp.asarray(position), constrain
    )
