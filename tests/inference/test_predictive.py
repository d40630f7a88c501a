"""A prediction keeps what the fit settled, draws the noise afresh, and is laid out as ArviZ expects."""

import operator

import arviz as az
import jax.numpy as jnp
import matplotlib
import numpy as np
import pandas as pd
import pytest
from jax import random
from numpyro import distributions as dist
from scipy import stats

import ppl
from ppl._src.inference.results import uses_data_trees

pytestmark = pytest.mark.filterwarnings("ignore::ppl.infer.InferenceWarning")
matplotlib.use("agg")
KEY = random.key(0)


def sampled(model, *args, **options):
    options = {"num_chains": 1, "num_warmup": 150, "num_samples": 400, "progress": False} | options
    return ppl.infer.nuts(model, KEY, *args, **options)


def predicted(model, *args, **options):
    return ppl.infer.predictive(model, random.key(1), *args, **options).posterior_predictive


def line(key, x, order=(0, 1), bend=jnp.exp):
    keys = random.split(key, 3)
    draws = {i: random.normal(keys[i]) for i in order}
    mean = 9 * draws[0] + bend(draws[1]) * x
    return {"mean": mean, "y": mean + 0.1 * random.normal(keys[2], x.shape)}


def test_stored_draws_follow_their_lines_when_those_are_swapped():
    x = np.linspace(-1, 1, 5)
    result = sampled(line, x, observed={"y": 3 * x - 5})
    np.testing.assert_allclose(predicted(line, x, (1, 0), posterior=result)["mean"], result.posterior["mean"])


def test_draws_that_cannot_be_told_apart_after_a_swap_are_refused():
    x, same = np.linspace(-1, 1, 5), lambda z: z
    result = sampled(line, x, (0, 1), same, observed={"y": 3 * x - 5})
    with pytest.raises(ValueError, match=r"(?s)cannot be told apart.*test_predictive\.py"):
        predicted(line, x, (1, 0), same, posterior=result)


def test_a_draw_that_serves_one_observation_is_drawn_afresh():
    def visits(key, size):
        keys = random.split(key, 4)
        rate, is_user = 30 * random.exponential(keys[0]), random.bernoulli(keys[1], 0.6, (size,))
        spread = random.gamma(keys[2], 2.0, (size,)) / 2
        return {"rate": rate, "y": is_user * random.poisson(keys[3], rate * spread)}

    result = sampled(visits, 6, observed={"y": [0, 0, 0, 9, 40, 150]})
    for size in (6, 9, 1):
        y = predicted(visits, size, posterior=result)["y"].values[0]
        assert stats.binomtest(int((y == 0).sum()), y.size, 0.4).pvalue > 1e-4
        assert size == 1 or stats.kruskal(*y.T).pvalue > 1e-4


@pytest.mark.parametrize(
    "noise",
    [
        lambda key: random.normal(key, (2, 3)).ravel()[::-1],
        lambda key: jnp.concatenate([random.normal(own, (3,)) for own in random.split(key)]),
    ],
)
def test_noise_that_is_rearranged_is_drawn_afresh(noise):
    def model(key):
        first, second = random.split(key)
        return {"y": random.poisson(second, jnp.exp(2 + 2 * noise(first)))}

    y = predicted(model, posterior=sampled(model, observed={"y": [0, 1, 60, 2, 0, 90]}))["y"].values[0]
    assert stats.kruskal(*y.T).pvalue > 1e-4


def test_group_effects_are_kept_for_one_prediction_in_each_group():
    def panel(key, size):
        first, second = random.split(key)
        return {"y": 5 * random.normal(first, (3, 1)) + 0.1 * random.normal(second, (3, size))}

    means = np.array([[-6.0], [0], [6]])
    y = predicted(panel, 1, posterior=sampled(panel, 4, observed={"y": means + np.zeros(4)}))["y"]
    np.testing.assert_allclose(y.mean(["chain", "draw"]), means, atol=0.05)


def test_lines_that_are_swapped_together_with_their_keys_are_refused():
    def fitted(key, x):
        keys = iter(random.split(key, 3))
        a = random.normal(next(keys))
        b = random.normal(next(keys))
        return {"y": a * x[0] + b * x[1] + random.normal(next(keys), (2,))}

    def swapped(key, x):
        keys = iter(random.split(key, 3))
        b = random.normal(next(keys))
        a = random.normal(next(keys))
        return {"y": a * x[0] + b * x[1] + random.normal(next(keys), (2,))}

    result = sampled(fitted, 9 * np.eye(2), observed={"y": [3.0, -2]}, num_samples=20)
    with pytest.raises(ValueError, match="cannot be told apart"):
        predicted(swapped, 9 * np.eye(2), posterior=result)


