"""`graph`: a model's sites, what each depends on, and the plates around them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from ppl._src.errors import NoDensityError, Refusal, refusing_with
from ppl._src.ir.arguments import as_arguments
from ppl._src.ir.compat import varying_axes
from ppl._src.ir.source import location_of_definition
from ppl._src.ir.stage import require_callable
from ppl._src.model.control import manual_axes
from ppl._src.model.names import spelled
from ppl._src.model.nesting import Place
from ppl._src.model.picture import Box, ModelGraph, Vertex
from ppl._src.model.sites import UnboundPlate
from ppl._src.model.structure import Randomness, Structure
from ppl._src.model.survey import Slot
from ppl._src.model.tagging import FACTOR


def graph(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> ModelGraph:
    """The dependency graph of the model `f(key, *args, **kwargs)`, which is traced but not run.

    The result is a string of DOT, and shows as a picture in a notebook. Its `nodes` map each name to
    "random", "deterministic" or "factor", its `edges` are pairs `(parent, child)`, and its `plates` map each
    name to the labels of the plates, `vmap`s and `scan`s around it.
    """
    require_callable(f, "graph")
    args, kwargs = as_arguments((args, kwargs))
    found: list[ModelGraph] = []
    axes: list[tuple[str, int]] = []

    def look() -> None:
        found.append(_described(Structure(lambda key: f(key, *args, **kwargs))))

    with refusing_with(NoDensityError, location_of_definition(f)):
        while not found:
            try:
                jax.make_jaxpr(look, axis_env=axes)()
            except UnboundPlate as unbound:  # the caller will bind it; its size does not show
                axes.append((str(unbound.name), 1))
    return found[0]


def _described(structure: Structure) -> ModelGraph:
    random = set(structure.maybe_random)
    with contextlib.suppress(Refusal):  # a model with no density still has a graph
        random = set(structure.random())
    vertices: dict[str, Vertex] = {}
    edges: dict[tuple[str, str], None] = {}
    order = {slot: number for number, slot in enumerate(structure.sowings)}
    for slot, sown in structure.sowings.items():
        name = spelled(slot.path)
        kind = "factor" if sown.label.tag == FACTOR else "random" if slot in random else "deterministic"
        if name not in vertices or kind == "random":
            vertices[name] = Vertex(kind, tuple(_boxes(structure, slot)))
        sources = structure.nodes[slot].sources
        parents = {source for source in sources if isinstance(source, Slot)}
        for draw in (source for source in sources if isinstance(source, Randomness)):
            readers = structure.revealers.get(draw, [])
            parents.update(r for r in readers[:1] if order[r] < order[slot] and slot not in random)
        for parent in sorted(parents, key=order.__getitem__):
            if parent.path != slot.path or order[parent] >= order[slot]:
                edges[spelled(parent.path), name] = None
    return ModelGraph(vertices, list(edges))


def _boxes(structure: Structure, slot: Slot) -> Iterator[Box]:
    """What repeats a site, outermost first."""
    node, sown = structure.nodes[slot], structure.sowings[slot]
    outer = sorted(structure.plates_of(slot))
    yield from (Box(name, name) for name in outer)
    depths, place = list(sown.depths), Place()
    for length, equation in enumerate(node.nesting, 1):
        place = place.at(equation)
        while depths and (depths[0] < place.vmaps or length == len(node.nesting)):
            name, size = sown.tag.params["vmaps"][depths.pop(0)]
            yield Box(f"{name or 'vmap'}: {size}", name)
        if equation.primitive.name == "scan":
            yield Box(f"scan: {equation.params['length']}", tuple(map(id, node.nesting[:length])))
        elif equation.primitive.name == "shard_map":
            for name in filter(varying_axes([sown.tag.invars[0].aval]).__contains__, manual_axes(equation)):
                yield Box(f"{name}: {equation.params['mesh'].shape[name]}", name)
