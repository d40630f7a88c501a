"""The greatest or least of a number of fresh values, where that number is given or is a hidden Poisson count.

All of them fall short of y with the chance G(F(y)), where G is the number's generating function.
"""

from __future__ import annotations

import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax, random
from jax.extend.core import Var

from ppl._src.analysis.intervals import Interval
from ppl._src.density.model import Model
from ppl._src.density.rows import Derive
from ppl._src.density.stopping.accepted import has_density, odds_of
from ppl._src.density.stopping.counts import Outcome
from ppl._src.ir.program import Program
from ppl._src.laws.discrete import POISSON
from ppl._src.laws.law import ODD_FRACTION, Atom, Law, LogTails, Support, safe_log, weighted
from ppl._src.laws.logspace import Pair, either
from ppl._src.normalise.accumulators import OPERATIONS
from ppl._src.special.logarithms import from_one_tail


def record(derive: Derive, outcome: Outcome, index: int, steps: Var) -> bool:
    """Sets that state, if the pipeline has a density for each of its values."""
    loop, model = outcome.loop, outcome.loop.model
    name, increment = cast(tuple[str, Program], loop.increment(index))
    rows, aval, none = loop.rows(increment), loop.states[index].aval, OPERATIONS[name].neutral
    bounds = Model(increment).ranges[increment.outputs[0]]
    if aval.shape != loop.lanes or bounds.is_integer or not has_density(derive, rows, rows.sampler):
        return False
    count = model.graph.maker(steps, ["draw"], ())
    readers = (e for var in model.downstream([steps], model.is_copy) for e in model.readers[var])
    is_hidden = bool(count and model.is_draw(count, POISSON) and loop.wanted == [index])
    is_hidden = is_hidden and all(e and (e is loop.equation or model.is_copy(e)) for e in readers)
    is_hidden = is_hidden and set(rows.leaves).isdisjoint(model.downstream([steps])) and not loop.lanes

    def generated(y: Any, size: Any, *leaves: Any) -> Pair:
        """The logs of G and of its slope, at the chance that one value falls short of y."""
        is_far, size = jnp.isinf(y), size.astype(aval.dtype)
        at = jnp.broadcast_to(jnp.where(is_far, 0, y), aval.shape).astype(aval.dtype)
        test = rows.then(lambda _, x, y: x <= y if name == "max" else x >= y, Var(jax.typeof(at)))
        sure = jnp.where(y == none, -jnp.inf, 0.0), jnp.where(y == none, 0.0, -jnp.inf)
        short, past = either(is_far, sure, odds_of(derive, test, *leaves, at))
        if is_hidden:
            return -size * jnp.exp(past), safe_log(size) - size * jnp.exp(past)
        return weighted(size, short), safe_log(size) + weighted(jnp.maximum(size - 1, 0), short)

    def log_density(y: Any, size: Any, *leaves: Any) -> Any:
        whole, slope = generated(y, size, *leaves)
        return jnp.where(y == none, whole, slope + rows.log_density(derive, [y], leaves))

    def tails(y: Any, is_strict: bool, *parameters: Any) -> Pair:
        all_short = generated(y, *parameters)[0]
        is_passed = (y == none) & (is_strict == (name == "max"))
        return from_one_tail(jnp.where(is_passed, -jnp.inf, all_short), name == "max")

    def sampler(key: Any, size: Any, *leaves: Any) -> Any:
        one, other = random.split(key)
        n = random.poisson(one, size) if is_hidden else size

        def step(i: Any, best: Any) -> Any:
            (x,) = rows.sampler(random.fold_in(other, i), *leaves)
            return jnp.where(i < n, OPERATIONS[name].joined(best, x), best)

        return lax.fori_loop(0, n.max().astype(int), step, jnp.full(aval.shape, none, aval.dtype))

    side = lambda place, y, *parameters: tails(y, False, *parameters)[place]
    law = Law(
        f"{'greatest' if name == 'max' else 'least'} of a number of values",
        log_density,
        Support(
            lambda y, *p: log_density(y, *p) == -jnp.inf,
            lambda y, *p: min(max(ODD_FRACTION, bounds.low + ODD_FRACTION), bounds.high),
            lambda *p: Interval(min(bounds.low, none), max(bounds.high, none)),
            is_implicit=True,
        ),
        lambda size, *leaves: size < 0,
        takes_floats=False,
        log_tails=LogTails(functools.partial(side, 0), functools.partial(side, 1), both=tails),
        atoms=lambda y, *p: [Atom(jnp.full_like(y, none), 0.0, True)],
        atom_bounds=Interval(none, none),
        depth=1,
    )
    if count and is_hidden:
        steps, outcome.keys = count.invars[1], [*outcome.keys, count.invars[0]]
    best = outcome.draw(law, [steps, *rows.leaves], aval, sampler)
    outcome.values[index] = outcome.call(OPERATIONS[name].joined, loop.firsts[index], best)
    return True
