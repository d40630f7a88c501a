"""Rewrites a sampling program until each of its draws stands at the top level, with a law."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

from jax.extend.core import JaxprEqn

from ppl._src.density.integrate import conjugate as conjugacy
from ppl._src.density.integrate import gaussian
from ppl._src.density.integrate.conjugate import gumbel
from ppl._src.density.lifting import branches
from ppl._src.density.lifting.loops import hoisted
from ppl._src.density.model import Construct, Scope
from ppl._src.density.transforms import (
    atoms,
    cuts,
    extrema,
    folds,
    idioms,
    moves,
    order,
    rounding,
    selects,
    thresholds,
    wrappings,
)
from ppl._src.density.transforms.flags import COMPARISONS
from ppl._src.errors import Refusal
from ppl._src.ir.loops import Loop
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import CUSTOM_CALLS, ELEMENTWISE, is_key
from ppl._src.ir.program import Program
from ppl._src.laws.derived import Deriver
from ppl._src.laws.law import law_of

Table = Mapping[str, Sequence[Construct]]


def _table(*rows: tuple[Sequence[str], Construct]) -> Table:
    table: dict[str, list[Construct]] = {}
    for names, construct in rows:
        for name in names:
            table.setdefault(name, []).append(construct)
    return table


# These lose nothing that an inverse could have recovered, so every program gets them.
_ALWAYS = _table(
    (folds.FOLDS, functools.partial(folds.folded, with_atoms=False)),
    (["select_n"], functools.partial(selects.selected, only_draws=True)),
)
_IDIOMS = _table(
    (list(CUSTOM_CALLS), idioms.opened),
    (["cond"], idioms.as_select),
    (["select_n"], idioms.settled_choice),
    (["select_n"], idioms.choice_of_extremum),
    (["max", "min"], idioms.never_met),
    (["floor", "ceil", "round"], idioms.already_whole),
    (["clamp"], extrema.clamped),
    (["sub"], idioms.fraction),
    (["atan2"], idioms.angle),
    (["top_k"], idioms.top_values),
    (["add"], idioms.blend),
    (["mul", "div"], idioms.product_of_exponentials),
    (["log", "log1p"], idioms.exponential),
    ([*COMPARISONS, "eq", "ne"], idioms.flag_of_extremum),
    (["eq", "ne"], idioms.equal_to_least),
    (COMPARISONS, idioms.difference_of_normals),
)
_MOVES = _table(
    (moves.REARRANGING, moves.into_draw),
    (["gather", "dynamic_slice"], moves.picked),
    (["select_n"], moves.for_each_case),
    (["scan"], moves.into_loop),
    (sorted(ELEMENTWISE), moves.ahead_of_layout),
)
_CONSTRUCTS = _table(
    (["select_n", "round"], idioms.library_function),
    (["mul"], idioms.gate),
    (["sin", "cos", "tan"], wrappings.wave),
    (folds.FOLDS, folds.folded),
    (["max", "min"], extrema.of_operands),
    (["reduce_max", "reduce_min"], extrema.along_axes),
    (["sort"], order.in_order),
    (["floor", "ceil", "round", "sign", "convert_element_type"], rounding.rounded),
    ([*COMPARISONS, "lookup"], thresholds.thresholded),
    (["select_n"], selects.selected),
    (["select_n"], cuts.cut),
)
_BARE = _table((["rem"], wrappings.remainder))  # once it is clear that it is no part of a `mod`
_LAST = _table((["draw"], atoms.mapped))

# These take a whole program, and give another or None.
_INTEGRALS = (*conjugacy.REWRITES, gumbel.arg_max, gaussian.merged)


@dataclasses.dataclass
class Record:
    """What the rewrites did. A step is an equation and what became of it, in words."""

    steps: list[tuple[JaxprEqn, str]] = dataclasses.field(default_factory=list)
    declined: list[Refusal] = dataclasses.field(default_factory=list)
    is_changed: bool = False

    def note_change(self, before: Program, after: Program) -> None:
        old, new = ([e for e in program.equations if e.primitive is draw_p] for program in (before, after))
        names = lambda some, others: ", ".join(dict.fromkeys(law_of(e).name for e in some if e not in others))
        self.steps += [(e, f"{names(old, new)} becomes {law_of(e).name}") for e in new if e not in old]
        self.is_changed = True


def _keyed(program: Program, name: str) -> list[JaxprEqn]:
    """Only keys that come from the program's inputs count: a draw from any other is a constant."""
    found = [equation for equation in program.equations if equation.primitive.name == name]
    keyed = program.descendants(var for var in program.inputs if is_key(var.aval)) if found else ()
    return [e for e in found if any(var in keyed and is_key(var.aval) for var in e.invars)]


