"""Turns a nested jaxpr into a flat `Program`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Primitive, Var, new_jaxpr_eqn

from ppl._src.errors import Refusal
from ppl._src.ir import compat, source
from ppl._src.ir.markers import Mark, batched, draw_p, lookup_p
from ppl._src.ir.matching import Atom, vocabulary
from ppl._src.ir.peepholes import peephole
from ppl._src.ir.primitives import CUSTOM_CALLS, body_of, is_key
from ppl._src.ir.program import Program, trace
from ppl._src.ir.recognition import Call, Recogniser, aligned
from ppl._src.ir.repeats import Repeats, signature_of

SourceInfo = source_info_util.SourceInfo


def flatten(jaxpr: Any, *, open_custom_calls: bool = False, site: SourceInfo | None = None) -> Program:
    """Inlines plain calls, marks library calls and merges repeats. Dead code is left to `pruned`."""
    builder = Builder(open_custom_calls)
    inputs = tuple(Var(var.aval) for var in compat.opened(jaxpr)[0].invars)
    outputs = builder.inline(jaxpr, inputs, site)
    return builder.program(inputs, outputs)


def flat(function: Callable[..., Any], *examples: Any, open_custom_calls: bool = False) -> Program:
    """The function's program, without dead code."""
    return flatten(trace(function, *examples)[0], open_custom_calls=open_custom_calls).pruned()


def rewrite(equation: JaxprEqn, replacement: Callable[..., Any] | Any) -> Program:
    """Equations that compute `equation`'s own outputs from its operands by another function or jaxpr."""
    builder = Builder()
    if callable(replacement):
        results = builder.call(replacement, equation.invars, equation.source_info)
    else:
        results = builder.inline(replacement, equation.invars, equation.source_info)
    for result, var in zip(results, equation.outvars, strict=True):
        builder.alias(var, result, equation.source_info)
    return builder.program(equation.invars, equation.outvars).pruned()


