"""Parameters that define no law. The libraries often give a finite number for them."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl._src.density.objects.classes import names
from ppl._src.density.objects.description import last_axes

_NEVER_NEGATIVE = names(
    """concentration concentration0 concentration1 mixing_concentration mixing_rate alpha beta rate rate1
    rate2 scale df total_count temperature noncentrality probs"""
)
_OF_EITHER_SIGN = {
    "concentration": names("GeneralizedExtremeValue GeneralizedPareto ProjectedNormal"),
    "alpha": names("DoublyTruncatedPowerLaw LowerTruncatedPowerLaw"),
}


def invalid_parameters(obj: Any, name: str | None, given: dict[str, Any]) -> Any:
    """Flags over the object's batch, or False if it has no such parameter. `given` holds them by name."""
    flags: Any = False
    batch_rank = len(obj.batch_shape)
    for parameter in sorted(_NEVER_NEGATIVE.intersection(given)):
        value = given[parameter]
        if name in _OF_EITHER_SIGN.get(parameter, ()) or not isinstance(
            value, jax.Array | np.ndarray | float | int
        ):
            continue
        if name == "MultivariateNormal" or (parameter == "scale" and len(obj.event_shape)):
            continue
        is_a_chance = parameter == "probs" and any(
            w in str(name) for w in ("Bernoulli", "Binomial", "Geometric")
        )
        bad = (value < 0) | (value > 1) if is_a_chance else value < 0
        if not isinstance(bad, jax.core.Tracer) and not np.any(bad):
            continue
        # A vector parameter, such as a Dirichlet's, has an axis more than the batch has.
        is_vector = (parameter == "probs" and not is_a_chance) or (
            parameter == "concentration" and "Dirichlet" in str(name)
        )
        bad = jnp.any(bad, last_axes(int(is_vector)))
        flags = flags | (bad if bad.ndim <= batch_rank else bad.any())
    return flags
