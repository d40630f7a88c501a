import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn, random
from scipy import stats

import ppl
from tests.inversion.oracles import assert_close, check_inverse, run
from tests.inversion.solvers.test_elementwise_maps import spline

rng = np.random.default_rng(2)
X, WIDE = rng.normal(size=(2, 4)), rng.normal(size=(2, 10))
W = rng.normal(size=(3, 10, 10)) / 3
DEGREES, HIDDEN = rng.permutation(4), np.arange(10) % 3
MASK = np.arange(10) % 2


def masked_coupling(x):
    for mask, w in zip((MASK, 1 - MASK), W):
        h = nn.relu((x * mask) @ w)
        x = mask * x + (1 - mask) * (x * jnp.exp(jnp.tanh(h @ W[2])) + h)
    return x


def made(x, weights=W):
    hidden = nn.relu(x @ (weights[0, :4] * (DEGREES[:, None] <= HIDDEN)))
    return [hidden @ (w[:, :4] * (HIDDEN[:, None] < DEGREES)) for w in weights[1:]]


def masked_autoregressive(x, weights=W):
    shift, log_scale = made(x, weights)
    return x * jnp.exp(log_scale) + shift


def autoregressive_spline(x):
    a, b = (jnp.outer(part, W[0, 0, :3]) for part in made(x))
    return spline(x, a, b, nn.softplus(a + b)[:, 1:])


def sticks(x):
    z = nn.sigmoid(x)
    return z * jnp.pad(jnp.cumprod(1 - z, -1)[:, :-1], [(0, 0), (1, 0)], constant_values=1)


def spherical(x):
    r, tilt, turn = x
    return jnp.array(
        [r * jnp.sin(tilt) * jnp.cos(turn), r * jnp.sin(tilt) * jnp.sin(turn), r * jnp.cos(tilt)]
    )


def covariance(x):
    factor = jnp.diag(jnp.exp(x[:3])).at[np.tril_indices(3, -1)].set(x[3:])
    return (factor @ factor.T)[np.tril_indices(3)]


def residual(x):
    return x - ppl.contractive(lambda v: 0.9 * jnp.tanh(W[0, :4, :4] / np.linalg.norm(W[0, :4, :4], 2) @ v))(
        x
    )


MAPS = {
    "masked coupling": (masked_coupling, WIDE),
    "masked autoregressive": (masked_autoregressive, X),
    "autoregressive spline": (autoregressive_spline, X[0]),
    "stick-breaking": (sticks, WIDE),
    "pivot first, last dropped": (
        lambda x: nn.softmax(jnp.pad(x, [(0, 0), (1, 0)], constant_values=0.5))[:, :-1],
        X,
    ),
    "softmax by hand": (lambda x: jnp.exp(x) / (1 + jnp.exp(x).sum(0)), X),
    "spherical": (spherical, np.array([1.5, 2.0, -2.5])),
    "covariance": (covariance, WIDE[0, :6]),
    "contraction": (jax.vmap(residual), X),
    "elementwise contraction": (
        lambda x: ppl.contractive(lambda v: jnp.sin(v) * jnp.cos(v / 3) / 2)(x) + x,
        X,
    ),
}


@pytest.mark.parametrize("name", MAPS)
def test_against_the_dense_jacobian(name):
    check_inverse(*MAPS[name])


def test_traced_weights_under_constant_masks_have_the_right_gradient():
    def derived(weights):
        total = lambda w: (lambda x, ildj: jnp.sum(x**2) + ildj)(
            *ppl.inverse_and_ildj(masked_autoregressive)(X, weights=w)
        )
        return jnp.vdot(jax.grad(total)(weights), W[::-1]), jax.vmap(total)(
            weights + np.multiply.outer([-1e-6, 1e-6], W[::-1])
        )

    slope, (below, above) = run(derived, W)
    assert_close(slope, (above - below) / 2e-6, 1e-6)


def test_box_muller_is_normal():
    def sampler(key):
        a, b = random.split(key)
        radius, angle = jnp.sqrt(2 * random.exponential(a, (4,))), random.uniform(b, (4,), maxval=2 * np.pi)
        return jnp.stack([radius * jnp.cos(angle), radius * jnp.sin(angle)])

    assert_close(run(ppl.log_prob(sampler), X), stats.norm.logpdf(X).sum())


def test_bartlett_factor_gives_a_wishart():
    def sampler(key):
        a, b = random.split(key)
        factor = jnp.diag(jnp.sqrt(random.chisquare(a, 5.0 - np.arange(2))))
        factor += jnp.tril(random.normal(b, (2, 2)), -1)
        return (factor @ factor.T)[np.tril_indices(2)]

    found = run(jax.vmap(ppl.log_prob(sampler)), np.array([[2.0, 0.7, 1.5], [1.0, 3.0, 1.0]]))
    assert_close(found, np.array([stats.wishart(5, np.eye(2)).logpdf([[2, 0.7], [0.7, 1.5]]), -np.inf]))


def test_logistic_normal():
    sampler = lambda key: nn.softmax(jnp.append(random.normal(key, (2,)), 0))[:-1]
    shares = np.array([0.2, 0.5, 0.3])
    expected = stats.norm.logpdf(np.log(shares[:2] / 0.3)).sum() - np.log(shares).sum()
    assert_close(
        run(jax.vmap(ppl.log_prob(sampler)), np.array([shares[:2], [0.7, 0.6]])),
        np.array([expected, -np.inf]),
    )


def test_a_map_that_does_not_contract_gives_nan():
    f = lambda x: x + ppl.contractive(lambda v: 3 * jnp.tanh(v))(x)
    assert np.isnan(run(ppl.inverse_and_ildj(f), 0.5)).all()


def test_refusals():
    with pytest.raises(
        ppl.NonInvertibleError, match=r"test_flows\.py"
    ):  # each element's scale reads that element
        ppl.inverse(lambda x: x * jnp.exp(x @ np.tril(W[0, :4, :4])))(X)

    def any_radius(key):
        radius, angle = random.normal(key, (2,))
        return radius * jnp.cos(angle), radius * jnp.sin(angle)

    with pytest.raises(ppl.NoDensityError, match="polar"):
        ppl.log_prob(any_radius)((1.0, 1.0))


@pytest.mark.parametrize("scale", [1.0, -2.0])
def test_masked_layers_compute_each_exponential_once_and_keep_derivative_rules(scale):
    halved = jax.custom_jvp(lambda x: x)
    halved.defjvps(lambda tangent, *_: tangent / 2)
    layers = [np.arange(4) % 2 == layer % 2 for layer in range(3)]

    def flow(x, weight):
        for mask in layers:
            hidden = halved(weight * (mask * x).sum())
            x = scale * mask * x + ~mask * (x * jnp.exp(hidden) + hidden)
        return x

    def by_hand(y, weight):
        for mask in layers[::-1]:
            hidden = halved(weight * (mask * y / scale).sum())
            y = jnp.where(mask, y / scale, (y - hidden) / jnp.exp(hidden))
        return y

    y, derived = np.array([0.3, -0.8, 1.1, 0.4]), lambda y, weight: ppl.inverse(flow)(y, weight=weight)
    both = lambda f: run(lambda weight: jax.jvp(lambda w: f(y, w), (weight,), (1.0,)), 0.2)
    assert_close(both(derived), both(by_hand))
    assert jax.jit(derived).lower(y, 0.2).compile().as_text().count(" exponential(") == len(layers)
