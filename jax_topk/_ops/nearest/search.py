"""`search`: each query's k best vectors and their scores, in bounded memory.

    vectors   | chunk 0          | chunk 1          | chunk 2    |
    keys      | c c c c c c c c  | c c c c c c c c  | c c c c c  |   one for each group
    best        k groups ------->  k groups ------->  k groups
    winners     those groups' vectors, in index order, scored directly and ranked again

With the kernels a group is several consecutive vectors, and its key is the least of their costs.
With XLA alone it is one vector. Earlier groups come first in every merge, so they win its ties.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import batching

from jax_topk._ops.nearest import ways
from jax_topk._ops.nearest.options import Search
from jax_topk._ops.nearest.parts import in_parts, shares_of
from jax_topk._ops.operation import Arrays, Launch, Operation
from jax_topk._plans import nearest as plans
from jax_topk._reference import distances, plain
from jax_topk._runtime import manifest

_USUAL_QUERIES, _USUAL_N = 1024, 2**20  # What a symbolic size is planned for. Any other is right.
_is_symbolic = jax.export.is_symbolic_dim
_XLA_WAYS = {"direct": ways.Direct, "product": ways.Product}


def _problem(
    options: Search, platform: str | None, queries: Array, vectors: Array
) -> plans.Problem:
    def size(usual: int, *sizes: Any) -> int:
        return math.prod(usual if _is_symbolic(it) else it for it in sizes)

    *clouds, n, d = vectors.shape
    is_half = queries.dtype == vectors.dtype and vectors.dtype.name in ("bfloat16", "float16")
    has_room = platform != "cpu" and not _is_symbolic(n)  # A CPU makes more copies.
    rows = queries.shape[len(clouds) : -1]
    last = size(1, *rows[-1:])
    return plans.Problem(
        metric=options.metric,
        dtype=vectors.dtype.name if is_half else "float32",
        room=2 * d * vectors.dtype.itemsize * has_room,
        clouds=size(1, *clouds),
        queries=size(_USUAL_QUERIES, *rows),
        n=size(max(_USUAL_N, options.k), n),
        d=d,
        k=options.k,
        is_aligned=queries.ndim == vectors.ndim
        and not any(_is_symbolic(it) or it % plans.TILE_STEP for it in (queries.shape[-2], n)),
        adjacent=last // shares_of(last),
    )


def _plainly(options: Search, platform: str | None, **operands: Array) -> Arrays:
    queries, vectors = operands["queries"], operands["vectors"]
    method = plans.in_plain_jax(_problem(options, platform, queries, vectors))
    return _Searcher(_XLA_WAYS[method.way](options, method), vectors.shape[-1])(**operands)


def _on_kernels(options: Search, launch: Launch, **operands: Array) -> Arrays:
    queries, vectors = operands["queries"], operands["vectors"]
    if not _suit_kernels(queries, vectors):
        return _plainly(options, "cuda", **operands)
    method = plans.on_kernels(_problem(options, "cuda", queries, vectors), manifest.installed())
    way = (
        ways.Groups(options, method, method.kernel, launch)
        if method.kernel
        else _XLA_WAYS[method.way](options, method)
    )
    return _Searcher(way, held=0)(**operands)


def _suit_kernels(queries: Array, vectors: Array) -> bool:
    """Only a launch's count of rows may be symbolic. A row is a cloud, if there are several."""
    clouds = vectors.ndim - 2
    in_a_row = *vectors.shape[clouds:], *(queries.shape[clouds:] if clouds else ())
    return jnp.float64 not in (queries.dtype, vectors.dtype) and not any(
        map(_is_symbolic, in_a_row)
    )


