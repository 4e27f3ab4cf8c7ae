"""What the recipes have in common: leading axes, every dtype, and extreme values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.pages import recipes
from tests.support import inputs
from tests.support.recipes import LOGITS, best_tokens, flax_layer
from tests.support.reference import assert_trees_close

MATRIX = inputs.normal((64, 64), seed=2) / 8


ON_ROWS = {  # Each takes an array of shape (..., 64).
    "expert_layer": lambda x: recipes()["expert_layer"](
        x, MATRIX[:, :4], np.stack([MATRIX] * 4), 7 + MATRIX[0, :4], 2, x.size // 64
    )[:1],
    "route_gemma_4": lambda x: recipes()["route_gemma_4"](x, jnp.array(MATRIX[0])),
    "sparse_attention": lambda x: [
        recipes()["sparse_attention"](
            x,
            np.arange(x.shape[-2]),
            x.astype(np.float32),
            *[np.broadcast_to(MATRIX, (*x.shape[:-2], 64, 64))] * 2,
            5,
        )
    ],
    "top_log_probabilities": lambda x: recipes()["top_log_probabilities"](x, 3),
    "choose_tokens": lambda x: recipes()["choose_tokens"](x, 3),
    "reconstruct": lambda x: [recipes()["reconstruct"](x, MATRIX, jnp.array(MATRIX), 4)],
    "two_of_four": lambda x: [recipes()["two_of_four"](x)],
    "top_k_activation": lambda x: [recipes()["top_k_activation"](x, 3)],
    "best_tokens": best_tokens,
    "flax_layer": pytest.param(lambda x: [flax_layer(64, 4, 2)(x)], marks=pytest.mark.versions),
}


every_recipe = pytest.mark.parametrize("recipe", ON_ROWS.values(), ids=ON_ROWS)


@every_recipe
def test_leading_axes(device, recipe):
    x = LOGITS.reshape(2, 2, 10, 64)
    one_by_one = zip(*map(jax.jit(recipe), x.reshape(4, 10, 64)), strict=True)
    expected = [np.stack(parts).reshape(2, 2, *parts[0].shape) for parts in one_by_one]
    assert_trees_close(list(jax.jit(recipe)(x)), expected)


@every_recipe
def test_bfloat16_chooses_as_float32_does(device, recipe):
    x = inputs.normal((400, 64), "bfloat16")
    for actual, expected in zip(recipe(x), recipe(x.astype(np.float32)), strict=True):
        tolerance = 0 if actual.dtype == "int32" else 0.01
        np.testing.assert_allclose(np.float32(actual), expected, rtol=tolerance, atol=tolerance)


@every_recipe
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_extreme_values_give_finite_results_and_gradients(device, recipe, dtype):
    x = np.vstack([1e4 * LOGITS, LOGITS - 100, LOGITS + 1e4, 0 * LOGITS]).astype(jnp.dtype(dtype))
    results, pull_back = jax.vjp(lambda x: recipe(x)[0], x)
    assert jnp.isfinite(results).all() and jnp.isfinite(*pull_back(jnp.cos(results))).all()


def ones(*shape):
    return np.ones(shape)


def favouring_the_first(*shape):
    return ones(*shape) * (np.arange(shape[-1]) == 0)


def attend_to_the_first_key(queries, keys, values):
    scores, positions = favouring_the_first(4096, 4), np.full(4096, 3)
    return recipes()["sparse_attention"](scores, positions, queries, keys, values, 2)


def one_busy_expert(x, router, matrices):
    return recipes()["expert_layer"](x, router, matrices, np.float32([9, 8, 0, 0]), 2, 4096)[0]


def noise(*shape):
    return inputs.normal(shape, seed=sum(shape))


# In each, thousands of terms add up in one sum, or two terms nearly cancel.
DELICATE = {
    "route_gemma_4": (
        lambda *it: recipes()["route_gemma_4"](*it)[0],
        [ones(4096, 1) * noise(16), 1 + noise(16) / 4],
    ),
    "expert_layer": (one_busy_expert, [ones(4096, 2), noise(2, 4), 1 + noise(4, 2, 2) / 4]),
    "sparse_attention": (attend_to_the_first_key, [ones(4096, 2), noise(4, 2), 4 * noise(4, 2)]),
    "reconstruct": (
        lambda *it: recipes()["reconstruct"](*it, 1),
        [ones(4096, 2), favouring_the_first(2, 8), ones(8, 2)],
    ),
    "reconstruct_batch": (
        lambda *it: recipes()["reconstruct_batch"](*it, 1),
        [ones(4096, 2), favouring_the_first(2, 8), ones(8, 2)],
    ),
    "reconstruct_batch of many latents": (
        lambda *it: recipes()["reconstruct_batch"](*it, 4096),
        [ones(1, 2), ones(2, 4096), ones(4096, 2)],
    ),
    "quantize": (lambda *it: recipes()["quantize"](*it)[2], [300 * ones(4096, 2), noise(3, 2)]),
    "most_similar": (
        lambda *it: recipes()["most_similar"](*it, 1)[0],
        [ones(4096, 2), np.array([[1.0, 0], [-1, 0]])],
    ),
    "top_log_probabilities": (
        lambda x: recipes()["top_log_probabilities"](x, 1)[0],
        [8 * favouring_the_first(3, 2)],
    ),
    "kept_log_probability": (
        lambda x: recipes()["kept_log_probability"](x, np.zeros(1, int), np.uint8([[192]])),
        [8 * favouring_the_first(1, 2)],
    ),
    "extend_beams": (
        lambda *it: recipes()["extend_beams"](*it)[0],
        [ones(3, 1), 8 * favouring_the_first(3, 1, 2)],
    ),
    "choose_tokens": (lambda x: recipes()["choose_tokens"](x, 2)[0], [noise(9, 4)]),
    "quantile": (lambda x: recipes()["quantile"](x, 0.3), [noise(2, 4096)]),
}


@pytest.mark.parametrize("name", DELICATE)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
@pytest.mark.filterwarnings("ignore:jax_topk uses plain JAX for float64")
def test_values_and_gradients_are_those_of_float32(device, name, dtype):
    recipe, arrays = DELICATE[name]

    @jax.jit
    def run(*arrays):
        result, pull_back = jax.vjp(recipe, *arrays)
        return result, *pull_back(jnp.ones_like(result))

    with jax.enable_x64(dtype == "float64"):
        rounded = [it.astype(jnp.dtype(dtype)) for it in arrays]
        found = run(*rounded)
    for actual, expected in zip(found, run(*map(np.float32, rounded)), strict=True):
        np.testing.assert_allclose(np.float32(actual), expected, atol=0.03 * abs(expected).max())


@pytest.mark.parametrize("name", ["reconstruct", "reconstruct_batch"])
def test_a_latent_that_every_input_picks(device, name):
    x, encoder, decoder = (
        jnp.asarray(it, "bfloat16") for it in (ones(1024, 1), favouring_the_first(1, 8), ones(8, 1))
    )
    gradient = jax.jit(jax.grad(lambda it: recipes()[name](x, encoder, it, 1).sum()))(decoder)
    assert gradient.ravel().tolist() == [1024] + [0] * 7
