"""`nearest` with its queries, its vectors or its clouds split over devices."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_topk
from tests.support import points
from tests.support.reference import COLLECTIVE, assert_trees_close, mesh_of

pytestmark = pytest.mark.parametrize("implementation", ["cpu", "emulator"], indirect=True)
BOTH = "data", "model"
COUNT, N, D, K = 256, 2000, 12, 3


def with_gradients(search):
    def run(queries, vectors):
        scores, pull_back, indices = jax.vjp(search, queries, vectors, has_aux=True)
        return scores, indices, *pull_back(scores)

    return run


def on_mesh(function, kind, specs, arrays, under=jax.set_mesh):
    """The results, and the elements of each array that a device receives."""
    mesh = mesh_of(kind)
    placed = jax.device_put(tuple(arrays), tuple(NamedSharding(mesh, it) for it in specs))
    with under(mesh):
        compiled = jax.jit(function).lower(*placed).compile()
        results = compiled(*placed)
    shapes = re.findall(r"\w+\[([\d,]*)\]", " ".join(COLLECTIVE.findall(compiled.as_text())))
    return results, [math.prod(map(int, filter(None, it.split(",")))) for it in shapes]


@pytest.fixture
def search(implementation):
    with points.by_kernels():
        yield partial(jax_topk.nearest, k=K, implementation=implementation)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=str)
def kind(request):
    return request.param


@pytest.fixture
def may_gather(implementation, kind):
    """XLA's own top-k does."""
    return implementation is None and kind == AxisType.Auto


@pytest.fixture
def arrays():
    """Integers, so that every order of summing gives the same, and many scores tie."""
    return points.make("small integers", COUNT, N, D)


def test_sharded_queries_stay_local_even_in_parts(search, arrays, kind, may_gather):
    expected = search(*arrays)
    with points.small_tiles(64, 1024):
        found, received = on_mesh(search, kind, (P(BOTH), P()), arrays)
    assert_trees_close(found, expected)
    assert may_gather or (not received and found[0].sharding.spec[0] == BOTH)


def test_sharded_clouds_stay_local(search, arrays, kind, may_gather):
    clouds = [it.reshape(8, -1, D) for it in arrays]
    found, received = on_mesh(jax.vmap(search), kind, (P(BOTH), P(BOTH)), clouds)
    assert_trees_close(found, jax.vmap(search)(*clouds))
    assert may_gather or not received


@pytest.mark.parametrize(
    "specs", [(P("model"), P()), (P("model", "data"), P()), (P("model"), P("data"))], ids=str
)
@pytest.mark.versions
def test_vmap_over_an_explicit_axis_of_the_queries_alone(search, arrays, specs):
    run, arrays = (
        with_gradients(jax.vmap(search, (0, None))),
        [arrays[0][:64].reshape(4, -1, D), arrays[1][:1500]],
    )
    expected = run(*arrays)
    with points.small_tiles(24, 1024):
        assert_trees_close(on_mesh(run, AxisType.Explicit, specs, arrays)[0], expected)


@pytest.mark.parametrize(
    "specs",
    [
        (P(), P(BOTH)),
        (P("data"), P("model")),
        (P(BOTH), P("model")),
        (P("data", "model"), P(None, "model")),
    ],
    ids=str,
)
def test_an_explicit_sharding_with_its_gradients(search, arrays, specs, under):
    found, _ = on_mesh(with_gradients(search), AxisType.Explicit, specs, arrays, under)
    assert_trees_close(found, with_gradients(search)(*arrays))


def test_only_candidates_travel(search, arrays):
    _, received = on_mesh(search, AxisType.Explicit, (P(), P(BOTH)), arrays)
    assert sum(received) == 2 * 8 * COUNT * K


@pytest.mark.versions
@pytest.mark.parametrize(
    "specs", [(P(), P(BOTH), P(BOTH)), (P("data"), P("model"), P()), (P(), P(), P(BOTH))], ids=str
)
def test_a_filter_that_leaves_most_shards_with_no_winner(search, specs, under):
    queries, vectors = points.make("small integers", 8, 800, D)
    vectors[700] = np.nan
    where = np.isin(np.arange(800), (3, 700))

    def run(queries, vectors, where):
        return with_gradients(partial(search, where=where))(queries, vectors)

    found, _ = on_mesh(run, AxisType.Explicit, specs, (queries, vectors, where), under)
    assert found[1].tolist() == [[3, 700, -1]] * 8
    assert_trees_close(found, run(queries, vectors, where))


@pytest.mark.parametrize(("k", "check_vma"), [(K, True), (K, False), (300, True), (0, True)])
def test_a_named_axis(search, arrays, k, check_vma):
    """300 is more than a shard holds."""
    search, arrays = partial(search, k=k, metric="dot"), [arrays[0][:40], arrays[1]]
    specs = P(), P(BOTH)
    mapped = jax.shard_map(
        partial(search, axis_name=BOTH), in_specs=specs, out_specs=P(), check_vma=check_vma
    )
    found, _ = on_mesh(with_gradients(mapped), AxisType.Explicit, specs, arrays)
    assert_trees_close(found, with_gradients(search)(*arrays))


def test_an_axis_that_vmap_names_with_a_shard_of_nans(search, arrays):
    queries, vectors = arrays[0][:40], jnp.asarray(arrays[1]).at[: N // 4].set(np.nan)
    mapped = jax.vmap(partial(search, axis_name="i"), (None, 0), None, "i")
    found = with_gradients(lambda a, b: mapped(a, b.reshape(4, -1, D)))(queries, vectors)
    assert_trees_close(found, with_gradients(search)(queries, vectors))
