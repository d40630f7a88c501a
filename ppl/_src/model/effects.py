"""Effect handlers: running a function with chosen primitives replaced, and a state threaded through them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive

from ppl._src.ir import compat
from ppl._src.ir.program import attributed_to
from ppl._src.ir.source import location_of
from ppl._src.ir.stage import require_callable
from ppl._src.model.control import Channel, Passage, Results, rebind, through
from ppl._src.model.harvest import Traced
from ppl._src.model.names import error_at
from ppl._src.model.nesting import Nesting, bodies_of, equations_of, fold

Function = Callable[..., Any]


def handled(traced: Traced, state: Any, handler_for: Callable[[Nesting], Function | None]) -> tuple[Any, Any]:
    """The function's output and the last state. A handler is chosen for each equation, at any depth."""

    def holds_handled(nesting: Nesting) -> bool:
        inner = ((*nesting, equation) for body in bodies_of(nesting[-1]) for equation in equations_of(body))
        return any(handler_for(deeper) or holds_handled(deeper) for deeper in inner)

    def run(jaxpr: Any, operands: Sequence[Any], state: Any, above: Nesting) -> tuple[list[Any], Any]:
        def visit(equation: JaxprEqn, values: list[Any]) -> list[Any]:
            nonlocal state
            nesting = (*above, equation)
            if handler := handler_for(nesting):
                with attributed_to(equation):
                    outputs, state = _checked(equation, handler(state, *values, **equation.params))
                return outputs
            if not holds_handled(nesting):
                return rebind(equation, values)

            def step(number: int, inputs: Sequence[Any], carried: Channel, _: Channel) -> Results:
                results, after = run(bodies_of(equation)[number], inputs, carried["state"], nesting)
                return results, {"state": after}, {}

            outputs, carried, _ = through(equation, values, Passage(step, {"state": state}))
            state = carried["state"]
            return outputs

        return fold(jaxpr, operands, visit), state

    outputs, state = run(traced.jaxpr, [], state, ())
    return traced.out_tree.unflatten(map(jnp.asarray, outputs)), state


def _checked(equation: JaxprEqn, result: Any) -> tuple[list[Any], Any]:
    """The rest of the program was traced for the primitive's own output types."""
    subject = f"The handler of `{equation.primitive.name}` must return"
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(f"{subject} (output, state), but returned {result!r:.80}.")
    outputs = [jnp.asarray(x) for x in (result[0] if equation.primitive.multiple_results else result[:1])]
    avals = [var.aval for var in equation.outvars]
    fits = lambda x, aval: (
        x.shape == aval.shape
        and (
            x.dtype == aval.dtype
            or (jax.typeof(x).weak_type and jnp.result_type(x, aval.dtype) == aval.dtype)
        )
    )
    if len(outputs) != len(avals) or not all(map(fits, outputs, avals)):
        types = lambda arrays: ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)
        raise error_at(f"{subject} {types(avals)}, but returned {types(outputs)}.", location_of(equation))
    exact = [x if x.dtype == aval.dtype else x.astype(aval.dtype) for x, aval in zip(outputs, avals)]
    return list(map(compat.vary_like, exact, avals)), result[1]


def make_effect_handler(handlers: Mapping[Primitive, Function]) -> Callable[[Function], Function]:
    """Returns a transform that takes `f` to `(state, *args, **kwargs) -> (output, state)`.

    `handlers` maps primitives to functions `(state, *operands, **params) -> (output, state)`, which run in
    their place, in program order, inside calls and control flow too. A loop carries the state, so there it
    must be a pytree of arrays whose types do not change.
    """
    if not isinstance(handlers, Mapping) or not all(isinstance(key, Primitive) for key in handlers):
        raise TypeError(
            "ppl.make_effect_handler expects a dictionary from primitives, such as `jax.lax.exp_p`, "
            f"to functions, but got {handlers!r:.80}"
        )
    for handler in handlers.values():
        require_callable(handler, "make_effect_handler")

    def transform(f: Function) -> Function:
        require_callable(f, "make_effect_handler(...)")

        def transformed(state: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
            traced = Traced.of(lambda: f(*args, **kwargs))
            return handled(traced, state, lambda nesting: handlers.get(nesting[-1].primitive))

        return transformed

    return transform
