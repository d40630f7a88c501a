"""Interval bounds must hold every value that a function takes, and be tight where branches depend on them."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from jax.scipy import special

from ppl._src.analysis.ranges import Interval, Ranges
from ppl._src.ir.graph import Graph
from ppl._src.ir.stage import program_of
from tests.inversion.oracles import run

INTERVALS = [pair for pair in itertools.combinations([-np.inf, -7, -2, -0.5, 0, 0.25, 1, 4, np.inf], 2)]
TIGHT = {
    "affine": lambda x: 1 - 2 * x,
    "abs": jnp.abs,
    "square": jnp.square,
    "cube": lambda x: x**3,
    "exp": jnp.exp,
    "tanh": jnp.tanh,
    "softplus": nn.softplus,
    "relu": nn.relu,
    "clip": lambda x: jnp.clip(x, -1, 2),
    "floor": jnp.floor,
}
SOUND = {
    **TIGHT,
    **{f.__name__: f for f in (jnp.sin, jnp.cos, jnp.tan, jnp.cosh, jnp.log, jnp.sqrt, jnp.arccos, jnp.sign)},
    **{f.__name__: f for f in (lax.rsqrt, special.erfc, special.logit, nn.elu, nn.squareplus, nn.log1mexp)},
    **{f"x ** {p}": lambda x, p=p: x**p for p in (-2, -1, 0, -1.0, -3.0, 0.5, -0.5, 2.0)},
    "0.5 ** x": lambda x: 0.5**x,
    "(-2) ** round(x)": lambda x: (-2.0) ** jnp.round(x),
    "x ** x": lambda x: x ** x[::-1],
    "quotient": lambda x: x / x[::-1],
    "3 / -x": lambda x: 3 / -x,
    "product": lambda x: x * x[::-1],
    "to integers": lambda x: jnp.clip(x, -9, 9).astype(int),
    "to flags": lambda x: x.astype(bool),
    "narrow integers": lambda x: jnp.clip(x, -9, 9).astype(np.int8) * 100,
    "integer quotient": lambda x: lax.div(jnp.clip(x, -9, 9).astype(int), 2),
    "unsigned difference": lambda x: (x > 0).astype(np.uint32) - 1,
    "cumsum": jnp.cumsum,
    "cumprod": jnp.cumprod,
    "sum": lambda x: x[::50].sum(),
    "padding": lambda x: jnp.pad(x, 1, constant_values=9),
    "filled gather": lambda x: x.at[np.array([0, 999])].get(mode="fill", fill_value=-9),
    "filled gather of integers": lambda x: (x > 0).astype(np.int8).at[np.array([0, 999])].get(mode="fill"),
    "scatter": lambda x: x.at[0].set(9).at[1].add(-20),
    "where": lambda x: jnp.where(x > 0, x, -3),
}


def grid(low, high):
    points = np.linspace(max(low, -30), min(high, 30), 201)
    return np.where(points == 0, 1e-9 if high > 0 else -1e-9, points)


@pytest.fixture(scope="module")
def images():
    grids = np.array([grid(*pair) for pair in INTERVALS])
    return run(lambda xs: {name: jax.vmap(f)(xs) for name, f in SOUND.items()}, grids)


@pytest.mark.parametrize("name", SOUND)
def test_bounds(name, images):
    program, _ = program_of(SOUND[name], grid(0, 1))
    for pair, values in zip(INTERVALS, images[name].astype(float)):
        low, high, whole = Ranges(Graph(program), {program.inputs[0]: Interval(*pair)})[program.outputs[0]]
        values = values[np.isfinite(values)]
        slack = 1e-12 * (1 + abs(values))
        assert ((low - slack <= values) & (values <= high + slack)).all(), (pair, low, high)
        assert not whole or (values == values.round()).all(), pair
        if name in TIGHT and np.isfinite(pair).all():
            np.testing.assert_allclose(
                [low, high], [values.min(), values.max()], atol=0.06 + (name == "floor")
            )
