"""The libraries' scalar families, as this library's own laws.

Their own `log_cdf` is mostly `log(cdf)`, so none is used. Nor is their `log_prob`, where a law here
has the density: it may clamp a probability, or cancel.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import nn

from ppl._src.inversion.rules.exponential import box_cox_log
from ppl._src.laws import continuous, discrete
from ppl._src.laws.cdfs import elementary, special, steps
from ppl._src.laws.cdfs.building import INF
from ppl._src.laws.cdfs.steps import from_logs, from_probability
from ppl._src.laws.law import Law, Link, LogTails, Via
from ppl._src.laws.multivariate import off_simplex
from ppl._src.laws.objects.classes import DISTRAX, NUMPYRO, TFP, known_class, library_of
from ppl._src.laws.objects.cumulative import Cumulative
from ppl._src.special.curves import logistic_logs
from ppl._src.special.logarithms import bounded_exp, log_complement

Family = Callable[[Any], Cumulative | None]


def _law(law: Law | LogTails, *parameters: Any) -> Cumulative:
    if isinstance(law, Law) and law.collapses:  # an object's is continuous, whatever its shape
        law = dataclasses.replace(law, invalid=lambda a: a <= 0)
    return Cumulative.of(law, *parameters) if isinstance(law, Law) else Cumulative(law, parameters)


def _located(law: Law | LogTails) -> Callable[[Any], Cumulative]:
    return lambda d: _law(law).located(d.loc, d.scale)


def _of_chance(laws: tuple[Law, Law], logits: Any, probs: Any, *first: Any) -> Cumulative:
    return _law(laws[0], *first, probs) if logits is None else _law(laws[1], *first, logits)


def _categorical(logits: Any, probs: Any, normalises: bool = True) -> Cumulative:
    if logits is not None:
        return _law(discrete.categorical(-1, logits.shape[-1]), logits)
    size = np.shape(probs)[-1]
    invalid = None if normalises else lambda logs: off_simplex(jnp.exp(logs))
    of_logs = Link(Via.LOG, dataclasses.replace(discrete.categorical(-1, size), invalid=invalid, links=()))
    return _law(dataclasses.replace(discrete.categorical_of_weights(-1, size), links=[of_logs]), probs)


def _truncated_normal(loc: Any, scale: Any, low: Any, high: Any) -> Cumulative:
    def standard(loc: Any, scale: Any, *ends: Any) -> list[Any]:
        return [jnp.where(jnp.isinf(e), e, (jnp.where(jnp.isinf(e), 0, e) - loc) / scale) for e in ends]

    return _law(continuous.TRUNCATED_NORMAL).given(standard, loc, scale, low, high).located(loc, scale)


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
    return _power_of(_law(continuous.GUMBEL).negated(), d.scale, d.concentration)


def _inverse_gamma(shape: Any, scale: Any) -> Cumulative:
    return _power_of(_law(special.LOG_GAMMA, shape).negated(), scale, 1)


def _kumaraswamy(d: Any) -> Cumulative:
    inward = lambda y, a, b: -b * log_complement(a * jnp.log(y))
    return _law(continuous.EXPONENTIAL).mapped(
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
        return _law(continuous.GAMMA, d.concentration).mapped(inward, None, d.log_rate)
    return _law(continuous.GAMMA, d.concentration).rated(d.rate)


def _gamma_poisson(d: Any) -> Cumulative:
    law = _law(discrete.GAMMA_POISSON).given(lambda a, rate: (a, 1 / rate), d.concentration, d.rate)
    return dataclasses.replace(law, links=[Link(Via.RECIPROCAL, discrete.GAMMA_POISSON)])


def _log_normal(d: Any) -> Cumulative:
    logs = _located(continuous.NORMAL)(d)
    return logs.mapped(jnp.log, jnp.exp, ends=lambda: (0, INF), ildj=lambda y: -jnp.log(y))


# Each in terms of a probability, and of a logit.
_BERNOULLI = (
    discrete.bernoulli(from_probability, links=[Link(Via.LOGS, discrete.bernoulli(from_logs))]),
    discrete.bernoulli(logistic_logs),
)
_BINOMIAL = discrete.BINOMIAL, discrete.binomial(logistic_logs)
_GEOMETRIC = discrete.geometric_of_probability(0), discrete.geometric(logistic_logs, 0)
_NEGATIVE_BINOMIAL = (
    discrete.negative_binomial(
        from_probability, links=[Link(Via.LOGS, discrete.negative_binomial(from_logs))]
    ),
    discrete.negative_binomial(logistic_logs),
)


_SHARED: dict[str, Family] = {
    "Normal": _located(continuous.NORMAL),
    "Cauchy": _located(continuous.CAUCHY),
    "Laplace": _located(continuous.LAPLACE),
    "Logistic": _located(continuous.LOGISTIC),
    "Gumbel": _located(continuous.GUMBEL),
    "StudentT": lambda d: _law(continuous.STUDENT, d.df).located(d.loc, d.scale),
    "Uniform": lambda d: _law(continuous.UNIFORM, d.low, d.high),
    "Exponential": lambda d: _law(continuous.EXPONENTIAL).rated(d.rate),
    "Gamma": lambda d: _law(continuous.GAMMA, d.concentration).rated(d.rate),
    "Chi2": lambda d: _law(continuous.CHI_SQUARE, d.df),
    "Beta": lambda d: _law(continuous.BETA, d.concentration1, d.concentration0),
    "HalfNormal": lambda d: _law(elementary.HALF_NORMAL).located(0, d.scale),
    "LogNormal": _log_normal,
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
            _law(continuous.WALD)
            .given(lambda mean, shape: [mean / shape], d.loc, d.concentration)
            .located(0, d.concentration)
        ),
        "HalfCauchy": _located(elementary.HALF_CAUCHY),
        "HalfStudentT": lambda d: _law(special.HALF_STUDENT, d.df).located(d.loc, d.scale),
        "LogLogistic": lambda d: _located(continuous.LOGISTIC)(d).exponentiated(),
        "LogitNormal": lambda d: _located(continuous.NORMAL)(d).mapped(
            lambda y: jnp.log(y) - jnp.log1p(-y), nn.sigmoid, ends=lambda: (0, 1)
        ),
        "Pareto": lambda d: _power_of(_law(continuous.EXPONENTIAL), d.scale, d.concentration),
        "GeneralizedNormal": lambda d: _law(continuous.GENERALIZED_NORMAL, d.power).located(d.loc, d.scale),
        "GeneralizedPareto": _extreme(elementary.EXPONENTIAL),
        "GeneralizedExtremeValue": _extreme(elementary.GUMBEL),
        "Triangular": lambda d: _law(continuous.TRIANGULAR, d.low, d.peak, d.high),
        "TruncatedNormal": lambda d: _truncated_normal(d.loc, d.scale, d.low, d.high),
        "Bernoulli": lambda d: _of_chance(_BERNOULLI, d.logits, d.probs),
        "Binomial": lambda d: _of_chance(_BINOMIAL, d.logits, d.probs, d.total_count),
        "Geometric": lambda d: _of_chance(_GEOMETRIC, d.logits, d.probs),
        "NegativeBinomial": lambda d: _of_chance(_NEGATIVE_BINOMIAL, d.logits, d.probs, d.total_count),
        "Poisson": lambda d: (
            _law(discrete.POISSON_OF_LOG, d.log_rate) if d.rate is None else _law(discrete.POISSON, d.rate)
        ),
        "Categorical": lambda d: _categorical(d.logits, d.probs),
        "OrderedLogistic": lambda d: _categorical(d.categorical_log_probs(), None),
    },
    NUMPYRO: {
        **_SHARED,
        "BetaProportion": _SHARED["Beta"],
        "InverseGamma": lambda d: _inverse_gamma(d.concentration, d.rate),
        "HalfCauchy": lambda d: _law(elementary.HALF_CAUCHY).located(0, d.scale),
        "Pareto": lambda d: _power_of(_law(continuous.EXPONENTIAL), d.scale, d.alpha),
        "LogUniform": lambda d: (
            _law(continuous.UNIFORM).given(lambda *ends: map(jnp.log, ends), d.low, d.high).exponentiated()
        ),
        "Gompertz": lambda d: (
            _law(continuous.EXPONENTIAL)
            .rated(d.concentration)
            .mapped(lambda y: jnp.where(y < 1, jnp.expm1(jnp.minimum(y, 1)), bounded_exp(y) - 1), jnp.log1p)
            .rated(d.rate)
        ),
        **dict.fromkeys(
            [f"{side}TruncatedDistribution" for side in ("Left", "Right", "TwoSided")], _numpyro_truncated
        ),
        "BernoulliProbs": lambda d: _of_chance(_BERNOULLI, None, d.probs),
        "BernoulliLogits": lambda d: _of_chance(_BERNOULLI, d.logits, None),
        "BinomialProbs": lambda d: _of_chance(_BINOMIAL, None, d.probs, d.total_count),
        "BinomialLogits": lambda d: _of_chance(_BINOMIAL, d.logits, None, d.total_count),
        "GeometricProbs": lambda d: _of_chance(_GEOMETRIC, None, d.probs),
        "GeometricLogits": lambda d: _of_chance(_GEOMETRIC, d.logits, None),
        **dict.fromkeys(
            ["GammaPoisson", "NegativeBinomial2", "NegativeBinomialProbs", "NegativeBinomialLogits"],
            _gamma_poisson,
        ),
        "Poisson": lambda d: _law(discrete.POISSON, d.rate),
        **dict.fromkeys(
            ["CategoricalProbs", "OrderedLogistic"], lambda d: _categorical(None, d.probs, False)
        ),
        "CategoricalLogits": lambda d: _categorical(d.logits, None),
        "DiscreteUniform": lambda d: point_masses(d.low, d.high),
    },
    DISTRAX: {
        **_SHARED,
        "LogStddevNormal": _SHARED["Normal"],
        "Beta": lambda d: _law(continuous.BETA, d.alpha, d.beta),
        "Bernoulli": lambda d: _of_chance(_BERNOULLI, d._logits, d._probs),
        "Categorical": lambda d: _categorical(d._logits, d._probs),
    },
}


def point_masses(first: Any, last: Any) -> Cumulative:
    """Equal point masses on the integers from `first` to `last`."""
    return _law(steps.equally_likely(lambda *ends: ends), first, last)


def cumulative_of(d: Any, name: str) -> Cumulative | None:
    """The law of an object that behaves as its library's class of this name does."""
    family = _FAMILIES[library_of(d)].get(name)
    return family(d) if family else None
