"""Steps that a CPU takes sooner in another form.

For a float64 logarithm, JAX 0.10 calls the C library once for each element, which also keeps the steps around
that call from vectorising. The forms here are within three roundings of it. Small arrays, and other devices,
keep JAX's own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ppl._src.special.elementary import log_near_one

FEW = 32  # elements, up to which an array's code is left as it is
SHORT = 4  # elements of an axis that is written out, since XLA vectorises no short one
LARGE = 1024  # elements, from which on speed counts for more than the time to compile


def has_many(array: Any) -> bool:
    """For an array or its type. One whose size is symbolic has not."""
    return isinstance(size := getattr(array, "size", 0), int) and size > FEW


def _from_arithmetic(x: Any, x_minus_one: Any) -> Any:
    # The division makes XLA store the result, as it would a logarithm. The `where` keeps a sum from taking
    # in the arithmetic, which it would interpret slowly.
    tiny = np.finfo(x.dtype).tiny
    is_plain = (x >= tiny) & (x < np.inf)
    log = log_near_one(jnp.abs(x), x_minus_one) / jnp.where(is_plain, 1, 0.0)
    is_zero = jnp.abs(x) < tiny  # XLA would take `x >= 0` for granted of an absolute value, even a NaN
    return jnp.where(is_plain, log, jnp.where(x > 1, x, jnp.where(is_zero, -np.inf, np.nan)))


def _primitive(plain: Callable[[Any], Any], shift: int) -> Primitive:
    """For the function `log(x + shift)`."""
    primitive = Primitive(f"quick_{plain.__name__}")

    def on_cpu(x: Any) -> Any:
        if (
            x.dtype != np.float64
            or (isinstance(x.size, int) and x.size < LARGE)
            or jax.__version_info__ >= (0, 11)
        ):
            return plain(x)
        return _from_arithmetic(x + 1, x) if shift else _from_arithmetic(x, x - 1)

    primitive.def_impl(plain)
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(plain, multiple_results=False))
    mlir.register_lowering(primitive, mlir.lower_fun(on_cpu, multiple_results=False), "cpu")
    ad.defjvp(primitive, lambda change, x: change / (x + 1 if shift else x))
    batching.defvectorized(primitive)
    return primitive


_LOG, _LOG1P = _primitive(jnp.log, 0), _primitive(jnp.log1p, 1)


def log(x: Any) -> Any:
    return _LOG.bind(x) if has_many(x) else jnp.log(x)


def log1p(x: Any) -> Any:
    return _LOG1P.bind(x) if has_many(x) else jnp.log1p(x)


@jax.jit
def logaddexp(a: Any, b: Any) -> Any:
    """Its slopes reuse its one exponential."""
    is_first, is_endless = a > b, jnp.isinf(a) & jnp.isinf(b)
    gap = jnp.where(is_endless, 0, jnp.where(is_first, b - a, a - b))
    return jnp.where(is_first, a, b) + log1p(jnp.exp(gap))


@jax.custom_jvp
def power(x: Any, exponent: Any) -> Any:
    """For a positive x, and an exponent that has been rounded. Its slope takes no second power.

    That rounding costs |log result| / 2 roundings. A large float64 array loses up to three times as many.
    """
    is_large = has_many(x) and x.size >= LARGE and x.dtype == np.float64
    return jnp.exp(exponent * log(x)) if is_large else x**exponent


power.defjvps(
    lambda change, value, x, exponent: change * (exponent * (value / x)),
    lambda change, value, x, exponent: change * (value * log(x)),
)


def _times(matrix: Any, vector: Any) -> Any:
    return jnp.matmul(matrix, vector, precision="highest")


def _by_columns(matrix: Any, vector: Any) -> Any:
    return functools.reduce(jnp.add, (matrix[:, i] * vector[i] for i in range(len(vector))))


_THIN = Primitive("thin_product")
_THIN.def_impl(_times)
_THIN.def_abstract_eval(lambda matrix, _: matrix.update(shape=matrix.shape[:1]))
mlir.register_lowering(_THIN, mlir.lower_fun(_times, multiple_results=False))
mlir.register_lowering(_THIN, mlir.lower_fun(_by_columns, multiple_results=False), "cpu")
ad.defjvp(
    _THIN, lambda change, _, vector: _times(change, vector), lambda change, matrix, _: _times(matrix, change)
)
batching.fancy_primitive_batchers[_THIN] = lambda _, operands, axes: (
    (_times(*operands), None) if set(axes) == {None} else (jax.vmap(_times, tuple(axes))(*operands), 0)
)


def thin_product(matrix: Any, vector: Any) -> Any:
    """For a few columns of the vector's dtype. It fuses with the steps that read it."""
    return _THIN.bind(matrix, vector)
