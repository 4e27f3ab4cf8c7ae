"""Compares each recipe in docs/recipes.md with plain JAX."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

from benchmarks.grid import MODELS
from benchmarks.pages import ROOT, recipes
from tests.support import inputs
from tests.support.reference import assert_trees_close, loss

LOGITS = inputs.normal((40, 64))
# A log-probability near -3 rounds by 2e-7, and the loss's gradient magnifies that up to 25 times.
LOG_TOLERANCE = 3e-5


@pytest.fixture(autouse=True)
def full_precision(default_promotion):
    with jax.default_matmul_precision("highest"):
        yield


def compare(recipe, reference, *arrays, **tolerance):
    """Both return an array, or values and indices."""

    def evaluate(function):
        def scalar(*arrays):
            return loss(jax.tree.leaves(outputs := function(*arrays))[0]), outputs

        return jax.jit(jax.grad(scalar, range(len(arrays)), has_aux=True))(*arrays)

    assert_trees_close(evaluate(recipe), evaluate(reference), **tolerance)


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


def test_cosine_similarity(device):
    def reference(queries, vectors):
        lengths = [jnp.linalg.norm(it, axis=-1) for it in (queries, vectors)]
        return lax.top_k(queries @ vectors.T / jnp.outer(*lengths), 5)

    recipe, vectors = recipes()["most_similar"], inputs.normal((300, 64), seed=1)
    compare(lambda *it: list(recipe(*it, 5)), lambda *it: list(reference(*it)), LOGITS, vectors)
    assert [it.tolist() for it in recipe(0 * LOGITS[0], vectors, 2)] == [[0, 0], [0, 1]]


def test_a_vector_quantizer(device):
    def reference(x, codebook):
        codes = jnp.square(x[:, None] - codebook).sum(-1).argmin(-1)
        chosen, fixed = codebook[codes], lax.stop_gradient
        losses = [jnp.square(it).sum(-1).mean() for it in (fixed(x) - chosen, x - fixed(chosen))]
        return x + fixed(chosen - x), codes, losses[0] + losses[1] / 4

    arrays = LOGITS[:, :12] / 4, inputs.normal((30, 12), seed=1) / 4
    compare(recipes()["quantize"], reference, *arrays, atol=1e-4)
    gradients = (
        jax.grad(lambda *it, f=f: f(*it)[2], (0, 1)) for f in (recipes()["quantize"], reference)
    )
    assert_trees_close(*(it(*arrays) for it in gradients))


def test_a_point_clouds_graph_leaves_out_each_point_but_not_its_copies(device):
    def reference(cloud):
        squares = jnp.square(cloud[:, None] - cloud).sum(-1)
        best, indices = lax.top_k(jnp.where(jnp.eye(len(cloud)) > 0, -jnp.inf, -squares), 4)
        return -best, indices

    clouds = inputs.normal((2, 50, 3)) / 4
    clouds[:, 10:17], clouds[:, 30] = clouds[:, 9:10], clouds[:, 2]
    graph = jax.vmap(recipes()["neighbours"], (0, None))
    compare(lambda it: graph(it, 4), jax.vmap(reference), clouds)


def test_the_graphs_of_ragged_clouds(device):
    clouds, sizes = inputs.normal((3, 20, 3)), np.array([20, 9, 3])
    real = np.arange(20) < sizes[:, None]
    graphs = jax.vmap(recipes()["neighbours"], (0, None, 0))(clouds * real[..., None], 4, real)
    for cloud, size, distances, indices in zip(clouds, sizes, *graphs, strict=True):
        squares = np.square(cloud[:size, None] - cloud[:size]).sum(-1)
        order, kept = np.argsort(squares)[:, 1:5], min(4, size - 1)
        np.testing.assert_array_equal(indices[:size, :kept], order)
        assert_trees_close(distances[:size, :kept], np.take_along_axis(squares, order, -1))
        assert (indices[:size, kept:] == -1).all() and np.isposinf(distances[:size, kept:]).all()


def test_a_teachers_top_logits(device):
    def reference(hidden, head):
        logits, tokens = lax.top_k(hidden @ head.T, 5)
        return jax.nn.softmax(logits / 2), tokens

    arrays = LOGITS.reshape(4, 10, 64) / 4, inputs.normal((300, 64), seed=1)
    compare(lambda *it: recipes()["teacher_targets"](*it, 5, 2.0), reference, *arrays)


@pytest.mark.parametrize("dtype", inputs.DTYPES)
def test_a_step_of_k_means(device, dtype):
    """One centre gets no point, and each of the others gets more than 16-bit sums could count."""
    points = (inputs.normal((2, 3000, 2)) + 40).astype(jnp.dtype(dtype))
    centres = np.array([[39, 40], [41, 40.5], [0, 0]], jnp.dtype(dtype))
    flat = np.float64(points).reshape(-1, 2)
    squares = np.square(flat[:, None] - np.float64(centres)).sum(-1)
    means = [flat[squares.argmin(-1) == i].mean(0) for i in (0, 1)]
    moved, inertia = recipes()["k_means_step"](points, centres)
    assert moved.dtype == dtype and inertia == pytest.approx(squares.min(-1).mean(), 1e-5)
    rtol = max(float(jnp.finfo(dtype).eps), 1e-5)
    np.testing.assert_allclose(np.float64(moved), [*means, [0, 0]], rtol)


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


@pytest.mark.parametrize(
    "positions", [np.arange(24), np.array([[0], [3], [19]])], ids=["prefill", "decode"]
)
def test_sparse_attention(device, positions):
    scores = inputs.normal((3, positions.shape[-1], 24))

    def reference(queries, keys, values):
        causal = jnp.where(jnp.arange(24) <= positions[..., None], scores, -jnp.inf)
        allowed = (causal >= jnp.sort(causal)[..., -6, None]) & (causal > -jnp.inf)
        return jax.nn.softmax(queries @ keys.mT / 2, where=allowed) @ values

    arrays = (
        0.5 * inputs.normal((3, count, 4), seed=i)
        for i, count in enumerate([scores.shape[1], 24, 24])
    )
    compare(
        lambda *arrays: recipes()["sparse_attention"](scores, positions, *arrays, 6),
        reference,
        *arrays,
    )


def test_batch_top_k(device):
    def reference(x, encoder, decoder):
        latents = x @ encoder
        return (
            jnp.where(latents >= jnp.sort(latents.ravel())[-4 * 9 * 10], jax.nn.relu(latents), 0)
            @ decoder
        )

    shapes = [(10, 9, 4), (4, 64), (64, 4)]
    arrays = (0.2 * inputs.normal(shape, seed=i) for i, shape in enumerate(shapes))
    compare(lambda *arrays: recipes()["reconstruct_batch"](*arrays, 4), reference, *arrays)


def largest(x, k):
    return jnp.argsort(jnp.argsort(-x, stable=True)) < k


@pytest.mark.parametrize(("step", "kept"), [(0, 2560), (5, 768), (10, 512), (99, 512)])
def test_pruning_on_a_schedule(device, step, kept):
    compare(
        lambda x: jax.jit(recipes()["prune"])(x, step, 10, 0.8),
        lambda x: x * largest(abs(x).ravel(), kept).reshape(x.shape),
        LOGITS.round(1),
    )


def test_two_of_four(device):
    compare(
        recipes()["two_of_four"],
        lambda x: x * largest(abs(x).reshape(-1, 4), 2).reshape(x.shape),
        LOGITS.round(),
    )


def test_the_causal_mask(device):
    scores, causal = LOGITS.reshape(10, 16, 16).round(), np.tri(16, dtype=bool)
    expected = causal & largest(jnp.where(causal, scores + 0.5, -jnp.inf), 5)
    np.testing.assert_array_equal(recipes()["causal_mask"](scores + 0.5, 5), expected)


def test_the_top_k_activation(device):
    compare(lambda x: recipes()["top_k_activation"](x, 7), lambda x: x * largest(x, 7), LOGITS)


def test_the_median_of_four_numbers_and_of_a_row_with_nans(device):
    quantile, nans = recipes()["quantile"], jnp.array([jnp.nan, -jnp.nan, 1, 2, 3])
    median, gradient = jax.value_and_grad(quantile)(jnp.array([1.0, 2, 3, 10]))
    assert (median, gradient.tolist()) == (2.5, [0, 0.5, 0.5, 0])
    assert jnp.isnan(quantile(nans)) and quantile(nans, ignore_nans=True) == 2
    assert quantile(jnp.array([-jnp.inf, 1, jnp.inf])) == 1


@pytest.mark.parametrize("ignore_nans", [False, True])
@pytest.mark.parametrize(("axis", "dtype"), [(0, "float32"), (1, "bfloat16"), (-1, "float16")])
def test_quantiles(device, axis, dtype, ignore_nans):
    """The rows have ties, a few NaNs of either sign, or only NaNs."""
    x = 0.5 + 3 * inputs.normal((12, 9, 20)).round()
    x[1, 2, :], x[3, :, 4], x[:, 5, 6], x[7, 7, 7] = np.nan, np.nan, np.nan, -np.nan
    x = x.astype(jnp.dtype(dtype))

    def with_gradient(function):
        def run(x, q):
            found, pull_back = jax.vjp(lambda x: function(x, q, axis=axis), x)
            return found, jnp.nan_to_num(*pull_back(jnp.where(jnp.isnan(found), 0, 1 + 0 * found)))

        return jax.jit(run)

    ours = with_gradient(partial(recipes()["quantile"], ignore_nans=ignore_nans))
    theirs = with_gradient(jnp.nanquantile if ignore_nans else jnp.quantile)
    for q in (0.0, 0.3, 0.5, 0.99, 1.0):
        for found, expected in zip(ours(x, q), theirs(np.float32(x), q), strict=True):
            assert found.dtype == dtype
            rtol = float(jnp.finfo(dtype).eps)
            np.testing.assert_allclose(np.float32(found), expected, rtol=rtol, atol=1e-5)


def test_top_log_probabilities(device):
    compare(
        lambda x: recipes()["top_log_probabilities"](x, 5),
        lambda x: tuple(lax.top_k(jax.nn.log_softmax(x), 5)),
        LOGITS,
        atol=LOG_TOLERANCE,
    )


def among(kept, logits, tokens):
    """At a temperature of 0.7."""
    logs = jax.nn.log_softmax(jnp.where(kept, logits / 0.7, -1e9))
    return jnp.take_along_axis(logs, tokens[..., None], -1)[..., 0]


def test_a_servers_step(device):
    logits, settings = LOGITS.reshape(4, 10, 64), {"temperature": 0.7, "top_k": 9}
    tokens, filtered, raw, best = recipes()["serve"](jax.random.key(0), logits, 3, **settings)
    logs = jax.nn.log_softmax(logits)
    assert_trees_close(best, tuple(lax.top_k(logs, 3)))
    assert_trees_close(raw, jnp.take_along_axis(logs, tokens[..., None], -1)[..., 0])
    assert_trees_close(filtered, among(largest(logits, 9), logits, tokens), atol=1e-4)


@pytest.mark.parametrize("dtype", inputs.DTYPES)
def test_with_the_rollouts_logits_the_trainer_agrees_with_it(device, dtype):
    logits = LOGITS.reshape(4, 10, 64)[..., :61].astype(jnp.dtype(dtype))
    logits[..., 5], logits[..., 6] = -np.inf, np.nan
    temperature = np.float32([[0], [0.7], [1], [3]])
    settings = {"temperature": temperature, "top_k": 20, "top_p": 0.9}
    tokens, logprobs, kept = recipes()["roll_out"](jax.random.key(0), logits, **settings)
    trained, pull_back = jax.vjp(
        lambda x: recipes()["kept_log_probability"](x, tokens, kept, temperature), logits
    )
    assert_trees_close(trained, logprobs, atol=1e-4)
    assert jnp.isfinite(*pull_back(jnp.ones_like(trained))).all()


def test_the_trainer_keeps_the_rollouts_tokens_vllm_49577(device):
    tokens, _, kept = recipes()["roll_out"](jax.random.key(0), LOGITS, temperature=0.7, top_k=9)
    moved = LOGITS + inputs.normal(LOGITS.shape, seed=1) / 2
    assert (largest(moved, 9) != largest(LOGITS, 9)).any(axis=-1).mean() > 0.9
    compare(
        lambda x: recipes()["kept_log_probability"](x, tokens, kept, np.full(40, 0.7))[:, None],
        lambda x: among(largest(LOGITS, 9), x, tokens)[:, None],
        moved,
        atol=LOG_TOLERANCE,
    )


def test_beam_search(device):
    def reference(scores, logits):
        totals = scores[..., None] + jax.nn.log_softmax(logits)
        best, places = lax.top_k(totals.reshape(10, -1), 4)
        return best, *jnp.divmod(places, 64)

    arrays = inputs.normal((10, 4), seed=1) / 8, LOGITS.reshape(10, 4, 64)
    compare(recipes()["extend_beams"], reference, *arrays, atol=LOG_TOLERANCE)


def test_sampling_from_exactly_k(device):
    logits = np.tile(np.float32([0, 2, 1, 1, 1]), (4, 1000, 1))
    tokens = recipes()["sample_from_exactly"](jax.random.key(0), logits, 2, temperature=0.5)
    assert set(np.unique(tokens)) == {1, 2}
    assert np.mean(tokens == 1) == pytest.approx(1 / (1 + np.exp(-2)), abs=0.02)


def drawn(name, probabilities, *settings):
    """How often each token is drawn."""
    logits = np.tile(np.log(np.float32(probabilities)), (4, 2000, 1))
    tokens = recipes()[name](jax.random.key(0), logits, *settings)
    return np.bincount(np.ravel(tokens), minlength=len(probabilities)) / tokens.size


def test_min_p_first_tpu_inference_3213(device):
    probabilities = [0.5, 0.3, 0.12, 0.08]
    assert drawn("sample_with_min_p_first", probabilities, 1, 0, 0.6, 0.5).tolist() == [1, 0, 0, 0]
    shares = drawn("sample_with_min_p_first", probabilities, 0.5, 0, 0.9, 0.3)
    np.testing.assert_allclose(shares, [25 / 34, 9 / 34, 0, 0], rtol=0.06)


def test_temperature_last(device):
    """Applied first, this temperature would leave top-p one token."""
    shares = drawn("sample_with_temperature_last", [0.5, 0.3, 0.12, 0.08], 0.5, 0, 0.6)
    np.testing.assert_allclose(shares, [25 / 34, 9 / 34, 0, 0], rtol=0.06)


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


def best_tokens(logits):
    devices = jax.devices(jax.config.jax_default_device.platform)
    mesh = jax.make_mesh((len(devices),), ("model",), (AxisType.Auto,), devices=devices)
    return recipes()["best_tokens"](mesh, logits, 7)


def test_vocabulary_parallel_logits(device):
    logits = inputs.normal((3, 50 * jax.device_count(device.platform)))
    compare(best_tokens, lambda x: tuple(lax.top_k(x, 7)), logits)


def import_nnx():
    """A new jax can break Flax's import until Flax follows, so CI also tests on the oldest."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def flax_layer(*sizes):
    rngs = import_nnx().Rngs(0)
    return recipes(with_flax=True)["MixtureOfExperts"](*sizes, rngs=rngs)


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
