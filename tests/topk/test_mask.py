"""`jax_topk.topk_mask`, in plain JAX and on the kernels."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_topk
from jax_topk._reference import oracle
from tests.support import coverage, inputs, reference


@pytest.fixture
def mask(implementation):
    return partial(jax_topk.topk_mask, implementation=implementation)


@pytest.mark.parametrize("n", [4, 40, 5000])
@pytest.mark.parametrize("traced", [False, True])
def test_small_cases(mask, n, traced):
    x = np.float32([0, 0, 0, 1, *[-1] * (n - 4)])
    for k, expected in ((2, [0, 3]), (0, []), (-3, []), (n + 5, range(n))):
        found = jax.jit(mask)(x, k) if traced else mask(x, k)
        assert np.flatnonzero(found).tolist() == list(expected)


@pytest.mark.parametrize("dtype", inputs.DTYPES[:2])
@pytest.mark.parametrize(
    ("rows", "n"), [(99, 1), (99, 7), (99, 9), (64, 1001), (32, 9001), (16, 70001)]
)
def test_every_kind_of_row_with_any_k_and_any_ranges(mask, dtype, rows, n):
    x, ks = inputs.rows(rows, n, dtype), inputs.counts(rows, n)
    starts, lengths = inputs.ranges(rows, n, n // 9)
    oracle.check_mask(x, ks, mask(x, ks))
    found = mask(x, n // 9 + 1, mode="smallest", starts=starts, lengths=lengths)
    oracle.check_mask(x, n // 9 + 1, found, starts, lengths, smallest=True)


@pytest.mark.parametrize("kernel", coverage.kernels("sift", "sift_block"), ids=lambda it: it.name)
def test_every_short_kernel(kernels, kernel, force):
    """Whole rows, and unaligned ones with room for their skew and without."""
    dtype, rows = f"float{kernel['bits']}", 2 * kernel["rows_per_block"] + 17
    least_lanes = 0.8 * kernel["lanes"] / kernel["batches"]  # Too few for latency to decide.
    force(rules={"mask": {"try": ["sift", "radix"]}, "short": {"least_lanes": least_lanes}})
    for n, used in (
        (kernel["n"], True),
        (kernel["n"] * 7 // 8 - 1, True),
        (kernel["n"] - 1, False),
    ):
        x, ks = inputs.rows(rows, n, dtype), inputs.counts(rows, n)
        starts, lengths = inputs.ranges(rows, n, n // 2)
        starts[::2], lengths[::2] = 0, n
        run = jax.jit(
            partial(jax_topk.topk_mask, starts=starts, lengths=lengths, implementation="cuda")
        )
        assert not used or kernel.name in run.lower(x, ks).as_text()
        oracle.check_mask(x, ks, run(x, ks), starts, lengths)


@pytest.mark.parametrize("kernel", coverage.kernels("radix_mask"), ids=lambda it: it.name)
def test_every_long_kernel(kernels, kernel, force):
    settings = {"threads": kernel["threads"], "cluster": 2, "probe": 2048}
    force(rules={"mask": {"try": ["radix"]}, "radix": settings})
    rows, n = len(inputs.KINDS), 16400 + kernel["threads"]  # No other test has this shape.
    x, ks = inputs.rows(rows, n, f"float{kernel['bits']}"), inputs.counts(rows, n)
    run = jax.jit(partial(jax_topk.topk_mask, implementation="cuda"))
    assert kernel.name in run.lower(x, ks).as_text()
    oracle.check_mask(x, ks, run(x, ks))


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "int32", "uint32", "float8_e5m2", "int64", "float64"]
)
@pytest.mark.filterwarnings("ignore:jax_topk uses plain JAX")
def test_other_dtypes_have_the_winners_of_topk(implementation, dtype):
    options = {"mode": "smallest", "implementation": None if "64" in dtype else implementation}
    with jax.enable_x64():
        x = jnp.asarray(inputs.tied((5, 40)).astype(np.int64).astype(jnp.dtype(dtype)))
        indices = np.sort(jax_topk.topk(x, 7, **options)[1])
        for k in (7, jnp.full(5, 7)):
            found = np.nonzero(jax_topk.topk_mask(x, k, **options))[1]
            np.testing.assert_array_equal(found.reshape(5, 7), indices)


@pytest.mark.parametrize(
    "k",
    [2**70, np.uint64(2**40 + 1), np.array([2**32 + 1]), jnp.uint32(2**32 - 1), jnp.int8(127)],
    ids=str,
)
def test_no_k_overflows(mask, k):
    assert mask(np.ones((1, 20), np.float32), k).all()


X, KS = inputs.tied((4, 8, 24)), np.int32([0, 1, 2, 5, 9, 14, 24, 99])


def expect(found):
    oracle.check_mask(X.reshape(32, 24), np.tile(KS, 4), np.asarray(found).reshape(32, 24))


def test_axis_vmap_and_scan(mask):
    expect(jnp.moveaxis(mask(np.moveaxis(X, -1, 0), KS, axis=0), 0, -1))
    expect(jax.vmap(jax.vmap(mask), (0, None))(X, KS))
    expect(jax.lax.map(lambda x: mask(x, KS), X))
    assert reference.launches(jax.vmap(jax.vmap(jax_topk.topk_mask), (0, None)), X, KS) == 1


def test_the_gradient_of_a_dense_activation(mask):
    expect(jax.grad(lambda x: jnp.where(mask(x, KS), x, 0).sum())(X) == 1)


@pytest.mark.parametrize("shape", [(0, 20), (3, 0)])
def test_empty_arrays(mask, shape):
    assert [mask(jnp.ones(shape), k).shape for k in (2, jnp.int32(2))] == [shape] * 2


@pytest.mark.parametrize("spec", [P("data", "model"), P("data", None, "model")], ids=str)
@pytest.mark.parametrize("style", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("implementation", ["cpu", "emulator"], indirect=True)
def test_sharded_rows_stay_local_and_a_sharded_axis_is_gathered(
    under, mask, implementation, style, spec
):
    mesh = reference.mesh_of(AxisType.Auto if style == "auto" else AxisType.Explicit)
    function = partial(mask, lengths=24)
    if style == "shard_map":
        spec = P(*spec[:2])
        function = jax.shard_map(function, mesh=mesh, in_specs=(spec, P(spec[1])), out_specs=spec)
    placed = jax.device_put((X, KS), (NamedSharding(mesh, spec), NamedSharding(mesh, P(spec[1]))))
    with under(mesh):
        compiled = jax.jit(function).lower(*placed).compile()
        expect(compiled(*placed))
    assert len(spec) == 3 or not reference.COLLECTIVE.findall(compiled.as_text())


@pytest.mark.filterwarnings("ignore:jax_topk uses plain JAX .* need a fixed length")
@pytest.mark.parametrize("shape", ["b, 8, 24", "b, 8, n"])
def test_an_export(device, shape):
    export = jax.export.export(
        jax.jit(jax_topk.topk_mask),
        platforms=("cpu", "cuda"),
        disabled_checks=jax_topk.EXPORT_CHECKS,
    )
    stored = export(jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), "float32"), KS)
    assert ("jax_topk_launch" in stored.mlir_module()) == ("n" not in shape)
    expect(jax.export.deserialize(stored.serialize()).call(X, KS))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"k": 2.0}, TypeError, "k must be an integer or an array of integers, but got float"),
        ({"k": KS > 2}, TypeError, "k must be an integer or an array of integers, but got bool"),
        ({"k": KS[:3]}, ValueError, r"k must broadcast to \(4, 8\).* has shape \(3,\)"),
        ({"mode": "max"}, ValueError, "mode must be one of"),
        ({"axis": 3}, ValueError, "axis must be from -3 to 2"),
        ({"lengths": 1.5}, TypeError, "lengths must be an integer"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jax_topk.topk_mask(**{"x": X, "k": 2, **arguments})
