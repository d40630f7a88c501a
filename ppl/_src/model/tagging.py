"""Tags: identity operations that name a value, and lower to nothing."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ppl._src.ir.stage import require_callable

MODES = ("strict", "append", "clobber")
CONDITIONAL = "cond_clobber"
STACKED = "stacked"  # the mode of sites: strict, but each `scan` around one adds an axis

SITE, FACTOR = "random_variable", "factor"  # the tags that models use

# Scopes ride on JAX's name stack: it compiles to nothing, and a cached trace keeps it relative to the call.
NEST_PREFIX = "ppl.nest:"


@dataclasses.dataclass(frozen=True, repr=False)
class TagInfo:
    """What the leaves of one tagged pytree share."""

    tag: Hashable
    name: str
    mode: str
    tree: Any

    def __repr__(self) -> str:
        return f"{self.tag}:{self.name}"


def annotation(name: str) -> Primitive:
    """A primitive that returns its first operand, which `vmap` maps wherever it maps any other.

    The parameters `in_axes` and `vmaps` (names and sizes), if present, record each `vmap` around it.
    """

    def transpose(cotangent: Any, _: Any, *others: Any, **params: Any) -> list[Any]:
        return [cotangent, *(ad.Zero(x.aval) if ad.is_undefined_primal(x) else None for x in others)]

    def batch(axis: Any, operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
        if axes[0] is None and any(other is not None for other in axes):
            operands, axes = (jax.lax.broadcast(operands[0], (axis.size,)), *operands[1:]), (0, *axes[1:])
        if "in_axes" in params:
            params["in_axes"] = (tuple(axes), *params["in_axes"])
        if "vmaps" in params:
            params["vmaps"] = (
                (axis.name if isinstance(axis.name, str) else None, axis.size),
                *params["vmaps"],
            )
        return primitive.bind(*operands, **params), axes[0]

    primitive = Primitive(name)
    primitive.def_impl(lambda value, *_, **params: value)
    primitive.def_abstract_eval(lambda value, *_, **params: value)
    mlir.register_lowering(primitive, lambda context, value, *_, **params: [value])
    ad.primitive_jvps[primitive] = lambda xs, slopes, **params: (primitive.bind(*xs, **params), slopes[0])
    ad.primitive_transposes[primitive] = transpose
    batching.fancy_primitive_batchers[primitive] = batch
    return primitive


sow_p = annotation("sow")  # operands: one leaf and, in the conditional mode, a predicate
tie_p = annotation("tie_in")  # operands: a value, and those that it is made to depend on


@dataclasses.dataclass(frozen=True)
class FactorEffect(jax.debug.DebugEffect):
    """Nothing reads a factor, so without an effect `grad` would prune it from a `jit`, `scan` or `cond`."""


mlir.lowerable_effects.add_type(FactorEffect)  # `jax.export` looks for it there by name
sow_p.def_effectful_abstract_eval(
    lambda value, *_, label, **params: (value, {FactorEffect()} if label.tag == FACTOR else set())
)


def require_name(name: Any, what: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"Expected the {what} to be a string, but got {type(name).__name__}: {name!r:.80}")


def _array(leaf: Any, what: str) -> jax.Array:
    try:
        return leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)
    except (TypeError, ValueError):
        raise TypeError(
            f"Expected {what} to hold arrays, but got {type(leaf).__name__}: {leaf!r:.80}"
        ) from None


def tagged(value: Any, tag: Hashable, name: str, mode: str, *predicate: Any) -> Any:
    """Binds `sow_p` on each leaf. A pytree with no leaves is recorded by a placeholder."""
    require_name(name, "name")
    leaves, label = jax.tree.leaves(value), TagInfo(tag, name, mode, jax.tree.structure(value))
    results = [
        sow_p.bind(_array(leaf, repr(name)), *predicate, label=label, leaf=number, in_axes=(), vmaps=())
        for number, leaf in enumerate(leaves or [False])
    ]
    return jax.tree.unflatten(label.tree, results[: len(leaves)])


def tie_in(x: Any, y: Any) -> Any:
    """Returns `y`, made to depend on `x`: a `vmap` that maps `x` maps it too. Both may be pytrees."""
    anchors = [_array(leaf, "the first argument of ppl.tie_in") for leaf in jax.tree.leaves(x)]
    if not anchors:
        return y
    return jax.tree.map(lambda leaf: tie_p.bind(_array(leaf, "a tied value"), *anchors), y)


def sow(value: Any, *, tag: Hashable, name: str, mode: str = "strict", key: Any = None) -> Any:
    """Returns `value`, a pytree, tagged so that `harvest` can collect or replace it.

    Args:
      value: what to tag.
      tag: the family of names. A harvest handles one tag.
      name: the value's name within the tag.
      mode: what a repeat of the name means. "strict": an error. "append": the values are stacked along a
        new first axis, which is how to collect from `scan`. "clobber": the last one wins.
      key: a value to tie this one to, as by `tie_in`.
    """
    if mode not in MODES:
        hint = " For that mode, use ppl.sow_cond." if mode == CONDITIONAL else ""
        raise ValueError(f"Expected mode to be one of {MODES}, but got {mode!r}.{hint}")
    return tagged(tie_in(key, value), tag, name, mode)


def sow_cond(
    value: Any, pred: Any, *, tag: Hashable, name: str, mode: str = CONDITIONAL, key: Any = None
) -> Any:
    """`sow` in the "clobber" mode, only when the scalar `pred` holds. If it never does, zeros are reaped."""
    if mode != CONDITIONAL:
        raise ValueError(f"ppl.sow_cond has only the mode {CONDITIONAL!r}, but got {mode!r}.")
    if np.shape(pred):
        raise ValueError(f"Expected a scalar predicate for {name!r}, but got shape {np.shape(pred)}.")
    return tagged(tie_in(key, value), tag, name, mode, jnp.asarray(pred, bool))


def nest(f: Callable[..., Any], *, scope: str) -> Callable[..., Any]:
    """Returns `f` with its tagged values filed in a dictionary of their own, under the name `scope`."""
    require_callable(f, "nest")
    require_name(scope, "scope")

    @functools.wraps(f, updated=())
    def nested(*args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(NEST_PREFIX + scope):
            return f(*args, **kwargs)

    return nested
