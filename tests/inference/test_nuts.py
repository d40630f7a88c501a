"""Sampling, and what is done with the draws, against posteriors that are known in closed form."""

import contextlib
import io
import signal

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from scipy import stats

import ppl
from ppl._src.inference import chains

KEY = random.key(0)
X = np.linspace(0, 2, 8)
Y = np.exp([0.9, 1.6, 1.2, np.nan, 2.4, 2.2, 3.1, 2.9])
PRESENT = ~np.isnan(Y)

DESIGN = np.c_[np.ones(8), X][PRESENT]
COVARIANCE = np.linalg.inv(DESIGN.T @ DESIGN / 0.25 + np.eye(2) / 9)
MEAN = COVARIANCE @ DESIGN.T @ np.log(Y[PRESENT]) / 0.25


def regression(key, x):
    first, second = random.split(key)
    beta = ppl.site("beta", 3 * random.normal(first, (2,)))
    line = beta[0] + beta[1] * x
    return {"line": line, "y": jnp.exp(line + 0.5 * random.normal(second, x.shape))}


def assert_moments(draws, mean, sd):
    """To five standard errors, if a quarter of the draws are effective."""
    draws = np.asarray(draws).reshape(-1, *np.shape(mean))
    tolerance = 5 / np.sqrt(len(draws) / 4)
    np.testing.assert_allclose((draws.mean(0) - mean) / sd, 0, atol=tolerance)
    np.testing.assert_allclose(draws.std(0) / sd, 1, atol=tolerance / np.sqrt(2))


@pytest.fixture(scope="module")
def shown_and_result():
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        axes = {"dims": {"beta": ["term"], "y": ["row"]}, "coords": {"term": ["intercept", "slope"]}}
        result = ppl.infer.nuts(
            regression, KEY, X, observed={"y": Y}, num_warmup=300, dense_mass=False, **axes
        )
    return shown.getvalue(), result


@pytest.fixture
def result(shown_and_result):
    return shown_and_result[1]


def test_chains_on_four_devices_find_the_posterior(result):
    beta = result.posterior["beta"]
    assert beta.shape == (4, 1000, 2) and len(set(beta.values[:, -1, 0])) == 4
    assert_moments(beta, MEAN, np.sqrt(np.diag(COVARIANCE)))
    np.testing.assert_allclose(result.posterior["line"], beta.values @ [np.ones(8), X], atol=1e-12)
    row = np.array([1, X[3]])
    assert_moments(np.log(result.posterior["y_missing"]), row @ MEAN, np.sqrt(row @ COVARIANCE @ row + 0.25))


def test_arviz_reads_the_result(result):
    expected = stats.lognorm.logpdf(Y, 0.5, scale=np.exp(result.posterior["line"].values))[..., PRESENT]
    np.testing.assert_allclose(result.log_likelihood["y"], expected)
    assert az.summary(result, var_names=["beta"]).index.tolist() == ["beta[intercept]", "beta[slope]"]
    assert az.loo(result).n_data_points == 7 and result.observed_data["y"].dims == ("row",)
    assert not result.sample_stats["diverging"].any() and result.sample_stats["energy"].shape == (4, 1000)


def test_there_is_one_bar_and_no_warning(shown_and_result):
    shown = shown_and_result[0]
    assert shown.count("\n") == 1 and "1300/1300" in shown and "divergences=0" in shown


def test_predictions_on_new_covariates_and_under_an_intervention(result):
    found = ppl.infer.predictive(regression, KEY, np.array([3.0, 4.0]), posterior=result)
    beta, rows = result.posterior["beta"].values, np.array([[1, 3], [1, 4]])
    np.testing.assert_allclose(found.posterior_predictive["line"], beta @ rows.T)
    sd = np.sqrt(np.diag(rows @ COVARIANCE @ rows.T) + 0.25)
    assert_moments(np.log(found.posterior_predictive["y"]), rows @ MEAN, sd)
    assert found.posterior["beta"].equals(result.posterior["beta"])
    again = ppl.infer.predictive(regression, KEY, X, posterior=result, redraw="beta", num_samples=500)
    assert_moments(again.posterior_predictive["beta"], np.zeros(2), 3)
    prior = ppl.infer.predictive(ppl.intervene(regression, beta=jnp.ones(2)), KEY, X)
    assert_moments(np.log(prior.prior_predictive["y"]), 1 + X, 0.5)


def test_a_posterior_that_does_not_fit_the_model_is_refused(result):
    with pytest.raises(ValueError, match=r"'beta' has shape \(3,\), but had shape \(2,\)"):
        ppl.infer.predictive(lambda key: {"beta": random.normal(key, (3,))}, KEY, posterior=result)
    with pytest.raises(ValueError, match="has none of the posterior's draws"):
        ppl.infer.predictive(lambda key: {"gamma": random.normal(key, (2,))}, KEY, posterior=result)
    with pytest.raises(ValueError, match="'beta', which has not been inferred"):
        ppl.infer.predictive(regression, KEY, X, observed={"y": Y[:3]})
    with pytest.raises(TypeError, match="ArviZ result"):
        ppl.infer.predictive(regression, KEY, X, posterior={"beta": np.ones((4, 10, 2))})


def series(key, length):
    """A random walk under autoregressive noise."""
    first, second = random.split(key)
    level = jnp.cumsum(random.normal(first, (length,)))
    step = lambda y, pair: (0.5 * y + pair[0] + pair[1],) * 2
    return {"level": level, "y": lax.scan(step, 0.0, (level, random.normal(second, (length,))))[1]}


