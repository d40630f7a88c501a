"""Draws from objects: sampling, gradients, maps from the reals, joint objects and users' own types."""

import dataclasses
import gc
import weakref

import distrax as dx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
import pytest
from scipy import stats
from tensorflow_probability.substrates import jax as tfp

import ppl
from ppl._src.ir.flatten import flatten
from ppl._src.ir.markers import draw_p
from ppl._src.laws.objects import draw_from

tfd, tfb = tfp.distributions, tfp.bijectors
ONE = np.float64(1)
KEY = jax.random.key(0)


@pytest.mark.parametrize("library", [tfd, nd, dx])
def test_samples_as_the_object_does_with_its_gradient(library):
    def own(key, scale):
        normal = library.Normal(ONE, scale)
        return normal.sample(key) if library is nd else normal.sample(seed=key)

    ours = lambda key, scale: draw_from(library.Normal(ONE, scale))(key)
    expected = jax.jit(jax.value_and_grad(own, 1))(KEY, 2 * ONE)
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(ours, 1))(jax.random.PRNGKey(0), 2 * ONE), expected)
    np.testing.assert_allclose(ours(KEY, 2 * ONE), expected[0])


def test_second_derivatives_in_the_parameters():
    curvature = jax.jit(jax.hessian(lambda rate: ppl.log_prob(tfd.Gamma(3 * ONE, rate))(2.0)))(2 * ONE)
    np.testing.assert_allclose(curvature, -3 / 4)


@pytest.mark.parametrize("key", [0, np.ones(2), jax.random.split(KEY)])
def test_wants_one_key(key):
    with pytest.raises(TypeError, match="single key"):
        draw_from(dx.Normal(0.0, 1.0))(key)


def test_wants_an_object_that_can_be_sampled():
    with pytest.raises(TypeError, match="`ImproperUniform` cannot"):
        ppl.log_prob(nd.ImproperUniform(nd.constraints.real, (), ()))(1.0)


def test_keeps_neither_arrays_nor_tracers_alive():
    scale = np.full(1000, 2.0)
    watched = [weakref.ref(scale)]

    def model(key, loc, scale=scale):
        watched.append(weakref.ref(loc))
        return ppl.rv(dx.Uniform(loc, scale))(key)

    np.testing.assert_allclose(ppl.log_prob(model)(np.ones(1000), 0.0), -1000 * np.log(2))
    del model, scale
    gc.collect()
    assert {reference() for reference in watched} == {None}


def law_and_parameters(obj):
    jaxpr = jax.make_jaxpr(draw_from(obj))(KEY)
    (draw,) = (equation for equation in jaxpr.eqns if equation.primitive is draw_p)
    values = flatten(jaxpr)
    (flat,) = (equation for equation in values.equations if equation.primitive is draw_p)
    program = dataclasses.replace(values, outputs=tuple(flat.invars[1:])).pruned()
    return draw.params["mark"].meaning, lambda: program(KEY)


@pytest.mark.parametrize(
    "make, free",
    [
        (lambda: tfd.GeneralizedPareto(ONE, ONE, np.array([-0.5, 0.5])), lambda x: x),
        (lambda: dx.Dirichlet(np.ones(3)), lambda x: x[:-1]),
        (lambda: nd.LKJCholesky(3), lambda x: x[np.tril_indices(3, -1)]),
        (lambda: tfd.TransformedDistribution(tfd.Exponential(np.ones(2)), tfb.Tanh()), lambda x: x),
    ],
)
def test_map_from_the_reals(make, free):
    """`free` picks the coordinates that the law's density refers to."""
    law, parameters = law_and_parameters(make())
    from_reals = law.support.from_reals

    @jax.jit
    def run(u):
        p = parameters()
        jacobian = jax.jacfwd(lambda u: free(from_reals(u, *p)))(u)
        return jacobian, from_reals.log_jacobian(u, *p), law.support.outside(from_reals(u, *p), *p)

    jacobian, claimed, outside = run(np.random.default_rng(0).normal(size=from_reals.shape))
    np.testing.assert_allclose(claimed, np.linalg.slogdet(jacobian)[1])
    assert not outside.any()


def coroutine():
    scale = yield tfd.JointDistributionCoroutine.Root(tfd.Exponential(ONE, name="scale"))
    yield tfd.Normal(0, scale, name="x")


@pytest.mark.parametrize(
    "make, pack",
    [
        (lambda: tfd.JointDistributionCoroutine(coroutine), lambda d, s, x: type(d.dtype)(s, x)),
        (
            lambda: tfd.JointDistributionNamedAutoBatched(
                {"x": lambda scale: tfd.Normal(0, scale), "scale": tfd.Exponential(ONE)}
            ),
            lambda d, s, x: {"scale": s, "x": x},
        ),
        (
            lambda: dx.Joint({"s": tfd.Exponential(ONE), "x": dx.Normal(0.0, 2.0)}),
            lambda d, s, x: {"s": s, "x": x},
        ),
    ],
)
def test_joint_distributions(make, pack):
    joint = make()
    score = ppl.log_prob(joint)
    np.testing.assert_allclose(score(pack(joint, 2.0, 1.0)), -2 + stats.norm(0, 2).logpdf(1))
    assert score(pack(joint, -2.0, 1.0)) == -np.inf


