"""Notes which draws from distribution objects have a location and a scale, for `noncentre` to use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ppl._src.ir.markers import batched
from ppl._src.laws.objects import draw_from
from ppl._src.model.tagging import annotation

# Operands: the draw, its key, the location, the scale, and the family's other parameters.
location_scale_p = annotation("location_scale")

_LIBRARIES = ("tensorflow_probability.", "numpyro.", "distrax.")
# Each family's parameters besides `loc` and `scale`.
_FAMILIES = dict.fromkeys(("Normal", "Cauchy", "Laplace", "Logistic", "Gumbel"), ()) | {"StudentT": ("df",)}


def _kind(obj: Any) -> str:
    """The library's name for the class. A user's subclass gets none, since it may have another law."""
    return type(obj).__name__ if type(obj).__module__.startswith(_LIBRARIES) else ""


def _unwrapped(obj: Any) -> Any:
    """What a wrapper that only repeats or regroups a distribution holds."""
    while _kind(obj) in ("Independent", "ExpandedDistribution", "Sample"):
        inner = obj.base_dist if hasattr(obj, "base_dist") else obj.distribution
        if _kind(obj) == "Sample" and len(inner.batch_shape):  # its new axes would follow the parameters'
            break
        obj = inner
    return obj


def noted(obj: Any, key: Any, value: Any) -> Any:
    """`value`, which was drawn from `obj` with `key`."""
    base = _unwrapped(obj)
    if _kind(base) not in _FAMILIES:
        return value
    parameters = [jnp.asarray(getattr(base, name)) for name in ("loc", "scale", *_FAMILIES[_kind(base)])]
    return location_scale_p.bind(value, key, *parameters, family=type(base), in_axes=())


def redrawn(note: JaxprEqn, operands: list[Any], mark: Callable[[Any], Any]) -> Any:
    """The noted draw, made anew as `loc + scale * mark(standard draw)`."""
    family, in_axes = note.params["family"], note.params["in_axes"]

    def redraw(value: Any, key: Any, loc: Any, scale: Any, *others: Any) -> Any:
        named = dict(zip(_FAMILIES[family.__name__], (other.astype(value.dtype) for other in others)))
        standard = family(loc=jnp.zeros(value.shape, value.dtype), scale=jnp.ones((), value.dtype), **named)
        return (loc + scale * mark(draw_from(standard)(key))).astype(value.dtype)

    mapped = tuple(axes for axes in in_axes if axes[0] is not None)
    result = batched(redraw, mapped)(*operands)
    for depth, axes in reversed(list(enumerate(mapped))):
        result = jnp.moveaxis(result, depth, depth + axes[0])
    return result
