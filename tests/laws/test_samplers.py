"""Every sampler of `jax.random` and `ppl.random`, in each way that it can be called, against SciPy."""

import inspect
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from scipy import special, stats

import ppl
from tests.inversion.oracles import assert_close, run


def scipy_law(family, convert=lambda *p: p):
    def log_density(x, *parameters):
        law = family(*convert(*parameters))
        return law.logpmf(x) if hasattr(law, "logpmf") else law.logpdf(x)

    return log_density


def two_sided_maxwell(x, loc, scale):
    return stats.maxwell.logpdf(abs(x - loc), scale=scale) - math.log(2)


# name: (the parameters' names and values, the log density, points outside the support)
SCALAR = {
    "bernoulli": ({"p": 0.3}, scipy_law(stats.bernoulli), [2, 0.5, -1]),
    "beta": ({"a": 0.7, "b": 2.5}, scipy_law(stats.beta), [-0.1, 1, 1.1]),
    "binomial": ({"n": 20.0, "p": 0.3}, scipy_law(stats.binom), [-1, 2.5, 61]),
    "cauchy": ({}, scipy_law(stats.cauchy), []),
    "chisquare": ({"df": 3.5}, scipy_law(stats.chi2), [-1, 0]),
    "exponential": ({}, scipy_law(stats.expon), [-1]),
    "f": ({"dfnum": 3.5, "dfden": 7.0}, scipy_law(stats.f), [-1, 0]),
    "gamma": ({"a": 2.5}, scipy_law(stats.gamma), [-1, 0]),
    "generalized_normal": ({"p": 1.5}, scipy_law(stats.gennorm), []),
    "geometric": ({"p": 0.3}, scipy_law(stats.geom), [0, 1.5]),
    "gumbel": ({}, scipy_law(stats.gumbel_r), []),
    "laplace": ({}, scipy_law(stats.laplace), []),
    "loggamma": ({"a": 0.7}, scipy_law(stats.loggamma), []),
    "logistic": ({}, scipy_law(stats.logistic), []),
    "lognormal": ({"sigma": 0.7}, scipy_law(stats.lognorm), [-1, 0]),
    "maxwell": ({}, scipy_law(stats.maxwell), [-1, 0]),
    "normal": ({}, scipy_law(stats.norm), []),
    "pareto": ({"b": 2.5}, scipy_law(stats.pareto), [0.5, -1]),
    "poisson": ({"lam": 6.5}, scipy_law(stats.poisson), [-1, 2.5]),
    "rademacher": ({}, lambda x: np.full(np.shape(x), -math.log(2)), [0, 3, 0.5]),
    "randint": ({"minval": -2, "maxval": 5}, scipy_law(stats.randint), [-7, 15, 0.5]),
    "rayleigh": ({"scale": 1.5}, scipy_law(stats.rayleigh, lambda s: (0, s)), [-1, 0]),
    "standard_gamma": ({"alpha": 2.5}, scipy_law(stats.gamma), [-1]),
    "t": ({"df": 3.5}, scipy_law(stats.t), []),
    "triangular": (
        {"left": -1.0, "mode": 0.5, "right": 2.0},
        scipy_law(stats.triang, lambda a, m, b: ((m - a) / (b - a), a, b - a)),
        [-4, 7],
    ),
    "truncated_normal": ({"lower": -0.5, "upper": 1.0}, scipy_law(stats.truncnorm), [-2, 4]),
    "uniform": ({"minval": -1.0, "maxval": 2.0}, scipy_law(stats.uniform, lambda a, b: (a, b - a)), [-4, 7]),
    "wald": ({"mean": 1.5}, scipy_law(stats.invgauss), [-1, 0]),
    "weibull_min": (
        {"scale": 1.5, "concentration": 2.5},
        scipy_law(stats.weibull_min, lambda s, c: (c, 0, s)),
        [-1, 0],
    ),
}
MODULES = {"jax": random, "ppl": ppl.random}
EACH = [f"{prefix}.{name}" for prefix, module in MODULES.items() for name in SCALAR if hasattr(module, name)]
WITH_PARAMETERS = [label for label in EACH if SCALAR[label[4:]][0]]


