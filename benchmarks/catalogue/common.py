"""What the catalogue's families share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr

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


def log_normal_between(low: Any, high: Any) -> Any:
    """By the nearer tail."""
    is_upper = low + high > 0
    small, large = log_ndtr(jnp.where(is_upper, -high, low)), log_ndtr(jnp.where(is_upper, -low, high))
    return large + jnp.log(-jnp.expm1(small - large))
