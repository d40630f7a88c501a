"""The part of a model in which each element of an array has draws of its own, as a sampler by itself.

A rewrite that needs the law of such elements asks the whole pipeline for it, so whatever `log_prob` can
derive may be summed, redrawn or selected on.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import heapq
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.axes import axis_after, varies_along
from ppl._src.analysis.layout import moved_operands
from ppl._src.analysis.narrow import run_narrow
from ppl._src.density.integrate.discrete.hidden import HOLDER
from ppl._src.density.integrate.discrete.marginal import Marginal
from ppl._src.density.inverted import Density
from ppl._src.density.model import Model
from ppl._src.density.trails import long_axes
from ppl._src.errors import Cause, Refusal
from ppl._src.inversion.terms import overwritten
from ppl._src.ir.flatten import Builder, flat
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import WRITING, is_float, is_key
from ppl._src.ir.program import Program, attributed_to, run
from ppl._src.ir.source import location_of
from ppl._src.ir.stage import program_of
from ppl._src.laws.law import WEIGHT, law_of, parameter_axes
from ppl._src.simplify.chances import may_saturate, steps_behind
from ppl._src.special.quotient import quotient

# The pipeline: the density of a sampler at a sample. It raises its refusal.
Derive = Callable[[Program, Sequence[Any]], Density | Marginal]
Axes = dict[int, int | None]  # for each long axis of the rows, a variable's axis that runs along it
PROBES = np.array([1.0, 4.0, 20.0, 300.0, -1.0, -20.0])  # scales of made-up arguments
_SPREADING = ("broadcast_in_dim", "convert_element_type", "copy")


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """`sampler` maps a key and the `leaves` to arrays, whose leading axes have the `shape` of the rows.

    Attributes:
      alike: the axes along which all rows have one law.
      places: for each draw, its axes that run along the long axes of the rows.
    """

    sampler: Program
    leaves: Sequence[Var]
    draws: Sequence[JaxprEqn]
    shape: tuple[int, ...]
    alike: frozenset[int] = frozenset()
    places: Sequence[Sequence[Any]] = ()

    def then(self, function: Callable[..., Any], *more: Var) -> Rows:
        """With the outputs of `function(a spare key, *outputs, *more)`."""

        def longer(key: Any, *leaves: Any) -> Any:
            own, spare = jax.random.split(key)
            with (
                attributed_to(self.sampler.equations[-1])
                if self.sampler.equations
                else contextlib.nullcontext()
            ):
                return function(
                    spare, *self.sampler(own, *leaves[: len(self.leaves)]), *leaves[len(self.leaves) :]
                )

        types = [var.aval for var in (*self.sampler.inputs, *more)]
        return dataclasses.replace(self, sampler=program_of(longer, *types)[0], leaves=[*self.leaves, *more])

    def derived(self, derive: Derive, sample: Sequence[Any], leaves: Sequence[Any]) -> Density | Marginal:
        return derive(self.sampler.given(dict(zip(self.sampler.inputs[1:], leaves))), sample)

    def log_density(self, derive: Derive, sample: Sequence[Any], leaves: Sequence[Any]) -> Any:
        """A term for each row."""
        density = self.derived(derive, sample, leaves)
        if not self.shape:
            return density.total()
        is_summed = isinstance(density, Marginal)
        for draw in scored_draws(density):
            if law_of(draw).event_rank > max(0, draw.outvars[0].aval.ndim - len(self.shape)):
                reason = f"`{law_of(draw).name}` is scored for all rows at once, and each is needed by itself"
                raise Refusal(reason, location_of(draw), cause=Cause.HIDDEN_DRAW)
        width = sum(y.size for y in sample) // math.prod(self.shape)
        terms = density.per_element(*[width] * is_summed)
        return functools.reduce(jnp.add, (t.sum(tuple(range(len(self.shape), t.ndim))) for t in terms))

    def table(self, derive: Derive, values: Any, *leaves: Any) -> Any:
        """The log masses of one output's values, along a last axis. Rows that are alike share theirs."""
        (output,) = self.sampler.outputs
        scored = lambda y, *known: self.log_density(derive, [y], known)
        program = flat(scored, output.aval.update(weak_type=False), *leaves)
        first = tuple(slice(1) if axis in self.alike else slice(None) for axis in range(len(self.shape)))

        def at(value: Any) -> Any:
            inputs = [value.reshape((1,) * len(self.shape)), *leaves]
            (logs,) = run_narrow(program, inputs, [overwritten, quotient])
            return jnp.broadcast_to(logs, self.shape)[first] if logs.ndim == 0 else logs[first]

        return jax.vmap(at, out_axes=-1)(jnp.asarray(values).astype(output.aval.dtype))


