"""Hidden values as functions of coordinates that run over all the reals, or over the counts from zero."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

from ppl._src.analysis.ranges import REALS
from ppl._src.density import supports
from ppl._src.density.draws import log_terms
from ppl._src.density.integrate.gaussian.opening import with_covariance
from ppl._src.density.simulator import Draw
from ppl._src.errors import Refusal
from ppl._src.ir.markers import batched
from ppl._src.laws import continuous
from ppl._src.laws.law import Law
from ppl._src.laws.multivariate import DIRICHLET, MULTIVARIATE_NORMAL
from ppl._src.laws.objects.from_reals import log_chances
from ppl._src.special.logarithms import bounded_exp, log_sigmoids
from ppl._src.special.saddle import log_beta_kernel


def _sum(*terms: Any) -> Any:
    return sum(terms[1:], terms[0])


def _gamma(u: Any, shape: Any) -> tuple[Any, Any]:
    return bounded_exp(u), _sum(*continuous.LOG_GAMMA.addends(u, shape))


def _chi_square(u: Any, df: Any) -> tuple[Any, Any]:
    x, log_density = _gamma(u, df / 2)
    return 2 * x, log_density


def _beta(u: Any, a: Any, b: Any) -> tuple[Any, Any]:
    kernel = log_beta_kernel(*jnp.broadcast_arrays(*log_sigmoids(u), a, b))
    return jax.nn.sigmoid(u), kernel + continuous.BETA.fault(a, b)


def _uniform(u: Any, low: Any, high: Any) -> tuple[Any, Any]:
    log_density = jnp.add(*log_sigmoids(u)) + continuous.UNIFORM.fault(low, high)
    return low + (high - low) * jax.nn.sigmoid(u), log_density


def _dirichlet(u: Any, alpha: Any) -> tuple[Any, Any]:
    logs = log_chances(u)
    log_density = (alpha * logs - gammaln(alpha)).sum(-1) + gammaln(alpha.sum(-1))
    return jnp.exp(logs), jnp.where((alpha > 0).all(-1), log_density, jnp.nan)


# The value, and the coordinates' log density, which stays right where the value rounds to a bound.
_IN_COORDINATES: dict[Law, Callable[..., tuple[Any, Any]]] = {
    continuous.EXPONENTIAL: lambda u: (bounded_exp(u), u - bounded_exp(u)),
    continuous.GAMMA: _gamma,
    continuous.CHI_SQUARE: _chi_square,
    continuous.BETA: _beta,
    continuous.UNIFORM: _uniform,
    DIRICHLET: _dirichlet,
    MULTIVARIATE_NORMAL: lambda u, *p: (with_covariance(u, *p), _sum(*continuous.NORMAL.addends(u))),
}


def type_of(draw: Draw) -> jax.ShapeDtypeStruct:
    """The type of a hidden draw's coordinates."""
    if draw.law.gives_labels and math.isfinite(_least(draw)):
        return jax.ShapeDtypeStruct(draw.shape, jnp.result_type(float))
    if draw.law.discrete or draw.law.atoms or draw.law.support.varies:
        raise Refusal(f"no rule integrates over a hidden `{draw.law.name}` draw", draw.location)
    return jax.ShapeDtypeStruct(
        supports.unconstrained_shape(draw), jnp.promote_types(draw.dtype, jnp.float32)
    )


def _least(draw: Draw) -> float:
    low = draw.law.bounds(*[REALS] * len(draw.equation.invars[1:])).low
    return 0 if draw.is_label and not math.isfinite(low) else low


def placed(draw: Draw, operands: Sequence[Any], u: Any) -> tuple[Any, Any]:
    """A `Placer`, which reports the log density of the coordinates in as many terms as it can."""
    law, parameters = draw.law, operands[1:]
    in_axes = tuple((0, *axes[1:]) for axes in draw.equation.params["in_axes"])
    if law.discrete:
        x = (jnp.maximum(jnp.round(u), 0) + _least(draw)).astype(draw.dtype)
        return x, log_terms(draw.equation, x, parameters)
    if law in _IN_COORDINATES:
        x, log_density = batched(_IN_COORDINATES[law], in_axes)(
            u, *(jnp.asarray(p, u.dtype) for p in parameters)
        )
        return x.astype(draw.dtype), log_density
    if law.event_rank:
        x, log_density, log_jacobian = supports.constrained(draw, parameters, u)
        return x, log_density + log_jacobian
    forward = batched(supports.from_reals(draw), in_axes)
    x, slopes = jax.jvp(lambda u: forward(u, *parameters), [u], [jnp.ones_like(u)])
    terms = log_terms(draw.equation, x.astype(draw.dtype), parameters)
    return x.astype(draw.dtype), terms if x is u else terms + jnp.log(jnp.abs(slopes))
