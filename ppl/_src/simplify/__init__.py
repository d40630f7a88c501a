"""Derived code is data: it is traced once, simplified as a `Program`, and only then handed to JAX."""
