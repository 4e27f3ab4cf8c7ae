"""Seeded settings for each row, and a check of both sampling functions against the oracle."""

from functools import cache, partial

import jax
import numpy as np

import jax_topk
from jax_topk._reference.oracle import sampler as sampler_oracle
from jax_topk._reference.plain.sampler import Settings

_WILD = [np.nan, np.inf, -np.inf, -1, 0, 1e-30, 1e30, 3e38]


def settings(rows, n, seed=0):
    """Ordinary requests, with a few of every value that a caller should not send."""
    rng = np.random.default_rng([seed, n])

    def draw(ordinary, wild, dtype):
        choices = rng.choice(ordinary, rows), rng.choice(wild, rows)
        return np.where(rng.random(rows) < 0.85, *choices).astype(dtype)

    ks = [0, 0, 0, 1, 2, 20, 50, 100, 700, n // 2, n - 1]
    return Settings(
        draw([0, 0.1, 0.7, 1, 1, 1.2, 5], _WILD, np.float32),
        draw(ks, [-1, n, 2**31 - 1, -(2**31)], np.int32),
        draw([0.1, 0.5, 0.9, 0.9, 0.95, 0.9999, 1], _WILD, np.float32),
        draw([0, 0, 0, 1e-4, 0.05, 1], _WILD, np.float32),
    )


@partial(jax.jit, static_argnums=(3, 4, 5))
def both(keys, x, given, implementation, logprobs=False, axis_name=None):
    """The cuts, and what `sample` returns."""
    options = {name: it for name, it in given._asdict().items() if it is not None}
    options |= {"implementation": implementation, "axis_name": axis_name}
    return jax_topk.threshold(x, **options), jax_topk.sample(keys, x, logprobs=logprobs, **options)


@cache
def _key_data(rows, seed):
    """On the host, so that it outlives a test's device and the clearing of JAX's caches."""
    return np.asarray(jax.random.key_data(jax.random.split(jax.random.key(seed), rows)))


def keys(rows, seed=0):
    return jax.random.wrap_key_data(jax.device_put(_key_data(rows, seed)))


def check(x, given, implementation, seed=0):
    cuts, (tokens, logprobs) = both(keys(len(x), seed), x, given, implementation, True)
    assert (cuts.dtype, tokens.dtype, logprobs.dtype) == (x.dtype, np.int32, np.float32)
    sampler_oracle.check(x, given, cuts, tokens, logprobs)
    return cuts, tokens
