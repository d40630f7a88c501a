"""Rows with no outcome, covariates with no value, and discrete values that were not recorded."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import random
from scipy import stats

import ppl

KEY = random.key(0)
TABLE = pd.DataFrame(
    {
        "x": [0.5, 1.0, None, -2.0],
        "arm": pd.Categorical(["a", "b", None, "b"]),
        "y": pd.array([1.0, 2.5, None, -3.0], "Float64"),
        "note": "",
    }
)
WHOLE = TABLE.dropna()
DESIGN = np.c_[WHOLE.x, WHOLE.arm == "b"]


def outcome(key, beta, rows):
    return {
        "y": beta[0] * rows["x"] + jnp.array([0, beta[1]])[rows["arm"]] + random.normal(key, (len(rows),))
    }


def model(key, rows):
    first, second = random.split(key)
    beta = random.normal(first, (2,))
    return {"beta": beta} | outcome(second, beta, rows)


def test_a_row_with_no_outcome_drops_whole():
    log_density = ppl.infer.log_density(model, TABLE, observed={"y": TABLE.y}).log_density
    beta, y = np.array([0.7, -0.4]), WHOLE.y.to_numpy(float)
    value, slope = jax.value_and_grad(log_density)(beta)
    assert value == pytest.approx(stats.norm.logpdf([*beta, *(y - DESIGN @ beta)]).sum())
    np.testing.assert_allclose(slope, DESIGN.T @ (y - DESIGN @ beta) - beta)
    best = ppl.infer.fit(outcome, KEY, TABLE, observed={"y": TABLE.y}, params=np.zeros(2), progress=False)
    np.testing.assert_allclose(best.values, np.linalg.lstsq(DESIGN, y)[0], atol=1e-5)


@pytest.mark.parametrize("gap, filled", [("x", {"arm": "a"}), ("arm", {"x": 0.0})])
def test_a_missing_covariate_that_an_outcome_needs_is_named(gap, filled):
    with pytest.raises(ValueError, match=rf"{gap}\[2\] is missing, and the observed values depend on it"):
        ppl.infer.log_density(model, TABLE.fillna(filled), observed={"y": TABLE.y.fillna(0)})


def flagged(flag):
    def model(key, rows):
        first, second = random.split(key)
        return {"b": (b := random.normal(first)), "y": b * flag(rows) + random.normal(second, (4,))}

    return model


@pytest.mark.parametrize(
    "flag, values",
    [
        (lambda rows: rows["x"] > 0.7, [0, 1, 0]),
        (lambda rows: rows["x"].values, WHOLE.x),
        (lambda rows: rows["arm"] == "b", [0, 1, 1]),
        (lambda rows: rows["arm"].astype(object) == "b", [0, 1, 1]),
        (lambda rows: jnp.arange(2.0)[rows["arm"].cat.codes.values], [0, 1, 1]),
        (lambda rows: jnp.arange(3.0)[rows["x"].abs().round().astype("Int64")], [0, 1, 2]),
    ],
)
def test_no_spelling_makes_up_a_missing_covariate(flag, values):
    with pytest.raises(ValueError, match=r"(x|arm)\[2\] is missing"):
        ppl.infer.log_density(flagged(flag), TABLE, observed={"y": TABLE.y.fillna(0)})
    log_density = ppl.infer.log_density(flagged(flag), TABLE, observed={"y": TABLE.y}).log_density
    expected = stats.norm.logpdf([0.5, *(WHOLE.y - 0.5 * np.array(values))]).sum()
    assert log_density(np.array([0.5])) == pytest.approx(expected)


@pytest.mark.parametrize(
    "flag", [lambda x: jnp.asarray(x) > 0.7, lambda x: jnp.digitize(x, np.array([0, 0.7]))]
)
def test_a_nan_that_is_compared_is_warned_of(flag):
    with pytest.warns(ppl.DataWarning, match=r"rows\[2\] is missing.*as a comparison would"):
        ppl.infer.log_density(flagged(flag), TABLE.x, observed={"y": np.ones(4)})


def test_integers_that_a_model_squares_are_not_wrapped(float32):
    income, y = np.array([300, 52_000, 90_000, 7]), np.ones(4)
    log_density = ppl.infer.log_density(flagged(lambda x: x**2), income, observed={"y": y}).log_density
    assert log_density(np.float32([1e-9])) == pytest.approx(
        stats.norm.logpdf([0, *(y - 1e-9 * income**2)]).sum()
    )


def test_a_missing_label_is_summed_out_and_imputed():
    def screened(key):
        keys = random.split(key, 3)
        gap, kind = random.normal(keys[0]), random.categorical(keys[1], jnp.log(shares), shape=(3,))
        return {"gap": gap, "kind": kind, "y": gap * kind + random.normal(keys[2], (3,))}

    shares, y = np.array([0.5, 0.3, 0.2]), np.array([0.1, 2.0, 2.7])
    observed = {"kind": pd.Series([0, pd.NA, 2], dtype="Int8"), "y": y}
    log_density, _, constrain = ppl.infer.log_density(screened, observed=observed)
    weights, gap = shares * stats.norm.pdf(y[1], 1.5 * np.arange(3)), np.array([1.5])
    assert log_density(gap) == pytest.approx(
        np.log(0.5 * 0.2 * weights.sum()) + stats.norm.logpdf([1.5, y[0], y[2] - 3]).sum()
    )
    imputed = jax.vmap(lambda key: constrain(gap, key)["kind_missing"][0])(random.split(KEY, 2000))
    assert stats.chisquare(np.bincount(np.int32(imputed)), 2000 * weights / weights.sum()).pvalue > 1e-4


def test_a_gap_in_censored_data_is_imputed_from_the_censored_law():
    def capped(key):
        first, second = random.split(key)
        mean = random.normal(first)
        return {"mean": mean, "y": jnp.minimum(mean + random.normal(second, (3,)), 0.5)}

    constrain = ppl.infer.log_density(capped, observed={"y": [0.5, np.nan, -1]}).constrain
    imputed = jax.vmap(lambda key: constrain(np.zeros(1), key)["y_missing"])(random.split(KEY, 2000))
    assert imputed.max() == 0.5
    assert stats.binomtest(int((imputed == 0.5).sum()), 2000, stats.norm.sf(0.5)).pvalue > 1e-4
