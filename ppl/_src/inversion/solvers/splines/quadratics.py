"""Quadratics with array coefficients, the constant first; and a root of one whose coefficients are lines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

SEAM = 128  # how many times its rounding error a gap or an overlap between pieces must be to count
Span = tuple[Any, Any]


def at(coefficients: Sequence[Any], t: Any) -> Any:
    return coefficients[0] + t * (coefficients[1] + t * coefficients[2])


def keeps_sign(c: Sequence[Any], span: Span, size: Any = 0) -> Any:
    """Whether a quadratic has its sign at zero all through a span; it may vanish at the ends.

    `size` is that of terms which cancelled in its value.
    """
    left, right = span
    reach = jnp.maximum(-left, right)
    rounding = SEAM * jnp.finfo(left.dtype).eps * (size + at([jnp.abs(each) for each in c], reach))
    sign = jnp.where(c[0] < 0, -1, 1)
    # The vertex is within the span if the slope changes its sign there.
    turns = (sign * (c[1] + 2 * c[2] * left) < 0) & (sign * (c[1] + 2 * c[2] * right) > 0)
    dips = turns & (c[1] * c[1] > 4 * sign * c[2] * (sign * c[0] + rounding))
    return (sign * at(c, left) >= -rounding) & (sign * at(c, right) >= -rounding) & ~dips


def _are_close(one: Sequence[Any], other: Sequence[Any], reach: Any) -> Any:
    """Whether two quadratics differ only by rounding, up to this far from zero."""
    gap = at([jnp.abs(a - b) for a, b in zip(one, other)], reach)
    size = at([jnp.abs(a) + jnp.abs(b) for a, b in zip(one, other)], reach)
    return gap <= SEAM * jnp.finfo(reach.dtype).eps * size


def _times(p: Sequence[Any], q: Sequence[Any]) -> list[Any]:
    return [p[0] * q[0], p[0] * q[1] + p[1] * q[0], p[1] * q[1]]


class Root(NamedTuple):
    """z = start + t, for which `constant(z) + u * linear(z)` is zero. So u is a ratio of quadratics in t.

    Where the program's z is no such root all through a piece, u stands in for it.
    """

    constant: Sequence[Any]
    linear: Sequence[Any]
    start: Any
    holds: Any

    @classmethod
    def of(
        cls,
        above: Sequence[Any],
        below: Sequence[Any],
        addends: Sequence[Sequence[Any]],
        span: Span,
        holds: Any = None,
    ) -> Root:
        """For z = above / below, each (c, c', k) for c + c' u + k s, and s**2 the sum of two quadratics.

        That is the quadratic formula in either form if only one of them holds s, as m + k s, and the other,
        l, divides m**2 - (k s)**2. With a for the quotient, a z**2 - 2 m z + l = 0, or the same in 1 / z.
        `holds` is the verdict, if that has been reached before.
        """
        is_bounded = jnp.isfinite(span[1] - span[0])
        span = jnp.where(is_bounded, span[0], -1), jnp.where(is_bounded, span[1], 1)
        reach, square = jnp.maximum(-span[0], span[1]), [a + b for a, b in zip(*addends)]
        is_upright = above[2] == 0
        line = [jnp.where(is_upright, a, b) for a, b in zip(above, below)]
        m = [jnp.where(is_upright, b, a) for a, b in zip(above, below)]
        # The first addend is usually m**2 itself, which must cancel exactly.
        first, second = ([m[2] ** 2 * c for c in addend] for addend in addends)
        cancels = _are_close(_times(m, m), first, reach)
        product = [jnp.where(cancels, 0, a - b) - c for a, b, c in zip(_times(m, m), first, second)]
        safe = lambda divisor: jnp.where(divisor == 0, 1, divisor)
        a = [
            product[0] / safe(line[0]),
            jnp.where(line[1] == 0, product[1] / safe(line[0]), product[2] / safe(line[1])),
        ]
        # The rows are the powers of z, and the columns those of u.
        rows = [
            [jnp.where(is_upright, p, q) for p, q in zip(one, other)] for one, other in ((line, a), (a, line))
        ]
        rows.insert(1, [-2 * m[0], -2 * m[1]])
        is_real = (
            is_bounded
            & (square[0] > 0)
            & keeps_sign(square, span, at([jnp.abs(c) for c in addends[0]], reach))
        )
        s = jnp.sqrt(jnp.where(square[0] > 0, square[0], 1))
        start = (above[0] + above[2] * s) / safe(below[0] + below[2] * s)
        # Where the coefficient of z**2 is zero, one root is infinite.
        pole, branch = -rows[2][0] / safe(rows[2][1]), 2 * rows[2][0] * start + rows[1][0]
        has_pole = (
            (rows[2][1] != 0)
            & (span[0] < pole)
            & (pole < span[1])
            & (branch * (rows[1][0] + rows[1][1] * pole) <= 0)
        )
        divides = _are_close(_times(a, line), product, reach) & (line[0] != 0) & (line[2] == 0) & (m[2] != 0)
        if holds is None:
            holds = is_real & divides & ~has_pole & (at([row[1] for row in rows], start) != 0)
        constant = [jnp.where(holds, row[0], plain) for row, plain in zip(rows, (0, 1, 0))]
        linear = [jnp.where(holds, row[1], plain) for row, plain in zip(rows, (-1, 0, 0))]
        return cls(constant, linear, lax.stop_gradient(jnp.where(holds, start, 0)), holds)

    def in_t(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The numerator and the denominator of u."""
        shifted = lambda c: (at(c, self.start), c[1] + 2 * c[2] * self.start, c[2])
        return tuple(-c for c in shifted(self.constant)), shifted(self.linear)

    def t_at(self, u: Any) -> tuple[Any, Any]:
        """t, and how far rounding may have moved it: far, where the root is nearly a double one."""
        finite = jnp.where(self.holds, u, 0)
        c, b, a = (p + finite * q for p, q in zip(self.constant, self.linear))
        branch = self.constant[1] + 2 * self.constant[2] * self.start
        s = jnp.where(branch < 0, -1, 1) * jnp.sqrt(jnp.maximum(b * b - 4 * a * c, 0))
        z = root_with_slope((c, b, a), s)
        sizes = [jnp.abs(p) + jnp.abs(finite * q) for p, q in zip(self.constant, self.linear)]
        error = 8 * jnp.finfo(u.dtype).eps * at(sizes, jnp.abs(z))
        blur = 2 * error / (jnp.abs(s) + jnp.sqrt(s * s + 4 * jnp.abs(a) * error))
        return jnp.where(self.holds, z - self.start, u), blur

    def u_at(self, t: Any) -> tuple[Any, Any]:
        """u, and its derivative in t."""
        z, below = self.start + t, at(self.linear, self.start + t)
        u = -at(self.constant, z) / below
        _, b, a = (p + u * q for p, q in zip(self.constant, self.linear))
        return u, -(b + 2 * a * z) / below


def root_with_slope(coefficients: Sequence[Any], slope: Any) -> Any:
    """The root at which a quadratic has this slope, by whichever formula does not cancel."""
    c, b, a = coefficients
    agree = b * slope >= 0
    return jnp.where(agree, -2 * c, slope - b) / jnp.where(agree, b + slope, 2 * a)
