"""Which line of the user's code an equation came from."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from ppl._src.errors import Location
from ppl._src.ir.compat import opened

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_OBJECT_LIBRARIES = [f"{os.sep}{name}{os.sep}" for name in ("tensorflow_probability", "numpyro", "distrax")]
_OUR_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_LOOPS_FILE = os.path.join(os.path.dirname(__file__), "loops.py")


@functools.cache
def _foreignness(file: str) -> int:
    """0 for the user's own files, 1 for installed packages, 2 for JAX, ppl and Python itself."""
    if file.startswith((JAX_FOLDER, _OUR_FOLDER, "<frozen")):
        return 2
    if "site-packages" in file or "dist-packages" in file:
        return 1
    return 2 if file.startswith(sysconfig.get_path("stdlib") + os.sep) else 0


def _users(innermost_first: Iterable[Location]) -> Location | None:
    best = min(innermost_first, key=lambda location: _foreignness(location.file), default=None)
    return best if best and _foreignness(best.file) < 2 else None


def frames(equation: JaxprEqn) -> list[Location]:
    """The Python stack at the time that the equation was traced, innermost call first."""
    stack = equation.source_info.traceback
    return [Location(f.file_name, f.line_num, f.function_name) for f in stack.frames] if stack else []


def location_of(equation: JaxprEqn) -> Location | None:
    location = _users(frames(equation))
    return location and dataclasses.replace(location, calls_sample=is_inside_an_object(equation))


def is_inside_an_object(equation: JaxprEqn) -> bool:
    files = [frame.file for frame in frames(equation) if "sample" in frame.function]
    return any(library in file for file in files for library in _OBJECT_LIBRARIES)


def location_of_error(error: BaseException) -> Location | None:
    stack = reversed(traceback.extract_tb(error.__traceback__))
    return _users(Location(frame.filename, frame.lineno or 0, frame.name) for frame in stack)


def location_of_caller() -> Location | None:
    stack = reversed(traceback.extract_stack())
    return _users(Location(frame.filename, frame.lineno or 0, frame.name) for frame in stack)


def location_of_definition(function: Callable[..., Any]) -> Location | None:
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return _users([Location(code.co_filename, code.co_firstlineno, code.co_name)]) if code else None


def definition_of(jaxpr: Any) -> tuple[str, str]:
    """The name and file of the Python function that a jaxpr was traced from."""
    name, _, place = (opened(jaxpr)[0].debug_info.func_src_info or "").partition(" at ")
    return name, place.rpartition(":")[0]


def is_users_file(file: str) -> bool:
    return bool(file) and _foreignness(file) == 0


def is_ours(jaxpr: Any) -> bool:
    return definition_of(jaxpr)[1].startswith(_OUR_FOLDER)


def is_users(jaxpr: Any) -> bool:
    """Whether a jaxpr's equations know their own lines. A loop that `ir.loops` rebuilt kept the user's."""
    file = definition_of(jaxpr)[1]
    return is_users_file(file) or file == _LOOPS_FILE
