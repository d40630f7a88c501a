"""Chooses what takes the place of a `while` loop that stops on its own draws."""

from __future__ import annotations

from collections.abc import Callable

from jax.extend.core import JaxprEqn

from ppl._src.density.diagnosis import is_inside_a_sampler
from ppl._src.density.model import Model
from ppl._src.density.refusals import endless_loop
from ppl._src.density.rows import Derive
from ppl._src.density.stopping import bounded, chains, descents, hazards, passage, repeats, tries
from ppl._src.density.stopping.counts import Outcome
from ppl._src.density.stopping.view import Stopping
from ppl._src.errors import Cause, Refusal
from ppl._src.ir.rewriting import Offer
from ppl._src.ir.source import location_of

_NO_CLOSED_FORM = (Cause.HIDDEN_DRAW, Cause.ENTANGLED, Cause.LOSSY, Cause.NO_CDF)


_RULES = repeats.repeated, tries.redrawn, passage.passed, descents.died_out, hazards.outlived, chains.absorbed


def stopped(derive: Derive, lift: Callable[[Model], Model], model: Model, equation: JaxprEqn) -> Offer:
    """The loop draws for itself, or else reads draws that were made for it alone."""
    takes_keys = model.takes_keys(equation)
    reads_noise = any(
        model.graph.maker(var, ["draw"]) and model.only_reader(var) and var.aval.ndim
        for var in equation.invars
    )
    if not (takes_keys or reads_noise) or is_inside_a_sampler(equation):
        return None
    loop, refusal = Stopping(model, equation), endless_loop(equation)
    for rule in _RULES if takes_keys and loop.is_random else ():
        try:
            outcome = Outcome(loop, lift(Model(loop.step)))
            if rule(derive, outcome):
                return outcome.done()
        except Refusal as stall:
            refusal = refusal if stall.cause in _NO_CLOSED_FORM else stall
    if loop.bound is not None:
        return bounded.as_scan(loop)
    refusal.locations = list(dict.fromkeys(filter(None, [location_of(equation), *refusal.locations])))
    return refusal
