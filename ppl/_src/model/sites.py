"""Naming the parts of a model."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ppl._src.analysis.plates import PLATE_PREFIX
from ppl._src.ir.primitives import is_float
from ppl._src.ir.stage import require_callable
from ppl._src.model.tagging import FACTOR, SITE, STACKED, require_name, tagged

Function = Callable[..., Any]


def site(name: str, value: Any) -> Any:
    """Returns `value`, a pytree, as the model's site `name`. Use the result, so that interventions reach it.

    A site that earlier sites determine is deterministic: traces report it, and it adds nothing to the joint
    density. Inside `scan`, the site is the stack of every step's value.
    """
    return tagged(value, SITE, name, STACKED)


def factor(name: str, log_weight: Any) -> None:
    """Adds the sum of `log_weight` to the model's joint log density. Sampling ignores it."""
    weight = jnp.asarray(log_weight)
    if weight.dtype == bool or jnp.iscomplexobj(weight):
        raise TypeError(f"Expected the log weight of {name!r} to be real numbers, but got {weight.dtype}.")
    tagged(weight if is_float(weight) else weight * 1.0, FACTOR, name, STACKED)


class UnboundPlate(NameError):
    """No `vmap` or `shard_map` has the plate's axis, which is `name`."""


def plate(f: Function | None = None, name: str | None = None) -> Function:
    """Returns `f` drawing independently at each index of the named axis, from one key.

    Call the result under `vmap(axis_name=name)`, or under `shard_map` over a mesh axis of that name. The
    log density of its draws is summed over the axis. Without `f`, this is a decorator.
    """
    require_name(name, "plate's name")
    if f is None:
        return functools.partial(plate, name=name)
    require_callable(f, "plate")

    @functools.wraps(f, updated=())
    def plated(key: Any, /, *args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(f"{PLATE_PREFIX}{name}"):
            try:
                index = lax.axis_index(name)
            except NameError:
                message = f"The plate {name!r} needs a `jax.vmap(..., axis_name={name!r})` or a `shard_map`"
                raise UnboundPlate(f"{message} over that axis around it.", name=name) from None
            return f(jax.random.fold_in(key, index), *args, **kwargs)

    return plated
