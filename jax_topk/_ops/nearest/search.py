"""`search`: each query's k best vectors and their scores, in bounded memory.

    vectors   | chunk 0          | chunk 1          | chunk 2    |
    costs     | c c c c c c c c  | c c c c c c c c  | c c c c c  |   one for each group
    best        k groups ------->  k groups ------->  k groups
    winners     those groups' vectors, in index order, scored directly and ranked again

With the kernels a group is several consecutive vectors, and its cost is the least of theirs. With
XLA alone it is one vector. Earlier groups come first in every merge, so they win its ties.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import batching

from jax_topk._ops.nearest import chunk
from jax_topk._ops.nearest.options import Search
from jax_topk._ops.nearest.parts import in_parts
from jax_topk._ops.operation import Arrays, Launch, Operation
from jax_topk._plans import nearest as plans
from jax_topk._reference import distances
from jax_topk._reference.distances import Terms
from jax_topk._runtime import manifest

_USUAL_QUERIES, _USUAL_N = 1024, 2**20  # What a symbolic size is planned for. Any other is right.
_is_symbolic = jax.export.is_symbolic_dim


def _problem(
    options: Search, platform: str | None, queries: Array, vectors: Array
) -> plans.Problem:
    def size(usual: int, *sizes: Any) -> int:
        return math.prod(usual if _is_symbolic(it) else it for it in sizes)

    *clouds, n, d = vectors.shape
    return plans.Problem(
        metric=options.metric,
        dtype=distances.product_dtype(queries.dtype, vectors.dtype),
        room=0 if platform == "cpu" else 2 * d * vectors.dtype.itemsize,  # A CPU makes more copies.
        clouds=size(1, *clouds),
        queries=size(_USUAL_QUERIES, *queries.shape[len(clouds) : -1]),
        n=size(max(_USUAL_N, options.k), n),
        d=d,
        k=options.k,
    )


def _plainly(options: Search, platform: str | None, **operands: Array) -> Arrays:
    queries, vectors = operands["queries"], operands["vectors"]
    return _Searcher(options, plans.by_xla(_problem(options, platform, queries, vectors)))(
        **operands
    )


def _on_kernels(options: Search, launch: Launch, **operands: Array) -> Arrays:
    queries, vectors = operands["queries"], operands["vectors"]
    problem, method = _problem(options, "cuda", queries, vectors), None
    # The kernels for groups have run on the emulator alone, so they serve only on request.
    if options.dispatch.implementation == "cuda" and _suit_kernels(queries, vectors):
        method = plans.by_kernel(problem, manifest.installed())
    return _Searcher(options, method or plans.by_xla(problem), launch)(**operands)


def _suit_kernels(queries: Array, vectors: Array) -> bool:
    """Only a launch's count of rows may be symbolic. A row is a cloud, if there are several."""
    clouds = vectors.ndim - 2
    in_a_row = *vectors.shape[clouds:], *(queries.shape[clouds:] if clouds else ())
    return jnp.float64 not in (queries.dtype, vectors.dtype) and not any(
        map(_is_symbolic, in_a_row)
    )


class _Searcher(NamedTuple):
    options: Search
    method: plans.Method
    launch: Launch | None = None

    def __call__(self, queries: Array, vectors: Array, origin: Array | None = None) -> Arrays:
        return in_parts(self._part, self.method.rows, [queries], [vectors, origin])

    def _part(self, queries: Array, vectors: Array, origin: Array | None) -> Arrays:
        costs, groups = self._best_groups(queries, vectors, origin)
        if self.method.costs_are_scores:
            return [costs, groups]
        most = plans.most_scored(self.options.k * self.method.group, vectors.shape[-1])
        candidates = [queries, self.options.in_order(groups)]
        return in_parts(self._winners, most, candidates, [vectors])

    def _best_groups(self, queries: Array, vectors: Array, origin: Array | None) -> Arrays:
        """Their costs and their indices.

        Chunks have one length, and each starts a group. So the last one overlaps the one before,
        and each of the others may end in part of a group. Those vectors count as padding.
        """
        options, group, n = self.options, self.method.group, vectors.shape[-2]
        length = self.method.width * group - (-n % group if group > 1 else 0)
        stride = length - length % group

        def best_of(vectors: Array, real: Array) -> Arrays:
            if self.method.by_differences:
                terms = Terms.unbiased(queries, vectors, real)
            else:
                terms = Terms.expanded(options.metric, queries, vectors, real, origin)
            return chunk.best_groups(options, self.method, terms, self.launch)

        if not _is_symbolic(n) and n <= length:
            return best_of(vectors, jnp.array(True))
        length = jax.core.min_dim(length, n)
        steps = (n - length + stride - 1) // stride + 1

        def with_chunk(best: Arrays, step: Array) -> tuple[Arrays, None]:
            start = jnp.minimum(step * stride, n - length)
            places = lax.broadcast_to_rank(jnp.arange(length, dtype=jnp.int32), vectors.ndim - 1)
            real = (places >= step * stride - start) & ((places < stride) | (step == steps - 1))
            costs, groups = best_of(lax.dynamic_slice_in_dim(vectors, start, length, -2), real)
            new = costs, groups + start // group
            costs, groups = (jnp.concatenate(it, axis=-1) for it in zip(best, new, strict=True))
            merged = options.winners(costs, groups, costs)
            return [jnp.where(step == 0, *it) for it in zip(new, merged, strict=True)], None

        return lax.scan(with_chunk, options.blank(queries), jnp.arange(steps, dtype=jnp.int32))[0]

    def _winners(self, queries: Array, groups: Array, vectors: Array) -> Arrays:
        metric, indices = self.options.metric, chunk.members(groups, self.method.group)
        scores = distances.scores(metric, queries[..., None, :], distances.take(vectors, indices))
        is_real = indices <= vectors.shape[-2] - 1
        costs = jnp.where(is_real, distances.costs_of(metric, scores), jnp.nan)
        return self.options.winners(scores, indices, costs)


class _OverClouds(Operation):
    """`vectors` and any `origin` have only the first of the queries' leading axes."""

    def _batch(self, axis: Any, operands: Arrays, dims: Sequence[Any], **params: Any) -> Any:
        """Mapped vectors are one more axis of clouds. Mapped queries alone share their vectors."""
        queries, vectors, *_ = operands
        place = None
        if any(dim is not None for dim in dims[1:]):
            place, front = 0, partial(batching.bdim_at_front, mesh_axis=axis.explicit_mesh_axis)
            operands = [front(*it, axis.size) for it in zip(operands, dims, strict=True)]
        elif dims[0] is not None:
            place = vectors.ndim - 2
            operands = [jnp.moveaxis(queries, dims[0], place), *operands[1:]]
        return self.primitive.bind(*operands, **params), [place, place]


search = _OverClouds(
    "jax_topk_search", Search.results, _plainly, _on_kernels, chunk.SHARED, composed=True
)
