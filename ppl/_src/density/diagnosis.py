"""Checks that a derivation accounts for the whole sample, and words the reason if it does not."""

from __future__ import annotations

import os
from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Var

from ppl._src import samplers
from ppl._src.analysis import masks
from ppl._src.analysis.masks import ALL, NONE, Mask
from ppl._src.density import refusals
from ppl._src.density.draws import whole_events
from ppl._src.density.redundancy import checked_outputs, following_from
from ppl._src.errors import WRAP_OBJECT, Cause, Refusal
from ppl._src.inversion.derivation import Derivation
from ppl._src.inversion.diagnosis import CHOOSE_YOURSELF, Stall, find_stall
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import READING, REDUCING, WRITING, indices_of, is_key
from ppl._src.ir.source import JAX_FOLDER, frames, is_inside_an_object, location_of
from ppl._src.laws.law import Reference, law_of

_SAMPLER_FOLDERS = (os.path.join(JAX_FOLDER, "_src", "random"), os.path.dirname(samplers.__file__))


def checked_or_refused(derivation: Derivation, draws: Sequence[JaxprEqn]) -> list[Mask] | None:
    """None if every output element has reached a draw; else those that a forward run must check."""
    outputs = sum(var.aval.size for var in derivation.program.outputs)
    if derivation.given_count([draw.outvars[0] for draw in draws]) == outputs:
        return None
    if checked := checked_outputs(derivation, draws):
        return checked
    stall = find_stall(derivation, frozenset(draws))
    assert stall is not None
    raise _reworded(derivation, draws, stall)


def require_scorable(derivation: Derivation, draws: Sequence[JaxprEqn]) -> None:
    for draw in draws:
        y, law = derivation.cells[draw.outvars[0]], law_of(draw)
        if law.holds_a_flag and y.given is not ALL:
            reason = "a flag is returned for elements of a censored value that are not"
            raise Refusal(reason, location_of(draw), remedy="Return the same elements of both.")
        if y.given is NONE:
            continue
        if law.refusal:
            raise law.refusal
        if unknown := [var for var in draw.invars[1:] if not derivation.cells[var].top()]:
            raise hidden_from(derivation, draws, draw, unknown)
        if masks.without(y.given, whole_events(y.given, law)) is not NONE:
            reason = (
                f"the elements of a `{law.name}` draw are not independent, and only some of them are returned"
            )
            raise Refusal(reason, location_of(draw), remedy="Return all of them.")
        if law.atoms and not y.only_moved:
            reason = "a value has atoms, and later steps mix its elements or read them twice"
            raise Refusal(reason, location_of(draw), remedy="Return it as it is, or after elementwise steps.")
        if law.support.manifold and not law.discrete and not y.only_moved:
            reason = f"a `{law.name}` draw has a density only in its own convention, which no map of it keeps"
            remedy = f"Return the draw as it is, or rearranged. {law.support.remedy}"
            raise Refusal(reason, location_of(draw), remedy=remedy)


def _reworded(derivation: Derivation, draws: Sequence[JaxprEqn], stall: Stall) -> Refusal:
    """A map with no inverse may well leave a density, or a mass function."""
    refusal, equation = stall.refusal, stall.equation
    if equation is None:
        return refusals.redundant(None, _has_too_few_draws(derivation, draws))
    if found := _unrecognised(derivation, equation.outvars):
        return found
    name, hidden = equation.primitive.name, _hidden_behind(derivation, draws, equation.invars)
    steering = (
        equation.invars[:1]
        if name == "select_n"
        else indices_of(equation)
        if name in READING | WRITING
        else []
    )
    adds_up = (
        name in REDUCING and name not in ("reduce_max", "reduce_min") and stall.cause is Cause.UNSUPPORTED
    )
    is_thin = stall.cause is not Cause.LOSSY and _has_too_few_draws(derivation, draws)
    if stall.cause is Cause.REDUNDANT or (is_thin and refusal.remedy != CHOOSE_YOURSELF):
        refusal = refusals.redundant(location_of(equation), is_thin)
    elif (stall.cause is Cause.ENTANGLED and len(hidden) > 1) or (adds_up and hidden):
        refusal = refusals.entangled(equation, hidden)
    elif (
        stall.cause is Cause.LOSSY
        or refusal.remedy == CHOOSE_YOURSELF
        or _hidden_behind(derivation, draws, steering)
    ):
        refusal = refusals.lossy(equation)
    refusal.impossible &= stall.cause is Cause.REDUNDANT
    if is_inside_an_object(equation):
        refusal.remedy = WRAP_OBJECT
    return refusal


