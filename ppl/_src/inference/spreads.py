"""Finds latent draws whose spread is itself a parameter. To maximise over both is not maximum likelihood."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from ppl._src.density.simulator import Analysis, Draw, Simulator
from ppl._src.ir.primitives import Kind, traits_of
from ppl._src.laws.continuous import FLAT

_MIN_SIZE = 3  # of an array of effects


class _Fact(NamedTuple):
    """The latent draws that a value depends on, and those of which it is only a scaled or moved copy."""

    sources: frozenset[Draw] = frozenset()
    copies: frozenset[Draw] = frozenset()


@dataclasses.dataclass(frozen=True)
class _Scaling(Analysis[_Fact]):
    latent: Collection[Draw]
    found: set[Draw]

    def _meets(self, draws: frozenset[Draw], others: frozenset[Draw]) -> None:
        size = lambda draw: math.prod(draw.shape)
        self.found.update(
            d for d in draws if d not in others and any(size(other) < size(d) for other in others)
        )

    def constant(self) -> _Fact:
        return _Fact()

    def drawn(self, draw: Draw, parameters: Sequence[_Fact]) -> _Fact:
        if draw not in self.latent:
            return _Fact()
        own = frozenset([draw] * (draw.law is not FLAT and math.prod(draw.shape) >= _MIN_SIZE))
        self._meets(own, frozenset().union(*(fact.sources for fact in parameters)))
        return _Fact(frozenset([draw]), own)

    def computed(self, equation: JaxprEqn, operands: Sequence[_Fact], repeats: int) -> _Fact:
        sources, copies = (frozenset().union(*part) for part in zip(_Fact(), *operands))
        is_product = equation.primitive.name in ("mul", "div", "dot_general")
        if is_product:
            self._meets(operands[0].copies, operands[1].sources)
            self._meets(operands[1].copies, operands[0].sources)
        is_moved = traits_of(equation).kind in (Kind.IDENTITY, Kind.REARRANGING, Kind.READING)
        is_kept = is_moved or equation.primitive.name in ("mul", "cumsum", "convert_element_type")
        size = repeats * max((var.aval.size for var in equation.outvars), default=0)
        return _Fact(sources, copies if is_kept and size >= _MIN_SIZE else frozenset())

    def carried(self, first: _Fact, following: _Fact) -> _Fact:
        return _Fact(first.sources | following.sources)


def maximised_effects(simulator: Simulator, latent: Collection[Draw], observed: Collection[str]) -> list[str]:
    """A warning, if any of the latent draws are effects."""
    simulator.follow(analysis := _Scaling(latent, set()))
    draws = [draw for draw in simulator.draws if draw in analysis.found]
    names = [name for name in dict.fromkeys(simulator.owners[draw] for draw in draws) if name not in observed]
    remedy = (
        f"Pass effects={names}" if names else "Name them with `ppl.site`, and pass those names as `effects`"
    )
    message = (
        "The fit maximises over draws whose spread is itself unknown. The joint density rewards a wrong"
        " spread,"
        f" so this is no estimate of it.\n  {draws and draws[0].location}\n  {remedy} to integrate them out."
    )
    return [message] * bool(draws)
