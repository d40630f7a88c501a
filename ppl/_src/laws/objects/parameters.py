"""Parameters that define no law. The libraries often give a finite number for them."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl._src.laws.multivariate import off_simplex
from ppl._src.laws.objects.classes import names

_NEVER_NEGATIVE = names(
    """concentration concentration0 concentration1 mixing_concentration mixing_rate alpha beta rate rate1
    rate2 scale df total_count temperature noncentrality probs"""
)
_OF_EITHER_SIGN = {
    "concentration": names("GeneralizedExtremeValue GeneralizedPareto ProjectedNormal"),
    "alpha": names("DoublyTruncatedPowerLaw LowerTruncatedPowerLaw"),
}
_WITH_ONE_CHANCE = ("Bernoulli", "Binomial", "Geometric")
_NOT_NORMALISING = names("CategoricalProbs MultinomialProbs Multinomial")


def invalid_parameters(obj: Any, name: str, given: dict[str, Any]) -> Any:
    """Flags over the batch of an object of the class `name`, or False. `given` holds its parameters."""
    flags: Any = False
    for parameter in sorted(_NEVER_NEGATIVE.intersection(given)):
        value = given[parameter]
        is_matrix = parameter == "scale" and len(obj.event_shape)
        if is_matrix or name in _OF_EITHER_SIGN.get(parameter, ()):
            continue
        if isinstance(value, jax.Array | np.ndarray | float | int):
            bad = _is_invalid(name, parameter, value)
            if isinstance(bad, jax.core.Tracer) or np.any(bad):
                flags = flags | (bad if np.ndim(bad) <= len(obj.batch_shape) else jnp.any(bad))
    return flags


def _is_invalid(name: str, parameter: str, value: Any) -> Any:
    if parameter == "probs" and any(word in name for word in _WITH_ONE_CHANCE):
        return (value < 0) | (value > 1)
    if parameter == "probs" and name in _NOT_NORMALISING:
        return off_simplex(jnp.asarray(value) * 1.0)
    if parameter == "probs" or (parameter == "concentration" and "Dirichlet" in name):
        return (value < 0).any(-1)
    return value < 0
