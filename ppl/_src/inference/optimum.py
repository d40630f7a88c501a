"""Finds the minimum of a loss, and what its curvature there says about each direction."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ppl._src.inference.compiling import compiled, compiled_quickly
from ppl._src.inference.extra import optional

MAX_HESSIAN = 2000  # parameters; beyond this there are no standard errors
CLOSE = 0.05  # standard errors from the optimum, within which a fit has converged
_NEWTON_STEPS, _ROUNDS = 8, 4

Evaluate = Callable[[np.ndarray], tuple[float, np.ndarray]]


class Loss:
    """`function(x, data)` with its derivatives, each compiled when it is first needed."""

    def __init__(self, function: Callable[[Any, Any], Any], x: np.ndarray, data: Any) -> None:
        self.dtype, self.function, self._examples = x.dtype, function, (x, data)
        self.value_and_grad = compiled(jax.value_and_grad(function), x, data)

    @functools.cached_property
    def along(self) -> Callable[..., Any]:
        """The Hessian's product with a vector."""
        slopes = lambda data: jax.grad(lambda x: self.function(x, data))
        examples = self._examples[0], *self._examples
        try:
            return compiled_quickly(lambda v, x, data: jax.jvp(slopes(data), [x], [v])[1], *examples)
        except TypeError:  # a `custom_vjp`, as in an ODE solver, has no forward mode
            return compiled_quickly(lambda v, x, data: jax.vjp(slopes(data), x)[1](v)[0], *examples)


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss on some data. It takes and gives float64 on the host, whatever precision it runs in."""

    loss: Loss
    data: Any
    is_exact: bool

    @property
    def eps(self) -> float:
        return float(np.finfo(self.loss.dtype).eps)

    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """The value, which is infinite unless the gradient is finite too, and the gradient."""
        value, gradient = (
            np.asarray(a, float) for a in self.loss.value_and_grad(x.astype(self.loss.dtype), self.data)
        )
        return float(value) if np.isfinite(value) and np.isfinite(gradient).all() else np.inf, gradient

    def _differenced(self, x: np.ndarray, index: int) -> np.ndarray:
        """A column of the Hessian, by a share of a standard error that is as small as the noise allows."""
        share, slack = (0.1, 5) if self.eps > 1e-10 else (1e-4, 100) if self.is_exact else (1e-3, 30)
        size, unit = 1 + abs(x[index]), np.eye(1, len(x), index)[0]
        step = share * size / 30
        for _ in range(4):
            ahead, behind = ((x + unit * h).astype(self.loss.dtype) for h in (step, -step))
            column = (self(ahead)[1] - self(behind)[1]) / float(ahead[index] - behind[index])
            error = min(abs(column[index] + 1e-300) ** -0.5, size)
            best = share * error if np.isfinite(column).all() else step / (2 * slack)
            if best / (3 * slack) <= step <= best * slack:
                break
            step = max(best, 8 * self.eps * abs(x[index]))
        return column

    def hessian(self, x: np.ndarray) -> np.ndarray:
        """By differences of the gradient, which need no compiling, unless they lose too many digits."""
        is_single = self.eps > 1e-10
        if not (is_single and self.is_exact):
            found = np.array([self._differenced(x, index) for index in range(len(x))])
            found = (found + found.T) / 2
            usable = np.isfinite(found).all(1) & (np.diag(found) > 0)
            if _scaled(found[np.ix_(usable, usable)])[1].min(initial=1) > (0.01 if is_single else 1e-3):
                return found
        at = x.astype(self.loss.dtype)
        times = lambda basis: np.array(
            [self.loss.along(v, at, self.data) for v in basis.T.astype(at.dtype)], float
        )
        found = times(basis := np.eye(len(x)))
        usable = np.isfinite(found).all(1) & (np.diag(found) > 0)
        scales, eigenvalues, vectors = _scaled(found[square := np.ix_(usable, usable)])
        if eigenvalues.min(initial=1) < 0.01:
            # Rounding swamps the small eigenvalues. A product with the eigenvector itself keeps their digits.
            basis[square] = (scales[:, None] * vectors).astype(at.dtype)
            weakest = np.triu(times(basis[:, usable]) @ basis[:, usable])
            back = np.linalg.inv(basis[square] / scales[:, None]) / scales
            found[square] = back.T @ (weakest + np.triu(weakest, 1).T) @ back
        return found


def _scaled(hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The scales that make its diagonal one, and the eigenvalues and eigenvectors after that."""
    scales = np.diag(hessian) ** -0.5
    return scales, *np.linalg.eigh(hessian * np.outer(scales, scales))


