"""A seeded differential fuzzer. `--fuzz-cases 5000` runs it for longer."""

import math
import random

import jax
import numpy as np
import pytest

from jax_topk._reference import oracle
from tests.support import inputs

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
    k, rows = _size(rng, min(n, 4096)), _size(rng, min(_MOST_ELEMENTS // n, 600))
    dtype, softmax, smallest = rng.choice(inputs.DTYPES), rng.random() < 0.5, rng.random() < 0.3
    print(f"{seed=} {dtype=} {rows=} {n=} {k=} {softmax=} {smallest=}")
    x, cotangent = inputs.rows(rows, n, dtype, seed), inputs.normal((rows, k), dtype, seed)

    @jax.jit
    def run(x, cotangent):
        mode = "smallest" if smallest else "largest"
        values, pull_back, indices = jax.vjp(
            lambda x: topk(x, k, softmax, mode=mode), x, has_aux=True
        )
        return values, indices, *pull_back(cotangent)

    values, indices, gradient = map(np.asarray, run(x, cotangent))
    oracle.check_forward(x, k, (values, indices), softmax, smallest)
    oracle.check_backward(gradient, cotangent, indices, values if softmax else None)


@pytest.mark.parametrize("shard", range(_SHARDS))
def test_random_cases(topk, shard, request):
    for seed in range(shard, max(request.config.getoption("--fuzz-cases"), _SHARDS), _SHARDS):
        check_case(topk, seed)
        if seed % (50 * _SHARDS) < _SHARDS:
            jax.clear_caches()
