"""Profile-likelihood intervals, for any smooth function of the parameters.

Whatever the goal, the minimum of `loss + stiffness * (function - goal)^2` is the best fit among those with
its own value of the function. So the goal is moved out until that fit is worse than the optimum by the drop.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from ppl._src.inference.extra import optional
from ppl._src.inference.optimum import Evaluate, Objective, Optimum, along_axes, inland, minimised

_STIFFNESS, _DOUBLINGS, _STEPS = 50.0, 12, 200


def _best_near(
    objective: Objective, optimum: Optimum, function: Evaluate, scale: float
) -> Callable[[float], tuple[float, float]]:
    """Maps a goal, in scales from the estimate, to the loss and the function at the best fit near it."""
    axes, centre = optimum.axes, function(optimum.position)[0]
    reached = {0.0: np.zeros(axes.shape[1])}
    # A value on a boundary may leave it as the others move, but has no slope there to say so.
    ashore = (
        [np.linalg.solve(axes, inland(objective, optimum) - optimum.position)]
        if optimum.boundary.size
        else []
    )

    @functools.cache
    def near(goal: float) -> tuple[float, float]:
        def penalised(x: np.ndarray) -> tuple[float, np.ndarray]:
            (loss, gradient), (value, slopes) = objective(x), function(x)
            miss = (value - centre) / scale - goal
            total = loss + _STIFFNESS * miss**2 / 2
            return total if np.isfinite(total) else np.inf, gradient + _STIFFNESS * miss * slopes / scale

        inner = reached[
            max((other for other in reached if 0 <= other * goal < goal**2 or not other), key=abs)
        ]
        loss = along_axes(penalised, optimum.position, axes)
        ends = [minimised(loss, start, _STEPS, objective.eps) for start in (inner, *ashore)]
        reached[goal] = min(ends, key=lambda end: end[1][-1])[0]
        x = optimum.position + axes @ reached[goal]
        return objective(x)[0], function(x)[0]

    return near


def profile_interval(
    objective: Objective, optimum: Optimum, function: Evaluate, error: float, z: float
) -> list[float]:
    """Where the log likelihood has dropped by z^2 / 2; or, if it never does, the function's range ends."""
    centre = function(optimum.position)[0]
    scale = error if 0 < error < np.inf else 0.1 * (1 + abs(centre))
    near = _best_near(objective, optimum, function, scale)
    excess = lambda goal: np.sqrt(2 * max(near(goal)[0] - optimum.value, 0)) - z

    def end(side: float) -> float:
        inner = 0.0
        for outer in side * 1.2 * z * 2.0 ** np.arange(_DOUBLINGS):
            if excess(outer) > 0:
                return near(optional("scipy.optimize").brentq(excess, inner, outer, xtol=1e-4))[1]
            if inner and abs(near(outer)[1] - near(inner)[1]) < 1e-4 * scale:
                return near(outer)[1]
            inner = outer
        return side * np.inf

    return [end(-1), end(1)]
