"""Binomial or Bernoulli draws whose chance is a hidden p ~ Beta(a, b), or 1 - p.

With S successes and F failures among all the draws that share one p:

    p(y) = prod(choose(n, y)) * B(a + S, b + F) / B(a, b).

Nothing but the chances may read p, and no number of trials may depend on a draw that shares its p.
A unit uniform counts as Beta(1, 1).
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.integrate.conjugate.editing import Edit, Member
from ppl._src.density.integrate.conjugate.pooling import (
    group_sums,
    of_groups,
    pooled_law,
)
from ppl._src.density.integrate.conjugate.powers import is_unit_uniform, number
from ppl._src.density.model import Model
from ppl._src.density.trails import (
    Trail,
    arrivals_of,
    is_private,
    only_moves,
)
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.continuous import BETA
from ppl._src.laws.discrete import BERNOULLI, BINOMIAL, COINS, log_binomial
from ppl._src.laws.law import Law, counts, law_of
from ppl._src.special import quick
from ppl._src.special.saddle import deviance, log_gamma_peak, log_quotient, peak_slope


def _posterior(successes: Any, failures: Any, a: Any, b: Any) -> tuple[Any, Any, Any]:
    prior, count = a + b, successes + failures
    total, parts = prior + count, (a + successes, b + failures)
    excess = successes * (b / total) - failures * (a / total)
    shares = (
        log_gamma_peak(own) - log_gamma_peak(part) - deviance(own, prior * (part / total), sign * excess)
        for own, part, sign in zip((a, b), parts, (1, -1))
    )
    ratio = sum(shares) + (log_gamma_peak(total) - log_gamma_peak(prior))
    return -quick.log1p(parts[1] / parts[0]), -quick.log1p(parts[0] / parts[1]), ratio


@jax.custom_jvp
@jax.jit
def _log_mass(successes: Any, failures: Any, a: Any, b: Any) -> Any:
    *logs, ratio = _posterior(successes, failures, a, b)
    return log_binomial(successes, failures, *logs) + ratio


@_log_mass.defjvp
def _log_mass_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    """In closed form, since autodiff would store an array for each step."""
    successes, failures, a, b = primals
    total = a + b + successes + failures
    common, excess = peak_slope(total) - peak_slope(a + b), successes * (b / total) - failures * (a / total)
    slope = lambda own, count, excess: (
        peak_slope(own)
        - peak_slope(own + count)
        + common
        + log_quotient((a + b) * ((own + count) / total), own, excess)
    )
    return _log_mass(*primals), slope(a, successes, excess) * tangents[2] + slope(
        b, failures, -excess
    ) * tangents[3]


def _shared(y: Any, a: Any, b: Any, groups: Any, n: Any, is_flipped: Any) -> Any:
    rest = jnp.floor(n) - y
    hits, misses = (jnp.where(is_flipped, *pair) for pair in ((rest, y), (y, rest)))
    *logs, ratio = _posterior(group_sums(hits, groups, a), group_sums(misses, groups, a), a, b)
    return log_binomial(hits, misses, *(of_groups(log, groups) for log in logs)).sum() + ratio.sum()


BETA_BINOMIAL = Law(
    "beta-binomial",
    lambda y, n, a, b: _log_mass(y, jnp.floor(n) - y, a, b),
    counts(0, lambda n, a, b: jnp.floor(n), lambda n, a, b: n.high),
    lambda n, a, b: (n < 0) | (a <= 0) | (b <= 0),
)
_SHARED = pooled_law(
    "binomial with a shared beta",
    _shared,
    counts(0, lambda a, b, groups, n, _: jnp.floor(n), lambda a, b, groups, n, _: n.high),
    lambda a, b, groups, n, _: (n < 0).any() | ((a <= 0) | (b <= 0)).any(),
    groups_at=2,
)


def _flipped(model: Model, equation: JaxprEqn, position: int, is_flipped: bool) -> bool | None:
    if equation.primitive.name == "sub" and position == 1 and number(model, equation.invars[0]) == 1:
        return not is_flipped
    return is_flipped if only_moves(equation, position) else None


def _mean(a: Any, b: Any) -> Any:
    return jnp.where((a <= 0) | (b <= 0), jnp.nan, a / (a + b))


def beta_binomial(model: Model, hidden: JaxprEqn) -> Offer:

    def is_chance(trail: Trail, reader: JaxprEqn) -> bool:
        return model.is_draw(reader, BINOMIAL, COINS, BERNOULLI) and reader.invars[-1] is trail.end

    if not (model.is_draw(hidden, BETA) or is_unit_uniform(model, hidden)):
        return None
    start = Trail(hidden, hidden.outvars[0], False)
    arrivals = arrivals_of(model, start, functools.partial(_flipped, model), is_chance)
    if not arrivals or not model.in_same_plates(hidden, *(draw for _, draw in arrivals)):
        return None
    trail, draw = arrivals[0]
    edit = Edit(model, draw)
    priors = [_prior(edit, hidden, position) for position in (1, 2)]
    if is_private(arrivals):
        values = [_private(edit, trail, draw, priors)]
    else:
        values = edit.pooled(_SHARED, hidden, priors, [_part(edit, *arrival) for arrival in arrivals])
    for (_, draw), value in zip(arrivals, values):
        edit.define(draw.outvars[0], value)
    return edit.done()


def _prior(edit: Edit, hidden: JaxprEqn, position: int) -> Var:
    dtype = hidden.outvars[0].aval.dtype
    if law_of(hidden) is BETA:
        return edit.call(lambda a: a.astype(dtype), edit.aligned(hidden, position))
    return edit.call(lambda: jnp.ones((), dtype))


def _private(edit: Edit, trail: Trail, draw: JaxprEqn, priors: list[Var]) -> Var:
    priors = [edit.aligned(draw, -1, edit.moved(trail, prior)) for prior in priors][
        :: -1 if trail.form else 1
    ]
    replaced, aval = [trail.draw, draw], draw.outvars[0].aval
    if law_of(draw) is BERNOULLI:
        return edit.draw(BERNOULLI, replaced, [edit.call(_mean, *priors)], aval)
    return edit.draw(BETA_BINOMIAL, replaced, [edit.aligned(draw, 1), *priors], aval)


def _part(edit: Edit, trail: Trail, draw: JaxprEqn) -> Member:
    trials = edit.aligned(draw, 1) if law_of(draw) is not BERNOULLI else edit.call(lambda: jnp.ones((), int))
    groups = edit.aligned(draw, -1, edit.numbers(trail))
    return Member(draw, draw.outvars[0].aval, [groups, trials, edit.call(lambda: jnp.asarray(trail.form))])
