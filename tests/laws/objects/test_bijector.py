"""The libraries' bijectors applied to values. The oracle is the autodiff Jacobian of the forward map."""

import distrax as dx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpyro.distributions import transforms as nt
from scipy import stats
from tensorflow_probability.substrates import jax as tfp

import ppl

tfb = tfp.bijectors
ONE = np.float64(1)
X = np.array([[0.3, -0.8], [1.1, 0.2], [-0.4, 0.9]])
LOWER = np.array([[2.0, 0.0], [0.5, 1.5]])


@pytest.mark.parametrize(
    "make, x",
    [
        (lambda: tfb.Chain([tfb.Softplus(), tfb.Scale(np.array([2.0, -3.0]))]), X),
        (lambda: tfb.ScaleMatvecTriL(LOWER), X),
        (lambda: tfb.ScaleMatvecDiag(LOWER[1]), X[0]),
        (lambda: tfb.Chain([tfb.Ascending(), tfb.Reshape([6], [3, 2])]), X),
        (lambda: tfb.Invert(tfb.Sinh()), X),
        (lambda: tfb.JointMap({"a": tfb.Exp(), "b": tfb.Tanh()}), {"a": X, "b": X[0]}),
        (lambda: tfb.Split(2), X),
        (lambda: dx.Block(dx.Tanh(), 1), X),
        (lambda: nt.OrderedTransform(), X),
    ],
)
def test_inverse_and_jacobian(make, x):
    f = ppl.bijector(make())
    flat, unravel = ravel_pytree(x)

    @jax.jit
    def run(flat):
        jacobian = jax.jacfwd(lambda v: ravel_pytree(f(unravel(v)))[0])(flat)
        y, fldj = ppl.forward_and_fldj(f)(unravel(flat))
        back, ildj = ppl.inverse_and_ildj(f, x)(y)
        return jacobian, fldj, ildj, ravel_pytree(back)[0]

    jacobian, fldj, ildj, back = run(flat)
    np.testing.assert_allclose(back, flat)
    np.testing.assert_allclose([fldj, -ildj], np.linalg.slogdet(jacobian)[1], atol=1e-12)


@pytest.mark.parametrize("make, y", [(tfb.Exp, [-1.0, 0.0]), (tfb.Softsign, [2.0, -1.0])])
def test_outputs_outside_the_range(make, y):
    x, terms = ppl.inverse_and_ildj(ppl.bijector(make()), reduce_ildj=False)(np.array([*y, 0.5]))
    np.testing.assert_array_equal(np.isnan(x), [True, True, False])
    np.testing.assert_array_equal(terms == -np.inf, [True, True, False])


def test_gradient_in_a_parameter_of_the_bijector():
    model = lambda key, high: ppl.bijector(tfb.Sigmoid(0 * high, high))(jax.random.logistic(key))
    score = jax.jit(jax.value_and_grad(ppl.log_prob(model), 1))
    np.testing.assert_allclose(score(1.0, 4 * ONE), (-np.log(4), -1 / 4))
    assert score(5.0, 4 * ONE) == (-np.inf, 0)


def test_a_square_needs_a_draw_of_one_sign():
    square = ppl.bijector(tfb.Square())
    value = ppl.log_prob(lambda key: square(jax.random.exponential(key)))(2.0)
    np.testing.assert_allclose(value, stats.weibull_min(0.5).logpdf(2))
    try:
        value = ppl.log_prob(lambda key: square(jax.random.normal(key)))(2.0)
    except ppl.NoDensityError:
        return
    np.testing.assert_allclose(value, stats.chi2(1).logpdf(2))


@pytest.mark.parametrize(
    "b, x",
    [(tfb.SoftmaxCentered(), X[0]), (tfb.CholeskyOuterProduct(), LOWER), (tfb.Shift(X), X[0])],
)
def test_refuses_what_has_no_jacobian_by_volume(b, x):
    f = ppl.bijector(b)
    with pytest.raises(ppl.NonInvertibleError):
        ppl.ildj(f, x)(jnp.ones_like(jax.eval_shape(f, x)))


def test_bad_input():
    with pytest.raises(TypeError, match="expects a bijector"):
        ppl.bijector(jnp.exp)
    with pytest.raises(ValueError, match="at least 1 axes"):
        ppl.bijector(tfb.Ascending())(1.0)