def _spliced(program: Program, name: str, replacement: Callable[[JaxprEqn], Program | None]) -> Program:
    parts = {equation: part for equation in _keyed(program, name) if (part := replacement(equation))}
    if not parts:
        return program
    equations = (new for e in program.equations for new in (parts[e].equations if e in parts else [e]))
    constants = program.constants | {var: x for part in parts.values() for var, x in part.constants.items()}
    return Program(program.inputs, tuple(equations), program.outputs, constants)


def _out_of_loops(program: Program, rewrite: Callable[[Program], Program]) -> Program:
    def hoist(scan: JaxprEqn) -> Program | None:
        if not scan.params["length"]:
            return None
        loop = Loop.of(scan, program.constants)
        return hoisted(scan, dataclasses.replace(loop, body=rewrite(loop.body)))

    return _spliced(program, "scan", hoist)


def _used(program: Program) -> set[object]:
    return set(program.outputs).union(*(equation.invars for equation in program.equations))


def with_plain_draws(program: Program, derive: Deriver, folds: bool = True) -> Program:
    """Without `folds`, draws only leave loops and branches."""
    rewrite, constants = functools.partial(with_plain_draws, derive=derive), program.constants
    as_one = lambda cond, program=program: branches.from_cond(
        cond, _used(program), derive, rewrite, constants
    )
    program = _out_of_loops(_spliced(program, "cond", as_one), rewrite)
    if not folds or all(equation.primitive.name not in _ALWAYS for equation in program.equations):
        return program
    scope = Scope(program, derive)
    scope.apply(_ALWAYS)
    return scope.program


def has_gates(program: Program, derive: Deriver) -> bool:
    """Whether a discrete draw may multiply some noise by zero. To inversion that is a fault."""
    flags = [e.outvars[0] for e in program.equations if e.primitive is draw_p and law_of(e).discrete]
    if not flags:
        return False
    scope, flagged = Scope(program, derive), program.descendants(flags)
    products = (e for e in scope.equations if e.primitive.name == "mul" and e.outvars[0] in flagged)
    return any(idioms.gated_noise(scope, product) for product in products)


def with_derived_draws(program: Program, invert: Deriver, derive: Deriver, record: Record) -> Program:
    """Also turns whatever loses information into draws. `invert` only inverts, and `derive` does all this."""
    rewrite = functools.partial(with_derived_draws, invert=invert, derive=derive, record=record)
    aside = lambda branch: with_derived_draws(branch, invert, derive, Record())
    from_cond = lambda cond: branches.from_lossy_cond(cond, _used(program), program.constants, derive, aside)
    while True:
        program = _constructed(program, invert, record, [_IDIOMS, _MOVES, _CONSTRUCTS, _BARE])
        opened = _spliced(program, "cond", from_cond)
        if opened is program:
            break
        program, record.is_changed = opened, True
    if (flat := _out_of_loops(program, rewrite)) is not program:
        program = _constructed(flat, invert, record, [_IDIOMS, _MOVES_OUTSIDE_LOOPS, _CONSTRUCTS, _BARE])
    return _constructed(program, invert, record, [_LAST], integrals=())


_MOVES_OUTSIDE_LOOPS = {name: constructs for name, constructs in _MOVES.items() if name != "scan"}


def _constructed(
    program: Program,
    invert: Deriver,
    record: Record,
    tables: Sequence[Table],
    integrals: Sequence[Callable[[Program], Program | None]] = _INTEGRALS,
) -> Program:
    """Applies the first kind of rewrite that changes anything, until none does."""
    while True:
        tried = (integral(program) for integral in integrals)
        if integrated := next((new for new in tried if new is not None and new is not program), None):
            record.note_change(program, integrated)
            program = integrated
            continue
        scope = Scope(program, invert)
        for table in tables:
            scope.apply(table)
            if scope.changed:
                break
        else:
            record.declined += scope.declined
            return program
        record.steps += [
            (old, f"becomes {law_of(new).name}") for old, new in scope.rewritten if law_of(new).depth
        ]
        program, record.is_changed = scope.program, True
