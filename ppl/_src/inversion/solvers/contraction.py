"""y = x + g(x) or x - g(x), for a g that the user vouches is a contraction: x is the fixed point of y ∓ g."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from ppl._src.analysis.masks import ALL, NONE
from ppl._src.errors import Refusal
from ppl._src.inversion import jacobian
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.terms import plus, spread
from ppl._src.ir.markers import Hoisted, batched

MAX_ITERATIONS = 10_000


@dataclasses.dataclass(frozen=True)
class Contraction:
    """The meaning of a mark. As a custom inverse it declines, since g itself need not be invertible."""

    function: Hoisted

    def __call__(self, *_: Any) -> Any:
        raise Refusal("`ppl.contractive(g)` is inverted only within `x + ppl.contractive(g)(x)`")


def _fixed_point(residual: Any, start: Any) -> Any:
    """Iterates until the steps stop shrinking, which must be at the level of rounding."""

    def advance(state: Any) -> Any:
        x, size, _, count = state
        step = residual(x)
        return x - step, jnp.linalg.norm(step.ravel()), size, count + 1

    scale = jnp.linalg.norm(start.ravel())
    is_small = lambda x, size: size <= 16 * jnp.finfo(x.dtype).eps * (jnp.linalg.norm(x.ravel()) + scale)
    goes_on = lambda s: (s[3] < MAX_ITERATIONS) & ~jnp.isnan(s[1]) & ~(is_small(s[0], s[1]) & (s[1] >= s[2]))
    largest = jnp.full_like(scale, jnp.finfo(scale.dtype).max)
    x, size, _, _ = lax.while_loop(goes_on, advance, (start, largest, largest, 0))
    return jnp.where(is_small(x, size), x, jnp.nan)


def _invert(g: Hoisted, sign: int, *operands: Any) -> tuple[Any, Any]:
    *known, y = operands
    program = jacobian.bare_program(lambda x: x + sign * g(*known, x), y)
    forward = lambda x: program(x)[0]
    jacobian.log_abs_determinant(forward, y)  # refuses now if it is too large

    def solve_linear(linear: Any, b: Any) -> Any:
        if jacobian.is_elementwise(program):
            return b / linear(jnp.ones_like(b))
        matrix = jax.jacfwd(linear)(jnp.zeros_like(b)).reshape(b.size, b.size)
        return jnp.linalg.solve(matrix, b.ravel()).reshape(b.shape)

    x = lax.custom_root(lambda x: forward(x) - y, y, _fixed_point, solve_linear)
    terms = jnp.where(jnp.isnan(x), jnp.nan, -spread(jacobian.log_abs_determinant(forward, x), x.shape))
    return x, terms


def solve(derivation: Derivation, equation: JaxprEqn) -> bool:
    name, y = equation.primitive.name, derivation.cells[equation.outvars[0]]
    if name not in ("add", "sub") or y.given is not ALL:
        return False
    for x, other in [equation.invars, equation.invars[::-1]][: 2 if name == "add" else 1]:
        call = derivation.graph.maker(other, ["custom_inverse"])
        if (
            call is None
            or not isinstance(meaning := call.params["mark"].meaning, Contraction)
            or call.invars[-1] is not x
        ):
            continue
        cells, in_axes = [derivation.cells[var] for var in call.invars[:-1]], call.params["in_axes"]
        is_plain = all(axes[-1] == 0 for axes in in_axes) and derivation.cells[x].known is NONE
        if not is_plain or not all(cell.top() for cell in cells) or derivation.may_be_discrete([x]):
            return False
        invert = batched(functools.partial(_invert, meaning.function, 1 if name == "add" else -1), in_axes)
        try:
            value, terms = invert(*(cell.value for cell in cells), y.value)
        except Refusal as refusal:
            derivation.decline_with(equation, refusal)
            return False
        within_a_call = tuple(range(len(in_axes), y.aval.ndim))
        outside = (
            None
            if y.outside is None
            else jnp.broadcast_to(y.outside, y.aval.shape).any(within_a_call, keepdims=True)
        )
        wording = Wording("a fixed point: the user vouches for a contraction", "-log|det(1 + g')|")
        derivation.recover(equation, x, ALL, value, plus(y.terms, terms), outside, wording)
        return True
    return False