def _has_too_few_draws(derivation: Derivation, draws: Sequence[JaxprEqn]) -> bool:
    """Whether the sample is sure to lie on a set of no volume, and to have no atoms."""
    if not draws or any(law_of(draw).reference is not Reference.VOLUME for draw in draws):
        return False
    outputs = [var for var in derivation.program.outputs if not derivation.ranges[var].is_integer]
    checked = following_from(derivation.program, derivation.graph, {draw.outvars[0]: NONE for draw in draws})
    free = sum(
        v.aval.size - masks.count(mask, v.aval.shape)
        for v, mask in zip(derivation.program.outputs, checked)
        if v in outputs
    )
    return free > sum(draw.outvars[0].aval.size for draw in draws)


def _hidden_behind(
    derivation: Derivation, draws: Sequence[JaxprEqn], variables: Sequence[Var]
) -> list[JaxprEqn]:
    behind = set(derivation.unknown_ancestry(variables))
    return [draw for draw in draws if draw in behind]


def hidden_from(
    derivation: Derivation, draws: Sequence[JaxprEqn], draw: JaxprEqn, unknown: Sequence[Var]
) -> Refusal:
    """Why these parameters of a draw are not known."""
    if found := _unrecognised(derivation, unknown, made_there=False):
        return found
    if not (hidden := _hidden_behind(derivation, draws, unknown)):
        return Refusal(
            "a draw's parameter depends on the key by some way other than a draw", location_of(draw)
        )
    refusal = refusals.hidden_draw(draw, hidden)
    refusal.remedy = WRAP_OBJECT if is_inside_an_object(draw) else refusal.remedy
    return refusal


def is_inside_a_sampler(equation: JaxprEqn) -> bool:
    """Whether the step is a library's own, in a sampler that has no known law."""
    return is_inside_an_object(equation) or any(
        frame.file.startswith(_SAMPLER_FOLDERS) for frame in frames(equation)
    )


def _unrecognised(derivation: Derivation, targets: Sequence[Var], made_there: bool = True) -> Refusal | None:
    """Blames a sampler without a law that the variables come from, or with `made_there` lie within."""
    known = {var for var, cell in derivation.cells.cells.items() if cell.top()}.difference(targets)
    ancestry = derivation.graph.ancestry(targets, known)
    makes_numbers = lambda e: (
        e.primitive is not draw_p and not is_key(e.outvars[0].aval) and e.primitive.name != "random_unwrap"
    )
    users = [e for e in ancestry if any(is_key(var.aval) for var in e.invars) and makes_numbers(e)]
    for equation in [*users, *(e for e in ancestry[-1:] if made_there and e.primitive is not draw_p)]:
        if is_inside_an_object(equation) and equation in users:
            return Refusal(
                "a distribution object's `sample` method hides its law",
                location_of(equation),
                remedy=WRAP_OBJECT,
            )
        inside = [frame for frame in frames(equation) if frame.file.startswith(_SAMPLER_FOLDERS)]
        if inside:
            package = "jax" if inside[-1].file.startswith(JAX_FOLDER) else "ppl"
            return Refusal(
                f"`{package}.random.{inside[-1].function}` has no known law as it is called here",
                location_of(equation),
                remedy="Use its exact method and a key for each mapped call, or a distribution object.",
                cause=Cause.UNKNOWN_SAMPLER,
            )
        if equation in users:
            return Refusal(
                f"`{equation.primitive.name}` takes a key, and is not a known sampler", location_of(equation)
            )
    return None
