"""Draws inside the branches of `cond` or `switch`.

p(y | index) is the density of the branch that the index picks. The other branches' draws integrate to
one, so branches may share a key.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun

from ppl._src.analysis.ranges import hull
from ppl._src.density.draws import support_point_of_draw
from ppl._src.density.measures.finding import pushforward
from ppl._src.density.model import Model
from ppl._src.density.redundancy import has_constant_outputs
from ppl._src.errors import Refusal
from ppl._src.ir.branches import branches_of
from ppl._src.ir.compat import vary_like
from ppl._src.ir.editor import Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import is_key
from ppl._src.ir.program import Circuit, Program, bind, run
from ppl._src.ir.source import location_of
from ppl._src.ir.stage import program_of
from ppl._src.laws.derived import emit_draw, packed, subkey
from ppl._src.laws.law import Law, Reference, Support, law_of


def _unpacked(array: Any, like: Sequence[Var]) -> list[Any]:
    edges = itertools.pairwise(itertools.accumulate((var.aval.size for var in like), initial=0))
    return [array] if len(like) == 1 else [array[a:b].reshape(v.aval.shape) for (a, b), v in zip(edges, like)]


def _support_point(circuit: Circuit, parameters: Sequence[Any]) -> Any:
    """What a branch makes of a point in the support of each draw, with no sampler run."""

    def binder(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        is_draw = equation.primitive is draw_p
        if any(operand is None for operand in operands[is_draw:]):
            return [None] * len(equation.outvars)
        if is_draw:
            return [vary_like(support_point_of_draw(equation, operands[1:]), equation.outvars[0].aval)]
        return bind(equation, operands)

    values = collections.defaultdict(
        lambda: None, circuit.constants | dict(zip(circuit.inputs[1:], parameters))
    )
    run(circuit.equations, values, binder)
    (output,) = circuit.outputs
    return jnp.ones(output.aval.shape, output.aval.dtype) if values[output] is None else values[output]


def _references(circuit: Circuit) -> set[Reference]:
    own = {law_of(equation).reference for equation in circuit.equations if equation.primitive is draw_p}
    return own | {Reference.COUNTING} if has_constant_outputs(circuit) else own


def mixed_branches(equation: JaxprEqn) -> Refusal:
    reason = "the branches of `cond` mix atoms with densities, and do not treat each element by itself"
    return Refusal(reason, location_of(equation), remedy="Use `jnp.where`, or a distribution object.")


class Branches:
    """The distinct, used outputs of a `cond` that depend on a key, as one array.

    Attributes:
      samplers: for each branch, the program from one key array and the other operands to that array.
    """

    def __init__(self, model: Model, cond: JaxprEqn) -> None:
        self._cond, self._builder, used = cond, Builder(), model.used(cond)
        self._operands, self._branches = branches_of(cond, model.constants)
        self._keyed = [b.descendants(var for var in b.inputs if is_key(var.aval)) for b in self._branches]
        repeats: dict[tuple[Var, ...], list[int]] = collections.defaultdict(list)
        for i, results in enumerate(zip(*(branch.outputs for branch in self._branches))):
            repeats[results] += [i] if cond.outvars[i] in used else []
        self._copies = {first: rest for first, *rest in filter(None, repeats.values())}
        self._random = [i for i in self._copies if any(self._is_random(i))]
        drawn = [cond.outvars[i] for i in self._random]
        if len({var.aval.dtype for var in drawn}) > 1 or any(is_key(var.aval) for var in drawn):
            reason = "the branches of `cond` return keys, or draws of several dtypes"
            raise Refusal(
                reason, location_of(cond), remedy="Split keys outside it, and use a `cond` for each dtype."
            )
        keys, self._others = ([v for v in self._operands if is_key(v.aval) == kind] for kind in (True, False))
        (self._key,) = self._builder.call(lambda *arrays: packed(arrays), keys, cond.source_info)

        def sampler(branch: Program, key: Any, *values: Any) -> Any:
            given = dict(zip([*keys, *self._others], [*_unpacked(key, keys), *values]))
            return packed(self._run(branch, self._random, given))

        types = [var.aval for var in (self._key, *self._others)]
        self.samplers = [
            program_of(functools.partial(sampler, b), *types)[0] for b in self._branches if drawn
        ]

    def _is_random(self, position: int) -> list[bool]:
        return [branch.outputs[position] in keyed for branch, keyed in zip(self._branches, self._keyed)]

    def _run(self, branch: Program, wanted: Sequence[int], given: dict[Var, Any]) -> list[Any]:
        return branch.computing(branch.outputs[i] for i in wanted)(*map(given.get, self._operands))

    def law(self, models: Sequence[Model], log_densities: Sequence[Any] | Refusal) -> Law:
        """For each sampler, its lifted model and the jaxpr of its log density at `(y, *other operands)`."""
        if any(model.plates.axes for model in models):
            reason = "a plate begins inside a branch of `cond`"
            raise Refusal(reason, location_of(self._cond), remedy="Put the plate around the `cond`.")
        circuits, rank = [model.circuit for model in models], self.samplers[0].outputs[0].aval.ndim
        bounds = hull(*(model.ranges[model.outputs[0]] for model in models))
        if not all(all(self._is_random(i)) for i in self._random):
            log_densities = mixed_branches(self._cond)
        if isinstance(log_densities, Refusal):
            support, unscored = Support(bounds=lambda *_: bounds), lambda *_: 0.0
            return Law("cond", unscored, support, event_rank=rank, takes_floats=False, refusal=log_densities)
        scores, types = list(map(jaxpr_as_fun, log_densities)), log_densities[0].in_avals
        log_density = lambda y, index, *p: lax.switch(index, scores, *map(vary_like, (y, *p), types))[0]
        references = [_references(circuit) for circuit in circuits]
        support = Support(
            lambda y, *p: log_density(y, *p) == -jnp.inf,
            lambda y, index, *p: lax.switch(
                index, [functools.partial(_support_point, c) for c in circuits], p
            ),
            lambda *_: bounds,
            manifold=any(own != {Reference.VOLUME} for own in references),
            varies=len(every := set().union(*references)) > 1 or Reference.MIXED in every,
            is_implicit=True,
        )
        return Law("cond", log_density, support, event_rank=rank, takes_floats=False)

    def replacement(self, law: Law | None) -> Replacement:
        """One draw from the law, if any output is random. A plain `cond` computes the other outputs."""
        builder, cond, where = self._builder, self._cond, self._cond.source_info
        operands, values = [cond.invars[0], *self._others], dict[int, Var]()
        if fixed := [i for i in self._copies if i not in self._random]:
            each = lambda branch, *xs: self._run(branch, fixed, dict(zip(self._others, xs)))
            plain = lambda i, *xs: lax.switch(i, [functools.partial(each, b) for b in self._branches], *xs)
            values |= dict(zip(fixed, builder.call(plain, operands, where)))
        if law:
            samplers, drawn = self.samplers, [cond.outvars[i] for i in self._random]
            sample = lambda key, index, *xs: lax.switch(
                index, list(map(functools.partial, samplers)), key, *xs
            )
            result = emit_draw(
                builder, law, [self._key], operands, samplers[0].outputs[0].aval, where, sample
            )
            values |= dict(zip(self._random, builder.call(lambda y: _unpacked(y, drawn), [result], where)))
        for first, value in values.items():
            for i in (first, *self._copies[first]):
                builder.alias(cond.outvars[i], value, where)
        return Replacement.of(builder)


def used_branches(model: Model, cond: JaxprEqn) -> list[Program]:
    """Each branch, with only the outputs that are read."""
    wanted = [i for i, var in enumerate(cond.outvars) if model.readers[var]]
    return [b.computing(b.outputs[i] for i in wanted) for b in branches_of(cond, model.constants)[1]]


def is_elementwise(branch: Model) -> bool:
    """Whether each random output is an elementwise function of a draw of its own."""
    makers = ((var, branch.graph.producer.get(var)) for var in branch.outputs if var in branch.varying)
    return all(maker and pushforward(branch, var, branch.cone(maker)) for var, maker in makers)


def as_select(model: Model, cond: JaxprEqn, branches: Sequence[Program]) -> Replacement:
    """Runs all of the `used_branches`, and selects. Other transforms can build on that.

    Each branch gets keys of its own. That they share none with other draws must have been checked already.
    """

    def selected(index: Any, *values: Any) -> list[Any]:
        own = lambda x, i: subkey([x], i).reshape(x.shape) if is_key(x) else x
        results = [branch(*(own(x, i) for x in values)) for i, branch in enumerate(branches)]
        return [lax.select_n(index, *cases) for cases in zip(*results)]

    builder, operands = Builder(), [cond.invars[0], *dict.fromkeys(cond.invars[1:])]
    made = builder.call(selected, operands, cond.source_info)
    return model.define(builder, dict(zip((var for var in cond.outvars if model.readers[var]), made)))
