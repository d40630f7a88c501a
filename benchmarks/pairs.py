"""Compares a derived function with its peers: first their values and gradients, then their speed."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from timing import compare, format_seconds


def race(title: str, functions: Mapping[str, Callable[..., Any]], parameters: Any, *data: Any) -> None:
    """Times the value and gradient of each `function(parameters, *data)`. The first is ppl's."""
    arguments = jax.device_put((parameters, *data))
    compiled = {name: jax.jit(jax.value_and_grad(function)) for name, function in functions.items()}
    ours, *others = (jax.tree.leaves(function(*arguments)) for function in compiled.values())
    for other in others:
        for got, expected in zip(ours, other, strict=True):
            # By norm: in float32 a few of a flow's points fall on the other side of a kink in its gradient.
            tolerance = 1e-8 if got.dtype == np.float64 else 1e-2
            assert np.linalg.norm(got - expected) <= tolerance * np.linalg.norm(expected), title
    calls = {name: lambda function=function: function(*arguments) for name, function in compiled.items()}
    (_, mine), *peers = compare(calls, rounds=15).items()
    for name, peer in peers:
        times = f"{format_seconds(mine.best)} against {format_seconds(peer.best)}"
        print(f"{title:<28}{mine.best / peer.best:6.2f} x {name:<22}({times})", flush=True)


def is_chosen(title: str) -> bool:
    """Words on the command line pick the benchmarks to run."""
    return len(sys.argv) == 1 or any(word in title for word in sys.argv[1:])
