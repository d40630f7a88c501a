"""Y = s E^p for an exponential E: the Weibull family, which most survival models use.

log E is affine in log|y|, so one logarithm and one exponential give both the density and the tails. The
general route would take a power, and then undo the map twice.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from ppl._src.analysis.owners import SHORTCUT
from ppl._src.analysis.ranges import Ranges
from ppl._src.density.measures.measure import Values, log_chance_within
from ppl._src.density.measures.pushforward import Pushforward
from ppl._src.inversion.terms import overwritten
from ppl._src.ir.graph import Graph
from ppl._src.ir.markers import POSITIVE
from ppl._src.ir.primitives import REARRANGING
from ppl._src.laws.continuous import EXPONENTIAL
from ppl._src.laws.logspace import Pair, certain, either
from ppl._src.special.logarithms import log_complement

_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0, "cbrt": 1 / 3}
_PLAIN = ("neg", "copy", "convert_element_type")


class _Point(NamedTuple):
    """What a value says of E. The numbers are stand-ins where it is not `inside`."""

    log_y: Any
    log_e: Any
    e: Any  # too large to count for anything, where it overflows
    inside: Any
    zero: Any
    infinite: Any


@dataclasses.dataclass(frozen=True, eq=False)
class PowerOfExponential(Pushforward):
    logs: Mapping[Var, Var]  # the factors that the program made by `exp`, and their logs
    is_weibull: bool  # s and p are positive, or else they are invalid parameters of their sampler

    @property
    def own_parameters(self) -> Sequence[Var]:
        return [*super().own_parameters, *self.logs.values()]

    def _line(self, at: Values) -> tuple[Any, Any, Any]:
        """log|s|, p, and the sign of s."""
        known = lambda var: jnp.asarray(at[var] if var in at else self.map.constants[var], self.real)
        log_scale, x = jnp.zeros((), self.real), self.map.source
        power = sign = jnp.ones((), self.real)
        for step in self.map.steps:
            name, (c,) = step.primitive.name, [var for var in step.invars if var is not x] or [None]
            if name in ("mul", "div"):
                log = known(self.logs[c]) if c in self.logs else jnp.log(jnp.abs(known(c)))
                sign = sign if c in self.logs else sign * jnp.sign(lax.stop_gradient(known(c)))
                if name == "div" and step.invars[1] is x:
                    log_scale, power = log - log_scale, -power
                else:
                    log_scale = log_scale + log if name == "mul" else log_scale - log
            elif name not in _PLAIN:
                exponent = known(c) if c else _POWERS.get(name, step.params.get("y"))
                log_scale, power = log_scale * exponent, power * exponent
            sign, (x,) = -sign if name == "neg" else sign, step.outvars
        return log_scale, power, sign

    def _point(self, y: Any, at: Values) -> _Point:
        log_scale, power, sign = self._line(at)
        size = jnp.broadcast_to(y, self.aval.shape) * sign
        inside = ~((size <= 0) | (size == jnp.inf))
        log_y = jnp.log(jnp.where(inside, size, 1))
        log_e = (log_y - log_scale) * (jnp.where((sign == 0) | (power == 0), jnp.nan, 1) / power)
        most = math.log(jnp.finfo(self.real).max) - 1
        return _Point(
            log_y, log_e, jnp.exp(overwritten(log_e > most, most, log_e)), inside, size == 0, size == jnp.inf
        )

    def _upper(self, point: _Point) -> Any:
        """log P(E > e)."""
        is_lost = lax.stop_gradient(point.e) > jnp.finfo(self.real).max / 3
        return overwritten(is_lost, -jnp.inf, -point.e)

    def _hazard(self, point: _Point, at: Values) -> Any:
        """The log density, less `_upper`."""
        power = self._line(at)[1]
        at_zero = jnp.where(power == 1, 0, jnp.where(power > 1, jnp.inf, -jnp.inf))
        edge = jnp.where(point.inside, -point.log_y, jnp.where(point.zero, at_zero, -jnp.inf))
        return point.log_e + edge - jnp.log(jnp.abs(power))

    def scored(self, y: Any, at: Values, signs: Mapping[Var, int] | None = None) -> Any:
        if signs:
            return super().scored(y, at, signs)
        point = self._point(y, at)
        terms = self._hazard(point, at) + jnp.where(point.inside, self._upper(point), 0)
        return jnp.where(terms == -jnp.inf, -jnp.inf, terms)

    def log_tails(self, y: Any, at: Values, strict: bool = False) -> Pair:
        (_, power, sign), point = self._line(at), self._point(y, at)
        above = jnp.where((upper := self._upper(point)) == -jnp.inf, -jnp.inf, upper)
        below = jnp.where(point.log_e < -40, point.log_e, log_complement(above))
        found = either(sign * power > 0, (below, above), (above, below))
        return either(
            point.inside | jnp.isnan(point.log_e), found, certain(point.infinite == (sign > 0), self.real)
        )

    def censored(self, y: Any, limit: Any, is_limit: Any, impossible: Any, side: int, at: Values) -> Any:
        """A time that is censored from above needs only E's upper tail. The lower is dear."""
        log_scale, power, sign = self._line(at)
        rises = (sign > 0) & (power > 0)

        def by_hazard() -> Any:
            shape, limits = jnp.where(rises, 1, jnp.nan) / power, jnp.finfo(self.real)
            time = jnp.where(is_limit | jnp.isnan(limit), limit, y)
            # A finite stand-in for the log of zero leaves no trace in the value or the gradient.
            is_over = (time <= 0) | (time == jnp.inf)
            stand_in = jnp.where(is_limit, -math.sqrt(limits.max), 2 * math.log(limits.tiny))
            log_y = jnp.where(is_over, stand_in, jnp.log(jnp.where(is_over, 1, time)))
            log_e, most = shape * (log_y - log_scale), math.log(limits.max) - 1
            hazard = jnp.exp(overwritten(log_e > most, most, log_e))
            terms = jnp.where(is_limit, 0, log_e - log_y + jnp.log(shape)) - hazard
            is_zero = ~is_limit & (y == 0) & (shape != 1)
            is_edge = impossible | is_zero | (~is_limit & (y < 0)) | (y == jnp.inf) | (log_e > most)
            edge = jnp.where(is_zero & ~impossible & (shape < 1), jnp.inf, -jnp.inf)
            return overwritten(is_edge & ~jnp.isnan(log_e), edge, terms)

        general = lambda: Pushforward.censored(self, y, limit, is_limit, impossible, side, at)
        if not side:
            return general()
        if self.is_weibull:
            return by_hazard()
        with jax.named_scope(SHORTCUT):
            return lax.cond(jnp.all(rises), by_hazard, jax.checkpoint(general))


