"""An elementwise map made of pieces by `where`, `maximum`, `minimum`, `abs` or `sign`.

Each piece is the map with every such choice fixed, and must itself be one-to-one. All are inverted; the
answer is the one that, run forward, makes the choices of its own piece. With none, y lies in a gap. Pieces
that overlap are refused if the constants show it, and otherwise give NaN wherever y has two preimages.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import slopes
from ppl._src.analysis.intervals import Interval, point
from ppl._src.analysis.masks import ALL
from ppl._src.analysis.ranges import Ranges, output_intervals
from ppl._src.analysis.rounding import rounding_errors
from ppl._src.inversion.derivation import Derivation, Step, Wording
from ppl._src.inversion.diagnosis import CHOOSE_YOURSELF
from ppl._src.inversion.solvers.guards import may_be_nan
from ppl._src.inversion.solvers.monotone import inner_points
from ppl._src.inversion.solvers.parts import Given, Outcome, Part, TracedFunction, with_statics
from ppl._src.inversion.solvers.regions import Diagonal, Region, is_elementwise, square_region
from ppl._src.inversion.terms import collapsed
from ppl._src.ir.graph import Graph
from ppl._src.ir.program import Program, bind

MAX_PIECES = 32
_ULPS = 4  # times the bound on rounding error

# What each gives when its first operand is above, or else below, its second (or zero).
_CHOICES: dict[str, Callable[..., Any]] = {
    "max": lambda above, a, b: a if above else b,
    "min": lambda above, a, b: b if above else a,
    "abs": lambda above, a: a if above else -a,
    "sign": lambda above, a: 1 if above else -1,
    **dict.fromkeys(["gt", "ge"], lambda above, a, b: above),
    **dict.fromkeys(["lt", "le"], lambda above, a, b: not above),
    "eq": lambda equal, a, b: equal,
    "ne": lambda equal, a, b: not equal,
}
_LOGIC: dict[str, Callable[..., Any]] = {
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "convert_element_type": lambda flag: flag,
}


@dataclasses.dataclass(frozen=True)
class _Piece:
    interval: Interval
    choices: dict[JaxprEqn | Var, int]  # a side for each choice, and a case for each `select` predicate
    is_guarded: bool = False  # some choice is not settled by the interval alone


def _pieces(region: Region, piece: _Piece) -> Iterator[_Piece]:
    """Fixes the choices in order, splitting the piece at the first that could go either way."""
    derivation, (x,) = region.derivation, region.inputs
    known = {var: derivation.ranges[var] for var in region.leaves}
    ranges, lines = Ranges(derivation.graph, {x: piece.interval} | known), {x: (1.0, 0.0)}
    choices = dict(piece.choices)
    doubtful: set[Var] = set()  # may be NaN, of which their ranges say nothing
    is_tested_for_nan = lambda e: e.primitive.name in ("eq", "ne") and list(e.invars) == [x, x]
    if any(map(is_tested_for_nan, region.equations)) and may_be_nan(derivation, x):
        doubtful.add(x)
    for equation in region.equations:
        name, result, operands = equation.primitive.name, equation.outvars[0], equation.invars
        subject = equation if name in _CHOICES else operands[0] if name == "select_n" else None
        if name in _CHOICES and subject not in choices and not doubtful.isdisjoint(operands):
            for side in (True, False):
                yield from _pieces(region, _Piece(piece.interval, choices | {equation: side}, True))
            return
        if subject is not None and subject not in choices:
            options, cut = _options(equation, lines, ranges, piece.interval, region.leaves)
            for interval in (
                [Interval(piece.interval.low, cut), Interval(cut, piece.interval.high)]
                if cut is not None
                else ()
            ):
                yield from _pieces(region, _Piece(interval, choices, piece.is_guarded))
            for option in options if len(options) > 1 else ():
                yield from _pieces(region, _Piece(piece.interval, choices | {subject: option}, True))
            if len(options) != 1:
                return
            choices[subject] = options[0]
        line, source = slopes.line_after(equation, lines, ranges), None
        if name in ("max", "min", "select_n"):
            source = (
                operands[1 + choices[operands[0]]]
                if name == "select_n"
                else _CHOICES[name](choices[equation], *operands)
            )
            line = slopes.line_of(source, lines, ranges)
            ranges.narrow(result, ranges[source])
        elif name == "abs" and operands[0] in lines:
            line = tuple(_CHOICES[name](choices[equation], c) for c in lines[operands[0]])
        elif name in _CHOICES and name != "abs":
            ranges.narrow(result, point(_CHOICES[name](choices[equation], *operands)))
        elif (
            name in _LOGIC
            and operands[0].aval.dtype == bool
            and all(ranges[v].low == ranges[v].high for v in operands)
        ):
            ranges.narrow(result, point(_LOGIC[name](*(bool(ranges[var].low) for var in operands))))
        if line:
            lines[result] = line
        is_defined = (
            ranges[operands[0]].within(*slopes.domain_of(equation, ranges)[:2]) or operands[0] in known
        )
        if not is_defined or not doubtful.isdisjoint([source] if source else operands):
            doubtful.add(result)
    yield _Piece(piece.interval, choices, piece.is_guarded)


def _options(
    equation: JaxprEqn, lines: dict[Var, Any], ranges: Ranges, interval: Interval, leaves: Sequence[Var]
) -> tuple[list[int], Any]:
    """The ways that a choice may go; or none, and the point at which it changes."""
    first, last = equation.invars[0], equation.invars[-1]
    if equation.primitive.name == "select_n":
        return [
            case for case in range(len(equation.invars) - 1) if point(case).within(*ranges[first][:2])
        ], None
    is_binary = len(equation.invars) == 2
    one, other = (
        slopes.line_of(first, lines, ranges),
        slopes.line_of(last, lines, ranges) if is_binary else (0, 0),
    )
    if equation.primitive.name in ("eq", "ne"):  # a sloping line meets another value only at a point
        is_sloping = (one and one[0] and last in leaves) or (other and other[0] and first in leaves)
        return [one == other] if one and other else [False] if is_sloping else [True, False], None
    if one and other and one[0] != other[0]:
        crossing = (other[1] - one[1]) / (one[0] - other[0])
        if interval.low < crossing < interval.high:
            return [], crossing
        return [(crossing <= interval.low) == (one[0] > other[0])], None
    a, b = ranges[first], ranges[last] if is_binary else point(0)
    if a.low == a.high == b.low == b.high:
        return [equation.primitive.name in ("ge", "lt")], None
    return [side for side, possible in ((True, a.high > b.low), (False, a.low < b.high)) if possible], None


def _fixed(region: Region, piece: _Piece, *arrays: Any) -> Any:
    """The region's output with the piece's choices made."""
    values = dict(zip(region.program.inputs, arrays))
    for equation in region.equations:
        name, (result,) = equation.primitive.name, equation.outvars
        operands = [values[var] for var in equation.invars]
        if name == "select_n":
            value = operands[1 + piece.choices[equation.invars[0]]]
        elif name in _CHOICES:
            value = _CHOICES[name](piece.choices[equation], *operands)
        else:
            (value,) = bind(
                equation, [jnp.broadcast_to(v, var.aval.shape) for v, var in zip(operands, equation.invars)]
            )
        values[result] = jnp.asarray(value, result.aval.dtype)
    return jnp.broadcast_to(values[result], result.aval.shape)


def _holds(piece: _Piece, values: dict[Var, Any]) -> Any:
    """Whether the true forward values make the piece's choices."""

    def agrees(subject: JaxprEqn | Var, choice: int) -> Any:
        if isinstance(subject, Var):
            return values[subject] == choice
        operands = [values[var] for var in subject.invars]
        if subject.primitive.name in ("max", "min"):  # XLA may round an operand differently for each reader
            return operands[0] >= operands[1] if choice else operands[0] <= operands[1]
        if subject.primitive.name == "abs":
            return operands[0] >= 0 if choice else operands[0] <= 0
        return values[subject.outvars[0]] == _CHOICES[subject.primitive.name](choice, *operands)

    return functools.reduce(operator.and_, itertools.starmap(agrees, piece.choices.items()), True)


