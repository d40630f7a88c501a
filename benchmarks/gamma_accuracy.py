"""Measure the gamma gradient's error against mpmath and plot it: `python benchmarks/gamma_accuracy.py`.

Prints the worst relative errors and writes docs/images/gamma_error.png. It takes about a minute.
"""

import functools
import runpy
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

from ppl._src.samplers.gradient import gamma_gradient

ROOT = Path(__file__).parent.parent
oracle = runpy.run_path(str(ROOT / "tests/samplers/gamma_oracle.py"))

SHAPES = np.logspace(-3, 6, 55)
LOWER_TAIL = np.array([1e-6, 1e-4, 1e-3, 1e-2, 0.1, 0.3])
QUANTILES = np.concatenate([LOWER_TAIL, [0.5], 1 - LOWER_TAIL])
COLOURS = {"float32": "#d1600a", "float64": "#1565a8"}


def errors(dtype, log_space):
    """Each curve's worst relative error per shape, over the quantiles whose draw `dtype` can hold."""
    alpha = np.repeat(SHAPES, len(QUANTILES)).astype(dtype)
    quantile = np.tile(QUANTILES, len(SHAPES))
    logs = np.array([oracle["log_quantile"](float(a), q) for a, q in zip(alpha, quantile)])
    sample = (logs if log_space else np.exp(logs)).astype(dtype)
    held = log_space | (sample >= np.finfo(dtype).tiny)
    alpha, sample = alpha[held], sample[held]
    exact = np.array([oracle["derivatives"](*point, log_space) for point in zip(alpha, sample)]).T

    def derivative(*directions):
        function = functools.partial(gamma_gradient, log_space=log_space, directions=directions)
        return np.asarray(jax.jit(function)(alpha, sample), float)

    def worst(values, expected):
        error = np.zeros(held.shape)
        error[held] = abs(values / expected - 1)
        # The reference is itself rounded to float64.
        return error.reshape(len(SHAPES), -1).max(axis=1, initial=2.0**-53)

    first, second = derivative(), derivative("path")
    if log_space:
        # Here the kernel gives the derivative times the shape.
        first = first / alpha
        second = (second - first) / alpha
    curves = {"first": worst(first, exact[0]), "second": worst(second, exact[1])}
    if not log_space:
        curves["jax first"] = worst(np.asarray(jax.lax.random_gamma_grad(alpha, sample), float), exact[0])
    return curves


def plot(curves_by_dtype):
    figure, (left, right) = plt.subplots(1, 2, figsize=(8.4, 3.4), sharey=True, layout="constrained")
    for name, curves in curves_by_dtype.items():
        left.loglog(SHAPES, curves["first"], color=COLOURS[name], label=f"ppl, {name}")
        left.loglog(SHAPES, curves["jax first"], ":", color=COLOURS[name], label=f"JAX, {name}")
        right.loglog(SHAPES, curves["second"], color=COLOURS[name])
    left.set(title="First derivative", xlabel="shape", ylabel="worst relative error")
    right.set(title="Second derivative (JAX has none)", xlabel="shape")
    for axes in (left, right):
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(ROOT / "docs/images/gamma_error.png", dpi=90)


def main():
    jax.config.update("jax_enable_x64", True)
    plotted = {}
    for name in COLOURS:
        plotted[name] = errors(np.dtype(name), log_space=False)
        for sampler, curves in (("gamma", plotted[name]), ("loggamma", errors(np.dtype(name), True))):
            for label, error in curves.items():
                print(f"{name} {sampler:8} {label:9} {error.max():.1e} at shape {SHAPES[error.argmax()]:.3g}")
    plot(plotted)


if __name__ == "__main__":
    main()
