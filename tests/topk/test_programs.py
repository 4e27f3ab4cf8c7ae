"""The call inside whole jitted programs. `--fuzz-programs 2000` draws more random ones."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_topk
from jax_topk._reference import oracle
from tests.support import inputs, programs, reference

pytestmark = pytest.mark.usefixtures("kernels")
topk = partial(jax_topk.topk, implementation="cuda")
_SHARDS = 32  # Separate tests, so that workers share them.


@pytest.mark.parametrize(
    ("shape", "dtype"), [((65, 50257), "float32"), ((4097,), "float32"), ((1025, 60), "bfloat16")]
)
def test_a_sliced_operand(shape, dtype):
    x = inputs.normal(shape, dtype)
    oracle.check_forward(x[1:], 8, jax.jit(lambda x: topk(x[1:], 8))(x))


def test_a_result_written_into_a_larger_array():
    x, larger = inputs.normal((64, 256)), np.zeros((65, 6), np.float32)
    write = jax.jit(lambda x, into: lax.dynamic_update_slice(into, topk(x, 6)[0], (1, 0)))
    np.testing.assert_array_equal(write(x, larger), np.vstack([larger[:1], np.sort(x)[:, :-7:-1]]))


def test_a_result_written_over_its_own_donated_operand():
    def update(b):
        return lax.dynamic_update_slice(b, topk(b[:65536], 64)[0], (32768, 0))

    b = inputs.normal((98304, 64))
    expected = np.vstack([b[:32768], np.sort(b[:65536])[:, ::-1]])
    np.testing.assert_array_equal(jax.jit(update, donate_argnums=0)(jnp.array(b)), expected)


def test_a_gradient_from_a_sliced_cotangent_over_its_own_donated_operand():
    def update(f, b):
        _, pull_back = jax.vjp(lambda x: f(x, 63)[0], b[:4000])
        return lax.dynamic_update_slice(b, *pull_back(b[1:4001]), (2001, 0))

    b = inputs.normal((6001, 63))
    actual = jax.jit(partial(update, topk), donate_argnums=0)(jnp.array(b))
    np.testing.assert_array_equal(actual, update(reference.topk, b))


def check_program(seed, graphs):
    program = programs.draw(seed)
    print(program.description)
    offset, donated = np.int32(1 + seed % 3), (0,) if program.donated else ()
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(program.build(False))(program.x, offset)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        lowered = jax.jit(program.build(True), donate_argnums=donated).lower(program.x, offset)
    compiled = lowered.compile(programs.GRAPHS if graphs else {})
    for _ in range(1 + graphs):  # The second run replays the graph.
        reference.assert_trees_close(compiled(jnp.array(program.x), offset), expected)


@pytest.mark.parametrize("shard", range(_SHARDS))
def test_random_programs(shard, kernels, request):
    for seed in range(shard, max(request.config.getoption("--fuzz-programs"), _SHARDS), _SHARDS):
        check_program(seed, graphs=kernels == "gpu" and seed % 2 == 1)
