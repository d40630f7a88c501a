"""The gamma primitives and the samplers built on them."""
