"""The recipes for mixtures of experts."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from benchmarks.grid import MODELS
from benchmarks.pages import ROOT, recipes
from tests.support import inputs
from tests.support.recipes import LOGITS, compare, flax_layer, import_nnx
from tests.support.reference import assert_trees_close


def test_the_table_of_routers_is_what_the_tests_and_the_benchmark_run():
    text, listed = (ROOT / "docs" / "recipes.md").read_text(), []
    for counts, arguments in re.findall(r"^\|[^|]+\| (\d[^|]*)\| `(.*)` \|$", text, re.MULTILINE):
        options = eval(f"dict(k={arguments})", {"bias": True})
        listed += [(int(count), options) for count in re.findall(r"\d+", counts)]
    known = [
        (n, {key: it for key, it in options.items() if key != "scale"})
        for n, options in MODELS.values()
    ]
    assert len(listed) == len(known) and all(it in listed for it in known)


def test_gemma_4_scales_each_experts_weight(device):
    def reference(logits, scales):
        shares, experts = lax.top_k(jax.nn.softmax(logits), 8)
        return shares / shares.sum(-1, keepdims=True) * scales[experts], experts

    compare(recipes()["route_gemma_4"], reference, LOGITS, 1 + inputs.normal(64, seed=1) / 4)


def test_router_replay(device):
    recorded = lax.top_k(LOGITS + inputs.normal(LOGITS.shape, seed=1), 4)[1]

    def reference(logits):
        scores = jnp.take_along_axis(jax.nn.sigmoid(logits), recorded, -1)
        return scores / scores.sum(-1, keepdims=True), recorded

    model = {"score": "sigmoid", "bias": LOGITS[0], "groups": 8, "kept_groups": 4}
    compare(lambda x: recipes()["route_as_recorded"](x, recorded, **model), reference, LOGITS)


def test_padding_tokens(device):
    real = np.arange(40)[:, None] % 3 != 0

    def reference(logits):
        best, experts = lax.top_k(jnp.where(real, logits, 0), 4)
        return jax.nn.softmax(best) * real, jnp.where(real, experts, -1)

    padded = np.where(real, LOGITS, np.nan)
    compare(lambda x: recipes()["route_real_tokens"](x, 4, real[:, 0]), reference, padded)


@pytest.mark.parametrize("capacity", [40, 9, 1])  # None is dropped, some are, and most are.
def test_the_training_layer(device, capacity):
    bias = 0.1 * inputs.normal(16, seed=3)

    def reference(x, router, matrices):
        scores = jax.nn.sigmoid(x @ router)
        chosen = scores + bias >= jnp.sort(scores + bias)[:, -3, None]
        gates = scores * chosen / jnp.sum(scores * chosen, -1, keepdims=True)
        gates *= chosen.cumsum(0) <= capacity
        mixed = jnp.einsum("tn,tne->te", gates, jax.nn.gelu(jnp.einsum("td,nde->tne", x, matrices)))
        balance = 16 * jnp.sum(
            chosen.mean(0) / 3 * (scores / scores.sum(-1, keepdims=True)).mean(0)
        )
        return mixed + balance, bias + 1e-3 * jnp.sign(40 * 3 / 16 - chosen.sum(0))

    def recipe(*arrays):
        mixed, balance, new_bias = recipes()["expert_layer"](*arrays, bias, 3, capacity)
        return mixed + balance, new_bias

    shapes = [(40, 4), (4, 16), (16, 4, 4)]
    compare(recipe, reference, *(0.3 * inputs.normal(it, seed=i) for i, it in enumerate(shapes)))


def test_expert_choice(device):
    compare(
        lambda x: recipes()["choose_tokens"](x, 5),
        lambda x: tuple(array.T for array in lax.top_k(jax.nn.softmax(x).T, 5)),
        LOGITS,
    )


@pytest.mark.versions
def test_flax_layer(device):
    nnx, layer = import_nnx(), flax_layer(4, 16, 2)
    structure, state = nnx.split(layer)

    def reference(state, x):
        layer = nnx.merge(structure, state)
        logits = layer.router(x)
        gates = jax.nn.softmax(logits, where=logits >= jnp.sort(logits)[:, -2, None])
        outputs = jax.nn.gelu(jnp.einsum("td,nde->tne", x, layer.experts[...]))
        return jnp.einsum("tn,tne->te", gates, outputs)

    x = np.float32(0.3) * inputs.normal((9, 4))
    compare(lambda state, x: nnx.merge(structure, state)(x), reference, state, x)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_quantile_balancing(device, dtype):
    logits, bias = inputs.normal((5, 21, 16), dtype), inputs.normal(16, seed=1)
    step = jax.jit(
        lambda x: recipes()["route_with_quantile_balancing"](x, bias, 3, score="sigmoid")
    )
    weights, experts, next_bias = step(logits)

    wide = np.float32(logits)
    np.testing.assert_array_equal(experts, np.argsort(-(wide + bias), stable=True)[..., :3])
    scores = 1 / (1 + np.exp(-np.take_along_axis(wide, experts, -1)))
    assert_trees_close(weights, scores / scores.sum(-1, keepdims=True))
    margins = (wide - np.sort(wide + bias)[..., -4, None]).reshape(105, 16)
    expected = -np.sort(margins, axis=0)[-1 - 105 * 3 // 16]
    assert_trees_close(next_bias, expected - expected.mean())


def test_quantile_balancing_evens_the_loads_and_only_the_weights_have_a_gradient(device):
    step = jax.jit(lambda x, bias: recipes()["route_with_quantile_balancing"](x, bias, 2))
    logits, bias = inputs.normal((4000, 8)) + np.arange(8, dtype=np.float32), np.zeros(8, "float32")
    loads = []
    for _ in range(30):
        _, experts, bias = step(logits, bias)
        loads.append(np.bincount(np.ravel(experts), minlength=8))
    assert loads[0].min() < 10 and abs(loads[-1] - 1000).max() < 30

    def reference(x):
        experts = lax.top_k(x + bias, 2)[1]
        return jax.nn.softmax(jnp.take_along_axis(x, experts, -1)), experts

    compare(lambda x: step(x, bias)[:2], reference, logits[:40])
    assert not jax.grad(lambda x: step(x, bias)[2][0])(logits).any()
