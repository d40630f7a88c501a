"""Checks one instance of every distribution class against its own samples. Run it after upgrading a library.

    python tests/density/objects/sweep.py [WORD ...]

It takes minutes, so pytest does not collect it. A continuous law must integrate to one over `from_reals` and
give the moments of the samples; a discrete law must give their frequencies. No value may give a NaN gradient.
"""

# ruff: noqa: E402, E501

import sys
import warnings

import jax

jax.config.update("jax_enable_x64", True)

import distrax as dx
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from scipy import stats
from tensorflow_probability.python.internal.backend.jax import linalg
from tensorflow_probability.substrates import jax as tfp

import ppl
from ppl._src.ir.markers import draw_p
from ppl._src.laws.objects.registry import sample_of

SIZE = 10_000
NAMES = {
    "tfd": tfp.distributions,
    "tfb": tfp.bijectors,
    "tfe": tfp.experimental.distributions,
    "op": linalg,
    "kernel": tfp.math.psd_kernels.ExponentiatedQuadratic,
    "nd": nd,
    "nt": nd.transforms,
    "dx": dx,
    "jnp": jnp,
}

# a, b, c: positive scalars; p: a chance; v: a 2-vector; w: 3 chances; u: a unit vector; L, S: 2-by-2 matrices.
CASES = """
tfd.Autoregressive(lambda x: tfd.Independent(tfd.Normal(jnp.array([0., 1.]) * x[..., :1], a), 1), sample0=v)
tfd.Autoregressive(lambda x: tfd.Independent(tfd.Uniform(jnp.array([0., 1.]) * x[..., :1], a), 1), sample0=v)
tfd.BatchBroadcast(tfd.Gamma(a, b), [2]); tfd.BatchReshape(tfd.Gamma(v + 1, b), [1, 2])
tfd.BatchConcat([tfd.Gamma(v[:1], b), tfd.HalfNormal(v[:1])], 0); tfd.Blockwise([tfd.Normal(a, b), tfd.Laplace(a, b)])
tfd.Bernoulli(probs=p); tfd.Bernoulli(a, dtype=bool); tfd.Beta(a, b)
tfd.BetaBinomial(4 + 0 * a, a, b); tfd.Binomial(5 + 0 * a, probs=p)
tfd.Categorical(probs=w); tfd.Cauchy(p, a); tfd.Chi(c); tfd.Chi2(c); tfd.CholeskyLKJ(3, a)
tfd.DeterminantalPointProcess(v, jnp.array([[.6, .8], [.8, -.6]]))
tfd.Deterministic(a); tfd.VectorDeterministic(v); tfd.Dirichlet(5 * w); tfd.FlatDirichlet([3], dtype=jnp.float64)
tfd.DirichletMultinomial(3 + 0 * a, w); tfd.DoublesidedMaxwell(p, a); tfd.Empirical(jnp.stack([a, b, a]))
tfd.Empirical(L, event_ndims=1); tfd.ExpGamma(a, b); tfd.ExpInverseGamma(a, b); tfd.Exponential(a)
tfd.ExpRelaxedOneHotCategorical(a, probs=w); tfd.RelaxedOneHotCategorical(a, probs=w)
tfd.ExponentiallyModifiedGaussian(p, a, b); tfd.FiniteDiscrete(jnp.array([-1., .5, 4.]), probs=w)
tfd.Gamma(a, b); tfd.Gamma(a, v); tfd.GammaGamma(a, b, c); tfd.GaussianProcess(kernel(a), v[:, None], observation_noise_variance=p)
tfd.GaussianProcessRegressionModel(kernel(a), v[:, None], w[:, None], w, observation_noise_variance=p)
tfd.StudentTProcess(2 + a, kernel(a), v[:, None], observation_noise_variance=p)
tfd.GeneralizedExtremeValue(p, a, p); tfd.GeneralizedExtremeValue(p, a, -p); tfd.GeneralizedNormal(p, a, b)
tfd.GeneralizedPareto(p, a, p); tfd.GeneralizedPareto(p, a, -p); tfd.Geometric(probs=p); tfd.Gumbel(p, a)
tfd.HalfCauchy(p, a); tfd.HalfNormal(a); tfd.HalfStudentT(c, p, a)
tfd.HiddenMarkovModel(tfd.Categorical(v), tfd.Categorical(L), tfd.Gamma(v, a), 2)
tfd.Independent(tfd.HalfNormal(v), 1); tfd.Inflated(tfd.Poisson(a), inflated_loc_probs=p)
tfd.InverseGamma(a, b); tfd.InverseGaussian(a, b); tfd.JohnsonSU(p, a, p, b); tfd.Kumaraswamy(a, b); tfd.LKJ(3, a)
tfd.LambertWNormal(p, a, p); tfd.LambertWDistribution(tfd.Logistic(p, a), p, a, p); tfd.Laplace(p, a)
tfd.LinearGaussianStateSpaceModel(2, L[:1, :1], tfd.MultivariateNormalDiag(v[:1], v[:1]), L[:1, :1], tfd.MultivariateNormalDiag(v[:1], v[:1]), tfd.MultivariateNormalDiag(v[:1], v[:1]))
tfd.LogLogistic(p, p); tfd.LogNormal(p, a); tfd.Logistic(p, a); tfd.LogitNormal(p, a)
tfd.MarkovChain(tfd.Exponential(a), lambda _, x: tfd.Gamma(a, 1 + x), 3); tfd.Masked(tfd.Gamma(a, b), True)
tfd.MatrixNormalLinearOperator(L[:, :1], op.LinearOperatorLowerTriangular(L), op.LinearOperatorDiag(v[:1]))
tfd.MatrixTLinearOperator(c, L[:, :1], op.LinearOperatorLowerTriangular(L), op.LinearOperatorDiag(v[:1]))
tfd.Mixture(tfd.Categorical(v), [tfd.Normal(p, a), tfd.Exponential(b)])
tfd.MixtureSameFamily(tfd.Categorical(v), tfd.Pareto(c, v)); tfd.MixtureSameFamily(tfd.Categorical(v), tfd.Dirichlet(S + 1))
tfd.MixtureSameFamily(tfd.Categorical(v), tfd.Normal(4 * L, a)); tfd.MixtureSameFamily(tfd.Categorical(v), tfd.Deterministic(v))
tfd.Moyal(p, a); tfd.Multinomial(3 + 0 * a, probs=w); tfd.MultivariateNormalDiag(v, v); tfd.MultivariateNormalTriL(v, L)
tfd.MultivariateNormalFullCovariance(v, S); tfd.MultivariateNormalDiagPlusLowRank(v, v, v[:, None])
tfd.MultivariateNormalDiagPlusLowRankCovariance(v, v, v[:, None])
tfe.MultivariateNormalPrecisionFactorLinearOperator(v, op.LinearOperatorLowerTriangular(L))
tfd.MultivariateStudentTLinearOperator(c, v, op.LinearOperatorLowerTriangular(L))
tfd.MultivariateStudentTLinearOperator(c, L, op.LinearOperatorLowerTriangular(L))
tfd.NegativeBinomial(a, probs=p); tfd.NoncentralChi2(c, a); tfd.Normal(p, a); tfd.NormalInverseGaussian(p, a, b, p)
tfd.OneHotCategorical(probs=w); tfd.OrderedLogistic(v, a); tfd.StoppingRatioLogistic(v, a); tfd.PERT(p, a, c)
tfd.Pareto(c, a); tfd.PlackettLuce(w); tfd.Poisson(a); tfd.PoissonLogNormalQuadratureCompound(p, p)
tfd.PowerSpherical(u, a); tfd.VonMisesFisher(u, a); tfd.SphericalUniform(3, dtype=jnp.float64); tfd.ProbitBernoulli(p)
tfd.QuantizedDistribution(tfd.Normal(p, a), -1 + 0 * a, 2 + 0 * a); tfd.QuantizedDistribution(tfd.Pareto(c, a))
tfd.QuantizedDistribution(tfd.Exponential(a)); tfd.RelaxedBernoulli(a, probs=p); tfd.Sample(tfd.Pareto(c, v), 1)
tfd.Sample(tfd.Dirichlet(3 * v), 2); tfd.SigmoidBeta(a, b); tfd.SinhArcsinh(p, a, p, b); tfd.Skellam(a, b); tfd.StudentT(c, p, a)
tfd.Triangular(p, c, a); tfd.TruncatedCauchy(p, a, -a, b); tfd.TruncatedNormal(p, a, -a, b); tfd.TwoPieceNormal(p, a, b)
tfd.TwoPieceStudentT(c, p, a, b); tfd.Uniform(p, a); tfd.VonMises(c, a); tfd.Weibull(a, b); tfd.WishartTriL(c + 1, L / 2)
tfd.ZeroInflatedNegativeBinomial(inflated_loc_probs=p, total_count=a, probs=p); tfd.Zipf(c)
tfd.TransformedDistribution(tfd.Exponential(a), tfb.Chain([tfb.Shift(p), tfb.Scale(-v)]))
tfd.TransformedDistribution(tfd.Poisson(a), tfb.Scale(p)); tfd.TransformedDistribution(tfd.Gamma(a, b), tfb.Square())
tfd.TransformedDistribution(tfd.Normal(p, a), tfb.AbsoluteValue()); tfd.TransformedDistribution(tfd.Normal(p, a), tfb.Softsign())
tfd.TransformedDistribution(tfd.Sample(tfd.Gamma(a, b), 2), tfb.ScaleMatvecTriL(L))
nd.AsymmetricLaplace(p, a, b); nd.AsymmetricLaplaceQuantile(p, a, p); nd.BernoulliLogits(a); nd.BernoulliProbs(p)
nd.Beta(a, b); nd.BetaBinomial(a, b, 4); nd.BetaNegativeBinomial(a, c, b); nd.BetaProportion(p, c); nd.BinomialLogits(p, 4)
nd.BinomialProbs(p, 4); nd.CAR(v, p, a, 1 - jnp.eye(2)); nd.CategoricalLogits(w); nd.CategoricalProbs(w); nd.Cauchy(p, a)
nd.Chi2(c); nd.CirculantNormal(w, jnp.stack([a, p, p])); nd.Dagum(a, c, b); nd.Delta(v, event_dim=1); nd.Dirichlet(5 * w)
nd.DirichletMultinomial(w, 3); nd.DiscreteUniform(-1, 3); nd.DoublyTruncatedPowerLaw(-a, p, c)
nd.EulerMaruyama(w.cumsum(), lambda x, t: (-x, a), nd.Normal(p, a)); nd.Gamma(a, b).expand([2]); nd.Exponential(a)
nd.FoldedDistribution(nd.Normal(p, a)); nd.FoldedDistribution(nd.Uniform(-p, a)); nd.Gamma(a, b); nd.GammaPoisson(a, b)
nd.GaussianCopula(nd.Gamma(v, a), jnp.eye(2) * (1 - p) + p); nd.GaussianCopulaBeta(v + 1, a, jnp.eye(2) * (1 - p) + p)
nd.GaussianRandomWalk(a, 2); nd.GaussianStateSpace(2, L[:1, :1], L[:1, :1]); nd.GeometricLogits(p); nd.GeometricProbs(p)
nd.Gompertz(a, b); nd.Gumbel(p, a); nd.HalfCauchy(a); nd.HalfNormal(a); nd.HurdlePoisson(p, a)
nd.HurdleLogits(nd.Poisson(a), p); nd.HalfNormal(v).to_event(1); nd.InverseGamma(a, b); nd.InverseWishart(c + 2, 3 * S)
nd.InverseWishartCholesky(c + 2, 3 * S); nd.Kumaraswamy(a, b); nd.LKJ(3, a); nd.LKJCholesky(3, a); nd.LKJCholesky(3, a, "cvine")
nd.Laplace(p, a); nd.TruncatedNormal(p, a, low=b); nd.TruncatedNormal(p, a, high=b); nd.TruncatedCauchy(p, a, low=p, high=b)
nd.TruncatedGamma(a, b, low=p); nd.TruncatedGamma(a, b, high=a); nd.TruncatedGamma(a, b, low=p, high=a)
nd.Levy(p, p); nd.LogNormal(p, a); nd.LogUniform(p, a); nd.Logistic(p, a); nd.LowRankMultivariateNormal(v, v[:, None], v)
nd.LowerTruncatedPowerLaw(-c, p); nd.Gamma(a, b).mask(True); nd.MatrixNormal(L[:, :1], L, L[:1, :1])
nd.MixtureGeneral(nd.Categorical(logits=v), [nd.Normal(p, a), nd.Exponential(b)], support=nd.constraints.real)
nd.MixtureSameFamily(nd.Categorical(logits=v), nd.Gamma(v + 1, a)); nd.MixtureSameFamily(nd.Categorical(logits=v), nd.Poisson(v))
nd.MultinomialLogits(w, 3); nd.MultinomialProbs(w, 3); nd.MultivariateNormal(v, S); nd.MultivariateStudentT(c, v, L)
nd.NegativeBinomial2(a, b); nd.NegativeBinomialLogits(a, p); nd.NegativeBinomialProbs(a, p); nd.Normal(p, a)
nd.OrderedLogistic(a, v); nd.Pareto(a, c); nd.Poisson(a); nd.ProjectedNormal(u * a); nd.RelaxedBernoulliLogits(a, p)
nd.SineBivariateVonMises(p, a, a, b, p); nd.SineSkewed(nd.VonMises(v[:1], a).to_event(1), w[:1]); nd.SoftLaplace(p, a)
nd.StudentT(c, p, a); nd.Uniform(p, a); nd.VonMises(c, a); nd.Weibull(a, b); nd.Wishart(c + 1, S / 4)
nd.WishartCholesky(c + 1, S / 4); nd.ZeroInflatedLogits(nd.Poisson(a), p); nd.ZeroInflatedPoisson(p, a)
nd.ZeroSumNormal(a, (3,)); nd.ZeroSumNormal(a, (2, 3)); nd.TransformedDistribution(nd.Poisson(a), nt.AffineTransform(p, b))
nd.TransformedDistribution(nd.Normal(v, a), nt.OrderedTransform()); nd.TransformedDistribution(nd.Normal(v, a), nt.StickBreakingTransform())
nd.TransformedDistribution(nd.Gamma(a, b), [nt.PowerTransform(b), nt.AffineTransform(p, v)])
dx.Bernoulli(probs=p); dx.Beta(a, b); dx.Categorical(probs=w); dx.CategoricalUniform(low=p, high=a, logits=w)
dx.Deterministic(a); dx.Dirichlet(5 * w); dx.EpsilonGreedy(w, .2); dx.Gamma(a, b); dx.Greedy(w); dx.Gumbel(p, a)
dx.Independent(dx.Gamma(v + 1, a), 1); dx.Laplace(p, a); dx.LogStddevNormal(p, p); dx.Logistic(p, a)
dx.MixtureOfTwo(p, dx.Normal(p, a), dx.Gamma(a, b)); dx.MixtureSameFamily(dx.Categorical(v), dx.Uniform(v, c))
dx.Multinomial(3, probs=w); dx.MultivariateNormalDiag(v, v); dx.MultivariateNormalDiagPlusLowRank(v, v, v[:, None])
dx.MultivariateNormalFromBijector(v, dx.TriangularLinear(L)); dx.MultivariateNormalFullCovariance(v, S)
dx.MultivariateNormalTri(v, L); dx.Normal(p, a); dx.OneHotCategorical(probs=w); dx.Quantized(dx.Normal(p, a), -1., 2.)
dx.Quantized(dx.Gamma(a, b)); dx.Softmax(w, .5); dx.Transformed(dx.Gamma(a, b), dx.Tanh()); dx.Uniform(p, a); dx.VonMises(c, a)
dx.Transformed(tfd.HalfNormal(a), tfb.Exp()); dx.Gumbel(v, a); dx.Gumbel(a, v); dx.Gamma(a, v); dx.Beta(a, v + 1); dx.VonMises(v, a)
"""