class _Searcher(NamedTuple):
    way: ways.Direct
    held: int  # Elements of a candidate that XLA may write out. On a GPU it fuses their gather.

    def __call__(self, queries: Array, vectors: Array, origin: Array | None = None) -> Arrays:
        """One cloud is prepared once. Of several, a part prepares those that it has."""
        rows = self.way.method.rows
        if all(size == 1 for size in vectors.shape[:-2]):
            return in_parts(self._part, rows, [queries], self._prepared(vectors, origin))

        def part(queries: Array, *clouds: Any) -> Arrays:
            return self._part(queries, *self._prepared(*clouds))

        return in_parts(part, rows, [queries], [vectors, origin])

    def _prepared(self, vectors: Array, origin: Array | None) -> list[Any]:
        """The vectors to score, the origin, and their chunk if they make just one."""
        method = self.way.method
        n = vectors.shape[-2]
        is_one_chunk = not _is_symbolic(n) and n <= method.width * method.group
        whole = self.way.prepare(vectors, origin, None) if is_one_chunk else None
        return [self._padded(vectors), origin, whole]

    def _padded(self, x: Array) -> Array:
        """For scoring. The barrier keeps the padding out of that fusion, which it would slow."""
        padding = self.way.method.scored_padding
        return lax.optimization_barrier(plain.pad(x, padding, 0)) if padding else x

    def _part(
        self, queries: Array, vectors: Array, origin: Array | None, whole: ways.Chunk | None
    ) -> Arrays:
        options, method = self.way.options, self.way.method
        keys, groups = (
            self._best_of(queries, origin, whole)
            if whole
            else self._over_chunks(queries, vectors, origin)
        )
        if not method.scores_again(options.metric):
            return [keys if method.way == "direct" else options.by_score.keys(-keys), groups]
        most = plans.most_scored(options.k * method.group, self.held)
        groups = options.by_cost.in_order(groups, vectors.shape[-2], method.group)
        return in_parts(self._winners, most, [self._padded(queries), groups], [vectors])

    def _best_of(self, queries: Array, origin: Array | None, chunk: ways.Chunk) -> Arrays:
        """The best groups' keys, and their places in the chunk."""
        is_final = not self.way.method.scores_again(self.way.options.metric)
        return self.way.ranking.best(self.way.keys(queries, origin, chunk), sorted=is_final)

    def _over_chunks(self, queries: Array, vectors: Array, origin: Array | None) -> Arrays:
        """The best groups' keys and their indices.

        Chunks have one length, and each starts a group. So the last one overlaps the one before,
        and each of the others may end in part of a group. Those vectors count as padding.
        """
        way, group = self.way, self.way.method.group
        n = vectors.shape[-2]
        length = way.method.width * group - (-n % group if group > 1 else 0)
        stride = length - length % group
        length = jax.core.min_dim(length, n)
        steps = (n - length + stride - 1) // stride + 1

        def with_chunk(best: Arrays, step: Array) -> tuple[Arrays, None]:
            start = jnp.minimum(step * stride, n - length)
            places = lax.broadcast_to_rank(jnp.arange(length, dtype=jnp.int32), vectors.ndim - 1)
            real = (places >= step * stride - start) & ((places < stride) | (step == steps - 1))
            chunk = way.prepare(lax.dynamic_slice_in_dim(vectors, start, length, -2), origin, real)
            keys, groups = self._best_of(queries, origin, chunk)
            new = way.ranking.keys(keys), groups + start // group  # Padding's NaN may be another.
            keys, groups = (jnp.concatenate(it, axis=-1) for it in zip(best, new, strict=True))
            merged = way.ranking.winners(keys, groups)
            return [jnp.where(step == 0, *it) for it in zip(new, merged, strict=True)], None

        blank = way.options.blank(queries)
        return lax.scan(with_chunk, blank, jnp.arange(steps, dtype=jnp.int32))[0]

    def _winners(self, queries: Array, groups: Array, vectors: Array) -> Arrays:
        """A last group that is short starts early, and the vectors that it gains are padding."""
        options, size = self.way.options, self.way.method.group
        n = vectors.shape[-2]
        firsts = groups if size == 1 else jnp.minimum(groups * size, n - size)
        taken = distances.take(vectors, firsts, size)
        keys = options.by_score.keys(distances.scores(options.metric, queries[..., None, :], taken))
        if size > 1 and n % size:
            gained = jnp.repeat(groups * size - firsts, size, axis=-1)
            keys = options.by_score.without(keys, plain.places_in_row(keys) % size < gained)
        scores, places = options.by_score.best(keys)
        winners = jnp.take_along_axis(firsts, places // size, -1, mode="clip")
        return [scores, winners + places % size]


class _OverClouds(Operation):
    """`vectors` and any `origin` have only the first of the queries' leading axes."""

    def _batch(self, axis: Any, operands: Arrays, dims: Sequence[Any], **params: Any) -> Any:
        """Mapped vectors are one more axis of clouds. Mapped queries alone share their vectors."""
        queries, vectors, *_ = operands
        place = None
        if any(dim is not None for dim in dims[1:]):
            place = 0
            front = partial(batching.bdim_at_front, mesh_axis=axis.explicit_mesh_axis)
            operands = [front(*it, axis.size) for it in zip(operands, dims, strict=True)]
        elif dims[0] is not None:
            place = vectors.ndim - 2
            operands = [jnp.moveaxis(queries, dims[0], place), *operands[1:]]
        return self.primitive.bind(*operands, **params), [place, place]


search = _OverClouds(
    "jax_topk_search", Search.results, _plainly, _on_kernels, ways.SHARED, composed=True
)
