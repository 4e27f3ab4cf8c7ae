"""`jax_topk.topk`."""

from collections.abc import Hashable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_topk import _checks, _packing, _ranges
from jax_topk._ops import sharding
from jax_topk._ops.fallback import Dispatch
from jax_topk._ops.topk import local, sharded
from jax_topk._ops.topk.local import Options


def topk(
    x: ArrayLike,
    k: int,
    softmax: bool = False,
    *,
    axis: int = -1,
    mode: Literal["largest", "smallest"] = "largest",
    magnitude: bool = False,
    sorted: bool = True,
    lengths: ArrayLike | None = None,
    starts: ArrayLike | None = None,
    select_by: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    forward_mode: bool = False,
    implementation: Literal["cuda", "xla"] | None = None,
) -> tuple[Array, Array]:
    """Returns the k largest elements along an axis, and their int32 indices.

    Elements rank in IEEE total order (+NaN > +inf > +0 > -0 > -inf > -NaN), and ties go to the
    lowest index. Values are the input's own bits. The gradient is zero off the winners.

    Args:
      x: An array of any real dtype, with at least one axis.
      k: How many to select: a static integer from 0 to the axis's length, or to 2**31 - 1 with
        `lengths` or `starts`.
      softmax: Return the softmax over the k winners instead of their values. It is computed in
        float32 (float64 for float64) and rounded once to `x.dtype`.
      axis: The axis to select along.
      mode: `"smallest"` selects the smallest, in ascending order.
      magnitude: Rank by the absolute value of `x`, or of `select_by`, which must be
        floating-point. Values keep their sign. The results and gradients are those of
        `select_by=abs(x)`.
      sorted: If false, the winners may come in any order, but the same on every run. It is
        much faster for a large k.
      lengths: How many elements of each row take part: an integer, or an integer array that
        broadcasts to the shape of `x` without `axis`. It may be traced. If a row has fewer than k,
        the rest have index -1 and the value that ranks last, or a softmax weight of 0.
      starts: The first element of each row that takes part, given like `lengths`. Indices still
        count from 0.
      select_by: Rank by this array, of the shape of `x`, and take the values from `x`. It gets
        no gradient.
      axis_name: In `shard_map` or `vmap`, the named axis that `axis` is split over. Indices are
        then global, and every shard gets the same result.
      forward_mode: Allow `jvp`, `jacfwd` and `linearize`, which a `jax.custom_vjp` forbids.
        Reverse mode uses the backward kernel either way.
      implementation: `None` uses the kernels on NVIDIA GPUs, with a warning where there is none,
        and plain JAX elsewhere. `"cuda"` uses the kernels or raises. `"xla"` uses plain JAX.

    Example:
      >>> import jax.numpy as jnp, jax_topk
      >>> values, indices = jax_topk.topk(jnp.array([1.0, 3.0, 2.0, 3.0]), 3)
      >>> values.tolist(), indices.tolist()
      ([3.0, 3.0, 2.0], [1, 3, 2])
      >>> jax_topk.topk(jnp.array([1.0, -3.0, 2.0]), 2, magnitude=True)[0].tolist()
      [-3.0, 2.0]
    """
    x = _checks.real_array("x", x)
    axis = _checks.axis_of(x, axis)
    n = _checks.length("x", x.shape[axis] * _checks.shards(axis_name))
    rows = x.shape[:axis] + x.shape[axis + 1 :]
    ranges = _ranges.checked(starts, lengths, rows, n)
    k = _checks.count(k, n, ranges.given)
    _checks.one_of("mode", mode, ("largest", "smallest"))
    _checks.one_of("implementation", implementation, (None, "cuda", "xla"))
    sorted = _checks.flag("sorted", sorted)
    if _checks.flag("softmax", softmax) and not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"softmax=True needs a floating-point x, but x is {x.dtype}")
    if select_by is not None:
        select_by = _checks.real_array("select_by", select_by)
        if select_by.shape != x.shape:
            raise ValueError(f"select_by must have x's shape, {x.shape}, but has {select_by.shape}")
    ranked = ("x", x) if select_by is None else ("select_by", select_by)
    magnitude = _checks.magnitude(magnitude, *ranked)
    forward_mode = _checks.flag("forward_mode", forward_mode)
    dispatch = Dispatch.here(implementation, x)
    options = Options(
        k, bool(softmax), mode == "smallest", sorted, forward_mode, dispatch, magnitude
    )
    return _along_axis(options, axis, axis_name, x, select_by, _packing.pack(x, ranges))


@partial(jax.jit, static_argnums=(0, 1, 2))
@sharding.under_own_mesh
def _along_axis(
    options: Options,
    axis: int,
    axis_name: Hashable | None,
    x: Array,
    select_by: Array | None,
    packed: Any,
) -> tuple[Array, Array]:
    ranges = _packing.unpack(packed).in_int32(x.shape[axis] * _checks.shards(axis_name))
    x, select_by = jax.tree.map(lambda array: jnp.moveaxis(array, axis, -1), (x, select_by))
    ranges = jax.tree.map(lambda array: array[..., None], ranges)
    x, select_by = jax.tree.map(sharding.plainly_sharded, (x, jax.lax.stop_gradient(select_by)))
    if axis_name is None and not any(map(sharding.has_split_rows, (x, select_by))):
        values, indices = local.topk(options, x, select_by, ranges)
    else:
        values, indices = sharded.topk(options, axis_name, x, select_by, ranges)
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(indices, -1, axis)
