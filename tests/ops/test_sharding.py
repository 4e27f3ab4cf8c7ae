"""Sharded arrays on eight CPU devices, and named `vmap` axes on the kernels too."""

import re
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
from tests.support.inputs import tied
from tests.support.reference import COLLECTIVE, assert_trees_close, both_ways, loss, mesh_of

KS = [0, 1, 4, pytest.param(25, marks=pytest.mark.versions), 64]  # A shard is 16 wide.
every_variant = pytest.mark.parametrize(
    "options", [{}, {"softmax": True}, {"softmax": True, "mode": "smallest"}], ids=str
)


def run_sharded(under, function, mesh, spec, *arrays):
    """The results, and the result types of the compiled program's collectives."""
    placed = jax.device_put(arrays, NamedSharding(mesh, spec))
    with under(mesh):
        compiled = jax.jit(function).lower(*placed).compile()
        return compiled(*placed), COLLECTIVE.findall(compiled.as_text())


@every_variant
@pytest.mark.parametrize("style", ["auto", "explicit", "explicit vmap", "shard_map"])
def test_sharded_batch(under, style, options):
    """Results and their types. test_custom_call shows that the kernels need no collective."""
    mesh = mesh_of(AxisType.Auto if style == "auto" else AxisType.Explicit)
    x, spec = tied((4, 8, 40)), P("data", "model", None)
    function = both_ways(partial(jax_topk.topk, k=5, **options))
    if style == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec)
    results, _ = run_sharded(
        under, jax.vmap(function) if "vmap" in style else function, mesh, spec, x
    )
    assert_trees_close(results, both_ways(partial(reference.topk, k=5, **options))(x))
    if style != "auto":
        assert all(r.sharding.is_equivalent_to(NamedSharding(mesh, spec), 3) for r in results)


@every_variant
@pytest.mark.parametrize("k", KS)
@pytest.mark.parametrize("style", ["explicit", "shard_map", "unchecked"])
def test_sharded_top_k_axis(under, style, k, options):
    mesh, spec, x = mesh_of(AxisType.Explicit), P("data", "model"), tied((6, 64))
    select = partial(jax_topk.topk, k=k, **options)
    if style != "explicit":
        # Leaving "model" out of out_specs fails unless the results are typed as invariant.
        named = partial(select, axis_name="model")
        select = jax.shard_map(
            named, mesh=mesh, in_specs=spec, out_specs=P("data"), check_vma=style == "shard_map"
        )
    results, _ = run_sharded(under, both_ways(select), mesh, spec, x)
    assert_trees_close(results, both_ways(partial(reference.topk, k=k, **options))(x))
    assert k == 0 or results[2].sharding.is_equivalent_to(NamedSharding(mesh, spec), 2)


@pytest.mark.parametrize("k", [1, 4])
def test_only_candidates_travel_jax_19271(under, k):
    x, spec = inputs.normal((2, 8192)), P(None, ("data", "model"))
    select = partial(jax_topk.topk, k=k)
    results, collectives = run_sharded(
        under, both_ways(select), mesh_of(AxisType.Explicit), spec, x
    )
    oracle.check_forward(x, k, results[:2])
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(collectives))
    assert shapes and all(np.prod([*map(int, s.split(","))]) == 2 * 8 * k for s in shapes)


@pytest.mark.parametrize("forward_mode", [False, True])
def test_sharded_leading_axis_with_select_by(under, forward_mode):
    def select(topk, x, ranking):
        return topk(x, 20, True, axis=0, select_by=ranking, forward_mode=forward_mode)

    arrays, mesh = (inputs.normal((64, 6)), tied((64, 6), seed=1)), mesh_of(AxisType.Explicit)
    results, _ = run_sharded(
        under, both_ways(partial(select, jax_topk.topk)), mesh, P("model", "data"), *arrays
    )
    assert_trees_close(results, both_ways(partial(select, reference.topk))(*arrays))


