"""A model's graph as DOT text, and as an SVG picture that needs no Graphviz."""

from __future__ import annotations

import collections
import html
import json
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

Edge = tuple[str, str]


class Box(NamedTuple):
    """A plate. Two with the same label are drawn apart if their identities differ."""

    label: str
    identity: Hashable


class Vertex(NamedTuple):
    kind: str
    boxes: tuple[Box, ...]


class ModelGraph(str):
    """DOT text, with the graph's parts as attributes."""

    nodes: dict[str, str]
    edges: list[Edge]
    plates: dict[str, tuple[str, ...]]
    _vertices: Mapping[str, Vertex]

    def __new__(cls, vertices: Mapping[str, Vertex], edges: Sequence[Edge]) -> ModelGraph:
        self = super().__new__(cls, _dot(vertices, edges))
        self.nodes = {name: vertex.kind for name, vertex in vertices.items()}
        self.plates = {name: tuple(box.label for box in vertex.boxes) for name, vertex in vertices.items()}
        self.edges, self._vertices = list(edges), vertices
        return self

    __repr__ = str.__str__

    def __getnewargs__(self) -> tuple[Mapping[str, Vertex], list[Edge]]:  # type: ignore[override]
        return self._vertices, self.edges

    def _repr_svg_(self) -> str:
        return _Drawing(self._vertices, self.edges).svg()


def _grouped(vertices: Mapping[str, Vertex], depth: int) -> tuple[list[str], dict[Box, dict[str, Vertex]]]:
    """The vertices that lie in no further box, and the others by their next box."""
    loose, boxed = [], collections.defaultdict[Box, dict[str, Vertex]](dict)
    for name, vertex in vertices.items():
        if len(vertex.boxes) == depth:
            loose.append(name)
        else:
            boxed[vertex.boxes[depth]][name] = vertex
    return loose, boxed


_DOT_STYLES = {
    "random": "shape=ellipse",
    "deterministic": "shape=box",
    "factor": "shape=box, style=filled, fillcolor=lightgray",
}


def _dot(vertices: Mapping[str, Vertex], edges: Sequence[Edge]) -> str:
    quoted = lambda text: json.dumps(text, ensure_ascii=False)
    order = {name: number for number, name in enumerate(vertices)}

    def statements(members: Mapping[str, Vertex], depth: int) -> Iterator[str]:
        indent = "  " * (depth + 1)
        loose, boxed = _grouped(members, depth)
        yield from (f"{indent}{quoted(name)} [{_DOT_STYLES[members[name].kind]}];" for name in loose)
        for box, inside in boxed.items():
            yield f"{indent}subgraph cluster_{order[next(iter(inside))]}_{depth} {{"
            yield f"{indent}  label={quoted(box.label)};"
            yield from statements(inside, depth + 1)
            yield f"{indent}}}"

    # An edge against program order comes from the previous step of a loop.
    style = lambda parent, child: " [style=dashed]" if order[parent] >= order[child] else ""
    arrows = [f"  {quoted(parent)} -> {quoted(child)}{style(parent, child)};" for parent, child in edges]
    return "\n".join(["digraph model {", *statements(vertices, 0), *arrows, "}"])


_HALF_HEIGHT, _GAP, _PADDING, _LETTER, _CAPTION = 16, 28, 12, 8, 14


