"""Hidden draws with finitely many values, summed out of a density.

`hidden` picks the labels, and `states` makes a label of each discrete state that a loop carries. The joint
density is derived once, with the labels as inputs. `factors` evaluates its terms for each value of the few
labels that they depend on, `elimination` and `markov` sum those out, and `summed` ties it together.
"""
