"""A stretch of elementwise steps from one array, run either way in real numbers."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.narrow import bind_elementwise
from ppl._src.analysis.ranges import Interval, Ranges
from ppl._src.analysis.slopes import SMOOTH_PRIMITIVES, slope_bounds
from ppl._src.density.cancellation import size_after
from ppl._src.density.measures.measure import Size, Values
from ppl._src.density.refusals import no_cdf
from ppl._src.errors import Refusal
from ppl._src.inversion.derivation import Derivation, Mode
from ppl._src.inversion.diagnosis import find_stall
from ppl._src.inversion.registry import rule_for
from ppl._src.inversion.rules.elementwise import COMPOSITIONS, FORMULAS, branch_of, formulas_for
from ppl._src.inversion.solvers import SOLVERS
from ppl._src.inversion.terms import collapsed, overwritten
from ppl._src.ir.graph import Graph
from ppl._src.ir.markers import custom_inverse_p
from ppl._src.ir.primitives import IDENTITIES, is_float
from ppl._src.ir.program import Program
from ppl._src.ir.source import location_of
from ppl._src.laws.law import ODD_FRACTION
from ppl._src.laws.logspace import Pair

_ON_INTEGERS = {"add", "sub", "mul", "neg", "convert_element_type", "integer_pow", "square", *IDENTITIES}


class Preimage(NamedTuple):
    x: Any
    ildj: Any
    outside: Any
    trail: Mapping[Var, Any]  # the value of each step's result


class Image(NamedTuple):
    """What a monotone map makes of an interval."""

    ends: Pair  # the images of its lower and its upper end
    increasing: Any
    fault: Any  # the map is undefined or constant on it, or has a pole there
    is_point: Any  # the interval is one point, so it shows no direction
    poles: Mapping[Var, Any]  # whether each operand that must keep its sign is positive


@dataclasses.dataclass(frozen=True, eq=False)
class Map:
    """`intervals` bound the source and the parameters. Integers are computed with as floats of `dtype`."""

    source: Var
    steps: Sequence[JaxprEqn]
    constants: Mapping[Var, Any]
    intervals: Mapping[Var, Interval]
    dtype: Any

    @property
    def result(self) -> Var:
        return self.steps[-1].outvars[0] if self.steps else self.source

    @property
    def known(self) -> list[Var]:
        """The steps' operands that do not come from the source."""
        own = {self.source, *(step.outvars[0] for step in self.steps)}
        return list(dict.fromkeys(var for step in self.steps for var in step.invars if var not in own))

    @property
    def is_identity(self) -> bool:
        return all(step.primitive.name == "copy" for step in self.steps)

    def tail(self, source: Var, interval: Interval, steps: Sequence[JaxprEqn]) -> Map:
        """Some of the last steps, as a map from the variable before them."""
        known = {var: bounds for var, bounds in self.intervals.items() if var is not self.source}
        return dataclasses.replace(self, source=source, steps=steps, intervals=known | {source: interval})

    @functools.cached_property
    def _real(self) -> dict[Var, Var]:
        found = (self.source, *(var for step in self.steps for var in (*step.invars, *step.outvars)))
        return {var: Var(var.aval.update(dtype=self.dtype, weak_type=False)) for var in found}

    @functools.cached_property
    def _program(self) -> Program:
        def retyped(step: JaxprEqn) -> JaxprEqn:
            operands, results = ([self._real[var] for var in side] for side in (step.invars, step.outvars))
            step = step.replace(invars=operands, outvars=results)
            is_cast = step.primitive.name == "convert_element_type"
            return step.replace(primitive=lax.copy_p, params={}) if is_cast else step

        # A stretch that compares or selects has no real twin, and stays as it is.
        if any(var.aval.dtype == bool for step in self.steps for var in step.outvars):
            self._real.update((var, var) for var in self._real)
            steps = tuple(self.steps)
        else:
            steps = tuple(map(retyped, self.steps))
        own = self._real.items()
        constants = {
            new: np.asarray(self.constants[v], new.aval.dtype) for v, new in own if v in self.constants
        }
        return Program((self._real[self.source],), steps, (self._real[self.result],), constants)

    @functools.cached_property
    def _bounds(self) -> dict[Var, Interval]:
        bounds = {new: self.intervals[v] for v, new in self._real.items() if v in self.intervals}
        return bounds | {self._program.inputs[0]: self.intervals[self.source]._replace(is_integer=False)}

    def _given(self, at: Values) -> dict[Var, Any]:
        known = self._program.constants
        return known | {new: jnp.asarray(at[v], new.aval.dtype) for v, new in self._real.items() if v in at}

    def _values(self, x: Any, at: Values) -> dict[Var, Any]:
        (source,) = self._program.inputs
        values = self._given(at) | {source: jnp.asarray(x, source.aval.dtype)}
        for step in self._program.equations:
            values[step.outvars[0]] = bind_elementwise(step, [values[var] for var in step.invars])
        return values

    def __call__(self, x: Any, at: Values) -> Any:
        return self._values(x, at)[self._program.outputs[0]]

    def with_size(self, x: Any, size: Any, at: Values) -> Pair:
        """The image of x, and the size of what was rounded on the way."""
        values = lax.stop_gradient(list(self._values(x, at).values()))
        known = dict(zip(self._values(x, at), values))
        sizes = {new: at[Size(var)].astype(self.dtype) for var, new in self._real.items() if Size(var) in at}
        sizes[self._program.inputs[0]] = size
        for step in self._program.equations:
            sizes[step.outvars[0]] = size_after(step, known.__getitem__, sizes)
        return self(x, at), sizes[self._program.outputs[0]]

    def inverse(self, y: Any, at: Values, positive: bool = False, nearest: bool = False) -> Preimage:
        """The preimage of y, or with `nearest` that of the range's end if y is past it.

        With `positive`, the last step is a fold whose operand counts as positive.
        """
        program = dataclasses.replace(self._program, constants=self._given(at))
        (source,), (result,) = program.inputs, program.outputs
        mode = Mode(
            False,
            signs={result: 1} if positive else {},
            on_lattice=frozenset(self._real.values() if nearest else ()),
        )
        derivation = Derivation(program, rule_for, mode, solvers=SOLVERS, intervals=self._bounds)
        y = jnp.broadcast_to(y, result.aval.shape).astype(result.aval.dtype)
        derivation.observe(result, overwritten(jnp.isinf(y), ODD_FRACTION, y))
        derivation.run()
        if stall := find_stall(derivation):
            stall.refusal.impossible = False
            raise stall.refusal
        x = derivation.cells[source]
        outside = jnp.isinf(y) if x.outside is None else jnp.isinf(y) | x.outside
        trail = {var: derivation.cells[new].value for var, new in self._real.items()}
        return Preimage(x.value, collapsed(x.terms), outside, trail)

    def _segments(self) -> Iterator[tuple[Var, list[JaxprEqn]]]:
        """The stretches between the values through which everything passes."""
        steps, (start,) = self._program.equations, self._program.inputs
        unread = collections.Counter(var for step in steps for var in step.invars)
        live, segment = {start}, []
        for step in steps:
            segment.append(step)
            unread.subtract(step.invars)
            live = {var for var in live if unread[var] > 0} | set(step.outvars)
            if len(live) == 1:
                yield start, segment
                (start,), segment = live, []

    @functools.cached_property
    def _ranges(self) -> Ranges:
        return Ranges(Graph(self._program), self._bounds)

    @functools.cached_property
    def _poles(self) -> list[Var]:
        found = []
        for start, (step, *rest) in self._segments():
            name, last = step.primitive.name, step.invars[-1]
            divides = (name == "div" and last is start) or (name == "integer_pow" and step.params["y"] < 0)
            if not rest and (divides or (name == "pow" and last is not start and self._ranges[last].low < 0)):
                found.append(start)
        return found

    @functools.cached_property
    def obstacle(self) -> Refusal | None:
        """Why the map is not known to be continuous and monotone, if it is not."""
        for step in self.steps:
            is_real = is_float(step.outvars[0].aval)
            if not is_real and (step.primitive.name not in _ON_INTEGERS or not self._is_exact(step)):
                return no_cdf(location_of(step), step)
        for start, segment in self._segments():
            if not self._is_monotone(start, segment):
                return no_cdf(location_of(segment[-1]), segment[-1])
        return None

    def _is_exact(self, step: JaxprEqn) -> bool:
        """Whether a step that gives integers gives what it would in real numbers."""
        dtype, operand = step.outvars[0].aval.dtype, step.invars[0]
        if step.primitive.name in IDENTITIES:
            return True
        ranges = Ranges(Graph(Program((), tuple(self.steps), (), dict(self.constants))), dict(self.intervals))
        return dtype.kind == "i" and dtype.itemsize >= 4 and ranges[operand].is_integer

    def _is_monotone(self, start: Var, segment: list[JaxprEqn]) -> bool:
        step, ranges = segment[0], self._ranges
        if len(segment) > 1 or step.invars.count(start) > 1:
            slopes = slope_bounds(segment, start, ranges) if all(map(_has_slope, segment)) else None
            return slopes is not None and (slopes.low >= 0 or slopes.high <= 0)
        name, index, (low, high, _) = step.primitive.name, step.invars.index(start), ranges[start]
        if name in IDENTITIES or step.primitive is custom_inverse_p:
            return True
        if name in COMPOSITIONS:
            return not name.endswith("pi") or name in ("asinpi", "acospi", "atanpi")
        if name == "tan":
            turns = [(end + inward) / math.pi + 0.5 for end, inward in ((low, 1e-6), (high, -1e-6))]
            return math.isfinite(high - low) and math.floor(turns[0]) == math.floor(turns[1])
        is_fixed = all(
            var in self._program.constants for s in self._program.equations for var in s.invars[1:]
        )
        if start in self._poles and low < 0 < high and (is_fixed or len(self.intervals) == 1):
            return False
        formulas = formulas_for(step) if step.primitive not in FORMULAS and name != "atan2" else ()
        formula = formulas[index] if formulas else None
        return formula is not None and branch_of(ranges, step, index, formula) is not None

    def image_of(self, ends: Pair, at: Values) -> Image:
        """The image of an interval, for a map with no obstacle.

        The ends are moved a little inwards, since rounding may pass them.
        """
        limits = jnp.finfo(self.dtype)
        far = math.sqrt(float(limits.max)) / 4
        low, high = (jnp.clip(jnp.asarray(end, self.dtype), -far, far) for end in ends)
        inward = lambda end: 4 * limits.eps * jnp.minimum(jnp.maximum(jnp.abs(end), 1), high - low)
        at = dict(zip(at, lax.stop_gradient(list(at.values()))))
        first, last = (
            self._values(lax.stop_gradient(x), at) for x in (low + inward(low), high - inward(high))
        )
        (result,) = self._program.outputs
        is_point = low == high
        fault = (
            jnp.isnan(first[result]) | jnp.isnan(last[result]) | ((first[result] == last[result]) & ~is_point)
        )
        increasing, poles = first[result] < last[result], {}
        for old, var in ((old, var) for old, var in self._real.items() if var in self._poles):
            step = next(step for step in self._program.equations if var in step.invars)
            has_pole = first[step.invars[1]] < 0 if step.primitive.name == "pow" else True
            poles[old] = jnp.where(has_pole, jnp.sign(first[var] + last[var]), 0)
            # A zero that rounding made may have the sign of the far side.
            crosses = jnp.signbit(first[var]) != jnp.signbit(last[var])
            fault |= has_pole & crosses
        slopes = self._slopes
        if slopes is not None and (slopes.low >= 0 or slopes.high <= 0):
            increasing = slopes.low >= 0
        return Image((first[result], last[result]), increasing, fault, is_point, poles)

    @functools.cached_property
    def _slopes(self) -> Interval | None:
        steps = self._program.equations
        return (
            slope_bounds(steps, self._program.inputs[0], self._ranges)
            if all(map(_has_slope, steps))
            else None
        )


def _has_slope(step: JaxprEqn) -> bool:
    return step.primitive.name in SMOOTH_PRIMITIVES and step.primitive.name != "select_n"
