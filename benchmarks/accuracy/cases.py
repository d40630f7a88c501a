"""A law's name begins with "law", since `logistic` is both a law and a rule."""

from benchmarks.accuracy import derived, laws, rules

CASES = (
    rules.CASES
    | {f"law {name}": case for name, case in laws.CASES.items()}
    | {f"derived {name}": case for name, case in derived.CASES.items()}
)
