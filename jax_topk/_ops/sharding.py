"""Gives an operation's operands the same sharding and the same varying axes."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec


def under_own_mesh(function: Callable[..., Any]) -> Callable[..., Any]:
    """Traces it under its arrays' mesh, if the caller has set none.

    With no mesh set, new arrays are on no mesh, and jax 0.12.1 broadcasts them unsharded.
    """

    @wraps(function)
    def wrapped(*arguments: Any) -> Any:
        arrays = (it for it in jax.tree.leaves(arguments) if isinstance(it, Array))
        meshes = [mesh for it in arrays if (mesh := jax.typeof(it).sharding.mesh).explicit_axes]
        if not meshes or not jax.sharding.get_abstract_mesh().empty:
            return function(*arguments)
        with jax.sharding.use_abstract_mesh(meshes[0]):
            return function(*arguments)

    return wrapped


def spec_of(array: Array) -> tuple[Any, ...]:
    """The explicit mesh axes of each of the array's axes."""
    spec = jax.typeof(array).sharding.spec
    return tuple(spec.update(reduced=frozenset(), unreduced=frozenset()))


def on_mesh_of(array: Array, *spec: Any) -> NamedSharding:
    return NamedSharding(jax.typeof(array).sharding.mesh, PartitionSpec(*spec))


def reshard(array: Array, sharding: NamedSharding) -> Array:
    same = jax.typeof(array).sharding.spec == sharding.spec
    return array if same else jax.sharding.reshard(array, sharding)


def plainly_sharded(array: Array) -> Array:
    """Finishes a pending sum, and drops the `reduced` mark, for which JAX has few rules."""
    return reshard(array, on_mesh_of(array, *spec_of(array)))


def with_whole_rows(array: Array) -> Array:
    """Gathers an explicitly sharded last axis."""
    return reshard(array, on_mesh_of(array, *spec_of(array)[:-1], None))


def beside(x: Array, array: Array) -> Array:
    """Broadcasts an array's leading axes to the rows of x, sharded as they are."""
    array = lax.expand_dims(plainly_sharded(array), range(x.ndim - array.ndim))
    wanted = [
        axes if size != 1 else None for axes, size in zip(spec_of(x), array.shape, strict=True)
    ]
    wanted[-1] = None  # Its own last axis stays whole.
    if any(spec_of(x)) or any(spec_of(array)):
        array = reshard(array, on_mesh_of(x if any(spec_of(x)) else array, *wanted))
    rows = on_mesh_of(x, *spec_of(x)[:-1], None) if any(spec_of(x)) else None
    shape = *x.shape[:-1], array.shape[-1]
    return lax.broadcast_in_dim(array, shape, range(x.ndim), out_sharding=rows)


def like(model: Array, array: Array) -> Array:
    return reshard(array, on_mesh_of(model, *spec_of(model)))


def is_split(array: Array) -> bool:
    return any(spec_of(array))


def has_split_rows(array: Array | None) -> bool:
    return array is not None and spec_of(array)[-1] is not None


def varying_together(*arrays: Any) -> Any:
    """Types each array as varying over the `shard_map` axes that any of them varies over.

    `lax.pcast` needs those axes by name, and no one attribute gives them in every supported jax.
    """

    def widened(array: Array) -> Array:
        for other in [it for it in jax.tree.leaves(arrays) if it is not array]:
            zero = jnp.zeros_like(other, array.dtype, shape=())
            array = jnp.where(True, array, zero)  # It folds away.
        return array

    return jax.tree.map(widened, arrays)


def rows_and_columns(x: Array, for_each_row: Any, **columns: Array | None) -> tuple[Array, Any]:
    """x with whole rows, and beside it the named `columns` and a column for each of the scalars."""
    x = with_whole_rows(x)
    columns |= jax.tree.map(lambda it: it[..., None], for_each_row)
    return varying_together(x, jax.tree.map(partial(beside, x), columns))
