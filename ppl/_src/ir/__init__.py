"""From a Python function to a flat list of equations."""
