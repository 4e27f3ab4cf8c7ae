"""Programs that release 0.2 stored as `jax_topk_launch_v2`. Every later build must run them.

The exports have the CPU and CUDA platforms, and were serialized by jax 0.9.2. JAX may one day
refuse them for their age, so `BARE` also says where each `program` attribute lies in their bytes.
"""

import json
import lzma
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_topk._reference import oracle
from jax_topk._reference.oracle import router as router_oracle
from jax_topk._reference.oracle import sampler as sampler_oracle
from tests.runtime.test_bridge import launches_by_architecture, log_on_each_architecture
from tests.support import emulator, inputs, processes, routers, samplers

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v2"
TOKENS = json.loads((FIXTURES / "tokens.json").read_text())  # By the dtype, the rows and N.
BARE = {  # The export, the attribute's first byte, and its length.
    "cluster": ("cluster", 3217, 271128),
    "router": ("router", 131824, 60824),
    "router's gradient": ("router", 7381, 58220),
    "sampler": ("sampler", 14748, 580824),
    "symbolic": ("symbolic", 118182, 99520),
}
ROUTER = routers.rules(256, 8, "sigmoid", groups=8, kept_groups=4, scale=2.5)


def stored(name):
    return lzma.decompress((FIXTURES / f"{name}.export.xz").read_bytes())


def exported(name):
    program = jax.export.deserialize(bytearray(stored(name)))
    assert "@jax_topk_launch_v2" in program.mlir_module()
    return program.call


def call_bare(name, columns, *operands):
    export, start, length = BARE[name]
    results = [jax.ShapeDtypeStruct((len(operands[0]), width), dtype) for width, dtype in columns]
    run = jax.ffi.ffi_call("jax_topk_launch_v2", results)
    return jax.block_until_ready(run(*operands, program=stored(export)[start : start + length]))


def ragged_rows():
    return inputs.rows(2, 70001, "float32"), np.int32([70001, 45003])


def check_ragged(result):
    x, lengths = ragged_rows()
    oracle.check_ranges(x, 600, oracle.in_order(x, result), 0 * lengths, lengths)


def router_inputs():
    """The logits, the bias and a cotangent."""
    bias = np.float32(0.1) * inputs.normal(256, seed=1)
    return inputs.normal((19, 256), "bfloat16"), bias, inputs.normal((19, 8), seed=2)


def requests(case):
    dtype, rows, n = case.split()
    logits = (3 * inputs.normal((int(rows), int(n)))).astype(jnp.dtype(dtype))
    return logits, samplers.settings(*logits.shape)


def run_bare_programs():
    """Returns a check of the results."""
    (x, lengths), (logits, bias, cotangent) = ragged_rows(), router_inputs()
    columns = [(600, "float32"), (600, "int32"), (17504, "uint8")]
    ragged = call_bare("cluster", columns, x, lengths[:, None])
    columns = [(8, "float32"), (8, "int32"), (8, "float32")]
    weights, experts, _ = call_bare("router", columns, logits, bias)  # It writes no logits.
    chosen = jnp.take_along_axis(logits, experts, -1).astype(jnp.float32)
    (gradient,) = call_bare("router's gradient", [(256, "bfloat16")], cotangent, chosen, experts)
    vocabulary, (temperature, top_k, top_p, min_p) = requests("float32 12 20011")
    bits = jax.vmap(lambda key: jax.random.bits(key, (2,), "uint32"))(samplers.keys(12))
    settings = (it[:, None] for it in (min_p, temperature, top_k, top_p))
    (tokens,) = call_bare("sampler", [(1, "int32")], vocabulary, bits, *settings)
    best = call_bare("symbolic", [(8, "bfloat16"), (8, "int32")], logits)

    def check():
        check_ragged(ragged[:2])
        router_oracle.check(ROUTER, logits, bias, (weights, experts, gradient), cotangent)
        assert tokens[:, 0].tolist() == TOKENS["float32 12 20011"]
        oracle.check_forward(logits, 8, best, with_softmax=True)

    return check


@pytest.mark.gpu
def test_bare_programs():
    run_bare_programs()()


def log_bare_programs():
    log_on_each_architecture(run_bare_programs)


def test_bare_programs_make_the_launches_that_they_always_did():
    expected = json.loads((FIXTURES / "launches.json").read_text())
    assert launches_by_architecture(log_bare_programs) == expected


def test_a_stored_cluster_that_does_not_fit_is_named():
    emulator.install()
    small = {"FAKE_LOG": "1", "FAKE_MOST_CLUSTER": "4"}
    process = processes.start(processes.calling(log_bare_programs), JAX_PLATFORMS="cpu", **small)
    assert "too small for the program's clusters" in processes.finish(process, 1)


@pytest.mark.versions
def test_an_export_with_a_cluster(device):
    check_ragged(exported("cluster")(*ragged_rows()))


@pytest.mark.versions
def test_an_export_of_a_router_with_its_bias_and_gradient(device):
    logits, bias, cotangent = router_inputs()
    route = exported("router")
    weights, pull_back, experts = jax.vjp(lambda x: route(x, bias), logits, has_aux=True)
    router_oracle.check(ROUTER, logits, bias, (weights, experts, *pull_back(cotangent)), cotangent)


@pytest.mark.versions
def test_an_export_of_a_sampler(device):
    logits, settings = requests("float32 12 20011")
    tokens = exported("sampler")(jax.random.key_data(samplers.keys(12)), logits, *settings)
    cuts, todays = samplers.check(logits, settings, None)
    sampler_oracle.check(logits, settings, cuts, tokens)
    np.testing.assert_array_equal(tokens, todays)
    assert device.platform == "cpu" or tokens.tolist() == TOKENS["float32 12 20011"]


@pytest.mark.parametrize("case", TOKENS)
def test_todays_kernels_draw_the_stored_tokens(kernels, case):
    assert samplers.check(*requests(case), "cuda")[1].tolist() == TOKENS[case]


@pytest.mark.versions
def test_an_export_with_a_symbolic_batch_and_its_gradient(device):
    select = exported("symbolic")
    for rows in (1, 301):
        x, cotangent = inputs.normal((rows, 256), "bfloat16"), inputs.normal((rows, 8), "bfloat16")
        weights, pull_back, indices = jax.vjp(select, x, has_aux=True)
        oracle.check_forward(x, 8, (weights, indices), with_softmax=True)
        oracle.check_backward(*pull_back(cotangent), cotangent, indices, weights)
