"""Print the coefficients of `ppl/_src/samplers/normal.py`: `python benchmarks/gamma_normal_table.py`."""

import mpmath
import numpy as np
from numpy.polynomial import chebyshev

from ppl._src.samplers.normal import MAP_POLE, MAP_SCALE, MAP_SHIFT

TERMS = {"float32": 13, "float64": 32}


def quantile_ratio(q):
    """x / sqrt(w), where x is the normal quantile and q the mapped form of w."""
    w = MAP_SCALE / (q + MAP_SHIFT) - MAP_POLE
    return mpmath.sqrt(2 / w) * mpmath.erfinv(mpmath.sqrt(-mpmath.expm1(-w)))


def interpolate(function, terms):
    """Monomial coefficients of the polynomial through `function` at the Chebyshev points of [-1, 1]."""
    angles = [mpmath.pi * (j + 0.5) / terms for j in range(terms)]
    values = [function(mpmath.cos(angle)) for angle in angles]
    series = [
        2 * mpmath.fdot(values, [mpmath.cos(k * angle) for angle in angles]) / terms for k in range(terms)
    ]
    series[0] /= 2
    return [float(c) for c in chebyshev.cheb2poly(np.array(series, dtype=object))]


if __name__ == "__main__":
    mpmath.mp.dps = 60
    for name, terms in TERMS.items():
        coefficients = [str(np.dtype(name).type(c)) for c in interpolate(quantile_ratio, terms)]
        print(f'    "{name}": (')
        for start in range(0, terms, 4):
            print("        " + ", ".join(coefficients[start : start + 4]) + ",")
        print("    ),")
