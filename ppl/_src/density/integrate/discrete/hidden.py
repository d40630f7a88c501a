"""The program of a stalled derivation, with its hidden labels as values that may be assumed."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.intervals import Interval
from ppl._src.density.diagnosis import hidden_from
from ppl._src.density.draws import log_terms
from ppl._src.density.integrate.discrete.states import cut_loose
from ppl._src.density.inverted import Density
from ppl._src.density.label import MAX_STATES, Label, MarkovChain, count_of, too_many_states
from ppl._src.density.lifting.branches import mixed_branches
from ppl._src.density.measures.measure import Fixed
from ppl._src.density.model import Model, is_computed
from ppl._src.inversion.derivation import Derivation
from ppl._src.ir.editor import Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.markers import draw_p
from ppl._src.ir.program import Circuit
from ppl._src.laws.derived import emit_draw, subkey
from ppl._src.laws.law import Law, law_of

# A draw that is never scored. It is there so that the derivation computes its parameters.
HOLDER = Law("hidden label", lambda x, *_: 0.0)


def _label_of(derivation: Derivation, draw: JaxprEqn) -> Label | None:
    (var,), law = draw.outvars, law_of(draw)
    if derivation.cells[var].top() or not law.gives_labels:
        return None
    if law.support.holds_items and all(axes[1] is None for axes in draw.params["in_axes"]):
        places = Interval(0, draw.invars[1].aval.size - 1, True)
        if count_of(places) < count_of(derivation.ranges[var]):
            return Label(Var(var.aval.update(dtype=jnp.dtype(jnp.int32))), places, draw)
    return Label(var, derivation.ranges[var], draw) if count_of(derivation.ranges[var]) < jnp.inf else None


@dataclasses.dataclass(frozen=True)
class Hidden:
    """A model whose labels are no longer drawn: `circuit` takes them as inputs, after its key."""

    circuit: Circuit
    drawn: Sequence[Label]
    chains: Sequence[MarkovChain]

    @property
    def labels(self) -> list[Label]:
        return list(dict.fromkeys([*self.drawn, *(label for chain in self.chains for label in chain.labels)]))

    def assuming(self, values: Mapping[Var, Any], sample: Sequence[Any]) -> Density:
        return Density(Model.of_sampler(self.circuit.given(values)), sample)

    def priors(self, derivation: Derivation, values: Mapping[Var, Any]) -> list[tuple[Var, Any]]:
        """The labels' own terms, each with a variable of its plate."""

        def known(var: Var, equation: JaxprEqn) -> Any:
            if not derivation.cells[var].top():
                draws = [
                    step
                    for step in self.circuit.equations
                    if step.primitive is draw_p and law_of(step) is not HOLDER
                ]
                raise hidden_from(derivation, draws, equation, [var])
            return derivation.cells[var].value

        terms = []
        for draw, label in ((label.equation, label) for label in self.drawn):
            operands = [known(var, draw) for var in draw.invars[1:]]
            x = values[label.var] if label.var in draw.outvars else known(draw.outvars[0], draw)
            term = log_terms(draw, x, operands)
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


def _joined(model: Model, chains: list[MarkovChain], new: MarkovChain, scan: JaxprEqn) -> list[MarkovChain]:
    """A loop that steps through the states of an earlier one makes one chain with it."""
    shape = lambda chain: (chain.states[0].before.var.aval.shape, chain.reverse)
    for chain in chains:
        moved = model.downstream(label.var for label in chain.labels)
        if shape(chain) == shape(new) and not moved.keys().isdisjoint(scan.invars):
            both = MarkovChain([*chain.states, *new.states], new.reverse)
            return [both if other is chain else other for other in chains]
    return [*chains, new]


def label_draws(density: Density) -> list[Label]:
    return [label for draw in density.draws if (label := _label_of(density.derivation, draw))]


def hidden_labels(density: Density, finds_chains: bool = True) -> Hidden | None:
    """Treats as hidden every draw with finitely many values that the derivation did not recover."""
    derivation, program = density.derivation, density.program
    found = label_draws(density)
    drawn = [label for label in found if label.count <= MAX_STATES]
    if found and not drawn:
        raise too_many_states(found)
    if not drawn:
        return None
    for draw in (draw for draw in density.draws if law_of(draw).support.varies):
        raise mixed_branches(draw)
    model, draws, chains = Model.of_sampler(program), [label.equation for label in drawn], list[MarkovChain]()
    labels = [draw.outvars[0] for draw in draws]
    labelled = model.downstream(labels, is_computed)
    for scan in (e for e in program.equations if finds_chains and e.primitive.name == "scan"):
        is_labelled = scan in model.rank and any(var in labelled for var in scan.invars)
        if is_labelled and (cut := cut_loose(model, scan, labelled, drawn, derivation.ranges)):
            chains = _joined(model, chains, cut[1], scan)
            model.apply(cut[0])
    others = (draw.outvars[0] for draw in density.draws if draw not in draws)
    noisy = model.downstream((var for var in others if not derivation.cells[var].top()), is_computed)
    states = (label.var for chain in chains for label in chain.labels)
    determined = model.downstream([*labels, *states], is_computed).keys() - noisy

    builder, where, keys = Builder(), draws[0].source_info, [draw.invars[0] for draw in draws]
    spare_key = lambda index: builder.call(lambda *k: subkey(k, index), keys, where)
    for draw, label in zip(draws, drawn):
        if label.var not in draw.outvars:
            (item,) = builder.call(lambda items, index: items[index], [draw.invars[1], label.var], where)
            builder.alias(draw.outvars[0], item, where)
    wanted = [*model.pinned, *(var for draw in draws for var in draw.invars[1:])]
    holder = emit_draw(builder, HOLDER, spare_key(0), wanted, labels[0].aval, where)

    def shown(index: int, var: Var) -> Var:
        """An output that the labels decide is an atom."""
        if var not in determined:
            return var
        atom = Fixed("a function of hidden labels", var.aval, derivation.ranges[var], (), var)
        exact = {*program.outputs, *model.pinned} - {var}
        return atom.emit(builder, model.graph, spare_key(index), where, exact)

    outputs = [shown(index, var) for index, var in enumerate(program.outputs, 1)]
    model.apply(Replacement.of(builder, [label.var for label in drawn], [holder, *outputs, *labels]))
    model.returning(outputs, [holder, *labels])
    return Hidden(model.circuit, drawn, chains)
