"""The log CDF and log survival of the libraries' scalar families.

Their own `log_cdf` is mostly `log(cdf)`, so none is used.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import nn

from ppl._src.inversion.rules.exponential import box_cox_log
from ppl._src.laws.cdfs import elementary, special, steps
from ppl._src.laws.cdfs.building import INF
from ppl._src.laws.cdfs.steps import from_logit, from_probability
from ppl._src.laws.law import LogTails, safe_log
from ppl._src.laws.objects.classes import DISTRAX, NUMPYRO, TFP, known_class, library_of
from ppl._src.laws.objects.cumulative import Cumulative
from ppl._src.special.logarithms import bounded_exp, log_complement

Family = Callable[[Any], Cumulative | None]


def _law(log_tails: LogTails, *parameters: Any) -> Cumulative:
    return Cumulative(log_tails, parameters)


def _located(log_tails: LogTails) -> Callable[[Any], Cumulative]:
    return lambda d: _law(log_tails).located(d.loc, d.scale)


def _shifted(count: Cumulative, by: int) -> Cumulative:
    return count.mapped(lambda y: jnp.floor(y) - by, None)


def _of_chance(family: Callable[..., LogTails], logits: Any, probs: Any, *first: Any) -> Cumulative:
    if logits is None:
        return _law(family(from_probability), *first, probs)
    return _law(family(from_logit), *first, logits)


def _categorical(logits: Any, probs: Any) -> Cumulative:
    return _law(steps.labels(safe_log), probs) if logits is None else _law(steps.labels(lambda t: t), logits)


def _truncated_normal(loc: Any, scale: Any, low: Any, high: Any) -> Cumulative:
    def standard(loc: Any, scale: Any, *ends: Any) -> list[Any]:
        return [jnp.where(jnp.isinf(e), e, (jnp.where(jnp.isinf(e), 0, e) - loc) / scale) for e in ends]

    return _law(special.TRUNCATED_NORMAL).given(standard, loc, scale, low, high).located(loc, scale)


def _numpyro_truncated(d: Any) -> Cumulative | None:
    if known_class(d.base_dist, ("Normal",)) is None:
        return None
    return _truncated_normal(
        d.base_dist.loc, d.base_dist.scale, vars(d).get("low", -INF), vars(d).get("high", INF)
    )


def _power_of(log_base: Cumulative, scale: Any, power: Any) -> Cumulative:
    """The law of `scale * exp(x / power)`."""
    return log_base.rated(power).exponentiated().located(0, scale)


def _weibull(d: Any) -> Cumulative:
    return _power_of(_law(elementary.GUMBEL).negated(), d.scale, d.concentration)


def _inverse_gamma(shape: Any, scale: Any) -> Cumulative:
    return _power_of(_law(special.LOG_GAMMA, shape).negated(), scale, 1)


def _kumaraswamy(d: Any) -> Cumulative:
    inward = lambda y, a, b: -b * log_complement(a * jnp.log(y))
    return _law(elementary.EXPONENTIAL).mapped(
        inward, None, d.concentration1, d.concentration0, ends=lambda a, b: (0, 1)
    )


def _extreme(log_tails: LogTails) -> Family:
    """The law of `expm1(c x) / c`."""

    def ends(c: Any) -> tuple[Any, Any]:
        return jnp.where(c > 0, -1 / c, -INF), jnp.where(c < 0, -1 / c, INF)

    standard = lambda d: _law(log_tails).mapped(
        box_cox_log, None, d.concentration, ends=ends, point=lambda c: 0
    )
    return lambda d: standard(d).located(d.loc, d.scale)


def _tfp_gamma(d: Any) -> Cumulative:
    if d.rate is None:
        inward = lambda y, log_rate: y * jnp.exp(log_rate)
        return _law(special.GAMMA, d.concentration).mapped(inward, None, d.log_rate)
    return _law(special.GAMMA, d.concentration).rated(d.rate)


def _gamma_poisson(d: Any) -> Cumulative:
    return _law(steps.negative_binomial(from_logit)).given(
        lambda r, rate: (r, -jnp.log(rate)), d.concentration, d.rate
    )


_SHARED: dict[str, Family] = {
    "Normal": _located(elementary.NORMAL),
    "Cauchy": _located(elementary.CAUCHY),
    "Laplace": _located(elementary.LAPLACE),
    "Logistic": _located(elementary.LOGISTIC),
    "Gumbel": _located(elementary.GUMBEL),
    "StudentT": lambda d: _law(special.STUDENT, d.df).located(d.loc, d.scale),
    "Uniform": lambda d: _law(elementary.UNIFORM, d.low, d.high),
    "Exponential": lambda d: _law(elementary.EXPONENTIAL).rated(d.rate),
    "Gamma": lambda d: _law(special.GAMMA, d.concentration).rated(d.rate),
    "Chi2": lambda d: _law(special.CHI_SQUARE, d.df),
    "Beta": lambda d: _law(special.BETA, d.concentration1, d.concentration0),
    "HalfNormal": lambda d: _law(elementary.HALF_NORMAL).located(0, d.scale),
    "LogNormal": lambda d: _located(elementary.NORMAL)(d).exponentiated(),
    "Weibull": _weibull,
    "Kumaraswamy": _kumaraswamy,
}

_FAMILIES: dict[str | None, dict[str, Family]] = {
    TFP: {
        **_SHARED,
        "Gamma": _tfp_gamma,
        "Chi": lambda d: (
            _law(special.LOG_GAMMA)
            .given(lambda df: [df / 2], d.df)
            .rated(2)
            .exponentiated()
            .rated(math.sqrt(0.5))
        ),
        "InverseGamma": lambda d: _inverse_gamma(d.concentration, d.scale),
        "InverseGaussian": lambda d: (
            _law(special.WALD)
            .given(lambda mean, shape: [mean / shape], d.loc, d.concentration)
            .located(0, d.concentration)
        ),
        "HalfCauchy": _located(elementary.HALF_CAUCHY),
        "HalfStudentT": lambda d: _law(special.HALF_STUDENT, d.df).located(d.loc, d.scale),
        "LogLogistic": lambda d: _located(elementary.LOGISTIC)(d).exponentiated(),
        "LogitNormal": lambda d: _located(elementary.NORMAL)(d).mapped(
            lambda y: jnp.log(y) - jnp.log1p(-y), nn.sigmoid, ends=lambda: (0, 1)
        ),
        "Pareto": lambda d: _power_of(_law(elementary.EXPONENTIAL), d.scale, d.concentration),
        "GeneralizedNormal": lambda d: _law(special.GENERALIZED_NORMAL, d.power).located(d.loc, d.scale),
        "GeneralizedPareto": _extreme(elementary.EXPONENTIAL),
        "GeneralizedExtremeValue": _extreme(elementary.GUMBEL),
        "Triangular": lambda d: _law(elementary.TRIANGULAR, d.low, d.peak, d.high),
        "TruncatedNormal": lambda d: _truncated_normal(d.loc, d.scale, d.low, d.high),
        "Bernoulli": lambda d: _of_chance(steps.bernoulli, d.logits, d.probs),
        "Binomial": lambda d: _of_chance(steps.binomial, d.logits, d.probs, d.total_count),
        "Geometric": lambda d: _shifted(_of_chance(steps.geometric, d.logits, d.probs), -1),
        "NegativeBinomial": lambda d: _of_chance(steps.negative_binomial, d.logits, d.probs, d.total_count),
        "Poisson": lambda d: (
            _law(steps.POISSON_OF_LOG, d.log_rate) if d.rate is None else _law(steps.POISSON, d.rate)
        ),
        "Categorical": lambda d: _categorical(d.logits, d.probs),
        "OrderedLogistic": lambda d: _categorical(d.categorical_log_probs(), None),
    },
    NUMPYRO: {
        **_SHARED,
        "BetaProportion": _SHARED["Beta"],
        "InverseGamma": lambda d: _inverse_gamma(d.concentration, d.rate),
        "HalfCauchy": lambda d: _law(elementary.HALF_CAUCHY).located(0, d.scale),
        "Pareto": lambda d: _power_of(_law(elementary.EXPONENTIAL), d.scale, d.alpha),
        "LogUniform": lambda d: (
            _law(elementary.UNIFORM).given(lambda *ends: map(jnp.log, ends), d.low, d.high).exponentiated()
        ),
        "Gompertz": lambda d: (
            _law(elementary.EXPONENTIAL)
            .rated(d.concentration)
            .mapped(lambda y: jnp.where(y < 1, jnp.expm1(jnp.minimum(y, 1)), bounded_exp(y) - 1), jnp.log1p)
            .rated(d.rate)
        ),
        **dict.fromkeys(
            [f"{side}TruncatedDistribution" for side in ("Left", "Right", "TwoSided")], _numpyro_truncated
        ),
        "BernoulliProbs": lambda d: _of_chance(steps.bernoulli, None, d.probs),
        "BernoulliLogits": lambda d: _of_chance(steps.bernoulli, d.logits, None),
        "BinomialProbs": lambda d: _of_chance(steps.binomial, None, d.probs, d.total_count),
        "BinomialLogits": lambda d: _of_chance(steps.binomial, d.logits, None, d.total_count),
        "GeometricProbs": lambda d: _shifted(_of_chance(steps.geometric, None, d.probs), -1),
        "GeometricLogits": lambda d: _shifted(_of_chance(steps.geometric, d.logits, None), -1),
        **dict.fromkeys(
            ["GammaPoisson", "NegativeBinomial2", "NegativeBinomialProbs", "NegativeBinomialLogits"],
            _gamma_poisson,
        ),
        "Poisson": lambda d: _law(steps.POISSON, d.rate),
        **dict.fromkeys(["CategoricalProbs", "OrderedLogistic"], lambda d: _categorical(None, d.probs)),
        "CategoricalLogits": lambda d: _categorical(d.logits, None),
        "DiscreteUniform": lambda d: point_masses(d.low, d.high),
    },
    DISTRAX: {
        **_SHARED,
        "LogStddevNormal": _SHARED["Normal"],
        "Beta": lambda d: _law(special.BETA, d.alpha, d.beta),
        "Bernoulli": lambda d: _of_chance(steps.bernoulli, d._logits, d._probs),
        "Categorical": lambda d: _categorical(d._logits, d._probs),
    },
}


def point_masses(first: Any, last: Any) -> Cumulative:
    """Equal point masses on the integers from `first` to `last`."""
    return _law(steps.equally_likely(lambda *ends: ends), first, last)


def cumulative_of(d: Any, name: str, invalid: Any) -> Cumulative | None:
    """The distribution function of an object that behaves as its library's class of this name does."""
    family = _FAMILIES[library_of(d)].get(name)
    found = family(d) if family else None
    return found and found.unless(invalid)
