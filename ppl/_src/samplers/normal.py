"""Standard normal draws by the inverse CDF, out to 9.1 standard deviations in either float width.

With `p` the smaller tail's probability and `w = -log(4 p (1 - p))`, the quantile is `sqrt(w)` times a
smooth function of `w` that rises from `sqrt(pi / 2)` towards `sqrt(2)`. One polynomial covers it.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from ppl._src.samplers.bits import folded_uniform
from ppl._src.special.elementary import log_near_one, polynomial

# q = MAP_SCALE / (w + MAP_POLE) - MAP_SHIFT takes w in [0, 50] to [-1, 1]; a block of bits gives w < 44.
MAP_POLE, MAP_SCALE, MAP_SHIFT = 10.0, 24.0, 1.4

# Printed by benchmarks/gamma_normal_table.py.
_COEFFICIENTS = {
    "float32": (
        1.3257389, -0.07208048, -0.010565066, 0.004591279,
        0.008065106, 0.0014396578, -0.0036390966, -0.0022747056,
        0.0014508237, 0.0012032775, -0.000386297, -0.00029156217,
        6.224545e-05,
    ),
    "float64": (
        1.325738924705437, -0.07207992548371009, -0.010564985706683242, 0.004575501662324567,
        0.008062744925404472, 0.001571775087992467, -0.0036174295084293027, -0.00276663471094841,
        0.0013561848457961775, 0.0021494893161097283, -0.00014948761790276895, -0.0012749181241880996,
        -0.00031721248349852777, 0.0005207810653599952, 0.00042362109322120533, -6.010148971323702e-05,
        -0.00035112740537099834, -0.00014085715159975872, 0.00022157570466190048, 0.00017257777093634478,
        -0.0001025167594691923, -0.0001311567781618718, 2.9415593377913552e-05, 7.614194015478757e-05,
        -1.148468315306908e-06, -3.4293238031845094e-05, -2.8893777769051615e-06, 1.1225383841271676e-05,
        1.1096609034245148e-06, -2.3343009439751433e-06, -1.3565312240073078e-07, 2.2281784482823773e-07,
    ),
}  # fmt: skip


def normal_from_bits(words: tuple[Array, Array], dtype: DTypeLike) -> Array:
    """The normal draw that a 64-bit block encodes."""
    positive, tail = folded_uniform(words, dtype)
    central = 1 - 2 * tail
    w = -log_near_one(4 * tail * (1 - tail), -central * central)
    q = MAP_SCALE / (w + MAP_POLE) - MAP_SHIFT
    magnitude = jnp.sqrt(w) * polynomial(q, _COEFFICIENTS[q.dtype.name])
    return jnp.where(positive, magnitude, -magnitude)
