"""Finds where a derivation stalled, and words the reason."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.masks import ALL
from ppl._src.errors import Cause, Refusal
from ppl._src.inversion.derivation import Derivation
from ppl._src.ir.source import location_of

CHOOSE_YOURSELF = "To choose one yourself, wrap the step in ppl.custom_inverse."
SUPPLY_YOURSELF = (
    "If you know the inverse, wrap the step in ppl.custom_inverse; if only that there is one, in"
    " ppl.invertible."
)

_LOSSY = {
    *("mod", "floor_divide", "trunc"),
    *("floor", "ceil", "round", "sign", "rem", "reduce_precision", "is_finite", "sort", "top_k", "and", "or"),
    *("eq", "ne", "lt", "le", "gt", "ge", "argmax", "argmin", "cummax", "cummin", "reduce_max", "reduce_min"),
}


class Stall(NamedTuple):
    equation: JaxprEqn | None
    cause: Cause
    refusal: Refusal


def name_of(equation: JaxprEqn) -> str:
    mark = equation.params.get("mark")
    return mark.name if mark else equation.primitive.name


def _cause(derivation: Derivation, equation: JaxprEqn) -> Cause:
    if all(derivation.cells[var].known is ALL for var in equation.invars) or derivation.layout(equation):
        return Cause.REDUNDANT
    if equation in derivation.declined:
        return Cause.UNSUPPORTED
    if equation.primitive.name in _LOSSY:
        return Cause.LOSSY
    if derivation.rule_for(equation) is None:
        return Cause.NO_RULE
    unknown = [var for var in equation.invars if derivation.cells[var].known is not ALL]
    return Cause.ENTANGLED if len(unknown) > 1 else Cause.REDUNDANT


def _refusal(derivation: Derivation, equation: JaxprEqn, cause: Cause) -> Refusal:
    if cause is Cause.UNSUPPORTED:
        return derivation.declined[equation]
    reason, remedy = {
        Cause.LOSSY: ("maps many inputs to one output", CHOOSE_YOURSELF),
        Cause.NO_RULE: ("has no inversion rule", SUPPLY_YOURSELF),
        Cause.REDUNDANT: (
            "gives outputs that are constant or follow from other outputs",
            "Return each quantity once.",
        ),
        Cause.ENTANGLED: ("combines several values of which none can be recovered first", SUPPLY_YOURSELF),
    }[cause]
    impossible = cause in (Cause.LOSSY, Cause.REDUNDANT)
    return Refusal(
        f"`{name_of(equation)}` {reason}",
        location_of(equation),
        remedy=remedy,
        impossible=impossible,
        cause=cause,
    )


def has_redundant_outputs(derivation: Derivation, outputs: Sequence[Var]) -> bool:
    """Whether some of the given outputs are constant, or follow from the others."""
    causes = (_cause(derivation, e) for e in derivation.cells.equations if derivation.unconsumed(e))
    repeats = any(derivation.program.outputs.count(var) > 1 and var.aval.size for var in outputs)
    return repeats or Cause.REDUNDANT in causes


def find_stall(
    derivation: Derivation,
    sources: frozenset[JaxprEqn] = frozenset(),
    outputs: Sequence[Var] | None = None,
    surplus_is_spare: bool = False,
) -> Stall | None:
    """The equation most to blame for outputs that were never consumed. `sources` may keep theirs."""
    stalled = [
        e for e in reversed(derivation.cells.equations) if e not in sources and derivation.unconsumed(e)
    ]
    if surplus_is_spare:
        stalled = [e for e in stalled if _cause(derivation, e) is not Cause.REDUNDANT]
    if stalled:
        equation = min(stalled, key=lambda candidate: _cause(derivation, candidate))
        cause = _cause(derivation, equation)
        return Stall(equation, cause, _refusal(derivation, equation, cause))
    outputs = () if surplus_is_spare else derivation.program.outputs if outputs is None else outputs
    for index, var in enumerate(outputs):
        if var.aval.size and (var in outputs[:index] or not derivation.given_count([var])):
            producer = derivation.graph.producer.get(var)
            refusal = Refusal(
                f"output {index} is a constant, an argument or a repeat of another output",
                location_of(producer) if producer else None,
                remedy="Return each quantity once.",
                impossible=True,
                cause=Cause.REDUNDANT,
            )
            return Stall(producer, Cause.REDUNDANT, refusal)
    return None
