"""Makes XLA store values, where it would compute them afresh inside each of their readers."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ppl._src.ir.compat import vary_like

MOST_FUSED = 12  # steps of a long chain between two stores, so that compiling takes linear time


def stored(*arrays: Any) -> list[Any]:
    """Two or more arrays, each as the first is typed. Their cotangents are stored too."""
    # A branch that is always taken, beside one that costs nothing to compile. In JAX 0.10 a barrier alone
    # does not keep XLA from fusing.
    always, values = lax.optimization_barrier(True), jnp.broadcast_arrays(*arrays)
    like = jax.typeof(values[0])
    return lax.cond(
        always,
        list,
        lambda each: [*each[1:], each[0]],
        [vary_like(v.astype(like.dtype), like) for v in values],
    )
