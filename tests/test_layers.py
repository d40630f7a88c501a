"""Imports point one way, JAX is left alone, and importing the package loads nothing heavy."""

import ast
import graphlib
import pathlib
import subprocess
import sys

import ppl

PACKAGE = pathlib.Path(ppl.__file__).parent
SOURCE = PACKAGE / "_src"
BELOW = {
    "errors": [],
    "special": [],
    "ir": ["errors"],
    "engine": ["ir"],
    "analysis": ["ir", "special"],
    "normalise": ["analysis"],
    "simplify": ["analysis"],
    "inversion": ["engine", "normalise", "simplify"],
    "samplers": ["ir", "special"],
    "laws": ["inversion", "samplers"],
    "density": ["laws"],
    "model": ["density"],
    "inference": ["model"],
}


def allowed(layer):
    return {layer}.union(*map(allowed, BELOW[layer]))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    wrong = []
    for path in sorted(set(SOURCE.rglob("*.py")) - {SOURCE / "__init__.py"}):
        layer = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        permitted = tuple(f"ppl._src.{name}." for name in allowed(layer))
        ours = (name for name in imports(path) if name.split(".")[0] == "ppl")
        wrong += [f"{path.name} imports {name}" for name in ours if not f"{name}.".startswith(permitted)]
    assert wrong == []


def test_no_modules_import_each_other():
    name_of = lambda path: ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )
    modules = {name_of(path): path for path in SOURCE.rglob("*.py")}
    module_of = lambda name: name if name in modules else name.rpartition(".")[0]
    edges = {name: set(map(module_of, imports(path))) & modules.keys() for name, path in modules.items()}
    assert len(list(graphlib.TopologicalSorter(edges).static_order())) == len(modules)


def test_one_module_touches_private_jax():
    is_private = lambda name: name.startswith(("jax.", "jaxlib.")) and "._" in name
    users = {path for path in PACKAGE.rglob("*.py") if any(map(is_private, imports(path)))}
    assert users == {SOURCE / "ir" / "compat.py"}


def test_importing_changes_nothing_and_loads_nothing_heavy():
    script = """
import sys, jax, jax.scipy.special
modules = jax, jax.lax, jax.nn, jax.numpy, jax.random, jax.scipy.special
state = lambda: [{name: id(value) for name, value in vars(m).items() if callable(value)} for m in modules]
functions, config = state(), dict(jax.config.values)
import ppl
assert not [name for name in sys.modules if name.startswith("ppl.")]
ppl.log_prob
assert state() == functions and config.items() <= jax.config.values.items()
assert not jax.live_arrays()
heavy = {"tensorflow_probability", "numpyro", "distrax", "pandas", "blackjax", "optax", "arviz", "matplotlib"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=PACKAGE.parent)
