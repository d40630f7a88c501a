"""The library functions that staging keeps whole, and which of them an equation may belong to."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import nn
from jax.extend.core import JaxprEqn
from jax.scipy import special

from ppl._src.ir.integrals import expn
from ppl._src.ir.markers import LibraryPrimitive
from ppl._src.ir.primitives import body_of, register_as_elementwise
from ppl._src.ir.source import JAX_FOLDER, definition_of

Shape = tuple[int, ...]
Options = dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class LibraryFunction:
    """A function that is called as `function(*arrays, **options)`; a sampler's first array is its key.

    `options` lists the static arguments that could have given an output's shape and dtype from operands
    of given shapes. A sampler has a `law` for each such choice; an elementwise function has a `primitive`.
    """

    name: str
    function: Callable[..., Any]
    arity: int  # not counting a key
    options: Callable[[Shape, Any, Sequence[Shape]], Iterable[Options]] = lambda *_: [{}]
    law: Callable[[Options], Any] | None = None
    primitive: LibraryPrimitive | None = None
    narrows: bool = False  # it casts its parameters to float32 before any equation shows them
    defaults: tuple[float, ...] = ()  # the primitive's last operands, where the call leaves them out
    opened: Callable[..., Any] | None = (
        None  # for a sampler with no law: the same steps, and what it promises
    )


# By the name of the Python function, each with the prefix that its file must have.
_REGISTRY: dict[str, list[tuple[str, LibraryFunction]]] = {}

# Every function of interest leaves one of these in a trace, so no other equation's stack is searched.
_TELLTALES = {"jit", "custom_jvp_call", "while", "scan", "erfc", "bessel_i1e", "random_bits"}


def register_sampler(defined_as: Callable[..., Any], entry: LibraryFunction) -> None:
    code = inspect.unwrap(defined_as).__code__
    _REGISTRY.setdefault(code.co_name, []).append((code.co_filename, entry))


def _named(name: str, file: str) -> list[LibraryFunction]:
    return [entry for prefix, entry in _REGISTRY.get(name, ()) if file.startswith(prefix)]


def on_stack(equation: JaxprEqn) -> list[LibraryFunction]:
    """The registered functions that were running when the equation was traced, outermost first."""
    stack = equation.source_info.traceback
    codes: Iterable[Any] = reversed(stack.raw_frames()[0]) if stack else ()
    return [e for code in codes if code.co_name in _REGISTRY for e in _named(code.co_name, code.co_filename)]


def nominees(equation: JaxprEqn) -> list[LibraryFunction]:
    """The functions that an equation may be part of. Names only nominate: `recognition` decides."""
    if equation.primitive.name not in _TELLTALES:
        return []
    found = on_stack(equation)
    if (body := body_of(equation)) is not None:
        name, file = definition_of(body)
        found += _named(name.lstrip("_"), file)
    return list(dict.fromkeys(found))


FUNCTION_NAMES: set[str] = set()


def _register_elementwise(module: Any, arity: int, names: str) -> None:
    for name in names.split():
        if function := getattr(module, name, None):  # some exist only in newer versions of JAX
            primitive = LibraryPrimitive(name, expn if name == "expn" else function)
            entry = LibraryFunction(name, function, arity, primitive=primitive)
            _REGISTRY.setdefault(name, []).append((JAX_FOLDER, entry))
            register_as_elementwise(name)
            FUNCTION_NAMES.add(name)
            if getattr(function, "nondiff_argnums", None):  # this operand shows only once the rule is opened
                _REGISTRY[name].append((JAX_FOLDER, dataclasses.replace(entry, function=function.fun)))
            default = list(inspect.signature(function).parameters.values())[arity - 1].default
            if isinstance(default, int | float):
                shorter = dataclasses.replace(entry, arity=arity - 1, defaults=(float(default),))
                _REGISTRY[name].append((JAX_FOLDER, shorter))


_register_elementwise(jnp, 2, "logaddexp logaddexp2 hypot")
_register_elementwise(nn, 1, "soft_sign log1mexp")
_register_elementwise(nn, 2, "leaky_relu elu celu squareplus")
_register_elementwise(special, 1, "logit ndtr ndtri log_ndtr ndtri_exp erfcinv erfcx i1 spence")
_register_elementwise(special, 2, "boxcox boxcox1p expn gammaincinv gammainccinv xlogy xlog1py")


def _register_lookup(function: Callable[..., Any], arity: int, **options: Any) -> None:
    entry = LibraryFunction(function.__name__, functools.partial(function, **options), arity)
    _REGISTRY.setdefault(entry.name, []).append((JAX_FOLDER, entry))


_register_lookup(jnp.interp, 3)
_register_lookup(jnp.interp, 5)  # with `left` and `right`
for _side, _method in itertools.product(("left", "right"), ("scan", "compare_all")):
    _register_lookup(jnp.searchsorted, 2, side=_side, method=_method)
