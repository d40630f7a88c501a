"""Other ways to write a construct, which are put into the form that the construct looks for."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun

from ppl._src.analysis.masks import ALL
from ppl._src.analysis.sparsity import nonzero
from ppl._src.density.model import Scope
from ppl._src.density.transforms.flags import COMPARISONS, ordered
from ppl._src.density.transforms.rounding import rounded_by
from ppl._src.density.transforms.wrappings import wrap
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import body_of, is_float, is_key
from ppl._src.ir.stage import program_of
from ppl._src.laws import continuous
from ppl._src.laws.derived import emit_draw
from ppl._src.laws.law import law_of

_SPREADING = ("broadcast_in_dim", "reshape", "squeeze")


def _plain(graph: Graph, var: Var) -> Var:
    """Past the steps that change neither values nor their dtype."""
    while (maker := graph.maker(var, ("copy", "pvary", "convert_element_type", "broadcast_in_dim"), ())) and (
        maker.invars[0].aval.dtype == var.aval.dtype and maker.invars[0].aval.ndim in (0, var.aval.ndim)
    ):
        var = maker.invars[0]
    return var


def _computes(scope: Scope, result: Var, function: Callable[..., Any], operands: Sequence[Var]) -> bool:
    """Whether the result is made from the operands by the very steps of a fresh trace of the function."""
    model = program_of(function, *(var.aval for var in operands))[0]
    graph, given = Graph(model), dict(zip(model.inputs, operands))

    def same(theirs: Var, ours: Var) -> bool:
        theirs, ours = _plain(graph, theirs), _plain(scope.graph, ours)
        if theirs in given:
            return scope.are_equal(given[theirs], ours)
        if graph.is_static(theirs):
            return scope.graph.is_static(ours) and bool(
                np.all(graph.static(theirs) == scope.graph.static(ours))
            )
        one, other = graph.producer[theirs], scope.graph.producer.get(ours)
        if other is None or one.primitive is not other.primitive or one.params != other.params:
            return False
        return all(map(same, one.invars, other.invars))

    return same(model.outputs[0], result)


def _is_private(scope: Scope, var: Var, *readers: JaxprEqn) -> bool:
    return scope.chain(var, scope.cone(*readers)) is not None


def opened(scope: Scope, equation: JaxprEqn) -> bool:
    """A call with a custom derivative, such as `relu`, if the way back to a draw must pass through it."""
    if not any(_is_private(scope, var, equation) for var in scope.random.intersection(equation.invars)):
        return False
    return scope.rewrite(equation, jaxpr_as_fun(body_of(equation)), equation.invars)


def as_select(scope: Scope, equation: JaxprEqn) -> bool:
    """A `cond` that draws nothing itself, but chooses between draws."""
    index, *operands = equation.invars
    if any(is_key(var.aval) for var in operands) or not any(
        _is_private(scope, var, equation) for var in operands
    ):
        return False

    def selected(index: Any, *values: Any) -> list[Any]:
        each = (jaxpr_as_fun(branch)(*values) for branch in equation.params["branches"])
        return [lax.select_n(index, *cases) for cases in zip(*each)]

    return scope.rewrite(equation, selected, [index, *operands])


def library_function(scope: Scope, equation: JaxprEqn) -> bool:
    """`mod`, `//` and `trunc`, each of which is several steps."""
    (result,), last = equation.outvars, equation
    if equation.primitive.name == "select_n" and (floor := scope.graph.maker(equation.invars[1], ["floor"])):
        (x,) = floor.invars
        return _computes(scope, result, jnp.trunc, [x]) and rounded_by(
            scope, last, "trunc", x, scope.cone(last)
        )
    cone = scope.cone(last)
    for step in (step for step in cone[-16:] if step.primitive.name == "rem"):
        x, period = step.invars
        # For integers, `mod` first replaces a period of zero.
        if not scope.graph.is_static(period) and (guard := scope.graph.maker(period, ["select_n"], ())):
            period = guard.invars[1] if result.aval.dtype.kind in "iu" else period
        if not _is_private(scope, x, last):
            continue
        if _computes(scope, result, _MOD[scope.graph.is_static(period)], [x, period]):
            return wrap(scope, last, x, period, False, cone)
        if _computes(scope, result, jnp.floor_divide, [x, period]):
            floored = lambda x, d: jnp.floor(x / d).astype(result.aval.dtype)
            return scope.rewrite(last, floored, [x, period])
    return False


def _mod_by_nonzero(x: Any, period: Any) -> Any:
    rest = lax.rem(x, period)
    return lax.select(((rest < 0) != (period < 0)) & (rest != 0), rest + period, rest)


_MOD = {True: _mod_by_nonzero, False: jnp.mod}


def fraction(scope: Scope, equation: JaxprEqn) -> bool:
    """`x - floor(x)`."""
    x, whole = equation.invars
    floor = scope.graph.maker(whole, ["floor"])
    if floor is None or floor.invars[0] is not x or not _is_private(scope, x, equation):
        return False
    return scope.rewrite(equation, lambda x: jnp.mod(x, 1.0), [x])


def angle(scope: Scope, equation: JaxprEqn) -> bool:
    """`arctan2(sin(x), cos(x))`."""
    sine, cosine = (scope.graph.maker(var, [name]) for var, name in zip(equation.invars, ("sin", "cos")))
    if not (
        sine and cosine and sine.invars == cosine.invars and _is_private(scope, sine.invars[0], equation)
    ):
        return False
    return scope.rewrite(equation, lambda x: jnp.mod(x + math.pi, 2 * math.pi) - math.pi, sine.invars)


def settled_choice(scope: Scope, equation: JaxprEqn) -> bool:
    """`digitize` selects between two searches, for rising and for falling bins. Constant bins settle that."""
    searches = any(scope.graph.maker(var, ["lookup"]) for var in equation.invars[1:])
    choice = scope.value_of(equation.invars[0]) if searches else None
    return choice is not None and scope.define(
        Builder(), {equation.outvars[0]: equation.invars[1 + int(choice)]}
    )


def already_whole(scope: Scope, equation: JaxprEqn) -> bool:
    """Rounding a whole number."""
    (x,), (result,) = equation.invars, equation.outvars
    return scope.ranges[x].is_integer and scope.define(Builder(), {result: x})


def never_met(scope: Scope, equation: JaxprEqn) -> bool:
    """A `max` or `min` whose operands' ranges decide it."""
    for winner, loser in (equation.invars, equation.invars[::-1]):
        smaller, larger = (winner, loser) if equation.primitive.name == "min" else (loser, winner)
        is_full = winner.aval.shape == equation.outvars[0].aval.shape
        if is_full and scope.ranges[smaller].high <= scope.ranges[larger].low:
            return scope.define(Builder(), {equation.outvars[0]: winner})
    return False


