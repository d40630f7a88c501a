"""Derived likelihoods over sharded data, on several devices and in several processes."""

import json
import os
import pathlib
import re
import runpy
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax, random
from jax.sharding import AxisType
from scipy import stats

import ppl
from tests.inversion.oracles import assert_close

EXAMPLE = pathlib.Path(__file__).parents[2] / "examples" / "distributed.py"
ROWS = 44  # no other array has this size, so it shows in the compiled code only if the rows are gathered
X = np.linspace(0.1, 2, ROWS)
Y = np.linspace(3, 0.2, ROWS)
COUNTS = np.arange(ROWS) % 5
SERIES = np.sin(np.arange(ROWS * 3.0)).reshape(ROWS, 3)


def volatile(key, a, x):
    def step(scale, noise):
        y = scale * noise
        return 1 + a * y**2, y

    return jax.vmap(lambda x, noise: lax.scan(step, x, noise)[1])(x, random.normal(key, (len(x), 3)))


def overdispersed(key, a, x):
    first, second = random.split(key)
    return random.poisson(second, x * random.gamma(first, a, x.shape))


def mixture(key, a, x):
    first, second = random.split(key)
    return jnp.where(random.bernoulli(first, 0.3, x.shape), a * x, 0) + random.normal(second, x.shape)


MODELS = {
    "regression": (
        lambda key, a, x: jnp.exp(a * x + a * random.t(key, 4.0, x.shape)),
        Y,
        lambda a: stats.t.logpdf(np.log(Y), 4, a * X, a) - np.log(Y),
    ),
    "a series a row": (
        volatile,
        SERIES,
        lambda a: stats.norm.logpdf(SERIES, 0, np.c_[X, 1 + a * SERIES[:, :2] ** 2]),
    ),
    "censored": (
        lambda key, a, x: jnp.minimum(a * x * random.exponential(key, x.shape), 2.0),
        np.minimum(Y, 2),
        lambda a: np.where(Y < 2, stats.expon.logpdf(Y, 0, a * X), -2 / (a * X)),
    ),
    "overdispersed": (overdispersed, COUNTS, lambda a: stats.nbinom.logpmf(COUNTS, a, 1 / (1 + X))),
    "mixture": (mixture, Y, lambda a: np.log(0.3 * stats.norm.pdf(Y, a * X) + 0.7 * stats.norm.pdf(Y))),
}


@pytest.mark.parametrize("style", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("name", MODELS)
def test_only_sums_pass_between_devices(name, style):
    sampler, y, reference = MODELS[name]
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Explicit if style == "explicit" else AxisType.Auto,))
    whole = lambda a, x, y: ppl.log_prob(sampler)(y, a, x)
    if style == "shard_map":
        summed = lambda a, x, y: lax.psum(ppl.log_prob(sampler)(y, a, x), "rows")
        whole = jax.shard_map(summed, mesh=mesh, in_specs=(P(), P("rows"), P("rows")), out_specs=P())
    if style == "explicit" and name != "regression":  # as the manual advises
        whole = jax.sharding.auto_axes(whole, out_sharding=P())
    data = jax.device_put((X, y), jax.NamedSharding(mesh, P("rows")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax.value_and_grad(whole)).lower(0.7, *data).compile()
        value, slope = compiled(0.7, *data)
    assert_close(value, reference(0.7).sum(), 1e-9)
    assert_close(slope, (reference(0.7 + 1e-6) - reference(0.7 - 1e-6)).sum() / 2e-6, 1e-6)
    text = compiled.as_text()
    assert set(re.findall(r" (all-[a-z-]+|collective-[a-z]+)\(", text)) == {"all-reduce"}
    assert not re.search(rf"[a-z]\d*\[(\d+,)*{ROWS}[,\]]", text)


def test_two_processes_match_one():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1", "JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, EXAMPLE, "--coordinator", address, "--processes", "2", "--rank"]
    workers = [subprocess.Popen([*command, rank], env=environment, stdout=subprocess.PIPE) for rank in "01"]
    try:
        example = runpy.run_path(str(EXAMPLE))
        x, y = map(np.concatenate, zip(*map(example["read"], range(example["FILES"]))))
        alone = jax.device_get(example["fit"](x, y))
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    for output in outputs:
        found = json.loads(output.splitlines()[-1])
        assert found.pop("rows_held") == len(y) // 2
        assert_close({name: np.array(value) for name, value in found.items()}, alone)
    shape, scale = np.exp(-alone["log_scale"]), np.exp(x @ alone["slopes"])
    assert_close(alone["mean_log_likelihood"], stats.fisk.logpdf(y, shape, scale=scale).mean())
    assert_close({name: alone[name] for name in example["TRUTH"]}, example["TRUTH"], 0.02)
