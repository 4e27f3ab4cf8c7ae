"""`jax_topk.route`: its results, its transformations and its errors."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_topk
from benchmarks.grid import MODELS
from tests.support import inputs, reference, routers
from tests.support.reference import (
    COLLECTIVE,
    assert_trees_close,
    both_ways,
    launches,
    loss,
    mesh_of,
)
from tests.support.transformations import FORWARD, REVERSE, SAVE_WINNERS, marks

every_score = pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])


@pytest.fixture
def route(implementation):
    return partial(jax_topk.route, implementation=implementation)


def model(name):
    n, options = MODELS[name]
    bias = 7 + 0.1 * inputs.normal(n, seed=1) if "bias" in options else None
    return n, bias, {key: value for key, value in options.items() if key != "bias"}


@pytest.mark.parametrize("name", MODELS)
def test_real_models_with_leading_axes(implementation, name):
    n, bias, options = model(name)
    logits = inputs.normal((3, 50, n), inputs.DTYPES[list(MODELS).index(name) % 3])
    assert routers.check(logits, bias, implementation, **options)[1] < 0.02


@every_score
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(
    ("n", "k", "groups", "kept_groups"),
    [(1, 1, 1, 1), (45, 7, 5, 2), (8, 2, 8, 4), (64, 33, 1, 1), (1040, 4, 40, 9)],
)
def test_every_setting_within_the_fused_limits_and_past_them(
    implementation, score, normalize, n, k, groups, kept_groups
):
    logits, bias = 3 * inputs.normal((100, n)), 0.1 * inputs.normal(n, seed=1)
    options = {"k": k, "score": score, "groups": groups, "kept_groups": kept_groups}
    options |= {"normalize": normalize, "scale": -2.0}
    assert routers.check(logits, bias, implementation, **options)[1] < 0.05


@every_score
@pytest.mark.parametrize("normalize", [True, False])
def test_extreme_logits(implementation, score, normalize):
    x = inputs.normal((8, 40))
    logits = np.vstack(
        [x + shift for shift in (-1e4, -200, -100, -17, -9, 20, 1e4)] + [30 * x, 1e30 * x]
    )
    routers.check(logits, None, implementation, k=5, score=score, normalize=normalize)


@pytest.mark.parametrize("name", ["DeepSeek-V3", "DeepSeek-V2", "OLMoE", "DeepSeek-V4"])
def test_a_token_gets_the_same_bits_in_any_batch(kernels, name):
    n, bias, options = model(name)
    logits, cotangent = inputs.normal((9001, n), "bfloat16"), inputs.normal((9001, options["k"]))
    many, few = (
        routers.both_ways(logits[:rows], bias, cotangent[:rows], implementation="cuda", **options)
        for rows in (9001, 70)
    )
    for of_many, of_few in zip(many, few, strict=True):
        assert np.asarray(of_many)[:70].tobytes() == np.asarray(of_few).tobytes()


def logit(probabilities):
    return np.log(np.float32(probabilities) / (1 - np.float32(probabilities)))


def test_a_negative_bias_flashinfer_2168(route):
    weights, experts = route(jnp.zeros(160), 8, score="sigmoid", bias=jnp.arange(160) / 100 - 3)
    assert experts.tolist() == list(range(159, 151, -1))
    np.testing.assert_allclose(weights, 1 / 8, atol=1e-7)


@pytest.mark.parametrize("value", [-100.0, -50.0, -np.inf])
def test_scores_that_underflow_flashinfer_3803(implementation, value):
    options = {
        "k": 8,
        "score": "sigmoid",
        "groups": 8,
        "kept_groups": 4,
        "implementation": implementation,
    }
    weights, experts, gradient = routers.both_ways(
        jnp.full(256, value), 12 + jnp.arange(256) / 100, jnp.arange(8.0), **options
    )
    assert experts.tolist() == list(range(255, 247, -1)) and jnp.isfinite(gradient).all()
    np.testing.assert_allclose(weights, 1 / 8, atol=1e-7)


def test_the_bias_stays_out_of_the_weights_llama_cpp_18071(route):
    weights, experts = route(
        logit([0.75, 0.5, 0.25, 0.5]), 2, score="sigmoid", bias=np.array([0, 0, 1, 0])
    )
    assert experts.tolist() == [2, 0]
    np.testing.assert_allclose(weights, [0.25, 0.75], atol=1e-6)


def test_group_top_vllm_46869(route):
    pick = partial(route, logit([0.9, 0.1, 0.6, 0.6]), 1, score="sigmoid", groups=2, kept_groups=1)
    assert [pick(group_top=top)[1].tolist() for top in (1, 2)] == [[0], [2]]


def test_any_group_top_megatron_1441(route):
    logits = logit([0.9, 0.8, 0.1, 0.05, 0.7, 0.6, 0.55, 0.5])
    pick = partial(route, logits, 4, score="sigmoid", groups=2, kept_groups=1)
    assert [pick(group_top=top)[1].tolist() for top in (2, 4, 9)] == [
        [0, 1, 2, 3],
        *[[4, 5, 6, 7]] * 2,
    ]


def test_groups_of_one_expert_vllm_29439(route):
    logits = inputs.normal((40, 8))
    np.testing.assert_array_equal(
        route(logits, 2, groups=8, kept_groups=4)[1], lax.top_k(logits, 2)[1]
    )


def test_only_kept_groups_win_however_low_their_experts(route):
    bias = jnp.array([1, 1, 1, 9, -np.inf, -np.inf])
    _, experts = route(jnp.zeros(6), 3, bias=bias, groups=2, kept_groups=1, group_top=1)
    assert experts.tolist() == [3, 4, 5]


def test_saturated_scores_do_not_tie(route):
    assert route(jnp.array([30.0, 50.0, 40.0]), 2, score="sigmoid")[1].tolist() == [1, 2]


@every_score
def test_padding_tokens_of_nans_sglang_30079(route, score):
    logits, bias = inputs.normal((6, 256)), inputs.normal(256, seed=1)
    run = partial(route, k=8, score=score, bias=bias, groups=8, kept_groups=4)
    padded = logits.copy()
    padded[1], padded[4] = np.nan, -np.nan
    real, results = np.array([0, 2, 3, 5]), run(padded)
    assert all(len(set(row) & set(range(256))) == 8 for row in results[1].tolist())
    for actual, expected in zip(results, run(logits), strict=True):
        np.testing.assert_array_equal(actual[real], expected[real])


BIAS = 0.2 * inputs.normal(12, seed=1)
VARIANTS = {
    "biased": {"score": "sigmoid", "bias": BIAS, "scale": 2.0},
    "dense": {"normalize": False},
    "softplus": {"score": "sqrt_softplus", "normalize": False},
}


def by_hand(x, k, score="softmax", bias=0.0, scale=1, normalize=True):
    functions = {"softmax": jax.nn.softmax, "sigmoid": jax.nn.sigmoid}
    scores = functions.get(score, lambda x: jnp.sqrt(jax.nn.softplus(x)))(x)
    weights, experts = reference.topk(
        scores, k, select_by=scores + jnp.broadcast_to(bias, scores.shape)
    )
    return scale * weights / (weights.sum(-1, keepdims=True) if normalize else 1), experts


# These map over the experts' axis, which a bias does not follow.
_OTHER_AXES = ("vmap of the last axis", "nested vmap", "grad of vmap")
_NAMES = [*REVERSE, *(f"forward: {name}" for name in FORWARD)]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=marks(name.removeprefix("forward: ")))
        for name in _NAMES
        if not name.endswith(_OTHER_AXES)
    ],
)
def test_transformations(route, name):
    forward_mode, x = name.startswith("forward"), jnp.asarray(inputs.normal((2, 4, 12)))
    transformation = (FORWARD if forward_mode else REVERSE)[name.removeprefix("forward: ")]
    higher = any(word in name for word in ("grad of grad", "hessian", "jvp", "transposed"))
    for options in VARIANTS.values() if higher else [[*VARIANTS.values()][len(name) % 3]]:
        ours = jax.jit(
            partial(transformation, partial(route, k=3, forward_mode=forward_mode, **options))
        )
        assert_trees_close(
            ours(x), jax.jit(partial(transformation, partial(by_hand, k=3, **options)))(x)
        )


@pytest.mark.parametrize("in_axes", [(0, 0), (None, 0), (0, None)])
def test_vmap_over_the_bias_whose_gradient_is_zero(route, in_axes):
    x, biases = inputs.normal((3, 5, 12)), inputs.normal((3, 12), seed=1)
    arrays = [it[0] if axis is None else it for it, axis in zip((x, biases), in_axes, strict=True)]

    def gradients(f):
        mapped = jax.vmap(lambda x, bias: f(x, 3, score="sigmoid", bias=bias)[0], in_axes)
        return jax.value_and_grad(lambda *both: loss(mapped(*both)), (0, 1))(*arrays)

    assert_trees_close(gradients(route), gradients(by_hand))


@pytest.mark.versions
@pytest.mark.parametrize("spec", [P("data", "model"), P("data", None, "model")], ids=str)
@pytest.mark.parametrize("style", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("variant", ["biased", "dense"])
@pytest.mark.parametrize("implementation", ["cpu", "emulator"], indirect=True)
def test_sharded_tokens_stay_local_and_sharded_experts_are_gathered(
    under, route, implementation, style, spec, variant
):
    mesh = mesh_of(AxisType.Auto if style == "auto" else AxisType.Explicit)
    x = inputs.normal((4, 8, 12))
    function = both_ways(partial(route, k=3, **VARIANTS[variant]))
    if style == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=P(*spec[:2]), out_specs=P(*spec[:2]))
        spec = P(*spec[:2])
    placed = jax.device_put(x, NamedSharding(mesh, spec))
    with under(mesh):
        compiled = jax.jit(function).lower(placed).compile()
        results = compiled(placed)
    assert_trees_close(results, both_ways(partial(by_hand, k=3, **VARIANTS[variant]))(x))
    assert len(spec) == 3 or implementation is None or not COLLECTIVE.findall(compiled.as_text())


@pytest.mark.versions
def test_an_export_with_a_symbolic_batch(device):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 12"), "float32")
    function = jax.jit(partial(jax_topk.route, k=3, **VARIANTS["biased"]))
    exported = jax.export.export(
        function, platforms=("cpu", "cuda"), disabled_checks=jax_topk.EXPORT_CHECKS
    )(rows)
    stored = jax.export.deserialize(exported.serialize(vjp_order=1))
    for x in (inputs.normal((1, 12)), inputs.normal((5000, 12))):
        assert_trees_close(both_ways(stored.call)(x), both_ways(function)(x))


@pytest.mark.parametrize("name", MODELS)
def test_one_launch_each_way_and_nothing_else(name):
    n, bias, options = model(name)
    arrays = [
        jax.ShapeDtypeStruct((4096, size), dtype)
        for size, dtype in ((n, "bfloat16"), (options["k"], "float32"))
    ]
    step = lambda x, g: routers.both_ways(x, bias, g, **options)  # noqa: E731
    assert launches(step, *arrays) == 2
    passes = {"reduce", "exponential", "convert", "gather", "scatter"}
    assert not passes & reference.cuda_operations(step, *arrays)


@pytest.mark.versions
@pytest.mark.checkpoints
@pytest.mark.next_defaults
@pytest.mark.parametrize("forward_mode", [False, True])
def test_results_saved_by_name_are_not_computed_again(forward_mode):
    route = partial(jax_topk.route, k=3, forward_mode=forward_mode, **VARIANTS["biased"])

    def count(policy):
        scalar = jax.checkpoint(lambda x: loss(route(x)[0]), policy=policy)
        return launches(jax.value_and_grad(scalar), inputs.normal((4, 12)))

    assert (count(SAVE_WINNERS), count(None)) == (2, 3)


def test_no_tokens(route):
    results = both_ways(partial(route, k=2, groups=2, kept_groups=1))(jnp.ones((0, 8)))
    assert [it.shape for it in results] == [(0, 2), (0, 2), (0, 8)]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"groups": 5}, ValueError, "groups must be positive and divide the 12 experts, but is 5"),
        ({"groups": 0}, ValueError, "groups must be positive"),
        ({"groups": 4, "kept_groups": 5}, ValueError, "kept_groups must be from 1 to groups, 4"),
        ({"groups": 6, "kept_groups": 1}, ValueError, "2 experts in 1 kept groups of 2, but is 3"),
        ({"k": 0}, ValueError, "k must be from 1 to the 12 experts, but is 0"),
        ({"group_top": 0}, ValueError, "group_top must be at least 1"),
        ({"experts": np.ones((2, 3))}, TypeError, "experts must be an array of integers"),
        ({"experts": np.ones((2, 3), bool)}, TypeError, "experts must be an array of integers"),
        ({"experts": np.ones((2, 4), int)}, ValueError, r"experts must have shape \(2, 3\)"),
        ({"experts": np.ones(3, int)}, ValueError, r"experts must have shape \(2, 3\)"),
        (
            {"score": "tanh"},
            ValueError,
            "score must be one of 'softmax', 'sigmoid', 'sqrt_softplus'",
        ),
        ({"bias": np.ones((1, 12))}, ValueError, r"bias must have shape \(12,\).* has \(1, 12\)"),
        ({"scale": np.ones(2)}, TypeError, "scale must be a static number"),
        ({"scale": np.True_}, TypeError, "scale must be a static number"),
        ({"scale": 10**400}, ValueError, "scale must fit in a float"),
        ({"scale": 1e39}, ValueError, "scale must be finite"),
        ({"normalize": 1}, TypeError, "normalize must be a static True or False"),
        ({"logits": np.ones(12, int)}, TypeError, "logits must be floating-point, but is int"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jax_topk.route(**{"logits": np.ones((2, 12)), "k": 3, **arguments})


@pytest.mark.parametrize("scale", [np.array(2, jnp.bfloat16)[()], np.array(2), np.int8(2), 2])
def test_any_real_scalar_is_a_scale(scale):
    for given in (scale, jnp.asarray(scale)):
        assert jax_topk.route(jnp.zeros(4), 2, scale=given)[0].tolist() == [1, 1]


def test_a_traced_scale():
    with pytest.raises(TypeError, match="scale must be a static number, but is traced"):
        jax.jit(lambda scale: jax_topk.route(jnp.zeros(4), 2, scale=scale))(2.0)


def test_more_experts_than_int32_counts():
    with pytest.raises(ValueError, match=r"axis of logits can be 2\*\*31 long"):
        jax.eval_shape(partial(jax_topk.route, k=2), jax.ShapeDtypeStruct((2**31 + 8,), "float32"))


@pytest.mark.versions
@pytest.mark.parametrize("n", [24, 2048])
def test_groups_with_64_bit_mode_on(implementation, n):
    logits, bias = inputs.normal((5, n)), np.float32(0.1) * inputs.normal(n, seed=1)
    with jax.enable_x64():
        routers.check(logits, bias, implementation, k=3, groups=4, kept_groups=2)


@pytest.mark.versions
@pytest.mark.parametrize("options", [{"k": 40}, {"k": 5, "normalize": False}], ids=str)
def test_logits_that_are_rounded_in_the_same_program(implementation, options):
    """XLA may skip a rounding that a widening follows, which would break these logits' ties."""
    route = both_ways(partial(jax_topk.route, implementation=implementation, **options))
    x, scale = jnp.asarray(inputs.normal((64, 300), "bfloat16")), jnp.bfloat16(0.7)
    together, apart = jax.jit(lambda x: route(x * scale))(x), jax.jit(route)(x * scale)
    assert_trees_close(*jax.tree.map(np.float32, (together, apart)))