def choice_of_extremum(scope: Scope, equation: JaxprEqn) -> bool:
    """`where(x < c, x, c)`."""
    choice, *cases = equation.invars
    if (comparison := scope.graph.maker(choice, COMPARISONS, ())) is None:
        return False
    smaller, larger, _ = ordered(comparison)
    for extremum, order in ((lax.min, (larger, smaller)), (lax.max, (smaller, larger))):
        fits = (
            choice.aval.shape == equation.outvars[0].aval.shape and smaller.aval.dtype == cases[0].aval.dtype
        )
        if fits and all(map(scope.are_equal, cases, order)):
            is_private = any(_is_private(scope, var, equation, comparison) for var in order)
            return is_private and scope.rewrite(equation, extremum, order)
    return False


def flag_of_extremum(scope: Scope, equation: JaxprEqn) -> bool:
    """With `y = minimum(t, c)`, the flags `y < c`, `y == c` and the like compare t with c."""
    name = equation.primitive.name
    for side, (y, limit) in enumerate((equation.invars, equation.invars[::-1])):
        extremum = scope.graph.maker(y, ("min", "max"), ())
        matches = [scope.are_equal(var, limit) for var in extremum.invars] if extremum else []
        if extremum is None or sum(matches) != 1 or y.aval.shape != equation.outvars[0].aval.shape:
            continue
        is_min = extremum.primitive.name == "min"
        inward, outward = ("lt", "ge") if is_min != bool(side) else ("gt", "le")
        if name in (inward, "ne", outward, "eq"):
            beats, ties = (lax.lt, lax.ge) if is_min else (lax.gt, lax.le)
            operands = extremum.invars if matches[1] else extremum.invars[::-1]
            return scope.rewrite(equation, beats if name in (inward, "ne") else ties, operands)
    return False


