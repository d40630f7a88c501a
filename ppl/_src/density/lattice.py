"""Whether a sample lies on the atoms that a program makes of its discrete draws.

`0.1 * 3 / 0.1` is not 3, so a recovered count is rounded, the program is run forward on it, and the
result is compared with the sample. The tolerance follows the size of what was added on the way,
as each later step magnifies it.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.cancellation import SIZES, size_after, summands_of
from ppl._src.density.model import is_computed
from ppl._src.inversion.derivation import Derivation
from ppl._src.inversion.rules.elementwise import formulas_for
from ppl._src.ir.compat import vary_like
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import is_float
from ppl._src.ir.program import Circuit, bind
from ppl._src.laws.law import ULPS, law_of


def made_of_atoms(program: Circuit, draws: Sequence[JaxprEqn]) -> set[Var]:
    """The discrete draws, and what is computed from them other than by drawing again."""
    found = [draw.outvars[0] for draw in draws if law_of(draw).discrete]
    return program.descendants(found, is_computed) if found else set()


def made_of_atoms_alone(program: Circuit, draws: Sequence[JaxprEqn]) -> frozenset[Var]:
    atoms, others = made_of_atoms(program, draws), [d.outvars[0] for d in draws if not law_of(d).discrete]
    return frozenset(atoms and atoms - program.descendants(others, is_computed))


def misses(
    derivation: Derivation, downstream: Container[Var], sample: Sequence[Any], eps: float
) -> list[Any]:
    """For each output, the elements that are not reproduced when the `downstream` variables are computed."""
    program = derivation.program
    values: dict[Var, Any] = {}
    sizes: dict[Var, Any] = {}

    def value_of(var: Var) -> Any:
        value = values.get(var, program.constants.get(var, derivation.cells[var].value))
        return vary_like(
            jnp.ones(var.aval.shape, var.aval.dtype) if value is None else jnp.asarray(value), var.aval
        )

    size_of = lambda var: sizes[var] if var in sizes else jnp.abs(value_of(var))
    is_known = lambda step: all(derivation.cells[var].top() for var in step.invars)
    for equation in program.equations:
        if equation.primitive is draw_p or equation.outvars[0] not in downstream:
            continue
        values.update(zip(equation.outvars, bind(equation, [value_of(var) for var in equation.invars])))
        name, result = equation.primitive.name, equation.outvars[0]
        if not is_float(result.aval):
            continue
        for var in (var for var in equation.invars if var not in downstream and var not in sizes):
            if summands := summands_of(derivation.graph, var, is_known):
                sizes[var] = summands.size(*map(value_of, summands.leaves))
        if name == "name":
            sizes[result] = size_after(equation, value_of, sizes)
        elif name == "cumsum" or derivation.layout(equation):
            sizes[result] = bind(
                equation, [(size_of if is_float(v.aval) else value_of)(v) for v in equation.invars]
            )[0]
        elif name in SIZES or formulas_for(equation):
            sizes[result] = size_after(equation, value_of, sizes)

    def missed(var: Var, y: Any) -> Any:
        if not is_float(var.aval):
            return value_of(var) != y
        tolerance = ULPS * max(eps, float(jnp.finfo(var.aval.dtype).eps)) * size_of(var)
        return (value_of(var) != y) & ~(jnp.abs(value_of(var) - y) < tolerance)

    return [missed(var, y) if var in downstream else False for var, y in zip(program.outputs, sample)]