def minimised(evaluate: Evaluate, x: np.ndarray, steps: int, eps: float) -> tuple[np.ndarray, list[float]]:
    """By SciPy's L-BFGS: the best point, and the loss after each step."""
    best, losses = (np.inf, x), list[float]()

    def finite(x: np.ndarray) -> tuple[float, np.ndarray]:
        """The line search shortens a step that costs, but is lost if that cost is infinite."""
        nonlocal best
        value, gradient = evaluate(x)
        best = (value, x.copy()) if value < best[0] else best
        return (value, gradient) if value < np.inf else (best[0] + 1 + abs(best[0]) / 100, 0 * x)

    options = {
        "maxiter": steps,
        "maxfun": 20 * steps + 20,
        "maxcor": 30,
        "maxls": 40,
        "ftol": max(eps / 2, 1e-13),
        "gtol": 0,
    }
    record = lambda _: losses.append(best[0])
    optional("scipy.optimize").minimize(
        finite, x, jac=True, method="L-BFGS-B", callback=record, options=options
    )
    return best[1], losses or [best[0]]


@dataclasses.dataclass(frozen=True)
class Optimum:
    """Directions are columns.

    Attributes:
      factor: of the covariance along the regular directions; None if there are too many parameters.
      boundary: the directions in which the optimum lies at the end of a range.
      flat: those in which the loss does not curve upwards.
      distance: how many standard errors the true optimum may be away.
      escape: at a saddle, a lower point.
    """

    position: np.ndarray
    value: float
    factor: np.ndarray | None
    boundary: np.ndarray
    flat: np.ndarray
    distance: float
    escape: np.ndarray | None = None

    @property
    def axes(self) -> np.ndarray:
        """All the directions: the regular ones in standard errors, then the flat, then the boundary's."""
        loose = np.hstack([self.flat, self.boundary])
        return np.hstack([self.factor, loose / np.linalg.norm(loose, axis=0)])  # type: ignore[list-item]

    @property
    def has_converged(self) -> bool:
        return self.distance <= CLOSE and self.escape is None


def _steep_sides(objective: Objective, x: np.ndarray, value: float, step: np.ndarray) -> int:
    """A tenth of a standard error should cost 0.005. At a boundary, where the Hessian fades, far more."""
    return sum(objective(x + side * step)[0] > value + 1 for side in (1, -1))


def _is_bound(
    objective: Objective,
    x: np.ndarray,
    value: float,
    slope: float,
    curvature: float,
    axis: np.ndarray,
    is_stuck: bool,
) -> bool:
    """Whether a coordinate has run off towards infinity; or, if the search is stuck, stands at a wall."""
    size, is_curved = 1 + abs(x @ axis), np.isfinite(curvature) and curvature != 0
    error = min(abs(curvature) ** -0.5 if is_curved else np.inf, 100 * size)
    if slope and (is_stuck or not np.isfinite(curvature)):
        downhill = -axis * np.sign(slope) * min(error / 10, size / 1000)
        # An integral may fail here and there. A wall has nothing but failures beyond it.
        if all(objective(x + length * downhill)[0] == np.inf for length in (1, 2, 3)):
            return objective(x - downhill)[0] < np.inf
    return (
        error > 1 and abs(slope) * error < CLOSE and _steep_sides(objective, x, value, axis * error / 10) > 0
    )


def _gain(objective: Objective, value: float) -> float:
    """The least fall in the loss that counts."""
    return 1e-4 + 8 * objective.eps * abs(value)


def _escape(
    objective: Objective, x: np.ndarray, value: float, directions: Sequence[np.ndarray]
) -> np.ndarray | None:
    """A point that is clearly lower, in a direction in which the loss seems to curve downwards."""
    points = (x + length * direction for direction in directions for length in (1, -1, 0.1, -0.1))
    return next((at for at in points if objective(at)[0] < value - _gain(objective, value)), None)


def _examined(
    objective: Objective, x: np.ndarray, value: float, gradient: np.ndarray, is_stuck: bool
) -> Optimum:
    """Sorts the directions: first the coordinates, and then the eigenvectors among those that are left."""
    hessian, unit = objective.hessian(x), np.eye(len(x))
    curvatures = np.diag(hessian)
    is_bound = np.array(
        [
            _is_bound(objective, x, value, slope, own, axis, is_stuck)
            for slope, own, axis in zip(gradient, curvatures, unit)
        ]
    )
    is_free = ~is_bound & (curvatures > 0) & np.isfinite(hessian[:, ~is_bound]).all(1)
    scales, eigenvalues, vectors = _scaled(hessian[np.ix_(is_free, is_free)])
    directions = unit[:, is_free] @ (scales[:, None] * vectors)
    noise = len(x) * max((64 * objective.eps) ** 2, 16 * np.finfo(float).eps)
    factor, is_flat = directions / np.sqrt(np.maximum(eigenvalues, noise)), eigenvalues <= noise
    # Along a curved ridge the loss soon rises on both sides; towards a boundary, on one.
    is_weak = ~is_flat & (eigenvalues < 0.01) & (np.abs(gradient @ factor) < CLOSE)
    sides = np.zeros(len(eigenvalues), int)
    sides[is_weak] = [_steep_sides(objective, x, value, step / 10) for step in factor.T[is_weak]]
    is_flat, is_far = is_flat | (sides == 2), sides == 1
    loose = unit[:, is_free] @ (
        scales[:, None] * np.where(np.abs(vectors) > np.where(is_far, 0.01, 1e-4), vectors, 0)
    )
    idle, regular = ~is_bound & ~is_free, factor[:, ~is_flat & ~is_far]
    falling = idle & (curvatures < 0)
    downwards = [*directions.T[eigenvalues < -noise], *(unit[falling] / np.sqrt(-curvatures[falling, None]))]
    slopes = [gradient @ regular, gradient @ directions[:, is_flat], (gradient * (1 + np.abs(x)))[idle]]
    return Optimum(
        x,
        value,
        regular,
        np.hstack([unit[:, is_bound], loose[:, is_far]]),
        np.hstack([unit[:, idle], loose[:, is_flat]]),
        float(np.linalg.norm(np.concatenate(slopes))),
        _escape(objective, x, value, downwards[:_ROUNDS]),
    )


