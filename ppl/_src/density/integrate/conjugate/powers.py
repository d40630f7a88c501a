"""Variables that are a known factor times a power of a gamma draw of unit scale, or the log of that.

Setting the draw to one leaves the factor, so the program's own equations compute it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.model import Model
from ppl._src.density.trails import (
    Advance,
    Trail,
    arrivals_of,
    extensions,
    only_moves,
)
from ppl._src.laws.continuous import CHI_SQUARE, EXPONENTIAL, GAMMA, GUMBEL, LOG_GAMMA, UNIFORM
from ppl._src.laws.law import law_of


class Power(NamedTuple):
    """`factor * g**exponent`, or if `is_log`, `offset + exponent * log(g)`."""

    exponent: float = 1
    is_log: bool = False


# A draw as a function of g: its form, and its value at g = 1.
_GAMMAS = {
    GAMMA: (Power(), 1),
    EXPONENTIAL: (Power(), 1),
    CHI_SQUARE: (Power(), 2),
    LOG_GAMMA: (Power(1, True), 0),
    GUMBEL: (Power(-1, True), 0),
}
_EXPONENTS = {"neg": 1, "sqrt": 0.5, "rsqrt": -0.5, "square": 2, "mul": 1}


def number(model: Model, var: Var) -> float | None:
    """The value of a scalar that is known at trace time."""
    return model.value_of(var) if var.aval.size == 1 else None


def is_unit_uniform(model: Model, draw: JaxprEqn) -> bool:
    return model.is_draw(draw, UNIFORM) and [number(model, end) for end in draw.invars[1:]] == [0, 1]


def as_gamma(model: Model, draw: JaxprEqn) -> Trail | None:
    """The draw, if it is a gamma in some guise. The log of a uniform is minus an exponential."""
    if model.is_draw(draw, *_GAMMAS):
        return Trail(draw, draw.outvars[0], _GAMMAS[law_of(draw)][0])
    log = is_unit_uniform(model, draw) and model.only_reader(draw.outvars[0], "log")
    return Trail(draw, log.outvars[0], Power()) if log else None


def powers_of_gammas(model: Model) -> list[Trail]:
    """Every variable that is a power of a gamma, and that all of that gamma passes through."""
    starts = filter(None, (as_gamma(model, draw) for draw in model.draws()))
    return [trail for start in starts for trail in extensions(model, start, powers(model))]


def concentration(edit: Edit, trail: Trail) -> Var:
    """The gamma's shape parameter: a scalar, or an array of the draw's shape."""
    law, dtype = law_of(trail.draw), trail.start.aval.dtype
    if law not in (GAMMA, LOG_GAMMA, CHI_SQUARE):
        return edit.call(lambda: jnp.ones((), dtype))
    return edit.call(lambda a: (a / 2 if law is CHI_SQUARE else a).astype(dtype), edit.aligned(trail.draw, 1))


def set_to_one(edit: Edit, trail: Trail) -> None:
    law = law_of(trail.draw)
    edit.fill(trail.start, _GAMMAS[law][1] if law in _GAMMAS else -1)


def raised(model: Model, equation: JaxprEqn, position: int, form: Power) -> Power | None:
    """An `Advance` for powers."""
    if only_moves(equation, position):
        return form
    name = equation.primitive.name
    by: float | None
    if name == ("exp" if form.is_log else "log"):
        return form._replace(is_log=not form.is_log)
    if form.is_log:
        by = {"add": 1, "sub": -1 if position else 1, "neg": -1}.get(name)
        if name == "mul" or (name == "div" and position == 0):
            by = number(model, equation.invars[1 - position])
            by = 1 / by if by and name == "div" else by
    elif name == "div":
        by = -1 if position else 1
    elif name == "pow" and position == 0:
        by = number(model, equation.invars[1])
    else:
        by = equation.params["y"] if name == "integer_pow" else _EXPONENTS.get(name)
    return form._replace(exponent=form.exponent * by) if by else None


def powers(model: Model) -> Advance:
    return functools.partial(raised, model)


def meetings(
    model: Model, hidden: Trail, others: Callable[[], Sequence[Trail]], fits: Callable[[Power, Any], bool]
) -> list[tuple[Trail, Trail]]:
    """Pairs of the gamma's trail and one of `others()` that end in one product, if nothing else reads it.

    `fits` judges the forms of the two.
    """
    by_end = functools.cache(lambda: {t.end: t for t in others() if t.steps and t.draw is not hidden.draw})

    def met(trail: Trail, reader: JaxprEqn) -> tuple[Trail, Trail] | None:
        other = (
            by_end().get(reader.outvars[0]) if len(model.varying.intersection(reader.invars)) > 1 else None
        )
        form = other and raised(model, reader, reader.invars.index(trail.end), trail.form)
        return (trail.then(reader, form), other) if other and form and fits(form, other.form) else None

    arrivals = arrivals_of(model, hidden, powers(model), lambda *at: met(*at) is not None)
    pairs = [pair for arrival in arrivals if (pair := met(*arrival))]
    return pairs if model.in_same_plates(hidden.draw, *(other.draw for _, other in pairs)) else []
