"""The one editor of programs. It gives variables new definitions, and drops what is then unused."""

from __future__ import annotations

import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var

from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.markers import draw_p
from ppl._src.ir.program import Circuit, Program, reachable

Rank = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Replacement:
    """New equations. A variable that one of them makes loses its old definition, if it had one.

    The `inputs` lose theirs too, and become inputs of the program. What is `pinned` stays though nothing
    reads it. The new equations stand where the last of those replaced did, or `at` the place of another.
    """

    equations: Sequence[JaxprEqn]
    constants: Mapping[Var, Any]
    inputs: Sequence[Var] = ()
    pinned: Sequence[Var] = ()
    at: Mapping[JaxprEqn, JaxprEqn] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, builder: Builder, inputs: Sequence[Var] = (), pinned: Sequence[Var] = ()) -> Replacement:
        """All that the builder has made."""
        made = builder.program((), list(builder.producer))
        return cls(made.equations, made.constants, inputs, pinned)


class Editor:
    """A program under change, with an index that is kept current.

    Attributes:
      readers: the equations that read each variable, once for each use. None stands for the outputs.
      varying: the variables that are computed from `sources`, which by default are the inputs.
      edits: how many replacements have been applied.
    """

    def __init__(self, circuit: Circuit, sources: Iterable[Var] | None = None) -> None:
        self.inputs, self.outputs, self.edits = circuit.inputs, circuit.outputs, 0
        self.constants = dict(circuit.constants)
        self.pinned: list[Var] = []
        self._sources = [v for v in self.inputs if v not in self.constants] if sources is None else [*sources]
        self._index(circuit)

    def _index(self, circuit: Circuit) -> None:
        self._tidy: Circuit | None = circuit
        self.graph, self.readers = Graph(circuit), circuit.readers()
        for var in self.pinned:
            self.readers[var].append(None)
        self.rank: dict[JaxprEqn, Rank] = {equation: (i,) for i, equation in enumerate(circuit.equations)}
        self.varying = set(self.downstream(self._sources))

    @property
    def equations(self) -> list[JaxprEqn]:
        return sorted(self.rank, key=self.rank.__getitem__)

    def snapshot(self) -> Circuit:
        """The equations that are needed, in order. Unlike `circuit`, this leaves the index as it is."""
        return self._tidy or Circuit(self.inputs, self._in_order(), self.outputs, dict(self.constants))

    def tidy(self) -> None:
        """Puts the equations in order, and forgets what was worked out from old definitions."""
        if self._tidy is None:
            self._index(self.snapshot())

    @property
    def circuit(self) -> Circuit:
        self.tidy()
        assert self._tidy
        return self._tidy

    @property
    def program(self) -> Program:
        """The circuit, for a caller that has lifted no draw out of a loop."""
        return Program(**vars(self.circuit))

    def define(self, builder: Builder, values: Mapping[Var, Var]) -> Replacement:
        """The replacement that sets each variable to one that the builder made, or to an older one."""
        for var, value in values.items():
            builder.alias(var, value, self.graph.producer[var].source_info)
        return Replacement.of(builder)

    def rewrite(
        self, equation: JaxprEqn, function: Callable[..., Any], operands: Sequence[Var]
    ) -> Replacement:
        """The replacement in which `function(*operands)` computes the equation's outputs."""
        builder = Builder()
        results = builder.call(function, operands, equation.source_info)
        return self.define(builder, dict(zip(equation.outvars, results, strict=True)))

    def apply(self, replacement: Replacement) -> list[JaxprEqn]:
        """Makes the change, and returns those of the new equations that are needed."""
        new, producer = replacement.equations, self.graph.producer
        defined = dict.fromkeys([*(var for equation in new for var in equation.outvars), *replacement.inputs])
        old = list(dict.fromkeys(producer[var] for var in defined if producer.get(var) in self.rank))
        place = max((self.rank[equation] for equation in old), default=(len(self.rank),))
        places = {equation: self.rank[other] for equation, other in replacement.at.items()}
        old = [self._without_outputs(equation, defined) for equation in old]
        for var in replacement.inputs:
            producer.pop(var, None)
        self.inputs += tuple(replacement.inputs)
        self.constants |= replacement.constants
        self.graph.extend(new, dict(replacement.constants))
        for index, equation in enumerate(new):
            operands = equation.invars[:1] if equation.primitive is draw_p else equation.invars
            makers = filter(self.rank.__contains__, map(producer.get, operands))
            places[equation] = max(
                [places.get(equation, place), *(places.get(e, self.rank[e]) for e in makers)]
            )
            self._enter(equation, (*places[equation], self.edits, index))
        self.pinned += replacement.pinned
        for var in replacement.pinned:
            self.readers[var].append(None)
        fed = (var for e in new if not self.varying.isdisjoint(e.invars) for var in e.outvars)
        self.varying.update(self.downstream(fed, lambda e: not self.varying.issuperset(e.outvars)))
        self._drop_if_unread([*old, *new])
        self._tidy, self.edits = None, self.edits + 1
        return [equation for equation in new if equation in self.rank]

    def returning(self, outputs: Sequence[Var], pinned: Sequence[Var] = ()) -> None:
        """Changes the program's outputs, and what is pinned."""
        for var in (*self.outputs, *self.pinned):
            self.readers[var].remove(None)
        self.outputs, self.pinned, self._tidy = tuple(outputs), list(pinned), None
        for var in (*self.outputs, *self.pinned):
            self.readers[var].append(None)

    def only_reader(self, var: Var, *names: str) -> JaxprEqn | None:
        """The one equation that reads the variable, if it has one of these names."""
        reader, *others = self.readers[var] or [None]
        return reader if reader and not others and (not names or reader.primitive.name in names) else None

    def downstream(self, roots: Iterable[Var], through: Callable[[JaxprEqn], bool] = bool) -> dict[Var, None]:
        """The roots, and every variable that is computed from them by equations that are let `through`."""
        return reachable(roots, lambda v: [w for e in self.readers[v] if e and through(e) for w in e.outvars])

    def private(self, ends: Sequence[JaxprEqn], admits: Callable[[JaxprEqn], bool]) -> list[JaxprEqn]:
        """In order: the `ends`, and the admitted equations that only they read, as far back as the draws."""
        inside, serial = dict.fromkeys(ends), itertools.count()
        waiting: list[tuple[Rank, int, JaxprEqn]] = []

        def look_behind(equation: JaxprEqn) -> None:
            for var in equation.invars:
                if var in self.varying and (maker := self.graph.producer.get(var)):
                    latest_first = (*(-index for index in self.rank[maker]), 1)
                    heapq.heappush(waiting, (latest_first, next(serial), maker))

        for end in ends:
            look_behind(end)
        while waiting:
            equation = heapq.heappop(waiting)[-1]
            readers = (reader for var in equation.outvars for reader in self.readers[var])
            if equation not in inside and admits(equation) and all(map(inside.__contains__, readers)):
                inside[equation] = None
                if equation.primitive is not draw_p:
                    look_behind(equation)
        return sorted(inside, key=self.rank.__getitem__)

    def _enter(self, equation: JaxprEqn, rank: Rank) -> None:
        self.rank[equation] = rank
        for var in equation.invars:
            self.readers[var].append(equation)

    def _leave(self, equation: JaxprEqn) -> Rank:
        for var in equation.invars:
            self.readers[var].remove(equation)
        return self.rank.pop(equation)

    def _without_outputs(self, equation: JaxprEqn, taken: Mapping[Var, None]) -> JaxprEqn:
        """Swaps the equation for one that no longer makes the `taken` variables, but may make others."""
        copy = equation.replace(outvars=[Var(var.aval) if var in taken else var for var in equation.outvars])
        self._enter(copy, self._leave(equation))
        self.graph.producer.update(dict.fromkeys(copy.outvars, copy))
        return copy

    def _drop_if_unread(self, equations: Iterable[JaxprEqn]) -> None:
        stack = list(equations)
        while stack:
            equation = stack.pop()
            if equation in self.rank and not any(self.readers[var] for var in equation.outvars):
                self._leave(equation)
                stack.extend(filter(None, map(self.graph.producer.get, equation.invars)))

    def _in_order(self) -> tuple[JaxprEqn, ...]:
        """What the outputs need, each equation after its operands'. A lifted draw goes before its loop."""
        graph = self.graph
        needed = sorted(graph.ancestry([*self.outputs, *self.pinned]), key=self.rank.__getitem__)
        feedback = {
            var
            for draw in needed
            if draw.primitive is draw_p
            for var in draw.invars[1:]
            if self.rank.get(graph.producer.get(var), ()) > self.rank[draw] and draw in graph.ancestry([var])
        }
        operands = lambda e: [v for v in e.invars if e.primitive is not draw_p or v not in feedback]
        return tuple(graph.ancestry([equation.outvars[0] for equation in reversed(needed)], (), operands))
