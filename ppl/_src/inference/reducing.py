"""Reduces the rows of the data once, wherever a log density is linear in a few values that vary.

An array of n rows is written as M v, where M is fixed and v has k << n elements. Its sum of squares is then
|R v|^2, with M = Q R, and a linear step that leaves few numbers, such as a sum by group, is a small matrix.
Unlike M'M, the factor R loses no digits to correlated columns.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.linearity import is_affine_at
from ppl._src.density.draws import HAS_INFINITY, has_infinity
from ppl._src.density.integrate.gaussian.factors import times
from ppl._src.inference.compiling import compiled_quickly
from ppl._src.inference.hoisting import flat
from ppl._src.ir.graph import Graph
from ppl._src.ir.primitives import is_float, traits_of
from ppl._src.ir.program import Program, bind, run
from ppl._src.ir.work import work_of

MIN_ROWS = 256
MAX_COLUMNS = 1024
MAX_ENTRIES = 2**26  # of M
_ROWS_A_COLUMN = 4  # at least
_MAX_DEPTH = 100  # linear steps in a row


class _Form(NamedTuple):
    """The array `spread(values)`, where `spread` is linear and fixed."""

    values: Any
    spread: Callable[[Any], Any]


# Gives M', or R' for a sum of squares.
Tabulate = Callable[[_Form, bool], np.ndarray]


def reduced(program: Program) -> Program:
    """The same function of its inputs, reduced if that is much cheaper and the data are finite."""
    if all(var.aval.size < MIN_ROWS for var in program.constants):
        return program
    types = [var.aval for var in program.inputs]
    trial = flat(_runner(program, _blank), *types)
    if not work_of(trial.equations) < 0.7 * work_of(program.equations):
        return program
    try:
        return flat(_runner(program, _tabulated), *types)
    except FloatingPointError:
        return program


def _runner(program: Program, tabulate: Tabulate) -> Callable[..., list[Any]]:
    return lambda *inputs: _Reduction(program, tabulate).run(inputs)


def _blank(form: _Form, is_squared: bool) -> np.ndarray:
    width = form.values.size if is_squared else jax.eval_shape(form.spread, form.values).size
    return np.zeros((form.values.size, width), form.values.dtype)


def _tabulated(form: _Form, is_squared: bool) -> np.ndarray:
    size, dtype = form.values.size, form.values.dtype
    with jax.core.eval_context():
        columns = compiled_quickly(lambda: jax.vmap(form.spread)(jnp.eye(size, dtype=dtype)))()
    table = np.asarray(columns, float).reshape(size, -1)
    if not np.isfinite(table).all():
        raise FloatingPointError
    return (np.linalg.qr(table.T, "r").T if is_squared else table).astype(dtype)


class _Reduction:
    def __init__(self, program: Program, tabulate: Tabulate) -> None:
        self._program, self._graph, self._tabulate = program, Graph(program), tabulate
        self._values: dict[Var, Any] = {}
        self._forms: dict[tuple[Var, int], _Form | None] = {}

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        self._values = self._program.constants | dict(zip(self._program.inputs, inputs))
        run(self._program.equations, self._values, self._bind)
        return [self._values[var] for var in self._program.outputs]

    def _bind(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        moving = (var for var in equation.invars if not self._graph.is_static(var))
        rows, made = max((var.aval.size for var in moving), default=0), equation.outvars
        if rows < MIN_ROWS or len(made) != 1 or made[0].aval.size * _ROWS_A_COLUMN > rows:
            return bind(equation, operands)
        found = None
        if equation.params.get("mark") is HAS_INFINITY:
            found = (form := self._form(equation.invars[0], rows)) and has_infinity(form.values)
        elif equation.primitive.name == "reduce_sum" and made[0].aval.size == 1:
            found = self._total(equation.invars[0])
        elif made[0].aval.size <= MAX_COLUMNS and (form := self._step(equation, rows, 0)):
            found = self._applied(form, False)
        return bind(equation, operands) if found is None else [found.reshape(made[0].aval.shape)]

    def _applied(self, form: _Form, is_squared: bool) -> Any:
        return times(form.values[None], self._tabulate(form, is_squared))

    def _total(self, var: Var, depth: int = 0) -> Any:
        """The sum of an array, if it is made of squares of forms, and forms."""
        if var.aval.size == 1:
            return jnp.sum(self._values[var])
        if form := self._form(var, var.aval.size):
            return self._applied(form._replace(spread=lambda v: form.spread(v).sum()), False).sum()
        if (step := self._graph.producer.get(var)) is None or depth > _MAX_DEPTH:
            return None
        name, operands = step.primitive.name, step.invars
        if name == "square" or (name == "integer_pow" and step.params["y"] == 2):
            form = self._form(operands[0], var.aval.size)
            return form and jnp.square(self._applied(form, True)).sum()
        is_scaled = name in ("mul", "div") and operands[1].aval.size == 1
        if (
            name in ("add", "sub", "neg", "copy")
            or is_scaled
            or (name == "mul" and operands[0].aval.size == 1)
        ):
            parts = [self._total(operand, depth + 1) for operand in operands]
            if any(part is None for part in parts):
                return None
            counts = [var.aval.size // v.aval.size if name in ("add", "sub") else 1 for v in operands]
            return bind(step, [part * count for part, count in zip(parts, counts)])[0]
        return None

    def _form(self, var: Var, rows: int, depth: int = 0) -> _Form | None:
        if (var, rows) not in self._forms:
            self._forms[var, rows] = self._new_form(var, rows, depth) if is_float(var.aval) else None
        return self._forms[var, rows]

    def _new_form(self, var: Var, rows: int, depth: int) -> _Form | None:
        aval, step = var.aval, self._graph.producer.get(var)
        if self._graph.is_static(var):
            return _Form(jnp.ones(1, aval.dtype), lambda v: v[0] * self._graph.static(var))
        is_repeated = step and step.primitive.name == "broadcast_in_dim"
        if aval.size <= _most_columns(rows) and not is_repeated:
            return _Form(jnp.ravel(self._values[var]), lambda v: v.reshape(aval.shape))
        return self._step(step, rows, depth + 1) if step and depth < _MAX_DEPTH else None

    def _step(self, step: JaxprEqn, rows: int, depth: int) -> _Form | None:
        graph, name, operands = self._graph, step.primitive.name, step.invars
        if name == "select_n" and _only_rounds(graph, step):
            return self._form(operands[1], rows, depth)
        moving = [i for i, var in enumerate(operands) if not graph.is_static(var)]
        if name in ("mul", "div") and 1 in moving and (0 in moving or name == "div"):
            first, second = (self._form(var, rows, depth) for var in operands)
            return _product(first, second, name == "div") if first and second else None
        groups = (group for group in traits_of(step).linear if all(i in group for i in moving))
        if not is_affine_at(step, moving) or (group := next(groups, None)) is None:
            return None
        if name == "stop_gradient":
            form = self._form(operands[0], rows, depth)
            return form and form._replace(values=jax.lax.stop_gradient(form.values))
        forms = {i: self._form(var, rows, depth) for i, var in enumerate(operands) if i in group}
        parts = [form for form in forms.values() if form]
        edges = np.cumsum([0, *(form.values.size for form in parts)])
        if len(parts) < len(forms) or edges[-1] > _most_columns(rows):
            return None

        def spread(values: Any) -> Any:
            own = {i: f.spread(values[a:b]) for i, f, a, b in zip(forms, parts, edges, edges[1:])}
            return bind(step, [own[i] if i in own else graph.static(v) for i, v in enumerate(operands)])[0]

        return _Form(jnp.concatenate([form.values for form in parts]), spread)


def _most_columns(rows: int) -> int:
    return min(MAX_COLUMNS, rows // _ROWS_A_COLUMN, MAX_ENTRIES // rows)


def _only_rounds(graph: Graph, select: JaxprEqn) -> bool:
    """Whether it is `where(isnan(x), nan, x)`."""
    test, x, other, *_ = select.invars
    is_nan = graph.maker(test, ["ne"])
    return is_nan is not None and is_nan.invars == [x, x] and graph.is_nan(other)


def _product(first: _Form, second: _Form, divides: bool) -> _Form | None:
    """One of the two must be a multiple of a fixed array."""
    if second.values.size > 1 and not divides:
        first, second = second, first
    if second.values.size > 1:
        return None
    join = jnp.divide if divides else jnp.multiply
    spread = lambda v: join(first.spread(v), second.spread(jnp.ones(1, v.dtype)))
    return _Form(join(first.values, second.values), spread)
