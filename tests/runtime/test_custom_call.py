"""The custom call under JAX's partitioner and across processes."""

import socket
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_topk
from tests.support import processes, reference
from tests.support.inputs import tied
from tests.support.reference import COLLECTIVE, both_ways, mesh_of

pytestmark = pytest.mark.versions
topk = partial(jax_topk.topk, k=5, implementation="cuda")


def compile_for(function, x, mesh, spec):
    with jax.set_mesh(mesh):
        placed = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))
        return jax.jit(function).lower(placed).compile()


@pytest.mark.parametrize("kernels", ["emulator"], indirect=True)
def test_the_call_partitions_with_no_collective(kernels):
    spec, function = P("data", "model", None), both_ways(topk)
    for x in (tied((4, 8, 40)), tied((2, 4, 70001))):  # The second plan has scratch.
        expected = both_ways(partial(reference.topk, k=5))(x)
        for kind in (AxisType.Auto, AxisType.Explicit):
            mesh = mesh_of(kind)
            manual = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec)
            for variant in (function, jax.vmap(function), manual):
                compiled = compile_for(variant, x, mesh, spec)
                text = compiled.as_text()
                assert text.count('custom_call_target="jax_topk_launch_v2"') == 2
                assert not COLLECTIVE.findall(text)
                results = compiled(jax.device_put(x, NamedSharding(mesh, spec)))
                reference.assert_trees_close(results, expected)
                assert all(
                    r.sharding.is_equivalent_to(NamedSharding(mesh, spec), 3) for r in results
                )

    # Under Auto axes a sharded last axis must be gathered, and uneven shards get padding.
    mesh, x = mesh_of(AxisType.Auto), tied((3, 40))
    for spec in (P(None, "model"), P(("data", "model"))):
        constrain = partial(jax.lax.with_sharding_constraint, shardings=NamedSharding(mesh, spec))
        results = jax.jit(both_ways(lambda x, constrain=constrain: topk(constrain(x))))(x)
        reference.assert_trees_close(results, both_ways(partial(reference.topk, k=5))(x))


@pytest.mark.parametrize("kernels", ["emulator"], indirect=True)
@pytest.mark.parametrize("shape", [(6, 2**31), (3 * 2**30, 8)])
def test_an_axis_past_32_bits_partitions_too(kernels, shape):
    mesh = jax.make_mesh((6,), ("data",), (AxisType.Auto,))
    compiled = compile_for(topk, jax.ShapeDtypeStruct(shape, "bfloat16"), mesh, P("data"))
    assert "jax_topk_launch" in compiled.as_text() and not COLLECTIVE.findall(compiled.as_text())
    assert {it.shard_shape((6, 5)) for it in compiled.output_shardings} == {(1, 5)}


def sample(x):
    return jax_topk.sample(jax.random.key(0), x, top_k=30, top_p=0.9, logprobs=True)


def one_of_two_hosts(address, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    mesh, x = jax.make_mesh((4,), ("model",), (AxisType.Explicit,)), tied((6, 64))
    sharded = jax.make_array_from_callback(
        x.shape, NamedSharding(mesh, P(None, "model")), x.__getitem__
    )
    with jax.set_mesh(mesh):
        results = jax.jit(both_ways(partial(jax_topk.topk, k=20, softmax=True)))(sharded)
        results += jax.jit(sample)(sharded)
    expected = both_ways(partial(reference.topk, k=20, softmax=True))(x) + sample(x)
    for result, whole in zip(results, expected, strict=True):
        for shard in result.addressable_shards:
            reference.assert_trees_close(np.asarray(shard.data), np.asarray(whole)[shard.index])
    print(f"{len(results[2].addressable_shards)} of {jax.device_count()} shards agree")


def test_a_sharded_axis_over_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    commands = (processes.calling(one_of_two_hosts, address, rank) for rank in (0, 1))
    hosts = [processes.start(command, JAX_PLATFORMS="cpu", no_proxy="*") for command in commands]
    try:
        assert all("2 of 4 shards agree" in processes.finish(host) for host in hosts)
    finally:
        for host in hosts:
            host.kill()
