"""The recipes for masks and sparsity."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from benchmarks.pages import recipes
from tests.support import inputs
from tests.support.recipes import LOGITS, compare, largest


def test_batch_top_k(device):
    def reference(x, encoder, decoder):
        latents = x @ encoder
        return (
            jnp.where(latents >= jnp.sort(latents.ravel())[-4 * 9 * 10], jax.nn.relu(latents), 0)
            @ decoder
        )

    shapes = [(10, 9, 4), (4, 64), (64, 4)]
    arrays = (0.2 * inputs.normal(shape, seed=i) for i, shape in enumerate(shapes))
    compare(lambda *arrays: recipes()["reconstruct_batch"](*arrays, 4), reference, *arrays)


@pytest.mark.parametrize(("step", "kept"), [(0, 2560), (5, 768), (10, 512), (99, 512)])
def test_pruning_on_a_schedule(device, step, kept):
    compare(
        lambda x: jax.jit(recipes()["prune"])(x, step, 10, 0.8),
        lambda x: x * largest(abs(x).ravel(), kept).reshape(x.shape),
        LOGITS.round(1),
    )


def test_two_of_four(device):
    compare(
        recipes()["two_of_four"],
        lambda x: x * largest(abs(x).reshape(-1, 4), 2).reshape(x.shape),
        LOGITS.round(),
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gradient_compression_sends_the_largest_and_keeps_the_rest(device, dtype):
    residual = np.zeros((6, 50), np.float32)
    for step in range(3):
        gradient = inputs.normal((6, 50), dtype, seed=step)
        total = (np.float32(gradient) + np.asarray(residual)).ravel()
        values, places, residual = recipes()["compress"](gradient, residual, 20)
        best = np.argsort(-abs(total), stable=True)[:20]
        assert sorted(places.tolist()) == sorted(best)
        np.testing.assert_array_equal(values, total[np.asarray(places)])
        total[best] = 0
        np.testing.assert_array_equal(residual, total.reshape(6, 50))


def test_the_top_k_activation(device):
    compare(lambda x: recipes()["top_k_activation"](x, 7), lambda x: x * largest(x, 7), LOGITS)


def test_the_median_of_four_numbers_and_of_a_row_with_nans(device):
    quantile, nans = recipes()["quantile"], jnp.array([jnp.nan, -jnp.nan, 1, 2, 3])
    median, gradient = jax.value_and_grad(quantile)(jnp.array([1.0, 2, 3, 10]))
    assert (median, gradient.tolist()) == (2.5, [0, 0.5, 0.5, 0])
    assert jnp.isnan(quantile(nans)) and quantile(nans, ignore_nans=True) == 2
    assert quantile(jnp.array([-jnp.inf, 1, jnp.inf])) == 1


@pytest.mark.parametrize("ignore_nans", [False, True])
@pytest.mark.parametrize(("axis", "dtype"), [(0, "float32"), (1, "bfloat16"), (-1, "float16")])
def test_quantiles(device, axis, dtype, ignore_nans):
    """The rows have ties, a few NaNs of either sign, or only NaNs."""
    x = 0.5 + 3 * inputs.normal((12, 9, 20)).round()
    x[1, 2, :], x[3, :, 4], x[:, 5, 6], x[7, 7, 7] = np.nan, np.nan, np.nan, -np.nan
    x = x.astype(jnp.dtype(dtype))
    # From jax 0.12, `jnp.quantile` may give its gradient to any of the ties. Ranks have no ties.
    ranks = np.float32(x).argsort(axis, stable=True).argsort(axis)
    ranks = np.where(np.isnan(x), np.nan, ranks).astype(np.float32)

    def with_gradient(function):
        def run(x, q):
            found, pull_back = jax.vjp(lambda x: function(x, q, axis=axis), x)
            return found, jnp.nan_to_num(*pull_back(jnp.where(jnp.isnan(found), 0, 1 + 0 * found)))

        return jax.jit(run)

    ours = with_gradient(partial(recipes()["quantile"], ignore_nans=ignore_nans))
    theirs = with_gradient(jnp.nanquantile if ignore_nans else jnp.quantile)
    for q in (0.0, 0.3, 0.5, 0.99, 1.0):
        value, gradient = theirs(np.float32(x), q)[0], theirs(ranks, q)[1]
        for found, expected in zip(ours(x, q), (value, gradient), strict=True):
            assert found.dtype == dtype
            rtol = float(jnp.finfo(dtype).eps)
            np.testing.assert_allclose(np.float32(found), expected, rtol=rtol, atol=1e-5)


def test_sparse_autoencoder(device):
    def reference(x, encoder, decoder):
        latents = x @ encoder
        active = latents >= lax.top_k(latents, 4)[0][:, -1:]
        return jnp.where(active, jax.nn.relu(latents), 0) @ decoder

    arrays = (
        0.2 * inputs.normal(shape, seed=i) for i, shape in enumerate([(9, 4), (4, 64), (64, 4)])
    )
    compare(lambda *arrays: recipes()["reconstruct"](*arrays, 4), reference, *arrays)


@pytest.mark.parametrize("dtype", inputs.DTYPES)
def test_top_k_under_a_boolean_mask(device, dtype):
    """Rows allow from none to most of their elements, and many of those are -inf or NaN."""
    x = inputs.tied((3, 40, 64)).astype(jnp.dtype(dtype))
    x[..., 1::2], x[..., 4::8] = -np.inf, -np.nan
    x.view(f"int{8 * x.itemsize}")[..., 62] = -1  # The last float of all in total order.
    allowed = np.random.default_rng(0).random((40, 64)) < np.linspace(0, 0.9, 40)[:, None] ** 2
    allowed[1, 62] = True
    values, indices = map(np.asarray, jax.jit(lambda x: recipes()["top_k_where"](x, 9, allowed))(x))
    assert values.dtype == dtype
    for at in np.ndindex(3, 40):
        row, places = np.float32(x[at]), np.flatnonzero(allowed[at[1]])
        best = places[np.argsort(-row[places], stable=True)][:9].tolist()  # NaNs come last.
        assert indices[at].tolist() == best + [-1] * (9 - len(best))
        expected = [*row[best], *[-np.inf] * (9 - len(best))]
        np.testing.assert_array_equal(np.float32(values[at]), expected)


def test_only_allowed_winners_get_a_gradient(device):
    x, allowed = jnp.array([5.0, 1, 4, 2]), np.array([False, True, False, True])
    _, pull_back = jax.vjp(lambda x: recipes()["top_k_where"](x, 3, allowed)[0], x)
    assert pull_back(jnp.array([1.0, 2, 3]))[0].tolist() == [0, 2, 0, 1]
