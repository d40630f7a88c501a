"""Interleaved timing of competing callables.

A shared machine's speed drifts by a factor of two or more, so times from separate runs cannot be compared.
Here every competitor runs once per round, and all of them meet the same drift.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import jax

ROOT = Path(__file__).parent.parent
_SHORTEST = 0.004  # seconds; a quicker call is repeated within its round


def time_once(function: Callable[[], object], calls: int = 1) -> float:
    """Seconds per call over `calls` calls, waiting for each call's JAX arrays."""
    start = time.perf_counter()
    for _ in range(calls):
        jax.block_until_ready(function())
    return (time.perf_counter() - start) / calls


def interleaved(
    measurements: Mapping[str, Callable[[], float]], budget: float, min_rounds: int
) -> dict[str, float]:
    """The median of each measurement, over as many rounds as fit in `budget` seconds."""
    found: dict[str, list[float]] = {name: [] for name in measurements}
    start, rounds = time.perf_counter(), 0
    while rounds < min_rounds or (time.perf_counter() - start) * (rounds + 1) / rounds < budget:
        for name in list(found)[:: -1 if rounds % 2 else 1]:  # so that none always follows the same rival
            found[name].append(measurements[name]())
        rounds += 1
    return {name: statistics.median(values) for name, values in found.items()}


def compare(
    competitors: Mapping[str, Callable[[], object]], budget: float = 3.0, min_rounds: int = 3
) -> dict[str, float]:
    """Seconds per call of each competitor. They must be compiled already, unless that is to be timed."""

    def measurement(function: Callable[[], object]) -> Callable[[], float]:
        last = _SHORTEST

        def measure() -> float:
            nonlocal last
            last = time_once(function, max(1, round(_SHORTEST / last)))
            return last

        return measure

    return interleaved({name: measurement(f) for name, f in competitors.items()}, budget, min_rounds)


def in_new_process(code: str, *flags: str) -> Callable[[], float]:
    """The measurement that some Python code prints."""
    return lambda: float(subprocess.check_output([sys.executable, *flags, "-c", code], cwd=ROOT))
