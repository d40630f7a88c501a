"""Write the sampler, get the density: probabilistic programming for JAX by function inversion."""

from ppl import random
from ppl._src.density.log_prob import log_prob
from ppl._src.engine.cell import Cell
from ppl._src.engine.propagate import propagate
from ppl._src.errors import NoDensityError, NonInvertibleError
from ppl._src.inversion.api import forward_and_fldj, ildj, inverse, inverse_and_ildj
from ppl._src.inversion.cell import InverseAndILDJ
from ppl._src.inversion.custom import custom_inverse
from ppl._src.inversion.register import register_binary, register_elementwise
from ppl._src.samplers.cumprod import cumprod
from ppl._src.samplers.shapes import promote_shapes
from ppl._src.staging.stage import stage

__all__ = [
    "Cell",
    "InverseAndILDJ",
    "NoDensityError",
    "NonInvertibleError",
    "cumprod",
    "custom_inverse",
    "forward_and_fldj",
    "ildj",
    "inverse",
    "inverse_and_ildj",
    "log_prob",
    "promote_shapes",
    "propagate",
    "random",
    "register_binary",
    "register_elementwise",
    "stage",
]
