"""The metric that the sampler adapts to, against the covariance of Gaussians."""

import numpy as np
import pytest

from ppl._src.inference.metric import Estimator


def covariance_of(metric):
    moves = metric.move(np.eye(len(metric.scales)))
    return moves.T @ moves


def draws_and_gradients(covariance, count, dtype=float):
    draws = (
        np.random.default_rng(0).normal(size=(2, count, len(covariance))) @ np.linalg.cholesky(covariance).T
    )
    return draws.astype(dtype), (-draws @ np.linalg.inv(covariance)).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_few_draws_give_a_gaussians_covariance_at_any_scale(dtype):
    scales = np.array([1e-7, 1.0, 1e8])
    covariance = (0.999 + 0.001 * np.eye(3)) * np.outer(scales, scales)
    draws, gradients = draws_and_gradients(covariance, 8, dtype)
    metric = Estimator(3, None)(draws, gradients)
    assert covariance_of(metric) == pytest.approx(covariance, rel=0.01, abs=0)
    assert metric.gradient(metric.round_slope(gradients)) == pytest.approx(gradients, rel=0.01, abs=0)


def test_in_many_dimensions_the_strongest_direction_is_found():
    covariance = np.eye(100) + 5.0
    whitened = np.linalg.solve(
        covariance_of(Estimator(100, None)(*draws_and_gradients(covariance, 100))), covariance
    )
    sizes = np.linalg.eigvals(whitened).real
    assert sizes.max() / sizes.min() < 5 < 500 < np.linalg.cond(covariance)


def test_a_funnel_keeps_a_diagonal_metric_unless_it_is_asked_not_to():
    v, z = np.random.default_rng(0).normal(size=(2, 2, 200))
    x = v + z * np.exp(1.5 * v)
    pull = z * np.exp(-1.5 * v)
    draws, gradients = np.stack([v, x], -1), np.stack([pull - v + 1.5 * (z * z - 1), -pull], -1)
    draws, gradients = draws @ [[1, 1], [-1, 1]], gradients @ [[0.5, 0.5], [-0.5, 0.5]]
    assert covariance_of(Estimator(2, None)(draws, gradients))[0, 1] == 0
    assert covariance_of(Estimator(2, True)(draws, gradients))[0, 1] != 0


def test_a_chain_that_has_not_moved_gives_no_metric():
    assert Estimator(2, None)(np.ones((1, 9, 2)), np.ones((1, 9, 2))) is None
