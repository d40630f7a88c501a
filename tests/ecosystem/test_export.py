"""A derived function is plain StableHLO, so it can be saved and run where ppl is not loaded."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import export, lax, random
from scipy import stats

import ppl
from tests.inversion.oracles import assert_close

Y = np.array([0.4, 1.5, 0.9])

LOADER = """
import sys, jax, numpy as np
jax.config.update("jax_enable_x64", True)
f = jax.export.deserialize(bytearray(sys.stdin.buffer.read())).call
print(*jax.value_and_grad(f, 1)(np.array([0.4, 1.5, 0.9]), np.float64(2.0)), "ppl" in sys.modules)
"""


def growth(key, shape):
    def step(last, key):
        y = ppl.site("y", last * ppl.random.gamma(key, shape))
        return y, y

    return lax.scan(step, 1.0, random.split(key, 3))[1]


def test_a_density_and_its_gradient_run_in_another_process():
    saved = export.export(jax.jit(ppl.log_prob(growth)))(Y, np.float64(2)).serialize(vjp_order=1)
    value, slope, has_ppl = subprocess.check_output([sys.executable, "-c", LOADER], input=saved).split()
    expected = lambda a: stats.gamma.logpdf(Y, a, scale=[1, *Y[:2]]).sum()
    assert_close(float(value), expected(2))
    assert_close(float(slope), (expected(2 + 1e-6) - expected(2 - 1e-6)) / 2e-6, 1e-7)
    assert has_ppl == b"False"


def test_an_inverse_serves_any_size_of_batch():
    f = lambda x: jnp.cumsum(x + jnp.exp(x))
    batch = jax.ShapeDtypeStruct(export.symbolic_shape("rows, 3"), float)
    saved = export.export(jax.jit(jax.vmap(ppl.inverse_and_ildj(f))))(batch).serialize()
    for x in (Y[None], np.stack([Y, -Y])):
        found = export.deserialize(saved).call(np.cumsum(x + np.exp(x), 1))
        assert_close(found, (x, -np.log1p(np.exp(x)).sum(1)))


def test_a_sampler_with_a_factor_can_be_saved():
    def model(x):
        ppl.factor("penalty", -x)
        return 2 * x

    assert export.deserialize(export.export(jax.jit(model))(Y).serialize()).call(Y).tolist() == list(2 * Y)
