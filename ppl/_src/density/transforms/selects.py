"""`where` between values of which some are draws: p(y | choice) is the density of the case that is chosen.

Each case is an elementwise function of a draw that only the cases read, or else a known value, which is
an atom. The choice must not depend on those draws; if it is hidden, it is summed out afterwards.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.measures.measure import Measure, Values
from ppl._src.density.model import Scope
from ppl._src.laws.law import Atom
from ppl._src.laws.logspace import Pair


@dataclasses.dataclass(frozen=True, eq=False)
class Selected(Measure):
    choice: Var

    @property
    def own_parameters(self) -> Sequence[Var]:
        return [self.choice]

    def _pick(self, cases: Sequence[Any], at: Values, dtype: Any = None) -> Any:
        full = (jnp.broadcast_to(jnp.asarray(case, dtype or self.real), self.aval.shape) for case in cases)
        return lax.select_n(at[self.choice], *full)

    def _if_chosen(self, number: int, y: Any, at: Values) -> Any:
        """A point of its support elsewhere, so that no other case's y puts NaN in the gradient."""
        other = lax.stop_gradient(self.parts[number].support_point(at)).astype(y.dtype)
        return jnp.where(at[self.choice] == number, y, other)

    def scored(self, y: Any, at: Values) -> Any:
        return self._pick(
            [part.scored(self._if_chosen(i, y, at), at) for i, part in enumerate(self.parts)], at
        )

    def log_tails(self, y: Any, at: Values, strict: bool = False) -> Pair:
        each = (part.log_tails(self._if_chosen(i, y, at), at, strict) for i, part in enumerate(self.parts))
        lower, upper = zip(*each)
        return self._pick(lower, at), self._pick(upper, at)

    def atoms(self, y: Any, at: Values) -> list[Atom]:
        found = ((i, atom) for i, part in enumerate(self.parts) for atom in part.atoms(y, at))
        return [atom._replace(present=atom.present & (at[self.choice] == i)) for i, atom in found]

    def support_point(self, at: Values) -> Any:
        return self._pick([part.support_point(at) for part in self.parts], at, self.aval.dtype)

    def quantile(self, wanted: Pair, at: Values) -> Any:
        return self._pick([part.quantile(wanted, at) for part in self.parts], at)

    def ends(self, at: Values) -> Pair:
        lows, highs = zip(*(part.ends(at) for part in self.parts))
        return self._pick(lows, at), self._pick(highs, at)


def _may_share_keys(scope: Scope, choice: Var, draws: Sequence[JaxprEqn]) -> bool:
    """Cases may share a key only if all that is drawn from it takes one branch, as in a mapped `cond`."""
    if len({draw.invars[0] for draw in draws}) == len(draws):
        return True
    axes: Sequence[int] = range(choice.aval.ndim)
    if maker := scope.graph.maker(choice, ["broadcast_in_dim"], ()):
        axes = maker.params["broadcast_dimensions"]
    return all(axis < draw.invars[0].aval.ndim for axis in axes for draw in draws)


def selected(scope: Scope, equation: JaxprEqn, only_draws: bool = False) -> bool:
    """With `only_draws`, every case must be a draw of its own, unless the cases share a key."""
    (choice, *cases), (result,) = equation.invars, equation.outvars
    # A constant mask only moves elements, unless it pads the sample itself.
    pads = scope.readers[result] == [None] and not scope.random.issuperset(cases) and not only_draws
    if scope.graph.is_static(choice) and not pads:
        return False
    cone = scope.cone(equation)
    parts = [scope.part(case, cone, result.aval.shape) for case in cases]
    name = " or ".join(dict.fromkeys(part.name for part in parts))
    measure = Selected(name, result.aval, scope.ranges[result], parts, choice)
    if not measure.draws or not _may_share_keys(scope, choice, measure.draws):
        return False
    shares_keys = len({draw.invars[0] for draw in measure.draws}) < len(measure.draws)
    if only_draws and not shares_keys and len(measure.draws) < len(parts):
        return False
    return scope.draw(equation, measure, cone)
