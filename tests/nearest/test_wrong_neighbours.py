"""Tables on which a search that ranks by a rounded product returns the wrong neighbours."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jax_topk
from jax_topk._reference.oracle import nearest as nearest_oracle
from tests.support import points, reference


def padded(value, z, rng):
    z[rng.random(len(z)) < 0.1] = value
    return z


def with_a_missing_value_code(z, _):
    z[17, 3] = 2**31 - 1
    return z


def with_first_column(change, z, _):
    z[:, 0] = change(z[:, 0])
    return z


def clusters(z, rng):
    return z + 1000 * rng.normal(size=(10, z.shape[1]))[rng.integers(10, size=len(z))]


def with_near_copies(z, _):
    z[1::2] = z[::2] + 1e-3 * z[1::2]
    return z


def ids(column):
    return 1e4 * np.arange(len(column))


TABLES = {  # From normal noise: how, N, d, k and the dtype.
    **{
        f"padded with {it}": (partial(padded, it), 20_000, 128, 10, "float32")
        for it in (1e4, 1e6, 1e9)
    },
    "a missing-value code": (with_a_missing_value_code, 50_000, 16, 10, "float32"),
    "an unscaled column": (
        partial(with_first_column, lambda it: 1e5 * it),
        50_000,
        16,
        10,
        "float32",
    ),
    "tight clusters": (clusters, 20_000, 128, 10, "float32"),
    "near copies": (with_near_copies, 20_000, 768, 1, "float32"),
    "an offset column": (
        partial(with_first_column, lambda it: it + 3000),
        20_000,
        128,
        10,
        "bfloat16",
    ),
    "a column of ids": (partial(with_first_column, ids), 20_000, 16, 1, "float64"),
}


@pytest.fixture
def sizes(implementation):
    """The queries, and what N is divided by. The emulator gets a small search, with a filter."""
    if jax.config.jax_default_device.platform == "gpu":
        yield 1024, 1
    elif implementation is None:
        yield 32, 1
    else:
        with points.by_kernels():
            yield 12, 16


@pytest.fixture
def nearest(implementation, sizes):
    return partial(jax_topk.nearest, implementation=implementation)


def check(queries, vectors, k, result, metric="l2", where=None):
    """Up to 64 of the queries, since float64 takes long."""
    some = slice(None, None, max(len(queries) // 64, 1))
    nearest_oracle.check(
        queries[some], vectors, k, [np.asarray(it)[some] for it in result], metric, where
    )


def normal(n, d, seed=0):
    return np.random.default_rng(seed).normal(size=(n, d))


@pytest.mark.parametrize("name", TABLES)
def test_a_table_searched_for_its_own_rows(nearest, sizes, name):
    (make, n, d, k, dtype), (count, divisor) = TABLES[name], sizes
    vectors = make(normal(n // divisor // 2 * 2, d), np.random.default_rng(1)).astype(
        jnp.dtype(dtype)
    )
    with jax.enable_x64(dtype == "float64"):
        distances, indices = map(np.asarray, nearest(vectors[:count], vectors, k))
    check(vectors[:count], vectors, k, (distances, indices))
    assert not distances[:, 0].any() and (vectors[indices[:, 0]] == vectors[:count]).all()


def test_one_far_vector_among_five(nearest):
    vectors = np.zeros((5, 9), np.float32)
    vectors[:, 0] = 0, 1, 2, 3, 1e5
    assert nearest(vectors, vectors, 1)[1].ravel().tolist() == [0, 1, 2, 3, 4]


def test_places_by_their_unit_vectors(nearest, sizes):
    count, divisor = sizes
    north, east = np.radians(
        np.random.default_rng(0).uniform(40, 45.6, (2, count + 19_000 // divisor))
    )
    units = np.stack(
        [np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], -1
    )
    queries, vectors = np.split(units.astype(np.float32), [count])
    result = nearest(queries, vectors, 1, metric="dot")
    check(queries, vectors, 1, result, "dot")
    kilometres = 6371 * np.sqrt(nearest_oracle.scores(units[:count], units[count:], "l2"))
    found = np.take_along_axis(kilometres, np.asarray(result[1]), -1)[:, 0]
    assert (found - kilometres.min(axis=-1)).max() < 4


@pytest.mark.parametrize("metric", points.METRICS)
def test_tiny_queries_among_huge_vectors(nearest, sizes, metric):
    queries = np.float32(1e-24 * normal(sizes[0], 64, 1))
    vectors = np.float32(1e9 * normal(20_000 // sizes[1], 64))
    check(queries, vectors, 10, nearest(queries, vectors, 10, metric=metric), metric)


def test_equal_vectors_and_zero_queries(nearest, sizes):
    queries, vectors = points.make("normal", sizes[0], 20_000 // sizes[1], 64)
    first = [list(range(10))] * sizes[0]
    for metric in points.METRICS:
        assert nearest(queries, 0 * vectors + vectors[0], 10, metric=metric)[1].tolist() == first
    assert nearest(0 * queries, vectors, 10, metric="dot")[1].tolist() == first


def test_a_padded_cloud(nearest):
    cloud = np.float32(normal(32, 3))
    distances, indices = nearest(cloud, cloud, 16, where=np.arange(32) < 7)
    assert np.sort(indices[:, :7]).tolist() == [list(range(7))] * 32
    assert indices[:, 7:].tolist() == [[-1] * 9] * 32 and np.isposinf(distances[:, 7:]).all()


def test_a_fiftieth_of_the_vectors(nearest, sizes):
    queries, vectors = points.make("normal", sizes[0], 20_000 // sizes[1], 128)
    where = np.random.default_rng(0).random(len(vectors)) < 0.02
    check(queries, vectors, 10, nearest(queries, vectors, 10, where=where), where=where)


def rounding(search):
    return lambda *arrays: search(*(it.astype("bfloat16") for it in arrays), 10)


def test_a_cast_in_the_same_program(nearest, sizes):
    vectors = np.float32(10 + normal(65536 // sizes[1] // 2 ** (sizes[1] > 1), 64))
    result = jax.jit(rounding(nearest))(vectors[: sizes[0]], vectors)
    rounded = vectors.astype(jnp.bfloat16)
    check(rounded[: sizes[0]], rounded, 10, result)
    assert not np.asarray(result[0])[:, 0].any()


def test_nothing_but_a_barrier_reads_16_bit_inputs():
    arrays = [jax.ShapeDtypeStruct((it, 64), "bfloat16") for it in (1024, 65536)]
    text = reference.cuda_text(partial(jax_topk.nearest, k=10), *arrays)
    for array in arrays:
        barrier = re.search(rf"optimization_barrier (%\w+) : tensor<{len(array)}x64xbf16>", text)
        rest = text[barrier.end() :].partition("func.func")[0]
        rest = re.sub(r'program = "[^"]*"', "", rest)
        assert not re.search(rf"{barrier[1]}\b", rest) and "custom_call" in rest


def test_checkify_finds_no_fault(nearest):
    def loss(x):
        return nearest(x, x, 2)[0].sum()

    for function in (loss, jax.grad(loss)):
        error, _ = checkify.checkify(function, checkify.index_checks)(jnp.ones((6, 3)))
        assert error.get() is None


def test_43_gib_of_vectors_are_not_copied(device):
    arrays = [jax.ShapeDtypeStruct((it, 768), "float32") for it in (256, 15_000_000)]
    compiled = jax.jit(partial(jax_topk.nearest, k=10)).lower(*arrays).compile()
    points.assert_within_the_bound(compiled, *arrays, 10)


def test_the_gradient_of_many_clouds_keeps_to_the_memory_bound(device):
    clouds = jax.ShapeDtypeStruct((64, 8192, 64), "float32")
    graphs = jax.vmap(lambda it: jax_topk.nearest(it, it, 64)[0])
    compiled = jax.jit(jax.grad(lambda it: jnp.square(graphs(it)).sum())).lower(clouds).compile()
    points.assert_within_the_bound(compiled, clouds, clouds, 64, gradients=True)
