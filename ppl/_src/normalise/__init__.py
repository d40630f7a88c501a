"""Gives programs that compute the same thing the same form. It knows no law.

`passes` lists the phases. A loop of known length ends as a `scan` that scans what it indexes, carries what it
reads back, and emits each new state.
"""
