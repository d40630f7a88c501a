import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.scipy import linalg
from scipy import stats

import ppl
from tests.inversion.oracles import assert_close, check_inverse, run

rng = np.random.default_rng(1)
A, B = rng.normal(size=(2, 3, 3))
STACK, X, CUBE = rng.normal(size=(2, 3, 3)), rng.normal(size=(2, 3)), rng.normal(size=(2, 4, 3))
LONG, COVARIANCE = rng.normal(size=12), A @ A.T + np.eye(3)
KERNEL = rng.normal(size=(2, 2, 3, 3)) / 4 + np.eye(2)[:, :, None, None] * np.pad([[2.0]], 1)

MAPS = {
    "batched": (lambda x: jnp.einsum("bij,bkj->ikb", STACK, x), CUBE),
    "two contracted axes": (lambda x: jnp.tensordot(x, np.kron(A[:2, :2], B).reshape(2, 3, 6), 2), X),
    "upper triangular": (lambda x: x @ np.triu(A), X),
    "solve of a stack": (lambda x: jnp.linalg.solve(STACK, x[..., None]), X),
    "solve for columns": (lambda x: linalg.solve(A, x.T), X),
    "cho_solve": (lambda x: linalg.cho_solve(linalg.cho_factor(COVARIANCE), x.T), X),
    "unit triangle on the right": (
        lambda x: lax.linalg.triangular_solve(A, x, lower=True, unit_diagonal=True),
        X,
    ),
    "residual": (lambda x: x + x @ A, CUBE),
    "a matrix for each row": (lambda x: x * X + x @ A, X),
    "along the first axis": (lambda x: x - 0.3 * x.mean(0) + jnp.roll(x, 1, 0) / 4, CUBE),
    "mapped rotation": (lambda x: (x[0] + 2 * x[1], x[0] - x[1]), (X, X**2)),
    "partly known": (lambda x: jnp.append(jnp.exp(x[:1]), A[1:] @ x), X[0]),
    "spatial convolution": (lambda x: lax.conv(x, KERNEL, (1, 1), "SAME"), rng.normal(size=(2, 2, 2, 3))),
    "differences": (lambda x: jnp.diff(x, prepend=1.0), LONG),
    "differences from the end": (lambda x: jnp.diff(x, axis=1, append=0.0), CUBE),
    "first value and differences": (lambda x: (x[0], x[1:] - x[:-1]), LONG),
    "moving average": (lambda x: x + 0.5 * jnp.pad(x[:-1], (1, 0)), LONG),
    "complex transform": (lambda x: jnp.fft.ifft2(jnp.fft.fft2(x) * (2 + 1j * X)).real, X),
    "odd real transform": (lambda x: jnp.fft.irfft(jnp.fft.rfft(x) / (2 + X[:, :2]), 3), X),
}


@pytest.mark.parametrize("name", MAPS)
def test_against_the_dense_jacobian(name):
    check_inverse(*MAPS[name])


def primitives(function, *args):
    def walk(jaxpr):
        for equation in jaxpr.eqns:
            yield equation.primitive.name, equation.outvars[0].aval.shape
            for inner in jax.tree.leaves(list(equation.params.values())):
                yield from walk(getattr(inner, "jaxpr", inner)) if hasattr(inner, "eqns") else ()

    return list(walk(jax.make_jaxpr(function)(*args).jaxpr))


@pytest.mark.parametrize("f", [lambda x, w: x @ w, lambda x, w: x + x @ w])
def test_one_factorisation_serves_every_row(f):
    rows = jax.ShapeDtypeStruct((10_000, 3), float)
    used = primitives(lambda y, w: ppl.ildj(f)(y, w=w), rows, A)
    assert [shape[-2:] for name, shape in used if name == "lu" and np.prod(shape) == 9] == [(3, 3)]


def test_a_cholesky_factor_is_not_factorised_again():
    sampler = lambda key, covariance: jnp.linalg.cholesky(covariance) @ random.normal(key, (3,))
    names = [name for name, _ in primitives(ppl.log_prob(sampler), X[0], COVARIANCE)]
    assert names.count("cholesky") == 1 and "lu" not in names
    assert_close(
        run(ppl.log_prob(sampler), X[0], COVARIANCE), stats.multivariate_normal(cov=COVARIANCE).logpdf(X[0])
    )


