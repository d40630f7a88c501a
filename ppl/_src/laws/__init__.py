"""The laws of the samplers in `jax.random` and `ppl.random`."""
