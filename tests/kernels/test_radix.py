"""Unsorted selection, and a k larger than one block sorts."""

from functools import partial

import jax
import numpy as np
import pytest

import jax_topk
from jax_topk import _plans
from jax_topk._reference import oracle
from tests.support import inputs, planning

pytestmark = pytest.mark.usefixtures("kernels")
topk = partial(jax_topk.topk, implementation="cuda")
every_width = pytest.mark.parametrize("dtype", inputs.DTYPES[:2])


@pytest.fixture
def settings(kernels, force):
    """Makes the planner use one launch with the given settings."""

    def use(threads, cluster, probe):
        rule = {"threads": threads, "cluster": cluster, "probe": probe}
        rules = {"unsorted": {"try": ["radix"]}, "mask": {"try": ["radix"]}, "radix": rule}
        force(rules=rules, least_partition=1, most_spread_rows=0)

    return use


def check(x, k, mode="largest"):
    result = jax.jit(partial(topk, k=k, sorted=False, mode=mode))(x)
    assert (np.diff(result[1]) > 0).all()  # Index order, which no arrival order can change.
    smallest = mode == "smallest"
    oracle.check_forward(x, k, oracle.in_order(x, result, smallest), smallest=smallest)


@every_width
@pytest.mark.parametrize(
    "fields",
    [
        (128, 1, 2048),
        (256, 1, 512),
        (256, 16, 2048),
        (512, 4, 256),
        (1024, 2, 2048),
        (512, 8, 2048),
    ],
    ids=str,
)
@pytest.mark.parametrize(("n", "k"), [(5001, 1), (16384, 2048), (40003, 600), (9000, 8999)])
def test_every_kind_of_row_for_every_team(settings, dtype, fields, n, k):
    settings(*fields)
    check(inputs.rows(len(inputs.KINDS), n, dtype), k, "smallest" if n == 40003 else "largest")


@every_width
@pytest.mark.parametrize("cluster", [1, 4])
@pytest.mark.parametrize("both_samples", [False, True])
def test_rows_that_mislead_the_sample(settings, dtype, cluster, both_samples):
    """The sampled places alone are high, so the list comes out short; or low, so it overflows."""
    settings(256, cluster, 2048)
    x = inputs.normal((2, 32768), dtype)
    for burst in (64 // x.itemsize, 1)[: 1 + both_samples]:
        stretches = np.arange(x.shape[1] // burst >> 4)
        places = (stretches << 4) + (stretches * 0x9E3779B9 % 2**32 >> 28)
        x.reshape(2, -1, burst)[:, places] += np.array([[[9]], [[-9]]], x.dtype)
    check(x, 1000)


@every_width
def test_a_team_that_lists_too_few_ties(settings, dtype):
    """The sample holds all the ones, so it expects that few zeros win. The earliest must."""
    settings(256, 16, 2048)
    ones, burst = np.arange(80, 100)[:, None], 64 // jax.numpy.dtype(dtype).itemsize
    x, stretches = np.zeros((20, 32768 // burst, burst)), np.arange(32768 // burst >> 4)
    places = (stretches << 4) + (stretches * 0x9E3779B9 % 2**32 >> 28)
    x[:, places] = (np.arange(2048) < ones).reshape(20, -1, burst)
    check(x.reshape(20, -1).astype(jax.numpy.dtype(dtype)), 1000)


@every_width
@pytest.mark.parametrize("sorted", [True, False])
@pytest.mark.parametrize(
    ("rows", "n", "k"), [(16, 4097, 4097), (16, 32768, 8192), (1, 2**20, 10486)]
)
def test_any_k_with_softmax_both_ways(dtype, sorted, rows, n, k):
    x, cotangent = inputs.rows(rows, n, dtype), inputs.normal((rows, k), dtype)

    @jax.jit
    def run(x, cotangent):
        select = partial(topk, k=k, softmax=True, sorted=sorted)
        weights, pull_back, indices = jax.vjp(select, x, has_aux=True)
        return weights, indices, *pull_back(cotangent)

    weights, indices, gradient = run(x, cotangent)
    result = (weights, indices) if sorted else oracle.in_order(x, (weights, indices))
    oracle.check_forward(x, k, result, with_softmax=True)
    oracle.check_backward(gradient, cotangent, indices, weights)


def test_values_that_nothing_reads_are_not_written(monkeypatch):
    asked, plan = [], _plans.select
    monkeypatch.setattr(
        _plans,
        "select",
        lambda problem, *rest: asked.append(problem.wants_values) or plan(problem, *rest),
    )
    x, select = inputs.normal((3, 20001)), partial(topk, k=700, sorted=False)
    indices = jax.jit(lambda x: select(x)[1])(x)
    assert set(asked) == {False}
    np.testing.assert_array_equal(indices, jax.jit(select)(x)[1])
    assert asked[-1]


@every_width
def test_a_k_that_no_list_holds(settings, dtype):
    settings(256, 1, 2048)
    check(inputs.rows(len(inputs.KINDS), 70001, dtype), 50000)


@every_width
@pytest.mark.parametrize(("threads", "cluster"), [(512, 2), (512, 8), (1024, 4)])
@pytest.mark.parametrize("mode", inputs.MODES)
def test_a_cluster_shares_the_list_of_a_row_with_a_trend(
    settings, force, dtype, threads, cluster, mode
):
    """One block's part of such a row holds every winner, and its list has no room for them."""
    planning.skip_without_clusters()
    settings(threads, cluster, 2048)
    force(list_room=9000 // cluster)
    n, k = 70001, 3000
    steps = np.linspace(0, 1, n, dtype=np.float32)
    trends = [8 * steps, -8 * steps, 8 * np.sin(np.pi * steps), 8 * (abs(steps - 0.6) < 0.03)]
    trending = (inputs.normal((4, n)) + trends).astype(jax.numpy.dtype(dtype))
    x = np.concatenate([trending, inputs.rows(len(inputs.KINDS), n, dtype)])
    with planning.recorded() as calls:
        check(x, k, mode)
        mask = jax_topk.topk_mask(x, k, mode=mode, implementation="cuda")
    oracle.check_mask(x, k, mask, smallest=mode == "smallest")
    assert calls == [{"radix_striped"}, {"radix_mask_striped"}]
