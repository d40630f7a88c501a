"""Inverses that the user supplies for a function."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ppl._src.errors import Location, NonInvertibleError, Refusal
from ppl._src.inversion import jacobian
from ppl._src.inversion.api import forward_and_fldj, inverse_and_ildj
from ppl._src.inversion.terms import spread
from ppl._src.ir.markers import Hoisted, Mark, custom_inverse_p, hoist
from ppl._src.ir.source import location_of_definition
from ppl._src.ir.stage import program_of, require_callable

Function = Callable[..., Any]
Solved = dict[int, tuple[Any, Any, Any]]  # operand number -> (value, ILDJ for each element, flags or None)

_ORDINARY = 0.5  # an input that most functions accept

# Two functions may name each other as inverses; tracing a rule must not trace the other's in turn.
_tracing_a_rule = contextvars.ContextVar("tracing_a_rule", default=False)


class custom_inverse:
    """Wraps a function so that inversion uses a rule of yours, and does not look inside.

    Calling it is the same as calling the function. Your rule is trusted: it also vouches that the
    function is one-to-one on its inputs. An inverse that is not finite marks an output outside the range.
    """

    def __init__(self, f: Function) -> None:
        require_callable(f, "custom_inverse")
        functools.update_wrapper(self, f, updated=())
        self._f = f
        self._name = getattr(f, "__name__", type(f).__name__)
        self._marked: Function | None = None

    def def_inverse_unary(self, f_inv: Function | None = None, f_ildj: Function | None = None) -> None:
        """Sets the inverse in the first argument and its log-Jacobian; whichever is left out is derived.

        Both are called as `f` is, with the output in place of that argument. `f_ildj` returns a term for
        each element, for each index of some leading axes, or one total.
        """
        if f_inv is None and f_ildj is None:
            raise TypeError("def_inverse_unary expects f_inv, f_ildj or both, but got neither.")
        for rule in (f_inv, f_ildj):
            if rule is not None:
                require_callable(rule, "custom_inverse.def_inverse_unary")

        location = location_of_definition(f_ildj or f_inv or self._f)

        def marked(x: Any, *args: Any, **kwargs: Any) -> Any:
            fix = lambda g: g and (lambda value: g(value, *args, **kwargs))
            return call_unary(self._name, x, fix(self._f), fix(f_inv), fix(f_ildj), location=location)

        self._marked = marked

    def def_inverse_and_ildj(self, rule: Function) -> None:
        """Sets `rule(invals, outvals, out_ildjs, **kwargs) -> (invals, in_ildjs)` for several arguments.

        `invals` is the tuple of arguments, with None for each unknown array. `out_ildjs` holds a term for
        each output element; add your own to them, element by element. Return None for what cannot be
        recovered yet, or raise `NonInvertibleError`.
        """
        require_callable(rule, "custom_inverse.def_inverse_and_ildj")
        self._marked = lambda *args, **kwargs: _call_general(self._name, self._f, rule, args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._marked or self._f)(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)


def _needs_mark(operands: Any) -> bool:
    return not _tracing_a_rule.get() and any(
        isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(operands)
    )


def _bind(
    name: str,
    forward: Hoisted,
    meaning: Function,
    captured: Sequence[Any],
    arrays: Sequence[Any],
    sources: Any = None,
) -> Any:
    """`captured` starts with what `forward` closed over, and goes on with what the rule did."""

    def run(*operands: Any) -> list[Any]:
        return jax.tree.leaves(forward(*operands[: forward.num_captured], *operands[len(captured) :]))

    outputs = custom_inverse_p.bind(*captured, *arrays, mark=Mark(name, run, meaning, sources), in_axes=())
    return forward.out_tree.unflatten(outputs)


def call_unary(
    name: str,
    x: Any,
    f: Function,
    f_inv: Function | None,
    f_ildj: Function | None,
    f_fldj: Function | None = None,
    location: Location | None = None,
) -> Any:
    """`f(x)`, marked with its inverse. All are traced now, while tracers that they close over live."""
    if not _needs_mark(x):
        return f(x)
    # An inverse that is to be derived needs the marks inside `f`. Autodiff must not meet them.
    marked = None if f_inv else hoist(f, x)
    token = _tracing_a_rule.set(True)
    try:
        y = jax.eval_shape(lambda value: f(value), x)
        f_ildj = f_ildj and _per_element_if_ambiguous(f_ildj, f, x, y)
        rules = [hoist(g, at) if g else None for g, at in ((f_inv, y), (f_ildj, y), (f_fldj, x))]
        traced = [marked or hoist(f, x), *rules]
    finally:
        _tracing_a_rule.reset(token)
    captured = [value for pair in traced if pair for value in pair[1]]
    leaves, structure = jax.tree.flatten(x)
    rule = _UnaryRule(
        [pair[0] if pair else None for pair in traced], structure, list(map(jax.typeof, leaves)), location
    )
    assert traced[0]
    return _bind(name, traced[0][0], rule, captured, leaves, rule.functions)


def _per_element_if_ambiguous(f_ildj: Function, f: Function, x: Any, y: Any) -> Function:
    """For an elementwise `f`, a constant such as `-log(2)` could be the total or each element's term.

    If the function's own slope bears out either reading, it is used. If not, the constant is each element's.
    """
    if not isinstance(y, jax.ShapeDtypeStruct) or y.size < 2:
        return f_ildj
    rule = program_of(lambda v: jnp.asarray(f_ildj(v)), y)[0]
    if rule.outputs[0].aval.shape or rule.outputs[0] in rule.descendants(rule.inputs):
        return f_ildj
    try:
        if not jacobian.is_elementwise(jacobian.bare_program(f, x)):
            return f_ildj
    except Refusal:
        return f_ildj

    def per_element(value: Any) -> Any:
        stated = f_ildj(value)
        ordinary = jax.tree.map(lambda leaf: jnp.full(leaf.shape, _ORDINARY, leaf.dtype), x)
        mean = -jnp.mean(jacobian.log_abs_determinant(f, ordinary))
        agrees = jnp.isclose(stated, mean, 1e-3, 1e-6) | jnp.isclose(stated / y.size, mean, 1e-3, 1e-6)
        return jnp.broadcast_to(jnp.where(agrees, mean, stated), y.shape)

    return per_element


def _per_element(ildj: Any, values: Sequence[Any]) -> list[Any]:
    """The user's log-Jacobian as a term for each element of each recovered array."""
    terms = jax.tree.leaves(ildj)
    if len(terms) == 1 and np.ndim(terms[0]) == 0:
        terms = [terms[0] / len(values)] * len(values)
    if len(terms) != len(values) or any(np.shape(t) != x.shape[: np.ndim(t)] for t, x in zip(terms, values)):
        shapes = [[np.shape(array) for array in arrays] for arrays in (values, terms)]
        raise Refusal(
            f"expected a custom ILDJ with the shapes {shapes[0]} or their leading axes, but got {shapes[1]}"
        )
    return [jnp.broadcast_to(spread(term, x.shape), x.shape) for term, x in zip(terms, values)]


