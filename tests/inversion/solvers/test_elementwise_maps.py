"""One value used several times: closed forms, pieces, monotone maps, tables and splines."""

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from jax.scipy import special

import ppl
from tests.inversion.oracles import assert_close, check_inverse, run

V = np.array([0.35, -1.2, 0.9, 1.7, -0.05])
UNIT = np.array([0.15, 0.4, 0.93])
KNOTS = np.array([-2.0, -0.5, 0.4, 2.5])


def spline(x, widths, heights, slopes, bound=3.0, search="count"):
    """Rational-quadratic on [-bound, bound] and the identity beyond, with parameters for each element."""
    edges = lambda raw: 2 * bound * jnp.cumsum(jnp.pad(nn.softmax(raw), [(0, 0), (1, 0)]), -1) - bound
    xs, ys = edges(widths), edges(heights)
    ds = jnp.pad(slopes, [(0, 0), (1, 1)], constant_values=1.0)
    inside = jnp.clip(x, -bound, bound)
    if search == "count":
        k = jnp.sum(inside[:, None] >= xs[:, 1:-1], -1)
    else:
        k = jnp.clip(jax.vmap(jnp.searchsorted)(xs, inside) - 1, 0, widths.shape[-1] - 1)
    at = lambda table, shift: jnp.take_along_axis(table, k[:, None] + shift, -1)[:, 0]
    width, height = at(xs, 1) - at(xs, 0), at(ys, 1) - at(ys, 0)
    s, t = height / width, jnp.clip((inside - at(xs, 0)) / width, 0, 1)
    top = height * (s * t**2 + at(ds, 0) * t * (1 - t))
    y = at(ys, 0) + top / (s + (at(ds, 0) + at(ds, 1) - 2 * s) * t * (1 - t))
    return jnp.where(jnp.abs(x) < bound, y, x)


RAW = np.random.default_rng(0).normal(size=(3, 5, 4))
SPLINE = RAW[0], RAW[1], np.exp(RAW[2, :, 1:])

MAPS = {
    "affine": (lambda x: 3 * x - (x + 1) / 2 + x * V, V),
    "moebius": (lambda x: (2 * x + 1) / (x - 3), V),
    "moebius sum": (lambda x: 1 / (x + 4) + x / (x + 4), V),
    "three pieces": (lambda x: jnp.where(x < -1, x, jnp.where(x < 1, 2 * x + 1, jnp.exp(x) + 1)), V),
    "two conditions": (lambda x: jnp.where((x > 0) & (x < 1), x**2, x), V),
    "decreasing pieces": (lambda x: -jnp.minimum(x, 0.3 * x), V),
    "huber-like": (lambda x: jnp.where(jnp.abs(x) < 1, x, jnp.sign(x) * (2 * jnp.abs(x) - 1)), V),
    "signed square": (lambda x: x * jnp.abs(x), V),
    "threshold for each element": (lambda x: jnp.where(x > V - 0.5 * np.sign(V), 2 * x + 2, x), V),
    "equality on a whole piece": (lambda x: jnp.where(jnp.sign(x) == 1, 2 * x, 3 * x), V),
    "equality at a point": (lambda x: jnp.where(x == 0, 0, 2 * x), V),
    "a cube by hand": (lambda x: x * x * x, V),
    "relu inside": (lambda x: x + nn.relu(x), V),
    "monotone piece": (lambda x: jnp.where(x > 0, x + x**3, jnp.tanh(x)), V),
    "pieces in another order": (lambda x: jnp.where(x > 0, -x, 1 - x), V),
    "decreasing": (lambda x: jnp.exp(-x) - x, V),
    "normal mixture": (lambda x: special.ndtr((x[:, None] - KNOTS) / 0.8) @ np.full(4, 0.25), V),
    "inverse softplus": (lambda x: x + jnp.log(-jnp.expm1(-x)), UNIT),
    "signs that cancel": (lambda x: x * jnp.exp(x**2 / 10), V),
    "a cubic with no turn": (lambda x: x**3 - x**2 + x, V),
    "a bump": (lambda x: x + 0.5 * x * jnp.exp(-(x**2)), V),
    "Birnbaum and Saunders": (lambda x: (x + jnp.sqrt(x**2 + 1)) ** 2, V),
    "algebraic sigmoid": (lambda x: x / jnp.sqrt(1 + x**2), V),
    "natural domain": (lambda x: x + jnp.log(x), UNIT),
    "softplus and tanh": (lambda x: nn.softplus(x) + jnp.tanh(2 * x), V),
    "interp": (lambda x: jnp.interp(x, KNOTS, np.array([4.0, 1.0, 0.5, -2.0])), V),
    "interp with fill values": (lambda x: jnp.interp(x, KNOTS, KNOTS**3, -20.0, 20.0), V),
    "spline by count": (lambda x: spline(x, *SPLINE), 2 * V),
    "spline by search": (lambda x: spline(x, *SPLINE, search="binary"), 2 * V),
    "vouched": (ppl.monotone(lambda x: x * jnp.exp(x), low=-1), UNIT - 0.5),
    "on a mask": (lambda x: jnp.where(V > 0, x, x + jnp.exp(x)), V),
}


