"""Rewrites of a program, before inversion, that turn a construct into a draw from a derived law."""
