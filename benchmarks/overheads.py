"""The cost of importing, of deriving and compiling, and of calling a derived function with no `jit`."""

import functools
import gc
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import random

import ppl
from benchmarks.catalogue.series import garch_sampler
from benchmarks.loops import STEPS, ar_sampler
from benchmarks.rows import Row, require_agreement
from benchmarks.timing import ROOT, compare, in_new_process, interleaved, time_once

TITLE = "Deriving, compiling and calling"


def chain(equations, size):
    def sampler(key, scale):
        x = random.normal(key, (size,))
        for _ in range(equations // 4):
            x = jnp.arcsinh(jnp.sinh(x * scale + 0.1))
        return x

    return sampler


def deriving():
    def derive(equations, size=10):
        y = jax.ShapeDtypeStruct((size,), float)
        return lambda: jax.eval_shape(ppl.log_prob(chain(equations, size)), y, 0.9)

    def measure(name):
        gc.collect()  # or each would pay for the garbage of the one before
        return time_once(calls[name], 5 if name in ("small", "simplified", "wide") else 1)

    trace = lambda: jax.eval_shape(chain(10_000, 10), random.key(0), 0.9)
    calls = {"trace": trace, "large": derive(10_000), "small": derive(1000), "wide": derive(1000, 10**8)}
    calls["simplified"] = derive(1000, 100)
    seconds = interleaved({name: functools.partial(measure, name) for name in calls}, 0, 3)
    return [
        Row("deriving 10,000 equations", "JAX's tracing of them", seconds["large"], seconds["trace"]),
        Row("deriving 10,000 equations", "1,000 equations", seconds["large"], seconds["small"]),
        Row(
            "deriving for 100 elements, with the algebra",
            "10 elements, without",
            seconds["simplified"],
            seconds["small"],
        ),
        Row("deriving for 1e8 elements", "100 elements", seconds["wide"], seconds["simplified"]),
    ]


def compiling():
    def compile_for(sampler, p, steps):
        density = lambda p, y: ppl.log_prob(sampler)(y, p, steps)
        jax.jit(jax.value_and_grad(density)).lower(p, jax.ShapeDtypeStruct((steps,), float)).compile()

    for name, sampler, p in (
        ("AR(5)", ar_sampler, (np.ones(5), 1.0)),
        ("GARCH", garch_sampler, (0.2, 0.3, 0.5)),
    ):
        seconds = compare({n: functools.partial(compile_for, sampler, p, n) for n in (100, STEPS)})
        yield Row(f"deriving and compiling {name}, 1e5 steps", "100 steps", seconds[STEPS], seconds[100])


def repeated_call():
    sampler = lambda key, p: garch_sampler(key, p, 100)

    def model(key, scale):
        keys = random.split(key)
        mean = ppl.site("mean", scale * random.normal(keys[0]))
        return ppl.site("y", mean + random.normal(keys[1], (100,)))

    y, p = jnp.linspace(0.1, 1, 100), tuple(jnp.array([0.2, 0.3, 0.5]))
    for name, function, args in (
        ("log_prob", ppl.log_prob(sampler), (y, p)),
        ("inverse_and_ildj", ppl.inverse_and_ildj(lambda x: jnp.exp(2 * x)), (y,)),
        ("joint_log_prob", ppl.joint_log_prob(model), ({"mean": p[0], "y": y}, p[1])),
    ):
        calls = {
            "plain": functools.partial(function, *args),
            "jit": functools.partial(jax.jit(function), *args),
        }
        require_agreement(calls["plain"](), calls["jit"]())
        seconds = compare(calls, budget=1)
        yield Row(f"`{name}` called again with no `jit`", "under `jit`", seconds["plain"], seconds["jit"])


def importing():
    code = "import time; {}; t = time.perf_counter(); {}; print(time.perf_counter() - t)"
    steps = {"ppl": ("import jax", "import ppl; ppl.log_prob"), "jax": ("pass", "import jax")}
    calls = {name: in_new_process(code.format(*pair), "-E") for name, pair in steps.items()}
    calls["ppl"]()  # writes the bytecode that an installed package has; -E sees that it may
    seconds = interleaved(calls, 0, min_rounds=3)
    return [Row("importing `ppl.log_prob`, after JAX", "importing JAX", seconds["ppl"], seconds["jax"])]


def first_fit():
    heights = {}

    def measure(side):
        code = f"from benchmarks import first_fit; first_fit.print_figures({side!r})"
        seconds, heights[side] = map(
            float, subprocess.check_output([sys.executable, "-E", "-c", code], cwd=ROOT).split()
        )
        return seconds

    seconds = interleaved({side: functools.partial(measure, side) for side in ("ppl", "hand")}, 0, 3)
    require_agreement(np.float64(heights["ppl"]), np.float64(heights["hand"]))
    return [Row("a first `fit` of 180 rows, in a new process", "hand-written, with SciPy", *seconds.values())]


CASES = {case.__name__: case for case in (deriving, compiling, repeated_call, importing, first_fit)}
