"""`jax_topk.nearest` against float64, in plain JAX and on the kernels."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_topk
from jax_topk._ops.nearest import search
from jax_topk._plans.nearest import method
from jax_topk._reference.oracle import nearest as nearest_oracle
from jax_topk._runtime import gpus
from jax_topk._runtime.manifest import NoKernel
from tests.support import inputs, planning, points, reference, transformations

FILTERS = [  # Where it runs, its name, d and the dtype. The widths have every alignment.
    *(
        pytest.param("cpu", *it, marks=pytest.mark.plain)
        for it in (
            ("direct", 3, "float32"),
            ("xla", 20, "float32"),
            ("xla", 44, "bfloat16"),
        )
    ),
    *(
        pytest.param(place, *it, marks=[pytest.mark.gpu] * (place == "gpu"))
        for place in ("emulator", "gpu")
        for it in (
            ("direct", 35, "float16"),
            ("differences", 3, "float32"),
            ("products", 21, "float32"),
            ("products", 44, "bfloat16"),
            ("xla", 12, "float32"),
            ("xla", 31, "bfloat16"),
        )
    ),
    *(
        pytest.param("gpu", *it, marks=pytest.mark.gpu)
        for it in (
            ("raw", 200, "float32"),
            ("raw", 72, "bfloat16"),
            ("raw", 16, "float16"),
            ("prepared", 200, "bfloat16"),
            ("prepared", 64, "float16"),
            ("copied", 77, "float32"),
            ("copied", 301, "bfloat16"),
        )
    ),
]
by_each_filter = pytest.mark.parametrize(
    ("implementation", "name", "d", "dtype"), FILTERS, indirect=["implementation"]
)


@pytest.fixture
def nearest(implementation):
    with points.by_kernels():
        yield partial(jax_topk.nearest, implementation=implementation)


def on_a_gpu():
    return jax.config.jax_default_device.platform == "gpu"


@pytest.mark.parametrize("metric", points.METRICS)
@by_each_filter
def test_every_kind_of_data(implementation, name, d, dtype, metric):
    """Each kind comes with all the vectors allowed, and then with a filter."""
    with points.by(name, "products") as taken:
        for seed, kind in enumerate(points.KINDS):
            print(kind)
            arrays = points.make(kind, 70 if on_a_gpu() else 5, 1203, d, dtype)
            for where in (np.ones(1203, bool), points.where(1203, seed)):
                points.check(*arrays, 9, metric, implementation, where)
    assert taken == {"products" if (name, metric) == ("differences", "dot") else name}


@by_each_filter
def test_parts_and_chunks(implementation, name, d, dtype):
    """The last of each overlaps the one before, and ties go to the lowest index across them."""
    metric, count = points.METRICS[d % 2 == 0], 67 if on_a_gpu() else 11
    queries, vectors = points.make("small integers", count, 1501, d, dtype)
    expected = nearest_oracle.winners(nearest_oracle.scores(queries, vectors, metric), 10, metric)
    with points.small_tiles(5, 400), points.by(name):
        _, indices = points.check(queries, vectors, 10, metric, implementation)
        np.testing.assert_array_equal(indices, expected)
        for kind in ("copies", "opposed", "padded", "bad queries", "mostly bad vectors"):
            points.check(*points.make(kind, count, 1501, d, dtype), 10, metric, implementation)


@by_each_filter
def test_clouds_with_their_own_filters_in_chunks(implementation, name, d, dtype):
    kinds, count = ("a table", "copies", "mostly bad vectors", "normal"), 140 if on_a_gpu() else 5
    clouds = [
        (*points.make(it, count, 700, d, dtype), points.where(700, i)) for i, it in enumerate(kinds)
    ]
    run = jax.vmap(
        lambda *it: jax_topk.nearest(*it[:2], 6, where=it[2], implementation=implementation)
    )
    with points.small_tiles(2 * count, 360), points.by(name):
        results = run(*map(np.stack, zip(*clouds, strict=True)))
    for (queries, vectors, where), *result in zip(clouds, *results, strict=True):
        nearest_oracle.check(queries, vectors, 6, result, "l2", where)


@by_each_filter
def test_a_tiny_k_for_many_queries(implementation, name, d, dtype):
    """The kernels then give each query a subwarp, and not a block."""
    metric, k = points.METRICS[d % 2 == 0], 1 + d % 3 % 2
    with planning.forced(prefers_closest=True), points.small_tiles(99, 208), points.by(name):
        for seed, kind in enumerate(points.KINDS):
            print(kind)
            arrays = points.make(kind, 70 if on_a_gpu() else 9, 403, d, dtype)
            where = points.where(403, seed) | (seed % 3 == 0)
            points.check(*arrays, k, metric, implementation, where)
        run = partial(jax_topk.nearest, k=k, metric=metric, implementation=implementation)
        text = jax.jit(run).lower(*arrays).as_text()
    assert ("jax_topk_closest" in text) == (implementation == "cuda" and name != "direct")


@pytest.mark.parametrize(("count", "k"), [(3, 40), (2, 700), (1100, 3)])
def test_hard_queries_with_a_large_k_or_in_several_bands(kernels, count, k):
    """Half of the vectors are copies of one, so no bound can tell them apart."""
    n = 3000 if count < 9 or kernels == "gpu" else 120
    queries, vectors = points.make("normal", count, n, 12)
    vectors[::2], queries[::7] = 9, 8.5
    with points.by("products", group=4):
        points.check(queries, vectors, k, "l2", "cuda")


@pytest.mark.parametrize(("name", "metric"), [("direct", "dot"), ("xla", "l2"), ("xla", "dot")])
@pytest.mark.parametrize("dtype", inputs.DTYPES[:2])
@pytest.mark.parametrize(("count", "n", "d"), [(8, 4096, 1024), (256, 512, 64), (1024, 16, 16)])
def test_a_products_nans_rank_last_and_its_zeros_tie(
    implementation, count, n, d, dtype, name, metric
):
    """On a GPU, `topk` reads the product as the hardware wrote it."""
    if not on_a_gpu():
        count, n, d = min(count, 20), min(n, 64), min(d, 256)
    with points.by(name):
        for kind in ("mostly bad vectors", "bad queries", "zeros", "opposed"):
            queries, vectors = points.make(kind, count, n, d, dtype)
            queries[:2] = [[0.0], [-0.0]]
            result = jax_topk.nearest(
                queries, vectors, 9, metric=metric, implementation=implementation
            )
            nearest_oracle.check(queries[:16], vectors, 9, [it[:16] for it in result], metric)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", inputs.DTYPES)
@pytest.mark.parametrize(("count", "d"), [(16, 768), (300, 4096), (16, 16384)])
def test_a_long_sum_of_positive_products(count, d, dtype):
    """The tensor cores truncate, so their errors do not cancel."""
    arrays = [abs(it) for it in points.make("normal", count, 2000, d, dtype)]
    result = jax_topk.nearest(*arrays, 9, metric="dot", implementation="cuda")
    nearest_oracle.check(arrays[0][:8], arrays[1], 9, [it[:8] for it in result], "dot")


def test_constant_inputs_with_nans(implementation):
    """XLA could multiply them while it compiles."""
    queries, vectors = points.make("mostly bad vectors", 9, 40, 16)
    run = partial(jax_topk.nearest, queries, vectors, 9, implementation=implementation)
    with points.by("direct"):
        result = jax.jit(partial(run, metric="dot"))()
    nearest_oracle.check(queries, vectors, 9, result, "dot")


def test_a_short_last_group_repeats_no_vector_among_nans(kernels):
    queries, vectors = points.make("normal", 3, 13, 16)
    vectors[:12] = np.nan
    with points.by("products", group=4):
        assert points.check(queries, vectors, 3, "dot", "cuda")[1].tolist() == [[12, 0, 1]] * 3


@pytest.mark.parametrize("d", [2, 16])
def test_points_one_apart_far_from_the_origin(nearest, d):
    line = np.full((1600, d), 1e4, np.float32)
    line[:, 0] += np.arange(1600)
    distances, indices = nearest(np.tile(line[0], (40, 1)), line, 16)
    np.testing.assert_array_equal(distances, np.tile(np.arange(16) ** 2, (40, 1)))
    np.testing.assert_array_equal(indices, np.tile(np.arange(16), (40, 1)))


@pytest.mark.parametrize("metric", points.METRICS)
def test_copies_of_one_vector(nearest, metric):
    queries, vectors = points.make("normal", 37, 1, 100)
    _, indices = nearest(queries, np.tile(vectors, (2999, 1)), 5, metric=metric)
    np.testing.assert_array_equal(indices, np.tile(np.arange(5), (37, 1)))


def test_a_huge_vector_harms_no_other(nearest):
    queries, vectors = points.make("far from the origin", 33, 1203, 20)
    spoiled = np.concatenate([vectors, np.full((1, 20), 1e30, np.float32)])
    nearest_oracle.check(queries, vectors, 9, nearest(queries, spoiled, 9))


@pytest.mark.parametrize(
    ("count", "n", "d", "k"), [(1, 1, 1, 1), (40, 70, 9, 70), (40, 900, 300, 3), (5, 5000, 1, 4500)]
)
def test_extreme_shapes(implementation, count, n, d, k):
    for metric in points.METRICS:
        points.check(*points.make("normal", count, n, d), k, metric, implementation)


@pytest.mark.parametrize(
    ("n", "d", "k", "most"), [(7000, 9, 6000, 7000), (900, 9, 700, 200), (60, 17000, 3, 60)]
)
def test_more_winners_or_columns_than_a_block_or_a_chunk_holds(nearest, n, d, k, most):
    queries, vectors = points.make("near copies", 2, n, d)
    with points.small_tiles(9, most):
        nearest_oracle.check(queries, vectors, k, nearest(queries, vectors, k))


@pytest.mark.parametrize(
    ("shape", "k"), [((6,), 2), ((2, 3, 7, 6), 2), ((0, 6), 2), ((4, 6), 0)], ids=str
)
def test_any_leading_axes(nearest, shape, k):
    queries, vectors = inputs.normal(shape), inputs.normal((500, 6), seed=1)
    result = nearest(queries, vectors, k)
    assert [(it.shape, it.dtype) for it in result] == [
        ((*shape[:-1], k), dtype) for dtype in (np.float32, np.int32)
    ]
    if queries.size and k:
        flat = [it.reshape(-1, k) for it in result]
        nearest_oracle.check(queries.reshape(-1, 6), vectors, k, flat)


@pytest.mark.parametrize(("d", "metric"), [(3, "l2"), (24, "l2"), (24, "dot")])
@pytest.mark.parametrize(
    "dtypes",
    [
        ("float32", "bfloat16"),
        ("bfloat16", "float16"),
        ("float16", "float32"),
        ("float8_e4m3fn",) * 2,
        ("float64",) * 2,
    ],
    ids=str,
)
def test_other_dtypes(implementation, dtypes, d, metric):
    """float64 keeps differences that float32 would lose."""
    offset = 1e9 * (dtypes[0] == "float64")
    made = points.make("normal", 9, 900, d, "float64")
    queries, vectors = (
        (it + offset).astype(jnp.dtype(to)) for it, to in zip(made, dtypes, strict=True)
    )
    for name in points.FILTERS if on_a_gpu() else ["differences" if d == 3 else "products"]:
        with jax.enable_x64(), points.by(name, "xla"):
            points.check(queries, vectors, 4, metric, implementation)


@pytest.mark.parametrize("d", [3, 12])
@pytest.mark.parametrize("in_axes", [(0, 0), (1, None), (None, 1)], ids=str)
def test_vmap(nearest, in_axes, d):
    clouds = [
        np.stack(it)
        for it in zip(*(points.make("normal", 25, 700, d, seed=i) for i in range(3)), strict=True)
    ]
    arguments = [
        it[0] if at is None else np.moveaxis(it, 0, at)
        for it, at in zip(clouds, in_axes, strict=True)
    ]
    with points.small_tiles(40, 256):
        results = jax.vmap(partial(nearest, k=4), in_axes)(*arguments)
    for i in range(3):
        cloud = [it[0 if at is None else i] for it, at in zip(clouds, in_axes, strict=True)]
        nearest_oracle.check(*cloud, 4, [it[i] for it in results])


def test_nested_vmap_is_one_launch_for_all_the_clouds(kernels):
    """The middle level shares its vectors."""
    clouds = inputs.normal((2, 3, 600, 3))
    graph = partial(jax_topk.nearest, k=5, implementation="cuda")
    run = jax.jit(jax.vmap(jax.vmap(jax.vmap(graph), (0, None))))
    queries = np.stack([clouds[:, :, :40], clouds[:, :, 40:80]], axis=1)
    with points.by("differences"):
        text, results = run.lower(queries, clouds).as_text(), run(queries, clouds)
    assert text.count("jax_topk_differences") and "stablehlo.while" not in text
    for i, j, c in np.ndindex(2, 2, 3):
        nearest_oracle.check(queries[i, j, c], clouds[i, c], 5, [it[i, j, c] for it in results])


@pytest.mark.parametrize("most_repeated", [0, 2**25])
def test_a_filter_for_each_query(nearest, most_repeated):
    """Few vectors are repeated for each filter. Many are searched by one query after another."""
    queries, vectors = points.make("normal", 4, 600, 12)
    filters = np.stack([points.where(600, seed) for seed in range(4)])
    with planning.changed(search, _MOST_REPEATED=most_repeated):
        results = jax.vmap(lambda query, it: nearest(query, vectors, 7, where=it))(queries, filters)
    for query, where, *result in zip(queries, filters, *results, strict=True):
        nearest_oracle.check(query[None], vectors, 7, [it[None] for it in result], "l2", where)


def by_writing_every_score(queries, vectors, k, metric):
    gaps = queries[..., None, :] - jax.lax.broadcast_to_rank(vectors, queries.ndim + 1)
    products = jnp.matmul(queries, vectors.T, precision="highest")
    scores = jnp.square(gaps).sum(-1) if metric == "l2" else products
    return reference.topk(scores, k, mode="smallest" if metric == "l2" else "largest")


@pytest.mark.versions
@pytest.mark.parametrize("name", {**transformations.REVERSE, **transformations.FORWARD})
def test_transformations(name):
    """Both the queries and the vectors come from the input."""
    transform = {**transformations.REVERSE, **transformations.FORWARD}[name]
    metric = points.METRICS[len(name) % 2]

    def through(nearest):
        def function(x):
            vectors = jnp.sin(jnp.arange(1.0, 8.0)[:, None] * x.reshape(-1, x.shape[-1])[:1])
            return nearest(x, vectors, transformations.K, metric=metric)

        return transform(function, inputs.normal((2, 4, 12)) / 4)

    reference.assert_trees_close(through(jax_topk.nearest), through(by_writing_every_score), 1e-3)


@pytest.mark.parametrize("metric", points.METRICS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_gradient_in_parts(nearest, metric, dtype):
    """It takes two of the five winners at a time, and sums for bfloat16 vectors in three chunks."""
    arrays = points.make("normal", 29, 200, 12, dtype)

    def gradient(function, *arrays):
        def loss(*arrays):
            return reference.loss(function(*arrays, 5, metric=metric)[0] / 8)

        return jax.jit(jax.grad(loss, (0, 1)))(*arrays)

    with planning.changed(method, PART_BYTES=10_000, CHUNK_BYTES=70 * 48):
        found = gradient(nearest, *arrays)
    expected = gradient(by_writing_every_score, *map(np.float32, arrays))
    assert [it.dtype for it in found] == [dtype] * 2
    for mine, right in zip(found, expected, strict=True):  # Half a unit of bfloat16 is 2**-8.
        np.testing.assert_allclose(np.float32(mine), right, 2**-8 * (dtype == "bfloat16"), 2e-5)


def test_missing_winners_have_no_gradient(nearest):
    def loss(*arrays):
        return jnp.tanh(nearest(*arrays, 3, where=np.array([False, True, False]))[0] / 1e6).sum()

    found = jax.grad(loss, (0, 1))(np.float32([[1, 0]]), np.float32([[9, 9], [0, 0], [np.nan, 0]]))
    reference.assert_trees_close(
        found, (np.float32([[2e-6, 0]]), np.float32([[0, 0], [-2e-6, 0], [0, 0]])), 1e-9
    )


def test_a_vectors_gradient_is_summed_in_float32(nearest):
    def loss(vectors):
        return nearest(jnp.ones((1024, 4), vectors.dtype), vectors, 1, metric="dot")[0].sum()

    assert jax.grad(loss)(jnp.eye(2, 4, dtype=jnp.bfloat16)).tolist() == [[1024] * 4, [0] * 4]


def test_a_bad_row_spoils_no_gradient(nearest):
    queries, vectors = np.float32([[1, 0], [np.nan, 0]]), np.float32([[0, 0], [np.inf, 0]])
    found = jax.grad(lambda *it: nearest(*it, 2)[0].sum(), (0, 1))(queries, vectors)
    assert [it.tolist() for it in found] == [[[2, 0], [0, 0]], [[-2, 0], [0, 0]]]


def test_on_a_gpu_with_no_kernels_it_plans_for_plain_jax(monkeypatch):
    def refuse(*_):
        raise NoKernel("this GPU is too old")

    monkeypatch.setattr(gpus, "architectures", refuse)
    arrays = [jax.ShapeDtypeStruct((it, 300), "float32") for it in (4096, 32768)]
    with pytest.warns(UserWarning, match="too old"):
        text = reference.cuda_text(partial(jax_topk.nearest, k=3), *arrays)
    assert "jax_topk_launch" not in text and "4096x32768xf32" not in text


def test_a_hunt_for_nans_finds_none_of_ours():
    with jax.disable_jit(), jax.debug_nans():
        points.check(*points.make("normal", 9, 99, 12), 2, "l2", None)


@pytest.mark.versions
def test_a_checkpoint_can_save_the_search():
    def calls(policy):
        def loss(*arrays):
            return reference.loss(jax_topk.nearest(*arrays, 3)[0])

        step = jax.value_and_grad(jax.checkpoint(loss, policy=policy))
        return reference.cuda_text(step, *points.make("normal", 9, 99, 3)).count("call @")

    assert calls(transformations.SAVE_WINNERS) < calls(None)


@pytest.mark.parametrize(
    ("clouds", "count", "n", "d", "k", "dtype", "metric"),
    [
        (1, 100_000, 10_000_000, 128, 10, "bfloat16", "l2"),
        (1, 100_000, 10_000_000, 128, 100, "float32", "l2"),
        (1, 1, 10**8, 64, 10, "bfloat16", "l2"),
        (1, 10**7, 1024, 16, 1, "float32", "l2"),
        (1, 20_000, 30_000, 4096, 2000, "float16", "dot"),
        (1, 9, 2**31, 1, 5, "bfloat16", "dot"),
        (4096, 4096, 4096, 3, 20, "float32", "l2"),
        (1, 4099, 2_000_003, 770, 10, "float32", "l2"),
        (1, 4099, 2_000_003, 770, 10, "bfloat16", "l2"),
        (2, 44151, 3_478_260, 34, 13, "bfloat16", "l2"),
        (3, 900, 2_000_000, 768, 10, "float32", "dot"),
        (1, 3, 4_000_001, 770, 10, "bfloat16", "dot"),
        (1, 300, 3_000_000, 512, 20_000, "float32", "l2"),
    ],
)
def test_the_compiled_program_keeps_to_the_memory_bound(
    device, clouds, count, n, d, k, dtype, metric
):
    arrays = [jax.ShapeDtypeStruct((clouds, it, d), dtype) for it in (count, n)]
    run = jax.jit(jax.vmap(partial(jax_topk.nearest, k=k, metric=metric)))
    points.assert_within_the_bound(run.lower(*arrays).compile(), *arrays, k)


@pytest.mark.parametrize(
    ("count", "n", "dtype"), [(100_000, 50_000, "float32"), (999, 10_000_000, "bfloat16")]
)
def test_the_gradient_keeps_to_the_memory_bound(device, count, n, dtype):
    """All the winners at once would take 20 GB, and so would all the vectors' sums in float32."""
    arrays = [jax.ShapeDtypeStruct((it, 512), dtype) for it in (count, n)]
    gradient = jax.grad(lambda *it: jnp.square(jax_topk.nearest(*it, 100)[0]).sum(), (0, 1))
    points.assert_within_the_bound(jax.jit(gradient).lower(*arrays).compile(), *arrays, 100)


