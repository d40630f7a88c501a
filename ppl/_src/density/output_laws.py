"""The distribution function of one output of a program, whose elements must be independent."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import masks
from ppl._src.analysis.layout import Layout, layout_of
from ppl._src.density.integrate.discrete.marginal import Marginal
from ppl._src.density.inverted import Density
from ppl._src.density.measures.finding import (
    fixed,
    pushforward,
)
from ppl._src.density.measures.measure import Fixed, Measure, Values
from ppl._src.density.model import Model
from ppl._src.density.pipeline import eliminate, in_logs, likeliest, push_forward, require_independent_keys
from ppl._src.errors import Cause, Refusal
from ppl._src.ir.editor import Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.indices import clipping
from ppl._src.ir.primitives import IDENTITIES
from ppl._src.ir.program import Circuit, Program, bind, run
from ppl._src.ir.rewriting import History
from ppl._src.ir.source import location_of
from ppl._src.laws.derived import emit_draw
from ppl._src.laws.law import Atom, Law
from ppl._src.laws.logspace import Pair
from ppl._src.normalise.passes import normalise
from ppl._src.special.logarithms import from_smaller

_REMEDY = "Each element must be a monotone function of draws of its own."


@dataclasses.dataclass(frozen=True, eq=False)
class Arranged(Measure):
    """The elements of its parts, each put in one place by an equation that only moves elements."""

    equation: JaxprEqn
    layout: Layout
    steering: Values

    def _moved(self, ask: Callable[..., Sequence[Any]], *arrays: Any) -> list[Any]:
        """`ask` gives arrays for a part, from that part's share of these."""
        answers = []
        for index, part in zip(self.layout.operands, self.parts):
            back = self.layout.backward(index, masks.ALL)[1]
            found = ask(part, *(back(jnp.broadcast_to(array, self.aval.shape)) for array in arrays))
            answers.append([jnp.broadcast_to(jnp.asarray(x, self.real), part.aval.shape) for x in found])
        equation = clipping(self.equation)
        filled = lambda data: [
            data[i] if i in data else self.steering[v] for i, v in enumerate(equation.invars)
        ]
        return [bind(equation, filled(dict(zip(self.layout.operands, each))))[0] for each in zip(*answers)]

    def scored(self, y: Any, at: Values) -> Any:
        return self._moved(lambda part, x: [part.scored(x, at)], y)[0]

    def support_point(self, at: Values) -> Any:
        return self._moved(lambda part: [part.support_point(at)])[0].astype(self.aval.dtype)

    def log_tails(self, y: Any, at: Values, strict: bool = False) -> Pair:
        return tuple(self._moved(lambda part, x: part.log_tails(x, at, strict), y))  # type: ignore[return-value]

    def quantile(self, wanted: Pair, at: Values) -> Any:
        return self._moved(lambda part, *pair: [part.quantile(pair, at)], *wanted)[0]


def _measure_of(model: Model, var: Var) -> Measure:
    equation = model.graph.producer.get(var)
    if equation is None or var not in model.varying or len(model.readers[var]) > 1:
        return fixed(model, var)
    noise = pushforward(model, var, model.cone(equation))
    layout = layout_of(equation, model.graph)
    if noise or not layout or not var.aval.size:
        return noise or fixed(model, var)
    counts = (masks.count(layout.backward(i, masks.ALL)[0], layout.shapes[i]) for i in layout.operands)
    if sum(counts) != var.aval.size:
        return fixed(model, var)
    parts = [_measure_of(model, equation.invars[i]) for i in layout.operands]
    if equation.primitive.name in IDENTITIES and not isinstance(parts[0], Fixed):
        return parts[0]
    steering = {v: model.graph.static(v) for i, v in enumerate(equation.invars) if i not in layout.operands}
    return Arranged(parts[0].name, var.aval, model.ranges[var], parts, equation, layout, steering)


