"""`unzip`: splits a function that makes its own variables into the part that makes them and the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from ppl._src.ir import compat
from ppl._src.ir.arguments import as_arguments
from ppl._src.ir.caching import derived_once, on_tracers
from ppl._src.ir.program import bind, trace
from ppl._src.ir.source import location_of
from ppl._src.ir.stage import require_callable
from ppl._src.model.control import rebind
from ppl._src.model.flow import Sources, flow, is_draw, union
from ppl._src.model.harvest import Traced
from ppl._src.model.names import by_path, error_at, listing, nested, spelled
from ppl._src.model.nesting import Nesting, Path, Place, bodies_of, fold, holds_tags
from ppl._src.model.survey import Action, Choice, survey
from ppl._src.model.tagging import sow, sow_p

Function = Callable[..., Any]

VARIABLE = "variable"
_KEY = "key"
_TRACED = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.inexact, float, complex)


def variable(value: Any, *, name: str, key: Any = None, mode: str = "strict") -> Any:
    """Short for `sow(value, tag="variable", ...)`."""
    return sow(value, tag=VARIABLE, name=name, mode=mode, key=key)


def unzip(f: Function, *, tag: Hashable, key_args: int | Sequence[int] | None = 0) -> Function:
    """Returns a function from example arguments of `f` to the pair `(init, apply)`.

    `init(*keys)` gives the dictionary of values that `f` sows under `tag`. `apply(variables, *others)` gives
    the output of `f` for these values, with nothing left of the work that made them. It accepts any shapes
    that `f` does. Keyword arguments given with the examples are its defaults.

    Args:
      f: the function to split.
      tag: the tag of its variables; "variable" for those of `ppl.variable`.
      key_args: the positions of the arguments that variables are made from.

    Raises:
      ValueError: if a variable depends on another argument, or the output on a key except through variables.
    """
    require_callable(f, "unzip")
    positions = [] if key_args is None else [key_args] if isinstance(key_args, int) else list(key_args)
    only = lambda action: lambda label, path: action if label.tag == tag else Action.KEEP

    def unzipped(*args: Any, **defaults: Any) -> tuple[Function, Function]:
        if len(set(positions) & set(range(len(args)))) < len(positions):
            raise ValueError(
                f"Expected key_args to be positions among {len(args)} arguments, got {key_args}."
            )
        args, defaults = as_arguments((args, defaults))
        keys = _types([args[i] for i in positions])
        others = _types([value for i, value in enumerate(args) if i not in positions])

        def call(keys: Sequence[Any], others: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            merged = list(others)
            for position, key in sorted(zip(positions, keys), key=lambda pair: pair[0]):
                merged.insert(position, key)
            return f(*merged, **kwargs)

        numbers = [i for i in range(len(args)) if i not in positions]
        _require_separable(call, keys, dict(zip(numbers, others)), _types(defaults), tag, only(Action.REAP))

        @derived_once(lambda *given: on_tracers(call, given, others, _types(defaults)))
        def init(*given: Any) -> dict[str, Any]:
            if len(given) != len(keys):
                raise TypeError(f"Expected {len(keys)} key argument(s) for `init`, but got {len(given)}.")

            def variables(rest: Any) -> Any:
                return nested(Traced.of(lambda: call(given, *rest)).run(only(Action.REAP), {})[1])

            return _without(variables, (others, _types(defaults)), keep_tags=False)

        @derived_once(lambda _, given, kwargs: on_tracers(call, keys, given, kwargs))
        def apply(variables: Any, given: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            def output(keys: Any) -> Any:
                traced = Traced.of(lambda: call(keys, given, kwargs))
                return traced.run(only(Action.PLANT), _every_variable(variables, traced.paths(tag)))[0]

            return _without(output, keys, keep_tags=True)

        return init, lambda variables, /, *given, **kwargs: apply(
            variables, as_arguments(given), defaults | as_arguments(kwargs)
        )

    return unzipped


def _types(tree: Any) -> Any:
    """Arrays and floats become their types. Sizes, switches and other objects stay."""

    def type_of(leaf: Any) -> Any:
        if not isinstance(leaf, _TRACED) or isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        return jax.typeof(leaf)

    return jax.tree.map(type_of, tree)


def _is_type(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct | jax.core.ShapedArray)


def _traced_on(function: Function, types: Any) -> Traced:
    """The jaxpr's inputs are those leaves of `types` that are types."""
    leaves, structure = jax.tree.flatten(types)

    def flat(*arrays: Any) -> Any:
        rest = iter(arrays)
        return function(jax.tree.unflatten(structure, [next(rest) if _is_type(x) else x for x in leaves]))

    return Traced.of(flat, *filter(_is_type, leaves))


def _every_variable(variables: Any, paths: list[Path]) -> dict[Path, Any]:
    values = by_path(variables, paths, "variable")
    if missing := [path for path in paths if path not in values]:
        raise ValueError(f"Expected a value for every variable, but got none for {listing(missing)}.")
    return values


