import numpy as np
import pytest
from scipy import stats

from tests.density.programs import verdict
from tests.density.sampled import SAMPLES, Survey


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 5, 6])
def test_a_random_program_predicts_its_samples(seed):
    assert verdict(seed) == ("right", "")


@pytest.fixture(scope="module")
def censored():
    return Survey(np.maximum(np.random.default_rng(0).normal(size=SAMPLES), 0))


def law(y, atom=0.5, weight=1.0, scale=1.0, low=0.0, high=np.inf):
    inside = np.where((low < y) & (y < high), np.log(weight) + stats.norm.logpdf(y, 0, scale), -np.inf)
    return np.where(y == 0, np.log(atom), inside)


def test_the_check_passes_the_true_law(censored):
    scores = law(censored.points)
    censored.check_density(scores)
    censored.check_cdf(stats.norm.logcdf(censored.edges), scores)


@pytest.mark.parametrize(
    "fault, words",
    [
        ({"weight": 1.01}, "total mass"),
        ({"weight": 0.99}, "total mass"),
        ({"low": -0.02}, "total mass"),
        ({"atom": 0.53, "weight": 0.94}, "the atom"),
        ({"scale": 1.1}, "the line up to"),
        ({"high": 3.0}, "its own sample"),
    ],
)
def test_the_check_fails_a_slightly_wrong_density(censored, fault, words):
    with pytest.raises(AssertionError, match=words):
        censored.check_density(law(censored.points, **fault))


def test_the_check_fails_a_slightly_wrong_distribution_function(censored):
    with pytest.raises(AssertionError, match="distribution function"):
        censored.check_cdf(stats.norm.logcdf(censored.edges, 0.01), law(censored.points))