def equal_to_least(scope: Scope, equation: JaxprEqn) -> bool:
    """`count == 0` is `count <= 0`."""
    for x, limit in (equation.invars, equation.invars[::-1]):
        low, high, whole = scope.ranges[x]
        if whole and high == math.inf and scope.value_of(limit) == low and _is_private(scope, x, equation):
            return scope.rewrite(equation, lax.le if equation.primitive.name == "eq" else lax.gt, [x, limit])
    return False


def difference_of_normals(scope: Scope, equation: JaxprEqn) -> bool:
    """`a > b` is `a - b > 0`, which may be one normal."""
    cone = scope.cone(equation)
    sides = [scope.chain(var, cone) for var in equation.invars]
    if not all(side and side.base is continuous.NORMAL for side in sides) or sides[0].draw is sides[1].draw:  # type: ignore[union-attr]
        return False
    compare = getattr(lax, equation.primitive.name)
    return scope.rewrite(equation, lambda a, b: compare(a - b, jnp.zeros((), a.dtype)), equation.invars)


def product_of_exponentials(scope: Scope, equation: JaxprEqn) -> bool:
    """`exp(a) * exp(b)` is `exp(a + b)`, which may be one lognormal."""
    makers, cone = [scope.graph.maker(var, ["exp"]) for var in equation.invars], scope.cone(equation)
    logs = [maker.invars[0] for maker in makers if maker]
    chains = [scope.chain(var, cone) for var in logs]
    if len(logs) < 2 or not all(chain and chain.base is continuous.NORMAL for chain in chains):
        return False
    combined = jnp.add if equation.primitive.name == "mul" else jnp.subtract
    return scope.rewrite(equation, lambda a, b: jnp.exp(combined(a, b)), logs)


def _is_flag(scope: Scope, var: Var) -> bool:
    return scope.ranges[var].is_integer and scope.ranges[var].within(0, 1) and not scope.graph.is_static(var)


def _factors(scope: Scope, var: Var) -> list[tuple[Var, Var]]:
    """The ways to read the variable as a flag times a value."""
    product = scope.graph.maker(var, ["mul"], ())
    orders = (product.invars, product.invars[::-1]) if product else ()
    return [(flag, x) for flag, x in orders if _is_flag(scope, flag) and x.aval.dtype == var.aval.dtype]


def blend(scope: Scope, equation: JaxprEqn) -> bool:
    """`flag * x + (1 - flag) * y`."""
    source = lambda var: scope.graph.origin(var, ("convert_element_type", "copy"))
    for one, other in (equation.invars, equation.invars[::-1]):
        for (flag, x), (rest, y) in ((a, b) for a in _factors(scope, one) for b in _factors(scope, other)):
            maker = scope.graph.maker(source(rest), ("sub", "not"))
            is_rest = maker and (maker.primitive.name == "not" or scope.value_of(maker.invars[0]) == 1)
            if maker and is_rest and source(maker.invars[-1]) is source(flag):
                return scope.rewrite(equation, lambda flag, x, y: jnp.where(flag != 0, x, y), [flag, x, y])
    return False