def _require_separable(
    call: Function, keys: Any, others: dict[int, Any], kwargs: dict[str, Any], tag: Hashable, choose: Choice
) -> None:
    """Refuses a function that cannot be split into `init` and `apply`.

    A source is `_KEY`, an equation that drew from it, or the words for another argument.
    """
    types = (keys, list(others.values()), kwargs)
    words = ([_KEY] * len(keys), [f"argument {i}" for i in others], {k: f"argument {k!r}" for k in kwargs})
    each = jax.tree.map(lambda word, part: [word for x in jax.tree.leaves(part) if _is_type(x)], words, types)
    jaxpr = _traced_on(lambda parts: call(*parts), types).jaxpr
    survey(jaxpr, choose)
    selectors: dict[Nesting, Sources] = {}

    def follow(nesting: Nesting, place: Place, inputs: list[Sources]) -> Sources | None:
        equation = nesting[-1]
        if equation.primitive.name == "cond":
            selectors[nesting] = inputs[0]
        if equation.primitive is not sow_p or equation.params["label"].tag != tag:
            return union(inputs) | {equation} if is_draw(equation) and _KEY in union(inputs) else None
        subject = f"The variable {spelled(place.path_of(equation))!r}"
        if any(outer.primitive.name == "while" for outer in nesting):
            message = f"{subject} is made inside a `while_loop`, which may not run at all."
            raise error_at(message, location_of(equation), remedy="Make it before the loop.")
        sources = union([*inputs, *(selectors.get(nesting[:n], set()) for n in range(len(nesting)))])
        if culprits := sorted(source for source in sources if isinstance(source, str) and source != _KEY):
            raise error_at(
                f"{subject} depends on {culprits[0]}, which is not a key argument.",
                location_of(equation),
                remedy="Make it from keys, constants and shapes alone, or list the argument in `key_args`.",
            )
        return set()

    sources = union(flow(jaxpr, [{word} for word in jax.tree.leaves(each)], follow))
    if _KEY in sources:
        places = {location_of(source) for source in sources if isinstance(source, JaxprEqn)}
        raise error_at(
            "The output depends on a key argument other than through variables, but `apply` takes no key.",
            *sorted(places, key=str)[:3],
            remedy="Tag the value as a variable, or draw it from another key argument, outside `key_args`.",
        )


def _without(function: Function, types: Any, keep_tags: bool) -> Any:
    """Runs only what the result of `function(types)` needs, which is known not to include its argument.

    JAX's own pruning would also drop unused tags, and edit the library calls that tracing must recognise.
    So it is kept for the calls and loops that read the argument.
    """
    traced = _traced_on(function, types)
    jaxpr, _ = compat.opened(traced.jaxpr)
    variables = lambda atoms: {atom for atom in atoms if not isinstance(atom, Literal)}
    absent = set(jaxpr.invars)
    reading = set()
    for equation in jaxpr.eqns:
        if not absent.isdisjoint(variables(equation.invars)):
            reading.add(equation)
            absent.update(_outputs_that_read(equation, absent))

    needed, steps = variables(jaxpr.outvars), {}
    for equation in reversed(jaxpr.eqns):
        used = [var in needed for var in equation.outvars]
        is_noticed = keep_tags and (equation.effects or holds_tags(equation))
        if equation in reading and bodies_of(equation) and any(used):
            steps[equation], inputs = _cut_down(equation, used)
            needed |= variables(atom for atom, is_read in zip(equation.invars, inputs) if is_read)
        elif any(used) or (is_noticed and equation not in reading):
            steps[equation] = functools.partial(rebind, equation)
            needed |= variables(equation.invars)

    # A `while_loop` that JAX cannot prune may still take the argument, and ignore it.
    blanks = [jnp.zeros(var.aval.shape, var.aval.dtype) if var in needed else None for var in jaxpr.invars]
    visit = lambda equation, xs: steps[equation](xs) if equation in steps else [None] * len(equation.outvars)
    return traced.out_tree.unflatten(fold(traced.jaxpr, blanks, visit))


def _outputs_that_read(equation: JaxprEqn, absent: set[Any]) -> list[Any]:
    if not bodies_of(equation):
        return list(equation.outvars)
    inputs = [{_KEY} if not isinstance(x, Literal) and x in absent else set() for x in equation.invars]
    outputs = flow(_alone(equation), inputs, lambda *_: None)
    return [var for var, sources in zip(equation.outvars, outputs) if sources]


def _alone(equation: JaxprEqn) -> Any:
    return trace(lambda *operands: bind(equation, operands), *(atom.aval for atom in equation.invars))[0]


def _cut_down(equation: JaxprEqn, used: Sequence[bool]) -> tuple[Function, Sequence[bool]]:
    """A step that computes only the used outputs of an equation, and which operands it reads."""
    pruned, inputs = compat.without_dead_code(_alone(equation), used)

    def step(operands: Sequence[Any]) -> list[Any]:
        results = iter(fold(pruned, [x for x, is_read in zip(operands, inputs) if is_read], rebind))
        return [next(results) if is_used else None for is_used in used]

    return step, inputs
