"""A cumulative product whose derivatives never divide, and so are right at zeros."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


def cumprod(x: ArrayLike) -> Array:
    """The cumulative product of `x` along its last axis.

    Derivatives of every order are exact where `x` holds zeros.

    Raises:
      ValueError: if `x` is a scalar.
    """
    x = jnp.asarray(x)
    if x.ndim == 0:
        raise ValueError("cumprod: `x` is a scalar, but the product runs along its last axis.")
    return _cumprod(x.astype(int) if x.dtype == bool else x)


@jax.custom_jvp
def _cumprod(x: Array) -> Array:
    return lax.cumprod(x, axis=x.ndim - 1)


@_cumprod.defjvp
def _cumprod_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # A tree of multiplications has the product rule for its derivative, at every order.
    tangent = jax.jvp(lambda x: lax.associative_scan(lax.mul, x, axis=x.ndim - 1), primals, tangents)[1]
    return _cumprod(*primals), tangent
