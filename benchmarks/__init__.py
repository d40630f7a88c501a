"""Times `ppl` beside its peers: `python -m benchmarks --help`."""