@pytest.mark.parametrize(
    "f", [lambda x, w: x @ w, lambda x, w: jnp.linalg.solve(w.T, x.T).T, lambda x, w: x @ (w - np.eye(3)) + x]
)
def test_second_derivatives_in_the_matrix(f):
    def by_hand(w):
        jacobian = jax.jacfwd(lambda row: f(row[None], w)[0])(X[0])
        return jnp.sum(jnp.linalg.solve(jacobian, X.T) ** 2) - 2 * jnp.linalg.slogdet(jacobian)[1]

    derived = lambda w: (lambda x, ildj: jnp.sum(x**2) + ildj)(*ppl.inverse_and_ildj(f)(X, w=w))
    assert_close(*run(lambda w: [jax.hessian(g)(w) for g in (derived, by_hand)], A), 1e-8)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_singular_is_nan_at_any_scale_and_badly_scaled_is_not(dtype):
    rng = np.random.default_rng(0)
    left, right, full = (rng.normal(size=(2000, *shape)) for shape in ((4, 3), (3, 4), (4, 4)))
    rows, columns = 10.0 ** rng.integers(-6, 7, (2, 2000, 4, 1))
    matrices = (rows * np.stack([left @ right, full + 6 * np.eye(4)]) * columns.mT).astype(dtype)
    ildj = lambda w: ppl.ildj(lambda x: w @ x)(np.ones(4, dtype))
    singular, regular = run(jax.vmap(jax.vmap(ildj)), matrices)
    assert np.isnan(singular).all() and regular.dtype == dtype
    assert_close(
        regular, -np.linalg.slogdet(matrices[1].astype(float))[1], 1e-2 if dtype == np.float32 else 1e-9
    )


def test_structured_maps_have_no_size_limit():
    x = rng.normal(size=50_000)
    spectrum = 2 + np.cos(np.arange(25_001))
    f = lambda x: jnp.diff(jnp.fft.irfft(jnp.fft.rfft(x) * spectrum), prepend=0.0)
    expected = -np.log(np.concatenate([spectrum, spectrum[1:-1]])).sum()
    assert_close(run(lambda x: ppl.inverse_and_ildj(f)(f(x)), x), (x, expected), 1e-9)


@pytest.mark.parametrize(
    ("f", "size", "words"),
    [
        (lambda x: jnp.convolve(x, np.array([0.2, 1, 0.3]), "same"), 100_000, "the limit is a side of 2048"),
        (lambda x: jax.scipy.sparse.linalg.cg(COVARIANCE, x, maxiter=1)[0], 3, "not a solve by LU"),
    ],
)
def test_refusals(f, size, words):
    with pytest.raises(ppl.NonInvertibleError, match=words):
        ppl.inverse(f)(np.ones(size))


def test_counts_are_not_mixed_with_densities():
    def sampler(key):
        a, b = random.split(key)
        return A[:2, :2] @ jnp.array([random.poisson(a, 2.0), random.normal(b)])

    with pytest.raises(ppl.NoDensityError, match="mixes the elements"):
        ppl.log_prob(sampler)(np.ones(2))


def test_a_matrix_that_is_singular_by_cancellation_gives_nan():
    projection = lambda u: ppl.ildj(lambda x: x - u * (u @ x) / (u @ u))(np.ones(2))
    assert np.isnan(run(jax.vmap(projection), rng.normal(size=(200, 2)))).all()


@pytest.mark.parametrize("solve", [jnp.linalg.solve, linalg.solve_triangular])
def test_a_row_outside_the_range_leaves_the_others(solve):
    x = run(ppl.inverse(lambda x: jnp.exp(solve(np.triu(A), x.T).T)), np.array([[1, 2, 3], [1, 2, -3.0]]))
    assert_close(x, np.array([np.triu(A) @ np.log([1, 2, 3]), np.full(3, np.nan)]))


@pytest.mark.parametrize("shift", [1, -1])
def test_an_ill_conditioned_triangle_is_not_singular(shift):
    f = lambda x: x + 2 * lax.pad(x, 0.0, [(shift, -shift, 0)])
    x = np.eye(100)[50]
    assert_close(run(lambda x: ppl.inverse_and_ildj(f)(f(x)), x), (x, 0.0))
