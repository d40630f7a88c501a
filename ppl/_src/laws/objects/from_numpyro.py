"""Where each distribution of NumPyro lives."""

from __future__ import annotations

import copy
import dataclasses
import math
import sys
from typing import Any

import jax
import jax.numpy as jnp

from ppl._src.laws.law import FromReals
from ppl._src.laws.objects import domains, wrappers
from ppl._src.laws.objects.classes import is_known_to_be, known_class, names
from ppl._src.laws.objects.description import (
    Describe,
    Description,
    Function,
    SampleKind,
    Type,
    enforced_log_density,
    last_axes,
)
from ppl._src.laws.objects.domains import Domain, atoms, integers, interval, on_domain
from ppl._src.laws.objects.families import point_masses
from ppl._src.laws.objects.steps import steps_of
from ppl._src.laws.objects.transformed import transformed

# These have no atoms unless their `support` is discrete. A class that is not listed may have some.
_AS_DECLARED = names(
    """AsymmetricLaplace AsymmetricLaplaceQuantile Beta BetaProportion CAR Cauchy Chi2 CirculantNormal Dagum
    Dirichlet DoublyTruncatedPowerLaw Exponential Gamma GaussianCopulaBeta GaussianRandomWalk
    GaussianStateSpace Gompertz Gumbel HalfCauchy HalfNormal InverseGamma InverseWishart
    InverseWishartCholesky Kumaraswamy LKJ LKJCholesky Laplace LeftTruncatedDistribution LeftTruncatedGamma
    Levy LogNormal LogUniform Logistic LowRankMultivariateNormal LowerTruncatedPowerLaw MatrixNormal
    MultivariateNormal MultivariateStudentT Normal Pareto ProjectedNormal RelaxedBernoulliLogits
    RightTruncatedDistribution RightTruncatedGamma SineBivariateVonMises SineSkewed SoftLaplace StudentT
    TwoSidedTruncatedDistribution TwoSidedTruncatedGamma Uniform VonMises Weibull Wishart WishartCholesky
    ZeroSumNormal BernoulliLogits BernoulliProbs BetaBinomial BetaNegativeBinomial BinomialLogits
    BinomialProbs CategoricalLogits CategoricalProbs DirichletMultinomial DiscreteUniform GammaPoisson
    NegativeBinomial2 NegativeBinomialLogits NegativeBinomialProbs GeometricLogits GeometricProbs
    MultinomialLogits MultinomialProbs OrderedLogistic Poisson"""
)
_CENSORED = "it gives the chance of an interval, for a value that `sample` does not censor"
_NOT_THEIR_LAWS = {
    **dict.fromkeys(
        names("LeftCensoredDistribution RightCensoredDistribution IntervalCensoredDistribution"), _CENSORED
    ),
    "TruncatedPolyaGamma": "each cuts an infinite series short in its own way",
    "Unit": "it is an arbitrary number",
}
_WRAPPERS = names(
    """Independent ExpandedDistribution MaskedDistribution TransformedDistribution FoldedDistribution
    MixtureSameFamily MixtureGeneral ZeroInflatedProbs ZeroInflatedPoisson HurdleProbs Delta GaussianCopula
    EulerMaruyama"""
)
_KNOWN = {*_AS_DECLARED, *_NOT_THEIR_LAWS, *_WRAPPERS}

_MATRICES = {
    "LowerCholesky": domains.CHOLESKY,
    "PositiveDefinite": domains.POSITIVE_DEFINITE,
    "CorrCholesky": domains.CORRELATION_CHOLESKY,
    "CorrMatrix": domains.CORRELATION,
}
_CONSTRAINTS = names(
    """Real GreaterThan GreaterThanEq LessThan LessThanEq Interval OpenInterval Circular Boolean
    IntegerInterval IntegerGreaterThan Multinomial Simplex Sphere ZeroSum"""
).union(_MATRICES)


def _declared_domain(d: Any) -> Domain | None:
    support = d.support
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    classes = (cls.__name__.lstrip("_") for cls in type(support).__mro__)
    name = next((name for name in classes if name in _CONSTRAINTS), None)
    low, high = getattr(support, "lower_bound", -domains.INF), getattr(support, "upper_bound", domains.INF)
    if name in _MATRICES:
        return _MATRICES[name]
    match name:
        case None:
            return None
        case "Circular":
            return domains.CIRCLE
        case "Boolean":
            return domains.BITS
        case "IntegerInterval" if known_class(d, ("CategoricalLogits", "CategoricalProbs")):
            return domains.categories(d.probs)
        case "IntegerInterval" | "IntegerGreaterThan":
            return integers(low, high)
        case "Multinomial":
            return domains.tallies(high, getattr(d, "probs", jnp.ones(d.event_shape)))
        case "Simplex":
            return domains.SIMPLEX
        case "Sphere":
            return domains.SPHERE
        case "ZeroSum":
            return _with_map(domains.zero_sum(support.event_dim), support)
    return interval(low, high)


