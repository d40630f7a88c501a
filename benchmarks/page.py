"""Writes results between `<!-- name -->` and `<!-- /name -->` in docs/performance.md, and leaves the rest."""

import re
from statistics import geometric_mean, median

from benchmarks.rows import Row
from benchmarks.running import GROUPS, Results
from benchmarks.timing import ROOT

PAGE = ROOT / "docs" / "performance.md"
_SCALES = {
    "s": (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)),
    "B": (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 1.0)),
}


def _of_group(results: Results, group: str) -> Results:
    return {name: outcome for name, outcome in results.items() if name.startswith(f"{group}/")}


def rows_of(results: Results, group: str) -> list[Row]:
    return [Row(**row) for outcome in _of_group(results, group).values() for row in outcome.get("rows", ())]


def _amount(value: float, unit: str) -> str:
    value = float(f"{value:.3g}")
    name, scale = next((pair for pair in _SCALES[unit] if value >= pair[1]), _SCALES[unit][-1])
    return f"{value / scale:.3g} {name}"


def ratio_text(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio > 0.5 else f"1/{float(f'{1 / ratio:.3g}'):g}"


def table_lines(results: Results, group: str) -> list[str]:
    rows = rows_of(results, group)
    compiles = any(row.compiling for row in rows)
    table = [["work", "against", "`ppl`", "peer", "ratio", "compile: `ppl` / peer"]]
    for row in rows:
        table.append(
            [
                row.work,
                row.peer,
                _amount(row.ours, row.unit),
                _amount(row.theirs, row.unit),
                ratio_text(row.ratio),
                "{:.1f} / {:.1f} s".format(*row.compiling) if row.compiling else "",
            ]
        )
    for name, outcome in _of_group(results, group).items():
        if "error" in outcome:
            table.append([f"`{name}`", outcome["error"].replace("|", "/"), "", "", "**failed**", ""])
    header, *body = (f"| {' | '.join(cells[: 5 + compiles])} |" for cells in table)
    return [header, "|---" * (5 + compiles) + "|", *body]


def _machines(results: Results) -> list[str]:
    machines: dict[str, dict[str, None]] = {}
    for name, outcome in results.items():
        if "machine" in outcome:
            machines.setdefault(outcome["machine"], {})[name.partition("/")[0]] = None
    return [
        f"- {machine}" + (f" ({', '.join(groups)})" if len(machines) > 1 else "")
        for machine, groups in machines.items()
    ]


def _summary(results: Results) -> list[str]:
    """For each group of the catalogue, its ratios in brief."""
    lines = ["| group | time: geometric mean | median | worst | compile: median | worst |", "|---" * 6 + "|"]
    for group in ("untuned", "tuned"):
        if rows := rows_of(results, group):
            times = [row.ratio for row in rows]
            compiles = [row.compiling[0] / row.compiling[1] for row in rows if row.compiling]
            figures = geometric_mean(times), median(times), max(times), median(compiles), max(compiles)
            lines.append(f"| {group}, {len(rows)} densities | {' | '.join(f'{x:.2f}' for x in figures)} |")
    return lines


def filled(text: str, results: Results) -> str:
    parts = {"summary": _summary(results), "machines": _machines(results)}
    parts |= {g: table_lines(results, g) if _of_group(results, g) else ["Not measured."] for g in GROUPS}
    for name, lines in parts.items():
        part = "\n\n".join([f"<!-- {name} -->", "\n".join(lines), f"<!-- /{name} -->"])
        text, count = re.subn(f"(?s)<!-- {name} -->.*<!-- /{name} -->", lambda _, part=part: part, text)
        if not count:
            raise ValueError(f"{PAGE.name} lacks the lines <!-- {name} --> and <!-- /{name} -->.")
    return text
