"""Makes XLA store values, where it would compute them afresh inside each of their readers."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def stored(values: Any) -> Any:
    """The same pytree of floats. Its cotangents are stored too."""
    # A branch that is always taken. In JAX 0.10 a barrier alone does not keep XLA from fusing.
    always = lax.optimization_barrier(True)
    return lax.cond(always, lambda tree: tree, lambda tree: jax.tree.map(jnp.negative, tree), values)
