"""Writes results between `<!-- name -->` and `<!-- /name -->` in docs/performance.md, and leaves the rest."""

import re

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


def _target(limit: float) -> str:
    return f"≤ {round(limit, 2):g}" if limit > 0.5 else f"≤ 1/{1 / limit:.3g}"


def table_lines(results: Results, group: str) -> list[str]:
    rows = rows_of(results, group)
    compiles = any(row.compiling for row in rows)
    table = [["work", "against", "`ppl`", "peer", "ratio", "target", "", "compile: `ppl` / peer"]]
    for row in rows:
        table.append(
            [
                row.work,
                row.peer,
                _amount(row.ours, row.unit),
                _amount(row.theirs, row.unit),
                ratio_text(row.ratio),
                "" if row.limit is None else _target(row.limit),
                {None: "", True: "met", False: "**missed**"}[row.is_met],
                "{:.1f} / {:.1f} s".format(*row.compiling) if row.compiling else "",
            ]
        )
    for name, outcome in _of_group(results, group).items():
        if "error" in outcome:
            table.append([f"`{name}`", outcome["error"].replace("|", "/"), "", "", "", "", "**failed**", ""])
    header, *body = (f"| {' | '.join(cells[: 7 + compiles])} |" for cells in table)
    return [header, "|---" * (7 + compiles) + "|", *body]


def _summary(results: Results) -> list[str]:
    judged = [row for group in GROUPS for row in rows_of(results, group) if row.limit is not None]
    failures = sum("error" in outcome for outcome in results.values())
    machines: dict[str, dict[str, None]] = {}
    for name, outcome in results.items():
        if "machine" in outcome:
            machines.setdefault(outcome["machine"], {})[name.partition("/")[0]] = None
    minutes = sum(outcome.get("seconds", 0) for outcome in results.values()) / 60
    lines = [
        f"{sum(row.is_met for row in judged)} of {len(judged)} targets are met."
        + (f" Cases that failed to run: {failures}." if failures else "")
        + f" Measuring them took {minutes:.0f} minutes, on:",
        "",
    ]
    return lines + [
        f"- {machine}" + (f" ({', '.join(groups)})" if len(machines) > 1 else "")
        for machine, groups in machines.items()
    ]


def filled(text: str, results: Results) -> str:
    for name in ("summary", *GROUPS):
        lines = _summary(results) if name == "summary" else table_lines(results, name)
        if name != "summary" and not _of_group(results, name):
            lines = ["Not measured."]
        part = "\n\n".join([f"<!-- {name} -->", "\n".join(lines), f"<!-- /{name} -->"])
        text, count = re.subn(f"(?s)<!-- {name} -->.*<!-- /{name} -->", lambda _, part=part: part, text)
        if not count:
            raise ValueError(f"{PAGE.name} lacks the lines <!-- {name} --> and <!-- /{name} -->.")
    return text
