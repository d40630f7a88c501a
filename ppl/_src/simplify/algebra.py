"""Algebra on derived code. Each rewrite is as accurate as its operands are."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.ir import compat
from ppl._src.ir.editor import Editor
from ppl._src.ir.graph import Graph
from ppl._src.ir.matching import vocabulary
from ppl._src.ir.primitives import COMPARISONS, is_float, may_change_values
from ppl._src.ir.program import Program, bind, reachable
from ppl._src.ir.rewriting import History, Offer, Phase, Rewrite, sweep
from ppl._src.ir.storing import MOST_FUSED, stored
from ppl._src.simplify.folding import with_constants_folded
from ppl._src.simplify.layers import in_layers
from ppl._src.special import quick
from ppl._src.special.smooth import SMOOTH

_NEVER_NEGATIVE = ("exp", "abs", "square", "sqrt", "logistic")
_ROUNDING = {"floor", "ceil", "round", "trunc", "sign", "rem", "mod", "floor_divide", "lookup"}
_FEW_COLUMNS = 8
_QUICKER: dict[str, Callable[..., Any]] = {
    "log": quick.log,
    "log1p": quick.log1p,
    "logaddexp": quick.logaddexp,
}

_same: Callable[[Any], Any] = lambda x: x


def _number(graph: Graph, var: Var) -> Any:
    """The value of a constant that has the same one throughout; else None."""
    var = graph.origin(var, ("copy", "broadcast_in_dim", "convert_element_type"))
    return (
        graph.static(var).item()
        if var.aval.size == 1 and graph.is_static(var) and var not in graph.producer
        else None
    )


def _as(editor: Editor, step: JaxprEqn, function: Callable[..., Any], *operands: Var) -> Offer:
    (result,) = step.outvars
    made = lambda *xs: jnp.broadcast_to(function(*xs), result.aval.shape).astype(result.aval.dtype)
    return editor.rewrite(step, made, operands)


def _needless_check(editor: Editor, step: JaxprEqn) -> Offer:
    """`x < 0` and `abs(x)`, for an x that cannot be negative."""
    if not is_float(step.invars[0].aval) or not editor.graph.maker(step.invars[0], _NEVER_NEGATIVE):
        return None
    if step.primitive.name == "abs":
        return _as(editor, step, _same, *step.invars)
    return _as(editor, step, bool) if _number(editor.graph, step.invars[1]) == 0 else None


def _log_of_step(editor: Editor, step: JaxprEqn) -> Offer:
    """A log passes through `exp`, a root, and a product with an exponential. None then overflows."""
    graph, (x,) = editor.graph, step.invars
    made_by = lambda var, *names: graph.maker(var, names, ["copy"])
    if power := made_by(x, "exp"):
        return _as(editor, step, _same, *power.invars)
    if root := made_by(x, "sqrt"):
        return _as(editor, step, lambda v: jnp.log(v) / 2, *root.invars)
    for factor, other in (product.invars, product.invars[::-1]) if (product := made_by(x, "mul")) else ():
        if power := made_by(factor, "exp"):
            return _as(editor, step, lambda a, b: jnp.log(a) + b, other, *power.invars)
    return None


def _total(editor: Editor, step: JaxprEqn) -> Offer:
    """A sum of repeated terms is a product."""
    (x,), graph = step.invars, editor.graph
    repeating = graph.maker(x, ["broadcast_in_dim"], ["copy"])
    if not repeating or step.outvars[0].aval.shape or not is_float(x.aval) or not x.aval.size:
        return None
    return _as(editor, step, lambda few: few.sum() * (x.aval.size // few.size), repeating.invars[0])


def _thin_product(editor: Editor, step: JaxprEqn) -> Offer:
    matrix, vector, result = (var.aval for var in (*step.invars, *step.outvars))
    dtypes, (summed, _) = (
        {aval.dtype.name for aval in (matrix, vector, result)},
        step.params["dimension_numbers"],
    )
    if (matrix.ndim, vector.ndim, summed) != (2, 1, ((1,), (0,))) or dtypes not in ({"float32"}, {"float64"}):
        return None
    is_thin = quick.has_many(result) and quick.has_many(matrix) and vector.size <= _FEW_COLUMNS
    return _as(editor, step, quick.thin_product, *step.invars) if is_thin else None


ALGEBRA = Phase[Editor](
    "simplify: algebra",
    [
        Rewrite(["lt", "abs"], _needless_check),
        Rewrite(["log"], _log_of_step),
        Rewrite(["reduce_sum"], _total),
        Rewrite(["dot_general"], _thin_product),
    ],
    everywhere=True,
)


def _jumps(graph: Graph, step: JaxprEqn) -> bool:
    """Whether a rounding in its operands could change its result by much more."""
    if SMOOTH in compat.name_stack_of(step)[0] or not any(is_float(var.aval) for var in step.invars):
        return False
    if step.primitive.name in (*COMPARISONS, "eq", "ne"):
        ends = (_number(graph, var) in (np.inf, -np.inf) for var in step.invars)
        return step.invars[0] is not step.invars[1] and not any(ends)
    return may_change_values(step) or not _ROUNDING.isdisjoint(vocabulary([step]))


def _before_jumps(program: Program) -> dict[Var, None]:
    graph = Graph(program)
    read = (var for step in program.equations if _jumps(graph, step) for var in step.invars)
    return reachable(read, lambda var: graph.producer[var].invars if var in graph.producer else ())


def _breaks_in_patchwork(program: Program) -> set[JaxprEqn]:
    """Where to store an array that is pieced together, as by a Python loop.

    XLA would repeat all the later steps in the gradient of each piece.
    """
    graph, lengths = Graph(program), dict[Var, int]()
    steps = [e for e in program.equations if e.primitive.name == "select_n" and graph.is_static(e.invars[0])]
    for step in steps:
        lengths[step.outvars[0]] = 1 + max(lengths.get(var, 0) for var in step.invars)
    return {
        step
        for step in steps
        if is_float(step.outvars[0].aval) and lengths[step.outvars[0]] % MOST_FUSED == 0
    }


def with_algebra(program: Program) -> Callable[..., list[Any]]:
    """The same function. Values that are later compared or rounded keep JAX's own logarithm."""
    editor = Editor(in_layers(with_constants_folded(program)))
    sweep(editor, ALGEBRA, History())
    program = with_constants_folded(editor.program)
    exposed, breaks = _before_jumps(program), _breaks_in_patchwork(program)

    def binder(step: JaxprEqn, operands: list[Any]) -> list[Any]:
        if step in breaks:
            return stored(*bind(step, operands) * 2)[:1]
        function, result = _QUICKER.get(step.primitive.name), step.outvars[0]
        if function and result not in exposed and is_float(result.aval):
            return [function(*operands)]
        return bind(step, operands)

    return functools.partial(program, binder=binder)
