"""The closed form of one elementwise step, and the code that applies it."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from ppl._src.analysis.ranges import Interval
from ppl._src.inversion.derivation import Wording
from ppl._src.inversion.terms import Flags, Terms, any_of, overwritten, plus
from ppl._src.ir.primitives import is_float


class Branch(NamedTuple):
    """Takes the principal solution x to `offset + sign * x`, then by whole `period`s to past `start`."""

    sign: int = 1
    offset: float = 0.0
    period: float = 0.0
    start: float = 0.0


PRINCIPAL = Branch()


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """Solves `y = primitive(...)` for one operand x; `*c` are the other operands, in order.

    Log terms are written in whichever of x and y loses less, and never with an epsilon.
    """

    inverse_text: str
    ildj_text: str
    solve: Callable[..., Any]  # (y, *c) -> x
    ildj: Callable[..., Any] | None = None  # (x, y, *c) -> log|dx/dy|; None for zero
    outside: Callable[..., Any] | None = None  # (y, *c) -> where no x gives y; false at NaN
    _: dataclasses.KW_ONLY
    ildj_of_input: Callable[..., Any] | None = None  # (x, *c), where y saturates and x is at hand
    scale_power: int = 0  # the ILDJ also holds this multiple of log|c|
    fault: Callable[..., Any] | None = None  # (*c) -> where the map is not one-to-one; takes NumPy arrays too
    point: float | Callable[..., Any] = 1.0  # a point in the domain, to stand in for impossible ones
    # For a many-to-one map: (x's interval, rounding slack, *c's intervals) -> the branch that holds x, if any
    branch: Callable[..., Branch | None] | None = None
    mirror: Callable[..., Any] | None = None  # (*c) -> where -x gives the same y
    integer: Callable[..., Any] | None = None  # `solve` for integers, where it is exact on them

    @property
    def wording(self) -> Wording:
        return Wording(self.inverse_text, self.ildj_text)


def even(x: Interval, *_: Any) -> Branch | None:
    return PRINCIPAL if x.low >= 0 else Branch(-1) if x.high <= 0 else None


def always(*_: Any) -> bool:
    return True


def positive_only(x: Interval, *_: Any) -> Branch | None:
    return PRINCIPAL if x.low >= 0 else None


def half_turns(first: float) -> Callable[..., Branch | None]:
    """The branches of a wave that is monotone from `first` to `first + pi` and mirrored at each end."""

    def branch(x: Interval, slack: float) -> Branch | None:
        if not math.isfinite(x.high - x.low):
            return None
        turn = math.floor((x.low + slack - first) / math.pi)
        if x.high - slack > first + (turn + 1) * math.pi:
            return None
        return Branch(-1, 2 * first + (turn + 1) * math.pi) if turn % 2 else Branch(1, turn * math.pi)

    return branch


def log_abs(x: Any) -> jax.Array:
    return jnp.log(jnp.abs(x))


def log_abs_or_zero(x: Any) -> jax.Array:
    """`log_abs` for a slope that may vanish inside the range. There it puts no NaN in a gradient."""
    return jnp.where(x == 0, -math.inf, log_abs(jnp.where(x == 0, 1, x)))


class Application(NamedTuple):
    """The static half of one use of a formula."""

    formula: Formula
    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    operand: int
    branch: Branch = PRINCIPAL
    may_fault: bool = True
    takes_log_of_scale: bool = True  # false where the caller has a better form of log|c|


# One call costs as much to trace as one `jnp` operation, however many it holds.
@functools.partial(jax.jit, static_argnums=0)
def apply(
    use: Application, y: Any, known: list[Any], terms: Terms, outside: Flags, mask: Any, exact: Any
) -> tuple[Any, Terms, Flags]:
    """x with its terms and flags. Only elements in `mask` matter; `exact` is x, if the caller has it."""
    formula = use.formula
    if mask is not None:
        known = [jnp.where(mask, c, jnp.ones_like(c)) for c in known]
    fault = formula.fault(*known) if formula.fault and use.may_fault else None
    if not is_float(y):
        assert formula.integer is not None  # the caller runs the program forward to check the answer
        x = _on_branch(use.branch, formula.integer(y, *known)).astype(y.dtype)
        return x, terms if fault is None else plus(terms, jnp.where(fault, jnp.nan, 0.0)), outside

    known = [c.astype(y.dtype) for c in known]  # `pow` takes integer exponents
    if fault is not None and formula.scale_power and use.takes_log_of_scale and not formula.outside:
        known, fault = [overwritten(fault, jnp.nan, known[0])], None  # cheaper, where a scale is shared
    beyond = formula.outside(y, *known) if formula.outside and exact is None else None
    if use.branch.sign < 0 and formula.mirror not in (None, always):
        beyond = any_of([beyond, ~formula.mirror(*known)])  # type: ignore[misc]
    unusable = any_of([beyond, None if mask is None else ~mask])
    if unusable is not None:
        point = formula.point(*known) if callable(formula.point) else formula.point
        y = overwritten(unusable, _forward(use, jnp.asarray(point, y.dtype), known), y)
        exact = exact if exact is None else jnp.where(unusable, point, exact)
    dtype = y.dtype
    if dtype.itemsize < 4:  # special functions have no half-precision forms
        y, known, exact = jax.tree.map(lambda array: array.astype(jnp.float32), (y, known, exact))
    x = formula.solve(y, *known) if exact is None else exact

    added = []
    if exact is not None and formula.ildj_of_input:
        added.append(formula.ildj_of_input(x, *known))
    elif formula.ildj:
        added.append(formula.ildj(x, y, *known))
    if formula.scale_power and use.takes_log_of_scale:
        added.append(formula.scale_power * log_abs(known[0]))
    x = _on_branch(use.branch, x)
    if dtype != y.dtype:
        x, *added = (jnp.asarray(array).astype(dtype) for array in (x, *added))
    if fault is not None:
        x = overwritten(fault, jnp.nan, x)
        added.append(jnp.where(fault, jnp.nan, jnp.zeros((), dtype)))
    return x, plus(terms, *added), any_of([outside, beyond])


def _forward(use: Application, x: jax.Array, known: list[Any]) -> jax.Array:
    operands = jnp.broadcast_arrays(*known[: use.operand], x, *known[use.operand :])
    if len(operands) > 1:  # gives them all the same `shard_map` type
        operands = list(jnp.stack(operands)) if any(jax.typeof(o).mat.varying for o in operands) else operands
    return use.primitive.bind(*map(lax.stop_gradient, operands), **dict(use.params))


def _on_branch(branch: Branch, x: Any) -> Any:
    if branch.sign < 0:
        x = -x
    if branch.offset:
        x = x + branch.offset
    if branch.period:
        x = x + branch.period * jnp.ceil((branch.start - x) / branch.period)
    return x
