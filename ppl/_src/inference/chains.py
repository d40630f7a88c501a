"""Runs BlackJAX's NUTS kernel and its adaptation.

BlackJAX's own warmup is one uninterruptible call, and compiles the kernel a second time. So one compiled
loop serves both warmup and sampling here, and the metric is estimated between its calls.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ppl._src.inference.compiling import compiled
from ppl._src.inference.extra import optional
from ppl._src.inference.metric import Estimator, Metric
from ppl._src.inference.running import on_every_core, progress_bar, seeded, stretches

CHAIN_METHODS = ("auto", "vectorised", "sequential")
_LONGEST_STRETCH = 250
_FIRST_WINDOW, _GROWTH = 10, 1.4
_SHORT_WARMUP, _LONG_WARMUP = 400, 1000
_LAST_SHARE = 0.2  # of the warmup, in which only the step size adapts

Reports = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Settings:
    num_warmup: int | None
    num_samples: int
    target_accept: float
    max_tree_depth: int
    dense_mass: bool | None
    chain_method: str
    rescues: bool = False  # chains that are stranded two fifths of the way through warmup


class Chain(NamedTuple):
    """It is at `origin + metric.move(offset)`, and `slope` is the gradient in that offset."""

    origin: Any
    metric: Metric
    offset: Any
    value: Any
    slope: Any
    step_size: Any
    averaging: Any


def _chain_at(position: Any, value: Any, gradient: Any, metric: Metric, step_size: Any) -> Chain:
    """The step size starts to adapt afresh."""
    blank = optional("blackjax.adaptation.step_size").DualAveragingAdaptationState(*[0 * step_size] * 5)
    averaging = blank._replace(step=np.int32(0))
    return Chain(position, metric, 0 * position, value, metric.round_slope(gradient), step_size, averaging)


def _leapfrog(value_and_gradient: Callable[..., Any], _: Any) -> Callable[..., Any]:
    """For a unit mass. BlackJAX's own integrator would differentiate a program that has its gradient."""

    def step(state: Any, size: Any) -> Any:
        momentum = state.momentum + size / 2 * state.logdensity_grad
        position = state.position + size * momentum
        value, slope = value_and_gradient(position)
        return type(state)(position, momentum + size / 2 * slope, value, slope)

    return step


class _Sampler:
    def __init__(self, value_and_gradient: Callable[..., Any], settings: Settings) -> None:
        blackjax = optional("blackjax")
        self.value_and_gradient, self.settings = value_and_gradient, settings
        self.state_type, self.kernel = blackjax.mcmc.hmc.HMCState, blackjax.nuts.build_kernel(_leapfrog)
        self.averaging = blackjax.adaptation.step_size.dual_averaging_adaptation(settings.target_accept)

    def step(self, key: Any, roundings: Any, chain: Chain) -> tuple[Chain, Reports]:
        """The step size adapts unless `roundings` is zero. It is not blamed for so many of the density."""

        def in_offsets(offset: Any) -> tuple[Any, Any]:
            value, gradient = self.value_and_gradient(chain.origin + chain.metric.move(offset))
            return value, chain.metric.round_slope(gradient)

        point, info = self.kernel(
            key,
            self.state_type(chain.offset, chain.value, chain.slope),
            in_offsets,
            chain.step_size,
            jnp.ones_like(chain.offset),
            self.settings.max_tree_depth,
        )
        ends = info.trajectory_leftmost_state.logdensity + info.trajectory_rightmost_state.logdensity
        report = {
            "position": chain.origin + chain.metric.move(point.position),
            "gradient": chain.metric.gradient(point.logdensity_grad),
            "lp": point.logdensity,
            "energy": info.energy,
            "diverging": info.is_divergent,
            "acceptance_rate": info.acceptance_rate,
            "n_steps": info.num_integration_steps,
            "tree_depth": info.num_trajectory_expansions,
            "step_size": chain.step_size,
            "non_finite": ~jnp.isfinite(ends),
        }
        start, update, _ = self.averaging
        averaging = _where(chain.averaging.step == 0, start(chain.step_size), chain.averaging)
        # Far from the mode in float32, rounding alone would bring the step size down to zero.
        noise = roundings * jnp.finfo(chain.value.dtype).eps * jnp.abs(chain.value)
        averaging = update(averaging, jnp.minimum(info.acceptance_rate * jnp.exp(jnp.minimum(noise, 30)), 1))
        adapted = jax.tree.map(
            lambda new, old: jnp.where(roundings > 0, new, old).astype(old.dtype),
            (jnp.exp(averaging.log_step_size), averaging),
            (chain.step_size, chain.averaging),
        )
        return Chain(chain.origin, chain.metric, *point, *adapted), report

    def advance(
        self, start: Any, length: Any, roundings: Any, seed: Any, chain: Chain
    ) -> tuple[Chain, Reports]:
        """Runs a chain for `length` steps.

        The length is traced, so one compilation serves every stretch. Reports past it are zeros.
        """
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")

        def body(offset: Any, state: Any) -> Any:
            chain, report = self.step(jax.random.fold_in(key, start + offset), roundings, state[0])
            return chain, jax.tree.map(lambda rows, row: rows.at[offset].set(row), state[1], report)

        scalars = dict.fromkeys(("lp", "energy", "acceptance_rate", "step_size"), chain.step_size)
        scalars |= {"diverging": False, "non_finite": False, "n_steps": 0, "tree_depth": 0}
        row = scalars | {"position": chain.origin, "gradient": chain.slope}
        blank = jax.tree.map(lambda x: jnp.zeros((_LONGEST_STRETCH, *jnp.shape(x)), jnp.result_type(x)), row)
        return lax.fori_loop(0, length, body, (chain, blank))


