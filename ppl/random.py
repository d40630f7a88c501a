"""Fast, exact and differentiable samplers built on the gamma law, with the signatures of `jax.random`."""

from ppl._src.samplers.distributions import (
    beta,
    chisquare,
    dirichlet,
    gamma,
    loggamma,
    standard_gamma,
    standard_gamma_grad,
    t,
)

__all__ = [
    "beta",
    "chisquare",
    "dirichlet",
    "gamma",
    "loggamma",
    "standard_gamma",
    "standard_gamma_grad",
    "t",
]
