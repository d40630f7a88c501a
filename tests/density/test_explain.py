import sys
import types

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random

import ppl


def model(key, scale):
    a, b = random.split(key)
    size = jnp.exp(scale * random.normal(a))
    return size, random.poisson(b, size)


def test_a_density_shows_each_line_its_step_and_each_law():
    explanation = ppl.explain(model, 0.5)
    assert explanation.refusal is None
    assert [row.operation for row in explanation.rows] == ["exp", "mul", "draw", "draw"]
    assert explanation.rows[0][:2] == ("test_explain.py:14", "size = jnp.exp(scale * random.normal(a))")
    for words in ("log y", "-log|c|", "normal log density", "poisson log mass"):
        assert words in str(explanation)


def test_an_inverse_names_its_solvers_and_what_they_proved():
    f = lambda x: lax.scan(lambda s, e: (s + e + jnp.exp(e),) * 2, 0.0, np.tri(3) @ x)[1]
    text = str(ppl.explain(f, np.ones(3)))
    for words in ("Inverse of", "all at once", "monotone on [-inf, inf]", "triangular"):
        assert words in text


def test_a_refusal_shows_how_far_it_got_and_is_escaped_in_html():
    explanation = ppl.explain(lambda x: jnp.exp(jnp.floor(x) * (1 < 2)), 1.0)
    assert isinstance(explanation.refusal, ppl.NonInvertibleError)
    assert explanation.rows[0].operation == "exp" and "`floor`" in str(explanation)
    assert "<table>" in explanation._repr_html_() and "1 &lt; 2" in explanation._repr_html_()


def test_bad_input():
    with pytest.raises(TypeError, match="expects a function"):
        ppl.explain(3)
    with pytest.raises(TypeError, match="positional argument"):
        ppl.explain(model, 1.0, 2.0, 3.0)


def test_a_line_in_a_notebook_is_labelled_by_its_cell(monkeypatch):
    compiler = types.SimpleNamespace(format_code_name={__file__: ("Cell", "In[4]")}.get)
    shell = types.SimpleNamespace(compile=compiler)
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    assert ppl.explain(model, 0.5).rows[0].line == "In[4]:14"
