"""The public samplers.

Each checks its arguments and then makes one call to the jitted function of the same name with a leading
underscore. `log_prob` recognises a draw by that call.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from ppl._src.samplers.arguments import (
    OutSharding,
    Shape,
    checked,
    float_dtype,
    real_array,
    result_shape,
    sharded,
    typed_key,
)
from ppl._src.samplers.bits import block, make_streams
from ppl._src.samplers.normal import normal_from_bits
from ppl._src.samplers.primitives import draw_gamma, draw_gradient
from ppl._src.samplers.shapes import promote_shapes
from ppl._src.samplers.simplex import draw_beta, draw_dirichlet

_sampler = functools.partial(jax.jit, static_argnames=("shape", "dtype"))

# The rejection loop counts its blocks up from zero and never gets this far.
_NORMAL_BLOCK = 2**30


def _widen(parameter: Array, dtype: np.dtype) -> Array:
    """`parameter` in the dtype to compute in: floats narrower than 32 bits are only rounded to at the end."""
    return parameter.astype(np.float64 if dtype == np.float64 else np.float32)


def standard_gamma(
    key: Array, alpha: ArrayLike, shape: Sequence[int] = (), dtype: DTypeLike = float
) -> Array:
    """Draw exactly from the gamma law with density `z**(alpha - 1) exp(-z) / Gamma(alpha)`.

    The draws are differentiable in `alpha`, to any order.

    Args:
      key: a PRNG key, typed or raw.
      alpha: the shape parameter. Zero gives 0, infinity gives infinity; a negative or NaN value gives NaN.
      shape: the result's shape, to which `alpha` is broadcast. If empty, `alpha`'s own.
      dtype: the result's float dtype.
    """
    name = "standard_gamma"
    alpha = real_array(name, "alpha", alpha)
    shape = result_shape(name, shape if np.size(shape) else None, alpha=alpha.shape)
    return _standard_gamma(typed_key(name, key), alpha, shape=shape, dtype=float_dtype(name, dtype))


@_sampler
def _standard_gamma(key: Array, alpha: Array, shape: Shape, dtype: np.dtype) -> Array:
    return draw_gamma(make_streams(key, shape), _widen(alpha, dtype), log_space=False).astype(dtype)


def standard_gamma_grad(alpha: ArrayLike, sample: ArrayLike) -> Array:
    """The derivative of a gamma draw in its shape, at a fixed quantile: `-(dP/dalpha) / pdf`.

    It is differentiable in both arguments, to any order. It is 0 where `sample` is 0, and NaN where either
    argument is negative or NaN.

    Args:
      alpha: the shape parameter.
      sample: the draw; it broadcasts with `alpha`.
    """
    name = "standard_gamma_grad"
    alpha, sample = real_array(name, "alpha", alpha), real_array(name, "sample", sample)
    result_shape(name, None, alpha=alpha.shape, sample=sample.shape)
    dtype = jnp.result_type(alpha, sample, float)
    return draw_gradient(_widen(alpha, dtype), _widen(sample, dtype)).astype(dtype)


def gamma(
    key: Array,
    a: ArrayLike,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    *,
    method: str = "exact",
    out_sharding: OutSharding = None,
) -> Array:
    """Draw from the gamma law of unit scale; `standard_gamma` with the signature of `jax.random.gamma`.

    Args:
      key: a PRNG key, typed or raw.
      a: the shape parameter. Zero gives 0, infinity gives infinity, and a negative or NaN value gives NaN.
      shape: the result's shape, to which `a` is broadcast. By default, `a`'s own.
      dtype: the result's float dtype. By default, JAX's default float.
      method: accepted for compatibility; "exact" and "approximate" both give exact draws.
      out_sharding: the result's sharding, over explicit mesh axes.
    """
    return _gamma(*checked("gamma", key, shape, dtype, out_sharding, method, a=a))


@_sampler
def _gamma(key: Array, a: Array, shape: Shape, dtype: np.dtype) -> Array:
    return draw_gamma(make_streams(key, shape), _widen(a, dtype), log_space=False).astype(dtype)


def loggamma(
    key: Array,
    a: ArrayLike,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    *,
    method: str = "exact",
    out_sharding: OutSharding = None,
) -> Array:
    """Draw the logarithm of what `gamma` draws, accurately even where that underflows.

    The arguments are those of `gamma`.
    """
    return _loggamma(*checked("loggamma", key, shape, dtype, out_sharding, method, a=a))


@_sampler
def _loggamma(key: Array, a: Array, shape: Shape, dtype: np.dtype) -> Array:
    return draw_gamma(make_streams(key, shape), _widen(a, dtype), log_space=True).astype(dtype)


def beta(
    key: Array,
    a: ArrayLike,
    b: ArrayLike,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    *,
    method: str = "exact",
    out_sharding: OutSharding = None,
) -> Array:
    """Draw from the beta law, with density proportional to `x**(a - 1) (1 - x)**(b - 1)`.

    Only a negative or NaN parameter gives NaN. The other arguments are those of `gamma`.
    """
    return _beta(*checked("beta", key, shape, dtype, out_sharding, method, a=a, b=b))


@_sampler
def _beta(key: Array, a: Array, b: Array, shape: Shape, dtype: np.dtype) -> Array:
    return draw_beta(key, _widen(a, dtype), _widen(b, dtype), shape).astype(dtype)


def dirichlet(
    key: Array,
    alpha: ArrayLike,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    *,
    out_sharding: OutSharding = None,
) -> Array:
    """Draw points of the simplex from the Dirichlet law, whose concentrations lie along `alpha`'s last axis.

    `shape` is the batch shape, by default `alpha.shape[:-1]`; the result has one more axis. Only a negative
    or NaN concentration gives NaN, in its whole point. The other arguments are those of `gamma`.
    """
    alpha = real_array("dirichlet", "alpha", alpha)
    if alpha.ndim == 0:
        raise ValueError("dirichlet: `alpha` is a scalar, but its last axis must hold the concentrations.")
    shape = result_shape("dirichlet", shape, **{"alpha[..., 0]": alpha.shape[:-1]})
    alpha = sharded(alpha, shape + alpha.shape[-1:], out_sharding)
    return _dirichlet(typed_key("dirichlet", key), alpha, shape=shape, dtype=float_dtype("dirichlet", dtype))


@_sampler
def _dirichlet(key: Array, alpha: Array, shape: Shape, dtype: np.dtype) -> Array:
    return draw_dirichlet(key, _widen(alpha, dtype), shape).astype(dtype)


def chisquare(
    key: Array,
    df: ArrayLike,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    *,
    method: str = "exact",
    out_sharding: OutSharding = None,
) -> Array:
    """Draw from the chi-square law with `df` degrees of freedom. The other arguments are those of `gamma`."""
    return _chisquare(*checked("chisquare", key, shape, dtype, out_sharding, method, df=df))


@_sampler
def _chisquare(key: Array, df: Array, shape: Shape, dtype: np.dtype) -> Array:
    return (2 * draw_gamma(make_streams(key, shape), _widen(df, dtype) / 2, log_space=False)).astype(dtype)


def t(
    key: Array,
    df: ArrayLike,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    *,
    out_sharding: OutSharding = None,
) -> Array:
    """Draw from Student's t law with `df` degrees of freedom.

    An infinite `df` gives a normal draw, and one that is not positive gives NaN. The other arguments are
    those of `gamma`.
    """
    return _t(*checked("t", key, shape, dtype, out_sharding, df=df))


@_sampler
def _t(key: Array, df: Array, shape: Shape, dtype: np.dtype) -> Array:
    (half_df,) = promote_shapes(_widen(df, dtype) / 2, shape=shape)
    streams = make_streams(key, shape)
    normal = normal_from_bits(block(streams, _NORMAL_BLOCK), half_df.dtype)
    infinite = half_df == np.inf
    # The barrier keeps a constant `df` from being folded, and so rounded differently.
    half_df = lax.optimization_barrier(jnp.where(infinite, 1, half_df))
    # In log space, because for a small `df` the gamma draw underflows long before the result overflows.
    log_variance = jnp.log(half_df) - draw_gamma(streams, half_df, log_space=True)
    # A normal that has rounded to zero must not meet a scale that has overflowed.
    unscaled = infinite | ((normal == 0) & (log_variance > 0))
    return (normal * jnp.exp(jnp.where(unscaled, 0, log_variance / 2))).astype(dtype)
