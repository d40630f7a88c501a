"""Hidden gamma, beta and Dirichlet draws that can be integrated out in closed form."""

from ppl._src.density.integrate.conjugate.beta_binomial import beta_binomial
from ppl._src.density.integrate.conjugate.dirichlet_multinomial import dirichlet_multinomial
from ppl._src.density.integrate.conjugate.gamma_poisson import gamma_poisson
from ppl._src.density.integrate.conjugate.ratios import gamma_ratio
from ppl._src.density.integrate.conjugate.shares import gamma_shares
from ppl._src.density.integrate.conjugate.student import student

REWRITES = (gamma_poisson, beta_binomial, dirichlet_multinomial, student, gamma_shares, gamma_ratio)
