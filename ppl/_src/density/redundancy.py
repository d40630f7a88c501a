"""Output elements that add nothing: constants, and values that follow from discrete draws.

Inversion need not use them up. Each step back is a sound deduction, so the sample fixes the draws that were
recovered; and running forward from those shows whether they give the whole sample. Every other element must
have reached a continuous draw of its own, or there would be no Jacobian.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import masks
from ppl._src.analysis.masks import NONE, Mask
from ppl._src.analysis.reach import reached
from ppl._src.density import lattice
from ppl._src.inversion.derivation import Derivation
from ppl._src.ir.graph import Graph
from ppl._src.ir.markers import draw_p
from ppl._src.ir.program import Circuit
from ppl._src.laws.law import law_of


def following_from(circuit: Circuit, graph: Graph, drawn: Mapping[Var, Mask]) -> list[Mask]:
    """For each output, the elements that can be computed from these elements of the draws."""
    known = reached((e for e in circuit.equations if e.outvars[0] not in drawn), graph, dict(drawn))
    return [known.get(var, masks.ALL) for var in circuit.outputs]


def has_constant_outputs(circuit: Circuit) -> bool:
    drawn = {e.outvars[0]: NONE for e in circuit.equations if e.primitive is draw_p}
    return any(mask is not NONE for mask in following_from(circuit, Graph(circuit), drawn))


def checked_outputs(derivation: Derivation, draws: Sequence[JaxprEqn]) -> list[Mask] | None:
    """For a stalled derivation: the elements to check by a forward run, if that accounts for the sample.

    A whole number may also follow from a draw that has atoms, as a censoring flag does.
    """
    program, laws = derivation.program, {draw.outvars[0]: law_of(draw) for draw in draws}
    if not derivation.given_count(list(laws)):
        return None

    def following(with_atoms: bool) -> list[Mask]:
        counts = lambda law: law.discrete or (with_atoms and law.atoms)
        drawn = {var: derivation.cells[var].given if counts(law) else NONE for var, law in laws.items()}
        return following_from(program, Graph(program), drawn | dict.fromkeys(program.inputs, NONE))

    checked = following(False)
    if any(law.atoms for law in laws.values()):
        is_integer = (derivation.ranges[var].is_integer for var in program.outputs)
        checked = [pair[choice] for choice, *pair in zip(is_integer, checked, following(True))]
    rest = sum(
        var.aval.size - masks.count(mask, var.aval.shape) for var, mask in zip(program.outputs, checked)
    )
    return checked if rest == derivation.given_count([v for v in laws if not laws[v].discrete]) else None


def verdicts(derivation: Derivation, checked: Sequence[Mask], sample: Sequence[Any], eps: float) -> list[Any]:
    """For each output, a term that is -inf where a checked element is not what the draws give."""
    program = derivation.program
    wanted = [var for var, mask in zip(program.outputs, checked) if mask is not NONE]
    drawn = {e.outvars[0] for e in program.equations if e.primitive is draw_p}
    again = {*wanted, *(var for step in Graph(program).ancestry(wanted, drawn) for var in step.outvars)}
    verdict = lambda y, is_off: jnp.where(jnp.isnan(y), jnp.nan, jnp.where(is_off, -jnp.inf, 0.0))
    return [
        masks.select(mask, verdict(y, is_off), 0.0)
        for mask, y, is_off in zip(checked, sample, lattice.misses(derivation, again, sample, eps))
    ]
