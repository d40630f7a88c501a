"""Guesses which draws are an observed value's noise: those to solve for, while the sampler moves the rest.

Any guess that the density engine accepts gives the same posterior, since the change of variables is exact.
A good one also gives an easy geometry, and the likelihood that the user has in mind.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Container, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from ppl._src.density.simulator import Analysis, Draw, Simulator
from ppl._src.ir.primitives import Kind, OfKind, traits_of

# Each output element is an element of one operand, so every operand may hold noise.
_JOINING = {"concatenate", "stack", "pad", "select_n", "dynamic_update_slice", "scatter"}
# Any operand may turn out to be the result. One that the sampler moved would be an atom of the likelihood.
_RIVALS = {"max", "min", "clamp"}
# These leave each element with noise of its own.
_UNMIXED = OfKind(Kind.IDENTITY, Kind.ELEMENTWISE, Kind.REARRANGING)


class Cost(NamedTuple):
    """Reasons against a guess, the gravest first."""

    taken: bool = False  # it is the noise of another observed value
    named: bool = False  # it shows in a name of its own on the way, so the user thinks of it as a parameter
    discrete: bool = False
    bounded: bool = False  # solving for it would put walls in the posterior
    nonlinear_steps: int = 0  # steps on the way that are not affine
    earliness: int = 0  # noise is usually drawn last


class Guess(NamedTuple):
    draws: frozenset[Draw] = frozenset()
    cost: Cost = Cost()

    def costing(self, **reasons: int) -> Guess:
        return Guess(self.draws, self.cost._replace(**reasons))  # type: ignore[arg-type]


def _joined(guesses: Sequence[Guess]) -> Guess:
    present = [guess for guess in guesses if guess.draws]
    costs = (guess.cost for guess in present)
    return Guess(frozenset().union(*(guess.draws for guess in present)), max(costs, default=Cost()))


@dataclasses.dataclass(frozen=True)
class _Guessing(Analysis[Guess]):
    given: Container[str]
    taken: Container[Draw]
    barred: Container[Draw]
    minds_walls: bool
    sees_names_in_loops = True

    def _rank(self, guess: Guess) -> tuple[Any, ...]:
        cost = guess.cost
        return cost if self.minds_walls else (*cost[:3], cost.nonlinear_steps, cost.bounded, cost.earliness)

    def constant(self) -> Guess:
        return Guess()

    def drawn(self, draw: Draw, parameters: Sequence[Guess]) -> Guess:
        law = draw.law
        cost = Cost(draw in self.taken, False, law.discrete, law.support.outside is not None, 0, -draw.number)
        return Guess() if draw in self.barred else Guess(frozenset([draw]), cost)

    def computed(self, equation: JaxprEqn, operands: Sequence[Guess], repeats: int) -> Guess:
        name = equation.primitive.name
        if name in _JOINING:
            return _joined(operands[name == "select_n" :])
        size = repeats * min((var.aval.size for var in equation.outvars), default=0)
        enough = (g for g in operands if g.draws and sum(math.prod(d.shape) for d in g.draws) >= size)
        if name in _RIVALS:
            return _joined(list(enough))
        best = min(enough, key=self._rank, default=Guess())
        is_linear = traits_of(equation).linear and (name in _UNMIXED or name == "dot_general")
        return best if is_linear else best.costing(nonlinear_steps=best.cost.nonlinear_steps + 1)

    def named(self, name: str, fact: Guess) -> Guess:
        return Guess() if name in self.given else fact.costing(named=True)

    def carried(self, first: Guess, following: Guess) -> Guess:
        both = _joined([first, following])
        return both.costing(nonlinear_steps=both.cost.nonlinear_steps + 1)


def guess_noise(
    simulator: Simulator,
    given: Collection[str],
    barred: Container[Draw],
    may_share: bool = False,
    minds_walls: bool = True,
) -> dict[str, Guess]:
    """A guess at the noise of each given name, upstream names first.

    Names that `may_share` a draw are not steered to different ones: a time and its censoring flag have one.
    Quadrature need not mind walls, and fares worse at the poles that nonlinear steps put in a Jacobian.
    """
    guesses: dict[str, Guess] = {}
    for name in sorted(given, key=lambda name: len(simulator.sources[simulator.names[name]])):
        var, taken = simulator.names[name], _joined(list(guesses.values())).draws
        others = [other for other in given if other != name]
        guesses[name] = simulator.follow(_Guessing(others, () if may_share else taken, barred, minds_walls))[
            var
        ]
    return guesses
