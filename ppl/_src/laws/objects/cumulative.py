"""The distribution function and density of a distribution object, built from the samplers' laws."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ppl._src.laws.cdfs.building import INF, Function, piecewise
from ppl._src.laws.law import ODD_FRACTION, Law, Link, LogTails
from ppl._src.laws.logspace import log_sum
from ppl._src.special.logarithms import Pair, from_smaller


@dataclasses.dataclass(frozen=True, eq=False)
class Cumulative:
    """A `LogTails` that closes over no array, beside its parameters. Nothing is traced until it is called."""

    log_tails: LogTails
    parameters: tuple[Any, ...] = ()
    log_density: Function | None = None  # (x, *p), for an x in the support, if the library has this law
    links: Sequence[Link] = ()

    @classmethod
    def of(cls, law: Law, *parameters: Any) -> Cumulative:
        assert law.log_tails
        return cls(law.log_tails, parameters, lambda *args: sum(law.addends(*args)), law.links)

    def scored(self, x: Any) -> Any:
        assert self.log_density
        arrays = [x, *self.parameters]
        dtype = jnp.promote_types(jnp.result_type(1.0, *arrays), jnp.float32)
        return self.log_density(*(jnp.asarray(array).astype(dtype) for array in arrays))

    def mapped(
        self,
        inward: Function,
        outward: Function | None,
        *own: Any,
        rising: bool = True,
        ends: Callable[..., Pair] = lambda *own: (-INF, INF),
        point: Function = lambda *own: ODD_FRACTION,
        ildj: Function | None = None,
    ) -> Cumulative:
        """The law of `outward(x, *own)`, which lies within `ends`. A falling map needs a continuous law.

        With `ildj(y, *own)` it keeps its density.
        """
        log_tails, count, order = self.log_tails, len(own), 1 if rising else -1

        def inside(y: Any, *p: Any) -> Pair:
            x = inward(y, *p[:count])
            return (log_tails.lower(x, *p[count:]), log_tails.upper(x, *p[count:]))[::order]

        def beyond(y: Any, *p: Any) -> Pair:
            low, high = ends(*p[:count])
            return y <= low, y >= high

        def inverse(lower: Any, upper: Any, *p: Any) -> Any:
            assert outward and log_tails.inverse
            return outward(log_tails.inverse(*(lower, upper)[::order], *p[count:]), *p[:count])

        found = piecewise(
            inside, beyond, lambda *p: point(*p[:count]), outward and log_tails.inverse and inverse
        )
        base: Any = self.log_density
        log_density = lambda y, *p: base(inward(y, *p[:count]), *p[count:]) + ildj(y, *p[:count])  # type: ignore[misc]
        return Cumulative(found, (*own, *self.parameters), base and ildj and log_density)

    def located(self, loc: Any, scale: Any) -> Cumulative:
        return self.mapped(
            lambda y, loc, scale: (y - loc) / scale,
            lambda x, loc, scale: loc + scale * x,
            loc,
            scale,
            ildj=lambda y, loc, scale: -jnp.log(scale),
        )

    def rated(self, rate: Any) -> Cumulative:
        return self.mapped(
            lambda y, rate: y * rate, lambda x, rate: x / rate, rate, ildj=lambda y, rate: jnp.log(rate)
        )

    def negated(self) -> Cumulative:
        return self.mapped(jnp.negative, jnp.negative, rising=False)

    def exponentiated(self) -> Cumulative:
        return self.mapped(jnp.log, jnp.exp, ends=lambda: (0, INF))

    def given(self, convert: Function, *parameters: Any) -> Cumulative:
        """The same law, whose own parameters are `convert(*parameters)`."""
        log_tails, base = self.log_tails, self.log_density
        log_density = base and (lambda x, *p: base(x, *convert(*p)))
        return Cumulative(
            _each(log_tails, lambda f, args, p: f(*args, *convert(*p))), parameters, log_density
        )

    def unless(self, invalid: Any) -> Cumulative:
        """The same law, but NaN where the flags are set."""
        if invalid is False:
            return self
        log_tails = _each(self.log_tails, lambda f, args, p: f(*args, *p[1:]) + jnp.where(p[0], jnp.nan, 0))
        links = [link._replace(kept=range(1, len(self.parameters))) for link in self.links]
        return Cumulative(log_tails, (invalid, *self.parameters), links=links)

    def as_links(self, place_of: Callable[[Any], int]) -> list[Link]:
        """The links of a law whose parameters hold each of these arrays at `place_of(array)`."""
        if not self.links or not isinstance(self.parameters[-1], jax.core.Tracer):
            return []
        *others, last = self.parameters
        kept = lambda link: others if link.kept is None else [others[index] for index in link.kept]
        places = lambda link: [place_of(jnp.asarray(array)) for array in kept(link)]
        return [link._replace(position=place_of(last), kept=places(link)) for link in self.links]

    def as_tails(self, place_of: Callable[[Any], int]) -> LogTails:
        """The `LogTails` for a law whose parameters hold each of these arrays at `place_of(array)`."""
        is_number = lambda value: isinstance(value, int | float)
        numbers = [value if is_number(value) else None for value in self.parameters]
        places = [None if is_number(value) else place_of(value) for value in self.parameters]

        def call(function: Function, args: Sequence[Any], p: Sequence[Any]) -> Any:
            own = [number if place is None else p[place] for number, place in zip(numbers, places)]
            dtype = jnp.promote_types(jnp.result_type(1.0, *args, *own), jnp.float32)
            return function(*(jnp.asarray(value).astype(dtype) for value in (*args, *own)))

        return _each(self.log_tails, call)


def _each(log_tails: LogTails, call: Function) -> LogTails:
    """Passes each of the three functions through `call(function, its arguments, the parameters)`."""

    def wrapped(function: Any, count: int) -> Any:
        return function and (lambda *args: call(function, args[:count], args[count:]))

    return LogTails(wrapped(log_tails.lower, 1), wrapped(log_tails.upper, 1), wrapped(log_tails.inverse, 2))


def mixed(log_weights: Any, parts: Sequence[Cumulative], is_stacked: bool) -> Cumulative:
    """The distribution function of a mixture.

    There is a part for each component, or a single one that has them on its last axis.
    """
    layout = [(part.log_tails, len(part.parameters)) for part in parts]

    def inside(x: Any, log_weights: Any, *p: Any) -> Pair:
        rest = iter(p)
        bound = [(log_tails, [next(rest) for _ in range(count)]) for log_tails, count in layout]

        def total(side: str) -> Any:
            each = [
                getattr(log_tails, side)(x[..., None] if is_stacked else x, *own) for log_tails, own in bound
            ]
            terms = log_weights + (each[0] if is_stacked else jnp.stack(jnp.broadcast_arrays(*each), -1))
            return log_sum(terms, -1)

        return from_smaller(total("lower"), total("upper"))

    return Cumulative(piecewise(inside), (log_weights, *(p for part in parts for p in part.parameters)))


def through(base: Cumulative, preimage: Function, own: Sequence[Any], y: jax.ShapeDtypeStruct) -> Cumulative:
    """The distribution function of a monotone map of the base.

    `preimage(y, *own)` gives x and whether the map rises there, but only for arrays of one type.
    """
    log_tails, count = base.log_tails, len(own)
    dtypes = [jnp.result_type(array) for array in own]

    def tail(is_lower: bool, value: Any, *p: Any) -> Any:
        value = jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, y.shape))
        one = lambda at: preimage(at.astype(y.dtype), *(a.astype(dtype) for a, dtype in zip(p, dtypes)))
        x, rising = functools.reduce(lambda f, _: jax.vmap(f), range(value.ndim - len(y.shape)), one)(value)
        x = x.astype(value.dtype)
        return jnp.where(rising == is_lower, log_tails.lower(x, *p[count:]), log_tails.upper(x, *p[count:]))

    found = LogTails(functools.partial(tail, True), functools.partial(tail, False))
    return Cumulative(found, (*own, *base.parameters))