def _where(condition: Any, one: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), one, other)


def _stacked(trees: Any) -> Any:
    return jax.tree.map(lambda *each: np.stack(each), *trees)


def _over_chains(
    advance: Callable[..., Any], seeds: Any, chains: list[Chain], method: str
) -> Callable[..., list[tuple[Chain, Reports]]]:
    """Compiles `advance`, as a function of a stretch and a list of chains."""
    devices, count = jax.local_devices(), len(chains)
    if method == "sequential" or (method == "auto" and jax.default_backend() == "cpu"):
        one = compiled(advance, 0, 0, 0, seeds[0], chains[0])
        each: Any = on_every_core if method == "auto" else lambda *args: jax.device_get(list(map(*args)))
        return lambda stretch, chains: each(functools.partial(one, *stretch), seeds, chains)
    used = max(n for n in range(1, len(devices) + 1) if count % n == 0) if method == "auto" else 1
    mapped = jax.vmap(advance, (None, None, None, 0, 0))
    if used > 1:
        mesh, shared, own = jax.sharding.Mesh(devices[:used], "chains"), jax.P(), jax.P("chains")
        specs = {"in_specs": (shared, shared, shared, own, own), "out_specs": own}
        mapped = jax.shard_map(mapped, mesh=mesh, check_vma=False, **specs)  # type: ignore[call-overload]
    together = compiled(mapped, 0, 0, 0, seeds, _stacked(chains))

    def at_once(stretch: Any, chains: list[Chain]) -> list[tuple[Chain, Reports]]:
        found = jax.device_get(together(*stretch, seeds, _stacked(chains)))
        return [jax.tree.map(lambda array, i=i: array[i], found) for i in range(count)]

    return at_once


def _window_ends(num_warmup: int) -> list[int]:
    """The steps before which the metric is estimated anew."""
    ends, end = [], (1 - _LAST_SHARE) * num_warmup
    while end >= _FIRST_WINDOW:
        ends.append(int(end))
        end = min(end / _GROWTH, end - _FIRST_WINDOW)
    return ends[::-1]


def _settled(chain: Chain) -> Chain:
    """With the step size that its adaptation has averaged."""
    return (
        chain._replace(step_size=np.exp(chain.averaging.log_step_size_avg)) if chain.averaging.step else chain
    )


