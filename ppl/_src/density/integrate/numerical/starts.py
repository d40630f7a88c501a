"""Other forms of a program, in which different values can be hidden."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.layout import layout_of
from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.gaussian.indexing import numbered
from ppl._src.density.integrate.numerical.hiding import simulator_of
from ppl._src.density.integrate.numerical.integrand import Hiding
from ppl._src.density.model import Model
from ppl._src.density.noise import guess_noise
from ppl._src.density.simulator import Draw
from ppl._src.ir.editor import Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.primitives import is_float
from ppl._src.ir.program import Program
from ppl._src.ir.rewriting import History, Phase, Rewrite, sweep
from ppl._src.ir.stage import program_of
from ppl._src.laws.law import law_of

MIN_STEPS = 9  # of a series that is worth hiding by its states
MAX_COLUMNS = 4


def as_it_is(program: Program, sample: Sequence[Any]) -> Hiding:
    simulator = simulator_of(program)
    return Hiding(simulator, dict(zip(simulator.names, sample)))


def _states(model: Model) -> Iterator[Var]:
    """The stacks of the random states of loops and running totals. The model is given those that it lacks."""
    for step in [step for step in model.equations if not model.varying.isdisjoint(step.invars)]:
        if step.primitive.name == "cumsum" and step.invars[0].aval.shape[step.params["axis"]] >= MIN_STEPS:
            yield from (var for var in step.outvars if is_float(var.aval))
        elif step.primitive.name == "scan" and (loop := model.loop(step)).length >= MIN_STEPS:
            made = {var for equation in loop.body.equations for var in equation.outvars}
            states = [
                var for var in dict.fromkeys(loop.successors.values()) if var in made and is_float(var.aval)
            ]
            stacks = {inner: outer for outer, inner in loop.stacks.items() if model.readers[outer]}
            longer, added = loop.stacking(lacking := [var for var in states if var not in stacks])
            if added:
                longer.emit(builder := Builder(), {*model.used(step), *added})
                model.apply(Replacement.of(builder, pinned=added))
            yield from map((stacks | dict(zip(lacking, added))).__getitem__, states)


def _has_its_own(noise: Mapping[str, frozenset[Draw]], name: str) -> bool:
    """Whether the name has continuous noise that is no other's."""
    others = frozenset[Draw]().union(*(draws for other, draws in noise.items() if other != name))
    return bool(noise[name]) and not any(draw.law.discrete or draw in others for draw in noise[name])


def with_states(program: Program, sample: Sequence[Any]) -> Hiding | None:
    """Hides the states of each latent series: a term reads only two of those, but every earlier shock."""
    model = Model.of_sampler(program)
    if not (states := [var for var in _states(model) if var not in program.outputs]):
        return None
    model.returning([*program.outputs, *states])
    whole = model.program
    simulator = simulator_of(whole)
    scored, kept = list(simulator.names)[: len(sample)], list[str]()
    for name in list(simulator.names)[: len(sample) - 1 : -1]:
        noise = {
            key: own.draws for key, own in guess_noise(simulator, [*scored, *kept, name], (), True).items()
        }
        if all(_has_its_own(noise, state) for state in (*kept, name)):
            kept.append(name)
    if not kept:
        return None
    states = [simulator.names[name] for name in kept]
    found = as_it_is(
        whole.computing([*program.outputs, *states]), [*sample, *(jnp.zeros_like(v.aval) for v in states)]
    )
    gaps = {
        name: np.ones(var.aval.shape, bool) for name, var in zip(list(found.sample)[len(sample) :], states)
    }
    return Hiding(found.simulator, found.sample, gaps=gaps)


def _picked_from(graph: Graph, var: Var) -> tuple[Var, np.ndarray]:
    """The array of which the variable holds some elements, once each, and their flat places."""
    step = graph.producer.get(var)
    if step is None or (layout := layout_of(step, graph)) is None or list(layout.operands) != [0]:
        return var, numbered(var.aval.shape)
    whole, before = _picked_from(graph, step.invars[0])
    places = np.asarray(layout.forward([before], -1))
    is_once = places.size and places.min() >= 0 and np.bincount(places.ravel()).max() == 1
    return (whole, places) if is_once else (var, numbered(var.aval.shape))


def with_gaps(program: Program, sample: Sequence[Any]) -> Hiding | None:
    """Hides the elements that an output skips, since those that it shows later may depend on them."""
    graph = Graph(program)
    picks = {i: _picked_from(graph, var) for i, var in enumerate(program.outputs) if var.aval.size}
    picks = {i: (whole, places) for i, (whole, places) in picks.items() if places.max() >= places.size}
    if not picks or len({whole for whole, _ in picks.values()}) < len(picks):
        return None
    fuller = program.computing(picks[i][0] if i in picks else var for i, var in enumerate(program.outputs))
    cut = lambda key: [
        x.ravel()[: picks[i][1].max() + 1] if i in picks else x for i, x in enumerate(fuller(key))
    ]
    filled, gaps = list(sample), {}
    for index, (_, places) in picks.items():
        filled[index] = jnp.zeros(places.max() + 1, sample[index].dtype).at[places].set(sample[index])
        gaps[str(index)] = np.bincount(places.ravel()) == 0
    found = as_it_is(program_of(cut, program.inputs[0].aval)[0], filled)
    return Hiding(found.simulator, found.sample, gaps=gaps, places={str(i): p for i, (_, p) in picks.items()})


def _in_columns(model: Model, draw: JaxprEqn) -> Replacement | None:
    law, (var,) = law_of(draw), draw.outvars
    axes = [axis for axis, size in enumerate(var.aval.shape) if 1 < size <= MAX_COLUMNS]
    is_mixed = any(other.aval.size < var.aval.size for other in model.downstream([var]))
    if not (axes and is_mixed) or law.event_rank or law.parameter_ranks != () or not law.takes_floats:
        return None
    edit, axis = Edit(model, draw), axes[-1]
    parameters = [edit.aligned(draw, position) for position in range(1, len(draw.invars))]
    aval = jax.core.ShapedArray(var.aval.shape[:axis] + var.aval.shape[axis + 1 :], var.aval.dtype)
    part = lambda p, i: edit.call(lambda x: jax.lax.index_in_dim(x, i, axis, False), p) if p.aval.ndim else p
    columns = [
        edit.draw(law, [draw], [part(p, i) for p in parameters], aval, i) for i in range(var.aval.shape[axis])
    ]
    edit.define(var, edit.call(lambda *own: jnp.stack(own, axis), *columns))
    return edit.done()


def _term_by_term(model: Model, total: JaxprEqn) -> Replacement | None:
    """So that the last term is found by subtraction, and not by a search."""
    (var,), (axis, *others) = total.invars, total.params["axes"] or [None]
    if axis is None or others or not 1 < var.aval.shape[axis] <= MAX_COLUMNS:
        return None
    terms = lambda x: (jax.lax.index_in_dim(x, i, axis, False) for i in range(x.shape[axis]))
    return model.rewrite(total, lambda x: functools.reduce(jnp.add, terms(x)), [var])


def by_columns(program: Program, sample: Sequence[Any]) -> Hiding | None:
    """Makes a draw of each of a few combined columns, so that one can be noise and the others hidden."""
    model = Model.of_sampler(program)
    for draw in model.draws():
        if replacement := _in_columns(model, draw):
            model.apply(replacement)
    if not model.edits:
        return None
    sweep(model, Phase("short sums", [Rewrite(["reduce_sum"], _term_by_term)]), History())
    return as_it_is(model.program, sample)
