"""The contract of `threshold` and `sample`, in plain JAX and on the kernels."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import stats

import jax_topk
from jax_topk._reference import oracle
from jax_topk._reference.oracle import sampler as sampler_oracle
from jax_topk._reference.plain.sampler import Settings
from tests.conftest import GPU
from tests.support import inputs, reference, samplers

KEY = jax.random.PRNGKey(0)


def kept(x, implementation, **settings):
    x = np.asarray(x, np.float32)
    cut = jax_topk.threshold(x, **settings, implementation=implementation)
    return [np.flatnonzero(row).tolist() for row in np.atleast_2d(x >= cut[..., None])]


@pytest.mark.parametrize(
    ("x", "settings", "expected"),
    [
        (np.log([0.45, 0.3, 0.15, 0.1]), {"top_p": 0.5}, [0, 1]),
        (np.log([0.4, 0.35, 0.25]), {"top_k": 1, "top_p": 0.5}, [0]),
        (np.log([0.4, 0.3, 0.2, 0.1]), {"top_k": 2, "top_p": 0.55}, [0]),  # It renormalizes.
        (np.log([0.4, 0.3, 0.2, 0.1]), {"top_p": 0.55, "min_p": 0.6}, [0, 1]),  # This comes last.
        ([-1, -2, -9], {"min_p": 0.1}, [0, 1]),  # sglang-jax 1563
        ([-1, -2, -9], {"min_p": 0.1, "temperature": 0.25}, [0]),
        ([1, 3, 1, 0, 1], {"top_k": 2}, [0, 1, 2, 4]),
        ([1, 3, 1, 0, 1], {"top_p": 0.7}, [0, 1, 2, 4]),
        ([1, 3, 3], {"top_p": 0.0}, [1, 2]),
        ([1, 3, 2], {"min_p": 7}, [1]),
        ([1, 3, 2], {"temperature": -1}, [1]),
        ([1, -np.inf, 2], {"top_k": 2**40}, [0, 1, 2]),
        ([1, np.nan, 2, 0], {"top_k": 2}, [0, 2]),
        ([0.0, -0.0, 1.0, -1.0], {"top_k": 2}, [0, 1, 2]),
        ([3e38, -3e38, 0, -np.inf], {"temperature": np.inf, "top_p": 0.7}, [0, 1, 2]),
        ([3e38, -3e38, 0], {"temperature": 3e38, "min_p": 0.13}, [0, 1, 2]),  # Just under e**-2.
        ([3e38, -3e38, 0], {"temperature": 3e38, "min_p": 0.14}, [0, 2]),
    ],
)
def test_what_is_kept(implementation, x, settings, expected):
    assert kept(x, implementation, **settings) == [expected]


@pytest.mark.parametrize("n", [4, 20011])
@pytest.mark.parametrize("dtype", inputs.DTYPES)
def test_a_min_p_from_one_keeps_only_the_maximum_however_close_the_rest(implementation, dtype, n):
    """The gaps are denormal, or become so at a high temperature."""
    x = np.zeros((4, n), jnp.dtype(dtype))
    oracle.bits(x)[:2, :3], x[2:, :3] = (1, 3, 2), (1e-7, 3e-7, 2e-7)
    given = Settings(np.float32([1, 1, 3e38, np.inf]), min_p=np.float32([2, 1, 1, 2]))
    cuts, tokens = samplers.check(x, given, implementation)
    assert cuts.tolist() == x[:, 1].tolist() and tokens.tolist() == [1] * 4


@pytest.mark.parametrize(("dtype", "bits"), [("float16", 0x7C01), ("bfloat16", 0x7F81)])
def test_signalling_nans_count_as_minus_infinity(implementation, dtype, bits):
    x = np.full((2, 3), bits, np.uint16).view(jnp.dtype(dtype))
    x[0, 1] = -5
    cuts, tokens = samplers.check(x, Settings(np.float32([0, 1])), implementation)
    assert cuts.tolist() == [-5, -np.inf] and tokens[0] == 1


@pytest.mark.parametrize("n", [4, 20011])
def test_the_log_probability_is_among_the_kept_vllm_49577(implementation, n):
    shares, logits = np.float32([0.5, 0.3, 0.15, 0.05]), np.full((40, n), -np.inf, np.float32)
    logits[:, :4] = np.log(shares)
    sample = partial(jax_topk.sample, KEY, top_p=0.9, implementation=implementation)
    tokens, logprobs = sample(logits, logprobs=True)
    assert tokens.tolist() == sample(logits).tolist() and set(tokens.tolist()) == {0, 1, 2}
    np.testing.assert_allclose(logprobs, np.log(shares[tokens] / 0.95), atol=1e-5)
    assert reference.launches(partial(sample, logprobs=True), logits) == 1
    assert not jax.grad(lambda x: sample(x, logprobs=True)[1].sum())(logits).any()


@pytest.mark.parametrize("n", [301, 40001])
def test_a_static_temperature_of_zero_gives_what_a_traced_one_does(implementation, n):
    x, options = inputs.rows(16, n, "bfloat16"), {"top_k": 5, "implementation": implementation}

    def greedy(x, temperature):
        drawn = jax_topk.sample(KEY, x, temperature=temperature, logprobs=True, **options)
        return jax_topk.threshold(x, temperature=temperature, **options).astype("float32"), *drawn

    np.testing.assert_array_equal(greedy(x, 0), jax.jit(greedy)(x, 0.0))


def test_a_k_for_each_row_vllm_14301(implementation):
    found = kept([np.arange(128)] * 3, implementation, top_k=np.array([-1, 2, 10**7]))
    assert found == [[*range(128)], [126, 127], [*range(128)]]


@pytest.mark.parametrize("temperature", [0.0, 1e-40, 1e-20])
def test_temperature_zero_is_greedy_gemma_562(implementation, temperature):
    logits = np.full((2, 3, 60), -9, np.float32)
    logits[..., [7, 8, 9]] = 2, 1, 0
    tokens = jax_topk.sample(KEY, logits, temperature=temperature, implementation=implementation)
    assert tokens.tolist() == [[7] * 3] * 2


@pytest.mark.parametrize("dtype", inputs.DTYPES)
@pytest.mark.parametrize(("rows", "n"), [(48, 1), (48, 7), (64, 1000), (32, 20011)])
def test_every_kind_of_row_with_any_settings(implementation, dtype, rows, n):
    samplers.check(inputs.rows(rows, n, dtype), samplers.settings(rows, n), implementation)


@pytest.mark.parametrize("spread", [0.01, 3, 30])
def test_mass_is_right_over_a_whole_vocabulary(implementation, spread):
    x = spread * inputs.normal((4, 151936)) - np.float32([[0], [100], [0], [0]])
    samplers.check(x, Settings(top_p=np.float32([0.5, 0.9, 0.99, 0.99999])), implementation)


def peak_over_a_tail(n, dtype="float32"):
    """Each logit of the tail has 6.6e-12 of the peak's probability. Also the tail's total."""
    return jnp.full(n, -25.75, dtype).at[0].set(0), (n - 1) * np.exp(-25.75)


@pytest.mark.parametrize(
    ("implementation", "n"),
    [
        ("cpu", 2**24),
        ("emulator", 2**24),
        *(pytest.param("gpu", n, marks=pytest.mark.gpu) for n in (2**24, 2**26, 2**30, 2**31 - 1)),
    ],
    indirect=["implementation"],
)
def test_a_long_tail_counts_in_the_log_probability(implementation, n):
    """The exact value is -1.1e-4 for 2**24 logits, so its own size bounds the error too."""
    x, tail = peak_over_a_tail(n, "float32" if n <= 2**26 else "bfloat16")
    token, logprob = jax_topk.sample(KEY, x, logprobs=True, implementation=implementation)
    exact = float(x[token]) - np.log1p(tail)
    assert abs(float(logprob) - exact) < min(1e-4, abs(exact) / 20)


@pytest.mark.parametrize(
    ("kernels", "rows", "n"),
    [
        ("emulator", 1, 2**24),
        *(
            pytest.param("gpu", *shape, marks=pytest.mark.gpu)
            for shape in ((1, 2**24), (150, 2**24), (1, 2**26), (1, 2**30))
        ),
    ],
    indirect=["kernels"],
)
def test_a_long_tail_counts_in_the_mass_of_top_p(kernels, rows, n):
    x, tail = peak_over_a_tail(n, "bfloat16")
    cut = partial(jax_topk.threshold, jnp.tile(x, (rows, 1)), implementation="cuda")
    assert cut(top_p=1 / (1 + tail) + 1e-5).tolist() == [-25.75] * rows
    assert cut(top_p=1 / (1 + tail) - 1e-5).tolist() == [0] * rows


def fits(counts, probabilities):
    """Pearson's test at one in 10**4, with the rare tokens pooled."""
    expected = probabilities * counts.sum()
    assert not counts[expected == 0].any()
    bins = np.where(expected >= 10, 1 + np.arange(len(counts)), 0)
    observed, expected = (np.bincount(bins, it) for it in (counts, expected))
    return stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 1e-4


