"""Runs BlackJAX's NUTS kernel and its adaptation.

BlackJAX's `window_adaptation` is one uninterruptible call, and compiles the kernel a second time. So its
parts are joined here into one step, which serves both warmup and sampling.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ppl._src.inference.compiling import compiled_quickly
from ppl._src.inference.extra import optional
from ppl._src.inference.running import progress_bar, stretches

CHAIN_METHODS = ("auto", "vectorised", "sequential")
_LONGEST_STRETCH = 250
_MAX_MISFIT = 3.0


@dataclasses.dataclass(frozen=True)
class Settings:
    num_warmup: int
    num_samples: int
    target_accept: float
    max_tree_depth: int
    dense_mass: bool
    only_if_better: bool  # each window keeps a dense matrix only if it fits well, and better than a diagonal
    chain_method: str
    rescues: bool = False  # chains that are stranded a quarter of the way through warmup


class Chain(NamedTuple):
    point: Any  # BlackJAX's state: the position, with its log density and gradient
    step_size: Any
    averaging: Any
    inverse_mass: Any
    moments: Any  # of the positions and of the gradients, in this window


class _Sampler:
    def __init__(self, log_density: Callable[..., Any], settings: Settings) -> None:
        blackjax = optional("blackjax")
        self.log_density, self.settings = log_density, settings
        self.state_type, self.kernel = blackjax.mcmc.hmc.HMCState, blackjax.nuts.build_kernel()
        self.metric_of = blackjax.mcmc.metrics.default_metric
        self.averaging = blackjax.adaptation.step_size.dual_averaging_adaptation(settings.target_accept)
        self.welford = blackjax.adaptation.mass_matrix.welford_algorithm(not settings.dense_mass)
        with jax.ensure_compile_time_eval():
            windows = blackjax.adaptation.staged_adaptation.build_schedule(settings.num_warmup)
        self.schedule = np.concatenate([np.asarray(windows, bool).reshape(-1, 2), [[False, False]]])

    def start(self, position: Any, value: Any, gradient: Any) -> Chain:
        ones, one = jnp.ones_like(position), jnp.ones_like(value)
        step_size = one / jnp.sqrt(jnp.maximum(1, jnp.abs(gradient).max()))
        return Chain(
            self.state_type(position, value, gradient),
            step_size,
            self.averaging[0](step_size),
            jnp.diag(ones) if self.settings.dense_mass else ones,
            (self.welford[0](position.size),) * 2,
        )

    def step(self, key: Any, index: Any, chain: Chain) -> tuple[Chain, dict[str, Any]]:
        settings = self.settings
        point, info = self.kernel(
            jax.random.fold_in(key, index),
            chain.point,
            self.log_density,
            chain.step_size,
            self._safe_metric(chain.inverse_mass),
            settings.max_tree_depth,
        )
        ends = info.trajectory_leftmost_state.logdensity + info.trajectory_rightmost_state.logdensity
        report = {
            "position": point.position,
            "lp": point.logdensity,
            "energy": info.energy,
            "diverging": info.is_divergent,
            "acceptance_rate": info.acceptance_rate,
            "n_steps": info.num_integration_steps,
            "tree_depth": info.num_trajectory_expansions,
            "step_size": chain.step_size,
            "non_finite": ~jnp.isfinite(ends),
        }
        adapt = functools.partial(self._adapted, index, info.acceptance_rate)
        return lax.cond(
            index < settings.num_warmup, adapt, lambda same: same, chain._replace(point=point)
        ), report

    def _adapted(self, index: Any, acceptance: Any, chain: Chain) -> Chain:
        restart, update, average = self.averaging
        in_window, window_ends = jnp.asarray(self.schedule)[index]
        averaging = update(chain.averaging, acceptance)
        settles = window_ends | (index == self.settings.num_warmup - 1)
        step_size = jnp.where(settles, average(averaging), jnp.exp(averaging.log_step_size))
        seen = chain.point.position, chain.point.logdensity_grad
        moments = _where(in_window, tuple(map(self.welford[1], chain.moments, seen)), chain.moments)
        fresh = (
            restart(step_size),
            self._metric(moments, chain.inverse_mass),
            jax.tree.map(jnp.zeros_like, moments),
        )
        return Chain(
            chain.point, step_size, *_where(window_ends, fresh, (averaging, chain.inverse_mass, moments))
        )

    def _metric(self, moments: Any, previous: Any) -> Any:
        """The inverse mass matrix that the warm-up's moments suggest.

        It shrinks towards no fixed scale, since an underlying draw may be pinned very tightly.
        """
        (spread, count, _), (steepness, _, _) = map(self.welford[2], moments)
        estimate, variances = spread, jnp.diag(spread) if self.settings.dense_mass else spread
        if self.settings.dense_mass:
            size = len(variances)
            weight = jnp.clip((size / count) ** 2, jnp.finfo(spread.dtype).eps ** 0.5, 1)
            estimate = (1 - weight) * spread + weight * jnp.diag(variances)
            if self.settings.only_if_better:
                # The mean variance of the whitened gradient: 1 for a Gaussian under its own covariance. Where
                # the posterior bends it is far more, and the long steps of a dense metric would diverge.
                misfit = (estimate * steepness).sum() / size
                is_better = misfit < jnp.minimum(_MAX_MISFIT, (variances * jnp.diag(steepness)).mean())
                estimate = jnp.where(is_better, estimate, jnp.diag(variances))
        return jnp.where(((variances > 0) & jnp.isfinite(variances)).all(), estimate, previous)

    def _safe_metric(self, inverse_mass: Any) -> Any:
        """The metric, with a kinetic energy that is never negative.

        A dense kinetic energy can overflow to -inf, and the kernel would then accept that step.
        """
        metric = self.metric_of(inverse_mass)
        return metric._replace(kinetic_energy=lambda *args, **kw: jnp.abs(metric.kinetic_energy(*args, **kw)))

    def advance(self, start: Any, length: Any, key: Any, chain: Chain) -> tuple[Chain, dict[str, Any]]:
        """Runs a chain for `length` steps.

        The length is traced, so one compilation serves every stretch. Reports past it are zeros.
        """

        def body(offset: Any, state: Any) -> Any:
            chain, report = self.step(key, start + offset, state[0])
            return chain, jax.tree.map(lambda rows, row: rows.at[offset].set(row), state[1], report)

        scalars = dict.fromkeys(("lp", "energy", "acceptance_rate", "step_size"), chain.step_size)
        scalars |= {"diverging": False, "non_finite": False, "n_steps": 0, "tree_depth": 0}
        row = scalars | {"position": chain.point.position}
        blank = jax.tree.map(lambda x: jnp.zeros((_LONGEST_STRETCH, *jnp.shape(x)), jnp.result_type(x)), row)
        return lax.fori_loop(0, length, body, (chain, blank))


def _where(condition: Any, one: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), one, other)


def _over_chains(advance: Callable[..., Any], count: int, method: str) -> Callable[..., Any]:
    """Shares the chains evenly among as many devices as that allows."""
    devices = jax.local_devices()
    used = max(n for n in range(1, len(devices) + 1) if count % n == 0) if method == "auto" else 1
    in_turn = method == "sequential" or count == used or (method == "auto" and devices[0].platform == "cpu")

    def on_one_device(start: Any, length: Any, *mapped: Any) -> Any:
        one = functools.partial(advance, start, length)
        return lax.map(lambda pair: one(*pair), mapped) if in_turn else jax.vmap(one)(*mapped)

    if used == 1:
        return on_one_device
    mesh, shared, each = jax.sharding.Mesh(devices[:used], "chains"), jax.P(), jax.P("chains")
    specs = {"in_specs": (shared, shared, each, each), "out_specs": each}
    return jax.shard_map(on_one_device, mesh=mesh, check_vma=False, **specs)  # type: ignore[call-overload]


def rescued(chains: Chain) -> tuple[Chain, np.ndarray]:
    """Puts each chain that lies far below the best one in its place. Returns how far below those were.

    Within one mode, two chains' log densities differ by about the square root of the dimension.
    """
    chains = jax.device_get(chains)
    heights, size = chains.point.logdensity, chains.point.position.shape[1]
    gaps = heights.max() - heights
    is_stranded = gaps > 10 + 5 * size**0.5
    sources = np.where(is_stranded, heights.argmax(), np.arange(len(heights)))
    return jax.tree.map(lambda array: array[sources], chains), gaps[is_stranded]


def _stretches_around(pause: int, total: int) -> Iterator[tuple[int, int]]:
    yield from stretches(pause, _LONGEST_STRETCH)
    yield from ((pause + start, length) for start, length in stretches(total - pause, _LONGEST_STRETCH))


def sample_chains(
    log_density: Callable[..., Any], key: Any, points: Any, settings: Settings, progress: bool
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each report of `step` by chain and draw, and the gaps of any chains that were rescued.

    `points` are the first positions, with their values and gradients.
    """
    sampler, count = _Sampler(log_density, settings), len(points[0])
    begin = lambda key, points: (jax.random.split(key, count), jax.vmap(sampler.start)(*points))
    keys, chains = compiled_quickly(begin, key, points)(key, points)
    chains, total = jax.device_get(chains), settings.num_warmup + settings.num_samples
    kept, divergences, gaps = [], 0, np.zeros(0)
    pause = settings.num_warmup // 4 if settings.rescues and settings.num_warmup >= 200 else 0
    with progress_bar(total, progress) as bar:
        bar.set_description("compiling")
        mapped = _over_chains(sampler.advance, count, settings.chain_method)
        advance = jax.jit(mapped).lower(0, 0, keys, chains).compile()
        for start, length in _stretches_around(pause, total):
            if pause and start == pause:
                chains, gaps = rescued(chains)
            chains, reports = advance(start, length, keys, chains)
            window = slice(min(max(settings.num_warmup - start, 0), length), length)
            kept.append({name: np.array(np.asarray(rows)[:, window]) for name, rows in reports.items()})
            divergences += int(kept[-1]["diverging"].sum())
            bar.set_description(
                "warmup" if start + length <= settings.num_warmup else "sampling", refresh=False
            )
            bar.set_postfix(chains=count, divergences=divergences, refresh=False)
            bar.update(length)
    return {name: np.concatenate([part[name] for part in kept], 1) for name in kept[0]}, gaps
