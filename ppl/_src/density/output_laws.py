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
from ppl._src.analysis.plates import Plates
from ppl._src.density.integrate.discrete.output import Marginal
from ppl._src.density.inverted import Density, require_independent_keys
from ppl._src.density.measures.measure import Fixed, Measure, Values
from ppl._src.density.model import Scope
from ppl._src.density.pipeline import density_of, likeliest, with_hidden_draws
from ppl._src.density.rewriting import Record, with_derived_draws
from ppl._src.errors import Refusal
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import IDENTITIES
from ppl._src.ir.program import Program, bind
from ppl._src.ir.source import location_of
from ppl._src.laws.derived import emit_draw, in_order
from ppl._src.laws.law import Atom, Law
from ppl._src.laws.logspace import Pair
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
        equation = self.equation
        if "fill_value" in equation.params:
            equation = equation.replace(params=equation.params | {"fill_value": None})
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


def _measure_of(scope: Scope, var: Var) -> Measure:
    equation = scope.graph.producer.get(var)
    if equation is None or var not in scope.random or len(scope.readers[var]) > 1:
        return scope.fixed(var)
    chain = scope.chain(var, scope.cone(equation))
    layout = layout_of(equation, scope.graph)
    if chain or not layout or not var.aval.size:
        return chain or scope.fixed(var)
    counts = (masks.count(layout.backward(i, masks.ALL)[0], layout.shapes[i]) for i in layout.operands)
    if sum(counts) != var.aval.size:
        return scope.fixed(var)
    parts = [_measure_of(scope, equation.invars[i]) for i in layout.operands]
    if equation.primitive.name in IDENTITIES and not isinstance(parts[0], Fixed):
        return parts[0]
    steering = {v: scope.graph.static(v) for i, v in enumerate(equation.invars) if i not in layout.operands}
    return Arranged(parts[0].name, var.aval, scope.ranges[var], parts, equation, layout, steering)


@dataclasses.dataclass(frozen=True, eq=False)
class OutputLaw(Measure):
    """Its parameters are the program's traced constants. Its one part's may depend on hidden labels."""

    program: Program
    traced: Sequence[Var]
    has_labels: bool
    record: Record

    @property
    def parameters(self) -> list[Var]:  # type: ignore[override]
        return list(self.traced)

    def _filled(self, at: Values) -> Program:
        return dataclasses.replace(
            self.program, constants=self.program.constants | {v: at[v] for v in self.traced}
        )

    def _inner(self, at: Values) -> Values:
        wanted = self.parts[0].parameters
        return dict(zip(wanted, dataclasses.replace(self._filled(at).computing(wanted), inputs=())()))

    def scored(self, y: Any, at: Values) -> Any:
        return density_of(self._filled(at), [jnp.broadcast_to(y, self.aval.shape)]).per_element()[0]

    def support_point(self, at: Values) -> Any:
        half = jnp.full(self.aval.shape, -0.7, self.real)
        return self.quantile((half, jnp.log1p(-jnp.exp(half))), at).astype(self.aval.dtype)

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
        (part,), program, builder = self.parts, self._filled(at), Builder()
        tail = lambda _, y, *p: jnp.where(
            jnp.isnan(y), y, part.log_tails(y, dict(zip(part.parameters, p)), strict)[side]
        )
        point = Var(self.aval.update(dtype=self.real, weak_type=False))
        (maker,) = (e for e in program.equations if program.outputs[0] in e.outvars)
        keys = [draw.invars[0] for draw in part.draws]
        if not keys:  # the labels decide everything, so the sum is over their values alone
            program, keys = _with_spare_key(program, builder, maker)
        law = Law(part.name, tail, takes_floats=False)
        drawn = emit_draw(builder, law, keys, [point, *part.parameters], point.aval, maker.source_info)
        added = builder.program((), ())
        equations, constants = (*program.equations, *added.equations), program.constants | added.constants
        program = in_order(Program(program.inputs, equations, (drawn,), constants | {point: y}))
        sample = [jnp.zeros_like(y)]
        density = with_hidden_draws(Density(program, sample, is_plain=True), sample, Record())
        try:
            if not isinstance(density, Marginal):
                raise density.refusal or Refusal("the elements are not independent")
            return density.per_element(independent=True)[0].astype(self.real)
        except Refusal as refusal:
            cause = likeliest(refusal, self.record)
            if "cannot be recovered" not in cause.reason:
                raise cause from None
            reason = "the output's elements are not independent, or their distribution function is not known"
            raise Refusal(reason, *cause.locations, remedy=_REMEDY) from None


def _with_spare_key(program: Program, builder: Builder, maker: JaxprEqn) -> tuple[Program, list[Var]]:
    """The same program on one child of its key, and the other child."""
    (old,) = program.inputs
    root = Var(old.aval)
    own, spare = builder.call(lambda key: list(jax.random.split(key)), [root], maker.source_info)
    builder.alias(old, own, maker.source_info)
    return dataclasses.replace(program, inputs=(root,)), [spare]


def output_laws(program: Program) -> tuple[list[OutputLaw], dict[Var, Any]]:
    """One for each output, and the values of their parameters."""
    require_independent_keys(program)
    record = Record()
    program = with_derived_draws(program, Density, density_of, record)
    traced = {var: value for var, value in program.constants.items() if isinstance(value, jax.core.Tracer)}
    graph, found, seen = Graph(program), [], set[JaxprEqn]()
    keyed = program.descendants(program.inputs)
    plates = Plates(program)
    for draw in (e for e in program.equations if e.primitive is draw_p and e.invars[0] in keyed):
        plates.require_own(draw)
    for var in program.outputs:
        draws = [e for e in graph.ancestry([var]) if e.primitive is draw_p and e.invars[0] in keyed]
        if shared := [draw for draw in draws if draw in seen]:
            raise Refusal("two outputs depend on one draw", location_of(shared[0]), remedy=_REMEDY)
        seen.update(draws)
        own = in_order(dataclasses.replace(program, outputs=(var,)))
        scope = Scope(own, Density)
        measure = _measure_of(scope, var)
        if measure.obstacle:
            raise measure.obstacle
        has_labels = not scope.random.isdisjoint(measure.parameters)
        bare = dataclasses.replace(own, constants=own.constants | dict.fromkeys(traced))
        found.append(
            OutputLaw(
                measure.name, var.aval, scope.ranges[var], [measure], bare, list(traced), has_labels, record
            )
        )
    return found, traced
