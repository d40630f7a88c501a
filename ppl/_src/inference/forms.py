"""Writes an array of many rows as a *form* M v, where M is fixed by the data and v is a few traced values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.linearity import is_affine_at
from ppl._src.ir.graph import Graph
from ppl._src.ir.primitives import ELEMENTWISE, IDENTITIES, is_float, traits_of
from ppl._src.ir.program import bind

MAX_COLUMNS = 1024
MAX_ENTRIES = 2**26  # of M
ROWS_A_COLUMN = 4  # at least
MAX_DEPTH = 100  # steps in a row

Counted = np.ndarray | None  # flags for the only elements that must be right


class Form(NamedTuple):
    """The array `spread(values)`, where `spread` is linear and fixed."""

    values: Any
    spread: Callable[[Any], Any]


class Forms:
    """The forms of a program's variables, given their `values`, for a sum over this many `rows`."""

    def __init__(self, graph: Graph, values: Mapping[Var, Any], rows: int) -> None:
        self._graph, self._values = graph, values
        self._most = min(MAX_COLUMNS, rows // ROWS_A_COLUMN, MAX_ENTRIES // rows)
        self._known: dict[tuple[Var, int], tuple[Form | None, Counted]] = {}

    def of(self, var: Var, counted: Counted = None, depth: int = 0) -> Form | None:
        counted = counted if counted is not None and counted.shape == var.aval.shape else None
        if (key := (var, id(counted))) not in self._known:
            self._known[key] = self._new(var, counted, depth) if is_float(var.aval) else None, counted
        return self._known[key][0]

    def _new(self, var: Var, counted: Counted, depth: int) -> Form | None:
        aval, step = var.aval, self._graph.producer.get(var)
        is_repeated = step and step.primitive.name == "broadcast_in_dim"
        if self._graph.is_static(var) and aval.size > 1 and not is_repeated:
            return Form(jnp.ones(1, aval.dtype), lambda v: v[0] * self._graph.static(var))
        if aval.size <= self._most and not is_repeated:
            return Form(jnp.ravel(self._values[var]), lambda v: v.reshape(aval.shape))
        form = self.after(step, counted, depth + 1) if step and depth < MAX_DEPTH else None
        return form if form and form.values.size <= self._most else None

    def after(self, step: JaxprEqn, counted: Counted = None, depth: int = 0) -> Form | None:
        """The form of the step's result."""
        graph, name, operands = self._graph, step.primitive.name, step.invars
        counted = counted if name in ELEMENTWISE or name in IDENTITIES else None
        of = lambda var: self.of(var, counted, depth)
        moving = [i for i, var in enumerate(operands) if not graph.is_static(var)]
        if name == "select_n" and 0 in moving:
            return self._choice(step, of)
        if name == "select_n" and counted is not None:
            chosen = np.unique(np.broadcast_to(graph.static(operands[0]), counted.shape)[counted])
            if len(chosen) == 1:
                return of(operands[1 + int(chosen[0])])
        if name in ("mul", "div") and 1 in moving and (0 in moving or name == "div"):
            first, second = map(of, operands)
            return _product(first, second, name == "div") if first and second else None
        if name == "stop_gradient":
            return (form := of(operands[0])) and form._replace(values=lax.stop_gradient(form.values))
        groups = (group for group in traits_of(step).linear if all(i in group for i in moving))
        if not is_affine_at(step, moving) or (group := next(groups, None)) is None:
            return None
        places = [i for i in range(len(operands)) if i in group]

        def combine(*arrays: Any) -> Any:
            own = dict(zip(places, arrays))
            return bind(step, [own[i] if i in own else graph.static(v) for i, v in enumerate(operands)])[0]

        return _joined([of(operands[i]) for i in places], combine)

    def _choice(self, select: JaxprEqn, of: Callable[[Var], Form | None]) -> Form | None:
        """The form of a choice that varies, but is the same for all rows."""
        graph, (test, *cases) = self._graph, select.invars
        is_nan, is_equal = graph.maker(test, ["ne"]), graph.maker(test, ["eq"])
        if is_nan and is_nan.invars == [cases[0]] * 2 and graph.is_nan(cases[1]):
            return of(cases[0])
        check: Callable[[], Any] = lambda: 0
        if (flag := graph.origin(test, ["broadcast_in_dim"])).aval.size == 1:
            index = jnp.ravel(self._values[flag])
        elif (
            is_equal
            and self._is(is_equal.invars[1], 0)
            and (x := of(is_equal.invars[0]))
            and x.values.size == 1
        ):
            # A row in which M is zero would choose otherwise. It leaves a NaN, so that nothing is reduced.
            index, check = x.values == 0, lambda: 0 / x.spread(jnp.ones(1, x.values.dtype))
        else:
            return None
        forms = [
            f and f._replace(values=jnp.where(index == i, f.values, 0)) for i, f in enumerate(map(of, cases))
        ]
        return _joined(forms, lambda *arrays: sum(arrays) + check())

    def _is(self, var: Var, number: float) -> bool:
        return self._graph.is_static(var) and bool((self._graph.static(var) == number).all())

    def overflow(self, select: JaxprEqn, counted: Counted) -> Any:
        """For `where(isinf(form), -inf, x)`, whether any of the form's values is infinite; else None."""
        is_equal = self._graph.maker(select.invars[0], ["eq"])
        if not (is_equal and self._is(is_equal.invars[1], np.inf) and self._is(select.invars[2], -np.inf)):
            return None
        size = self._graph.maker(is_equal.invars[0], ["abs"])
        form = size and self.of(size.invars[0], counted)
        return jnp.isinf(form.values).any() if form else None


def _joined(forms: Sequence[Form | None], combine: Callable[..., Any]) -> Form | None:
    """The form of a linear function of several."""
    parts = [form for form in forms if form]
    if len(parts) < len(forms):
        return None
    edges = np.cumsum([0, *(form.values.size for form in parts)])
    spread = lambda v: combine(*(form.spread(v[a:b]) for form, a, b in zip(parts, edges, edges[1:])))
    return Form(jnp.concatenate([form.values for form in parts]), spread)


def _product(first: Form, second: Form, divides: bool) -> Form | None:
    """One of the two must be a multiple of a fixed array."""
    if second.values.size > 1 and not divides:
        first, second = second, first
    if second.values.size > 1:
        return None
    join = jnp.divide if divides else jnp.multiply
    spread = lambda v: join(first.spread(v), second.spread(jnp.ones(1, v.dtype)))
    return Form(join(first.values, second.values), spread)
