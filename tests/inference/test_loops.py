"""Inference on loops that fill arrays, and on results that an earlier format stored."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from jax import lax, random
from scipy import stats

import ppl
from tests.inversion.oracles import assert_close

Y = np.cos(np.arange(6.0) ** 2)


def by_scan(key, phi):
    return lax.scan(lambda y, e: (phi * y + e,) * 2, 0.0, random.normal(key, Y.shape))[1]


def by_fori(key, phi):
    noise = random.normal(key, Y.shape)
    step = lambda t, y: y.at[t].set(phi * y[t - 1] + noise[t])
    return lax.fori_loop(1, len(Y), step, jnp.zeros(len(Y)).at[0].set(noise[0]))


def by_while(key, phi):
    def step(state):
        t, y = state
        return t + 1, y.at[t].set(phi * y[t - 1] + random.normal(random.fold_in(key, t)))

    return lax.while_loop(lambda state: state[0] < len(Y), step, (0, jnp.zeros(len(Y))))[1]


def model_of(series):
    def model(key):
        first, second = random.split(key)
        phi = random.normal(first)
        return {"phi": phi, "y": series(second, phi)}

    return model


@pytest.mark.parametrize("series", [by_scan, by_fori, by_while])
def test_the_posterior_mode_of_an_autoregression(series):
    fit = ppl.infer.fit(model_of(series), random.key(0), observed={"y": Y})
    assert_close(fit.values["phi"], Y[1:] @ Y[:-1] / (1 + Y[:-1] @ Y[:-1]), 1e-5)


def test_one_draw_holds_the_shocks_and_the_errors_of_a_filled_series():
    def model(key):
        noise = random.normal(key, (len(Y), 2))

        def step(t, state):
            level = state[0][t - 1] + noise[t, 0]
            return state[0].at[t].set(level), state[1].at[t].set(level + 0.5 * noise[t, 1])

        return dict(zip(["level", "y"], lax.fori_loop(0, len(Y), step, (jnp.zeros(len(Y)),) * 2)))

    shocks = np.sin(np.arange(6.0))
    expected = stats.norm.logpdf(shocks).sum() + stats.norm.logpdf(Y, np.cumsum(shocks), 0.5).sum()
    assert_close(ppl.infer.log_density(model, observed={"y": Y}).log_density(shocks), expected)


def test_a_result_of_format_1_keeps_its_draws(tmp_path):
    """Format 1 holds the series' noise as one array, which the normalised loop reads in two slices."""
    noise, phi = np.sin(np.arange(12.0)).reshape(1, 2, 6), np.array([[0.5, -0.25]])
    draws = {"phi~normal": (["chain", "draw"], phi), "y~normal": (["chain", "draw", "time"], noise)}
    for mode, (group, variables) in zip(
        "wa", {"underlying_draws": draws, "posterior": {"phi": draws["phi~normal"]}}.items()
    ):
        xarray.Dataset(variables).to_netcdf(tmp_path / "result.nc", mode, group=group)
    saved = az.from_netcdf(str(tmp_path / "result.nc"))
    again = ppl.infer.predictive(model_of(by_fori), random.key(0), posterior=saved).posterior_predictive
    series = np.asarray(again["y"])
    assert_close(series[..., 1:] - phi[..., None] * series[..., :-1], noise[..., 1:])
    assert_close((series[..., 0], np.asarray(again["phi"])), (noise[..., 0], phi))


def test_a_new_result_says_its_format_and_is_read_back(tmp_path):
    def model(key):
        first, second = random.split(key)
        level = by_fori(first, 0.5)
        return {"level": level, "y": level + random.normal(second, Y.shape)}

    result = ppl.infer.nuts(
        model, random.key(0), observed={"y": Y}, num_chains=1, num_warmup=100, num_samples=10, progress=False
    )
    result.to_netcdf(str(tmp_path / "result.nc"))
    saved = az.from_netcdf(str(tmp_path / "result.nc"))
    again = ppl.infer.predictive(model, random.key(1), posterior=saved).posterior_predictive
    assert saved.underlying_draws.attrs["ppl_format"] == 2
    assert_close(np.asarray(again["level"]), np.asarray(saved.posterior["level"]))