class _Drawing:
    """Rows by longest path, a root just above its first child. Each box has columns of its own."""

    def __init__(self, vertices: Mapping[str, Vertex], edges: Sequence[Edge]) -> None:
        self._vertices, self._edges = vertices, edges
        self._order = {name: number for number, name in enumerate(vertices)}
        self._rows = dict.fromkeys(vertices, 0)
        for parent, child in sorted(edges, key=lambda edge: self._order[edge[1]]):
            if self._order[parent] < self._order[child]:
                self._rows[child] = max(self._rows[child], self._rows[parent] + 1)
        for root in [name for name, row in self._rows.items() if row == 0]:
            below = [self._rows[c] for p, c in edges if p == root and self._order[p] < self._order[c]]
            self._rows[root] = min(below, default=1) - 1
        self._margin = _GAP + (_PADDING + _CAPTION) * max(
            (len(v.boxes) for v in vertices.values()), default=0
        )
        self._x: dict[str, float] = {}
        self._frames: list[str] = []
        self._width = self._arrange(vertices, 0, _GAP)[0] + _GAP

    def _y(self, name: str) -> float:
        return self._margin + 80 * self._rows[name]

    def _half_width(self, name: str) -> float:
        return max(20, _LETTER * len(name) / 2 + 14)

    def _arrange(self, members: Mapping[str, Vertex], depth: int, left: float) -> tuple[float, float, float]:
        """Places the vertices from `left` on, and returns their right, top and bottom edges."""
        loose, boxed = _grouped(members, depth)
        rows = collections.defaultdict(list)
        for name in loose:
            rows[self._rows[name]].append(name)
        span = lambda names: sum(2 * self._half_width(name) + _GAP for name in names)
        width = max(map(span, rows.values()), default=0)
        for names in rows.values():
            for number, name in enumerate(names):
                self._x[name] = (
                    left + (width - span(names)) / 2 + span(names[:number]) + self._half_width(name)
                )
        left += width
        tops, bottoms = ([self._y(name) + side * _HALF_HEIGHT for name in loose] for side in (-1, 1))
        for box, inside in boxed.items():
            right, top, bottom = self._arrange(inside, depth + 1, left + _PADDING)
            right = max(right + _GAP, left + _LETTER * len(box.label) + _PADDING)
            top, bottom = top - _PADDING, bottom + _PADDING + _CAPTION
            self._frames.append(
                f'<rect x="{left}" y="{top}" width="{right - left}" height="{bottom - top}" rx="6"'
                f' fill="none" stroke="gray"/><text x="{right - 6}" y="{bottom - 6}" text-anchor="end"'
                f' font-size="11" fill="dimgray">{html.escape(box.label)}</text>'
            )
            left = right + _GAP
            tops.append(top)
            bottoms.append(bottom)
        return max(left - _GAP, 0), min(tops, default=0), max(bottoms, default=0)

    def _arrow(self, parent: str, child: str) -> str:
        (x0, y0), (x1, y1) = ((self._x[name], self._y(name)) for name in (parent, child))
        dashes = "none"
        if self._order[parent] >= self._order[child]:
            x0, x1, dashes = x0 + self._half_width(parent), x1 + self._half_width(child), "4 3"
            spread = 22 * (parent == child)
            path = f"M{x0},{y0} C{x0 + 30},{y0 + spread} {x1 + 30},{y1 - spread} {x1},{y1 - spread / 5}"
        else:
            y0, y1 = y0 + _HALF_HEIGHT, y1 - _HALF_HEIGHT
            between = [n for n, row in self._rows.items() if self._rows[parent] < row < self._rows[child]]
            controls = [(x0 + x1) / 2 + side * bend for bend in range(0, 300, 10) for side in (-1, 1)]
            control = min(controls, key=lambda x: self._collisions((x0, x, x1), y0, y1, between))
            # Each arrow lands on the side that it comes from, so that the heads stay apart.
            lean = 0.8 * math.tanh((control - x1) / 70)
            sag = _HALF_HEIGHT * (1 - math.sqrt(1 - lean**2)) * (self._vertices[child].kind == "random")
            end = f"{x1 + lean * self._half_width(child):.1f},{y1 + sag:.1f}"
            path = f"M{x0},{y0} Q{control},{(y0 + y1) / 2} {end}"
        pen = f'fill="none" stroke="black" stroke-dasharray="{dashes}" marker-end="url(#tip)"'
        return f'<path d="{path}" {pen}/>'

    def _collisions(self, xs: Sequence[float], y0: float, y1: float, names: Sequence[str]) -> int:
        """How often a quadratic curve, with these control points' x, meets a vertex or leaves the picture."""
        count = 0
        for name in names:
            for t in ((self._y(name) + side * _HALF_HEIGHT - y0) / (y1 - y0) for side in (-1, 0, 1)):
                x = (1 - t) ** 2 * xs[0] + 2 * t * (1 - t) * xs[1] + t**2 * xs[2]
                count += abs(x - self._x[name]) < self._half_width(name) + 6 or not 0 < x < self._width
        return count

    def _shape(self, name: str) -> str:
        x, y, half, kind = self._x[name], self._y(name), self._half_width(name), self._vertices[name].kind
        if kind == "random":
            outline = f'ellipse cx="{x}" cy="{y}" rx="{half}" ry="{_HALF_HEIGHT}"'
        else:
            outline = (
                f'rect x="{x - half}" y="{y - _HALF_HEIGHT}" width="{2 * half}" height="{2 * _HALF_HEIGHT}"'
            )
        return (
            f'<{outline} fill="{"lightgray" if kind == "factor" else "white"}" stroke="black"/>'
            f'<text x="{x}" y="{y + 4}" text-anchor="middle">{html.escape(name)}</text>'
        )

    def svg(self) -> str:
        height = max(map(self._y, self._vertices), default=0) + self._margin + _CAPTION
        opening = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{self._width}" height="{height}"'
            ' font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>'
            '<marker id="tip" markerWidth="8" markerHeight="8" refX="8" refY="4" orient="auto">'
            '<path d="M0,0 L8,4 L0,8 z"/></marker>'
        )
        arrows = (self._arrow(*edge) for edge in self._edges)
        return "\n".join([opening, *self._frames, *arrows, *map(self._shape, self._vertices), "</svg>"])
