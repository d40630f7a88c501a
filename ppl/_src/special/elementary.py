"""Polynomials and logarithms from arithmetic alone.

On CPU, XLA calls the C library once per element for a float64 `log`; these forms vectorise.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def _horner(x: Array, coefficients: Sequence[float]) -> Array:
    # A long polynomial is split into even and odd halves, which the processor overlaps.
    if len(coefficients) > 8:
        square = x * x
        return _horner(square, coefficients[::2]) + x * _horner(square, coefficients[1::2])
    constants = np.asarray(coefficients, x.dtype)
    total = lax.full_like(x, constants[-1])
    for constant in constants[-2::-1]:
        total = lax.add(lax.mul(total, x), constant)
    return total


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """`sum(c[k] * x**k)`."""
    return _horner(x, coefficients)


@polynomial.defjvp
def _polynomial_jvp(
    coefficients: Sequence[float], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    # Autodiff of Horner's rule reuses every partial sum, and XLA then compiles a kernel for each.
    slope = polynomial(*primals, [k * c for k, c in enumerate(coefficients)][1:] or [0.0])
    return polynomial(*primals, coefficients), slope * tangents[0]


def _log_scaled(exponent: Array, ratio: Array) -> Array:
    """`log(2**exponent * (1 + ratio) / (1 - ratio))`, for `|ratio| <= 1/5`."""
    terms = 11 if ratio.dtype == np.float64 else 5
    square = ratio * ratio
    correction = square * polynomial(square, [2 / (2 * k + 1) for k in range(1, terms)])
    return exponent.astype(ratio.dtype) * float(np.log(2)) + (2 * ratio + ratio * correction)


def divide(x: Array, y: Array) -> Array:
    """`x / y` for a quotient with several users, at which XLA would otherwise end a fusion."""
    return x * (1 / y)


def _scale_towards(x: Array, target: Array) -> tuple[Array, Array]:
    """`(e, m)` with `x = 2**e * m` and `m` within a factor 1.5 of `target`; both positive and normal."""
    info = np.finfo(x.dtype)
    integer = np.dtype(f"int{info.bits}")
    bits, target_bits = (lax.bitcast_convert_type(value, integer) for value in (x, target))
    exponent = (bits - target_bits + (1 << (info.nmant - 1))) >> info.nmant
    return exponent.astype(np.int32), lax.bitcast_convert_type(bits - (exponent << info.nmant), x.dtype)


def log_near_one(x: Array, x_minus_one: Array) -> Array:
    """`log(x)` for positive normal `x`, taking the digits that `x` has lost near 1 from `x_minus_one`."""
    exponent, mantissa = _scale_towards(x, jnp.ones_like(x))
    excess = jnp.where(exponent == 0, x_minus_one, mantissa - 1)
    return _log_scaled(exponent, divide(excess, 2 + excess))


@jax.custom_jvp
def log_ratio(x: Array, y: Array) -> Array:
    """`log(x / y)` for positive normal numbers, without the quotient's rounding or underflow."""
    exponent, mantissa = _scale_towards(x, y)
    return _log_scaled(exponent, divide(mantissa - y, mantissa + y))


@log_ratio.defjvp
def _log_ratio_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (x, y), (dx, dy) = primals, tangents
    return log_ratio(x, y), dx / x - dy / y
