"""Which elements of a result can be computed from some elements of the operands."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import masks
from ppl._src.analysis.axes import gathered
from ppl._src.analysis.layout import Layout, layout_of
from ppl._src.analysis.masks import ALL, NONE, Mask
from ppl._src.analysis.sparsity import is_a_fixed_pile, nonzero, piled
from ppl._src.ir.flatten import flatten
from ppl._src.ir.graph import Graph, evaluate
from ppl._src.ir.loops import Loop
from ppl._src.ir.primitives import CUMULATIVE, ELEMENTWISE, body_of, is_key
from ppl._src.ir.program import Program


def reach(equation: JaxprEqn, layout: Layout | None, known: Sequence[Mask]) -> Mask:
    """The computable elements of one equation's result. Most primitives need all of their operands."""
    if all(mask is ALL for mask in known):
        return ALL
    name = equation.primitive.name
    if layout is not None:
        steering = [mask for i, mask in enumerate(known) if i not in layout.operands]
        if any(mask is not ALL for mask in steering) or is_key(equation.outvars[0].aval):
            return NONE
        return layout.reach([known[i] for i in layout.operands])
    if name in ELEMENTWISE:
        return masks.both(*known)
    if name in CUMULATIVE and known[0] is not NONE:
        axis = equation.params["axis"]
        in_order = functools.partial(np.flip, axis=axis) if equation.params["reverse"] else np.asarray
        return masks.tidy(in_order(np.logical_and.accumulate(in_order(known[0]), axis)))
    return NONE


def reached(equations: Iterable[JaxprEqn], graph: Graph, known: dict[Var, Mask]) -> dict[Var, Mask]:
    """The known elements of each result. Unlike `reach`, this sees into calls, and the zeros of constants.

    A variable that is not in `known`, or in the result, is wholly known.
    """
    known = dict(known)
    for equation in equations:
        if not known.keys().isdisjoint(equation.invars):
            operands = [known.get(var, ALL) for var in equation.invars]
            known.update(zip(equation.outvars, _reach_through(equation, graph, operands)))
    return known


def _reach_through(equation: JaxprEqn, graph: Graph, known: Sequence[Mask]) -> Sequence[Mask]:
    name, layout = equation.primitive.name, layout_of(equation, graph)
    partial = [i for i, mask in enumerate(known) if mask is not ALL]
    if name in ("mul", "div") and partial:
        factors = list(zip(equation.invars, known))[: 2 if name == "mul" else 1]
        zeros = (masks.without(mask, nonzero(graph, var)) for var, mask in factors if mask is not NONE)
        return [functools.reduce(masks.either, zeros, masks.both(*known))]
    if partial and is_a_fixed_pile(equation, graph):
        return [masks.without(ALL, piled(equation, graph, *(masks.without(ALL, known[i]) for i in (0, 2))))]
    if name == "cond" and graph.is_static(equation.invars[0]):
        return _through_body(equation.params["branches"][int(graph.static(equation.invars[0]))], known[1:])
    if not partial or layout or name in ELEMENTWISE or name in CUMULATIVE:
        return [reach(equation, layout, known)] * len(equation.outvars)
    if name == "scan":
        return _through_loop(Loop.of(equation), known)
    if (body := body_of(equation)) is not None:
        return _through_body(body, known)
    if name in ("dot_general", "conv_general_dilated") and len(partial) == 1:
        touched = [
            ~mask if mask is not ALL else nonzero(graph, var) for var, mask in zip(equation.invars, known)
        ]
        return [masks.tidy(_products(equation, touched) == 0)]
    along = lambda i: NONE if known[i] is NONE else masks.tidy(gathered(equation, graph, i, known[i], "all"))
    return [masks.both(*(along(i) for i in partial))] * len(equation.outvars)


def _through_body(jaxpr: Any, known: Sequence[Mask]) -> Sequence[Mask]:
    return _through_program(flatten(jaxpr), known)


def _through_loop(loop: Loop, known: Sequence[Mask]) -> Sequence[Mask]:
    """An element counts only if it is known at every step."""
    consts, carry, xs = loop.split_inputs(known)
    xs = [masks.tidy(mask.all(0)) if mask.ndim else mask for mask in xs]
    while True:
        following, ys = loop.split_outputs(_through_program(loop.body, [*consts, *carry, *xs]))
        if all(masks.without(*pair) is NONE for pair in zip(carry, following)):
            return [*carry, *(mask[None] if mask.ndim else mask for mask in ys)]
        carry = list(map(masks.both, carry, following))


def _through_program(program: Program, known: Sequence[Mask]) -> Sequence[Mask]:
    found = reached(program.equations, Graph(program), dict(zip(program.inputs, known)))
    return [found.get(var, ALL) for var in program.outputs]


def _products(equation: JaxprEqn, operands: Sequence[Mask]) -> np.ndarray:
    """The equation on zeros and ones. A dot product keeps the masks' constant axes at length one."""
    if equation.primitive.name != "dot_general":
        full = [
            masks.broadcast(m, v.aval.shape).astype(v.aval.dtype) for m, v in zip(operands, equation.invars)
        ]
        return np.asarray(evaluate(equation, full)[0])
    contracting, batch = equation.params["dimension_numbers"]
    grouped, free_sizes = [], []
    for mask, var, inner, shared in zip(operands, equation.invars, contracting, batch):
        free = [axis for axis in range(var.aval.ndim) if axis not in (*inner, *shared)]
        sizes = [
            np.shape(mask)[a] if mask.ndim and a in free else 1 if a in free else n
            for a, n in enumerate(var.aval.shape)
        ]
        moved = np.broadcast_to(mask, sizes).transpose([*shared, *free, *inner]).astype(np.float32)
        grouped.append(moved.reshape(*moved.shape[: len(shared)], math.prod(sizes[a] for a in free), -1))
        free_sizes += [sizes[axis] for axis in free]
    return (grouped[0] @ grouped[1].mT).reshape([*grouped[0].shape[:-2], *free_sizes])
