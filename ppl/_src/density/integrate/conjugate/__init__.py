"""Hidden gamma, beta and Dirichlet draws that can be integrated out in closed form."""