@pytest.mark.parametrize("name", MAPS)
def test_against_the_dense_jacobian(name):
    check_inverse(*MAPS[name])


def test_stop_gradient_does_not_hide_the_slope():
    check_inverse(lambda x: x + lax.stop_gradient(x**3), V, same_values=lambda x: x + x**3)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, a: (a * x + 1) / (x + 5),
        lambda x, a: x - a * jnp.sin(x),
        lambda x, a: jnp.maximum(x, a * x),
        lambda x, a: jnp.where(x > a, jnp.exp(x - a) - 1, x - a),
        lambda x, a: spline(x, a * RAW[0], RAW[1], a * SPLINE[2]),
        lambda x, a: ppl.monotone(lambda v: v * jnp.cosh(a * v))(x),
    ],
)
def test_two_derivatives_in_a_traced_parameter(f):
    def derived(a):
        y = f(V, 0.6)
        total = lambda a: (lambda x, ildj: jnp.sum(x**2) + ildj)(*ppl.inverse_and_ildj(f, V)(y, a=a))
        return jax.vmap(total)(a + np.array([-1e-4, 0, 1e-4])), jax.grad(total)(a), jax.hessian(total)(a)

    (below, at, above), slope, curvature = run(derived, 0.6)
    assert_close([slope, curvature], [(above - below) / 2e-4, (above - 2 * at + below) / 1e-8], 1e-4)


@pytest.mark.parametrize(
    ("f", "y"),
    [
        (lambda x: x / (x - 1), 1.0),
        (lambda x: jnp.where(x > 0, x + 2, x), 1.0),
        (lambda x: jnp.tanh(x) + nn.sigmoid(x), 2.5),
        (lambda x: jnp.interp(x, KNOTS, KNOTS**3), 20.0),
        (ppl.monotone(lambda x: x * jnp.exp(x), low=-1), -0.5),
    ],
)
def test_outside_the_range(f, y):
    assert_close(run(ppl.inverse_and_ildj(f, 0.0), y), (np.nan, -np.inf))
    assert np.isnan(run(ppl.inverse_and_ildj(f, 0.0), np.nan)).all()


