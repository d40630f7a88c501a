"""The algebra of derived laws. A `Measure` gives a density, a log CDF and atoms from those of its parts."""
