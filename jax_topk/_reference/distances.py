"""The arithmetic of `nearest`, in plain JAX.

`vectors` is (*clouds, n, d) and `queries` is (*clouds, *rows, d). A *score* is what the user gets.
A *cost* only ranks: the least wins, and `ranked` makes it fit the total order that `topk` uses.
"""

from collections.abc import Callable, Hashable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_topk import _bits
from jax_topk._reference.plain import over_rows

MOST_DIFFERENCED = 8  # Up to this d, "l2" is always ranked by differences.
_MOST_AVERAGED = 1e18  # A larger element could make every square overflow, through the mean.


def product_dtype(queries: Any, vectors: Any) -> str:
    """What two dtypes are multiplied in."""
    is_half = queries == vectors and vectors.name in ("bfloat16", "float16")
    return vectors.name if is_half else "float32"


def _widely(operation: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    dtype = jnp.float64 if jnp.float64 in (a.dtype, b.dtype) else jnp.float32
    return operation(a.astype(dtype), b.astype(dtype))


def scores(metric: str, queries: Array, vectors: Array) -> Array:
    """Directly, along the last axis of two arrays that broadcast together."""

    def terms(a: Array, b: Array) -> Array:
        term = _widely(jnp.subtract if metric == "l2" else jnp.multiply, a, b)
        term = jnp.square(term) if metric == "l2" else term
        # A compiler may fuse a product into the sum for only some vectors, and copies would then
        # not tie. It cannot do so through a selection.
        return jnp.where(jnp.isnan(term), -term, term)

    d = vectors.shape[-1]
    if d > MOST_DIFFERENCED:
        return terms(queries, vectors).sum(axis=-1).astype(jnp.float32)
    columns = (terms(queries[..., i], vectors[..., i]) for i in range(d))
    return reduce(jnp.add, columns).astype(jnp.float32)  # XLA is slow at so short a reduction.


def ranked(costs: Array, for_nan: Array | float = jnp.nan) -> Array:
    """Makes both zeros one, and every NaN the positive one, which ranks last."""
    return jnp.where(jnp.isnan(costs), for_nan, jnp.where(costs == 0, 0, costs))


def costs_of(metric: str, scores: Array) -> Array:
    return ranked(scores if metric == "l2" else -scores)


def least(costs: Array) -> Array:
    """The first in that order, along the last axis."""
    keys = _bits.ordered(costs.view(jnp.int32)).min(axis=-1)
    return _bits.ordered(keys).view(jnp.float32)


def take(vectors: Array, indices: Array) -> Array:
    """Each query's vectors, from its own cloud. An index past the end gets the last."""
    return over_rows(partial(jnp.take, axis=0, mode="clip"), vectors.ndim - 2)(vectors, indices)


def _for_each_query(array: Array, queries: Array, vectors: Array) -> Array:
    """Gives an array that starts with the clouds' axes a unit axis for each of the rows'."""
    return lax.expand_dims(array, range(vectors.ndim - 2, queries.ndim - 1))


def center(vectors: Array, axis_name: Hashable | None) -> Array:
    """The mean, without bad vectors. Integers get an integer, which keeps their ties exact."""
    counts = (abs(vectors) <= _MOST_AVERAGED).all(axis=-1, keepdims=True)
    good = jnp.where(counts, vectors, 0)
    has_fraction = (good != jnp.round(good)).any(axis=0)
    sums = good.sum(axis=0), counts.sum(axis=0, dtype=good.dtype), has_fraction.astype(good.dtype)
    total, count, fractions = sums if axis_name is None else lax.psum(sums, axis_name)
    mean = total / jnp.maximum(count, 1)
    return jnp.where(fractions > 0, mean, jnp.round(mean))


class Terms(NamedTuple):
    """A cost is its vector's bias, plus what a kernel or XLA makes of the query and the vector."""

    queries: Array
    vectors: Array
    biases: Array  # (*clouds, n), and NaN for padding.
    ceilings: Array  # Like the biases: the cost that stands for a NaN.

    @classmethod
    def unbiased(cls, queries: Array, vectors: Array, real: Array) -> "Terms":
        nans = jnp.full_like(vectors[..., 0], jnp.nan, jnp.float32)
        return cls(queries, vectors, jnp.where(real, 0, nans), nans)

    @classmethod
    def expanded(
        cls, metric: str, queries: Array, vectors: Array, real: Array, origin: Array | None
    ) -> "Terms":
        """For a product. A distance ranks as |v|² / 2 - q · v, measured from any `origin`.

        An infinite distance can come out of that as a NaN, so there the ceiling is infinity. A
        query that is not finite becomes a NaN, which gives every vector its ceiling.
        """
        dtype = product_dtype(queries.dtype, vectors.dtype)
        if origin is not None:
            queries = _widely(jnp.subtract, queries, _for_each_query(origin, queries, vectors))
            vectors = _widely(jnp.subtract, vectors, origin[..., None, :])
        queries, vectors = -queries.astype(dtype), vectors.astype(dtype)
        if metric == "dot":
            return cls.unbiased(queries, vectors, real)
        queries = jnp.where(jnp.isfinite(queries).all(axis=-1, keepdims=True), queries, jnp.nan)
        biases = jnp.where(real, scores("dot", vectors, vectors) / 2, jnp.nan)
        ceilings = jnp.where(jnp.isnan(biases), jnp.nan, jnp.full_like(biases, jnp.inf))
        return cls(queries, vectors, biases, ceilings)

    def differences(self) -> Array:
        return scores("l2", self.queries[..., None, :], self._spread(self.vectors))

    def products(self) -> Array:
        clouds = tuple(range(self.vectors.ndim - 2))
        axes = ((self.queries.ndim - 1,), (self.vectors.ndim - 1,)), (clouds, clouds)
        return lax.dot_general(self.queries, self.vectors, axes, lax.Precision.HIGHEST, jnp.float32)

    def costs(self, unbiased: Array, indices: Array | None = None) -> Array:
        """From the differences or the products, of all the vectors or of each query's `indices`."""
        biases, ceilings = (
            self._spread(it) if indices is None else take(it[..., None], indices)[..., 0]
            for it in (self.biases, self.ceilings)
        )
        return ranked(unbiased + biases, ceilings)

    def _spread(self, array: Array) -> Array:
        return _for_each_query(array, self.queries, self.vectors)
