"""The recipes for decoding and rollouts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_topk
from benchmarks.pages import recipes
from tests.support import inputs
from tests.support.recipes import LOGITS, best_tokens, compare, largest
from tests.support.reference import assert_trees_close

# A log-probability near -3 rounds by 2e-7, and the loss's gradient magnifies that up to 25 times.
LOG_TOLERANCE = 3e-5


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


def test_vocabulary_parallel_logits(device):
    logits = inputs.normal((3, 50 * jax.device_count(device.platform)))
    compare(best_tokens, lambda x: tuple(lax.top_k(x, 7)), logits)


def filtered(logits, temperature, top_k, top_p):
    """The probabilities of one row, whose logits are distinct."""
    order = np.argsort(-logits)[: top_k or None]
    shares = np.exp(np.float64(logits[order]) / temperature)
    shares *= shares.cumsum() - shares < top_p * shares.sum()
    return np.bincount(order, shares / shares.sum(), len(logits))


def test_speculative_decoding_draws_from_the_target(device):
    """Two kinds of request share a batch, and each has three drafts."""
    target = inputs.normal((4, 12))
    draft, trials = target[:3] + inputs.normal((3, 12), seed=1), 20_000
    requests = [(0.8, 6, 0.9), (1.3, 0, 0.7)]
    columns = (np.array(it)[:, None] for it in zip(*requests, strict=True))
    settings = dict(zip(("temperature", "top_k", "top_p"), columns, strict=True))
    logits = [np.broadcast_to(it, (trials, 2, *it.shape)) for it in (draft, target)]
    drafts = jax_topk.sample(jax.random.key(0), logits[0], **settings)
    results = jax.jit(recipes()["check_drafts"])(jax.random.key(1), drafts, *logits, **settings)
    tokens, counts = map(np.asarray, results)

    np.testing.assert_array_equal(tokens >= 0, np.arange(4) < counts[..., None])
    assert (tokens[..., :3] == drafts)[np.arange(3) < counts[..., None] - 1].all()
    for request, drawn in zip(requests, tokens.swapaxes(0, 1), strict=True):
        p, q = (np.stack([filtered(row, *request) for row in it]) for it in (target, draft))
        assert (q[p[:3] == 0] > 0).any() and (p[:3][q == 0] > 0).any()
        reached = np.cumprod([1, *np.minimum(p[:3], q).sum(-1)])
        expected = trials * reached[:, None] * p
        found = np.stack([np.bincount(it[it >= 0], minlength=12) for it in drawn.T])
        assert (abs(found - expected) <= 4.5 * np.sqrt(expected)).all()


@pytest.mark.parametrize("dtype", inputs.DTYPES)
def test_greedy_speculative_decoding_keeps_the_drafts_that_agree(device, dtype):
    """The target's maximum is tied, and a NaN counts as -inf."""
    target = np.tile(np.array([np.nan, 2, 2, 1], jnp.dtype(dtype)), (4, 3, 1))
    drafts = np.array([[1, 1], [1, 2], [2, 1], [3, 3]])
    draft = np.eye(4, dtype=target.dtype)[drafts]
    tokens, counts = recipes()["check_drafts"](
        jax.random.key(0), drafts, draft, target, temperature=0.0
    )
    assert tokens.tolist() == [[1, 1, 1], [1, 1, -1], [1, -1, -1], [1, -1, -1]]
    assert counts.tolist() == [3, 2, 1, 1]


def test_a_rejection_that_leaves_no_residual_draws_from_the_target(device):
    logits = np.tile(np.float32([0, 1, 9]), (2, 1))
    tokens, _ = recipes()["check_drafts"](
        jax.random.key(0), np.array([0]), logits[:1], logits, top_k=1
    )
    assert tokens.tolist() == [2, -1]
