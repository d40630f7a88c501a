"""Draws that NUTS integrates out and makes afterwards, against their conditionals in closed form."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
import pytest
from jax import lax, random
from scipy import special, stats

import ppl
from ppl._src.inference.collapsing import collapse_of
from ppl._src.inference.covariates import applied
from ppl._src.inference.looped import Looped
from ppl._src.inference.target import simulator_of, target_of

SIZE, DRAWS = 20, 4000
RNG = np.random.default_rng(0)
GROUP, Y = RNG.integers(SIZE, size=60), RNG.normal(size=60) + 1
WALK = np.tri(SIZE)
DECAY = WALK * 0.8 ** np.subtract.outer(np.arange(SIZE), np.arange(SIZE))


def with_scale(body):
    """A model of one scale, and of a `body(first key, second key, scale)`."""

    def model(key):
        keys = random.split(key, 3)
        tau = random.exponential(keys[0])
        return {"tau": tau, "y": body(keys[1], keys[2], tau)}

    return model


def plan_of(body, y, is_forced=False):
    given = applied(with_scale(body), (), {"y": y}, "nuts")
    return collapse_of(Looped(target_of(given, simulator_of(given), {"y": y})), is_forced)


def conditional_draws(plan):
    """At tau = 1."""
    complete = lambda key: plan.completed(key, jnp.zeros(1))[1:]
    return np.asarray(jax.jit(jax.vmap(complete))(random.split(random.key(0), DRAWS)), float)


def normals(key, size=SIZE):
    return random.normal(key, (size,))


def in_a_loop(a, _, tau):
    def step(state, key):
        first, second = random.split(key)
        state = 0.8 * state + tau * random.normal(first)
        return state, state + 0.5 * random.normal(second)

    return lax.scan(step, 0.0, random.split(a, SIZE))[1]


grouped = lambda a, b, tau: (tau * normals(a))[GROUP.copy()] + 0.5 * normals(b, 60)
GAPS = np.where(np.arange(SIZE) % 3 == 1, np.nan, Y[:SIZE])
# The body, its loadings, its data, and those on the Gaussian scale.
GAUSSIAN = {
    "groups": (grouped, np.eye(SIZE)[GROUP], Y, Y),
    "log-normal": (lambda *args: jnp.exp(grouped(*args)), np.eye(SIZE)[GROUP], np.exp(Y), Y),
    "walk with gaps": (lambda a, b, t: jnp.cumsum(t * normals(a)) + 0.5 * normals(b), WALK, GAPS, GAPS),
    "loop": (in_a_loop, DECAY, Y[:SIZE], Y[:SIZE]),
    "one for each row": (lambda a, b, t: t * normals(a) + 0.5 * normals(b), np.eye(SIZE), Y[:SIZE], Y[:SIZE]),
    "objects": (
        lambda a, b, t: ppl.random_variable(
            nd.Normal(ppl.random_variable(nd.Normal(jnp.zeros(SIZE), t))(a)[GROUP], 0.5)
        )(b),
        np.eye(SIZE)[GROUP],
        Y,
        Y,
    ),
}


@pytest.mark.parametrize(
    ("name", "is_wide"), [*((name, True) for name in GAUSSIAN), ("groups", False), ("loop", False)]
)
def test_gaussian_draws_have_their_exact_conditional(name, is_wide):
    body, loadings, y, linear = GAUSSIAN[name]
    loadings, linear = loadings[~np.isnan(y)], linear[~np.isnan(y)]
    precision = np.eye(SIZE) + loadings.T @ loadings / 0.25
    mean = np.linalg.solve(precision, loadings.T @ linear / 0.25)
    with jax.enable_x64(is_wide):
        plan = plan_of(body, y)
        white = (conditional_draws(plan) - mean) @ np.linalg.cholesky(precision)
        value = jax.jit(plan.looped.value_and_gradient)(jnp.zeros(1))[0]
    assert np.abs(white.mean(0)).max() < 4.5 / DRAWS**0.5
    assert np.abs(np.cov(white.T) - np.eye(SIZE)).max() < 6 / DRAWS**0.5
    marginal = stats.multivariate_normal(cov=loadings @ loadings.T + 0.25 * np.eye(len(linear))).logpdf(
        linear
    )
    assert value == pytest.approx(
        marginal - 1 - linear.sum() * (name == "log-normal"), rel=1e-10 if is_wide else 1e-5
    )


COUNTS = RNG.poisson(np.geomspace(0.3, 3e4, SIZE))
HITS = RNG.binomial(5, 0.3, 60)
TOTALS, ROWS = np.bincount(GROUP, HITS, SIZE), np.bincount(GROUP, minlength=SIZE)
# The body, its data, the draw for a coordinate, and its conditional.
CONJUGATE = {
    "gamma": (
        lambda a, b, t: random.poisson(b, 2 * random.gamma(a, t, (SIZE,))),
        COUNTS,
        np.exp,
        stats.gamma(1 + COUNTS, scale=1 / 3),
    ),
    "beta": (
        lambda a, b, t: random.binomial(b, 5, random.beta(a, t, 2.0, (SIZE,))[GROUP]),
        HITS,
        stats.logistic.cdf,
        stats.beta(1 + TOTALS, 2 + 5 * ROWS - TOTALS),
    ),
    "a normal's precision": (
        lambda a, b, t: normals(b) / jnp.sqrt(random.gamma(a, t, (SIZE,))),
        Y[:SIZE],
        np.exp,
        stats.gamma(1.5, scale=1 / (1 + Y[:SIZE] ** 2 / 2)),
    ),
}


@pytest.mark.parametrize(("name", "is_wide"), [*((name, True) for name in CONJUGATE), ("gamma", False)])
def test_a_conjugate_draw_has_its_exact_conditional(name, is_wide):
    body, y, value_of, law = CONJUGATE[name]
    with jax.enable_x64(is_wide):
        places = law.cdf(value_of(conditional_draws(plan_of(body, y))))
    assert stats.kstest(places, "uniform").pvalue.min() > 1e-3 / SIZE


@pytest.mark.sweep
def test_a_dirichlet_draw_has_its_exact_conditional(float32):
    counts = np.random.default_rng(0).multinomial(
        np.geomspace(1, 1e5, SIZE).astype(int), [0.5, 0.4999, 0.0001]
    )
    body = lambda a, b, t: random.multinomial(
        b, counts.sum(1), random.dirichlet(a, t * jnp.ones(3) / 2, (SIZE,))
    )
    odds = conditional_draws(plan_of(body, counts)).reshape(DRAWS, SIZE, 2)
    shares, shapes = special.softmax(np.pad(odds, [(0, 0), (0, 0), (0, 1)]), -1), counts + 0.5
    places = stats.beta(shapes, shapes.sum(1, keepdims=True) - shapes).cdf(shares)
    assert stats.kstest(places, "uniform").pvalue.min() > 1e-3 / shapes.size


@pytest.mark.parametrize(
    ("body", "y"),
    [
        (lambda a, b, t: jnp.exp(t * normals(a))[GROUP] + normals(b, 60), Y),
        (lambda a, b, t: jnp.maximum(t * normals(a) + normals(b), 0), np.maximum(Y[:SIZE], 0)),
        (lambda a, b, t: jnp.abs(t * normals(a) + normals(b)), np.abs(Y[:SIZE])),
        (lambda a, b, t: t * normals(a) + normals(b) > 0, Y[:SIZE] > 0),
        (
            lambda a, b, t: t * random.gamma(a, 2.0, (SIZE,)) + t * random.gamma(b, 3.0, (SIZE,)),
            np.exp(Y[:SIZE]),
        ),
        (lambda a, b, t: t * random.exponential(a, (SIZE,)) + normals(b), Y[:SIZE]),
    ],
)
def test_a_draw_with_another_conditional_is_left_to_the_sampler(body, y):
    assert plan_of(body, y, is_forced=True) is None


def test_a_few_effects_are_integrated_out_only_on_request():
    body = lambda a, b, t: t * normals(a, 4)[GROUP % 4] + normals(b, 60)
    assert plan_of(body, Y) is None and plan_of(body, Y, is_forced=True).labels == ["y~normal~1of2"]


def test_the_result_is_that_of_the_whole_posterior():
    def model(key):
        keys = random.split(key, 3)
        tau = random.exponential(keys[0])
        effects = 1 + tau * normals(keys[1])
        return {"tau": tau, "effects": effects, "y": effects[GROUP] + normals(keys[2], 60)}

    run = lambda collapse: ppl.infer.nuts(
        model, random.key(0), observed={"y": Y}, collapse=collapse, progress=False
    )
    short, whole = run(None), run(False)
    assert (
        short.posterior.attrs["ppl_collapsed"] == "effects~normal"
        and "ppl_collapsed" not in whole.posterior.attrs
    )
    for group in ("posterior", "log_likelihood", "underlying_draws"):
        assert set(short[group].data_vars) == set(whole[group].data_vars)
        errors = [az.mcse(result[group]) for result in (short, whole)]
        for name, draws in short[group].data_vars.items():
            gap = (draws - whole[group][name]).mean(("chain", "draw"))
            assert (np.abs(gap) < 5 * np.hypot(errors[0][name], errors[1][name])).all()
    terms = stats.norm.logpdf(Y, short.posterior["effects"].values[..., GROUP])
    assert short.log_likelihood["y"].values == pytest.approx(terms)
    again = ppl.infer.predictive(model, random.key(1), posterior=short)
    effects = again["predictions" if hasattr(again, "predictions") else "posterior_predictive"]["effects"]
    assert effects.values == pytest.approx(short.posterior["effects"].values)