def _with_map(domain: Domain, support: Any) -> Domain:
    """NumPyro's own map from the reals has its Jacobian in the convention of NumPyro's densities."""

    def from_reals(x: Type) -> FromReals:
        transform = sys.modules["numpyro.distributions.transforms"].biject_to(support)
        log_jacobian = lambda u: transform.log_abs_det_jacobian(u, transform(u)).sum()
        return FromReals(tuple(transform.inverse_shape(x.shape)), transform, log_jacobian)

    return dataclasses.replace(domain, from_reals=from_reals)


def _log_prob_of(d: Any, domain: Domain) -> Function:
    # NumPyro's own check of the support rejects some of its own float32 samples.
    unchecked = copy.copy(d)
    unchecked._validate_args = False
    return lambda x: unchecked.log_prob(x.astype(int) if domain.snap and x.dtype.kind == "f" else x)


def describe_numpyro(describe: Describe, d: Any, x: Type) -> Description | None:
    name = known_class(d, _KNOWN)
    base = lambda inner: describe(d.base_dist, inner)
    if name in _NOT_THEIR_LAWS:
        raise wrappers.not_its_law(d, _NOT_THEIR_LAWS[name])
    match name:
        case "Independent" | "ExpandedDistribution":
            return base(x)
        case "MaskedDistribution":
            return wrappers.unmasked(describe, d, d.base_dist, is_known_to_be(d._mask, True), x)
        case "TransformedDistribution" | "FoldedDistribution":
            return transformed(base, [step for t in d.transforms for step in steps_of(t)], x)
        case "MixtureSameFamily":
            log_weights = jax.nn.log_softmax(d.mixing_distribution.logits)
            return wrappers.mixture_of_family(describe, log_weights, d.component_distribution, x)
        case "MixtureGeneral":
            log_weights = jax.nn.log_softmax(d.mixing_distribution.logits)
            return wrappers.mixture_of_list(describe, log_weights, d.component_distributions, x)
        case "ZeroInflatedProbs" | "ZeroInflatedPoisson" | "HurdleProbs":
            return _with_an_atom_at_zero(d, base(x), name == "HurdleProbs")
        case "Delta":
            if not is_known_to_be(d.log_density, 0):
                raise wrappers.not_its_law(d, "it adds `log_density` to the mass of its one value")
            domain = atoms(jnp.expand_dims(d.v, -1 - d.event_dim), d.event_dim)
            return on_domain(domain, lambda value: jnp.zeros(value.shape).sum(last_axes(d.event_dim)), x)
        case "GaussianCopula":
            marginal = wrappers.own_domain(describe(d.marginal_dist, x), d)
            if marginal.kind is SampleKind.DISCRETE:
                raise wrappers.not_its_law(d, "its formula holds only for continuous marginals")
            return on_domain(marginal, _log_prob_of(d, marginal), x)
        case "MultivariateStudentT" if jnp.size(d.df) != math.prod(d.batch_shape):
            why = "its batch shares one chi-squared draw"
            raise wrappers.not_its_law(d, why, "Broadcast `df` to the batch shape.")
        case "EulerMaruyama":
            start = describe(d.init_dist, wrappers.type_of(d.init_dist, x.dtype))
            if start.kind is not SampleKind.CONTINUOUS or start.outside:
                return None
            return on_domain(domains.REALS, d.log_prob, x)
    declared = _declared_domain(d)
    if declared is None:
        return None
    if name is None and declared.kind is not SampleKind.DISCRETE:
        declared = dataclasses.replace(declared, kind=SampleKind.OTHER, surface=None, from_reals=None)
        return dataclasses.replace(on_domain(declared, _log_prob_of(d, declared), x), is_unknown=True)
    if name is None:
        return on_domain(declared, _log_prob_of(d, declared), x)
    return domains.of_family(d, name, declared, _log_prob_of(d, declared), x, vars(d))


def _with_an_atom_at_zero(d: Any, base: Description, is_hurdle: bool) -> Description:
    """A hurdle's base never gives zero, and an inflated one may."""
    if is_hurdle and base.kind is SampleKind.DISCRETE:
        own = wrappers.own_domain(base, d)
        base = on_domain(integers(jnp.maximum(own.low, 1), own.high), _beyond_zero(base), base.type)
    gate = jnp.broadcast_to(d.gate, d.batch_shape)
    logits = getattr(d, "gate_logits", None)
    pair = (
        (jnp.log(gate), jnp.log1p(-gate))
        if logits is None
        else (jax.nn.log_sigmoid(logits), jax.nn.log_sigmoid(-logits))
    )
    zero = on_domain(integers(0, 0), lambda value: jnp.zeros(value.shape, gate.dtype), base.type)
    zero = dataclasses.replace(zero, cumulative=point_masses(0, 0))
    return wrappers.mixture(jnp.stack(pair, -1), [zero, base], 0, base.type)


def _beyond_zero(base: Description) -> Function:
    zeros = jnp.zeros(base.type.shape, base.type.dtype)
    return lambda value: base.log_density(value) - jnp.log(-jnp.expm1(enforced_log_density(base, zeros, 0)))
