"""`propagate`: the entry point of the engine, for a user's rules and for the library's own."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

from jax.extend.core import JaxprEqn, Literal, Primitive, Var

from ppl._src.engine.worklist import C, Rule, Update, Worklist
from ppl._src.ir.compat import is_jaxpr, opened
from ppl._src.ir.flatten import Builder
from ppl._src.ir.program import Program

R = TypeVar("R")
Rules = Mapping[Primitive | str, Rule[C]]


def rule_in(rules: Mapping[Primitive | str, R], equation: JaxprEqn) -> R | None:
    return rules.get(equation.primitive) or rules.get(equation.primitive.name)


class Solution(Protocol[C]):
    def cells_of(self, variables: Sequence[Var]) -> list[C]: ...


class CooperatingRule(abc.ABC, Generic[C]):
    """A rule that needs to see the whole program, and shares what it learns with others of its kind.

    If a table holds one, that rule runs the engine, with every rule of the table.
    """

    @abc.abstractmethod
    def solve(
        self, rules: Rules[C], program: Program, incells: Sequence[C], outcells: Sequence[C]
    ) -> Solution[C]: ...

    def __call__(self, equation: JaxprEqn, incells: list[C], outcells: list[C]) -> Update[C]:
        """The rule by itself, on one equation."""
        operands = [Var(atom.aval) for atom in equation.invars]
        program = Program(tuple(operands), (equation.replace(invars=operands),), tuple(equation.outvars), {})
        solution = self.solve({equation.primitive: self}, program, incells, outcells)
        return solution.cells_of(operands), solution.cells_of(equation.outvars)


class Environment(dict[Var, C]):
    """The cell of every variable."""

    def __init__(self, cell_type: type[C], cells: Mapping[Var, C]) -> None:
        super().__init__(cells)
        self._cell_type = cell_type

    def read(self, atom: Var | Literal) -> C:
        """The cell of a variable, or of a literal."""
        if isinstance(atom, Literal):
            return self._cell_type.new(atom.val)
        return self[atom] if atom in self else self._cell_type.unknown(atom.aval)


def solve(rules: Rules[C], program: Program, incells: Sequence[C], outcells: Sequence[C]) -> Any:
    """`propagate` for a flat program and a table that holds cooperating rules. It gives their `Solution`."""
    leader = next(rule for rule in rules.values() if isinstance(rule, CooperatingRule))
    return leader.solve(rules, program, incells, outcells)


def propagate(
    cell_type: type[C],
    rules: Rules[C] | Rule[C],
    jaxpr: Any,
    constcells: Sequence[C],
    incells: Sequence[C],
    outcells: Sequence[C],
) -> Environment[C]:
    """Spreads what is known about a jaxpr's constants, inputs and outputs, and returns every variable's cell.

    `rules` maps primitives, or their names, to rules; or it is one rule for every equation. A rule is
    called as `rule(equation, incells, outcells)` whenever one of those cells has risen. It returns
    `(incells, outcells)`, which are joined with the old ones, or None. An equation with no rule is skipped.
    With `InverseAndILDJ` and `ildj_registry`, this inverts the jaxpr, and what cannot be undone leaves a
    cell that is not `top()`. The result is a dictionary, whose method `read` takes literals too.
    """
    if not is_jaxpr(jaxpr):
        raise TypeError(f"Expected a jaxpr, as the first result of `stage`, but got {type(jaxpr).__name__}.")
    jaxpr, _ = opened(jaxpr)
    sides = {
        "constcells": (jaxpr.constvars, constcells),
        "incells": (jaxpr.invars, incells),
        "outcells": (jaxpr.outvars, outcells),
    }
    for name, (atoms, cells) in sides.items():
        if len(atoms) != len(cells):
            raise ValueError(f"Expected {len(atoms)} {name} for this jaxpr, but got {len(cells)}.")
    if isinstance(rules, Mapping) and any(isinstance(rule, CooperatingRule) for rule in rules.values()):
        return Environment(cell_type, _solved(cell_type, rules, jaxpr, [*constcells, *incells], outcells))

    def apply(equation: JaxprEqn, inputs: list[C], outputs: list[C]) -> Update[C]:
        rule = rule_in(rules, equation) if isinstance(rules, Mapping) else rules
        return rule(equation, inputs, outputs) if rule else None

    worklist = Worklist(cell_type, apply, jaxpr.eqns)
    for atoms, cells in sides.values():
        for atom, cell in zip(atoms, cells):
            worklist.update(atom, cell)
    worklist.run()
    return Environment(
        cell_type, {v: worklist[v] for v in (*jaxpr.constvars, *jaxpr.invars, *worklist.cells)}
    )


def _solved(
    cell_type: type[C], rules: Rules[C], jaxpr: Any, incells: Sequence[C], outcells: Sequence[C]
) -> dict[Var, C]:
    """Solves the flat form of a jaxpr, and gives the cells of the jaxpr's own variables."""
    builder, names = Builder(), {var: Var(var.aval) for var in (*jaxpr.constvars, *jaxpr.invars)}
    inputs = list(names.values())
    program = builder.program(inputs, builder.add_equations(jaxpr, names)).pruned()
    filled = lambda cells, variables: [cell or cell_type.unknown(v.aval) for cell, v in zip(cells, variables)]
    solution = solve(rules, program, filled(incells, inputs), filled(outcells, program.outputs))
    return dict(zip(names, solution.cells_of(list(names.values()))))
