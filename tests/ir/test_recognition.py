"""What a new release of JAX may break: each test fails under the name of the function that it concerns."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import nn, random
from jax.scipy import special

import ppl
from ppl._src.ir import library
from ppl._src.ir.markers import draw_p
from ppl._src.ir.stage import program_of
from ppl._src.laws.samplers import SAMPLERS
from tests.inversion.oracles import assert_close, run
from tests.laws.test_samplers import FINITE, OTHERS, REFUSED, SCALAR, points, sampler

OPENED = {"lognormal", "pareto", "rademacher", "rayleigh", "weibull_min"}
INSTALLED = {
    name
    for name, function in inspect.getmembers(random, inspect.isfunction)
    if list(inspect.signature(function).parameters)[:1] == ["key"]
} - {"clone", "fold_in", "split"}


def call_of(name):
    if name in SCALAR:
        return lambda key: sampler(f"jax.{name}", shape=(2,))(key, *SCALAR[name][0].values())
    programs = {label: row[0] for label, row in OTHERS.items()} | FINITE | {"choice": FINITE["choice, items"]}
    found = [f for label, f in programs.items() if label.partition(",")[0] == name]
    assert found, f"jax.random.{name} is new: give it a law, or list it as refused."
    return programs.get(name, found[0])


@pytest.mark.parametrize("name", sorted(INSTALLED - OPENED - (set(REFUSED) - {n[11:] for n in SAMPLERS})))
def test_sampler_is_recognised(name):
    program, _ = program_of(call_of(name), jax.typeof(random.key(0)))
    assert [e.params["mark"].meaning.name for e in program.equations if e.primitive is draw_p] == [name]


FUNCTIONS = {
    jnp: "logaddexp logaddexp2 hypot",
    nn: "soft_sign log1mexp leaky_relu elu celu squareplus",
    special: """logit ndtr ndtri log_ndtr ndtri_exp erfcinv erfcx i1 spence boxcox boxcox1p expn gammaincinv
        gammainccinv xlogy xlog1py""",
}
NOT_IN_OLDER_JAX = {"ndtri_exp", "erfcinv", "gammaincinv", "gammainccinv"}
MODULES = {name: module for module, names in FUNCTIONS.items() for name in names.split()}


@pytest.mark.parametrize("name", sorted({*MODULES, *library.FUNCTION_NAMES}))
def test_library_function_is_recognised(name):
    if name in NOT_IN_OLDER_JAX and not hasattr(special, name):
        pytest.skip("this version of JAX lacks it")
    function = getattr(MODULES[name], name)
    arity = max(entry.arity for _, entry in library._REGISTRY[name])
    f = lambda x: function(*[jnp.full_like(x, 2)] * (arity - 1), x)
    program, _ = program_of(f, jax.typeof(np.ones(2)))
    names = [equation.primitive.name for equation in program.equations]
    if (
        name == "expn" and "custom_jvp_call" in names
    ):  # JAX 0.10 shows it only once the inverse opens its rule
        assert_close(run(ppl.inverse(f), np.array([scipy.special.expn(2, 0.7)] * 2)), np.full(2, 0.7))
    else:
        assert name in names


@pytest.mark.parametrize("name", sorted(set(SCALAR) & INSTALLED - OPENED))
def test_an_unrecognised_sampler_is_refused_or_derived_from_its_parts(name, monkeypatch):
    monkeypatch.setitem(library._REGISTRY, name, [])
    parameters, exact, _ = SCALAR[name]
    x = points(f"jax.{name}", 2)
    try:
        found = run(ppl.log_prob(call_of(name)), x)
    except ppl.NoDensityError as refusal:
        assert "test_samplers.py" in str(refusal)
    else:
        assert_close(found, exact(x, *parameters.values()).sum())


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_search_keeps_its_side(side):
    table = np.array([1.0, 2.0, 2.0])
    program, _ = program_of(lambda x: jax.numpy.searchsorted(table, x, side=side), jax.typeof(table))
    np.testing.assert_array_equal(program(table)[0], np.searchsorted(table, table, side=side))
