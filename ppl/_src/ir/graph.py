"""A program indexed by variable, with constants folded on demand."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.ir.primitives import is_float, is_key, may_change_values
from ppl._src.ir.program import Circuit, bind

COPIES = ("copy", "stop_gradient")


class Graph:
    """Who makes each variable, and the values that are known at trace time ("static").

    Folding is lazy, so a large constant that no rule looks into costs nothing.
    """

    def __init__(self, program: Circuit) -> None:
        self.producer: dict[Var, JaxprEqn] = {}
        self._static: set[Var] = set()
        self._folded: dict[Var, Any] = {}
        self.extend(program.equations, program.constants)

    def extend(self, equations: Iterable[JaxprEqn], constants: dict[Var, Any]) -> None:
        for var, value in constants.items():
            if not isinstance(value, jax.core.Tracer):
                self._static.add(var)
                self._folded[var] = value
        for equation in equations:
            for var in equation.outvars:
                self.producer[var] = equation
            if self._static.issuperset(equation.invars) and _is_foldable(equation):
                self._static.update(equation.outvars)

    def origin(self, var: Var, through: Container[str] = COPIES) -> Var:
        """The variable that this one was made from by equations of these names, short of a lossy cast."""
        while (equation := self.producer.get(var)) and equation.primitive.name in through:
            if may_change_values(equation):
                break
            var = equation.invars[0]
        return var

    def maker(self, var: Var, names: Container[str], through: Container[str] = COPIES) -> JaxprEqn | None:
        """The equation that makes the variable's origin, if it has one of these names."""
        equation = self.producer.get(self.origin(var, through))
        return equation if equation and equation.primitive.name in names else None

    def is_static(self, var: Var) -> bool:
        return var in self._static

    def is_nan(self, var: Var) -> bool:
        """Whether it is a constant that holds nothing but NaN."""
        return self.is_static(var) and is_float(var.aval) and bool(np.isnan(self.static(var)).all())

    def static(self, var: Var) -> np.ndarray:
        """The value of a static variable."""
        if var not in self._folded:
            for equation in self.ancestry([var], self._folded):
                operands = [self._folded[operand] for operand in equation.invars]
                self._folded.update(zip(equation.outvars, evaluate(equation, operands)))
        return np.asarray(self._folded[var], var.aval.dtype)

    def ancestry(
        self,
        targets: Iterable[Var],
        stop: Container[Var] = (),
        operands: Callable[[JaxprEqn], Iterable[Var]] = operator.attrgetter("invars"),
    ) -> list[JaxprEqn]:
        """The equations that compute `targets` from `stop` and the inputs, in a runnable order."""
        ordered: list[JaxprEqn] = []
        seen: set[JaxprEqn] = set()
        stack = [(var, False) for var in targets]
        while stack:
            var, operands_done = stack.pop()
            equation = None if var in stop else self.producer.get(var)
            if equation is None:
                continue
            if operands_done:
                ordered.append(equation)
            elif equation not in seen:
                seen.add(equation)
                stack.append((var, True))
                stack.extend((operand, False) for operand in operands(equation))
        return ordered


def _is_foldable(equation: JaxprEqn) -> bool:
    return not equation.effects and equation.primitive.name not in ("axis_index", "pvary", "pure_callback")


def _broadcast(x: np.ndarray, *, shape: Sequence[int], broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    in_order = x.transpose(np.argsort(broadcast_dimensions))
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(in_order, new_axes), shape)


_UFUNCS = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "max": np.maximum, "min": np.minimum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    **{"floor": np.floor, "ceil": np.ceil, "is_finite": np.isfinite},
    **{"square": np.square, "sqrt": np.sqrt, "sign": np.sign},
}
_REDUCTIONS = {"reduce_or": np.bitwise_or, "reduce_and": np.bitwise_and}

# What NumPy rounds just as JAX does is folded there, because each eager JAX operation costs a compilation.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "convert_element_type": lambda x, **_: x,
    **{name: lambda *xs, ufunc=ufunc, **_: ufunc(*xs) for name, ufunc in _UFUNCS.items()},
    **dict.fromkeys(COPIES, lambda x, **_: x),
    **{
        name: lambda x, *, axes, ufunc=ufunc, **_: ufunc.reduce(x, tuple(axes))
        for name, ufunc in _REDUCTIONS.items()
    },
    "div": lambda x, y, **_: x / y,
    "reshape": lambda x, *, new_sizes, dimensions, **_: (
        x.transpose(dimensions) if dimensions else x
    ).reshape(new_sizes),
    "slice": lambda x, *, start_indices, limit_indices, strides, **_: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "stack": lambda *parts, axis, **_: np.stack(parts, axis),
    "squeeze": lambda x, *, dimensions, **_: x.squeeze(tuple(dimensions)),
    "iota": lambda *, shape, dimension, **_: (
        np.indices(shape, sparse=True)[dimension] + np.zeros(shape, bool)
    ),
    "select_n": lambda which, *cases, **_: np.select(
        [which == i for i in range(len(cases))], cases, cases[0]
    ),
    "concatenate": lambda *parts, dimension, **_: np.concatenate(parts, dimension),
}


def is_in_numpy(equation: JaxprEqn) -> bool:
    """Whether `evaluate` compiles nothing for it."""
    variables = (*equation.invars, *equation.outvars)
    if equation.primitive.name not in _IN_NUMPY or any(is_key(var.aval) for var in variables):
        return False
    return equation.primitive.name != "div" or is_float(equation.outvars[0].aval)


def evaluate(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Runs an equation on concrete operands now, whatever is being traced."""
    if is_in_numpy(equation):
        shortcut = _IN_NUMPY[equation.primitive.name]
        arrays = [np.asarray(value, var.aval.dtype) for var, value in zip(equation.invars, operands)]
        with np.errstate(all="ignore"):
            return [np.asarray(shortcut(*arrays, **equation.params), equation.outvars[0].aval.dtype)]
    with jax.core.eval_context(), jax.debug_nans(False), jax.debug_infs(False):
        return bind(equation, operands)
