"""Holds a density's gradient to differences of its value, and float32 to float64.

An error is allowed for as far as rounding the inputs would explain it: in units of
`eps * (1 + |f| + sum |a * df/da|)`, where `a` runs over the parameters and the sample's elements.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

import ppl
from tests.inversion.oracles import compiled

STEPS = np.array([1e-3, 1e-5, 1e-7, 1e-9])
UNITS = 64
EPS32, EPS64 = (float(np.finfo(dtype).eps) for dtype in (np.float32, np.float64))


class Scores(NamedTuple):
    value: Any
    by_parameter: Any
    by_sample: Any  # its real elements, end to end


def _is_real(leaf):
    return np.issubdtype(leaf.dtype, np.floating)


def reals(samples):
    leaves = [x.reshape(len(x), -1) for x in jax.tree.leaves(samples)]
    return np.concatenate([leaves[0][:, :0], *(x for x in leaves if _is_real(x))], 1, dtype=float)


def take(samples, rows):
    return jax.tree.map(lambda leaf: leaf[rows], samples)


def narrowed(samples):
    with np.errstate(over="ignore"):
        return jax.tree.map(lambda x: x.astype(x.dtype.name.replace("64", "32")), samples)


def scorer(sampler, rows):
    """Scores any number of samples, each with its own parameters, by one program for `rows` of them."""
    slopes = jax.value_and_grad(ppl.log_prob(sampler), (0, 1), allow_int=True)

    def one(sample, parameters):
        value, (by_sample, by_parameter) = slopes(sample, parameters)
        leaves = [x.ravel() for x in jax.tree.leaves(by_sample) if _is_real(x)]
        return Scores(value, by_parameter, jax.numpy.concatenate([by_parameter[:0], *leaves]))

    program = compiled(jax.vmap(one))

    def score(samples, parameters):
        count = len(jax.tree.leaves(samples)[0])
        inputs = samples, np.broadcast_to(parameters, (count, parameters.shape[-1]))
        chunks = (np.arange(-(-count // rows) * rows) % count).reshape(-1, rows)
        found = [jax.device_get(program(*take(inputs, chunk))) for chunk in chunks]
        return Scores(*(np.concatenate(parts)[:count].astype(float) for parts in zip(*found)))

    return score


class Sensitivity:
    """How the float64 scores of some samples move with their inputs.

    Constants that the program holds are not among the parameters. Their size is `fixed`, and rounding them
    counts as moving the sample by as much.
    """

    def __init__(self, score, samples, parameters, fixed=0.0):
        self.at, self.sizes = score(samples, parameters), np.abs(parameters)
        count, width = self.at.by_parameter.shape
        moves = np.multiply.outer(np.outer([-1, 1], STEPS), np.diag(self.sizes))
        moved = np.tile((parameters + moves).reshape(-1, width), (count, 1))
        near = score(take(samples, np.repeat(np.arange(count), moves[..., 0].size)), moved)
        # The axes are sample, side, step and the parameter that was moved.
        self.near = Scores(*(x.reshape(count, *moves.shape[:3], *x.shape[1:]) for x in near))
        self.inputs = np.concatenate([np.tile(self.sizes, (count, 1)), np.abs(reals(samples)) + fixed], 1)
        self.unit = 1 + np.abs(self.at.value) + self._spread(self.at)

    def _spread(self, scores, less=0.0):
        return np.sum(np.abs(np.concatenate(scores[1:], -1) - less) * self.inputs, -1)

    def check_float64(self, exact):
        for found, value, unit in zip(self.at.value, exact, self.unit):
            assert abs(found - value) <= UNITS * EPS64 * unit, f"float64 gives {found} for {value}"

    def check_gradient(self):
        """A kink shows as a gap between the two sides, which widens the allowance. An atom may move away."""
        assert not np.isnan(self.at.by_parameter).any(), "the gradient is NaN"
        with np.errstate(invalid="ignore"):
            sides = (self.near.value - self.at.value[:, None, None, None]) / STEPS[:, None]
            back, forth, slope = -sides[:, 0], sides[:, 1], (self.at.by_parameter * self.sizes)[:, None]
            noise = UNITS * EPS64 * self.unit[:, None, None] / STEPS[:, None]
            allowed = np.abs(forth - back) + noise + 1e-5 * np.abs(slope)
            jumps = (np.abs(sides[:, :, -1]) > 10 * (np.abs(sides[:, :, -2]) + noise[:, -1:])).any(
                1, keepdims=True
            )
            is_off = (np.abs((back + forth) / 2 - slope) > allowed) & ~jumps
        # At an inflection the two sides of a long step agree by chance, so two steps must tell.
        for i, j in np.argwhere(np.take_along_axis(is_off, allowed.argsort(1)[:, :2], 1).all(1)):
            raise AssertionError(f"the slope in log parameter {j} is {slope[i, 0, j]}, not {forth[i, :, j]}")

    def check_float32(self, found, has_gradient=True):
        """Where rounding the inputs could move the score by 1, nothing is asked."""
        allowed = UNITS * EPS32 * self.unit
        is_clear = allowed - UNITS * EPS32 * np.abs(self.at.value) < 1
        rows = np.flatnonzero(is_clear & np.isfinite(found.value))  # the caller accounts for the others
        for i in rows:
            assert abs(found.value[i] - self.at.value[i]) <= allowed[i], (
                f"float32 gives {found.value[i]} for {self.at.value[i]}, with {allowed[i]:.2g} allowed"
            )
        if has_gradient:
            self._check_float32_gradient(found, rows)

    def _check_float32_gradient(self, found, rows):
        """A slope's own unit holds its derivatives, which are differences of the float64 gradient."""
        here = np.concatenate(self.at[1:], -1)
        slope, ours = (scores.by_parameter * self.sizes for scores in (self.at, found))
        for j in range(len(self.sizes)):
            sides = (Scores(*(x[:, side, 1, j] for x in self.near)) for side in (0, 1))
            curvature = sum(self._spread(side, here) for side in sides) / STEPS[1]
            allowed = 1e-3 * (1 + np.abs(slope[:, j])) + UNITS * EPS32 * (self.unit + curvature)
            for i in rows[~(np.abs(ours - slope)[rows, j] <= allowed[rows])]:
                raise AssertionError(
                    f"float32's slope in log parameter {j} is {ours[i, j]} for {slope[i, j]}"
                )
