"""Reduces the rows of the data once, wherever a log density is linear in a few values that vary.

The sum of squares of a form M v is |R v|^2, with M = Q R, and a linear step that leaves few numbers, such as
a sum by group, is a small matrix. Unlike M'M, the factor R loses no digits to correlated columns.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.draws import HAS_INFINITY, has_infinity
from ppl._src.density.integrate.gaussian.factors import times
from ppl._src.inference.compiling import compiled_quickly
from ppl._src.inference.forms import MAX_COLUMNS, MAX_DEPTH, ROWS_A_COLUMN, Form, Forms
from ppl._src.inference.hoisting import as_argument, hoisted
from ppl._src.ir.flatten import flat, flatten
from ppl._src.ir.graph import Graph
from ppl._src.ir.matching import vocabulary
from ppl._src.ir.primitives import body_of
from ppl._src.ir.program import Program, bind, run
from ppl._src.ir.work import work_of

MIN_ROWS = 256
_PLAIN = {"custom_jvp_call", "jit", "div", "select_n", "broadcast_in_dim", "convert_element_type"}

# Gives M', or R' for a sum of squares.
Tabulate = Callable[[Form, bool], np.ndarray]


def reduced(program: Program) -> Program:
    """The same function of its inputs, reduced if that is much cheaper and the data are finite."""
    if not any(_is_square(step) and step.invars[0].aval.size >= MIN_ROWS for step in program.equations):
        return program
    types = [var.aval for var in program.inputs]
    plain = hoisted(flat(functools.partial(program, binder=_bind_opening), *types))
    if not work_of(flat(_runner(plain, _blank), *types).equations) < 0.7 * work_of(plain.equations):
        return program
    try:
        return flat(_runner(plain, _tabulated), *types)
    except FloatingPointError:
        return program


def _is_square(step: JaxprEqn) -> bool:
    return step.primitive.name == "square" or (step.primitive.name == "integer_pow" and step.params["y"] == 2)


def _bind_opening(step: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    """A quotient or a choice has its own derivative only to save memory."""
    if step.primitive.name == "custom_jvp_call" and vocabulary([step]) <= _PLAIN:
        return flatten(body_of(step))(*operands)
    return bind(step, operands)


def _runner(program: Program, tabulate: Tabulate) -> Callable[..., list[Any]]:
    return lambda *inputs: _Reduction(program, tabulate).run(inputs)


def _blank(form: Form, is_squared: bool) -> np.ndarray:
    width = form.values.size if is_squared else jax.eval_shape(form.spread, form.values).size
    return np.ones((form.values.size, width), form.values.dtype)


def _tabulated(form: Form, is_squared: bool) -> np.ndarray:
    size, dtype = form.values.size, form.values.dtype
    with jax.core.eval_context():
        columns = compiled_quickly(lambda: jax.vmap(form.spread)(jnp.eye(size, dtype=dtype)))()
    table = np.asarray(columns, float).reshape(size, -1)
    if not np.isfinite(table).all():
        raise FloatingPointError
    return (np.transpose(np.linalg.qr(table.T, "r")) if is_squared else table).astype(dtype)


class _Reduction:
    def __init__(self, program: Program, tabulate: Tabulate) -> None:
        self._program, self._graph, self._tabulate = program, Graph(program), tabulate
        self._values: dict[Var, Any] = {}

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        self._values = self._program.constants | dict(zip(self._program.inputs, inputs))
        run(self._program.equations, self._values, self._bind)
        return [self._values[var] for var in self._program.outputs]

    def _bind(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        moving = (var for var in equation.invars if not self._graph.is_static(var))
        rows, made = max((var.aval.size for var in moving), default=0), equation.outvars
        if rows < MIN_ROWS or len(made) != 1 or made[0].aval.size * ROWS_A_COLUMN > rows:
            return bind(equation, operands)
        found, forms = None, Forms(self._graph, self._values, rows)
        if equation.params.get("mark") is HAS_INFINITY:
            found = (form := forms.of(equation.invars[0])) and has_infinity(self._applied(form, True))
        elif equation.primitive.name == "reduce_sum" and made[0].aval.size == 1:
            found = self._total(forms, equation.invars[0], np.ones(equation.invars[0].aval.shape, bool))
        elif (
            made[0].aval.size <= MAX_COLUMNS
            and (form := forms.after(equation))
            and form.values.size <= MAX_COLUMNS
        ):
            found = self._applied(form, False)
        return bind(equation, operands) if found is None else [found.reshape(made[0].aval.shape)]

    def _applied(self, form: Form, is_squared: bool) -> Any:
        table = self._tabulate(form, is_squared)
        is_read = table.any(1)  # a value that no row reads may be NaN
        return times(
            (form.values if is_read.all() else jnp.where(is_read, form.values, 0))[None], as_argument(table)
        )

    def _total(self, forms: Forms, var: Var, counted: np.ndarray, depth: int = 0) -> Any:
        """The sum of the `counted` elements of an array, if it is made of forms and their squares."""
        within = lambda form: lambda values: jnp.where(counted, form.spread(values), 0)
        part = functools.partial(self._total, forms, counted=counted, depth=depth + 1)
        if form := forms.of(var, counted):
            return self._applied(Form(form.values, lambda values: within(form)(values).sum()), False).sum()
        if (step := self._graph.producer.get(var)) is None or depth > MAX_DEPTH:
            return None
        name, operands = step.primitive.name, step.invars
        if _is_square(step):
            form = forms.of(operands[0], counted)
            return form and jnp.square(self._applied(Form(form.values, within(form)), True)).sum()
        if name == "select_n" and self._graph.is_static(operands[0]):
            shares = [counted & (self._graph.static(operands[0]) == i) for i in range(len(operands) - 1)]
            parts = [part(case, counted=own) for case, own in zip(operands[1:], shares) if own.any()]
            return None if any(each is None for each in parts) else sum(parts)
        if name == "select_n" and (overflows := forms.overflow(step, counted)) is not None:
            parts = [part(case) for case in operands[1:]]
            return None if any(each is None for each in parts) else jnp.where(overflows, *parts[::-1])
        is_factor = [
            (name == "mul" or (name == "div" and i == 1)) and operand.aval.size == 1
            for i, operand in enumerate(operands)
        ]
        if name not in ("add", "sub", "neg", "copy") and sum(is_factor) != 1:
            return None
        parts = [jnp.sum(self._values[v]) if is_one else part(v) for v, is_one in zip(operands, is_factor)]
        return None if any(each is None for each in parts) else bind(step, parts)[0]