@pytest.mark.parametrize(
    ("f", "a"),
    [
        (lambda x, a: 0.1 * x + 0.2 * x - a * x, 0.3),
        (lambda x, a: x - a * jnp.sin(x), 3.0),
        (lambda x, a: jnp.maximum(x, a * x), -0.5),
        (lambda x, a: jnp.interp(x, KNOTS, a * KNOTS**2), 1.0),
        (lambda x, a: spline(x, RAW[0], RAW[1], a * SPLINE[2]), -1.0),
    ],
)
def test_a_fault_in_traced_values_gives_nan(f, a):
    x, ildj = run(lambda a: ppl.inverse_and_ildj(f, V)(np.abs(V), a=a), a)
    assert np.isnan(x).all() and np.isnan(ildj)


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda x: x + 2 * jnp.sin(x), "ppl.monotone"),
        (lambda x: x - 1 / x, "not shown monotone"),  # it rises on both sides of its pole
        (lambda x: x ** np.linspace(2, 3, 5) + x, "not shown monotone"),  # a whole power takes x < 0
        (lambda x: x**3 - x, "not shown monotone"),
        (lambda x: x * nn.sigmoid(x), "not shown monotone"),
        (lambda x: x - 1e-6 * x**2, "not shown monotone"),  # it turns far out
        (lambda x: x - 1.01 * jnp.tanh(1000 * (x - 7)) / 1000, "not shown monotone"),  # or very briefly
        (lambda x: x + jnp.sqrt(x * x), "not shown monotone"),
        (lambda x: jnp.where(x > 1, x - 3, x), "overlap"),
        (lambda x: jnp.abs(x) + 0.5 * x, "overlap"),
        (lambda x: jnp.clip(x, -1, 1), "flat"),
    ],
)
def test_refusals_name_the_line(f, words):
    with pytest.raises(ppl.NonInvertibleError, match=f"(?s){words}") as refusal:
        ppl.inverse(f)(V)
    assert "test_elementwise_maps.py:" in str(refusal.value)


def test_float32_to_full_precision_in_the_tails(float32):
    x = np.array([-1e6, -20, 1e-3, 0.5, 60], np.float32)
    f = lambda x: x + jnp.exp(x)
    found, ildj = run(ppl.inverse_and_ildj(f, reduce_ildj=False), f(x))
    assert found.dtype == ildj.dtype == np.float32
    assert_close((found, ildj), (x, -np.logaddexp(0, x.astype(float))), 1e-6)


def test_the_kink_itself_is_inside_the_range():
    f = lambda x: jnp.where(x > 0.3, 0.1 * 3 + 7 * (x - 0.3), x)
    around = 0.3 + np.arange(-4, 5) * np.spacing(0.3)
    assert_close(run(ppl.inverse(f), around), around, 1e-15)


def test_vouching_checks_its_arguments():
    with pytest.raises(ValueError, match="low < high"):
        ppl.monotone(jnp.exp, low=1, high=0)
    with pytest.raises(TypeError, match="keeps the shape"):
        ppl.inverse(ppl.monotone(jnp.sum))(V)
    assert np.isnan(run(ppl.ildj(ppl.monotone(jnp.cumsum)), np.array([1.0, 2])))


@pytest.mark.parametrize(("centre", "scale"), [(0, 1e-7), (1e4, 1)])
def test_gaps_and_overlaps_are_found_in_any_units(centre, scale, float32):
    f = lambda x, jump: jnp.where(x > centre, x + jump, x)
    ildj = lambda jump: ppl.ildj(f)(centre + jump / 2, jump=jump)
    assert_close(run(jax.vmap(ildj), np.float32([scale, -scale])), np.array([-np.inf, np.nan]))


def test_an_overflow_is_not_taken_for_the_root():
    assert np.isnan(run(ppl.inverse(lambda x: x + jnp.log1p(jnp.exp(2 * x))), 1500.0))


def test_a_failed_assumption_spoils_only_its_own_element():
    x = run(lambda a: ppl.inverse(lambda x: x + a * jnp.tanh(x))(np.zeros(2)), np.array([-2, 0.5]))
    assert_close(x, np.array([np.nan, 0]))


def test_densities_through_tables_and_pieces():
    table = lambda key: jnp.interp(jax.random.uniform(key), np.array([0, 0.5, 1]), np.array([0, 1, 4.0]))
    assert_close(
        run(jax.vmap(ppl.log_prob(table)), np.array([0.5, 2, 5])),
        np.array([np.log(1 / 2), np.log(1 / 6), -np.inf]),
    )
    with pytest.raises(ppl.NoDensityError, match="flat beyond"):
        ppl.log_prob(lambda key: jnp.interp(jax.random.normal(key), KNOTS, 2 * KNOTS))(0.0)
    with pytest.raises(ppl.NoDensityError, match="single points"):
        ppl.log_prob(lambda key: (lambda k: k + jnp.sign(k))(1.0 * jax.random.poisson(key, 2.0)))(0.0)


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (ppl.monotone(lambda x: x - 1 / x, high=0), -1.0),
        (ppl.monotone(lambda x: x + jnp.tan(x), -np.pi / 2, np.pi / 2), 0.5),
        (ppl.monotone(lambda x: x / jnp.sqrt(1 + x * x)), 0.75),
    ],
)
def test_a_pole_or_an_overflow_at_an_end_does_not_mislead(f, x, float32):
    assert_close(run(lambda x: ppl.inverse(f)(f(x)), x), x, 1e-6)


