"""A sum of independent normal draws is one normal draw:  m + sum(c[i] z[i]) = m + sqrt(sum(c[i]^2)) z.

This holds element by element, if nothing else reads the draws and no two elements share one. It needs no
sample, so the result can be censored or rounded like any other normal draw.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.plates import Plates
from ppl._src.density.integrate.gaussian.affine import SUMS, is_affine
from ppl._src.density.integrate.gaussian.integral import is_within_one_plate, replacements
from ppl._src.density.integrate.gaussian.opening import is_normal
from ppl._src.density.integrate.gaussian.regions import AffineRegion
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.primitives import IDENTITIES, is_key
from ppl._src.ir.program import Program
from ppl._src.laws.derived import redefined

_MERGING = {*SUMS, "reduce_sum", "dot_general"}
_PASSED = {
    *(*_MERGING, *IDENTITIES, "neg", "mul", "div", "convert_element_type"),
    *("slice", "squeeze", "reshape", "transpose", "broadcast_in_dim"),
}


def merged(program: Program) -> Program:
    """The program with each such sum as `mean + sd * z`; the same object if it has none."""
    keyed = program.descendants(var for var in program.inputs if is_key(var.aval))
    normals = {e for e in program.equations if is_normal(e) and e.invars[0] in keyed}
    if not normals:
        return program
    graph, plates, builder, readers = Graph(program), Plates(program), Builder(), program.readers()
    values: dict[Var, Var] = {}
    settled: set[JaxprEqn] = set()
    for end in reversed(program.equations):
        if end.primitive.name not in _MERGING or end in settled:
            continue
        behind = _read_only_by(end, graph, readers, normals)
        if sum(e.outvars[0].aval.size for e in behind if e in normals) <= end.outvars[0].aval.size:
            continue
        if region := _sum_ending_at(behind, graph, normals):
            keys = [draw.invars[0] for draw in region.draws]
            if is_within_one_plate(plates, region, keys):
                found = replacements(builder, graph, region, keys, elementwise_only=True)
                values |= found
                settled.update(region.equations if found else ())
    if not values:
        return program
    return redefined(program, builder, values, graph.producer[next(iter(values))].source_info)


def _read_only_by(
    end: JaxprEqn,
    graph: Graph,
    readers: Mapping[Var, Sequence[JaxprEqn | None]],
    normals: Container[JaxprEqn],
) -> list[JaxprEqn]:
    """In order, the draws and steps that lead to nothing but `end`, and are not broadcast on the way."""
    found = [end]
    waiting: dict[Var, int] = {}
    for equation in found:
        for var in () if equation in normals else equation.invars:
            maker = graph.producer.get(var)
            if maker and maker is not end and var.aval.size >= equation.outvars[0].aval.size:
                waiting[var] = waiting.get(var, len(readers[var])) - 1
                is_passed = maker.primitive.name in _PASSED and len(maker.outvars) == 1
                if not waiting[var] and (is_passed or maker in normals):
                    found.append(maker)
    return found[::-1]


def _sum_ending_at(
    behind: Sequence[JaxprEqn], graph: Graph, normals: Container[JaxprEqn]
) -> AffineRegion | None:
    """The region of the draws in which the last equation is affine, if that equation adds some of them."""
    end, draws = behind[-1], [equation for equation in behind if equation in normals]
    while draws:
        reached = {draw.outvars[0]: {draw} for draw in draws}
        steps, nonlinear = [], set()
        for equation in behind:
            if sources := set().union(*(reached.get(var, ()) for var in equation.invars)):
                reached[equation.outvars[0]] = sources
                steps.append(equation)
                nonlinear |= set() if is_affine(equation, reached, graph) else sources
        if not nonlinear:
            adds = end.primitive.name not in SUMS or all(var in reached for var in end.invars)
            return AffineRegion(draws, (), steps, end.outvars) if adds else None
        draws = [draw for draw in draws if draw not in nonlinear]
    return None
