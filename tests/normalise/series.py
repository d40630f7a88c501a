"""Models of a series, each with an independent log density, and ways to spell the loop that runs one."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from scipy import special, stats

PARAMETERS = np.array([0.6, 0.8, 0.3])
MEANS, LIMIT = np.array([-1.0, 2.0]), -0.3
EMBEDDING = np.sin(np.arange(9.0) ** 2).reshape(3, 3)


class Series(NamedTuple):
    first: Callable  # length -> the first state
    noise: Callable  # (key, shape) -> what a step consumes
    step: Callable  # (parameters, state, noise, t) -> (state, output)
    log_density: Callable  # (outputs, parameters), in NumPy
    dtype: type = float
    recall: Callable | None = None  # (outputs so far, t) -> the state, if they hold it


def lag(y):
    return np.append(0, y[:-1])


def keys(key, shape):
    return random.split(key, shape) if shape else key


def previous(y, t):
    return y[t - 1]  # at first this is the last entry, which is still zero


def arma_step(p, state, e, t):
    y = p[0] * state[0] + p[2] * state[1] + p[1] * e
    return (y, e), y


def arma_density(y, p):
    e, total = 0.0, 0.0
    for now, last in zip(y, lag(y)):
        e = (now - p[0] * last - p[2] * e) / p[1]
        total += stats.norm.logpdf(e) - np.log(p[1])
    return total


def level_density(y, p):
    times = np.arange(1, len(y) + 1)
    covariance = p[0] ** 2 * np.minimum.outer(times, times) + p[1] ** 2 * np.eye(len(y))
    return stats.multivariate_normal.logpdf(y, cov=covariance)


def moves(p, xp):
    return xp.array([[p[0], 1 - p[0]], [p[2], 1 - p[2]]])


def hidden_step(p, state, key, t):
    a, b = random.split(key)
    state = random.choice(a, 2, p=moves(p, jnp)[state])
    return state, jnp.asarray(MEANS)[state] + p[1] * random.normal(b)


def hidden_density(y, p):
    forward = np.array([1.0, 0.0])
    for value in y:
        forward = forward @ moves(p, np) * stats.norm.pdf(value, MEANS, p[1])
    return np.log(forward.sum())


def censored_density(y, p):
    law = stats.norm(p[0] * lag(y), p[1])
    return np.where(y == LIMIT, law.logcdf(y), law.logpdf(y)).sum()


def token_step(p, tokens, key, t):
    """It weighs its whole past by recency."""
    ages = t - jnp.arange(len(tokens))
    weights = jnp.where(ages > 0, p[0] ** jnp.maximum(ages, 0), 0)
    token = random.categorical(key, p[1] * weights @ jnp.asarray(EMBEDDING)[tokens])
    return tokens.at[t].set(token), token


def token_density(y, p):
    logits = (p[1] * p[0] ** (t - np.arange(t)) @ EMBEDDING[y[:t]] for t in range(len(y)))
    return sum(special.log_softmax(each)[token] for each, token in zip(logits, y))


MODELS = {
    "AR": Series(
        lambda n: 0.0,
        random.normal,
        lambda p, y, e, t: (p[0] * y + p[1] * e,) * 2,
        lambda y, p: stats.norm.logpdf(y, p[0] * lag(y), p[1]).sum(),
        recall=previous,
    ),
    "ARMA": Series(lambda n: (0.0, 0.0), random.normal, arma_step, arma_density),
    "local level": Series(
        lambda n: 0.0,
        lambda key, shape: random.normal(key, (*shape, 2)),
        lambda p, x, e, t: (x + p[0] * e[0], x + p[0] * e[0] + p[1] * e[1]),
        level_density,
    ),
    "hidden Markov": Series(lambda n: 0, keys, hidden_step, hidden_density),
    "censored AR": Series(
        lambda n: 0.0,
        random.normal,
        lambda p, y, e, t: (jnp.maximum(p[0] * y + p[1] * e, LIMIT),) * 2,
        censored_density,
        recall=previous,
    ),
    "tokens": Series(lambda n: jnp.zeros(n, int), keys, token_step, token_density, int, lambda y, t: y),
}


def scan(m, n, key, p):
    step = lambda state, x: m.step(p, state, *x)
    return lax.scan(step, m.first(n), (m.noise(key, (n,)), jnp.arange(n)))[1]


def scan_indexing_its_noise(m, n, key, p):
    noise = m.noise(key, (n,))
    return lax.scan(lambda state, t: m.step(p, state, noise[t], t), m.first(n), jnp.arange(n))[1]


def scan_emitting_the_old_output(m, n, key, p):
    noise = m.noise(key, (n + 1,))

    def step(carry, e):
        state, last, t = carry
        return (*m.step(p, state, e, t), t + 1), last

    return lax.scan(step, (m.first(n), jnp.zeros((), m.dtype), 0), noise)[1][1:]


def filling(write):
    def spelling(m, n, key, p):
        noise = m.noise(key, (n,))

        def step(t, carry):
            state, y = m.step(p, carry[0], noise[t], t)
            return state, write(carry[1], t, y)

        return lax.fori_loop(0, n, step, (m.first(n), jnp.zeros(n, m.dtype)))[1]

    return spelling


def fori_reading_back(m, n, key, p):
    """From the output if that holds the state, and else from a buffer of states."""
    noise, outputs = m.noise(key, (n,)), jnp.zeros(n, m.dtype)
    if m.recall:
        return lax.fori_loop(
            0, n, lambda t, y: y.at[t].set(m.step(p, m.recall(y, t), noise[t], t)[1]), outputs
        )

    def step(t, carry):
        state, y = m.step(p, jax.tree.map(lambda past: past[t - 1], carry[0]), noise[t - 1], t - 1)
        return jax.tree.map(lambda past, new: past.at[t].set(new), carry[0], state), carry[1].at[t - 1].set(y)

    states = jax.tree.map(lambda first: jnp.zeros(n + 1, type(first)).at[0].set(first), m.first(n))
    return lax.fori_loop(1, n + 1, step, (states, outputs))[1]


def while_folding_its_key(m, n, key, p):
    def step(carry):
        t, state, outputs = carry
        state, y = m.step(p, state, m.noise(random.fold_in(key, t), ()), t)
        return t + 1, state, outputs.at[t].set(y)

    return lax.while_loop(lambda carry: carry[0] < n, step, (0, m.first(n), jnp.zeros(n, m.dtype)))[2]


def while_counting_down(m, n, key, p):
    def step(carry):
        left, key, state, outputs = carry
        key, own = random.split(key)
        state, y = m.step(p, state, m.noise(own, ()), n - left)
        return left - 1, key, state, outputs.at[n - left].set(y)

    return lax.while_loop(lambda carry: carry[0] > 0, step, (n, key, m.first(n), jnp.zeros(n, m.dtype)))[3]


def python_loop(m, n, key, p):
    state, outputs = m.first(n), []
    for t, own in enumerate(random.split(key, n)):
        state, y = m.step(p, state, m.noise(own, ()), t)
        outputs.append(y)
    return jnp.stack(outputs)


SPELLINGS = {
    "scan": scan,
    "scan indexing its noise": scan_indexing_its_noise,
    "scan emitting the old output": scan_emitting_the_old_output,
    "fori with set": filling(lambda y, t, value: y.at[t].set(value)),
    "fori with add": filling(lambda y, t, value: y.at[t].add(value)),
    "fori with a slice": filling(lambda y, t, value: lax.dynamic_update_slice(y, value[None], [t])),
    "fori reading back": fori_reading_back,
    "while folding its key": while_folding_its_key,
    "while counting down": while_counting_down,
    "Python loop": python_loop,
}