def test_a_root_within_rounding_of_an_end_is_nan_not_impossible():
    logistic = lambda key: (lambda u: jnp.log(u) - jnp.log1p(-u))(jax.random.uniform(key))
    assert_close(run(jax.vmap(ppl.log_prob(logistic)), np.array([-40.0, 40.0])), np.array([-40.0, np.nan]))


def test_a_table_that_turns_back_is_nan_at_any_offset(float32):
    def f(x, values):
        k = jnp.sum(x >= jnp.arange(1, 3))
        return values[k] + (x - k) * (values[k + 1] - values[k])

    assert np.isnan(
        run(lambda v: ppl.ildj(f)(1e4 + 0.75, values=v), np.float32(1e4 + np.array([0, 1, 0.5, 2])))
    )


def test_a_comparison_with_nan_is_not_settled_by_ranges():
    assert np.isnan(run(ppl.ildj(lambda x: jnp.where(jnp.sqrt(x) >= 0, x, -x)), 2.0))


def test_distraxs_spline_with_extreme_bins_in_float32():
    rng = np.random.default_rng(0)
    raw, y = (np.float32(3 * rng.normal(size=shape)) for shape in ((500, 25), 500))

    def both(raw):
        bijector = lambda raw: distrax.RationalQuadraticSpline(raw, -5.0, 5.0)
        derived = ppl.inverse_and_ildj(bijector(raw).forward, reduce_ildj=False)(y)
        return derived, bijector(raw.astype(float)).inverse_and_log_det(y.astype(float))

    (x, ildj), (true_x, true_ildj) = run(both, raw)
    assert_close(x, true_x, 1e-3)
    assert_close(ildj, true_ildj, 0.05)


def test_a_nearly_flat_piece_is_no_rival_to_its_neighbour(float32):
    f = lambda x: jnp.clip(x, -1, 1) + 1e-3 * x
    assert np.isfinite(run(lambda x: ppl.ildj(f)(f(x)), np.linspace(0.999, 1.001, 10_000, dtype=np.float32)))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x + jnp.exp(x),  # from above, Newton's method crawls
        lambda x: jnp.arctan(50 * (x - 3)) + 1e-3 * x,  # it overshoots
        lambda x: jnp.cbrt(x - 3),  # it diverges
        lambda x: (x - 3) ** 3,  # it converges only linearly
    ],
)
def test_roots_that_defeat_plain_newton(f):
    x = np.array([-1e30, -7.0, 0, 2.5, 3 - 1e-9, 3, 3.001, 3.7, 600])
    np.testing.assert_allclose(run(lambda y: ppl.inverse(ppl.monotone(f))(y), f(x)), x, 1e-12, 1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_fused_multiply_add_does_not_lose_the_bracket(dtype, optimised):
    f = lambda x: jnp.arctan(50 * (x - 3)) + 1e-3 * x
    x = np.random.default_rng(0).uniform(-1000, 1000, 20_000).astype(dtype)
    found = jax.jit(lambda x: ppl.inverse(f)(f(x)))(x)
    np.testing.assert_allclose(found, x, 0, 2e4 * np.finfo(dtype).eps)  # a few ulps of y, over the slope


@pytest.mark.parametrize(
    "f",
    [
        lambda x, a: jnp.minimum(x, a),
        lambda x, a: jnp.where(x > a, x, 0),
        lambda x, a: jnp.where(x < 0, x, jnp.where(x < a, 2 * x, 2 * a)),
    ],
)
def test_a_flat_piece_with_a_traced_bound_is_refused(f):
    with pytest.raises(ppl.NonInvertibleError, match="flat"):
        ppl.inverse(f)(V, a=1.0)
