"""Loops around optax: L-BFGS for an exact loss, and any first-order optimiser for a noisy one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ppl._src.inference.extra import optional
from ppl._src.inference.running import progress_bar, stretches
from ppl._src.ir.primitives import is_float

_PATIENCE = 5  # steps without a gain, after which L-BFGS stops
_LONGEST_STRETCH = 500


class Descent(NamedTuple):
    params: Any
    losses: np.ndarray


def lbfgs(loss: Callable[[Any], Any], start: Any, max_steps: int) -> Descent:
    optax = optional("optax")
    solver, value_and_grad = optax.lbfgs(memory_size=20), optax.value_and_grad_from_state(loss)

    @jax.jit
    def step(x: Any, state: Any) -> tuple[Any, Any, Any]:
        value, gradient = value_and_grad(x, state=state)
        update, state = solver.update(gradient, state, x, value=value, grad=gradient, value_fn=loss)
        return optax.apply_updates(x, update), state, value

    x, best, stalls = start, start, 0
    state, losses = jax.jit(solver.init)(start), [np.inf]
    while len(losses) <= max_steps and stalls < _PATIENCE:
        # As NumPy arrays, the state has the same types at every step, so the step compiles once.
        following, state, value = jax.device_get(step(x, jax.device_get(state)))
        gain = losses[-1] - value if np.isfinite(value) else -np.inf
        stalls = 0 if gain > np.finfo(value.dtype).eps * abs(value) else stalls + 1
        best, x = x if gain >= 0 else best, following
        losses.append(value if gain >= 0 else losses[-1])
    return Descent(best, np.array(losses[1:]))


def decaying_adam(learning_rate: float, num_steps: int) -> Any:
    optax = optional("optax")
    return optax.adam(optax.cosine_decay_schedule(learning_rate, num_steps, alpha=1e-3), b2=0.99)


def descend(
    loss_and_gradient: Callable[..., Any],
    params: Any,
    optimizer: Any,
    key: Any,
    num_steps: int,
    progress: bool,
    data: Any = (),
    apply: Callable[[Any, Any], Any] | None = None,
) -> Descent:
    """Steps on `loss_and_gradient(params, key, data)`. One that is not finite is skipped, and shows NaN."""
    if not hasattr(optimizer, "update"):
        raise TypeError(f"Expected an optax optimizer, such as optax.adam(0.01), but got {optimizer!r:.80}")
    optax = optional("optax")
    apply, optimizer = apply or optax.apply_updates, optax.with_extra_args_support(optimizer)

    @jax.jit
    def advance(start: Any, length: Any, state: Any, data: Any) -> Any:
        def step(offset: Any, carry: Any) -> Any:
            (params, memory), losses = carry
            value, gradient = loss_and_gradient(params, jax.random.fold_in(key, start + offset), data)
            finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves((value, gradient))]).all()
            update, learned = optimizer.update(gradient, memory, params, value=value, grad=gradient)
            moved = jax.tree.map(
                lambda a, b: jnp.where(finite, a, b), (apply(params, update), learned), carry[0]
            )
            return moved, losses.at[offset].set(jnp.where(finite, value, jnp.nan))

        return lax.fori_loop(0, length, step, (state, jnp.zeros(_LONGEST_STRETCH)))

    state, data, history = jax.device_get((params, jax.jit(optimizer.init)(params))), jax.device_put(data), []
    with progress_bar(num_steps, progress) as bar:
        for start, length in stretches(num_steps, _LONGEST_STRETCH):
            state, losses = advance(start, length, state, data)
            history.append(np.asarray(losses)[:length])
            bar.set_postfix(loss=f"{history[-1].mean():.5g}", refresh=False)
            bar.update(length)
    return Descent(state[0], np.concatenate(history))


def skipped_steps(losses: np.ndarray, cause: str) -> list[str]:
    """A warning if some steps were not finite, and an error if none was."""
    skipped = int(np.isnan(losses).sum())
    message = f"The loss or its gradient was not finite in {skipped} of {len(losses)} steps. {cause}"
    if skipped == len(losses):
        raise ValueError(message)
    return [f"{message} Those steps were skipped, which may bias the result."] if skipped else []


def as_parameters(params: Any) -> Any:
    """The parameters with integers made floats, since a gradient must move them."""
    floating = lambda x: x.astype(x.dtype if is_float(x) else float)
    params = jax.tree.map(lambda leaf: floating(jnp.asarray(leaf)), params)
    if not sum(leaf.size for leaf in jax.tree.leaves(params)):
        raise ValueError(f"Expected `params` to hold some numbers, but got {params!r:.80}")
    return params
