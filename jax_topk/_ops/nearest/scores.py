"""Exact scores, and their order.

`vectors` is (*clouds, n, d) and `queries` is (*clouds, *rows, d). A missing winner has index -1.
"""

import operator
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_topk._ops.fallback import Dispatch
from jax_topk._ops.operation import Arrays
from jax_topk._ops.topk.select import Selection, select
from jax_topk._plans.problem import last_nan
from jax_topk._reference import plain
from jax_topk._runtime.custom_call import Column

_FOLD = 8  # Terms that are added by name, since XLA would give each of them its own thread.
_LEAST_VECTORIZED = 32  # From this d on, a CPU vectorizes along the sum, and so treats all alike.


class Search(NamedTuple):
    k: int
    metric: str
    dispatch: Dispatch

    @property
    def is_l2(self) -> bool:
        return self.metric == "l2"

    @property
    def worst(self) -> float:
        return jnp.inf if self.is_l2 else -jnp.inf

    def results(self, **_: Any) -> list[Column]:
        return [Column("scores", self.k, jnp.float32), Column("indices", self.k, jnp.int32)]

    def missing(self, queries: Array) -> Arrays:
        shape = *queries.shape[:-1], self.k
        fills = (self.worst, jnp.float32), (-1, jnp.int32)
        return [jnp.full_like(queries, fill, dtype, shape) for fill, dtype in fills]

    def least(self, keys: Array, count: int, sorted: bool) -> Arrays:
        """In IEEE total order, with their places."""
        return select(Selection(count, False, True, sorted, self.dispatch), x=keys)

    def ranked(self, scores: Array, allowed: Array | None) -> Arrays:
        """The k best scores and their places. Those that are not allowed come after any NaN."""
        keys = as_keys(scores, jnp.nan if self.is_l2 else -jnp.nan)
        if allowed is not None:
            keys = jnp.where(allowed, keys.view(jnp.int32), last_nan(self.is_l2)).view(jnp.float32)
        return select(Selection(self.k, False, self.is_l2, True, self.dispatch), x=keys)

    def best(self, scores: Array, indices: Array | None, allowed: Array | None) -> Arrays:
        """The winners among candidates whose equal scores come in index order."""
        scores, places = self.ranked(scores, allowed)
        indices = places if indices is None else plain.gather(indices, places)
        if allowed is None:
            return [scores, indices]
        exists = scores.view(jnp.int32) != last_nan(self.is_l2)
        return [jnp.where(exists, scores, self.worst), jnp.where(exists, indices, -1)]


class Chunk(NamedTuple):
    """Consecutive vectors of each cloud. The kernels read them where they lie."""

    vectors: Array  # All of them.
    start: Array | None  # None if the chunk is all of them.
    length: Any
    allowed: Array | None  # (*clouds, length)
    to_beat: Array | None = None  # Each query's k-th score in the earlier chunks, or a NaN.

    def sliced(self) -> Array:
        if self.start is None:
            return self.vectors
        return lax.dynamic_slice_in_dim(*_tied(self.vectors, self.start), self.length, -2)

    def for_rows(self, queries: Array, array: Array) -> Array:
        """Gives an array that starts with the clouds' axes a unit axis for each of the rows'."""
        return lax.expand_dims(array, range(self.vectors.ndim - 2, queries.ndim - 1))


def as_keys(x: Array, for_nan: float) -> Array:
    """Makes both zeros one, and all NaNs one."""
    return jnp.where(jnp.isnan(x), for_nan, jnp.where(x == 0, 0, x))


def widened(*arrays: Array) -> list[Array]:
    dtype = jnp.float64 if any(it.dtype == jnp.float64 for it in arrays) else jnp.float32
    return [it.astype(dtype) for it in arrays]


def as_given(x: Array) -> Array:
    """XLA drops a caller's rounding if a widening follows, and only some steps would see it."""
    return lax.optimization_barrier(x) if x.dtype.itemsize < 4 else x


def terms(metric: str, queries: Array, vectors: Array) -> Array:
    queries, vectors = widened(queries, vectors)
    return jnp.square(queries - vectors) if metric == "l2" else queries * vectors


def exact(metric: str, is_gpu: bool, queries: Array, vectors: Array) -> Array:
    """The scores along the last axis of two arrays that broadcast together."""
    each = terms(metric, queries, vectors)
    *rows, d = each.shape
    if d <= _FOLD:
        return _by_name(each).astype(jnp.float32)
    if is_gpu and d.bit_count() == 1:  # At other widths, folding would waste most of a warp.
        each = _by_name(each.reshape(*rows, d // _FOLD, _FOLD))
    elif is_gpu or d < _LEAST_VECTORIZED:
        each = _rounded(each)
    return each.sum(axis=-1).astype(jnp.float32)


def _by_name(terms: Array) -> Array:
    return reduce(operator.add, map(_rounded, jnp.unstack(terms, axis=-1)))


def _rounded(terms: Array) -> Array:
    """A compiler may fuse a product into the sum for only some vectors, and copies would not tie.

    It cannot do so through a selection.
    """
    return jnp.where(jnp.isnan(terms), -terms, terms)


def take(array: Array, clouds: int, indices: Array) -> Array:
    """For each query, these entries of its own cloud's axis of vectors."""
    return plain.over_rows(partial(jnp.take, axis=0, mode="clip"), clouds)(*_tied(array, indices))


def _tied(array: Array, index: Array) -> tuple[Array, Array]:
    """On a CPU, jax 0.10 widens a 16-bit array to index it, and would do so ahead of a loop."""
    return lax.optimization_barrier((array, index)) if array.dtype.itemsize < 4 else (array, index)
