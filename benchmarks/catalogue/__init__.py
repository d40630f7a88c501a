"""Densities, each with a careful hand-written version: it checks the support, and is stable in the tails.

The first, third, fifth... of each family were profiled to tune the simplifier. The others are held out.
"""