def test_a_forecast_continues_a_latent_series_past_a_gap():
    y = np.array([1.0, 3.0, np.nan, 6.0, 5.0])
    options = {"num_chains": 2, "num_warmup": 300, "num_samples": 1500, "progress": False}
    fitted = ppl.infer.nuts(
        series, KEY, 5, observed={"y": y}, dense_mass=True, chain_method="vectorised", **options
    )
    found = ppl.infer.predictive(series, KEY, 8, posterior=fitted, observed={"y": y}).posterior_predictive

    echo, walk = np.linalg.inv(np.eye(8) - 0.5 * np.eye(8, k=-1)), np.tri(8)
    covariance, seen, unseen = echo @ (walk @ walk.T + np.eye(8)) @ echo.T, [0, 1, 3, 4], [2, 5, 6, 7]
    gain = covariance[:, seen] @ np.linalg.inv(covariance[np.ix_(seen, seen)])
    sd = np.sqrt(np.diag(covariance - gain @ covariance[seen])[unseen])
    assert_moments(found["y"].values[..., unseen], (gain @ y[seen])[unseen], sd)
    assert (found["y"].values[..., seen] == y[seen]).all()
    np.testing.assert_allclose(found["level"][..., :5], fitted.posterior["level"])
    with pytest.raises(ValueError, match="has not been inferred from them"):
        ppl.infer.predictive(series, KEY, 8, posterior=fitted, observed={"y": np.r_[y, 4.0]})


def test_a_bad_run_in_float32_says_what_to_try(float32, capsys):
    def walled(key):
        first, second = random.split(key)
        z = random.normal(first, (2,))
        return {"z": z, "y": jnp.sqrt(0.01 - (z[0] ** 2 - 1) ** 2 / 50) + z[1] / 9 + random.normal(second)}

    options = {"num_chains": 2, "num_warmup": 100, "num_samples": 60, "max_tree_depth": 2, "progress": False}
    with pytest.warns(ppl.infer.InferenceWarning) as caught:
        init = np.array([[1.0, 0], [-1.0, 0]])
        found = ppl.infer.nuts(
            walled, KEY, observed={"y": 0.0}, chain_method="sequential", init=init, **options
        )
    text = "\n".join(str(warning.message) for warning in caught)
    for words in (
        "diverged",
        "target_accept",
        "jax_enable_x64",
        "R-hat is",
        "effective sample size",
        "tree depth",
    ):
        assert words in text
    assert {warning.filename for warning in caught} == {__file__}
    z = found.posterior["z"].values
    assert z.dtype == np.float32 and (np.abs(z[..., 0] ** 2 - 1) <= 0.5**0.5 + 1e-6).all()
    assert capsys.readouterr().err == ""


def test_ctrl_c_stops_a_run_that_would_take_hours(monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    stretches = chains.stretches

    def interrupted(total, longest):
        for start, length in stretches(total, longest):
            assert length <= longest < 1000
            if start:
                signal.raise_signal(signal.SIGINT)
            yield start, length

    monkeypatch.setattr(chains, "stretches", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ppl.infer.nuts(jax.random.normal, KEY, num_chains=1, num_samples=10**9, progress=False)


def test_only_a_stranded_chain_is_moved():
    at = lambda height: chains.Chain(np.zeros(4), None, None, height, None, None, None)
    sources, gaps = chains._rescuers([at(-9.0), at(-50.0), at(-1.0)])
    assert sources.tolist() == [0, 2, 2] and gaps.tolist() == [49]


def test_the_draws_do_not_depend_on_threads_and_a_second_run_compiles_nothing(caplog):
    x = np.linspace(-1, 1, 400)
    y = np.exp(1 + 2 * x + np.random.default_rng(0).normal(size=400))
    options = {"num_chains": 2, "num_warmup": 60, "num_samples": 300, "progress": False}
    run = lambda y, method: ppl.infer.nuts(
        regression, KEY, x, observed={"y": y}, chain_method=method, **options
    )
    first = run(y, "auto")
    with jax.log_compiles():
        second, other = run(y, "sequential"), run(y * np.exp(5), "auto")
    assert not [record for record in caplog.records if "XLA compilation" in record.getMessage()]
    assert (first.posterior["beta"].values == second.posterior["beta"].values).all()
    assert (other.posterior["beta"] - first.posterior["beta"]).values.mean((0, 1)) == pytest.approx(
        [5, 0], abs=0.05
    )


def test_chains_are_shared_among_accelerators(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # the four CPU devices stand in for them
    result = ppl.infer.nuts(
        regression, KEY, X, observed={"y": Y}, num_warmup=150, num_samples=400, progress=False
    )
    assert_moments(result.posterior["beta"], MEAN, np.sqrt(np.diag(COVARIANCE)))


def test_the_warmup_is_short_only_if_the_chains_have_settled():
    noise = np.random.default_rng(0).chisquare(4, (2, 320)) / -2
    settled = lambda heights: chains._have_settled(
        [{"lp": lp, "position": np.zeros((320, 4))} for lp in heights]
    )
    assert settled(noise) and settled(noise - 1e4 * (np.arange(320) < 100))
    assert not settled(noise + np.arange(320) / 10) and not settled(noise - [[0], [20]])
