"""Writes the pages that follow from the code: `python docs/generate.py`. A test holds them up to date."""

import inspect
import json
import pathlib
from collections.abc import Iterable, Iterator
from typing import Any

import ppl
from ppl._src.inversion.registry import ildj_registry
from ppl._src.inversion.rules import arithmetic, calls, casts, cumulative, elementwise, moves, products
from ppl._src.laws.samplers import SAMPLERS

NOTE = "<!-- Written by docs/generate.py. -->"
WORST = json.loads((pathlib.Path(__file__).parent.parent / "benchmarks/accuracy/worst.json").read_text())

FAMILIES = {
    elementwise.invert_composition: "Inverted as the composition that defines them",
    elementwise.invert_bound: "The identity, where the ranges show that the bound is never met",
    casts.invert: "Where nothing is lost",
    moves.invert: "Moved back, with indices known at trace time or a traced permutation",
    moves.invert_scatter: "With distinct indices, or known updates",
    cumulative.invert: "By undoing each step",
    products.invert_dot: "With one operand known and square",
    products.invert_triangular_solve: "With the matrix known",
    products.invert_linear_solve: "If it is a solve by LU",
    calls.open_call: "Opened, if the inverse passes through them",
}
METHOD = """\
`python -m benchmarks.accuracy` compares each rule and law with mpmath, on XLA's CPU backend. Most grids run
from the least normal float to the greatest, or to within a few floats of each end of a range. Laws take
shapes from 1e-6 to 1e7 and counts up to 1e7; the inverted gamma and beta CDFs take shapes up to 900.

Each figure is the worst error on the grid, rounded up, in units of `eps * (|f| + sum |a * df/da|)`, where `a`
runs over the arguments that are not integers. So 1 is what rounding the arguments and the result would cause
by itself. For a log density or a log-Jacobian, `|f|` counts as at least 1. The largest figures belong to log
tails within 1e-100 of zero, which are exponentials of the other tail's log."""
BRANCHES = {"sin": "[-π/2, π/2]", "cos": "[0, π]", "tan": "(-π/2, π/2)"}


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def errors(row: str, *outputs: str) -> list[str]:
    return [" / ".join(map(str, WORST.get(row, {}).get(output, []))) for output in outputs]


def law_rows() -> Iterator[str]:
    for row in (row for row in WORST if row.startswith("law ")):
        name, comma, variant = row.removeprefix("law ").partition(",")
        yield (
            "| " + " | ".join([f"`{name}`{comma}{variant}", *errors(row, "density", "lower", "upper")]) + " |"
        )


def formula_rows() -> Iterator[str]:
    table = {name: row for name, row in elementwise.FORMULAS.items() if isinstance(name, str)}
    for name, formulas in sorted((table | {"integer_pow (n = 4)": [arithmetic.integer_power(4)]}).items()):
        for formula in dict.fromkeys(filter(None, formulas)):
            place = "" if len(set(formulas)) == 1 else f", operand {formulas.index(formula)}"
            branch = BRANCHES.get(name, "x ≥ 0") if formula.branch else ""
            cells = [f"`{name}`{place}", f"`{formula.inverse_text}`", f"`{formula.ildj_text}`", branch]
            cells += errors(name + place, "x", "log-Jacobian")
            yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def operations() -> Iterator[str]:
    yield from ["# Supported operations", "", NOTE, ""]
    yield "Any primitive may run forward on known values. These can also be undone, where the installed JAX"
    yield "has them. Functions built from them, such as `softplus` and `selu`, follow. For combinations, see"
    yield from ["the [solvers](solvers.md).", "", "## Elementwise", ""]
    yield from ["x is the unknown operand, y the result, and c the known operands."]
    yield from ["The [errors](#accuracy) are for float32 / float64.", ""]
    yield "| operation | x | log-Jacobian | principal branch | error of x | error of log-Jacobian |"
    yield from ["|---|---|---|---|---|---|", *formula_rows()]
    yield from ["", "## Others", ""]
    for rule, description in FAMILIES.items():
        yield f"- {description}: {code(name for name, its in ildj_registry.items() if its.apply is rule)}."
    yield from ["", "## Samplers", ""]
    for module in ("jax.random", "ppl.random"):
        yield f"- `{module}`: {code(name.split('.')[-1] for name in SAMPLERS if name.startswith(module))}."
    composite = ["lognormal", "pareto", "rademacher", "rayleigh", "weibull_min"]
    yield f"- Through the draws that they are made of: {code(composite)}."
    yield from ["", "The [errors](#accuracy) of their laws, for float32 / float64:", ""]
    yield from ["| law | log density | log P(X ≤ x) | log P(X > x) |", "|---|---|---|---|", *law_rows()]
    yield from ["", "## Derived laws", "", "The [errors](#accuracy) of whole programs' log densities:", ""]
    yield from ["| law | float32 / float64 |", "|---|---|"]
    for row in (row for row in WORST if row.startswith("derived ")):
        yield f"| {row.removeprefix('derived ')} | {errors(row, 'density')[0]} |"
    yield from ["", "## Accuracy", "", *METHOD.splitlines()]


def parameters(function: Any) -> str:
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare)).replace("<class 'float'>", "float")


def api() -> Iterator[str]:
    yield from ["# API", "", NOTE, "", "`help(name)` gives each one in full."]
    for module in (ppl, ppl.random, ppl.infer):
        yield from ["", f"## `{module.__name__}`", ""]
        for name in module.__all__:
            value = getattr(module, name)
            if not inspect.ismodule(value):
                summary = " ".join(inspect.getdoc(value).split("\n\n")[0].split())
                yield f"- **`{name}{parameters(value) if inspect.isfunction(value) else ''}`**: {summary}"


PAGES = {"operations.md": operations, "api.md": api}

if __name__ == "__main__":
    for file, lines in PAGES.items():
        pathlib.Path(__file__).with_name(file).write_text("\n".join(lines()) + "\n")
