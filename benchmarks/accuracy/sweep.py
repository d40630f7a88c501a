"""The error of a function over a grid, in units of what rounding alone would explain."""

import dataclasses
import pathlib
from collections.abc import Callable

import jax
import mpmath as mp
import numpy as np

DTYPES = ("float32", "float64")
RECORD = pathlib.Path(__file__).with_name("worst.json")


@dataclasses.dataclass(frozen=True)
class Case:
    """`ours` maps arrays, and `exact` maps mpmath's numbers, to one value for each of `outputs`."""

    outputs: tuple[str, ...]
    ours: Callable
    exact: Callable
    rows: Callable  # a dtype's `finfo` -> tuples of arguments
    whole: tuple[int, ...] = ()  # these arguments are integers, so they are not rounded
    digits: int = 60


def positives(info):
    """From the least normal number to the greatest, and densely near 1."""
    low, high = np.log(float(info.tiny) * 4), np.log(float(info.max) / 4)
    return np.exp([*np.linspace(low, high, 14), *np.linspace(-17, 17, 12), *np.linspace(-2, 4.4, 18), 6.5])


def reals(info):
    return np.concatenate([-positives(info), positives(info)])


def above(start):
    return lambda info: [start + step for step in positives(info) if step > 2 * abs(start) * info.eps]


def between(low, high):
    """Up to a few floats from each end."""

    def grid(info):
        steps = [step for step in positives(info) if step < 0.5] + [2 * float(info.eps)]
        ends = ((low, high - low), (high, low - high))
        return [end + s * width for end, width in ends for s in steps if abs(s * width) > abs(end) * info.eps]

    return grid


def crossed(grid, *parameter_sets):
    return lambda info: [(x, *p) for p in parameter_sets or [()] for x in grid(info)]


def points(case, dtype):
    rows = np.array(case.rows(np.finfo(dtype)), dtype)
    return np.unique(rows[np.isfinite(rows[:, 0])], axis=0)


def reference(case, row):
    """The exact outputs; and for each, the sum over the arguments of |argument * derivative|."""
    with mp.workdps(case.digits):
        arguments, step = [mp.mpf(value) for value in row], mp.mpf("1e-25")
        exact = case.exact(*arguments)
        spread = [0] * len(exact)
        for i, value in enumerate(arguments):
            if i not in case.whole and value and mp.isfinite(value):
                moved = case.exact(*arguments[:i], value * (1 - step), *arguments[i + 1 :])
                spread = [s + (abs(a - b) / step if a != b else 0) for s, a, b in zip(spread, exact, moved)]
        return exact, spread


def _error(found, exact, spread, is_log, info):
    """Overflow counts as the largest float. The log of a density is held to an absolute error near zero."""
    largest = mp.mpf(float(info.max))
    if np.isnan(found):
        return np.inf
    found, exact = (max(-largest, min(value, largest)) for value in (mp.mpf(float(found)), exact))
    size = max(abs(exact), 1 if is_log else float(info.tiny / info.eps))
    allowed = size + (min(spread, size / float(info.eps) ** 0.5 * 1e3) if mp.isfinite(spread) else 0)
    return float(abs(found - exact) / allowed / float(info.eps))


def errors(case, dtype, sample=None):
    """The rows, and each output's error at each. Samples of one size run uncompiled, to share their code."""
    rows, info = points(case, dtype), np.finfo(dtype)
    rows = rows[np.random.default_rng(0).choice(len(rows), sample)] if sample else rows
    with jax.enable_x64(dtype == "float64"):
        found = jax.device_get((case.ours if sample else jax.jit(case.ours))(*map(jax.numpy.asarray, rows.T)))
    assert all(column.dtype == dtype for column in found)
    is_log = [name in ("log-Jacobian", "density") for name in case.outputs]
    table = [
        [_error(*each, info) for each in zip(values, *reference(case, row), is_log)]
        for row, values in zip(rows.tolist(), zip(*found))
    ]
    return rows, np.array(table)
