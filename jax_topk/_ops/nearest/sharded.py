"""`search` with a derivative, over vectors that may be split by name, by type or by both.

Each shard searches its own vectors, and then all select among the joined winners. Those arrive by
shard, so ties fall as if unsharded.
"""

from collections.abc import Hashable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jax_topk._ops import sharding
from jax_topk._ops.exchange import join_bits, names_of, sum_of_slots
from jax_topk._ops.nearest import gradient
from jax_topk._ops.nearest.scores import Search
from jax_topk._ops.nearest.search import search
from jax_topk._ops.operation import Arrays
from jax_topk._reference import plain


def nearest(
    options: Search, axis_name: Hashable | None, queries: Array, vectors: Array, where: Array | None
) -> Arrays:
    queries, vectors = (
        sharding.with_whole_rows(sharding.plainly_sharded(it)) for it in (queries, vectors)
    )
    if 0 in (options.k, *queries.shape):  # Empty collectives crash XLA.
        return options.missing(queries)
    batch = sharding.spec_of(queries)
    split, _ = sharding.spec_of(vectors)
    if where is not None and (split or sharding.is_split(where)):
        where = sharding.reshard(where, sharding.on_mesh_of(vectors if split else where, split))
    over_names = partial(_over_names, options, (*names_of(axis_name), *names_of(split)))
    if split is None and not any(batch):
        return over_names(queries, vectors, where)
    # Every shard of the vectors must meet every query.
    free = [tuple(it for it in names_of(axes) if it not in names_of(split)) for axes in batch]
    met = sharding.on_mesh_of(vectors if split else queries, *(axes or None for axes in free))
    results = jax.shard_map(
        over_names,
        mesh=met.mesh,
        in_specs=(met.spec, jax.P(split, None), jax.P(split)),
        out_specs=met.spec,
        axis_names=frozenset(jax.tree.leaves((free, split))),
    )(sharding.reshard(queries, met), vectors, where)
    return [sharding.like(queries, it) for it in results]


def _over_names(
    options: Search,
    names: tuple[Hashable, ...],
    queries: Array,
    vectors: Array,
    where: Array | None,
) -> Arrays:
    if not names:
        return _local(options, queries, vectors, where)
    n = vectors.shape[0]
    scores, indices = _local(options._replace(k=min(options.k, n)), queries, vectors, where)
    join = partial(sum_of_slots, names)
    scores = join_bits(join, scores)
    indices = join(jnp.where(indices < 0, -1, indices + lax.axis_index(names) * n))
    ranks = options._replace(dispatch=options.dispatch.quiet())
    places = ranks.ranked(lax.stop_gradient(scores), None if where is None else indices >= 0)[1]
    return [plain.gather(scores, places), plain.gather(indices, places)]


def _local(options: Search, queries: Array, vectors: Array, where: Array | None) -> Arrays:
    queries, vectors, where = sharding.varying_together(queries, vectors, where)
    fixed = {"queries": lax.stop_gradient(queries), "vectors": lax.stop_gradient(vectors)}
    found = search(options, **fixed, where=where)
    scores, indices = (checkpoint_name(it, "jax_topk") for it in found)
    return [gradient.attach(options.metric, queries, vectors, scores, indices), indices]
