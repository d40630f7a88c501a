"""The law of a try, given that it is accepted:  p(y) = p(y, accepted) / P(accepted).

Both come from the pipeline, as does the distribution function, so the test may be anything that it can score.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from ppl._src.density.model import Model
from ppl._src.density.redundancy import has_constant_outputs
from ppl._src.density.rows import Derive, Rows, scored_draws
from ppl._src.errors import Refusal
from ppl._src.ir.markers import draw_p
from ppl._src.ir.program import Program, trace
from ppl._src.laws.law import ODD_FRACTION, WEIGHT, Law, LogTails, Reference, Support, law_of, nearest_integer
from ppl._src.laws.logspace import Pair, log_sum
from ppl._src.special.logarithms import from_smaller

_NEVER = 14  # minus the log of a chance below which a sampler that may be idle does not wait


def odds_of(derive: Derive, rows: Rows, *leaves: Any) -> Pair:
    """The logs of the chances that the last output holds, and that it does not."""
    logs = rows.then(lambda _, *outputs: outputs[-1]).table(derive, [True, False], *leaves)
    return from_smaller(logs[..., 0], logs[..., 1])


def has_density(derive: Derive, rows: Rows, sampler: Program) -> bool:
    """Whether the rows' first output, which the sampler gives too, is free of atoms."""
    references, count = set[Reference](), len(rows.sampler.outputs)

    def note(*values: Any) -> None:
        density = rows.derived(derive, values[:count], values[count:])
        references.update(law_of(draw).reference for draw in scored_draws(density))

    trace(note, *(var.aval for var in (*rows.sampler.outputs, *rows.leaves)))
    return references == {Reference.VOLUME} and not has_constant_outputs(sampler)


def _weighed(key: Any, value: Any, is_kept: Any) -> list[Any]:
    return [value, *draw_p.bind(key, jnp.where(is_kept, 0.0, -jnp.inf), mark=WEIGHT, in_axes=())]


def accepted(derive: Derive, rows: Rows, may_be_empty: bool) -> tuple[Law, Callable[..., Any]]:
    """For rows of a value and whether it is kept: the law of a kept value, and its sampler.

    If nothing can be kept the law is NaN, unless it `may_be_empty` since it is then never drawn from.
    """
    value, joint, lanes = rows.sampler.outputs[0], rows.then(_weighed), rows.shape
    bounds, rank = Model.of_sampler(rows.sampler).ranges[value], value.aval.ndim - len(lanes)
    sample_of = lambda y: [y, jnp.zeros(lanes, joint.sampler.outputs[1].aval.dtype)]

    if not bounds.is_integer and not has_density(derive, joint, rows.sampler):
        reason = "a loop redraws a value that is neither a whole number nor free of atoms"
        raise Refusal(
            reason, remedy="Redraw the value before it is scaled or censored, and do that after the loop."
        )

    def given(kept: Any, logs: Any) -> Any:
        is_empty = kept == -jnp.inf
        return jnp.where(is_empty, -jnp.inf if may_be_empty else jnp.nan, logs - jnp.where(is_empty, 0, kept))

    def log_density(y: Any, *leaves: Any) -> Any:
        return given(odds_of(derive, rows, *leaves)[0], joint.log_density(derive, sample_of(y), leaves))

    def both(y: Any, *leaves: Any) -> Pair:
        y = jnp.broadcast_to(y, lanes)
        side = lambda _, x, is_kept, y: is_kept.astype(jnp.int32) + (is_kept & (x > y))
        logs = rows.then(side, Var(jax.typeof(y))).table(derive, [1, 2], *leaves, y)
        kept = log_sum(logs, -1)
        return from_smaller(*(jnp.where(jnp.isnan(y), y, given(kept, logs[..., i])) for i in (0, 1)))

    def sampler(key: Any, *leaves: Any) -> list[Any]:
        def again(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
            key, own = jax.random.split(state[0])
            y, is_kept = rows.sampler(own, *leaves)
            return key, jnp.where(state[2].reshape(lanes + (1,) * rank), state[1], y), state[2] | is_kept

        is_empty = odds_of(derive, rows, *leaves)[0] < -_NEVER if may_be_empty else False
        start = (
            key.ravel()[0],
            jnp.zeros(value.aval.shape, value.aval.dtype),
            jnp.zeros(lanes, bool) | is_empty,
        )
        return [lax.while_loop(lambda state: ~state[2].all(), again, start)[1]]

    support = Support(
        lambda y, *leaves: log_density(y, *leaves) == -jnp.inf,
        lambda y, *_: min(max(1 if bounds.is_integer else ODD_FRACTION, bounds.low), bounds.high),
        lambda *_: bounds,
        nearest_integer if bounds.is_integer else None,
        is_implicit=True,
    )
    tails = LogTails(lambda *xs: both(*xs)[0], lambda *xs: both(*xs)[1])
    law = Law(
        "accepted try",
        log_density,
        support,
        None,
        rank,
        takes_floats=False,
        log_tails=None if rank else tails,
        depth=1,
    )
    return law, sampler
