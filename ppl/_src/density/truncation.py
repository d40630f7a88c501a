"""`truncate`: a sampler given that it falls between two limits. p(y) is divided by the mass between them."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from ppl._src.analysis.ranges import Interval
from ppl._src.density.log_prob import as_sampler, staged_sampler
from ppl._src.density.measures.measure import Measure, Values
from ppl._src.density.measures.pushforward import Pushforward
from ppl._src.density.output_laws import Arranged, output_laws
from ppl._src.errors import NoDensityError, Refusal, refusing_with
from ppl._src.ir.arguments import arguments_of, as_arguments
from ppl._src.ir.caching import derived_once
from ppl._src.ir.markers import Mark, draw_p
from ppl._src.ir.primitives import is_key
from ppl._src.ir.source import location_of_definition
from ppl._src.ir.stage import numpy_promotion
from ppl._src.laws.law import Atom
from ppl._src.laws.logspace import Pair, certain, either, log_add, log_between
from ppl._src.special.logarithms import from_smaller


@dataclasses.dataclass(frozen=True, eq=False)
class Truncated(Measure):
    low: Var
    high: Var
    known: tuple[float | None, float | None] = (None, None)  # each limit, if it is one number known by now

    @property
    def own_parameters(self) -> Sequence[Var]:
        return [self.low, self.high]

    def _limits(self, at: Values) -> Pair:
        return at[self.low].astype(self.real), at[self.high].astype(self.real)

    def _start(self, at: Values) -> Pair:
        """The tails at the lower limit."""
        (part,), low = self.parts, self.known[0]
        if low == -math.inf:
            return certain(np.False_, self.real)
        if low is not None and 0 < low <= 1 and part.has_exact_zero:
            return part.log_tails_at_zero(at)
        return part.log_tails(self._limits(at)[0], at, True)

    def _window(self, at: Values) -> tuple[Pair, Pair, Any]:
        """The tails at each limit, and the log of the mass between, which is NaN if there is none."""
        (part,), (low, high) = self.parts, self._limits(at)
        start = self._start(at)
        if self.known[1] == math.inf:
            stop, mass = certain(np.True_, self.real), start[1]
        else:
            stop = part.log_tails(high, at)
            mass = stop[0] if self.known[0] == -math.inf else part.mass_between(low, high, start, stop, at)
        return start, stop, jnp.where(mass == -jnp.inf, jnp.nan, mass)

    def ends(self, at: Values) -> Pair:
        low, high = self._limits(at)
        return jnp.maximum(low, self.bounds.low), jnp.minimum(high, self.bounds.high)

    def scored(self, y: Any, at: Values) -> Any:
        low, high = self._limits(at)
        return jnp.where((y < low) | (y > high), -jnp.inf, self.parts[0].scored(y, at)) - self._window(at)[2]

    def atoms(self, y: Any, at: Values) -> list[Atom]:
        low, high = self._limits(at)
        inside = lambda atom: atom._replace(present=atom.present & (atom.place >= low) & (atom.place <= high))
        return list(map(inside, super().atoms(y, at)))

    def support_point(self, at: Values) -> Any:
        (part,), (low, high) = self.parts, self._limits(at)
        plain = part.parts[0]
        if self.bounds.is_integer and isinstance(plain, Pushforward) and plain.map.is_identity:
            return jnp.clip(part.support_point(at), jnp.ceil(low), jnp.floor(high)).astype(self.aval.dtype)
        half = jnp.full(self.aval.shape, -math.log(2), self.real)
        return self.quantile((half, half), at).astype(self.aval.dtype)

    def log_tails(self, y: Any, at: Values, strict: bool = False) -> Pair:
        (low, high), (start, stop, mass) = self._limits(at), self._window(at)
        here = self.parts[0].log_tails(y, at, strict)
        inside = from_smaller(log_between(start, here) - mass, log_between(here, stop) - mass)
        lower, upper = either((y < low) | (y > high), certain(y > high, self.real), inside)
        return lower + 0 * mass, upper + 0 * mass

    def quantile(self, wanted: Pair, at: Values) -> Any:
        (low, high), (start, stop, mass) = self._limits(at), self._window(at)
        x = self.parts[0].quantile(
            from_smaller(log_add(start[0], wanted[0] + mass), log_add(stop[1], wanted[1] + mass)), at
        )
        low, high = (jnp.ceil(low), jnp.floor(high)) if self.bounds.is_integer else (low, high)
        return jnp.where(x < low, low, jnp.where(x > high, high, x)) + 0 * mass

    def by_inverse_cdf(self, key: Any, *values: Any) -> list[Any]:
        u = jax.random.uniform(key, self.aval.shape, self.real, minval=jnp.finfo(self.real).eps / 4)
        with numpy_promotion():
            x = self.quantile((jnp.log(u), jnp.log1p(-u)), dict(zip(self.parameters, values)))
        return [(lax.stop_gradient(x) if self.bounds.is_integer else x).astype(self.aval.dtype)]


def _limit(value: Any, default: float, shape: tuple[int, ...]) -> tuple[Any, float]:
    """The limit as an array, and its outermost value if that is known at trace time."""
    value = default if value is None else as_arguments(value)
    array = value if isinstance(value, jax.core.Tracer) else np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"ppl.truncate expects numbers or None for its limits, but got {value!r:.80}.")
    if array.ndim > len(shape) or any(
        own not in (1, size) for own, size in zip(array.shape[::-1], shape[::-1])
    ):
        raise ValueError(f"A limit of shape {array.shape} does not broadcast to the sample's shape, {shape}.")
    if isinstance(array, jax.core.Tracer) or not array.size:
        return jnp.asarray(array), default
    return jnp.asarray(array), float(array.min() if default < 0 else array.max())


def _number(limit: Any, outermost: float) -> float | None:
    is_number = limit is None or (isinstance(limit, numbers.Real) and math.isfinite(limit))
    return outermost if is_number else None


def truncate(f: Any, low: Any = None, high: Any = None) -> Callable[..., Any]:
    """Returns the sampler of `f(key, *args, **kwargs)` given that each element lies in `[low, high]`.

    It samples by the inverse distribution function, so far tails cost no more, and it is scored like any
    other draw. `f` is as for `log_cdf`, and must return one array. A limit is an array that broadcasts to
    that, or None. Limits that are traced and hold no mass give NaN.
    """
    f = as_sampler(f, "truncate")

    @derived_once(lambda key, args, kwargs: (f(key, *args, **kwargs), as_arguments((low, high))))
    def truncated(key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with refusing_with(NoDensityError, location_of_definition(f)), numpy_promotion():
            program, shapes = staged_sampler(f, args, kwargs, key)
            if not isinstance(shapes, jax.ShapeDtypeStruct):
                raise TypeError(
                    f"ppl.truncate expects a sampler of one array, but it gave {jax.tree.structure(shapes)}."
                )
            (output,), at = output_laws(program)
            (lows, least), (highs, most) = (
                _limit(low, -math.inf, shapes.shape),
                _limit(high, math.inf, shapes.shape),
            )
            inner = output.bounds
            bounds = Interval(max(least, inner.low), min(most, inner.high), inner.is_integer)
            if inner.is_integer:
                bounds = Interval(float(np.ceil(bounds.low)), float(np.floor(bounds.high)), True)
            if not bounds.low <= bounds.high or (bounds.low == bounds.high and not output.has_atoms):
                raise ValueError(f"The sampler has no mass between the limits {least:g} and {most:g}.")
            if (
                output.has_atoms
                and not inner.is_integer
                and (output.has_labels or isinstance(output.parts[0], Arranged))
            ):
                raise Refusal("a mixture that has atoms is truncated", remedy="Truncate each component.")
            known = _number(low, least), _number(high, most)
            limits = [Var(jax.typeof(limit)) for limit in (lows, highs)]
            measure = Truncated(
                f"truncated {output.name}", output.aval, bounds, [output], limits[0], limits[1], known
            )
            values = at | dict(zip(limits, (lows, highs)))
            key = key if is_key(key) else jax.random.wrap_key_data(key)
            # Traced constants are among the operands.
            shown = program.given(
                {v: None for v, x in program.constants.items() if isinstance(x, jax.core.Tracer)}
            )
            sources = [shown.as_jaxpr(), bounds, known]
            mark = Mark(measure.name, measure.by_inverse_cdf, measure.law(measure.parameters), sources)
            return draw_p.bind(key, *(values[var] for var in measure.parameters), mark=mark, in_axes=())[0]

    return functools.wraps(f, updated=())(
        lambda key, /, *args, **kwargs: truncated(key, *arguments_of(f, 1, args, kwargs))
    )