def sampler(label, **options):
    function, names = getattr(MODULES[label[:3]], label[4:]), SCALAR[label[4:]][0]
    return lambda key, *parameters: function(key, **dict(zip(names, parameters)), **options)


def points(label, shape):
    """Values inside the support for every multiple of the parameters that the tests use."""
    name = label[4:]
    discrete = {"bernoulli": [0, 1], "rademacher": [-1, 1]}.get(name, [1, 4, 2])
    continuous = [1.5, 4.0, 2.25] if name == "pareto" else [0.125, 0.75, 0.4375, 0.875, 0.25]
    is_discrete = name in ("bernoulli", "binomial", "geometric", "poisson", "rademacher", "randint")
    return np.resize(np.array(discrete if is_discrete else continuous, float), shape)


@pytest.mark.parametrize("label", EACH)
def test_values_support_and_gradients(label):
    parameters, exact, outside = SCALAR[label[4:]]
    x = np.concatenate([points(label, 5), outside, [np.inf, -np.inf, np.nan]])
    values = list(parameters.values())
    total = ppl.log_prob(sampler(label, shape=()))
    smooth = [i for i, name in enumerate(parameters) if name != "n" and label != "jax.randint"]

    def derived(x, *p):
        gradient = jax.value_and_grad(total, (0, *(i + 1 for i in smooth)))
        return jax.vmap(lambda y: gradient(y, *p))(x)

    totals, (by_x, *by_parameter) = run(derived, x, *values)
    expected = np.concatenate([exact(x[:5], *values), [-np.inf] * (len(outside) + 2), [np.nan]])
    assert_close(totals, expected)
    assert all((slope[5:-1] == 0).all() for slope in (by_x, *by_parameter))
    for i, slope in zip(smooth, by_parameter):
        moved = lambda step, i=i: exact(x[:5], *(p + step * (j == i) for j, p in enumerate(values)))
        assert_close(slope[:5], (moved(1e-5) - moved(-1e-5)) / 2e-5, 1e-7)


def spread(value, shape):
    return value * np.resize([1, 2, 3, 3, 1], shape)


@pytest.mark.parametrize("label", WITH_PARAMETERS)
def test_broadcast_parameters_and_vmap_over_any_axes(label):
    """Every axis has one length, so only following the axes can tell which parameter goes where."""
    parameters, exact, _ = SCALAR[label[4:]]
    row, matrix = ([spread(value, shape) for value in parameters.values()] for shape in ((3,), (3, 3)))
    rest, count = list(parameters.values())[1:], len(parameters)

    def f(key, row, matrix):
        keys = random.split(key, (6, 3))
        vector = sampler(label, shape=(3,))
        return [
            sampler(label, shape=(3, 3))(keys[0, 0], *(p[:, None] for p in row)),
            jax.vmap(vector)(keys[1], *row),
            jax.vmap(vector, (0, *[None] * count))(keys[2], *row),
            jax.vmap(vector, (0, *[1] * count), 1)(keys[3], *matrix),
            jax.vmap(lambda k, p: vector(k, p, *rest), (0, 1))(keys[4], matrix[0]),
        ]

    x = points(label, (3, 3))
    columns = [p[:, None] for p in row]
    expected = [exact(x, *p) for p in (columns, columns, row, matrix, [matrix[0].T, *rest])]
    assert_close(run(ppl.log_prob(f, reduce=False), [x] * 5, row, matrix), expected)


def ways_to_call(label):
    accepted = inspect.signature(getattr(MODULES[label[:3]], label[4:])).parameters
    yield {"shape": (2,)}
    if accepted["shape"].default is None and SCALAR[label[4:]][0]:
        yield {}
    if "mode" in accepted and "triangular" not in label:
        yield {"shape": (2,), "mode": "high"}
    if "dtype" in accepted:
        is_integer = label[4:] in ("geometric", "poisson", "rademacher", "randint")
        yield {"shape": (2,), "dtype": jnp.int32 if is_integer else jnp.float32}


