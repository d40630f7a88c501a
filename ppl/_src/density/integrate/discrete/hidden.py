"""The program of a stalled derivation, with its hidden labels as values that may be assumed."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.intervals import Interval
from ppl._src.density.draws import log_mass
from ppl._src.density.integrate.discrete.states import MarkovChain, cut_loose
from ppl._src.density.inverted import Density
from ppl._src.density.label import MAX_STATES, Label, count_of, too_many_states
from ppl._src.density.lifting.branches import mixed_branches
from ppl._src.density.measures.measure import Fixed
from ppl._src.errors import SAMPLE_IT, Refusal
from ppl._src.inversion.derivation import Derivation
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.markers import draw_p
from ppl._src.ir.program import Program
from ppl._src.ir.source import location_of
from ppl._src.laws.derived import emit_draw, subkey
from ppl._src.laws.law import Law, law_of

# A draw that is never scored. It is there so that the derivation computes its parameters.
HOLDER = Law("hidden label", lambda x, *_: 0.0)


def _label_of(derivation: Derivation, draw: JaxprEqn) -> Label | None:
    (var,), law = draw.outvars, law_of(draw)
    if derivation.cells[var].top() or not law.discrete or law.event_rank:
        return None
    if law.support.holds_items and all(axes[1] is None for axes in draw.params["in_axes"]):
        places = Interval(0, draw.invars[1].aval.size - 1, True)
        if count_of(places) < count_of(derivation.ranges[var]):
            return Label(Var(var.aval.update(dtype=jnp.dtype(jnp.int32))), places, draw)
    return Label(var, derivation.ranges[var], draw) if count_of(derivation.ranges[var]) < jnp.inf else None


def _computed_from(program: Program, roots: Iterable[Var]) -> set[Var]:
    """The roots, and what is computed from them other than by drawing."""
    found = set(roots)
    for equation in program.equations * 2:  # a hoisted loop may stand before the draws that it reads
        if equation.primitive is not draw_p and not found.isdisjoint(equation.invars):
            found.update(equation.outvars)
    return found


@dataclasses.dataclass(frozen=True)
class Hidden:
    """`program` lacks the labels' draws, whose variables must be given as constants."""

    program: Program
    drawn: Sequence[Label]
    chains: Sequence[MarkovChain]

    @property
    def labels(self) -> list[Label]:
        return list(dict.fromkeys([*self.drawn, *(label for chain in self.chains for label in chain.labels)]))

    def assuming(self, values: Mapping[Var, Any], sample: Sequence[Any]) -> Density:
        program = dataclasses.replace(self.program, constants=self.program.constants | dict(values))
        return Density(program, sample, is_plain=True)

    def priors(self, derivation: Derivation, values: Mapping[Var, Any]) -> list[tuple[Var, Any]]:
        """The labels' own terms, each with a variable of its plate."""

        def known(var: Var, equation: JaxprEqn) -> Any:
            if not derivation.cells[var].top():
                reason = (
                    "the law of a hidden label depends on a draw that cannot be recovered from the sample"
                )
                raise Refusal(reason, location_of(equation), remedy=SAMPLE_IT)
            return derivation.cells[var].value

        terms = []
        for draw, label in ((label.equation, label) for label in self.drawn):
            operands = [known(var, draw) for var in draw.invars[1:]]
            x = values[label.var] if label.var in draw.outvars else known(draw.outvars[0], draw)
            term = log_mass(derivation, draw, x)
            if label.var not in draw.outvars:  # equal items share their mass
                term -= jnp.log((operands[0] == x[..., None]).sum(-1).astype(term.dtype))
            terms.append((draw.invars[0], term))
        key = self.drawn[0].equation.invars[0]
        for state in (state for chain in self.chains for state in chain.states):
            first, (low, high, _) = known(state.first, state.start.equation), state.start.span
            is_state = (first >= low) & (first <= high) & (first == jnp.floor(first))
            terms.append((key, jnp.where(is_state, _requiring(values[state.start.var] == first), jnp.nan)))
            if state.computed:
                terms.append(
                    (key, _requiring(values[state.after.var] == known(state.computed, state.start.equation)))
                )
        return terms


def _requiring(condition: Any) -> Any:
    return jnp.where(condition, 0.0, -jnp.inf)


def hidden_labels(density: Density) -> Hidden | None:
    """Takes every finite draw that was not recovered for hidden, which is never wrong."""
    derivation, program = density.derivation, density.program
    found = [label for draw in density.draws if (label := _label_of(derivation, draw))]
    drawn = [label for label in found if label.count <= MAX_STATES]
    if found and not drawn:
        raise too_many_states(found)
    if not drawn:
        return None
    for draw in (draw for draw in density.draws if law_of(draw).support.varies):
        raise mixed_branches(draw)
    draws, outputs, chains = [label.equation for label in drawn], program.outputs, []
    labelled = _computed_from(program, (draw.outvars[0] for draw in draws))
    unknown = (
        draw.outvars[0]
        for draw in density.draws
        if draw not in draws and not derivation.cells[draw.outvars[0]].top()
    )
    noisy = set(unknown)
    for scan in [
        e for e in program.equations if e.primitive.name == "scan" and not labelled.isdisjoint(e.invars)
    ]:
        if cut := cut_loose(program, scan, labelled, drawn, derivation.ranges):
            program, chain = cut
            chains.append(chain)
    states = (label.var for chain in chains for label in chain.labels)
    determined = _computed_from(program, [*(draw.outvars[0] for draw in draws), *states]) - _computed_from(
        program, noisy
    )

    builder, where, keys = Builder(), draws[0].source_info, [draw.invars[0] for draw in draws]
    spare_key = lambda index: builder.call(lambda *k: subkey(k, index), keys, where)
    for draw, label in zip(draws, drawn):
        if label.var not in draw.outvars:
            (item,) = builder.call(lambda items, index: items[index], [draw.invars[1], label.var], where)
            builder.alias(draw.outvars[0], item, where)
    wanted = [*program.outputs[len(outputs) :], *(var for draw in draws for var in draw.invars[1:])]
    emit_draw(builder, HOLDER, spare_key(0), wanted, draws[0].outvars[0].aval, where)

    def shown(index: int, var: Var) -> Var:
        """An output that the labels decide is an atom."""
        if var not in determined:
            return var
        atom = Fixed("a function of hidden labels", var.aval, derivation.ranges[var], (), var)
        return atom.emit(builder, Graph(program), spare_key(index), where, set(program.outputs) - {var})

    outputs = tuple(shown(index, var) for index, var in enumerate(outputs, 1))
    added = builder.program((), ())
    equations = (*(e for e in program.equations if e not in draws), *added.equations)
    return Hidden(
        Program(program.inputs, equations, outputs, program.constants | added.constants), drawn, chains
    )
