"""A program that constructs rewrite in place, and the questions that they ask of it."""

from __future__ import annotations

import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.ranges import Ranges
from ppl._src.density.measures.maps import Map
from ppl._src.density.measures.measure import Fixed, Measure
from ppl._src.density.measures.powers import specialised
from ppl._src.density.measures.pushforward import Pushforward, working_dtype
from ppl._src.errors import Refusal
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.markers import custom_inverse_p, draw_p
from ppl._src.ir.primitives import ELEMENTWISE, IDENTITIES, is_key
from ppl._src.ir.program import Program
from ppl._src.ir.source import location_of
from ppl._src.laws.derived import Deriver, in_order
from ppl._src.laws.law import Law, law_of

MAX_DEPTH = 6  # of constructs within constructs; each at least doubles the derived code

# Looks at one equation, and says whether it rewrote anything.
Construct = Callable[["Scope", JaxprEqn], bool]
Cone = list[JaxprEqn]
_SAME_VALUE = ("copy", "broadcast_in_dim", "stop_gradient", "pvary")


def is_elementwise(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if equation.primitive is custom_inverse_p:
        return equation.params["mark"].name == "monotone"
    return len(equation.outvars) == 1 and (name in ELEMENTWISE or name in IDENTITIES)


class Scope:
    """`readers` lists the equations that read each variable; None stands for the program's outputs."""

    def __init__(self, program: Program, derive: Deriver) -> None:
        self._source, self.derive = program, derive
        program = in_order(program)
        self.graph = Graph(program)
        self.ranges = Ranges(self.graph)
        self.readers = dataclasses.replace(program, equations=()).readers()
        self.declined: list[Refusal] = []
        self.rewritten: list[tuple[JaxprEqn, JaxprEqn]] = []  # each replaced equation, and a draw made for it
        self.changed = False
        self._constants = dict(program.constants)
        self._rank: dict[JaxprEqn, tuple[int, ...]] = {}
        self._queue: list[tuple[tuple[int, ...], int, JaxprEqn]] = []
        self._serial = itertools.count()
        self.random = {var for var in program.inputs if is_key(var.aval)}
        self._add(program.equations, ())

    @property
    def program(self) -> Program:
        if not self.changed:
            return self._source
        return in_order(Program(self._source.inputs, self.equations, self._source.outputs, self._constants))

    @property
    def equations(self) -> tuple[JaxprEqn, ...]:
        return tuple(sorted(self._rank, key=self._rank.__getitem__))

    def apply(self, constructs: Mapping[str, Sequence[Construct]]) -> None:
        """Offers each equation, in order, to the constructs for its primitive."""
        self._queue = sorted((rank, next(self._serial), equation) for equation, rank in self._rank.items())
        while self._queue:
            equation = heapq.heappop(self._queue)[-1]
            if equation in self._rank and not self.random.isdisjoint(equation.invars):
                any(construct(self, equation) for construct in constructs.get(equation.primitive.name, ()))

    def _add(self, equations: Iterable[JaxprEqn], place: tuple[int, ...]) -> None:
        for index, equation in enumerate(equations):
            self._rank[equation] = (*place, index)
            heapq.heappush(self._queue, (self._rank[equation], next(self._serial), equation))
            for var in equation.invars:
                self.readers[var].append(equation)
            if not self.random.isdisjoint(equation.invars):
                self.random.update(equation.outvars)

    def _drop_if_unread(self, equations: Iterable[JaxprEqn]) -> None:
        stack = list(equations)
        while stack:
            equation = stack.pop()
            is_read = any(self.readers[v] and self.graph.producer[v] is equation for v in equation.outvars)
            if equation in self._rank and not is_read:
                del self._rank[equation]
                for var in equation.invars:
                    self.readers[var].remove(equation)
                stack.extend(filter(None, map(self.graph.producer.get, equation.invars)))

    def define(self, builder: Builder, values: Mapping[Var, Var]) -> bool:
        """Sets each variable to one that the builder made, or to an older one."""
        old = list(dict.fromkeys(self.graph.producer[var] for var in values))
        for var, value in values.items():
            builder.alias(var, value, self.graph.producer[var].source_info)
        added = builder.program((), ())
        self._constants |= added.constants
        self.graph.extend(added.equations, added.constants)
        self._add(added.equations, max(self._rank[equation] for equation in old))
        self._drop_if_unread([*old, *added.equations])
        self.rewritten += [(old[-1], e) for e in added.equations if e.primitive is draw_p and e in self._rank]
        self.changed = True
        return True

    def rewrite(self, equation: JaxprEqn, function: Callable[..., Any], operands: Sequence[Var]) -> bool:
        """Has `function(*operands)` compute the equation's outputs."""
        builder = Builder()
        results = builder.call(function, operands, equation.source_info)
        return self.define(builder, dict(zip(equation.outvars, results, strict=True)))

    def only_reader(self, var: Var, *names: str) -> JaxprEqn | None:
        """The one equation that reads the variable, if it has one of these names."""
        reader, *others = self.readers[var] or [None]
        return reader if reader and not others and (not names or reader.primitive.name in names) else None

    def value_of(self, var: Var) -> float | None:
        """The one value that all its elements are known to have."""
        low, high, _ = self.ranges[var]
        return low if low == high and self.graph.is_static(var) else None

    def are_equal(self, one: Var, other: Var) -> bool:
        """Whether two operands of one elementwise step hold the same values."""
        one, other = self._unspread(one), self._unspread(other)
        if self.graph.is_static(one) and self.graph.is_static(other):
            return bool(np.all(self.graph.static(one) == self.graph.static(other)))
        return one is other

    def _unspread(self, var: Var) -> Var:
        while maker := self.graph.producer.get(var):
            name, before = maker.primitive.name, maker.invars[0].aval if maker.invars else None
            keeps_dtype = name == "convert_element_type" and before.dtype == var.aval.dtype  # type: ignore[union-attr]
            if not (keeps_dtype or name in _SAME_VALUE) or before.ndim not in (0, var.aval.ndim):  # type: ignore[union-attr]
                break
            var = maker.invars[0]
        return var

    def cone(self, *ends: JaxprEqn) -> Cone:
        """These equations, and the draws and elementwise steps that only they read, in order."""
        inside = dict.fromkeys(ends)
        waiting: list[tuple[Any, int, JaxprEqn]] = []

        def look_behind(equation: JaxprEqn) -> None:
            for maker in filter(
                None, map(self.graph.producer.get, self.random.intersection(equation.invars))
            ):
                latest_first = (*(-index for index in self._rank[maker]), 1)
                heapq.heappush(waiting, (latest_first, next(self._serial), maker))

        for end in ends:
            look_behind(end)
        while waiting:
            equation = heapq.heappop(waiting)[-1]
            is_step = is_elementwise(equation)
            if equation in inside or not (is_step or equation.primitive is draw_p):
                continue
            if all(reader in inside for reader in self.readers[equation.outvars[0]]):
                inside[equation] = None
                if is_step:
                    look_behind(equation)
        return sorted(inside, key=self._rank.__getitem__)

    def chain(self, var: Var, cone: Cone, with_flag: bool = False) -> Pushforward | None:
        """The variable as a function of one draw in the cone. Of several, the likeliest to be its noise."""
        needed, behind = {var}, []
        for equation in reversed(cone):
            result = equation.outvars[0]
            is_link = is_elementwise(equation) or equation.primitive is draw_p
            if is_link and result in needed and result.aval.shape == var.aval.shape:
                behind.append(equation)
                needed.update(equation.invars if is_elementwise(equation) else ())
        draws = [e for e in behind if e.primitive is draw_p and e.invars[0] in self.random]
        draws = [e for e in draws if _is_scalar(law_of(e)) and (with_flag or not law_of(e).holds_a_flag)]
        if not draws:
            return None
        draw = min(draws, key=lambda e: (law_of(e).discrete, np.isfinite(self.ranges[e.outvars[0]].high)))
        own, steps = set(draw.outvars), []
        for equation in reversed(behind):
            if equation.primitive is not draw_p and not own.isdisjoint(equation.invars):
                steps.append(equation)
                own.update(equation.outvars)
        leaves = [v for v in (*draw.invars[1:], *(v for step in steps for v in step.invars)) if v not in own]
        constants = {v: self.graph.static(v) for v in leaves if self.graph.is_static(v)}
        intervals = {v: self.ranges[v] for v in (*draw.outvars, *leaves) if v not in constants}
        stretch = Map(draw.outvars[0], steps, constants, intervals, working_dtype(draw, steps))
        chain = Pushforward(law_of(draw).name, var.aval, self.ranges[var], (), draw, stretch, self.derive)
        return specialised(chain, self.graph, self.ranges)

    def part(self, var: Var, cone: Cone, shape: tuple[int, ...]) -> Measure:
        """A chain of that shape, or else the variable as a known value."""
        found = self.chain(var, cone) if var.aval.shape == shape else None
        return found or self.fixed(var)

    def fixed(self, var: Var) -> Fixed:
        return Fixed("a known value", var.aval, self.ranges[var], (), var)

    def accepts(self, measure: Measure, cone: Cone, needs: Sequence[Measure] = ()) -> bool:
        """Whether its parameters are free of its own draws, and the measures in `needs` have tails."""
        own = {var for draw in measure.draws for var in draw.outvars}
        for equation in cone:
            own.update(() if own.isdisjoint(equation.invars) else equation.outvars)
        if not own.isdisjoint(measure.parameters):
            return False
        refusal = next(filter(None, (part.obstacle for part in needs)), None)
        if any(law_of(draw).depth >= MAX_DEPTH for draw in measure.draws):
            refusal = Refusal(f"more than {MAX_DEPTH} steps that lose information are applied to one draw")
        if refusal:
            refusal.locations = list(dict.fromkeys(filter(None, [*refusal.locations, location_of(cone[-1])])))
            self.declined.append(refusal)
        return refusal is None

    def emit(self, builder: Builder, measure: Measure, where: Any, keys: Sequence[Var] = ()) -> Var:
        keys = keys or list(dict.fromkeys(draw.invars[0] for draw in measure.draws))
        return measure.emit(builder, self.graph, keys, where, self._source.outputs)

    def draw(self, equation: JaxprEqn, measure: Measure, cone: Cone, needs: Sequence[Measure] = ()) -> bool:
        """Makes the equation's output a draw from the measure, if that is accepted."""
        if not self.accepts(measure, cone, needs):
            return False
        builder = Builder()
        self.ranges.narrow(equation.outvars[0], measure.bounds)
        return self.define(builder, {equation.outvars[0]: self.emit(builder, measure, equation.source_info)})


def _is_scalar(law: Law) -> bool:
    return not (law.event_rank or law.support.manifold or law.refusal)
