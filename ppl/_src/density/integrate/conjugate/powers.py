"""Variables that are a known factor times a power of a gamma draw of unit scale, or the log of that.

Setting the draw to one leaves the factor, so the program's own equations compute it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.conjugate.trails import Advance, Readers, Trail, only_moves
from ppl._src.laws.continuous import CHI_SQUARE, EXPONENTIAL, GAMMA, GUMBEL, LOG_GAMMA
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


def gammas(readers: Readers) -> Iterator[Trail]:
    """Every draw that is a gamma in some guise. The log of a uniform is minus an exponential."""
    for draw in readers.draws(*_GAMMAS):
        yield Trail(draw, draw.outvars[0], _GAMMAS[law_of(draw)][0])
    for draw in readers.unit_uniforms():
        if (log := readers.sole(draw.outvars[0])) and log.primitive.name == "log":
            yield Trail(draw, log.outvars[0], Power())


def concentration(edit: Edit, trail: Trail) -> Var:
    """The gamma's shape parameter: a scalar, or an array of the draw's shape."""
    law, dtype = law_of(trail.draw), trail.start.aval.dtype
    if law not in (GAMMA, LOG_GAMMA, CHI_SQUARE):
        return edit.call(lambda: jnp.ones((), dtype))
    return edit.call(lambda a: (a / 2 if law is CHI_SQUARE else a).astype(dtype), edit.aligned(trail.draw, 1))


def set_to_one(edit: Edit, trail: Trail) -> None:
    law = law_of(trail.draw)
    edit.fill(trail.start, _GAMMAS[law][1] if law in _GAMMAS else -1)


def raised(readers: Readers, equation: JaxprEqn, position: int, form: Power) -> Power | None:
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
            by = readers.number(equation.invars[1 - position])
            by = 1 / by if by and name == "div" else by
    elif name == "div":
        by = -1 if position else 1
    elif name == "pow" and position == 0:
        by = readers.number(equation.invars[1])
    else:
        by = equation.params["y"] if name == "integer_pow" else _EXPONENTS.get(name)
    return form._replace(exponent=form.exponent * by) if by else None


def powers(readers: Readers) -> Advance:
    return functools.partial(raised, readers)


def meetings(
    readers: Readers, hidden: Trail, others: Sequence[Trail], fits: Callable[[Power, Any], bool]
) -> list[tuple[Trail, Trail]]:
    """Pairs of the gamma's trail and one of `others` that end in one product, if nothing else reads it.

    `fits` judges the forms of the two.
    """
    by_end = {other.end: other for other in others if other.steps and other.draw is not hidden.draw}

    def met(trail: Trail, reader: JaxprEqn) -> tuple[Trail, Trail] | None:
        other = by_end.get(reader.outvars[0])
        form = other and raised(readers, reader, reader.invars.index(trail.end), trail.form)
        return (trail.then(reader, form), other) if other and form and fits(form, other.form) else None

    arrivals = readers.arrivals(hidden, powers(readers), lambda *at: met(*at) is not None)
    pairs = [pair for arrival in arrivals if (pair := met(*arrival))]
    return pairs if readers.in_same_plates(hidden.draw, *(other.draw for _, other in pairs)) else []
