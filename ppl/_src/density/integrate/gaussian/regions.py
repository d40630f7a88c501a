"""Finds what is affine in hidden normal draws: everything from those draws to the first given variables."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.linearity import is_affine
from ppl._src.density.integrate.gaussian import opening
from ppl._src.density.integrate.gaussian.opening import Recurrence, is_normal
from ppl._src.density.model import Model
from ppl._src.ir.editor import Replacement
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import ELEMENTWISE, IDENTITIES
from ppl._src.ir.program import Circuit, reachable


@dataclasses.dataclass(frozen=True)
class AffineRegion:
    """Affine `equations`, in order, from `draws` and recurrences' states. Only `observed` is read outside.

    An equation that reads an observed variable takes it as a coefficient. That is exact: the density is an
    integral over the draws that give just this sample.
    """

    draws: Sequence[JaxprEqn]
    recurrences: Sequence[Recurrence]
    equations: Sequence[JaxprEqn]
    observed: Sequence[Var]

    @property
    def sources(self) -> list[Var]:
        return [
            *(draw.outvars[0] for draw in self.draws),
            *(recurrence.previous for recurrence in self.recurrences),
        ]

    @property
    def links(self) -> list[Var]:
        return [var for recurrence in self.recurrences for var in (recurrence.first, recurrence.following)]

    @property
    def coefficients(self) -> list[Var]:
        inner = {*self.sources, *(e.outvars[0] for e in self.equations)}.difference(self.observed)
        read = [*(var for equation in self.equations for var in equation.invars), *self.links]
        return list(dict.fromkeys(var for var in read if var not in inner))

    @property
    def is_worth_integrating(self) -> bool:
        """Whether there are more draws than observations, and no variable on the way is too small."""
        rank, coefficients = {var: var.aval.size for var in self.sources}, set(self.coefficients)
        for equation in self.equations:
            inflow = sum(rank[var] for var in set(equation.invars) - coefficients)
            rank[equation.outvars[0]] = min(equation.outvars[0].aval.size, inflow)
        spare = sum(draw.outvars[0].aval.size for draw in self.draws) - sum(
            v.aval.size for v in self.observed
        )
        return spare > 0 and all(rank[var] == var.aval.size for var in self.observed)


class Survey:
    """The program with every loop and compound draw opened that the `suspects` reach.

    Attributes:
      hidden: the variables that depend on the suspects by some way that passes no given variable.
    """

    def __init__(self, circuit: Circuit, suspects: Iterable[JaxprEqn], given: Iterable[Var]) -> None:
        self.model, self._given = Model.of_sampler(circuit), set(given)
        self._suspect: dict[Var, JaxprEqn] = {}  # for each hidden standard draw, the draw that it came from
        self._recurrences: dict[Var, Recurrence] = {}
        self._exposed: list[Var] = []
        self.keys: dict[JaxprEqn, Var] = {}  # of the hidden standard draws, as the program had them
        for draw in suspects:
            if is_normal(draw):
                self._suspect[draw.outvars[0]], self.keys[draw] = draw, draw.invars[0]
            else:
                self._open(draw)
        tried: set[JaxprEqn] = set()
        self._trace()
        while equation := next(
            (e for e in self._readers_of_hidden() if _is_compound(e) and e not in tried), None
        ):
            tried.add(equation)
            if self._open(equation):
                self._trace()
        self._given.update(map(self._before_last_maps, self._exposed))
        self._trace()

    def _open(self, equation: JaxprEqn) -> bool:
        recurrences: list[Recurrence] = []
        if equation.primitive is draw_p:
            part = opening.standardised(equation)
            for draw in filter(is_normal, part.equations if part else ()):
                self._suspect[draw.outvars[0]], self.keys[draw] = equation, equation.invars[0]
        elif equation.primitive.name == "cumsum":
            part, recurrences = opening.walk(equation)
        else:
            opened = opening.all_steps(self.model.loop(equation), self.hidden, self._given)
            part, recurrences = opened or (None, [])
        if part is None:
            return False
        links = [var for recurrence in recurrences for var in (recurrence.first, recurrence.following)]
        self.model.apply(Replacement(part.equations, part.constants, pinned=links))
        self._recurrences |= {recurrence.previous: recurrence for recurrence in recurrences}
        self._exposed += [var for var in equation.outvars if var in self._given]
        return True

    def _parents(self, var: Var) -> Sequence[Var]:
        if recurrence := self._recurrences.get(var):
            return recurrence.first, recurrence.following
        return self.graph.producer[var].invars if var in self.graph.producer else ()

    def _trace(self) -> None:
        self.graph, self._equations = self.model.graph, self.model.equations
        self._live = reachable(self.model.outputs, self._parents)
        self._children: dict[Var, list[Var]] = collections.defaultdict(list)
        for var in self._live:
            for parent in self._parents(var):
                self._children[parent].append(var)
        sources = [var for var in (*self._suspect, *self._recurrences) if var in self._live]
        self._reached = reachable(sources, lambda var: () if var in self._given else self._children[var])
        self.hidden = self._reached.keys() - self._given

    def _readers_of_hidden(self) -> list[JaxprEqn]:
        is_live = lambda equation: any(var in self._live for var in equation.outvars)
        return [e for e in self._equations if not self.hidden.isdisjoint(e.invars) and is_live(e)]

    def _hidden_parents(self, var: Var) -> list[Var]:
        return [parent for parent in self._parents(var) if parent in self.hidden]

    def _before_last_maps(self, given: Var) -> Var:
        """The variable before the last elementwise steps that lead to a given one.

        The inverter has not seen inside what was opened. It will undo a last step such as `exp`.
        """
        var = given
        while var in self.graph.producer and len(parents := set(self._hidden_parents(var))) == 1:
            equation, (parent,) = self.graph.producer[var], parents
            moves = equation.primitive.name in (*IDENTITIES, "reshape", "squeeze", "broadcast_in_dim")
            if parent.aval.size != var.aval.size or not (moves or equation.primitive.name in ELEMENTWISE):
                break
            if parent not in self.graph.producer or parent in self._suspect:
                break
            if not is_affine(equation, self.hidden):
                given = parent
            var = parent
            if len(set(self._children[var])) > 1:
                break
        return given

    def suspects_behind(self, variables: Iterable[Var]) -> set[JaxprEqn]:
        return {
            self._suspect[var] for var in reachable(variables, self._hidden_parents) if var in self._suspect
        }

    def misused(self) -> list[Var]:
        """The hidden variables that are read by a step that is not affine, or that are outputs."""
        nonlinear = (
            e for e in self._readers_of_hidden() if e.primitive is draw_p or not is_affine(e, self.hidden)
        )
        read = [*(var for equation in nonlinear for var in equation.invars), *self.model.outputs]
        return [var for var in read if var in self.hidden]

    def regions(self) -> list[AffineRegion]:
        """The parts that share no hidden variable. Nothing may be `misused`."""
        neighbours = lambda var: [
            *self._hidden_parents(var),
            *(self._children[var] if var in self.hidden else ()),
        ]
        position = {var: i for i, equation in enumerate(self._equations) for var in equation.outvars}
        found: list[AffineRegion] = []
        placed: set[Var] = set()
        for start in self._reached:
            if start in placed:
                continue
            members = reachable([start], neighbours)
            placed.update(members)
            made = sorted((var for var in members if var in position), key=position.__getitem__)
            draws = [self.graph.producer[var] for var in made if var in self._suspect]
            recurrences = [recurrence for var, recurrence in self._recurrences.items() if var in members]
            observed = [var for var in made if var in self._given]
            equations = self._in_order([var for var in made if var not in self._suspect])
            found.append(AffineRegion(draws, recurrences, equations, observed))
        return found

    def _in_order(self, variables: Sequence[Var]) -> list[JaxprEqn]:
        """The variables' equations, each after those of its operands. A loop's draws come before the loop."""
        inner = set(variables) & self.hidden
        outside = {var for made in variables for var in self._parents(made)} - inner
        last = [self.graph.producer[var] for var in variables if var not in inner]
        return [*self.graph.ancestry([var for var in variables if var in inner], outside), *last]


def _is_compound(equation: JaxprEqn) -> bool:
    return equation.primitive is draw_p or equation.primitive.name in ("scan", "cumsum")
