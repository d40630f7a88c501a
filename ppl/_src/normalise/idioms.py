"""Puts other spellings of `mod`, `min`, `where` and the like into the one form that later passes know."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.analysed import Analysed
from ppl._src.ir.editor import Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.markers import LibraryPrimitive
from ppl._src.ir.primitives import COMPARISONS, ordered, register_as_elementwise
from ppl._src.ir.rewriting import Offer, Phase, Rewrite
from ppl._src.ir.stage import program_of

# Each of these stands for the several steps that JAX makes of it.
mod_p, floor_divide_p, trunc_p = (
    LibraryPrimitive(name, getattr(jnp, name)) for name in ("mod", "floor_divide", "trunc")
)
for _primitive in (mod_p, floor_divide_p, trunc_p):
    register_as_elementwise(_primitive.name)
_LIBRARY_DEPTH = 6  # steps from the `rem` within such a function to its result


def _computes(editor: Analysed, result: Var, function: Callable[..., Any], operands: Sequence[Var]) -> bool:
    """Whether the result is made from the operands by the very steps of a fresh trace of the function."""
    pattern = Analysed(program_of(function, *(var.aval for var in operands))[0])
    given = dict(zip(pattern.inputs, operands))

    def same(theirs: Var, ours: Var) -> bool:
        theirs, ours = pattern.unspread(theirs), editor.unspread(ours)
        if theirs in given:
            return editor.are_equal(given[theirs], ours)
        if pattern.graph.is_static(theirs):
            is_static = editor.graph.is_static(ours)
            return is_static and bool(np.all(pattern.graph.static(theirs) == editor.graph.static(ours)))
        one, other = pattern.graph.producer[theirs], editor.graph.producer.get(ours)
        if other is None or one.primitive is not other.primitive or one.params != other.params:
            return False
        return all(map(same, one.invars, other.invars))

    return same(pattern.outputs[0], result)


def _as_call(
    editor: Analysed, equation: JaxprEqn, primitive: LibraryPrimitive, *operands: Var
) -> Replacement:
    builder, (result,) = Builder(), equation.outvars
    return editor.define(
        builder, {result: builder.emit(primitive, operands, {}, result.aval, equation.source_info)}
    )


def _mod_by_nonzero(x: Any, period: Any) -> Any:
    rest = lax.rem(x, period)
    return lax.select(((rest < 0) != (period < 0)) & (rest != 0), rest + period, rest)


def search_either_way(editor: Analysed, equation: JaxprEqn) -> Offer:
    """`digitize` searches traced bins as if they rose and as if they fell. One search serves."""
    graph, rises, (falling, rising) = editor.graph, editor.unspread(equation.invars[0]), equation.invars[-2:]
    if len(equation.invars) != 3 or rises.aval.shape or rises in editor.varying or graph.is_static(rises):
        return None
    flip = graph.maker(falling, ["sub"])
    one, other = graph.maker(rising, ["lookup"]), flip and graph.maker(flip.invars[1], ["lookup"])
    if not (flip and one and other) or {e.params["mark"].name for e in (one, other)} != {"searchsorted"}:
        return None
    (bins, x), side = one.invars, one.params["mark"].meaning["side"]
    (flipped, same_x), top = other.invars, flip.invars[0]
    is_alike = (same_x, flipped.aval, other.params["mark"].meaning["side"]) == (x, bins.aval, side)
    is_plain = bins.aval.ndim == 1 and x.aval.shape == rising.aval.shape and top not in editor.varying
    if not (is_alike and is_plain and one.params["in_axes"] == other.params["in_axes"]):
        return None

    def searched(rises: Any, bins: Any, flipped: Any, top: Any, x: Any) -> Any:
        place = jnp.searchsorted(jnp.where(rises, bins, flipped), x, side)
        return (jnp.where(rises, 0, top) + jnp.where(rises, 1, -1) * place).astype(rising.aval.dtype)

    return editor.rewrite(equation, searched, [rises, bins, flipped, top, x])


def library_function(editor: Analysed, equation: JaxprEqn) -> Offer:
    """`mod`, `//` and `trunc`, each of which is several steps."""
    (result,), graph = equation.outvars, editor.graph
    if equation.primitive.name == "select_n" and (floor := graph.maker(equation.invars[1], ["floor"])):
        is_trunc = _computes(editor, result, jnp.trunc, floor.invars)
        return _as_call(editor, equation, trunc_p, *floor.invars) if is_trunc else None
    nearby = {equation: None}
    for _ in range(_LIBRARY_DEPTH):
        operands = (var for step in nearby if step.primitive.name != "rem" for var in step.invars)
        nearby |= dict.fromkeys(filter(None, map(graph.producer.get, editor.varying.intersection(operands))))
    for step in sorted((e for e in nearby if e.primitive.name == "rem"), key=editor.rank.__getitem__):
        x, period = step.invars
        # For integers, `mod` first replaces a period of zero.
        if not graph.is_static(period) and (guard := graph.maker(period, ["select_n"], ())):
            period = guard.invars[1] if result.aval.dtype.kind in "iu" else period
        if _computes(editor, result, _mod_by_nonzero if graph.is_static(period) else jnp.mod, [x, period]):
            return _as_call(editor, equation, mod_p, x, period)
        if _computes(editor, result, jnp.floor_divide, [x, period]):
            return _as_call(editor, equation, floor_divide_p, x, period)
    return None


def around_mod(
    editor: Analysed, equation: JaxprEqn, x: Var, shift: float, period: float, then: Callable[[Any], Any]
) -> Replacement:
    """Has `then((x + shift) mod period)` compute the equation's result."""
    builder, where = Builder(), equation.source_info
    operands = builder.call(lambda x: (x + shift if shift else x, np.asarray(period, x.dtype)), [x], where)
    rest = builder.emit(mod_p, operands, {}, x.aval, where)
    return editor.define(builder, {equation.outvars[0]: builder.call(then, [rest], where)[0]})


