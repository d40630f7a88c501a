"""Every model of a series, in every spelling of its loop, has one value, one gradient and a fixed size."""

import functools
import itertools

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import ppl
from tests.inversion.oracles import assert_close, run
from tests.normalise.series import MODELS, PARAMETERS, SPELLINGS

LENGTH = 6


def log_prob(model, spelling, length):
    return ppl.log_prob(functools.partial(SPELLINGS[spelling], MODELS[model], length))


@functools.cache
def reference(model):
    series = MODELS[model]
    y = run(functools.partial(SPELLINGS["scan"], series, LENGTH), jax.random.key(3), PARAMETERS)
    at = functools.partial(series.log_density, y)
    return (
        y,
        at(PARAMETERS),
        np.array([(at(PARAMETERS + h) - at(PARAMETERS - h)) / 2e-6 for h in 1e-6 * np.eye(3)]),
    )


@pytest.mark.parametrize("model, spelling", list(itertools.product(MODELS, SPELLINGS)))
def test_value_and_gradient(model, spelling):
    y, value, gradient = reference(model)
    found = run(jax.value_and_grad(log_prob(model, spelling, LENGTH), 1), y, PARAMETERS)
    assert_close(found[0], value, 1e-10)
    assert_close(found[1], gradient, 1e-6)


def count(jaxpr):
    return sum(1 + sum(map(count, jaxprs_in_params(equation.params))) for equation in jaxpr.eqns)


@pytest.mark.parametrize(
    "model, spelling", [cell for cell in itertools.product(MODELS, SPELLINGS) if cell[1] != "Python loop"]
)
def test_the_derived_program_does_not_grow(model, spelling):
    def size(length):
        y = jax.ShapeDtypeStruct((length,), MODELS[model].dtype)
        return count(jax.make_jaxpr(log_prob(model, spelling, length))(y, PARAMETERS).jaxpr)

    assert size(20_000) == size(200)