def _conforming(values: Sequence[Any], avals: Sequence[Any]) -> list[Any]:
    shapes = [[np.shape(array) for array in arrays] for arrays in (avals, values)]
    if shapes[0] != shapes[1]:
        raise Refusal(f"expected the custom inverse to return the shapes {shapes[0]}, but got {shapes[1]}")
    rounded = (jnp.round(x) if aval.dtype.kind in "iu" else x for x, aval in zip(values, avals))
    return [jnp.asarray(value, aval.dtype) for value, aval in zip(rounded, avals)]


def _undefined(values: Sequence[Any], sources: Sequence[Any]) -> list[Any]:
    """Where an inverse is NaN although what went in was not; or infinite, as at an open end of the range."""
    flags = []
    for value in values:
        excused = [jnp.isnan(s) if np.shape(s) == value.shape else jnp.isnan(s).any() for s in sources]
        flags.append(~jnp.isfinite(value) & ~functools.reduce(jnp.logical_or, excused))
    return flags


def _with_stand_ins(
    outputs: Sequence[Any], ordinary: Sequence[Any], flags: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """Outputs to solve again from, which keeps NaN out of the gradient; and the inputs that this spoils."""
    shapes = {array.shape for array in (*outputs, *flags)}
    unusable = functools.reduce(jnp.logical_or, flags if len(shapes) == 1 else map(jnp.any, flags))
    replaced = [jnp.where(unusable, lax.stop_gradient(o), y) for o, y in zip(ordinary, outputs)]
    return replaced, [jnp.broadcast_to(unusable, flag.shape) for flag in flags]


@dataclasses.dataclass(frozen=True)
class _UnaryRule:
    functions: Sequence[Hoisted | None]  # f, its inverse, the ILDJ and the FLDJ
    structure: Any
    avals: Sequence[Any]
    location: Location | None  # of the user's rule

    def __call__(self, operands: list[Any], outputs: list[Any], exact: list[Any] | None) -> Solved:
        try:
            return self._solve(operands, outputs, exact)
        except Refusal as refusal:
            refusal.locations = refusal.locations or list(filter(None, [self.location]))
            raise

    def _solve(self, operands: list[Any], outputs: list[Any], exact: list[Any] | None) -> Solved:
        first = len(operands) - len(self.avals)
        if any(value is None for value in operands[:first]) or any(v is not None for v in operands[first:]):
            raise Refusal(
                "a unary custom inverse needs its first argument unknown, and everything else known"
            )
        remaining = iter(operands)
        f, f_inv, f_ildj, f_fldj = (
            g and functools.partial(g, *(next(remaining) for _ in range(g.num_captured)))
            for g in self.functions
        )
        assert f and self.functions[0]
        as_x, as_y = self.structure.unflatten, self.functions[0].out_tree.unflatten
        solve = f_inv or (lambda y: inverse_and_ildj(f, as_x(self.avals))(y)[0])
        invert = lambda ys: _conforming(jax.tree.leaves(solve(as_y(ys))), self.avals)

        flags: Sequence[Any] = [None] * len(self.avals)
        if exact is None:
            flags = _undefined(invert(lax.stop_gradient(outputs)), [*outputs, *operands[:first]])
            ordinary = f(as_x([jnp.full(aval.shape, _ORDINARY, aval.dtype) for aval in self.avals]))
            outputs, flags = _with_stand_ins(outputs, jax.tree.leaves(ordinary), flags)
        values = invert(outputs) if exact is None else exact[first:]

        if exact is not None and f_fldj:
            ildj = -f_fldj(as_x(values))
        elif f_ildj:
            ildj = f_ildj(as_y(outputs))
        else:
            ildj = self._derived_ildj(f, solve, as_x(values), as_y(outputs))
        terms = _per_element(ildj, values)
        terms = [term if flag is None else jnp.where(flag, 0, term) for term, flag in zip(terms, flags)]
        return dict(enumerate(zip(values, terms, flags), first))

    @staticmethod
    def _derived_ildj(f: Function, f_inv: Function, x: Any, y: Any) -> Any:
        """From the inverse's steps if they have rules. If not, as for a solver's loop, by autodiff of f."""
        try:
            terms = forward_and_fldj(f_inv, reduce_fldj=False)(y)[1]
        except NonInvertibleError:
            return -jacobian.log_abs_determinant(f, x)
        aligned = list(map(np.shape, jax.tree.leaves(x))) == list(map(np.shape, jax.tree.leaves(y)))
        return terms if aligned else sum(map(jnp.sum, jax.tree.leaves(terms)))


def _ask(name: str, rule: Function, inputs: Any, outputs: Any, ildjs: Any, keywords: dict[str, Any]) -> Any:
    try:
        return rule(inputs, outputs, ildjs, **keywords)
    except NonInvertibleError as error:
        raise Refusal(f"the custom rule of `{name}` declined: {error}") from None
    except jax.errors.UnexpectedTracerError:
        reason = f"the custom rule of `{name}` closes over a traced value"
        raise Refusal(reason, remedy="Pass that value to the function as an argument.") from None


def _call_general(
    name: str, f: Function, rule: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if not _needs_mark(args):
        return f(*args, **kwargs)
    structure: Any
    leaves, structure = jax.tree.flatten((args, kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]
    fixed = [None if i in places else leaf for i, leaf in enumerate(leaves)]
    arrays = [leaves[i] for i in places]
    avals = list(map(jax.typeof, arrays))

    def with_arrays(values: Sequence[Any]) -> Any:
        at = dict(zip(places, values))
        return structure.unflatten([at.get(i, leaf) for i, leaf in enumerate(fixed)])

    def run(*values: Any) -> Any:
        positional, keywords = with_arrays(values)
        return f(*positional, **keywords)

    forward, captured = hoist(run, *arrays)
    first = len(captured)

    def meaning(operands: list[Any], outputs: list[Any], exact: list[Any] | None) -> Solved:
        known = operands[first:]
        zeros = [jnp.zeros(y.shape, jnp.result_type(y, float)) for y in outputs]

        def solve(values: list[Any], outputs: list[Any]) -> dict[int, tuple[Any, Any]]:
            positional, keywords = with_arrays(values)
            as_outputs = forward.out_tree.unflatten
            invals, ildjs = _ask(name, rule, positional, as_outputs(outputs), as_outputs(zeros), keywords)
            spine = structure.children()[0]
            invals, ildjs = spine.flatten_up_to(tuple(invals)), spine.flatten_up_to(tuple(ildjs))
            found = {}
            for number, place in enumerate(places):
                if known[number] is None and place < len(invals) and invals[place] is not None:
                    arrays = _conforming([invals[place]], [avals[number]])
                    found[number] = arrays[0], _per_element(ildjs[place], arrays)[0]
            return found

        trial = solve(*lax.stop_gradient((known, outputs)))
        sources = [*outputs, *(value for value in known if value is not None)]
        flags = _undefined([value for value, _ in trial.values()], sources)
        if not flags:
            return {}
        ordinary = [jnp.full(a.shape, _ORDINARY, a.dtype) if v is None else v for v, a in zip(known, avals)]
        stand_ins = jax.tree.leaves(forward(*operands[:first], *ordinary))
        outputs, flags = _with_stand_ins(outputs, stand_ins, flags)
        pairs = zip(solve(known, outputs).items(), flags)
        return {first + n: (value, jnp.where(flag, 0, term), flag) for (n, (value, term)), flag in pairs}

    return _bind(name, forward, meaning, captured, arrays)
