"""Write the sampler, get the density."""
