"""A sampler with its likelihood as a textbook gives it, and the check of one against the other.

`python -m tests.textbook.case MODULE... [-k WORD] [--float32]` reports the share that is derived.
"""

import argparse
import collections
import dataclasses
import importlib
import re

import jax
import numpy as np

import ppl

SAMPLES = 12


@dataclasses.dataclass(frozen=True)
class Case:
    sampler: object  # (key, *args) -> sample
    reference: object  # (sample, *args) -> terms that add up to the log likelihood, in NumPy and SciPy
    args: tuple
    impossible: tuple

    def exact(self, sample, args):
        in_full = lambda x: np.asarray(x, float if np.asarray(x).dtype.kind == "f" else None)[()]
        with np.errstate(all="ignore"):
            terms = self.reference(*jax.tree.map(in_full, (sample, *args)))
        return sum(np.sum(term) for term in jax.tree.leaves(terms))


def likelihood(reference, *args, impossible=()):
    return lambda sampler: Case(sampler, reference, args, tuple(impossible))


def cases_of(module):
    return {name: case for name, case in vars(module).items() if isinstance(case, Case)}


def check(case):
    """Values and slopes at the sampler's own samples, and impossible points, in the precision in force."""
    args = jax.tree.map(lambda x: np.asarray(x, jax.numpy.result_type(float)), case.args)
    direction = jax.tree.map(lambda x: np.cos(np.arange(x.size) + x.sum()).reshape(x.shape) * x, args)
    log_prob = ppl.log_prob(case.sampler)
    shapes = jax.eval_shape(case.sampler, jax.random.key(0), *args)
    own = lambda y: jax.tree.map(lambda like, x: np.asarray(x, like.dtype).reshape(like.shape), shapes, y)
    off = [own(y) for y in case.impossible]
    rows = jax.tree.map(
        lambda like: jax.ShapeDtypeStruct((SAMPLES + len(off), *like.shape), like.dtype), shapes
    )
    both = jax.vmap(jax.value_and_grad(lambda args, y: log_prob(y, *args)), (None, 0))
    scored = jax.jit(both).lower(args, rows).compile()
    drawn = jax.jit(jax.vmap(lambda key, args: case.sampler(key, *args), (0, None)))(
        jax.random.split(jax.random.key(0), SAMPLES), args
    )
    samples = [jax.tree.map(lambda x, i=i: np.asarray(x)[i], drawn) for i in range(SAMPLES)]
    values, gradients = jax.device_get(scored(args, jax.tree.map(lambda *xs: np.stack(xs), *samples, *off)))
    along = jax.tree.map(lambda g, d: (g * d).reshape(len(values), -1).sum(1), gradients, direction)
    slopes = sum(jax.tree.leaves(along), np.zeros(len(values)))
    moved = lambda step: jax.tree.map(lambda x, d: x.astype(float) + step * d.astype(float), args, direction)
    exact = lambda step: np.array([case.exact(y, moved(step)) for y in samples])
    tolerance, loose = (1e-8, 1e-5) if values.dtype == np.float64 else (2e-4, 3e-3)
    np.testing.assert_allclose(
        values[:SAMPLES], exact(0), tolerance, tolerance, equal_nan=False, err_msg="value"
    )
    expected = (exact(1e-6) - exact(-1e-6)) / 2e-6
    np.testing.assert_allclose(slopes[:SAMPLES], expected, loose, loose, equal_nan=False, err_msg="slope")
    np.testing.assert_array_equal(values[SAMPLES:], -np.inf, "impossible")
    assert not np.isnan(slopes[SAMPLES:]).any(), "slope at an impossible point"


def main():
    from tests.conftest import compile_quickly

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="+")
    parser.add_argument("-k", default="")
    parser.add_argument("--float32", action="store_true")
    options, tally = parser.parse_args(), collections.Counter()
    compile_quickly(True)
    jax.config.update("jax_enable_x64", not options.float32)
    for module in map(importlib.import_module, options.modules):
        for name, case in cases_of(module).items():
            if re.search(options.k, name):
                verdict, detail = "right", ""
                try:
                    check(case)
                except ppl.NoDensityError as error:
                    verdict, detail = "refused", str(error).splitlines()[0]
                except AssertionError as error:
                    verdict, detail = "WRONG", " ".join(str(error).split())
                tally[verdict] += 1
                print(verdict, name, detail, flush=True)
    print(dict(tally))


if __name__ == "__main__":
    importlib.import_module("tests.textbook.case").main()
