"""`magnitude=True` gives what `select_by=abs(x)` and `topk_mask(abs(x), k)` give."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_topk
from jax_topk._reference import oracle
from tests.support import inputs, orders, reference

X = inputs.tied((4, 64))  # Many magnitudes come with both signs.


def absolute(x):
    """In NumPy, which keeps denormals and the payloads of NaNs."""
    return (oracle.bits(x) << 1 >> 1).view(x.dtype)


def assert_same_bits(actual, expected):
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert ours.dtype == theirs.dtype
        np.testing.assert_array_equal(oracle.bits(ours), oracle.bits(theirs))


@pytest.mark.parametrize("n", [5, 40])
def test_a_small_case(topk, implementation, n):
    x = np.float32([1, -3, 2, 3, -0.0, *[0] * (n - 5)])
    assert_same_bits(topk(x, 3, magnitude=True), (np.float32([-3, 3, 2]), np.int32([1, 3, 2])))
    assert_same_bits(topk(x, 1, magnitude=True, mode="smallest"), (x[4:5], np.int32([4])))
    mask = jax_topk.topk_mask(x, 1, magnitude=True, implementation=implementation)
    assert np.flatnonzero(mask).tolist() == [1]


@pytest.mark.parametrize("mode", inputs.MODES)
@pytest.mark.parametrize(("n", "k", "ranged"), [(1, 1, False), (7, 9, True), (300, 9, False)])
def test_results_and_gradients_on_every_kind_of_row(topk, implementation, mode, n, k, ranged):
    x = orders.Order("float32", magnitude=True).rows(2 * orders.KINDS, n)
    ranges = dict(zip(("starts", "lengths"), inputs.ranges(len(x), n, k), strict=True))
    options = {"mode": mode, **(ranges if ranged else {})}

    def run(**ranking):
        call = partial(topk, k=k, **options, **ranking)
        values, pull_back, indices = jax.vjp(call, x, has_aux=True)
        return values, indices, pull_back(inputs.normal(values.shape))

    assert_same_bits(run(magnitude=True), run(select_by=absolute(x)))
    mask = partial(jax_topk.topk_mask, k=k // 2 + 1, **options, implementation=implementation)
    assert_same_bits(mask(x, magnitude=True), mask(absolute(x)))


@pytest.mark.parametrize(
    "dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu", "float4_e2m1fn"]
)
def test_every_value_of_a_narrow_float(topk, implementation, dtype):
    """Some of these have no sign, and some have their NaN in place of -0."""
    count = 2 ** jnp.finfo(dtype).bits
    x = np.random.default_rng(0).permutation(count).astype(np.uint8).view(jnp.dtype(dtype))
    values, indices = topk(x, count, magnitude=True)
    assert_same_bits((values, indices), (x[np.asarray(indices)], topk(np.abs(x), count)[1]))
    mask = partial(jax_topk.topk_mask, k=3, mode="smallest", implementation=implementation)
    assert_same_bits(mask(x, magnitude=True), mask(np.abs(x)))


def test_float64(device):
    x = np.float64([[1, -1 - 2**-40, 5e-324, -1e-323, -np.nan, 0]])
    with jax.enable_x64():
        result = jax_topk.topk(x, 5, magnitude=True, implementation="xla")
    assert_same_bits(result, (x[:, [4, 1, 0, 3, 2]], np.int32([[4, 1, 0, 3, 2]])))


def test_it_applies_to_select_by_and_then_x_may_be_integers(topk):
    x = np.arange(X.size, dtype=np.int32).reshape(X.shape)
    assert_same_bits(topk(x, 9, select_by=X, magnitude=True), topk(x, 9, select_by=abs(X)))


TRANSFORMATIONS = {
    "vmap": lambda f: jax.vmap(f, 1),
    "grad": lambda f: jax.grad(lambda x: reference.loss(f(x, softmax=True)[0])),
    "jvp": lambda f: lambda x: jax.jvp(lambda x: f(x, forward_mode=True)[0], (x,), (x * x,)),
    "first axis": lambda f: partial(f, axis=0),
    "only indices": lambda f: jax.jit(lambda x: f(x)[1]),
}


@pytest.mark.versions
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(topk, name):
    transformed = TRANSFORMATIONS[name]
    ours = transformed(lambda x, **options: topk(x, 3, magnitude=True, **options))
    theirs = transformed(lambda x, **options: topk(x, 3, select_by=abs(x), **options))
    reference.assert_trees_close(ours(jnp.asarray(X)), theirs(jnp.asarray(X)))


@pytest.mark.parametrize("options", [{}, {"sorted": False}, {"starts": 5, "lengths": 17}], ids=str)
@pytest.mark.parametrize("style", ["auto", "explicit", "axis_name"])
@pytest.mark.parametrize("implementation", ["cpu", "emulator"], indirect=True)
def test_a_sharded_axis(under, topk, implementation, style, options):
    mesh = reference.mesh_of(AxisType.Auto if style == "auto" else AxisType.Explicit)
    spec, call = P("data", "model"), partial(topk, k=20, magnitude=True, **options)
    if style == "axis_name":
        call = jax.shard_map(
            partial(call, axis_name="model"), mesh=mesh, in_specs=spec, out_specs=P("data")
        )
    with under(mesh):
        placed = jax.device_put(X, NamedSharding(mesh, spec))
        values, indices, gradient = jax.jit(reference.both_ways(call))(placed)
    whole = partial(topk, k=20, select_by=abs(X), **{**options, "sorted": True})
    found = oracle.in_order(X, (values, indices), magnitude=True), gradient
    assert_same_bits(found, jax.jit(reference.both_ways(whole))(X))


@pytest.mark.versions
def test_an_export(device):
    def both(x):
        return jax_topk.topk(x, 9, magnitude=True), jax_topk.topk_mask(x, 9, magnitude=True)

    export = jax.export.export(
        jax.jit(both), platforms=("cpu", "cuda"), disabled_checks=jax_topk.EXPORT_CHECKS
    )
    stored = export(jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 64"), "float32"))
    assert "jax_topk_launch" in stored.mlir_module()
    result, mask = jax.export.deserialize(stored.serialize()).call(X)
    oracle.check_forward(X, 9, result, magnitude=True)
    oracle.check_mask(X, 9, mask, magnitude=True)


@pytest.mark.parametrize("function", [jax_topk.topk, jax_topk.topk_mask])
def test_bad_arguments(function):
    for dtype in ("int32", "uint8", "bool"):
        with pytest.raises(TypeError, match=f"magnitude=True needs .* x, but x is {dtype}"):
            function(np.ones(4, dtype), 2, magnitude=True)
    with pytest.raises(TypeError, match="magnitude must be a static True or False, but got 1"):
        function(X, 2, magnitude=1)


def test_select_by_must_be_floating_point():
    with pytest.raises(TypeError, match=r"magnitude=True needs .* but select_by is int32"):
        jax_topk.topk(X, 2, select_by=X.astype(np.int32), magnitude=True)
