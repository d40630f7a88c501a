"""Draws from distribution objects: those of TFP, NumPyro and distrax, and any with `sample` and `log_prob`.

`registry` finds an object's `Description` from the `from_*` tables, and `draw` freezes it into a `Law`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from ppl._src.errors import Refusal
from ppl._src.ir.primitives import is_key
from ppl._src.laws.objects.classes import library_of, unwrapped
from ppl._src.laws.objects.description import Description, Type
from ppl._src.laws.objects.domains import on_unknown_domain
from ppl._src.laws.objects.draw import bind_draw
from ppl._src.laws.objects.joint import program_of_object
from ppl._src.laws.objects.registry import describe, is_distribution, log_prob_of, sample_of

__all__ = ["draw_from", "is_distribution"]


def draw_from(obj: Any) -> Callable[[Any], Any]:
    """The function `key -> sample`. With a traced key it binds draws that carry the object's law."""
    obj = unwrapped(obj)
    program = program_of_object(obj, draw_from)

    def draw(key: Any) -> Any:
        key = _typed(key)
        if program:
            return program(key)
        if not isinstance(key, jax.core.Tracer):
            return sample_of(obj, key)
        return _traced_draw(obj, key)

    return draw


def _typed(key: Any) -> Any:
    is_array = isinstance(key, jax.Array | np.ndarray)
    if is_array and key.dtype == np.uint32 and key.ndim == 1:
        return jax.random.wrap_key_data(key)
    if is_array and is_key(key) and not key.ndim:
        return key
    found = f"an array of type {key.dtype}{list(key.shape)}" if is_array else f"{key!r:.80}"
    raise TypeError(f"Expected a single key from `jax.random.key` or `jax.random.PRNGKey`, but got {found}.")


def _traced_draw(obj: Any, key: Any) -> Any:
    """A sample that is a pytree is drawn as one vector, and so is scored only if all of it is returned."""
    name = type(obj).__name__.lstrip("_")
    types: Any = None

    def sample(key: Any) -> Any:
        nonlocal types
        value = sample_of(obj, key)
        if jax.tree_util.all_leaves([value]):
            return value
        types = jax.tree.map(jax.typeof, value)
        if len({leaf.dtype for leaf in jax.tree.leaves(types)}) > 1:
            raise TypeError(
                f"Expected the arrays in a sample of `{name}` to share one dtype, but got {types}."
                " Draw each of them from an object of its own."
            )
        return ravel_pytree(value)[0]

    def described(x: Type) -> Description:
        if types is None:
            return describe(obj, x)
        if library_of(obj):
            raise Refusal(
                f"`{name}` wraps a joint distribution", remedy="Map the joint one over keys with `jax.vmap`."
            )
        log_prob = lambda vector: jnp.sum(log_prob_of(obj, _unravelled(types, vector)))
        return on_unknown_domain(log_prob, sample, x)

    drawn = bind_draw(name, key, sample, described)
    return drawn if types is None else _unravelled(types, drawn)


def _unravelled(types: Any, vector: Any) -> Any:
    return ravel_pytree(jax.tree.map(lambda aval: np.zeros(aval.shape, aval.dtype), types))[1](vector)
