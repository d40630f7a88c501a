"""Optima and standard errors, against least squares and other closed forms."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import random
from scipy import optimize, stats

import ppl

KEY = random.key(0)
X = np.linspace(900, 1100, 40)  # far from centred, so the problem is badly scaled
Y = 50 + 0.01 * X + np.random.default_rng(0).normal(0, 0.2, 40)
DESIGN = np.c_[np.ones(40), X]


def least_squares(design, y):
    beta = np.linalg.lstsq(design, y)[0]
    sigma = np.std(y - design @ beta)
    return beta, sigma, sigma * np.sqrt(np.diag(np.linalg.inv(design.T @ design)))


def test_maximum_likelihood_ignores_the_prior():
    def model(key, x):
        k = random.split(key, 3)
        beta, sigma = random.normal(k[0], (2,)), random.exponential(k[1])
        return {
            "beta": beta,
            "variance": sigma**2,
            "y": beta[0] + beta[1] * x + sigma * random.normal(k[2], x.shape),
        }

    found = ppl.infer.fit(model, KEY, X, observed={"y": Y}, prior=False)
    beta, sigma, errors = least_squares(DESIGN, Y)
    np.testing.assert_allclose(
        [*found.values["beta"], found.values["variance"]], [*beta, sigma**2], rtol=1e-6
    )
    np.testing.assert_allclose(found.standard_errors["beta"], errors, rtol=1e-5)
    np.testing.assert_allclose(found.standard_errors["variance"], sigma**2 * np.sqrt(2 / 40), rtol=1e-5)
    np.testing.assert_allclose(found.log_density, stats.norm.logpdf(Y, DESIGN @ beta, sigma).sum())


def test_the_mode_takes_no_jacobian():
    def model(key):
        first, second = random.split(key)
        rate = random.gamma(first, 2.0)
        return {"rate": rate, "n": random.poisson(second, rate, (3,))}

    found = ppl.infer.fit(model, KEY, observed={"n": [3, 5, 4]})  # the posterior is Gamma(14, 4)
    np.testing.assert_allclose([found.values["rate"], found.standard_errors["rate"]], [13 / 4, 13**0.5 / 4])


def line(key, params, x):
    return params["beta"][0] + params["beta"][1] * x + params["sigma"] * random.normal(key, jnp.shape(x))


def test_params_with_missing_data_and_an_unidentified_one():
    y, start = np.r_[np.nan, Y[1:]], {"beta": np.array([60, 0]), "sigma": 1, "spare": 0.0}
    with pytest.warns(ppl.infer.InferenceWarning, match="not positive definite"):
        found = ppl.infer.fit(line, KEY, X - 1000, observed=y, params=start)
    beta, sigma, _ = least_squares(np.c_[np.ones(39), X[1:] - 1000], Y[1:])
    np.testing.assert_allclose([*found.values["beta"], abs(found.values["sigma"])], [*beta, sigma], rtol=1e-5)
    assert np.isnan(found.standard_errors["spare"])


def test_minibatches_keep_rows_together():
    x, start = (X - 1000) / 100, {"beta": np.zeros(2), "sigma": 1.0}
    options = {
        "optimizer": optax.adam(optax.linear_schedule(0.01, 0, 3000)),
        "num_steps": 3000,
        "progress": False,
    }
    found = ppl.infer.fit(line, KEY, x, observed=Y - 60, params=start, batch_size=16, **options)
    beta, sigma, errors = least_squares(np.c_[np.ones(40), x], Y - 60)
    np.testing.assert_allclose(
        [*found.values["beta"], found.values["sigma"]], [*beta, sigma], atol=errors[0] / 2
    )
    assert found.losses.shape == (3000,) and found.standard_errors is None
    with pytest.raises(ValueError, match="leading axis of 40 rows"):
        ppl.infer.fit(line, KEY, x[:5], observed=Y, params=start, batch_size=16)


def test_data_outside_the_support_is_named():
    waiting = lambda key, scale: scale * random.exponential(key)
    with pytest.raises(ValueError, match=r"output\[2\] = -3.0 is outside the model's support"):
        ppl.infer.fit(waiting, KEY, observed=[1.0, 2.0, -3.0], params=1.0, batch_size=2)


def test_an_optimum_on_a_boundary_has_no_standard_error():
    def coin(key):
        first, second = random.split(key)
        p = random.uniform(first)
        return {"p": p, "y": random.bernoulli(second, p, (5,))}

    with pytest.warns(ppl.infer.InferenceWarning, match="boundary"):
        found = ppl.infer.fit(coin, KEY, observed={"y": np.ones(5, bool)}, prior=False)
    assert found.values["p"] == pytest.approx(1) and np.isnan(found.standard_errors["p"])


def test_a_gap_is_integrated_out():
    walk = lambda key, scale: jnp.cumsum(scale * random.laplace(key, (4,)))

    def with_prior(key):
        scale = random.exponential(random.fold_in(key, 1))
        return {"scale": scale, "y": walk(random.fold_in(key, 0), scale)}

    # The two steps across the gap add up to 1, which has the density (1 + 1/s) exp(-1/s) / 4s.
    best = optimize.minimize_scalar(lambda s: 4 / s + 3 * np.log(s) - np.log1p(1 / s), bounds=(0.1, 9))
    y = [1.0, np.nan, 2.0, 4.0]
    plain, drawn = (
        ppl.infer.fit(walk, KEY, observed=y, params=1.0),
        ppl.infer.fit(with_prior, KEY, observed={"y": y}, prior=False),
    )
    np.testing.assert_allclose([abs(plain.values), drawn.values["scale"]], best.x, rtol=1e-4)
    assert plain.method == drawn.method == "quadrature"


def test_a_saddle_is_left_and_a_wall_is_kept_to():
    def model(key, p):
        first, second = random.normal(key, (2, 40))
        return p["a"] ** 2 + first, p["mean"] + jnp.sqrt(1 + jnp.sqrt(p["extra"]) ** 2) * second

    with pytest.warns(ppl.infer.InferenceWarning, match="boundary.*for extra"):
        found = ppl.infer.fit(model, KEY, observed=(Y - 56, Y), params={"a": 0.0, "mean": 50.0, "extra": 1.0})
    np.testing.assert_allclose(
        [found.values["a"] ** 2, found.values["mean"]], [Y.mean() - 56, Y.mean()], rtol=1e-4
    )
    assert found.converged and found.standard_errors["mean"] == pytest.approx(40**-0.5, rel=1e-2)


def test_a_calendar_year_in_float32(float32):
    year = np.arange(1990.0, 2030)
    model = lambda key, p: p[0] + p[1] * year + 0.2 * random.normal(key, year.shape)
    found, centred = ppl.infer.fit(model, KEY, observed=Y, params=np.zeros(2)), year - year.mean()
    expected = centred @ Y / (centred @ centred), 0.2 / np.linalg.norm(centred)
    np.testing.assert_allclose([found.values[1], found.standard_errors[1]], expected, rtol=1e-3)


def test_an_unconverged_fit_says_that_first():
    model = lambda key, p: jnp.exp(p) + random.normal(key, (3,))
    with pytest.warns(ppl.infer.InferenceWarning, match="did not converge"):
        found = ppl.infer.fit(model, KEY, observed=np.ones(3), params=20.0, num_steps=1)
    assert not found.converged and repr(found).startswith("The fit did not converge")


def test_a_combination_that_is_identified_keeps_its_error():
    model = lambda key, p: p[0] + p[1] + p[2] * (X - 1000) + random.normal(key, (40,))
    with pytest.warns(ppl.infer.InferenceWarning, match=r"no standard error for params\[0\], params\[1\]\."):
        found = ppl.infer.fit(model, KEY, observed=Y, params=np.zeros(3))
    assert found.standard_errors[2] == pytest.approx(1 / np.linalg.norm(X - 1000), rel=1e-4)
    assert found.estimate(lambda p: p[0] + p[1])["std_error"].item() == pytest.approx(40**-0.5, rel=1e-4)


def test_an_optimiser_may_ask_for_the_loss():
    model, start = lambda key, mean: mean + random.normal(key, (2,)), np.zeros(())
    optimizer = optax.polyak_sgd(f_min=np.log(2 * np.pi), max_learning_rate=0.4)
    best = ppl.infer.fit(model, KEY, observed=[3.0, 3.0], params=start, optimizer=optimizer, progress=False)
    assert best.values == pytest.approx(3, abs=0.05)
