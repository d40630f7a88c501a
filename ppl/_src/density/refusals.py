"""The one wording of each cause for which a density is refused, in the user's terms."""

from __future__ import annotations

from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from ppl._src.errors import SAMPLE_IT, Cause, Location, Refusal
from ppl._src.ir.source import location_of
from ppl._src.laws.law import law_of

_BOUND_IT = "Give each hidden count an upper limit, as in `jnp.minimum(count, 90)`, so that it is summed out."
# What users call the steps that JAX names otherwise.
_OPERATIONS = {
    **{
        "select_n": "where",
        "reduce_sum": "sum",
        "reduce_prod": "prod",
        "reduce_max": "max",
        "reduce_min": "min",
    },
    **{"reduce_or": "any", "reduce_and": "all", "convert_element_type": "astype", "dot_general": "@"},
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
    **{"eq": "==", "ne": "!=", "gather": "x[i]", "dynamic_slice": "x[i]", "scatter": "x.at[i].set"},
}


def operation_of(step: JaxprEqn) -> str:
    mark = step.params.get("mark")
    return f"`{mark.name if mark else _OPERATIONS.get(step.primitive.name, step.primitive.name)}`"


def hidden_draw(at: JaxprEqn, hidden: Sequence[JaxprEqn]) -> Refusal:
    """A draw's law depends on these."""
    names = _named(hidden)
    are_counts = bool(hidden) and all(law_of(draw).gives_labels for draw in hidden)
    return Refusal(
        f"a draw depends on an earlier one{names} that the sample does not"
        " reveal, and no closed form is known for the two together",
        location_of(at),
        *map(location_of, hidden[:3]),
        remedy=_BOUND_IT if are_counts else SAMPLE_IT,
        cause=Cause.HIDDEN_DRAW,
    )


def entangled(at: JaxprEqn, hidden: Sequence[JaxprEqn]) -> Refusal:
    """The step makes fewer numbers of these draws than they hold."""
    names = _named(hidden)
    are_counts = len(hidden) > 1 and any(law_of(draw).gives_labels for draw in hidden)
    return Refusal(
        f"{operation_of(at)} combines draws{names} that cannot be told apart"
        " afterwards, and no closed form is known for its result",
        location_of(at),
        *map(location_of, hidden[:3]),
        remedy=_BOUND_IT if are_counts else "Return what it combines, in place of its result.",
        cause=Cause.ENTANGLED,
    )


def lossy(at: JaxprEqn) -> Refusal:
    return Refusal(
        f"{operation_of(at)} loses information about a value, and the law of what is left is not known",
        location_of(at),
        remedy="Return the value before this step instead.",
        cause=Cause.LOSSY,
    )


def redundant(where: Location | None, impossible: bool) -> Refusal:
    return Refusal(
        "some outputs follow from continuous ones, or none depends on the key",
        where,
        remedy="Return each drawn quantity once: drop the dependent outputs, as `y[..., :-1]` does for a"
        " simplex, and compute them from the sample.",
        impossible=impossible,
        cause=Cause.REDUNDANT,
    )


def no_cdf(where: Location | None = None, step: JaxprEqn | None = None) -> Refusal:
    """With a `step`, the fault is that it is not known to be monotone."""
    why = f"{operation_of(step)} is not known to be monotone here" if step else "none is known for this value"
    return Refusal(
        f"censoring, rounding and tails need a distribution function, and {why}",
        where,
        remedy="If it is, wrap the map in `ppl.monotone`."
        if step
        else "Score the value as it is before that.",
        cause=Cause.NO_CDF,
    )


def endless_loop(loop: JaxprEqn) -> Refusal:
    return Refusal(
        "`while_loop` stops on its own draws, and no closed form is known for where it ends",
        location_of(loop),
        remedy="Give it a greatest number of steps, and return a buffer that holds each step's value.",
        cause=Cause.ENDLESS_LOOP,
    )


def _named(draws: Sequence[JaxprEqn]) -> str:
    """The names of derived laws would mean nothing to the user."""
    names = dict.fromkeys(f"`{law_of(draw).name}`" for draw in draws if not law_of(draw).depth)
    return f" ({', '.join(names)})" if names else ""
