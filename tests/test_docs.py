"""Runs the Python in the README and the docs, and compares each recipe with plain JAX."""

import re
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType

from tests.support import inputs
from tests.support.reference import assert_trees_close, loss

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LOGITS = inputs.normal((40, 64))


def python_of(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )


@cache
def recipes():
    names = {"__name__": "recipes"}
    exec(python_of(ROOT / "docs" / "recipes.md"), names)
    return names


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_the_code_runs_and_prints_what_it_says(device, page, capsys):
    """A fallback on the GPU would warn, which is an error here."""
    code = python_of(ROOT / page)
    exec(code, {})
    promised = re.findall(r"print\(.*\)  # (.*)", code)
    assert promised and capsys.readouterr().out.splitlines() == promised


def test_no_other_page_has_code_that_is_not_run():
    assert {page.name for page in PAGES if python_of(page)} == {"README.md", "api.md", "recipes.md"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def compare(recipe, reference, *arrays):
    """Both return an array, or values and indices."""

    def evaluate(function):
        def scalar(*arrays):
            return loss(jax.tree.leaves(outputs := function(*arrays))[0]), outputs

        return jax.jit(jax.grad(scalar, range(len(arrays)), has_aux=True))(*arrays)

    assert_trees_close(evaluate(recipe), evaluate(reference))


def test_mixtral_and_qwen(device):
    def reference(logits):
        probabilities, experts = lax.top_k(jax.nn.softmax(logits), 8)
        return probabilities / probabilities.sum(-1, keepdims=True), experts

    compare(lambda x: recipes()["route"](x, 8), reference, LOGITS)


def test_softmax_over_all_experts(device):
    compare(
        lambda x: recipes()["route_unnormalized"](x, 6),
        lambda x: tuple(lax.top_k(jax.nn.softmax(x), 6)),
        LOGITS,
    )


@pytest.mark.parametrize(("groups", "kept"), [(8, 4), (1, 1)])
def test_deepseek_v3(device, groups, kept):
    def reference(logits, bias):
        scores = jax.nn.sigmoid(logits)
        group_scores = jnp.sort((scores + bias).reshape(40, groups, -1))[..., -2:].sum(-1)
        allowed = group_scores >= jnp.sort(group_scores)[:, -kept, None]
        ranking = jnp.where(jnp.repeat(allowed, 64 // groups, axis=-1), scores + bias, -jnp.inf)
        experts = lax.top_k(ranking, 8)[1]
        weights = jnp.take_along_axis(scores, experts, -1)
        return 2.5 * weights / weights.sum(-1, keepdims=True), experts

    def recipe(logits, bias):
        return recipes()["route_grouped"](logits, bias, groups=groups, kept_groups=kept)

    compare(recipe, reference, LOGITS, 0.2 * inputs.normal(64, seed=1))


def test_expert_choice(device):
    compare(
        lambda x: recipes()["choose_tokens"](x, 5),
        lambda x: tuple(array.T for array in lax.top_k(jax.nn.softmax(x).T, 5)),
        LOGITS,
    )


def test_sparse_autoencoder(device):
    def reference(x, encoder, decoder):
        latents = x @ encoder
        active = latents >= lax.top_k(latents, 4)[0][:, -1:]
        return jnp.where(active, jax.nn.relu(latents), 0) @ decoder

    arrays = (
        0.2 * inputs.normal(shape, seed=i) for i, shape in enumerate([(9, 4), (4, 64), (64, 4)])
    )
    compare(lambda *arrays: recipes()["reconstruct"](*arrays, 4), reference, *arrays)


def test_vocabulary_parallel_logits(device):
    devices = jax.devices(device.platform)
    mesh = jax.make_mesh(
        (len(devices),), ("model",), (jax.sharding.AxisType.Auto,), devices=devices
    )
    logits = inputs.normal((3, 50 * len(devices)))
    compare(
        lambda x: recipes()["best_tokens"](mesh, x, 7), lambda x: tuple(lax.top_k(x, 7)), logits
    )


def test_flax_layer(device):
    layer = recipes()["MixtureOfExperts"](4, 16, 2, rngs=nnx.Rngs(0))
    structure, state = nnx.split(layer)

    def reference(state, x):
        layer = nnx.merge(structure, state)
        logits = layer.router(x)
        gates = jax.nn.softmax(logits, where=logits >= jnp.sort(logits)[:, -2, None])
        outputs = jax.nn.gelu(jnp.einsum("td,nde->tne", x, layer.experts[...]))
        return jnp.einsum("tn,tne->te", gates, outputs)

    x = np.float32(0.3) * inputs.normal((9, 4))
    compare(lambda state, x: nnx.merge(structure, state)(x), reference, state, x)


def best_tokens(logits):
    devices = jax.devices(jax.config.jax_default_device.platform)
    mesh = jax.make_mesh((len(devices),), ("model",), (AxisType.Auto,), devices=devices)
    return recipes()["best_tokens"](mesh, logits, 7)


MATRIX = inputs.normal((64, 64), seed=2) / 8
ON_ROWS = {  # Each takes an array of shape (..., 64).
    "route": lambda x: recipes()["route"](x, 8),
    "route_unnormalized": lambda x: recipes()["route_unnormalized"](x, 6),
    "route_grouped": lambda x: recipes()["route_grouped"](x, 7 + MATRIX[0]),
    "choose_tokens": lambda x: recipes()["choose_tokens"](x, 3),
    "reconstruct": lambda x: [recipes()["reconstruct"](x, MATRIX, jnp.array(MATRIX), 4)],
    "best_tokens": best_tokens,
    "MixtureOfExperts": lambda x: [recipes()["MixtureOfExperts"](64, 4, 2, rngs=nnx.Rngs(0))(x)],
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


@pytest.mark.parametrize("logit", [-100.0, -50.0])
def test_scores_that_underflow_flashinfer_3803(device, logit):
    route = partial(recipes()["route_grouped"], bias=12 + jnp.arange(256) / 100, scale=1)
    weights, pull_back, experts = jax.vjp(route, jnp.full((1, 256), logit), has_aux=True)
    assert (experts.tolist(), weights.tolist()) == ([list(range(255, 247, -1))], [[1 / 8] * 8])
    assert jnp.isfinite(*pull_back(jnp.arange(8.0)[None])).all()


def test_groups_of_one_expert_vllm_29439(device):
    experts = recipes()["route_grouped"](LOGITS[:, :8], jnp.zeros(8), k=2)[1]
    np.testing.assert_array_equal(experts, lax.top_k(LOGITS[:, :8], 2)[1])
