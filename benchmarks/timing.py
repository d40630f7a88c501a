"""Interleaved timing of competing callables.

A shared machine's speed drifts by a factor of two or more, so times from separate runs cannot be compared.
Here every competitor runs once per round, and all of them meet the same drift.
"""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax


@dataclass(frozen=True)
class Timing:
    """Seconds per call, over the rounds."""

    best: float
    median: float


def time_once(function: Callable[[], object], calls: int = 1) -> float:
    """Seconds per call over `calls` calls, waiting for each call's JAX arrays."""
    start = time.perf_counter()
    for _ in range(calls):
        jax.block_until_ready(function())
    return (time.perf_counter() - start) / calls


def compare(
    competitors: Mapping[str, Callable[[], object]], *, rounds: int = 9, min_seconds: float = 0.02
) -> dict[str, Timing]:
    """Time each competitor in turn, `rounds` times over.

    A first call, which compiles, is not counted. A fast competitor is called repeatedly within a round, so
    that each measurement lasts about `min_seconds`.
    """
    calls = {}
    for name, function in competitors.items():
        time_once(function)
        calls[name] = max(1, round(min_seconds / time_once(function)))
    seconds: dict[str, list[float]] = {name: [] for name in competitors}
    for _ in range(rounds):
        for name, function in competitors.items():
            seconds[name].append(time_once(function, calls[name]))
    return {name: Timing(min(times), statistics.median(times)) for name, times in seconds.items()}


def format_seconds(seconds: float) -> str:
    """A time to three figures, in the unit that suits it."""
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds / 1e-9:.3g} ns"
