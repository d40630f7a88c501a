"""Every elementwise rule and every law against mpmath: `python -m benchmarks.accuracy [NAME...]`."""