@pytest.mark.versions
@pytest.mark.filterwarnings("ignore:jax_topk uses plain JAX .* need a fixed length")
@pytest.mark.parametrize("shapes", [("b, 3", "700, 3"), ("a, b, 12", "n, 12")], ids=str)
def test_an_export(device, shapes):
    scope = jax.export.SymbolicScope(["n >= 4"] * ("n" in shapes[1]))
    types = [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(it, scope=scope), "float32") for it in shapes
    ]
    export = jax.export.export(
        jax.jit(partial(jax_topk.nearest, k=4)),
        platforms=("cpu", "cuda"),
        disabled_checks=jax_topk.EXPORT_CHECKS,
    )
    with points.small_tiles(64, 256), points.by("copied", "differences", "xla"):
        stored = jax.export.deserialize(export(*types).serialize())
    assert "jax_topk_launch" in stored.mlir_module() and "wgmma" not in stored.mlir_module()
    for count in (2, 150):
        queries, vectors = points.make("normal", count, 700, types[0].shape[-1])
        result = stored.call(queries.reshape(2, -1, 12) if "a" in shapes[0] else queries, vectors)
        nearest_oracle.check(queries, vectors, 4, [it.reshape(count, 4) for it in result])


Q, V = points.make("normal", 4, 10, 6)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"queries": Q[:, :5]}, ValueError, "must have the same width, but have 5 and 6"),
        ({"queries": Q[:, :0], "vectors": V[:, :0]}, ValueError, "width .* at least 1, but is 0"),
        ({"vectors": V[None]}, ValueError, r"vectors must have shape \(N, d\).*jax.vmap"),
        ({"k": 11}, ValueError, "k must be from 0 to the number of vectors, 10, but is 11"),
        ({"k": -1}, ValueError, "k must be from 0"),
        ({"k": 2.0}, TypeError, "k must be an integer"),
        ({"queries": np.int32(Q)}, TypeError, "queries must be floating-point, but is int32"),
        ({"vectors": np.int8(V)}, TypeError, "vectors must be floating-point, but is int8"),
        ({"metric": "cosine"}, ValueError, "metric must be one of 'l2', 'dot', but got 'cosine'"),
        ({"where": np.ones(10)}, TypeError, "where must be a bool array, but is float"),
        ({"where": [True] * 10}, TypeError, "where must be an array, but got list"),
        ({"where": np.ones((4, 10), bool)}, ValueError, r"where .* \(10,\), but has \(4, 10\)"),
        ({"axis_name": "i"}, ValueError, "axis_name must name an axis"),
        ({"implementation": "triton"}, ValueError, "implementation must be one of"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jax_topk.nearest(**{"queries": Q, "vectors": V, "k": 2, **arguments})