@pytest.mark.parametrize(
    ("n", "settings"),
    [
        (37, Settings(1.0)),
        (300, Settings(0.8, 12, 0.95)),
        (300, Settings(1.3, None, 0.9, 0.01)),
        (20011, Settings(1.0, 40)),
        (20011, Settings(0.7, None, 0.9)),
    ],
    ids=str,
)
@pytest.mark.parametrize("implementation", ["cpu", GPU], indirect=True)
def test_draws_follow_the_kept_probabilities(implementation, n, settings):
    """The same draws must not pass for a slightly different temperature."""
    on_gpu = implementation == "cuda"
    n = n if on_gpu else min(n // 4, 150)  # Plain JAX sorts every row, whatever its length.
    draws, error = (2**18, 1.03) if on_gpu else (2**15, 1.07)
    x, batch = 3 * inputs.normal(n), min(draws, 2**12)
    options = {name: it for name, it in settings._asdict().items() if it is not None}
    sample = partial(jax_topk.sample, **options, implementation=implementation)
    run = jax.jit(lambda key, x: sample(key, jnp.tile(x, (batch, 1))))
    tokens = np.concatenate([run(key, x) for key in samplers.keys(draws // batch)])
    counts, right = np.bincount(tokens, minlength=n), sampler_oracle.probabilities(x, settings)
    assert fits(counts, right)
    wrong = right ** (1 / error)
    assert not fits(counts, wrong / wrong.sum())


def test_a_row_with_its_own_key_ignores_the_batch(implementation):
    x, given = 3 * inputs.normal((12, 20011)), samplers.settings(12, 20011)
    arguments = samplers.keys(12), x, given
    whole = samplers.both(*arguments, implementation)
    for part in (slice(0, 1), slice(3, 12), slice(None, None, -1)):
        found = samplers.both(*jax.tree.map(lambda it, at=part: it[at], arguments), implementation)
        np.testing.assert_array_equal(found, [it[part] for it in whole])


@pytest.mark.versions
@pytest.mark.parametrize("kind", ["rbg", "unsafe_rbg"])
def test_each_row_draws_from_its_own_rbg_key(implementation, kind):
    """The keys differ in one word each, and the last is a copy of the first."""
    words = np.eye(6, 4, -1, np.uint32) + np.uint32(7)
    keys, x = jax.random.wrap_key_data(words, impl=kind), np.zeros((6, 4000), np.float32)
    sample = partial(jax_topk.sample, implementation=implementation)
    alone = [int(sample(key, x[0])) for key in keys]
    assert sample(keys, x).tolist() == jax.vmap(sample)(keys, x).tolist() == alone
    assert len(set(alone)) == 5 and alone[0] == alone[5]


def test_rows_that_share_a_key_draw_apart(implementation):
    tokens = jax_topk.sample(KEY, np.zeros((3, 11, 999), np.float32), implementation=implementation)
    assert len(set(tokens.ravel().tolist())) > 28


def test_inside_a_decoding_loop_with_sliced_logits(implementation):
    logits, p = 3 * inputs.normal((4, 3, 1001)), np.float32([0.3, 0.9])

    def step(key, logits):
        key, mine = jax.random.split(key)
        return key, jax_topk.sample(mine, logits[1:], top_p=p, implementation=implementation)

    key, expected = KEY, []
    for row in logits:
        key, tokens = step(key, row)
        expected.append(tokens)
    np.testing.assert_array_equal(jax.jit(partial(jax.lax.scan, step))(KEY, logits)[1], expected)


def test_vmap_is_one_launch_with_the_same_tokens(implementation):
    x, keys, k = inputs.normal((5, 300)), samplers.keys(5), np.arange(5, dtype=np.int32)

    def sample(key, x, k):
        return jax_topk.sample(key, x, top_k=k, implementation=implementation)

    np.testing.assert_array_equal(jax.vmap(sample)(keys, x, k), sample(keys, x, k))
    assert reference.launches(jax.vmap(sample), keys, x, k) == 1
    assert not {"sort", "exponential"} & reference.cuda_operations(sample, keys, x, k)


def test_the_cut_has_no_gradient(implementation):
    def kept_sum(x, p):
        cut = jax_topk.threshold(x, top_k=2, top_p=p, implementation=implementation)
        return jnp.where(x >= cut, x, 0).sum() + cut

    dx, dp = jax.grad(kept_sum, (0, 1))(jnp.array([1.0, 3.0, 2.0]), 0.99)
    assert (dx.tolist(), dp) == ([0, 1, 1], 0)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_narrow_floats(implementation, dtype):
    x = inputs.normal((16, 300), dtype)
    samplers.check(x, samplers.settings(16, 300), implementation)


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64"])
def test_any_integers_for_k(dtype):
    with jax.enable_x64():
        k = jnp.array([2, jnp.iinfo(dtype).max, 0], dtype)
        cuts = jax_topk.threshold(jnp.tile(jnp.arange(4.0, dtype="float32"), (3, 1)), top_k=k)
    assert cuts.tolist() == [2, 0, 0]


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_float64_ranks_in_its_own_precision(device):
    with jax.enable_x64():
        x = jnp.array([1, 1 + 1e-12, 0], "float64")
        assert jax_topk.threshold(x, top_k=1) == x[1]
        assert jax_topk.sample(KEY, x, temperature=0) == 1


def test_an_empty_batch(implementation):
    x = np.zeros((0, 5), np.float32)
    assert jax_topk.sample(KEY, x, top_p=0.5, implementation=implementation).shape == (0,)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("d"), P("d", "m")], ids=str)
@pytest.mark.parametrize("one_key", [True, False])
@pytest.mark.parametrize("implementation", ["cpu", "emulator"], indirect=True)
def test_sharded_rows_stay_local(under, implementation, axis_type, spec, one_key):
    mesh = jax.make_mesh((2, 2), ("d", "m"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])
    x, given = inputs.normal((8, 64)), samplers.settings(8, 64)
    keys = jax.random.key(1) if one_key else samplers.keys(8)
    expected = samplers.both(keys, x, given, implementation)
    with under(mesh):
        arguments = keys, jax.device_put(x, NamedSharding(mesh, spec)), given, implementation
        np.testing.assert_array_equal(samplers.both(*arguments), expected)
        text = samplers.both.lower(*arguments).compile().as_text()
    assert spec != P("d") or not reference.COLLECTIVE.search(text)


@pytest.mark.versions
def test_an_export_serves_any_batch(device):
    def sample(key, x, p):
        return jax_topk.sample(key, x, top_k=40, top_p=p)

    (rows,) = jax.export.symbolic_shape("rows")
    types = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((rows, 20011), (rows,))]
    export = jax.export.export(
        jax.jit(sample), platforms=("cpu", "cuda"), disabled_checks=jax_topk.EXPORT_CHECKS
    )
    stored = jax.export.deserialize(export(KEY, *types).serialize())
    assert "jax_topk_launch" in stored.mlir_module()
    for count in (1, 300 if device.platform == "gpu" else 3):
        arguments = np.asarray(KEY), inputs.normal((count, 20011)), np.full(count, 0.9, np.float32)
        np.testing.assert_array_equal(stored.call(*arguments), sample(*arguments))


X = np.zeros((3, 5), np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"logits": X.astype(int)}, TypeError, "logits must be floating-point"),
        ({"logits": X[:, :0]}, ValueError, "last axis of logits"),
        ({"top_k": 2.0}, TypeError, "top_k must be an integer"),
        ({"top_k": True}, TypeError, "top_k must be an integer"),
        ({"top_p": "0.9"}, TypeError, "top_p must be a real number"),
        ({"min_p": X[:, 0] > 0}, TypeError, "min_p must be a real number"),
        ({"temperature": 10**400}, ValueError, "temperature must fit in a float"),
        ({"top_p": 10**400}, ValueError, "top_p must fit in a float"),
        ({"min_p": -(10**400)}, ValueError, "min_p must fit in a float"),
        ({"temperature": None}, TypeError, "temperature must be a real number"),
        ({"temperature": X[:, :1]}, ValueError, r"temperature must broadcast to \(3,\)"),
        ({"top_k": np.ones(5, int)}, ValueError, r"top_k must broadcast to \(3,\)"),
        ({"key": 0}, TypeError, "key must come from jax.random"),
        ({"key": np.zeros(3, np.uint32)}, TypeError, r"key has shape \(3,\)"),
        ({"key": np.zeros((1, 2), np.uint32)}, ValueError, r"one for each row in shape \(3,\)"),
        ({"logprobs": 5}, TypeError, "logprobs must be a static True or False"),
        ({"axis_name": "model"}, ValueError, "axis_name"),
        ({"implementation": "gpu"}, ValueError, "implementation must be one of"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        jax_topk.sample(**{"key": KEY, "logits": X, **arguments})


@pytest.mark.versions
@pytest.mark.parametrize("dtype", [*inputs.DTYPES, "float64"])
def test_64_bit_mode(dtype):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        x = jnp.array([[1, 9, 2]], dtype)
        tokens = jax_topk.sample(KEY, x, temperature=0.7, top_k=2, top_p=0.9, min_p=0.1)
        assert tokens.tolist() == [1]
