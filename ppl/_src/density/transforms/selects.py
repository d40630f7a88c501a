"""`where` between values of which some are draws: p(y | choice) is the density of the case that is chosen.

Each case is an elementwise function of a draw that only the cases read, or else a known value, which is
an atom. The choice must not depend on those draws; if it is hidden, it is summed out afterwards.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.intervals import Interval, hull
from ppl._src.density.measures.finding import (
    as_draw,
    part_of,
)
from ppl._src.density.measures.measure import Measure, Values
from ppl._src.density.model import Model
from ppl._src.density.transforms.cuts import cut
from ppl._src.ir.editor import Replacement
from ppl._src.ir.markers import draw_p
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.law import Atom
from ppl._src.laws.logspace import Pair


@dataclasses.dataclass(frozen=True, eq=False)
class Selected(Measure):
    choice: Var

    @property
    def own_parameters(self) -> Sequence[Var]:
        return [self.choice]

    @property
    def atom_bounds(self) -> Interval:
        own = [part.atom_bounds for part in self.parts if part.has_atoms]
        return hull(*own) if own else self.bounds

    def _pick(self, cases: Sequence[Any], at: Values, dtype: Any = None) -> Any:
        full = (jnp.broadcast_to(jnp.asarray(case, dtype or self.real), self.aval.shape) for case in cases)
        return lax.select_n(at[self.choice], *full)

    def _if_chosen(self, number: int, y: Any, at: Values) -> Any:
        """y where this case is chosen; elsewhere a point in its support, to keep NaN out of the gradient."""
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

    @property
    def is_sampled(self) -> bool:
        return all(part.is_sampled for part in self.parts)

    def sample(self, key: Any, at: Values) -> Any:
        keys = jax.random.split(key, len(self.parts))
        return self._pick([part.sample(own, at) for own, part in zip(keys, self.parts)], at, self.aval.dtype)

    def quantile(self, wanted: Pair, at: Values) -> Any:
        return self._pick([part.quantile(wanted, at) for part in self.parts], at)

    def ends(self, at: Values) -> Pair:
        lows, highs = zip(*(part.ends(at) for part in self.parts))
        return self._pick(lows, at), self._pick(highs, at)


def _may_share_keys(model: Model, choice: Var, draws: Sequence[JaxprEqn]) -> bool:
    """Cases may share a key only if all that is drawn from it takes one branch, as in a mapped `cond`."""
    if len({draw.invars[0] for draw in draws}) == len(draws):
        return True
    axes: Sequence[int] = range(choice.aval.ndim)
    if maker := model.graph.maker(choice, ["broadcast_in_dim"], ()):
        axes = maker.params["broadcast_dimensions"]
    return all(axis < draw.invars[0].aval.ndim for axis in axes for draw in draws)


def selected(model: Model, equation: JaxprEqn, only_draws: bool = False) -> Offer:
    """Rewrites a `select` as one draw, from the law of the case that is chosen.

    With `only_draws`, every case must be a draw of its own, unless the cases share a key.
    """
    (choice, *cases), (result,) = equation.invars, equation.outvars
    # A constant mask only moves elements, unless it pads the sample itself.
    pads = model.readers[result] == [None] and not model.varying.issuperset(cases) and not only_draws
    if model.graph.is_static(choice) and not pads:
        return None
    cone = model.cone(equation)
    if not any(step.primitive is draw_p for step in cone):
        return None
    parts = [part_of(model, case, cone, result.aval.shape) for case in cases]
    name = " or ".join(dict.fromkeys(part.name for part in parts))
    measure = Selected(name, result.aval, model.ranges[result], parts, choice)
    if not measure.draws or not _may_share_keys(model, choice, measure.draws):
        return None
    shares_keys = len({draw.invars[0] for draw in measure.draws}) < len(measure.draws)
    if only_draws and not shares_keys and len(measure.draws) < len(parts):
        return None
    return as_draw(model, equation, measure, cone)


def chosen(model: Model, equation: JaxprEqn) -> Offer:
    """A choice that tests the very draw which it keeps is a cut. Any other leaves the cases' laws alone."""
    offer = cut(model, equation)
    return offer if isinstance(offer, Replacement) else selected(model, equation) or offer
