"""Densities, each with a careful hand-written version: it checks the support, and is stable in the tails.

The `TUNED` were profiled to tune the library. The `HELD_OUT` were written before that, and timed after it.
"""
