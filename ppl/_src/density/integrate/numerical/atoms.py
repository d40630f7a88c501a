"""A hidden real number must not move an atom: the mass would smear into a density that no node could see."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.masks import NONE
from ppl._src.density.integrate.discrete.hidden import HOLDER
from ppl._src.density.integrate.discrete.marginal import Marginal
from ppl._src.density.inverted import Density
from ppl._src.errors import Location, Refusal
from ppl._src.ir.graph import Graph
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import Kind, is_float, traits_of
from ppl._src.ir.program import Circuit
from ppl._src.ir.source import location_of
from ppl._src.laws.law import Law, law_of

_FLAT = ("floor", "ceil", "round", "trunc", "sign", "draw")


def _has_slope(step: JaxprEqn) -> bool:
    return step.primitive.name not in _FLAT and any(is_float(var.aval) for var in step.outvars)


def moving_with(circuit: Circuit, roots: Iterable[Var]) -> set[Var]:
    """The roots, and what has a slope in them."""
    return circuit.descendants(roots, _has_slope)


def sliding_atom(where: Location | None) -> Refusal:
    return Refusal("a hidden draw moves a value that has no continuous noise of its own", where)


def recovered(density: Density | Marginal, is_wanted: Callable[[Law], bool]) -> list[Any]:
    """The values that the sample gives to the draws of some laws."""
    density = density if isinstance(density, Density) else density.at_first_labels()
    cells = (density.derivation.cells[draw.outvars[0]] for draw in density.draws if is_wanted(law_of(draw)))
    return [cell.value for cell in cells if cell.given is not NONE]


def _keeps_atoms(law: Law, step: JaxprEqn) -> bool:
    """Whether the step only moves elements about, or scales an atom at zero."""
    is_scaling = law.atom_bounds.within(0, 0) and step.primitive.name in ("mul", "div")
    return is_scaling or traits_of(step).kind not in (Kind.ELEMENTWISE, Kind.MIXING, Kind.REDUCING)


def require_still_atoms(density: Density | Marginal, hidden: Sequence[Var]) -> None:
    """Refuses an output that the hidden reals move, unless it has noise with a density."""
    circuit = density.program if isinstance(density, Density) else density.hidden.circuit
    moving, graph = moving_with(circuit, hidden), Graph(circuit)
    draws = [e for e in circuit.equations if e.primitive is draw_p and law_of(e) is not HOLDER]
    noisy = moving_with(circuit, (draw.outvars[0] for draw in draws if not law_of(draw).discrete))
    checked = density.checked if isinstance(density, Density) else None
    for index, var in enumerate(circuit.outputs):
        if var in moving and (var not in noisy or (checked and checked[index] is not NONE)):
            raise sliding_atom(location_of(graph.producer[var]) if var in graph.producer else None)
    for draw in (draw for draw in draws if law_of(draw).atoms):
        still = circuit.descendants(draw.outvars, functools.partial(_keeps_atoms, law_of(draw)))
        after = moving_with(circuit, draw.outvars)
        if any(var in moving and var in after and var not in still for var in circuit.outputs):
            raise sliding_atom(location_of(draw))