@pytest.mark.parametrize("label", EACH)
def test_constant_parameters_options_and_raw_keys_without_x64(label, float32):
    parameters, exact, _ = SCALAR[label[4:]]
    ways = list(ways_to_call(label))

    def f(key):
        keys = random.split(random.key_data(key), len(ways))
        return [sampler(label, **options)(k, *parameters.values()) for k, options in zip(keys, ways)]

    sample = [points(label, options.get("shape", ())) for options in ways]
    found = run(ppl.log_prob(f, reduce=False), sample)
    assert all(term.dtype == np.float32 for term in found)
    assert_close(found, [exact(x, *parameters.values()) for x in sample], 1e-5)


LOGITS = np.array([[0.3, -1.0, 2.0], [1.0, 0.0, -np.inf], [-0.5, 0.25, 0.0]])
WEIGHTS = np.array([0.5, 0.2, 0.3])
ITEMS = np.array([2.5, -1.0, 2.5, 7.0])

# Programs with few outcomes, for which the sampler itself is the oracle.
FINITE = {
    "categorical": lambda k: random.categorical(k, LOGITS[0]),
    "categorical, shape": lambda k: random.categorical(k, LOGITS[1], shape=(2,), mode="high"),
    "categorical, rows": lambda k: random.categorical(k, LOGITS),
    "categorical, columns": lambda k: random.categorical(k, LOGITS, axis=0),
    "categorical, broadcast": lambda k: random.categorical(k, LOGITS[:1, :2], shape=(2, 2)),
    "categorical, vmap": lambda k: jax.vmap(random.categorical, (0, 1))(random.split(k, 3), LOGITS),
    "categorical, log": lambda k: random.categorical(k, jnp.log(jnp.array([2.0, 0.0, 3.0]))),
    "categorical, no replacement": lambda k: random.categorical(k, LOGITS[0], shape=(2,), replace=False),
    "categorical, batch without replacement": lambda k: random.categorical(
        k, LOGITS[::2], shape=(2, 2), replace=False
    ),
    "categorical, columns without replacement": lambda k: random.categorical(
        k, LOGITS[::2].T, 0, (2, 2), replace=False
    ),
    "choice": lambda k: random.choice(k, 3, (2,)),
    "choice, weights": lambda k: random.choice(k, 3, (2,), p=2 * WEIGHTS),
    "choice, items": lambda k: random.choice(k, ITEMS),
    "choice, items and weights": lambda k: random.choice(k, ITEMS[:3], (2,), p=WEIGHTS),
    "choice, no replacement": lambda k: random.choice(k, 4, (2,), replace=False),
    "choice, items without replacement": lambda k: random.choice(k, ITEMS, (2,), replace=False),
    "choice, weights without replacement": lambda k: random.choice(k, 3, (2,), False, WEIGHTS, mode="high"),
    "choice, vmap": lambda k: jax.vmap(lambda k, p: random.choice(k, 3, p=p))(
        random.split(k), np.exp(LOGITS[:2])
    ),
    "permutation": lambda k: random.permutation(k, 3),
    "permutation, items": lambda k: random.permutation(k, ITEMS),
    "permutation, vmap": lambda k: jax.vmap(lambda k: random.permutation(k, 3))(random.split(k)),
    "permutation, independent": lambda k: random.permutation(k, ITEMS.reshape(2, 2), 1, independent=True),
    "multinomial": lambda k: random.multinomial(k, 3, WEIGHTS),
    "multinomial, batch": lambda k: random.multinomial(k, np.array([1, 2]), np.exp(LOGITS[:2])),
    "randint, empty range": lambda k: random.randint(k, (2,), 3, np.array([3, 5])),
    "randint, clipped": lambda k: random.randint(k, (), 253, 300, jnp.uint8),
    "randint, float bounds": lambda k: random.randint(k, (), -1.5, 2.5),
    "binomial, fractional trials": lambda k: random.binomial(k, 2.5, 0.7),
    "bernoulli, certain": lambda k: random.bernoulli(k, np.array([0.0, 1.0, 1.5, 0.4])),
}


@pytest.mark.parametrize("name", FINITE)
def test_masses_sum_to_one_and_match_frequencies(name):
    f, size = FINITE[name], 20_000
    draws = run(lambda: jax.vmap(f)(random.split(random.key(0), size)))
    outcomes, counts = np.unique(draws, axis=0, return_counts=True)
    values = np.append(np.unique(draws), [draws.max() + 1.0])
    grid = np.reshape(list(itertools.product(values, repeat=draws[0].size)), (-1, *draws.shape[1:]))
    masses = np.exp(run(jax.vmap(ppl.log_prob(f)), np.concatenate([outcomes, grid])))
    assert_close(masses[len(outcomes) :].sum(), np.float64(1), 1e-13)
    expected = size * masses[: len(outcomes)]
    assert (abs(counts - expected) < 5 * np.sqrt(expected) + 1).all()


