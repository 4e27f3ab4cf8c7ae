"""Seeded queries and vectors of the kinds that break a nearest-neighbour search."""

from contextlib import contextmanager
from functools import partial

import jax.numpy as jnp
import numpy as np

import jax_topk
from jax_topk._plans.nearest import method
from jax_topk._reference.oracle import nearest as nearest_oracle
from tests.support import planning

METRICS = ("l2", "dot")
FILTERS = method.FILTERS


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


def _table(rng, shape):
    """Columns of unlike scales and offsets, one of them an id."""
    scales, offsets = (10 ** rng.uniform(-3, 3, shape[1]) for _ in range(2))
    x = rng.normal(size=shape) * scales + offsets * rng.integers(-1, 2, shape[1])
    x[:, 0] = np.arange(shape[0])
    return x


def _padded(rng, shape):
    x = rng.normal(size=shape)
    x[rng.random(len(x)) < 0.1] = rng.choice((0, 1e4, 1e6, 1e9))
    return x


def _outliers(rng, shape):
    """Single cells, such as the codes for missing values."""
    x = rng.normal(size=shape)
    for value in (-999, 2**31 - 1, 1e20, -3e30):
        x[rng.integers(shape[0]), rng.integers(shape[1])] = value
    return x


def _near_copies(rng, shape):
    originals = rng.normal(size=(shape[0] // 8 + 1, shape[1]))
    return originals[np.arange(shape[0]) // 8] + 1e-3 * rng.normal(size=shape)


def _any_length(decades, rng, shape):
    return rng.normal(size=shape) * 10 ** rng.uniform(-decades, decades, (shape[0], 1))


KINDS = {  # How to make the queries and the vectors. With one way, some queries are vectors too.
    "normal": [_normal],
    "small integers": [lambda rng, shape: rng.integers(0, 3, shape)],
    "copies": [
        _normal,
        lambda rng, shape: _normal(rng, (3, shape[1]))[rng.integers(0, 3, shape[0])],
    ],
    "far from the origin": [lambda rng, shape: 1e4 + 30 * rng.normal(size=shape)],
    "clusters": [_clusters],
    "opposed": [lambda rng, shape: -rng.random(shape), lambda rng, shape: 1 + rng.random(shape)],
    "a table": [_table],
    "padded": [_padded],
    "outliers": [_normal, _outliers],
    "near copies": [_near_copies],
    "any length": [partial(_any_length, 3)],
    "extreme lengths": [partial(_any_length, 30), partial(_any_length, 4)],
    "zeros": [lambda rng, shape: _normal(rng, shape) * (rng.random(shape) < 0.5 / shape[1])],
    "bad queries": [_bad, _normal],
    "bad vectors": [_normal, _bad],
    "mostly bad vectors": [_normal, _mostly_bad],
}


def make(kind, count, n, d, dtype="float32", seed=0):
    rng, makers = np.random.default_rng([seed, n, d]), KINDS[kind]
    if len(makers) == 1:
        rows = makers[0](rng, (n + count, d))
        made = rows[rng.integers(n - min(n, count), n + count, count)], rows[:n]
    else:
        made = makers[0](rng, (count, d)), makers[1](rng, (n, d))
    with np.errstate(over="ignore"):
        return [it.astype(jnp.dtype(dtype)) for it in made]


def where(n, seed=0):
    """A filter that allows nearly none, a few, most, or a range."""
    rng = np.random.default_rng([seed, n])
    if seed % 4 == 3:
        return abs(np.arange(n) - rng.integers(n)) <= n ** rng.random()
    return rng.random(n) < (4 / n, 0.02, 0.7)[seed % 4]


def check(queries, vectors, k, metric, implementation, where=None):
    options = {"metric": metric, "where": where, "implementation": implementation}
    result = jax_topk.nearest(queries, vectors, k, **options)
    nearest_oracle.check(queries, vectors, k, result, metric, where)
    return result


def small_tiles(rows, length):
    """Makes a small search take parts of this many queries, and chunks of this many vectors."""
    return planning.forced(part_and_chunk=(rows, length))


@contextmanager
def by(*names, group=None):
    """Makes the planner take the first of these filters that can serve, and yields what it took."""
    taken, method_for = set(), method.method_for

    def watched(problem):
        taken.add((chosen := method_for(problem)).filter)
        return chosen

    with planning.forced(filters=names, group=group), planning.changed(method, method_for=watched):
        yield taken


def by_kernels():
    """The filters that every GPU and the emulator have, or else XLA's."""
    return by("differences", "products", "xla")


def assert_within_the_bound(compiled, queries, vectors, k, gradients=False):
    """By XLA's own account of its buffers."""
    sizes = [it.size * it.dtype.itemsize for it in (queries, vectors)]
    counts = [it.size // it.shape[-1] for it in (queries, vectors)]
    bound = 2**30 + 16 * counts[1] + 2 * (sizes[0] + 8 * k * counts[0]) + gradients * sum(sizes)
    assert compiled.memory_analysis().temp_size_in_bytes <= bound
