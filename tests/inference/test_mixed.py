"""Fits with effects integrated out, against the closed forms of a balanced design and plain quadrature."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import random
from scipy import optimize, special, stats

import ppl

KEY, RNG = random.key(0), np.random.default_rng(3)
GROUPS, SIZE = 12, 5
GROUP = np.repeat(np.arange(GROUPS, dtype=np.int32), SIZE)
Y = 3 + 2 * RNG.normal(size=GROUPS)[GROUP] + RNG.normal(size=len(GROUP))
MEANS = Y.reshape(GROUPS, SIZE).mean(1)
WITHIN = np.square(Y - MEANS[GROUP]).sum() / (len(Y) - GROUPS)
X = RNG.normal(size=len(GROUP))
COUNTS = RNG.poisson(np.exp(0.5 + 0.4 * X + 0.8 * RNG.normal(size=GROUPS)[GROUP]))


def one_way(key):
    k = random.split(key, 5)
    mean = ppl.site("mean", ppl.flat(k[0]))
    spread, sigma = ppl.site("spread", ppl.flat(k[1], low=0)), ppl.site("sigma", ppl.flat(k[2], low=0))
    u = ppl.site("u", spread * random.normal(k[3], (GROUPS,)))
    return ppl.site("y", mean + u[GROUP] + sigma * random.normal(k[4], GROUP.shape))


@pytest.mark.parametrize("effects", [pytest.param(["u"], marks=pytest.mark.sweep), ["u", "mean"]])
def test_maximum_likelihood_and_reml(effects):
    found, between = (
        ppl.infer.fit(one_way, KEY, observed={"y": Y}, effects=effects),
        MEANS.var(ddof=len(effects) - 1),
    )
    expected = [Y.mean(), WITHIN**0.5, (between - WITHIN / SIZE) ** 0.5]
    np.testing.assert_allclose(
        found.summary().loc[["mean", "sigma", "spread"], "estimate"], expected, rtol=1e-5
    )
    assert found.standard_errors["mean"] == pytest.approx((between / GROUPS) ** 0.5, rel=1e-4)
    assert found.covariance.loc["mean", "mean"] == pytest.approx(between / GROUPS, rel=1e-4)
    assert found.method == "exact" and ("Restricted" in repr(found)) == ("mean" in effects)
    shrinkage, table = 1 - WITHIN / SIZE / between, found.effects().filter(like="u[", axis=0)
    np.testing.assert_allclose(table["mode"], shrinkage * (MEANS - Y.mean()), rtol=1e-4)
    variance = shrinkage * WITHIN / SIZE + ("mean" in effects) * shrinkage**2 * between / GROUPS
    np.testing.assert_allclose(table["spread"], variance**0.5, rtol=1e-4)
    predicted = ppl.infer.predictive(one_way, KEY, posterior=found).posterior_predictive["y"].values
    assert predicted.mean() == pytest.approx(Y.mean(), abs=0.1) and predicted.std() == pytest.approx(
        np.hypot(*expected[1:]), rel=0.03
    )


def test_a_spread_is_not_left_on_its_plateau(float32):
    def model(key, p):
        first, second = random.split(key)
        return (
            p[0]
            + jnp.exp(p[1]) * random.normal(first, (GROUPS, 1))
            + jnp.exp(p[2]) * random.normal(second, (GROUPS, SIZE))
        )

    found = ppl.infer.fit(model, KEY, observed=1e4 * Y.reshape(GROUPS, SIZE), params=np.zeros(3))
    assert np.exp(found.values[1]) == pytest.approx(1e4 * (MEANS.var() - WITHIN / SIZE) ** 0.5, rel=1e-3)


def test_maximising_over_effects_is_warned_of():
    with pytest.warns(ppl.infer.InferenceWarning) as caught:
        ppl.infer.fit(one_way, KEY, observed={"y": Y}, prior=False)
    assert any("Pass effects=['u']" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("effects, words", [("v", "'v'"), ("y", "is observed")])
def test_bad_effects(effects, words):
    with pytest.raises(ValueError, match=words):
        ppl.infer.fit(one_way, KEY, observed={"y": Y}, effects=effects)


def counts(key, p, x):
    first, second = random.split(key)
    u = ppl.site("u", jnp.exp(p["log_spread"]) * random.normal(first, (GROUPS,)))
    return ppl.site("y", random.poisson(second, jnp.exp(x @ p["beta"] + u[GROUP])))


DESIGN = np.c_[np.ones_like(X), X]
START = {"beta": pd.Series(0.0, ["<b>", "x"]), "log_spread": 0.0}


def log_likelihood(theta, y=COUNTS):
    grid = np.linspace(-8, 8, 401)
    terms = stats.poisson.logpmf(y, np.exp(DESIGN @ theta[:2] + np.exp(theta[2]) * grid[:, None]))
    groups = terms.reshape(-1, GROUPS, SIZE).sum(-1) + stats.norm.logpdf(grid)[:, None]
    return (special.logsumexp(groups, 0) + np.log(grid[1] - grid[0])).sum()


def best(expand, size):
    found = optimize.minimize(lambda x: -log_likelihood(np.array(expand(x))), np.zeros(size), tol=1e-6)
    return found.x, -found.fun


@pytest.fixture(scope="module")
def fitted():
    return ppl.infer.fit(counts, KEY, DESIGN, observed={"y": COUNTS}, params=START)


def test_the_result_is_still_four_fields_and_prints_its_table(fitted):
    (values, _, log_density, _), (theta, top) = fitted, best(list, 3)
    np.testing.assert_allclose([*values["beta"], values["log_spread"], log_density], [*theta, top], atol=1e-4)
    assert fitted.converged and fitted.method == "quadrature"
    np.testing.assert_allclose([fitted.aic, fitted.bic], [6 - 2 * top, 3 * np.log(60) - 2 * top])
    assert "beta[x]" in repr(fitted) and "beta[&lt;b&gt;]" in fitted._repr_html_()
    assert repr(pickle.loads(pickle.dumps(fitted))) == repr(fitted)
    assert repr(ppl.infer.Fit(1, 2, 3, 4)) == "Fit(values=1, standard_errors=2, log_density=3, losses=4)"


def test_intervals_and_functions_of_the_parameters(fitted):
    spread = lambda p: jnp.exp(p["log_spread"])
    row = fitted.estimate(spread).iloc[0]
    assert row["std_error"] == pytest.approx(row["estimate"] * fitted.standard_errors["log_spread"])
    for end in fitted.intervals(0.9, "profile", of=spread)[["lower", "upper"]].iloc[0]:
        drop = fitted.log_density - best(lambda x, end=end: [*x, np.log(end)], 2)[1]
        assert drop == pytest.approx(stats.chi2.ppf(0.9, 1) / 2, abs=1e-3)


def test_a_likelihood_ratio(fitted):
    start = {"beta": np.zeros(1), "log_spread": 0.0}
    smaller = ppl.infer.fit(counts, KEY, DESIGN[:, :1], observed={"y": COUNTS}, params=start)
    statistic = 2 * (fitted.log_density - best(lambda x: [x[0], 0, x[1]], 2)[1])
    np.testing.assert_allclose(
        fitted.likelihood_ratio_test(smaller), [statistic, 1, stats.chi2.sf(statistic, 1)], rtol=1e-4
    )
    other = ppl.infer.fit(counts, KEY, DESIGN[:, :1], observed={"y": COUNTS + 1}, params=start)
    with pytest.raises(ValueError, match="different data"):
        fitted.likelihood_ratio_test(other)


def test_a_second_fit_compiles_nothing_and_a_boundary_leaves_other_errors(fitted):
    events = []
    jax.monitoring.register_event_duration_secs_listener(
        listener := lambda name, *_, **__: events.append(name)
    )
    y = np.round(np.exp(1 + 0.3 * X)).astype(COUNTS.dtype)
    with pytest.warns(ppl.infer.InferenceWarning, match="boundary.*for log_spread"):
        found = ppl.infer.fit(lambda *args: counts(*args), KEY, DESIGN, observed={"y": y}, params=START)
    jax.monitoring.unregister_event_duration_listener(listener)
    assert events and not [name for name in events if "backend_compile" in name]
    information = DESIGN.T * np.exp(DESIGN @ found.values["beta"]) @ DESIGN
    np.testing.assert_allclose(
        found.standard_errors["beta"], np.diag(np.linalg.inv(information)) ** 0.5, rtol=1e-3
    )
    assert found.converged and np.isnan(found.standard_errors["log_spread"])


def test_laplaces_error_is_measured_in_float32():
    with jax.enable_x64(False):
        found = ppl.infer.fit(counts, KEY, DESIGN, observed={"y": COUNTS}, params=START, integrate="laplace")
        check = found.laplace_error(KEY, 20_000)
    error = log_likelihood(found.summary()["estimate"].to_numpy()) - found.log_density
    assert found.method == "laplace" and abs(check["correction"] - error) < 4 * check["std_error"] < error


def test_residuals_are_the_distribution_function_at_the_data(fitted):
    table, p = fitted.residuals(KEY, 4000), fitted.values
    nodes = stats.norm.ppf(np.linspace(0, 1, 2001)[1::2])[:, None]
    low, high = (
        stats.poisson.cdf(COUNTS - shift, np.exp(DESIGN @ p["beta"] + np.exp(p["log_spread"]) * nodes)).mean(
            0
        )
        for shift in (1, 0)
    )
    assert ((low - 0.03 < table["residual"]) & (table["residual"] < high + 0.03)).all()
    assert len(fitted.plot_residuals(KEY, 50).axes[0].lines[1].get_ydata()) == len(COUNTS)


def test_a_posterior_with_its_effects_integrated_out():
    def model(key):
        first, second = random.split(key)
        theta = ppl.site("theta", random.normal(first, (3,)))
        return counts(second, {"beta": theta[:2], "log_spread": theta[2]}, DESIGN)

    options = {"observed": {"y": COUNTS}, "effects": "u"}
    log_density, position, constrain = ppl.infer.log_density(model, **options, integrate="quadrature")
    theta = np.array([0.3, 0.2, -0.1])
    assert position.shape == (3,) and set(constrain(theta, KEY)) == {"theta"}
    assert log_density(theta) == pytest.approx(log_likelihood(theta) + stats.norm.logpdf(theta).sum())
    with pytest.raises(ppl.NoDensityError, match='Pass integrate="quadrature"'):
        ppl.infer.nuts(model, KEY, **options)


def test_crossed_normal_effects_are_eliminated_sparsely():
    rows, columns = RNG.integers(0, 400, 900), RNG.integers(0, 300, 900)

    def model(key, a):
        k = random.split(key, 3)
        return (
            a * random.normal(k[0], (400,))[rows]
            + random.normal(k[1], (300,))[columns]
            + random.normal(k[2], (900,))
        )

    y, same = RNG.normal(size=900), rows == rows[:, None]
    covariance = lambda a: a**2 * same + (columns == columns[:, None]) + np.eye(900)
    dense = lambda a: jax.scipy.stats.multivariate_normal.logpdf(y, 0 * y, covariance(a))
    orders = lambda f: jax.jit(lambda a: (*jax.value_and_grad(f)(a), jax.hessian(f)(a)))(0.7)
    np.testing.assert_allclose(orders(lambda a: ppl.log_prob(model)(y, a)), orders(dense), rtol=1e-9)