def _overlap(
    pieces: Sequence[_Piece], programs: Sequence[Program], leaves: Sequence[Interval]
) -> float | None:
    """An output that two pieces both give, if trying a few points finds one."""
    images = []
    for piece, program in zip(pieces, programs):
        inner = inner_points(piece.interval)
        points = np.clip([piece.interval.low, *inner, piece.interval.high], inner[0] - 20, inner[1] + 20)
        bounds = (
            [output_intervals(program, [point(x), *leaves])[0] for x in points]
            if not piece.is_guarded
            else []
        )
        ys = [low for low, high, _ in bounds if low == high and np.isfinite(low)]
        if len(ys) > 1 and abs(np.sign(np.diff(ys)).sum()) == len(ys) - 1:
            images.append((min(ys), max(ys)))
    for one, other in itertools.combinations(images, 2):
        low, high = max(one[0], other[0]), min(one[1], other[1])
        if high - low > 1e-4 * (1 + abs(low)):  # more than pieces that meet differ by rounding
            return (low + high) / 2
    return None


def solve(derivation: Derivation, equation: JaxprEqn) -> bool:
    diagonal = Diagonal.of(square_region(derivation, equation, is_elementwise))
    if diagonal is None or diagonal.order is not None:
        return False
    region, name = diagonal.region, equation.primitive.name
    if not any(step.primitive.name in (*_CHOICES, "select_n") for step in region.equations):
        return False
    if len(region.equations) == 1 and name in ("abs", "sign", "max", "min"):
        return False  # its rule has had its say
    if derivation.may_be_discrete([diagonal.x]) and any(
        step.primitive.name in _CHOICES for step in region.equations
    ):
        derivation.decline(
            equation, f"`{name}` ends a piecewise map of a discrete draw, whose single points matter"
        )
        return False
    pieces = list(
        itertools.islice(_pieces(region, _Piece(derivation.ranges[diagonal.x], {})), MAX_PIECES + 1)
    )
    if len(pieces) > MAX_PIECES:
        derivation.decline(
            equation, f"`{name}` ends a map of more than {MAX_PIECES} pieces", "Use `jnp.interp`."
        )
        return False
    types, intervals = (
        [var.aval for var in region.program.inputs],
        [derivation.ranges[var] for var in region.leaves],
    )
    traced = (TracedFunction.of(functools.partial(_fixed, region, piece), *types).program for piece in pieces)
    programs = [with_statics(derivation, program, [None, *region.leaves]) for program in traced]
    # A piece that gives NaN marks out the domain.
    kept = [i for i, program in enumerate(programs) if not Graph(program).is_nan(program.outputs[0])] or [0]
    pieces, programs = [pieces[i] for i in kept], [programs[i] for i in kept]
    if (twice := _overlap(pieces, programs, intervals)) is not None:
        reason = f"`{name}` ends a map whose pieces overlap: two of them give {twice:.6g}"
        derivation.decline(equation, reason, CHOOSE_YOURSELF, impossible=True)
        return False

    y, leaves, inverses = diagonal.y, region.leaf_values, []
    steps: list[Step] = []
    for piece, program in zip(pieces, programs):
        origins, outcome = [[var] for var in region.program.inputs], Outcome()
        part = Part(derivation, program, [piece.interval, *intervals], origins, principal_branch=False)
        exact = None if diagonal.exact is None else [diagonal.exact, *leaves]
        invert = lambda y, known, p=part, o=outcome, e=exact: p.solve(
            [None, *known], [Given(y, (), None)], [(ALL, False)], o, e
        )[0][0]
        inverses.append(TracedFunction.of(invert, y, leaves))
        steps += outcome.steps
        if outcome.refusal:
            low, high, _ = piece.interval
            reason = f"`{name}` ends a map that is flat, or not shown one-to-one, within [{low:g}, {high:g}]"
            derivation.decline(equation, reason, CHOOSE_YOURSELF)
            return False
    wording = Wording(f"the one of {len(pieces)} pieces that gives y", "that piece's", steps)
    x, terms, outside = _choose(diagonal, pieces, inverses, y, leaves)
    return diagonal.give(x, terms, outside, wording)


