"""The law of an array whose elements are independent, given some other variables of the program."""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.ranges import Interval
from ppl._src.density.cancellation import summands_of
from ppl._src.density.draws import at_atom
from ppl._src.errors import Refusal
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.primitives import is_float
from ppl._src.laws.derived import emit_draw
from ppl._src.laws.law import ODD_FRACTION, Atom, Law, LogTails, Support, law_of, nearest_integer
from ppl._src.laws.logspace import Pair, certain, log_add, log_between
from ppl._src.laws.quantiles import searched
from ppl._src.special.logarithms import from_one_tail, log_complement

Values = Mapping[Any, Any]  # of the parameters, and of their `Size`s


_FLAT = math.log(0.03)  # of a cell's mass over the tail beyond it, below which its density is integrated
_TAIL_ERROR = 16  # in roundings


def log_chance_within(first: Any, last: Any, wider: Any, rate: Any) -> Any:
    """log(1 - exp(-rate w)), for the width w of a cell that may be endless or empty."""
    is_endless = jnp.isinf(first) | jnp.isinf(last)
    chance = log_complement(-rate * jnp.where(is_endless, 1, last - first + wider))
    return jnp.where(is_endless, jnp.where(first < last, 0, -jnp.inf), chance)


class Size(NamedTuple):
    """Stands for how large the numbers were that a variable was added up from."""

    var: Var


