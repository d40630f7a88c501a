"""Rewrites that turn a draw, and a step that loses information, into a draw from a derived law."""