def scored_draws(density: Density | Marginal) -> list[JaxprEqn]:
    circuit = density.hidden.circuit if isinstance(density, Marginal) else density.program
    return [
        e for e in circuit.equations if e.primitive is draw_p and law_of(e) not in (HOLDER, WEIGHT.meaning)
    ]


def made_up(model: Model, variables: Sequence[Var], scale: Any) -> list[Any]:
    """Their values for made-up arguments, which are small and positive at a scale of one.

    They show which outcomes a program can have. What is built on that must check it at run time.
    """
    graph, values = model.graph, dict[Var, Any]()
    steps = graph.ancestry(variables, model.varying.intersection(variables))
    made = {var for step in steps for var in step.outvars}
    read = dict.fromkeys([*(var for step in steps for var in step.invars), *variables])
    for place, var in enumerate(var for var in read if var not in made):
        rising = 0.13 + 0.01 * (place % 16) + np.linspace(0, 0.1, var.aval.size).reshape(var.aval.shape)
        own = jnp.asarray(
            scale * rising if is_float(var.aval) else jnp.full(var.aval.shape, abs(scale))
        ).astype(var.aval.dtype)
        values[var] = graph.static(var) if graph.is_static(var) else own
    run(steps, values)
    return [values[var] for var in variables]


def keeps_rows_apart(model: Model, starts: Sequence[Var], shape: tuple[int, ...]) -> bool:
    """Whether all that follows from these variables has their leading axes, and reads each row by itself."""
    rows: Axes = {axis: axis for axis, size in enumerate(shape) if size > 1}
    reached = model.downstream(starts)
    reads = (
        (step, i)
        for var in reached
        for step in filter(None, model.readers[var])
        for i, v in enumerate(step.invars)
        if v is var
    )
    is_apart = lambda step, i: (
        step.outvars[0].aval.shape[: len(shape)] == shape and _operand_axes(model, step, i, rows) == rows
    )
    return not rows or all(is_apart(*read) for read in reads)


def _operand_axes(model: Model, equation: JaxprEqn, position: int, axes: Axes) -> Axes:
    """Where it cannot be told whether the operand runs along an axis, that axis is left out."""
    shape, after = equation.invars[position].aval.shape, equation.outvars[0].aval.shape
    if equation.primitive is draw_p:
        own = parameter_axes(equation, position)
    elif equation.primitive.name in WRITING and position not in moved_operands(equation):
        own = {}
    else:
        moved = {
            axis_after(equation, model.graph, {position: a}): a for a in long_axes(equation.invars[position])
        }
        own = {axis: moved.get(axis) for axis in range(len(after))}
    found = {row: own[axis] for row, axis in axes.items() if axis in own}
    is_whole = lambda row, axis: axis is not None and shape[axis] == after[axes[row]]
    return {row: axis if is_whole(row, axis) else None for row, axis in found.items()}