def _newton(
    objective: Objective, found: Optimum, gradient: np.ndarray
) -> tuple[np.ndarray, float, np.ndarray] | None:
    """A better point than the one found, with its value and gradient."""
    assert found.factor is not None
    step, slack = -found.factor @ (gradient @ found.factor), 8 * objective.eps * (1 + abs(found.value))
    for length in 0.25 ** np.arange(4):
        x = (found.position + length * step).astype(objective.loss.dtype).astype(float)
        value, slopes = objective(x)
        is_nearer = np.linalg.norm(slopes @ found.factor) < np.linalg.norm(gradient @ found.factor)
        if value < found.value - slack or (value <= found.value + slack and is_nearer):
            return x, value, slopes
    return None


def polished(objective: Objective, x: np.ndarray) -> Optimum:
    """Newton's steps finish what L-BFGS leaves in a badly scaled problem, and measure what is left."""
    x = x.astype(objective.loss.dtype).astype(float)
    value, gradient = objective(x)
    if x.size > MAX_HESSIAN:
        none = np.zeros((x.size, 0))
        return Optimum(x, value, None, none, none, 0.0)
    for _ in range(_NEWTON_STEPS):
        found = _examined(objective, x, value, gradient, is_stuck=False)
        if (better := _newton(objective, found, gradient)) is None:
            break
        x, value, gradient = better
        # So short a step leaves the Hessian as it is; the more so, the more data there are.
        if found.distance < (
            min(1e-3, 1e-8 * (1 + abs(value))) if objective.is_exact and objective.eps < 1e-10 else 1e-3
        ):
            return dataclasses.replace(found, position=x, value=value)
    return found if found.has_converged else _examined(objective, x, value, gradient, is_stuck=True)


def inland(objective: Objective, optimum: Optimum) -> np.ndarray:
    """A point that is off each boundary, where the loss has begun to rise and so has a slope."""
    x = optimum.position
    for direction in optimum.boundary.T:
        limit, unit = objective(x)[0] + 0.3, direction / np.abs(direction).max()
        steps = (side * length * unit for length in 2.0 ** np.arange(12) for side in (1, -1))
        rising = next((step for step in steps if limit < objective(x + step)[0] < np.inf), 0 * unit)
        share = 0.0
        for half in 0.5 ** np.arange(1, 9 if rising.any() else 1):
            share += half * (objective(x + (share + half) * rising)[0] <= limit)
        x = x + share * rising
    return x


def optimised(objective: Objective, x: np.ndarray, steps: int) -> tuple[Optimum, list[float]]:
    """L-BFGS and Newton's method in turn. New rounds leave saddles, keep to walls and test boundaries."""
    x, losses = minimised(objective, x.astype(float), steps, objective.eps)
    found = polished(objective, x)
    for _ in range(_ROUNDS):
        if found.factor is None or len(losses) >= steps or (found.has_converged and not found.boundary.size):
            break
        start, axes = (
            (inland(objective, found), found.axes)
            if found.has_converged
            else (found.position, found.axes[:, : -found.boundary.shape[1] or None])
        )
        start = start if found.escape is None else found.escape
        z, more = minimised(
            along_axes(objective, start, axes), np.zeros(axes.shape[1]), steps - len(losses), objective.eps
        )
        if found.has_converged and more[-1] > found.value - _gain(objective, found.value):
            break
        found, losses = polished(objective, start + axes @ z), losses + more
    return found, losses


def along_axes(evaluate: Evaluate, origin: np.ndarray, axes: np.ndarray) -> Evaluate:
    def in_steps(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = evaluate(origin + axes @ z)
        return value, np.nan_to_num(gradient) @ axes

    return in_steps
