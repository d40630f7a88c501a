"""Finds positions at which the log density and its gradient are finite, or says why there are none."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl._src.inference.compiling import compiled_quickly
from ppl._src.inference.extra import optional
from ppl._src.inference.failures import is_the_models
from ppl._src.inference.observations import missing, named_arrays, require_shape
from ppl._src.inference.running import seeded
from ppl._src.inference.target import Target
from ppl._src.ir.data import element
from ppl._src.model.names import error_at

CANDIDATES = 20  # finite ones for each chain, of which the best is taken
MAX_TRIES = 300
_RADII = (2.0, 2.0, 1.0, 0.3)  # of the boxes that candidates come from, in turn
_DESPERATE_RADII = (0.03, 2.0, 6.0, 20.0)

FLOAT64_ADVICE = (
    'This run is in float32, which may be the cause: try jax.config.update("jax_enable_x64", True).'
)


def starting_points(
    target: Target, key: Any, count: int, init: Any = None, evaluate: Any = None
) -> tuple[np.ndarray, ...]:
    """Positions, their log densities and their gradients. `init` is None, values by name, or positions.

    A caller that has compiled the log density with its gradient passes that as `evaluate`.
    """
    rng = seeded(key)
    evaluate = evaluate or compiled_quickly(jax.value_and_grad(target.log_density), target.position_type)
    if init is not None and not isinstance(init, Mapping):
        positions = _checked(target, evaluate, np.asarray(init, target.dtype), count)
    else:
        proposers = _matching(target, init, count) if init else [lambda position: position] * count
        positions = np.stack([_best(target, evaluate, rng, f, 1 if init else CANDIDATES) for f in proposers])
    return positions, *map(np.stack, zip(*map(evaluate, positions)))


def _value(evaluate: Callable[..., Any], position: np.ndarray) -> float:
    try:
        value, gradient = map(np.asarray, evaluate(position))
    except Exception as error:
        if not is_the_models(error):
            raise
        return -np.inf  # if no start is left, the diagnosis meets the error again
    return float(value) if np.isfinite(gradient).all() else -np.inf


def _best(target: Target, evaluate: Any, rng: np.random.Generator, propose: Any, wanted: int) -> np.ndarray:
    tried, values = [], []
    for attempt in range(MAX_TRIES):
        radii = _RADII if attempt < MAX_TRIES // 2 else _DESPERATE_RADII
        candidate = radii[attempt % len(radii)] * rng.uniform(-1, 1, target.size)
        tried.append(propose(candidate).astype(target.dtype))
        values.append(_value(evaluate, tried[-1]))
        if np.isfinite(values).sum() == wanted:
            break
    if max(values) == -np.inf:
        raise _diagnosis(target, evaluate, tried, f"No finite starting point was found in {MAX_TRIES} tries")
    return tried[int(np.argmax(values))]


def _checked(target: Target, evaluate: Any, positions: np.ndarray, count: int) -> np.ndarray:
    if positions.shape not in ((target.size,), (count, target.size)):
        raise ValueError(
            f"Expected `init` to be a dictionary by name, or unconstrained positions of shape"
            f" ({target.size},) or {(count, target.size)}, but got shape {positions.shape}."
        )
    positions = np.broadcast_to(positions, (count, target.size))
    for position in positions:
        if _value(evaluate, position) == -np.inf:
            raise _diagnosis(target, evaluate, [position], "The given starting point is impossible")
    return positions


def _matching(target: Target, init: Mapping[str, Any], count: int) -> list[Callable[[np.ndarray], Any]]:
    """For each chain, a function that moves a position until the named values are the given ones.

    It solves by least squares, which needs no inverse: any preimage under `abs` or `sort` will do.
    """
    types = jax.eval_shape(target.settled, target.position_type)
    goals = named_arrays(init, types, "initial")
    for name, goal in goals.items():
        if goal.shape != (count, *types[name].shape):
            require_shape(name, goal, types[name].shape, "initial")
        goals[name] = np.broadcast_to(goal, (count, *types[name].shape)).reshape(count, -1)
    owners = [name for name, goal in goals.items() for _ in goal[0]]

    def joined(position: Any) -> Any:
        values = target.settled(position)
        return jnp.concatenate([jnp.ravel(values[name]) for name in goals]).astype(target.dtype)

    function, jacobian = (compiled_quickly(f, target.position_type) for f in (joined, jax.jacfwd(joined)))
    solve, eps = optional("scipy.optimize").least_squares, float(np.finfo(target.dtype).eps)

    def propose(goal: np.ndarray, start: np.ndarray) -> np.ndarray:
        scale = np.where(goal == 0, 1, np.abs(goal))
        misses = lambda u: (np.asarray(function(u.astype(target.dtype)), float) - goal) / scale
        slopes = lambda u: np.nan_to_num(np.asarray(jacobian(u.astype(target.dtype)), float)) / scale[:, None]
        if not np.isfinite(misses(start)).all() and np.isfinite(goal).all():
            return start * np.nan
        found = solve(misses, start, slopes, gtol=None, max_nfev=200) if np.isfinite(goal).all() else None
        errors = np.abs(found.fun) if found else ~np.isfinite(goal)
        if errors.max() > eps ** (1 / 3):
            raise ValueError(
                f"The initial value of {owners[int(errors.argmax())]!r} is not one that the model can make:"
                " it lies outside the support, or contradicts another initial value."
            )
        return found.x  # type: ignore[union-attr]

    return [lambda start, goal=goal: propose(goal, start) for goal in np.concatenate(list(goals.values()), 1)]  # type: ignore[misc]


def _diagnosis(target: Target, evaluate: Any, positions: list[np.ndarray], opening: str) -> ValueError:
    simulator, terms_at = target.simulator, compiled_quickly(target.terms, target.position_type)
    given, latent, factors = jax.tree.map(lambda *each: np.stack(each), *map(terms_at, positions))
    advice = "Pass `init`, or check the model's parameters there."
    advice += f" {FLOAT64_ADVICE}" if target.dtype == np.float32 else ""
    places = lambda name: [draw.location for draw in target.conditioning.noise[name]]
    for name, value in target.observed.items():
        known = target.conditioning.given[name]
        terms = given[name].reshape(len(positions), -1)
        impossible = (terms == -np.inf).any(0) & ~np.isfinite(terms).any(0) & ~missing(value)[known]
        if impossible.any():
            index, others = np.argwhere(known)[impossible.argmax()], int(impossible.sum()) - 1
            return error_at(
                f"The observed {element(name, index)} = {value[tuple(index)]} is outside the model's support"
                + (f", as are {others} more of its elements." if others else "."),
                *places(name),
                remedy="Check the data. If the support depends on parameters, pass an `init` that admits it.",
            )
    suspects = [
        *((simulator.owners[d], latent[d.number], [d.location]) for d in target.latent),
        *((name, terms, places(name)) for name, terms in given.items()),
        *((name, terms, []) for name, terms in factors.items()),
    ]
    failures = lambda suspect: (~np.isfinite(suspect[1]).reshape(len(positions), -1)).any(1).sum()
    name, terms, lines = max(suspects, key=failures)
    if np.isfinite(terms).all():
        gradient = np.asarray(evaluate(positions[0])[1])
        name = target.owner_at(int(np.isfinite(gradient).argmin()))
        hint = "A `jnp.where` whose unused branch is NaN has this effect."
        return error_at(f"{opening}: the gradient for {name!r} is not finite.", remedy=f"{hint} {advice}")
    kind = "NaN" if np.isnan(terms).any() else "infinite"
    return error_at(f"{opening}: the log density of {name!r} is {kind}.", *lines, remedy=advice)