COVARIANCE = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 1.5]])
SIMPLEX = np.array([[0.2, 0.3, 0.5], [0.7, 0.2, 0.1], [0.25, 0.25, 0.5]])
ALPHA = np.array([[0.5, 2.0, 3.0], [1.0, 4.0, 0.7], [2.0, 2.0, 9.0]])
each_row = lambda log_density, *arrays: sum(map(log_density, *arrays))
normal_rows = lambda means, covariances: each_row(
    stats.multivariate_normal.logpdf, SIMPLEX, means, covariances
)
SCALED = COVARIANCE * np.array([1, 2, 3])[:, None, None]
keys = lambda key: random.split(key, 3)

# name: (program, sample, log density)
OTHERS = {
    **{
        f"multivariate_normal, {method}": (
            lambda k, method=method: random.multivariate_normal(k, WEIGHTS, COVARIANCE, (3,), method=method),
            SIMPLEX,
            normal_rows([WEIGHTS] * 3, [COVARIANCE] * 3),
        )
        for method in ("cholesky", "eigh", "svd")
    },
    "multivariate_normal, batch": (
        lambda k: random.multivariate_normal(k, ALPHA, SCALED),
        SIMPLEX,
        normal_rows(ALPHA, SCALED),
    ),
    "multivariate_normal, vmap": (
        lambda k: jax.vmap(random.multivariate_normal, (0, 1, None))(keys(k), ALPHA, COVARIANCE),
        SIMPLEX,
        normal_rows(ALPHA.T, [COVARIANCE] * 3),
    ),
    "multivariate_normal, mapped": (
        lambda k: jnp.exp(random.multivariate_normal(k, ALPHA, SCALED)),
        np.exp(SIMPLEX),
        normal_rows(ALPHA, SCALED) - SIMPLEX.sum(),
    ),
    "multivariate_normal, singular": (
        lambda k: random.multivariate_normal(k, WEIGHTS, np.outer(WEIGHTS, WEIGHTS), method="svd"),
        WEIGHTS,
        np.nan,
    ),
    **{
        f"dirichlet, {prefix}, {way}": (
            lambda k, m=module, f=f: f(m, k),
            SIMPLEX,
            each_row(stats.dirichlet.logpdf, SIMPLEX, alpha),
        )
        for prefix, module in MODULES.items()
        for way, f, alpha in [
            ("batch", lambda m, k: m.dirichlet(k, ALPHA), ALPHA),
            ("shape", lambda m, k: m.dirichlet(k, ALPHA[0], (3,)), [ALPHA[0]] * 3),
            ("vmap", lambda m, k: jax.vmap(m.dirichlet, (0, 1))(keys(k), ALPHA), ALPHA.T),
        ]
    },
    "dirichlet, off the simplex": (lambda k: random.dirichlet(k, ALPHA), SIMPLEX * 1.01, -np.inf),
    "ball": (lambda k: random.ball(k, 3, shape=(3,)), SIMPLEX, -3 * math.log(4 * math.pi / 3)),
    "ball, p = 1": (lambda k: 2 * random.ball(k, 2, 1), WEIGHTS[:2], -math.log(8)),
    "ball, outside": (lambda k: random.ball(k, 2, 1), np.array([0.6, -0.6]), -np.inf),
    "choice, rows": (lambda k: random.choice(k, ALPHA), ALPHA[1], -math.log(3)),
    "bits": (lambda k: random.bits(k, (2,), jnp.uint8), np.array([0, 255]), -16 * math.log(2)),
    "bits, outside": (lambda k: random.bits(k, (2,), jnp.uint8), np.array([0, 256]), -np.inf),
    "double_sided_maxwell": (
        lambda k: random.double_sided_maxwell(k, 0.4, 2.0, (3,)),
        WEIGHTS,
        two_sided_maxwell(WEIGHTS, 0.4, 2).sum(),
    ),
    "double_sided_maxwell, vectors": (
        lambda k: random.double_sided_maxwell(k, ALPHA[0], ALPHA[1], (3,)),
        -SIMPLEX,
        two_sided_maxwell(-SIMPLEX, ALPHA[0], ALPHA[1]).sum(),
    ),
    "gamma, nested vmap": (
        lambda k: jax.vmap(jax.vmap(random.gamma), (1, 0), 1)(random.split(k, (3, 3)), ALPHA),
        SIMPLEX,
        stats.gamma.logpdf(SIMPLEX, ALPHA.T).sum(),
    ),
    "gamma, integer parameter": (lambda k: random.gamma(k, 3), 1.5, stats.gamma.logpdf(1.5, 3)),
    "beta, one value twice": (
        lambda k: (lambda a: random.beta(k, a, a))(jnp.exp(WEIGHTS)),
        WEIGHTS,
        stats.beta.logpdf(WEIGHTS, *[np.exp(WEIGHTS)] * 2).sum(),
    ),
    "poisson, integer rate": (lambda k: random.poisson(k, 3), 2, stats.poisson.logpmf(2, 3)),
    "poisson, a rate that float32 lacks": (lambda k: random.poisson(k, 3.3), 2, stats.poisson.logpmf(2, 3.3)),
    "binomial, a large fractional count": (
        lambda k: random.binomial(k, 4e6, 0.5),
        np.float32(2e6 + 0.5),
        -np.inf,
    ),
    "poisson, zero rate": (lambda k: random.poisson(k, 0.0, (2,)), np.zeros(2), 0.0),
    "t, infinite df": (lambda k: random.t(k, np.inf), 0.3, stats.norm.logpdf(0.3)),
    "normal, empty": (lambda k: random.normal(k, (0, 2)), np.zeros((0, 2)), 0.0),
    "normal, cloned key": (lambda k: random.normal(random.clone(k)), 0.3, stats.norm.logpdf(0.3)),
    "truncated_normal, one side": (
        lambda k: random.truncated_normal(k, 0.0, np.inf),
        0.3,
        stats.halfnorm.logpdf(0.3),
    ),
    "categorical, large": (
        lambda k: random.categorical(k, np.arange(500.0), shape=(2,)),
        np.array([0, 499]),
        special.log_softmax(np.arange(500.0))[[0, 499]].sum(),
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_samplers(name):
    f, sample, expected = OTHERS[name]
    assert_close(run(ppl.log_prob(f), sample), np.float64(expected))


REFUSED = {
    "geometric": lambda k: random.geometric(k, 0.001, dtype=jnp.int8),
    "poisson": lambda k: random.poisson(k, 300.0, dtype=jnp.int8),
    "orthogonal": lambda k: random.orthogonal(k, 3),
    "normal": lambda k: random.normal(k, dtype=complex),
    "permutation": lambda k: random.permutation(k, ALPHA),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused_by_name(name):
    sample = jax.eval_shape(REFUSED[name], random.key(0))
    with pytest.raises(ppl.NoDensityError, match=rf"(?s)jax\.random\.{name}.*test_samplers\.py:\d+"):
        jax.eval_shape(ppl.log_prob(REFUSED[name]), sample)


@pytest.mark.parametrize(
    "name",
    [
        n
        for n in SCALAR
        if f"jax.{n}" in EACH and "method" in inspect.signature(getattr(random, n)).parameters
    ],
)
def test_approximate_methods_are_not_taken_for_exact_ones(name):
    with pytest.raises(ppl.NoDensityError, match=name):
        ppl.log_prob(sampler(f"jax.{name}", method="approximate"))(1.0, *SCALAR[name][0].values())


@pytest.mark.parametrize("prefix", MODULES)
def test_every_public_sampler_is_scored_or_refused_by_name(prefix):
    functions = inspect.getmembers(MODULES[prefix], inspect.isfunction)
    samplers = {name for name, f in functions if list(inspect.signature(f).parameters)[:1] == ["key"]}
    covered = {name.partition(",")[0] for name in (*SCALAR, *FINITE, *OTHERS, *REFUSED)}
    assert {"gamma", "t"} <= samplers
    assert samplers - covered - {"clone", "fold_in", "split"} == set()
