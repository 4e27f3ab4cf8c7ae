"""`jax_topk.nearest`."""

from collections.abc import Hashable
from typing import Literal

import jax
from jax import Array
from jax.typing import ArrayLike

from jax_topk import _checks
from jax_topk._ops import sharding
from jax_topk._ops.fallback import Dispatch
from jax_topk._ops.nearest import sharded
from jax_topk._ops.nearest.scores import Search

_run = jax.jit(sharding.under_own_mesh(sharded.nearest), static_argnums=(0, 1))


def nearest(
    queries: ArrayLike,
    vectors: ArrayLike,
    k: int,
    *,
    metric: Literal["l2", "dot"] = "l2",
    where: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    implementation: Literal["cuda", "xla"] | None = None,
) -> tuple[Array, Array]:
    """Returns the float32 scores and the int32 indices of each query's k best vectors, best first.

    The result is that of scoring every pair in float32, whatever the data, in memory that does not
    grow with the number of pairs. Ties go to the lowest index, and a NaN score ranks last. The
    scores are differentiable in both inputs.

    Args:
      queries: A floating-point array of shape (..., d).
      vectors: A floating-point array of shape (N, d). For a batch of sets, use `jax.vmap`.
      k: How many to find: a static integer from 0 to N.
      metric: `"l2"` gives squared distances, ascending. `"dot"` gives inner products, descending.
      where: A bool array of shape (N,). Only the vectors where it is true can win. If fewer than k
        are, the other winners have the index -1, the worst score (inf or -inf) and no gradient.
      axis_name: In `shard_map` or `vmap`, the named axis that the vectors are split over. Indices
        are then global, and every shard gets the same result.
      implementation: As for `topk`.

    Example:
      >>> import jax.numpy as jnp, jax_topk
      >>> points = jnp.array([[0.0, 0.0], [3.0, 4.0], [1.0, 0.0]])
      >>> distances, indices = jax_topk.nearest(jnp.array([3.0, 3.0]), points, 2)
      >>> distances.tolist(), indices.tolist()
      ([1.0, 13.0], [1, 2])
    """
    queries = _checks.floating_array("queries", queries)
    vectors = _checks.floating_array("vectors", vectors)
    _check_shapes(queries, vectors)
    where = None if where is None else _checked_subset(where, vectors)
    n = vectors.shape[0] * _checks.shards(axis_name)
    k = _checks.static_integer("k", k)
    if not jax.export.is_symbolic_dim(n) and n > 2**31:
        raise ValueError(f"there can be 2**31 vectors, for int32 indices, but there are {n}")
    if not 0 <= k <= n:
        raise ValueError(f"k must be from 0 to the number of vectors, {n}, but is {k}")
    _checks.one_of("metric", metric, ("l2", "dot"))
    _checks.one_of("implementation", implementation, (None, "cuda", "xla"))
    options = Search(k, metric, Dispatch.here(implementation, vectors))
    scores, indices = _run(options, axis_name, queries, vectors, where)
    return scores, indices


def _check_shapes(queries: Array, vectors: Array) -> None:
    if vectors.ndim != 2:
        raise ValueError(
            f"vectors must have shape (N, d), but has {vectors.shape}. For a batch of sets of "
            "vectors, use jax.vmap."
        )
    d = vectors.shape[1]
    if queries.shape[-1] != d:
        raise ValueError(
            f"queries and vectors must have the same width, but have {queries.shape[-1]} and {d}"
        )
    if jax.export.is_symbolic_dim(d) or d == 0:
        raise ValueError(f"the width of vectors must be fixed and at least 1, but is {d}")


def _checked_subset(where: ArrayLike, vectors: Array) -> Array:
    array = _checks.real_setting("where", where)
    if array.dtype != bool:
        raise TypeError(f"where must be a bool array, but is {array.dtype}")
    if array.shape != vectors.shape[:1]:
        raise ValueError(
            f"where must have an entry for each vector, in the shape {vectors.shape[:1]}, but has "
            f"{array.shape}. For a subset that differs between queries, use jax.vmap."
        )
    return array
