"""Special functions that keep their digits, and their gradients, where those of JAX do not."""
