"""The recipes for search."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from benchmarks.pages import recipes
from tests.support import inputs
from tests.support.recipes import LOGITS, compare
from tests.support.reference import assert_trees_close


def test_cosine_similarity(device):
    def reference(queries, vectors):
        lengths = [jnp.linalg.norm(it, axis=-1) for it in (queries, vectors)]
        return lax.top_k(queries @ vectors.T / jnp.outer(*lengths), 5)

    recipe, vectors = recipes()["most_similar"], inputs.normal((300, 64), seed=1)
    compare(lambda *it: list(recipe(*it, 5)), lambda *it: list(reference(*it)), LOGITS, vectors)
    assert [it.tolist() for it in recipe(0 * LOGITS[0], vectors, 2)] == [[0, 0], [0, 1]]


def test_a_vector_quantizer(device):
    def reference(x, codebook):
        codes = jnp.square(x[:, None] - codebook).sum(-1).argmin(-1)
        chosen, fixed = codebook[codes], lax.stop_gradient
        losses = [jnp.square(it).sum(-1).mean() for it in (fixed(x) - chosen, x - fixed(chosen))]
        return x + fixed(chosen - x), codes, losses[0] + losses[1] / 4

    arrays = LOGITS[:, :12] / 4, inputs.normal((30, 12), seed=1) / 4
    compare(recipes()["quantize"], reference, *arrays, atol=1e-4)
    gradients = (
        jax.grad(lambda *it, f=f: f(*it)[2], (0, 1)) for f in (recipes()["quantize"], reference)
    )
    assert_trees_close(*(it(*arrays) for it in gradients))


def test_a_point_clouds_graph_leaves_out_each_point_but_not_its_copies(device):
    def reference(cloud):
        squares = jnp.square(cloud[:, None] - cloud).sum(-1)
        best, indices = lax.top_k(jnp.where(jnp.eye(len(cloud)) > 0, -jnp.inf, -squares), 4)
        return -best, indices

    clouds = inputs.normal((2, 50, 3)) / 4
    clouds[:, 10:17], clouds[:, 30] = clouds[:, 9:10], clouds[:, 2]
    graph = jax.vmap(recipes()["neighbours"], (0, None))
    compare(lambda it: graph(it, 4), jax.vmap(reference), clouds)


def test_the_graphs_of_ragged_clouds(device):
    clouds, sizes = inputs.normal((3, 20, 3)), np.array([20, 9, 3])
    real = np.arange(20) < sizes[:, None]
    graphs = jax.vmap(recipes()["neighbours"], (0, None, 0))(clouds * real[..., None], 4, real)
    for cloud, size, distances, indices in zip(clouds, sizes, *graphs, strict=True):
        squares = np.square(cloud[:size, None] - cloud[:size]).sum(-1)
        order, kept = np.argsort(squares)[:, 1:5], min(4, size - 1)
        np.testing.assert_array_equal(indices[:size, :kept], order)
        assert_trees_close(distances[:size, :kept], np.take_along_axis(squares, order, -1))
        assert (indices[:size, kept:] == -1).all() and np.isposinf(distances[:size, kept:]).all()


def test_a_teachers_top_logits(device):
    def reference(hidden, head):
        logits, tokens = lax.top_k(hidden @ head.T, 5)
        return jax.nn.softmax(logits / 2), tokens

    arrays = LOGITS.reshape(4, 10, 64) / 4, inputs.normal((300, 64), seed=1)
    compare(lambda *it: recipes()["teacher_targets"](*it, 5, 2.0), reference, *arrays)


@pytest.mark.parametrize("dtype", inputs.DTYPES)
def test_a_step_of_k_means(device, dtype):
    """One centre gets no point, and each of the others gets more than 16-bit sums could count."""
    points = (inputs.normal((2, 3000, 2)) + 40).astype(jnp.dtype(dtype))
    centres = np.array([[39, 40], [41, 40.5], [0, 0]], jnp.dtype(dtype))
    flat = np.float64(points).reshape(-1, 2)
    squares = np.square(flat[:, None] - np.float64(centres)).sum(-1)
    means = [flat[squares.argmin(-1) == i].mean(0) for i in (0, 1)]
    moved, inertia = recipes()["k_means_step"](points, centres)
    assert moved.dtype == dtype and inertia == pytest.approx(squares.min(-1).mean(), 1e-5)
    rtol = max(float(jnp.finfo(dtype).eps), 1e-5)
    np.testing.assert_allclose(np.float64(moved), [*means, [0, 0]], rtol)
