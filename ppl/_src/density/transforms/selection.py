"""`where(flag, x, y)` with a flag that is not independent of the cases, as in sample selection.

The joint density of the flag and the result is that of the flag and the case that it picks. So the pipeline
is asked for two programs, in each of which the other case is not seen.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.flags import restated
from ppl._src.density.integrate.gaussian.conditioning import are_correlated
from ppl._src.density.label import count_of
from ppl._src.density.measures.finding import fixed
from ppl._src.density.measures.measure import Measure, Values
from ppl._src.density.model import Model
from ppl._src.density.refusals import no_cdf
from ppl._src.density.rows import Derive, Rows, rows_behind, scored_draws
from ppl._src.density.transforms.flags import with_flag
from ppl._src.errors import Refusal
from ppl._src.ir.primitives import COMPARISONS, ordered
from ppl._src.ir.program import trace
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.law import ODD_FRACTION, Atom, Reference, law_of


@dataclasses.dataclass(frozen=True, eq=False)
class Selection(Measure):
    """For each value of the flag, `cases` holds rows of it and the value; or of it, and a known part."""

    cases: Sequence[tuple[Rows, Measure | None]]
    derive: Derive
    flag: Var | None = None

    @property
    def own_parameters(self) -> Sequence[Var]:
        return [*self.cases[0][0].leaves, *filter(None, [self.flag])]

    @property
    def draws(self) -> list[JaxprEqn]:
        return list(self.cases[0][0].draws)

    @property
    def holds_a_flag(self) -> bool:
        return True

    @property
    def obstacle(self) -> Refusal:
        return no_cdf()

    def support_point(self, at: Values) -> Any:
        point = min(max(1 if self.bounds.is_integer else ODD_FRACTION, self.bounds.low), self.bounds.high)
        return jnp.full(self.aval.shape, point, self.aval.dtype)

    def atoms(self, y: Any, at: Values) -> list[Atom]:
        known = (
            (code, atom) for code, (_, part) in enumerate(self.cases) if part for atom in part.atoms(y, at)
        )
        return [atom._replace(present=at[self.flag] == code) for code, atom in known]

    def scored(self, y: Any, at: Values) -> Any:
        terms, flag = [], at[self.flag]
        for code, (rows, part) in enumerate(self.cases):
            leaves = [at[var] for var in rows.leaves]
            if part:
                terms.append(rows.table(self.derive, [code], *leaves)[..., 0] + part.scored(y, at))
            else:
                own = jnp.where(flag == code, y, self.support_point(at))
                terms.append(rows.log_density(self.derive, [jnp.full_like(flag, code), own], leaves))
        return jnp.where(flag == 1, *terms[::-1])


def selected_on(derive: Derive, model: Model, equation: JaxprEqn) -> Offer:
    (result,), is_product = equation.outvars, equation.primitive.name == "mul"
    choice, *cases = (
        sorted(equation.invars, key=lambda var: not model.is_flag(var)) if is_product else equation.invars
    )
    if len(cases) != 2 - is_product or not model.is_flag(choice) or choice.aval.shape != result.aval.shape:
        return None
    flags, is_negated = [choice], False
    while found := restated(model, model.graph.producer.get(flags[-1])):
        flags, is_negated = [*flags, found[0]], is_negated != found[1]
    drawn = lambda variables: {step for step in model.graph.ancestry(variables) if model.is_draw(step)}
    shared = [
        draw for draw in drawn([choice]) & drawn(cases) if count_of(model.ranges[draw.outvars[0]]) == math.inf
    ]
    rows = rows_behind(model, [result, *flags], result.aval.shape) if shared else None
    # A test of the one draw that is kept is a cut.
    if (
        not rows
        or set(shared).isdisjoint(rows.draws)
        or sum(d.outvars[0].aval.size for d in rows.draws) == result.aval.size
    ):
        return None
    if is_product:
        return model.rewrite(
            equation, lambda flag, x: jnp.where(flag != 0, x, jnp.zeros_like(x)), [choice, *cases]
        )
    own, each = rows.sampler.descendants(rows.sampler.inputs[:1]), list[tuple[Rows, Measure | None]]()
    for case in cases[:: -1 if is_negated else 1]:
        part = dataclasses.replace(rows, sampler=rows.sampler.computing([flags[-1], *[case] * (case in own)]))
        each.append((part, None if case in own else fixed(model, case)))
    parts = [part for _, part in each if part]
    measure = Selection(
        "a value that is seen if it is selected", result.aval, model.ranges[result], parts, each, derive
    )
    try:
        if not all(part or _has_one_kind(derive, rows, measure.is_discrete) for rows, part in each):
            return None
    except Refusal:
        return None
    return with_flag(model, equation, flags[-1], measure, [equation], ())


def _has_one_kind(derive: Derive, rows: Rows, is_discrete: bool) -> bool:
    """Whether the value has a mass everywhere, or else a density."""
    references = list[Reference]()

    def look(flag: Any, y: Any, *leaves: Any) -> None:
        references.extend(
            law_of(draw).reference for draw in scored_draws(rows.derived(derive, [flag, y], leaves))
        )

    trace(look, *(var.aval for var in (*rows.sampler.outputs, *rows.leaves)))
    return is_discrete or (Reference.VOLUME in references and Reference.MIXED not in references)


def best_of_two(model: Model, equation: JaxprEqn) -> Offer:
    """`maximum(a, b)` of correlated normals is a choice by the sign of their difference."""
    sides = equation.invars
    if (
        sides[0].aval.shape != sides[1].aval.shape
        or not model.varying.issuperset(sides)
        or not are_correlated(model, *sides)
    ):
        return None
    gaps = (
        step
        for step in model.readers[sides[0]]
        if step and step.primitive.name == "sub" and set(step.invars) == set(sides)
    )
    tests = ((gap, model.only_reader(gap.outvars[0], *COMPARISONS)) for gap in gaps)
    gap, test = next(
        ((gap, test) for gap, test in tests if test and 0 in map(model.value_of, test.invars)), (None, None)
    )
    if gap is None or test is None:
        chosen = lambda a, b: jnp.where(a - b > 0 if equation.primitive.name == "max" else a - b < 0, a, b)
        return model.rewrite(equation, chosen, sides)
    is_first = (ordered(test)[1] is gap.outvars[0]) == (equation.primitive.name == "max")
    return model.rewrite(equation, jnp.where, [test.outvars[0], *gap.invars[:: 1 if is_first else -1]])
