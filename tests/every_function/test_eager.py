"""An eager call runs one program, whatever form its settings have."""

import logging
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_topk
from tests.support import inputs
from tests.support.reference import assert_trees_close

ROWS = np.arange(3)
FILTERS = {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "min_p": 0.05}
FILTERS_BY_ROW = {"temperature": 1 + ROWS / 2, "top_k": 4 + ROWS, "top_p": np.float16(0.9)}
KEY = np.uint32([0, 7])
topk = partial(jax_topk.topk, k=8)
route = partial(jax_topk.route, k=3)


def nearest(x, **settings):
    return jax_topk.nearest(x, x, 2, **settings)


def sample(x, key=KEY, **settings):
    return jax_topk.sample(key, x, logprobs=True, **settings)


# Each makes a function's settings. Any device array among them is ready before the call.
CALLS = {
    "topk": (topk, lambda: {}),
    "topk, an integer": (topk, lambda: {"lengths": 100}),
    "topk, NumPy arrays": (topk, lambda: {"starts": ROWS, "lengths": np.uint8(9 + ROWS)}),
    "topk, huge integers": (topk, lambda: {"starts": -(2**70), "lengths": 2**70 + 9}),
    "topk, mixed": (topk, lambda: {"starts": -(2**31) - 2, "lengths": jnp.uint32(2**31 + 9)}),
    "topk_mask, integers": (jax_topk.topk_mask, lambda: {"k": 4, "lengths": 100}),
    "topk_mask, NumPy arrays": (jax_topk.topk_mask, lambda: {"k": ROWS << 31, "starts": ROWS}),
    "threshold, scalars": (jax_topk.threshold, lambda: FILTERS),
    "threshold, NumPy arrays": (jax_topk.threshold, lambda: FILTERS_BY_ROW),
    "sample, a typed key": (sample, lambda: {**FILTERS, "key": jax.random.key(0)}),
    "sample, a raw key": (sample, lambda: {**FILTERS_BY_ROW, "key": jax.random.PRNGKey(0)}),
    "sample, a NumPy key": (sample, lambda: FILTERS),
    "nearest, a NumPy filter": (nearest, lambda: {"where": ROWS > 0}),
    "route, a bias": (route, lambda: {"bias": np.linspace(0, 1, 128), "scale": 2.5}),
    "route, NumPy experts": (route, lambda: {"experts": np.arange(9).reshape(3, 3)}),
    "route, other experts": (
        route,
        lambda: {"experts": jnp.arange(9, dtype="uint32").reshape(3, 3)},
    ),
}


def programs(function, caplog):
    """With empty caches, each program that runs is first compiled, which JAX can log."""
    jax.clear_caches()
    with caplog.at_level(logging.WARNING), jax.log_compiles():
        caplog.clear()
        results = function()
    return results, [it for it in caplog.messages if it.startswith("Compiling ")]


@pytest.mark.versions
@pytest.mark.parametrize("name", CALLS)
def test_one_program_with_the_results_of_a_traced_call(device, name, caplog):
    function, settings = CALLS[name]
    implementation = "cuda" if device.platform == "gpu" else None
    run = partial(function, implementation=implementation, **settings())
    x = jax.device_put(inputs.normal((3, 128)))
    results, compiled = programs(lambda: run(x), caplog)
    assert len(compiled) == 1, compiled
    assert_trees_close(results, jax.jit(lambda x: run(x))(x))


def test_other_values_compile_nothing(device, caplog):
    x = jax.device_put(inputs.normal((3, 128)))

    def decode():
        for step in range(1, 4):
            topk(x, starts=step, lengths=50 + step)
            sample(x, temperature=step / 4, top_k=step)

    assert len(programs(decode, caplog)[1]) == 2


@pytest.mark.parametrize("name", ["topk, NumPy arrays", "sample, a NumPy key", "route, a bias"])
def test_without_jit(name):
    function, settings = CALLS[name]
    x = inputs.normal((3, 128))
    expected = function(x, **settings())
    with jax.disable_jit():
        assert_trees_close(function(x, **settings()), expected)
