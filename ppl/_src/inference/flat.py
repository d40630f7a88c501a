"""The improper flat prior: a draw that can be scored but not made."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from ppl._src.ir.markers import Mark, draw_p
from ppl._src.ir.primitives import is_key
from ppl._src.ir.source import location_of_caller
from ppl._src.laws.continuous import FLAT


def cannot_sample(location: Any) -> ValueError:
    return ValueError(
        f"`ppl.flat` is an improper prior, so it cannot be sampled.\n  {location or 'in the model'}\n"
        "  Use a proper prior for a prior-predictive check, or fix the value with `ppl.intervene`."
    )


def _refuse(*_: Any, location: Any) -> Any:
    raise cannot_sample(location)


# Takes a key and gives a float. It can be traced, so that densities can be derived, but not run or compiled.
_improper_p = Primitive("improper")
_improper_p.def_impl(_refuse)
_improper_p.def_abstract_eval(lambda key, location: key.update(dtype=np.dtype(np.float32)))
mlir.register_lowering(_improper_p, _refuse)
batching.defvectorized(_improper_p)


def flat(
    key: Any, shape: int | Sequence[int] = (), *, low: Any = None, high: Any = None, dtype: Any = float
) -> jax.Array:
    """A parameter whose log density is zero between `low` and `high`, each of which may be left out.

    The prior is improper: inference and `log_prob` accept it, but running it is an error. The bounds may be
    arrays, and may depend on other draws. The density is not divided by the interval's width.
    """
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"Expected a floating-point dtype for ppl.flat, but got {dtype}.")
    ends = -math.inf if low is None else low, math.inf if high is None else high
    if not any(isinstance(end, jax.core.Tracer) for end in ends) and not np.all(np.less(*ends)):
        raise ValueError(f"Expected low < high for ppl.flat, but got {low} and {high}.")
    full = jnp.broadcast_shapes(tuple(np.atleast_1d(shape).astype(int)), *map(np.shape, ends))
    location = location_of_caller()

    def sample(key: Any, low: Any, high: Any) -> list[Any]:
        return [jnp.broadcast_to(_improper_p.bind(key, location=location), full).astype(dtype)]

    key = key if is_key(key) else jax.random.wrap_key_data(key)
    if key.shape:
        raise ValueError(f"Expected a single key for ppl.flat, but got an array of shape {key.shape}.")
    bounds = (jnp.asarray(end, dtype) for end in ends)
    return draw_p.bind(key, *bounds, mark=Mark("flat", sample, FLAT, [location]), in_axes=())[0]
