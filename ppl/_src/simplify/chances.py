"""The log and the log-complement of a probability, from the steps that computed it.

`ndtr(9)` rounds to 1, and `ndtr(-40)` to 0, so neither may be formed and then logged. Each curve that
saturates has a pair of logs that stay exact. Arithmetic on such values is left to `blends`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax, nn
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.analysed import Analysed
from ppl._src.analysis.layout import moved_operands
from ppl._src.ir.compat import opened
from ppl._src.ir.flatten import flatten
from ppl._src.ir.graph import Graph
from ppl._src.ir.indices import clipping
from ppl._src.ir.matching import vocabulary
from ppl._src.ir.primitives import READING, REARRANGING, body_of, is_float
from ppl._src.ir.program import bind
from ppl._src.ir.source import JAX_FOLDER, definition_of
from ppl._src.simplify.blends import Blend, Chance, all_of, combined
from ppl._src.simplify.linear import Linear
from ppl._src.special.curves import CURVES, logistic_logs
from ppl._src.special.logarithms import Pair, exponential_logs, log_complement, probability_logs

MAX_STEPS = 120  # behind one probability; what lies further back counts as a plain number

_COPIES = ("copy", "sow", "name", "convert_element_type")
_MOVES = REARRANGING | READING
_JOINS = ("concatenate", "stack", "select_n", "dynamic_update_slice", "scatter", "max", "min")
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_POWERS = ("pow", "integer_pow", "square", "sqrt")
_EXPONENTIALS = ("exp", "expm1")
_OPENED = {*_COPIES, *_MOVES, *_JOINS, *_ARITHMETIC, *_POWERS, *_EXPONENTIALS, *CURVES}
_OPENED |= {"neg", "div", "reduce_sum", "reduce_prod", "cumprod"}


class Size(NamedTuple):
    """A value as `sign * exp(log)`, where `valid`. `is_exponential` says that an `exp` went into it."""

    log: Any
    sign: int = 1
    valid: Any = True
    is_exponential: bool = False


def _is_softmax(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "custom_jvp_call":
        return False
    name, file = definition_of(body := body_of(equation))
    return "softmax" in name and file.startswith(JAX_FOLDER) and "div" in vocabulary(opened(body)[0].eqns)


def steps_behind(graph: Graph, var: Var, stops: Container[Var] = ()) -> list[JaxprEqn]:
    """The steps that the rule may look into, nearest first."""
    steps, queue = dict[JaxprEqn, None](), [var]
    for each in queue:
        step = None if each in stops or not is_float(each.aval) else graph.producer.get(each)
        if step is None or step in steps or len(steps) == MAX_STEPS:
            continue
        if step.primitive.name in _OPENED or _is_softmax(step):
            steps[step] = None
            queue += [] if step.primitive.name in CURVES else step.invars
    return list(steps)


def may_saturate(steps: Sequence[JaxprEqn], only_curves: bool = False) -> bool:
    """A quick test, which spares most programs the rule."""
    names = {step.primitive.name for step in steps}
    has_curve = not names.isdisjoint([*CURVES, "custom_jvp_call"]) or {"exp", "div"} <= names
    return has_curve or (not only_curves and not names.isdisjoint([*_EXPONENTIALS, "sub", "div"]))


class Reader:
    """Reads variables as blends, while tracing. `values` holds those of the steps' operands and results."""

    def __init__(self, editor: Analysed, steps: Sequence[JaxprEqn], values: Mapping[Var, Any]) -> None:
        self._editor, self._values = editor, values
        self._step = {step.outvars[0]: step for step in steps}
        self._chances: dict[Any, Chance] = {}
        self._blends: dict[tuple[Var, bool], Blend] = {}
        self._sizes: dict[Var, Size] = {}
        self._complemented = {
            editor.graph.origin(step.invars[1], (*_COPIES, *_MOVES))
            for step in steps
            if step.primitive.name == "sub" and editor.value_of(step.invars[0]) == 1
        }

    def probability(self, var: Var) -> Blend:
        """Where no curve is found, a plain number whose complement is taken counts as a chance."""
        blend = self.blend(var)
        return blend if blend.chances else self.blend(var, True)

    def logs(self, var: Var, blend: Blend) -> Pair:
        """The logs of the variable and its complement. Each is -inf where that is not positive."""
        valid, value = blend.valid, self._values[var]
        logs = blend.logs()
        if valid is not True:
            plain = probability_logs(jnp.where(valid, 0.5, value))
            logs = jnp.where(valid, logs[0], plain[0]), jnp.where(valid, logs[1], plain[1])
        return self._like(var, logs[0]), self._like(var, logs[1])

    def blend(self, var: Var, of_numbers: bool = False) -> Blend:
        if (var, of_numbers) not in self._blends:
            step = self._step.get(var) if self._editor.value_of(var) is None else None
            read = functools.partial(self.blend, of_numbers=of_numbers)
            if of_numbers and var in self._complemented and self._editor.value_of(var) is None:
                found: Blend | None = Blend.of(self._number(var))
            else:
                found = self._after(step, read) if step else None
            self._blends[var, of_numbers] = found or self._plain(var)
        return self._blends[var, of_numbers]

    def _plain(self, var: Var) -> Blend:
        constant = self._editor.value_of(var)
        if constant is None:
            return Blend.plain(Linear.of(self._values[var], var))
        # A constant means what was written: `0.1 + 0.9 * s` is 1 at s = 1, in float32 too.
        written = (c for c in (math.pi, 1 / math.pi, 2 / math.pi) if math.isclose(c, constant, rel_tol=1e-7))
        return Blend.plain(Linear(next(written, float(str(var.aval.dtype.type(constant))))))

    def _like(self, var: Var, array: Any, dtype: Any = None) -> Any:
        return lax.full_like(self._values[var], 0, dtype) + jnp.asarray(array, dtype or var.aval.dtype)

    def _number(self, var: Var) -> Chance:
        return self._plain(var).closed()

    def _chance(self, var: Var, read: Callable[[Var], Blend]) -> Chance:
        """The variable as one chance, with arrays of its own shape."""
        if (var, "whole", read(var).chances) not in self._chances:
            chance = read(var).closed()
            valid = True if chance.valid is True else self._like(var, chance.valid, bool)
            logs = self._like(var, chance.logs[0]), self._like(var, chance.logs[1])
            self._chances[var, "whole", read(var).chances] = Chance(logs, valid)
        return self._chances[var, "whole", read(var).chances]

    def _after(self, step: JaxprEqn, read: Callable[[Var], Blend]) -> Blend | None:
        name, operands, (result,) = step.primitive.name, step.invars, step.outvars
        if name in CURVES:
            curve, xs = CURVES[name], [self._values[var] for var in operands]
            z = curve.scale * xs[0] if curve.scale != 1 else xs[0]
            chance = Chance(curve.logs(z, *xs[1:]), True, curve.name, z)
            return Blend.of(chance, curve.low, curve.high)
        if name in _EXPONENTIALS:
            chance = self._exponential(self._values[operands[0]], self._size(operands[0]))
            return Blend.of(chance, *((0.0, 1.0) if name == "exp" else (-1.0, 0.0)))
        if name == "custom_jvp_call":
            return self._opened(step)
        if name in _COPIES:
            return read(operands[0]) if is_float(operands[0].aval) else None
        if name == "neg":
            return read(operands[0]).mapped(operator.neg)
        if name in _ARITHMETIC:
            one, other = map(read, operands)
            is_opaque = name == "mul" and not (one.chances or other.chances or one.numbers or other.numbers)
            return None if is_opaque else combined(_ARITHMETIC[name], one, other)
        if name == "div":
            return self._quotient(step, read(operands[0]), *operands)
        if name == "integer_pow" and step.params["y"] == -1:
            return self._quotient(step, Blend.plain(Linear(1.0)), None, operands[0])
        if name in _MOVES:
            return self._moved(step, read(operands[0]))
        if name in _JOINS:
            return self._joined(step, read)
        if name == "reduce_sum" or not self.probability(operands[0]).chances:
            return None
        base = self._chance(operands[0], self.probability)
        if name in _POWERS:
            power = self._values[operands[1]] if name == "pow" else {"sqrt": 0.5}.get(name, 2)
            power = step.params.get("y", power)
            return _power(base, power)
        total = functools.partial(jnp.sum, axis=step.params.get("axes"))
        if name == "cumprod":
            total = functools.partial(lax.cumsum, axis=step.params["axis"], reverse=step.params["reverse"])
        valid = True if base.valid is True else total((~base.valid).astype(jnp.int32)) == 0
        logs = total(base.logs[0])
        return Blend.of(Chance((logs, self._complement_of_product(result, logs, base, step)), valid))

    def _complement_of_product(self, result: Var, log: Any, base: Chance, step: JaxprEqn) -> Any:
        """Where the factors' complements are tiny, it is their sum."""
        floor = jnp.finfo(result.aval.dtype).min / 4
        rests = jnp.where(base.logs[1] < floor, floor, base.logs[1])
        if step.primitive.name == "cumprod":
            rest = lax.cumlogsumexp(rests, step.params["axis"], step.params["reverse"])
        else:
            rest = nn.logsumexp(rests, step.params["axes"])
        is_tiny = rest < math.log(jnp.finfo(result.aval.dtype).eps)
        rest = jnp.where(rest < floor / 2, -jnp.inf, rest)
        return jnp.where(is_tiny, rest, log_complement(jnp.where(is_tiny, -1, log)))

    def _of_log(self, log: Any, valid: Any) -> Blend:
        """A chance from its log alone. At 1 its complement would have no slope, so it does not hold there."""
        is_below = log < 0
        log = jnp.where(is_below, log, -1)
        return Blend.of(Chance((log, log_complement(log)), all_of([valid, is_below])))

    def _exponential(self, x: Any, size: Size) -> Chance:
        if size.sign < 0 and size.is_exponential:
            return Chance(exponential_logs(size.log), size.valid)
        return self._of_log(x, True).chances[0]

    def _opened(self, call: JaxprEqn) -> Blend:
        body = flatten(body_of(call))
        editor, values = Analysed(body), body.values(*(self._values[var] for var in call.invars))
        return Reader(editor, steps_behind(editor.graph, body.outputs[0]), values).blend(body.outputs[0])

    def _quotient(self, step: JaxprEqn, top: Blend, numerator: Var | None, divisor: Var) -> Blend | None:
        editor = self._editor
        total = self._step.get(editor.graph.origin(divisor, (*_COPIES, "broadcast_in_dim")))
        name = total.primitive.name if total else None
        if total and name == "add" and total.outvars[0].aval.shape in ((), step.outvars[0].aval.shape):
            for part, rest in (total.invars, total.invars[::-1]):
                is_share = numerator is not None and editor.are_equal(part, numerator)
                is_link = editor.value_of(part) and self._size(rest).is_exponential
                if is_link and numerator is not None and editor.are_equal(rest, numerator):
                    continue
                own, other = self._size(part), self._size(rest)
                if (is_share or is_link) and own.sign == other.sign:
                    z, valid = own.log - other.log, all_of([own.valid, other.valid])
                    share = Blend.of(Chance(logistic_logs(z), valid, "logistic", z))
                    scale = lambda corner, part=part: corner / self._plain(part).corners[0]
                    return share if is_share else combined(operator.mul, top.mapped(scale), share)
        if (
            total
            and name == "reduce_sum"
            and total.invars[0] is numerator
            and self._is_spread(total, divisor)
        ):
            size = self._size(total.invars[0])
            if size.valid is True:
                return Blend.of(Chance(_softmax_logs(size.log, total.params["axes"])))
        size = self._size(step.outvars[0])
        if size.is_exponential and size.sign > 0 and self._size(divisor).is_exponential:
            return self._of_log(size.log, size.valid)
        by = self._plain(divisor).corners[0]
        return top.mapped(lambda corner: corner / by) if top.chances or by.number else None

    def _is_spread(self, total: JaxprEqn, divisor: Var) -> bool:
        """Whether each element is divided by the total that it went into."""
        shape, axes = total.invars[0].aval.shape, total.params["axes"]
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        places = np.arange(total.outvars[0].aval.ndim)
        for move in self._editor.graph.ancestry([divisor], total.outvars):
            places = np.array(move.params.get("broadcast_dimensions", range(len(shape))), int)[places]
        return list(places) == kept

    def _moved(self, step: JaxprEqn, blend: Blend) -> Blend | None:
        source, *indices = step.invars
        fill = step.params.get("fill_value")
        if fill is not None and fill == fill:  # a number of the user's, which is no chance
            return None
        how = step.primitive, str(step.params), source.aval.shape, *indices

        def move(array: Any, dtype: Any = None) -> Any:
            if array is True:
                return array
            operands = [self._like(source, array, dtype), *(self._values[var] for var in indices)]
            return bind(step if dtype is None else clipping(step), operands)[0]

        def moved(chance: Chance) -> Chance:
            key = chance, how
            if key not in self._chances:
                self._chances[key] = Chance(
                    (move(chance.logs[0]), move(chance.logs[1])), move(chance.valid, bool)
                )
            return self._chances[key]

        return Blend(tuple(map(moved, blend.chances)), tuple(c.moved(move, how) for c in blend.corners))

    def _joined(self, step: JaxprEqn, read: Callable[[Var], Blend]) -> Blend | None:
        name, (result,) = step.primitive.name, step.outvars
        places = (
            moved_operands(step) if name in ("scatter", "dynamic_update_slice") else range(len(step.invars))
        )
        data = [step.invars[place] for place in places[name == "select_n" :]]
        if not any(read(var).chances for var in data):
            return None
        values, chances = [self._values[var] for var in step.invars], [self._chance(v, read) for v in data]
        if name in ("max", "min"):
            odds = [lax.stop_gradient(c.logs[0] - c.logs[1]) for c in chances]
            valid = all_of([c.valid for c in chances])
            first = odds[0] > odds[1] if name == "max" else odds[0] < odds[1]
            logs = [jnp.where(first, a, b) for a, b in zip(chances[0].logs, chances[1].logs)]
            return Blend.of(Chance((logs[0], logs[1]), valid))

        def join(arrays: Sequence[Any]) -> Any:
            given = dict(zip(places[name == "select_n" :], arrays))
            return bind(step, [given.get(place, value) for place, value in enumerate(values)])[0]

        valid = True
        if any(chance.valid is not True for chance in chances):
            valid = join([self._like(var, chance.valid) for var, chance in zip(data, chances)]) != 0
        logs = [join([chance.logs[side] for chance in chances]) for side in (0, 1)]
        return Blend.of(Chance((logs[0], logs[1]), valid)) if result.aval.size else None

    def _size(self, var: Var) -> Size:
        if var not in self._sizes:
            step = self._step.get(var)
            found = self._size_after(step) if step else None
            if found is None or not found.is_exponential:
                constant, value = self._editor.value_of(var), self._values[var]
                if constant and math.isfinite(constant):
                    found = Size(math.log(abs(constant)), int(math.copysign(1, constant)))
                else:
                    sign = found.sign if found else 1
                    valid = (sign * value > 0) & jnp.isfinite(value)
                    found = Size(jnp.log(jnp.where(valid, sign * value, 1)), sign, valid)
            self._sizes[var] = found
        return self._sizes[var]

    def _size_after(self, step: JaxprEqn) -> Size | None:
        name, operands = step.primitive.name, step.invars
        if name == "exp":
            return Size(self._values[operands[0]], is_exponential=True)
        if name not in ("neg", "mul", "div", "add", "reduce_sum", "copy", "sow", *REARRANGING):
            return None
        one, other = self._size(operands[0]), self._size(operands[-1])
        both = {"valid": all_of([one.valid, other.valid]), "is_exponential": one[3] or other[3]}
        if name in ("mul", "div"):
            return Size(one.log + (other.log if name == "mul" else -other.log), one.sign * other.sign, **both)
        if name == "add":
            return (
                Size(jnp.logaddexp(one.log, other.log), one.sign, **both) if one.sign == other.sign else None
            )
        if name in ("neg", "copy", "sow"):
            return one._replace(sign=-one.sign) if name == "neg" else one
        log, flags = self._like(operands[0], one.log), self._like(operands[0], one.valid, bool)
        if name == "reduce_sum":
            log, flags = nn.logsumexp(log, step.params["axes"]), flags.all(step.params["axes"])
        else:
            log, flags = (bind(step, [array])[0] for array in (log, flags))
        return one._replace(log=log, valid=one.valid is True or flags)


