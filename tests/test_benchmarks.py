"""The benchmarks' harness: what it checks, keeps and writes. Nothing here is timed."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from jax import random

from benchmarks import chart, page, running
from benchmarks.rows import Peer, Row, race_sampler

CASES = """
import os
from benchmarks.rows import Row
CASES = {"raises": lambda: 1 / 0, "crashes": lambda: os._exit(1), "runs": lambda: [Row("w", "p", 1, 2)]}
"""


def test_a_case_that_fails_or_crashes_loses_no_other(tmp_path, monkeypatch):
    (tmp_path / "some_cases.py").write_text(CASES)
    monkeypatch.syspath_prepend(tmp_path)
    found = dict(running.outcomes("some_cases", ["raises", "crashes", "runs"]))
    assert "ZeroDivisionError" in found["raises"]["error"] and "crashed" in found["crashes"]["error"]
    assert Row(**found["runs"]["rows"][0]).ratio == 0.5


@pytest.mark.parametrize(
    ("error", "part"), [(lambda mean: 1e-5, "value"), (lambda mean: mean - 0.5, "gradient")]
)
def test_a_peer_that_computes_something_else_is_not_timed(error, part):
    peer = lambda mean, y: -0.5 * ((y - mean) ** 2 + jnp.log(2 * np.pi)) + error(mean)
    with pytest.raises(ValueError, match=f"differ by .* in {part}"):
        race_sampler("normal", lambda key, mean: mean + random.normal(key), [Peer("hand", peer)], 0.5)


def test_stored_results_fill_the_page_and_leave_its_text(tmp_path):
    rows = [Row("quick", "other", 1e-3, 0.02), Row("slow", "other", 3.0, 2.0)]
    outcomes = {"machine": "an abacus", "rows": list(map(dataclasses.asdict, rows))}
    running.save({"loops/a": outcomes, "loops/b": {"error": "it broke"}}, tmp_path / "results.json")
    results = running.load(tmp_path / "results.json")
    text = page.filled(page.PAGE.read_text(), results)
    assert "| quick | other | 1 ms | 20 ms | 1/20 |" in text
    assert "| slow | other | 3 s | 2 s | 1.50 |" in text
    assert "it broke" in text and "an abacus" in text
    assert page.filled(text, running.load()) == page.PAGE.read_text(), "Run python -m benchmarks --redraw."
    chart.draw(results, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_the_summary_keeps_the_groups_apart():
    rows = [dataclasses.asdict(Row("w", "p", ours, 1.0, compiling=(ours, 0.5))) for ours in (0.25, 2.0, 2.0)]
    text = page.filled(page.PAGE.read_text(), {"untuned/a": {"rows": rows}, "tuned/a": {"rows": rows[:1]}})
    assert "| untuned, 3 densities | 1.00 | 2.00 | 2.00 | 4.00 | 4.00 |" in text
    assert "| tuned, 1 densities | 0.25 | 0.25 | 0.25 | 0.50 | 0.50 |" in text
