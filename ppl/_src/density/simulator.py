"""A staged model whose draws, at any depth of `scan`, can be followed and replaced one by one."""

from __future__ import annotations

import abc
import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.intervals import Interval
from ppl._src.density.model import Model
from ppl._src.density.pipeline import require_independent_keys, separate
from ppl._src.errors import Location
from ppl._src.ir.graph import Graph
from ppl._src.ir.loops import Loop
from ppl._src.ir.markers import Mark, draw_p
from ppl._src.ir.primitives import is_key
from ppl._src.ir.program import Program, attributed_to, bind
from ppl._src.ir.source import location_of
from ppl._src.laws.continuous import UNIFORM
from ppl._src.laws.law import Law, law_of
from ppl._src.normalise.passes import normalise

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class Draw:
    """One sampler call in the model's text. Its array has a leading axis for each loop around it."""

    number: int
    equation: JaxprEqn  # its mark is no other draw's, so it can be found again in a derived program
    lengths: tuple[int, ...]
    key_path: tuple[int, ...] = ()  # which child of the model's key it takes, at each split
    is_angle: bool = False

    @property
    def mark(self) -> Mark:
        return self.equation.params["mark"]

    @property
    def law(self) -> Law:
        return self.mark.meaning

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.lengths, *self.equation.outvars[0].aval.shape)

    @property
    def dtype(self) -> Any:
        return self.equation.outvars[0].aval.dtype

    @property
    def is_label(self) -> bool:
        """Whether the draw takes finitely many values, given its parameters."""
        parameters = [Interval(0, 1, True)] * len(self.equation.invars[1:])
        return self.law.gives_labels and self.law.bounds(*parameters).high < math.inf

    @property
    def location(self) -> Location | None:
        return location_of(self.equation)

    def sample(self, operands: Sequence[Any]) -> Any:
        return bind(self.equation, operands)[0]


# `(draw, its key and parameters, what was fed for it)` -> its value, and anything to report. Inside a loop it
# sees one step's share of the feed, and its reports are stacked.
Placer = Callable[[Draw, Sequence[Any], Any], tuple[Any, Any]]


class Run(NamedTuple):
    values: dict[Var, Any]
    reports: dict[Draw, Any]


class Analysis(abc.ABC, Generic[T]):
    """Facts that flow forward through a model."""

    sees_names_in_loops = False  # a run can replace a loop's result, but not one step's value

    @abc.abstractmethod
    def constant(self) -> T: ...

    @abc.abstractmethod
    def drawn(self, draw: Draw, parameters: Sequence[T]) -> T: ...

    @abc.abstractmethod
    def computed(self, equation: JaxprEqn, operands: Sequence[T], repeats: int) -> T: ...

    @abc.abstractmethod
    def carried(self, first: T, following: T) -> T: ...

    def named(self, name: str, fact: T) -> T:
        return fact

    def entering(self, fact: T, is_scanned: bool) -> T:
        """For a loop's operand, as its body sees it."""
        return fact

    def stacked(self, fact: T) -> T:
        return fact


@dataclasses.dataclass(frozen=True)
class _Sources(Analysis[frozenset[Draw]]):
    """The draws that a value depends on, other than by way of the names in `stops`."""

    stops: Container[str]

    def constant(self) -> frozenset[Draw]:
        return frozenset()

    def drawn(self, draw: Draw, parameters: Sequence[frozenset[Draw]]) -> frozenset[Draw]:
        return frozenset([draw]).union(*parameters)

    def computed(self, equation: JaxprEqn, operands: Sequence[frozenset[Draw]], _: int) -> frozenset[Draw]:
        return frozenset().union(*operands)

    def named(self, name: str, fact: frozenset[Draw]) -> frozenset[Draw]:
        return frozenset() if name in self.stops else fact

    def carried(self, first: frozenset[Draw], following: frozenset[Draw]) -> frozenset[Draw]:
        return first | following


def _key_path(graph: Graph, key: Var) -> tuple[int, ...]:
    path: list[int] = []
    while (step := graph.producer.get(key)) and step.invars and is_key(key.aval):
        numbers = [graph.static(var) for var in step.invars[1:] if graph.is_static(var)]
        path[:0] = [*step.params.get("start_indices", ()), *(int(n.flat[0]) for n in numbers if n.size)]
        key = step.invars[0]
    return tuple(path)