def fraction(editor: Analysed, equation: JaxprEqn) -> Offer:
    """`x - floor(x)`."""
    x, floor = equation.invars[0], editor.graph.maker(equation.invars[1], ["floor"])
    return around_mod(editor, equation, x, 0, 1, lambda x: x) if floor and floor.invars[0] is x else None


def angle(editor: Analysed, equation: JaxprEqn) -> Offer:
    """`arctan2(sin(x), cos(x))`."""
    sine, cosine = (editor.graph.maker(var, [name]) for var, name in zip(equation.invars, ("sin", "cos")))
    if not (sine and cosine and sine.invars == cosine.invars):
        return None
    return around_mod(editor, equation, sine.invars[0], math.pi, 2 * math.pi, lambda x: x - math.pi)


def doubled(editor: Analysed, equation: JaxprEqn) -> Offer:
    """`x + x`."""
    x, other = equation.invars
    is_same = x.aval.shape == other.aval.shape and editor.are_equal(x, other)
    return editor.rewrite(equation, lambda x: x * np.asarray(2, x.dtype), [x]) if is_same else None


def clamped(editor: Analysed, equation: JaxprEqn) -> Offer:
    return editor.rewrite(equation, lambda low, x, high: lax.min(lax.max(x, low), high), equation.invars)


def settled_choice(editor: Analysed, equation: JaxprEqn) -> Offer:
    """A choice that is one constant everywhere, as that of `digitize` between rising and falling bins."""
    if (choice := editor.value_of(equation.invars[0])) is None:
        return None
    return editor.define(Builder(), {equation.outvars[0]: equation.invars[1 + int(choice)]})


def already_integer(editor: Analysed, equation: JaxprEqn) -> Offer:
    """Rounding an integer-valued array."""
    (x,), (result,) = equation.invars, equation.outvars
    return editor.define(Builder(), {result: x}) if editor.ranges[x].is_integer else None