@dataclasses.dataclass(frozen=True, eq=False)
class OutputLaw(Measure):
    """The law of one output, given the traced constants. Its one part may also depend on hidden labels."""

    circuit: Circuit
    traced: Sequence[Var]
    has_labels: bool
    history: History

    @property
    def parameters(self) -> list[Var]:  # type: ignore[override]
        return list(self.traced)

    @property
    def has_exact_zero(self) -> bool:
        return not self.has_labels and self.parts[0].has_exact_zero

    def _filled(self, at: Values) -> Circuit:
        return self.circuit.given({var: at[var] for var in self.traced})

    def _inner(self, at: Values) -> Values:
        wanted, circuit = self.parts[0].parameters, self._filled(at)
        values = dict(circuit.constants)
        run(Graph(circuit).ancestry(wanted), values)
        return {var: values[var] for var in wanted}

    def scored(self, y: Any, at: Values) -> Any:
        sample = [jnp.broadcast_to(y, self.aval.shape)]
        density = eliminate(Density(Model.of_sampler(self._filled(at)), sample), sample, History())
        if density.refusal:
            raise likeliest(density.refusal, self.history)
        return density.per_element()[0]

    def support_point(self, at: Values) -> Any:
        if self.bounds.is_integer and not self.has_labels:  # a count's median takes a search
            point = self.parts[0].support_point(self._inner(at))
            return jnp.broadcast_to(point, self.aval.shape).astype(self.aval.dtype)
        half = jnp.full(self.aval.shape, -0.7, self.real)
        return self.quantile((half, jnp.log1p(-jnp.exp(half))), at).astype(self.aval.dtype)

    @property
    def is_discrete(self) -> bool:
        """With hidden labels, atoms cannot be listed, so they are taken to be anywhere."""
        return self.parts[0].is_discrete or (
            self.has_atoms and (self.has_labels or bool(self.parts[0].parts))
        )

    def atoms(self, y: Any, at: Values) -> list[Atom]:
        return self.parts[0].atoms(y, self._inner(at))

    def log_tails(self, y: Any, at: Values, strict: bool = False) -> Pair:
        y = jnp.broadcast_to(jnp.asarray(y, self.real), self.aval.shape)
        if self.has_labels:
            return from_smaller(*(self._averaged(y, at, strict, side) for side in range(2)))
        found = self.parts[0].log_tails(y, self._inner(at), strict)
        return tuple(jnp.where(jnp.isnan(y), jnp.nan, tail) for tail in found)  # type: ignore[return-value]

    def quantile(self, wanted: Pair, at: Values) -> Any:
        wanted = tuple(jnp.broadcast_to(jnp.asarray(x, self.real), self.aval.shape) for x in wanted)  # type: ignore[assignment]
        if self.has_labels:
            return super().quantile(wanted, at)
        return jnp.broadcast_to(self.parts[0].quantile(wanted, self._inner(at)), self.aval.shape)

    def _averaged(self, y: Any, at: Values, strict: bool, side: int) -> Any:
        """A tail, summed over the labels as a density would be: it is scored as a draw's."""
        (part,), circuit, builder = self.parts, self._filled(at), Builder()
        tail = lambda _, y, *p: jnp.where(
            jnp.isnan(y), y, part.log_tails(y, dict(zip(part.parameters, p)), strict)[side]
        )
        point = Var(self.aval.update(dtype=self.real, weak_type=False))
        (maker,) = (e for e in circuit.equations if circuit.outputs[0] in e.outvars)
        keys = [draw.invars[0] for draw in part.draws]
        if not keys:  # the labels decide everything, so the sum is over their values alone
            circuit, keys = _with_spare_key(circuit, maker)
        law = Law(part.name, tail, takes_floats=False)
        drawn = emit_draw(builder, law, keys, [point, *part.parameters], point.aval, maker.source_info)
        model, sample = Model.of_sampler(circuit.given({point: y})), [jnp.zeros_like(y)]
        model.apply(Replacement.of(builder, pinned=[drawn]))
        model.returning([drawn])
        density = eliminate(Density(model, sample), sample, History())
        try:
            if not isinstance(density, Marginal):
                raise density.refusal or Refusal("the elements are not independent")
            return density.per_element(most_shared=1)[0].astype(self.real)
        except Refusal as refusal:
            cause = likeliest(refusal, self.history)
            if cause.cause is not Cause.HIDDEN_DRAW:
                raise cause from None
            reason = "the output's elements are not independent, or their distribution function is not known"
            raise Refusal(reason, *cause.locations, remedy=_REMEDY, cause=Cause.NO_CDF) from None


def _with_spare_key(circuit: Circuit, maker: JaxprEqn) -> tuple[Circuit, list[Var]]:
    """The same circuit on one child of its key, and the other child."""
    (old,), builder = circuit.inputs, Builder()
    root = Var(old.aval)
    own, spare = builder.call(lambda key: list(jax.random.split(key)), [root], maker.source_info)
    builder.alias(old, own, maker.source_info)
    split = builder.program([root], [spare])
    equations, constants = split.equations + circuit.equations, circuit.constants | split.constants
    return Circuit(split.inputs, equations, circuit.outputs, constants), [spare]


def output_laws(program: Program) -> tuple[list[OutputLaw], dict[Var, Any]]:
    """The law of each output, and the values of their parameters."""
    history = History()
    program = normalise(program)
    require_independent_keys(program)
    circuit = (whole := in_logs(push_forward(Model.of_sampler(program), history))).circuit
    traced = {var: value for var, value in circuit.constants.items() if isinstance(value, jax.core.Tracer)}
    for draw in whole.draws():
        whole.plates.require_own(draw)
    found, seen = [], set[JaxprEqn]()
    for var in circuit.outputs:
        model = Model.of_sampler(circuit)
        model.returning([var])
        own, draws = model.circuit, model.draws()
        if shared := [draw for draw in draws if draw in seen]:
            raise Refusal("two outputs depend on one draw", location_of(shared[0]), remedy=_REMEDY)
        seen.update(draws)
        measure = _measure_of(model, var)
        if measure.obstacle:
            raise measure.obstacle
        has_labels = not model.varying.isdisjoint(measure.parameters)
        bare, bounds = own.given(dict.fromkeys(traced)), model.ranges[var]
        found.append(
            OutputLaw(measure.name, var.aval, bounds, [measure], bare, list(traced), has_labels, history)
        )
    return found, traced
