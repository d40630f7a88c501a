"""Identities of least and greatest values, which leave each draw with one reader."""

from __future__ import annotations

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.analysed import Analysed
from ppl._src.ir.graph import evaluate
from ppl._src.ir.primitives import ELEMENTWISE, indices_of
from ppl._src.ir.rewriting import Offer

_INDEXING = ("copy", "broadcast_in_dim", "reshape", "squeeze", "concatenate")
_MOST_PLACES = 64


def winning_value(editor: Analysed, read: JaxprEqn) -> Offer:
    """`x[argmin(x)]`, however it is indexed. The read is tried on element numbers, with every winner."""
    x, (result,), graph = read.invars[0], read.outvars, editor.graph
    races = (e for e in editor.readers[x] if e and e.primitive.name in ("argmin", "argmax"))
    for race in races:
        (winner,), (axis,) = race.outvars, race.params["axes"]
        size, steps = x.aval.shape[axis], graph.ancestry(indices_of(read), [winner])
        steps = [step for step in steps if not graph.is_static(step.outvars[0])]
        known = {winner, *(step.outvars[0] for step in steps)}
        operands = [*indices_of(read), *(var for step in steps for var in step.invars)]
        if result.aval.size != winner.aval.size or size > _MOST_PLACES or x.aval.size > 2**24:
            continue
        if not all(
            e.primitive.name in ELEMENTWISE or e.primitive.name in _INDEXING for e in steps
        ) or not all(v in known or graph.is_static(v) for v in operands):
            continue
        numbers = np.arange(x.aval.size).reshape(x.aval.shape).astype(x.aval.dtype)
        mixed = np.random.default_rng(0).integers(size, size=winner.aval.shape)

        def is_right(
            places: Any, axis: int = axis, steps: Any = steps, winner: Var = winner, numbers: Any = numbers
        ) -> bool:
            values = {winner: np.asarray(places, winner.aval.dtype), x: numbers}
            for step in (*steps, read):
                values[step.outvars[0]] = evaluate(
                    step, [values[v] if v in values else graph.static(v) for v in step.invars]
                )[0]
            return bool(
                (
                    np.ravel(values[result])
                    == np.take_along_axis(numbers, np.expand_dims(places, axis), axis).ravel()
                ).all()
            )

        if x.aval.dtype.itemsize >= 4 and all(is_right((mixed + turn) % size) for turn in range(size)):
            best = jnp.min if race.primitive.name == "argmin" else jnp.max
            return editor.rewrite(
                read, lambda x, best=best, axis=axis: best(x, axis).reshape(result.aval.shape), [x]
            )
    return None


def _sides(editor: Analysed, var: Var, name: str) -> list[tuple[Var, Var]]:
    step = editor.graph.maker(var, [name], ())
    return [(step.invars[0], step.invars[1]), (step.invars[1], step.invars[0])] if step else []


def shared_bound(editor: Analysed, equation: JaxprEqn) -> Offer:
    """`max(min(a, c), min(b, c))` is `min(max(a, b), c)`, and likewise the other way round."""
    outer, inner = (lax.max, lax.min) if equation.primitive.name == "max" else (lax.min, lax.max)
    each = (_sides(editor, var, inner.__name__) for var in equation.invars)
    for (a, bound), (b, other) in itertools.product(*each):
        if bound is other and bound in editor.varying and a.aval.shape == b.aval.shape:
            return editor.rewrite(equation, lambda a, b, c: inner(outer(a, b), c), [a, b, bound])
    return None


def layer(editor: Analysed, equation: JaxprEqn) -> Offer:
    """`min(x, high) - min(x, low)` and `max(x, low) - max(x, high)` are x clipped to both, less one."""
    if equation.outvars[0].aval.dtype.kind == "u":
        return None
    for name, order in (("min", -1), ("max", 1)):
        each = ([*_sides(editor, var, name), (var, None)] for var in equation.invars[::order])
        for (x, low), (same, high) in itertools.product(*each):
            limits = [var for var in (low, high) if var]
            if (
                x is not same
                or not limits
                or x not in editor.varying
                or not editor.varying.isdisjoint(limits)
            ):
                continue
            if low and high and editor.ranges[low].high <= editor.ranges[high].low:
                part = lambda x, a, b, is_min=name == "min": jnp.clip(x, a, b) - (a if is_min else b)
                return editor.rewrite(equation, part, [x, low, high])
            if name == "min" and not high:
                return editor.rewrite(equation, lambda x, a: jnp.maximum(x - a, 0), [x, *limits])
            if name == "max" and not low:
                return editor.rewrite(equation, lambda x, b: jnp.minimum(x - b, 0), [x, *limits])
    return None