def instance(source, t):
    L = t * jnp.array([[1.0, 0.0], [0.4, 0.8]])
    values = {"a": 1.3 * t, "b": 1.7 * t, "c": 2.9 * t, "p": 0.3 * t, "L": L, "S": L @ L.T}
    values |= {"v": t * jnp.array([0.7, 1.4]), "w": jax.nn.softmax(t * jnp.array([0.0, 0.4, 0.9]))}
    return eval(source, NAMES | values | {"u": jnp.array([0.6, 0.0, 0.8])})


def features(x):
    x = np.tanh(np.reshape(x, (len(x), -1)) / 2)
    return np.concatenate([x, x**2, x * np.roll(x, 1, 1), x**2 * np.roll(x, 1, 1) ** 2], 1)


def faults(source):
    make = lambda t: instance(source, t)
    sampler = lambda key, t: ppl.random_variable(make(t))(key)
    density = ppl.log_prob(sampler)
    staged = ppl.stage(lambda key: sampler(key, jnp.ones(())))(jax.random.key(0))[0]
    (draw,) = (equation for equation in staged.eqns if equation.primitive is draw_p)
    law, shape, dtype = (
        draw.params["mark"].meaning,
        *(getattr(draw.outvars[0].aval, n) for n in ("shape", "dtype")),
    )
    free, rng = law.support.from_reals, np.random.default_rng(0)
    u = stats.t(3, scale=1.3).rvs((SIZE, *free.shape), rng) if free else None
    wild = np.stack([np.full(shape, value) for value in (-7.0, 0.0, 0.5, 1.0, 9.0, np.inf)])

    @jax.jit
    def run(t, u, wild):
        x = jax.vmap(sampler, (0, None))(jax.random.split(jax.random.key(1), SIZE), t)
        jaxpr = ppl.stage(sampler)(jax.random.key(0), t)[0]
        (at,) = (equation for equation in jaxpr.eqns if equation.primitive is draw_p)
        p = jax.core.eval_jaxpr(operands_of(jaxpr, at), jaxpr.consts, jax.random.key(0), t)
        free = at.params["mark"].meaning.support.from_reals
        if free:
            y, jacobian = jax.vmap(lambda u: (free(u, *p), free.log_jacobian(u, *p)))(u)
        else:
            y, jacobian = (u if u is not None else x[:1]).astype(dtype), 0.0
        scores = jax.vmap(density, (0, None))(jnp.concatenate([x, y]), t)
        return x, y, scores, jacobian, jax.vmap(jax.value_and_grad(density, 1), (0, None))(wild, t)

    log_q = stats.t(3, scale=1.3).logpdf(u).reshape(SIZE, -1).sum(1) if free else None
    if any(word in source for word in ("Spherical", "Fisher", "Projected")):
        u, log_q = stats.uniform_direction(3).rvs(SIZE, rng), -np.log(4 * np.pi)
    x, y, scores, jacobian, (values, slopes) = jax.tree.map(np.asarray, run(1.0, u, wild))
    if (count := np.sum(~np.isfinite(scores[:SIZE]))) > 0:
        yield f"{count} of its own samples have no finite score"
    if np.isnan(values).any() or np.isnan(slopes).any():
        yield f"NaN at wild values: {values}, with slopes {slopes}"
    if law.discrete:
        _, first, counts = np.unique(x.reshape(SIZE, -1), return_index=True, return_counts=True, axis=0)
        expected = SIZE * np.exp(scores[first])
        if (np.abs(counts - expected) > 5 * np.sqrt(expected) + 5).any():
            yield f"frequencies {counts[:5]}, against {expected[:5]}"
    elif log_q is not None:
        logs = scores[SIZE:] + jacobian - log_q
        weights = np.exp(np.where(np.isnan(logs), -np.inf, logs))
        if abs(weights.mean() - 1) > min(5 * stats.sem(weights), 0.3) + 1e-9:
            yield f"total mass {weights.mean():.3f} +- {stats.sem(weights):.3f}"
        weighted, seen = np.nan_to_num(features(y)) * weights[:, None], features(x)
        if (
            np.abs(weighted.mean(0) - seen.mean(0)) > 5 * (stats.sem(weighted) + stats.sem(seen)) + 1e-9
        ).any():
            yield f"moments {weighted.mean(0)}, against {seen.mean(0)}"
    try:
        bare = ppl.log_prob(lambda key, t: sample_of(make(t), key))(x[0], 1.0)
    except ppl.NoDensityError as error:
        if "random_variable" not in str(error) and not ("Delta" in source or "Deterministic" in source):
            yield f"bare sample: {error}"
    else:
        if not np.isclose(bare, scores[0], rtol=1e-6):
            yield f"bare sample: {bare}, against {scores[0]}"


def operands_of(closed, draw):
    jaxpr = getattr(closed, "jaxpr", closed)
    return jaxpr.replace(outvars=draw.invars[1:], debug_info=jaxpr.debug_info._replace(result_paths=None))


def main(words):
    warnings.simplefilter("ignore")
    sources = [case for line in CASES.strip().splitlines() for case in line.split("; ")]
    for source in sources:
        if words and not any(word in source for word in words):
            continue
        try:
            found = list(faults(source))
        except Exception as error:
            found = [f"{type(error).__name__}: {error!s:.400}"]
        print("FAULT" if found else "ok", source, *(f"\n    {fault}" for fault in found), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
