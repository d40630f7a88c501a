"""The simplifying pass. It merges repeats, prunes, does algebra, and puts a shortcut's test first."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import DropVar, Literal, Var

from ppl._src.ir import compat
from ppl._src.ir.flatten import flat, flatten
from ppl._src.ir.program import Program, bind, trace
from ppl._src.ir.repeats import Repeats, signature_of
from ppl._src.simplify.algebra import with_algebra
from ppl._src.simplify.shortcuts import with_test_first
from ppl._src.special.quick import has_many

Function = Callable[..., Any]


def simplified(function: Function) -> Function:
    """The function whose code has passed through the simplifier."""

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        # As the body of a `jit`, the simplified code is handed on without being traced again.
        closed, shapes = trace(jax.jit(functools.wraps(function)(lambda: function(*args))))
        return jax.tree.unflatten(jax.tree.structure(shapes), _merged(closed)[0](binder=_bind_simplified))

    return run


def _bind_simplified(equation: Any, operands: list[Any]) -> list[Any]:
    if equation.primitive.name != "jit":
        return bind(equation, operands)
    program, literals = _merged(equation.params["jaxpr"])
    program = program.pruned()
    is_large = any(has_many(var.aval) for step in program.equations for var in step.outvars)
    meshes = {jax.sharding.get_abstract_mesh(), *(var.aval.sharding.mesh for var in program.inputs)}
    is_whole = not any(mesh.manual_axes or mesh.explicit_axes for mesh in meshes)
    finish = _with_algebra if is_large and is_whole else None
    # If the code closes over a tracer, `jit` makes operands of all its constants.
    known = {i: x for i, x in enumerate(operands) if not isinstance(x, jax.core.Tracer)}
    traced = [x for i, x in enumerate(operands) if i not in known]
    with_known = lambda whole: whole.given({whole.inputs[i]: x for i, x in known.items()})
    if shortened := with_test_first(with_known(program), finish):
        return shortened(*traced)
    jaxpr = _as_jaxpr(equation.params["jaxpr"], program, literals)
    if finish:
        return with_algebra(with_known(flatten(jaxpr)))(*traced)
    return bind(equation.replace(params=equation.params | {"jaxpr": jaxpr}), operands)


def _with_algebra(function: Function, *args: Any) -> list[Any]:
    return with_algebra(flat(function, *args))(*args)


def _merged(closed: Any) -> tuple[Program, dict[Var, Literal]]:
    """A jaxpr as a program without repeats, and the literal that each new constant stands for. Calls stay."""
    jaxpr, values = compat.opened(closed)
    repeats, equations = Repeats(), []
    names: dict[Any, Var] = {}
    literals: dict[Var, Literal] = {}

    def read(atom: Var | Literal) -> Var:
        if not isinstance(atom, Literal):
            return names.get(atom, atom)
        if (signature := signature_of(atom) or id(atom)) not in names:
            names[signature] = Var(atom.aval)
            literals[names[signature]] = atom
        return names[signature]

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        if twin := repeats.twin_of(equation, operands):
            names.update(zip(equation.outvars, twin.outvars))
        else:
            equations.append(equation if operands == equation.invars else equation.replace(invars=operands))
            if not any(isinstance(var, DropVar) for var in equation.outvars):
                repeats.add(equations[-1])
    outputs = tuple(map(read, jaxpr.outvars))
    constants = dict(zip(jaxpr.constvars, values)) | {var: literal.val for var, literal in literals.items()}
    return Program(tuple(jaxpr.invars), tuple(equations), outputs, constants), literals


def _as_jaxpr(original: Any, program: Program, literals: dict[Var, Literal]) -> Any:
    atoms = lambda variables: [literals.get(var, var) for var in variables]
    is_plain = lambda equation: literals.keys().isdisjoint(equation.invars)
    equations = [e if is_plain(e) else e.replace(invars=atoms(e.invars)) for e in program.equations]
    return compat.with_equations(original, equations, atoms(program.outputs))
