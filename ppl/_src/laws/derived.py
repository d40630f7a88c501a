"""Puts a draw from a derived law into a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from ppl._src.ir.compat import vary_like
from ppl._src.ir.flatten import Builder
from ppl._src.ir.markers import Mark, draw_p
from ppl._src.laws.law import Law


def emit_draw(
    builder: Builder,
    law: Law,
    keys: Sequence[Var],
    parameters: Sequence[Var],
    aval: Any,
    where: Any,
    sampler: Callable[..., Sequence[Any]] | None = None,
) -> Var:
    """A draw from a law that takes the place of the draws made with these keys."""
    (key,) = builder.call(lambda *arrays: packed(arrays), keys, where)
    mark = Mark(law.name, sampler, law) if sampler else unsampled(law, aval)
    return builder.emit(draw_p, [key, *parameters], {"mark": mark, "in_axes": ()}, aval, where)


def unsampled(law: Law, aval: Any) -> Mark:
    """A mark that can be scored but not sampled: a derivation knows no key, so it only asks for the type."""
    return Mark(law.name, lambda *_: [vary_like(jnp.zeros(aval.shape, aval.dtype), aval)], law)


def subkey(keys: Sequence[Any], index: int) -> Any:
    """Keys for one of several draws that take the place of those made with these."""
    return jax.vmap(jax.random.fold_in, (0, None))(packed(keys).ravel(), index)


def packed(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else jnp.concatenate([array.ravel() for array in arrays])
