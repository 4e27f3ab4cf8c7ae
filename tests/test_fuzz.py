"""A seeded differential fuzzer. `--fuzz-cases 5000` runs it for longer."""

import math
import random

import jax
import numpy as np
import pytest

from jax_topk._reference import oracle
from tests.support import inputs, routers

_SHARDS = 16  # Separate tests, so that workers share them.
_MOST_ELEMENTS = 2**19


def _size(rng, most):
    """Log-uniform, and half of the time at or next to a power of two."""
    size = 2 ** rng.uniform(0, math.log2(most))
    if rng.random() < 0.5:
        size = 2 ** round(math.log2(size)) + rng.choice((-1, 0, 0, 1))
    return min(max(round(size), 1), most)


def check_case(topk, seed):
    rng = random.Random(seed)
    n = _size(rng, _MOST_ELEMENTS // 2)
    k, rows = _size(rng, min(n, 2**15)), _size(rng, min(_MOST_ELEMENTS // n, 600))
    dtype, softmax, smallest = rng.choice(inputs.DTYPES), rng.random() < 0.5, rng.random() < 0.3
    ordered, ranged = rng.random() < 0.5, rng.random() < 0.35
    k += rng.choice((0, 0, 0, 5)) * ranged  # It may then exceed the row.
    print(f"{seed=} {dtype=} {rows=} {n=} {k=} {softmax=} {smallest=} {ordered=} {ranged=}")
    x, cotangent = inputs.rows(rows, n, dtype, seed), inputs.normal((rows, k), dtype, seed)
    ranges = dict(zip(("starts", "lengths"), inputs.ranges(rows, n, k, seed), strict=True))

    @jax.jit
    def run(x, cotangent, ranges):
        options = {"mode": "smallest" if smallest else "largest", "sorted": ordered, **ranges}
        values, pull_back, indices = jax.vjp(
            lambda x: topk(x, k, softmax, **options), x, has_aux=True
        )
        return values, indices, *pull_back(cotangent)

    values, indices, gradient = map(np.asarray, run(x, cotangent, ranges if ranged else {}))
    result = (values, indices) if ordered else oracle.in_order(x, (values, indices), smallest)
    if ranged:
        oracle.check_ranges(x, k, result, *ranges.values(), softmax, smallest)
    else:
        oracle.check_forward(x, k, result, softmax, smallest)
    oracle.check_backward(gradient, cotangent, indices, values if softmax else None)


def check_router(implementation, seed):
    rng = random.Random(seed)
    groups = rng.choice((1, 1, _size(rng, 33)))
    size, kept = _size(rng, 1040 // groups), rng.randint(1, groups)
    n, rows = groups * size, rng.choice((_size(rng, 64), rng.randint(2200, 2300)))
    options = {
        "k": _size(rng, min(kept * size, 34)),
        "score": rng.choice(("softmax", "sigmoid", "sqrt_softplus")),
        "groups": groups,
        "kept_groups": kept,
        "group_top": rng.randint(1, 2),
        "normalize": rng.random() < 0.6,
        "scale": rng.choice((1.0, 2.5)),
    }
    dtype, biased, spread = rng.choice(inputs.DTYPES), rng.random() < 0.6, rng.choice((0.3, 1, 4))
    print(f"{seed=} {dtype=} {rows=} {n=} {biased=} {spread=} {options}")
    logits = (spread * inputs.normal((rows, n), seed=seed)).astype(jax.numpy.dtype(dtype))
    routers.check(
        logits, 0.1 * inputs.normal(n, seed=1) if biased else None, implementation, **options
    )


@pytest.mark.parametrize("shard", range(_SHARDS))
def test_random_cases(topk, implementation, shard, request):
    for seed in range(shard, max(request.config.getoption("--fuzz-cases"), _SHARDS), _SHARDS):
        check_router(implementation, seed) if seed % 5 == 4 else check_case(topk, seed)
        if seed % (50 * _SHARDS) < _SHARDS:
            jax.clear_caches()