def _softmax_logs(logits: Any, axes: Sequence[int]) -> Pair:
    """Only a share above a half can be near 1. Its complement is the sum of the others."""
    log = nn.log_softmax(logits, tuple(axes))
    is_most, floor = log > -0.6, jnp.finfo(log.dtype).min / 4
    others = nn.logsumexp(jnp.where(is_most | (log < floor), floor, log), axes, keepdims=True)
    others = jnp.where(others < floor / 2, -jnp.inf, others)
    own = jnp.where(is_most, log_complement(jnp.where(others < -0.5, others, -1)), log)
    return own, jnp.where(is_most, others, log_complement(jnp.where(is_most, -1, log)))


def _power(base: Chance, power: Any) -> Blend:
    """Where the base's complement is tiny, the result's is that times the power."""
    log, rest = base.logs
    holds = all_of([base.valid, (power > 0) & (log > -jnp.inf) & (rest > -jnp.inf)])
    log, power = jnp.where(holds, log, -1), jnp.where(holds, power, 1).astype(log.dtype)
    is_tiny = rest + jnp.log(jnp.maximum(power, 1)) < math.log(jnp.finfo(log.dtype).eps)
    rest = jnp.where(is_tiny, rest + jnp.log(power), log_complement(jnp.where(is_tiny, -1, power * log)))
    return Blend.of(Chance((power * log, rest), holds))
