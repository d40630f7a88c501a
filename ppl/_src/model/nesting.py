"""The jaxprs inside an equation, and where an equation stands among scopes, plates and `vmap`s."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from ppl._src.analysis.plates import PLATE_PREFIX
from ppl._src.ir import compat
from ppl._src.ir.markers import Batching, Mark, batched, custom_inverse_p
from ppl._src.ir.primitives import body_of
from ppl._src.ir.program import trace
from ppl._src.model.tagging import NEST_PREFIX, sow_p

Path = tuple[str, ...]
Nesting = tuple[JaxprEqn, ...]  # an equation, after those that enclose it: one jaxpr may be called many times


@dataclasses.dataclass(frozen=True)
class Place:
    """What surrounds an equation, outermost first."""

    scopes: Path = ()
    plates: tuple[str, ...] = ()
    vmaps: int = 0
    is_differentiated: bool = False

    def at(self, equation: JaxprEqn) -> Place:
        """The place of an equation whose jaxpr stands here."""
        scopes, transforms = compat.name_stack_of(equation)
        marked = lambda prefix: tuple(s.removeprefix(prefix) for s in scopes if s.startswith(prefix))
        return Place(
            self.scopes + marked(NEST_PREFIX),
            self.plates + marked(PLATE_PREFIX),
            self.vmaps + transforms.count("vmap"),
            self.is_differentiated or "jvp" in transforms,
        )

    def path_of(self, tag: JaxprEqn) -> Path:
        """The full name of the tag that stands here."""
        return (*self.scopes, tag.params["label"].name)


def equations_of(jaxpr: Any) -> Sequence[JaxprEqn]:
    return compat.opened(jaxpr)[0].eqns


def bodies_of(equation: JaxprEqn) -> list[Any]:
    """The jaxprs of an equation that `control.through` can rebuild; for any other, none."""
    name, params = equation.primitive.name, equation.params
    if name in ("scan", "shard_map"):
        return [params["jaxpr"]]
    if name == "while":
        return [params["cond_jaxpr"], params["body_jaxpr"]]
    if name == "cond":
        return list(params["branches"])
    if equation.primitive is custom_inverse_p:
        return [_marked_body(params["mark"], params["in_axes"], tuple(x.aval for x in equation.invars))]
    body = body_of(equation)
    return [] if body is None else [body]


_MARKED_BODIES: weakref.WeakKeyDictionary[Mark, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _marked_body(mark: Mark, in_axes: Batching, avals: tuple[Any, ...]) -> Any:
    """The body of a marked call, traced once so that its equations are the same objects in every pass."""
    known = _MARKED_BODIES.setdefault(mark, {})
    if (in_axes, avals) not in known:
        known[in_axes, avals] = trace(batched(mark.function, in_axes), *avals)[0]
    return known[in_axes, avals]


def inner_jaxprs(equation: JaxprEqn) -> list[Any]:
    return bodies_of(equation) or list(jaxprs_in_params(equation.params))


_HOLDS_TAGS: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def holds_tags(equation: JaxprEqn) -> bool:
    if equation.primitive is sow_p:
        return True
    for jaxpr in inner_jaxprs(equation):
        if jaxpr not in _HOLDS_TAGS:
            _HOLDS_TAGS[jaxpr] = any(map(holds_tags, equations_of(jaxpr)))
        if _HOLDS_TAGS[jaxpr]:
            return True
    return False


def tags_in(jaxpr: Any, place: Place | None = None) -> Iterator[tuple[JaxprEqn, Place]]:
    """Every tag at any depth, in program order."""
    for equation in filter(holds_tags, equations_of(jaxpr)):
        here = (place or Place()).at(equation)
        if equation.primitive is sow_p:
            yield equation, here
        for body in inner_jaxprs(equation):
            yield from tags_in(body, here)


def fold(
    closed: Any,
    operands: Sequence[Any],
    visit: Callable[[JaxprEqn, list[Any]], Sequence[Any]],
    constant: Callable[[Any], Any] = lambda value: value,
) -> list[Any]:
    """Passes values of any kind through a jaxpr, with `visit` in the place of each equation."""
    jaxpr, constants = compat.opened(closed)
    values = dict(zip(jaxpr.constvars, map(constant, constants), strict=True))
    values.update(zip(jaxpr.invars, operands, strict=True))
    read = lambda atom: constant(atom.val) if isinstance(atom, Literal) else values[atom]
    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, visit(equation, list(map(read, equation.invars))), strict=True))
    return list(map(read, jaxpr.outvars))
