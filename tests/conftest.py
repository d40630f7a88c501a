"""Tests run in float64 on four CPU devices; the `float32` fixture turns x64 off for one test."""

import jax
import pytest

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture
def float32():
    with jax.enable_x64(False):
        yield
