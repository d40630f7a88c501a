import pickle
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

import ppl


def model(key, xs):
    a, b, c = random.split(key, 3)
    mean = ppl.site("mean", random.normal(a))
    scale = ppl.site("scale", random.exponential(b))
    ppl.factor("<penalty>", -scale)

    def series(x):
        def step(state, key):
            one, other = random.split(key)
            state = ppl.site("state", state + scale * random.normal(one))
            return state, ppl.site("y", state * x + random.normal(other))

        start = ppl.site("start", mean * x)
        return ppl.plate(lambda key: lax.scan(step, start, random.split(key, 5))[1], "series")(c)

    return jax.vmap(series, axis_name="series")(xs)


def test_nodes_edges_and_plates():
    graph = ppl.graph(model, np.ones(3))
    assert [name for name, kind in graph.nodes.items() if kind == "random"] == ["mean", "scale", "state", "y"]
    assert (graph.nodes["start"], graph.nodes["<penalty>"]) == ("deterministic", "factor")
    assert set(graph.edges) == {
        ("scale", "<penalty>"),
        ("mean", "start"),
        ("start", "state"),
        ("scale", "state"),
        ("state", "state"),
        ("state", "y"),
    }
    assert [graph.plates[name] for name in ("mean", "start", "y")] == [
        (),
        ("series: 3",),
        ("series: 3", "scan: 5"),
    ]


def test_dot_text_and_picture():
    graph = ppl.graph(model, np.ones(3))
    assert graph.startswith("digraph") and graph.count("subgraph cluster") == 2
    assert '"mean" -> "start";' in graph and '"state" -> "state" [style=dashed];' in graph
    texts = ElementTree.fromstring(graph._repr_svg_()).iter("{http://www.w3.org/2000/svg}text")
    assert {text.text for text in texts} == {*graph.nodes, "series: 3", "scan: 5"}
    assert pickle.loads(pickle.dumps(graph)).edges == graph.edges


def test_a_plate_that_the_caller_will_bind():
    def f(key):
        a, b = random.split(key)
        y = ppl.rv(random.normal, name="y", plate="rows")(a)
        ppl.site("z", lax.psum(y, "rows") + random.normal(b))

    graph = ppl.graph(f)
    assert (graph.plates, graph.edges) == ({"y": ("rows",), "z": ()}, [("y", "z")])


def test_sites_that_share_a_draw():
    def f(key):
        z = random.normal(key, (2,))
        ppl.site("a", jnp.exp(z[0]))
        ppl.site("b", z[1])
        ppl.site("c", 2 * z[0])

    graph = ppl.graph(f)
    assert list(graph.nodes.values()) == ["random", "random", "deterministic"]
    assert ("a", "c") in graph.edges and ("a", "b") not in graph.edges
