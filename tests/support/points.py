"""Seeded queries and vectors of the kinds that break a nearest-neighbour search."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jax_topk
from jax_topk._plans.nearest import estimates, tiles
from jax_topk._reference import nearest_oracle
from tests.support import planning

METRICS = ("l2", "dot")
WAYS = ("direct", "together", "product", "split", "groups")


def _clusters(rng, shape):
    """Tight, far apart, and with one at the mean."""
    return 300.0 * rng.integers(0, 3, (shape[0], 1)) + 0.05 * rng.normal(size=shape)


def _bad(rng, shape):
    x = rng.normal(size=shape)
    for value in (np.nan, -np.nan, np.inf, -np.inf):
        x[rng.random(len(x)) < 0.05, rng.integers(shape[1])] = value
    return x


def _mostly_bad(rng, shape):
    """So few are finite, or even infinite, that the rest must win too."""
    x, luck = rng.normal(size=shape), shape[0] * rng.random(shape[0])
    x[luck > 2, 0], x[luck > 6, -1] = rng.choice((-np.inf, np.inf)), -np.nan
    return x


def _normal(rng, shape):
    return rng.normal(size=shape)


KINDS = {  # How to make the queries and the vectors, or one way for both.
    "normal": [_normal],
    "small integers": [lambda rng, shape: rng.integers(0, 3, shape)],
    "copies": [
        _normal,
        lambda rng, shape: _normal(rng, (3, shape[1]))[rng.integers(0, 3, shape[0])],
    ],
    "far from the origin": [lambda rng, shape: 1e4 + 30 * rng.normal(size=shape)],
    "clusters": [_clusters],
    "opposed": [lambda rng, shape: -rng.random(shape), lambda rng, shape: 1 + rng.random(shape)],
    "any length": [
        lambda rng, shape: _normal(rng, shape) * 10 ** rng.uniform(-2, 2, (shape[0], 1))
    ],
    "zeros": [lambda rng, shape: _normal(rng, shape) * (rng.random(shape) < 0.5 / shape[1])],
    "bad queries": [_bad, _normal],
    "bad vectors": [_normal, _bad],
    "mostly bad vectors": [_normal, _mostly_bad],
}


def make(kind, count, n, d, dtype="float32", seed=0):
    rng, makers = np.random.default_rng([seed, n, d]), KINDS[kind]
    made = makers[0](rng, (count, d)), makers[-1](rng, (n, d))
    return [it.astype(jnp.dtype(dtype)) for it in made]


def check(queries, vectors, k, metric, implementation):
    result = jax_topk.nearest(queries, vectors, k, metric=metric, implementation=implementation)
    nearest_oracle.check(queries, vectors, k, result, metric)
    return result


def uses_groups(queries, vectors, k, metric, implementation):
    search = jax.jit(partial(jax_topk.nearest, k=k, metric=metric, implementation=implementation))
    text = search.lower(queries, vectors).as_text()
    return "jax_topk_products" in text or "jax_topk_differences" in text


def small_tiles(keys=2**13, width=128):
    """Makes a small search take its queries in parts and its vectors in chunks."""
    limits = {"_KEY_BYTES": 8 * keys, "_MOST_GATHERED": 4 * keys}
    tiled = tiles.tiled

    def with_no_room(problem, method, key_bytes):
        return tiled(replace(problem, room=0), method, key_bytes)

    return planning.changed(tiles, **limits, _LEAST_WIDTH=width, _WIDTH_PER_K=1, tiled=with_no_room)


def by(way, group=None):
    """Makes the kernels' planner take one of the `WAYS`, wherever that can serve."""
    of_methods = estimates.of_methods

    def is_wanted(method):
        name = "split" if method.way == "product" and method.splits else method.way
        name = "together" if method.together else name
        return name == way and group in (None, method.group)

    def preferring(*arguments):
        return (((not is_wanted(it), time), it) for time, it in of_methods(*arguments))

    return planning.changed(estimates, of_methods=preferring)


def assert_within_the_bound(compiled):
    """By XLA's own account of its buffers."""
    memory = compiled.memory_analysis()
    given = memory.argument_size_in_bytes + memory.output_size_in_bytes
    assert memory.temp_size_in_bytes <= 2**30 + 2 * given
