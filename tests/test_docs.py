"""The manual's examples run, its generated pages are current, and its links lead somewhere."""

import pathlib
import re
import runpy
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ppl
from ppl._src.density import phases
from ppl._src.inversion import registry
from ppl._src.inversion.rules import elementwise
from ppl._src.ir.markers import draw_p
from ppl._src.ir.rewriting import Phase
from ppl._src.laws.derived import unsampled
from tests.inversion.oracles import assert_close, check_inverse, run

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, float32):
    script = tmp_path / "example.py"
    script.write_text("\n".join(examples(page)))
    if "from flax import nnx" in script.read_text():  # see tests/ecosystem/test_flax.py
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    if "jax.config.update" in script.read_text():  # it needs a process of its own
        subprocess.run([sys.executable, script], check=True, cwd=tmp_path)
    else:
        monkeypatch.chdir(tmp_path)
        runpy.run_path(str(script))


def test_the_refusals_shown_are_those_raised(tmp_path, capsys):
    page, script = ROOT / "docs" / "refusals.md", tmp_path / "model.py"
    script.write_text("\n".join(examples(page)))
    runpy.run_path(str(script))
    assert capsys.readouterr().out == "".join(examples(page, "text"))


def test_what_contributors_are_shown_works_in_place_of_the_librarys_own(monkeypatch):
    shown = {}
    exec("\n".join(examples(ROOT / "CONTRIBUTING.md")), shown)
    monkeypatch.setitem(elementwise.FORMULAS, "exp", (shown["EXP"],))
    monkeypatch.setattr(registry, "SOLVERS", [shown["solve"]])
    check_inverse(lambda x: jnp.exp(x * jnp.abs(x)), np.array([-0.7, 1.2]))

    monkeypatch.setattr(phases, "LOSSY_STEPS", Phase("push forward", [shown["FLOORED"]]))
    draw = lambda key: draw_p.bind(key, mark=unsampled(shown["EXPONENTIAL"], jax.typeof(0.0)), in_axes=())[0]
    found = run(ppl.log_prob(lambda key: jnp.floor(draw(key) / 2)), 3.0)
    assert_close(found, np.log(np.exp(-6) - np.exp(-8)))


def test_the_toy_is_short_and_stands_alone():
    code = "".join(examples(ROOT / "docs" / "toy.md"))
    assert code.count("\n") < 100 and "ppl" not in code


@pytest.mark.parametrize("name", ["operations.md", "api.md"])
def test_generated_pages_are_current(name):
    lines = runpy.run_path(str(ROOT / "docs" / "generate.py"))["PAGES"][name]()
    assert list(lines) == (ROOT / "docs" / name).read_text().splitlines(), "Run docs/generate.py."


def test_links_lead_to_files():
    prose = lambda page: re.sub(r"(?s)```.*?```", "", page.read_text())
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([\w./-]+)", prose(page))]
    assert links and not [(page.name, link) for page, link in links if not (page.parent / link).exists()]