def _adapted(estimate: Estimator, chains: list[Chain], pasts: list[Reports]) -> list[Chain]:
    """Chains share a metric, unless they are stranded. The first half of the past recalls the start."""
    recent = [{name: rows[len(rows) // 2 :] for name, rows in past.items()} for past in pasts]
    is_alone = _rescuers(chains)[0] != np.arange(len(chains))
    metric_of = lambda some: estimate(*(np.stack([own[n] for own in some]) for n in ("position", "gradient")))
    shared = metric_of([own for own, alone in zip(recent, is_alone) if not alone])
    return [
        _chain_at(
            own["position"][-1],
            chain.value,
            own["gradient"][-1],
            (metric_of([own]) if alone else shared) or chain.metric,
            _settled(chain).step_size,
        )
        for chain, own, alone in zip(chains, recent, is_alone)
    ]


def _rescuers(chains: list[Chain]) -> tuple[np.ndarray, np.ndarray]:
    """For each chain itself, or the best one if it lies far below that; and how far below those are.

    Within one mode, two chains' log densities differ by about the square root of the dimension.
    """
    heights = np.array([chain.value for chain in chains])
    gaps = heights.max() - heights
    is_stranded = gaps > 10 + 5 * chains[0].origin.size ** 0.5
    return np.where(is_stranded, heights.argmax(), np.arange(len(heights))), gaps[is_stranded]


def _have_settled(pasts: list[Reports]) -> bool:
    """Whether the log density is alike in every chain, and has been for the later half of the past."""
    heights = np.stack([past["lp"][len(past["lp"]) // 2 :] for past in pasts])
    means = [part.mean(1, float) for part in np.array_split(heights, 4, 1)]
    return bool(np.ptp(means) < 3 + 2 * pasts[0]["position"].shape[1] ** 0.5)


def _joined(parts: list[Reports]) -> Reports:
    return jax.tree.map(lambda *each: np.concatenate(each), *parts)


class _Run:
    """Chains under way. `parts` holds each one's reports."""

    def __init__(self, advance: Callable[..., Any], chains: list[Chain], bar: Any) -> None:
        self._advance, self._bar, self.chains, self.steps = advance, bar, chains, 0
        self.parts: list[list[Reports]] = [[] for _ in chains]
        self._divergences = 0

    @property
    def pasts(self) -> list[Reports]:
        return list(map(_joined, self.parts))

    def until(self, stop: int, roundings: int) -> None:
        for _, length in stretches(stop - self.steps, _LONGEST_STRETCH):
            found = self._advance((self.steps, length, roundings), self.chains)
            self.chains, self.steps = [chain for chain, _ in found], self.steps + length
            for parts, (_, reports) in zip(self.parts, found):
                names = reports.keys() if roundings else reports.keys() - {"gradient"}
                parts.append({name: np.array(reports[name][:length]) for name in names})
            if not roundings:
                self._divergences += sum(int(parts[-1]["diverging"].sum()) for parts in self.parts)
                self._bar.set_postfix(chains=len(found), divergences=self._divergences, refresh=False)
            self._bar.update(length)

    def warm_up(self, estimate: Estimator, length: int, may_rescue: bool) -> np.ndarray:
        """Goes on to the last estimate of the metric. Returns the gaps of the chains that were rescued."""
        ends, gaps = _window_ends(length), np.zeros(0)
        for end in (end for end in ends if end > self.steps):
            self.until(end, 4)
            if may_rescue and length >= 200 and end == ends[-3]:
                sources, gaps = _rescuers(self.chains)
                self.chains, self.parts = (
                    [self.chains[i] for i in sources],
                    [[*self.parts[i]] for i in sources],
                )
            self.chains = _adapted(estimate, self.chains, self.pasts)
        return gaps


def chain_sampler(
    value_and_gradient: Callable[..., Any], key: Any, points: Any, settings: Settings
) -> Callable[[bool], tuple[Reports, np.ndarray]]:
    """`_sampled` as a function of `progress`, which starts to compile now.

    `points` are the first positions, with their values and gradients.
    """
    count, size = points[0].shape
    estimate, unit = Estimator(size, settings.dense_mass), points[1].dtype.type(1)
    seeds = seeded(key).integers(2**32, size=(count, 2), dtype=np.uint32)
    chains = [
        _chain_at(x, value, slope, estimate.diagonal(np.maximum(np.abs(slope), 1) ** -0.5), unit / 4)
        for x, value, slope in zip(*points)
    ]
    advance = _over_chains(
        _Sampler(value_and_gradient, settings).advance, seeds, chains, settings.chain_method
    )
    return functools.partial(_sampled, advance, chains, estimate, settings)


def _sampled(
    advance: Callable[..., Any], chains: list[Chain], estimate: Estimator, settings: Settings, progress: bool
) -> tuple[Reports, np.ndarray]:
    """Each report of `step` by chain and draw, and the gaps of any chains that were rescued."""
    is_open = settings.num_warmup is None
    warmup = _SHORT_WARMUP if settings.num_warmup is None else settings.num_warmup
    with progress_bar(warmup + settings.num_samples, progress) as bar:
        bar.set_description("compiling")
        run = _Run(advance, chains, bar)
        run.until(min(warmup, 1), 4)
        bar.set_description("warmup", refresh=False)
        gaps = run.warm_up(estimate, warmup, settings.rescues and not is_open)
        if is_open and not _have_settled(run.pasts):
            warmup, bar.total = _LONG_WARMUP, _LONG_WARMUP + settings.num_samples
            gaps = run.warm_up(estimate, warmup, settings.rescues)
        run.until(warmup, 1)
        run.chains, run.parts = list(map(_settled, run.chains)), [[] for _ in chains]
        bar.set_description("sampling", refresh=False)
        run.until(warmup + settings.num_samples, 0)
    return _stacked(run.pasts), gaps