def _may_vanish(scope: Scope, var: Var) -> bool:
    """Whether the program makes it exactly zero for some values of a flag or a label."""
    maker = scope.graph.producer.get(var)
    if _is_flag(scope, var) or maker is None or scope.graph.is_static(var):
        return _is_flag(scope, var)
    name = maker.primitive.name
    if maker.primitive is draw_p:
        return law_of(maker).atoms is not None and scope.ranges[var].low <= 0 <= scope.ranges[var].high
    if name in ("mul", "div", "neg", "sqrt", "square", "convert_element_type", "copy", *_SPREADING):
        return any(_may_vanish(scope, operand) for operand in maker.invars[: 1 + (name == "mul")])
    # A test of a real number for zero only guards a gradient.
    test = scope.graph.maker(maker.invars[0], ["eq"]) if name == "select_n" else None
    if name == "select_n" and not (test and is_float(test.invars[0].aval)):
        return any(scope.value_of(case) == 0 or _may_vanish(scope, case) for case in maker.invars[1:])
    return name in ("gather", "dynamic_slice") and nonzero(scope.graph, maker.invars[0]) is not ALL


def gated_noise(scope: Scope, equation: JaxprEqn) -> tuple[Var, Var] | None:
    """For a product: a factor that may vanish, and the noise that it then hides."""
    orders = sorted([equation.invars, equation.invars[::-1]], key=lambda pair: _is_flag(scope, pair[1]))
    for factor, x in orders:
        is_whole = x.aval.shape == equation.outvars[0].aval.shape and x.aval.dtype == factor.aval.dtype
        if is_whole and _may_vanish(scope, factor) and _is_private(scope, x, equation):
            return factor, x
    return None


def gate(scope: Scope, equation: JaxprEqn) -> bool:
    """`flag * x` has an atom at zero."""
    if (found := gated_noise(scope, equation)) is None:
        return False
    is_flag = _is_flag(scope, found[0])

    def guarded(factor: Any, x: Any) -> Any:
        # Adding zero keeps the new product from being gated again.
        scaled = x if is_flag else jnp.where(factor == 0, jnp.ones_like(factor), factor + 0) * x
        return jnp.where(factor != 0, scaled, jnp.zeros_like(x))

    return scope.rewrite(equation, guarded, found)


def top_values(scope: Scope, equation: JaxprEqn) -> bool:
    """`top_k`, if only its values are used, is the end of a sorted array."""
    (x,), (values, places) = equation.invars, equation.outvars
    if scope.readers[places] or equation.params.get("axis", -1) not in (-1, x.aval.ndim - 1):
        return False
    builder, count = Builder(), equation.params["k"]
    top = lambda x: lax.rev(lax.slice_in_dim(lax.sort(x), -count, None, axis=-1), [x.ndim - 1])
    is_own = count > 0 and _is_private(scope, x, equation)
    return is_own and scope.define(builder, {values: builder.call(top, [x], equation.source_info)[0]})


def exponential(scope: Scope, equation: JaxprEqn) -> bool:
    """`log(u)` and `log1p(-u)` of a uniform are minus an exponential, whose far tail does not round away."""
    (var,), is_log = equation.invars, equation.primitive.name == "log"
    flip = scope.graph.maker(var, ["sub" if is_log else "neg"], ())
    if flip and scope.only_reader(var) and (not is_log or scope.value_of(flip.invars[0]) == 1):
        var = flip.invars[-1]
    elif not is_log:
        return False
    draw, aval = scope.graph.producer.get(var), equation.outvars[0].aval
    if not (
        draw and draw.primitive is draw_p and law_of(draw) is continuous.UNIFORM and scope.only_reader(var)
    ):
        return False
    if [scope.value_of(end) for end in draw.invars[1:]] != [0, 1] or var.aval.shape != aval.shape:
        return False
    builder, where = Builder(), draw.source_info
    made = emit_draw(builder, continuous.EXPONENTIAL, draw.invars[:1], [], aval, where)
    return scope.define(builder, {equation.outvars[0]: builder.call(lax.neg, [made], where)[0]})
