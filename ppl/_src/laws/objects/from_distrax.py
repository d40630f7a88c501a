"""Where each distribution of distrax lives."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ppl._src.laws.objects import domains, wrappers
from ppl._src.laws.objects.classes import known_class, names
from ppl._src.laws.objects.description import Describe, Description, SampleKind, Type
from ppl._src.laws.objects.domains import Domain, interval, on_domain, tallies
from ppl._src.laws.objects.steps import steps_of
from ppl._src.laws.objects.transformed import transformed

_DOMAINS: dict[str, Callable[[Any], Domain]] = {
    **dict.fromkeys(
        names(
            """Normal LogStddevNormal Laplace Logistic Gumbel MultivariateNormalDiag MultivariateNormalTri
            MultivariateNormalFullCovariance MultivariateNormalDiagPlusLowRank
            MultivariateNormalFromBijector"""
        ),
        lambda d: domains.REALS,
    ),
    "Gamma": lambda d: domains.POSITIVE,
    "Beta": lambda d: domains.UNIT,
    "VonMises": lambda d: domains.CIRCLE,
    **dict.fromkeys(["Uniform", "CategoricalUniform"], lambda d: interval(d.low, d.high)),
    "Dirichlet": lambda d: domains.SIMPLEX,
    "Bernoulli": lambda d: domains.BITS,
    "Categorical": lambda d: domains.categories(d.logits),
    "OneHotCategorical": lambda d: tallies(1, d.logits),
    "Multinomial": lambda d: tallies(d.total_count, d.logits),
    "Deterministic": lambda d: domains.atoms(jnp.expand_dims(d.loc, -1)),
}
_KNOWN = {*_DOMAINS, *names("Independent Transformed MixtureSameFamily MixtureOfTwo Quantized Clipped")}


def describe_distrax(describe: Describe, d: Any, x: Type) -> Description | None:
    name = known_class(d, _KNOWN)
    if name in _DOMAINS:
        given = {field.lstrip("_"): value for field, value in vars(d).items()}
        return domains.of_family(d, name, _DOMAINS[name](d), d.log_prob, x, given)
    base = lambda inner: describe(d.distribution, inner)
    match name:
        case "Independent":
            return base(x)
        case "Transformed":
            if math.prod(d.batch_shape) != math.prod(d.distribution.batch_shape):
                why = "the bijector broadcasts one draw over its batch"
                raise wrappers.not_its_law(d, why, "Give the base distribution the whole batch shape.")
            return transformed(base, steps_of(d.bijector), x)
        case "MixtureSameFamily":
            if math.prod(d.batch_shape) != math.prod(d.mixture_distribution.batch_shape):
                raise wrappers.not_its_law(d, "one label serves several elements of its batch")
            return wrappers.mixture_of_family(
                describe, jax.nn.log_softmax(d.mixture_distribution.logits), d.components_distribution, x
            )
        case "MixtureOfTwo":
            if math.prod(d.batch_shape) > 1:
                raise wrappers.not_its_law(d, "one label serves its whole batch", "Map it over the batch.")
            log_weights = jnp.stack([jnp.log(d.prob_a), jnp.log1p(-d.prob_a)])
            return wrappers.mixture_of_list(describe, log_weights, [d._component_a, d._component_b], x)
        case "Quantized":
            if d._eps is not None:
                raise wrappers.not_its_law(d, "`eps` puts a floor under it", "Leave `eps` out.")
            return wrappers.quantized(base(x), d)
        case "Clipped":
            own = wrappers.own_domain(describe(d._distribution, x), d)
            if own.kind is SampleKind.DISCRETE:
                raise wrappers.not_its_law(d, "it leaves out the base's own mass at the maximum")
            clipped = interval(*(jnp.clip(end, d.minimum, d.maximum) for end in (own.low, own.high)))
            return on_domain(
                dataclasses.replace(clipped, kind=SampleKind.OTHER, from_reals=None), d.log_prob, x
            )
    return None
