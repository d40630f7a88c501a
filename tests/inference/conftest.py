import jax
import pytest


@pytest.fixture(scope="module", autouse=True)
def quick_compilation():
    """These runs are short, so optimising their code would take longer than it saves."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
