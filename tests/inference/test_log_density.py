"""The unconstrained density, against SciPy's densities of the named values and the autodiff Jacobian."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax, random
from jax.experimental.ode import odeint
from scipy import special, stats
from tensorflow_probability.substrates import jax as tfp

import ppl

tfd, norm = tfp.distributions, stats.norm
Y = np.array([0.3, 1.4, 0.9, 2.2, 0.6])


def check(model, oracle, coordinates, *args, **options):
    """`coordinates` picks, from the named values, those in which `oracle` is a density."""
    log_density, position, constrain = ppl.infer.log_density(model, *args, **options)
    joined = lambda u: jnp.concatenate([jnp.ravel(x) for x in coordinates(constrain(u))])
    probe = jax.jit(lambda u: (log_density(u), constrain(u), jax.jacfwd(joined)(u)))
    probe = probe.lower(position).compile({"xla_backend_optimization_level": 0})
    for u in np.random.default_rng(0).uniform(-1, 1, (3, position.size)):
        found, values, jacobian = jax.device_get(probe(u))
        np.testing.assert_allclose(found, oracle(**values) + np.linalg.slogdet(jacobian)[1], rtol=1e-9)
    return values


def named(*names):
    return lambda values: [values[name] for name in names]


def test_each_support_is_mapped_from_the_real_line():
    def model(key):
        k = random.split(key, 9)
        top = ppl.random.gamma(k[0], 3)
        values = {
            "top": top,
            "below": random.uniform(k[1], (2,), minval=-1, maxval=top),
            "half": 2 * jnp.abs(random.cauchy(k[2])),
            "p": random.beta(k[3], 2.0, top),
            "simplex": random.dirichlet(k[4], jnp.array([1.0, 2.0, 3.0])),
            "tail": random.truncated_normal(k[5], top, jnp.inf),
            "ball": random.ball(k[6], 2),
            "flat": ppl.flat(k[7], high=top),
        }
        return values | {"y": sum(map(jnp.max, values.values())) + random.normal(k[8], (5,))}

    def oracle(top, below, half, p, simplex, tail, ball, flat):
        assert flat < top and ball @ ball < 1
        mean = sum(map(np.max, (top, below, half, p, simplex, tail, ball, flat)))
        prior = stats.gamma.logpdf(top, 3) + stats.uniform.logpdf(below, -1, top + 1).sum()
        prior += stats.halfcauchy.logpdf(half, 0, 2) + stats.beta.logpdf(p, 2, top) - np.log(np.pi)
        prior += stats.dirichlet.logpdf(simplex, [1, 2, 3]) + stats.truncnorm.logpdf(tail, top, np.inf)
        return prior + norm.logpdf(Y, mean).sum()

    coordinates = lambda v: [x[:2] if name == "simplex" else x for name, x in v.items()]
    check(model, oracle, coordinates, observed={"y": Y})


def hierarchy(key, group):
    k = random.split(key, 5)
    tau = ppl.site("tau", random.exponential(k[0]))
    effect = ppl.site("effect", jnp.exp(tau * random.normal(k[1], (2,))))
    cuts = ppl.site("cuts", jnp.sort(random.normal(k[2], (2,))))
    ppl.site("y", jnp.exp(cuts[0] + cuts[1] ** 2 + effect[group] * random.normal(k[3], group.shape)))
    ppl.factor("penalty", -(tau**2))
    ppl.site("count", random.poisson(k[4], tau))


@pytest.mark.parametrize("centre", [(), "effect"])
def test_sites_factors_and_anything_upstream(centre):
    group = pd.Series([0, 1, 1, 0, 1])

    def oracle(tau, effect, cuts):
        prior = -tau - tau**2 + stats.lognorm.logpdf(effect, tau).sum() + norm.logpdf(cuts).sum()
        return prior + stats.lognorm.logpdf(Y, effect[group], scale=np.exp(cuts[0] + cuts[1] ** 2)).sum()

    check(
        hierarchy,
        oracle,
        named("tau", "effect", "cuts"),
        group,
        observed=pd.DataFrame({"y": Y}),
        centre=centre,
    )


def test_an_ode_upstream_and_a_nan_there():
    times = np.arange(5.0)

    def model(key):
        first, second = random.split(key)
        z = random.normal(first)
        path = odeint(lambda x, _, rate: -rate * x, 2.0, times, z**2, rtol=1e-10, atol=1e-10)
        return {"z": z, "y": path + jnp.sqrt(z) * random.normal(second, (5,))}

    log_density, position, _ = ppl.infer.log_density(model, observed={"y": Y})
    expected = norm.logpdf(0.5) + norm.logpdf(Y, 2 * np.exp(-0.25 * times), np.sqrt(0.5)).sum()
    assert position > 0 and log_density([-0.5]) == -np.inf
    np.testing.assert_allclose(log_density([0.5]), expected, rtol=1e-8)


def state_space(style):
    def from_keys(h, key):
        first, second = random.split(key)
        h = ppl.site("h", 0.8 * h + random.normal(first))
        return h, ppl.site("y", jnp.exp(h / 2) * random.normal(second))

    def from_rows(h, shocks):
        h = 0.8 * h + shocks[1]
        return h, {"h": h, "y": jnp.exp(h / 2) * shocks[0]}

    if style == "keys":
        return lambda key: lax.scan(from_keys, 0.0, random.split(key, 5))
    return lambda key: lax.scan(from_rows, 0.0, random.normal(key, (5, 2)))[1]


@pytest.mark.parametrize("style", ["keys", "one draw for both"])
def test_a_latent_series(style):
    oracle = lambda h: norm.logpdf(h, 0.8 * np.r_[0, h[:-1]]).sum() + norm.logpdf(Y, 0, np.exp(h / 2)).sum()
    check(state_space(style), oracle, named("h"), observed={"y": Y})


def test_a_bound_that_a_loop_computes_from_the_data():
    def step(previous, key):
        first, second = random.split(key)
        x = random.uniform(first, maxval=1 + previous**2)
        y = x + random.normal(second)
        return y, {"x": x, "y": y}

    oracle = lambda x: stats.uniform.logpdf(x, 0, 1 + np.r_[0, Y[:-1]] ** 2).sum() + norm.logpdf(Y, x).sum()
    check(lambda key: lax.scan(step, 0.0, random.split(key, 5))[1], oracle, named("x"), observed={"y": Y})


def test_slices_maps_and_branches():
    def model(key):
        k = random.split(key, 3)
        z = random.normal(k[0], (6,))
        each = jax.vmap(lambda key, a: random.gamma(key, a))(random.split(k[1], 2), jnp.array([2.0, 3.0]))
        scale = lax.cond(z[0] > 0, random.exponential, lambda key: 2 * random.exponential(key), k[2])
        return {"mu": z[0], "each": each, "scale": scale, "y": z[0] + each.sum() + scale * z[1:]}

    def oracle(mu, each, scale):
        prior = norm.logpdf(mu) + stats.gamma.logpdf(each, [2, 3]).sum()
        return (
            prior
            + stats.expon.logpdf(scale, 0, 1 if mu > 0 else 2)
            + norm.logpdf(Y, mu + each.sum(), scale).sum()
        )

    check(model, oracle, named("mu", "each", "scale"), observed={"y": Y})


def test_noise_that_the_data_hide_is_not_recorded():
    def model(key):
        first, second = random.split(key)
        mu = random.normal(first)
        signed = mu + random.normal(second, (5,))
        y = jnp.abs(signed)
        return {"mu": mu, "signed": signed, "y": y, "excess": y - mu}

    def oracle(mu, excess):
        np.testing.assert_allclose(excess, Y - mu)
        return norm.logpdf(mu) + stats.foldnorm.logpdf(Y, abs(mu)).sum()

    check(model, oracle, named("mu"), observed={"y": Y})


def test_another_draw_is_tried_as_the_noise():
    def model(key):
        first, second = random.split(key)
        shift = jax.nn.relu(random.normal(second))
        return random.exponential(first) ** 3 + shift

    log_density = ppl.infer.log_density(model, observed=2.0).log_density
    expected = norm.logpdf(0.5) + stats.weibull_min.logpdf(1.5, 1 / 3)
    np.testing.assert_allclose(log_density([0.5]), expected)


def test_lkj_negative_binomial_and_ordinal_laws():
    pairs, counts, grades = np.c_[Y, Y[::-1]], [0, 3, 1, 7, 2], [0, 2, 1, 1, 2]

    def model(key):
        k = random.split(key, 6)
        factor = ppl.rv(tfd.CholeskyLKJ(2, np.float64(2)), name="factor")(k[0])
        size = ppl.site("size", random.exponential(k[1]))
        cuts = ppl.site("cuts", jnp.sort(random.normal(k[2], (2,))))
        ppl.site("pairs", random.normal(k[3], (5, 2)) @ factor.T)
        ppl.rv(tfd.NegativeBinomial(size, logits=Y), name="counts")(k[4])
        ppl.rv(tfd.OrderedLogistic(cuts, Y), name="grades")(k[5])

    def oracle(factor, size, cuts):
        total = stats.beta.logpdf(factor[1, 0], 2, 2, -1, 2) - size + norm.logpdf(cuts).sum()
        total += stats.multivariate_normal.logpdf(pairs, cov=factor @ factor.T).sum()
        chances = np.diff(special.expit(np.r_[-np.inf, cuts, np.inf] - Y[:, None]))
        total += np.log(chances[range(5), grades]).sum()
        return total + stats.nbinom.logpmf(counts, size, special.expit(-Y)).sum()

    coordinates = lambda v: [v["factor"][1, 0], v["size"], v["cuts"]]
    check(model, oracle, coordinates, observed={"pairs": pairs, "counts": counts, "grades": grades})


def test_missing_values_are_dropped_unless_something_depends_on_them():
    def model(key):
        k = random.split(key, 3)
        mu = random.normal(k[0])
        x = jnp.exp(mu + random.normal(k[1], (5,)))
        return {"mu": mu, "x": x, "y": random.poisson(k[2], x)}

    def oracle(mu, x_missing):
        x = np.r_[Y[:2], x_missing, Y[3:]]
        prior = norm.logpdf(mu) + stats.lognorm.logpdf(x, 1, scale=np.exp(mu)).sum()
        return prior + stats.poisson.logpmf([2, 0, 1, 4], x[1:]).sum()

    observed = {"x": np.ma.masked_equal(Y, Y[2]), "y": pd.Series([pd.NA, 2, 0, 1, 4], dtype="Int64")}
    check(model, oracle, named("mu", "x_missing"), observed=observed)


def test_a_gap_in_a_series_is_latent_and_its_missing_end_is_dropped():
    def arma(key):
        first, second = random.split(key)
        phi = random.normal(first)
        step = lambda past, shock: ((y := phi * past[0] + 0.5 * past[1] + shock, shock), y)
        return {"phi": phi, "y": lax.scan(step, (0.0, 0.0), random.normal(second, (6,)))[1]}

    def oracle(phi, y_missing):
        lag = np.eye(5, k=-1)
        loading = np.linalg.solve(np.eye(5) - phi * lag, np.eye(5) + 0.5 * lag)
        y = np.r_[Y[0], y_missing, Y[2:]]
        return norm.logpdf(phi) + stats.multivariate_normal.logpdf(y, cov=loading @ loading.T)

    check(arma, oracle, named("phi", "y_missing"), observed={"y": np.r_[Y[0], np.nan, Y[2:], np.nan]})


def test_initial_values_by_name_and_downstream_draws():
    group, init = np.array([0, 1, 1, 0, 1]), {"tau": 0.02, "cuts": [-1.0, 0.5]}
    _, position, constrain = ppl.infer.log_density(hierarchy, group, observed={"y": Y}, init=init)
    values = constrain(position, random.key(0))
    np.testing.assert_allclose([values["tau"], *values["cuts"]], [0.02, -1, 0.5], rtol=1e-6)
    assert set(values) == {"tau", "effect", "cuts", "count"}
    with pytest.raises(ValueError, match="initial value of 'tau' is not one that the model can make"):
        ppl.infer.log_density(hierarchy, group, observed={"y": Y}, init={"tau": -1.0})
