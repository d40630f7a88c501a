"""Densities of the libraries' objects, on and off their supports. The oracle is SciPy."""

import inspect

import distrax as dx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
import pytest
from scipy import stats
from tensorflow_probability.python.internal.backend.jax import linalg
from tensorflow_probability.substrates import jax as tfp

import ppl
from ppl._src.laws.objects import from_distrax, from_numpyro, from_tfp
from ppl._src.laws.objects.classes import known_class

tfd, tfb, nt = tfp.distributions, tfp.bijectors, nd.transforms
T = np.float64(1.5)
W = np.array([0.25, 0.75])
log = np.log


def mixed(*densities):
    return lambda y: log(sum(w * density(y) for w, density in zip(W, densities)))


def rounded_up(law):
    return lambda y: log(law.sf(y - 1) - law.sf(y))


# name: (the object for a parameter t, its log density at t = T, possible values, impossible values)
CASES = {
    "pareto": (lambda t: tfd.Pareto(T, t), stats.pareto(T, scale=T).logpdf, [T, 9], [1, -1, np.inf]),
    "gamma": (lambda t: dx.Gamma(t, T), stats.gamma(T, scale=1 / T).logpdf, [1e-30, 400], [0, -2]),
    "log_normal": (lambda t: nd.LogNormal(0, t), stats.lognorm(T).logpdf, [2], [0, -1]),
    "extreme_value": (
        lambda t: tfd.GeneralizedExtremeValue(0, T, -t),
        stats.genextreme(T, scale=T).logpdf,
        [-3, 0.9],
        [1.1],
    ),
    "angle": (lambda t: tfd.VonMises(T, t), stats.vonmises(T, T).logpdf, [-3], [4]),
    "shapes_computed_with_jax": (
        lambda t: tfd.MatrixNormalLinearOperator(
            t * np.ones((1, 1)), *[linalg.LinearOperatorDiag(W[:1])] * 2
        ),
        lambda y: stats.norm(T, W[0] ** 2).logpdf(y.ravel()),
        [[[1.0]]],
        [[[np.inf]]],
    ),
    "float_counts": (lambda t: tfd.Poisson(t), stats.poisson(T).logpmf, [0, 3], [2.5, -1, np.inf]),
    "int_counts": (lambda t: nd.Binomial(4, t / 2), stats.binom(4, T / 2).logpmf, [0, 4], [2.5, -1, 5]),
    "label": (lambda t: nd.Categorical(logits=t * log(W) / T), lambda y: log(W[y.astype(int)]), [1], [-1, 2]),
    "outcomes": (lambda t: tfd.FiniteDiscrete(t * W, probs=W), lambda y: log(y / T), T * W, [0.5]),
    "tallies": (
        lambda t: dx.Multinomial(3, logits=t * log(W) / T),
        stats.multinomial(3, W).logpmf,
        [[1, 2]],
        [[1, 1], [1.5, 1.5], [-1, 4]],
    ),
    "simplex": (
        lambda t: tfd.Dirichlet(t * np.ones(2)),
        lambda y: stats.beta(T, T).logpdf(y[:, 0]),
        [W],
        [[0.5, 0.6], [-1, 2], [0, 1]],
    ),
    "sphere": (
        lambda t: nd.ProjectedNormal(jnp.zeros(2) * t),
        lambda y: stats.uniform(0, 2 * np.pi).logpdf(1),
        [[0, 1], [0.6, -0.8]],
        [[1, 1]],
    ),
    "wishart": (
        lambda t: tfd.WishartTriL(2 * t, np.eye(2)),
        lambda y: stats.wishart(2 * T, np.eye(2)).logpdf(y[0]),
        [[[2, 1], [1, 2]]],
        [[[2, 0], [1, 2]], [[1, 2], [2, 1]]],
    ),
    "repeats": (
        lambda t: tfd.Sample(tfd.Pareto(t, W), 3),
        lambda y: stats.pareto(T, scale=W[:, None]).logpdf(y).sum((1, 2)),
        [[[0.3, 0.4, 0.5], [1, 2, 3]]],
        [[[1, 2, 3], [1, 0.5, 3]]],
    ),
    "expanded": (
        lambda t: nd.HalfNormal(t).expand([2]).mask(True).to_event(1),
        lambda y: stats.halfnorm(scale=T).logpdf(y).sum(1),
        [[1, 2]],
        [[1, -2]],
    ),
    "components_with_their_own_supports": (
        lambda t: tfd.Mixture(tfd.Categorical(probs=W), [tfd.Uniform(-t, t), tfd.Exponential(t)]),
        mixed(stats.uniform(-T, 2 * T).pdf, stats.expon(scale=1 / T).pdf),
        [-1, 1, 2],
        [-2],
    ),
    "family_with_its_own_supports": (
        lambda t: dx.MixtureSameFamily(dx.Categorical(probs=W), tfd.Pareto(t, W)),
        mixed(*(stats.pareto(T, scale=w).pdf for w in W)),
        [0.5, 1],
        [0.1],
    ),
    "atom_beside_a_density": (
        lambda t: tfd.Mixture(tfd.Categorical(probs=W), [tfd.Deterministic(0 * T), tfd.Normal(0, t)]),
        mixed(lambda y: y == 0, lambda y: (y != 0) * stats.norm(0, T).pdf(y)),
        [0, 1],
        [np.inf],
    ),
    "hurdle": (
        lambda t: nd.HurdleLogNormal(W[0], 0.0, t),
        mixed(lambda y: y == 0, stats.lognorm(T).pdf),
        [0, 1],
        [-1],
    ),
    "clipped": (
        lambda t: dx.ClippedNormal(0.0, t, -1.0, 2.0),
        lambda y: [stats.norm(0, T).logcdf(-1), stats.norm(0, T).logpdf(1), stats.norm(0, T).logsf(2)],
        [-1, 1, 2],
        [-2, 3],
    ),
    "quantized": (
        lambda t: tfd.QuantizedDistribution(tfd.Pareto(t, T)),
        rounded_up(stats.pareto(T, scale=T)),
        [2, 3, 1000],
        [1, 2.5],
    ),
    "scaled_counts": (
        lambda t: nd.TransformedDistribution(nd.Poisson(t), nt.AffineTransform(1.0, 0.1)),
        lambda y: stats.poisson(T).logpmf([0, 3]),
        [1, 1.3],
        [0.9, 1.25],
    ),
    "shifted_support": (
        lambda t: tfd.TransformedDistribution(tfd.Exponential(t), tfb.Chain([tfb.Shift(T), tfb.Square()])),
        stats.weibull_min(0.5, T, T**-2).logpdf,
        [2, 7],
        [1, -1],
    ),
    "inverse_gives_numbers_out_of_range": (
        lambda t: tfd.TransformedDistribution(tfd.Normal(0, t), tfb.Softsign()),
        lambda y: stats.norm(0, T).logpdf(y / (1 - abs(y))) - 2 * np.log1p(-abs(y)),
        [-0.5, 0.999],
        [1.001, 1, -2],
    ),
    "folded": (
        lambda t: nd.FoldedDistribution(nd.Uniform(-1.0, t)),
        lambda y: log((1 + (y < 1)) / (1 + T)),
        [0.5, 1.2],
        [-0.5, 2],
    ),
    "chain": (
        lambda t: tfd.MarkovChain(tfd.Exponential(t), lambda _, x: tfd.Exponential(x), 2),
        lambda y: log(T) - T * y[:, 0] + log(y[:, 0]) - y.prod(1),
        [[1, 2]],
        [[1, -2], [-1, 2]],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_density_on_and_off_the_support(name):
    make, oracle, possible, impossible = CASES[name]
    possible, count = np.array(possible, float), len(possible)
    ys = np.concatenate([possible, impossible, np.nan * possible[:1]])
    score = jax.value_and_grad(lambda t, y: ppl.log_prob(make(t))(y))
    values, slopes = jax.jit(jax.vmap(score, (None, 0)))(T, ys)
    np.testing.assert_allclose(values[:count], oracle(possible), rtol=1e-9)
    np.testing.assert_array_equal(values[count:], [-np.inf] * len(impossible) + [np.nan])
    np.testing.assert_array_equal(slopes[count:-1], 0)
    assert np.isfinite(slopes[:count]).all()


@pytest.mark.parametrize(
    "make, y",
    [
        (lambda t: tfd.Gamma(-t, 1), 1.0),
        (lambda t: dx.Bernoulli(probs=t), 1),
        (lambda t: nd.CategoricalProbs(t * W), 1),
        (lambda t: dx.Uniform(t, 1.0), 1.2),
        (lambda t: tfd.TransformedDistribution(tfd.Uniform(-t, t), tfb.Square()), 1.0),
    ],
)
def test_parameters_that_define_no_law_give_nan(make, y):
    assert np.isnan(ppl.log_prob(lambda key, t: ppl.rv(make(t))(key))(y, T))


def refusal(sampler):
    with pytest.raises(ppl.NoDensityError) as caught:
        jax.eval_shape(ppl.log_prob(sampler), jax.eval_shape(sampler, jax.random.key(0)))
    return str(caught.value)


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: tfd.Horseshoe(T), "approximation"),
        (lambda: tfd.WishartTriL(2 * T, np.eye(2), input_output_cholesky=True), "Cholesky factor"),
        (lambda: tfd.BetaQuotient(T, T, T, T), "far off"),
        (lambda: nd.MultivariateStudentT(3.0, np.zeros((2, 1)), np.eye(1)), "shares one"),
        (lambda: nd.Normal().mask(False), "masked"),
        (lambda: nd.Delta(T, log_density=1.0), "log_density"),
        (lambda: nd.RightCensoredDistribution(nd.Normal(), True), "censor"),
        (lambda: dx.MixtureOfTwo(0.5, dx.Normal(W, 1.0), dx.Normal(-W, 1.0)), "one label"),
        (lambda: dx.Transformed(dx.Normal(0.0, 1.0), dx.ScalarAffine(W)), "broadcasts"),
        (lambda: tfd.TransformedDistribution(tfd.Normal(0, T), tfb.Square()), "one-to-one only"),
        (lambda: nd.TransformedDistribution(nd.Normal(), nt.PowerTransform(2.0)), "one-to-one only"),
        (lambda: nd.TransformedDistribution(nd.Dirichlet(W), nt.ExpTransform()), "by volume"),
        (lambda: tfd.Blockwise([tfd.Normal(0, T), tfd.Exponential(T)]), "one fixed support"),
    ],
)
def test_refuses_a_log_prob_that_is_not_the_law(make, words):
    message = refusal(lambda key: ppl.rv(make())(key))
    assert words in message and "test_supports.py" in message


