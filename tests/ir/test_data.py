"""Data as people hold them score as clean arrays do, or get a message that names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import random
from scipy import stats

import ppl

pytestmark = pytest.mark.usefixtures("float32")

Y, DOSE, AGE = np.array([[0.3, 2.0, -1.0], [0.5, 1.5, 4.0], [31, 45, 62]])
EFFECTS, CODES = np.array([-1.0, 2.0]), np.array([1, 0, 1])
ROWS = pd.DataFrame(
    {
        "dose": DOSE,
        "age": pd.array(AGE, "Int64"),
        "arm": pd.Categorical(["treated", "control", "treated"]),
        "ward": pd.Categorical([70, 30, 70]),
        "note": ["", None, "left early"],
        "seen": pd.to_datetime(["2020-01-01"] * 3),
    },
    index=[9, 4, 7],
)
USES = {
    "a column": (lambda rows, b: b[1] * rows["dose"], 2 * DOSE),
    "an attribute": (lambda rows, b: jnp.log(rows.dose) + rows.age / b[1], np.log(DOSE) + AGE / 2),
    "a matrix": (lambda rows, b: rows[["dose", "age"]] @ b, 2 * AGE - DOSE),
    "a matrix in jnp": (lambda rows, b: jnp.dot(rows[["dose", "age"]], b), 2 * AGE - DOSE),
    "categories": (lambda rows, b: b[rows["arm"]], EFFECTS[CODES]),
    "numbered categories": (lambda rows, b: b[rows["ward"]], EFFECTS[CODES]),
    "a category's name": (lambda rows, b: jnp.where(rows["arm"] == "control", b[0], 0), [0, -1, 0]),
    "ordered numbers": (lambda rows, b: b[1] * (rows["ward"].cat.as_ordered() >= 70), 2 * CODES),
    "numbers of categories": (lambda rows, b: b[1] * rows["ward"].astype(float) / 70, [2, 6 / 7, 2]),
    "a map of categories": (lambda rows, b: b[1] * rows["arm"].map({"control": 3, "treated": 1}), [2, 6, 2]),
    "a copy": (lambda rows, b: b[1] * (rows["arm"].copy() == "treated"), 2 * CODES),
    "NumPy's isin": (lambda rows, b: b[1] * np.isin(rows["arm"], ["treated"]), 2 * CODES),
    "pandas' codes": (
        lambda rows, b: b[rows["arm"].cat.codes] + b[rows.seen.dt.month - 1],
        EFFECTS[CODES] - 1,
    ),
    "days": (lambda rows, b: b[1] + b[0] * (rows.seen - rows.seen.min()).dt.days, [2, 2, 2]),
    "labels": (
        lambda rows, b: b[0] * (rows.age + rows.dose.sort_index()).loc[rows.index] + rows.age[4],
        45 - AGE - DOSE,
    ),
    "a group's mean": (
        lambda rows, b: b[0] * rows.groupby("arm", observed=True).dose.transform("mean"),
        [-2.25, -1.5, -2.25],
    ),
    "values": (
        lambda rows, b: rows[["dose", "age"]].values @ b + b[rows.arm.values],
        2 * AGE - DOSE + EFFECTS[CODES],
    ),
    "centring": (lambda rows, b: ((x := rows[["dose", "age"]]) - x.mean()).dot(b), 2 * (AGE - 46) - DOSE + 2),
    "a square": (lambda rows, b: b[1] * (rows["age"] * 2**16) ** 2 / 2.0**42, AGE**2 / 512),
    "pandas' methods": (lambda rows, b: b[0] * rows["age"] / rows["age"].std(), -AGE / AGE.std(ddof=1)),
}


def around(mean):
    return lambda key, rows, *more: mean(rows, *more) + random.normal(key, (len(rows),))


@pytest.mark.parametrize("use", USES)
def test_a_data_frame_is_an_argument(use):
    mean, expected = USES[use]
    found = ppl.log_prob(around(mean))(pd.Series(Y, ROWS.index), ROWS, jnp.asarray(EFFECTS))
    assert found == pytest.approx(stats.norm.logpdf(Y, expected).sum(), 1e-5)


def test_a_text_column_that_is_used_is_named():
    with pytest.raises(TypeError, match="column 'note' holds"):
        ppl.log_prob(around(lambda rows: jnp.exp(rows["note"])))(Y, ROWS)


@pytest.mark.parametrize("dtype", ["category", object])
def test_a_lone_series_of_text_answers_to_its_names(dtype):
    found = ppl.log_prob(around(lambda arm, b: b * (arm == "treated")))(Y, ROWS["arm"].astype(dtype), 2.0)
    assert found == pytest.approx(stats.norm.logpdf(Y, 2 * CODES).sum())


def test_seconds_that_a_float_would_merge_are_warned_of():
    seconds = 1_700_000_000 + np.arange(1, 4)
    with pytest.warns(ppl.DataWarning, match="1700000001 in rows .* will merge"):
        found = ppl.log_prob(around(lambda t: t - t[0]))(Y, seconds)
    assert found == pytest.approx(stats.norm.logpdf(Y, [0, 1, 2]).sum())


def test_a_product_of_integers_that_wraps_is_warned_of():
    with pytest.warns(ppl.DataWarning, match=r"(?s)8100000000.*int32.*test_data\.py"):
        ppl.log_prob(around(lambda income: 1e-9 * income**2))(Y, np.array([300, 52_000, 90_000]))


def test_a_comparison_with_a_missing_value_is_named():
    with pytest.raises(ValueError, match=r"dose\[1\] is missing"):
        ppl.log_prob(around(lambda rows: jnp.where(rows["dose"] > 1, 2, 0)))(
            Y, ROWS.assign(dose=[1, None, 3])
        )


def test_a_frame_that_is_edited_is_read_again():
    rows, density = ROWS.copy(), ppl.log_prob(around(lambda rows: rows["dose"]))
    for dose in (DOSE, -DOSE):
        rows["dose"] = dose
        assert density(Y, rows) == pytest.approx(stats.norm.logpdf(Y, dose).sum())


def test_labels_in_two_orders_are_refused():
    density, y = ppl.log_prob(around(lambda x: x)), pd.Series(Y, ROWS.index)
    with pytest.raises(ValueError, match="same index labels in different orders"):
        density(y.sort_index(), ROWS["dose"])
    assert density(y.set_axis(list("abc")), ROWS["dose"]) == pytest.approx(stats.norm.logpdf(Y, DOSE).sum())


@pytest.mark.parametrize("hold", [np.array, list, pd.Series, lambda x: pd.Series(x, dtype="Int64")])
def test_large_integers_are_never_wrapped_or_merged(hold):
    milliseconds = [1_700_000_000_001, 1_700_000_000_002, 1_700_000_000_003]
    with pytest.raises(ValueError, match="1700000000001 in rows cannot be held exactly in float32"):
        ppl.log_prob(around(lambda t: t - t[0]))(Y, hold(milliseconds))
    wide = ppl.log_prob(lambda key: 1e12 * random.normal(key, (3,)))
    with pytest.raises(ValueError, match="cannot be held exactly"):
        wide(hold(milliseconds))
    exact = [2**40, -(2**35), 3]
    assert wide(hold(exact)) == pytest.approx(stats.norm.logpdf(exact, 0, 1e12).sum())


def test_a_large_sample_that_stays_apart_is_rounded_with_a_warning():
    with pytest.warns(ppl.DataWarning, match="It is rounded"):
        found = ppl.log_prob(lambda key: 1e12 * random.normal(key))(np.int64(10**12 + 1))
    assert found == pytest.approx(stats.norm.logpdf(1e12, 0, 1e12))


GAPPED = {
    "mask": np.ma.array([1, 99, 3], mask=[0, 1, 0]),
    "Int64": pd.Series([1, pd.NA, 3], dtype="Int64"),
    "objects": pd.Series([1, pd.NA, 3], dtype=object),
    "list with a mask": [1.0, np.ma.masked, 3.0],
    "list with NA": [1, pd.NA, 3],
}


@pytest.mark.parametrize("held", GAPPED)
def test_a_missing_value_is_nan_in_samples_and_arguments(held):
    terms, expected = ppl.log_prob(around(lambda x: x), reduce=False), stats.norm.logpdf(Y, [1, np.nan, 3])
    np.testing.assert_allclose(terms(Y, GAPPED[held]), expected, 1e-6)
    np.testing.assert_allclose(terms(GAPPED[held], Y), expected, 1e-6)


@pytest.mark.parametrize("dtype", ["boolean", "category"])
def test_a_missing_flag_or_category_is_named(dtype):
    x = pd.Series([True, None, False] if dtype == "boolean" else ["a", None, "b"], dtype=dtype)
    with pytest.raises(ValueError, match=r"rows\[1\] is missing"):
        ppl.log_prob(around(lambda x: jnp.where(x, 5.0, 0.0)))(Y, x)


def test_a_frame_may_be_closed_over_by_jit_and_grad():
    density = ppl.log_prob(around(USES["a matrix"][0]))
    slope = jax.jit(jax.grad(lambda b: density(Y, ROWS, b)))(jnp.zeros(2))
    np.testing.assert_allclose(slope, [Y @ DOSE, Y @ AGE], 1e-5)