@pytest.mark.parametrize("varying", [0, 1])
def test_select_by_where_only_one_array_varies(varying):
    mesh = mesh_of(AxisType.Auto)
    arrays = [inputs.normal((8 if i == varying else 2, 20), seed=i) for i in range(2)]
    specs = tuple(P("model") if i == varying else P() for i in range(2))
    sharded = jax.shard_map(
        lambda x, ranking: jax_topk.topk(x, 3, True, select_by=ranking)[0],
        mesh=mesh,
        in_specs=specs,
        out_specs=P("model"),
    )

    def whole(*arrays):
        x, ranking = (jnp.tile(a, (8 // len(a), 1)) for a in arrays)
        return reference.topk(x, 3, True, select_by=ranking)[0]

    ours, theirs = (
        jax.value_and_grad(lambda *a, f=f: loss(f(*a)))(*arrays) for f in (sharded, whole)
    )
    assert_trees_close(ours, theirs)


@every_variant
@pytest.mark.parametrize("k", [3, 25])
def test_axis_name_of_vmap(topk, k, options):
    def select(x):
        shards = x.reshape(6, 4, 16)
        named = partial(topk, k=k, axis_name="shards", **options)
        return jax.vmap(named, 1, None, axis_name="shards")(shards)

    x = tied((6, 64))
    assert_trees_close(both_ways(select)(x), both_ways(partial(reference.topk, k=k, **options))(x))


@pytest.mark.versions
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh_of_the_local_devices(under, topk, kind):
    """With one GPU this still takes the kernels through shard_map and the partitioner."""
    devices = jax.devices(jax.config.jax_default_device.platform)
    mesh = jax.make_mesh((len(devices),), ("all",), (kind,), devices=devices)
    x, select = tied((8 * len(devices), 8 * len(devices))), partial(topk, k=5, softmax=True)
    expected = both_ways(partial(reference.topk, k=5, softmax=True))(x)
    by_name = partial(select, axis_name="all")
    columns = jax.shard_map(by_name, mesh=mesh, in_specs=P(None, "all"), out_specs=P())
    for function, spec in ((select, P("all")), (columns, P(None, "all"))):
        assert_trees_close(run_sharded(under, both_ways(function), mesh, spec, x)[0], expected)


@pytest.mark.parametrize("dtype", inputs.DTYPES)
def test_every_bit_pattern_survives_the_exchange(under, dtype):
    x, mesh = inputs.rows(32, 64, dtype), mesh_of(AxisType.Explicit)
    result, _ = run_sharded(under, partial(jax_topk.topk, k=20), mesh, P("data", "model"), x)
    oracle.check_forward(x, 20, result)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32"])
def test_a_sharded_axis_of_integers(under, dtype):
    x, mesh = tied((6, 64)).astype(np.int32).astype(dtype), mesh_of(AxisType.Explicit)
    result, _ = run_sharded(under, partial(jax_topk.topk, k=20), mesh, P("data", "model"), x)
    jax.tree.map(np.testing.assert_array_equal, result, tuple(jax.lax.top_k(x, 20)))


@pytest.mark.parametrize("spec", [P("data"), P("data", "model")], ids=str)
@pytest.mark.parametrize("replicated", [0, 1])
def test_select_by_with_another_explicit_sharding(under, spec, replicated):
    arrays, mesh = [inputs.normal((6, 64), seed=i) for i in range(2)], mesh_of(AxisType.Explicit)
    placed = [
        jax.device_put(a, NamedSharding(mesh, P() if i == replicated else spec))
        for i, a in enumerate(arrays)
    ]
    ours, theirs = (
        both_ways(lambda x, by, f=f: f(x, 5, select_by=by)) for f in (jax_topk.topk, reference.topk)
    )
    with under(mesh):
        results = jax.jit(ours)(*placed)
    assert_trees_close(results, theirs(*arrays))


def square_mesh():
    explicit = (AxisType.Explicit,) * 2
    return jax.make_mesh((2, 2), ("d", "m"), explicit, devices=jax.devices("cpu")[:4])


def _over(axis, function, in_specs, out_specs):
    return jax.shard_map(
        function, mesh=square_mesh(), in_specs=in_specs, out_specs=out_specs, axis_names={axis}
    )


PARTLY_MANUAL = {
    "reduced": (P("d", None, reduced={"m"}), lambda f: f),
    "over the rows": (P("d", "m"), lambda f: _over("d", f, P("d"), P("d"))),
    "over one of the axis's two": (
        P(None, ("m", "d")),
        lambda f: _over("m", partial(f, axis_name="m"), P(None, "m"), P()),
    ),
}


@pytest.mark.versions
@pytest.mark.parametrize("name", PARTLY_MANUAL)
@pytest.mark.parametrize("softmax", [False, True])
def test_types_that_mix_kinds_of_axes(under, name, softmax):
    (spec, wrap), x = PARTLY_MANUAL[name], tied((4, 16))
    select = wrap(partial(jax_topk.topk, k=3, softmax=softmax))
    results, _ = run_sharded(under, both_ways(select), square_mesh(), spec, x)
    with jax.set_mesh(square_mesh()):
        results = jax.sharding.reshard(results, P())
    assert_trees_close(results, both_ways(partial(reference.topk, k=3, softmax=softmax))(x))


def test_only_candidates_of_select_by_travel(under):
    mesh, x, ranking = square_mesh(), inputs.normal((4, 512)), tied((4, 512), seed=1)
    specs = [NamedSharding(mesh, spec) for spec in (P("d"), P("d", "m"))]
    placed = jax.device_put([x, ranking], specs)
    ours, theirs = (
        both_ways(lambda x, by, f=f: f(x, 3, select_by=by)) for f in (jax_topk.topk, reference.topk)
    )
    with under(mesh):
        compiled = jax.jit(ours).lower(*placed).compile()
        assert_trees_close(compiled(*placed), theirs(x, ranking))
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(COLLECTIVE.findall(compiled.as_text())))
    assert shapes and all(np.prod([*map(int, s.split(","))]) <= 2 * 2 * 3 for s in shapes)


def test_k_of_zero_on_a_sharded_axis_with_no_mesh_set():
    x = jax.device_put(tied((4, 16)), NamedSharding(square_mesh(), P("d", "m")))
    assert [a.shape for a in jax.jit(partial(jax_topk.topk, k=0))(x)] == [(4, 0), (4, 0)]


def test_a_gradient_inside_the_named_axis_is_multiplied_by_its_size(topk):
    """Every shard holds the same loss, and JAX adds up their cotangents."""
    x = inputs.normal((4, 16))
    inside = jax.vmap(jax.grad(lambda x: topk(x, 3, axis_name="a")[0].sum()), axis_name="a")
    whole = jax.grad(lambda x: reference.topk(x.ravel(), 3)[0].sum())
    assert_trees_close(inside(x), 4 * whole(x))