def rows_behind(
    model: Model, outputs: Sequence[Var], shape: tuple[int, ...], ends: Sequence[JaxprEqn] = ()
) -> Rows | None:
    """What only the outputs read, as far back as each element has its own. None if nothing is drawn.

    The `ends` may read an output too, in place of the step that makes it.
    """
    graph, rows = model.graph, [axis for axis, size in enumerate(shape) if size > 1]
    axes: dict[Var, Axes | None] = {var: {axis: axis for axis in rows} for var in outputs}
    inside, reads = dict[JaxprEqn, None](), list[tuple[Var, Axes]]()
    is_own = lambda found: len(found) == len(rows) and None not in found.values()
    latest_first = lambda var: (*(-index for index in model.rank[graph.producer[var]]), 1)
    waiting = [(latest_first(var), i, var) for i, var in enumerate(outputs) if var in graph.producer]
    heapq.heapify(waiting)
    while waiting:
        var = heapq.heappop(waiting)[-1]
        equation, own = graph.producer[var], axes[var]
        is_private = (var in outputs and not ends) or all(
            e in inside or e in ends for e in model.readers[var]
        )
        if (
            equation in inside
            or own is None
            or not is_private
            or var not in model.varying
            or len(equation.outvars) > 1
        ):
            continue
        is_draw = model.is_draw(equation)
        operands = [
            (v, _operand_axes(model, equation, i, own))
            for i, v in enumerate(equation.invars)
            if not is_key(v.aval)
        ]
        if is_draw and any(axis >= var.aval.ndim - law_of(equation).event_rank for axis in own.values()):
            continue
        if not is_draw and (
            len(operands) < len(equation.invars) or not any(is_own(found) for _, found in operands)
        ):
            continue
        inside[equation] = None
        reads += operands
        for operand, found in operands:
            axes[operand] = found if is_own(found) and axes.get(operand, found) == found else None
            if operand in graph.producer and operand in model.varying:
                heapq.heappush(waiting, (latest_first(operand), len(reads) + len(waiting), operand))
    draws = [e for e in inside if e.primitive is draw_p]
    made = {equation.outvars[0] for equation in inside}
    if not draws or not all(shape) or model.plates.axes:
        return None
    reads = [(var, found) for var, found in reads if var not in made]
    reads += [(var, {axis: axis for axis in rows}) for var in outputs if var not in made]
    if not model.downstream(made).keys().isdisjoint(var for var, _ in reads):
        return None
    is_same = lambda var, found, row: (
        row in found and (found[row] is None or not varies_along(graph, var, found[row]))
    )
    # A derived law, or an object's, may hold arrays of its own.
    places: Any = {draw: axes[draw.outvars[0]] for draw in draws}
    is_plain = lambda draw, row: (
        places[draw][row] < len(draw.params["in_axes"])
        or (law_of(draw).takes_floats or bool(law_of(draw).parameter_ranks))
    )
    alike = [
        row
        for row in rows
        if all(is_same(*read, row) for read in reads) and all(is_plain(d, row) for d in draws)
    ]
    sampler, leaves = _sampler(model, inside, outputs, [var for var, _ in reads])
    return Rows(
        sampler,
        leaves,
        draws,
        shape,
        frozenset(alike),
        [[places[d][row] for row in rows] for d in draws],
    )


def _sampler(
    model: Model, inside: dict[JaxprEqn, None], outputs: Sequence[Var], read: Sequence[Var]
) -> tuple[Program, list[Var]]:
    """The steps that spread a known value, or make a probability of it, come along."""
    graph, builder, steps = model.graph, Builder(), dict(inside)
    for var in (var for var in dict.fromkeys(read) if not graph.is_static(var)):
        behind = steps_behind(graph, var, {graph.origin(out, _SPREADING) for out in model.outputs})
        steps |= dict.fromkeys(
            behind if may_saturate(behind) else graph.ancestry([var], [graph.origin(var, _SPREADING)])
        )
    ordered, made = sorted(steps, key=model.rank.__getitem__), {step.outvars[0] for step in steps}
    draws = [step for step in ordered if step.primitive is draw_p]
    root = Var(draws[0].invars[0].aval.update(shape=()))
    own_keys = lambda key: [
        jax.random.split(k, d.invars[0].aval.shape) if d.invars[0].aval.ndim else k
        for k, d in zip(jax.random.split(key, len(draws)), draws)
    ]
    keyed = builder.program((), builder.call(own_keys, [root], draws[0].source_info))
    keys = dict(zip(draws, keyed.outputs))
    ordered = [
        step.replace(invars=[keys[step], *step.invars[1:]]) if step in keys else step for step in ordered
    ]
    given = (*(var for step in ordered for var in step.invars), *outputs)
    known = [var for var in dict.fromkeys(given) if var not in made and var not in keyed.outputs]
    constants = {var: graph.static(var) for var in known if graph.is_static(var)}
    leaves = [var for var in known if var not in constants]
    return Program(
        (root, *leaves), (*keyed.equations, *ordered), tuple(outputs), keyed.constants | constants
    ), leaves
