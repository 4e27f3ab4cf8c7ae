"""Top-k along a last axis that may be split over devices, or over a named `vmap` axis.

Each shard selects, and then all select among the joined candidates. Candidates arrive by shard,
and within a shard equal ones are in index order. So the lowest position among equal candidates is
the lowest global index, and ties fall as if unsharded.
"""

import math
from collections.abc import Hashable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_topk import _bits
from jax_topk._ops.exchange import Join, join_bits, sum_of_slots
from jax_topk._ops.sharding import beside, has_split_rows, like, on_mesh_of, reshard, spec_of
from jax_topk._ops.topk import local
from jax_topk._ops.topk.local import Options, Winners
from jax_topk._ranges import Ranges


def topk(
    options: Options, axis_name: Hashable | None, x: Array, select_by: Array | None, ranges: Ranges
) -> Winners:
    if axis_name is None:
        return _by_type(options, x, select_by, ranges)
    if options.k == 0:  # Empty collectives crash XLA.
        shape = (*x.shape[:-1], 0)
        return jnp.zeros(shape, x.dtype), jnp.zeros(shape, jnp.int32)
    start = lax.axis_index(axis_name) * x.shape[-1]
    ranges = _within_shard(ranges, start, x.shape[-1], lax.axis_size(axis_name))
    return _in_two_rounds(options, partial(sum_of_slots, axis_name), start, x, select_by, ranges)


def _within_shard(ranges: Ranges, start: Array, width: int, shards: int) -> Ranges:
    """Counts the ranges from a shard's first index."""
    if not ranges.given:
        return ranges
    first, length = ranges.clip(width * shards)
    return Ranges(first - start, length)


def _by_type(options: Options, x: Array, select_by: Array | None, ranges: Ranges) -> Winners:
    """Splits the work as the arrays' types say that they are split."""
    if has_split_rows(x):
        return _over_explicit_axis(options, x, select_by, ranges)
    if select_by is None or not has_split_rows(select_by):
        return local.topk(options, x, select_by, ranges)
    _, indices = _over_explicit_axis(options.for_ranking(), select_by, None, ranges)
    return local.take_ranked(options, x, select_by, indices, ranges.given)


def _over_explicit_axis(
    options: Options, x: Array, select_by: Array | None, ranges: Ranges
) -> Winners:
    """The shards become one more leading axis, and joining them is a change of sharding."""
    *batch, axes = spec_of(x)
    if options.k == 0:  # Empty collectives crash XLA. The sum gives the type, and is never run.
        empty = x.sum(axis=-1, keepdims=True, dtype=x.dtype)[..., :0]
        return empty, empty.astype(jnp.int32)
    shards = math.prod(jax.typeof(x).sharding.mesh.shape[name] for name in jax.tree.leaves(axes))
    width = x.shape[-1] // shards

    def split(array: Array) -> Array:
        array = reshard(array, on_mesh_of(x, *batch, axes))
        apart = on_mesh_of(x, *batch, axes, None)
        return lax.reshape(array, (*x.shape[:-1], shards, width), out_sharding=apart)

    def join(array: Array) -> Array:
        whole = reshard(array, on_mesh_of(x, *batch, None, None))
        return whole.reshape(*array.shape[:-2], shards * array.shape[-1])

    starts = lax.broadcast_to_rank(width * jnp.arange(shards, dtype=jnp.int32)[:, None], x.ndim + 1)
    ranges = jax.tree.map(lambda array: beside(x, array)[..., None], ranges)
    x, select_by = jax.tree.map(split, (x, select_by))
    return _in_two_rounds(
        options, join, starts, x, select_by, _within_shard(ranges, starts, width, shards)
    )


def _in_two_rounds(
    options: Options, join: Join, start: Array, x: Array, select_by: Array | None, ranges: Ranges
) -> Winners:
    first_round = options._replace(k=min(options.k, x.shape[-1]), softmax=False)
    values, indices = _by_type(first_round, x, select_by, ranges)
    quiet = options._replace(dispatch=options.dispatch.quiet())
    if select_by is not None:
        select_by = join_bits(join, _take(quiet, select_by, jnp.maximum(indices, 0)))
    values = join_bits(join, values)
    indices = join(jnp.where(indices < 0, -1, indices + start))
    if ranges.given:  # The missing candidates move to the end, and out of the second round's range.
        real = indices >= 0
        ranges = Ranges(lengths=real.sum(axis=-1, keepdims=True, dtype=jnp.int32))
        in_order = Options(real.shape[-1], False, False, True, True, quiet.dispatch)
        _, order = _by_type(in_order, real, None, Ranges())
        values, indices, select_by = jax.tree.map(
            lambda it: _take(quiet, it, order), (values, indices, select_by)
        )
    values, places = _by_type(quiet, values, select_by, ranges)
    return values, jnp.where(places < 0, -1, _take(quiet, indices, jnp.maximum(places, 0)))


def _take(options: Options, array: Array, indices: Array) -> Array:
    """The entries at `indices`. An array whose last axis is split gets no gradient."""
    if has_split_rows(array):
        # One shard has each entry, so a sum finds it.
        bits = _bits.encode(array)
        out = on_mesh_of(indices, *spec_of(indices))
        places = jnp.indices(indices.shape, sparse=True)[:-1]
        return _bits.decode(bits.at[(*places, indices)].get(out_sharding=out), array.dtype)
    return local.take(options.for_ranking(), like(indices, array), indices, gaps=False)[0]
