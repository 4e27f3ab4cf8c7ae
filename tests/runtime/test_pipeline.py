"""Whole programs through XLA's GPU compiler, which needs JAX's CUDA plugin but no GPU."""

import math
import re
from functools import partial
from importlib import metadata

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_topk
from tests.support import planning, points, processes, programs
from tests.support.reference import COLLECTIVE, both_ways

topk = partial(jax_topk.topk, implementation="cuda")
CALL = 'custom_call_target="jax_topk_launch_v2"'
H100 = """platform_name: "CUDA" gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 memory_bandwidth: 3352320000000
  l2_cache_size: 52428800 device_memory_size: 84978434048 cuda_compute_capability { major: 9 }
}"""


def compiled(function, *arrays, donated=(), gpus=1, kind=AxisType.Auto, split=0):
    jax.devices()  # Loads the plugin.
    topology = topologies.get_topology_desc(
        platform="cuda", topology=f"1x1x{gpus}", target_config=H100
    )
    mesh = Mesh(topology.devices, ("rows",), axis_types=(kind,))
    types = [
        jax.ShapeDtypeStruct(
            it.shape,
            it.dtype,
            sharding=NamedSharding(mesh, P(*[*[None] * split, "rows"][: it.ndim])),
        )
        for it in arrays
    ]
    return jax.jit(function, donate_argnums=donated).lower(*types).compile()


def compiled_text(*arguments, **options):
    return compiled(*arguments, **options).as_text()


def has_views(text):
    """XLA passes views to a custom call by moving it into a fusion, beside the slices."""
    fused = re.findall(r" fusion\(.*calls=(%?[\w.-]+)", text)
    bodies = dict(re.findall(r"^(%?[\w.-]+) \([^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))
    assert CALL in text and set(fused) <= set(bodies)
    return any(CALL in bodies[name] for name in fused)


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def sliced(x):
    return topk(x[1:], 8)


def no_views():
    def overwrite(b):
        return lax.dynamic_update_slice(b, topk(b[:65536], 64)[0], (32768, 0))

    assert not has_views(compiled_text(sliced, array(65, 50257)))
    assert not has_views(compiled_text(overwrite, array(98304, 64), donated=0))
    for program in map(programs.draw, range(16)):
        arguments = program.build(True), program.x, array(dtype="int32")
        text = compiled_text(*arguments, donated=(0,) * program.donated)
        assert not has_views(text), program.description


def views_without_the_barriers():
    """Shows that the check can fail, on the jax versions that make views by default."""
    with planning.changed(lax, optimization_barrier=lambda array: array):
        text = compiled_text(sliced, array(65, 50257))
    assert has_views(text) or jax.__version_info__ < (0, 11, 1)


def one_forward_in_the_gradient_of_a_scan():
    def layer(x, scale):
        weights, experts = topk(x * scale, 8, softmax=True)
        return x + jnp.sum(weights * experts, axis=-1, keepdims=True), ()

    gradient = jax.grad(lambda x, scales: lax.scan(layer, x, scales)[0].sum(), (0, 1))
    assert compiled_text(gradient, array(64, 256), array(4, 256)).count(CALL) == 2


def no_collectives():
    function = both_ways(partial(topk, k=8, softmax=True))
    for x in (array(64, 256), array(8, 70001)):
        for kind in (AxisType.Auto, AxisType.Explicit):
            text = compiled_text(function, x, gpus=4, kind=kind)
            assert text.count(CALL) == 2 and not COLLECTIVE.findall(text)
            assert f"f32[{x.shape[0] // 4},{x.shape[1]}]" in text


def no_device_with_all_the_logits():
    def step(x):
        return jax_topk.sample(jax.random.key(0), x, logprobs=True, implementation="cuda")

    text = compiled_text(step, array(16, 65536), gpus=8, kind=AxisType.Explicit, split=1)
    sizes = {math.prod(map(int, it.split(","))) for it in re.findall(r"\w\d+\[([\d,]+)\]", text)}
    assert CALL in text and "all-to-all" in text and max(sizes) == 2 * 65536


def a_call_for_every_function():
    def step(x):
        _, indices = topk(x, 700, sorted=False, lengths=900)
        routed = both_ways(partial(jax_topk.route, k=8, implementation="cuda"))(x[:, :256])
        cuts = jax_topk.threshold(x, top_p=0.9, implementation="cuda")
        return indices, routed, jax_topk.sample(jax.random.key(0), x, implementation="cuda"), cuts

    assert compiled_text(step, array(4, 70001)).count(CALL) == 5


def a_search_within_its_memory_bound():
    """Its scores would take 4 TB."""
    for dtype, d in (("bfloat16", 128), ("float32", 100), ("bfloat16", 300)):
        search = partial(jax_topk.nearest, k=10, implementation="cuda")
        arrays = [array(count, d, dtype=dtype) for count in (100_000, 10_000_000)]
        program = compiled(search, *arrays)
        assert not has_views(program.as_text())
        points.assert_within_the_bound(program, *arrays, 10)


def no_transposes_in_the_loop_of_a_searchs_gradient():
    def loss(table, queries):
        return jax_topk.nearest(queries, table.T, 32, implementation="cuda")[0].sum()

    text = compiled_text(jax.grad(loss), array(768, 32768), array(4096, 768))
    sums = re.findall(r"= \(s32\[\], (f32\S+), .* while\(", text)  # They follow a loop's counter.
    assert sums and "f32[32768,768]{0,1}" not in sums


def no_collectives_among_clouds():
    graph = jax.vmap(lambda it: jax_topk.nearest(it, it, 20, implementation="cuda"))
    for kind in (AxisType.Auto, AxisType.Explicit):
        text = compiled_text(graph, array(16, 4096, 3), gpus=4, kind=kind)
        assert CALL in text and not COLLECTIVE.findall(text)


def check_every_program():
    no_views()
    one_forward_in_the_gradient_of_a_scan()
    no_collectives()
    no_device_with_all_the_logits()
    a_call_for_every_function()
    a_search_within_its_memory_bound()
    no_transposes_in_the_loop_of_a_searchs_gradient()
    no_collectives_among_clouds()
    views_without_the_barriers()


def test_the_compiled_programs():
    """In one process, because the plugin takes longer to load than most of them to compile."""
    if not any("cuda" in plugin.name for plugin in metadata.entry_points(group="jax_plugins")):
        pytest.skip("needs JAX's CUDA plugin; CONTRIBUTING.md says how to install it alone")
    environment = {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
    processes.finish_quietly(processes.start(processes.calling(check_every_program), **environment))
