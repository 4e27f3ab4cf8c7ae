"""The recipes for sparse attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.pages import recipes
from tests.support import inputs
from tests.support.recipes import LOGITS, compare, largest


@pytest.mark.parametrize(
    "positions", [np.arange(24), np.array([[0], [3], [19]])], ids=["prefill", "decode"]
)
def test_sparse_attention(device, positions):
    scores = inputs.normal((3, positions.shape[-1], 24))

    def reference(queries, keys, values):
        causal = jnp.where(jnp.arange(24) <= positions[..., None], scores, -jnp.inf)
        allowed = (causal >= jnp.sort(causal)[..., -6, None]) & (causal > -jnp.inf)
        return jax.nn.softmax(queries @ keys.mT / 2, where=allowed) @ values

    arrays = (
        0.5 * inputs.normal((3, count, 4), seed=i)
        for i, count in enumerate([scores.shape[1], 24, 24])
    )
    compare(
        lambda *arrays: recipes()["sparse_attention"](scores, positions, *arrays, 6),
        reference,
        *arrays,
    )


def test_the_causal_mask(device):
    scores, causal = LOGITS.reshape(10, 16, 16).round(), np.tri(16, dtype=bool)
    expected = causal & largest(jnp.where(causal, scores + 0.5, -jnp.inf), 5)
    np.testing.assert_array_equal(recipes()["causal_mask"](scores + 0.5, 5), expected)


def indexer_inputs(count, keys, dtype="float32"):
    """Small integers, so that every score is exact and many tie."""
    shapes = (count, 3, 8), (count, 3), (keys, 8)
    return [inputs.tied(it, seed=i).astype(jnp.dtype(dtype)) for i, it in enumerate(shapes)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("block", [0, 7, 10, 99])  # Under one query, uneven, even, and all.
def test_the_indexer_from_its_queries_and_keys(device, block, dtype):
    arrays, positions = indexer_inputs(30, 64, dtype), 2 * np.arange(30)
    chosen = recipes()["index_keys"](*arrays, positions, 9, most_products=block * 3 * 64)
    queries, weights, keys = map(np.float64, arrays)
    for query, scales, position, found in zip(queries, weights, positions, chosen, strict=True):
        scores = scales @ np.maximum(query @ keys[: position + 1].T, 0)
        best = np.argsort(-scores, stable=True)[:9].tolist()
        assert sorted(found[: len(best)].tolist()) == sorted(best)
        assert found[len(best) :].tolist() == [-1] * (9 - len(best))


def test_the_indexers_memory_does_not_grow_with_the_queries(device):
    """All its products would take 4 TiB."""
    count, heads = 2**17, 64
    shapes = (count, heads, 128), (count, heads), (count, 128)
    arrays = [jax.ShapeDtypeStruct(it, "float32") for it in shapes]
    index = jax.jit(lambda *it: recipes()["index_keys"](*it, jnp.arange(count), 2048))
    assert index.lower(*arrays).compile().memory_analysis().temp_size_in_bytes < 3 * 2**30
