"""Hidden draws with finitely many values, summed out of a density.

`hidden` picks the labels, and `states` makes a label of each discrete state that a loop carries. The density
is derived once, with the labels as inputs, and `tables` makes a `Joint` of it. `enumeration` and `markov`
offer plans, `elimination` follows them, and `marginal` gives the result.
"""