@pytest.mark.parametrize(
    "make",
    [
        lambda: nd.ZeroSumNormal(T, (3,)),
        lambda: tfd.Independent(tfd.SphericalUniform(2, [2]), 1),
        lambda: dx.ClippedNormal(0.0, 1.0, -1.0, 1.0),
        lambda: nd.HurdleLogNormal(0.5),
        lambda: tfd.TransformedDistribution(tfd.Normal(W, T), tfb.SoftmaxCentered()),
    ],
)
def test_refuses_to_map_a_law_without_a_density_by_volume(make):
    assert "own convention" in refusal(lambda key: 2 * ppl.rv(make())(key))


def test_independent_elements_may_be_left_out():
    first = lambda key: ppl.rv(tfd.Independent(tfd.Exponential(W), 1))(key)[0]
    np.testing.assert_allclose(ppl.log_prob(first)(2.0), stats.expon(scale=4).logpdf(2))
    assert "not independent" in refusal(lambda key: ppl.rv(tfd.MultivariateNormalDiag(W))(key)[0])


@pytest.mark.parametrize(
    "make",
    [lambda: tfd.Uniform(0 * T, T), lambda: dx.Transformed(dx.Normal(0.0, 1.0), tfb.Exp())],
)
def test_bounds_show_that_a_square_is_one_to_one(make):
    plain = ppl.log_prob(make())(1.2)
    squared = ppl.log_prob(lambda key: ppl.rv(make())(key) ** 2)(1.44)
    np.testing.assert_allclose(squared, plain - log(2.4))


@pytest.mark.parametrize(
    "module, known, unclassified",
    [
        (tfd, from_tfp._KNOWN, "AutoCompositeTensorDistribution"),
        (nd, from_numpyro._KNOWN, "ImproperUniform"),
        (dx, from_distrax._KNOWN, "Joint"),
    ],
)
def test_the_tables_name_real_classes_and_hold_the_common_ones(module, known, unclassified):
    """A newer release may add classes: those are scored only as they are."""
    classes = {
        name: cls
        for name, cls in inspect.getmembers(module, inspect.isclass)
        if issubclass(cls, module.Distribution) and not name.startswith(("Joint", "Distribution"))
    }
    missing = [
        name
        for name, cls in classes.items()
        if name != unclassified and not known_class(object.__new__(cls), known)
    ]
    assert len(missing) <= len(classes) // 20, missing


def test_float32_stays_float32(float32):
    value = ppl.log_prob(tfd.Gamma(2.0, jnp.array([1.0, 3.0])), reduce=False)([0.5, -1.0])
    assert value.dtype == np.float32
    np.testing.assert_allclose(value, [stats.gamma(2).logpdf(0.5), -np.inf], rtol=1e-5)
