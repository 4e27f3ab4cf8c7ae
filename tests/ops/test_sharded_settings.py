"""Every function on sharded arrays, with each form of setting, gives the unsharded result."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_topk
from tests.support import inputs, routers, samplers
from tests.support.reference import assert_trees_close, both_ways

pytestmark = pytest.mark.parametrize("implementation", ["cpu", "emulator"], indirect=True)
ROWS, N = (2, 4), 24
X = inputs.normal((*ROWS, N))


def square_mesh(kind=AxisType.Explicit):
    return jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu")[:4])


def placed(array, *spec):
    return jax.device_put(array, NamedSharding(square_mesh(), P(*spec)))


def topk(x, implementation, **settings):
    select = partial(jax_topk.topk, k=3, softmax=True, implementation=implementation, **settings)
    return both_ways(select)(x)


def sample(x, implementation, **settings):
    key = jax.random.key(0)
    return jax_topk.sample(key, x, logprobs=True, implementation=implementation, **settings)


FILTERS = {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "min_p": 0.05}
CALLS = {
    "topk": (topk, {"starts": 2, "lengths": 15}),
    "topk_mask": (jax_topk.topk_mask, {"k": 4, "starts": 2, "lengths": 15}),
    "threshold": (jax_topk.threshold, FILTERS),
    "sample": (sample, FILTERS),
}


def varied(value, shape):
    steps = np.arange(np.prod(shape)).reshape(shape)
    return np.int32(value + steps) if isinstance(value, int) else np.float32(value * 0.9**steps)


def forms(settings):
    """The settings as scalars, broadcast along either leading axis, and in full."""
    shapes = (), ROWS[1:], (ROWS[0], 1), ROWS
    return [{name: varied(it, shape) for name, it in settings.items()} for shape in shapes]


@partial(jax.jit, static_argnums=(0, 1))
def with_each_form(name, implementation, x, traced):
    function, scalars = CALLS[name]
    return [function(x, implementation=implementation, **it) for it in (scalars, *traced)]


@pytest.mark.parametrize("spec", [("a",), ("a", None, "b"), ()], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_each_form_of_setting(implementation, under, name, spec):
    """The full settings are sharded, also beside an x that is not."""
    run = partial(with_each_form, name, implementation)
    *broadcast, full = forms(CALLS[name][1])
    expected = run(X, [*broadcast, full])
    with under(square_mesh()):
        assert_trees_close(run(placed(X, *spec), [*broadcast, placed(full, "a")]), expected)


@pytest.mark.versions
@pytest.mark.parametrize("name", CALLS)
def test_an_eager_call_with_python_scalars(implementation, under, name):
    function, settings = CALLS[name]
    run = partial(function, implementation=implementation, **settings)
    expected = run(X)
    with under(square_mesh()):
        assert_trees_close(run(placed(X, "a", None, "b")), expected)


@pytest.mark.versions
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_top_p_on_the_logits_of_an_ordinary_mesh(implementation, under, kind):
    sharding = NamedSharding(square_mesh(kind), P("a", "b"))
    logits = jax.device_put(100 * np.eye(2, dtype=np.float32), sharding)
    with under(sharding.mesh):
        found = jax_topk.sample(jax.random.key(0), logits, top_p=0.9, implementation=implementation)
    assert found.tolist() == [0, 1]


@pytest.mark.versions
@pytest.mark.parametrize("spec", [(), ("a",)], ids=str)
def test_a_key_for_each_row(implementation, under, spec):
    run = partial(jax_topk.sample, top_p=0.9, implementation=implementation)
    expected = run(samplers.keys(4), X[0])
    with under(square_mesh()):
        assert run(placed(samplers.keys(4), *spec), placed(X[0], "a")).tolist() == expected.tolist()


BIAS, EXPERTS = inputs.normal(N, seed=1), routers.any_experts(8, N, 3).reshape(*ROWS, 3)


@partial(jax.jit, static_argnums=0)
def routed_in_each_form(implementation, x, bias, experts):
    route = partial(jax_topk.route, k=3, implementation=implementation)
    settings = [{"bias": it, "groups": 2, "kept_groups": 1} for it in (BIAS, bias)]
    settings += [{"experts": it, "normalize": False} for it in (EXPERTS, experts)]
    return [both_ways(partial(route, **it))(x) for it in settings]


@pytest.mark.parametrize("spec", [("a",), ("a", None, "b"), ()], ids=str)
def test_a_routers_bias_and_experts(implementation, under, spec):
    run = partial(routed_in_each_form, implementation)
    expected = run(X, BIAS, EXPERTS)
    with under(square_mesh()):
        found = run(placed(X, *spec), placed(BIAS, "b"), placed(EXPERTS, "a"))
    assert_trees_close(found, expected)
