"""`jax_topk.lax_top_k`."""

import numbers

from jax import Array
from jax.typing import ArrayLike

from jax_topk import _checks
from jax_topk._topk import topk


def lax_top_k(operand: ArrayLike, k: int, *, axis: int = -1, is_stable: bool = True) -> list[Array]:
    """`jax.lax.top_k` on the kernels, with its signature, results and transformations.

    To try it on an existing model, assign it to `jax.lax.top_k` before the model is traced.

    Args:
      operand: An array of any real dtype, with at least one axis.
      k: How many to select: a static integer from 0 to the axis's length.
      axis: The axis to select along.
      is_stable: If false, ties may fall in any order. They still go to the lowest index.

    Returns:
      The k largest values, in descending order, and their int32 indices. As from `lax.top_k`, the
      pair is a list, so the two can be the branches of one `lax.cond`.

    Example:
      >>> import jax.numpy as jnp, jax_topk
      >>> values, indices = jax_topk.lax_top_k(jnp.array([9.0, 3.0, 6.0, 4.0, 10.0]), 3)
      >>> values.tolist(), indices.tolist()
      ([10.0, 9.0, 6.0], [4, 0, 2])
    """
    _checks.flag("is_stable", is_stable)
    if isinstance(k, numbers.Integral):  # `lax.top_k` takes a bool too.
        k = int(k)
    return list(topk(_checks.real_array("operand", operand), k, axis=axis, forward_mode=True))
