"""Hidden draws with no closed form, integrated out numerically where the caller asks for it.

`hiding` picks the draws that the exact pipeline cannot deal with, and `integrand` derives the joint density
once with those as inputs. `readings` finds which hidden elements each term reads. From that, `quadrature`
makes nested blocks and integrates each by a rule, and `laplace` makes a sparse Hessian.
"""