class Builder:
    """Collects flat equations. Every variable is fresh, since one jaxpr may be inlined many times."""

    def __init__(self, open_custom_calls: bool = False) -> None:
        self.producer: dict[Var, JaxprEqn] = {}
        self._open_custom_calls = open_custom_calls
        self._equations: list[JaxprEqn] = []
        self._postponed: dict[Var, JaxprEqn] = {}
        self._constants: dict[Var, Any] = {}
        self._literals: dict[Any, Var] = {}
        self._repeats = Repeats()
        self._recogniser = Recogniser()

    def program(self, inputs: Sequence[Var], outputs: Sequence[Var]) -> Program:
        self._release(outputs)
        return Program(tuple(inputs), tuple(self._equations), tuple(outputs), self._constants)

    def inputs_for(self, operands: Sequence[Var], constants: Mapping[Var, Any]) -> list[Var]:
        """Fresh variables for a body's inputs, with the values of those that are fixed at trace time.

        Tracing turns a sampler's own tables into inputs of the body, and recognition needs to read them.
        """
        inputs = [Var(var.aval) for var in operands]
        for var, operand in zip(inputs, operands):
            if operand in constants and not isinstance(constants[operand], jax.core.Tracer):
                self._constants[var] = constants[operand]
        return inputs

    def call(self, function: Callable[..., Any], operands: Sequence[Var], site: SourceInfo) -> list[Var]:
        """Adds the equations of `function(*operands)`, as if written at `site`."""
        return self.inline(trace(function, *(var.aval for var in operands))[0], operands, site)

    def inline(self, closed: Any, operands: Sequence[Var], site: SourceInfo | None) -> list[Var]:
        jaxpr, consts = compat.opened(closed)
        names = dict(zip(jaxpr.invars, operands, strict=True))
        for var, value in zip(jaxpr.constvars, consts, strict=True):
            names[var] = self._constant(var.aval, value)
        # JAX caches a library function's trace, with the stack of whichever line called it first.
        return self.add_equations(jaxpr, names, site, keep_lines=site is None or source.is_users(closed))

    def add_equations(
        self, jaxpr: Any, names: dict[Var, Var], site: SourceInfo | None = None, keep_lines: bool = True
    ) -> list[Var]:
        """`names` holds a variable for each input and constant of the jaxpr, and gains one for each other."""
        read = lambda atom: self._literal(atom) if isinstance(atom, Literal) else names[atom]
        calls = self._recogniser.calls(jaxpr, lambda var: self._concrete(names.get(var)))
        inside_calls = {member for call in calls.values() for member in call.equations}
        for equation in jaxpr.eqns:
            where = equation.source_info
            if site is not None:
                stack = where.traceback if keep_lines else site.traceback
                where = SourceInfo(stack, site.name_stack + where.name_stack)
            if call := calls.get(equation):
                if (
                    call.entry.primitive and len(call.equations) > 1
                ):  # only its stack names it in a later trace
                    where = SourceInfo(equation.source_info.traceback, where.name_stack)
                (value,) = self._library_call(call, [read(atom) for atom in call.operands], where)
                results = equation.outvars
                if len(results) > 1:
                    results = self._copy(equation, [read(atom) for atom in equation.invars], where)
                results = [
                    value if var is call.result else other for var, other in zip(equation.outvars, results)
                ]
            else:
                arguments = [read(atom) for atom in equation.invars]
                # A call's inner steps are dead by now, unless a derivative reads them: spare the work.
                if equation not in inside_calls and self._should_open(equation):
                    results = self.inline(body_of(equation), arguments, where)
                else:
                    results = self._copy(equation, arguments, where)
            names.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _should_open(self, equation: JaxprEqn) -> bool:
        if body_of(equation) is None:
            return False
        if equation.primitive.name not in CUSTOM_CALLS or self._open_custom_calls:
            return True
        return any(is_key(atom.aval) for atom in equation.invars) or "random_wrap" in vocabulary([equation])

    def _copy(self, equation: JaxprEqn, operands: list[Var], where: SourceInfo) -> Sequence[Var]:
        if equation.effects and any(map(compat.is_reference, [*equation.invars, *equation.outvars])):
            raise Refusal(
                f"`{equation.primitive.name}` uses a mutable array reference",
                source.location_of(equation),
                remedy="Write the update as `x.at[index].set(value)`.",
            )
        if (simpler := peephole(self, equation, operands, where)) is not None:
            return simpler
        if twin := self._repeats.twin_of(equation, operands):
            return twin.outvars
        outputs = [Var(var.aval) for var in equation.outvars]
        copy = equation.replace(invars=operands, outvars=outputs, source_info=where)
        self._repeats.add(copy)
        self.append(copy)
        return outputs

    def _library_call(self, call: Call, operands: list[Var], where: SourceInfo) -> list[Var]:
        entry, aval = call.entry, call.result.aval
        if entry.primitive is not None:
            if call.in_axes or len(operands) > 1:
                operands = self.call(functools.partial(aligned, call), operands, where)
            scalar = jax.core.ShapedArray((), aval.dtype)
            defaults = [self._constant(scalar, np.asarray(value, aval.dtype)) for value in entry.defaults]
            return [self.emit(entry.primitive, [*operands, *defaults], {}, aval, where)]
        if entry.opened is not None:
            sampler = batched(functools.partial(entry.opened, **call.options), call.in_axes)
            return self.call(lambda *xs: sampler(*xs).transpose(call.axis_order), operands, where)
        marker, meaning = (
            (draw_p, entry.law(call.options))
            if entry.law
            else (lookup_p, getattr(entry.function, "keywords", {}))
        )
        mark = Mark(
            entry.name, lambda *xs: [entry.function(*xs, **call.options)], meaning, [entry, call.options]
        )
        params = {"mark": mark, "in_axes": call.in_axes}
        if list(call.axis_order) == sorted(call.axis_order):
            return [self.emit(marker, operands, params, aval, where)]
        shape = tuple(aval.shape[axis] for axis in np.argsort(call.axis_order))
        draw = self.emit(marker, operands, params, aval.update(shape=shape), where)
        return self.call(lambda x: x.transpose(call.axis_order), [draw], where)

    def emit(
        self,
        primitive: Primitive,
        operands: Sequence[Var],
        params: dict[str, Any],
        aval: Any,
        where: SourceInfo,
    ) -> Var:
        result = Var(aval)
        self.append(new_jaxpr_eqn(list(operands), [result], primitive, params, set(), where))
        return result

    def alias(self, var: Var, value: Var, where: SourceInfo) -> None:
        """Defines a variable that other equations already refer to."""
        self.append(new_jaxpr_eqn([value], [var], lax.copy_p, {}, set(), where))

    def name_results(self, names: Sequence[Var], results: Sequence[Var], where: SourceInfo) -> None:
        """`alias` for the results of the last `call`. One that its last equation makes needs no copy."""
        last = self._equations[-1] if self._equations else None
        for var, value in zip(names, results, strict=True):
            if last and last.primitive.name == "scan" and value in last.outvars and results.count(value) == 1:
                last.outvars[last.outvars.index(value)] = var
                self.producer[var] = last
            else:
                self.alias(var, value, where)

    def append(self, equation: JaxprEqn) -> None:
        for var in equation.outvars:
            self.producer[var] = equation
        # Unpacking an array makes all its slices at once. Each waits for its first use, or else every
        # recovered element would send the engine through all the others again.
        name = equation.primitive.name
        if name == "slice" or (name == "squeeze" and equation.invars[0] in self._postponed):
            self._postponed[equation.outvars[0]] = equation
        else:
            self._release(equation.invars)
            self._equations.append(equation)

    def _release(self, operands: Sequence[Var]) -> None:
        for var in operands if self._postponed else ():
            chain = []
            while (equation := self._postponed.pop(var, None)) is not None:
                chain.append(equation)
                var = equation.invars[0]
            self._equations.extend(reversed(chain))

    def _constant(self, aval: Any, value: Any) -> Var:
        var = Var(aval)
        self._constants[var] = value
        return var

    def _literal(self, literal: Literal) -> Var:
        if (signature := signature_of(literal)) is None:
            return self._constant(literal.aval, literal.val)
        if signature not in self._literals:
            self._literals[signature] = self._constant(literal.aval, literal.val)
        return self._literals[signature]

    def _concrete(self, var: Atom | None) -> Any:
        value = self._constants.get(var)  # type: ignore[arg-type]
        return (
            None
            if value is None or isinstance(value, jax.core.Tracer) or is_key(jax.typeof(value))
            else value
        )
