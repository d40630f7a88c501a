"""Finds calls of library functions in a jaxpr by tracing each nominee afresh and comparing.

A trace does not record a call's static arguments, nor which axes `vmap` mapped. So the possibilities
are tried, likeliest first. Any that reproduces the equations computes the same thing, so a match is
right whether or not it is the call that the user wrote.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from ppl._src.ir import library, matching
from ppl._src.ir.compat import opened
from ppl._src.ir.library import LibraryFunction, Options, Shape
from ppl._src.ir.markers import Batching, batched
from ppl._src.ir.matching import Atom
from ppl._src.ir.primitives import is_key
from ppl._src.ir.program import trace

MAX_TRACES = 400  # for one call; past it the call is left unrecognised
MAX_VMAP_DEPTH = 3  # around an elementwise function; a sampler's depth is its key's rank


@dataclasses.dataclass(frozen=True)
class Call:
    """`batched(entry.function, in_axes)(*operands, **options)`.

    The jaxpr's variable `result` holds that, with its axes in the order `axis_order`.
    """

    entry: LibraryFunction
    operands: Sequence[Atom]
    options: Options
    in_axes: Batching
    axis_order: tuple[int, ...]
    equations: Sequence[JaxprEqn]
    result: Var


class Recogniser:
    """Lives for one staging, since JAX's configuration decides what a function traces to."""

    def __init__(self) -> None:
        self._patterns: dict[Any, Any] = {}

    def calls(self, jaxpr: Any, constant: Callable[[Var], Any]) -> dict[JaxprEqn, Call]:
        """The library calls at the top level of `jaxpr`, each under the equation that ends it."""
        found: dict[JaxprEqn, Call] = {}
        explained: set[JaxprEqn] = set()
        searched: set[tuple[LibraryFunction, JaxprEqn]] = set()
        last_use: dict[Var, int] = {}
        for position, equation in enumerate(jaxpr.eqns):
            for entry in library.nominees(equation):
                if equation in explained or (entry, equation) in searched:
                    continue
                last_use = last_use or _last_uses(jaxpr)
                span = _span(jaxpr.eqns, position, entry)
                run = jaxpr.eqns[span]
                searched.update((entry, member) for member in run)
                wanted = {
                    var for member in run for var in member.outvars if last_use.get(var, 0) >= span.stop
                }
                for end, call in self._calls_in(entry, run, wanted, constant):
                    found[end] = call
                    explained.update(call.equations)
        return found

    def _calls_in(
        self,
        entry: LibraryFunction,
        run: Sequence[JaxprEqn],
        wanted: set[Var],
        constant: Callable[[Var], Any],
    ) -> Iterator[tuple[JaxprEqn, Call]]:
        """A run may hold several calls back to back, and each may feed the next."""
        made_by = matching.producers(e for e in run if e.primitive.name != "random_wrap")
        for end in reversed(run):
            for result in wanted.intersection(end.outvars, made_by):
                if call := self._identify(entry, result, made_by, constant):
                    wanted.update(atom for atom in call.operands if not isinstance(atom, Literal))
                    yield end, call
                    break

    def _identify(
        self,
        entry: LibraryFunction,
        result: Var,
        made_by: dict[Var, JaxprEqn],
        constant: Callable[[Var], Any],
    ) -> Call | None:
        nearby = _ancestors(result, made_by, ())
        words = matching.vocabulary(nearby)
        misfits = 0
        for avals, in_axes, options in itertools.islice(_guesses(entry, result, nearby), MAX_TRACES):
            pattern = self._pattern(entry, avals, in_axes, options)
            if pattern is None:
                continue
            jaxpr, _ = opened(pattern)
            for output, order in _endings(jaxpr):
                if (operands := matching.match(pattern, output, result, made_by, constant)) is not None:
                    used = _ancestors(result, made_by, operands)
                    operands = list(map(_as_written, operands)) if entry.narrows else operands
                    return Call(entry, operands, options, in_axes, order, used, result)
            misfits += not matching.vocabulary(jaxpr.eqns) <= words
            if misfits > _MAX_MISFITS:
                break
        return None

    def _pattern(
        self, entry: LibraryFunction, avals: Sequence[Any], in_axes: Batching, options: Options
    ) -> Any:
        signature = (entry, tuple(avals), in_axes, tuple(options.items()))
        if signature not in self._patterns:
            function = batched(functools.partial(entry.function, **options), in_axes)
            try:
                self._patterns[signature] = trace(function, *avals)[0]
            except (TypeError, ValueError, IndexError, AssertionError, NotImplementedError):
                self._patterns[signature] = None  # the guess is not a legal call
        return self._patterns[signature]


# Guesses that need primitives which the equations lack. Many of them mean that it is another function.
_MAX_MISFITS = 24
_MAX_ANCESTORS = 400  # more equations than any one call leaves; keeps a long chain of calls linear


def _as_written(atom: Atom) -> Atom:
    """The Python number behind a literal that was rounded to float32, lest it narrow the whole density."""
    if not isinstance(atom, Literal) or atom.aval.dtype != np.float32 or atom.aval.shape:
        return atom
    number = float(str(np.float32(atom.val)))
    return Literal(number, jax.typeof(number))


