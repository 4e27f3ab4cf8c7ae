"""Three ways to give each query a key for each group of a chunk's vectors.

A way prepares the vectors once, for every part of the queries. All but `Direct` give costs: for
"dot" the negated product, and for "l2" |v|² / 2 - q · v, measured from any `origin`. The first term
is the vector's bias, and is NaN for padding.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_topk._ops.nearest.options import Ranking, Search
from jax_topk._ops.nearest.parts import shares_of
from jax_topk._ops.operation import Launch
from jax_topk._plans import nearest as plans
from jax_topk._reference import distances, plain
from jax_topk._runtime.custom_call import Column
from jax_topk._runtime.manifest import Kernel

SHARED = "vectors", "biases", "ceilings"


class Chunk(NamedTuple):
    vectors: Array
    biases: Array | None  # None if all are zero.
    ceilings: Array | None = None  # For each group, the cost that stands for a NaN.


@dataclass(frozen=True)
class Direct:
    """XLA scores each pair by itself. The other ways replace these three steps."""

    options: Search
    method: plans.Method

    @property
    def ranking(self) -> Ranking:
        return self.options.by_score

    def prepare(self, vectors: Array, origin: Array | None, real: Array | None) -> Chunk:
        """The vectors that are not `real` count as padding."""
        return Chunk(vectors, None if real is None else _biases("dot", vectors, real))

    def keys(self, queries: Array, origin: Array | None, chunk: Chunk) -> Array:
        spread = partial(_for_each_query, queries, chunk.vectors)
        score = _together if self.method.together else distances.scores
        scores = score(self.options.metric, queries[..., None, :], spread(chunk.vectors))
        return self.ranking.keys(scores if chunk.biases is None else scores + spread(chunk.biases))


@dataclass(frozen=True)
class _ByCost(Direct):
    @property
    def ranking(self) -> Ranking:
        return self.options.by_cost

    def _factor(self, x: Array, origin: Array | None, negated: bool) -> Array:
        """Queries or vectors, as one side of the product."""
        if origin is not None:
            origin = lax.expand_dims(origin, range(origin.ndim - 1, x.ndim - 1))
            x = distances.widely(jnp.subtract, x, origin)
        x = x.astype(self.method.dtype)
        return -x if negated else x

    def _vectors(self, vectors: Array, origin: Array | None) -> Array:
        return self._factor(vectors, origin, self.method.negates_vectors)

    def _queries(self, queries: Array, origin: Array | None) -> Array:
        """For "l2", one that is not finite gets a NaN, so that all its costs are alike."""
        queries = self._factor(queries, origin, not self.method.negates_vectors)
        if self.options.metric == "dot":
            return queries
        return jnp.where(jnp.isfinite(queries), queries, jnp.nan)


@dataclass(frozen=True)
class Product(_ByCost):
    """XLA multiplies. A pass over its products can cost more than they do, so most take none.

    An infinite vector's distance must not come out as a NaN, which would rank too late. For many
    queries, it is multiplied as zeros. For a few, a pass mends its costs.
    """

    def prepare(self, vectors: Array, origin: Array | None, real: Array | None) -> Chunk:
        metric, method = self.options.metric, self.method
        vectors = self._vectors(vectors, origin)
        biases = None if metric == "dot" and real is None else _biases(metric, vectors, real)
        if metric == "l2" and not method.mends_costs:
            vectors = jnp.where(jnp.isfinite(vectors), vectors, 0)
        return Chunk(self._terms(vectors, (0, 1, 0)), biases)

    def keys(self, queries: Array, origin: Array | None, chunk: Chunk) -> Array:
        queries = lax.optimization_barrier(queries)  # The host would fold constants to other NaNs.
        queries = self._terms(self._queries(queries, origin), (1, 0, 0))
        vectors = chunk.vectors
        clouds = tuple(range(vectors.ndim - 2))
        axes = ((queries.ndim - 1,), (vectors.ndim - 1,)), (clouds, clouds)
        costs = lax.dot_general(queries, vectors, axes, lax.Precision.HIGHEST, jnp.float32)
        if chunk.biases is not None:
            biases = _for_each_query(queries, vectors, chunk.biases)
            costs += biases
            if self.method.mends_costs:
                return distances.as_keys(costs, _ceilings(biases))
        # A GPU's sums start from +0, and its arithmetic makes only positive NaNs.
        return lax.platform_dependent(costs, cuda=lambda it: it, default=self.ranking.keys)

    def _terms(self, x: Array, parts: tuple[int, ...]) -> Array:
        """If split, the two small terms come first, so that the large one cannot swallow them."""
        if not self.method.splits:
            return x
        halves = _high_and_low(plain.pad(x, -x.shape[-1] % self.method.step, 0))
        return jnp.concatenate([halves[it] for it in parts], axis=-1)


@dataclass(frozen=True)
class Groups(_ByCost):
    """A kernel writes only the least cost of each group."""

    kernel: Kernel
    launch: Launch

    @property
    def _by_differences(self) -> bool:
        return self.kernel["kind"] == "differences"

    def prepare(self, vectors: Array, origin: Array | None, real: Array | None) -> Chunk:
        *clouds, n, _ = vectors.shape
        width, group = self.method.width, self.method.group
        metric = "dot" if self._by_differences else self.options.metric  # Those have no bias.
        vectors = vectors if self._by_differences else self._vectors(vectors, origin)
        vectors = self._padded(vectors)
        biases = plain.pad(_biases(metric, vectors, real), width * group - n, jnp.nan)
        ceilings = jnp.full_like(biases[..., :width], jnp.nan)
        if metric == "l2":  # As integers, infinity is less than a NaN.
            ceilings = _ceilings(biases).view(jnp.int32).reshape(*clouds, width, group).min(axis=-1)
        return Chunk(self._rows(vectors), biases, ceilings)

    def keys(self, queries: Array, origin: Array | None, chunk: Chunk) -> Array:
        *clouds, n, row = chunk.vectors.shape
        width = self.method.width
        queries = queries if self._by_differences else self._queries(queries, origin)
        queries = self._rows(self._padded(queries))
        count = math.prod(queries.shape[len(clouds) : -1]) if clouds else None
        (minima,) = self.launch(
            partial(plans.plan, self.method, n, count),
            [Column("minima", (count or 1) * width, jnp.float32)],
            queries=queries.reshape(*clouds, count * row) if count else queries,
            **chunk._replace(vectors=chunk.vectors.reshape(*clouds, n * row))._asdict(),
        )
        return minima.reshape(*queries.shape[:-1], width)

    def _padded(self, x: Array) -> Array:
        x = x.astype(jnp.float32) if self._by_differences else x
        return plain.pad(x, self.kernel["row_bytes"] // x.dtype.itemsize - x.shape[-1], 0)

    def _rows(self, x: Array) -> Array:
        """Vectors or queries, as the kernel reads them."""
        return jnp.concatenate(_high_and_low(x), axis=-1) if self.method.splits else x


def _together(metric: str, queries: Array, vectors: Array) -> Array:
    """`distances.scores`, with one reading of the vectors for each device's share of an axis."""
    *rows, count, _, d = queries.shape
    shares = shares_of(count)
    apart = jnp.unstack(queries.reshape(*rows, shares, count // shares, 1, d), axis=-3)
    scores = jnp.stack(distances.scores_together(metric, apart, vectors), axis=-2)
    return scores.reshape(*rows, count, vectors.shape[-2])


def _for_each_query(queries: Array, vectors: Array, array: Array) -> Array:
    """Gives an array that starts with the clouds' axes a unit axis for each of the rows'."""
    return lax.expand_dims(array, range(vectors.ndim - 2, queries.ndim - 1))


def _biases(metric: str, vectors: Array, real: Array | None) -> Array:
    wide = vectors.astype(jnp.float32)
    zeros = jnp.zeros_like(wide[..., 0])
    biases = distances.scores("dot", wide, wide / 2) if metric == "l2" else zeros
    return biases if real is None else jnp.where(real, biases, jnp.nan)


def _ceilings(biases: Array) -> Array:
    """A distance whose cost is a NaN is infinite, unless its vector has a NaN."""
    return jnp.where(jnp.isnan(biases), jnp.nan, jnp.full_like(biases, jnp.inf))


def _high_and_low(x: Array) -> list[Array]:
    """A float32 as the sum of two bfloat16."""
    high = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)  # XLA would drop a cast.
    # An infinity goes in the low part, which meets only the other side's high part.
    high = jnp.where(jnp.isfinite(high), high, 0)
    return [it.astype(jnp.bfloat16) for it in (high, x - high)]