def _is_angle(model: Model, draw: JaxprEqn) -> bool:
    """Whether the draw is a uniform that the model stretches over one whole turn."""
    (var,) = draw.outvars
    while law_of(draw) is UNIFORM:
        if math.isclose(model.ranges[var].high - model.ranges[var].low, 2 * math.pi, rel_tol=1e-6):
            return True
        step = model.only_reader(var, "mul", "add", "sub", "neg", "copy")
        if step is None or sum(not model.graph.is_static(operand) for operand in step.invars) > 1:
            break
        (var,) = step.outvars
    return False


class Simulator:
    """`names` and `factors` are variables of `program`; `draws` are those made from the model's key."""

    def __init__(
        self, program: Program, names: dict[str, Var], factors: dict[str, Var], normalises: bool = True
    ) -> None:
        """Without `normalises`, the draws are those that a stored result of format 1 holds."""
        self.names, self.factors = names, factors
        normal = normalise(program)
        require_independent_keys(normal)
        program = normal if normalises else program
        self.draws: list[Draw] = []
        self._draw_at: dict[JaxprEqn, Draw] = {}
        self._loops: dict[JaxprEqn, tuple[Loop, list[Draw]]] = {}
        self.program = self._indexed(program, set(program.inputs), ())
        self._graph = Graph(self.program)
        self.sources = self.sources_besides(())

    def _indexed(self, program: Program, keys: set[Var], lengths: tuple[int, ...]) -> Program:
        model = Model(program, keys)
        program = separate(model)
        keyed = program.descendants(keys)
        for equation in program.equations:
            if equation.primitive is draw_p and equation.invars[0] in keyed:
                params = equation.params | {"mark": dataclasses.replace(equation.params["mark"])}
                facts = lengths, _key_path(model.graph, equation.invars[0]), _is_angle(model, equation)
                self._draw_at[equation] = Draw(len(self.draws), equation.replace(params=params), *facts)
                self.draws.append(self._draw_at[equation])
            elif equation.primitive.name == "scan" and not keyed.isdisjoint(equation.invars):
                loop, before = Loop.of(equation, program.constants), len(self.draws)
                inner = {new for new, old in zip(loop.body.inputs, equation.invars) if old in keyed}
                body = self._indexed(loop.body, inner, (*lengths, loop.length))
                self._loops[equation] = dataclasses.replace(loop, body=body), self.draws[before:]
        return program

    def type_of(self, name: str) -> Any:
        return self.names[name].aval

    def sources_besides(self, stops: Container[str]) -> dict[Var, frozenset[Draw]]:
        return self.follow(_Sources(stops))

    @functools.cached_property
    def owners(self) -> dict[Draw, str]:
        """The name that each draw first shows in: of those that depend on it, the one with fewest draws."""
        owners: dict[Draw, str] = {}
        for name, var in sorted((self.factors | self.names).items(), key=lambda x: len(self.sources[x[1]])):
            owners = dict.fromkeys(self.sources[var], name) | owners
        return {draw: owners.get(draw, "unused") for draw in self.draws}

    @functools.cached_property
    def labels(self) -> dict[Draw, str]:
        """A label for each draw, such as "tau~cauchy".

        Labels survive a change of shapes, and an intervention elsewhere.
        """
        alike = collections.defaultdict(list)
        for draw, owner in self.owners.items():
            alike[f"{owner}~{draw.mark.name}"].append(draw)
        return {
            draw: label if len(draws) == 1 else f"{label}~{number}of{len(draws)}"
            for label, draws in alike.items()
            for number, draw in enumerate(draws, 1)
        }

    def follow(self, analysis: Analysis[T]) -> dict[Var, T]:
        """The fact about each top-level variable, as it is before `named` is applied to it."""
        names = collections.defaultdict(list)
        for name, var in self.names.items():
            names[var].append(name)
        return self._follow(analysis, self.program, [analysis.constant()], names, 1)[0]

    def _follow(
        self,
        analysis: Analysis[T],
        program: Program,
        inputs: Sequence[T],
        names: Mapping[Var, list[str]],
        repeats: int,
    ) -> tuple[dict[Var, T], dict[Var, T]]:
        """Each variable's own fact, and the one that its readers see."""
        own = dict.fromkeys(program.constants, analysis.constant()) | dict(zip(program.inputs, inputs))
        seen = dict(own)
        for equation in program.equations:
            operands = [seen[var] for var in equation.invars]
            if equation in self._draw_at:
                results = [analysis.drawn(self._draw_at[equation], operands)]
            elif equation in self._loops:
                results = self._follow_loop(analysis, equation, operands, names, repeats)
            else:
                results = [analysis.computed(equation, operands, repeats)] * len(equation.outvars)
            for var, fact in zip(equation.outvars, results):
                own[var] = seen[var] = fact
                for name in names.get(var, ()):
                    seen[var] = analysis.named(name, seen[var])
        return own, seen

    def _follow_loop(
        self,
        analysis: Analysis[T],
        equation: JaxprEqn,
        operands: Sequence[T],
        names: Mapping[Var, list[str]],
        repeats: int,
    ) -> list[T]:
        loop = self._loops[equation][0]
        consts, carry, xs = loop.split_inputs(operands)
        consts, xs = [analysis.entering(f, False) for f in consts], [analysis.entering(f, True) for f in xs]
        stacks = ((loop.stacks.get(self._graph.origin(var, ["copy"])), own) for var, own in names.items())
        inner = {var: own for var, own in stacks if var and analysis.sees_names_in_loops}
        for _ in range(loop.num_carry + 1):  # a fact passes through each carry at most once
            own, seen = self._follow(
                analysis, loop.body, [*consts, *carry, *xs], inner, repeats * loop.length
            )
            carry = [analysis.carried(fact, seen[var]) for fact, var in zip(carry, loop.body.outputs)]
        return [*carry, *(analysis.stacked(own[var]) for var in loop.split_outputs(loop.body.outputs)[1])]

    def run(
        self,
        key: Any,
        feeds: Mapping[Draw, Any],
        place: Placer,
        amendments: Mapping[str, Callable[[Any], Any]] | None = None,
    ) -> Run:
        """Runs forward, with `place` in charge of the draws that are fed. The others are sampled.

        An amendment replaces a named value by a function of it, for all that comes later.
        """
        (root,) = self.program.inputs
        key = key if is_key(root.aval) else jax.random.key_data(key)
        amend = {self.names[name]: function for name, function in (amendments or {}).items()}
        numbered = {draw.number: feed for draw, feed in feeds.items()}
        values, reports = self._run(self.program, [key], numbered, place, amend)
        return Run(values, {self.draws[number]: report for number, report in reports.items()})

    def _run(
        self, program: Program, inputs: Sequence[Any], feeds: dict[int, Any], place: Placer, amend: Any
    ) -> tuple[dict[Var, Any], dict[int, Any]]:
        reports: dict[int, Any] = {}

        def binder(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
            draw, (loop, draws) = self._draw_at.get(equation), self._loops.get(equation, (None, []))
            if draw and draw.number in feeds:
                with attributed_to(equation):
                    *results, reports[draw.number] = place(draw, operands, feeds[draw.number])
            elif loop and draws:
                with attributed_to(equation):
                    results, stacked = self._run_loop(loop, draws, operands, feeds, place)
                reports.update(stacked)
            else:
                results = bind(draw.equation if draw else equation, operands)
            return [amend[var](x) if var in amend else x for var, x in zip(equation.outvars, results)]

        return program.values(*inputs, binder=binder), reports

    def _run_loop(
        self, loop: Loop, draws: Sequence[Draw], operands: Sequence[Any], feeds: dict[int, Any], place: Placer
    ) -> tuple[list[Any], dict[int, Any]]:
        consts, start, xs = loop.split_inputs(operands)

        def step(carry: list[Any], sliced: Any) -> tuple[list[Any], Any]:
            values, reports = self._run(loop.body, [*consts, *carry, *sliced[0]], sliced[1], place, {})
            following, ys = loop.split_outputs([values[var] for var in loop.body.outputs])
            return following, (ys, reports)

        fed = {draw.number: feeds[draw.number] for draw in draws if draw.number in feeds}
        last, (ys, reports) = loop.scan(step, start, (xs, fed))
        return [*last, *ys], reports
