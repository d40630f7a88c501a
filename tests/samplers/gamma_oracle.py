"""High-precision derivatives of gamma quantiles, from mpmath's quadrature of the density.

The tests and the error plot share this. Draws are given as `s = log(z)`, which never underflows.
"""

import mpmath
import numpy as np
from scipy import special


def log_quantile(alpha, probability):
    """`log(z)` at the given quantile, to about double precision."""
    z = special.gammaincinv(alpha, probability)
    return np.log(z) if z > 1e-100 else (np.log(probability) + special.gammaln(alpha + 1)) / alpha


def _moments(a, s):
    """The first two derivatives in `a` of the CDF at `s`, over the density of `log(z)` there."""
    z, centre, variance = mpmath.exp(s), mpmath.digamma(a), mpmath.psi(1, a)
    if z < 50:
        # Differentiate the CDF's power series term by term.
        first = second = mpmath.mpf(0)
        term, score, curvature, n = 1 / a, s - centre - 1 / a, variance - 1 / a**2, 0
        while n < z or term > mpmath.eps:
            first, second, n = first + term * score, second + term * (score**2 - curvature), n + 1
            term, score, curvature = term * z / (a + n), score - 1 / (a + n), curvature - 1 / (a + n) ** 2
        return first, second
    # Integrate the density's derivatives over the nearer tail; over the whole line they vanish.
    side = 1 if s > centre else -1
    width = 1 / (abs(z - a) + mpmath.sqrt(z))
    knots = [side * width * k for k in (0, 4, 16, 64, 256)]

    def integrand(u):
        score = s + u - centre
        return mpmath.mpc(score, score**2 - variance) * mpmath.exp(a * u - z * mpmath.expm1(u))

    with mpmath.workdps(32):
        both = -mpmath.quad(integrand, knots, method="gauss-legendre")
    return both.real, both.imag


def derivatives(alpha, sample, log_space=False):
    """The first and second derivatives in `alpha` of a draw (or its logarithm) at a fixed quantile."""
    with mpmath.workdps(60):
        a, x = mpmath.mpf(float(alpha)), mpmath.mpf(float(sample))
        s, z = (x, mpmath.exp(x)) if log_space else (mpmath.log(x), x)
        cdf_first, cdf_second = _moments(a, s)
        first = -cdf_first
        second = -(cdf_second + 2 * first * (s - mpmath.digamma(a)) + first**2 * (a - z))
        if log_space:
            return float(first), float(second)
        return float(z * first), float(z * (second + first**2))