def test_new_rows_take_the_fitted_codes_and_order_of_columns():
    def model(key, rows):
        keys = random.split(key, 3)
        town, slopes = random.normal(keys[0], (3,)), random.normal(keys[1], (2,))
        mean = town[rows["town"]] + rows.drop(columns="town") @ slopes
        return {"mean": mean, "y": mean + random.normal(keys[2], (len(rows),))}

    rows = pd.DataFrame({"town": pd.Categorical(list("abc")), "p": [1.0, 2, 3], "q": [0.0, 5, -1]})
    result = sampled(model, rows, observed={"y": [1.0, 2, 0]}, num_samples=20)
    new = pd.DataFrame({"q": [5.0, -1], "p": [2.0, 3], "town": list("bc")})
    for held in (new, new.astype({"town": "category"})):
        np.testing.assert_allclose(
            predicted(model, held, posterior=result)["mean"], result.posterior["mean"][..., 1:]
        )


def walk(key, length, noise):
    first, second = random.split(key)
    level = jnp.cumsum(noise(first, length))
    return {"level": level, "y": level + 0.1 * random.normal(second, (length,))}


@pytest.mark.parametrize(
    "noise",
    [
        lambda key, n: random.normal(key, (2 * n,)).reshape(2, n).sum(0),
        lambda key, n: random.normal(key, (n,))[::-1],
        lambda key, n: random.normal(key, (n,)) * 6 / n,
    ],
)
@pytest.mark.sweep
def test_a_forecast_that_would_change_the_past_is_refused(noise):
    observed = {"y": np.array([1.0, 3, 2, 4, 6, 5])}
    result = sampled(walk, 6, noise, observed=observed, num_samples=50)
    with pytest.raises(ValueError, match="does not reproduce the fitted past"):
        predicted(walk, 9, noise, posterior=result, observed=observed)


@pytest.mark.parametrize("has_gap", [False, True])
def test_arviz_checks_a_prediction_with_its_default_arguments(has_gap, tmp_path):
    def model(key):
        keys = random.split(key, 3)
        mean = random.normal(keys[0])
        return {"mean": mean, "y": mean + random.normal(keys[1], (8,))}

    y, towns = np.linspace(-1, 2, 8), list("abcdefgh")
    y[2] = np.nan if has_gap else y[2]
    result = sampled(model, observed={"y": y}, dims={"y": ["town"]}, coords={"town": towns}, num_chains=2)
    thinned = result.sel(draw=slice(100, None))
    checked = ppl.infer.predictive(model, KEY, posterior=thinned)
    assert list(checked.posterior_predictive["y"].town) == towns
    np.testing.assert_array_equal(checked.posterior_predictive["mean"].draw, np.arange(100, 400))
    # Leaving out one value, the others predict it by a normal.
    present = ~np.isnan(y)
    means, variance = (np.nansum(y) - y) / present.sum(), 1 + 1 / present.sum()
    pit = az.loo_pit(checked)["y"] if uses_data_trees() else az.loo_pit(checked, y="y")
    np.testing.assert_allclose(
        np.asarray(pit)[present], stats.norm.cdf(y, means, variance**0.5)[present], atol=0.08
    )
    elpd = operator.attrgetter("elpd" if uses_data_trees() else "elpd_loo")
    assert elpd(az.loo(checked)) == pytest.approx(elpd(az.loo(thinned)), abs=1e-3)
    if uses_data_trees():
        az.plot_ppc_dist(checked)
        assert az.diagnose(checked, show_diagnostics=False) in (True, False)
    else:
        az.plot_ppc(checked)
    matplotlib.pyplot.close("all")
    checked.to_netcdf(path := str(tmp_path / "checked.nc"))
    np.testing.assert_array_equal(
        az.from_netcdf(path).posterior_predictive["y"], checked.posterior_predictive["y"]
    )


@pytest.mark.parametrize(
    "prior",
    [
        lambda key: random.uniform(key, minval=-np.pi, maxval=np.pi),
        ppl.random_variable(dist.VonMises(0.0, 1e-3)),
    ],
)
def test_an_angle_crosses_the_seam(prior):
    def bearings(key):
        first, second = random.split(key)
        angle = prior(first)
        return {"angle": angle, "y": jnp.cos(angle) + 0.1 * random.normal(second)}

    angles = sampled(bearings, observed={"y": -1.0}).posterior["angle"].values[0]
    assert np.abs(angles).min() > 1.5 and np.abs(angles).max() <= np.pi
    assert np.count_nonzero(np.diff(np.sign(angles))) > 30
