"""Checks of the samplers' arguments. Each takes the public function's name, for its error message."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

Shape = tuple[int, ...]
OutSharding = NamedSharding | PartitionSpec | None


def typed_key(name: str, key: Any) -> Array:
    """A single typed key, from a typed or a raw one."""
    dtype = getattr(key, "dtype", None)
    if dtype is None or not (jnp.issubdtype(dtype, jax.dtypes.prng_key) or dtype == np.uint32):
        given = type(key).__name__ if dtype is None else f"an array of {dtype}"
        raise TypeError(f"{name}: `key` must be a PRNG key, such as jax.random.key(0), but it is {given}.")
    if not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    if key.ndim:
        raise ValueError(f"{name}: `key` must be a single key, but it has shape {key.shape}. Use jax.vmap.")
    return key


def float_dtype(name: str, dtype: DTypeLike | None) -> np.dtype:
    """The dtype to return: `float` and None mean JAX's default float."""
    canonical = jax.dtypes.canonicalize_dtype(float if dtype is None else dtype)
    if not jnp.issubdtype(canonical, jnp.floating):
        raise ValueError(f"{name}: `dtype` must be a float dtype, but it is {canonical}.")
    return np.dtype(canonical)


def real_array(name: str, argument: str, value: ArrayLike) -> Array:
    """A parameter as an array of real numbers."""
    # A Python integer may be too large for JAX's integer types.
    array = jnp.asarray(float(value) if isinstance(value, int) else value)
    if not jnp.isdtype(array.dtype, ("bool", "integral", "real floating")):
        raise TypeError(f"{name}: `{argument}` must be real, but it has dtype {array.dtype}.")
    return array


def result_shape(name: str, shape: int | Sequence[int] | None, **parameters: Shape) -> Shape:
    """`shape`, if every parameter broadcasts to it; with None, the parameters' common shape."""
    described = " and ".join(f"`{argument}` of shape {own}" for argument, own in parameters.items())
    try:
        common = np.broadcast_shapes(*parameters.values())
    except ValueError:
        raise ValueError(f"{name}: {described} do not broadcast together.") from None
    if shape is None:
        return common
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise TypeError(f"{name}: `shape` must be a tuple of static integers, but it is {shape!r}.") from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"{name}: `shape` must have no negative size, but it is {sizes}.")
    if len(common) > len(sizes) or any(own not in (1, size) for own, size in zip(common[::-1], sizes[::-1])):
        raise ValueError(f"{name}: {described} cannot be broadcast to shape={sizes}.")
    return sizes


def _check_method(name: str, method: str) -> None:
    """Admit the methods that `jax.random` has."""
    if method not in ("exact", "approximate"):
        raise ValueError(f"{name}: `method` must be 'exact' or 'approximate', but it is {method!r}.")


def sharded(parameter: Array, shape: Shape, out_sharding: OutSharding) -> Array:
    """`parameter`, laid out as the result should be; the draws follow their parameters' sharding."""
    if out_sharding is None:
        return parameter
    return jax.sharding.reshard(jnp.broadcast_to(parameter, shape), out_sharding)


def checked(
    name: str,
    key: Any,
    shape: Sequence[int] | None,
    dtype: DTypeLike | None,
    out_sharding: OutSharding,
    method: str = "exact",
    **parameters: ArrayLike,
) -> tuple[Any, ...]:
    """The key, the parameters, the shape and the dtype, for a sampler of scalars."""
    _check_method(name, method)
    arrays = {argument: real_array(name, argument, value) for argument, value in parameters.items()}
    shape = result_shape(name, shape, **{argument: array.shape for argument, array in arrays.items()})
    laid_out = [sharded(array, shape, out_sharding) for array in arrays.values()]
    return typed_key(name, key), *laid_out, shape, float_dtype(name, dtype)
