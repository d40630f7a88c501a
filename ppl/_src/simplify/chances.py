"""The log and the log-complement of a probability, from the steps that computed it.

`ndtr(9)` rounds to 1, and `ndtr(-40)` to 0, so neither may be formed and then logged. Each curve that
saturates has a pair of logs that stay exact. Arithmetic on such values is left to `blends`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import jax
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
from ppl._src.simplify.sizes import POWERS, Size, Sizes
from ppl._src.simplify.sums import SUMS, floored, log_sum_by, running_shares, shares_between
from ppl._src.special.curves import CURVES, logistic_logs
from ppl._src.special.logarithms import Pair, exponential_logs, log_complement, probability_logs

MAX_STEPS = 120  # behind one probability; what lies further back counts as a plain number

_COPIES = ("copy", "sow", "name", "convert_element_type")
_MOVES = REARRANGING | READING
_JOINS = ("concatenate", "stack", "select_n", "dynamic_update_slice", "scatter", "max", "min")
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_EXPONENTIALS = ("exp", "expm1")
_OPENED = {*_COPIES, *_MOVES, *_JOINS, *_ARITHMETIC, *POWERS, *_EXPONENTIALS, *CURVES}
_OPENED |= {"neg", "div", *SUMS, "reduce_prod", "cumprod"}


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
        self._sizes = Sizes(editor, self._step, values, self.blend)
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
        return self._sizes.like(var, logs[0]), self._sizes.like(var, logs[1])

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

    def _number(self, var: Var) -> Chance:
        return self._plain(var).closed()

    def _chance(self, var: Var, read: Callable[[Var], Blend]) -> Chance:
        """The variable as one chance, with arrays of its own shape."""
        if (var, "whole", read(var).chances) not in self._chances:
            chance = read(var).closed()
            valid = True if chance.valid is True else self._sizes.like(var, chance.valid, bool)
            logs = self._sizes.like(var, chance.logs[0]), self._sizes.like(var, chance.logs[1])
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
            chance = self._exponential(self._values[operands[0]], self._sizes.of(operands[0]))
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
        if name in SUMS:
            return self._shares_summed(step) or self._odds_summed(step) or self._summed(step, read)
        if name in POWERS and self._is_one_plus(operands[0]) and (size := self._sizes.after(step)):
            return self._of_log(size.log, size.valid)
        if not self.probability(operands[0]).chances:
            return None
        base = self._chance(operands[0], self.probability)
        if name in POWERS:
            return _power(base, self._sizes.exponent(step))
        total = functools.partial(jnp.sum, axis=step.params.get("axes"))
        if name == "cumprod":
            total = functools.partial(lax.cumsum, axis=step.params["axis"], reverse=step.params["reverse"])
        valid = True if base.valid is True else total((~base.valid).astype(jnp.int32)) == 0
        logs = total(base.logs[0])
        return Blend.of(Chance((logs, self._complement_of_product(result, logs, base, step)), valid))

    def _is_one_plus(self, var: Var) -> bool:
        step = self._step.get(var)
        return (
            step is not None and step.primitive.name == "add" and 1 in map(self._editor.value_of, step.invars)
        )

    def _summed(self, step: JaxprEqn, read: Callable[[Var], Blend]) -> Blend | None:
        """A sum of chances with positive weights is their total weight times a chance, their mean."""
        graph, factors = self._editor.graph, step.invars
        if step.primitive.name != "dot_general" and (product := self._step.get(factors[0])):
            is_whole = all(var.aval.shape == factors[0].aval.shape for var in product.invars)
            is_weighted = product.primitive.name == "mul" and not all(
                read(var).chances for var in product.invars
            )
            factors = product.invars if is_weighted and is_whole else factors
        place = max(range(len(factors)), key=lambda i: bool(read(factors[i]).chances))
        if not read(var := factors[place]).chances:
            return None
        chance, weight = self._chance(var, read), factors[1 - place] if len(factors) > 1 else None

        def total(terms: Any, weights: Any) -> Any:
            pair = [terms, weights][:: 1 - 2 * place]
            return bind(step, pair if len(step.invars) > 1 else [terms * weights])[0]

        ones, (result,) = lax.full_like(self._values[var], 1), step.outvars
        weights, valid = 1 if weight is None else self._values[weight], chance.valid
        whole = total(ones, weights)
        logs = [
            log_sum_by(step, place, log, functools.partial(total, weights=weights)) for log in chance.logs
        ]
        faults = 0 if valid is True else total(jnp.where(valid, 0, ones), jnp.ones_like(weights))
        faults += 0 if weight is None else total(ones, jnp.where(weights < 0, jnp.ones_like(weights), 0))
        valid = (faults == 0) & (whole > 0) & ((logs[0] > -jnp.inf) & (logs[1] > -jnp.inf))
        mean = [jnp.where(valid, log - jnp.log(jnp.where(valid, whole, 1)), -1) for log in logs]
        top = Linear.of(whole)
        if weight is None or graph.is_static(weight):
            with jax.core.eval_context():
                weights = 1 if weight is None else graph.static(weight)
                known = np.asarray(total(jnp.ones(ones.shape, ones.dtype), weights))
            if known.size and np.allclose(
                known, count := np.round(known.flat[0]), 4 * np.finfo(result.aval.dtype).eps, 0
            ):
                top = Linear(float(count))
        return Blend((Chance((mean[0], mean[1]), valid),), (Linear(0.0), top))

    def _shares_summed(self, step: JaxprEqn) -> Blend | None:
        """The complement of a softmax's running sum, or of the sum of a slice, is the sum of the rest."""
        cut = self._step.get(step.invars[0])
        cut = cut if cut and cut.primitive.name == "slice" and step.primitive.name == "reduce_sum" else None
        blend = self.blend(var := (cut or step).invars[0])
        axes = step.params.get("axes", (step.params.get("axis"),))
        if blend.numbers != (0, 1) or blend.chances[0].shares_along != axes or len(axes) != 1:
            return None
        logs, (axis,) = blend.chances[0].logs[0], axes
        if step.primitive.name == "cumsum":
            return Blend.of(Chance(running_shares(logs, axis, step.params["reverse"])))
        if (
            cut is None
            or cut.params["strides"]
            or step.outvars[0].aval.size * logs.shape[axis] != var.aval.size
        ):
            return None
        ends = (cut.params[end][axis] for end in ("start_indices", "limit_indices"))
        return Blend.of(Chance(shares_between(logs, axis, *ends)))

    def _odds_summed(self, step: JaxprEqn) -> Blend | None:
        """The sum of `e / (c + e.sum())`, whose complement is the chance of a reference class."""
        graph, spreading = self._editor.graph, (*_COPIES, "broadcast_in_dim")
        share = self._step.get(step.invars[0])
        divisor = (
            share
            and share.primitive.name == "div"
            and self._step.get(graph.origin(share.invars[1], spreading))
        )
        if not (
            share and divisor and divisor.primitive.name == "add" and step.primitive.name == "reduce_sum"
        ):
            return None
        for constant, rest in (divisor.invars, divisor.invars[::-1]):
            total, c = self._step.get(graph.origin(rest, spreading)), self._editor.value_of(constant)
            is_same = (
                total and total.primitive is step.primitive and total.params["axes"] == step.params["axes"]
            )
            if total and is_same and c and c > 0 and total.invars[0] is share.invars[0]:
                size = self._sizes.of(total.outvars[0])
                if size.sign > 0 and self._is_spread(total, share.invars[1]):
                    return Blend.of(Chance(logistic_logs(size.log - math.log(c)), size.valid))
        return None

    def _complement_of_product(self, result: Var, log: Any, base: Chance, step: JaxprEqn) -> Any:
        """Where the factors' complements are tiny, it is their sum."""
        if step.primitive.name == "cumprod":
            rest = floored(
                base.logs[1], lambda x: lax.cumlogsumexp(x, step.params["axis"], step.params["reverse"])
            )
        else:
            rest = floored(base.logs[1], lambda x: nn.logsumexp(x, step.params["axes"]))
        is_tiny = rest < math.log(jnp.finfo(result.aval.dtype).eps)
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
                is_link = editor.value_of(part) and self._sizes.of(rest).is_exponential
                if is_link and numerator is not None and editor.are_equal(rest, numerator):
                    continue
                own, other = self._sizes.of(part), self._sizes.of(rest)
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
            size = self._sizes.of(total.invars[0])
            if size.valid is True:
                return Blend.of(
                    Chance(_softmax_logs(size.log, axes := total.params["axes"]), shares_along=axes)
                )
        size = self._sizes.of(step.outvars[0])
        if size.is_exponential and size.sign > 0 and self._sizes.of(divisor).is_exponential:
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
            operands = [self._sizes.like(source, array, dtype), *(self._values[var] for var in indices)]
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
            valid = join([self._sizes.like(var, chance.valid) for var, chance in zip(data, chances)]) != 0
        logs = [join([chance.logs[side] for chance in chances]) for side in (0, 1)]
        return Blend.of(Chance((logs[0], logs[1]), valid)) if result.aval.size else None


def _softmax_logs(logits: Any, axes: Sequence[int]) -> Pair:
    """Only a share above a half can be near 1. Its complement is the sum of the others."""
    log = nn.log_softmax(logits, tuple(axes))
    is_most = log > -0.6
    others = floored(jnp.where(is_most, -jnp.inf, log), lambda x: nn.logsumexp(x, axes, keepdims=True))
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
