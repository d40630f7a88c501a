"""Applying a library's bijector so that it inverts by its own methods."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ppl._src.errors import NonInvertibleError
from ppl._src.inversion.custom import call_unary, custom_inverse
from ppl._src.inversion.terms import spread
from ppl._src.laws.objects.classes import names
from ppl._src.laws.objects.description import last_axes, where_events, without_event
from ppl._src.laws.objects.steps import Bijection, Reach, is_bijector, steps_of

# The rules for plain code also follow ranges and atoms through these, and notice a scale of zero.
_PLAIN = names("Identity Shift Scale Split Restructure IdentityTransform AffineTransform ScalarAffine")


def bijector(b: Any) -> Callable[[Any], Any]:
    """Returns the function `x -> b.forward(x)`, which `inverse` and `log_prob` undo by `b`'s own methods.

    Args:
      b: a bijector of TFP or distrax, or a transform of NumPyro. One of your own is trusted to be
        one-to-one. The libraries' many-to-one ones, such as `Square`, count as the plain code that they
        are, and those that map onto a surface, such as `SoftmaxCentered`, only run forward.
    """
    if isinstance(b, type) or not is_bijector(b):
        raise TypeError(f"ppl.bijector expects a bijector of TFP, NumPyro or distrax, but got {b!r:.80}")
    steps = steps_of(b)
    return lambda x: functools.reduce(_apply, steps, x)


def _apply(x: Any, step: Bijection) -> Any:
    if step.parts is not None:
        apply_all = lambda part, value: functools.reduce(_apply, part.steps, value)
        return jax.tree.map(apply_all, step.parts, x)
    if isinstance(step.rank_in, int):
        x = jnp.asarray(x)
        if x.ndim < step.rank_in:
            raise ValueError(
                f"`{step.name}` expects at least {step.rank_in} axes, but got the shape {x.shape}."
            )
    if not step.keeps_volume:
        return _forward_only(step)(x)
    if not step.is_one_to_one or step.domain or step.name.removeprefix("the inverse of ") in _PLAIN:
        return step.forward(x)

    def per_element(terms: Any) -> Any:
        if not isinstance(step.rank_in, int) or not isinstance(step.rank_out, int):
            return _total(terms, step, x)
        return jnp.broadcast_to(
            spread(jnp.broadcast_to(terms, without_event(x.shape, step.rank_in)), x.shape), x.shape
        )

    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x)):
        y = jax.eval_shape(lambda value: step.forward(value), x)
        if _size(y) != _size(x):  # its parameters broadcast the input, or it adds coordinates
            return step.forward(x)
    inverse = functools.partial(_inverse_or_nan, step)
    return call_unary(
        step.name,
        x,
        step.forward,
        inverse,
        lambda y: per_element(step.ildj(y)),
        lambda x: per_element(step.fldj(x)),
    )


def _size(tree: Any) -> int:
    return sum(int(np.prod(np.shape(leaf))) for leaf in jax.tree.leaves(tree))


def _total(terms: Any, step: Bijection, x: Any) -> Any:
    """The sum of the terms of a step on several arrays, broadcast over the axes that its events leave."""
    first, rank = jax.tree.leaves(x)[0], jax.tree.leaves(step.rank_in)[0]
    return jnp.broadcast_to(terms, without_event(np.shape(first), rank)).sum()


def _inverse_or_nan(step: Bijection, y: Any) -> Any:
    x = step.inverse(y)
    if (
        step.reach is Reach.EVERYWHERE
        or not isinstance(step.rank_in, int)
        or not isinstance(step.rank_out, int)
    ):
        return x
    flags = step.unreachable(*lax.stop_gradient((y, x))) & ~jnp.isinf(y).any(last_axes(step.rank_out))
    return where_events(flags, jnp.nan, x)


def _forward_only(step: Bijection) -> Callable[[Any], Any]:
    def forward(x: Any) -> Any:
        return step.forward(x)

    def decline(*_: Any) -> Any:
        raise NonInvertibleError("it maps to or from a surface, so it has no Jacobian by volume")

    forward.__name__ = step.name
    marked = custom_inverse(forward)
    marked.def_inverse_and_ildj(decline)
    return marked
