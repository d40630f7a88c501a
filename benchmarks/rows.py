"""One line of the results, and the race between a derived density and its peers that gives most of them."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

import ppl
from benchmarks.timing import compare


@dataclasses.dataclass(frozen=True)
class Row:
    """Two costs, so less is better."""

    work: str
    peer: str
    ours: float
    theirs: float
    unit: str = "s"
    compiling: tuple[float, float] | None = None  # seconds to trace and compile each side

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs


class Peer(NamedTuple):
    name: str
    log_density: Callable[..., Any]


class Entrant:
    """The compiled value and gradient of `log_density(parameters, *data)`, and what they come to."""

    def __init__(self, log_density: Callable[..., Any], parameters: Any, *data: Any) -> None:
        arguments = jax.block_until_ready(jax.device_put((parameters, *data)))
        start = time.perf_counter()
        self.compiled = jax.jit(jax.value_and_grad(log_density)).lower(*arguments).compile()
        self.compiling = time.perf_counter() - start
        self.call = functools.partial(self.compiled, *arguments)
        self.result = jax.block_until_ready(self.call())


def require_agreement(ours: Any, theirs: Any) -> None:
    """Of two (value, gradient) pairs."""
    for index, (got, expected) in enumerate(zip(*map(jax.tree.leaves, (ours, theirs)), strict=True)):
        # By norm: in float32 a few of a flow's points fall on the other side of a kink in its gradient.
        tolerance = 1e-8 if got.dtype == np.float64 else 1e-2 if index else 1e-5
        gap, size = np.linalg.norm(np.ravel(got - expected)), np.linalg.norm(np.ravel(expected))
        if not gap <= tolerance * size:
            raise ValueError(
                f"the two sides differ by {gap / size:.1e} in {'gradient' if index else 'value'}"
            )


def race(work: str, ours: Entrant, peers: Mapping[Peer, Entrant], **budget: Any) -> list[Row]:
    for entrant in peers.values():
        require_agreement(ours.result, entrant.result)
    seconds = compare({"ppl": ours.call} | {peer.name: e.call for peer, e in peers.items()}, **budget)
    return [
        Row(work, name, seconds["ppl"], seconds[name], compiling=(ours.compiling, entrant.compiling))
        for (name, _), entrant in peers.items()
    ]


def derived(sampler: Callable[..., Any]) -> Callable[..., Any]:
    """The density of `sampler(key, parameters, *data)`, as a function of (parameters, sample, *data)."""
    return lambda parameters, sample, *data: ppl.log_prob(sampler)(sample, parameters, *data)


def simulated(sampler: Callable[..., Any], parameters: Any, *data: Any) -> tuple[Any, ...]:
    """(parameters, a sample, *data)."""
    return parameters, jax.jit(sampler)(jax.random.key(0), parameters, *data), *data


def race_sampler(
    work: str, sampler: Callable[..., Any], peers: list[Peer], parameters: Any, *data: Any, **budget: Any
) -> list[Row]:
    """Races the sampler's derived density, at one of its own samples."""
    arguments = simulated(sampler, parameters, *data)
    ours = Entrant(derived(sampler), *arguments)
    return race(work, ours, {peer: Entrant(peer.log_density, *arguments) for peer in peers}, **budget)
