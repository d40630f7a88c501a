"""Transforms from one sampling program to another, by the names of its sites."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ppl._src.ir.stage import require_callable
from ppl._src.model.harvest import Traced, call_and_reap, defined_at, reap
from ppl._src.model.names import as_names, by_path, nested, paths_named, spelled
from ppl._src.model.nesting import Path
from ppl._src.model.survey import Action
from ppl._src.model.tagging import FACTOR, SITE, TagInfo

Function = Callable[..., Any]
Names = str | Iterable[str]


def joint_sample(f: Function) -> Function:
    """Returns the program that gives the dictionary of `f`'s sites in place of its output."""
    require_callable(f, "joint_sample")
    return defined_at(f, reap(f, tag=SITE))


def trace(f: Function) -> Function:
    """Returns the program that gives `(output, sites)`."""
    require_callable(f, "trace")
    return defined_at(f, call_and_reap(f, tag=SITE))


def _run(traced: Traced, values: Mapping[str, Any], wanted: Sequence[Path] = ()) -> tuple[Any, Any]:
    planted, reaped = by_path(values, traced.paths(SITE)), set(wanted)

    def choose(label: TagInfo, path: Path) -> Action:
        if label.tag != SITE:
            return Action.KEEP
        return Action.PLANT if path in planted else Action.REAP if path in reaped else Action.KEEP

    output, found = traced.run(choose, planted)
    return output, planted | found


def intervene(f: Function, /, **values: Any) -> Function:
    """Returns `f` with the named sites fixed at these values. They are no longer sites, nor scored.

    A site in a scope is given as `scope={"name": value}`, or under the keyword `"scope/name"`.
    """
    require_callable(f, "intervene")
    return defined_at(f, lambda *args, **kwargs: _run(Traced.of(lambda: f(*args, **kwargs)), values)[0])


def _split_off(names: Sequence[str], args: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    count = len(args) - len(names)
    if count < 1 and names:
        raise TypeError(
            f"Expected a key, the model's arguments and then values for {list(names)}, "
            f"but got {len(args)} positional arguments in all."
        )
    return args[:count], dict(zip(names, args[count:]))


def _distinct(names: Names) -> list[str]:
    listed = as_names(names)
    if len(set(listed)) < len(listed):
        raise ValueError(f"Expected each name once, but got {listed}.")
    return listed


def conditional(f: Function, names: Names) -> Function:
    """Returns `f` taking the named sites' values as its last positional arguments, as by `intervene`."""
    require_callable(f, "conditional")
    inputs = _distinct(names)

    def conditioned(*args: Any, **kwargs: Any) -> Any:
        own, values = _split_off(inputs, args)
        return intervene(f, **values)(*own, **kwargs)

    return conditioned


def graph_replace(f: Function, input_names: Names, output_names: Names) -> Function:
    """Returns the program from some sites of `f` to others.

    The inputs' values are its last positional arguments. It returns a list of the outputs, or one bare if
    `output_names` is a string. The remaining sites stay sites.
    """
    require_callable(f, "graph_replace")
    inputs, outputs = _distinct(input_names), as_names(output_names)

    def replaced(*args: Any, **kwargs: Any) -> Any:
        own, values = _split_off(inputs, args)
        traced = Traced.of(lambda: f(*own, **kwargs))
        paths = traced.paths(SITE)
        found = _run(traced, values, paths_named(outputs, paths))[1]
        results = []
        for name in outputs:
            members = paths_named([name], paths)
            depth = next(n for n in range(len(members[0])) if spelled(members[0][: n + 1]) == name)
            results.append(nested({path[depth:]: found[path] for path in members})[members[0][depth]])
        return results[0] if isinstance(output_names, str) else results

    return replaced


def block(f: Function, names: Names) -> Function:
    """Returns `f` with the named sites, factors and scopes hidden from every transform. It draws the same."""
    require_callable(f, "block")
    listed = as_names(names)

    def blocked(*args: Any, **kwargs: Any) -> Any:
        traced = Traced.of(lambda: f(*args, **kwargs))
        hidden = set(paths_named(listed, traced.paths(SITE, FACTOR)))
        is_hidden = lambda label, path: label.tag in (SITE, FACTOR) and path in hidden
        return traced.run(lambda label, path: Action.ERASE if is_hidden(label, path) else Action.KEEP, {})[0]

    return defined_at(f, blocked)
