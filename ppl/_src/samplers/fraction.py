"""The gradient of a gamma draw by continued fractions, for small shapes and for the far tails of large ones.

Each tail of the gamma law has a fraction `F = 1 / (b_0 + a_1 / (b_1 + a_2 / (b_2 + ...)))`:

    lower (Perron)     b_n = 1 + a - z + n      a_n = n z          P = z pdf(z) (1 + z F) / a
    upper (Legendre)   b_n = 1 + z - a + 2 n    a_n = n (a - n)    Q = z pdf(z) F

They have one form, so a single recurrence with selected coefficients evaluates whichever converges faster.
With `D = log(z) - digamma(a + 1)`, the elasticity `(a / z) dz/da` is

    lower   -D (1 + z F) - z dF/da          upper   (1 + a D) F + a dF/da.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ppl._src.special.elementary import log_ratio, polynomial

_TERMS = {"float32": 18, "float64": 48}
# The upper fraction converges slowly below this draw, and the lower formula cancels above it.
_CROSSOVER = {"float32": 1.0, "float64": 1.75}
_DIGAMMA_SHIFT = {"float32": 3, "float64": 9}
# B_2k / 2k, the coefficients of digamma's expansion.
_STIRLING = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12, -3617 / 8160)

_Convergent = tuple[Array, Array, Array]


def _log_minus_digamma(alpha: Array, sample: Array, log_space: bool) -> Array:
    """`log(z) - digamma(alpha + 1)`, by Stirling's series at a shifted argument."""
    shift = _DIGAMMA_SHIFT[alpha.dtype.name]
    shifted = alpha + shift
    log_part = sample - log_ratio(shifted, jnp.ones_like(alpha)) if log_space else log_ratio(sample, shifted)
    step = 1 / shifted
    stirling = step * (0.5 + step * polynomial(step * step, _STIRLING))
    return log_part + sum((1 / (alpha + k) for k in range(shift - 1, 0, -1)), stirling)


def _fraction(alpha: Array, z: Array, upper: Array, unroll: bool) -> tuple[Array, Array]:
    """`F` and `dF/da`, summed backward as a numerator and denominator, with no division per term."""
    terms = _TERMS[alpha.dtype.name]
    # The value does not depend on this scale, which keeps the pair within range.
    scale = lax.stop_gradient(1 / (abs(alpha - z) + terms / 3))
    b_start = scale * (1 + jnp.where(upper, z - alpha, alpha - z))
    b_step = jnp.where(upper, 2 * scale, scale)
    b_slope = jnp.where(upper, -scale, scale)
    a_start = scale * jnp.where(upper, alpha, z) * scale
    a_slope = jnp.where(upper, scale * scale, 0)

    def add_term(convergent: _Convergent, n: ArrayLike) -> _Convergent:
        # The fraction from term n on is top / bottom, and its derivative is cross / bottom**2.
        top, bottom, cross = convergent
        weighted = n * top
        a_over_n = a_start - n * a_slope
        return (
            bottom,
            (b_start + (n - 1) * b_step) * bottom + a_over_n * weighted,
            -(n * a_over_n * cross + bottom * (b_slope * bottom + a_slope * weighted)),
        )

    convergent = jnp.ones_like(scale), b_start + terms * b_step, -b_slope
    counts = np.arange(terms, 0, -1, dtype=alpha.dtype)
    if unroll:
        top, bottom, cross = functools.reduce(add_term, counts, convergent)
    else:
        (top, bottom, cross), _ = lax.scan(lambda c, n: (add_term(c, n), None), convergent, counts)
    reciprocal = 1 / bottom
    return scale * top * reciprocal, scale * cross * reciprocal * reciprocal


def elasticity(alpha: Array, sample: Array, *, log_space: bool, unroll: bool) -> Array:
    """`(a / z) dz/da` at the draw `z`, which `sample` holds as `log(z)` in log space."""
    z = jnp.exp(sample) if log_space else sample
    upper = z > jnp.maximum(alpha, _CROSSOVER[alpha.dtype.name])
    fraction, slope = _fraction(alpha, z, upper, unroll)
    distance = _log_minus_digamma(alpha, sample, log_space)
    return jnp.where(
        upper,
        fraction + alpha * (distance * fraction + slope),
        -distance * (1 + z * fraction) - z * slope,
    )
