"""Indices that are out of range.

`x[i]` reads the nearest element for such an index, but JAX's gradient leaves that read out. So every plain
read is made to say that it clips. Where the indices are known, the user is told, since it is seldom meant.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.ir import compat
from ppl._src.ir.data import warn_at
from ppl._src.ir.graph import Graph
from ppl._src.ir.loops import Loop
from ppl._src.ir.primitives import CUSTOM_CALLS, body_of
from ppl._src.ir.program import Program
from ppl._src.ir.source import JAX_FOLDER, definition_of, is_inside_an_object, location_of

Mode = lax.GatherScatterMode


def clipping(equation: JaxprEqn) -> JaxprEqn:
    """The read with no fill value, so that it takes data of any dtype."""
    if equation.primitive.name != "gather":
        return equation
    return equation.replace(params=equation.params | {"mode": Mode.CLIP, "fill_value": None})


def fills(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "gather" and equation.params["mode"] is Mode.FILL_OR_DROP


def _is_unchecked(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "gather" and equation.params["mode"] is Mode.PROMISE_IN_BOUNDS


def _is_mapped_slice(equation: JaxprEqn) -> bool:
    """What `vmap` makes of `x[i]` for one index."""
    is_clipped = equation.primitive.name == "gather" and equation.params["mode"] is Mode.CLIP
    return is_clipped and not equation.params["dimension_numbers"].collapsed_slice_dims


def _is_plain_read(equation: JaxprEqn) -> bool:
    return _is_unchecked(equation) or _is_mapped_slice(equation) or equation.primitive.name == "dynamic_slice"


def _is_jaxs_own(equation: JaxprEqn) -> bool:
    is_call = equation.primitive.name in ("jit", *CUSTOM_CALLS)
    return is_call and definition_of(body_of(equation))[1].startswith(JAX_FOLDER)


def with_clipping(value: Any) -> Any:
    """A jaxpr, or a parameter that may hold some, with every read clipping. If all do, it is itself."""
    if type(value) is tuple:
        items = tuple(map(with_clipping, value))
        return value if all(new is old for new, old in zip(items, value)) else items
    if not compat.is_jaxpr(value):
        return value

    def changed(equation: JaxprEqn) -> JaxprEqn:
        if _is_unchecked(equation):
            return clipping(equation)
        old = tuple(equation.params.values())
        new = old if _is_jaxs_own(equation) else with_clipping(old)
        return equation if new is old else equation.replace(params=dict(zip(equation.params, new)))

    jaxpr = compat.opened(value)[0]
    equations = list(map(changed, jaxpr.eqns))
    return value if equations == jaxpr.eqns else compat.with_equations(value, equations, jaxpr.outvars)


def has_plain_reads(closed: Any) -> bool:
    return holds(closed, _is_plain_read)


def holds(closed: Any, is_wanted: Callable[[JaxprEqn], bool]) -> bool:
    """Whether the user's code in a trace has such an equation."""
    bodies = lambda e: [] if _is_jaxs_own(e) else filter(compat.is_jaxpr, e.params.values())
    return any(
        is_wanted(e) or any(holds(b, is_wanted) for b in bodies(e)) for e in compat.opened(closed)[0].eqns
    )


def warn_if_out_of_range(program: Program, graph: Graph) -> None:
    """For the plain reads whose indices follow from the program's constants."""
    for read, starts, most in _known_indices(program, graph):
        if len(beyond := starts[(starts < 0) | (starts > most)]) and not is_inside_an_object(read):
            value, where = (beyond.max() if beyond.max() > 0 else beyond.min() - most - 1), location_of(read)
            warn_at(
                where,
                f"The index {value} is out of range for an axis of length {most + 1}, so JAX reads the"
                f" nearest element in its place.\n  {where or 'in the model'}\n  Indices start at 0: subtract"
                " 1 from 1-based codes. If it is meant, clip the index first.",
            )


def _indexed_axes(read: JaxprEqn) -> Iterator[tuple[Var, Any, int]]:
    """For each axis on which single elements are read: the indices, which part of them, and the greatest."""
    if not read.invars:
        return
    (source, *indices), columns = read.invars, list[Any]()
    if _is_unchecked(read) or _is_mapped_slice(read):
        axes = read.params["dimension_numbers"].start_index_map
        columns = [(axis, indices[0], (..., column)) for column, axis in enumerate(axes)]
    elif read.primitive.name == "dynamic_slice":
        columns = [(axis, var, (...,)) for axis, var in enumerate(indices)]
    for axis, var, part in columns:
        if read.params["slice_sizes"][axis] == 1:
            yield var, part, source.aval.shape[axis] - 1


def _known_indices(program: Program, graph: Graph) -> Iterator[tuple[JaxprEqn, np.ndarray, int]]:
    for equation in program.equations:
        for var, part, most in _indexed_axes(equation):
            if graph.is_static(var):
                yield equation, graph.static(var)[part].ravel(), most
        if equation.primitive.name != "scan" or not has_plain_reads(equation.params["jaxpr"]):
            continue
        loop = Loop.of(equation, program.constants)
        # A counter may pass the end on purpose, so only codes that come as data are looked at.
        codes = {v for v in loop.xs if loop.outer[v] in program.constants and graph.is_static(loop.outer[v])}
        for read in loop.body.equations:
            for var, part, most in _indexed_axes(read):
                if (needed := loop.needs([var])) and needed <= codes:
                    given = [graph.static(v) if inner in needed else None for inner, v in loop.outer.items()]
                    with jax.core.eval_context():
                        starts = np.asarray(loop.run(given, [var])[0][0])
                    yield read, starts[part].ravel(), most
