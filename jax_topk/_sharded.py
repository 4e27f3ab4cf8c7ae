"""Top-k along a last axis that is split over devices, or over a named `vmap` axis."""

from collections.abc import Hashable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jax_topk import _autodiff, _plain
from jax_topk._autodiff import Options


def _no_winners(x: Array) -> tuple[Array, Array]:
    """Empty collectives crash XLA."""
    shape = (*x.shape[:-1], 0)
    return jnp.zeros(shape, x.dtype), jnp.zeros(shape, jnp.int32)


def _sum_of_slots(axis_name: Hashable, x: Array) -> Array:
    """Joins the shards' last axes: each fills its own slot of a sum.

    Unlike `all_gather`, `psum` is typed as invariant in every supported jax, and transposes
    correctly with and without `check_vma`.
    """
    shards = lax.axis_size(axis_name)
    mine = jnp.arange(shards)[:, None] == lax.axis_index(axis_name)
    slots = jnp.where(mine, x[..., None, :], jnp.zeros((), x.dtype))
    return lax.psum(slots.reshape(*x.shape[:-1], shards * x.shape[-1]), axis_name)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _collect(axis_name: Hashable, x: Array) -> Array:
    """`_sum_of_slots` on the bits, which keeps negative zeros, denormals and NaNs."""
    floating = jnp.issubdtype(x.dtype, jnp.floating)
    bits = lax.bitcast_convert_type(x, f"uint{jnp.finfo(x.dtype).bits}") if floating else x
    wide = bits.astype(jnp.int32) if bits.dtype.itemsize < 4 else bits
    joined = _sum_of_slots(axis_name, wide).astype(bits.dtype)
    return lax.bitcast_convert_type(joined, x.dtype) if floating else joined


@_collect.defjvp
def _collect_jvp(
    axis_name: Hashable, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    return _collect(axis_name, *primals), _sum_of_slots(axis_name, *tangents)


def over_named_axis(
    options: Options, axis_name: Hashable, x: Array, select_by: Array | None
) -> tuple[Array, Array]:
    """Each shard selects, and then all select among the gathered candidates.

    Candidates arrive by shard, and within a shard equal ones are in index order. So the lowest
    position among equal candidates is the lowest global index, and ties fall as if unsharded.
    """
    if options.k == 0:
        return _no_winners(x)
    width = x.shape[-1]
    local = options._replace(k=min(options.k, width), softmax=False)
    values, indices = _autodiff.topk(local, x, select_by)
    collect = partial(_collect, axis_name)
    if select_by is not None:
        select_by = collect(_plain.gather(lax.stop_gradient(select_by), indices))
    values, places = _autodiff.topk(options, collect(values), select_by)
    indices = _sum_of_slots(axis_name, indices + lax.axis_index(axis_name) * width)
    return values, _plain.gather(indices, places)


def topk(options: Options, x: Array, select_by: Array | None) -> tuple[Array, Array]:
    """Goes through `over_named_axis` if an array's type shows that its last axis is sharded."""
    shardings = [jax.typeof(array).sharding for array in (x, select_by) if array is not None]
    sharding = next((it for it in shardings if any(it.spec)), shardings[0])  # x's, if it has one.
    spec = sharding.spec
    if any(other.spec != spec for other in shardings):
        x, select_by = jax.sharding.reshard((x, select_by), sharding)
    if spec[-1] is None:
        return _autodiff.topk(options, x, select_by)
    whole = PartitionSpec(*spec[:-1], None)
    if options.k == 0:
        return jax.sharding.reshard(_no_winners(x), sharding.update(spec=whole))
    return jax.shard_map(
        partial(over_named_axis, options, spec[-1]),
        mesh=sharding.mesh,
        in_specs=spec,
        out_specs=whole,
        axis_names=frozenset(jax.tree.leaves(tuple(spec))),
    )(x, select_by)
