"""A gamma whose shape is a hidden count: a sum of gammas with a random number of terms."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.sums import terms
from ppl._src.density.model import Model
from ppl._src.density.trails import Trail, extensions
from ppl._src.ir.graph import evaluate
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.continuous import EXPONENTIAL, GAMMA
from ppl._src.laws.convolutions import COMPOUND_POISSON
from ppl._src.laws.discrete import GEOMETRIC, GEOMETRIC_OF_LOGS, POISSON
from ppl._src.laws.law import law_of, parameter_axes


def _keeps_the_count(model: Model, trail: Trail) -> bool:
    """Whether the steps' constants cancel, as in `(n - 1) + 1`. A `where` may mask it."""
    is_mask = lambda step, var: step.primitive.name == "select_n" and var is not step.invars[0]
    links = [(step, var) for step, var in trail.links() if not is_mask(step, var)]
    if len(links) < len(trail.steps) and trail.form.is_shifted:
        return False
    if not all(operand is var or model.graph.is_static(operand) for e, var in links for operand in e.invars):
        return False
    for count in (1, 2):
        x = np.full(trail.start.aval.shape, count, trail.start.aval.dtype)
        for step, var in links:
            (x,) = evaluate(
                step, [x if operand is var else model.graph.static(operand) for operand in step.invars]
            )
        if (np.asarray(x) != count).any():
            return False
    return True


def compounded(model: Model, count: JaxprEqn) -> Offer:
    """A geometric number of exponentials is an exponential. A Poisson number of gammas has Tweedie's law."""
    if not model.is_draw(count, POISSON, GEOMETRIC, GEOMETRIC_OF_LOGS):
        return None
    trail = extensions(model, terms.start(count), terms.affine(model, count))[-1]
    gamma = model.only_reader(trail.end, "draw")
    if not (gamma and model.is_draw(gamma, GAMMA) and model.in_same_plates(count, gamma)):
        return None
    (total,), edit, law = gamma.outvars, Edit(model, gamma), law_of(count)
    if total.aval.shape != trail.end.aval.shape or any(
        own != axis for axis, own in parameter_axes(gamma, 1).items()
    ):
        return None
    if law is POISSON and not (trail.form.is_shifted or trail.form.masks):
        parameters = [edit.parameter(count, 1), terms.factor_of(edit, trail.form, total.aval.dtype)]
        edit.define(total, edit.draw(COMPOUND_POISSON, [count, gamma], parameters, total.aval))
    elif law is not POISSON and _keeps_the_count(model, trail):
        chance = (lambda p: jnp.where((p > 0) & (p <= 1), p, jnp.nan)) if law is GEOMETRIC else jnp.exp
        rate, wait = (
            edit.call(chance, edit.parameter(count, 1)),
            edit.draw(EXPONENTIAL, [count, gamma], [], total.aval),
        )
        wait = edit.call(lambda x, rate: x / rate.astype(x.dtype), wait, rate)
        mask = terms.mask_of(edit, trail.form.masks)
        edit.define(total, edit.call(lambda passes, x: jnp.where(passes, x, 0), mask, wait) if mask else wait)
    else:
        return None
    return edit.done()
