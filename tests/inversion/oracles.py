"""Running derived functions cheaply, and the dense Jacobians that they are compared with."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import ppl

# Compiling takes most of the suite's time, and these make it three times quicker.
_QUICK = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_use_fusion_emitters": False,
}


@functools.cache
def _compiler_options():
    def is_known(name):
        try:
            jax.jit(lambda: 0, compiler_options={name: _QUICK[name]})()
        except jax.errors.JaxRuntimeError:
            return False
        return True

    return {name: value for name, value in _QUICK.items() if is_known(name)}


def compiled(function):
    return jax.jit(function, compiler_options=_compiler_options())


def run(function, *args):
    """`function(*args)` as one compiled program, with NumPy arrays for results."""
    return jax.device_get(compiled(function)(*args))


def assert_close(actual, expected, tolerance=1e-11):
    """For pytrees. Shapes must agree, and so must infinities and NaNs."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert np.shape(got) == np.shape(want)
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


def dense_jacobian(f, *inputs):
    flat, unravel = ravel_pytree(inputs)
    return jax.jacfwd(lambda v: ravel_pytree(f(*unravel(v)))[0])(flat)


def check_inverse(f, *inputs, same_values=None):
    """Checks every entry point at `inputs`. `same_values` stands for an `f` that misleads autodiff."""

    def derived(*xs):
        y, fldj = ppl.forward_and_fldj(f)(*xs)
        x, terms = ppl.inverse_and_ildj(f, *xs, reduce_ildj=False)(y)
        jacobian = dense_jacobian(same_values or f, *xs)
        return y, f(*xs), x, terms, ppl.ildj(f, *xs)(y), fldj, jacobian

    y, true_y, x, terms, ildj, fldj, jacobian = run(derived, *inputs)
    expected, log_determinant = inputs[0] if len(inputs) == 1 else inputs, np.linalg.slogdet(jacobian)[1]
    assert_close((y, x), (true_y, expected))
    assert jax.tree.map(jnp.shape, terms) == jax.tree.map(jnp.shape, expected)
    total = sum(np.sum(term) for term in jax.tree.leaves(terms))
    assert_close([-ildj, -total, fldj], [log_determinant] * 3)
