"""Properties that the user vouches for, where the library has no proof."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ppl._src.analysis.intervals import Interval
from ppl._src.errors import Refusal
from ppl._src.inversion.jacobian import bare_program, log_abs_determinant
from ppl._src.inversion.solvers.contraction import Contraction
from ppl._src.inversion.solvers.monotone import bracketed_root
from ppl._src.inversion.solvers.newton import root
from ppl._src.inversion.terms import spread
from ppl._src.ir.markers import Hoisted, Mark, custom_inverse_p, hoist
from ppl._src.ir.stage import require_callable

Function = Callable[..., Any]


def _marked(name: str, f: Function, meaning: Callable[[Hoisted], Any]) -> Function:
    """`f`, as one equation whose operands are the values that it closes over and then its first argument."""

    @functools.wraps(f, updated=())
    def call(x: Any, *args: Any, **kwargs: Any) -> Any:
        x = jnp.asarray(x)
        if not isinstance(x, jax.core.Tracer):
            return f(x, *args, **kwargs)
        traced, captured = hoist(lambda value: f(value, *args, **kwargs), x)
        result = jax.eval_shape(traced, *captured, x)
        if getattr(result, "shape", None) != x.shape:
            raise TypeError(
                f"ppl.{name} expects a function that keeps the shape {x.shape}, but it gave {result}."
            )
        mark = Mark(name, lambda *operands: [traced(*operands)], meaning(traced), [traced])
        return custom_inverse_p.bind(*captured, x, mark=mark, in_axes=())[0]

    return call


def monotone(f: Function, low: float = -math.inf, high: float = math.inf) -> Function:
    """Vouches that `f(x, ...)` is elementwise, continuous and strictly monotone in x between two bounds.

    The result computes `f` between the bounds and NaN beyond them. It is inverted by bracketed Newton, to
    full precision, with implicit derivatives. The direction is found at run time. If `f` turns out to mix
    elements, the inverse is NaN.
    """
    require_callable(f, "monotone")
    if isinstance(low, jax.core.Tracer) or isinstance(high, jax.core.Tracer) or not float(low) < float(high):
        raise ValueError(f"ppl.monotone expects constant bounds with low < high, but got {low} and {high}.")
    domain = Interval(float(low), float(high))

    @functools.wraps(f, updated=())
    def bounded(x: Any, *args: Any, **kwargs: Any) -> Any:
        y = f(x, *args, **kwargs)
        return y if domain == Interval() else jnp.where((x < low) | (x > high), jnp.nan, y)

    return _marked("monotone", bounded, lambda traced: functools.partial(_solve_monotone, traced, domain))


def _solve_monotone(
    traced: Hoisted, domain: Interval, operands: Sequence[Any], outputs: Sequence[Any], exact: Any
) -> Any:
    *known, x = operands
    if x is not None or any(value is None for value in known):
        raise Refusal("`ppl.monotone` is solved for its first argument, with everything else known")
    program = bare_program(traced, *known, outputs[0])
    function = lambda at, *rest: program(*rest, at)[0]
    x, terms, outside = bracketed_root(function, domain, outputs[0], known, exact and exact[-1])
    # If the function mixes elements, its slopes depend on the direction that they are taken in.
    at, fixed = lax.stop_gradient((x, known))
    ones, ramp = (
        jnp.ones_like(at),
        jnp.linspace(1, 2, at.size, dtype=at.dtype).reshape(at.shape) * jnp.ones_like(at),
    )
    even, uneven = (jax.jvp(lambda v: function(v, *fixed), (at,), (tangent,))[1] for tangent in (ones, ramp))
    mixes = (jnp.abs(even * ramp - uneven) > jnp.finfo(at.dtype).eps ** 0.25 * jnp.abs(even)).any()
    return {len(known): (jnp.where(mixes, jnp.nan, x), jnp.where(mixes, jnp.nan, terms), outside)}


def contractive(g: Function) -> Function:
    """Vouches that `g(x, ...)` is a contraction in x, so that `x + ppl.contractive(g)(x)` is invertible.

    The result computes `g`. The sum is inverted by fixed-point iteration, with implicit derivatives and an
    exact log-determinant, and is NaN if the iteration does not converge. Unless `g` is elementwise its
    Jacobian is dense, so x may have at most 2,048 elements: map the function over a batch with `jax.vmap`.
    """
    require_callable(g, "contractive")
    return _marked("contractive", g, Contraction)


def invertible(f: Function) -> Function:
    """Vouches that `f(x, ...)` is a smooth one-to-one map from an array x to one of the same shape.

    The result computes `f`. It is inverted by Newton's method, with implicit derivatives, and its
    log-determinant comes from autodiff. Both are NaN where the search does not converge, as outside the range
    of `f`. The Jacobian is dense, so x may have at most 2,048 elements: map over a batch with `jax.vmap`.
    """
    require_callable(f, "invertible")
    return _marked("invertible", f, lambda traced: functools.partial(_solve_square, traced))


def _solve_square(traced: Hoisted, operands: Sequence[Any], outputs: Sequence[Any], exact: Any) -> Any:
    *known, x = operands
    if x is not None or any(value is None for value in known):
        raise Refusal("`ppl.invertible` is solved for its first argument, with everything else known")
    x = exact[-1] if exact else root(traced, outputs[0], known)
    terms = -spread(log_abs_determinant(functools.partial(traced, *known), x), x.shape)
    return {len(known): (x, jnp.where(jnp.isnan(x), jnp.nan, terms), None)}