def _last_uses(jaxpr: Any) -> dict[Var, int]:
    operands = [*(equation.invars for equation in jaxpr.eqns), jaxpr.outvars]
    return {atom: i for i, atoms in enumerate(operands) for atom in atoms if not isinstance(atom, Literal)}


def _span(equations: Sequence[JaxprEqn], position: int, entry: LibraryFunction) -> slice:
    """The stretch of equations around `position` that were traced inside `entry`."""
    start, stop = position, position + 1
    if entry in library.on_stack(equations[position]):
        while start > 0 and entry in library.on_stack(equations[start - 1]):
            start -= 1
        while stop < len(equations) and entry in library.on_stack(equations[stop]):
            stop += 1
    return slice(start, stop)


def _ancestors(result: Var, made_by: dict[Var, JaxprEqn], stop: Sequence[Atom]) -> list[JaxprEqn]:
    """Nearest first."""
    found = {made_by[result]: None}
    queue = collections.deque(found)
    while queue and len(found) < _MAX_ANCESTORS:
        for atom in queue.popleft().invars:
            if isinstance(atom, Literal) or any(atom is other for other in stop):
                continue
            if atom in made_by and made_by[atom] not in found:
                found[made_by[atom]] = None
                queue.append(made_by[atom])
    return list(found)


def _endings(jaxpr: Any) -> Iterator[tuple[Atom, tuple[int, ...]]]:
    """The pattern's result, then the same before each transpose with which `vmap` tidied it."""
    made_by = matching.producers(jaxpr.eqns)
    (result,) = jaxpr.outvars
    order = np.arange(result.aval.ndim)
    while not isinstance(result, Literal) and result in made_by:
        yield result, tuple(map(int, order))
        if made_by[result].primitive.name != "transpose":
            return
        order = order[np.argsort(made_by[result].params["permutation"])]
        result = made_by[result].invars[0]


def _guesses(
    entry: LibraryFunction, result: Var, equations: Sequence[JaxprEqn]
) -> Iterator[tuple[Sequence[Any], Batching, Options]]:
    inner = matching.producers(equations)
    atoms = [atom for equation in reversed(equations) for atom in equation.invars]
    free = list(dict.fromkeys(atom for atom in atoms if not isinstance(atom, Literal) and atom not in inner))
    keys = [var.aval for var in free if is_key(var.aval)]
    arrays = [var.aval for var in free if not is_key(var.aval)]
    scalars = [atom.aval for atom in atoms if isinstance(atom, Literal)]
    # `choice` and `permutation` may make their own items.
    ranges = [e.outvars[0].aval for e in equations if e.primitive.name == "iota"]
    choices = list(dict.fromkeys([*arrays, *scalars, *ranges, result.aval]))[:8]
    needed = collections.Counter(arrays)

    def unlikeliness(avals: Sequence[Any]) -> tuple[int, int]:
        offered = collections.Counter(avals)
        return (needed - offered).total(), sum(aval.ndim > 0 for aval in (offered - needed).elements())

    parameters = sorted(itertools.product(choices, repeat=entry.arity), key=unlikeliness)
    if entry.law is None and entry.opened is None:
        for depth, avals in itertools.product(range(min(result.aval.ndim, MAX_VMAP_DEPTH) + 1), parameters):
            if unlikeliness(avals) == unlikeliness(parameters[0]):
                for in_axes, _ in _batchings([aval.shape for aval in avals], depth, keyed=False):
                    yield avals, in_axes, {}
        return
    for key, avals in itertools.product(dict.fromkeys(keys), parameters):
        shape, dtype = result.aval.shape[key.ndim :], result.aval.dtype
        for in_axes, shapes in _batchings([key.shape, *(aval.shape for aval in avals)], key.ndim, keyed=True):
            for options in entry.options(shape, dtype, shapes[1:]):
                yield (key, *avals), in_axes, options


def _batchings(
    shapes: Sequence[Shape], depth: int, keyed: bool
) -> Iterator[tuple[Batching, Sequence[Shape]]]:
    """Each way for `depth` vmaps to map operands, and the shapes left. A key is mapped by every one."""
    if depth == 0:
        yield (), shapes
        return
    choices = [[*range(len(shape)), None] for shape in shapes]
    for axes in itertools.product(*choices):
        sizes = {shape[axis] for shape, axis in zip(shapes, axes) if axis is not None}
        if len(sizes) == 1 and not (keyed and axes[0] is None):
            left = [s if axis is None else s[:axis] + s[axis + 1 :] for s, axis in zip(shapes, axes)]
            for inner, innermost in _batchings(left, depth - 1, keyed):
                yield (axes, *inner), innermost


def aligned(call: Call, *operands: Any) -> Sequence[Any]:
    """An elementwise call's operands, laid out as its result is; scalars stay as they are."""
    if not call.in_axes and len({np.shape(x) for x in operands} - {()}) < 2:
        return operands
    spread = batched(lambda *xs: tuple(jax.numpy.broadcast_arrays(*xs)), call.in_axes)(*operands)
    return [y.transpose(call.axis_order) if np.ndim(x) else x for x, y in zip(operands, spread)]