@dataclasses.dataclass(frozen=True, eq=False)
class ScaledExponential(PowerOfExponential):
    """With p = 1, the hazard is a constant, and E takes no logarithm."""

    def _rate(self, at: Values) -> Any:
        rate, x = jnp.ones((), self.real), self.map.source
        for step in self.map.steps:
            for c in (var for var in step.invars if var is not x):
                rate = (jnp.multiply if step.primitive.name == "div" else jnp.divide)(
                    rate, at[c] if c in at else self.map.constants[c]
                )
            rate, (x,) = -rate if step.primitive.name == "neg" else rate, step.outvars
        return jnp.where((rate == 0) | jnp.isinf(rate), jnp.nan, rate)

    def _exponential(self, y: Any, at: Values) -> tuple[Any, Any]:
        """E, which is finite, and whether it is in fact infinite."""
        rate = self._rate(at)
        is_far = jnp.isinf(lax.stop_gradient(y * rate))
        return jnp.where(
            is_far, jnp.sign(y) * jnp.sign(lax.stop_gradient(rate)), jnp.where(is_far, 0, y) * rate
        ), is_far

    def scored(self, y: Any, at: Values, signs: Mapping[Var, int] | None = None) -> Any:
        if signs:
            return super().scored(y, at, signs)
        e, is_far = self._exponential(jnp.broadcast_to(y, self.aval.shape), at)
        return jnp.where((e < 0) | is_far, -jnp.inf, -self._line(at)[0] - e)

    def log_tails(self, y: Any, at: Values, strict: bool = False) -> Pair:
        e, is_far = self._exponential(jnp.broadcast_to(y, self.aval.shape), at)
        above = jnp.where(e <= 0, 0, jnp.where(is_far, -jnp.inf, -e))
        below = log_complement(above)
        return (
            (below, above) if self.is_weibull else either(self._rate(at) > 0, (below, above), (above, below))
        )

    def closed_mass(self, first: Any, last: Any, wider: Any, start: Pair, stop: Pair, at: Values) -> Any:
        """A wait has no memory."""
        if not self.is_weibull:
            return None
        return start[1] + log_chance_within(jnp.where(first > 0, first, 0), last, wider, self._rate(at))


def specialised(noise: Pushforward, graph: Graph, ranges: Ranges) -> Pushforward:
    """The pushforward, as a `PowerOfExponential` if it is one."""
    x, logs, is_weibull = noise.map.source, {}, True
    if noise.base is not EXPONENTIAL or not noise.map.steps:
        return noise
    for step in noise.map.steps:
        name, others = step.primitive.name, [var for var in step.invars if var is not x]
        is_power = name in (*_POWERS, "pow", "integer_pow") and step.invars[0] is x and ranges[x].low >= 0
        is_alone = len(others) == len(step.invars) - 1 and all(
            map(functools.partial(_is_known, noise), others)
        )
        if (
            not is_alone
            or not (is_power or name in ("mul", "div", *_PLAIN))
            or step.outvars[0].aval.dtype != noise.real
        ):
            return noise
        for var in others if not is_power else ():
            if not graph.is_static(var) and (exp := graph.maker(var, ["exp"], ["copy", "name"])):
                logs[var] = exp.invars[0]
        falls = name == "rsqrt" or (name == "div" and step.invars[1] is x) or step.params.get("y", 1) < 0
        is_weibull &= not falls and all(ranges[var].low >= 0 or _is_promised(graph, var) for var in others)
        (x,) = step.outvars
    is_weibull &= sum(step.primitive.name == "neg" for step in noise.map.steps) % 2 == 0
    scales = lambda step: (
        step.primitive.name in ("mul", *_PLAIN)
        or (step.primitive.name == "div" and step.invars[1] in noise.map.known)
    )
    kind = ScaledExponential if all(map(scales, noise.map.steps)) else PowerOfExponential
    return kind(**vars(dataclasses.replace(noise)), logs=logs, is_weibull=is_weibull)


def _is_known(noise: Pushforward, var: Var) -> bool:
    return var in noise.map.constants or var in noise.parameters


def _is_promised(graph: Graph, var: Var) -> bool:
    """Whether a sampler requires the variable to be positive."""
    named = graph.maker(var, ["name"], ("copy", "convert_element_type", "pvary", *REARRANGING))
    return named is not None and named.params["name"] == POSITIVE
