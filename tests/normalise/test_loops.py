"""Loops that index, fill and read back arrays, held to the autodiff Jacobian; and refusals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from scipy import stats

import ppl
from tests.inversion.oracles import assert_close, check_inverse, run

N = 6
X = np.cos(np.arange(1.0, N + 1) ** 2)
GRID = np.sin(np.arange(1.0, 2 * N + 1) ** 2).reshape(N, 2)
WEIGHTS = np.sin(np.arange(N * N) ** 2.0).reshape(N, N)
ORDER = np.array([3, 0, 5, 1, 4, 2])
f = lambda past, e: jnp.sin(past) + jnp.sinh(e)


def filled(step, start=0, stop=N, first=jnp.zeros_like):
    return lambda x: lax.fori_loop(start, stop, lambda t, y: step(x, y, t), first(x))


def counted(test, advance, start):
    def function(x):
        def step(state):
            clock, t, y = state
            return advance(clock), t + 1, y.at[t].set(f(y[t - 1], x[t]))

        return lax.while_loop(lambda state: test(state[0]), step, (start, 0, jnp.zeros(N)))[2]

    return function


def padded_noise(x):
    e = jnp.concatenate([jnp.zeros(2), x])
    return filled(lambda _, y, t: y.at[t].set(f(y[t - 1] + e[t + 1] * e[t], e[t + 2])))(x)


def two_buffers(x):
    def step(t, state):
        y, h = state
        h = h.at[t].set(0.2 + 0.3 * y[t - 1] ** 2 + 0.4 * h[t - 1])
        return y.at[t].set(jnp.sqrt(h[t]) * x[t]), h

    return lax.fori_loop(1, N, step, (jnp.zeros(N).at[0].set(x[0]), jnp.ones(N)))[0]


def old_states_and_the_last(x):
    last, olds = lax.scan(lambda s, e: (f(s, e), s), x[0], x[1:])
    return jnp.append(olds, last)


ON_VECTORS = {
    "two lags": filled(
        lambda x, y, t: y.at[t].set(f(y[t - 1] - y[t - 2], x[t])), 2, N, lambda x: x * (np.arange(N) < 2)
    ),
    "a window": lambda x: filled(
        lambda x, y, t: y.at[t + 3].set(f(lax.dynamic_slice(y, [t], [3]) @ X[:3], x[t])),
        first=lambda x: jnp.ones(N + 3),
    )(x)[3:],
    "gathered lags": filled(lambda x, y, t: y.at[t].set(f(y[t - np.array([1, 3])].sum(), x[t]))),
    "in place": filled(lambda x, y, t: y.at[t].set(f(y[t - 1], y[t])), 1, N, lambda x: x),
    "added in place": filled(lambda x, y, t: y.at[t].add(jnp.sin(y[t - 1])), 1, N, lambda x: x),
    "scaled in place": filled(lambda x, y, t: y.at[t].multiply(jnp.exp(y[t - 1])), 1, N, lambda x: x),
    "pushed ahead": filled(lambda x, y, t: (z := y.at[t].add(x[t])).at[t + 1].add(jnp.sin(z[t]))),
    "backwards": filled(lambda x, y, t: y.at[N - 1 - t].set(f(y[(N - t) % N], x[N - 1 - t]))),
    "a reversed scan": lambda x: lax.scan(
        lambda y, t: (y.at[t].set(f(y[(t + 1) % N], x[t])), None), jnp.zeros(N), jnp.arange(N), reverse=True
    )[0],
    "in a given order": filled(lambda x, y, t: y.at[jnp.asarray(ORDER)[t]].set(f(y.sum(), x[t]))),
    "two at a step": filled(
        lambda x, y, t: (
            y.at[2 * t].set(f(y[2 * t - 1], x[2 * t])).at[2 * t + 1].set(f(x[2 * t], x[2 * t + 1]))
        ),
        0,
        N // 2,
    ),
    "a clamped lag": filled(lambda x, y, t: y.at[t].set(f(y[jnp.maximum(t - 2, 0)], x[t]))),
    "lagged noise": filled(
        lambda x, y, t: y.at[t].set(f(x[t - 1], x[t])), 1, N, lambda x: jnp.zeros(N).at[0].set(x[0])
    ),
    "masked lagged noise": filled(lambda x, y, t: y.at[t].set(f(jnp.where(t > 0, x[t - 1], 0), x[t]))),
    "noise masked by a product": filled(lambda x, y, t: y.at[t].set(f((t > 1) * x[t - 2], x[t]))),
    "noise masked by cond": filled(
        lambda x, y, t: y.at[t].set(f(lax.cond(t > 0, lambda: x[t - 1], lambda: 0.0), x[t]))
    ),
    "padded noise": padded_noise,
    "a window of noise": lambda x: lax.map(
        lambda t: lax.dynamic_slice(jnp.pad(x, (2, 0)), [t], [3]) @ np.array([0.2, 0.5, 2.0]), jnp.arange(N)
    ),
    "shifted inputs": lambda x: lax.map(lambda pair: f(*pair), (jnp.append(0, x[:-1]), x)),
    "scaled noise": filled(lambda x, y, t: y.at[t].set(f(y[t - 1], (2 * x + 1)[t]))),
    "two buffers": two_buffers,
    "its whole past": filled(lambda x, y, t: y.at[t].set(f((WEIGHTS @ jnp.tanh(y))[t], x[t]))),
    "its masked past, in place": filled(
        lambda x, y, t: y.at[t].set(f((WEIGHTS @ jnp.where(jnp.arange(N) < t, y, 0))[t], y[t])),
        first=lambda x: x,
    ),
    "masked weights, in place": filled(
        lambda x, y, t: y.at[t].set(f(jnp.tanh(np.tril(WEIGHTS, -1) @ y)[t], y[t])), first=lambda x: x
    ),
    "written by a mask": filled(lambda x, y, t: jnp.where(jnp.arange(N) == t, f(y[t - 1], x[t]), y)),
    "kept by a mask": filled(lambda x, y, t: jnp.where(jnp.arange(N) != t, y, f(y[t - 1], x[t]))),
    "blended by a one-hot": filled(
        lambda x, y, t: y * (1 - jax.nn.one_hot(t, N)) + jax.nn.one_hot(t, N) * f(y[t - 1], x[t])
    ),
    "written by a one-hot": filled(lambda x, y, t: y + jax.nn.one_hot(t, N) * f(y[t - 1], x[t])),
    "a first step by cond": filled(
        lambda x, y, t: lax.cond(t == 0, lambda: y.at[0].set(x[0]), lambda: y.at[t].set(f(y[t - 1], x[t])))
    ),
    "an entry of a whole pass": filled(lambda x, y, t: y.at[t].set(f(WEIGHTS @ y, x)[t])),
    "a whole pass under a mask": filled(lambda x, y, t: jnp.where(jnp.arange(N) == t, f(WEIGHTS @ y, x), y)),
    "while in strides": counted(lambda i: i < 3 * N - 1, lambda i: i + 3, 0),
    "while until equal": counted(lambda i: i != N + 2, lambda i: i + 1, 2),
    "while on a clock": counted(lambda time: time < 0.5 * N - 0.1, lambda time: time + 0.5, 0.0),
    "while doubling": counted(lambda size: size < 2**N, lambda size: 2 * size, 1),
    "bounds that are arrays": lambda x: lax.fori_loop(
        jnp.zeros((), int), jnp.ones(N, int).sum(), lambda t, y: y.at[t].set(f(y[t - 1], x[t])), jnp.zeros(N)
    ),
    "old states and the last": old_states_and_the_last,
    "a map of the old state": lambda x: lax.scan(lambda s, e: (f(s, e), jnp.exp(s)), x[0], jnp.roll(x, -1))[
        1
    ],
    "old state and data": lambda x: lax.scan(lambda s, e: (f(s, e[0]), s + e[1]), x[0], (jnp.roll(x, -1), X))[
        1
    ],
    "the oldest of two states": lambda x: lax.scan(
        lambda s, e: ((s[1], f(s[0] + s[1], e)), s[0]), (x[0], x[1]), jnp.roll(x, -2)
    )[1],
    "within a branch": lambda x: lax.cond(
        X[0] > 0, filled(lambda x, y, t: y.at[t].set(f(y[t - 1], x[t]))), jnp.exp, x
    ),
    "within a custom call": lambda x: _custom(filled(lambda x, y, t: y.at[t].set(f(y[t - 1], x[t]))))(x),
}
AR = filled(lambda x, y, t: y.at[t].set(f(y[t - 1], x[t])))
ON_GRIDS = {
    "rows": filled(lambda x, y, t: y.at[t].set(f(y[t - 1][::-1], x[t]))),
    "entries": filled(
        lambda x, y, t: y.at[t, 0].set(f(y[t - 1, 1], x[t, 0])).at[t, 1].set(f(y[t - 1, 0], x[t, 1]))
    ),
    "rows by a mask": filled(lambda x, y, t: jnp.where((jnp.arange(N) == t)[:, None], f(y[t - 1], x[t]), y)),
    "columns": lambda x: filled(lambda x, y, t: y.at[:, t].set(f(y[:, t - 1], x[:, t])))(x.T),
    "mapped": lambda x: jax.vmap(AR, 1)(x),
    "within a scan": lambda x: lax.map(AR, x.T),
    "row by row": lambda x: filled(lambda x, y, i: y.at[i].set(AR(x[i] + y[i - 1])), 0, 2)(x.T),
    "two counters and a first entry": lambda x: filled(
        lambda x, y, i: lax.fori_loop(
            1, N, lambda t, y: y.at[i, t].set(f(y[i, t - 1], x[i, t])), y.at[i, 0].set(x[i, 0])
        ),
        0,
        2,
    )(x.T),
    "two counters": lambda x: filled(
        lambda x, y, i: lax.fori_loop(0, N, lambda t, y: y.at[t, i].set(f(y[t - 1, i], x[t, i])), y), 0, 2
    )(x),
}


def _custom(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return wrapped


@pytest.mark.parametrize("name", [*ON_VECTORS, *ON_GRIDS])
def test_inverse_and_jacobian(name):
    check_inverse(*((ON_VECTORS[name], X) if name in ON_VECTORS else (ON_GRIDS[name], GRID)))


NOT_INVERTIBLE = {
    "an entry is skipped": filled(lambda x, y, t: y.at[t].set(x[t]), 1),
    "an entry is overwritten": filled(lambda x, y, t: y.at[t // 2].set(x[t])),
    "noise is used twice": filled(lambda x, y, t: y.at[t].set(x[t // 2])),
    "a write is out of range": filled(lambda x, y, t: y.at[t + 1].set(x[t])),
    "noise wraps round": filled(lambda x, y, t: y.at[t].set(f(x[t - 1], x[t]))),
    "it reads its future": filled(lambda x, y, t: y.at[t].set(f(y.sum(), y[t])), first=lambda x: x),
    "it writes where the data say": filled(lambda x, y, t: y.at[jnp.argmax(x) + t].set(x[t])),
    "it stops on its state": lambda x: lax.while_loop(lambda y: y[0] < 3, jnp.exp, x),
    "it never stops": lambda x: lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0], jnp.exp(s[1])), (0, x))[
        1
    ],
}


@pytest.mark.parametrize("name", NOT_INVERTIBLE)
def test_refusals_name_a_line(name):
    with pytest.raises(ppl.NonInvertibleError, match=r"test_loops\.py:\d+"):
        ppl.inverse(NOT_INVERTIBLE[name])(X)


def test_a_refusal_names_the_step_within_a_rebuilt_loop():
    def step(x, y, t):
        rounded = jnp.floor(x[t])
        return y.at[t].set(rounded)

    with pytest.raises(ppl.NonInvertibleError, match=r"rounded = jnp.floor"):
        ppl.inverse(filled(step))(X)


def test_a_key_that_a_counted_loop_reuses_is_refused():
    def sampler(key):
        step = lambda s: (s[0] + 1, s[1].at[s[0]].set(random.normal(random.fold_in(key, s[0] // 2))))
        return lax.while_loop(lambda s: s[0] < N, step, (0, jnp.zeros(N)))[1]

    with pytest.raises(ppl.NoDensityError, match="more than one draw"):
        ppl.log_prob(sampler)(X)


def autoregression(key, phi, drift):
    noise = random.normal(key, drift.shape)
    step = lambda t, y: y.at[t].set(phi * y[t - 1] + drift[t] + noise[t])
    return lax.fori_loop(1, len(drift), step, jnp.zeros_like(noise).at[0].set(noise[0]))


def ar_terms(y, phi):
    return stats.norm.logpdf(y, np.append(0, phi * y[:-1] + X[1:]))


def test_in_float32_for_each_element_and_under_transformations(float32):
    terms = ppl.log_prob(autoregression, reduce=False)
    found = run(jax.vmap(terms, (1, None, None)), GRID, 0.6, X)
    assert found.dtype == np.float32
    assert_close(found, np.stack([ar_terms(y, 0.6) for y in GRID.T]), 1e-5)
    curvature = run(jax.hessian(ppl.log_prob(autoregression), 1), GRID[:, 0], 0.6, X)
    assert_close(curvature, -np.sum(GRID[:-1, 0] ** 2), 1e-5)


def test_series_on_several_devices():
    mesh, ys = jax.make_mesh((2,), ("series",)), GRID.T
    each = lambda y: ppl.log_prob(autoregression)(y[0], 0.6, X)[None]
    sharded = jax.shard_map(each, mesh=mesh, in_specs=jax.P("series"), out_specs=jax.P("series"))
    placed = jax.device_put(ys, jax.NamedSharding(mesh, jax.P("series")))
    assert_close(run(sharded, placed), np.array([ar_terms(y, 0.6).sum() for y in ys]))


def test_explain_shows_the_passes_that_changed_something():
    text = str(ppl.explain(autoregression, 0.6, X))
    assert "normalise: a buffer is a stack" in text and "normalise: what the counter indexes" in text
    assert "counted loop" not in text and "push forward" not in text


def with_sites(loop):
    def model(key, n=N):
        phi = ppl.site("phi", random.uniform(random.fold_in(key, n)))
        step = lambda t, last: ppl.site("y", phi * last + random.normal(random.fold_in(key, t)))
        return loop(step, n)

    return model


@pytest.mark.parametrize(
    "loop",
    [
        lambda step, n: lax.fori_loop(0, n, step, 0.0),
        lambda step, n: lax.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, step(*s)), (0, 0.0)),
        lambda step, n: jax.jit(lambda n: lax.fori_loop(n - n, n, step, 0.0))(n),
    ],
)
def test_a_site_in_a_counted_loop_has_a_value_for_each_step(loop):
    model, key = with_sites(loop), random.key(0)
    scanned = with_sites(lambda step, n: lax.scan(lambda last, t: (step(t, last), None), 0.0, jnp.arange(n)))
    assert_close(run(ppl.joint_sample(model), key), run(ppl.joint_sample(scanned), key))
    found = run(ppl.joint_log_prob(model), {"phi": 0.4, "y": X})
    assert_close(found, stats.norm.logpdf(X, 0.4 * np.append(0, X[:-1])).sum())


def rotated(t, y):
    turned = jnp.array([[0.6, -0.8], [0.8, 0.7]]) @ lax.dynamic_slice(y, [t], [2])
    return lax.dynamic_update_slice(y, turned, [t])


def old_states(emit):
    return lambda x: lax.scan(lambda s, e: (0.6 * s + 2 * e, emit(s)), x[0], x[1:])


UNDONE_BACKWARDS = {
    "differences": lambda x: lax.fori_loop(0, N - 1, lambda i, y: y.at[N - 1 - i].add(-y[N - 2 - i]), x),
    "a sweep that reads ahead": lambda x: lax.fori_loop(0, N - 1, lambda t, y: y.at[t].add(y[t + 1] / 2), x),
    "a sweep that wraps around": lambda x: lax.fori_loop(0, N, lambda t, y: y.at[t].add(y[t - 1] / 2), x),
    "rotations": lambda x: lax.fori_loop(0, N - 1, rotated, x),
    "a function of each old state, and the last state": old_states(jnp.exp),
}


@pytest.mark.parametrize("name", UNDONE_BACKWARDS)
def test_a_loop_whose_whole_state_is_undone_keeps_it(name):
    check_inverse(UNDONE_BACKWARDS[name], X)
