"""What the gamma primitives have in common: elementwise, with operands of one rank that broadcast."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching


def elementwise_primitive(name: str) -> Primitive:
    """A primitive with evaluation, abstract evaluation and batching; its last operand gives the dtype."""
    primitive = Primitive(name)
    primitive.def_impl(functools.partial(_evaluate, primitive))
    primitive.def_abstract_eval(_abstract_eval)
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive)
    return primitive


@functools.cache
def _compiled(primitive: Primitive, **params: Any) -> Callable[..., Array]:
    return jax.jit(functools.partial(primitive.bind, **params))


def _evaluate(primitive: Primitive, *operands: Array, **params: Any) -> Array:
    with jax.disable_jit(False):
        return _compiled(primitive, **params)(*operands)


def _abstract_eval(*operands: ShapedArray, **params: Any) -> ShapedArray:
    # Shape, sharding and variation over `shard_map` axes all combine as they do in a sum.
    def total(*values: Array) -> Array:
        return functools.reduce(jnp.add, (value.astype(operands[-1].dtype) for value in values))

    return jax.make_jaxpr(total)(*operands).out_avals[0].update(weak_type=False)


def _batch(
    primitive: Primitive, operands: Sequence[Array], axes: Sequence[int | None], **params: Any
) -> tuple[Array, int]:
    aligned = (x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes))
    return primitive.bind(*aligned, **params), 0
