"""Tests run in float64 on four CPU devices, and compile with XLA's costliest optimisations off."""

import collections
import os
import sys

import jax
import jaxlib
import numpy as np
import pytest

_OWN_FLAGS = os.environ.get("XLA_FLAGS", "")


def compile_quickly(quickly):
    """Most tests spend their time compiling tiny programs."""
    jax.config.update("jax_disable_most_optimizations", quickly)
    if jaxlib.__version__.startswith("0.10."):  # it still has an older, quicker code generator
        generator = f"--xla_cpu_use_fusion_emitters={str(not quickly).lower()}"
        os.environ["XLA_FLAGS"] = f"--xla_flags_reset=true {generator} {_OWN_FLAGS}"  # read at each compile


jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
compile_quickly(True)


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=8, help="of a sweep's cases, those not marked `sweep`")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A test of over three cases is a sweep: `make test` runs one in eight, and `make test-all` the rest."""
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    for group in cases.values():
        for index, item in enumerate(group):
            if len(group) > 3 and index % config.getoption("every"):
                item.add_marker(pytest.mark.sweep)


@pytest.fixture(autouse=True)
def _compiler(request):
    """The samplers' tests are all about rounding, or run far longer than they compile."""
    compile_quickly("optimised" not in request.fixturenames and request.path.parent.name != "samplers")
    yield
    compile_quickly(True)


@pytest.fixture(autouse=True)
def _own_arrays(monkeypatch):
    """Each test has its own copies of the test modules' arrays.

    While any traced program holds a NumPy array, JAX reuses the dtype that it first gave that object, even
    after `enable_x64` has changed. So a float32 test would depend on which tests ran before it.
    """
    for name, module in list(sys.modules.items()):
        if name.startswith(("tests.", "benchmarks.")):
            for attribute, value in list(vars(module).items()):
                if type(value) is np.ndarray:
                    monkeypatch.setattr(module, attribute, value.copy())


@pytest.fixture
def optimised():
    """Compiles as a user's program does: for a test of compiled code, or of rounding."""


@pytest.fixture
def float32():
    with jax.enable_x64(False):
        yield
