"""Maps with more outputs than inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions.transforms as transforms
import pytest
from jax import nn, random
from jax.flatten_util import ravel_pytree
from scipy import linalg, stats

import ppl
from tests.inversion.oracles import assert_close, compiled, dense_jacobian, run

rng = np.random.default_rng(0)
X, SIX, TALL = rng.normal(size=3) / 2, rng.normal(size=6) / 2, rng.normal(size=(5, 3))
simplex = lambda x: nn.softmax(jnp.append(x, 0.0))
unit = lambda v: v / jnp.linalg.norm(v, axis=-1, keepdims=True)
gram = lambda factor: factor @ factor.T
triangle = lambda x, n, k=0: jnp.zeros((n, n)).at[np.tril_indices(n, k)].set(x)

DEPENDENT = {
    "simplex": (simplex, X),
    "simplex, by a basis": (lambda x: nn.softmax(linalg.helmert(4).T @ x), X),
    "sticks": (transforms.StickBreakingTransform(), SIX),
    "zero sum": (transforms.ZeroSumTransform(2), SIX.reshape(2, 3)),
    "tall matrix": (lambda x: jnp.tanh(TALL @ x), X),
    "hemisphere": (lambda x: unit(jnp.append(x, 1.0)), X),
    "stereographic": (lambda x: jnp.append(2 * x, x @ x - 1) / (x @ x + 1), X),
    "a repeat": (lambda x: (x, x), X),
    "circle": (lambda x: (jnp.cos(x), jnp.sin(x)), 3 * X),
    "a square that a cube settles": (lambda x: (x**2, x**3), -np.abs(X)),
    "correlation factor": (transforms.CorrCholeskyTransform(), SIX),
    "correlation factor, by rows": (lambda x: unit(triangle(x, 4, -1) + jnp.eye(4)), SIX),
    "correlation": (lambda x: gram(transforms.CorrCholeskyTransform()(x)), SIX),
    "covariance": (lambda x: gram(transforms.LowerCholeskyTransform()(x)), SIX),
}
PADDED = {
    "padding": (lambda x: jnp.pad(jnp.exp(x), 2, constant_values=3.0), X),
    "a constant": (lambda x: (x, jnp.ones(())), X),
    "diagonal": (lambda x: jnp.diag(jnp.tanh(x)), X),
    "triangle": (transforms.SoftplusLowerCholeskyTransform(), SIX),
    "scaled triangle": (transforms.ScaledUnitLowerCholeskyTransform(), SIX),
}


def moved_off(f, x):
    """f(x), a small step at right angles to the range."""
    y, unravel = ravel_pytree(f(x))
    jacobian, step = dense_jacobian(f, x), np.cos(np.arange(len(y)) ** 2)
    step -= jacobian @ jnp.linalg.lstsq(jacobian, step)[0]
    return unravel((y + 0.02 * unit(step)).astype(y.dtype))


@pytest.mark.parametrize("name", DEPENDENT | PADDED)
def test_the_inverse_is_right_on_the_range_and_nan_off_it(name, float32):
    f, x = (DEPENDENT | PADDED)[name]
    x = np.float32(x)
    inverse = compiled(ppl.inverse(f, x))
    on, off = run(lambda x: (f(x), moved_off(f, x)), x)
    assert_close(inverse(on), x, 1e-5)
    assert np.isnan(inverse(off)).any()


@pytest.mark.parametrize("name", PADDED)
def test_constants_add_no_term(name):
    f, x = PADDED[name]

    def derived(x):
        density, ildj = ppl.log_prob(lambda key: f(random.normal(key, x.shape))), ppl.ildj(f, x)
        on = ildj(f(x)), -ppl.forward_and_fldj(f)(x)[1], density(f(x)) - jax.scipy.stats.norm.logpdf(x).sum()
        return on, (ildj(moved_off(f, x)), density(moved_off(f, x))), dense_jacobian(f, x)

    on, off, jacobian = run(derived, x)
    assert_close(on, (-np.linalg.slogdet(jacobian[jacobian.any(1)])[1],) * 3)
    assert_close(off, (-np.inf, -np.inf))


@pytest.mark.parametrize("name", ["simplex", "sticks", "zero sum", "circle"])
def test_dependent_outputs_leave_no_jacobian(name):
    f, x = DEPENDENT[name]
    for derived, argument in ((ppl.ildj(f, x), f(x)), (ppl.forward_and_fldj(f), x)):
        with pytest.raises(
            ppl.NonInvertibleError, match=r"(?s)follow from.*No log-determinant.*Drop the dep"
        ):
            derived(argument)
    with pytest.raises(ppl.NoDensityError, match=r"(?s)follow from.*drop the dependent outputs"):
        ppl.log_prob(lambda key: f(random.normal(key, x.shape)))(f(x))


def test_the_remedy_works():
    y = simplex(X)
    expected = stats.norm.logpdf(X).sum() - np.log(y).sum()
    assert_close(run(ppl.log_prob(lambda key: simplex(random.normal(key, (3,)))[:-1]), y[:-1]), expected)


def test_a_row_off_the_range_spoils_no_other():
    rows = np.array([[0.2, 0.3, 0.5], [0.2, 0.3, 0.6], [1e-30, 1.0, 1e-40]])
    expected = np.log(rows[:, :2] / rows[:, 2:]) + np.array([[0], [np.nan], [0]])
    assert_close(run(ppl.inverse(jax.vmap(simplex), expected), rows), expected)


def test_the_gradient_along_the_range():
    round_trip = lambda x: ppl.inverse(lambda v: jnp.tanh(TALL @ v), x)(jnp.tanh(TALL @ x))
    assert_close(run(jax.jacrev(round_trip), X), np.eye(3))


def test_a_refusal_claims_no_more_than_it_knows():
    with pytest.raises(ppl.NonInvertibleError, match="does not derive"):
        ppl.inverse(lambda x: (jnp.abs(x), jnp.sign(x)), X)(X, X)
    with pytest.raises(ppl.NonInvertibleError, match=r"(?s)do not reach.*No inverse exists"):
        ppl.inverse(lambda x: (x[:2], 2 * x[:2]), X)(X[:2], X[:2])


def test_a_large_neighbour_does_not_excuse_a_wrong_constant(float32):
    assert run(ppl.ildj(lambda x: jnp.append(x, 1.0), np.zeros(2)), np.float32([1e6, 2, 5])) == -np.inf
