"""`search`: each query's k best vectors and their scores, in bounded memory.

for each part of the queries:
    for each chunk of the vectors:
        filter    a cheap product gives each group of vectors a lower bound of its costs
        refine    exact scores decide among all that the bounds cannot rule out
        merge     with the winners so far, which come first and so win the ties
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import batching

from jax_topk._ops.nearest import plain
from jax_topk._ops.nearest.kernels import SHARED, Kernels
from jax_topk._ops.nearest.parts import in_parts
from jax_topk._ops.nearest.scores import Chunk, Search, as_given
from jax_topk._ops.operation import Arrays, Launch, Operation
from jax_topk._plans.nearest import method as plans
from jax_topk._plans.nearest.method import Method, Problem
from jax_topk._plans.problem import FLOATS, ceil_div

_USUAL_QUERIES, _USUAL_N = 1024, 2**20  # What a symbolic size is planned for. Any other is right.
_MOST_REPEATED = 2**25  # Bytes of copies of one set of vectors, if each `where` gets its own.
_is_symbolic = jax.export.is_symbolic_dim


def _problem(
    options: Search, is_gpu: bool, launch: Launch | None, queries: Array, vectors: Array
) -> Problem:
    def size(usual: int, *sizes: Any) -> int:
        return math.prod(usual if _is_symbolic(it) else it for it in sizes)

    *clouds, n, d = vectors.shape
    rows = queries.shape[len(clouds) : -1]
    # Only a launch's count of rows may be symbolic. A row is a cloud, if there are several.
    is_fixed = not any(map(_is_symbolic, (n, *(rows if clouds else ()))))
    has_kernels = bool(launch) and is_fixed and jnp.float64 not in (queries.dtype, vectors.dtype)
    return Problem(
        options.metric,
        queries.dtype.name,
        vectors.dtype.name,
        size(1, *clouds),
        size(_USUAL_QUERIES, *rows),
        size(max(_USUAL_N, options.k), n),
        d,
        options.k,
        is_gpu,
        has_kernels,
        has_wgmma=launch is not None and has_kernels and launch.runs_only_on("sm_90"),
    )


def _search(
    options: Search,
    launch: Launch | None,
    is_gpu: bool,
    queries: Array,
    vectors: Array,
    where: Array | None = None,
) -> Arrays:
    queries, vectors = as_given(queries), as_given(vectors)
    problem = _problem(options, is_gpu, launch, queries, vectors)
    method = plans.method_for(problem)

    def part(queries: Array, vectors: Array, where: Array | None) -> Arrays:
        is_centred = options.is_l2 and method.filter not in ("direct", "differences")
        centre = plain.centre_of(vectors, where) if is_centred else None
        clouds = math.prod(it for it in vectors.shape[:-2] if not _is_symbolic(it))
        piece = replace(problem, clouds=clouds, n=method.length)
        in_chunk = options._replace(k=min(options.k, method.length))
        step = partial(_in_chunk, in_chunk, launch, piece, method, queries, centre)
        return _over_chunks(options, step, method.length, queries, vectors, where)

    return in_parts(part, method.rows, method.cuts_clouds, [queries], [vectors, where])


def _in_chunk(
    options: Search,
    launch: Launch | None,
    problem: Problem,
    method: Method,
    queries: Array,
    centre: Array | None,
    chunk: Chunk,
) -> Arrays:
    """The winners of one chunk, with indices that count from its start."""
    if method.filter == "direct":
        return plain.direct(options, problem, queries, chunk)
    least = chunk.length + method.listed if _is_symbolic(chunk.length) else None
    width = least or ceil_div(max(chunk.length, method.listed), 8) * 8  # A product likes eights.
    by_xla = partial(plain.bounds, problem, queries, chunk, centre, width)
    if not (launch and problem.refines_on_kernels):
        return plain.refine(options, problem, method.listed, queries, chunk, by_xla())
    if problem.dtype not in FLOATS:  # bfloat16 holds every narrower float.
        chunk = chunk._replace(vectors=chunk.sliced().astype(jnp.bfloat16), start=None)
        centre = None if centre is None else centre.astype(jnp.bfloat16)
    queries = queries if queries.dtype == chunk.vectors.dtype else queries.astype(jnp.float32)
    kernels = Kernels(launch, options, method, queries, chunk)
    return kernels.refine(by_xla() if method.filter == "xla" else kernels.bounds(centre))


def _over_chunks(
    options: Search,
    search: Callable[[Chunk], Arrays],
    most: int,
    queries: Array,
    vectors: Array,
    where: Array | None,
) -> Arrays:
    """Chunks have one length. So the last may start early, and then disallows what it repeats."""
    *clouds, n, _ = vectors.shape
    if not _is_symbolic(n) and n <= most:
        return search(Chunk(vectors, None, n, where))
    length = jax.core.min_dim(most, n)

    def with_chunk(best: Arrays, number: Array) -> tuple[Arrays, None]:
        first = number * most
        start, allowed = jnp.minimum(first, n - length), None
        if where is not None or _is_symbolic(n) or n % most:
            places = lax.broadcasted_iota(jnp.int32, (*clouds, length), len(clouds))
            allowed = places >= first - start
            if where is not None:
                allowed &= lax.dynamic_slice_in_dim(where, start, length, -1)
        to_beat = jnp.where(best[1][..., -1:] < 0, jnp.nan, best[0][..., -1:])
        scores, indices = search(Chunk(vectors, start, length, allowed, to_beat))
        new = scores, jnp.where(indices < 0, -1, indices + start)
        scores, indices = (jnp.concatenate(it, axis=-1) for it in zip(best, new, strict=True))
        return options.best(scores, indices, indices >= 0), None

    numbers = jnp.arange((n + most - 1) // most, dtype=jnp.int32)
    return lax.scan(with_chunk, options.missing(queries), numbers)[0]


def batched(axis: Any, operands: Arrays, dims: Sequence[Any], place: int) -> list[Array]:
    """Gives the operands the mapped axis at this place, but for those whose `dims` are False."""
    front = partial(batching.bdim_at_front, size=axis.size, mesh_axis=axis.explicit_mesh_axis)
    pairs = zip(operands, dims, strict=True)
    return [x if at is False else jnp.moveaxis(front(x, at), 0, place) for x, at in pairs]


class _OverClouds(Operation):
    """`vectors` and any `where` have only the first of the queries' leading axes."""

    def _batch(self, axis: Any, operands: Arrays, dims: Sequence[Any], **params: Any) -> Any:
        """Mapped queries share their vectors. Mapped vectors or a mapped `where` make clouds."""
        vectors, bind = operands[1], partial(self.primitive.bind, **params)
        if all(it is None for it in dims):
            return bind(*operands), [None, None]
        if all(it is None for it in dims[1:]):
            place, dims = vectors.ndim - 2, [dims[0], *[False] * len(dims[1:])]
            return bind(*batched(axis, operands, dims, place)), [place, place]
        copies = axis.size * vectors.size * vectors.dtype.itemsize
        if dims[1] is None and (_is_symbolic(copies) or copies > _MOST_REPEATED):
            queries, _, where = batched(axis, operands, [dims[0], False, dims[2]], 0)
            return lax.map(lambda it: bind(it[0], vectors, it[1]), (queries, where)), [0, 0]
        return bind(*batched(axis, operands, dims, 0)), [0, 0]


def _plainly(options: Search, platform: str | None, **operands: Array) -> Arrays:
    return _search(options, None, platform == "cuda", **operands)


def _on_kernels(options: Search, launch: Launch, **operands: Array) -> Arrays:
    return _search(options, launch, True, **operands)


search = _OverClouds(
    "jax_topk_search", Search.results, _plainly, _on_kernels, SHARED, composed=True
)
