"""One real GPU runs the first shard of a program that is partitioned for four."""

import os
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_topk
from tests.support import inputs, points, processes, routers, samplers
from tests.support.reference import assert_trees_close, both_ways


def every_function(x, ks, keys, experts):
    cuda = {"implementation": "cuda"}
    route = partial(jax_topk.route, k=8, score="sigmoid", **cuda)
    return (
        both_ways(partial(jax_topk.topk, k=20, softmax=True, **cuda))(x),
        jax_topk.topk_mask(x, ks, **cuda),
        both_ways(route)(x[:, :256]),
        both_ways(partial(route, experts=experts))(x[:, :256]),
        jax_topk.threshold(x, top_k=ks, **cuda),
        jax_topk.sample(keys, x, top_k=ks, top_p=0.9, logprobs=True, **cuda),
        jax_topk.nearest(x[:, :1600].reshape(-1, 100, 16), inputs.normal((3000, 16)), 5, **cuda),
    )


@points.by("raw")
def first_of_four_shards():
    """Collectives are mocked, so a result that needed one would be wrong."""
    jax.config.update("jax_mock_gpu_topology", "4x1x1")
    keys = np.asarray(jax.random.key_data(samplers.keys(32)))
    arrays = (
        inputs.normal((32, 20011)),
        inputs.counts(32, 20011),
        keys,
        routers.any_experts(32, 256, 8),
    )
    expected = jax.jit(every_function)(*(it[:8] for it in arrays))
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.sharding.Mesh(jax.devices(), ("rows",), axis_types=(kind,))
        rows = NamedSharding(mesh, P("rows"))
        placed = [jax.make_array_from_callback(it.shape, rows, it.__getitem__) for it in arrays]
        with jax.set_mesh(mesh):
            results = jax.jit(every_function)(*placed)
        assert_trees_close(jax.tree.map(lambda it: it.addressable_data(0), results), expected)
    print(f"right on one of {jax.device_count()}")


@pytest.mark.gpu
def test_the_first_shard_is_right():
    flags = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_shard_autotuning=false"
    assert "right on one of 4" in processes.call(first_of_four_shards, XLA_FLAGS=flags)
