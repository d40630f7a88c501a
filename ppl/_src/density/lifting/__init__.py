"""Takes draws out of loops and branches, so that each stands at the top level of a model with a law."""
