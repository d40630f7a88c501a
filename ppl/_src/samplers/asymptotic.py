"""The gradient of a gamma draw for large shapes, as an expansion in `1 / a`.

With `t = log(z / a)`, `dz/da = e**t sum_k h_k(t) / a**k`, where

    h_0 = t / (e**t - 1),    h_k = (h_{k-1}'(t) - h_{k-1}'(0)) / (e**t - 1).

Each `h_k` is analytic for `|t| < 2 pi`, so a short Taylor series serves on `|t| < 1`. The leading part of the
sum is `1 + w / 2`, with `w = (z - a + 1/3) / a`. It is kept apart from the remainder because `w` all but
vanishes at the median, where the second derivative would otherwise be lost to cancellation.
"""

import decimal
import functools
import math

import numpy as np
from jax import Array

from ppl._src.special.elementary import polynomial

# The expansion diverges; from these shapes on, its terms fall below rounding before they grow again.
SMALLEST_SHAPE = {"float32": 3.0, "float64": 10.0}
_ORDERS = {"float32": 11, "float64": 16}
_TAYLOR_TERMS = 30


def _taylor_series(orders: int) -> list[list[decimal.Decimal]]:
    """The Taylor coefficients in `t` of the remainder's terms in `1, 1/a, 1/a**2, ...`."""
    length = _TAYLOR_TERMS + 2 * orders
    exp = [1 / decimal.Decimal(math.factorial(n)) for n in range(length + 1)]
    # h_k is this series divided by that of (e**t - 1) / t.
    numerator = [decimal.Decimal(n == 0) for n in range(length)]
    series = []
    for _ in range(orders):
        h: list[decimal.Decimal] = []
        for coefficient in numerator:
            h.append(coefficient - sum(x * y for x, y in zip(reversed(h), exp[2:])))
        series.append([sum(h[j] * exp[n - j] for j in range(n)) + h[n] for n in range(_TAYLOR_TERMS)])
        numerator = [n * c for n, c in enumerate(h)][2:]
    # Take out 1 + w / 2, which is (1 + e**t) / 2 + 1 / (6 a).
    series[0] = [c - e / 2 for c, e in zip(series[0], exp)]
    series[0][0] = series[1][0] = decimal.Decimal(0)
    return series


@functools.cache
def _taylor_tables(dtype: np.dtype) -> list[list[float]]:
    """The series, each cut off where its terms cease to matter in `dtype`."""
    with decimal.localcontext(decimal.Context(prec=60)):
        tables = [[float(c) for c in series] for series in _taylor_series(_ORDERS[dtype.name])]
    for order, table in enumerate(tables):
        negligible = float(np.finfo(dtype).eps) / 8 * SMALLEST_SHAPE[dtype.name] ** order
        while len(table) > 1 and abs(table[-1]) < negligible:
            table.pop()
    return tables


def remainder(alpha: Array, t: Array) -> Array:
    """`dz/da - (1 + w / 2)`."""
    *leading, last = (polynomial(t, table) for table in _taylor_tables(t.dtype))
    reciprocal = 1 / alpha
    return functools.reduce(lambda total, term: total * reciprocal + term, reversed(leading), last)