@dataclasses.dataclass(frozen=True, eq=False)
class Measure(abc.ABC):
    """A measure is made of `parts`. It becomes a `Law`, so that later transforms can build on it."""

    name: str
    aval: Any
    bounds: Interval
    parts: Sequence[Measure]

    @abc.abstractmethod
    def scored(self, y: Any, at: Values) -> Any:
        """The log mass at an atom, and the log density anywhere else."""

    @abc.abstractmethod
    def support_point(self, at: Values) -> Any:
        """A point in the support."""

    def log_tails(self, y: Any, at: Values, strict: bool = False) -> Pair:
        """log P(Y <= y) and log P(Y > y), or if `strict` log P(Y < y) and log P(Y >= y)."""
        raise NotImplementedError

    @property
    def has_exact_zero(self) -> bool:
        """Whether it is a count whose log mass at zero keeps its digits, however small that log is."""
        return False

    def log_tails_at_zero(self, at: Values) -> Pair:
        """If it `has_exact_zero`, this spares an incomplete gamma or beta integral."""
        return from_one_tail(self.scored(jnp.zeros(self.aval.shape, self.aval.dtype), at), True)

    @property
    def is_sampled(self) -> bool:
        """Whether the measure has `sample`, which lets the Gaussian integrator see its normal draws."""
        return False

    def sample(self, key: Any, at: Values) -> Any:
        raise NotImplementedError

    def atoms(self, y: Any, at: Values) -> list[Atom]:
        """The atoms that y may be one of."""
        return [atom for part in self.parts for atom in part.atoms(y, at)]

    def quantile(self, wanted: Pair, at: Values) -> Any:
        return searched(lambda y: self.log_tails(y, at), wanted, self.bounds.is_integer, self.has_atoms)

    def censored(self, y: Any, limit: Any, is_limit: Any, impossible: Any, side: int, at: Values) -> Any:
        """The log CDF or log survival where y counts as the limit, and `scored` elsewhere."""
        y = jnp.where(is_limit | jnp.isnan(limit), limit, y)
        terms = jnp.where(is_limit, self.log_tails(y, at)[side], self.scored(y, at))
        return jnp.where(impossible & ~jnp.isnan(terms), -jnp.inf, terms)

    def closed_mass(self, first: Any, last: Any, wider: Any, start: Pair, stop: Pair, at: Values) -> Any:
        """`mass_between` by a formula in which nothing cancels; None if there is none."""
        return None

    def mass_between(
        self,
        first: Any,
        last: Any,
        start: Pair,
        stop: Pair,
        at: Values,
        wider: Any = 0,
        is_coarse: Any = False,
    ) -> Any:
        """The log mass between two points, from the log CDF and log survival at each.

        Where those would cancel, the density is integrated instead. The true gap is `wider` than the points
        show. If it `is_coarse`, the tails could not tell its ends apart, and the density must be flat.
        """
        if (closed := self.closed_mass(first, last, wider, start, stop, at)) is not None:
            return closed
        mass, smaller, width = log_between(start, stop), jnp.minimum(stop[0], start[1]), last - first + wider
        if self.is_discrete:
            return mass
        is_narrow = ((mass - smaller < _FLAT) | is_coarse) & jnp.isfinite(width) & (width > 0)
        for atom in self.atoms(jnp.where(is_narrow, first, ODD_FRACTION), at) if self.has_atoms else ():
            is_narrow &= ~(atom.present & (atom.place >= first) & (atom.place <= last))
        first, last = jnp.where(is_narrow, first, ODD_FRACTION), jnp.where(is_narrow, last, 1)
        width, info = jnp.where(is_narrow, width, 1), jnp.finfo(self.real)
        terms = (
            self.scored(first + (last - first) * (1 + node) / 2, at) + math.log(weight / 2)
            for node, weight in np.transpose(np.polynomial.legendre.leggauss(1 + info.bits // 32)).tolist()
        )
        integral = log_add(*terms) + jnp.log(width)
        # A density may jump or bend within the cell. Then the integral strays further than the tails can.
        roundings = (1 + jnp.abs(smaller)) * jnp.exp(smaller - integral) + jnp.abs(last) / width
        strays = jnp.abs(jnp.expm1(mass - integral)) > _TAIL_ERROR * info.eps * roundings
        if is_coarse is not False:
            integral = jnp.where(is_coarse & (integral - smaller > _FLAT), jnp.nan, integral)
        return jnp.where(is_narrow & (is_coarse | ~strays), integral, mass)

    @property
    def is_discrete(self) -> bool:
        return self.bounds.is_integer

    def ends(self, at: Values) -> Pair:
        """Bounds on the support, which may fall short of it by a few rounding errors."""
        return self.bounds[:2]

    @property
    def own_parameters(self) -> Sequence[Var]:
        return ()

    @functools.cached_property
    def parameters(self) -> list[Var]:
        inherited = (var for part in self.parts for var in part.parameters)
        return list(dict.fromkeys([*inherited, *self.own_parameters]))

    @property
    def draws(self) -> list[JaxprEqn]:
        """The draws that this measure replaces."""
        return list(dict.fromkeys(draw for part in self.parts for draw in part.draws))

    @property
    def has_atoms(self) -> bool:
        return self.bounds.is_integer or any(part.has_atoms for part in self.parts)

    @property
    def atom_bounds(self) -> Interval:
        """Where the atoms can be, if there are any."""
        return self.bounds

    @property
    def obstacle(self) -> Refusal | None:
        """Why the measure has no `log_tails`, if it has none."""
        return next(filter(None, (part.obstacle for part in self.parts)), None)

    @property
    def real(self) -> Any:
        """The float dtype that the measure computes in."""
        dtypes = [self.aval.dtype] if is_float(self.aval) else [part.real for part in self.parts]
        return jnp.result_type(jnp.float32, *dtypes) if dtypes else jnp.result_type(float)

    @property
    def holds_a_flag(self) -> bool:
        return False

    @property
    def placing(self) -> list[Var]:
        """The known values that say where the measure's atoms are."""
        return list(dict.fromkeys(var for part in self.parts for var in part.placing))

    def only_own(self, at: Values) -> Values:
        return {key: x for key, x in at.items() if isinstance(key, Size) or key in self.parameters}

    def emit(
        self, builder: Builder, graph: Graph, keys: Sequence[Var], where: Any, returned: Container[Var] = ()
    ) -> Var:
        """A draw from this measure. A value that is `returned` is known exactly, however it was made."""
        may_open = lambda step: step.outvars[0] not in returned
        sums = {var: summands_of(graph, var, may_open) for var in (self.placing if self.has_atoms else ())}
        sizes = {Size(v): builder.call(s.size, s.leaves, where)[0] for v, s in sums.items() if s}
        law = self.law([*self.parameters, *sizes])
        sampler = lambda key, *values: [self.sample(key.ravel()[0], dict(zip(self.parameters, values)))]
        operands = [*self.parameters, *sizes.values()]
        return emit_draw(builder, law, keys, operands, self.aval, where, sampler if self.is_sampled else None)

    def law(self, operands: Sequence[Var | Size]) -> Law:
        at = lambda values: dict(zip(operands, values, strict=True))
        shaped = lambda x, array: jnp.broadcast_to(array, jnp.shape(x))
        log_density = lambda x, *p: shaped(x, self.scored(x, at(p)))
        both = lambda x, strict, *p: self.log_tails(shaped(self.aval, x).astype(self.real), at(p), strict)
        log_tails = LogTails(
            lambda x, *p: both(x, False, *p)[0],
            lambda x, *p: both(x, False, *p)[1],
            lambda lower, upper, *p: self.quantile((lower, upper), at(p)),
            both,
        )
        support = Support(
            lambda x, *p: log_density(x, *p) == -jnp.inf,
            lambda x, *p: self.support_point(at(p)),
            lambda *_: self.bounds,
            nearest_integer if self.bounds.is_integer else None,
            ends=lambda *p: self.ends(at(p)),
            is_implicit=True,
        )
        is_mixed = self.has_atoms and not self.bounds.is_integer
        return Law(
            self.name,
            log_density,
            support,
            takes_floats=False,
            log_tails=None if self.obstacle else log_tails,
            atoms=(lambda x, *p: self.atoms(x, at(p))) if is_mixed else None,
            atom_bounds=self.atom_bounds,
            holds_a_flag=self.holds_a_flag,
            depth=1 + max((law_of(draw).depth for draw in self.draws), default=0),
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Fixed(Measure):
    """All the mass is at the value of one variable."""

    var: Var

    @property
    def own_parameters(self) -> Sequence[Var]:
        return [self.var]

    @property
    def has_atoms(self) -> bool:
        return True

    @property
    def placing(self) -> list[Var]:
        return [self.var]

    def support_point(self, at: Values) -> Any:
        return jnp.asarray(at[self.var])

    def atoms(self, y: Any, at: Values) -> list[Atom]:
        place = self.support_point(at).astype(self.real)
        return [Atom(place, 0.0 if self.bounds.is_integer else at.get(Size(self.var), jnp.abs(place)), True)]

    @property
    def is_sampled(self) -> bool:
        return True

    def sample(self, key: Any, at: Values) -> Any:
        return self.support_point(at)

    def _fault(self, at: Values) -> Any:
        return jnp.where(jnp.isnan(at[self.var]), jnp.nan, jnp.zeros((), self.real))

    def scored(self, y: Any, at: Values) -> Any:
        is_there = at_atom(y, self.atoms(y, at))[0] if is_float(self.aval) else y == at[self.var]
        return certain(is_there, self.real)[0] + self._fault(at)

    def log_tails(self, y: Any, at: Values, strict: bool = False) -> Pair:
        is_there = at_atom(y, self.atoms(y, at))[0]
        lower, upper = certain(jnp.where(is_there, not strict, at[self.var] < y), self.real)
        return lower + self._fault(at), upper + self._fault(at)

    def quantile(self, wanted: Pair, at: Values) -> Any:
        return self.support_point(at).astype(self.real)

    def ends(self, at: Values) -> Pair:
        return (self.support_point(at).astype(self.real),) * 2
