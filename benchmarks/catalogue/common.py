"""What the catalogue's families share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

ROWS, STEPS = 100_000, 10_000
LOG_ROOT_2_PI = np.log(2 * np.pi) / 2
SLOPES = np.array([0.3, -0.2, 0.1, 0.25, -0.15])


class Entry(NamedTuple):
    work: str
    sampler: Callable[..., Any]  # of (key, parameters, *data)
    by_hand: Callable[..., Any]  # of (parameters, sample, *data)
    parameters: Any
    data: tuple[Any, ...] = ()


def covariates(rows: int = ROWS) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(rows, len(SLOPES)))


def normal_sum(residuals: Any, scale: Any) -> Any:
    """For one scale."""
    return -0.5 * jnp.sum(residuals**2) / scale**2 - residuals.size * (jnp.log(scale) + LOG_ROOT_2_PI)


def sum_unless(outside: Any, terms: Any) -> Any:
    return jnp.where(outside, -jnp.inf, terms).sum()


def safe_log(y: Any) -> Any:
    return jnp.log(jnp.where(y > 0, y, 1))