def _choose(
    diagonal: Diagonal, pieces: Sequence[_Piece], inverses: Sequence[TracedFunction], y: Any, leaves: Any
) -> Any:
    region, (fixed_y, fixed_leaves) = diagonal.region, lax.stop_gradient((y, leaves))
    (result,), candidates, strict, near, tolerances, faults = region.outputs, [], [], [], [], []
    for piece, inverse in zip(pieces, inverses):
        x, _, outside = inverse(inverse.results, fixed_y, fixed_leaves)
        values, inside = region.program.values(x, *fixed_leaves), True if outside is None else ~outside
        known_part = dataclasses.replace(piece, choices=_known_choices(piece, diagonal))
        candidates.append(x)
        faults.append(jnp.isnan(x) & _holds(known_part, values))
        strict.append(inside & _holds(piece, values) & ~jnp.isnan(x))
        # Where two pieces meet, rounding may put each one's answer just on the other's side.
        tolerances.append(_ULPS * rounding_errors(region.program.equations, values, diagonal.x)[result])
        near.append(inside & (jnp.abs(values[result] - fixed_y) <= tolerances[-1]))
    chosen = jnp.select([*strict, *near], [*range(len(pieces))] * 2, -1)
    best, slack = (
        jnp.select([chosen == n for n in range(len(pieces))], v, 0) for v in (candidates, tolerances)
    )
    for number, (x, holds, tolerance) in enumerate(zip(candidates, strict, tolerances)):
        # A second preimage differs from the first only by rounding, if the point between them gives y too.
        gap = jnp.abs(region.program((x + best) / 2, *fixed_leaves)[0] - fixed_y)
        faults.append(holds & (chosen != number) & ~(gap <= slack + tolerance))
    fault = functools.reduce(operator.or_, faults)

    x = jnp.full_like(y, inner_points(pieces[-1].interval)[0])
    terms = jnp.zeros_like(y)
    for number, inverse in enumerate(inverses):
        mine = chosen == number
        # A piece may overflow on another's outputs: it gets one of its own there.
        own_output = _fixed(
            diagonal.region,
            pieces[number],
            jnp.full_like(y, inner_points(pieces[number].interval)[0]),
            *fixed_leaves,
        )
        found = inverse(
            inverse.results, jnp.where(mine, y, jnp.where(jnp.isfinite(own_output), own_output, 1)), leaves
        )
        x, terms = jnp.where(mine, found.value, x), jnp.where(mine, collapsed(found.terms), terms)
    return (
        jnp.where(fault, jnp.nan, x),
        (jnp.where(fault, jnp.nan, terms),),
        (chosen < 0) & ~fault & ~jnp.isnan(y),
    )


def _known_choices(piece: _Piece, diagonal: Diagonal) -> dict[Any, int]:
    """The piece's choices that do not depend on x."""
    return {subject: choice for subject, choice in piece.choices.items() if subject in diagonal.region.leaves}