def never_met(editor: Analysed, equation: JaxprEqn) -> Offer:
    """A `max` or `min` whose operands' ranges decide it."""
    for winner, loser in (equation.invars, equation.invars[::-1]):
        smaller, larger = (winner, loser) if equation.primitive.name == "min" else (loser, winner)
        is_full = winner.aval.shape == equation.outvars[0].aval.shape
        if is_full and editor.ranges[smaller].high <= editor.ranges[larger].low:
            return editor.define(Builder(), {equation.outvars[0]: winner})
    return None


def choice_of_extremum(editor: Analysed, equation: JaxprEqn) -> Offer:
    """`where(x < c, x, c)`."""
    choice, *cases = equation.invars
    if (comparison := editor.graph.maker(choice, COMPARISONS, ())) is None:
        return None
    smaller, larger, _ = ordered(comparison)
    for extremum, order in ((lax.min, (larger, smaller)), (lax.max, (smaller, larger))):
        fits = (
            choice.aval.shape == equation.outvars[0].aval.shape and smaller.aval.dtype == cases[0].aval.dtype
        )
        if fits and all(map(editor.are_equal, cases, order)):
            return editor.rewrite(equation, extremum, order)
    return None


def _factors(editor: Analysed, var: Var) -> list[tuple[Var, Var]]:
    """The ways to read the variable as a flag times a value."""
    product = editor.graph.maker(var, ["mul"], ())
    orders = (product.invars, product.invars[::-1]) if product else ()
    return [(flag, x) for flag, x in orders if editor.is_flag(flag) and x.aval.dtype == var.aval.dtype]


def blend(editor: Analysed, equation: JaxprEqn) -> Offer:
    """`flag * x + (1 - flag) * y`."""
    source = lambda var: editor.graph.origin(var, ("convert_element_type", "copy"))
    for one, other in (equation.invars, equation.invars[::-1]):
        for (flag, x), (rest, y) in ((a, b) for a in _factors(editor, one) for b in _factors(editor, other)):
            maker = editor.graph.maker(source(rest), ("sub", "not"))
            is_rest = maker and (maker.primitive.name == "not" or editor.value_of(maker.invars[0]) == 1)
            if maker and is_rest and source(maker.invars[-1]) is source(flag):
                return editor.rewrite(equation, lambda flag, x, y: jnp.where(flag != 0, x, y), [flag, x, y])
    return None


def top_values(editor: Analysed, equation: JaxprEqn) -> Offer:
    """`top_k`, if only its values are used, is the end of a sorted array."""
    (x,), (values, places), builder, count = (
        equation.invars,
        equation.outvars,
        Builder(),
        equation.params["k"],
    )
    if editor.readers[places] or not count or equation.params.get("axis", -1) not in (-1, x.aval.ndim - 1):
        return None
    top = lambda x: lax.rev(lax.slice_in_dim(lax.sort(x), -count, None, axis=-1), [x.ndim - 1])
    return editor.define(builder, {values: builder.call(top, [x], equation.source_info)[0]})


def read_directly(editor: Analysed, copy: JaxprEqn) -> Offer:
    """Rewrites leave copies behind. Their readers take the original."""
    (source,), (var,) = copy.invars, copy.outvars
    readers = {
        e: None
        for e in editor.readers[var]
        if e and source.aval.update(weak_type=False) == var.aval.update(weak_type=False)
    }
    new = {e.replace(invars=[source if v is var else v for v in e.invars]): e for e in readers}
    return Replacement(list(new), {}, at=new) if new else None


COPIES = Phase("", [Rewrite(["copy"], read_directly)])
IDIOMS = Phase(
    "normalise: idioms",
    [
        Rewrite(["select_n", "round"], library_function),
        Rewrite(["select_n"], choice_of_extremum),
        Rewrite(["select_n"], search_either_way),
        Rewrite(["max", "min"], never_met),
        Rewrite(["floor", "ceil", "round", "trunc"], already_integer),
        Rewrite(["clamp"], clamped),
        Rewrite(["sub"], fraction),
        Rewrite(["atan2"], angle),
        Rewrite(["top_k"], top_values),
        Rewrite(["add"], blend),
        Rewrite(["add"], doubled),
    ],
)
