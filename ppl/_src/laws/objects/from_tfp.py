"""Where each distribution of TensorFlow Probability lives."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ppl._src.errors import Refusal
from ppl._src.laws.objects import domains, wrappers
from ppl._src.laws.objects.classes import is_known_to_be, known_class, names
from ppl._src.laws.objects.description import (
    Describe,
    Description,
    SampleKind,
    Type,
    enforced_log_density,
    filled,
    typed_like,
)
from ppl._src.laws.objects.domains import INF, Domain, atoms, categories, integers, interval, tallies
from ppl._src.laws.objects.steps import steps_of
from ppl._src.laws.objects.transformed import transformed


def _all(classes: str, domain: Domain | Callable[[Any], Domain]) -> dict[str, Callable[[Any], Domain]]:
    return dict.fromkeys(names(classes), (lambda d: domain) if isinstance(domain, Domain) else domain)


def _extreme_value(d: Any) -> Domain:
    edge = d.loc - d.scale / jnp.where(d.concentration == 0, 1, d.concentration)
    return interval(jnp.where(d.concentration > 0, edge, -INF), jnp.where(d.concentration < 0, edge, INF))


def _generalized_pareto(d: Any) -> Domain:
    return interval(d.loc, _extreme_value(d).high)


def _matrices(domain: Domain) -> Callable[[Any], Domain]:
    def unless_factored(d: Any) -> Domain:
        if d.input_output_cholesky:
            why = "it samples a Cholesky factor, and gives the density of the whole matrix"
            raise wrappers.not_its_law(d, why, "Set `input_output_cholesky=False`, or use `CholeskyLKJ`.")
        return domain

    return unless_factored


def _ordinal(d: Any) -> Domain:
    return categories(d.categorical_log_probs())


_DOMAINS = {
    **_all(
        """Normal Cauchy Laplace Logistic StudentT Gumbel Moyal JohnsonSU LambertWNormal GeneralizedNormal
        DoublesidedMaxwell ExpGamma ExpInverseGamma ExponentiallyModifiedGaussian NormalInverseGaussian
        SigmoidBeta TwoPieceNormal TwoPieceStudentT MultivariateNormalLinearOperator MultivariateNormalDiag
        MultivariateNormalTriL MultivariateNormalFullCovariance MultivariateNormalDiagPlusLowRank
        MultivariateNormalLowRankUpdateLinearOperatorCovariance MultivariateStudentTLinearOperator
        MultivariateNormalPrecisionFactorLinearOperator MatrixNormalLinearOperator MatrixTLinearOperator
        GaussianProcess GaussianProcessRegressionModel VariationalGaussianProcess StudentTProcess
        StudentTProcessRegressionModel MultiTaskGaussianProcess MultiTaskGaussianProcessRegressionModel
        LinearGaussianStateSpaceModel""",
        domains.REALS,
    ),
    **_all(
        """Gamma Exponential Chi Chi2 NoncentralChi2 HalfNormal InverseGamma InverseGaussian LogNormal
        LogLogistic Weibull GammaGamma""",
        domains.POSITIVE,
    ),
    **_all("Beta Kumaraswamy LogitNormal ContinuousBernoulli RelaxedBernoulli", domains.UNIT),
    **_all(
        "Uniform Triangular PERT Bates TruncatedNormal TruncatedCauchy", lambda d: interval(d.low, d.high)
    ),
    **_all("HalfCauchy HalfStudentT", lambda d: interval(d.loc)),
    "Pareto": lambda d: interval(d.scale),
    "GeneralizedPareto": _generalized_pareto,
    "GeneralizedExtremeValue": _extreme_value,
    **_all("VonMises", domains.CIRCLE),
    **_all("Bernoulli ProbitBernoulli DeterminantalPointProcess", domains.BITS),
    **_all("Poisson Geometric NegativeBinomial PoissonLogNormalQuadratureCompound", domains.COUNTS),
    **_all("Binomial BetaBinomial", lambda d: integers(0, d.total_count)),
    **_all("Zipf", integers(1)),
    **_all("Skellam", integers()),
    **_all("OrderedLogistic StoppingRatioLogistic", _ordinal),
    "Categorical": lambda d: categories(d.logits_parameter()),
    "OneHotCategorical": lambda d: tallies(1, d.logits_parameter()),
    "Multinomial": lambda d: tallies(d.total_count, d.logits_parameter()),
    "DirichletMultinomial": lambda d: tallies(d.total_count, d.concentration),
    "PlackettLuce": lambda d: domains.permutations(d.scores.shape[-1]),
    "FiniteDiscrete": lambda d: atoms(d.outcomes, 0, jnp.argmax(d.logits_parameter(), -1)),
    "Empirical": lambda d: atoms(d.samples, len(d.event_shape)),
    "Deterministic": lambda d: atoms(jnp.expand_dims(d.mean(), -1)),
    "VectorDeterministic": lambda d: atoms(jnp.expand_dims(d.mean(), -2), 1),
    **_all("Dirichlet FlatDirichlet RelaxedOneHotCategorical", domains.SIMPLEX),
    **_all("ExpRelaxedOneHotCategorical", domains.LOG_SIMPLEX),
    **_all("SphericalUniform VonMisesFisher PowerSpherical", domains.SPHERE),
    **_all("WishartLinearOperator WishartTriL", _matrices(domains.POSITIVE_DEFINITE)),
    "LKJ": _matrices(domains.CORRELATION),
    **_all("CholeskyLKJ", domains.CORRELATION_CHOLESKY),
}

_NOT_THEIR_LAWS = {
    "Horseshoe": ("it is an approximation", "Draw the local scale and the normal, and return both."),
    "BetaQuotient": (
        "it is far off near 1",
        "Draw the two betas, and return the denominator too.",
    ),
    "IncrementLogProb": ("it is an arbitrary number", ""),
    "ImportanceResample": ("it is an estimate", ""),
}
_WRAPPERS = names(
    """Independent BatchBroadcast Sample Masked TransformedDistribution MixtureSameFamily Mixture Inflated
    QuantizedDistribution HiddenMarkovModel BatchReshape BatchConcat Blockwise MarkovChain Autoregressive"""
)
_KNOWN = {*_DOMAINS, *_NOT_THEIR_LAWS, *_WRAPPERS}


def describe_tfp(describe: Describe, d: Any, x: Type) -> Description | None:
    name = known_class(d, _KNOWN)
    if name in _NOT_THEIR_LAWS:
        raise wrappers.not_its_law(d, *_NOT_THEIR_LAWS[name])
    if name in _DOMAINS:
        log_prob = lambda value: d.log_prob(jnp.asarray(value).astype(d.dtype))
        return domains.of_family(d, name, _DOMAINS[name](d), log_prob, x, d.parameters)
    base = lambda inner: describe(d.distribution, inner)
    match name:
        case "Independent" | "BatchBroadcast":
            return base(x)
        case "Sample":
            first = len(x.shape) - len(d.event_shape)
            return wrappers.repeated(base, range(first, len(x.shape) - len(d.distribution.event_shape)), x)
        case "Masked":
            is_all_true = is_known_to_be(d.parameters["validity_mask"], True)
            return wrappers.unmasked(describe, d, d.distribution, is_all_true, x)
        case "TransformedDistribution":
            return transformed(base, steps_of(d.bijector), x)
        case "MixtureSameFamily":
            log_weights = jax.nn.log_softmax(d.mixture_distribution.logits_parameter())
            return wrappers.mixture_of_family(describe, log_weights, d.components_distribution, x)
        case "Mixture" | "Inflated":
            return wrappers.mixture_of_list(
                describe, jax.nn.log_softmax(d.cat.logits_parameter()), d.components, x
            )
        case "QuantizedDistribution":
            return wrappers.quantized(base(x), d)
        case "HiddenMarkovModel":
            return wrappers.on_shared_domain(describe, d, [d.observation_distribution], x)
        case "BatchReshape":
            return wrappers.on_shared_domain(describe, d, [d.distribution], x)
        case "BatchConcat" | "Blockwise":
            parts = d.parameters["distributions"]
            if not isinstance(parts, list | tuple):
                raise Refusal(
                    f"`{name}` joins the parts of a joint distribution", remedy="Use that one itself."
                )
            return wrappers.on_shared_domain(describe, d, parts, x)
        case "MarkovChain":
            return _sequential(d, x, len(d.event_shape), functools.partial(_chain_links, describe, d))
        case "Autoregressive":
            rank = len(d.distribution_fn(filled(0, x)).event_shape)
            return _sequential(d, x, rank, lambda value: [(describe(d.distribution_fn(value), x), value, 0)])
    return None


Links = list[tuple[Description, Any, int]]  # conditional laws, their values, and their leading axes of steps


def _chain_links(describe: Describe, d: Any, value: Any) -> Links:
    steps = jnp.moveaxis(value, value.ndim - len(d.event_shape), 0)
    indices = jnp.arange(len(steps) - 1)
    transition = d.transition_fn(indices, steps[:-1])
    pairs = (d.initial_state_prior, steps[0], 0), (transition, steps[1:], 1)
    return [(describe(law, typed_like(value, at.shape)), at, leading) for law, at, leading in pairs]


def _sequential(d: Any, x: Type, rank: int, links: Callable[[Any], Links]) -> Description:
    """Describes an object that conditions each part of its sample on earlier parts."""
    batch_rank = len(x.shape) - rank

    def log_prob(value: Any) -> Any:
        return sum(
            enforced_log_density(law, at, at.ndim - leading - batch_rank).sum(tuple(range(leading)))
            for law, at, leading in links(value)
        )

    laws = [law for law, _, _ in links(filled(0, x))]
    kinds = {law.kind for law in laws}
    if len(kinds) > 1 or SampleKind.OTHER in kinds:
        raise Refusal(f"the steps of `{type(d).__name__}` are not all continuous or all discrete")
    if shared := wrappers.shared_domain(laws):
        return domains.on_domain(dataclasses.replace(shared, point=None), log_prob, x)
    found = domains.on_unknown_domain(log_prob, lambda key: d.sample(seed=key), x)
    return (
        dataclasses.replace(found, kind=SampleKind.CONTINUOUS) if kinds == {SampleKind.CONTINUOUS} else found
    )
