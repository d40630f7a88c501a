"""A fixed-point engine over equations, generic in what it knows about each variable."""
