"""Hidden Gaussian draws, integrated out of whatever is affine in them.

`regions` proves affinity, after `opening` has taken loops and compound draws apart. `propagation` writes each
element as a sum of weighted draws, and the pattern of those `terms` picks the cheapest exact law: one of
`blocks`, `effects` or `kalman`. `integral` puts a draw from that law into the program.
"""
