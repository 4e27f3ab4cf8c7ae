"""A seeded differential fuzzer. `--fuzz-cases 5000` runs it for longer."""

import math
import random
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest

import jax_topk
from jax_topk import _lax_top_k
from jax_topk._reference import oracle
from tests.support import inputs, orders, planning, points, routers, samplers

_SHARDS = 16  # Separate tests, so that workers share them.
_MOST_ELEMENTS = 2**19


def _size(rng, most):
    """Log-uniform, and half of the time at or next to a power of two."""
    size = 2 ** rng.uniform(0, math.log2(most))
    if rng.random() < 0.5:
        size = 2 ** round(math.log2(size)) + rng.choice((-1, 0, 0, 1))
    return min(max(round(size), 1), most)


def _shape(rng):
    n = _size(rng, _MOST_ELEMENTS // 2)
    return _size(rng, min(_MOST_ELEMENTS // n, 600)), n, _size(rng, min(n, 2**15))


def _order(rng):
    """A third are integers, and a third of the floats rank by magnitude."""
    if rng.random() < 1 / 3:
        return orders.Order(rng.choice(orders.INTEGERS))
    return orders.Order(rng.choice(inputs.DTYPES), magnitude=rng.random() < 1 / 3)


def check_topk(implementation, rng, seeds):
    (rows, n, k), order = _shape(rng), _order(rng)
    softmax, smallest, ordered, ranged = (rng.random() < odds for odds in (0.5, 0.3, 0.5, 0.35))
    k += rng.choice((0, 0, 0, 5)) * ranged  # It may then exceed the row.
    softmax &= order.is_floating
    print(f"{seeds=} {order} {rows=} {n=} {k=} {softmax=} {smallest=} {ordered=} {ranged=}")
    mode, magnitude = "smallest" if smallest else "largest", order.magnitude
    options = {"mode": mode, "magnitude": magnitude, "sorted": ordered}
    topk = partial(jax_topk.topk, k=k, softmax=softmax, **options, implementation=implementation)

    @jax.jit
    def run(x, cotangent, ranges):
        if not order.is_floating:
            return topk(x, **ranges)
        values, pull_back, indices = jax.vjp(partial(topk, **ranges), x, has_aux=True)
        return values, indices, *pull_back(cotangent)

    for seed in seeds:
        x = order.rows(rows, n, seed)
        cotangent = inputs.normal((rows, k), order.dtype, seed) if order.is_floating else None
        ranges = dict(zip(("starts", "lengths"), inputs.ranges(rows, n, k, seed), strict=True))
        values, indices, *gradient = map(np.asarray, run(x, cotangent, ranges if ranged else {}))
        result = values, indices
        result = result if ordered else oracle.in_order(x, result, smallest, magnitude)
        if ranged:
            oracle.check_ranges(x, k, result, *ranges.values(), softmax, smallest, magnitude)
        else:
            oracle.check_forward(x, k, result, softmax, smallest, magnitude)
        if order.is_floating:
            oracle.check_backward(*gradient, cotangent, indices, values if softmax else None)


def check_lax_top_k(implementation, rng, seeds):
    """It takes no `implementation`, so that goes to the `topk` behind it."""
    (rows, n, k), axis = _shape(rng), rng.choice((0, 1, 1))
    order = _order(rng)._replace(magnitude=False)
    print(f"{seeds=} {order} {rows=} {n=} {k=} {axis=}")
    turn = np.transpose if axis == 0 else np.asarray
    like = turn(np.zeros((rows, n), jax.numpy.dtype(order.dtype)))
    with mock.patch.object(
        _lax_top_k, "topk", partial(jax_topk.topk, implementation=implementation)
    ):
        run = jax.jit(partial(jax_topk.lax_top_k, k=k, axis=axis)).lower(like).compile()
    assert ("jax_topk_launch" in run.as_text()) == (implementation == "cuda" and n > 1)
    for seed in seeds:
        x = order.rows(rows, n, seed)
        oracle.check_forward(x, k, [turn(np.asarray(it)) for it in run(turn(x))])


def check_mask(implementation, rng, seeds):
    (rows, n, k), order = _shape(rng), _order(rng)
    traced, smallest, ranged = (rng.random() < odds for odds in (0.5, 0.3, 0.35))
    print(f"{seeds=} {order} {rows=} {n=} {k=} {traced=} {smallest=} {ranged=}")
    options = {"mode": "smallest" if smallest else "largest", "magnitude": order.magnitude}
    for seed in seeds:
        x, ks = order.rows(rows, n, seed), inputs.counts(rows, n, seed) if traced else k
        ranges = dict(zip(("starts", "lengths"), inputs.ranges(rows, n, k, seed), strict=True))
        ranges = ranges if ranged else {}
        mask = jax_topk.topk_mask(x, ks, **options, **ranges, implementation=implementation)
        oracle.check_mask(x, ks, mask, **ranges, smallest=smallest, magnitude=order.magnitude)


def check_spread(implementation, rng, seeds):
    """The launches for giant rows, on rows of any length and with lists of any capacity."""
    check, capacity = rng.choice((check_topk, check_mask, check_sampler)), 8 * _size(rng, 512)
    print(f"{capacity=}")
    least_part = rng.choice((512, 8192))
    with planning.spread(capacity, most_rows=64, least_partition=least_part):
        check(implementation, rng, seeds)


def check_sampler(implementation, rng, seeds):
    """Both `threshold` and `sample`."""
    (rows, n, _), dtype = _shape(rng), rng.choice(inputs.DTYPES)
    rows = min(rows, 40)
    left_out = {name: None for name in samplers.Settings._fields if rng.random() < 0.2}
    print(f"{seeds=} {dtype=} {rows=} {n=} {left_out=}")
    for seed in seeds:
        given = samplers.settings(rows, n, seed)._replace(**left_out)
        x = inputs.rows(rows, n, dtype, seed, (*inputs.KINDS, *["normal"] * 7))
        samplers.check(x, given, implementation, seed)


def check_router(implementation, rng, seeds):
    groups = rng.choice((1, 1, _size(rng, 33)))
    size, kept = _size(rng, 1040 // groups), rng.randint(1, groups)
    n, rows = groups * size, rng.choice((_size(rng, 64), rng.randint(2200, 2300)))
    options = {
        "k": _size(rng, min(kept * size, 34)),
        "score": rng.choice(("softmax", "sigmoid", "sqrt_softplus")),
        "groups": groups,
        "kept_groups": kept,
        "group_top": rng.choice((1, 1, 2, 2, 2, 3, 7)),
        "normalize": rng.random() < 0.6,
        "scale": rng.choice((1.0, 2.5)),
    }
    dtype, biased, spread = rng.choice(inputs.DTYPES), rng.random() < 0.6, rng.choice((0.3, 1, 4))
    replays = rng.random() < 0.3
    print(f"{seeds=} {dtype=} {rows=} {n=} {biased=} {spread=} {replays=} {options}")
    for seed in seeds:
        logits = (spread * inputs.normal((rows, n), seed=seed)).astype(jax.numpy.dtype(dtype))
        bias = 0.1 * inputs.normal(n, seed=seed + 1) if biased else None
        experts = routers.any_experts(rows, n, options["k"], seed) if replays else None
        routers.check(logits, bias, implementation, experts, **options)


def check_nearest(implementation, rng, seeds):
    """With any filter that serves. Half of the calls take tiles so small that they need several."""
    is_gpu = jax.config.jax_default_device.platform == "gpu"
    d = _size(rng, rng.choice((8, 140, 1100)))
    d += -d % 8 * (rng.random() < 0.4)
    count = rng.choice((_size(rng, 32), 31 + _size(rng, 300)))
    n = _size(rng, 2 ** (24 if is_gpu else 21) // (count * max(d, 32)))
    k, metric = _size(rng, rng.choice((n, min(n, 32)))), rng.choice(points.METRICS)
    dtypes = (
        rng.choices(inputs.DTYPES, k=2) if rng.random() < 0.2 else [rng.choice(inputs.DTYPES)] * 2
    )
    names, filtered = rng.sample(points.FILTERS, 3), rng.random() < 0.4
    tiles = (
        (1 + count // _size(rng, 8), 1 + n // _size(rng, 8)) if rng.random() < 0.5 else (count, n)
    )
    group, closest = rng.choice((16, 32, 64)), rng.random() < 0.5
    print(
        f"{seeds=} {dtypes=} {count=} {n=} {d=} {k=} {metric=} {tiles=} {names} {group=} {closest=}"
    )
    with (
        points.by(*names, group=group),
        points.small_tiles(*tiles),
        planning.forced(prefers_closest=closest),
    ):
        for seed in seeds:
            kind = rng.choice(list(points.KINDS))
            arrays = [points.make(kind, count, n, d, it, seed)[i] for i, it in enumerate(dtypes)]
            print(kind, seed)
            where = points.where(n, seed) if filtered else None
            points.check(*arrays, k, metric, implementation, where)


CHECKS = [
    *[check_topk] * 5,
    *[check_sampler] * 2,
    *[check_mask] * 2,
    check_lax_top_k,
    check_router,
    check_spread,
    check_nearest,
]


@pytest.mark.parametrize("shard", range(_SHARDS))
def test_random_cases(implementation, shard, request):
    cases, each = (request.config.getoption(it) for it in ("--fuzz-cases", "--fuzz-cases-per-call"))
    checks = [it for it in CHECKS if request.config.getoption("--fuzz-only") in it.__name__]
    for call in range(shard, max(-(-cases // each), _SHARDS), _SHARDS):
        seeds = range(call * each, (call + 1) * each)
        checks[call % len(checks)](implementation, random.Random(call), seeds)
        if call % (50 * _SHARDS) < _SHARDS:
            jax.clear_caches()
