"""A choice between draws by a hidden flag, as one law. The greatest of many such values needs that."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.draws import at_atom
from ppl._src.density.measures.finding import emitted, if_sound, is_private, part_of
from ppl._src.density.measures.measure import Measure, Values
from ppl._src.density.model import Model, is_elementwise
from ppl._src.density.rows import Derive, rows_behind
from ppl._src.density.transforms.gates import gated
from ppl._src.errors import Refusal
from ppl._src.ir.flatten import Builder
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.logspace import Pair, log_add
from ppl._src.special.logarithms import from_smaller


@dataclasses.dataclass(frozen=True, eq=False)
class Mixture(Measure):
    """`weights` holds the parts' log chances along its last axis."""

    weights: Var

    @property
    def own_parameters(self) -> Sequence[Var]:
        return [self.weights]

    def _averaged(self, logs: Sequence[Any], at: Values) -> Any:
        return log_add(*(at[self.weights][..., index] + log for index, log in enumerate(logs)))

    def support_point(self, at: Values) -> Any:
        return jnp.broadcast_to(self.parts[0].support_point(at), self.aval.shape)

    def scored(self, y: Any, at: Values) -> Any:
        """At an atom, a density counts for nothing."""
        is_mass = [at_atom(y, part.atoms(y, at))[0] | self.bounds.is_integer for part in self.parts]
        is_atom = functools.reduce(jnp.logical_or, is_mass)
        return self._averaged(
            [jnp.where(is_atom & ~own, -jnp.inf, p.scored(y, at)) for p, own in zip(self.parts, is_mass)], at
        )

    def log_tails(self, y: Any, at: Values, strict: bool = False) -> Pair:
        return from_smaller(
            *(
                self._averaged(side, at)
                for side in zip(*(part.log_tails(y, at, strict) for part in self.parts))
            )
        )


def mixed(derive: Derive, model: Model, equation: JaxprEqn) -> Offer:
    (result,), (choice, *cases) = equation.outvars, equation.invars
    onward = model.downstream([result], is_elementwise)
    if not any(
        e and e.primitive.name in ("reduce_max", "reduce_min", "sort")
        for var in onward
        for e in model.readers[var]
    ):
        return None
    if equation.primitive.name == "mul":
        flag, x = sorted(equation.invars, key=lambda var: not model.is_flag(var))
        is_gate = (
            model.is_flag(flag)
            and flag in model.varying
            and x.aval.shape == result.aval.shape
            and is_private(model, x, equation)
        )
        return (
            model.rewrite(equation, functools.partial(gated, is_flag=True), [flag, x])
            if is_gate and not model.is_flag(x)
            else None
        )
    cone, shape = model.cone(equation), result.aval.shape
    rows = rows_behind(model, [choice], shape, [equation]) if choice.aval.shape == shape else None
    parts = [part_of(model, case, cone, shape) for case in cases]
    if rows is None or not any(part.draws for part in parts):
        return None
    builder, where = Builder(), equation.source_info
    try:
        (weights,) = builder.call(
            functools.partial(rows.table, derive, range(len(cases))), rows.leaves, where
        )
    except Refusal:
        return None
    measure = Mixture(
        " or ".join(dict.fromkeys(part.name for part in parts)),
        result.aval,
        model.ranges[result],
        parts,
        weights,
    )
    replace = lambda: model.define(builder, {result: emitted(model, builder, measure, where)})
    return if_sound(measure, cone, parts, replace)
