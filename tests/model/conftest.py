"""Every JAX wrapper, as a way to rewrite a function of one vector without changing what it computes."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, PartitionSpec


def _over_one(mapped):
    return lambda *xs: jax.tree.map(lambda y: y[0], mapped(*jax.tree.map(lambda x: x[None], xs)))


def _scan(f):
    return _over_one(lambda *xs: lax.map(lambda row: f(*row), xs))


def _while(f):
    def looped(*xs):
        blank = jax.tree.map(lambda y: jnp.zeros(y.shape, y.dtype), jax.eval_shape(f, *xs))
        go = jnp.ones(2).sum() > 0  # from a plain True the steps could be counted, as in a `scan`
        return lax.while_loop(lambda state: state[0], lambda _: (False, f(*xs)), (go, blank))[1]

    return looped


def _custom_jvp(f):
    wrapped = jax.custom_jvp(f)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return wrapped


def _custom_vjp(f):
    wrapped = jax.custom_vjp(f)
    wrapped.defvjp(lambda *xs: jax.vjp(f, *xs), lambda pull_back, cotangent: pull_back(cotangent))
    return wrapped


def _shard_map(f):
    mesh = jax.make_mesh((4,), ("devices",), axis_types=(AxisType.Auto,))
    return jax.jit(jax.shard_map(f, mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec()))


WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "vmap": lambda f: _over_one(jax.vmap(f)),
    "scan": _scan,
    "while_loop": _while,
    "cond": lambda f: lambda *xs: lax.cond(jnp.ones(()) > 0, f, lambda *ys: f(*ys), *xs),
    "remat": jax.checkpoint,
    "custom_jvp": _custom_jvp,
    "custom_vjp": _custom_vjp,
    "shard_map": _shard_map,
}


@pytest.fixture(params=WRAPPERS)
def wrapper(request):
    """A pair of the wrapper's name and the wrapper. `vmap` maps one member, and the loops run one step."""
    return request.param, WRAPPERS[request.param]


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return jax.make_mesh((4,), ("devices",), axis_types=(request.param,))