@dataclasses.dataclass
class Rayleigh:
    """Its `log_prob` is NaN below zero."""

    scale: float

    def sample(self, *, seed):
        return self.scale * jnp.sqrt(2 * jax.random.exponential(seed))

    def log_prob(self, x):
        return jnp.log(x / self.scale**2) - (x / self.scale) ** 2 / 2


def test_an_unknown_object_is_scored_only_as_it_is():
    score = jax.jit(jax.value_and_grad(lambda scale, y: ppl.log_prob(Rayleigh(scale))(y)))
    np.testing.assert_allclose(score(2.0, 1.0), (stats.rayleigh(scale=2).logpdf(1), -7 / 8))
    assert score(2.0, -1.0) == (-np.inf, 0)
    with pytest.raises(ppl.NoDensityError, match="register_distribution"):
        ppl.log_prob(lambda key: 2 * ppl.rv(Rayleigh(2.0))(key))(1.0)


def test_a_subclass_that_samples_differently_is_unknown():
    class Rounded(dx.Normal):
        def _sample_n(self, key, n):
            return jnp.round(super()._sample_n(key, n))

    with pytest.raises(ppl.NoDensityError, match="own convention"):
        ppl.log_prob(lambda key: 2 * ppl.rv(Rounded(0.0, 1.0))(key))(2.0)


def test_an_unknown_object_with_a_pytree_sample():
    class Pair:
        def sample(self, key):
            return dict(zip("ab", jax.random.normal(key, (2,))))

        def log_prob(self, x):
            return jax.scipy.stats.norm.logpdf(x["a"]) + jax.scipy.stats.norm.logpdf(x["b"])

    np.testing.assert_allclose(ppl.log_prob(Pair())({"a": 1.0, "b": 2.0}), stats.norm.logpdf([1, 2]).sum())


def test_registered_types():
    class Continuous(Rayleigh):
        pass

    @dataclasses.dataclass
    class Die:
        sides: int

    ppl.register_distribution(Continuous, kind="continuous", bounds=(0, np.inf))
    ppl.register_distribution(
        Die,
        kind="discrete",
        bounds=lambda die: (1, die.sides),
        sample=lambda die, key: 1.0 * jax.random.randint(key, (), 1, die.sides + 1),
        log_prob=lambda die, x: jnp.full(x.shape, -np.log(die.sides)),
    )
    squared = ppl.log_prob(lambda key: ppl.rv(Continuous(2.0))(key) ** 2)
    np.testing.assert_allclose([squared(3.0), squared(-1.0)], stats.expon(scale=8).logpdf([3, -1]))
    halved = ppl.log_prob(lambda key: ppl.rv(Die(6))(key) / 2)
    np.testing.assert_allclose([halved(y) for y in (1.5, 1.2, 3.5)], [-np.log(6), -np.inf, -np.inf])


@pytest.mark.parametrize(
    "cls, options, error, words",
    [
        (Rayleigh(1.0), {"kind": "other"}, TypeError, "a class"),
        (Rayleigh, {"kind": "smooth"}, ValueError, "one of"),
        (Rayleigh, {"kind": "other", "bounds": (1, 0)}, ValueError, "low, high"),
        (dict, {"kind": "other"}, TypeError, "no `sample` method"),
    ],
)
def test_bad_registrations(cls, options, error, words):
    with pytest.raises(error, match=words):
        ppl.register_distribution(cls, **options)


@pytest.mark.parametrize(
    "sample, oracle",
    [
        (lambda key: tfd.Normal(ONE, 2).sample(seed=key), stats.norm(1, 2).logpdf),
        (lambda key: tfd.Gamma(2 * ONE, 1).sample(seed=key), stats.gamma(2).logpdf),
        (lambda key: tfd.Geometric(probs=ONE / 4).sample(seed=key), stats.geom(0.25, -1).logpmf),
        (lambda key: tfd.HalfNormal(ONE).sample(seed=key), stats.halfnorm.logpdf),
        (lambda key: tfd.Inflated(tfd.Poisson(ONE), 0 * ONE).sample(seed=key), lambda y: -1 - np.log(4)),
        (lambda key: nd.Exponential(2.0).sample(key), stats.expon(scale=0.5).logpdf),
        (lambda key: nd.StudentT(3.0).sample(key), stats.t(3).logpdf),
        (lambda key: dx.Laplace(0.0, 1.0).sample(seed=key), stats.laplace.logpdf),
    ],
)
def test_a_bare_sample_is_right_or_points_to_random_variable(sample, oracle):
    try:
        value = ppl.log_prob(sample)(2.0)
    except ppl.NoDensityError as error:
        assert "random_variable" in str(error)
    else:
        np.testing.assert_allclose(value, oracle(2.0))
