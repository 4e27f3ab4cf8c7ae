"""`lengths` and `starts`, in plain JAX and in every kernel family."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_topk
from jax_topk._reference import oracle
from tests.support import inputs, reference
from tests.support.reference import assert_trees_close, both_ways, mesh_of

every_order = pytest.mark.parametrize("sorted", [True, False])


def padded(row, n):
    return np.float32([*row, *[99] * (n - len(row))])


@every_order
@pytest.mark.parametrize("n", [4, 5000, 70001])
def test_small_cases(topk, n, sorted):
    def winners(rows, k, **ranges):
        x = np.stack([padded(row, n) for row in rows])
        result = topk(x, k, sorted=sorted, **ranges)
        return (result if sorted else oracle.in_order(x, result))[1].tolist()

    sglang_30378 = winners([[1, 2]] * 3, 2, lengths=np.int32([-4, 0, 1]))
    assert sglang_30378 == [[-1, -1], [-1, -1], [0, -1]]
    assert winners([[1, 3, 2, 9], [-np.inf, 5, -np.inf]], 4, lengths=3) == [
        [1, 2, 0, -1],
        [1, 0, 2, -1],
    ]


@every_order
@pytest.mark.parametrize("k", [100, 2048, 5000])
def test_k_beyond_the_row_flashinfer_5187(topk, k, sorted):
    indices = topk(jnp.arange(64.0), k, lengths=64, sorted=sorted)[1].tolist()
    assert set(indices[:64]) == set(range(64)) and indices[64:] == [-1] * (k - 64)


@every_order
@pytest.mark.parametrize("dtype", inputs.DTYPES)
@pytest.mark.parametrize(
    ("rows", "n", "k"),
    [
        (150, 7, 3),
        (37, 256, 8),
        (20, 1001, 100),
        (17, 9001, 600),
        (16, 70001, 50),
        (16, 9000, 4500),
    ],
)
def test_any_ranges_both_ways(topk, dtype, rows, n, k, sorted):
    x, cotangent = inputs.rows(rows, n, dtype), inputs.normal((rows, k), dtype)
    softmax, smallest = dtype != "float16", dtype == "bfloat16"

    @jax.jit
    def run(x, starts, lengths):
        options = {"sorted": sorted, "mode": "smallest" if smallest else "largest"}
        select = partial(topk, k=k, softmax=softmax, starts=starts, lengths=lengths, **options)
        values, pull_back, indices = jax.vjp(select, x, has_aux=True)
        return values, indices, *pull_back(jnp.where(indices < 0, jnp.nan, cotangent))

    for seed in range(2):  # One compiled program serves any ranges.
        starts, lengths = inputs.ranges(rows, n, k, seed)
        values, indices, gradient = run(x, starts, lengths)
        result = (values, indices) if sorted else oracle.in_order(x, (values, indices), smallest)
        oracle.check_ranges(x, k, result, starts, lengths, softmax, smallest)
        oracle.check_backward(gradient, cotangent, indices, values if softmax else None)


@pytest.mark.parametrize(
    ("starts", "lengths", "expected"),
    [
        (2, None, [2, 3, 4, 5]),
        (-(2**31), None, [0, 1, 2, 3, 4, 5]),
        (-(2**70), 2**70 + 2, [0, 1]),
        (np.int64(-(2**40)), np.uint64(2**40 + 1), [0]),
        (np.int64(2**32 + 1), 3, []),
        (jnp.int8(-2), jnp.uint8(200), [0, 1, 2, 3, 4, 5]),
        (jnp.int32(4), jnp.int32(2**31 - 1), [4, 5]),
        (jnp.int32(-(2**31)), jnp.uint32(2**31 + 3), [0, 1, 2]),
        (jnp.int32(-(2**31)), jnp.int32(-(2**31)), []),
        (jnp.uint32(2**32 - 1), 5, []),
        (None, 2**33, [0, 1, 2, 3, 4, 5]),
    ],
    ids=str,
)
def test_no_integer_overflows(topk, starts, lengths, expected):
    indices = topk(-jnp.arange(6.0), 6, starts=starts, lengths=lengths)[1]
    assert indices.tolist() == expected + [-1] * (6 - len(expected))


@pytest.mark.parametrize(
    ("dtype", "last", "first"),
    [
        ("int8", -128, 127),
        ("uint32", 0, 2**32 - 1),
        ("bool", False, True),
        ("float8_e4m3fn", -448, 448),
        ("float8_e5m2", -np.inf, np.inf),
    ],
)
def test_missing_values_of_other_dtypes(topk, dtype, last, first):
    x = jnp.array([1, 0, 1], dtype)
    assert topk(x, 3, lengths=2)[0].tolist() == [1, 0, last]
    assert topk(x, 3, starts=1, mode="smallest")[0].tolist() == [0, 1, first]


def test_an_empty_axis_and_a_k_of_zero(topk):
    results = both_ways(partial(topk, k=2, softmax=True, lengths=5))(jnp.ones((1, 0)))
    assert [it.tolist() for it in results] == [[[0, 0]], [[-1, -1]], [[]]]
    assert topk(jnp.ones((3, 4)), 0, lengths=2)[1].shape == (3, 0)


X, BY = inputs.normal((4, 8, 24)), inputs.tied((4, 8, 24), seed=1)
STARTS, LENGTHS = np.int32([[-3], [0], [7], [19]]), np.int32([0, 2, 5, 9, 14, 20, 24, 99])
every_variant = pytest.mark.parametrize(
    "options",
    [{}, {"softmax": True, "mode": "smallest"}, {"softmax": True, "by": True}, {"by": True}],
    ids=str,
)


def selecting(topk, options, **more):
    """A function of x, the ranking, the starts and the lengths. Missing values become zeros."""

    def select(x, by, starts, lengths):
        rest = {name: value for name, value in options.items() if name != "by"}
        by = by if "by" in options else None
        values, indices = topk(x, 7, select_by=by, starts=starts, lengths=lengths, **rest, **more)
        return jnp.where(jnp.isinf(values), 0, values), indices

    return select


def expected(options):
    return both_ways(selecting(reference.topk_in_ranges, options))(X, BY, STARTS, LENGTHS)


@every_variant
@pytest.mark.parametrize("forward_mode", [False, True])
def test_broadcasting_vmap_and_axis(topk, options, forward_mode):
    select = selecting(topk, options, forward_mode=forward_mode)
    mapped = jax.vmap(jax.vmap(select, (0, 0, None, 0)), (0, 0, 0, None))
    assert_trees_close(both_ways(select)(X, BY, STARTS, LENGTHS), expected(options))
    assert_trees_close(both_ways(mapped)(X, BY, STARTS[:, 0], LENGTHS), expected(options))
    along_first = both_ways(selecting(topk, options, axis=0))
    results = along_first(*(np.moveaxis(it, -1, 0) for it in (X, BY)), STARTS, LENGTHS)
    assert_trees_close(tuple(jnp.moveaxis(it, 0, -1) for it in results), expected(options))


@every_variant
def test_higher_derivatives(topk, options):
    def derivatives(topk):
        select = partial(
            selecting(topk, options, forward_mode=True), by=BY[0], starts=1, lengths=LENGTHS
        )
        scalar = lambda x: reference.loss(select(x)[0])  # noqa: E731
        return jax.jit(lambda x: (jax.jacfwd(scalar)(x), jax.hessian(scalar)(x)))(X[0])

    assert_trees_close(derivatives(topk), derivatives(reference.topk_in_ranges))


def test_vmap_over_the_lengths_alone(topk):
    indices = jax.vmap(lambda length: topk(jnp.arange(9.0), 2, lengths=length)[1])(jnp.arange(4))
    assert indices.tolist() == [[-1, -1], [0, -1], [1, 0], [2, 1]]


@every_variant
def test_a_named_axis(topk, options):
    def select(x, by, *ranges):
        shards = (it.reshape(4, 8, 6, 4) for it in (x, by))
        named = selecting(topk, options, axis_name="shards")
        return jax.vmap(named, (2, 2, None, None), None, axis_name="shards")(*shards, *ranges)

    assert_trees_close(both_ways(select)(X, BY, STARTS, LENGTHS), expected(options))


def test_a_missing_candidate_does_not_beat_a_later_shards_lowest_value(topk):
    x = np.float32([[1, 2], [-np.inf, -np.nan], [7, 8]])
    named = partial(topk, k=3, starts=2, lengths=2, axis_name="shards")
    assert jax.vmap(named, out_axes=None, axis_name="shards")(x)[1].tolist() == [2, 3, -1]


@every_variant
@pytest.mark.parametrize("spec", [P("data", "model"), P("data", None, "model")], ids=str)
@pytest.mark.parametrize("style", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("implementation", ["cpu", "emulator"], indirect=True)
def test_sharding(under, topk, style, spec, options):
    mesh, split = mesh_of(AxisType.Auto if style == "auto" else AxisType.Explicit), len(spec) == 3
    select, specs = selecting(topk, options), (spec, spec, P("data"), P())
    if style == "shard_map":
        specs = (spec, spec, P("data"), P(spec[1]))
        select = selecting(topk, options, axis_name="model" if split else None)
        select = jax.shard_map(select, mesh=mesh, in_specs=specs, out_specs=P(*spec[:2]))
    placed = jax.device_put(
        (X, BY, STARTS, LENGTHS), tuple(NamedSharding(mesh, it) for it in specs)
    )
    with under(mesh):
        results = jax.jit(both_ways(select))(*placed)
    assert_trees_close(results, expected(options))


@pytest.mark.parametrize("name", ["lengths", "starts"])
@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (
            np.ones(3, np.float32),
            TypeError,
            "must be an integer or an array of integers, but got float32",
        ),
        (True, TypeError, "must be an integer .* got bool"),
        ([1, 2, 3], TypeError, "must be an integer .* got list"),
        (np.ones(4, int), ValueError, r"must broadcast to \(3,\).* has shape \(4,\)"),
        (np.ones((3, 1), int), ValueError, r"must broadcast to \(3,\).* has shape \(3, 1\)"),
    ],
)
def test_bad_ranges(name, value, error, message):
    with pytest.raises(error, match=f"{name} {message}"):
        jax_topk.topk(np.ones((3, 4)), 2, **{name: value})


@pytest.mark.parametrize("k", [-1, 2**31, 2**40, 2**63])
def test_a_k_that_int32_cannot_count(k):
    with pytest.raises(ValueError, match=rf"k must be from 0 to 2\*\*31 - 1, but is {k}"):
        jax_topk.topk(np.ones(8, np.float32), k, lengths=3)


@pytest.mark.versions
def test_64_bit_mode(topk):
    with jax.enable_x64():
        indices = topk(
            jnp.ones((2, 1, 5), "float32"), 2, starts=jnp.array([1]), lengths=jnp.array([[1], [9]])
        )[1]
    assert indices.tolist() == [[[1, -1]], [[1, 2]]]
