"""`jax_topk.route` with given experts."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_topk
from tests.support import inputs, reference, routers
from tests.support.reference import COLLECTIVE, assert_trees_close, both_ways, loss, mesh_of

RULES = [
    {"score": score, "normalize": normalize}
    for score in ("softmax", "sigmoid", "sqrt_softplus")
    for normalize in (True, False)
]
every_rule = pytest.mark.parametrize("rule", RULES, ids=lambda it: "-".join(map(str, it.values())))


@pytest.fixture
def route(implementation):
    return partial(jax_topk.route, implementation=implementation)


def test_the_weights_follow_the_given_order_megatron_2101(route):
    logits = jnp.log(jnp.array([3, 1, 1 / 3, 1]))
    weights, experts = route(logits, 2, score="sigmoid", experts=np.array([2, 1]))
    assert experts.tolist() == [2, 1]
    np.testing.assert_allclose(weights, [1 / 3, 2 / 3], atol=1e-6)


@every_rule
@pytest.mark.parametrize(("n", "k", "dtype"), [(45, 7, "bfloat16"), (64, 33, "float32")])
def test_any_experts(implementation, rule, n, k, dtype):
    x = inputs.normal((20, n))
    logits = np.vstack([x, 3 * x, x - 200, 30 * x]).astype(jnp.dtype(dtype))
    options = {"k": k, "scale": 2.5, "groups": n, "kept_groups": 1, **rule}  # Groups do nothing.
    routers.check(logits, x[0], implementation, routers.any_experts(80, n, k), **options)


@every_rule
def test_its_own_experts_give_its_own_derivatives(route, rule):
    x, bias = inputs.normal((3, 12)), inputs.normal(12, seed=1)
    experts = route(x, 3, bias=bias, **rule)[1]

    def derivatives(**given):
        def scalar(x):
            return loss(route(x, 3, bias=bias, forward_mode=True, **rule, **given)[0])

        return jax.jit(lambda x: (*jax.value_and_grad(scalar)(x), jax.hessian(scalar)(x)))(x)

    assert_trees_close(derivatives(experts=experts), derivatives())


@every_rule
def test_a_token_with_no_expert_may_hold_anything(route, rule):
    logits = np.float32([[np.nan] * 4, [np.inf, 0, -np.inf, 1]])
    replay = partial(route, k=2, experts=np.array([[-1, -1], [4, -7]]), **rule)
    weights, _, gradient = both_ways(replay)(logits)
    assert not weights.any() and not gradient.any()


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "int64", "uint64"])
def test_any_integers(dtype):
    with jax.enable_x64():
        experts = jnp.array([1, jnp.iinfo(dtype).max], dtype)
        weights, returned = jax_topk.route(jnp.zeros(4, "float32"), 2, experts=experts)
    assert weights.tolist() == [1, 0] and returned.dtype == "int32" and returned[1] >= 4


def test_vmap_over_either_argument(route):
    x, experts = inputs.normal((5, 12)), routers.any_experts(5, 12, 3)
    replay = both_ways(lambda x, experts: route(x, 3, experts=experts))
    assert_trees_close(jax.vmap(replay)(x, experts), replay(x, experts))
    assert_trees_close(jax.vmap(replay, (None, 0))(x[0], experts), replay(x[[0] * 5], experts))
    assert_trees_close(jax.vmap(replay, (0, None))(x, experts[0]), replay(x, experts[[0] * 5]))


@pytest.mark.versions
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("implementation", ["cpu", "emulator"], indirect=True)
def test_sharded_tokens_stay_local(under, route, kind):
    mesh, x, experts = mesh_of(kind), inputs.normal((8, 12)), routers.any_experts(8, 12, 3)
    replay = both_ways(lambda x, experts: route(x, 3, score="sigmoid", experts=experts))
    expected = replay(x, experts)
    placed = jax.device_put((x, experts), NamedSharding(mesh, P(("data", "model"))))
    with under(mesh):
        compiled = jax.jit(replay).lower(*placed).compile()
        assert_trees_close(compiled(*placed), expected)
    assert not COLLECTIVE.search(compiled.as_text())


@pytest.mark.versions
def test_an_export_with_a_symbolic_batch(device):
    (rows,) = jax.export.symbolic_shape("rows")
    types = jax.ShapeDtypeStruct((rows, 12), "float32"), jax.ShapeDtypeStruct((rows, 3), "int32")
    replay = jax.jit(both_ways(lambda x, experts: jax_topk.route(x, 3, experts=experts)))
    options = {"platforms": ("cpu", "cuda"), "disabled_checks": jax_topk.EXPORT_CHECKS}
    stored = jax.export.deserialize(jax.export.export(replay, **options)(*types).serialize())
    arrays = inputs.normal((70, 12)), routers.any_experts(70, 12, 3)
    assert_trees_close(stored.call(*arrays), replay(*arrays))


def test_the_backward_is_our_kernel():
    replay = both_ways(lambda x, experts: jax_topk.route(x, 8, score="sigmoid", experts=experts))
    arrays = inputs.normal((64, 256)), routers.any_experts(64, 256, 8)
    assert reference.launches(replay, *arrays) == 1
    assert "scatter" not in reference.cuda_operations(replay, *arrays)
