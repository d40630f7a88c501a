"""The tails of distribution objects, against SciPy."""

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as npd
import pytest
from scipy import special, stats
from tensorflow_probability.substrates import jax as tfp

import ppl
from ppl._src.analysis.ranges import Interval
from ppl._src.ir.markers import draw_p
from ppl._src.laws.objects import families
from ppl._src.laws.objects.classes import library_of
from ppl._src.laws.objects.operands import Operands
from ppl._src.laws.objects.registry import describe
from tests.inversion.oracles import run

tfd, tfb = tfp.distributions, tfp.bijectors
A, B, C, P = map(np.array, (0.7, 1.6, 3.5, 0.3))
LOGIT, WEIGHTS = np.array(special.logit(P)), np.array([0.2, 0.5, 0.3])
LABELS = stats.rv_discrete(values=(range(3), WEIGHTS))
CUTS = special.logit(np.cumsum(WEIGHTS)[:-1])
POINTS = np.array([-np.inf, -7, -1, 0, 1e-3, 0.4, 1, 1.9, 2, 3, 9.5, np.inf, np.nan])


class Mixed:
    def __init__(self, weights, *laws):
        self.cdf = lambda x: sum(w * law.cdf(x) for w, law in zip(weights, laws))
        self.sf = lambda x: sum(w * law.sf(x) for w, law in zip(weights, laws))


class Flipped:
    def __init__(self, law):
        self.cdf, self.sf = (lambda x: law.sf(-x)), (lambda x: law.cdf(-x))


def alike(name, *parameters, libraries=(tfd, npd, distrax)):
    return [getattr(library, name)(*parameters) for library in libraries if hasattr(library, name)]


# name: (SciPy's law, objects that have it)
CASES = {
    "normal": (stats.norm(A, B), [*alike("Normal", A, B), distrax.LogStddevNormal(A, np.log(B))]),
    "cauchy": (stats.cauchy(A, B), alike("Cauchy", A, B)),
    "laplace": (stats.laplace(A, B), alike("Laplace", A, B)),
    "logistic": (stats.logistic(A, B), alike("Logistic", A, B)),
    "gumbel": (stats.gumbel_r(A, B), alike("Gumbel", A, B)),
    "t": (stats.t(C, A, B), alike("StudentT", C, A, B)),
    "uniform": (stats.uniform(A, C - A), alike("Uniform", A, C)),
    "exponential": (stats.expon(0, 1 / B), alike("Exponential", B)),
    "gamma": (stats.gamma(C, 0, 1 / B), [*alike("Gamma", C, B), tfd.Gamma(C, log_rate=np.log(B))]),
    "chi2": (stats.chi2(C), alike("Chi2", C)),
    "chi": (stats.chi(C), [tfd.Chi(C)]),
    "beta": (stats.beta(A, C), [*alike("Beta", A, C), npd.BetaProportion(A / (A + C), A + C)]),
    "half normal": (stats.halfnorm(0, B), alike("HalfNormal", B)),
    "half cauchy": (stats.halfcauchy(0, B), [tfd.HalfCauchy(0 * B, B), npd.HalfCauchy(B)]),
    "half t": (stats.halfcauchy(A, B), [tfd.HalfStudentT(B / B, A, B)]),
    "lognormal": (
        stats.lognorm(B, 0, np.exp(A)),
        [*alike("LogNormal", A, B), tfd.TransformedDistribution(tfd.Normal(A, B), tfb.Exp())],
    ),
    "falling map": (
        Flipped(stats.expon(0, 2)),
        [npd.TransformedDistribution(npd.Exponential(1.0), npd.transforms.AffineTransform(0.0, -2.0))],
    ),
    "loglogistic": (stats.fisk(1 / B, 0, np.exp(A)), [tfd.LogLogistic(A, B)]),
    "logitnormal": (stats.johnsonsb(-A / B, 1 / B), [tfd.LogitNormal(A, B)]),
    "loguniform": (stats.loguniform(A, C), [npd.LogUniform(A, C)]),
    "weibull": (stats.weibull_min(B, 0, C), [tfd.Weibull(B, C), npd.Weibull(C, B)]),
    "kumaraswamy": (stats.beta(1, C), alike("Kumaraswamy", B / B, C)),
    "power": (stats.beta(C, 1), alike("Kumaraswamy", C, B / B)),
    "inverse gamma": (stats.invgamma(C, 0, P), alike("InverseGamma", C, P)),
    "inverse gaussian": (stats.invgauss(C / A, 0, A), [tfd.InverseGaussian(C, A)]),
    "pareto": (stats.pareto(C, 0, A), [tfd.Pareto(C, A), npd.Pareto(A, C)]),
    "gompertz": (stats.gompertz(A, 0, 1 / P), [npd.Gompertz(A, P)]),
    "generalized normal": (stats.gennorm(B, 1, C), [tfd.GeneralizedNormal(B / B, C, B)]),
    "generalized pareto": (stats.genpareto(-P, A, B), [tfd.GeneralizedPareto(A, B, -P)]),
    "extreme value": (stats.genextreme(-P, A, B), [tfd.GeneralizedExtremeValue(A, B, P)]),
    "triangular": (stats.triang((B - A) / (C - A), A, C - A), [tfd.Triangular(A, C, B)]),
    "truncated": (
        stats.truncnorm((P - A) / B, (C - A) / B, A, B),
        [tfd.TruncatedNormal(A, B, P, C), npd.TruncatedNormal(A, B, low=P, high=C)],
    ),
    "truncated below": (stats.truncnorm((P - A) / B, np.inf, A, B), [npd.TruncatedNormal(A, B, low=P)]),
    "truncated above": (stats.truncnorm(-np.inf, (C - A) / B, A, B), [npd.TruncatedNormal(A, B, high=C)]),
    "bernoulli": (
        stats.bernoulli(P),
        [
            m.Bernoulli(**given)
            for m in (tfd, npd, distrax)
            for given in ({"probs": jnp.array(P)}, {"logits": jnp.array(LOGIT)})
        ],
    ),
    "binomial": (
        stats.binom(9, P),
        [tfd.Binomial(np.float64(9), probs=P), npd.Binomial(9, P), npd.Binomial(9, logits=LOGIT)],
    ),
    "geometric": (
        stats.geom(P, -1),
        [tfd.Geometric(LOGIT), npd.Geometric(P), npd.Geometric(logits=LOGIT)],
    ),
    "negative binomial": (
        stats.nbinom(C, 1 - P),
        [
            tfd.NegativeBinomial(C, LOGIT),
            npd.NegativeBinomialProbs(C, P),
            npd.NegativeBinomialLogits(C, LOGIT),
            npd.NegativeBinomial2(C * P / (1 - P), C),
            npd.GammaPoisson(C, 1 / P - 1),
        ],
    ),
    "poisson": (stats.poisson(C), [*alike("Poisson", C), tfd.Poisson(log_rate=np.log(C))]),
    "categorical": (
        LABELS,
        [
            *(m.Categorical(probs=WEIGHTS) for m in (tfd, npd, distrax)),
            *(m.Categorical(logits=np.log(WEIGHTS)) for m in (tfd, npd, distrax)),
            tfd.OrderedLogistic(CUTS, 0 * A),
            npd.OrderedLogistic(0 * A, CUTS),
        ],
    ),
    "discrete uniform": (stats.randint(-1, 4), [npd.DiscreteUniform(-1, 3)]),
    "mixture": (
        Mixed(WEIGHTS, *(stats.expon(0, 1 / rate) for rate in (A, B, C))),
        [tfd.MixtureSameFamily(tfd.Categorical(probs=WEIGHTS), tfd.Exponential(np.array([A, B, C])))],
    ),
    "inflated": (Mixed([P, 1 - P], stats.randint(0, 1), stats.poisson(C)), [npd.ZeroInflatedPoisson(P, C)]),
}


def law_and_parameters(obj):
    traced = jax.make_jaxpr(ppl.random_variable(obj))(jax.random.key(0))
    (place,) = (i for i, equation in enumerate(traced.eqns) if equation.primitive is draw_p)
    draw = traced.eqns[place]
    before = traced.jaxpr.replace(
        eqns=traced.eqns[:place],
        outvars=draw.invars[1:],
        debug_info=traced.jaxpr.debug_info._replace(result_paths=None),
    )
    return draw.params["mark"].meaning, lambda: jax.core.eval_jaxpr(before, traced.consts, jax.random.key(0))


def cumulative(obj):
    return describe(obj, jax.ShapeDtypeStruct((), float)).cumulative


@pytest.mark.parametrize("name", CASES)
def test_both_tails_and_their_inverse(name):
    exact, objects = CASES[name]
    with np.errstate(all="ignore"):
        expected = np.array([exact.cdf(POINTS), exact.sf(POINTS)])
    inside = (expected > 0).all(0)

    def evaluated(obj, x):
        operands = Operands()
        log_tails, p = cumulative(obj).as_tails(operands.place_of), operands.arrays
        both = log_tails.lower(x, *p), log_tails.upper(x, *p)
        return jnp.exp(jnp.stack(both)), log_tails.inverse(*both, *p) if log_tails.inverse else x

    for obj in objects:
        found, quantiles = evaluated(obj, jnp.asarray(POINTS))  # with no `jit`, the objects share their code
        np.testing.assert_allclose(found, expected, rtol=1e-10)
        np.testing.assert_allclose(quantiles[inside], POINTS[inside], rtol=1e-10, atol=1e-13)


def test_every_family_has_a_case():
    tried = {(library_of(obj), type(obj).__name__) for _, objects in CASES.values() for obj in objects}
    modules = {library_of(module.Normal(A, B)): module for module in (tfd, npd, distrax)}
    listed = {(library, name) for library, table in families._FAMILIES.items() for name in table}
    assert {(library, name) for library, name in listed - tried if hasattr(modules[library], name)} == set()


def test_invalid_parameters_give_nan_and_unknown_families_give_no_tails():
    law, parameters = law_and_parameters(tfd.Normal(A, np.array([B, -B])))
    assert np.isnan(run(lambda: law.log_tails.lower(jnp.ones(2), *parameters()))).tolist() == [False, True]
    for obj in (tfd.VonMises(A, B), npd.FoldedDistribution(npd.Normal(A, B))):
        assert cumulative(obj) is None


@pytest.mark.parametrize(("name", "last"), [("bernoulli", 1), ("binomial", 9), ("categorical", 2)])
def test_finite_laws_have_tight_bounds(name, last):
    for obj in CASES[name][1][::2]:
        law, parameters = law_and_parameters(obj)
        ranges = [Interval(float(p.min()), float(p.max())) for p in run(parameters)]
        assert law.bounds(*ranges) == Interval(0, last, True)
